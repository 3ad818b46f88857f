"""The tables of an inspection run."""

from fairad_schemas.mask_rules import DECODING_MASK_RULES, EXCLUDED_MASK_RULES, OUTSIDE_REGION
from fairad_schemas.tables import descriptions
from fairad_schemas.tables.base import (
    FloatList,
    RunTable,
    Timestamp,
    make_count_field,
    make_enum_field,
    make_field,
    make_finite_field,
    make_fraction_field,
    make_sha256_field,
)
from fairad_schemas.tables.common import Metrics

_ON_VALIDATION = (
    "With `--evaluate-on validation`, `test` has the dataset's validation images, and `validation` has held-out "
    "training images."
)


class Ledger(RunTable):
    """One row per run and file of its category, with the role assigned to the file. A run of format 1 has none."""

    __tablename__ = "ledger"

    path: str = make_field("The file's path, relative to the category's directory.")
    role: str = make_enum_field(
        ("good", "defective", "mask", "annotation", "set aside"),
        "`good` or `defective` for an image, `mask`, `annotation`, or `set aside` for an ignored file.",
    )
    reason: str = make_field("Why the file has that role.")
    image: str = make_field(
        "The path of the image that a mask or an annotation belongs to.", null="if the file belongs to no single image"
    )


class DatasetImages(RunTable):
    """One row per run and image of its category, before the split. `dataset_version` is a digest of these rows."""

    __tablename__ = "dataset_images"

    path: str = make_field(descriptions.IMAGE_PATH)
    given_split: str = make_enum_field(
        ("train", "validation", "test"),
        "The split that the dataset assigns: `train`, `validation` or `test`.",
        null="if it assigns none",
    )
    is_anomaly: bool = make_field(descriptions.IS_ANOMALY)
    defect_type: str = make_field(descriptions.DEFECT_TYPE, null="for a normal image, or if it names none")
    given_group: str = make_field(descriptions.GIVEN_GROUP, null="if there is none")
    content_sha256: str = make_sha256_field(descriptions.CONTENT_SHA256)
    mask_sha256: str = make_sha256_field(
        "The SHA-256 of the image's mask or annotation file, or a combined hash of several.", null="if there is none"
    )
    dropped: bool = make_field(
        "Whether the image was excluded because its group is in a later partition, or was seen by the tested model."
    )


class SplitManifest(RunTable):
    """One row per run and image of its split, with the image's partition, label and group."""

    __tablename__ = "split_manifest"

    partition: str = make_enum_field(
        ("fit", "validation", "test", "spare", "withheld"),
        "`fit`, `validation` or `test`. `spare` images were not sampled for a few-shot run. `withheld` images are an "
        f"update's regression cases and the other images of their groups. {_ON_VALIDATION}",
    )
    position: int = make_count_field(descriptions.POSITION)
    path: str = make_field(descriptions.IMAGE_PATH)
    is_anomaly: bool = make_field(descriptions.IS_ANOMALY)
    defect_type: str = make_field(descriptions.DEFECT_TYPE, null="for a normal image, or if it names none")
    group_id: str = make_field(descriptions.GROUP_ID)
    content_sha256: str = make_sha256_field(descriptions.CONTENT_SHA256)
    pixel_sha256: str = make_sha256_field(descriptions.PIXEL_SHA256)
    height: int = make_count_field(descriptions.IMAGE_HEIGHT)
    width: int = make_count_field(descriptions.IMAGE_WIDTH)
    mask_rule: str = make_enum_field(
        (*DECODING_MASK_RULES, *EXCLUDED_MASK_RULES, OUTSIDE_REGION),
        "How the mask was read: `not_background`, `half_scale` (soft edges, cut at half their level), `outline` or "
        "`box`. Pixel metrics exclude `empty` masks and those that `vanished` in the resize. `outside_region` defects "
        "still count. Only format 1 has `no_visible_defect`.",
        null="if no mask was read",
    )


class Thresholds(RunTable):
    """One row per run that has a threshold, with the rule that gives it."""

    __tablename__ = "thresholds"

    threshold_id: str = make_field("The id of the threshold, which is a hash of the fit, the rule and the level.")
    fit_id: str = make_field(descriptions.FIT_ID)
    rule: str = make_enum_field(
        ("quantile", "conformal", "cross_fit", "by_hand"),
        "`quantile` or `conformal` on validation scores, `cross_fit` (conformal on cross-fitted scores), or `by_hand`.",
    )
    level: float = make_fraction_field(
        "The quantile for `quantile`, 0 for `by_hand`, and otherwise the target false positive rate."
    )
    threshold: float = make_finite_field(descriptions.THRESHOLD)


class SeenImages(RunTable):
    """One row per test of a stored model and image that influenced the model or its threshold."""

    __tablename__ = "seen_images"

    pixel_sha256: str = make_sha256_field(descriptions.PIXEL_SHA256)
    given_group: str = make_field(descriptions.GIVEN_GROUP, null="if there is none")


