-- study: class_split
-- holds: Each AUROC follows from the scores, with the held-out class as positive, and each rate from the AUROCs. With `--deep`, so do their intervals.
-- why: The verdict on the benchmark depends on these rates.
-- fix: Retire the run and run it again.
WITH ranked_scores AS (
    SELECT run_id, held_out, scorer,
        label = held_out AS is_positive,
        (rank() OVER ascending + count(*) OVER ascending) / 2 AS midrank
    FROM class_scores
    JOIN class_samples USING (run_id, sample)
    WINDOW ascending AS (PARTITION BY run_id, held_out, scorer ORDER BY score)
),
-- The normalized Mann-Whitney U statistic.
expected_aurocs AS (
    SELECT run_id, held_out, scorer,
        count(*) FILTER (is_positive) AS positive_count,
        (sum(midrank) FILTER (is_positive) / positive_count - (positive_count + 1) / 2)
            / (count(*) - positive_count) AS expected
    FROM ranked_scores
    GROUP BY run_id, held_out, scorer
),
expected_metrics AS (
    SELECT run_id,
        unnest(['mean_auroc', 'auroc_variance', 'inversion_rate', 'near_random_rate', 'direction_instability']) AS metric,
        unnest([
            avg(mean_auroc), avg(auroc_variance), avg(inversion_rate), avg(near_random_rate), avg(direction_instability)
        ]) AS expected
    FROM rates_by_scorer
    GROUP BY run_id
),
-- Only runs of 0.2.0 and earlier store intervals in `metrics`. `class_split_metrics` does not read them.
stored_intervals AS (
    SELECT run_id, count(ci_low) + count(ci_high) > 0 AS has_metric_intervals FROM metrics GROUP BY run_id
)
SELECT run_id, 'fail', NULL::VARCHAR, concat(
    'the AUROC of ', scorer, ' on ', held_out, ' is ', format_value(auroc), ' but the scores give ', format_value(expected)
)
FROM expected_aurocs
FULL JOIN class_aurocs USING (run_id, held_out, scorer)
WHERE NOT is_close(1 + auroc, 1 + expected) OR auroc NOT BETWEEN ci_low AND ci_high
UNION ALL
SELECT run_id, 'fail', NULL, concat(metric, ' is ', format_value(value), ' but the AUROCs give ', format_value(expected))
FROM expected_metrics
LEFT JOIN metrics USING (run_id, metric)
LEFT JOIN stored_intervals USING (run_id)
WHERE NOT is_close(1 + value, 1 + expected)
    OR (has_metric_intervals AND (value BETWEEN ci_low AND ci_high) IS NOT TRUE)
UNION ALL
SELECT run_id, 'fail', NULL, coalesce(problem, concat('the interval of ', metric, ' does not follow from the scores'))
FROM (
    SELECT run_id, []::VARCHAR[] AS topic, metric, ci_low, ci_high, reason FROM metrics
    UNION ALL
    SELECT run_id, [held_out, scorer], 'auroc', ci_low, ci_high, NULL FROM class_aurocs
) AS recorded
FULL JOIN recomputed USING (run_id, topic, metric)
LEFT JOIN stored_intervals USING (run_id)
WHERE run_id IN (SELECT run_id FROM class_split_studies SEMI JOIN deep_runs USING (run_id)) AND (
    recomputed.metric IS NULL
    OR recorded.metric IS NULL
    OR reason IS NOT NULL
    OR (has_metric_intervals OR topic <> []) AND NOT (
        is_close_absolute(recorded.ci_low, recomputed.ci_low)
        AND is_close_absolute(recorded.ci_high, recomputed.ci_high)
    )
)
UNION ALL
SELECT run_id, 'n/a', NULL, 'the run measured only leakage' FROM class_split_studies WHERE leakage_only
