-- study: class_split
-- holds: The samples match the dataset, each is in the partition that its split assigns, and no group spans both partitions. Every scorer scored every test sample once in every round. Warns of duplicates across the given split.
-- why: Scorers or classes that were tested on different samples cannot be averaged.
-- fix: Retire the run and run it again. Duplicates across a given split come from the dataset: remove them there.
WITH sample_summaries AS (
    SELECT run_id,
        count(*) FILTER (partition = 'test') AS test_count,
        left(sha256(
            string_agg(concat(label, chr(9), given_split, chr(9), content_sha256), chr(10) ORDER BY sample)
        ), 16) AS content_digest,
        left(sha256(
            string_agg(concat(path, chr(9), partition, chr(9), group_id), chr(10) ORDER BY sample)
        ), 16) AS assignment_digest,
        list(sample ORDER BY sample) = range(count(*)) AS has_consecutive_indices
    FROM class_samples
    GROUP BY run_id
),
score_counts AS (
    SELECT run_id, held_out, scorer,
        count(*) AS score_count,
        count(DISTINCT sample) FILTER (partition = 'test') AS test_count
    FROM class_scores
    LEFT JOIN class_samples USING (run_id, sample)
    GROUP BY ALL
),
duplicates AS (
    SELECT run_id, min(path) FILTER (partition = 'test') AS path
    FROM class_samples
    GROUP BY run_id, content_sha256
    HAVING bool_or(partition = 'train') AND bool_or(partition = 'test')
)
SELECT run_id, 'fail', NULL::VARCHAR, 'the samples do not match the dataset version'
FROM class_split_studies
LEFT JOIN sample_summaries USING (run_id)
JOIN (SELECT run_id, identity FROM published) USING (run_id)
JOIN format_capabilities USING (run_id)
WHERE content_digest IS DISTINCT FROM dataset_version
    OR NOT has_consecutive_indices
    OR (has_sample_digest AND assignment_digest IS DISTINCT FROM (identity ->> '$.evidence.samples'))
UNION ALL
SELECT run_id, 'fail', path, concat(path, ' is in the partition ', partition, ', which contradicts the protocol')
FROM class_samples
JOIN class_split_studies USING (run_id)
WHERE if(partition = 'unused',
    NOT is_subsampled,
    partition <> given_split OR (given_split IS NULL) <> drawn_test)
UNION ALL
SELECT run_id, 'fail', NULL, concat('with ', held_out, ' held out, ', scorer, ' did not score exactly the test samples')
FROM (FROM class_rounds JOIN sample_summaries USING (run_id)) AS expected
FULL JOIN score_counts AS actual USING (run_id, held_out, scorer)
WHERE (score_count = expected.test_count AND actual.test_count = expected.test_count) IS NOT TRUE
UNION ALL
SELECT run_id, if(drawn_test, 'fail', 'warn'), path, concat(path, ' has a duplicate among the training samples')
FROM duplicates
JOIN class_split_studies USING (run_id)
UNION ALL
SELECT run_id, 'fail', min(path), concat('the group ', group_id, ' has both training and test samples')
FROM class_samples
WHERE partition <> 'unused'
GROUP BY run_id, group_id
HAVING min(partition) <> max(partition) AND min(content_sha256) <> max(content_sha256)
