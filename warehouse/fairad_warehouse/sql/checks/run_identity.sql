-- study: any
-- holds: The run's id is the hash of its identity, and its tables match that identity.
-- why: A relabeled result could be attributed to another model, another seed or a newer version.
-- fix: Retire the run and run it again.
WITH readable_runs AS (
    SELECT run_id, identity, parameters, fit_id
    FROM published
    WHERE run_id IN (SELECT run_id FROM gated_runs WHERE readable)
),
table_values AS (
    UNPIVOT (
        SELECT run_id, coalesce(COLUMNS(* EXCLUDE (run_id, dataset, threshold))::VARCHAR, '') FROM runs
    ) ON COLUMNS(* EXCLUDE (run_id)) INTO NAME name VALUE value
    UNION ALL
    SELECT run_id, 'parameters.' || name, value FROM parameters WHERE regexp_full_match(name, '\w+')
),
comparisons AS (
    SELECT run_id, name, value, coalesce(CASE
        WHEN name = 'fit_id' THEN fit_id
        WHEN name LIKE 'parameters.%' THEN parameters ->> name[12:]  -- the name without its prefix
        ELSE coalesce(identity ->> ('$.' || name), identity ->> ('$.evidence.' || name))
    END, '') AS identity_value
    FROM table_values
    JOIN readable_runs USING (run_id)
)
SELECT run_id, 'fail', NULL::VARCHAR, 'the id is not the hash of the identity in metadata.json'
FROM readable_runs
WHERE left(sha256(identity), 16) <> run_id
UNION ALL
SELECT run_id, 'fail', NULL, concat('the runs table has ', count(runs.run_id), ' rows')
FROM readable_runs
LEFT JOIN runs USING (run_id)
GROUP BY run_id
HAVING count(runs.run_id) <> 1
UNION ALL
SELECT run_id, 'fail', NULL, 'a threshold is recorded, but this study has none'
FROM readable_runs
JOIN runs USING (run_id)
WHERE study NOT IN ('inspection', 'calibration') AND threshold IS NOT NULL
UNION ALL
SELECT run_id, 'fail', NULL, concat(name, ' is ', value, ' in the tables but ', identity_value, ' in the identity')
FROM comparisons
WHERE value IS DISTINCT FROM identity_value
