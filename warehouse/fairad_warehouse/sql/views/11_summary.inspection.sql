-- One row for each gated inspection run. An unreadable run keeps its row, with `accepted` false.
CREATE VIEW run_summaries AS
WITH primary_metrics AS (
    SELECT run_id,
        max(value) FILTER (metric = 'image_auroc') AS image_auroc,
        max(value) FILTER (metric = 'image_average_precision') AS image_average_precision,
        try_cast(max(value) FILTER (metric = 'true_positives') AS BIGINT) AS true_positives,
        try_cast(max(value) FILTER (metric = 'false_positives') AS BIGINT) AS false_positives,
        try_cast(max(value) FILTER (metric = 'false_negatives') AS BIGINT) AS false_negatives,
        try_cast(max(value) FILTER (metric = 'true_negatives') AS BIGINT) AS true_negatives,
        max(value) FILTER (metric = 'precision') AS "precision",
        max(value) FILTER (metric = 'recall') AS recall,
        max(value) FILTER (metric = 'f1_score') AS f1_score,
        max(value) FILTER (metric = 'false_alarm_rate') AS false_alarm_rate,
        max(value) FILTER (metric = 'expected_false_alarm_rate') AS expected_false_alarm_rate,
        max(value) FILTER (metric = 'pixel_auroc') AS pixel_auroc,
        max(value) FILTER (metric = 'pixel_average_precision') AS pixel_average_precision,
        max(value) FILTER (metric = 'pixel_aupro') AS pixel_aupro,
        max(value) FILTER (metric = 'pixel_f1') AS pixel_f1,
        max(value) FILTER (metric = 'pixel_aupimo') AS pixel_aupimo
    FROM metrics
    GROUP BY run_id
),
secondary_metrics AS (
    PIVOT metrics ON metric IN (
        'pixel_aupro_05', 'pixel_seg_f1', 'pixel_spro', 'pixel_spro_logical', 'pixel_spro_structural',
        'oracle_f1_max', 'oracle_pg2', 'oracle_pb2', 'oracle_pixel_f1_max',
        'own_threshold', 'own_f1_score', 'own_recall', 'own_false_alarm_rate'
    ) USING max(value) GROUP BY run_id
),
sizes AS (
    SELECT run_id,
        count(*) FILTER (partition = 'fit') AS train_normal,
        count(*) FILTER (partition = 'validation') AS val_normal,
        count(*) FILTER (partition = 'test') AS test_total
    FROM split_manifest
    GROUP BY run_id
),
model_sizes AS (
    SELECT run_id, sum(bytes)::BIGINT AS model_bytes FROM files WHERE file LIKE 'model/%' GROUP BY run_id
)
SELECT run_id, gated.protocol, gated.category, gated.model, gated.seed, accepted, fitting,
    primary_metrics.* EXCLUDE (run_id)
        REPLACE (coalesce(expected_false_alarm_rate, expected_fpr) AS expected_false_alarm_rate),
    run.threshold, threshold_source,
    if(image_only, NULL, coalesce(resolution::VARCHAR, if(image_only IS NULL, NULL, 'native'))) AS resolution,
    if(image_only, NULL, run.resolution) AS canonical_height,
    if(image_only, NULL, run.resolution) AS canonical_width,
    evaluation.aupimo_fpr_lower, evaluation.aupimo_fpr_upper, evaluation.aupimo_num_thresholds, metric_code,
    latency_ms, model_bytes, dataset, run.dataset_version, split_seed, validation_fraction,
    train_normal, val_normal, test_total, fit_digest, validation_digest, test_digest,
    coalesce(run.fit_id, tested_fit_id) AS fit_id,
    device,
    downscale_factor AS shrinkage,
    tested_run, shots, one_model, stress,
    secondary_metrics.* EXCLUDE (run_id)
FROM gated_runs AS gated
JOIN verdicts USING (run_id)
LEFT JOIN inspection_runs AS run USING (run_id)
LEFT JOIN primary_metrics USING (run_id)
LEFT JOIN secondary_metrics USING (run_id)
LEFT JOIN sizes USING (run_id)
LEFT JOIN model_sizes USING (run_id)
LEFT JOIN pixel_evaluation AS evaluation USING (run_id)
LEFT JOIN freezes USING (run_id)
LEFT JOIN input_scales USING (run_id)
LEFT JOIN tested_models USING (run_id)
LEFT JOIN (SELECT fit_id, device FROM fits) USING (fit_id)
WHERE coalesce(gated.study, 'inspection') = 'inspection';

