"""Recipes of the `fusion` detector, as overrides of `FusionSettings`."""

from collections.abc import Mapping

RELEASE_0_2_RECIPE: Mapping[str, float] = {
    "dinov2_stride": 16,
    "first_block": 9,
    "last_block": 12,
    "score_sigma": 1.0,
    "map_sigma": 1.0,
    "top_fraction": 0.0025,
}
"""The settings that affect the scores of a stored model, and were constants in 0.2.0."""

LATENCY_LADDER: tuple[Mapping[str, int], ...] = (
    {},
    {"input_size": 384, "bank_size": 4000},
    {"input_size": 288, "bank_size": 3000, "dinov2_stride": 24},
    {"input_size": 208, "bank_size": 1500, "dinov2_stride": 26, "first_block": 4, "last_block": 6},
    {"input_size": 160, "bank_size": 1000, "dinov2_stride": 26, "first_block": 4, "last_block": 6},
)
"""From the most accurate to the fastest. The order is fixed, so no user's test set affects the choice."""
