-- study: classification
-- holds: C maximizes the validation macro-F1, the temperature minimizes the validation loss, and the abstention threshold is the lowest that reaches the target accuracy on validation.
-- why: Tuning on test records makes the test metrics look better than they will be in production.
-- fix: Retire the run and run it again.
WITH validation_predictions AS (FROM deployed_predictions WHERE partition = 'validation'),
candidate_predictions AS (
    SELECT run_id, target, variant, model, c, truth, tuning.predicted, predictions.predicted AS final_prediction, partition
    FROM tuning
    LEFT JOIN predictions USING (run_id, target, variant, model, record_id)
),
class_f1 AS (
    SELECT run_id, target, variant, model, c, class,
        2 * count(*) FILTER (is_truth AND truth = predicted) / count(*) AS f1
    FROM (SELECT *, unnest([truth, predicted]) AS class, unnest([true, false]) AS is_truth FROM candidate_predictions)
    GROUP BY ALL
    HAVING bool_or(is_truth)
),
best_candidates AS (
    SELECT run_id, target, variant, model, first(c ORDER BY macro_f1 DESC, c) AS best_c
    FROM (SELECT run_id, target, variant, model, c, round(avg(f1), 12) AS macro_f1 FROM class_f1 GROUP BY ALL)
    GROUP BY ALL
),
-- The loss is convex in 1/T, so a local minimum within the bounds is the global minimum.
temperature_losses AS (
    SELECT run_id, target, variant,
        avg(cross_entropy(logits, list_position(classes, truth), temperature)) AS loss,
        avg(cross_entropy(logits, list_position(classes, truth), greatest(temperature / 1.01, 0.05))) AS loss_at_lower,
        avg(cross_entropy(logits, list_position(classes, truth), least(temperature * 1.01, 20))) AS loss_at_higher
    FROM validation_predictions
    GROUP BY ALL
),
abstention_thresholds AS (
    SELECT run_id, target, variant,
        any_value(abstention_threshold) AS recorded,
        min(confidence) FILTER (accuracy >= target_accuracy - 1e-12) AS expected
    FROM (
        SELECT *,
            avg((truth = predicted)::INT) OVER (PARTITION BY run_id, target, variant ORDER BY confidence DESC) AS accuracy
        FROM validation_predictions
    )
    JOIN classification_studies USING (run_id)
    GROUP BY ALL
)
SELECT run_id, 'fail', NULL::VARCHAR, concat(
    model, ' for ', target, ' under ', variant, ' has C = ', format_value(c), ' but validation gives ', format_value(best_c)
)
FROM classifiers
LEFT JOIN best_candidates USING (run_id, target, variant, model)
WHERE model IN ('logistic', 'svm') AND (c = best_c) IS NOT TRUE
UNION ALL
SELECT run_id, 'fail', NULL,
    concat(model, ' for ', target, ' under ', variant, ' has a hyperparameter that does not apply to it')
FROM classifiers
WHERE (c IS NOT NULL AND model NOT IN ('logistic', 'svm'))
    OR (coalesce(temperature, abstention_threshold) IS NOT NULL AND model <> 'logistic')
UNION ALL
SELECT run_id, 'fail', NULL, concat(
    'a candidate of ', model, ' for ', target, ' under ', variant, ' was not evaluated once on each validation record'
)
FROM (
    SELECT run_id, target, variant, model, count(*) AS prediction_count, count(DISTINCT record_id) AS record_count
    FROM tuning
    GROUP BY run_id, target, variant, model, c
)
LEFT JOIN (
    SELECT run_id, target, variant, model, count(*) AS expected_count
    FROM predictions
    WHERE partition = 'validation'
    GROUP BY ALL
) USING (run_id, target, variant, model)
WHERE (prediction_count = expected_count AND record_count = expected_count) IS NOT TRUE
UNION ALL
SELECT DISTINCT run_id, 'fail', NULL,
    concat(model, ' for ', target, ' under ', variant, ' was not tuned on its validation predictions')
FROM candidate_predictions AS candidate
JOIN classifiers AS selected USING (run_id, target, variant, model)
WHERE partition IS DISTINCT FROM 'validation' OR (candidate.c = selected.c AND predicted <> final_prediction)
UNION ALL
SELECT run_id, 'fail', NULL,
    concat('the temperature for ', target, ' under ', variant, ' does not minimize the validation loss')
FROM temperature_losses
WHERE (isfinite(loss) AND loss <= least(loss_at_lower, loss_at_higher) + 1e-5) IS NOT TRUE
UNION ALL
SELECT run_id, 'fail', NULL, concat(
    'the abstention threshold for ', target, ' under ', variant,
    ' is ', format_value(recorded), ' but validation gives ', format_value(expected)
)
FROM abstention_thresholds
WHERE recorded IS DISTINCT FROM expected
