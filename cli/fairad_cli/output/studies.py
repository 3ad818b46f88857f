"""Print the results of `class-split` and `classify`."""

from fairad import RunResult
from fairad.studies.classification.artifacts import build_classification_leaderboard
from fairad.studies.classification.deployed_model import DEPLOYED_MODEL_NAME
from fairad_cli.output.rows import Row, format_short_id, select_run_rows
from fairad_cli.output.terminal import print_table, print_text
from fairad_schemas.errors import format_truncated_list, pluralize_count
from fairad_schemas.metric_names import CLASS_SPLIT_METRIC_NAMES, format_class_split_verdict
from fairad_schemas.tables.classification import LEAKY_VARIANT, MAIN_VARIANT
from fairad_warehouse.tabular import format_interval

_MAX_LISTED_GROUPS = 5
_MAX_LISTED_CLASSES = 30
_LEADERBOARD_COLUMNS = ("variant", "model", "macro_f1", "balanced_accuracy", "accuracy")
_SECONDARY_METRIC_TEMPLATES = {
    "Calibration error {0} before scaling, {1} after.": ("logistic ece_before", "logistic ece_after"),
    "With abstention it answers {0} of the records, with accuracy {1}.": (
        "logistic coverage",
        "logistic selective_accuracy",
    ),
    "Within one period: {0}; median years off: {1}.": ("logistic within_one_period", "logistic median_years_off"),
    "{0} imprecisely dated records stand apart. The period fits {1} of them; median years off: {2}.": (
        "logistic imprecise_records",
        "logistic imprecise_range_compatible_accuracy",
        "logistic imprecise_median_years_off",
    ),
    "Retrieval precision@5: {0}, against {1} at random.": ("retrieval precision@5", "random_ranking precision@5"),
}
"""Each template with its `<model> <metric>` keys. It is printed only if the run has all of them."""


def print_class_split_results(result: RunResult) -> None:
    for run in result.summary.to_pylist():
        run_id = format_short_id(run["run_id"])
        print_text(f"{run['dataset']} · {run['model']} · {run['protocol']} · run {run_id}", "bold")
        metrics = {row["metric"]: row for row in select_run_rows(result.metrics, run)}
        if "leakage" not in metrics:
            continue
        _print_leakage_summary(run, metrics["leakage"])

        auroc_rows = select_run_rows(result.details["class_aurocs"], run)
        scorers = list(dict.fromkeys(row["scorer"] for row in auroc_rows))
        _print_class_table(result, run, scorers, auroc_rows)
        if scorers:
            print_text()
            _print_scorer_table(result, run, scorers, metrics)
        if run["verdict"]:
            print_text(f"\n{format_class_split_verdict(run)}", "bold")
        print_text()


def print_classification_results(result: RunResult) -> None:
    for run in result.summary.to_pylist():
        run_id = format_short_id(run["run_id"])
        print_text(f"{run['dataset']} · {run['label']} · {run['model']} · {run['protocol']} · run {run_id}", "bold")
        print_text(
            f"{run['records']} records in {run['groups']} groups, {run['modelled']} of them modelled; 95% intervals\n",
            "dim",
        )
        _print_largest_groups(result, run)

        leaderboard = build_classification_leaderboard(result.metrics).to_pylist()
        for target in dict.fromkeys(row["target"] for row in leaderboard):
            _print_class_sizes(result, run, target)
            _print_leaderboard(leaderboard, target)
            _print_secondary_metrics(result, run, target)
            print_text()

        print_text(
            f"logistic is the deployed model. {LEAKY_VARIANT} ignores the groups, to show leakage; it is no result."
        )
        for row in select_run_rows(result.details["notes"], run):
            print_text(row["note"])
        print_text()


def _format_estimate(row: Row, value_column: str = "value", digits: int = 3) -> str:
    return format_interval(row[value_column], row["ci_low"], row["ci_high"], digits)


def _print_leakage_summary(run: Row, leakage: Row) -> None:
    population = "all samples" if run["drawn_test"] else "the test split"
    estimate = _format_estimate(leakage, digits=4)
    print_text(f"L_{run['k']} = {estimate} over {population}; chance is {run['chance_leakage']:.4f}")

    sample_counts = f"{run['train_samples']} training and {run['test_samples']} test samples"
    if run["unused_samples"]:
        sample_counts += f", {run['unused_samples']} left out by seeded subsampling"
    print_text(f"{sample_counts}; 95% intervals\n", "dim")


