-- study: inspection
-- holds: Advice only: normal test images score like the validation images that set the threshold, and a stored model's false-alarm rate is as expected.
-- why: The expected false-alarm rate holds only for good parts that look like the validation images.
-- fix: Calibrate on normal images taken under production conditions: other days, batches and lighting. A promise of 5% needs at least 19 separate parts, and one of 1% needs 99.
WITH shift_tests AS (
    SELECT run_id,
        max(value) FILTER (metric = 'expected_false_alarm_rate') AS expected_fpr,
        max(value) FILTER (metric = 'false_alarm_rate') AS observed_fpr,
        -- Bonferroni correction for two tests.
        2 * min(value) FILTER (metric IN ('shift_p_value', 'excess_alarms_p_value')) AS p_value
    FROM metrics
    ANTI JOIN tested_models USING (run_id)
    GROUP BY run_id
)
SELECT run_id, if(p_value IS NULL, 'n/a', 'warn'), NULL::VARCHAR,
    if(p_value IS NULL, 'there is no threshold', format(
        'normal test images score unlike the validation images (p = {:.2g}): {:.0f}% false alarms seen, {:.0f}% expected',
        p_value, 100 * observed_fpr, 100 * expected_fpr
    ))
FROM shift_tests
WHERE p_value IS NULL OR p_value < 0.05
UNION ALL
SELECT run_id, if(expected_fpr IS NULL, 'n/a', 'warn'), NULL,
    if(expected_fpr IS NULL,
        'the threshold has no expected false-alarm rate',
        format('{:.0f}% false alarms seen, {:.1f}% expected', 100 * value, 100 * expected_fpr))
FROM tested_models
JOIN metrics USING (run_id)
WHERE metric = 'false_alarm_rate' AND (expected_fpr IS NULL OR ci_low > expected_fpr)
