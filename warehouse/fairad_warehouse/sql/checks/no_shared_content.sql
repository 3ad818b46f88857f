-- study: inspection
-- holds: No image, by bytes or by decoded pixels, and no known group is in two partitions. Warns if identical images have different labels.
-- why: A model that is tested on a part that it was fitted on is tested on memorization.
-- fix: Find the duplicates with `fairad audit`; run with --drop-leaks to exclude them from the training data.
WITH image_keys AS (
    SELECT run_id, path, partition, manifest.is_anomaly,
        unnest(['its bytes', 'its pixels', 'its group', 'its given group']) AS key_name,
        unnest([manifest.content_sha256, pixel_sha256, group_id, given_group]) AS key
    FROM split_manifest AS manifest
    LEFT JOIN dataset_images USING (run_id, path)
    WHERE partition <> 'spare'
),
-- Filter first: nearly every key is unique, and aggregating paths into lists is slow.
repeated_keys AS (
    SELECT run_id, key_name, key FROM image_keys WHERE key IS NOT NULL GROUP BY ALL HAVING count(*) > 1
),
violations AS (
    SELECT run_id, key_name,
        list(path ORDER BY partition, path) AS paths,
        list(partition ORDER BY partition) AS partitions,
        min(partition) <> max(partition) AS spans_partitions
    FROM image_keys
    SEMI JOIN repeated_keys USING (run_id, key_name, key)
    GROUP BY run_id, key_name, key
    HAVING spans_partitions OR (key_name = 'its pixels' AND bool_or(is_anomaly) AND NOT bool_and(is_anomaly))
)
-- Two rows for each violation, so that both images are listed, with the message on the first.
SELECT run_id, if(spans_partitions, 'fail', 'warn'), unnest([paths[1], paths[-1]]), unnest([
    concat(
        paths[1], ' (', partitions[1], ') shares ', key_name, ' with ', paths[-1], ' (', partitions[-1], ')',
        if(spans_partitions, '', ' under another label')
    ),
    NULL
])
FROM violations
