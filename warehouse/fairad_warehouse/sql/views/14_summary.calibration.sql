CREATE VIEW calibration_runs AS
SELECT run_id, fit_id, gated.protocol, gated.category, gated.model, gated.seed, accepted, run.threshold,
    metric_values.* EXCLUDE (run_id),
    sizes.* EXCLUDE (run_id),
    least(folds, parts) AS folds,
    downscale_factor AS shrinkage,
    (profile ->> '$.latency.milliseconds')::DOUBLE AS latency_ms,
    label
FROM gated_runs AS gated
JOIN verdicts USING (run_id)
LEFT JOIN inspection_runs AS run USING (run_id)
LEFT JOIN input_scales USING (run_id)
LEFT JOIN version_labels USING (run_id)
LEFT JOIN stored_profiles ON owner_id = fit_id
LEFT JOIN (
    SELECT run_id,
        max(value) FILTER (metric = 'promised_false_alarm_rate') AS promised_false_alarm_rate,
        max(value) FILTER (metric = 'false_alarm_upper_bound') AS false_alarm_upper_bound
    FROM metrics
    GROUP BY run_id
) AS metric_values USING (run_id)
LEFT JOIN (
    -- The images that set the threshold, which an update's corrections and regression cases do not.
    SELECT run_id, count(*) AS photos, count(DISTINCT group_id) AS parts
    FROM split_manifest
    JOIN inspection_runs USING (run_id)
    SEMI JOIN held_out_scores USING (fit_id, path)
    GROUP BY run_id
) AS sizes USING (run_id)
WHERE gated.study = 'calibration';

/** One row per current run of `fit` or `update`, with its threshold and its guarantee. An unreadable run keeps its row,
with NULL in most columns.
@inherit runs(run_id, protocol, category, model, seed)
@inherit thresholds(fit_id, threshold)
@inherit summary(accepted, shrinkage)
@column promised_false_alarm_rate The false positive rate that the conformal threshold guarantees, on average over
    calibration sets. From 0 to 1.
@column false_alarm_upper_bound The one-sided 95% upper bound on this threshold's false positive rate. From 0 to 1.
@column photos The number of images that set the threshold. It omits those that an update added.
@column parts The number of groups among those images.
@column folds The number of cross-fitting folds.
@column latency_ms The median time to resize and score one decoded image when the model was fitted, in milliseconds.
    NULL for a fit of 0.2.0.
@column label The model version, as `NAME@N`. NULL for a fit without a name.
*/
CREATE VIEW fit_summary AS
FROM calibration_runs
WHERE run_id IN (SELECT run_id FROM current_runs)
ORDER BY category, model, protocol, seed;

/** The ten highest-scoring held-out images of each current run of `fit` or `update`.
@inherit runs(run_id)
@inherit suspects(rank, path, score)
@column threshold_without The threshold without this image and those ranked before it, from the same scores.
*/
CREATE VIEW suspect_thresholds AS
SELECT run_id, rank, path, score, cross_fit_thresholds.threshold AS threshold_without
FROM inspection_runs
JOIN suspects USING (fit_id)
JOIN cross_fit_thresholds USING (run_id)
WHERE excluded_count = rank;

-- An image that reaches the threshold without the defect is not counted: the threshold is one of the held-out scores,
-- and any change would push that image over it.
/** One row per current run of `fit` or `update`, and size and contrast of synthetic defect.
@inherit runs(run_id)
@inherit painted_scores(size, contrast)
@column painted The number of synthetic defects on images that score below the threshold without them.
@column found The number of those that score above the threshold.
*/
CREATE VIEW painted_results AS
SELECT run_id, size, contrast,
    count(*) FILTER (is_below_threshold) AS painted,
    count(*) FILTER (is_below_threshold AND synthetic_score > threshold) AS found
FROM (
    SELECT run_id, size, contrast, threshold, synthetic.score AS synthetic_score,
        original.score < threshold AND NOT is_close(original.score, threshold, tolerance := 1e-4) AS is_below_threshold
    FROM inspection_runs
    JOIN painted_scores AS synthetic USING (fit_id)
    JOIN held_out_scores AS original USING (fit_id, path)
)
GROUP BY ALL;
