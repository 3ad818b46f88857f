-- study: inspection
-- holds: The source is `normal_validation`, and the value follows from the stored validation scores by the protocol's rule. A conformal threshold counts groups. A stored model that is tested on new data keeps its threshold.
-- why: A threshold that depends on test scores makes precision, recall and F1 look better than they will be in production.
-- fix: Retire the run and run it again.
WITH validation_scores AS (
    SELECT run_id,
        list(score ORDER BY score) AS sorted_scores,
        count(*) AS score_count,
        sha256(string_agg(path, chr(10) ORDER BY position)) AS digest
    FROM scores
    WHERE partition = 'validation'
    GROUP BY run_id
),
-- In the conformal rank each group has a total weight of 1. Without `conformal_groups`, each image does.
weighted_scores AS (
    SELECT run_id, score, conformal_rate,
        1 / count(*) OVER (PARTITION BY run_id, if(conformal_groups, group_id, path)) AS weight
    FROM scores
    JOIN split_manifest USING (run_id, partition, path)
    JOIN inspection_runs USING (run_id)
    WHERE partition = 'validation' AND conformal_rate IS NOT NULL
),
conformal_thresholds AS (
    SELECT run_id, min(score) AS conformal_threshold
    FROM (
        SELECT run_id, score
        FROM weighted_scores
        QUALIFY sum(weight) OVER (PARTITION BY run_id ORDER BY score)
            >= (round(sum(weight) OVER (PARTITION BY run_id)) + 1) * (1 - conformal_rate) - 1e-9
    )
    GROUP BY run_id
),
expected_thresholds AS (
    SELECT run_id, run.threshold, threshold_source, digest, validation_digest,
        fitting = 'attested' AND score_count IS NULL AND run.threshold IS NULL AND rule IS NULL AS is_uncalibrated,
        (recorded.fit_id, rule, level, recorded.threshold) IS NOT DISTINCT FROM (
            run.fit_id,
            if(conformal_rate IS NULL, 'quantile', 'conformal'),
            coalesce(conformal_rate, threshold_quantile),
            run.threshold
        ) AND threshold_id = left(sha256(to_json([recorded.fit_id, rule, level::VARCHAR])::VARCHAR), 16)
            AS matches_protocol,
        (score_count - 1) * threshold_quantile AS fractional_index,
        try_cast(floor(fractional_index) AS BIGINT) + 1 AS lower_index,
        if(conformal_rate IS NULL,
            -- Linear interpolation, as in numpy.quantile.
            sorted_scores[lower_index]
                + (fractional_index - floor(fractional_index))
                * (sorted_scores[least(lower_index + 1, score_count)] - sorted_scores[lower_index]),
            conformal_threshold) AS expected
    FROM inspection_runs AS run
    LEFT JOIN validation_scores USING (run_id)
    LEFT JOIN conformal_thresholds USING (run_id)
    LEFT JOIN thresholds AS recorded USING (run_id)
    WHERE NOT frozen
),
threshold_errors AS (
    SELECT run_id, is_uncalibrated, CASE
        WHEN is_uncalibrated THEN 'no validation scores were imported, so there is no threshold'
        WHEN threshold_source IS DISTINCT FROM 'normal_validation'
            THEN concat('the source is ', format_value(threshold_source))
        WHEN digest IS DISTINCT FROM validation_digest THEN 'the validation scores do not match the validation partition'
        WHEN NOT is_close(threshold, expected) THEN concat(
            'the threshold is ', format_value(threshold), ' but the validation scores give ', format_value(expected)
        )
        WHEN matches_protocol IS NOT TRUE THEN 'the thresholds table has a different fit, rule or value'
    END AS message
    FROM expected_thresholds
)
SELECT run_id, if(is_uncalibrated, 'n/a', 'fail'), NULL::VARCHAR, message FROM threshold_errors WHERE message IS NOT NULL
UNION ALL
SELECT run_id, 'fail', NULL, 'the threshold differs from that of the stored model'
FROM tested_models
JOIN inspection_runs AS run USING (run_id)
LEFT JOIN thresholds AS recorded USING (run_id)
WHERE [threshold_id, recorded.fit_id, rule] IS DISTINCT FROM (tested_threshold ->> ['threshold_id', 'fit_id', 'rule'])
    OR [level, recorded.threshold, run.threshold]
        IS DISTINCT FROM (tested_threshold ->> ['level', 'threshold', 'threshold'])::DOUBLE[]
UNION ALL
-- This reads the stored identity: `parameters` also has the default, false, for a run that predates the parameter.
SELECT run_id, 'fail', NULL, concat(
    'conformal_groups is false, but the ', count(*), ' validation images form only ', count(DISTINCT group_id), ' groups'
)
FROM inspection_runs
JOIN (SELECT run_id, identity FROM published) USING (run_id)
JOIN split_manifest USING (run_id)
WHERE partition = 'validation'
    AND conformal_rate IS NOT NULL
    AND (identity ->> '$.parameters.conformal_groups') = 'false'
GROUP BY run_id
HAVING count(DISTINCT group_id) < count(*)
