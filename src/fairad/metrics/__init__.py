"""Pixel-level metrics, and the resizing of anomaly maps and masks that precedes them."""
