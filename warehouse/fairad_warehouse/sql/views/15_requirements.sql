-- For each run and requirement, the error rate of the run's threshold on each test of its model.
-- `parts` is Kish's effective sample size, so a group counts as one sample.
-- Any test can refute a requirement. Only one that was made with this fit and threshold can show it (`is_direct`).
CREATE VIEW requirement_evidence AS
WITH current_tests AS (
    SELECT run_id, test_run, is_same_threshold FROM model_tests WHERE retirement_reason IS NULL
),
-- A repeated run or a stress test is evidence only when it is named itself. A test with obsolete labels never is.
run_tests AS (
    FROM current_tests
    UNION
    SELECT run_id, run_id, true
    FROM inspection_runs
    ANTI JOIN replaced_tests USING (run_id)
    WHERE study = 'inspection' AND threshold IS NOT NULL AND NOT is_on_validation(protocol)
),
group_errors AS (
    SELECT subject.run_id, test_run, is_same_threshold, is_anomaly,
        count(*) AS image_count,
        count(*) FILTER ((score > subject.threshold) <> is_anomaly) AS error_count
    FROM run_tests
    JOIN inspection_runs AS subject USING (run_id)
    JOIN test_scores ON test_scores.run_id = test_run
    WHERE subject.threshold IS NOT NULL
    GROUP BY subject.run_id, test_run, is_same_threshold, is_anomaly, group_id
),
-- The result on one category, or under one corruption, shows nothing about another.
isolated_runs AS (SELECT run_id FROM inspection_runs WHERE one_model OR stress IS NOT NULL)
SELECT run_id,
    if(is_anomaly, 'escapes', 'false_alarms') AS requirement,
    'test' AS basis,
    test_run AS evidence_run,
    is_same_threshold
        AND (run_id = test_run OR (run_id NOT IN (FROM isolated_runs) AND test_run NOT IN (FROM isolated_runs)))
        AS is_direct,
    sum(error_count) / sum(image_count) AS rate,
    sum(image_count) ** 2 / sum(image_count * image_count) AS parts
FROM group_errors
GROUP BY run_id, test_run, is_same_threshold, is_anomaly
UNION ALL
-- A calibration gives evidence only on false positives, and only until its model has been tested.
SELECT run_id, 'false_alarms', 'cross-fit', run_id, true, 1 - accepted_weight / group_count, group_count
FROM cross_fit_thresholds
ANTI JOIN current_tests USING (run_id)
WHERE excluded_count = 0;

-- The errors and the effective sample size of each corrected test without its corrections, until they are signed off.
CREATE VIEW uncorrected_evidence AS
WITH group_errors AS (
    SELECT run_id, is_anomaly, count(*) AS image_count, count(*) FILTER (flagged <> is_anomaly) AS error_count
    FROM uncorrected_images
    GROUP BY run_id, is_anomaly, group_id
)
SELECT run_id AS evidence_run,
    if(is_anomaly, 'escapes', 'false_alarms') AS requirement,
    sum(image_count) ** 2 / sum(image_count * image_count) AS uncorrected_parts,
    uncorrected_parts * sum(error_count) / sum(image_count) AS uncorrected_errors
FROM group_errors
GROUP BY run_id, is_anomaly;

-- For each run, the latencies of its fit and of the current tests of its model.
-- A run without a profile was measured without the resize, so it can refute a limit but not show it.
CREATE VIEW latency_evidence AS
WITH latencies AS (
    SELECT run_id, 'fit' AS basis, run_id AS evidence_run, profile -> 'latency' AS latency FROM fit_profiles
    UNION ALL
    SELECT run_id, 'onnx', run_id, profile -> 'onnx_latency' FROM fit_profiles
),
run_tests AS (
    SELECT run_id, test_run FROM model_tests WHERE retirement_reason IS NULL
    UNION
    SELECT run_id, run_id FROM freezes
),
measurements AS (
    SELECT run_id, basis, evidence_run, (latency ->> 'milliseconds')::DOUBLE AS latency_ms, latency ->> 'machine' AS machine
    FROM latencies
    UNION ALL
    SELECT run_tests.run_id, 'test', test_run, latency_ms, profile ->> '$.latency.machine'
    FROM run_tests
    JOIN freezes ON freezes.run_id = test_run
    LEFT JOIN stored_profiles ON owner_id = test_run
)
SELECT *, 'latency' AS requirement, machine IS NOT NULL AS is_direct FROM measurements WHERE latency_ms IS NOT NULL;

