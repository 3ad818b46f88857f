-- study: classification
-- holds: Every metric and interval follows from the predictions and retrievals, and the deployed model's predictions from its logits. The metrics of a random ranking are checked with `--deep`.
-- why: A metric that failed or was edited is indistinguishable from a valid one.
-- fix: Retire the run and run it again.
SELECT run_id, 'fail', NULL::VARCHAR, concat(
    metric, ' of ', model, ' for ', target, ' under ', variant,
    ' is ', format_value(value), ' but its rows give ', format_value(expected)
)
FROM recomputed_classification
FULL JOIN (FROM classification_metrics WHERE model <> 'random_ranking') USING (run_id, target, variant, model, metric)
WHERE NOT is_close(1 + value, 1 + expected)
    OR (value IS NULL AND reason IS NULL)
    OR value NOT BETWEEN ci_low AND ci_high
UNION ALL
SELECT run_id, 'fail', NULL,
    coalesce(problem, concat('the interval or the reason of ', metric, ' does not follow from its rows'))
FROM (SELECT *, [target, variant, model] AS topic FROM classification_metrics) AS recorded
FULL JOIN recomputed USING (run_id, topic, metric)
WHERE run_id IN (SELECT run_id FROM classification_studies) AND (
    problem IS NOT NULL
    OR (recorded.value IS NOT NULL AND reason IS NOT NULL)
    OR NOT (
        is_close_absolute(recorded.ci_low, recomputed.ci_low)
        AND is_close_absolute(recorded.ci_high, recomputed.ci_high)
    )
)
UNION ALL
SELECT run_id, 'fail', NULL,
    concat(metric, ' of a random ranking for ', target, ' is missing or does not follow from the records')
FROM (FROM classification_metrics WHERE model = 'random_ranking') AS baseline
FULL JOIN (FROM classification_metrics WHERE model = 'retrieval') AS retrieval USING (run_id, target, variant, metric)
LEFT JOIN recomputed_random_ranking USING (run_id, target, metric)
WHERE baseline.model IS NULL
    OR retrieval.model IS NULL
    OR (baseline.value IS NULL AND baseline.reason IS NULL)
    OR (run_id IN (SELECT run_id FROM deep_runs) AND NOT is_close_absolute(baseline.value, expected))
UNION ALL
SELECT run_id, 'fail', NULL, concat('the prediction for ', record_id, ' does not follow from its logits')
FROM deployed_predictions
WHERE predicted IS DISTINCT FROM classes[list_position(logits, list_max(logits))]
    OR NOT is_close(confidence, max_softmax(logits, temperature))
