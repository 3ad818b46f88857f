-- The gated inspection and calibration runs, with their protocol parameters as typed columns.
CREATE VIEW inspection_runs AS
SELECT runs.*, protocol_values.* EXCLUDE (run_id),
    concat_ws('/', runs.protocol, runs.dataset_version, runs.category) AS comparison
FROM runs
JOIN (
    SELECT run_id,
        try_cast(max(value) FILTER (name = 'validation_fraction') AS DOUBLE) AS validation_fraction,
        try_cast(max(value) FILTER (name = 'split_seed') AS BIGINT) AS protocol_split_seed,
        try_cast(max(value) FILTER (name = 'threshold_quantile') AS DOUBLE) AS threshold_quantile,
        try_cast(max(value) FILTER (name = 'conformal_rate') AS DOUBLE) AS conformal_rate,
        try_cast(max(value) FILTER (name = 'resolution') AS BIGINT) AS resolution,  -- NULL when native
        try_cast(max(value) FILTER (name = 'aupimo_fpr_lower') AS DOUBLE) AS aupimo_fpr_lower,
        try_cast(max(value) FILTER (name = 'aupimo_fpr_upper') AS DOUBLE) AS aupimo_fpr_upper,
        try_cast(max(value) FILTER (name = 'aupimo_num_thresholds') AS BIGINT) AS aupimo_num_thresholds,
        try_cast(max(value) FILTER (name = 'resamples') AS BIGINT) AS resamples,
        bool_or(name = 'image_only' AND value = 'true') AS image_only,
        bool_or(name = 'unlinked' AND value = 'true') AS unlinked,
        bool_or(name = 'conformal_groups' AND value = 'true') AS conformal_groups,
        bool_or(name = 'grouped' AND value = 'true') AS grouped,
        bool_or(name = 'drawn_test' AND value = 'true') AS drawn_test,
        bool_or(name = 'supplied_validation' AND value = 'true') AS supplied_validation,
        bool_or(name = 'leaks_dropped' AND value = 'true') AS leaks_dropped,
        bool_or(name = 'frozen' AND value = 'true') AS frozen,
        bool_or(name = 'one_model' AND value = 'true') AS one_model,
        try_cast(max(value) FILTER (name = 'shots') AS BIGINT) AS shots,
        nullif(max(value) FILTER (name = 'stress'), 'none') AS stress,
        try_cast(max(value) FILTER (name = 'false_alarms') AS DOUBLE) AS false_alarms,
        try_cast(max(value) FILTER (name = 'folds') AS BIGINT) AS folds
    FROM parameters
    GROUP BY run_id
) AS protocol_values USING (run_id)
WHERE run_id IN (SELECT run_id FROM gated_runs WHERE readable AND study IN ('inspection', 'calibration'));

/** `fit_images` by run: one row per run and image that its model was trained on.
@inherit runs(run_id)
@inherit fit_images(position, path, pixel_sha256, rows_offered, coreset_rows, coreset_ranks)
*/
CREATE VIEW fit_evidence AS
SELECT run_id, fit_images.* EXCLUDE (fit_id) FROM published JOIN fit_images USING (fit_id);

/** One row per stored run and test image, with its score and its label. For a run with
`--evaluate-on validation`, it has the evaluated validation images.
@inherit scores(run_id, path, position, score, flagged, aupimo)
@inherit split_manifest(is_anomaly, defect_type, group_id, mask_rule)
*/
CREATE VIEW test_scores AS
SELECT run_id, path, scores.position, is_anomaly, defect_type, group_id, score, flagged, aupimo, mask_rule
FROM scores
JOIN split_manifest USING (run_id, partition, path)
WHERE partition = 'test';

-- The number of image pixels per model input pixel, and the median defect width in image pixels.
CREATE VIEW input_scales AS
SELECT run_id,
    try_cast(identity ->> '$.evidence.shrinkage' AS DOUBLE) AS downscale_factor,
    try_cast(identity ->> '$.evidence.defect_width' AS DOUBLE) AS defect_width
FROM published
SEMI JOIN inspection_runs USING (run_id);

-- For each run that tests a stored model on new data: the model and threshold that the run's identity records.
CREATE VIEW tested_models AS
SELECT run_id,
    identity ->> '$.evidence.tested_run' AS tested_run,
    identity ->> '$.evidence.tested_threshold.fit_id' AS tested_fit_id,
    identity -> '$.evidence.tested_threshold' AS tested_threshold,
    identity ->> '$.evidence.model_sha256' AS tested_sha256,
    identity ->> '$.evidence.seen_images' AS seen_digest,
    identity ->> '$.evidence.left_out' AS excluded_digest,
    try_cast(identity ->> '$.evidence.expected_false_alarm_rate' AS DOUBLE) AS expected_fpr,
    identity ->> '$.evidence.stressed_run' AS stressed_run
FROM published
SEMI JOIN (FROM inspection_runs WHERE frozen) USING (run_id);

/** One row per fit and held-out normal image, ranked by score. The first are the likeliest to be mislabeled.
@inherit held_out_scores(fit_id, path, score)
@column rank The image's rank within its fit, from 1 for the highest score.
*/
CREATE VIEW suspects AS
SELECT fit_id, path, score, row_number() OVER (PARTITION BY fit_id ORDER BY score DESC, path) AS rank
FROM held_out_scores;

-- The conformal threshold of each calibration after excluding its 0 to 10 highest-scoring images.
-- Each group has a total weight of 1.
CREATE VIEW cross_fit_thresholds AS
WITH weighted_scores AS (
    SELECT run_id, excluded_count, score, false_alarms,
        1 / count(*) OVER (PARTITION BY run_id, excluded_count, group_id) AS weight
    FROM inspection_runs
    JOIN suspects USING (fit_id)
    JOIN split_manifest USING (run_id, path)
    JOIN range(11) AS counts (excluded_count) ON rank > excluded_count
    WHERE study = 'calibration'
),
cumulative_weights AS (
    SELECT *,
        round(sum(weight) OVER (PARTITION BY run_id, excluded_count)) AS group_count,
        sum(weight) OVER (PARTITION BY run_id, excluded_count ORDER BY score) AS cumulative_weight,
        greatest(coalesce(false_alarms, 0.05), 1 / (group_count + 1)) AS target_fpr
    FROM weighted_scores
)
SELECT run_id, excluded_count, group_count::BIGINT AS group_count, target_fpr,
    min(score) AS threshold,
    min(cumulative_weight) AS accepted_weight
FROM cumulative_weights
WHERE cumulative_weight >= (group_count + 1) * (1 - target_fpr) - 1e-9
GROUP BY ALL;

-- The combined hash of each run's model files. `file[7:]` removes the prefix `model/`.
CREATE VIEW stored_models AS
SELECT run_id, sha256(string_agg(concat(file[7:], ':', sha256), chr(10) ORDER BY file)) AS stored_sha256
FROM files
WHERE file LIKE 'model/%'
GROUP BY run_id;

-- Under the one-model protocol, every path starts with its category.
CREATE MACRO is_in_category(path, category, one_model) AS NOT one_model OR starts_with(path, category || '/');
