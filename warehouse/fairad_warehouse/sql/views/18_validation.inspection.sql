/** One row per current run of `run --evaluate-on validation`, with its main metrics on the validation set. These are
not test results. The other metrics and the intervals are in `metrics`.
@inherit summary(run_id, protocol, category, model, seed, accepted, dataset_version)
@inherit summary(image_auroc, image_average_precision, f1_score, recall, false_alarm_rate)
@inherit summary(pixel_auroc, pixel_average_precision, pixel_aupro, pixel_aupimo)
*/
CREATE VIEW validation_summary AS
SELECT run_id, protocol, category, model, seed, accepted, dataset_version,
    image_auroc, image_average_precision, f1_score, recall, false_alarm_rate,
    pixel_auroc, pixel_average_precision, pixel_aupro, pixel_aupimo
FROM run_summaries
WHERE run_id IN (SELECT run_id FROM current_runs) AND is_on_validation(protocol)
ORDER BY protocol, category, dataset_version, model, seed;

/** One row per test whose model and settings had been evaluated on validation: the number of trials there on its
category until then, including retired, replaced and rejected runs. A run of `test` takes the category and the settings
of the run that fitted its model.
@inherit runs(run_id)
@column validation_settings_tried The number of distinct combinations of model, settings and protocol.
@column validation_runs_tried The number of runs.
*/
CREATE VIEW validation_trials AS
SELECT test.run_id,
    count(DISTINCT concat(trial.model, chr(10), trial.protocol)) AS validation_settings_tried,
    count(*) AS validation_runs_tried
FROM requested_runs AS test
JOIN published AS source ON source.run_id = coalesce(test.identity ->> '$.evidence.tested_run', test.run_id)
JOIN published AS trial ON trial.category = source.category AND trial.published_at <= test.requested_at
WHERE test.study = 'inspection' AND NOT is_on_validation(test.protocol) AND is_on_validation(trial.protocol)
GROUP BY test.run_id
HAVING bool_or(trial.model = source.model);
