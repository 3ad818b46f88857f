-- study: warehouse
-- reads: other runs
-- holds: The versions of each model are numbered from 1 without a gap, and each one that is not retired has its run.
-- why: A version that disappears is a rollback that nobody recorded.
-- fix: Restore the version or its run from a backup. Or retire it; if its record is lost, move the name's entries out of `model_versions` and `registrations`.
SELECT 'warehouse', 'fail', NULL::VARCHAR, problem
FROM version_problems
WHERE owner_id NOT IN (SELECT run_id FROM registrations)
UNION ALL
SELECT 'warehouse', 'fail', NULL, concat(name, '@', version - 1, ' is missing')
FROM registrations
QUALIFY version - 1 > lag(version, 1, 0) OVER (PARTITION BY name ORDER BY version)
UNION ALL
SELECT 'warehouse', 'fail', NULL, concat('the run ', run_id, ' of ', name, '@', version, ' is missing')
FROM registrations
ANTI JOIN retired_runs USING (run_id)
WHERE run_id NOT IN (SELECT run_id FROM published WHERE coalesce(study, 'calibration') = 'calibration')
