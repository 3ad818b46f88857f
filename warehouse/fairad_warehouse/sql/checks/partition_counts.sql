-- study: inspection
-- binds: the protocols that name it
-- holds: The partitions are disjoint and exhaustive, all fit and validation images are normal, and an official category has its official counts.
-- why: The results of a model that is fitted on more images, or tested on fewer, are not comparable with others.
-- fix: Restore the dataset and run again. If it is your own and only shares a name with an MVTec AD category, pass --own-data.
WITH assignment_errors AS (
    SELECT run_id, path, CASE
        WHEN original.path IS NULL THEN 'is not in the dataset'
        WHEN dropped AND (given_split = evaluated_split OR NOT leaks_dropped) THEN 'was dropped, which the protocol does not allow'
        WHEN dropped THEN if(partition IS NULL, NULL, 'is marked as dropped but is in a partition')
        WHEN partition IS NULL THEN 'is in no partition'
        WHEN count(*) OVER (PARTITION BY run_id, path) > 1 THEN 'is listed more than once'
        WHEN (manifest.is_anomaly, manifest.defect_type, manifest.content_sha256)
            IS DISTINCT FROM (original.is_anomaly, original.defect_type, original.content_sha256)
            THEN 'has a different label or content than in the dataset'
        WHEN manifest.is_anomaly AND partition <> 'test' THEN concat('is anomalous but in ', partition)
        WHEN partition = 'spare' AND shots IS NULL THEN 'is a spare image, but the protocol is not few-shot'
        WHEN NOT is_in_category(path, category, one_model)
            THEN if(given_split = evaluated_split OR partition = 'test', 'is another category''s test image', NULL)
        WHEN (given_split IS NULL) <> drawn_test THEN 'was not split as the protocol specifies'
        WHEN (given_split = evaluated_split) <> (partition = 'test')
            OR (supplied_validation AND (given_split = 'validation') <> (partition = 'validation'))
            THEN concat('moved from ', given_split, ' to ', partition)
    END AS message
    FROM split_manifest AS manifest
    FULL JOIN dataset_images AS original USING (run_id, path)
    JOIN (SELECT *, if(is_on_validation(protocol), 'validation', 'test') AS evaluated_split FROM inspection_runs)
        USING (run_id)
),
partition_sizes AS (
    SELECT run_id,
        count(*) FILTER (partition = 'fit') AS fit_count,
        count(*) FILTER (partition = 'validation') AS validation_count,
        count(DISTINCT group_id) FILTER (partition = 'validation') AS validation_group_count,
        count(DISTINCT group_id) FILTER (partition <> 'test') AS training_group_count
    FROM split_manifest
    JOIN inspection_runs USING (run_id)
    WHERE is_in_category(path, category, one_model)
    GROUP BY run_id
),
dataset_sizes AS (
    SELECT run_id, count(*) FILTER (given_split <> 'test') AS train, count(*) FILTER (given_split = 'test') AS test
    FROM dataset_images
    JOIN inspection_runs USING (run_id)
    WHERE is_in_category(path, category, one_model)
    GROUP BY run_id
)
SELECT run_id, 'fail', path, concat(path, ' ', message) FROM assignment_errors WHERE message IS NOT NULL
UNION ALL
SELECT run_id, 'fail', NULL, concat(
    'a split of ', format_value(fit_count), ' fit and ', format_value(validation_count),
    ' validation images does not match validation_fraction=', validation_fraction
)
FROM inspection_runs
LEFT JOIN partition_sizes USING (run_id)
WHERE NOT coalesce(
    fit_count > 0
        AND validation_count > 0
        AND (supplied_validation OR validation_group_count = ceil(validation_fraction * training_group_count)),
    false
)
UNION ALL
SELECT run_id, 'fail', NULL, concat(
    category, ' has ', actual.train, ' training and ', actual.test, ' test images, and the official one ',
    official.train, ' and ', official.test, '; pass --own-data if it is your own dataset'
)
FROM inspection_runs
JOIN official_counts AS official USING (category)
JOIN dataset_sizes AS actual USING (run_id)
WHERE own_data IS NOT TRUE AND (actual.train <> official.train OR actual.test <> official.test)
