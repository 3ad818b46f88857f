-- study: calibration
-- reads: other runs
-- holds: An updated model was trained on no anomalous image and no image of an anomalous part. Only its predecessor's original images set its threshold. It keeps every image that its predecessor has seen, and its version lists them with their roles.
-- why: A model that is trained on a defect accepts it. Corrections are not a random sample, so their scores would break the promised false-alarm rate.
-- fix: Retire the version, and update its predecessor again.
WITH trained_images AS (
    SELECT run_id, path, pixel_sha256 FROM updated_runs JOIN fit_images USING (fit_id)
    UNION
    SELECT run_id, path, pixel_sha256 FROM updated_runs JOIN fold_images USING (fit_id) WHERE role = 'learnt'
),
anomalous_images AS (FROM update_images WHERE is_anomaly),
-- A command may load a few runs only. It loads the predecessors of those that it validates.
compared_runs AS (FROM updated_runs WHERE predecessor_run_id IN (SELECT run_id FROM published WHERE loaded)),
inherited_images AS (
    SELECT compared_runs.run_id, path, pixel_sha256
    FROM compared_runs
    JOIN split_manifest ON split_manifest.run_id = predecessor_run_id
    WHERE partition IN ('fit', 'validation', 'withheld')
),
listed_images AS (
    SELECT run_id, path, pixel_sha256, group_id, role FROM version_images SEMI JOIN inspection_runs USING (run_id)
),
expected_images AS (
    SELECT run_id, path, pixel_sha256, group_id, role FROM update_images SEMI JOIN registrations USING (run_id)
)
SELECT run_id, 'fail', path, concat('the model was trained on ', path, ', which shows an anomalous part')
FROM trained_images
LEFT JOIN (SELECT run_id, path, group_id, given_group FROM update_images) USING (run_id, path)
WHERE (run_id, pixel_sha256) IN (SELECT (run_id, pixel_sha256) FROM anomalous_images)
    OR (run_id, group_id) IN (SELECT (run_id, group_id) FROM anomalous_images)
    OR (run_id, given_group) IN (SELECT (run_id, given_group) FROM anomalous_images WHERE given_group IS NOT NULL)
UNION ALL
SELECT run_id, 'fail', path, concat(path, ' is missing from the split or differs from the dataset')
FROM (FROM dataset_images SEMI JOIN updated_runs USING (run_id)) AS original
FULL JOIN update_images AS manifest USING (run_id, path)
WHERE (manifest.is_anomaly, manifest.content_sha256) IS DISTINCT FROM (original.is_anomaly, original.content_sha256)
    OR partition NOT IN ('fit', 'withheld')
UNION ALL
SELECT run_id, 'fail', path, concat(path, ' set the threshold, but is not an original image of the predecessor')
FROM updated_runs
JOIN held_out_scores USING (fit_id)
LEFT JOIN update_images USING (run_id, path)
WHERE role IS DISTINCT FROM 'calibration' OR (
    run_id IN (SELECT run_id FROM compared_runs)
    AND (run_id, path, pixel_sha256) NOT IN (SELECT (run_id, path, pixel_sha256) FROM inherited_images)
)
UNION ALL
SELECT run_id, 'fail', path, concat('the predecessor has seen ', path, ', which this model does not list')
FROM inherited_images
ANTI JOIN update_images USING (run_id, pixel_sha256)
UNION ALL
SELECT DISTINCT run_id, 'fail', path, concat('version_images does not match the run for ', path)
FROM ((FROM listed_images EXCEPT ALL FROM expected_images) UNION (FROM expected_images EXCEPT ALL FROM listed_images))
UNION ALL
SELECT successor.run_id, 'fail', NULL, concat('the run is no update of ', name, '@', successor.predecessor)
FROM (FROM registrations SEMI JOIN inspection_runs USING (run_id)) AS successor
JOIN registrations AS earlier USING (name)
LEFT JOIN updated_runs ON updated_runs.run_id = successor.run_id
WHERE earlier.version = successor.predecessor AND predecessor_run_id IS DISTINCT FROM earlier.run_id
UNION ALL
SELECT run_id, 'warn', NULL, concat('the predecessor ', predecessor_run_id, ' is not in this warehouse')
FROM updated_runs
WHERE predecessor_run_id NOT IN (SELECT run_id FROM published)
