-- study: classification
-- holds: The modeled records of each group are exactly its first `group_cap` records, ordered by a hash of seed and record id.
-- why: One prolific artist or one large lot would otherwise dominate the metrics.
-- fix: Retire the run and run it again.
SELECT run_id, 'fail', image, concat(record_id, ' is ', status, ', which contradicts group_cap=', group_cap)
FROM records
JOIN classification_studies USING (run_id)
WHERE status <> 'duplicate'
QUALIFY (status = 'modelled') IS DISTINCT FROM (
    row_number() OVER (PARTITION BY run_id, group_id ORDER BY sha256(concat(split_seed, ':', record_id))) <= group_cap
)
