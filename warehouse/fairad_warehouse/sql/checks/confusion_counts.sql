-- study: inspection
-- holds: The verdicts, TP, FP, FN, TN, precision, recall, F1 and false-alarm rate follow from the scores and the threshold.
-- why: These metrics describe how the model would perform on a production line.
-- fix: Retire the run and run it again.
WITH expected_verdicts AS (
    SELECT run_id, path, is_anomaly, flagged, score > threshold AS is_positive
    FROM test_scores
    JOIN inspection_runs USING (run_id)
),
counts AS (
    SELECT run_id,
        sum((is_positive AND is_anomaly)::INT) FILTER (is_positive IS NOT NULL) AS tp,
        sum((is_positive AND NOT is_anomaly)::INT) FILTER (is_positive IS NOT NULL) AS fp,
        sum((NOT is_positive AND is_anomaly)::INT) FILTER (is_positive IS NOT NULL) AS fn,
        sum((NOT is_positive AND NOT is_anomaly)::INT) FILTER (is_positive IS NOT NULL) AS tn
    FROM expected_verdicts
    GROUP BY run_id
),
expected_metrics AS (
    SELECT run_id,
        unnest([
            'true_positives', 'false_positives', 'false_negatives', 'true_negatives',
            'precision', 'recall', 'f1_score', 'false_alarm_rate'
        ]) AS metric,
        unnest([
            tp, fp, fn, tn,
            tp / nullif(tp + fp, 0), tp / (tp + fn), 2 * tp / (2 * tp + fp + fn), fp / (fp + tn)
        ]) AS expected
    FROM counts
)
SELECT run_id, 'fail', path, concat('the verdict on ', path, ' does not follow from its score')
FROM expected_verdicts
WHERE flagged IS DISTINCT FROM is_positive
UNION ALL
SELECT run_id, 'fail', NULL, concat(metric, ' is ', format_value(value), ' but the scores give ', format_value(expected))
FROM expected_metrics
LEFT JOIN metrics USING (run_id, metric)
WHERE NOT is_close(value, expected)
UNION ALL
SELECT run_id, 'n/a', NULL, 'there is no threshold' FROM inspection_runs WHERE threshold IS NULL
