-- study: classification
-- holds: The main split contains every modeled record once. All models and ablations were trained on its training records, and predicted its validation and test records, against the documented labels.
-- why: Models or embeddings that were tested on different records cannot be ranked against each other.
-- fix: Retire the run and run it again.
WITH classifier_records AS (
    SELECT run_id, target, variant, model, record_id, partition, train_digest,
        CASE target WHEN 'label' THEN label WHEN 'period' THEN period ELSE narrower END AS truth,
        CASE
            WHEN target LIKE 'narrower:%' AND target IS DISTINCT FROM 'narrower:' || label THEN NULL
            WHEN list_contains(classes, truth) THEN 'supported'
            WHEN partition <> 'test' THEN NULL
            WHEN truth IS NOT NULL THEN 'unsupported'
            WHEN target = 'period' AND first_year IS NOT NULL THEN 'spanning'
        END AS standing
    FROM classifiers
    JOIN record_splits USING (run_id, split)
    JOIN records USING (run_id, record_id)
),
record_digests AS (
    SELECT run_id, left(sha256(string_agg(
        concat(
            record_id, chr(9), image, chr(9), content_sha256, chr(9), label, chr(9), narrower, chr(9),
            collection, chr(9), first_year, chr(9), last_year, chr(9), period, chr(9), group_id, chr(9), status
        ),
        chr(10) ORDER BY record_id
    )), 16) AS digest
    FROM records
    GROUP BY run_id
)
SELECT run_id, 'fail', NULL::VARCHAR, 'the records do not match the dataset version'
FROM classification_studies
LEFT JOIN record_digests USING (run_id)
WHERE digest IS DISTINCT FROM dataset_version
UNION ALL
SELECT run_id, 'fail', NULL, 'the links or the splits do not match the digests in the run''s identity'
FROM classification_studies
JOIN (SELECT run_id, identity FROM published) USING (run_id)
JOIN format_capabilities USING (run_id)
LEFT JOIN (
    SELECT run_id, string_agg(concat(record_id, chr(9), kind, chr(9), key), chr(10) ORDER BY record_id, kind, key) AS links
    FROM record_links
    GROUP BY run_id
) USING (run_id)
LEFT JOIN (
    SELECT run_id, string_agg(concat(split, chr(9), record_id, chr(9), partition), chr(10) ORDER BY split, record_id) AS splits
    FROM record_splits
    GROUP BY run_id
) USING (run_id)
WHERE has_split_digests
    AND [left(sha256(concat(links)), 16), left(sha256(concat(splits)), 16)]
        IS DISTINCT FROM (identity ->> ['$.evidence.links', '$.evidence.splits'])
UNION ALL
SELECT run_id, 'fail', NULL, concat('the period ', period, ' is inconsistent with its name or its records')
FROM periods
FULL JOIN (
    SELECT DISTINCT run_id, period, true AS is_used FROM records WHERE period IS NOT NULL AND status <> 'duplicate'
) USING (run_id, period)
JOIN (SELECT run_id, parameters ->> 'period_edges' AS edges FROM published) USING (run_id)
WHERE (
    is_used
    AND period = concat(first_year, ' to ', last_year)
    AND position = if(edges = 'none',
        floor(first_year / 100),
        list_position(string_split(edges, ','), first_year::VARCHAR) - 1)
) IS NOT TRUE
UNION ALL
SELECT run_id, 'fail', any_value(image), concat(record_id, ' is in the main split ', count(split), ' times')
FROM records
FULL JOIN (FROM record_splits WHERE split = 'main') USING (run_id, record_id)
GROUP BY run_id, record_id
HAVING count(split) <> coalesce(any_value(status) = 'modelled', false)::INT
UNION ALL
SELECT run_id, 'fail', NULL, concat(model, ' for ', target, ' under ', variant, ' uses the split ', split)
FROM classifiers
WHERE split <> if(variant LIKE 'ablation:%', 'main', variant)
UNION ALL
SELECT run_id, 'fail', NULL, 'the label does not have five models under main and under each ablation'
FROM classification_studies
LEFT JOIN (FROM classifiers WHERE target = 'label' AND split = 'main') USING (run_id)
GROUP BY run_id, ablations
HAVING count(DISTINCT concat(variant, model)) FILTER (model IS NOT NULL) <> if(ablations, 25, 5)
UNION ALL
SELECT run_id, 'fail', NULL, concat(model, ' for ', target, ' under ', variant, ' was trained on different records')
FROM classifier_records
WHERE partition = 'train' AND standing = 'supported'
GROUP BY run_id, target, variant, model, train_digest
HAVING sha256(string_agg(record_id, chr(10) ORDER BY record_id)) <> train_digest
UNION ALL
SELECT run_id, 'fail', NULL,
    concat(model, ' for ', target, ' under ', variant, ' has predictions for different records or labels')
FROM (FROM classifier_records WHERE partition <> 'train' AND standing IS NOT NULL) AS expected
FULL JOIN predictions AS actual USING (run_id, target, variant, model, record_id)
GROUP BY run_id, target, variant, model
HAVING bool_or(
    (expected.partition, expected.standing, expected.truth)
        IS DISTINCT FROM (actual.partition, actual.standing, actual.truth)
) OR count(*) <> count(DISTINCT record_id)
