import gzip
import io
import struct
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from scipy.stats import ortho_group
from sklearn.ensemble import IsolationForest
from sklearn.metrics import roc_auc_score
from sklearn.neighbors import LocalOutlierFactor, NearestNeighbors

import fairad
from fairad.data.classification_dataset import ClassificationSource, read_classification_dataset
from fairad.studies.class_split.scorers import BuiltinScorers
from fairad.studies.class_split.sweep import compute_neighborhood_leakage
from fairad.studies.class_split.vae import compute_latent_means
from fairad_schemas.protocols import ClassSplitProtocol
from fairad_schemas.settings import VaeSettings
from fairad_stats import class_split as diagnostics
from fairad_stats.bootstrap import sample_group_weights
from helpers import get_check_ids, read_stored_rows, require_real_data, save_image

CPU = torch.device("cpu")
IMAGES = np.random.default_rng(0).integers(0, 256, (6, 32, 32, 3), np.uint8)
LABELS = np.array([0, 1, 0, 1, 0, 1], np.uint8)
SEEDS = st.integers(0, 9999)

CUSTOM_COMPONENTS_SOURCE = """
import numpy as np

class MeanDistance:
    def __init__(self, power: int = 2):
        self.power = power
    def fit(self, features, seed):
        self.mean = features.mean(axis=0)
    def score(self, features):
        return (np.abs(features - self.mean) ** self.power).sum(axis=1) - 1000

class MeanCentering:
    def fit(self, samples, seed):
        self.mean = samples.mean(axis=0)
    def transform(self, samples):
        return samples - self.mean
"""


def generate_clusters(seed, separation=1.0):
    """Return 120 points in 2 to 5 Gaussian clusters, and their classes."""
    rng = np.random.default_rng(seed)
    classes = rng.permutation(np.arange(120) % rng.integers(2, 6))
    return rng.normal(size=(120, 5)) + separation * np.eye(5)[classes], classes


def compute_ungrouped_leakage(points, classes, k):
    leakage, _ = compute_neighborhood_leakage(points, classes, np.arange(len(points)), k, CPU)
    return leakage


def write_embeddings(points, classes, **columns):
    pq.write_table(pa.table({"embedding": list(points), "label": classes, **columns}), "vectors.parquet")
    return "vectors.parquet"


@given(SEEDS, st.integers(1, 15))
def test_leakage_matches_sklearn(seed, k):
    points, classes = generate_clusters(seed)
    leakage = compute_ungrouped_leakage(points, classes, k)
    neighbor_indices = NearestNeighbors(n_neighbors=k).fit(points).kneighbors(return_distance=False)
    np.testing.assert_allclose(leakage, (classes[neighbor_indices] != classes[:, None]).mean(axis=1))
    assert 0 <= leakage.min() <= leakage.max() <= 1


@given(SEEDS, st.integers(1, 15))
def test_leakage_is_invariant_to_permutation_relabeling_and_isometry(seed, k):
    points, classes = generate_clusters(seed)
    order = np.random.default_rng(seed).permutation(120)
    transformed_points = points @ ortho_group.rvs(5, random_state=seed) + 1000
    np.testing.assert_allclose(
        compute_ungrouped_leakage(transformed_points[order], 7 - classes[order], k),
        compute_ungrouped_leakage(points, classes, k)[order],
    )


@given(SEEDS, st.integers(1, 15))
def test_leakage_is_zero_for_separated_classes(seed, k):
    points, classes = generate_clusters(seed, separation=100)
    assert not compute_ungrouped_leakage(points, classes, k).any()


@settings(max_examples=15)
@given(SEEDS, st.integers(1, 12), st.integers(2, 20))
def test_builtin_scorers_match_sklearn_refitted_per_class(seed, k, lof_neighbor_count):
    points, classes = generate_clusters(seed)
    classes[:3] = 5  # a class smaller than k
    train_indices = np.arange(90)
    test_indices = np.arange(90, 120)
    protocol = ClassSplitProtocol(k=k, lof_neighbours=lof_neighbor_count)
    scorers = BuiltinScorers(points, classes, train_indices, test_indices, protocol, CPU)
    test_points = points[test_indices]
    for held_out_class in np.unique(classes):
        normal_points = points[train_indices][classes[train_indices] != held_out_class]
        expected_knn = NearestNeighbors(n_neighbors=k).fit(normal_points).kneighbors(test_points)[0].mean(axis=1)
        lof = LocalOutlierFactor(lof_neighbor_count, novelty=True).fit(normal_points)
        expected_lof = -lof.score_samples(test_points)
        np.testing.assert_allclose(scorers.score_knn(held_out_class, 0)["score"], expected_knn, rtol=1e-7)
        np.testing.assert_allclose(scorers.score_lof(held_out_class, 0)["score"], expected_lof, rtol=1e-7)


