-- study: inspection, calibration
-- holds: The ledger lists each file once, its normal and anomalous images are exactly the dataset's, and it lists every mask in use.
-- why: An image that is dropped or relabeled without a record changes every metric.
-- fix: Check the output of `fairad scan`, then retire the run and run it again.
WITH checked_runs AS (
    SELECT run_id, has_ledger, ledger_digest
    FROM published
    JOIN format_capabilities USING (run_id)
    WHERE run_id IN (SELECT run_id FROM inspection_runs)
),
ledger_summaries AS (
    SELECT run_id,
        count(*) - count(DISTINCT path) AS duplicate_count,
        bool_or(role IN ('mask', 'annotation') AND image IS NULL) AS has_shared_masks,
        left(sha256(
            string_agg(concat(path, chr(9), role, chr(9), reason, chr(9), image), chr(10) ORDER BY path)
        ), 16) AS digest
    FROM ledger
    GROUP BY run_id
),
image_errors AS (
    SELECT run_id, path, CASE
        WHEN role IS NULL THEN 'is in the dataset but is not an image in the ledger'
        WHEN is_anomaly IS NULL THEN 'is an image in the ledger but is not in the dataset'
        WHEN is_anomaly <> (role = 'defective') THEN 'has a different label in the ledger'
        WHEN mask_sha256 IS NOT NULL AND has_ledger_mask IS NULL AND NOT has_shared_masks
            THEN 'has a mask that is not in the ledger'
    END AS message
    FROM (FROM ledger WHERE role IN ('good', 'defective'))
    FULL JOIN dataset_images USING (run_id, path)
    LEFT JOIN (SELECT DISTINCT run_id, image AS path, true AS has_ledger_mask FROM ledger) USING (run_id, path)
    LEFT JOIN ledger_summaries USING (run_id)
    WHERE run_id IN (SELECT run_id FROM checked_runs WHERE has_ledger)
)
SELECT run_id, 'fail', path, concat(path, ' ', message) FROM image_errors WHERE message IS NOT NULL
UNION ALL
SELECT run_id, if(NOT has_ledger, 'n/a', 'fail'), NULL, CASE
    WHEN NOT has_ledger THEN 'the run''s storage format has no ledger'
    WHEN duplicate_count > 0 THEN 'the ledger lists a file twice'
    ELSE 'the ledger does not match the digest of the scan'
END
FROM checked_runs
LEFT JOIN ledger_summaries USING (run_id)
WHERE NOT has_ledger OR duplicate_count > 0 OR digest IS DISTINCT FROM ledger_digest
