"""A detector whose scores a test can recompute exactly, and that accepts what it was trained on."""

import numpy as np

import fairad


class NearestImage(fairad.Detector):
    """Scores an image by its distance to the nearest training image."""

    input_size = 16

    def fit(self, images, seed):
        self.images = np.array(images)

    def score(self, images):
        return np.abs(images[:, None] - self.images).mean(axis=(2, 3, 4)).min(axis=1), None

    def save(self, directory):
        np.save(directory / "images.npy", self.images)

    def load(self, directory):
        self.images = np.load(directory / "images.npy")