def test_stored_aurocs_match_sklearn(class_split_result, blob_dataset):
    arrays = np.load(blob_dataset)
    train_pixels = arrays["x_train"].reshape(-1, 64).astype(float)
    test_pixels = arrays["x_test"].reshape(-1, 64).astype(float)
    for row in read_stored_rows(class_split_result, "class_aurocs"):
        held_out_class = int(row["held_out"])
        normal_pixels = train_pixels[arrays["y_train"] != held_out_class]
        if row["scorer"] == "knn":
            scores = NearestNeighbors(n_neighbors=10).fit(normal_pixels).kneighbors(test_pixels)[0].mean(axis=1)
        else:
            scorer = LocalOutlierFactor(novelty=True) if row["scorer"] == "lof" else IsolationForest(random_state=42)
            scores = -scorer.fit(normal_pixels).score_samples(test_pixels)
        assert row["auroc"] == pytest.approx(roc_auc_score(arrays["y_test"] == held_out_class, scores), abs=2e-3)
    assert class_split_result.summary["space"].to_pylist() == ["pixel", "vae"]


def test_diagnostic_rates_match_worked_example():
    aurocs = np.array([[0.9, 0.55, 0.48, 0.3], [0.7, 0.8, 0.9, 0.6]])
    rates = diagnostics.compute_diagnostic_rates(aurocs, 0.05)
    assert rates["inversion_rate"] == 0.25
    assert rates["near_random_rate"] == 0.25
    assert rates["direction_instability"] == 0.375


def test_first_order_auroc_replicates_approximate_exact_values():
    is_anomaly = np.arange(400) < 60
    scores = np.random.default_rng(0).normal(size=400) + is_anomaly
    weights = sample_group_weights(range(400), is_anomaly.tolist(), 30, 0)
    expected = [roc_auc_score(is_anomaly, scores, sample_weight=row) for row in weights]
    np.testing.assert_allclose(diagnostics.compute_auroc_replicates(scores, is_anomaly, weights), expected, atol=0.006)


def test_vae_trains_only_on_train_indices(blob_dataset):
    arrays = np.load(blob_dataset)
    pixels = arrays["x_train"].reshape(-1, 64)
    is_held_out = arrays["y_train"] == 0
    train_indices = np.flatnonzero(~is_held_out)
    vae_settings = VaeSettings(steps=30, width=16, latent=3)
    latents = compute_latent_means(pixels, train_indices, vae_settings, 0, CPU)

    modified_pixels = np.where(is_held_out[:, None], 255 - pixels, pixels)
    modified_latents = compute_latent_means(modified_pixels, train_indices, vae_settings, 0, CPU)
    np.testing.assert_array_equal(latents[train_indices], modified_latents[train_indices])

    subset_latents = compute_latent_means(pixels, train_indices[:9], vae_settings, 0, CPU)
    assert not np.allclose(latents, subset_latents)


@pytest.mark.real_data
def test_leakage_only_on_cifar10():
    result = fairad.class_split(require_real_data("cifar10_test.parquet"), leakage_only=True)
    (summary,) = result.summary.to_pylist()
    assert result.ok
    assert summary["leakage"] == pytest.approx(0.7617, abs=0.001)
    assert summary["chance_leakage"] == pytest.approx(0.9)
    assert summary["verdict"] is None
    assert read_stored_rows(result, "class_scores") == []


@pytest.mark.real_data
def test_leakage_only_on_fashion_mnist():
    directory = Path("/usr/share/datasets/fashion-mnist")
    if not directory.exists():
        pytest.skip("Debian's dataset-fashion-mnist is not installed")
    result = fairad.class_split(directory, leakage_only=True)
    assert result.summary["leakage"][0].as_py() == pytest.approx(0.2428, abs=0.001)


def write_class_directories(directory):
    for index, (image, label) in enumerate(zip(IMAGES, LABELS, strict=True)):
        save_image(directory / ("train" if index < 4 else "val") / str(label) / f"{index}.png", image)


def write_idx_files(directory):
    for prefix, indices in (("train", slice(4)), ("t10k", slice(4, 6))):
        for name, values in (("images-idx3", IMAGES[indices]), ("labels-idx1", LABELS[indices])):
            header = struct.pack(f">HBB{values.ndim}I", 0, 8, values.ndim, *values.shape)
            (directory / f"{prefix}-{name}-ubyte.gz").write_bytes(gzip.compress(header + values.tobytes()))


