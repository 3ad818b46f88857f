"""The display names of the metrics, in display order, and the text of the class-split verdicts."""

from collections.abc import Mapping
from typing import Any

from fairad_schemas.errors import join_with_and

METRIC_NAMES = {
    "image_auroc": "image AUROC",
    "image_average_precision": "image AP",
    "f1_score": "F1",
    "recall": "recall",
    "false_alarm_rate": "false-alarm rate",
    "pixel_auroc": "pixel AUROC",
    "pixel_average_precision": "pixel AP",
    "pixel_aupro": "AUPRO",
    "pixel_aupimo": "AUPIMO",
    "pixel_f1": "pixel F1",
    "pixel_aupro_05": "AUPRO to 0.05",
    "pixel_seg_f1": "SegF1",
    "pixel_spro": "sPRO",
    "pixel_spro_logical": "sPRO, logical",
    "pixel_spro_structural": "sPRO, structural",
}

AUPRO_FPR_LIMIT = 0.3
STRICT_FPR_LIMIT = 0.05
PRESORTED_PERCENTS = (1, 2, 5)
ORACLE_METRIC_NAMES = {
    "oracle_f1_max": "F1-max (oracle)",
    **{f"oracle_pg{percent}": f"PG{percent} (oracle)" for percent in PRESORTED_PERCENTS},
    **{f"oracle_pb{percent}": f"PB{percent} (oracle)" for percent in PRESORTED_PERCENTS},
    "oracle_pixel_f1_max": "pixel F1-max (oracle)",
}
"""These metrics select their threshold on the test partition, so they are never used to rank models."""

ORACLES_BY_METRIC = {"f1_score": ("oracle_f1_max", "oracle_pg2", "oracle_pb2"), "pixel_f1": ("oracle_pixel_f1_max",)}
"""The oracle metrics that summaries show, each after the metric of which it is an optimistic variant."""
SUMMARY_METRIC_NAMES = {
    metric: (METRIC_NAMES | ORACLE_METRIC_NAMES)[metric]
    for base_metric in METRIC_NAMES
    for metric in (base_metric, *ORACLES_BY_METRIC.get(base_metric, ()))
}

STRESS_METRIC_NAMES = {"stressed_accuracy": "balanced accuracy under stress"} | {
    metric: METRIC_NAMES[metric] for metric in ("image_auroc", "recall", "false_alarm_rate")
}
ALL_METRIC_NAMES = METRIC_NAMES | ORACLE_METRIC_NAMES | STRESS_METRIC_NAMES

CLASS_SPLIT_METRIC_NAMES = {
    "mean_auroc": "mean AUROC",
    "auroc_variance": "variance of AUROC",
    "inversion_rate": "inversion rate",
    "near_random_rate": "near-random rate",
    "direction_instability": "direction instability",
}

CLASSIFICATION_METRIC_NAMES = {"macro_f1": "macro-F1", "balanced_accuracy": "balanced accuracy", "accuracy": "accuracy"}

_CLASS_SPLIT_VERDICTS = {
    "supports": "This benchmark can support a claim about anomaly detection in this space: "
    "inversion and direction instability are both surely at most {tolerance:.0%}.",
    "supports in part": "For the other classes, this benchmark can support a claim about anomaly detection in this "
    "space: inversion and direction instability are both surely at most {tolerance:.0%}.",
    "cannot support": "This benchmark cannot support a claim about anomaly detection in this space: "
    "inversion or direction instability surely exceeds {tolerance:.0%}.",
    "undecided": "These samples cannot tell whether this benchmark supports a claim about anomaly detection in this "
    "space: inversion or direction instability may lie on either side of {tolerance:.0%}.",
    "withheld": "No verdict is given, since the run fails the gate.",
}


def format_class_split_verdict(run: Mapping[str, Any]) -> str:
    """Return the verdict as text. `run` is a row of `class_split_summary`."""
    verdict = _CLASS_SPLIT_VERDICTS.get(run["verdict"], "").format_map(run)
    inverted_classes = run["inverted_classes"]
    if not inverted_classes or not run["accepted"]:
        return verdict
    class_names = join_with_and(inverted_classes)
    if len(inverted_classes) == 1:
        return f"The score is clearly inverted for the class {class_names}, so no claim holds for it. {verdict}"
    return f"The score is clearly inverted for the classes {class_names}, so no claim holds for them. {verdict}"
