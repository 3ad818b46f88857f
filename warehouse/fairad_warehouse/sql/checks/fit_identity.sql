-- study: inspection, calibration
-- holds: The fit's id is the hash of its identity, and the run has that fit's model, seed, normal images and held-out scores.
-- why: A result from a different fit than the one that it references does not describe the model that will be deployed.
-- fix: Retire the run and run it again.
WITH image_digests AS (
    SELECT run_id,
        left(sha256(
            string_agg(concat(path, chr(9), pixel_sha256), chr(10) ORDER BY position) FILTER (partition = 'fit')
        ), 16) AS fit_images,
        left(sha256(
            string_agg(concat(path, chr(9), pixel_sha256), chr(10) ORDER BY position) FILTER (partition = 'validation')
        ), 16) AS held_out_images,
        left(sha256(
            string_agg(concat(path, chr(9), pixel_sha256), chr(10) ORDER BY position)
                FILTER (coalesce(role, 'calibration') = 'calibration')
        ), 16) AS cross_fitted_images
    FROM split_manifest
    LEFT JOIN (SELECT DISTINCT run_id, path, role FROM update_images) USING (run_id, path)
    GROUP BY run_id
),
fit_errors AS (
    SELECT run_id, CASE
        WHEN fit.model IS NULL OR count(*) OVER (PARTITION BY run_id) > 1
            THEN 'the fits table does not have exactly one row'
        WHEN (fit.category, fit.model, fit.seed, fit.fitting)
            IS DISTINCT FROM (if(one_model, '(all)', run.category), run.model, run.seed, run.fitting)
            THEN 'the fit has a different category, model or seed'
        WHEN run.study = 'calibration' AND fit.model_sha256 IS DISTINCT FROM coalesce(stored_sha256, sha256(''))
            THEN 'the stored model differs from the fit''s frozen model'
        WHEN run.study = 'inspection'
            AND (fit.model_sha256, fit.frozen_at) IS DISTINCT FROM (freezes.model_sha256, freezes.frozen_at)
            THEN 'the run did not score with the fit''s frozen model'
        WHEN NOT has_fit_identity THEN NULL
        WHEN left(sha256(fit_identities.identity), 16) IS DISTINCT FROM fit_id
            THEN 'the fit''s id is not the hash of its identity'
        WHEN [fit.category, fit.model, fit.seed::VARCHAR, fit.fitting, fit.device]
            IS DISTINCT FROM (fit_identities.identity ->> ['category', 'model', 'seed', 'fitting', 'device'])
            THEN 'the fits table does not match the fit''s identity'
        WHEN [digests.fit_images, if(run.study = 'calibration', digests.cross_fitted_images, digests.held_out_images)]
            IS DISTINCT FROM (fit_identities.identity ->> ['fit_images', 'held_out_images'])
            THEN 'the fit used different normal images than the run lists'
    END AS message
    FROM inspection_runs AS run
    JOIN format_capabilities USING (run_id)
    LEFT JOIN fits AS fit USING (fit_id)
    LEFT JOIN fit_identities USING (fit_id)
    LEFT JOIN image_digests AS digests USING (run_id)
    LEFT JOIN freezes USING (run_id)
    LEFT JOIN stored_models USING (run_id)
    WHERE NOT frozen
)
SELECT run_id, 'fail', NULL::VARCHAR, message FROM fit_errors WHERE message IS NOT NULL
UNION ALL
SELECT run_id, 'fail', path, concat('the score of ', path, ' differs from the fit''s held-out score')
FROM (
    SELECT run_id, position, path, score
    FROM inspection_runs
    JOIN held_out_scores USING (fit_id)
    WHERE study = 'inspection'
) AS held_out
FULL JOIN (FROM scores WHERE partition = 'validation') AS validation USING (run_id, position, path)
WHERE held_out.score IS DISTINCT FROM validation.score
UNION ALL
SELECT run_id, 'fail', path, concat('the image statistics of ', path, ' are missing, duplicated or of another size')
FROM (SELECT run_id, path, height, width FROM inspection_runs JOIN good_looks USING (fit_id)) AS image_statistics
FULL JOIN (FROM split_manifest WHERE partition IN ('fit', 'validation')) AS manifest USING (run_id, path)
WHERE run_id IN (
    SELECT run_id
    FROM inspection_runs
    JOIN format_capabilities USING (run_id)
    WHERE fitting = 'verified' AND has_image_statistics
)
QUALIFY (image_statistics.height, image_statistics.width) IS DISTINCT FROM (manifest.height, manifest.width)
    OR count(*) OVER (PARTITION BY run_id, path) > 1
UNION ALL
SELECT run_id, 'n/a', NULL, concat('the model was fitted for the run ', tested_run) FROM tested_models
