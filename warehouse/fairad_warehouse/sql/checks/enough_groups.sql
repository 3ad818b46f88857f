-- study: inspection
-- holds: Advice only: the test partition has at least 10 independent normal parts and 10 anomalous ones.
-- why: Views of one part are not independent, and confidence intervals from so few groups are wide and approximate.
-- fix: Test on more separate parts; more views of the same parts add little.
SELECT run_id, 'warn', NULL::VARCHAR,
    concat('only ', count(DISTINCT group_id), ' independent ', if(is_anomaly, 'anomalous', 'normal'), ' test parts')
FROM split_manifest
WHERE partition = 'test'
GROUP BY run_id, is_anomaly
HAVING count(DISTINCT group_id) < 10
