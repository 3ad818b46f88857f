-- study: inspection
-- reads: other runs
-- holds: Every model scored exactly the test partition, in order, against the same masks.
-- why: Omitting one hard image, or evaluating against an easier mask, changes every metric.
-- fix: Retire the run and run it again.
WITH score_errors AS (
    SELECT run_id, path, CASE
        WHEN scored.path IS NULL THEN 'was not scored'
        WHEN manifest.path IS NULL THEN 'was scored but is not a test image'
        WHEN count(*) OVER (PARTITION BY run_id, path) > 1 THEN 'was scored more than once'
        WHEN scored.position IS DISTINCT FROM manifest.position
            OR manifest.position <> row_number() OVER (PARTITION BY run_id, manifest.path IS NULL ORDER BY path) - 1
            THEN 'is out of order'
    END AS message
    FROM (FROM scores WHERE partition = 'test') AS scored
    FULL JOIN (FROM split_manifest WHERE partition = 'test') AS manifest USING (run_id, path)
),
-- If masks differ, every run outside a strict majority fails. A later release may decode a mask better, so the
-- majority is among runs of the same code version, and an older run fails if the latest run has a different mask.
mask_agreement AS (
    SELECT run_id, path,
        count(*) OVER (PARTITION BY comparison, code_version, path) AS run_count,
        count(*) OVER (PARTITION BY comparison, code_version, path, sha256) AS same_mask_count,
        code_version <> arg_max(code_version, published_at) OVER same_image
            AND sha256 <> arg_max(sha256, published_at) OVER same_image AS is_outdated
    FROM map_refs
    JOIN inspection_runs USING (run_id)
    JOIN (
        SELECT run_id, published_at, concat(identity ->> '$.implementation.run_source') AS code_version FROM published
    ) USING (run_id)
    WHERE kind = 'mask'
    WINDOW same_image AS (PARTITION BY comparison, path)
)
SELECT run_id, 'fail', path, concat(path, ' ', message) FROM score_errors WHERE message IS NOT NULL
UNION ALL
SELECT run_id, 'fail', path, concat(path, ' has a different mask in a comparable run')
FROM mask_agreement
WHERE 2 * same_mask_count <= run_count OR is_outdated
