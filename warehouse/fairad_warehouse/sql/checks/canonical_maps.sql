-- study: inspection
-- holds: Every test image has one map and one mask, and every validation image has a map if any has, with the protocol's size and dtype. At native resolution a map may be smaller, and is upsampled when it is read.
-- why: Pixel metrics depend on the resolution, so maps of another size are not comparable.
-- fix: Retire the run and run it again.
WITH expected_arrays AS (
    SELECT run_id, partition, path,
        unnest(['map', 'mask']) AS kind,
        unnest(['float32', 'bool']) AS dtype,
        unnest([4, 1]) AS bytes_per_pixel,
        coalesce(resolution, height) AS height,
        coalesce(resolution, width) AS width,
        resolution IS NULL AS is_native
    FROM split_manifest
    JOIN inspection_runs USING (run_id)
    WHERE NOT image_only AND (
        partition = 'test' OR (
            partition = 'validation'
            AND is_in_category(path, category, one_model)
            AND run_id IN (SELECT run_id FROM pixel_evaluation WHERE pixel_threshold IS NOT NULL)
        )
    )
),
array_errors AS (
    SELECT run_id, path, kind, CASE
        WHEN actual.path IS NULL THEN 'is missing'
        WHEN expected.path IS NULL THEN 'belongs to no image of its partition'
        WHEN count(*) OVER (PARTITION BY run_id, file) > 1 OR count(*) OVER (PARTITION BY run_id, path, kind) > 1
            THEN 'is listed twice or shares its file'
        WHEN (actual.height, actual.width, actual.dtype) IS DISTINCT FROM (expected.height, expected.width, expected.dtype)
            AND NOT (
                is_native
                AND (kind, actual.dtype) = ('map', expected.dtype)
                AND actual.height::DOUBLE * actual.width <= expected.height::DOUBLE * expected.width
            )
            THEN concat(
                'is ', actual.height, '×', actual.width, ' ', actual.dtype,
                ', not ', expected.height, '×', expected.width, ' ', expected.dtype
            )
        -- The header of an .npy file has 128 bytes.
        WHEN files.sha256 IS DISTINCT FROM actual.sha256
            OR bytes <> 128 + bytes_per_pixel::DOUBLE * actual.height * actual.width
            THEN 'is not the file that was published'
    END AS message
    FROM (FROM expected_arrays WHERE partition = 'test' OR kind = 'map') AS expected
    FULL JOIN map_refs AS actual USING (run_id, partition, path, kind)
    LEFT JOIN files USING (run_id, file)
    WHERE run_id IN (SELECT run_id FROM inspection_runs)
)
SELECT run_id, 'fail', path, concat('the ', kind, ' of ', path, ' ', message) FROM array_errors WHERE message IS NOT NULL
UNION ALL
SELECT run_id, 'n/a', NULL, 'the protocol has no pixel metrics' FROM inspection_runs WHERE image_only
