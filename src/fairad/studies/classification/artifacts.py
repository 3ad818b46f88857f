"""The files that `fairad export` writes for a classification run. All are derived from the run's tables."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa

from fairad.studies.classification.deployed_model import is_deployed_model
from fairad.studies.classification.misclassifications import find_confident_misclassifications
from fairad_schemas.digests import compute_text_digest, to_canonical_json
from fairad_schemas.tables.classification import MAIN_VARIANT
from fairad_warehouse import tabular
from fairad_warehouse.catalog import Catalog
from fairad_warehouse.reader import StoredRun

LIMITATIONS = (
    "The results hold for these collections and their photography, and for no others.",
    "Ablations are diagnostic: they do not show what causes a prediction.",
    "Calibration and the abstention threshold do not carry over to other images.",
    "The random split leaks on purpose, so its metrics are not results.",
)

_CLASSIFIER_KEY_COLUMNS = ("target", "variant", "model")


def write_classification_artifacts(run: StoredRun, catalog: Catalog, output_directory: Path) -> None:
    identity = run.require_metadata().identity
    metrics = _read_run_table(run, "classification_metrics")
    predictions = _read_run_table(run, "predictions")
    splits = _read_run_table(run, "record_splits")
    retrievals = _read_run_table(run, "retrievals")
    records = run.read_table("records").to_pylist()
    notes = run.read_table("notes")["note"].to_pylist()
    class_results = _query_run_view(catalog, "class_results", run.id)
    confusion = _query_run_view(catalog, "confusion", run.id)

    group_by_record_id = {record["record_id"]: record["group_id"] for record in records}
    split_group_ids = [group_by_record_id[record_id] for record_id in splits["record_id"].to_pylist()]
    misclassifications = find_confident_misclassifications(predictions.to_pylist(), retrievals.to_pylist())
    settings = {"protocol": identity.parameters, "columns": identity.settings, "embeddings": identity.model}
    settings_digest = compute_text_digest(to_canonical_json(settings))
    title = f"{identity.category}: run {run.id}, {identity.protocol}"
    text_by_filename = {
        "metrics.json": tabular.format_json([*metrics.to_pylist(), *_iter_class_metric_rows(class_results, confusion)]),
        "predictions.csv": tabular.format_csv(predictions.drop_columns("logits")),
        "failures.json": tabular.format_json(misclassifications),
        "settings.json": tabular.format_json({"sha256": settings_digest, "settings": settings}),
        "splits.csv": tabular.format_csv(splits.append_column("group_id", [split_group_ids])),
        "model_card.json": tabular.format_json(_build_model_card(run, records, metrics, notes)),
        "report.md": _format_report(title, metrics, class_results, confusion, notes),
    }
    for filename, text in text_by_filename.items():
        (output_directory / filename).write_text(text, encoding="utf-8")


def build_classification_leaderboard(metrics: pa.Table) -> pa.Table:
    """Return one row for each target, variant and model, with a column for each metric that has an interval."""
    leaderboard_rows: dict[tuple[str, ...], dict[str, str]] = {}
    for row in metrics.to_pylist():
        if row["ci_low"] is None:
            continue
        key = _get_classifier_key(row)
        leaderboard_row = leaderboard_rows.setdefault(tuple(key.values()), key)
        leaderboard_row[row["metric"]] = tabular.format_interval(row["value"], row["ci_low"], row["ci_high"])
    return pa.Table.from_pylist(list(leaderboard_rows.values()))


def _read_run_table(run: StoredRun, name: str) -> pa.Table:
    return run.read_table(name).drop_columns("run_id")


def _query_run_view(catalog: Catalog, view: str, run_id: str) -> pa.Table:
    return catalog.query_table(f"SELECT * EXCLUDE (run_id) FROM {view} WHERE run_id = $1 ORDER BY ALL", run_id)


def _get_classifier_key(row: dict[str, Any]) -> dict[str, Any]:
    return {column: row[column] for column in _CLASSIFIER_KEY_COLUMNS}


def _build_model_card(
    run: StoredRun, records: list[dict[str, Any]], metrics: pa.Table, notes: list[str]
) -> dict[str, Any]:
    identity = run.require_metadata().identity
    return {
        "run_id": run.id,
        "protocol": identity.protocol,
        "dataset_version": identity.dataset_version,
        "model": f"multinomial logistic regression with balanced weights, on frozen {identity.model} embeddings",
        "records": Counter(record["status"] for record in records),
        "groups": len({record["group_id"] for record in records}),
        "heads": [row for row in _read_run_table(run, "classifiers").to_pylist() if is_deployed_model(row)],
        "results": [row for row in metrics.to_pylist() if is_deployed_model(row)],
        "notes": notes,
        "not_claimed": LIMITATIONS,
        "implementation": identity.implementation,
    }


def _iter_class_metric_rows(class_results: pa.Table, confusion: pa.Table) -> Iterator[dict[str, Any]]:
    """Yield per-class metrics and confusion counts as `classification_metrics` rows with a `class` column."""

    def build_metric_row(row: dict[str, Any], metric: str, value: float | None) -> dict[str, Any]:
        reason = "it was never predicted" if value is None else None
        columns = {"metric": metric, "value": value, "ci_low": None, "ci_high": None, "reason": reason}
        return _get_classifier_key(row) | columns

    for row in class_results.to_pylist():
        for metric in ("precision", "recall", "f1", "support"):
            yield build_metric_row(row, f"class_{metric}", row[metric]) | {"class": row["class"]}
    for row in confusion.to_pylist():
        cell = {"class": row["truth"], "predicted": row["predicted"]}
        yield build_metric_row(row, "confusion", row["records"]) | cell


def _select_deployed_rows(table: pa.Table, target: str) -> pa.Table:
    mask = [is_deployed_model(row) and row["target"] == target for row in table.to_pylist()]
    return table.filter(pa.array(mask, pa.bool_()))


def _build_confusion_matrix(confusion: pa.Table) -> pa.Table:
    counts = {(row["truth"], row["predicted"]): row["records"] for row in confusion.to_pylist()}
    classes = sorted({name for cell in counts for name in cell})
    columns = [[counts.get((actual, predicted), 0) for actual in classes] for predicted in classes]
    return pa.table([classes, *columns], names=["documented \N{RIGHTWARDS ARROW} predicted", *classes])


def _format_class_sections(class_results: pa.Table, confusion: pa.Table) -> dict[str, str]:
    """Return the deployed model's per-class metrics and confusion matrices as Markdown, by heading."""
    sections = {}
    for target in class_results["target"].unique().to_pylist():
        class_metrics = _select_deployed_rows(class_results, target).drop_columns(list(_CLASSIFIER_KEY_COLUMNS))
        confusion_matrix = _build_confusion_matrix(_select_deployed_rows(confusion, target))
        escaped_target = tabular.escape_markdown(target)
        sections[f"## Classes of {escaped_target}"] = tabular.format_markdown_table(class_metrics)
        sections[f"## Confusion in {escaped_target}"] = tabular.format_markdown_table(confusion_matrix)
    return sections


def _format_report(
    title: str, metrics: pa.Table, class_results: pa.Table, confusion: pa.Table, notes: list[str]
) -> str:
    point_estimates = pa.Table.from_pylist(
        [
            {
                "target": row["target"],
                "model": row["model"],
                "metric": row["metric"],
                "value": row["reason"] or tabular.format_cell(row["value"]),
            }
            for row in metrics.to_pylist()
            if row["ci_low"] is None and row["variant"] == MAIN_VARIANT
        ]
    )
    sections = {
        f"# {tabular.escape_markdown(title)}": "Test metrics, with 95% intervals from resampling whole groups.\n",
        "## Labels": tabular.format_markdown_table(build_classification_leaderboard(metrics)),
        **_format_class_sections(class_results, confusion),
        "## Periods, calibration, abstention and retrieval": tabular.format_markdown_table(point_estimates),
        "## Notes and limits": "".join(f"- {tabular.escape_markdown(line)}\n" for line in (*notes, *LIMITATIONS)),
    }
    return "\n".join(f"{heading}\n\n{body}" for heading, body in sections.items())
