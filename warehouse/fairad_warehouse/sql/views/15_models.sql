-- The model and threshold behind each run of a detector. A test refers to the fit that it tested.
-- Fits with equal images, files, settings, code and probe score share a `model_key`, so a refit keeps its tests.
CREATE VIEW model_runs AS
WITH run_fits AS (
    SELECT run_id, study, protocol, series, identity,
        coalesce(fit_id, identity ->> '$.evidence.tested_threshold.fit_id') AS fit_id,
        coalesce(identity ->> '$.evidence.tested_run', run_id) AS source_run
    FROM published
    WHERE loaded AND study IN ('inspection', 'calibration')
),
model_keys AS (
    SELECT fit_id, sha256(concat_ws(
        chr(10), model_sha256, witness_score,
        json_extract(identity, ['detector', 'settings', 'preprocessing', 'code', 'named_files', 'fit_images'])
    )) AS model_key
    FROM fits
    JOIN fit_identities USING (fit_id)
    WHERE model_sha256 IS NOT NULL
),
retirement_reasons AS (
    SELECT retired_id, arg_min(reason, decided_at) AS reason
    FROM (SELECT unnest([run_id, fit_id]) AS retired_id, reason, decided_at FROM decisions WHERE kind = 'retirement')
    GROUP BY retired_id
)
SELECT run_id, run_fits.fit_id, coalesce(model_key, run_fits.fit_id) AS model_key, threshold,
    run_fits.study = 'inspection' AND (identity ->> '$.evidence.stressed_run') IS NULL
        AND NOT is_on_validation(protocol) AS is_test,
    -- A failed repetition removes a test from `current_runs`, but does not withdraw its result.
    is_test AND run_retirement.reason IS NULL AND run_id NOT IN (SELECT run_id FROM replaced_tests) AND (
        run_id IN (SELECT run_id FROM current_runs) OR series IN (SELECT series FROM failed_requests)
    ) AS is_current_test,
    run_retirement.reason AS run_retirement_reason,
    coalesce(source_retirement.reason, fit_retirement.reason) AS model_retirement_reason
FROM run_fits
LEFT JOIN model_keys USING (fit_id)
LEFT JOIN (SELECT run_id, threshold FROM runs) USING (run_id)
LEFT JOIN retirement_reasons AS run_retirement ON run_retirement.retired_id = run_id
LEFT JOIN retirement_reasons AS source_retirement ON source_retirement.retired_id = source_run
LEFT JOIN retirement_reasons AS fit_retirement ON fit_retirement.retired_id = run_fits.fit_id;

/** One row per run whose fit has a profile: what was measured besides its scores.
@inherit thresholds(run_id, fit_id)
@column profile A JSON object with `latency`, `onnx_latency`, `max_latency_ms`, `augmentation` and `fold_augmentations`.
*/
CREATE VIEW fit_profiles AS
SELECT run_id, fit_id, profile FROM model_runs JOIN stored_profiles ON owner_id = fit_id;

-- Each run of a detector, paired with every current or retired test of its model at any threshold.
CREATE VIEW model_tests AS
SELECT subject.run_id, test.run_id AS test_run, test.threshold AS test_threshold,
    coalesce(test.fit_id = subject.fit_id AND test.threshold = subject.threshold, false) AS is_same_threshold,
    test.run_retirement_reason AS retirement_reason
FROM model_runs AS subject
JOIN model_runs AS test USING (model_key)
WHERE test.is_current_test OR (test.is_test AND test.run_retirement_reason IS NOT NULL);

-- For each test, the fits and thresholds that were tried on any of its images, in retired and replaced runs too.
CREATE VIEW threshold_trials AS
WITH test_sets AS (
    SELECT run_id, list(pixel_sha256 ORDER BY pixel_sha256) AS images, hash(images) AS test_set
    FROM split_manifest
    SEMI JOIN (FROM model_runs WHERE is_test) USING (run_id)
    WHERE partition = 'test'
    GROUP BY run_id
),
set_images AS (SELECT test_set, unnest(images) AS image FROM (SELECT DISTINCT ON (test_set) * FROM test_sets)),
overlapping_sets AS (
    SELECT DISTINCT own.test_set, other.test_set AS other_set
    FROM set_images AS own
    JOIN set_images AS other USING (image)
),
trial_counts AS (
    SELECT overlapping_sets.test_set,
        count(DISTINCT model_key) AS models_tried,
        count(DISTINCT (model_key, threshold)) AS thresholds_tried
    FROM overlapping_sets
    JOIN test_sets ON test_sets.test_set = other_set
    JOIN model_runs USING (run_id)
    GROUP BY ALL
)
SELECT run_id, models_tried, thresholds_tried FROM test_sets JOIN trial_counts USING (test_set);
