-- study: inspection, calibration
-- reads: other runs
-- holds: The digests match the manifest, and comparable runs have the same split. Warns if models used different versions of a dataset.
-- why: Models that were fitted or tested on different images cannot be ranked against each other.
-- fix: Run every model again on the current dataset, and retire the run that differs.
WITH partition_digests AS (
    SELECT run_id, partition,
        sha256(string_agg(path, chr(10) ORDER BY position)) AS digest,
        list(position ORDER BY position) = range(count(*)) AS has_consecutive_positions
    FROM split_manifest
    GROUP BY ALL
),
dataset_digests AS (
    SELECT run_id, left(sha256(string_agg(
        concat(
            path, chr(9), given_split, chr(9), is_anomaly::INT, chr(9), defect_type, chr(9), given_group, chr(9),
            content_sha256, chr(9), mask_sha256
        ),
        chr(10) ORDER BY path
    )), 16) AS digest
    FROM dataset_images
    GROUP BY run_id
),
digest_errors AS (
    SELECT run_id, concat('the ', partition, ' partition does not match its digest') AS message
    FROM (
        SELECT run_id,
            unnest(['fit', 'validation', 'test']) AS partition,
            unnest([fit_digest, validation_digest, test_digest]) AS recorded_digest
        FROM inspection_runs
    )
    LEFT JOIN partition_digests USING (run_id, partition)
    WHERE coalesce(digest, sha256('')) IS DISTINCT FROM recorded_digest OR NOT has_consecutive_positions
    UNION ALL
    SELECT run_id, 'the groups, pixels, sizes or mask rules do not match the digest in the run''s identity'
    FROM (
        SELECT run_id, left(sha256(string_agg(
            concat(path, chr(9), group_id, chr(9), pixel_sha256, chr(9), height, chr(9), width, chr(9), mask_rule),
            chr(10) ORDER BY path
        )), 16) AS digest
        FROM split_manifest
        GROUP BY run_id
    )
    JOIN published USING (run_id)
    JOIN format_capabilities USING (run_id)
    WHERE has_image_metadata_digest AND digest IS DISTINCT FROM (identity ->> '$.evidence.image_facts')
    UNION ALL
    SELECT run_id,
        if(split_seed IS DISTINCT FROM protocol_split_seed,
            'the split seed does not match the protocol',
            'the dataset manifest does not match the dataset version')
    FROM inspection_runs
    LEFT JOIN dataset_digests USING (run_id)
    WHERE digest IS DISTINCT FROM dataset_version OR split_seed IS DISTINCT FROM protocol_split_seed
),
dataset_versions AS (
    SELECT run_id, dataset_version,
        arg_max(dataset_version, requested_at) OVER (PARTITION BY dataset, run.protocol, run.category) AS latest_version,
        arg_max(dataset_version, requested_at)
            OVER (PARTITION BY dataset, run.protocol, run.category, run.model) AS latest_version_of_model
    FROM inspection_runs AS run
    JOIN gated_runs USING (run_id)
)
SELECT run_id, 'fail', NULL::VARCHAR, message FROM digest_errors
UNION ALL
SELECT run_id, 'fail', NULL, 'comparable runs have different fit, validation or test partitions'
FROM inspection_runs
ANTI JOIN digest_errors USING (run_id)
-- A few-shot split depends on the seed.
QUALIFY count(DISTINCT concat(fit_digest, validation_digest, test_digest))
    OVER (PARTITION BY comparison, if(shots IS NULL, NULL, seed)) > 1
UNION ALL
SELECT run_id, 'warn', NULL,
    concat('this model used dataset version ', dataset_version, ', another model the newer ', latest_version)
FROM dataset_versions
WHERE dataset_version = latest_version_of_model AND dataset_version <> latest_version
