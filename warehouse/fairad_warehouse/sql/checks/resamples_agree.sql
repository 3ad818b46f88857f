-- study: inspection
-- holds: Every interval and p-value, and every resample of an image metric, matches its recomputation from the scores. The pixel intervals follow from their resamples.
-- why: `fairad compare` tests significance with these resamples, and a narrowed interval understates the uncertainty.
-- fix: Retire the run and run it again.
WITH recorded AS (
    SELECT run_id, []::VARCHAR[] AS topic, metric, value, ci_low, ci_high, replicates
    FROM metrics
    FULL JOIN resamples USING (run_id, metric)
    UNION ALL
    SELECT run_id, [facet, name], metric, value, ci_low, ci_high, NULL FROM breakdown
)
SELECT run_id, 'fail', NULL::VARCHAR, coalesce(
    problem,
    concat('the value, interval or resamples of ', metric, ' on ' || topic[2], ' do not follow from the scores')
)
FROM recorded
FULL JOIN recomputed USING (run_id, topic, metric)
JOIN inspection_runs AS run USING (run_id)
WHERE problem IS NOT NULL OR if(
    recomputed.metric IS NULL AND metric IN ('pixel_f1', 'pixel_seg_f1', 'oracle_pixel_f1_max'),
    -- These metrics are not recomputed here if they have no interval or no value: `no_fallback` checks them.
    coalesce(recorded.ci_low, recorded.ci_high, len(recorded.replicates)) IS NOT NULL
        OR (recorded.value IS NOT NULL AND metric NOT LIKE 'oracle%'),
    -- Every other metric must match its recomputation.
    recomputed.metric IS NULL
        OR list_count(recorded.replicates) <> len(recorded.replicates)
        OR NOT (
            is_close_absolute(recorded.value, recomputed.value)
            AND is_close_absolute(recorded.ci_low, recomputed.ci_low)
            AND is_close_absolute(recorded.ci_high, recomputed.ci_high)
            AND all_close_absolute(recorded.replicates, recomputed.replicates)
        )
)