class Freezes(RunTable):
    """One row per run that scored test images with a detector. It shows that the test did not change the model."""

    __tablename__ = "freezes"

    threshold: float = make_finite_field(descriptions.THRESHOLD)
    model_sha256: str = make_sha256_field("The combined SHA-256 of the model's files before the test.")
    frozen_at: Timestamp = make_field("When that hash was computed, in UTC.")
    first_test_at: Timestamp = make_field("When the scoring of the test images started, in UTC.")
    model_sha256_after: str = make_sha256_field("The combined SHA-256 of the model's files after the test.")
    latency_ms: float = make_finite_field(
        "The median time to resize and score one decoded test image, in milliseconds. In 0.2.0 and earlier it omits "
        "the resize."
    )


class Scores(RunTable):
    """One row per run and scored validation or test image.

    Up to four test images are scored again in a batch of one.
    """

    __tablename__ = "scores"

    partition: str = make_enum_field(("validation", "test"), f"`validation` or `test`. {_ON_VALIDATION}")
    position: int = make_count_field(descriptions.POSITION)
    path: str = make_field(descriptions.IMAGE_PATH)
    score: float = make_finite_field(descriptions.SCORE)
    score_alone: float = make_finite_field("The score in a batch of one.", null="if the image was not scored again")
    flagged: bool = make_field(
        "Whether the score is greater than the threshold.", null="for a validation image, or without a threshold"
    )
    aupimo: float = make_fraction_field(
        "The image's AUPIMO: its mean pixel recall between two false positive rates on the normal images.",
        null="unless it is an anomalous test image with pixel metrics",
    )
    map_change_alone: float = make_finite_field(
        "The largest change of a map pixel in a batch of one, as a fraction of the map's largest magnitude.",
        null="if the maps were not compared",
    )


class MapRefs(RunTable):
    """One row per stored anomaly map or mask of a run with pixel metrics."""

    __tablename__ = "map_refs"

    partition: str = make_enum_field(("validation", "test"), f"`validation` or `test`. {_ON_VALIDATION}")
    kind: str = make_enum_field(("map", "mask"), "`map` or `mask`.")
    path: str = make_field(descriptions.IMAGE_PATH)
    file: str = make_field("The path of the array's file, relative to the run's directory.")
    height: int = make_count_field("The array's height, in pixels. At native resolution, a map keeps the model's size.")
    width: int = make_count_field("The array's width, in pixels.")
    dtype: str = make_field("The array's NumPy data type.")
    sha256: str = make_sha256_field("The SHA-256 of the array's file.")


class PixelScores(RunTable):
    """One row per test image in the pixel metrics, with its terms of them.

    Pixels are counted at the protocol's resolution.
    """

    __tablename__ = "pixel_scores"

    path: str = make_field(descriptions.IMAGE_PATH)
    pixels: int = make_count_field("The number of pixels.")
    defect_pixels: int = make_count_field("The number of pixels in the mask.")
    defect_size: str = make_enum_field(
        ("small", "medium", "large"),
        "`small` if the mask covers under 0.5% of the image, `medium` if under 5%, and otherwise `large`.",
        null="for a normal image",
    )
    regions: int = make_count_field("The number of connected components of the mask.")
    map_mean: float = make_finite_field("The mean of the anomaly map.")
    map_peak: float = make_finite_field("The maximum of the anomaly map.")
    auroc: float = make_fraction_field(
        "The AUROC of the image's defect pixels against the normal pixels of all test images. Its mean, weighted by "
        "`defect_pixels`, is `pixel_auroc`.",
        null="for a normal image",
    )
    average_precision: float = make_fraction_field(
        "The mean precision, over all test images, at the scores of the image's defect pixels. Its mean, weighted by "
        "`defect_pixels`, is `pixel_average_precision`.",
        null="for a normal image",
    )
    aupro: float = make_fraction_field(
        "The AUPRO of the image's regions, up to a false positive rate of 0.3. Its mean, weighted by `regions`, is "
        "`pixel_aupro`.",
        null="for a normal image",
    )
    true_positives: int = make_count_field(
        "The number of defect pixels above `pixel_evaluation.pixel_threshold`.", null="without validation maps"
    )
    false_positives: int = make_count_field(
        "The number of normal pixels above `pixel_evaluation.pixel_threshold`.", null="without validation maps"
    )
    aupro_05: float = make_fraction_field(
        "Like `aupro`, up to a false positive rate of 0.05.", null="for a normal image, and in format 1"
    )
    seg_true_positives: int = make_count_field(
        "The number of defect pixels above the threshold of `pixel_seg_f1`.",
        null="without validation maps, and in format 1",
    )
    seg_false_positives: int = make_count_field(
        "The number of normal pixels above the threshold of `pixel_seg_f1`.",
        null="without validation maps, and in format 1",
    )
    oracle_true_positives: int = make_count_field(
        "The number of defect pixels at or above the threshold of `oracle_pixel_f1_max`.", null="in format 1"
    )
    oracle_false_positives: int = make_count_field(
        "The number of normal pixels at or above the threshold of `oracle_pixel_f1_max`.", null="in format 1"
    )
    spro: float = make_fraction_field(
        "The area under the saturated PRO curve of the image's defects, up to a false positive rate of 0.05.",
        null="unless it is an anomalous MVTec LOCO image at native resolution",
    )
    spro_defects: int = make_count_field(
        "The number of defects in `spro`, which is the image's weight.", null="if `spro` is"
    )