def write_cifar_batches(directory):
    rows = np.column_stack([LABELS, IMAGES.transpose(0, 3, 1, 2).reshape(6, -1)])
    rows[:4].tofile(directory / "data_batch_1.bin")
    rows[4:].tofile(directory / "test_batch.bin")


def write_npz_file(directory):
    float_images = IMAGES / 255
    np.savez(
        directory / "dataset.npz",
        train_images=float_images[:4],
        train_labels=LABELS[:4, None],
        test_images=float_images[4:],
        test_labels=LABELS[4:, None],
    )


def write_parquet_shards(directory):
    cells = []
    for image in IMAGES:
        buffer = io.BytesIO()
        Image.fromarray(image).save(buffer, "PNG")
        cells.append({"bytes": buffer.getvalue(), "path": None})
    table = pa.table({"image": cells, "label": LABELS})
    pq.write_table(table[:4], directory / "train-00000-of-00001.parquet")
    pq.write_table(table[4:], directory / "test-00000-of-00001.parquet")


def write_csv_table(directory):
    lines = ["File name;Label;Split"]
    for index, (image, label) in enumerate(zip(IMAGES, LABELS, strict=True)):
        file = save_image(directory / f"{index}.png", image)
        lines.append(f"{file.name};{label};{'Train' if index < 4 else 'val'}")
    (directory / "images.csv").write_text("\n".join(lines), encoding="utf-16")


@pytest.mark.parametrize(
    "write_dataset",
    [
        write_class_directories,
        write_csv_table,
        write_idx_files,
        write_cifar_batches,
        write_npz_file,
        write_parquet_shards,
    ],
)
def test_all_dataset_formats_yield_same_samples(write_dataset, tmp_path):
    write_dataset(tmp_path)
    dataset = read_classification_dataset(ClassificationSource.from_options(tmp_path))
    actual = {
        (dataset.splits[index], dataset.labels[index], dataset.read_pixels(index).tobytes())
        for index in range(len(dataset.paths))
    }
    expected = {("train" if index < 4 else "test", str(LABELS[index]), IMAGES[index].tobytes()) for index in range(6)}
    assert actual == expected


def test_subsampled_embeddings_keep_duplicates_in_one_partition():
    points, classes = generate_clusters(1, separation=20)
    file = write_embeddings(points.repeat(2, axis=0), classes.repeat(2))
    result = fairad.class_split(file, scorers=["knn", "lof"], settings=["subsample=200"])
    (summary,) = result.summary.to_pylist()
    assert result.ok
    assert "same_samples" in get_check_ids(result.verdict, "pass")
    assert (summary["space"], summary["verdict"], summary["leakage"]) == ("embedding", "supports", 0)
    assert summary["protocol"] == "class-split-v1+drawn_test+subsample-200"
    assert summary["unused_samples"] == pytest.approx(40, abs=3)


def test_mixed_image_sizes_change_protocol_only_in_pixel_space(tmp_path):
    rng = np.random.default_rng(0)
    for index in range(6):  # the minimum for k=2, since DINOv2 is slow
        label = index % 2
        pixels = rng.integers(0, 20, (20 + index, 30), np.uint8) + 200 * label
        save_image(tmp_path / f"mixed/{label}/{index}.png", pixels)
    result = fairad.class_split(
        "mixed", spaces=["pixel", "dinov2"], leakage_only=True, settings=["k=2", "dinov2.size=small"]
    )
    assert result.ok
    assert result.summary["leakage"][0].as_py() == 0
    pixel_protocol, dinov2_protocol = result.summary["protocol"].to_pylist()
    assert "image_size-64" in pixel_protocol
    assert "image_size-64" not in dinov2_protocol


@pytest.mark.parametrize(
    ("transform", "options", "message"),
    [
        (lambda x, y: (x, y * 0), {}, "only the class '0'"),
        (lambda x, y: (np.where(np.arange(120)[:, None] == 7, np.nan, x), y), {}, "vectors.parquet#7 holds NaN"),
        (lambda x, y: ([*x[:-1], x[-1, :3]], y), {}, "#119 has 3 values"),
        (lambda x, y: (x, [None, *y[1:]]), {}, "#0 has no label"),
        (lambda x, y: (x[:8], y[:8]), {}, "L_10 needs more than 8 samples"),
        (lambda x, y: (x[:24], y[:24]), {}, "protocol.lof_neighbours"),
        (lambda x, y: (x, y), {"spaces": "vae"}, "holds embeddings, not images"),
        (lambda x, y: (x, y), {"spaces": "vae", "leakage_only": True}, "trains nothing"),
        (lambda x, y: (x, y), {"scorers": "forest"}, "Did you mean 'iforest'"),
    ],
)
def test_class_split_rejects_invalid_input(transform, options, message):
    points, classes = transform(*generate_clusters(0))
    file = write_embeddings(points, classes)
    with pytest.raises(fairad.InputError, match=message):
        fairad.class_split(file, **options)


