-- study: classification
-- holds: Every test record has neighbors, all from training groups, so `same_group@k` is 0.
-- why: Retrieving records of the query's own group would inflate the retrieval metrics.
-- fix: Retire the run and run it again.
WITH main_split AS (FROM record_splits JOIN records USING (run_id, record_id) WHERE split = 'main')
SELECT retrievals.run_id, 'fail', reference.image,
    concat(retrievals.record_id, ' retrieves ', reference_id, ', which is in no training group')
FROM retrievals
LEFT JOIN records AS reference ON (reference.run_id, reference.record_id) = (retrievals.run_id, reference_id)
ANTI JOIN (FROM main_split WHERE partition = 'train') AS training
    ON (training.run_id, training.group_id) = (reference.run_id, reference.group_id)
UNION ALL
SELECT run_id, 'fail', image, concat(record_id, ' has no neighbors')
FROM main_split
ANTI JOIN retrievals USING (run_id, record_id)
WHERE partition = 'test'
UNION ALL
SELECT run_id, 'fail', NULL,
    concat('the neighbors of ', record_id, ' are repeated or not ranked by similarity, or it is not a test record')
FROM retrievals
LEFT JOIN main_split USING (run_id, record_id)
GROUP BY run_id, record_id
HAVING (list(rank ORDER BY similarity DESC, rank) = range(1, count(*) + 1) AND any_value(partition) = 'test') IS NOT TRUE
    OR count(DISTINCT reference_id) < count(*)
UNION ALL
SELECT run_id, 'fail', NULL, concat(metric, ' is ', format_value(value))
FROM classification_metrics
WHERE metric LIKE 'same_group@%' AND value IS DISTINCT FROM 0
