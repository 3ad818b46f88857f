-- study: inspection
-- reads: other runs
-- holds: A test of an updated model has none of the calibration images, corrections and regression cases of that version or of a predecessor.
-- why: The update was made for these images, so they would inflate its test metrics.
-- fix: Retire the run and test again.
WITH RECURSIVE lineage AS (
    SELECT tested_models.run_id, name, version FROM tested_models JOIN registrations ON registrations.run_id = tested_run
    UNION
    SELECT lineage.run_id, name, predecessor FROM lineage JOIN registrations USING (name, version)
)
SELECT lineage.run_id, 'fail', tested.path,
    concat(tested.path, ' was tested, though it is a ', role, ' image of ', name, '@', version)
FROM lineage
JOIN version_images USING (name, version)
JOIN split_manifest AS tested ON tested.run_id = lineage.run_id AND tested.pixel_sha256 = version_images.pixel_sha256
QUALIFY version = max(version) OVER (PARTITION BY lineage.run_id, tested.path)