def _print_class_table(result: RunResult, run: Row, scorers: list[str], auroc_rows: list[Row]) -> None:
    aurocs = {(row["held_out"], row["scorer"]): row for row in auroc_rows}
    top_neighbors = _format_top_neighbor_classes(select_run_rows(result.details["leakage_matrix"], run))
    class_sizes = {
        row["label"]: f"{row['train_samples']} / {row['test_samples']}"
        for row in select_run_rows(result.details["class_sizes"], run)
    }
    table_rows = []
    for row in sorted(select_run_rows(result.details["leakage_by_class"], run), key=lambda row: row["label"]):
        label = row["label"]
        auroc_cells = [_format_estimate(aurocs[label, scorer], "auroc") for scorer in scorers]
        table_rows.append([label, class_sizes[label], f"{row['leakage']:.3f}", top_neighbors.get(label), *auroc_cells])
    header = ["class", "train / test", "leakage", "mostly into", *(f"AUROC {scorer}" for scorer in scorers)]
    print_table(header, table_rows)


def _format_top_neighbor_classes(leakage_matrix: list[Row]) -> dict[str, str]:
    """Return, for each class, the other class that has the largest fraction of its neighbors, and that fraction."""
    off_diagonal_rows = [row for row in leakage_matrix if row["label"] != row["neighbour_label"]]
    # In ascending order, so that the largest fraction is written last.
    off_diagonal_rows.sort(key=lambda row: (row["share"], row["neighbour_label"]))
    return {row["label"]: f"{row['neighbour_label']} {row['share']:.2f}" for row in off_diagonal_rows}


def _print_scorer_table(result: RunResult, run: Row, scorers: list[str], metrics: dict[str, Row]) -> None:
    rates_by_scorer = {row["scorer"]: row for row in select_run_rows(result.details["rates_by_scorer"], run)}
    table_rows = []
    for metric, label in CLASS_SPLIT_METRIC_NAMES.items():
        if metric in metrics and rates_by_scorer:
            rates = [f"{rates_by_scorer[scorer][metric]:.4f}" for scorer in scorers]
            table_rows.append([label, *rates, _format_estimate(metrics[metric], digits=4)])
    print_table(["over the classes", *scorers, "all scorers"], table_rows)


def _print_largest_groups(result: RunResult, run: Row) -> None:
    groups = sorted(select_run_rows(result.details["largest_groups"], run), key=lambda row: row["rank"])
    if groups:
        rows = [(group["records"], group["links"]) for group in groups[:_MAX_LISTED_GROUPS]]
        print_table(["largest groups", "linked by"], rows)
        print_text()


def _print_class_sizes(result: RunResult, run: Row, target: str) -> None:
    rows = [row for row in select_run_rows(result.details["target_sizes"], run) if row["target"] == target]
    labels = [
        f"{row['class']} {row['records']:,} ({pluralize_count(row['test_groups'], 'group')} tested)"
        for row in sorted(rows, key=lambda row: -row["records"])
    ]
    print_text(f"Classes of {target}: {format_truncated_list(labels, _MAX_LISTED_CLASSES)}", "dim")


def _print_leaderboard(leaderboard: list[Row], target: str) -> None:
    """Print every model of the main variant, and only the deployed model of the other variants."""
    table_rows = [
        [row[column] for column in _LEADERBOARD_COLUMNS]
        for row in leaderboard
        if row["target"] == target and (row["variant"] == MAIN_VARIANT or row["model"] == DEPLOYED_MODEL_NAME)
    ]
    print_table([target, "model", "macro-F1", "balanced accuracy", "accuracy"], table_rows)


def _print_secondary_metrics(result: RunResult, run: Row, target: str) -> None:
    values = {}
    for row in select_run_rows(result.metrics, run):
        if row["target"] != target or row["variant"] != MAIN_VARIANT:
            continue
        if row["metric"] == "imprecise_records" and row["value"] == 0:
            continue
        values[f"{row['model']} {row['metric']}"] = "–" if row["value"] is None else f"{round(row['value'], 3):g}"
    for template, keys in _SECONDARY_METRIC_TEMPLATES.items():
        if all(key in values for key in keys):
            print_text(template.format(*(values[key] for key in keys)), "dim")
