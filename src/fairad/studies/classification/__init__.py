"""The classification study, which evaluates classifiers on related records without leakage between partitions."""
