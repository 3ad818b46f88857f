"""The values of the column `mask_rule`."""

DECODING_MASK_RULES = ("not_background", "half_scale", "outline", "box", "no_visible_defect")
EXCLUDED_MASK_RULES = ("empty", "vanished")
"""The pixel metrics exclude an image with one of these."""
OUTSIDE_REGION = "outside_region"
