-- study: class_split
-- holds: Leakage is recorded for every sample that the protocol requires, and L_k follows from the labels of their neighbors, none of which is in the sample's group.
-- why: Without its diagnostics, a class-split result does not show whether the benchmark is informative.
-- fix: Retire the run and run it again.
WITH expected_samples AS (
    SELECT run_id, held_out, sample, label, k
    FROM class_samples
    JOIN class_split_studies USING (run_id)
    LEFT JOIN (
        SELECT DISTINCT run_id, held_out FROM class_rounds JOIN class_split_studies USING (run_id) WHERE is_space_trained
    ) USING (run_id)
    WHERE partition = 'test' OR (drawn_test AND partition = 'train')
),
neighborhoods AS (
    SELECT run_id, held_out, sample,
        avg((label <> neighbor_label)::INT) AS other_label_fraction,
        count(*) FILTER (
            neighbor <> sample AND NOT (is_same_group AND has_sample_groups) AND neighbor_partition <> 'unused'
        ) AS valid_neighbor_count
    FROM class_neighbors
    JOIN class_split_studies USING (run_id)
    JOIN format_capabilities USING (run_id)
    GROUP BY ALL
),
checked_samples AS (
    SELECT expected.run_id, label, other_label_fraction,
        (valid_neighbor_count = k AND is_close(leakage, other_label_fraction)) IS TRUE AS is_valid
    FROM expected_samples AS expected
    LEFT JOIN neighborhoods
        ON (neighborhoods.run_id, neighborhoods.sample) = (expected.run_id, expected.sample)
        AND neighborhoods.held_out IS NOT DISTINCT FROM expected.held_out
    LEFT JOIN class_leakage AS recorded
        ON (recorded.run_id, recorded.sample) = (expected.run_id, expected.sample)
        AND recorded.held_out IS NOT DISTINCT FROM expected.held_out
),
expected_metrics AS (
    SELECT run_id,
        unnest(['leakage', 'chance_leakage']) AS metric,
        unnest([sum(leakage_sum) / sum(class_size), 1 - sum(class_size * class_size) / sum(class_size) ** 2]) AS expected
    FROM (
        SELECT run_id, sum(other_label_fraction) AS leakage_sum, count(*) AS class_size
        FROM checked_samples
        GROUP BY run_id, label
    )
    GROUP BY run_id
)
SELECT run_id, 'fail', NULL::VARCHAR,
    concat('the leakage of ', count(*), ' samples is missing or does not follow from their neighbors')
FROM checked_samples
WHERE NOT is_valid
GROUP BY run_id
UNION ALL
SELECT run_id, 'fail', NULL, concat(metric, ' is ', format_value(value), ' but the neighbors give ', format_value(expected))
FROM expected_metrics
LEFT JOIN metrics USING (run_id, metric)
WHERE NOT is_close(value, expected)
