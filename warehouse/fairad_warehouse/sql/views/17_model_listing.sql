-- For each fit and threshold, the most recently requested of its current tests.
CREATE VIEW latest_tests AS
SELECT model_tests.run_id, arg_max(test_run, requested_at) AS test_run
FROM model_tests
JOIN requested_runs ON requested_runs.run_id = test_run
WHERE is_same_threshold AND retirement_reason IS NULL
GROUP BY model_tests.run_id;

/** One row per model version, and per run of `fit` that has no name. If the run is missing, its columns are NULL.
@inherit model_versions(name, version) NULL for a fit without a name.
@inherit model_versions(run_id, fit_id, predecessor)
@inherit fit_summary(threshold, latency_ms)
@inherit label_corrections(to_normal, to_anomalous, omitted_errors) NULL unless `test_run` has corrections.
@inherit label_corrections(reviewer)
@column detector The detector's name, with its changed settings in brackets.
@column created_at When the version was registered, or the unnamed run was published, in UTC.
@column data The path of the dataset when the model was fitted. Empty in a bundle.
@column images The number of training images.
@column test_run The id of the latest current test of this fit and threshold. NULL if there is none.
@column false_alarm_rate The fraction of the normal images of `test_run` that are flagged. NULL without a test, or if it
    fails the gate.
@column escape_rate The fraction of the anomalous images of `test_run` that are not flagged. NULL without a test, or if
    it fails the gate.
@column status `active` for the newest version that is not retired, `previous`, `retired`, `unnamed`, or `failed` if it
    fails the gate.
@column bytes The size of the files of its fit, its run and its version, in bytes. Versions can share a fit.
@column pruned Whether `fairad prune` has deleted its weights or maps.
*/
CREATE VIEW models AS
WITH run_verdicts AS MATERIALIZED (FROM verdicts),
retired_fits AS (SELECT fit_id FROM decisions WHERE kind = 'retirement' AND fit_id IS NOT NULL),
listed_runs AS (
    SELECT run_id, name, version, predecessor, model, data,
        coalesce(registrations.fit_id, published.fit_id) AS fit_id,
        coalesce(created_at, published_at) AS created_at,
        published.run_id IS NULL AS is_missing,
        run_id IN (FROM retired_runs)
            OR coalesce(registrations.fit_id, published.fit_id) IN (FROM retired_fits) AS is_retired
    FROM published
    FULL JOIN registrations USING (run_id)
    WHERE study = 'calibration' OR name IS NOT NULL
),
test_results AS (
    SELECT latest_tests.run_id, test_run,
        max(value) FILTER (accepted AND metric = 'false_alarm_rate') AS false_alarm_rate,
        1 - max(value) FILTER (accepted AND metric = 'recall') AS escape_rate
    FROM latest_tests
    LEFT JOIN run_verdicts ON run_verdicts.run_id = test_run
    LEFT JOIN metrics ON metrics.run_id = test_run
    GROUP BY ALL
),
directory_sizes AS (
    SELECT owner_id, sum(found_bytes)::BIGINT AS bytes FROM (FROM stored_files UNION ALL FROM version_files) GROUP BY ALL
)
SELECT name, version, fit_id, model AS detector, created_at, data, images, threshold,
    (profile ->> '$.latency.milliseconds')::DOUBLE AS latency_ms,
    false_alarm_rate, escape_rate,
    CASE
        WHEN is_retired THEN 'retired'
        WHEN is_missing OR NOT accepted THEN 'failed'
        WHEN name IS NULL THEN 'unnamed'
        WHEN version = max(version) FILTER (NOT is_retired) OVER (PARTITION BY name) THEN 'active'
        ELSE 'previous'
    END AS status,
    coalesce(fit_size.bytes, 0) + coalesce(run_size.bytes, 0) AS bytes,
    run_id IN (SELECT run_id FROM pruned_files) AS pruned,
    predecessor, run_id, test_run, to_normal, to_anomalous, omitted_errors, reviewer
FROM listed_runs
LEFT JOIN run_verdicts USING (run_id)
LEFT JOIN test_results USING (run_id)
LEFT JOIN (SELECT * RENAME (run_id AS test_run) FROM label_corrections) USING (test_run)
LEFT JOIN (SELECT run_id, threshold FROM runs) USING (run_id)
LEFT JOIN (SELECT fit_id, count(*) AS images FROM fit_images GROUP BY ALL) USING (fit_id)
LEFT JOIN stored_profiles ON stored_profiles.owner_id = fit_id
LEFT JOIN directory_sizes AS fit_size ON fit_size.owner_id = fit_id
LEFT JOIN directory_sizes AS run_size ON run_size.owner_id = run_id
ORDER BY name NULLS LAST, version, created_at, run_id;
