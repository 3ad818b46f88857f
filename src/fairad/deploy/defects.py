"""Locate defects as connected components of an anomaly map."""

import math
from dataclasses import dataclass

import cv2
import numpy as np

from fairad.data.image_statistics import compute_map_level
from fairad_schemas.arrays import Floats

_FIRST_RELATIVE_THRESHOLD = 0.25
"""The first detection threshold, as a fraction of the map's peak above its background, so that a box is tight."""
_THRESHOLD_RATIO = 0.8
"""The height above the background of each detection threshold, relative to the one before."""
_MAX_THRESHOLD_COUNT = 12
_OUTLINE_MARGIN = 0.2
"""How far the outline threshold lies below the detection threshold, as a fraction of the way to the background."""


@dataclass(frozen=True)
class Defect:
    """A connected anomalous region.

    Coordinates are pixels of the input image after EXIF rotation, from its top left corner.

    Attributes:
        left: The first column of the bounding box.
        top: The first row of the bounding box.
        width: The width of the bounding box.
        height: The height of the bounding box.
        area: The number of pixels in the region.
        centre_x: The column of the centroid.
        centre_y: The row of the centroid.
        peak_x: The column of the highest map value.
        peak_y: The row of the highest map value.
        peak: The highest map value in the region.
    """

    left: int
    top: int
    width: int
    height: int
    area: int
    centre_x: float
    centre_y: float
    peak_x: int
    peak_y: int
    peak: float


def find_defects(anomaly_map: Floats, normal_peak: float | None) -> list[Defect]:
    """Return the defects by descending peak, using hysteresis thresholding.

    A defect must reach `normal_peak`, the peak of the maps of normal images. The map's maximum is always a defect.
    The threshold decreases in steps, so that a strong defect neither hides a weak one nor gets a loose box.
    """
    background = compute_map_level(anomaly_map)
    defects: list[Defect] = []
    for threshold in _list_detection_thresholds(background, float(anomaly_map.max()), normal_peak):
        defects += _find_new_defects(anomaly_map, threshold, background, defects)
    return sorted(defects, key=lambda defect: -defect.peak)


def _list_detection_thresholds(background: float, peak: float, normal_peak: float | None) -> list[float]:
    last_threshold = min((background + peak) / 2 if normal_peak is None else normal_peak, peak)
    first_height = _FIRST_RELATIVE_THRESHOLD * (peak - background)
    last_height = last_threshold - background
    if last_height >= first_height:
        return [last_threshold]
    if last_height <= 0:  # the whole map is above the normal peak
        return [background + first_height]
    count = min(math.ceil(math.log(last_height / first_height, _THRESHOLD_RATIO)) + 1, _MAX_THRESHOLD_COUNT)
    return [background + float(height) for height in np.geomspace(first_height, last_height, count)]


def _find_new_defects(
    anomaly_map: Floats, detection_threshold: float, background: float, known_defects: list[Defect]
) -> list[Defect]:
    """Return the components that reach `detection_threshold` and contain none of `known_defects`."""
    outline_threshold = detection_threshold - _OUTLINE_MARGIN * (detection_threshold - background)

    mask = anomaly_map >= outline_threshold
    _, labels, component_stats, centroids = cv2.connectedComponentsWithStats(mask.view(np.uint8), connectivity=8)
    known_labels = [labels[defect.peak_y, defect.peak_x] for defect in known_defects]
    defects = []
    for label in np.setdiff1d(np.asarray(labels)[anomaly_map >= detection_threshold], np.array(known_labels, np.int32)):
        left, top, width, height, area = component_stats[label].tolist()
        box = (slice(top, top + height), slice(left, left + width))
        component_values = np.where(labels[box] == label, anomaly_map[box], -np.inf)
        peak_row, peak_column = divmod(int(component_values.argmax()), width)
        center_x, center_y = np.round(centroids[label], 1).tolist()
        defects.append(
            Defect(
                left=left,
                top=top,
                width=width,
                height=height,
                area=area,
                centre_x=center_x,
                centre_y=center_y,
                peak_x=left + peak_column,
                peak_y=top + peak_row,
                peak=float(component_values.max()),
            )
        )
    return defects
