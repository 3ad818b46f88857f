-- study: inspection
-- reads: other runs
-- holds: The pixel metrics were computed by the code version in the run's identity. Warns if a later comparable run used another version.
-- why: A difference between models could come from the metric code, so `compare` excludes the older run from pixel metrics.
-- fix: Run the older models again. Their stored fits are reused and re-evaluated.
WITH code_versions AS (
    SELECT run_id, image_only, metric_code,
        identity ->> '$.implementation.metric_code' AS identity_code,
        arg_max(metric_code, requested_at) OVER (PARTITION BY comparison) AS latest_code,
        count(*) OVER (PARTITION BY comparison) AS comparable_run_count
    FROM inspection_runs
    JOIN (SELECT run_id, identity, requested_at FROM requested_runs) USING (run_id)
    LEFT JOIN pixel_evaluation USING (run_id)
),
-- `finding` is [status, message].
version_findings AS (
    SELECT run_id, CASE
        WHEN image_only THEN ['n/a', 'the protocol has no pixel metrics']
        WHEN metric_code IS DISTINCT FROM identity_code THEN [
            'fail',
            concat('metric_code is ', format_value(metric_code), ' but the identity has ', format_value(identity_code))
        ]
        WHEN comparable_run_count = 1 THEN ['n/a', 'there is no other run to compare with']
        WHEN metric_code <> latest_code THEN ['warn', concat('this run used ', metric_code, ', a later one ', latest_code)]
    END AS finding
    FROM code_versions
)
SELECT run_id, finding[1], NULL::VARCHAR, finding[2] FROM version_findings WHERE finding IS NOT NULL
