/** One row per stress test of a current run, after a baseline row for that run itself.
@inherit summary(run_id, category, model, seed, false_alarm_rate, recall, image_auroc, pixel_aupimo)
@column condition The corruption, such as `brightness`, or `as given` for the baseline.
@column level The corruption's strength, in the unit of its condition. NULL for the baseline.
@column stressed_run The id of the run whose test images were corrupted.
@column accepted Whether both this run and `stressed_run` pass the gate.
@column keeps_false_alarms Whether `false_alarm_rate` is at most 0.05 above the baseline's observed or expected rate,
    whichever is higher.
@column keeps_recall Whether `recall` is at most 0.05 below the baseline's.
*/
CREATE VIEW stress_summary AS
WITH stress_tests AS (
    SELECT run_id, stressed_run,
        split_part(stress, '_', 1) AS condition,
        try_cast(split_part(stress, '_', 2) AS DOUBLE) AS level
    FROM tested_models
    JOIN inspection_runs USING (run_id)
    JOIN gated_runs USING (run_id)
    WHERE stress IS NOT NULL
    QUALIFY row_number() OVER (PARTITION BY stressed_run, stress ORDER BY requested_at DESC) = 1
)
SELECT run_id, condition, level,
    perturbed.false_alarm_rate, perturbed.recall, perturbed.image_auroc, perturbed.pixel_aupimo,
    stressed_run, baseline.category, baseline.model, baseline.seed,
    perturbed.accepted AND baseline.accepted AS accepted,
    perturbed.false_alarm_rate
        <= greatest(baseline.false_alarm_rate, baseline.expected_false_alarm_rate) + 0.05 + 1e-9 AS keeps_false_alarms,
    perturbed.recall >= baseline.recall - 0.05 - 1e-9 AS keeps_recall
FROM (
    FROM stress_tests
    UNION ALL
    SELECT DISTINCT stressed_run, stressed_run, 'as given', NULL FROM stress_tests
)
JOIN run_summaries AS perturbed USING (run_id)
JOIN (SELECT * RENAME (run_id AS stressed_run) FROM run_summaries) AS baseline USING (stressed_run)
ORDER BY baseline.category, baseline.model, stressed_run, level IS NOT NULL, condition, level;
