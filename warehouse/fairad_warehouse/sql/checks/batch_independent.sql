-- study: inspection
-- holds: A few test images, rescored one at a time, get the same score and map within float32 rounding.
-- why: A score or map that depends on its batch uses other test images, and is not reproducible in production.
-- fix: Make `score` process each image independently: no normalization over the batch, no training mode, no randomness.
WITH batch_scores AS (
    SELECT run_id, path, score, score_alone, median(abs(score)) OVER (PARTITION BY run_id) AS median_magnitude
    FROM scores
    WHERE partition = 'test'
)
SELECT run_id, 'fail', path, format('{} scores {:.6g} in its batch but {:.6g} alone', path, score, score_alone)
FROM batch_scores
WHERE abs(score - score_alone) > 1e-4 * greatest(abs(score), median_magnitude)
UNION ALL
SELECT run_id, 'fail', path,
    format('the map of {} changes by {:.2g}% of its peak when it is scored alone', path, 100 * map_change_alone)
FROM scores
WHERE NOT map_change_alone BETWEEN 0 AND 1e-3
UNION ALL
SELECT run_id, if(fitting = 'attested', 'attested', 'fail'), NULL,
    if(fitting = 'attested',
        'the images were scored outside fairad',
        'the expected number of test images was not rescored one at a time')
FROM inspection_runs
JOIN format_capabilities USING (run_id)
LEFT JOIN (
    SELECT run_id,
        least(count(*), 4) AS expected_count,
        count(score_alone) AS score_count,
        count(map_change_alone) AS map_count
    FROM scores
    WHERE partition = 'test'
    GROUP BY run_id
) USING (run_id)
WHERE fitting = 'attested' OR (
    score_count = expected_count
    AND map_count = if(image_only OR NOT has_single_image_maps, 0, expected_count)
) IS NOT TRUE
