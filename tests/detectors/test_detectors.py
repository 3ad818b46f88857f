"""The built-in detectors, custom detectors, and `check_detector`."""

import csv
import shutil

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch

import fairad
import toy_detectors
from fairad.data.synthetic import generate_washer_image
from fairad.detectors import patchcore
from fairad.detectors.fusion import Fusion
from fairad.embeddings import resnet
from fairad.runtime import memory
from fairad.runtime.hub import resolve_backbone_weights
from helpers import SMALL_BASELINE_SETTINGS, copy_with_hard_links, read_stored_rows, require_real_data


def read_scores(result, run_index=0):
    return [row["score"] for row in read_stored_rows(result, "scores", run_index)]


@pytest.mark.real_data
def test_patchcore_matches_anomalib_on_bottle():
    reference_directory = require_real_data("../reference")
    result = fairad.run(require_real_data("mvtec"), categories="bottle", models="patchcore")
    assert result.ok

    coreset_rows = {bank_row for row in read_stored_rows(result, "fit_images") for bank_row in row["coreset_rows"]}
    expected_rows = pq.read_table(reference_directory / "bottle_patchcore_coreset.parquet").columns[-1].to_pylist()
    assert len(coreset_rows) == len(expected_rows) == 18_124
    assert len(coreset_rows & set(expected_rows)) >= 0.99 * len(expected_rows)

    with (reference_directory / "bottle_patchcore_scores.csv").open() as file:
        expected_scores = {row["path"]: float(row["score"]) for row in csv.DictReader(file)}
    scores = {row["path"]: row["score"] for row in read_stored_rows(result, "scores")}
    assert scores == pytest.approx(expected_scores, rel=0.005)

    (summary,) = result.summary.to_pylist()
    assert summary["image_auroc"] == 1
    assert summary["pixel_auroc"] == pytest.approx(0.97835, abs=0.001)
    assert summary["pixel_aupimo"] == pytest.approx(0.97817, abs=0.005)
    assert summary["pixel_aupro"] == pytest.approx(0.9240, abs=0.001)


