"""The tables of a fit. They depend only on normal images."""

from fairad_schemas.tables import descriptions
from fairad_schemas.tables.base import (
    FitTable,
    IntList,
    Timestamp,
    make_count_field,
    make_enum_field,
    make_field,
    make_finite_field,
    make_fraction_field,
    make_sha256_field,
)


class Fits(FitTable):
    """One row per fit."""

    __tablename__ = "fits"

    category: str = make_field("The category that the model was trained on.")
    model: str = make_field(descriptions.MODEL)
    seed: int = make_count_field(descriptions.SEED)
    fitting: str = make_enum_field(
        ("verified", "attested"), "`verified` if fairad trained the model, `attested` if its scores were imported."
    )
    device: str = make_field(
        "The device that the model was trained on, such as `cpu`.", null="for an imported model, and in format 1"
    )
    model_sha256: str = make_sha256_field("The combined SHA-256 of the model's files.", null="for an imported model")
    frozen_at: Timestamp = make_field("When the model's files were hashed, in UTC.", null="for an imported model")
    witness_score: float = make_finite_field(
        "The probe score: the model's score of a fixed input, which a reloaded model must reproduce.",
        null="for an imported model, and in format 1",
    )


class FitImages(FitTable):
    """One row per fit and training image, with the rows of the memory bank that come from the image."""

    __tablename__ = "fit_images"

    position: int = make_count_field("The image's index in the fit partition, from 0.")
    path: str = make_field(descriptions.IMAGE_PATH)
    pixel_sha256: str = make_sha256_field(descriptions.PIXEL_SHA256)
    rows_offered: int = make_count_field(
        "The number of patch embeddings that each image offered to the memory bank.",
        null="if the detector reports no memory bank",
    )
    coreset_rows: IntList = make_field(
        "The indices, among all offered rows, of this image's rows in the memory bank. Empty if it has none."
    )
    coreset_ranks: IntList = make_field("The index in the memory bank, from 0, of each entry of `coreset_rows`.")


class HeldOutScores(FitTable):
    """One row per fit and normal image that was scored by a model not trained on it. These scores set the threshold."""

    __tablename__ = "held_out_scores"

    position: int = make_count_field("The image's index among the fit's held-out images, from 0.")
    path: str = make_field(descriptions.IMAGE_PATH)
    score: float = make_finite_field(descriptions.SCORE)


class FoldImages(FitTable):
    """One row per cross-fitting fold and image that the fold's model was trained on or scored."""

    __tablename__ = "fold_images"

    fold: int = make_count_field("The fold's index, from 0.")
    role: str = make_enum_field(
        ("learnt", "scored"),
        "`learnt` if the fold's model was trained on the image, `scored` if the image was held out.",
    )
    path: str = make_field(descriptions.IMAGE_PATH)
    pixel_sha256: str = make_sha256_field(descriptions.PIXEL_SHA256)


class SyntheticDefectScores(FitTable):
    """One row per synthetic defect: a disk on a normal image, scored by the fold that held the image out."""

    __tablename__ = "painted_scores"

    path: str = make_field(descriptions.IMAGE_PATH)
    size: int = make_count_field("The disk's diameter, in pixels of the original image.")
    contrast: float = make_fraction_field("The disk's change in brightness, as a fraction of the white level.")
    score: float = make_finite_field(descriptions.SCORE)


class NormalImageStatistics(FitTable):
    """One row per fit and normal image, with the image statistics that are the reference for drift detection."""

    __tablename__ = "good_looks"

    path: str = make_field(descriptions.IMAGE_PATH)
    height: int = make_count_field(descriptions.IMAGE_HEIGHT)
    width: int = make_count_field(descriptions.IMAGE_WIDTH)
    is_deep: bool = make_field("Whether the image has 16 bits per channel.")
    is_grey: bool = make_field("Whether the means of the three color channels are equal.")
    brightness: float = make_finite_field(
        "The geometric mean of the gray levels, in the image's value range: 0 to 255 for 8 bits."
    )
    contrast: float = make_finite_field("The standard deviation of the gray levels, divided by their mean.")
    sharpness: float = make_finite_field(
        "The mean absolute Laplacian of a thumbnail, divided by the standard deviation of its gray levels."
    )
    warmth: float = make_finite_field("The mean of the red channel, divided by that of the blue channel.")
    lean_x: float = make_finite_field(
        "The horizontal imbalance of brightness, from −0.5 to 0.5. It is positive if the right side is brighter."
    )
    lean_y: float = make_finite_field(
        "The vertical imbalance of brightness, from −0.5 to 0.5. It is positive if the bottom is brighter."
    )
    map_level: float = make_finite_field(
        "The lower quartile of the image's anomaly map.", null="if the image has no held-out map"
    )
    map_peak: float = make_finite_field(
        "The maximum of the image's anomaly map.", null="if the image has no held-out map"
    )


FIT_TABLES = (Fits, FitImages, HeldOutScores, FoldImages, SyntheticDefectScores, NormalImageStatistics)
