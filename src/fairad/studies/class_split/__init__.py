"""The class-split study, which measures whether a held-out class is a meaningful anomaly."""
