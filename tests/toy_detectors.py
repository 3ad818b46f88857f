"""Small working detectors for tests: `MeanImage`, and subclasses that each add one fault or feature."""

import os
import signal
import time
from pathlib import Path

import numpy as np
from scipy.ndimage import gaussian_filter

import fairad
from fairad_schemas.augmentation import AugmentationChoice


class MeanImage(fairad.Detector):
    input_size = 64

    def __init__(self, blur: float = 1.5):
        self.blur = blur

    def fit(self, images, seed):
        indices = np.random.default_rng(seed).permutation(len(images))[:24]
        self.mean = images[indices].mean(axis=0)

    def score(self, images):
        maps = gaussian_filter(np.abs(images - self.mean).mean(axis=3), (0, self.blur, self.blur))
        return maps.max(axis=(1, 2)), maps

    def save(self, directory):
        np.save(directory / "mean.npy", self.mean)

    def load(self, directory):
        self.mean = np.load(directory / "mean.npy")


class FitSpy(MeanImage):
    """Saves its fit images with the model."""

    def fit(self, images, seed):
        super().fit(images, seed)
        self.fit_images = images

    def save(self, directory):
        super().save(directory)
        np.save(directory / "seen.npy", self.fit_images)


class BatchNormalizedScores(MeanImage):
    def score(self, images):
        scores, maps = super().score(images)
        return scores / scores.max(), maps


class BatchNormalizedMaps(MeanImage):
    def score(self, images):
        scores, maps = super().score(images)
        return scores, maps / maps.max()


class InvertedScores(MeanImage):
    def score(self, images):
        scores, maps = super().score(images)
        return -scores, maps


class TransposedMaps(MeanImage):
    def score(self, images):
        scores, maps = super().score(images)
        return scores, maps.transpose(0, 2, 1)


class CenterCroppedMaps(MeanImage):
    def score(self, images):
        scores, maps = super().score(images)
        return scores, maps[:, 8:-8, 8:-8]


class UnseededFit(MeanImage):
    def fit(self, images, seed):
        self.mean = images.mean(axis=0) + np.random.default_rng().normal(0, 0.01, images.shape[1:])


class IncompleteLoad(MeanImage):
    def load(self, directory):
        self.mean = 0.5


class ClippedMaps(MeanImage):
    def score(self, images):
        scores, maps = super().score(images)
        return scores, np.minimum(maps, 0.01)


class NanScores(MeanImage):
    def score(self, images):
        return np.full(len(images), np.nan), None


class SeedDependentFailure(MeanImage):
    """Fails for every seed but 3, unless a marker file exists."""

    def fit(self, images, seed):
        if seed != 3 and not Path("mended").exists():
            raise ValueError(f"the matrix of seed {seed} is singular")
        super().fit(images, seed)


class PartialSave(MeanImage):
    def save(self, directory):
        (directory / "parts").mkdir()
        if Path("die-in-save").exists():
            os.kill(os.getpid(), signal.SIGKILL)
        super().save(directory)


class Configurable(MeanImage):
    """Adds the numbers in the text files below the directory `shift` to each score."""

    def __init__(self, class_weights: str = "equal", table: Path | None = None, shift: str = "absent"):
        super().__init__()
        self.class_weights = class_weights
        self.table = table
        self.shift = shift

    def score(self, images):
        scores, maps = super().score(images)
        offset = sum(float(file.read_text()) for file in Path(self.shift).rglob("*.txt"))
        return scores + offset, maps


class Interruptible(MeanImage):
    """Logs each stage in the working directory. A file `die-in-STAGE` kills it, and `wait-in-STAGE` blocks it."""

    def _enter_stage(self, stage):
        directory = Path.cwd()
        with (directory / "log").open("a") as log:
            log.write(f"{stage} {os.getpid()}\n")
        if (directory / f"die-in-{stage}").exists():
            os.kill(os.getpid(), signal.SIGKILL)
        while (directory / f"wait-in-{stage}").exists():
            time.sleep(0.02)

    def fit(self, images, seed):
        self._enter_stage("fit")
        super().fit(images, seed)

    def score(self, images):
        self._enter_stage("score")
        return super().score(images)

    def load(self, directory):
        self._enter_stage("load")
        super().load(directory)


class NearestNeighbor(MeanImage):
    """Scores the distance to the nearest fit image, which is 0 for a fit image."""

    input_size = 32

    def fit(self, images, seed):
        self.mean = images.copy()

    def score(self, images):
        distances = np.abs(images[:, None] - self.mean).mean(axis=4)
        nearest_indices = distances.mean(axis=(2, 3)).argmin(axis=1)
        maps = distances[np.arange(len(images)), nearest_indices]
        return maps.max(axis=(1, 2)), maps


class Exportable(MeanImage):
    offset = 0.0

    def score(self, images):
        maps = np.abs(images - self.mean).mean(axis=3)
        return maps.max(axis=(1, 2)), maps

    def to_onnx(self, shape):
        from onnx import numpy_helper, parser

        model = parser.parse_model(f"""
            <ir_version: 8, opset_import: ["": 13]>
            mean_image (float[1, {shape[0]}, {shape[1]}, 3] images) => (float[1] scores, float[1, h, w] maps) {{
                difference = Sub(images, mean)
                magnitude = Abs(difference)
                maps = ReduceMean<axes = [3], keepdims = 0>(magnitude)
                scores = ReduceMax<axes = [1, 2], keepdims = 0>(maps)
            }}""")
        model.graph.initializer.append(numpy_helper.from_array(self.mean + np.float32(self.offset), "mean"))
        return model


class MismatchedExport(Exportable):
    offset = 0.002


class NormalizedBrightness(MeanImage):
    """Invariant to a global change of brightness."""

    def fit(self, images, seed):
        super().fit(images / images.mean(axis=(1, 2, 3), keepdims=True), seed)

    def score(self, images):
        return super().score(images / images.mean(axis=(1, 2, 3), keepdims=True))


class Delayed(Exportable):
    """Sleeps for `delay_ms`, and 100 ms more while the file `slow-machine` exists. Logs each fit."""

    def __init__(self, delay_ms: int = 60):
        super().__init__()
        self.delay_ms = delay_ms

    def fit(self, images, seed):
        with Path("log").open("a") as log:
            log.write(f"{self.delay_ms} {len(images)}\n")
        super().fit(images, seed)

    def score(self, images):
        if len(images) == 1:  # only a batch of one is timed
            time.sleep((self.delay_ms + 100 * Path("slow-machine").exists()) / 1000)
        return super().score(images)


class Augmenting(Exportable):
    """Reports rotations if it has at least `min_image_count` fit images."""

    def __init__(self, min_image_count: int = 1):
        super().__init__()
        self.min_image_count = min_image_count

    def fit(self, images, seed):
        super().fit(images, seed)
        choice = AugmentationChoice(distance_ratios={"rotations": 0.69})
        if len(images) >= self.min_image_count:
            choice = choice.model_copy(update={"selected": ("rotations",), "view_count": 10})
        return fairad.MemoryBank(np.arange(len(images)), 1, choice)
