"""The value of each metric for scores that are independent of the labels, and the test against it."""

from collections.abc import Mapping
from statistics import NormalDist

from fairad_schemas.metric_names import AUPRO_FPR_LIMIT, STRICT_FPR_LIMIT
from fairad_stats.bootstrap import LOWER_QUANTILE
from fairad_warehouse.catalog import Catalog

type ChanceLevels = Mapping[str, float]
"""The chance level of one metric, by run id."""

# Random flags have the precision of the prevalence, so their F1 is highest when everything is flagged.
_PIXEL_F1_SQL = "2 * pixel_prevalence / (1 + pixel_prevalence)"
# Saturation raises the overlap of a random map by a factor that no table has. The run's AUPRO to the same limit is not
# saturated, so it must exceed chance too; otherwise the level is 1, which nothing exceeds.
_SPRO_SQL = f"if(aupro_05_low > {STRICT_FPR_LIMIT / 2}, {STRICT_FPR_LIMIT / 2}, 1)"
CHANCE_SQL_BY_METRIC = {
    "image_auroc": "0.5",
    "image_average_precision": "prevalence",
    "f1_score": "2 * prevalence / (1 + prevalence)",
    # Random flags have equal rates in both classes. The other rate is an estimate too, so its limit is used.
    "recall": "fpr_high",
    "false_alarm_rate": "recall_low",
    "pixel_auroc": "0.5",
    "pixel_average_precision": "pixel_prevalence",
    # The overlap of a random map equals its FPR, so these are the mean FPR over the metric's range.
    "pixel_aupro": f"{AUPRO_FPR_LIMIT / 2}",
    "pixel_aupro_05": f"{STRICT_FPR_LIMIT / 2}",
    "pixel_aupimo": "(aupimo_fpr_upper - aupimo_fpr_lower) / ln(aupimo_fpr_upper / aupimo_fpr_lower)",
    "pixel_f1": _PIXEL_F1_SQL,
    "pixel_seg_f1": _PIXEL_F1_SQL,
    "pixel_spro": _SPRO_SQL,
    "pixel_spro_logical": _SPRO_SQL,
    "pixel_spro_structural": _SPRO_SQL,
}
_CHANCE_QUERY = """
SELECT run_id, ({})::DOUBLE AS chance_level
FROM (SELECT run_id, avg(is_anomaly::INT) AS prevalence FROM test_scores GROUP BY run_id)
LEFT JOIN (SELECT run_id, sum(defect_pixels) / sum(pixels) AS pixel_prevalence FROM pixel_scores GROUP BY run_id)
    USING (run_id)
LEFT JOIN (
    SELECT run_id,
        max(ci_high) FILTER (metric = 'false_alarm_rate') AS fpr_high,
        max(ci_low) FILTER (metric = 'recall') AS recall_low,
        max(ci_low) FILTER (metric = 'pixel_aupro_05') AS aupro_05_low
    FROM metrics GROUP BY run_id
) USING (run_id)
LEFT JOIN pixel_evaluation USING (run_id)
"""


def load_chance_levels(catalog: Catalog, metric: str) -> ChanceLevels:
    rows = catalog.query_rows(_CHANCE_QUERY.format(CHANCE_SQL_BY_METRIC[metric]))
    return {row["run_id"]: row["chance_level"] for row in rows}


def is_above_chance(value: float, ci_low: float, chance_level: float, claim_count: int) -> bool:
    """Return whether `value` exceeds `chance_level`, with Bonferroni's correction for `claim_count` such claims.

    It is a score test whose effective sample size follows from `ci_low`, as in the SQL macro `adjust_auroc_limit`.
    """
    if not ci_low > chance_level:
        return False
    factor = NormalDist().inv_cdf(LOWER_QUANTILE / claim_count) / NormalDist().inv_cdf(LOWER_QUANTILE)
    observed = (value - chance_level) ** 2 * ci_low * (1 - ci_low)
    return observed >= (factor * (value - ci_low)) ** 2 * chance_level * (1 - chance_level)
