-- The 95% intervals of the rates: the lowest and the highest value that the simultaneous limits of the AUROCs allow.
-- A bootstrap would be biased, since noise moves AUROCs across the rates' cutoffs and adds to their variance.
CREATE VIEW class_rate_intervals AS
WITH rounds AS (
    SELECT *, simultaneous_low - 0.5 AS low, simultaneous_high - 0.5 AS high
    FROM class_auroc_bounds
    JOIN class_split_studies USING (run_id)
),
scorers AS (
    SELECT run_id,
        count(*) AS class_count,
        avg(auroc) AS mean,
        avg(pow(auroc - ci_low, 2)) AS squared_lower_margin,
        avg(pow(ci_high - auroc, 2)) AS squared_upper_margin,
        avg(pow(greatest(auroc - ci_low, ci_high - auroc), 2)) AS squared_margin,
        var_pop(auroc) AS variance,
        avg(is_inverted::INT) AS inversion_low,
        avg((low < 0)::INT) AS inversion_high,
        avg((low >= -epsilon AND high <= epsilon)::INT) AS near_random_low,
        avg((high >= -epsilon AND low <= epsilon)::INT) AS near_random_high,
        1 - greatest(avg((high > epsilon)::INT), avg((low < -epsilon)::INT)) AS instability_low,
        1 - greatest(avg((low > epsilon)::INT), avg((high < -epsilon)::INT)) AS instability_high
    FROM rounds
    GROUP BY run_id, scorer
),
-- The scorers may be perfectly correlated, so their margins are averaged, not narrowed.
averages AS (
    SELECT run_id, avg(COLUMNS(* EXCLUDE (run_id))) FROM scorers GROUP BY run_id
),
margins AS (
    SELECT *,
        -- The rounds share their test samples, which at most doubles the standard error of their mean.
        least(2 / sqrt(class_count), 1) AS mean_factor,
        -- By the triangle inequality, the error of a standard deviation is at most the RMS error of the AUROCs.
        sqrt(squared_margin) AS deviation_margin
    FROM averages
)
SELECT run_id,
    unnest(['mean_auroc', 'auroc_variance', 'inversion_rate', 'near_random_rate', 'direction_instability']) AS metric,
    unnest([
        greatest(mean - mean_factor * sqrt(squared_lower_margin), 0),
        pow(greatest(sqrt(variance) - deviation_margin, 0), 2),
        inversion_low, near_random_low, instability_low
    ]) AS ci_low,
    unnest([
        least(mean + mean_factor * sqrt(squared_upper_margin), 1),
        least(pow(sqrt(variance) + deviation_margin, 2), 0.25),
        inversion_high, near_random_high, instability_high
    ]) AS ci_high
FROM margins;

-- The 95% interval of L_k, from an approximate jackknife over the groups. Deleting a group removes its samples, and
-- also replaces them as the neighbors of other samples, which a bootstrap of each sample's leakage would miss.
CREATE VIEW class_leakage_intervals AS
WITH edges AS (
    SELECT run_id, coalesce(held_out, '') AS round_name, sample, query_group, neighbor_group,
        count(*) AS edge_count,
        sum((label <> neighbor_label)::INT)::DOUBLE AS leak_count
    FROM class_neighbors
    GROUP BY ALL
),
samples AS (
    SELECT run_id, round_name, sample, sum(edge_count) AS sample_edge_count, sum(leak_count) AS sample_leak_count
    FROM edges
    GROUP BY ALL
),
totals AS (
    SELECT run_id, sum(edge_count) AS total_edge_count, sum(leak_count) / total_edge_count AS leakage
    FROM edges
    GROUP BY run_id
),
influences AS (
    SELECT run_id,
        unnest([query_group, neighbor_group]) AS group_id,
        unnest([
            leak_count - edge_count * leakage,
            -- A replacement neighbor leaks as often as the sample's remaining ones, shrunk toward the mean.
            leak_count - edge_count * (sample_leak_count - leak_count + leakage) / (sample_edge_count - edge_count + 1)
        ]) / total_edge_count AS influence
    FROM edges
    JOIN samples USING (run_id, round_name, sample)
    JOIN totals USING (run_id)
),
variances AS (
    SELECT run_id, count(*) AS group_count, sum(group_influence * group_influence) AS variance
    FROM (SELECT run_id, sum(influence) AS group_influence FROM influences GROUP BY run_id, group_id)
    GROUP BY run_id
),
-- One pseudo-group keeps the interval wide where no sample leaks, or every sample does.
scales AS (
    SELECT run_id, leakage,
        pow(get_critical_value(1), 2) * (variance + pow(group_count, -2)) / (leakage * (1 - leakage) + 1 / group_count) AS scale
    FROM variances
    JOIN totals USING (run_id)
)
SELECT run_id, 'leakage' AS metric,
    compute_wilson_limit(leakage, scale, -1) AS ci_low,
    compute_wilson_limit(leakage, scale, 1) AS ci_high
FROM scales;

/** `metrics` of the current class-split runs, with their intervals.
@inherit metrics(run_id, metric, value, reason)
@column ci_low The lower limit of the 95% confidence interval. NULL for `chance_leakage`, and for a rate if the
    simultaneous intervals allow only one value.
@column ci_high The upper limit of the 95% confidence interval. NULL if `ci_low` is.
*/
CREATE VIEW class_split_metrics AS
SELECT metrics.* REPLACE (intervals.ci_low AS ci_low, intervals.ci_high AS ci_high)
FROM metrics
SEMI JOIN class_split_studies USING (run_id)
LEFT JOIN (
    FROM class_rate_intervals WHERE ci_low < ci_high
    UNION ALL
    FROM class_leakage_intervals
) AS intervals USING (run_id, metric);
