-- study: inspection
-- holds: Every anomalous image in the pixel metrics has defect pixels after resizing, and no normal image has any. Warns of anomalous images that are excluded for an empty mask, and fails if they exceed a quarter.
-- why: AUPIMO would count an image with an empty mask as normal. An excluded image still counts in the image metrics of every model.
-- fix: Annotate the missing defects, or raise the resolution with `--set protocol.resolution=N` for those that vanish.
WITH test_images AS (
    SELECT run_id, path, is_anomaly, mask_rule, defect_pixels,
        coalesce(mask_rule IN ('empty', 'vanished'), false) AS is_excluded
    FROM split_manifest
    LEFT JOIN pixel_scores USING (run_id, path)
    WHERE partition = 'test'
)
SELECT run_id, 'fail', path, concat(path, CASE
    WHEN is_excluded THEN ' is wrongly marked as excluded from the pixel metrics'
    WHEN is_anomaly THEN ' has an empty mask'
    ELSE ' is normal but has a defect in its mask'
END)
FROM test_images
WHERE if(is_excluded,
    defect_pixels IS NOT NULL OR NOT is_anomaly,
    (defect_pixels > 0) <> (is_anomaly AND mask_rule IS DISTINCT FROM 'no_visible_defect'))
UNION ALL
SELECT run_id,
    if(4 * count(*) FILTER (is_excluded) OVER same_run > count(*) OVER same_run, 'fail', 'warn'),
    path,
    concat(
        path, ' is excluded from the pixel metrics: its ',
        if(mask_rule = 'empty', 'mask is empty', 'defect vanishes at this resolution')
    )
FROM test_images
WHERE is_anomaly
WINDOW same_run AS (PARTITION BY run_id)
QUALIFY is_excluded
UNION ALL
SELECT run_id, 'n/a', NULL, 'the protocol has no pixel metrics' FROM inspection_runs WHERE image_only
