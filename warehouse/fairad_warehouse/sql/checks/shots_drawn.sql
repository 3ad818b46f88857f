-- study: inspection
-- binds: the protocols that name it
-- holds: The fit images are exactly the first K of their category, ordered by a hash of seed and path.
-- why: A model that is fitted on more images than it reports, or on hand-picked ones, is not a few-shot model.
-- fix: Retire the run and run it again.
WITH candidates AS (
    SELECT run_id, path, partition, shots, seed,
        if(one_model, split_part(path, '/', 1), '') AS source_category,
        if(one_model, path[len(source_category) + 2:], path) AS relative_path
    FROM split_manifest
    JOIN inspection_runs USING (run_id)
    WHERE shots IS NOT NULL AND partition IN ('fit', 'spare')
)
SELECT run_id, 'fail', path,
    concat(path, if(partition = 'fit', ' is', ' is not'), ' a fit image, which contradicts the sample of seed ', seed)
FROM candidates
QUALIFY (partition = 'fit') <> (
    row_number() OVER (PARTITION BY run_id, source_category ORDER BY sha256(concat(seed, ':', relative_path))) <= shots
)
UNION ALL
SELECT run_id, 'fail', NULL, concat('there are fewer than ', shots, ' fit images')
FROM candidates
GROUP BY run_id, source_category, shots
HAVING count(*) < shots