class PixelEvaluation(RunTable):
    """One row per run with pixel metrics: the code and the settings that they used."""

    __tablename__ = "pixel_evaluation"

    metric_code: str = make_field(
        "The version of the pixel metrics' code. Runs of different versions are not comparable."
    )
    aupimo_engine: str = make_enum_field(
        ("anomalib", "fairad"), "The implementation of AUPIMO: `fairad`, or `anomalib` in format 1."
    )
    aupimo_fpr_lower: float = make_fraction_field("The requested lower bound of AUPIMO's false positive rate.")
    aupimo_fpr_upper: float = make_fraction_field("The requested upper bound of AUPIMO's false positive rate.")
    aupimo_num_thresholds: int = make_count_field("The number of thresholds on which AUPIMO was computed.")
    reached_fpr_lower: float = make_fraction_field(
        "The false positive rate that those thresholds reached for the lower bound."
    )
    reached_fpr_upper: float = make_fraction_field(
        "The false positive rate that those thresholds reached for the upper bound."
    )
    pixel_threshold: float = make_finite_field(
        "The threshold of `pixel_f1`: the `protocol.pixel_quantile` quantile of the validation maps' pixels.",
        null="without validation maps",
    )


class PimoCurve(RunTable):
    """One row per run and point of its mean per-image overlap (PIMO) curve."""

    __tablename__ = "pimo_curve"

    fpr: float = make_fraction_field(
        "The mean fraction of pixels at or above the threshold, over the normal test images."
    )
    tpr: float = make_fraction_field(
        "The mean fraction of defect pixels at or above the threshold, over the anomalous test images."
    )


class Breakdown(RunTable):
    """One row per run, defect type or size, and metric."""

    __tablename__ = "breakdown"

    facet: str = make_enum_field(
        ("defect_type", "defect_size"), "What the anomalous images are grouped by: `defect_type` or `defect_size`."
    )
    name: str = make_field("The defect type or size.")
    images: int = make_count_field("The number of anomalous test images of that type or size.")
    metric: str = make_enum_field(
        ("image_auroc", "recall", "pixel_aupimo"),
        "`image_auroc` against all normal test images, `recall` or `pixel_aupimo`.",
    )
    value: float = make_fraction_field("The metric's value on those images.")
    ci_low: float = make_fraction_field(descriptions.CI_LOW, null="for `pixel_aupimo`")
    ci_high: float = make_fraction_field(descriptions.CI_HIGH, null="for `pixel_aupimo`")


class Resamples(RunTable):
    """One row per run and bootstrapped metric.

    Comparable runs share their resamples, so their replicates are paired.
    """

    __tablename__ = "resamples"

    metric: str = make_field("The metric's name, as in `metrics`.")
    replicates: FloatList = make_field("The metric's value on each resample of the test groups, from 0 to 1.")


class Pilots(RunTable):
    """One row per run and pilot run that it waited for. The pilot is the first category of several."""

    __tablename__ = "pilots"

    pilot_run_id: str = make_field("The id of the pilot run.")
    began_at: Timestamp = make_field("When the waiting run started, in UTC.")


CALIBRATION_TABLES = (Ledger, DatasetImages, SplitManifest, Thresholds, Metrics)
INSPECTION_TABLES = (
    Ledger,
    DatasetImages,
    SplitManifest,
    Thresholds,
    SeenImages,
    Freezes,
    Scores,
    MapRefs,
    PixelScores,
    PixelEvaluation,
    PimoCurve,
    Metrics,
    Breakdown,
    Resamples,
    Pilots,
)


class Parity(RunTable):
    """One row per image that `export` replayed through ONNX Runtime.

    It is a file of the export, and not in the warehouse.
    """

    __tablename__ = "parity"

    path: str = make_field(descriptions.IMAGE_PATH)
    kind: str = make_enum_field(
        ("test image", "good photo", "stored preview"),
        "`test image`; without those, `good photo` for a fit image; without the dataset, `stored preview`.",
    )
    threshold: float = make_finite_field(descriptions.THRESHOLD)
    score: float = make_finite_field(
        "fairad's anomaly score. For a test image that was not resized, it is the run's stored score."
    )
    onnx_score: float = make_finite_field("The ONNX file's anomaly score.")
    onnx_is_anomalous: bool = make_field("The ONNX file's verdict.")
    map_change: float = make_finite_field(
        "The largest difference of a map pixel, as a fraction of the map's largest magnitude.",
        null="if the maps were not compared",
    )
