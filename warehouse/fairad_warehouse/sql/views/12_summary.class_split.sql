CREATE VIEW class_split_runs AS
WITH metric_values AS (
    SELECT run_id,
        max(value) FILTER (metric = 'leakage') AS leakage,
        max(value) FILTER (metric = 'chance_leakage') AS chance_leakage,
        max(value) FILTER (metric = 'mean_auroc') AS mean_auroc,
        max(value) FILTER (metric = 'inversion_rate') AS inversion_rate,
        max(value) FILTER (metric = 'near_random_rate') AS near_random_rate,
        max(value) FILTER (metric = 'auroc_variance') AS auroc_variance,
        max(value) FILTER (metric = 'direction_instability') AS direction_instability
    FROM metrics GROUP BY run_id
),
failure_rates AS (
    SELECT run_id, max(ci_low) AS failure_rate_low, max(ci_high) AS failure_rate_high
    FROM class_rate_intervals
    WHERE metric IN ('inversion_rate', 'direction_instability')
    GROUP BY run_id
),
rounds AS (
    SELECT run_id, coalesce(list(DISTINCT held_out ORDER BY held_out) FILTER (is_inverted), []) AS inverted_classes
    FROM class_auroc_bounds GROUP BY run_id
),
sizes AS (
    SELECT run_id,
        count(DISTINCT label) AS classes,
        count(*) FILTER (partition = 'train') AS train_samples,
        count(*) FILTER (partition = 'test') AS test_samples,
        count(*) FILTER (partition = 'unused') AS unused_samples
    FROM class_samples GROUP BY run_id
)
SELECT run_id, gated.protocol, gated.category AS dataset, space, gated.model, gated.seed, accepted, k,
    metric_values.* EXCLUDE (run_id),
    CASE
        WHEN NOT accepted THEN 'withheld'
        WHEN failure_rate_high <= tolerance + 1e-9 THEN if(inverted_classes = [], 'supports', 'supports in part')
        WHEN failure_rate_low > tolerance + 1e-9 THEN 'cannot support'
        WHEN failure_rate_low IS NOT NULL THEN 'undecided'
    END AS verdict,
    tolerance, drawn_test, sizes.* EXCLUDE (run_id), inverted_classes
FROM gated_runs AS gated
JOIN verdicts USING (run_id)
LEFT JOIN class_split_studies USING (run_id)
LEFT JOIN metric_values USING (run_id)
LEFT JOIN failure_rates USING (run_id)
LEFT JOIN sizes USING (run_id)
LEFT JOIN rounds USING (run_id)
WHERE gated.study = 'class_split';

/** One row per current class-split run, with its diagnostics and its verdict. An unreadable run keeps its row, with
NULL in most columns.
@inherit runs(run_id, protocol, dataset, seed)
@inherit summary(accepted)
@inherit rates_by_scorer(mean_auroc, auroc_variance, inversion_rate, near_random_rate, direction_instability) It is
    averaged over the scorers. NULL with `--leakage-only`.
@inherit class_sizes(train_samples, test_samples)
@column space The representation: `pixel`, `vae`, `dinov2`, `embedding`, or a custom one.
@column model The representation's name, with its changed settings in brackets.
@column k The number of neighbors of the leakage and of the scorer `knn`.
@column leakage L_k: the mean fraction of a sample's k nearest neighbors that have another label. From 0 to 1.
@column chance_leakage The leakage of random neighbors: 1 minus the sum of the squared class fractions.
@column verdict Whether the benchmark can support a claim about anomaly detection: `supports`, `supports in part`,
    `cannot support`, `undecided`, or `withheld` if the run fails the gate. NULL with `--leakage-only`.
@column tolerance The highest inversion rate and direction instability that the verdict `supports` allows.
@column drawn_test Whether fairad sampled the test set, since the dataset has none.
@column classes The number of classes.
@column unused_samples The number of samples that `protocol.subsample` omitted.
@column inverted_classes The classes whose simultaneous interval is entirely below 0.5 for some scorer. NULL with
    `--leakage-only`.
*/
CREATE VIEW class_split_summary AS
FROM class_split_runs
WHERE run_id IN (SELECT run_id FROM current_runs)
ORDER BY dataset, protocol, model, seed;
