-- study: inspection
-- reads: other runs
-- holds: In a run of several categories, the pilot passed before the others began. Warns until a person has reviewed the pilot.
-- why: A mistake that one category would reveal is otherwise repeated on all of them.
-- fix: Inspect the pilot (`fairad report`), then sign it off with `fairad review RUN --by NAME`.
WITH pilot_status AS (
    SELECT pilots.run_id,
        min(pilot_run_id) AS pilot_id,
        bool_and(coalesce(published_at <= began_at, false)) AS is_published_first,
        bool_or(pilot_run_id IN (SELECT run_id FROM decisions WHERE kind = 'review')) AS is_reviewed
    FROM pilots
    LEFT JOIN published ON published.run_id = pilot_run_id
    GROUP BY pilots.run_id
)
SELECT run_id,
    CASE WHEN pilot_id IS NULL THEN 'n/a' WHEN is_published_first THEN 'warn' ELSE 'fail' END,
    NULL::VARCHAR,
    CASE
        WHEN pilot_id IS NULL THEN 'the run has no pilot'
        WHEN is_published_first THEN concat('nobody has signed off the pilot ', pilot_id)
        ELSE concat('the pilot ', pilot_id, ' is missing, or was published after this run began')
    END
FROM inspection_runs
LEFT JOIN pilot_status USING (run_id)
WHERE (is_published_first AND is_reviewed) IS NOT TRUE
