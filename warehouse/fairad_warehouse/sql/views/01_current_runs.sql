/** One row per requested run, whatever the outcome. A run without a log entry counts as requested when it was
published.
@inherit runs(category, model, seed, study, protocol, dataset_version)
@column requested_at When the run was requested, in UTC.
@column run_id The id of the requested run. After a failure, there may be no such run.
@column status `ran`, `cached`, `failed`, or `waiting` for the pilot.
@column detail Why the request failed or waits. Otherwise it is empty.
@inherit runs(fit_id)
@column series A digest of the protocol, dataset version, category, model and seed. The last requested run of a series
    is current.
*/
CREATE VIEW requests AS
SELECT requested_at, category, model, seed, run_id, status, detail, fit_id, study, protocol, dataset_version, series
FROM request_log
UNION ALL
SELECT published_at, category, model, seed, run_id, 'ran', '', fit_id, study, protocol, dataset_version, series
FROM published
WHERE series IS NOT NULL
    AND run_id NOT IN (SELECT run_id FROM request_log WHERE status IN ('ran', 'cached'));

CREATE VIEW retired_runs AS
SELECT run_id FROM decisions WHERE kind = 'retirement';

CREATE VIEW version_labels AS
SELECT run_id, min(concat(name, '@', version)) AS label FROM registrations GROUP BY run_id;

-- Each series whose last request failed. It is superseded once that model and seed have run on the category under
-- another protocol or dataset version, for example after following the error's hint.
CREATE VIEW failed_requests AS
WITH latest_requests AS (
    SELECT *,
        max(requested_at) FILTER (status <> 'failed')
            OVER (PARTITION BY study, category, model, seed, is_on_validation(protocol)) AS last_success_at
    FROM requests
    WHERE status <> 'waiting'
    QUALIFY row_number() OVER (PARTITION BY series ORDER BY requested_at DESC, status) = 1
)
SELECT * EXCLUDE (last_success_at), coalesce(last_success_at > requested_at, false) AS superseded
FROM latest_requests
WHERE status = 'failed' AND run_id NOT IN (FROM retired_runs);

CREATE VIEW requested_runs AS
SELECT published.*, requested_at
FROM published
LEFT JOIN (
    SELECT run_id, max(requested_at) AS requested_at FROM requests WHERE status IN ('ran', 'cached') GROUP BY run_id
) USING (run_id);

-- The most recently requested run of each series that is not retired. An unreadable run has no series, so it stays.
-- So does every model version, since it can be used until it is retired.
-- A test leaves once its labels are corrected. A run with a fit stays, since the gate validates the fit through it.
CREATE VIEW current_runs AS
SELECT run_id, study, protocol, category, model, seed, published_at, requested_at
FROM (SELECT *, run_id IN (SELECT run_id FROM registrations) AS is_version FROM requested_runs)
WHERE run_id NOT IN (FROM retired_runs)
    AND (fit_id IS NOT NULL OR run_id NOT IN (SELECT run_id FROM replaced_tests))
    AND (series IS NULL OR is_version OR series NOT IN (SELECT series FROM failed_requests))
QUALIFY series IS NULL OR is_version
    OR row_number() OVER (PARTITION BY series ORDER BY requested_at DESC, run_id) = 1;

-- A run depends on its own directory and on that of its fit.
CREATE VIEW run_directories AS
SELECT run_id, run_id AS owner_id FROM published
UNION
SELECT run_id, fit_id FROM published WHERE fit_id IS NOT NULL;

CREATE VIEW files AS
SELECT run_id, stored_files.* FROM run_directories JOIN stored_files USING (owner_id);

CREATE VIEW load_errors AS
SELECT run_id, stored_problems.* FROM run_directories JOIN stored_problems USING (owner_id);

-- The runs that the gate validates: the current runs, and those selected by id.
CREATE VIEW gated_runs AS
SELECT run_id, study, protocol, category, model, seed, published_at, requested_at,
    run_id NOT IN (SELECT run_id FROM load_errors WHERE kind <> 'schema') AS readable
FROM requested_runs
WHERE loaded AND run_id IN (SELECT run_id FROM current_runs UNION ALL SELECT run_id FROM named_runs);

-- The failed requests that the gate reports.
CREATE VIEW gated_failures AS
FROM requests
WHERE status = 'failed' AND (
    run_id IN (SELECT run_id FROM failed_requests WHERE NOT superseded)
    OR run_id IN (SELECT run_id FROM named_runs EXCEPT SELECT run_id FROM published)
)
QUALIFY row_number() OVER (PARTITION BY run_id ORDER BY requested_at DESC) = 1;

-- Equal within a relative tolerance. NULL is close only to NULL; NaN and infinity are close to nothing.
CREATE MACRO is_close(a, b, tolerance := 1e-9) AS coalesce(
    isfinite(a - b) AND abs(a - b) <= tolerance * greatest(abs(a), abs(b)),
    a IS NULL AND b IS NULL
);

-- Equal within an absolute tolerance. For fractions, whose rounding error does not shrink near 0.
CREATE MACRO is_close_absolute(a, b, tolerance := 1e-7) AS coalesce(abs(a - b) <= tolerance, a IS NULL AND b IS NULL);

CREATE MACRO all_close_absolute(a, b, tolerance := 1e-7) AS coalesce(
    len(a) = len(b)
        AND list_bool_and([is_close_absolute(a[i], b[i], tolerance := tolerance) FOR i IN range(1, len(a) + 1)]),
    a IS NULL AND b IS NULL
);

CREATE MACRO format_value(value) AS coalesce(value::VARCHAR, 'NULL');

-- Whether a check with the header `study: check_studies` applies to a run of `study`.
CREATE MACRO binds_study(check_studies, study) AS
    check_studies = 'any' OR list_contains(string_split(check_studies, ', '), study);

-- The probability of at most `error_count` errors in `trial_count` trials.
CREATE MACRO binomial_cdf(error_count, trial_count, rate) AS coalesce(
    list_sum([
        exp(
            lgamma(trial_count + 1) - lgamma(k + 1) - lgamma(trial_count - k + 1)
            + k * ln(rate)
            + (trial_count - k) * ln(1 - rate)
        )
        FOR k IN range(least(error_count, trial_count)::BIGINT + 1)
    ]),
    0
);
