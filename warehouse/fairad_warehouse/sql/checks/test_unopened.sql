-- study: inspection
-- reads: other runs
-- binds: the protocols that name it
-- holds: A run on validation lists the test set as not opened, and has no hash, score or map of a test image. Warns if an image that it evaluated is a test image of another run.
-- why: Settings that were chosen on test images make the test result too good.
-- fix: On a failure, retire the run and run it again. On a warning, test on parts that are not in the validation set.
WITH checked_runs AS (
    SELECT run_id, protocol FROM published SEMI JOIN inspection_runs USING (run_id)
    WHERE list_contains(named_checks, 'test_unopened')
),
test_files AS (SELECT run_id, path FROM ledger WHERE role = 'set aside' AND reason = 'in the test set, which is not opened'),
opened_files AS (
    SELECT run_id, path, given_split IS NULL OR given_split = 'test' AS is_test FROM dataset_images
    UNION ALL SELECT run_id, path, false FROM split_manifest
    UNION ALL SELECT run_id, path, false FROM scores
    UNION ALL SELECT run_id, path, false FROM map_refs
),
test_images AS (
    SELECT pixel_sha256, min(run_id) AS test_run
    FROM split_manifest
    SEMI JOIN (FROM inspection_runs WHERE NOT is_on_validation(protocol)) USING (run_id)
    WHERE partition = 'test'
    GROUP BY pixel_sha256
)
SELECT run_id, 'fail', path, concat(path, ' is in the test set, and was opened')
FROM opened_files
SEMI JOIN checked_runs USING (run_id)
WHERE is_test OR (run_id, path) IN (SELECT (run_id, path) FROM test_files)
UNION ALL
SELECT run_id, 'fail', NULL,
    if(is_on_validation(protocol), 'the ledger lists no test set', 'the protocol is named as that of a test')
FROM checked_runs
WHERE NOT is_on_validation(protocol) OR run_id NOT IN (SELECT run_id FROM test_files)
UNION ALL
SELECT run_id, 'warn', path, concat(path, ' has the pixels of a test image of run ', left(test_run, 8))
FROM split_manifest
SEMI JOIN checked_runs USING (run_id)
JOIN test_images USING (pixel_sha256)
WHERE partition = 'test'
