-- study: inspection
-- holds: Every required metric is present, lies inside its confidence interval, and matches its per-image rows.
-- why: A metric that failed and became 0.0, or was edited, is indistinguishable from a valid one.
-- fix: Retire the run and run it again.
WITH image_metrics AS (
    SELECT run_id,
        avg(placement_value) AS image_auroc,
        avg(precision_at_score) AS image_average_precision,
        avg(aupimo) AS pixel_aupimo
    FROM anomaly_ranks
    GROUP BY run_id
),
pixel_metrics AS (
    SELECT run_id,
        sum(auroc * defect_pixels) / sum(defect_pixels) AS pixel_auroc,
        sum(average_precision * defect_pixels) / sum(defect_pixels) AS pixel_average_precision,
        sum(aupro * regions) / sum(regions) AS pixel_aupro,
        2 * sum(true_positives) / (sum(true_positives) + sum(false_positives) + sum(defect_pixels)) AS pixel_f1,
        sum(aupro_05 * regions) / sum(regions) AS pixel_aupro_05,
        2 * sum(seg_true_positives)
            / (sum(seg_true_positives) + sum(seg_false_positives) + sum(defect_pixels)) AS pixel_seg_f1,
        2 * sum(oracle_true_positives)
            / (sum(oracle_true_positives) + sum(oracle_false_positives) + sum(defect_pixels)) AS oracle_f1,
        sum(spro * spro_defects) FILTER (defect_type = 'logical_anomalies')
            / sum(spro_defects) FILTER (defect_type = 'logical_anomalies') AS logical_spro,
        sum(spro * spro_defects) FILTER (defect_type = 'structural_anomalies')
            / sum(spro_defects) FILTER (defect_type = 'structural_anomalies') AS structural_spro
    FROM pixel_scores
    LEFT JOIN split_manifest USING (run_id, path)
    GROUP BY run_id
),
expected_metrics AS (
    SELECT run_id, image_only, has_extended_pixel_metrics,
        unnest([
            'image_auroc', 'image_average_precision', 'pixel_aupimo',
            'pixel_auroc', 'pixel_average_precision', 'pixel_aupro', 'pixel_f1',
            'pixel_aupro_05', 'pixel_seg_f1', 'oracle_pixel_f1_max',
            'pixel_spro_logical', 'pixel_spro_structural', 'pixel_spro'
        ]) AS metric,
        unnest([
            image_auroc, image_average_precision, pixel_aupimo,
            pixel_auroc, pixel_average_precision, pixel_aupro, pixel_f1,
            pixel_aupro_05, pixel_seg_f1, oracle_f1,
            logical_spro, structural_spro, (logical_spro + structural_spro) / 2
        ]) AS expected
    FROM inspection_runs
    LEFT JOIN image_metrics USING (run_id)
    LEFT JOIN pixel_metrics USING (run_id)
    JOIN format_capabilities USING (run_id)
),
expected_breakdown AS (
    SELECT run_id, facet, name, count(*) AS images,
        unnest(['image_auroc', 'recall', 'pixel_aupimo']) AS metric,
        unnest([avg(placement_value), avg(flagged::INT), avg(aupimo)]) AS expected
    FROM (
        SELECT *, unnest(['defect_type', 'defect_size']) AS facet, unnest([defect_type, defect_size]) AS name
        FROM anomaly_ranks
        LEFT JOIN pixel_scores USING (run_id, path)
    )
    WHERE name IS NOT NULL
    GROUP BY run_id, facet, name
)
SELECT run_id, 'fail', NULL::VARCHAR,
    concat(metric, ' is ', format_value(value), ' but its rows give ', format_value(expected))
FROM expected_metrics
LEFT JOIN metrics USING (run_id, metric)
WHERE NOT is_close(value, expected) OR (
    value IS NULL
    AND metric NOT SIMILAR TO 'pixel_(f1|seg_f1|spro.*)'
    AND NOT (image_only AND metric LIKE '%pixel%')
    AND NOT (NOT has_extended_pixel_metrics AND metric IN ('pixel_aupro_05', 'oracle_pixel_f1_max'))
)
UNION ALL
SELECT run_id, 'fail', NULL, concat(metric, CASE
    WHEN count(*) > 1 THEN ' is recorded twice'
    WHEN count(value) = 0 THEN ' is NULL without a reason'
    WHEN count(reason) > 0 THEN ' has both a value and a reason for being NULL'
    ELSE ' lies outside its confidence interval'
END)
FROM metrics
GROUP BY run_id, metric
HAVING count(*) > 1 OR bool_or((value IS NULL) = (reason IS NULL) OR value NOT BETWEEN ci_low AND ci_high)
UNION ALL
SELECT run_id, 'fail', path, concat(path, ' has missing or unexpected per-image pixel metrics')
FROM test_scores
LEFT JOIN pixel_scores USING (run_id, path)
WHERE run_id IN (SELECT run_id FROM inspection_runs WHERE NOT image_only)
    AND if(mask_rule IN ('empty', 'vanished'),
        aupimo IS NOT NULL,
        (defect_pixels > 0) IS DISTINCT FROM (aupimo + auroc + average_precision + aupro IS NOT NULL))
UNION ALL
SELECT run_id, 'fail', path, concat(path, ' is a validation image, but has values that only test images have')
FROM scores
WHERE partition = 'validation' AND coalesce(score_alone, flagged::INT, aupimo, map_change_alone) IS NOT NULL
UNION ALL
SELECT run_id, 'fail', path, concat(path, ' has an AUPIMO, but no evaluated defect')
FROM test_scores
JOIN inspection_runs USING (run_id)
WHERE aupimo IS NOT NULL AND (image_only OR NOT is_anomaly)
UNION ALL
SELECT run_id, 'fail', path, concat('the pixel metrics of ', path, ' are inconsistent')
FROM pixel_scores
JOIN split_manifest USING (run_id, path)
JOIN inspection_runs USING (run_id)
WHERE pixels <> coalesce(resolution::DOUBLE * resolution, height::DOUBLE * width)
    OR (regions = 0) <> (defect_pixels = 0)
    OR (defect_pixels = 0 AND coalesce(auroc, average_precision, aupro, aupro_05, spro) IS NOT NULL)
    OR defect_size IS DISTINCT FROM CASE
        WHEN defect_pixels = 0 THEN NULL
        WHEN defect_pixels / pixels < 0.005 THEN 'small'
        WHEN defect_pixels / pixels < 0.05 THEN 'medium'
        ELSE 'large'
    END
UNION ALL
SELECT run_id, 'fail', NULL,
    concat(metric, ' on ', name, ' is ', format_value(value), ' but its rows give ', format_value(expected))
FROM expected_breakdown
FULL JOIN breakdown USING (run_id, facet, name, metric)
WHERE NOT is_close(value, expected) OR breakdown.images <> expected_breakdown.images
