-- study: calibration
-- reads: other runs
-- holds: The files of a model version match their recorded hashes and schemas, its tables agree with its registration and its run, and its predecessor is an earlier version.
-- why: The name could refer to another model than the one that was registered.
-- fix: Restore the version's directory in `model_versions` from a backup, or retire the version and fit it again.
SELECT owner_id, 'fail', NULL::VARCHAR, problem FROM version_problems
UNION ALL
SELECT owner_id, 'fail', NULL, concat(file, if(found_bytes IS NULL, ' is missing', ' does not match its recorded hash'))
FROM version_files
ANTI JOIN version_problems USING (owner_id, file)
WHERE found_bytes IS DISTINCT FROM bytes OR found_sha256 <> sha256
UNION ALL
SELECT DISTINCT owner_id, 'attested', NULL, 'the bundle omits the version''s images'
FROM version_files
WHERE found_bytes IS NOT NULL AND found_sha256 IS NULL AND EXISTS (FROM bundle)
UNION ALL
SELECT run_id, 'fail', NULL, 'model_versions does not match the registration'
FROM ((FROM registrations EXCEPT ALL FROM model_versions) UNION (FROM model_versions EXCEPT ALL FROM registrations))
WHERE run_id NOT IN (SELECT owner_id FROM version_problems)
UNION ALL
SELECT DISTINCT run_id, 'fail', NULL, concat('version_images has rows of ', name, '@', version)
FROM version_images
ANTI JOIN registrations USING (run_id, name, version)
UNION ALL
SELECT run_id, 'fail', NULL, concat('the run is registered as ', string_agg(name || '@' || version, ' and ' ORDER BY name, version))
FROM registrations
GROUP BY run_id
HAVING count(*) > 1
UNION ALL
SELECT run_id, 'fail', NULL, concat('the version has the fit ', registrations.fit_id, ', but its run has ', published.fit_id)
FROM registrations
JOIN published USING (run_id)
WHERE registrations.fit_id <> published.fit_id
UNION ALL
SELECT run_id, 'fail', NULL, concat('the predecessor of version ', version, ' is version ', predecessor)
FROM registrations
WHERE predecessor >= version