@pytest.fixture
def grouped_points():
    """12 nearly identical points for each of 60 groups, and their group ids."""
    rng = np.random.default_rng(0)
    group_ids = np.arange(60).repeat(12)
    return rng.normal(size=(60, 8))[group_ids] + rng.normal(0, 0.01, (720, 8)), group_ids


def test_grouping_prevents_supporting_verdict_for_arbitrary_labels(grouped_points):
    points, group_ids = grouped_points
    result = fairad.class_split(write_embeddings(points, group_ids % 3, group=group_ids), scorers="knn")
    (summary,) = result.summary.to_pylist()
    assert result.ok
    assert summary["leakage"] > 0.5
    assert summary["verdict"] not in ("supports", "supports in part")
    assert len({(row["group_id"], row["partition"]) for row in read_stored_rows(result, "class_samples")}) == 60
    (leakage,) = [row for row in result.metrics.to_pylist() if row["metric"] == "leakage"]
    assert leakage["ci_high"] - leakage["ci_low"] > 0.15  # for 60 groups; 720 independent samples would give 0.07


def test_class_split_rejects_group_in_both_partitions(grouped_points):
    points, group_ids = grouped_points
    file = write_embeddings(points, group_ids % 3, group=group_ids, split=["train", "test"] * 360)
    with pytest.raises(fairad.InputError, match="both training and test"):
        fairad.class_split(file)


@pytest.mark.slow
def test_custom_components_run_on_embeddings_and_report_inverted_classes():
    # Classes c0 and c1 are centered on the origin, so their distance from the mean is the smallest.
    classes = np.arange(1200) % 12
    points = np.random.default_rng(0).normal(size=(1200, 10)) + 30 * np.eye(12)[classes, 2:]
    np.save("embeddings.npy", points)
    Path("labels.csv").write_text("\n".join(["kind", *(f"c{label}" for label in classes)]))
    Path("components.py").write_text(CUSTOM_COMPONENTS_SOURCE)
    options = {
        "label": "kind",
        "embeddings": "embeddings.npy",
        "spaces": "components:MeanCentering",
        "scorers": "components:MeanDistance",
        "settings": ["meandistance.power=4"],
    }
    result = fairad.class_split("labels.csv", **options)
    (summary,) = result.summary.to_pylist()
    assert result.ok
    assert (summary["verdict"], summary["inverted_classes"]) == ("supports in part", ["c0", "c1"])

    is_test = np.array([row["partition"] == "test" for row in read_stored_rows(result, "class_samples")])
    normal_mean = points[~is_test & (classes != 5)].mean(axis=0)
    expected_scores = ((points[is_test] - normal_mean) ** 4).sum(axis=1) - 1000
    actual_scores = [row["score"] for row in read_stored_rows(result, "class_scores") if row["held_out"] == "c5"]
    np.testing.assert_allclose(actual_scores, expected_scores)

    comparison = fairad.compare()
    assert "clearly inverted for the classes c0 and c1, so no claim holds for them" in comparison.conclusions[0]
    (row,) = comparison.leaderboard.to_pylist()
    assert (row["representation"], row["scorer"]) == ("components:MeanCentering", "components:MeanDistance[power=4]")
    assert row["inversion_rate"] == pytest.approx(2 / 12)

    Path("components.py").write_text(CUSTOM_COMPONENTS_SOURCE.replace("- 1000", "* np.nan"))
    (outcome,) = fairad.class_split("labels.csv", **options).outcomes
    assert outcome.status == "failed"
    assert "NaN" in outcome.detail


def test_read_dataset_rejects_suspicious_directories_and_ignores_masks(tmp_path):
    rng = np.random.default_rng(0)
    for name, image_count in {"cat": 24, "dog": 24, "fox": 2, "thumbnails": 24, ".cache": 3}.items():
        for index in range(image_count):
            save_image(tmp_path / f"pets/{name}/{index}.jpg", rng.integers(0, 256, (32, 32, 3), np.uint8))
    save_image(tmp_path / "pets/cat/0_mask.png", np.eye(32, dtype=np.uint8) * 255)
    with pytest.raises(fairad.InputError, match=r"(?s)--keep fox.*--keep thumbnails"):
        read_classification_dataset(ClassificationSource.from_options("pets"))

    dataset = read_classification_dataset(ClassificationSource.from_options("pets", skip="**/thumbnails", keep="fox"))
    summary = " ".join(dataset.format_summary())
    assert "Classes: cat 24, dog 24, fox 2." in summary
    assert "(a mask): cat/0_mask.png" in summary
