-- study: inspection
-- holds: Advice only: the detector ranks anomalous images above normal images, overall and for each defect type.
-- why: A detector at chance level cannot detect that defect, and an inverted one scores it below normal images.
-- fix: Inspect the heatmaps in `fairad report`, and try other settings or another model. Do not negate the score.
SELECT run_id, 'warn', NULL::VARCHAR, format(
    '{} {}: image AUROC {:.2f} [{:.2f}, {:.2f}]',
    CASE
        WHEN adjust_auroc_limit(value, ci_high, claim_count) < 0.5 THEN 'inverted'
        WHEN ci_high < 0.5 THEN 'possibly inverted'
        ELSE 'not distinguishable from chance'
    END,
    subset, value, ci_low, ci_high
)
FROM (
    SELECT run_id, 'overall' AS subset, value, ci_low, ci_high, 1 AS claim_count
    FROM metrics
    WHERE metric = 'image_auroc'
    UNION ALL
    SELECT run_id, 'on ' || name, value, ci_low, ci_high, count(*) OVER (PARTITION BY run_id)
    FROM breakdown
    WHERE metric = 'image_auroc' AND facet = 'defect_type'
)
-- A few images give a wide interval even if all are detected, so the estimate must be low too.
WHERE ci_low <= 0.5 AND value < 0.75
