"""The interface that every detector implements."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from fairad_schemas.arrays import Floats, Ints
from fairad_schemas.augmentation import AugmentationChoice

if TYPE_CHECKING:
    from onnx import ModelProto


@dataclass(frozen=True)
class MemoryBank:
    """The provenance of a memory bank, with which the gate traces each row to a fit image.

    Attributes:
        rows: For each row of the bank, `image_index * rows_per_image + patch_index`, where `image_index` refers to
            the images that were passed to `fit`.
        rows_per_image: The number of candidate rows (patches) that each image yields.
        augmentation: Set by a detector that selects an augmentation. It is stored with the fit, and printed.
    """

    rows: Ints
    rows_per_image: int
    augmentation: AugmentationChoice | None = None


class Detector(ABC):
    """Base class of anomaly detectors. A detector receives only pixels: never a path, a label or a mask.

    Images are passed as one float32 RGB array `(N, height, width, 3)`, from 0 (black) to 1 (white). Each is a whole
    image or a tile of one, and is a square of `input_size` unless the user sets another `input_shape`.
    The keyword arguments of the constructor are the detector's settings.

    Attributes:
        input_size: The side length of the default, square input, in pixels.
        size_multiple: With `input_shape=auto`, the height and the width are multiples of this.
        device: "cpu", "cuda" or "mps", resolved from `--device`. fairad sets it before `fit` and `load`.
    """

    input_size: int = 256
    size_multiple: int = 16
    device: str = "cpu"

    @abstractmethod
    def fit(self, images: Floats, seed: int) -> MemoryBank | None:
        """Train on normal images. The same images and seed must give the same model.

        Args:
            images: The fit images, `(N, height, width, 3)`.
            seed: The seed for all random draws.

        Returns:
            Optionally, the provenance of the detector's memory bank.
        """

    @abstractmethod
    def score(self, images: Floats) -> tuple[Floats, Floats | None]:
        """Score a batch of images.

        Args:
            images: The batch, `(N, height, width, 3)`.

        Returns:
            Raw scores `(N,)`, higher for more anomalous images, and anomaly maps `(N, h, w)` that cover the whole
            image at any resolution. The maps are None if the detector does not localize.
        """

    @abstractmethod
    def save(self, directory: Path, /) -> None:
        """Write all the state that `score` needs.

        Args:
            directory: An existing, empty directory.
        """

    @abstractmethod
    def load(self, directory: Path, /) -> None:
        """Restore the state that `save` wrote.

        Args:
            directory: The directory that was passed to `save`, or a copy of it.
        """

    def to_onnx(self, shape: tuple[int, int]) -> ModelProto | None:
        """Export `score` to ONNX. Optional: without it, an exported model needs fairad to run.

        `fairad export` adds the preprocessing and the threshold to the graph.

        Args:
            shape: The height and the width of the input.

        Returns:
            A model whose input is one image `(1, *shape, 3)` and whose outputs are the scores and then any maps;
            None if the detector has no ONNX export.
        """
        return None
