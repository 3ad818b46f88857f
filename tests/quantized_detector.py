"""A toy detector with tied scores. It has a module of its own, since a worker cannot import a test module."""

import numpy as np

from toy_detectors import MeanImage


class QuantizedScores(MeanImage):
    def score(self, images):
        scores, maps = super().score(images)
        return np.round(scores.astype(np.float64) * 300) / 300, maps
