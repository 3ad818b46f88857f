-- study: calibration
-- holds: Every fit image is normal. Each, except an update's corrections, was scored once, by a model that was fitted on exactly the other groups. No group or image is in two folds.
-- why: A model scores its training images too low, so the threshold would reject more good parts than it promises.
-- fix: Retire the run and fit again.
WITH calibrations AS (SELECT run_id, fit_id, folds FROM inspection_runs WHERE study = 'calibration'),
fold_inputs AS (FROM fold_images JOIN calibrations USING (fit_id)),
unscored_images AS (FROM update_images WHERE role <> 'calibration'),
images AS (
    SELECT run_id, position, path, group_id, given_group, is_anomaly, partition,
        manifest.content_sha256, manifest.pixel_sha256, fold, scored.pixel_sha256 AS scored_sha256
    FROM (
        SELECT * REPLACE (row_number() OVER (PARTITION BY run_id ORDER BY position) - 1 AS position)
        FROM split_manifest
        SEMI JOIN calibrations USING (run_id)
        ANTI JOIN unscored_images USING (run_id, path)
    ) AS manifest
    LEFT JOIN (SELECT run_id, path, given_group FROM dataset_images) USING (run_id, path)
    FULL JOIN (FROM fold_inputs WHERE role = 'scored') AS scored USING (run_id, path)
),
expected_training AS (
    SELECT run_id, folds.fold, path, pixel_sha256
    FROM images
    JOIN (SELECT DISTINCT run_id, fold FROM images) AS folds USING (run_id)
    WHERE folds.fold <> images.fold
    UNION ALL
    SELECT run_id, fold, path, pixel_sha256
    FROM unscored_images
    JOIN (SELECT DISTINCT run_id, fold FROM images) USING (run_id)
    ANTI JOIN images USING (run_id, fold, group_id)
    WHERE role = 'correction'
),
actual_training AS (SELECT run_id, fold, path, pixel_sha256 FROM fold_inputs WHERE role = 'learnt')
SELECT run_id, 'fail', path,
    concat('the model of fold ', fold, ' was fitted on ', path, ', or on different pixels under that path')
FROM (FROM actual_training EXCEPT ALL FROM expected_training)
UNION ALL
SELECT run_id, 'fail', path, concat('the model of fold ', fold, ' was not fitted on ', path)
FROM (FROM expected_training EXCEPT ALL FROM actual_training)
UNION ALL
SELECT run_id, 'fail', path, concat(path, ' is not a normal image that was scored exactly once')
FROM images
FULL JOIN (
    SELECT run_id, position, path, score FROM held_out_scores JOIN calibrations USING (fit_id)
) USING (run_id, position, path)
FULL JOIN (
    SELECT run_id, path, content_sha256 AS dataset_sha256, is_anomaly OR dropped OR given_split = 'test' AS is_ineligible
    FROM dataset_images
    SEMI JOIN calibrations USING (run_id)
    ANTI JOIN unscored_images USING (run_id, path)
) USING (run_id, path)
QUALIFY (
    score IS NOT NULL
    AND scored_sha256 = pixel_sha256
    AND content_sha256 = dataset_sha256
    AND partition = 'fit'
    AND NOT is_anomaly
    AND is_ineligible IS NOT TRUE
    AND count(*) OVER (PARTITION BY run_id, path) = 1
) IS NOT TRUE
UNION ALL
SELECT run_id, 'fail', min(path), concat(min(path), ' shares ', key_name, ' with an image of another fold')
FROM (
    SELECT *,
        unnest(['its pixels', 'its group', 'its given group']) AS key_name,
        unnest([pixel_sha256, group_id, given_group]) AS key
    FROM images
)
WHERE key IS NOT NULL
GROUP BY run_id, key_name, key
HAVING min(fold) <> max(fold)
UNION ALL
SELECT run_id, 'fail', correction.path,
    concat(correction.path, ' shows the part of ', images.path, ', but is in another group')
FROM unscored_images AS correction
JOIN images USING (run_id)
WHERE correction.group_id <> images.group_id
    AND (correction.pixel_sha256 = images.pixel_sha256 OR correction.given_group = images.given_group)
UNION ALL
SELECT run_id, 'fail', path, concat('synthetic defects were added to ', path, ', which no fold held out')
FROM painted_scores
JOIN calibrations USING (fit_id)
ANTI JOIN images USING (run_id, path)
UNION ALL
SELECT run_id, 'fail', NULL, 'the number of folds does not match the protocol'
FROM calibrations
LEFT JOIN images USING (run_id)
GROUP BY run_id, folds
HAVING count(DISTINCT fold) <> greatest(least(folds, count(DISTINCT group_id)), 2)