/** One row per current inspection run, without stress tests and runs on validation: its metrics, threshold and evidence. Intervals are in
`metrics`. The pixel metrics are NULL in an image-only run. An unreadable run keeps its row, with NULL in most
columns.
@inherit runs(run_id, protocol, category, model, seed, dataset, dataset_version, split_seed, fitting)
@inherit runs(threshold, threshold_source, fit_digest, validation_digest, test_digest)
@inherit fits(fit_id)
@inherit fits(device) It is also NULL in a run of `test`.
@inherit freezes(latency_ms) NULL for an imported model.
@inherit pixel_evaluation(aupimo_fpr_lower, aupimo_fpr_upper, aupimo_num_thresholds, metric_code) NULL in an image-only
    run.
@column accepted Whether the run passes the gate: no check has the status `fail`. Use no result of a run that does not.
@column image_auroc The area under the ROC curve of the test images' scores. From 0 to 1, and 0.5 is chance.
@column image_average_precision The average precision of the test images' scores. From 0 to 1, and chance is the
    fraction of anomalous images.
@column true_positives The number of anomalous test images that are flagged. NULL without a threshold.
@column false_positives The number of normal test images that are flagged. NULL without a threshold.
@column false_negatives The number of anomalous test images that are not flagged. NULL without a threshold.
@column true_negatives The number of normal test images that are not flagged. NULL without a threshold.
@column precision The fraction of the flagged test images that are anomalous. NULL without a threshold, or if none is
    flagged.
@column recall The fraction of the anomalous test images that are flagged. NULL without a threshold.
@column f1_score The harmonic mean of precision and recall. From 0 to 1. NULL without a threshold.
@column false_alarm_rate The false positive rate: the fraction of the normal test images that are flagged. NULL without
    a threshold.
@column expected_false_alarm_rate The false positive rate that the threshold's rank among the validation scores
    predicts, or that `fit` guaranteed. From 0 to 1. NULL if the threshold is absent or was chosen by hand.
@column pixel_auroc The AUROC of all test pixels, pooled. From 0 to 1. NULL in an image-only run.
@column pixel_average_precision The average precision of all test pixels, pooled. From 0 to 1. NULL in an image-only
    run.
@column pixel_aupro The normalized area under the per-region overlap curve, up to a false positive rate of 0.3. From 0
    to 1. NULL in an image-only run.
@column pixel_aupro_05 Like `pixel_aupro`, up to a false positive rate of 0.05. NULL in an image-only run, and in format
    1.
@column pixel_aupimo The mean of `scores.aupimo` over the anomalous test images. From 0 to 1. NULL in an image-only run.
@column pixel_f1 The F1 score of all test pixels at `pixel_evaluation.pixel_threshold`. From 0 to 1. NULL without
    validation maps.
@column pixel_seg_f1 MVTec AD 2's SegF1: the pixel F1 score at the validation maps' mean plus three standard deviations.
    From 0 to 1. NULL without validation maps, and in format 1.
@column pixel_spro The mean of `pixel_spro_logical` and `pixel_spro_structural`. NULL if either is.
@column pixel_spro_logical The normalized area under the saturated PRO curve of logical anomalies, up to a false
    positive rate of 0.05. From 0 to 1. NULL except on MVTec LOCO at native resolution.
@column pixel_spro_structural Like `pixel_spro_logical`, for structural anomalies. NULL except on MVTec LOCO at native
    resolution.
@column oracle_f1_max The highest image F1 score at any threshold. An oracle metric selects its threshold on the test
    set, so it is optimistic. From 0 to 1. NULL in format 1.
@column oracle_pg2 PG2, an oracle metric: the fraction of the normal test images that pass when 2% of the anomalous ones
    do. NULL in format 1.
@column oracle_pb2 PB2, an oracle metric: the fraction of the anomalous test images that are flagged when 2% of the
    normal ones are. NULL in format 1.
@column oracle_pixel_f1_max The highest pixel F1 score at any threshold, an oracle metric. From 0 to 1. NULL in an
    image-only run, and in format 1.
@column resolution The side length of the evaluated maps and masks in pixels, as text, or `native`. NULL in an
    image-only run.
@column canonical_height The height of the evaluated maps, in pixels. NULL at native resolution, and in an image-only
    run.
@column canonical_width The width of the evaluated maps, in pixels. NULL at native resolution, and in an image-only run.
@column model_bytes The size of the model's files, in bytes. NULL for an imported model, and in a run of `test`.
@column validation_fraction The protocol's fraction of the normal training images or groups to hold out.
@column train_normal The number of images in the fit partition. It is 0 in a run of `test`.
@column val_normal The number of images in the validation partition. It is 0 in a run of `test`.
@column test_total The number of test images.
@column shrinkage The downscale factor: pixels of the median image per pixel of the model's input, on the axis where
    that is larger. NULL for an imported model, and in format 1.
@column tested_run The id of the run whose stored model is tested. NULL except in a run of `test`.
@column shots The number of fit images per category in a few-shot run. NULL in other runs.
@column one_model Whether one model was trained on several categories.
@column stress Always NULL, since stress tests are in `stress_summary`.
@column own_threshold The threshold from the validation images of this category alone. NULL except in a one-model run.
@column own_f1_score `f1_score` at `own_threshold`. NULL except in a one-model run.
@column own_recall `recall` at `own_threshold`. NULL except in a one-model run.
@column own_false_alarm_rate `false_alarm_rate` at `own_threshold`. NULL except in a one-model run.
*/
CREATE VIEW summary AS
FROM run_summaries
WHERE run_id IN (SELECT run_id FROM current_runs) AND stress IS NULL AND NOT is_on_validation(protocol)
ORDER BY protocol, category, dataset_version, model, seed;

/** One row per stored run with a test set, except stress tests: the number of trials on exactly its test images,
including retired, replaced and rejected runs.
@inherit runs(run_id)
@column models_tried The number of distinct models, ignoring their settings.
@column settings_tried The number of distinct combinations of model, settings and protocol.
@column runs_tried The number of runs, including this one.
*/
CREATE VIEW test_set_trials AS
SELECT run_id,
    count(DISTINCT split_part(model, '[', 1)) OVER same_images AS models_tried,
    count(DISTINCT concat(model, chr(10), protocol)) OVER same_images AS settings_tried,
    count(*) OVER same_images AS runs_tried
FROM (
    SELECT run_id, sha256(string_agg(content_sha256, '' ORDER BY content_sha256)) AS test_set
    FROM split_manifest
    WHERE partition = 'test'
    GROUP BY run_id
)
JOIN published USING (run_id)
WHERE protocol NOT LIKE '%+stress-%'
WINDOW same_images AS (PARTITION BY test_set);