def test_patchcore_matches_anomalib_with_same_memory_bank():
    from anomalib.models.image.patchcore.torch_model import PatchcoreModel
    from torchvision.transforms.v2.functional import normalize

    rng = np.random.default_rng(0)
    images = np.stack([generate_washer_image(96, rng) for _ in range(9)])
    detector = patchcore.PatchCore(input_size=96)
    bank = detector.fit(images[:6], seed=1)
    scores, maps = detector.score(images[6:])

    reference_model = PatchcoreModel(layers=["layer2", "layer3"], backbone="resnet18", num_neighbors=9)
    batch = normalize(torch.tensor(images).permute(0, 3, 1, 2), [0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
    reference_model.train().feature_extractor.eval()  # in training mode, the model returns its patch embeddings
    reference_model.memory_bank = reference_model(batch[:6])[bank.rows]
    expected = reference_model.eval()(batch[6:])
    np.testing.assert_allclose(scores, expected.pred_score, rtol=1e-3)
    np.testing.assert_allclose(maps, expected.anomaly_map[:, 0], rtol=1e-3)


def test_patchcore_is_unchanged_when_patches_exceed_memory_limit(monkeypatch):
    images = np.random.default_rng(0).random((6, 64, 64, 3), np.float32)

    def compute_maps():
        detector = patchcore.PatchCore(input_size=64)
        detector.fit(images, 0)
        _, maps = detector.score(1 - images)
        return maps

    expected_maps = compute_maps()
    monkeypatch.setattr(patchcore, "_MAX_RETAINED_PATCH_BYTES", 0)
    np.testing.assert_array_equal(compute_maps(), expected_maps)


@pytest.mark.slow
def test_baselines_are_deterministic_per_seed(baseline_result, washer_dataset):
    result = fairad.run(washer_dataset, models=["patchcore", "keras"], seeds=[7, 42], settings=SMALL_BASELINE_SETTINGS)
    assert result.ok
    assert result.run_ids[1::2] == baseline_result.run_ids
    for model_index in (0, 1):
        baseline_scores = read_scores(baseline_result, model_index)
        other_seed_scores = read_scores(result, 2 * model_index)
        same_seed_scores = read_scores(result, 2 * model_index + 1)
        assert same_seed_scores == baseline_scores
        assert other_seed_scores != baseline_scores
    assert [row["seeds"] for row in fairad.compare().leaderboard.to_pylist()] == [2, 2]


def test_autoencoder_localizes_defects(baseline_result):
    assert baseline_result.summary["pixel_auroc"][1].as_py() > 0.85


@pytest.mark.slow
def test_patchcore_accepts_local_weights_file(washer_dataset):
    shutil.copyfile(resolve_backbone_weights("resnet18", None), "local.safetensors")
    settings = {"input_size": 64, "weights": "local.safetensors"}
    result = fairad.run(washer_dataset, models="patchcore", settings={"patchcore": settings}, image_only=True)
    assert result.ok
    assert "weights=" in result.outcomes[0].model


@pytest.mark.slow
def test_anomalib_model_runs_without_post_processing(washer_dataset):
    result = fairad.run(
        washer_dataset, models="anomalib:Padim", settings=["padim.input_shape=96x64", "padim.n_features=20"]
    )
    assert result.ok, result.outcomes
    (summary,) = result.summary.to_pylist()
    assert summary["model"] == "anomalib:padim[input_shape=96x64,n_features=20]"
    assert summary["pixel_auroc"] > 0.85
    assert summary["threshold"] > 1  # a raw score; anomalib's post-processor would give 0.5


def test_anomalib_adapter_removes_center_crop():
    from fairad.detectors.anomalib_adapter import AnomalibDetector

    detector = AnomalibDetector("dinomaly")
    batch = torch.zeros(1, 3, detector.input_size, detector.input_size)
    batch[..., 0, 0] = 1
    transformed_channel = detector._transform(batch)[0, 0]
    assert transformed_channel.shape == (392, 392)
    assert transformed_channel[0, 0] > transformed_channel[1, 1]


@pytest.mark.slow
def test_custom_detectors_by_class_path_and_entry_point_have_separate_settings(
    image_only_result, washer_dataset, tmp_path, monkeypatch
):
    metadata_directory = tmp_path / "plugin-1.dist-info"
    metadata_directory.mkdir()
    (metadata_directory / "METADATA").write_text("Name: plugin\nVersion: 1\n")
    (metadata_directory / "entry_points.txt").write_text("[fairad.detectors]\nplugin = toy_detectors:MeanImage\n")
    (tmp_path / "settings.toml").write_text("[meanimage]\nblur = 3\n")
    monkeypatch.syspath_prepend(tmp_path)
    warehouse = copy_with_hard_links(image_only_result.warehouse, tmp_path / "copy")

    result = fairad.run(
        washer_dataset,
        models=["toy_detectors:MeanImage", "plugin"],
        config="settings.toml",
        image_only=True,
        warehouse=warehouse,
    )
    assert result.summary["model"].to_pylist() == ["toy_detectors:MeanImage[blur=3.0]", "plugin"]
    default_scores = read_scores(image_only_result)
    assert read_scores(result, 0) != default_scores
    assert read_scores(result, 1) == default_scores
    assert fairad.validate(warehouse=warehouse).passed


@pytest.mark.parametrize(
    "detector",
    [toy_detectors.MeanImage(), patchcore.PatchCore(input_size=128), Fusion(input_size=128)],
    ids=["custom", "patchcore", "fusion"],
)
def test_check_detector_accepts_conforming_detector(detector):
    assert "locates_defect" in fairad.check_detector(detector, fit_images=8).passed


@pytest.mark.parametrize(
    ("class_name", "check_name"),
    [
        ("NanScores", "shapes"),
        ("UnseededFit", "repeatable"),
        ("BatchNormalizedScores", "batch_independent"),
        ("IncompleteLoad", "save_and_load"),
        ("InvertedScores", "finds_defect"),
        ("TransposedMaps", "locates_defect"),
        ("CenterCroppedMaps", "locates_defect"),
    ],
)
def test_check_detector_reports_failed_check(class_name, check_name):
    with pytest.raises(fairad.RunError, match=check_name):
        fairad.check_detector(getattr(toy_detectors, class_name)())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"models": "pathcore"}, "Did you mean 'patchcore'"),
        ({"models": "no_such_module:Thing"}, "cannot import it"),
        ({"models": "toy_detectors:MeanImage", "settings": ["meanimage.blurr=2"]}, "Did you mean 'blur'"),
        ({"categories": "washers"}, "Did you mean 'washer'"),
        ({"settings": ["patchcore.neighbors=3"]}, "Did you mean 'neighbours'"),
        ({"settings": ["coreset_ratio=2"]}, "patchcore.coreset_ratio = 2"),
        ({"settings": ["input_size=64"]}, r"\w+\.input_size or \w+\.input_size"),
        ({"settings": ["protocol.grouped=true"]}, "follows from the data"),
        ({"settings": ["patchcore.weights=absent.safetensors"]}, "no file absent.safetensors"),
        ({"config": "absent.toml"}, "--config"),
        ({"device": "gpu"}, "--device"),
        ({"jobs": 0}, "--jobs"),
        ({"jobs": 100_000}, r"GB of memory.* --jobs \d+ would fit"),
    ],
)
def test_run_rejects_invalid_options_before_fitting(washer_dataset, tmp_path, options, message):
    with pytest.raises(fairad.InputError, match=message):
        fairad.run(washer_dataset, **options)
    assert not list(tmp_path.glob("fairad-results/staging/*/draft"))


def test_memory_error_suggests_smaller_setting(washer_dataset, monkeypatch):
    monkeypatch.setattr(memory, "read_memory_limit", lambda: 3_000_000_000)
    expected_message = r"needs about 4 GB .* has 3 GB. --set patchcore.bank_size=16000 would fit"
    with pytest.raises(fairad.InputError, match=expected_message):
        fairad.run(washer_dataset, models="patchcore", settings=["input_size=2048"])


@pytest.mark.parametrize("name", resnet.RESNET_CONFIGS)
@pytest.mark.parametrize("layers", [("layer3", "layer2"), ("act1", "layer4")])
def test_resnet_matches_timm(name, layers):
    import timm

    torch.manual_seed(0)
    indices = [resnet.LAYER_NAMES.index(layer) for layer in layers]
    reference_network = timm.create_model(name, features_only=True, out_indices=indices)
    pixels = torch.randn(2, 3, 48, 64)
    with torch.no_grad():
        for module in reference_network.modules():
            if isinstance(module, torch.nn.BatchNorm2d):
                module.weight.uniform_(0.5, 1)  # timm initializes the last one of each block to 0
        network = resnet.ResNet(resnet.RESNET_CONFIGS[name], indices)
        network.load_state_dict(reference_network.state_dict(), assign=True)
        torch.testing.assert_close(network.eval()(pixels), reference_network.eval()(pixels))
