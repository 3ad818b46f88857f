-- study: inspection
-- reads: other runs
-- binds: the protocols that name it
-- holds: The fit images come from all categories of the pool, ordered by hash, and every category was tested with the same fit. Warns if a category has no result.
-- why: A model that gets the category from anything but the pixels, or is refitted for each category, is not a single model.
-- fix: Run the model again on all the categories.
WITH fit_inputs AS (
    SELECT run_id,
        list_sort(list(DISTINCT split_part(path, '/', 1))) AS source_categories,
        list(path ORDER BY position) = list(path ORDER BY pixel_sha256, path) AS is_ordered_by_hash
    FROM split_manifest
    SEMI JOIN (FROM inspection_runs WHERE one_model) USING (run_id)
    WHERE partition = 'fit'
    GROUP BY run_id
),
pooled_runs AS (
    SELECT run_id, category, model, seed, fit_id,
        parameters ->> 'pool' AS pool,
        -- The protocol without the suffixes that can differ between categories.
        regexp_replace(
            protocol, '\+(grouped|drawn_test|supplied_validation|leaks_dropped|image_only|unlinked)', '', 'g'
        ) AS base_protocol,
        identity ->> '$.evidence.fit_digest' AS fit_digest,
        requested_at
    FROM requested_runs
    WHERE parameters ->> 'one_model' = 'true'
),
-- For each run, the fits that the other categories of its pool were tested with.
sibling_fits AS (
    SELECT run.run_id, sibling.category,
        arg_max(sibling.fit_id, sibling.requested_at) AS latest_fit_id,
        bool_or(sibling.fit_id = run.fit_id) AS has_same_fit
    FROM pooled_runs AS run
    JOIN pooled_runs AS sibling USING (model, seed, base_protocol, fit_digest)
    WHERE sibling.category <> run.category AND sibling.run_id NOT IN (FROM retired_runs)
    GROUP BY ALL
)
SELECT run_id, 'fail', NULL::VARCHAR,
    if(is_ordered_by_hash,
        'the categories of the fit images do not match the pool',
        'the fit images are not ordered by hash')
FROM fit_inputs
JOIN pooled_runs USING (run_id)
WHERE NOT is_ordered_by_hash OR left(sha256(to_json(source_categories)::VARCHAR), 8) IS DISTINCT FROM pool
UNION ALL
SELECT run_id, 'fail', NULL, concat(category, ' was tested with another fit, ', latest_fit_id)
FROM sibling_fits
WHERE NOT has_same_fit
UNION ALL
SELECT run_id, 'warn', NULL, concat(source_category, ' has not been tested with this fit')
FROM (SELECT run_id, unnest(source_categories) AS source_category FROM fit_inputs) AS expected
JOIN pooled_runs USING (run_id)
WHERE source_category <> category AND NOT EXISTS (
    FROM sibling_fits WHERE sibling_fits.run_id = expected.run_id AND sibling_fits.category = source_category
)
