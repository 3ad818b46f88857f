-- The gated class-split runs, with their parameters as typed columns.
CREATE VIEW class_split_studies AS
SELECT run_id, dataset, runs.protocol, runs.model, runs.seed, dataset_version,
    identity ->> '$.evidence.space' AS space,
    (identity -> '$.evidence.scorers')::VARCHAR[] AS scorers,
    space = 'vae' OR coalesce((identity ->> '$.evidence.space_learns') = 'true', false) AS is_space_trained,
    try_cast(parameters ->> 'k' AS BIGINT) AS k,
    try_cast(parameters ->> 'epsilon' AS DOUBLE) AS epsilon,
    try_cast(parameters ->> 'tolerance' AS DOUBLE) AS tolerance,
    (parameters ->> 'subsample') <> 'none' AS is_subsampled,
    (parameters ->> 'drawn_test') = 'true' AS drawn_test,
    (parameters ->> 'leakage_only') = 'true' AS leakage_only
FROM runs
JOIN (SELECT run_id, identity, parameters FROM published) USING (run_id)
WHERE run_id IN (SELECT run_id FROM gated_runs WHERE readable AND study = 'class_split');

-- The rounds that a run must have: each held-out class with each scorer.
CREATE VIEW class_rounds AS
SELECT run_id, label AS held_out, unnest(scorers) AS scorer
FROM class_split_studies
JOIN (SELECT DISTINCT run_id, label FROM class_samples) USING (run_id);

CREATE VIEW class_neighbors AS
SELECT pairs.run_id, held_out, pairs.sample, query.label, neighbor,
    reference.label AS neighbor_label,
    reference.partition AS neighbor_partition,
    query.group_id AS query_group,
    reference.group_id AS neighbor_group,
    query.group_id = reference.group_id AS is_same_group
FROM (SELECT run_id, held_out, sample, unnest(neighbours) AS neighbor FROM class_leakage) AS pairs
LEFT JOIN class_samples AS query USING (run_id, sample)
LEFT JOIN class_samples AS reference ON reference.run_id = pairs.run_id AND reference.sample = neighbor;

/** One row per class-split run and class, with its neighborhood leakage.
@inherit class_samples(run_id, label)
@column samples The number of the class's samples on which leakage is measured.
@column leakage The mean fraction of their k nearest neighbors that have another label. From 0 to 1.
*/
CREATE VIEW leakage_by_class AS
SELECT run_id, label, count(DISTINCT sample) AS samples, avg(leakage) AS leakage
FROM class_leakage
JOIN class_samples USING (run_id, sample)
GROUP BY run_id, label;

/** One row per class-split run, class, and class that occurs among its neighbors.
@inherit class_samples(run_id, label)
@column neighbour_label The neighbors' class.
@column share The fraction of the neighbors of `label` that have that class. It sums to 1 for each `label`.
*/
CREATE VIEW leakage_matrix AS
SELECT run_id, label, neighbor_label AS neighbour_label,
    count(*) / sum(count(*)) OVER (PARTITION BY run_id, label) AS share
FROM class_neighbors
GROUP BY run_id, label, neighbor_label;

/** One row per class-split run and class, with its sample counts.
@inherit class_samples(run_id, label)
@column train_samples The number of training samples.
@column test_samples The number of test samples.
@column test_groups The number of groups among the test samples.
*/
CREATE VIEW class_sizes AS
SELECT run_id, label,
    count(*) FILTER (partition = 'train') AS train_samples,
    count(*) FILTER (partition = 'test') AS test_samples,
    count(DISTINCT group_id) FILTER (partition = 'test') AS test_groups
FROM class_samples
GROUP BY run_id, label;

/** One row per round of a class split. With 95% confidence, the true AUROCs of all rounds of a run are within their
simultaneous limits.
@inherit class_aurocs(run_id, held_out, scorer, auroc, ci_low, ci_high)
@column round_count The number of rounds in the run.
@column simultaneous_low `ci_low` after Bonferroni's correction for `round_count` intervals.
@column simultaneous_high `ci_high` after Bonferroni's correction for `round_count` intervals.
@column is_inverted Whether `simultaneous_high` is below 0.5, so that the round is clearly inverted.
*/
CREATE VIEW class_auroc_bounds AS
SELECT *,
    adjust_auroc_limit(auroc, ci_low, round_count) AS simultaneous_low,
    adjust_auroc_limit(auroc, ci_high, round_count) AS simultaneous_high,
    simultaneous_high < 0.5 AS is_inverted
FROM (SELECT *, count(*) OVER (PARTITION BY run_id) AS round_count FROM class_aurocs)
WHERE auroc BETWEEN 0 AND 1;

/** One row per current class-split run and scorer, with the diagnostics over its held-out classes.
@inherit class_aurocs(run_id, scorer)
@column mean_auroc The mean AUROC of the held-out classes. From 0 to 1.
@column auroc_variance The population variance of AUROC over the classes. From 0 to 0.25.
@column inversion_rate The fraction of the classes with an AUROC below 0.5.
@column near_random_rate The fraction of the classes with an AUROC within `protocol.epsilon` of 0.5.
@column direction_instability 1 minus the larger of two fractions: the classes with an AUROC more than
    `protocol.epsilon` above 0.5, and those as far below it.
@column inverted_classes The classes whose simultaneous interval is entirely below 0.5.
*/
CREATE VIEW rates_by_scorer AS
SELECT run_id, scorer,
    avg(auroc) AS mean_auroc,
    var_pop(auroc) AS auroc_variance,
    avg((margin < 0)::INT) AS inversion_rate,
    avg((abs(margin) <= epsilon)::INT) AS near_random_rate,
    1 - greatest(avg((margin > epsilon)::INT), avg((margin < -epsilon)::INT)) AS direction_instability,
    coalesce(list(held_out ORDER BY held_out) FILTER (is_inverted), []) AS inverted_classes
FROM (
    SELECT *, round(auroc - 0.5, 12) AS margin
    FROM class_auroc_bounds
    JOIN class_split_studies USING (run_id)
)
GROUP BY run_id, scorer;
