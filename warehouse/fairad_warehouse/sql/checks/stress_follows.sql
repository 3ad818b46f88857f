-- study: inspection
-- reads: other runs
-- binds: the protocols that name it
-- holds: A stress test has the model, the threshold, and all test images, labels and groups of the run that it stresses, and its images were perturbed.
-- why: Its rates are compared with those of that run, so only the condition may differ.
-- fix: Retire the run and stress the model again.
WITH stress_tests AS (FROM tested_models WHERE stressed_run IS NOT NULL),
image_pairs AS (
    SELECT run_id, path,
        perturbed.pixel_sha256 <> baseline.pixel_sha256 AS is_perturbed,
        (perturbed.partition, perturbed.is_anomaly, perturbed.defect_type, perturbed.group_id, perturbed.content_sha256)
            IS DISTINCT FROM
            (baseline.partition, baseline.is_anomaly, baseline.defect_type, baseline.group_id, baseline.content_sha256)
            AS metadata_differs
    FROM (FROM split_manifest SEMI JOIN stress_tests USING (run_id)) AS perturbed
    FULL JOIN (
        SELECT stress_tests.run_id, split_manifest.* EXCLUDE (run_id)
        FROM stress_tests
        JOIN split_manifest ON split_manifest.run_id = stressed_run
        WHERE partition = 'test'
    ) AS baseline USING (run_id, path)
)
SELECT run_id, 'fail', path, concat(path, ' does not match the manifest of the stressed run')
FROM image_pairs
WHERE metadata_differs
UNION ALL
SELECT run_id, 'fail', NULL, 'no image was perturbed' FROM image_pairs GROUP BY run_id HAVING NOT bool_or(is_perturbed)
UNION ALL
SELECT stress_tests.run_id, 'fail', NULL, concat('the model or the threshold differs from that of the run ', stressed_run)
FROM stress_tests
JOIN freezes AS perturbed USING (run_id)
LEFT JOIN freezes AS baseline ON baseline.run_id = stressed_run
WHERE (perturbed.model_sha256, perturbed.threshold) IS DISTINCT FROM (baseline.model_sha256, baseline.threshold)
UNION ALL
SELECT run_id, 'fail', NULL, 'a stress test must not exclude images'
FROM stress_tests
WHERE run_id IN (SELECT run_id FROM seen_images UNION ALL SELECT run_id FROM dataset_images WHERE dropped)
