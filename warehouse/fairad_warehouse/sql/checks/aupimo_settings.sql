-- study: inspection
-- holds: AUPIMO's FPR bounds and threshold count match the protocol. Warns if the bounds that were reached deviate by more than 10%.
-- why: AUPIMO over a different false positive rate range is a different metric.
-- fix: On a warning, add normal test images or use maps of a higher resolution. On a failure, retire the run and run it again.
WITH normal_images AS (
    SELECT run_id, count(*) AS normal_count, avg(pixels) AS mean_pixel_count
    FROM pixel_scores
    WHERE defect_pixels = 0
    GROUP BY run_id
),
comparisons AS (
    SELECT run_id, evaluation, image_only, normal_count,
        -- With five pixels at the lower bound, rounding to whole pixels changes it by at most 10%.
        ceil(5 / run.aupimo_fpr_lower / mean_pixel_count) AS required_normal_count,
        (evaluation.aupimo_fpr_lower, evaluation.aupimo_fpr_upper, evaluation.aupimo_num_thresholds)
            IS DISTINCT FROM (run.aupimo_fpr_lower, run.aupimo_fpr_upper, run.aupimo_num_thresholds) AS settings_differ,
        greatest(
            abs(reached_fpr_lower / run.aupimo_fpr_lower - 1),
            abs(reached_fpr_upper / run.aupimo_fpr_upper - 1)
        ) > 0.1 AS bounds_deviate
    FROM inspection_runs AS run
    LEFT JOIN pixel_evaluation AS evaluation USING (run_id)
    LEFT JOIN normal_images USING (run_id)
)
SELECT run_id,
    CASE WHEN image_only THEN 'n/a' WHEN settings_differ THEN 'fail' ELSE 'warn' END,
    NULL::VARCHAR,
    CASE
        WHEN image_only THEN 'the protocol has no pixel metrics'
        WHEN settings_differ THEN concat(
            'AUPIMO used the bounds ', format_value(evaluation.aupimo_fpr_lower),
            ' to ', format_value(evaluation.aupimo_fpr_upper),
            ' with ', format_value(evaluation.aupimo_num_thresholds), ' thresholds'
        )
        ELSE format(
            'the bounds reached were {:.2e} to {:.2e}; {}',
            evaluation.reached_fpr_lower,
            evaluation.reached_fpr_upper,
            if(normal_count < required_normal_count,
                format('{:.0f} normal test images are needed', required_normal_count),
                'the highest pixels of the normal maps are tied or very close')
        )
    END
FROM comparisons
WHERE image_only OR settings_differ OR bounds_deviate
