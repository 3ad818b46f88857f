"""Print the result of `diff`."""

import sys
from dataclasses import asdict

from fairad import Diff
from fairad.comparison.model_diff import PairedImage, RateChange
from fairad.validation.requirements import format_percentage
from fairad_cli.output import gate
from fairad_cli.output.rows import format_short_id
from fairad_cli.output.terminal import print_table, print_text
from fairad_schemas.errors import pluralize_count
from fairad_warehouse import tabular

_ANSWER_STYLES = {"no worse": "green", "worse": "bold red", "not shown": "yellow"}
_NAMES_BY_ERROR = {"false_alarms": ("False alarms", "good part"), "escapes": ("Escapes", "defective part")}


def print_diff_json(result: Diff) -> None:
    content = {
        "ok": result.ok,
        "margin": result.margin,
        "answers": result.answers,
        "rates": {name: asdict(rate) for name, rate in result.rates.items()},
        "flipped": result.flipped,
        "flipped_images": [asdict(image) for image in result.flipped_images],
        "run_ids": result.tests.run_ids,
        "warnings": [f"{row['check_id']}: {row['detail']}" for row in result.tests.verdict.with_status("warn")],
    }
    sys.stdout.write(tabular.format_json(content))


def print_diff(result: Diff, old_name: str, new_name: str) -> None:
    gate.print_verdict(result.tests.verdict)
    print_text()
    for name, run in zip((old_name, new_name), result.tests.summary.to_pylist(), strict=True):
        print_text(f"{name}: threshold {run['threshold']:.4g}, test {format_short_id(run['run_id'])}", "dim")
    print_text(f"{pluralize_count(len(result.flipped), 'verdict')} flipped.", "bold")
    if result.flipped:
        images = sorted(result.flipped_images, key=lambda image: (_is_fixed(image), not image.is_anomaly))
        print_table(["image", "label", old_name, new_name, "change"], map(_format_flipped_image, images))
    print_text()
    for name, rate in result.rates.items():
        print_text(_describe_rate_change(name, rate), _ANSWER_STYLES[rate.answer])
    margin = f"a margin of {100 * result.margin:g} points"
    if result.ok:
        print_text(f"{new_name} is no worse than {old_name}, within {margin}.", "bold green")
    elif "worse" in result.answers.values():
        print_text(f"{new_name} is worse than {old_name}, by more than {margin}.", "bold red")
    else:
        print_text(f"It is not shown that {new_name} is no worse than {old_name}, within {margin}.", "bold yellow")


def _is_fixed(image: PairedImage) -> bool:
    return image.new_flagged == image.is_anomaly


def _format_flipped_image(image: PairedImage) -> list[str]:
    new_error = "new escape" if image.is_anomaly else "new false alarm"
    return [
        image.path,
        "defective" if image.is_anomaly else "good",
        _format_verdict(image.old_flagged, image.old_score),
        _format_verdict(image.new_flagged, image.new_score),
        "fixed" if _is_fixed(image) else new_error,
    ]


def _format_verdict(is_flagged: bool, score: float) -> str:
    return f"{'rejected' if is_flagged else 'passed'} ({score:.4g})"


def _describe_rate_change(name: str, rate: RateChange) -> str:
    title, unit = _NAMES_BY_ERROR[name]
    sentences = [
        f"{title}: {rate.answer}.",
        f"From {format_percentage(rate.old_rate)} to {format_percentage(rate.new_rate)} of "
        f"{pluralize_count(rate.parts, unit)} ({rate.better_parts:,} better, {rate.worse_parts:,} worse).",
    ]
    if rate.parts_needed:
        sentences.append(f"Showing it takes {rate.parts_needed:,} more, on which both models agree.")
    if rate.reason:
        sentences.append(rate.reason)
    return " ".join(sentences)
