-- For each run of `update`: the run that it started from.
CREATE VIEW updated_runs AS
SELECT run_id, fit_id, identity ->> '$.evidence.updated_run' AS predecessor_run_id
FROM published
SEMI JOIN inspection_runs USING (run_id)
WHERE (identity ->> '$.evidence.updated_run') IS NOT NULL;

-- The role of each image in a run of `update`. The paths of the images that an update added start with `(added)/`.
CREATE VIEW update_images AS
SELECT manifest.*, given_group, CASE
    WHEN partition = 'withheld' THEN if(manifest.is_anomaly, 'regression', 'withheld')
    WHEN starts_with(path, '(added)/') THEN 'correction'
    ELSE 'calibration'
END AS role
FROM split_manifest AS manifest
SEMI JOIN updated_runs USING (run_id)
LEFT JOIN (SELECT run_id, path, given_group FROM dataset_images) USING (run_id, path);
