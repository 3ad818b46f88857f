-- The gated runs and failed requests. A model version is shown by its label, as its tests are.
CREATE VIEW judged AS
SELECT run_id, study, protocol, category, coalesce(label, model) AS model, seed
FROM gated_runs
LEFT JOIN version_labels USING (run_id)
UNION ALL
SELECT run_id, study, protocol, category, model, seed FROM gated_failures ANTI JOIN gated_runs USING (run_id);

/** The gate: one row per check and current run or failed request, with the check's most severe finding. The view
`check_ID` has all findings of the check ID.
@column check_id The check's id.
@column scope The id of the run, or `warehouse` for a check of the whole warehouse.
@column status `pass`, `fail`, `warn`, `attested` if fairad cannot verify it, or `n/a` if the check does not apply. Only
    `fail` rejects a run.
@column detail The first three messages with that status, and the number of others. Empty for `pass`.
@column images The paths of the images that those findings name.
*/
CREATE VIEW acceptance AS
WITH applicable_checks AS (
    SELECT check_id, run_id AS scope, readable
    FROM checks
    JOIN gated_runs ON binds_study(checks.study, gated_runs.study)
    JOIN published USING (run_id)
    WHERE binds = 'every protocol' OR list_contains(named_checks, check_id)
    UNION ALL
    SELECT 'request_succeeded', run_id, true FROM gated_failures ANTI JOIN gated_runs USING (run_id)
    UNION ALL
    SELECT check_id, 'warehouse', true FROM checks WHERE study = 'warehouse'
),
most_severe_findings AS (
    SELECT check_id, run_id AS scope, status,
        list(DISTINCT detail ORDER BY detail) FILTER (detail IS NOT NULL) AS details,
        list(DISTINCT path ORDER BY path) FILTER (path IS NOT NULL) AS images
    FROM findings
    -- Suppress the warnings of a stress test: degradation is expected, and the stressed run has its own warnings.
    WHERE NOT (status = 'warn' AND run_id IN (SELECT run_id FROM inspection_runs WHERE stress IS NOT NULL))
    GROUP BY check_id, run_id, status
    QUALIFY row_number() OVER (
        PARTITION BY check_id, scope ORDER BY list_position(['fail', 'warn', 'attested', 'n/a'], status)
    ) = 1
)
SELECT check_id, scope,
    coalesce(status, if(readable, 'pass', 'n/a')) AS status,
    CASE
        WHEN status IS NULL THEN if(readable, '', 'the run cannot be read')
        WHEN len(details) <= 3 THEN array_to_string(details, '; ')
        ELSE concat(array_to_string(details[:3], '; '), '; and ', len(details) - 3, ' more')
    END AS detail,
    coalesce(images, []) AS images
FROM applicable_checks
LEFT JOIN most_severe_findings USING (check_id, scope);

CREATE VIEW verdicts AS
SELECT scope AS run_id, bool_and(status <> 'fail') AS accepted
FROM acceptance
GROUP BY scope;
