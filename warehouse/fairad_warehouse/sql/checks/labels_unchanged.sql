-- study: inspection
-- reads: other runs
-- holds: A test with corrected labels has the scores of the run that it reuses, and every image of the tests that it replaces. Warns of labels that were changed, and of errors that were omitted, after scores were seen.
-- why: A review looks at the model's errors, so its corrections favor the model.
-- fix: On a failure, retire the run and test again. A limit that is met only by the corrections needs new parts, or a sign-off with `fairad review RUN --by NAME`.
WITH test_images AS (
    SELECT run_id, path, is_anomaly, pixel_sha256, score
    FROM split_manifest
    LEFT JOIN scores USING (run_id, partition, path)
    WHERE partition = 'test' AND run_id IN (
        SELECT unnest([run_id, relabeled_run]) FROM label_corrections UNION ALL SELECT run_id FROM replaced_tests
    )
),
descriptions AS (
    SELECT run_id, concat(
        'after scores were seen, ',
        concat_ws(
            ', and ',
            if(to_normal + to_anomalous = 0, NULL, format(
                '{} changed: {} from defective to good and {} from good to defective',
                if(to_normal + to_anomalous = 1, '1 label was', concat(to_normal + to_anomalous, ' labels were')),
                to_normal, to_anomalous
            )),
            if(omitted_errors = 0, NULL, concat('the data omits ', omitted_errors, ' of the model''s errors in earlier tests'))
        ),
        '; signed off by ' || reviewer
    ) AS message
    FROM label_corrections
)
SELECT run_id, 'warn', path, message FROM label_changes JOIN descriptions USING (run_id)
UNION ALL
SELECT run_id, 'warn', NULL, concat('its labels were corrected in the test ', left(replaced_by, 8)) FROM replaced_tests
UNION ALL
SELECT run_id, 'fail', path, concat(path, ' does not have the label that the run''s identity records')
FROM label_changes
SEMI JOIN inspection_runs USING (run_id)
LEFT JOIN test_images USING (run_id, path)
WHERE change LIKE 'to%' AND is_anomaly IS DISTINCT FROM (change = 'to_anomalous')
UNION ALL
SELECT run_id, 'fail', path, concat(path, ' does not have its score in the run ', relabeled_run)
FROM test_images AS image
JOIN label_corrections USING (run_id)
WHERE relabeled_run IN (SELECT run_id FROM test_images)
    AND relabeled_run NOT IN (FROM retired_runs)
    AND NOT EXISTS (
        FROM test_images AS earlier
        WHERE earlier.run_id = relabeled_run AND earlier.pixel_sha256 = image.pixel_sha256 AND earlier.score = image.score
    )
UNION ALL
SELECT replaced_by, 'fail', NULL, concat(path, ' of the replaced test ', run_id, ' is missing')
FROM replaced_tests
JOIN test_images AS earlier USING (run_id)
WHERE replaced_by IN (SELECT run_id FROM inspection_runs)
    AND run_id NOT IN (FROM retired_runs)
    AND NOT EXISTS (FROM test_images AS image WHERE image.run_id = replaced_by AND image.pixel_sha256 = earlier.pixel_sha256)