-- The runs that `requirements` reports on. Stress tests, tested fits and retired models appear only if they are named.
CREATE VIEW requirement_subjects AS
WITH run_verdicts AS MATERIALIZED (FROM verdicts),
test_statuses AS (
    SELECT model_tests.run_id,
        min(test_run) FILTER (retirement_reason IS NULL AND accepted IS NOT TRUE) AS rejected_test,
        list(concat(left(test_run, 8), ': ', retirement_reason) ORDER BY test_run)
            FILTER (retirement_reason IS NOT NULL AND test_run <> model_tests.run_id) AS retired_tests
    FROM model_tests
    LEFT JOIN run_verdicts ON run_verdicts.run_id = test_run
    GROUP BY model_tests.run_id
)
SELECT run_id, category, model,
    if(accepted, rejected_test, run_id) AS rejected_run,
    coalesce(run_retirement_reason, model_retirement_reason) AS retirement_reason,
    coalesce(retired_tests, []) AS retired_tests
FROM judged
JOIN run_verdicts USING (run_id)
LEFT JOIN model_runs USING (run_id)
LEFT JOIN test_statuses USING (run_id)
WHERE study IN ('inspection', 'calibration') AND (
    run_id IN (SELECT run_id FROM named_runs)
    OR (
        protocol NOT LIKE '%+stress-%'
        AND NOT is_on_validation(protocol)
        AND model_retirement_reason IS NULL
        AND (study = 'inspection' OR run_id NOT IN (SELECT tested_run FROM tested_models))
    )
);

