-- study: inspection
-- binds: the protocols that name it
-- holds: A stored model is tested on all images except those that it has seen and other images of their groups. Warns of the excluded images.
-- why: Images that the model was fitted or calibrated on would inflate its test metrics.
-- fix: On a failure, retire the run and test again. A warning needs no action: these images are not counted.
WITH images AS (
    SELECT run_id, path, original.given_group, pixel_sha256, dropped, partition,
        (manifest.is_anomaly, manifest.defect_type, manifest.content_sha256)
            IS DISTINCT FROM (original.is_anomaly, original.defect_type, original.content_sha256) AS metadata_differs
    FROM dataset_images AS original
    FULL JOIN split_manifest AS manifest USING (run_id, path)
    SEMI JOIN tested_models USING (run_id)
),
digest_inputs AS (
    SELECT run_id, seen_digest, excluded_digest, seen_listing, excluded_listing
    FROM tested_models
    LEFT JOIN (
        SELECT run_id, string_agg(
            concat(pixel_sha256, chr(9), given_group), chr(10) ORDER BY pixel_sha256, concat(given_group)
        ) AS seen_listing
        FROM seen_images
        GROUP BY run_id
    ) USING (run_id)
    LEFT JOIN (
        SELECT run_id, string_agg(path, chr(10) ORDER BY path) AS excluded_listing
        FROM images
        WHERE dropped
        GROUP BY run_id
    ) USING (run_id)
)
SELECT run_id, 'fail', path, concat(path, ' was tested, though the model has seen it or its part')
FROM images
WHERE partition IS NOT NULL AND (
    dropped
    OR (run_id, pixel_sha256) IN (SELECT (run_id, pixel_sha256) FROM seen_images)
    OR (run_id, given_group) IN (
        SELECT (run_id, given_group)
        FROM (FROM seen_images UNION ALL BY NAME FROM images WHERE dropped)
        WHERE given_group IS NOT NULL
    )
)
UNION ALL
SELECT run_id, 'fail', path, concat(path, ' is missing from the test partition or differs from the dataset')
FROM images
WHERE dropped IS NOT TRUE AND (partition IS DISTINCT FROM 'test' OR metadata_differs)
UNION ALL
SELECT run_id, 'fail', NULL, 'the seen or excluded images do not match the digests in the run''s identity'
FROM digest_inputs
WHERE [left(sha256(concat(seen_listing)), 16), left(sha256(concat(excluded_listing)), 16)]
    IS DISTINCT FROM [seen_digest, excluded_digest]
UNION ALL
SELECT run_id, 'warn', path, concat(path, ' is not counted: the model has seen it or its part') FROM images WHERE dropped
