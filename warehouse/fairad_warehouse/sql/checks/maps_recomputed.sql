-- study: inspection
-- holds: With `--deep`, the stored maps and masks reproduce the recorded per-image pixel metrics, the resamples and the PIMO curve.
-- why: The pixel metrics were not computed from the stored maps.
-- fix: Restore the run's directory from a backup, or retire the run and run it again.
WITH pruned_runs AS (
    SELECT run_id FROM pruned_files WHERE owner_id = run_id AND regexp_matches(file, '^(maps|masks)/')
),
comparisons AS (
    SELECT run_id, path,
        (recorded.defect_pixels, recorded.regions, recorded.map_peak, recorded.true_positives, recorded.false_positives)
            IS DISTINCT FROM
            (expected.defect_pixels, expected.regions, expected.map_peak, expected.true_positives, expected.false_positives)
            OR NOT is_close(recorded.map_mean, expected.map_mean) AS map_differs,
        NOT (
            is_close(recorded.auroc, expected.auroc)
            AND is_close(recorded.average_precision, expected.average_precision)
            AND is_close(recorded.aupro, expected.aupro)
            AND (NOT has_extended_pixel_metrics OR (
                is_close(recorded.aupro_05, expected.aupro_05)
                AND is_close(recorded.spro, expected.spro)
                AND [
                    recorded.seg_true_positives, recorded.seg_false_positives,
                    recorded.oracle_true_positives, recorded.oracle_false_positives, recorded.spro_defects
                ] IS NOT DISTINCT FROM [
                    expected.seg_true_positives, expected.seg_false_positives,
                    expected.oracle_true_positives, expected.oracle_false_positives, expected.spro_defects
                ]
            ))
            AND is_close(1 + recorded.aupimo, 1 + expected.aupimo, tolerance := 1e-4)
        ) AS rank_metrics_differ
    FROM (SELECT pixel_scores.*, aupimo FROM pixel_scores LEFT JOIN test_scores USING (run_id, path)) AS recorded
    JOIN deep_pixel_scores AS expected USING (run_id, path)
    JOIN format_capabilities USING (run_id)
    ANTI JOIN pruned_runs USING (run_id)
)
-- One wrong map changes the rank metrics of all images, so those are reported only if no map differs.
SELECT run_id, 'fail', path, concat('the map or mask of ', path, ' does not reproduce the recorded metrics')
FROM comparisons
QUALIFY if(bool_or(map_differs) OVER (PARTITION BY run_id), map_differs, rank_metrics_differ)
UNION ALL
SELECT run_id, 'fail', NULL, coalesce(problem, 'the validation maps give a different pixel threshold')
FROM deep_runs AS expected
LEFT JOIN pixel_evaluation AS recorded USING (run_id)
ANTI JOIN pruned_runs USING (run_id)
WHERE problem IS NOT NULL OR NOT is_close(recorded.pixel_threshold, expected.pixel_threshold)
UNION ALL
SELECT run_id, 'fail', NULL, 'the maps give a different PIMO curve or different FPR bounds'
FROM deep_runs AS expected
JOIN pixel_evaluation AS recorded USING (run_id)
JOIN format_capabilities USING (run_id)
LEFT JOIN (
    SELECT run_id, list(fpr ORDER BY fpr) AS fpr, list(tpr ORDER BY tpr) AS tpr FROM pimo_curve GROUP BY run_id
) USING (run_id)
ANTI JOIN pruned_runs USING (run_id)
WHERE problem IS NULL AND NOT (
    all_close_absolute(fpr, curve_fpr)
    AND all_close_absolute(tpr, curve_tpr)
    AND (NOT has_comparable_aupimo_engine OR recorded.aupimo_engine = expected.aupimo_engine)
    AND is_close(recorded.reached_fpr_lower, expected.reached_fpr_lower, tolerance := 1e-4)
    AND is_close(recorded.reached_fpr_upper, expected.reached_fpr_upper, tolerance := 1e-4)
)
UNION ALL
SELECT run_id, 'fail', NULL, concat('the maps give different resamples of ', metric)
FROM deep_resamples AS expected
LEFT JOIN resamples AS recorded USING (run_id, metric)
ANTI JOIN pruned_runs USING (run_id)
WHERE NOT all_close_absolute(recorded.replicates, expected.replicates, tolerance := 1e-4)
UNION ALL
SELECT run_id, 'n/a', NULL, CASE
    WHEN image_only THEN 'the protocol has no pixel metrics'
    WHEN run_id IN (FROM pruned_runs) THEN 'the maps were pruned'
    ELSE 'requires --deep'
END
FROM inspection_runs
WHERE image_only OR run_id IN (FROM pruned_runs) OR run_id NOT IN (SELECT run_id FROM deep_runs)
UNION ALL
SELECT run_id, 'attested', NULL, 'the bundle has no maps or masks' FROM inspection_runs, bundle WHERE NOT image_only
