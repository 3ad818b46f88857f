"""Print the result of `fit`."""

from fairad import RunResult
from fairad.pipeline.outliers import OUTLIER_SHEET_FILE
from fairad.reporting.fit_section import build_synthetic_defect_table
from fairad.validation.model_evidence import describe_fit_error_rates, load_fit_evidence
from fairad.validation.profiles import describe_augmentation, describe_latency
from fairad_cli.output.rows import Row, select_fit_profile, select_run_rows
from fairad_cli.output.suggestions import format_command, format_retire_command
from fairad_cli.output.terminal import print_arrow_table, print_table, print_text
from fairad_warehouse.store import Warehouse


def print_fit_results(result: RunResult) -> None:
    cached_run_ids = {outcome.run_id for outcome in result.outcomes if outcome.status == "cached"}
    for fit in result.summary.to_pylist():
        note = " · cached" if fit["run_id"] in cached_run_ids else ""
        print_text(f"{fit['label']} · {fit['model']}{note}", "bold")
        if not fit["accepted"]:
            retire_command = format_retire_command(result.warehouse, fit["label"])
            print_text(f"It fails the gate. To roll back: {retire_command}\n", "yellow")
            continue
        print_text(f"{fit['photos']:,} photos of {fit['parts']:,} parts, in {fit['folds']} folds\n", "dim")
        _print_error_rates(result, fit)
        profile = select_fit_profile(result.details, fit)
        for message in filter(None, (describe_latency(profile), describe_augmentation(profile))):
            print_text(message)
        print_text()
        _print_outliers(result, fit)
        _print_synthetic_defects(result, fit)


def format_next_steps(result: RunResult) -> list[str]:
    """Return a line that suggests commands for the first accepted fit, or no lines if there is none."""
    accepted_fits = [fit for fit in result.summary.to_pylist() if fit["accepted"]]
    if not accepted_fits:
        return []
    label = accepted_fits[0]["label"]
    predict_command = format_command(result.warehouse, "predict", label, "PHOTOS")
    return [f"Next: {predict_command}, or {format_command(result.warehouse, 'test', label, 'DATA')}"]


def _print_error_rates(result: RunResult, fit: Row) -> None:
    evidence = load_fit_evidence(fit["run_id"], Warehouse(result.warehouse))
    print_text(f"The threshold is {fit['threshold']:.4g}. {describe_fit_error_rates(fit, evidence)}")
    for message in evidence.exclusions:
        print_text(message, "yellow")
    print_text()


def _print_outliers(result: RunResult, fit: Row) -> None:
    outliers = sorted(select_run_rows(result.details["suspect_thresholds"], fit), key=lambda row: row["rank"])
    print_table(
        ["least usual photos", "score", "threshold without it and those above"],
        [[row["path"], f"{row['score']:.4g}", f"{row['threshold_without']:.4g}"] for row in outliers],
    )
    contact_sheet = result.warehouse / fit["protocol"] / fit["run_id"] / OUTLIER_SHEET_FILE
    print_text(f"See them in {contact_sheet}", "dim")
    print_text("Leave out any that is not good with --skip, and keep all that are.\n", "dim")


def _print_synthetic_defects(result: RunResult, fit: Row) -> None:
    print_arrow_table(build_synthetic_defect_table(select_run_rows(result.details["painted_results"], fit)))
    print_text(
        "These spots are synthetic. They hint at what the model can see, and are no recall on real defects.\n", "dim"
    )
