-- The distance between two ranges of years, which is 0 if they overlap.
CREATE MACRO year_gap(left_first, left_last, right_first, right_last) AS
    greatest(right_first::DOUBLE - left_last, left_first::DOUBLE - right_last, 0)
    + 0 * (right_first::DOUBLE + left_first);  -- propagates NULL, which greatest() skips

-- Each classification metric, recomputed from the predictions and retrievals.
CREATE VIEW recomputed_classification AS
WITH test_predictions AS (FROM deployed_predictions WHERE partition = 'test' AND standing = 'supported'),
-- Each prediction before and after temperature scaling.
scaled_predictions AS (
    SELECT *, unnest(['before', 'after']) AS stage, unnest([1, temperature]) AS stage_temperature FROM test_predictions
),
confidence_bins AS (
    SELECT run_id, target, variant, model, stage,
        count(*) AS bin_size,
        abs(sum(max_softmax(logits, stage_temperature) - (truth = predicted)::INT)) AS calibration_error,
        sum(cross_entropy(logits, list_position(classes, truth), stage_temperature)) AS loss
    FROM scaled_predictions
    GROUP BY run_id, target, variant, model, stage, least(floor(max_softmax(logits, stage_temperature) * 10), 9)
),
period_errors AS (
    SELECT predictions.run_id, target, variant, model,
        abs(predicted_period.position::DOUBLE - true_period.position) AS period_distance,
        predicted_period.first_year <= record.last_year
            AND record.first_year <= predicted_period.last_year AS is_compatible,
        -- The distance from the middle of the predicted period to the record's range of years.
        greatest(
            record.first_year - (predicted_period.first_year / 2 + predicted_period.last_year / 2 + 0.5),
            predicted_period.first_year / 2 + predicted_period.last_year / 2 + 0.5 - record.last_year,
            0
        ) AS year_error,
        has_imprecise_date_metrics,
        standing = 'spanning' AND has_imprecise_date_metrics AS is_imprecise
    FROM predictions
    JOIN format_capabilities USING (run_id)
    JOIN records AS record USING (run_id, record_id)
    JOIN periods AS predicted_period
        ON (predicted_period.run_id, predicted_period.period) = (predictions.run_id, predicted)
    LEFT JOIN periods AS true_period ON (true_period.run_id, true_period.period) = (predictions.run_id, truth)
    WHERE target = 'period' AND partition = 'test' AND standing <> 'unsupported'
),
-- One row for each retrieved record, depth and retrieval metric.
retrieval_relevance AS (
    SELECT retrievals.run_id, retrievals.record_id, rank, depth,
        unnest(['label', 'label', 'period', 'period']) AS target,
        unnest(['precision', 'same_group', 'precision', 'temporal_close']) AS name,
        unnest([query.label IS NOT NULL, true, query.period IS NOT NULL, query.first_year IS NOT NULL]) AS is_applicable,
        year_gap(query.first_year, query.last_year, reference.first_year, reference.last_year) AS gap_years,
        unnest([
            query.label = reference.label,
            query.group_id = reference.group_id,
            query.period = reference.period,
            gap_years <= close_years
        ]) IS TRUE AS is_relevant
    FROM retrievals
    JOIN records AS query USING (run_id, record_id)
    JOIN classification_studies USING (run_id)
    JOIN records AS reference ON (reference.run_id, reference.record_id) = (retrievals.run_id, reference_id)
    JOIN (VALUES (1), (5), (10)) AS depths (depth) ON rank <= depth
),
queries AS (
    SELECT run_id, target, name, depth, avg(is_relevant::INT) AS relevant_fraction, max(gap_years) AS gap_years
    FROM retrieval_relevance
    WHERE is_applicable
    GROUP BY run_id, target, name, depth, record_id
    HAVING count(*) = depth
)
SELECT run_id, target, variant, model,
    unnest(['macro_f1', 'balanced_accuracy', 'accuracy']) AS metric,
    unnest([avg(f1), avg(recall), sum(recall * support) / sum(support)]) AS expected
FROM class_results
GROUP BY run_id, target, variant, model
UNION ALL
SELECT run_id, target, variant, model,
    unnest(['ece_' || stage, 'nll_' || stage]),
    unnest([sum(calibration_error) / sum(bin_size), sum(loss) / sum(bin_size)])
FROM confidence_bins
GROUP BY run_id, target, variant, model, stage
UNION ALL
SELECT run_id, target, variant, model,
    unnest(['coverage', 'selective_accuracy', 'unsupported_records', 'unsupported_abstention_rate']),
    unnest([
        avg(answered::INT) FILTER (standing = 'supported'),
        avg((truth = predicted)::INT) FILTER (standing = 'supported' AND answered),
        count(*) FILTER (standing = 'unsupported'),
        avg((NOT answered)::INT) FILTER (standing = 'unsupported')
    ])
