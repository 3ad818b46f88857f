"""Downscale an anomaly map to the size at which the report shows it."""

import numpy as np

from fairad_schemas.arrays import Array

_MAX_SIDE_LENGTH = 96


def downscale_display_map(anomaly_map: Array) -> Array:
    """Take the maximum of each cell, since a mean would hide the small defect that determines the score."""
    for axis, length in enumerate(anomaly_map.shape):
        if length > _MAX_SIDE_LENGTH:
            cell_starts = np.arange(_MAX_SIDE_LENGTH) * length // _MAX_SIDE_LENGTH
            anomaly_map = np.maximum.reduceat(anomaly_map, cell_starts, axis)
    return anomaly_map
