-- Each test whose labels or images were changed after scores were seen, as its identity records it.
CREATE VIEW corrected_tests AS
SELECT run_id, identity -> '$.evidence' AS evidence
FROM published
WHERE contains(identity, '"replaced_tests":') AND left(sha256(identity), 16) = run_id;

/** One row per corrected test and image whose label differs from an earlier test's, or that is an omitted error of one.
@inherit runs(run_id)
@column change `to_normal`, `to_anomalous`, `omitted_false_positives` or `omitted_false_negatives`.
@inherit scores(path)
*/
CREATE VIEW label_changes AS
SELECT run_id, change, unnest((evidence -> change)::VARCHAR[]) AS path
FROM corrected_tests,
    (VALUES ('to_normal'), ('to_anomalous'), ('omitted_false_positives'), ('omitted_false_negatives')) AS changes (change);

/** One row per test that a test with corrected labels has replaced. Retiring the replacement restores it.
@column run_id The id of the replaced test.
@column replaced_by The id of the test with corrected labels.
*/
CREATE VIEW replaced_tests AS
SELECT unnest((evidence -> 'replaced_tests')::VARCHAR[]) AS run_id, run_id AS replaced_by
FROM corrected_tests
WHERE corrected_tests.run_id NOT IN (FROM retired_runs);

/** One row per test whose labels or images were changed after scores were seen.
@inherit runs(run_id)
@column relabeled_run The id of the earlier test whose scores this test reuses. NULL if there is none.
@column to_normal The number of images whose label was changed to normal.
@column to_anomalous The number of images whose label was changed to anomalous.
@column omitted_errors The number of images that the model misclassified in an earlier test, and that this test omits.
@column reviewer Who last signed the changes off with `fairad review`. NULL if nobody has.
*/
CREATE VIEW label_corrections AS
SELECT run_id,
    evidence ->> '$.relabeled_run' AS relabeled_run,
    json_array_length(evidence, '$.to_normal')::BIGINT AS to_normal,
    json_array_length(evidence, '$.to_anomalous')::BIGINT AS to_anomalous,
    (json_array_length(evidence, '$.omitted_false_positives') + json_array_length(evidence, '$.omitted_false_negatives'))::BIGINT
        AS omitted_errors,
    reviewer
FROM corrected_tests
LEFT JOIN (SELECT run_id, arg_max(reviewer, decided_at) AS reviewer FROM decisions WHERE kind = 'review' GROUP BY run_id)
    USING (run_id);

-- The images of each corrected test that is not signed off, with their earlier labels, and with the omitted errors.
CREATE VIEW uncorrected_images AS
WITH unreviewed_changes AS (FROM label_changes SEMI JOIN (FROM label_corrections WHERE reviewer IS NULL) USING (run_id))
SELECT run_id, path, group_id, is_anomaly <> (change IS NOT NULL) AS is_anomaly, flagged
FROM test_scores
SEMI JOIN unreviewed_changes USING (run_id)
LEFT JOIN (FROM unreviewed_changes WHERE change LIKE 'to%') USING (run_id, path)
UNION ALL
SELECT run_id, NULL, concat('(omitted)/', path), change = 'omitted_false_negatives', change = 'omitted_false_positives'
FROM unreviewed_changes
WHERE change LIKE 'omitted%';
