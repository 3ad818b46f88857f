-- study: any
-- reads: other runs
-- holds: The last request for each model, seed and category succeeded. Warns on the other seeds of a model that failed.
-- why: A model that is evaluated only where it succeeded looks better than it is.
-- fix: Fix the cause and run it again, or abandon the request with `fairad retire RUN --why TEXT`.
SELECT run_id, 'fail', NULL::VARCHAR, concat('seed ', seed, ' failed: ', detail) FROM gated_failures
UNION ALL
SELECT run.run_id, 'warn', NULL, concat('seed ', failed.seed, ' of this model failed, so `compare` does not rank it')
FROM published AS run
JOIN failed_requests AS failed USING (protocol, dataset_version, category, model)
WHERE run.seed <> failed.seed
