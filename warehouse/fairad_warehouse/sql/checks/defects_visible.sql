-- study: inspection
-- holds: Advice only: the median defect is at least 16 pixels wide in the model's input, and no defect lies outside the region.
-- why: A defect smaller than one cell of a typical network's coarser feature map is easily missed, and one outside the region cannot be detected. Both count as missed.
-- fix: Increase the model's resolution with `--model fusion`, a larger `input_size`, `--set input_shape=auto` or `--set tile_size=N`; or widen the region.
SELECT run_id, 'warn', NULL::VARCHAR, format(
    'the images are shrunk {:.1f} times, which reduces the median defect width from {:.0f} to {:.1f} pixels',
    downscale_factor, defect_width, defect_width / downscale_factor
)
FROM input_scales
WHERE downscale_factor >= 1.05 AND defect_width < 16 * downscale_factor
UNION ALL
SELECT run_id, 'warn', path, concat('the defect of ', path, ' lies outside the region')
FROM split_manifest
WHERE mask_rule = 'outside_region'
UNION ALL
SELECT run_id, 'n/a', NULL, 'the defect width or the model''s input size is unknown'
FROM input_scales
WHERE defect_width IS NULL OR downscale_factor IS NULL
