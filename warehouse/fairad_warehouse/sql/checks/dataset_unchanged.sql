-- study: inspection, calibration
-- reads: other runs
-- holds: With `--deep`, the images and masks still have the hashes that the run recorded, if the dataset is still present. Warns of an image whose label has changed.
-- why: The result was measured on files or labels that have since changed.
-- fix: Run the model again on the current dataset, which turns a failure into a warning.
WITH run_versions AS (
    SELECT run_id,
        requested_at < max(requested_at) OVER same_model
            AND dataset_version <> arg_max(dataset_version, requested_at) OVER same_model AS is_superseded
    FROM inspection_runs AS run
    JOIN gated_runs USING (run_id)
    WINDOW same_model AS (PARTITION BY dataset, run.category, run.model, is_on_validation(run.protocol))
)
SELECT run_id, if(is_superseded OR on_disk.path IS NULL, 'warn', 'fail'), path,
    concat(path, if(on_disk.path IS NULL, ' is missing from the dataset', ' or its mask has changed'))
FROM dataset_images AS recorded
JOIN run_versions USING (run_id)
LEFT JOIN deep_dataset_images AS on_disk USING (run_id, path)
WHERE run_id IN (SELECT run_id FROM deep_runs WHERE dataset_present) AND (
    recorded.content_sha256 IS DISTINCT FROM on_disk.content_sha256
    OR (recorded.mask_sha256 IS NOT NULL AND recorded.mask_sha256 IS DISTINCT FROM on_disk.mask_sha256)
)
UNION ALL
-- Only a warning, as for an image that was moved to another label's directory: correcting labels is a supported workflow.
SELECT run_id, 'warn', path, concat(path, ' is now labeled ', if(on_disk.is_anomaly, 'anomalous', 'normal'))
FROM deep_dataset_images AS on_disk
JOIN dataset_images AS recorded USING (run_id, path)
WHERE on_disk.is_anomaly <> recorded.is_anomaly
UNION ALL
SELECT run_id, 'n/a', NULL, if(dataset_present IS NULL, 'requires --deep', 'the dataset is not at its recorded path')
FROM inspection_runs
LEFT JOIN deep_runs USING (run_id)
WHERE dataset_present IS NOT TRUE
UNION ALL
SELECT run_id, 'attested', NULL, 'the bundle has no images' FROM inspection_runs, bundle
