-- study: any
-- holds: The protocol's name follows from its recorded parameters, and the checks that it names exist.
-- why: Runs with the same protocol name are compared and averaged, so a changed parameter must change the name.
-- fix: Retire the run and run it again; `--set protocol.KEY=VALUE` changes both the parameter and the name.
WITH expected_names AS (
    SELECT run_id,
        -- The base name, with a suffix for each parameter that differs from its default.
        any_value(base_name) || coalesce(
            string_agg(
                '+' || if(recorded.value = 'true', defaults.name, defaults.name || '-' || recorded.value),
                '' ORDER BY defaults.name
            ) FILTER (recorded.value <> defaults.value),
            ''
        ) AS expected_name,
        string_agg(defaults.name, ', ') FILTER (recorded.value IS NULL) AS missing_parameters
    FROM gated_runs
    JOIN protocol_defaults AS defaults USING (study)
    LEFT JOIN parameters AS recorded USING (run_id, name)
    WHERE readable
    GROUP BY run_id
)
SELECT run_id, 'fail', NULL::VARCHAR,
    if(missing_parameters IS NULL,
        concat('the protocol is named ', protocol, ' but its parameters give ', expected_name),
        concat('parameters not recorded: ', missing_parameters))
FROM expected_names
JOIN runs USING (run_id)
WHERE protocol IS DISTINCT FROM expected_name OR missing_parameters IS NOT NULL
UNION ALL
SELECT run_id, 'fail', NULL,
    concat('the protocol names the check ', check_id, ', which this version of fairad does not have')
FROM (SELECT run_id, unnest(named_checks) AS check_id FROM published)
ANTI JOIN checks USING (check_id)
