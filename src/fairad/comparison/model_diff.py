"""Compare the verdicts of two models in their tests on the same images."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean

from fairad.leakage.groups import find_connected_components
from fairad.validation.requirements import describe_label_corrections, format_review_hint
from fairad_schemas.errors import RunError
from fairad_stats.noninferiority import Answer, run_noninferiority_test
from fairad_warehouse.catalog import Catalog

_IS_ANOMALY_BY_ERROR_NAME = {"false_alarms": False, "escapes": True}
_PAIRED_IMAGES_QUERY = """
SELECT path, new.is_anomaly,
    old.score AS old_score, new.score AS new_score, old.flagged AS old_flagged, new.flagged AS new_flagged,
    old.group_id AS old_group, new.group_id AS new_group
FROM (FROM test_scores WHERE run_id = $1) AS old
FULL JOIN (FROM test_scores WHERE run_id = $2) AS new USING (path)
ORDER BY path
"""


@dataclass(frozen=True)
class PairedImage:
    """One test image, with the verdicts of both models.

    Attributes:
        path: The image's path in the dataset.
        group: The id of its part.
        is_anomaly: Its label.
        old_score: The old model's score. Scores of different models have different scales.
        new_score: The new model's score.
        old_flagged: Whether the old model rejects it.
        new_flagged: Whether the new model rejects it.
    """

    path: str
    group: str
    is_anomaly: bool
    old_score: float
    new_score: float
    old_flagged: bool
    new_flagged: bool


@dataclass(frozen=True)
class RateChange:
    """The paired test of one error rate. Each part has equal weight in the rates.

    Attributes:
        answer: `no worse`, `worse` or `not shown`.
        parts: The number of tested parts.
        old_rate: The old model's error rate.
        new_rate: The new model's error rate.
        worse_parts: The number of parts on which the new model has more errors.
        better_parts: The number of parts on which it has fewer.
        parts_needed: The number of additional parts that would give `no worse`, if the models agreed on all of them.
        reason: Why the answer is `not shown`, if the cause is not the number of parts.
    """

    answer: Answer
    parts: int
    old_rate: float
    new_rate: float
    worse_parts: int
    better_parts: int
    parts_needed: int | None
    reason: str | None = None


def query_paired_images(catalog: Catalog, old_run_id: str, new_run_id: str) -> list[PairedImage]:
    """Return the test images of both runs. Images that either run groups are in one group."""
    rows = catalog.query_rows(_PAIRED_IMAGES_QUERY, old_run_id, new_run_id)
    if any(row["old_score"] is None or row["new_score"] is None for row in rows):
        raise RunError(f"The runs {old_run_id} and {new_run_id} have different test images, so they cannot be paired.")
    paths = [row["path"] for row in rows]
    relations = [[(row["path"], row.pop(column)) for row in rows] for column in ("old_group", "new_group")]
    groups = find_connected_components(paths, *relations)
    return [PairedImage(group=group, **row) for row, group in zip(rows, groups, strict=True)]


def compare_error_rates(
    images: Sequence[PairedImage], margin: float, catalog: Catalog, new_run_id: str
) -> dict[str, RateChange]:
    """Test both error rates. As for a requirement, `no worse` needs groups, and must not depend on corrected labels."""
    (run,) = catalog.query_rows(
        "FROM inspection_runs LEFT JOIN label_corrections USING (run_id) WHERE run_id = $1", new_run_id
    )
    uncorrected_images = _query_uncorrected_images(images, catalog, new_run_id)
    rates = {}
    for name, is_anomaly in _IS_ANOMALY_BY_ERROR_NAME.items():
        rate = compute_rate_change([image for image in images if image.is_anomaly == is_anomaly], margin)
        uncorrected = [image for image in uncorrected_images if image.is_anomaly == is_anomaly]
        holds_uncorrected = bool(uncorrected) and compute_rate_change(uncorrected, margin).answer == "no worse"
        reason = None
        if run["unlinked"]:
            reason = "Near-duplicates were not grouped, so the number of separate parts is unknown."
        elif rate.answer == "no worse" and not holds_uncorrected:
            corrections = describe_label_corrections(run)
            reason = f"{corrections} It holds only with these changes. {format_review_hint(new_run_id)}"
        if reason and rate.answer != "worse":
            rate = replace(rate, answer="not shown", parts_needed=None, reason=reason)
        rates[name] = rate
    return rates


def compute_rate_change(images: Sequence[PairedImage], margin: float) -> RateChange:
    """`images` must have one label, and must not be empty."""
    groups = defaultdict(list)
    for image in images:
        groups[image.group].append(image)
    old_rates = [fmean(image.old_flagged != image.is_anomaly for image in group) for group in groups.values()]
    new_rates = [fmean(image.new_flagged != image.is_anomaly for image in group) for group in groups.values()]
    changes = [new_rate - old_rate for old_rate, new_rate in zip(old_rates, new_rates, strict=True)]
    result = run_noninferiority_test(changes, margin)
    return RateChange(
        answer=result.answer,
        parts=len(groups),
        old_rate=fmean(old_rates),
        new_rate=fmean(new_rates),
        worse_parts=sum(change > 0 for change in changes),
        better_parts=sum(change < 0 for change in changes),
        parts_needed=result.required_group_count,
    )


def _query_uncorrected_images(images: Sequence[PairedImage], catalog: Catalog, run_id: str) -> Sequence[PairedImage]:
    """Undo the corrections that nobody has signed off. An omitted error counts against the new model only."""
    rows = catalog.query_rows("FROM uncorrected_images WHERE run_id = $1", run_id)
    images_by_path = {image.path: image for image in images}
    uncorrected_images = []
    for row in rows:
        is_anomaly = row["is_anomaly"]
        omitted_image = PairedImage("", row["group_id"], is_anomaly, 0, 0, is_anomaly, row["flagged"])
        uncorrected_images.append(replace(images_by_path.get(row["path"], omitted_image), is_anomaly=is_anomaly))
    return uncorrected_images or images
