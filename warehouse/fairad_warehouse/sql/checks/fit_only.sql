-- study: inspection, calibration
-- holds: By their hashes, the arrays passed to the model are exactly the fit images, and every coreset row comes from one of them.
-- why: Fitting on validation images makes the threshold too low, and fitting on test images invalidates the test.
-- fix: Retire the run and run it again.
WITH input_errors AS (
    SELECT run_id, path, CASE
        WHEN evidence.path IS NULL THEN if(partition = 'fit', 'is a fit image that was not passed to the model', NULL)
        WHEN partition IS DISTINCT FROM 'fit'
            THEN concat('was passed to the model but is ', coalesce('a ' || partition, 'an unlisted'), ' image')
        WHEN evidence.position IS DISTINCT FROM manifest.position OR count(*) OVER (PARTITION BY run_id, path) > 1
            THEN 'was passed twice or out of order'
        WHEN evidence.pixel_sha256 IS DISTINCT FROM manifest.pixel_sha256 THEN 'was passed with different pixels'
        WHEN len(coreset_rows) > 0 AND (
            list_min(coreset_rows) >= evidence.position::DOUBLE * rows_offered
            AND list_max(coreset_rows) < (evidence.position::DOUBLE + 1) * rows_offered
        ) IS NOT TRUE
            THEN 'is recorded as the source of a coreset row of another image'
    END AS message
    FROM fit_evidence AS evidence
    FULL JOIN split_manifest AS manifest USING (run_id, path)
    WHERE run_id IN (SELECT run_id FROM inspection_runs WHERE fitting IS DISTINCT FROM 'attested')
)
SELECT run_id, 'fail', path, concat(path, ' ', message) FROM input_errors WHERE message IS NOT NULL
UNION ALL
SELECT run_id, 'fail', NULL, 'some coreset rows do not have exactly one source image'
FROM (
    SELECT run_id,
        flatten(list(coreset_ranks)) AS ranks,
        flatten(list(coreset_rows)) AS selected_rows,
        bool_or(len(coreset_ranks) <> len(coreset_rows))
            OR count(DISTINCT coalesce(rows_offered, -1)) > 1 AS has_inconsistent_lengths
    FROM fit_evidence
    GROUP BY run_id
)
WHERE has_inconsistent_lengths
    OR list_sort(ranks) IS DISTINCT FROM range(len(ranks))
    OR list_count(selected_rows) <> len(selected_rows)
    OR (len(selected_rows) = 0 AND run_id IN (SELECT run_id FROM fit_evidence WHERE rows_offered IS NOT NULL))
UNION ALL
SELECT run_id, 'attested', NULL, 'the model was fitted outside fairad' FROM inspection_runs WHERE fitting = 'attested'
UNION ALL
SELECT run_id, 'n/a', NULL, concat('the model was fitted for the run ', tested_run) FROM tested_models
