CREATE VIEW classification_runs AS
SELECT run_id, protocol, dataset, category AS label, model, accepted, published_at, sizes.* EXCLUDE (run_id)
FROM gated_runs
JOIN verdicts USING (run_id)
LEFT JOIN classification_studies USING (run_id)
LEFT JOIN (
    SELECT run_id, count(*) AS records, count(DISTINCT group_id) AS groups,
        count(*) FILTER (status = 'modelled') AS modelled
    FROM records GROUP BY run_id
) AS sizes USING (run_id)
WHERE study = 'classification';

/** `classification_metrics` of the current classification runs, with the gate's verdict.
@inherit runs(run_id, dataset)
@inherit summary(accepted)
@inherit classification_metrics(target, variant, model, metric, value, ci_low, ci_high, reason)
@column label The name of the label column.
@column leaky Whether the split ignores the groups. Such a row shows the leak, and is no result.
*/
CREATE VIEW classification_summary AS
SELECT run_id, dataset, label, accepted,
    metric_values.* EXCLUDE (run_id),
    variant = 'random_split:leaky' AS leaky
FROM classification_runs
LEFT JOIN classification_metrics AS metric_values USING (run_id)
WHERE run_id IN (SELECT run_id FROM current_runs);

/** The rows of `classification_summary` for the most recently requested run.
@inherit classification_summary(run_id, dataset, label, accepted, target, variant, model, metric, value, ci_low,
    ci_high, reason, leaky)
*/
CREATE VIEW latest_classification AS
FROM classification_summary
WHERE run_id = (SELECT arg_max(run_id, requested_at) FROM current_runs WHERE study = 'classification');

/** One row per classification run, target and class, with its size in the main split.
@inherit class_results(run_id, target, class)
@column records The number of the class's modeled records, in all partitions.
@column test_groups The number of groups among its test records.
*/
CREATE VIEW target_sizes AS
SELECT run_id, target, class,
    count(*) AS records,
    count(DISTINCT group_id) FILTER (partition = 'test') AS test_groups
FROM (
    SELECT run_id, target, split, unnest(classes) AS class
    FROM classifiers
    WHERE variant = 'main' AND model = 'logistic'
)
JOIN record_splits USING (run_id, split)
JOIN records USING (run_id, record_id)
WHERE class = CASE target
    WHEN 'label' THEN label
    WHEN 'period' THEN period
    WHEN 'narrower:' || label THEN narrower
END
GROUP BY ALL;
