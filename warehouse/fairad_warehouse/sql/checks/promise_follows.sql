-- study: calibration
-- holds: The threshold, the promised false-alarm rate and its upper bound follow from the cross-fitted scores, and the promised rate is the requested one.
-- why: The promise is the only evidence about the model until it has been tested.
-- fix: Retire the run and fit again.
WITH threshold_errors AS (
    SELECT run_id, CASE
        WHEN run.threshold IS DISTINCT FROM expected.threshold OR run.threshold IS NULL THEN concat(
            'the threshold is ', format_value(run.threshold), ' but the scores give ', format_value(expected.threshold)
        )
        WHEN (recorded.fit_id, rule, recorded.threshold) IS DISTINCT FROM (run.fit_id, 'cross_fit', run.threshold)
            OR threshold_id <> left(sha256(to_json([recorded.fit_id, rule, level::VARCHAR])::VARCHAR), 16)
            THEN 'the thresholds table has a different fit, rule or value'
        WHEN NOT (
            is_close(level, target_fpr)
            AND is_close(recorded_fpr, target_fpr)
            AND is_close(coalesce(false_alarms, target_fpr), target_fpr)
        ) THEN concat(
            'the promised rate is ', format_value(recorded_fpr),
            ' but the images and the protocol give ', format_value(target_fpr)
        )
        WHEN NOT is_close_absolute(
            try(binomial_cdf(group_count - floor(accepted_weight + 1e-9), group_count, fpr_upper_bound)), 0.05
        ) OR entry_count <> 2
            THEN 'the upper bound of the false-alarm rate does not follow from the scores'
    END AS message
    FROM inspection_runs AS run
    LEFT JOIN (FROM cross_fit_thresholds WHERE excluded_count = 0) AS expected USING (run_id)
    LEFT JOIN thresholds AS recorded USING (run_id)
    LEFT JOIN (
        SELECT run_id,
            max(value) FILTER (metric = 'promised_false_alarm_rate') AS recorded_fpr,
            max(value) FILTER (metric = 'false_alarm_upper_bound') AS fpr_upper_bound,
            -- A calibration has only these two metrics, without an interval or a reason.
            count(*) + count(ci_low) + count(ci_high) + count(reason) AS entry_count
        FROM metrics
        GROUP BY run_id
    ) USING (run_id)
    WHERE study = 'calibration'
)
SELECT run_id, 'fail', NULL::VARCHAR, message FROM threshold_errors WHERE message IS NOT NULL
