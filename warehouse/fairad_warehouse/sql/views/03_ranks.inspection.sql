-- Each anomalous test image's contribution to image AUROC and average precision. A tie counts half.
CREATE VIEW anomaly_ranks AS
SELECT run_id, path, defect_type, flagged, aupimo,
    (normal_count - normal_count_at_or_above + tied_normal_count / 2) / normal_count AS placement_value,
    1 - normal_count_at_or_above / count_at_or_above AS precision_at_score
FROM (
    SELECT *,
        count(*) FILTER (NOT is_anomaly) OVER (PARTITION BY run_id) AS normal_count,
        count(*) FILTER (NOT is_anomaly) OVER (PARTITION BY run_id, score) AS tied_normal_count,
        count(*) FILTER (NOT is_anomaly) OVER (PARTITION BY run_id ORDER BY score DESC) AS normal_count_at_or_above,
        count(*) OVER (PARTITION BY run_id ORDER BY score DESC) AS count_at_or_above
    FROM test_scores
)
WHERE is_anomaly;
