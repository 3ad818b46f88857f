-- study: inspection
-- holds: The freeze precedes the first test score, and the model and threshold have not changed since.
-- why: Anything that can change after the test images are scored can be tuned to them.
-- fix: Make sure that the detector writes nothing while it scores; retire the run and run it again.
WITH stage_order AS (
    SELECT run_id,
        min(position) FILTER (stage = 'score')
            < max(position) FILTER (stage IN ('fit', 'calibrate', 'freeze')) AS is_scored_before_freeze
    FROM stages
    GROUP BY run_id
),
freeze_errors AS (
    SELECT run_id, fitting, CASE
        WHEN fitting = 'attested' THEN 'the model was fitted and applied outside fairad'
        WHEN frozen_at IS NULL THEN 'no freeze is recorded'
        WHEN (frozen_at <= first_test_at) IS NOT TRUE OR is_scored_before_freeze
            THEN 'test images were scored before the freeze'
        WHEN freezes.threshold IS DISTINCT FROM run.threshold THEN 'the threshold changed after the freeze'
        WHEN model_sha256 IS DISTINCT FROM model_sha256_after
            OR model_sha256 <> coalesce(tested_sha256, stored_sha256, sha256(''))
            THEN 'the model changed after the freeze'
    END AS message
    FROM inspection_runs AS run
    LEFT JOIN freezes USING (run_id)
    LEFT JOIN stored_models USING (run_id)
    LEFT JOIN tested_models USING (run_id)
    LEFT JOIN stage_order USING (run_id)
)
SELECT run_id, if(fitting = 'attested', 'attested', 'fail'), NULL::VARCHAR, message
FROM freeze_errors
WHERE message IS NOT NULL
