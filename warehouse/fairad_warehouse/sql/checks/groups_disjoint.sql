-- study: classification
-- holds: Linked records are in one group, and no group or image spans two partitions of a split, except in the split marked as leaky.
-- why: A classifier that is tested on a creator, lot or image that it was trained on is tested on memorization.
-- fix: Retire the run and run it again.
WITH assigned_records AS (
    FROM record_splits JOIN records USING (run_id, record_id) WHERE split <> 'random_split:leaky'
)
SELECT run_id, 'fail', min(image), concat('the ', key_name, ' of ', min(record_id), ' spans two partitions of ', split)
FROM (
    SELECT *, unnest(['group', 'image']) AS key_name, unnest([group_id, content_sha256]) AS key FROM assigned_records
)
GROUP BY run_id, split, key_name, key
HAVING min(partition) <> max(partition)
UNION ALL
SELECT run_id, 'fail', min(image), concat('the records that share the ', kind, ' ', key, ' are in different groups')
FROM record_links
JOIN records USING (run_id, record_id)
GROUP BY run_id, kind, key
HAVING min(group_id) <> max(group_id)
UNION ALL
SELECT run_id, 'fail', NULL, concat('training and test records of ', split, ' share a collection')
FROM assigned_records
WHERE split LIKE 'collections:%'
GROUP BY run_id, split, collection
HAVING bool_or(partition = 'test') AND bool_or(partition <> 'test')
