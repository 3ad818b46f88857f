-- The gated classification runs, with their parameters as typed columns.
CREATE VIEW classification_studies AS
SELECT run_id, dataset, dataset_version,
    try_cast(parameters ->> 'group_cap' AS BIGINT) AS group_cap,
    parameters ->> 'split_seed' AS split_seed,
    try_cast(parameters ->> 'target_accuracy' AS DOUBLE) AS target_accuracy,
    try_cast(parameters ->> 'close_years' AS BIGINT) AS close_years,
    (parameters ->> 'ablations') = 'true' AS ablations
FROM runs
JOIN (SELECT run_id, identity, parameters FROM published) USING (run_id)
WHERE run_id IN (SELECT run_id FROM gated_runs WHERE readable AND study = 'classification');

/** The ten largest groups of linked records in each classification run.
@inherit records(run_id, group_id)
@column rank The group's rank by size, from 1 for the largest.
@column records The number of its records, without exact duplicates.
@column links The four links that most of its records share, each with its record count, as text.
*/
CREATE VIEW largest_groups AS
WITH link_counts AS (
    SELECT run_id, group_id, concat(kind, ' ', key, ' (', count(*), ')') AS link, count(*) AS record_count
    FROM record_links
    JOIN records USING (run_id, record_id)
    GROUP BY run_id, group_id, kind, key
),
group_links AS (
    SELECT run_id, group_id, list(link ORDER BY record_count DESC, link) AS all_links
    FROM link_counts
    GROUP BY run_id, group_id
)
SELECT run_id, row_number() OVER (PARTITION BY run_id ORDER BY records DESC, group_id) AS rank, group_id, records,
    array_to_string(all_links[:4], '; ')
        || if(len(all_links) > 4, concat('; and ', len(all_links) - 4, ' more'), '') AS links
FROM (SELECT run_id, group_id, count(*) AS records FROM records WHERE status <> 'duplicate' GROUP BY ALL)
JOIN group_links USING (run_id, group_id)
QUALIFY rank <= 10;

/** One row per classifier and nonzero cell of its confusion matrix on the supported test records.
@inherit predictions(run_id, target, variant, model, predicted)
@column truth The true label.
@column records The number of test records.
*/
CREATE VIEW confusion AS
SELECT run_id, target, variant, model, truth, predicted, count(*) AS records
FROM predictions
WHERE partition = 'test' AND standing = 'supported'
GROUP BY ALL;

/** One row per classifier and class, measured on the supported test records.
@inherit predictions(run_id, target, variant, model)
@column class The class.
@column support The number of the class's test records.
@column precision The fraction of the predictions of the class that are correct. NULL if it was never predicted.
@column recall The fraction of the class's records that are predicted correctly.
@column f1 The harmonic mean of precision and recall. From 0 to 1.
*/
CREATE VIEW class_results AS
SELECT run_id, target, variant, model, class, support,
    true_positive_count / predicted_count AS "precision",
    true_positive_count / support AS recall,
    2 * true_positive_count / (support + coalesce(predicted_count, 0)) AS f1
FROM (
    SELECT run_id, target, variant, model, truth AS class,
        sum(records)::BIGINT AS support,
        sum(if(truth = predicted, records, 0)) AS true_positive_count
    FROM confusion
    GROUP BY ALL
)
LEFT JOIN (
    SELECT run_id, target, variant, model, predicted AS class, sum(records) AS predicted_count
    FROM confusion
    GROUP BY ALL
) USING (run_id, target, variant, model, class);

-- The deployed model's predictions, with the hyperparameters that were tuned on the validation partition.
CREATE VIEW deployed_predictions AS
SELECT predictions.*, classes, temperature, abstention_threshold,
    coalesce(confidence >= abstention_threshold, false) AS answered
FROM predictions
JOIN classifiers USING (run_id, target, variant, model)
WHERE model = 'logistic';

/** What the deployed classifier predicts for test records whose label is none of its classes: one row per true and
predicted label.
@inherit confusion(run_id, target, variant, truth, predicted, records)
@column abstained The number of those records on which the classifier abstains.
*/
CREATE VIEW unsupported_predictions AS
SELECT run_id, target, variant, truth, predicted, count(*) AS records, count(*) FILTER (NOT answered) AS abstained
FROM deployed_predictions
WHERE standing = 'unsupported'
GROUP BY ALL;

CREATE MACRO max_softmax(logits, temperature) AS
    1 / list_sum([exp((logit - list_max(logits)) / abs(temperature)) FOR logit IN logits]);

CREATE MACRO cross_entropy(logits, class_index, temperature) AS
    (list_max(logits) - logits[class_index]) / temperature - try(ln(max_softmax(logits, temperature)));
