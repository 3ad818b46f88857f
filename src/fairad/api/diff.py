"""`fairad.diff`."""

import os
from collections.abc import Sequence
from dataclasses import dataclass

import pyarrow as pa

from fairad.comparison.model_diff import PairedImage, RateChange, compare_error_rates, query_paired_images
from fairad.data.dataset import DataSource
from fairad.detectors.base import Detector
from fairad.pipeline.model_testing import ModelTester
from fairad.pipeline.request import DataRequest, ScanCallback
from fairad.runtime.arguments import PathLike, Rate, parse_optional_rate
from fairad.runtime.results import RunResult, build_run_result
from fairad_schemas.display import TabularResult
from fairad_schemas.errors import InputError, RunError, pluralize_count
from fairad_warehouse.snapshot import open_verified_catalog
from fairad_warehouse.store import Warehouse

_DEFAULT_MARGIN = 0.02


@dataclass(frozen=True, repr=False)
class Diff(TabularResult):
    """The result of `diff`. `to_pandas()` returns `rates`.

    Attributes:
        margin: The largest increase of an error rate that counts as `no worse`.
        rates: The paired test of `false_alarms` and of `escapes`.
        flipped_images: The images on which the models disagree, with both scores and verdicts.
        tests: The old and the new model's test, in that order.
    """

    margin: float
    rates: dict[str, RateChange]
    flipped_images: list[PairedImage]
    tests: RunResult

    @property
    def answers(self) -> dict[str, str]:
        """`no worse`, `worse` or `not shown`, for `false_alarms` and for `escapes`."""
        return {name: rate.answer for name, rate in self.rates.items()}

    @property
    def flipped(self) -> list[str]:
        """The paths of `flipped_images`."""
        return [image.path for image in self.flipped_images]

    @property
    def ok(self) -> bool:
        """Whether both answers are `no worse`."""
        return set(self.answers.values()) == {"no worse"}

    def _format_headline(self) -> str:
        answers = ", ".join(f"{name} {answer}" for name, answer in self.answers.items())
        return f"{answers}, {pluralize_count(len(self.flipped_images), 'flipped image')}"

    def _get_table(self) -> pa.Table:
        return pa.Table.from_pylist([{"rate": name, **vars(rate)} for name, rate in self.rates.items()])


def diff(
    old: PathLike,
    new: PathLike,
    data: PathLike,
    *,
    margin: Rate | None = None,
    groups: PathLike | None = None,
    unlinked: bool = False,
    device: str = "auto",
    detector: Detector | None = None,
    warehouse: PathLike | None = None,
    on_scan: ScanCallback | None = None,
    categories: str | Sequence[str] = (),
    layout: str | None = None,
    good: str | Sequence[str] = (),
    bad: str | Sequence[str] = (),
    skip: str | Sequence[str] = (),
) -> Diff:
    """Test two models on the parts that neither has seen, and decide whether the new one is no worse.

    Args:
        old: The model in use: a name such as `screw@1`, a prefix of a fit id or run id, or the path of an export.
        new: The model that would replace it.
        data: A labeled dataset directory or table. Of a predefined split, only the test images are used.
        margin: The largest acceptable increase of each error rate, such as `"2%"` or `0.02`. Default: 2 points.
        groups: A `path,group` table that says which images show the same part.
        unlinked: Do not search for near-duplicates. Then no answer is `no worse`.
        device: `auto`, `cpu`, `cuda` or `mps`.
        detector: An unfitted instance equal to the original, for the models that cannot be rebuilt from their class.
        warehouse: The results directory. Default: `$FAIRAD_WAREHOUSE`, or `fairad-results`.
        on_scan: Receives a list of messages about the data, before it is scored.
        categories: The categories to read. Default: all.
        layout: `folders`, `table`, `visa` or `realiad`. Default: detected.
        good: Directory names, labels or glob patterns of normal images.
        bad: Directory names, labels or glob patterns of anomalous images.
        skip: Directory names, labels or glob patterns of files to ignore.

    Returns:
        The answer for each error rate, the flipped verdicts, and the two stored tests.

    Raises:
        InputError: An argument or the dataset is invalid, or `old` and `new` are the same model and threshold.
        RunError: A model is retired or has changed, or it or its test fails the gate.
    """
    store = Warehouse(warehouse)
    max_increase = parse_optional_rate(margin, "--margin") or _DEFAULT_MARGIN
    source = DataSource(data, categories, layout, good, bad, skip)
    request = DataRequest(source, image_only=True, groups=groups, unlinked=unlinked, on_scan=on_scan)
    tester = ModelTester([os.fspath(old), os.fspath(new)], request, store, device)
    old_model, new_model = tester.models
    if old_model.threshold == new_model.threshold:
        raise InputError(f"{old} and {new} are the same model and threshold. `fairad models` lists the versions.")

    outcomes = [
        tester.run_test(model, None if model.identity.importable else detector, reports_scan=model is old_model)
        for model in tester.models
    ]
    tests = build_run_result(store, outcomes)
    _require_accepted_tests(tests)
    old_run_id, new_run_id = tests.run_ids
    with open_verified_catalog(store, tests.run_ids, load_comparable_only=True) as catalog:
        images = query_paired_images(catalog, old_run_id, new_run_id)
        rates = compare_error_rates(images, max_increase, catalog, new_run_id)
    return Diff(max_increase, rates, [image for image in images if image.old_flagged != image.new_flagged], tests)


def _require_accepted_tests(tests: RunResult) -> None:
    for outcome in tests.outcomes:
        if outcome.error:
            error_class = InputError if isinstance(outcome.error, InputError) else RunError
            raise error_class(
                f"The test of {outcome.model} failed. {outcome.detail}\nIt fails the gate until it succeeds, "
                f"or until `fairad retire {outcome.run_id[:8]} --why TEXT`."
            ) from outcome.error
    for row in tests.verdict.with_status("fail"):
        raise RunError(
            f"The test {row['scope']} fails the gate in {row['check_id']}, so the models are not compared. "
            f"See `fairad validate {row['scope']}`."
        )