/** A table macro, `requirements(max_false_alarms, max_escapes, max_latency := NULL)`: one row per current run and
limit, with the answer and its evidence. A NULL argument is no limit.
@inherit runs(run_id, category)
@column model The model's name, or `NAME@N` for a model version.
@column requirement `false_alarms`, `escapes` or `latency`.
@column limit The highest allowed rate, as a fraction, or latency, in milliseconds.
@column answer `met` if the one-sided 95% upper bound, or every measured latency, is within the limit. `not met` if the
    lower bound on some test, or a latency, exceeds it. Otherwise `not shown`.
@column basis The deciding evidence: `test` or `cross-fit` for a rate; `test`, `fit` or `onnx` for a latency. NULL
    without evidence.
@column rate The observed false positive or false negative rate. From 0 to 1. NULL for a latency, and without evidence.
@column parts The effective number of independent groups behind `rate`, rounded down. NULL for a latency.
@column parts_needed The number of additional groups, all classified correctly, that would give `met`. NULL unless they
    are all that is missing.
@column unlinked Whether the evidence is from a run without near-duplicate grouping, which cannot give `met`.
@column evidence_run The id of the deciding run: one that refutes the limit, or else the largest test. NULL without
    evidence.
@column models_tried The number of models that were tested on any image of `evidence_run`. NULL unless the evidence is a
    test's rate.
@column thresholds_tried The number of pairs of model and threshold that were. NULL if `models_tried` is.
@column rejected_run The id of this run, or of a test of its model, that fails the gate. NULL if all pass.
@column retirement_reason Why the run or its model was retired. NULL if neither was.
@column retired_tests The model's retired tests, each as the start of its id and the reason.
@column latency_ms The slowest measured latency, in milliseconds. NULL for a rate, and without evidence.
@column machine The machine that measured it, as JSON. NULL for a rate, or if it was not recorded.
@inherit label_corrections(to_normal, to_anomalous, omitted_errors) NULL unless `evidence_run` has corrections.
@inherit label_corrections(reviewer)
@column needs_review Whether only label corrections that nobody has signed off would meet the limit.
*/
CREATE MACRO requirements(max_false_alarms, max_escapes, max_latency := NULL) AS TABLE
WITH RECURSIVE candidates AS (
    SELECT *,
        requirement = 'latency' AS is_latency,
        coalesce(NOT is_latency AND evidence_run IN (SELECT run_id FROM inspection_runs WHERE unlinked), false)
            AS unlinked,
        floor(coalesce(parts, 0) + 1e-9)::BIGINT AS sample_size_floor,
        coalesce(rate * parts, 0) AS error_count,
        ceil(error_count - 1e-9)::BIGINT AS error_count_ceiling,
        -- Fold models are trained on fewer images than the final model, so their errors cannot refute it.
        coalesce(
            CASE
                WHEN is_latency THEN latency_ms > "limit"
                WHEN basis = 'test'
                    THEN binomial_cdf(floor(error_count + 1e-9) - 1, ceil(parts - 1e-9), "limit") >= 0.95
            END,
            false
        ) AS is_refuted
    -- DuckDB stops binding a new macro at a table function of its parameters. That saves every command the rest.
    FROM (
        SELECT ['false_alarms', 'escapes', 'latency'][range] AS requirement,
            [max_false_alarms::DOUBLE, max_escapes::DOUBLE, max_latency::DOUBLE][range] AS "limit"
        FROM range(if(max_false_alarms IS NULL, 2, 1), 4)
        WHERE "limit" IS NOT NULL
    )
    CROSS JOIN requirement_subjects
    LEFT JOIN (FROM requirement_evidence UNION ALL BY NAME FROM latency_evidence) USING (run_id, requirement)
),
-- Unless a test refutes the limit, the largest decides. Selecting the best result would inflate the 5% error rate.
limited_runs AS MATERIALIZED (
    FROM candidates
    QUALIFY row_number() OVER (
        PARTITION BY run_id, requirement
        ORDER BY is_refuted DESC, is_direct DESC, unlinked, parts DESC, rate DESC, latency_ms DESC, evidence_run
    ) = 1
),
-- Binary search for the smallest sample size at which this many errors meet the limit.
bisection (run_id, requirement, insufficient_size, sufficient_size) AS (
    SELECT run_id, requirement, error_count_ceiling,
        ceil((error_count_ceiling + 4 + 3 * sqrt(error_count_ceiling)) / "limit")::BIGINT
    FROM limited_runs
    WHERE NOT is_latency
    UNION ALL
    SELECT run_id, requirement,
        if(is_sufficient, insufficient_size, midpoint),
        if(is_sufficient, midpoint, sufficient_size)
    FROM (
        SELECT *, binomial_cdf(error_count_ceiling, midpoint, "limit") <= 0.05 AS is_sufficient
        FROM (
            SELECT *, (insufficient_size + sufficient_size) // 2 AS midpoint
            FROM bisection
            JOIN limited_runs USING (run_id, requirement)
        )
        WHERE sufficient_size - insufficient_size > 1
    )
),
outcomes AS (
    SELECT *,
        -- Without near-duplicate grouping, the number of independent parts is unknown.
        rejected_run IS NULL AND retirement_reason IS NULL AND is_direct IS NOT FALSE AND NOT unlinked AS can_be_met,
        can_be_met AND NOT is_latency AND NOT is_refuted AND sample_size_floor >= required_size
            AND has_unreviewed_changes IS TRUE
            AND (
                uncorrected_parts IS NULL
                OR binomial_cdf(ceil(uncorrected_errors - 1e-9), floor(uncorrected_parts + 1e-9), "limit") > 0.05
            ) AS needs_review,
        CASE
            WHEN is_refuted AND rejected_run IS NULL THEN 'not met'
            WHEN needs_review THEN 'not shown'
            WHEN can_be_met AND if(is_latency, is_direct, sample_size_floor >= required_size) THEN 'met'
            ELSE 'not shown'
        END AS answer
    FROM limited_runs
    LEFT JOIN uncorrected_evidence USING (evidence_run, requirement)
    LEFT JOIN (SELECT DISTINCT evidence_run, true AS has_unreviewed_changes FROM uncorrected_evidence)
        USING (evidence_run)
    LEFT JOIN (SELECT run_id, requirement, min(sufficient_size) AS required_size FROM bisection GROUP BY ALL)
        USING (run_id, requirement)
)
SELECT outcomes.run_id, category, model, requirement, "limit", answer, basis, rate,
    if(is_latency, NULL, sample_size_floor) AS parts,
    if(can_be_met AND answer = 'not shown' AND NOT needs_review, required_size - sample_size_floor, NULL) AS parts_needed,
    unlinked, evidence_run, models_tried, thresholds_tried, rejected_run, retirement_reason, retired_tests,
    latency_ms, machine, to_normal, to_anomalous, omitted_errors, reviewer, needs_review
FROM outcomes
LEFT JOIN label_corrections ON label_corrections.run_id = evidence_run AND NOT is_latency
LEFT JOIN threshold_trials ON threshold_trials.run_id = evidence_run AND NOT is_latency
ORDER BY category, model, outcomes.run_id, is_latency, requirement DESC;