FROM deployed_predictions
WHERE partition = 'test'
GROUP BY run_id, target, variant, model
UNION ALL
SELECT run_id, target, variant, 'logistic',
    unnest(['agreement_with_vote', 'accuracy_when_agreeing', 'accuracy_when_differing']),
    unnest([
        avg((predicted = vote_prediction)::INT),
        avg((predicted = truth)::INT) FILTER (predicted = vote_prediction),
        avg((predicted = truth)::INT) FILTER (predicted <> vote_prediction)
    ])
FROM test_predictions
JOIN (SELECT run_id, target, variant, record_id, predicted AS vote_prediction FROM predictions WHERE model = 'vote')
    USING (run_id, target, variant, record_id)
GROUP BY run_id, target, variant
UNION ALL
SELECT run_id, target, variant, model,
    unnest(['within_one_period', 'range_compatible_accuracy', 'mean_years_off', 'median_years_off']),
    unnest([avg((period_distance <= 1)::INT), avg(is_compatible::INT), avg(year_error), median(year_error)])
FROM period_errors
WHERE NOT is_imprecise
GROUP BY run_id, target, variant, model
UNION ALL
SELECT run_id, target, variant, model,
    'imprecise_' || unnest(['records', 'range_compatible_accuracy', 'mean_years_off', 'median_years_off']),
    unnest([
        count(*) FILTER (is_imprecise),
        avg(is_compatible::INT) FILTER (is_imprecise),
        avg(year_error) FILTER (is_imprecise),
        median(year_error) FILTER (is_imprecise)
    ])
FROM period_errors
WHERE has_imprecise_date_metrics
GROUP BY run_id, target, variant, model
UNION ALL
SELECT run_id, target, 'main', 'retrieval', concat(name, '@', depth), avg(relevant_fraction)
FROM queries
GROUP BY run_id, target, name, depth
UNION ALL
SELECT run_id, target, 'main', 'retrieval', concat('hit@', depth), avg((relevant_fraction > 0)::INT)
FROM queries
WHERE name = 'precision'
GROUP BY run_id, target, depth
UNION ALL
SELECT run_id, 'period', 'main', 'retrieval', 'top1_median_gap_years', median(gap_years)
FROM queries
WHERE name = 'temporal_close' AND depth = 1
GROUP BY run_id;

-- The expected metrics of a random ranking. It pairs every query with every reference, so it needs `--deep`.
CREATE VIEW recomputed_random_ranking AS
WITH main_split AS (
    FROM record_splits
    JOIN records USING (run_id, record_id)
    SEMI JOIN deep_runs USING (run_id)
    WHERE split = 'main'
),
pairs AS (
    SELECT run_id, query.record_id, query.label, query.period, query.first_year, close_years,
        query.label = reference.label AS is_same_label,
        query.period = reference.period AS is_same_period,
        year_gap(query.first_year, query.last_year, reference.first_year, reference.last_year) AS gap_years
    FROM (FROM main_split WHERE partition = 'test') AS query
    JOIN (
        FROM records
        SEMI JOIN (FROM main_split WHERE partition = 'train') USING (run_id, group_id)
        WHERE status <> 'duplicate'
    ) AS reference USING (run_id)
    JOIN classification_studies USING (run_id)
),
queries AS (
    SELECT run_id, reference_count,
        unnest(['label', 'label', 'period', 'period']) AS target,
        unnest(['precision', 'same_group', 'precision', 'temporal_close']) AS name,
        unnest([label IS NOT NULL, true, period IS NOT NULL, first_year IS NOT NULL]) AS is_applicable,
        unnest([same_label_count, 0, same_period_count, close_count]) AS relevant_count
    FROM (
        SELECT run_id, label, period, first_year,
            count(*) AS reference_count,
            count(*) FILTER (is_same_label) AS same_label_count,
            count(*) FILTER (is_same_period) AS same_period_count,
            count(*) FILTER (gap_years <= close_years) AS close_count
        FROM pairs
        GROUP BY run_id, record_id, label, period, first_year
    )
),
queries_by_depth AS (
    FROM queries
    JOIN (VALUES (1), (5), (10)) AS depths (depth) ON depth <= reference_count
    WHERE is_applicable
)
SELECT run_id, target, concat(name, '@', depth) AS metric, avg(relevant_count / reference_count) AS expected
FROM queries_by_depth
GROUP BY ALL
UNION ALL
-- 1 minus the hypergeometric probability of drawing no relevant record.
SELECT run_id, target, concat('hit@', depth),
    avg(1 - list_product([
        greatest(reference_count - relevant_count - draw_index, 0) / (reference_count - draw_index)
        FOR draw_index IN range(depth)
    ]))
FROM queries_by_depth
WHERE name = 'precision'
GROUP BY ALL
UNION ALL
SELECT run_id, 'period', 'top1_median_gap_years', median(gap_years) FROM pairs GROUP BY run_id;
