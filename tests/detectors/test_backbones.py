"""PatchCore with timm's backbones, on random weights."""

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch.nn import functional

import fairad
from fairad.detectors.patchcore import PatchCore

pytestmark = pytest.mark.slow  # importing timm takes seconds

IMAGES = np.random.default_rng(0).random((3, 64, 96, 3), np.float32)


def create_model(name, **arguments):
    """Write random weights to `weights.safetensors`, as the hub stores them, and return their model."""
    import timm

    torch.manual_seed(0)
    model = timm.create_model(name, **arguments).eval()
    for key, tensor in model.state_dict().items():
        if key.endswith(("gamma", "running_var")):  # their initial values would hide a tensor that is not loaded
            tensor.uniform_(0.5, 1.5)
    save_file(model.state_dict(), "weights.safetensors")
    return model


def fit_patchcore(name, images=IMAGES, **settings):
    detector = PatchCore(backbone=name, weights="weights.safetensors", **settings)
    return detector, detector.fit(images, seed=0)


@pytest.mark.parametrize(
    ("name", "arguments", "layer_indices"),
    [
        ("test_convnext", {}, [1, 2]),
        ("test_vit", {"img_size": (64, 96)}, [2, 4]),
        ("resnetv2_18", {}, [2, 3]),
    ],
)
def test_patches_match_timm_intermediates(name, arguments, layer_indices):
    model = create_model(name, **arguments)
    mean, std = (torch.tensor(model.pretrained_cfg[key]) for key in ("mean", "std"))
    pixels = ((torch.from_numpy(IMAGES) - mean) / std).permute(0, 3, 1, 2)
    with torch.no_grad():
        feature_maps = model.forward_intermediates(pixels, indices=layer_indices, intermediates_only=True)
    first_map, second_map = (functional.avg_pool2d(features, 3, 1, 1) for features in feature_maps)
    expected = torch.cat([first_map, functional.interpolate(second_map, first_map.shape[2:], mode="bilinear")], dim=1)

    detector, _ = fit_patchcore(name)

    patches = detector._backbone.embed_patches(IMAGES)
    torch.testing.assert_close(patches, expected.permute(0, 2, 3, 1), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("name", ["test_convnext", "test_vit", "densenet121", "swin_tiny_patch4_window7_224"])
def test_saved_backbone_loads_without_pretrained_weights(name, tmp_path):
    create_model(name)
    detector, _ = fit_patchcore(name)
    detector.save(tmp_path)
    (tmp_path / "weights.safetensors").unlink()

    loaded_detector = PatchCore(backbone=name)
    loaded_detector.load(tmp_path)

    np.testing.assert_array_equal(loaded_detector.score(IMAGES)[1], detector.score(IMAGES)[1])


@pytest.mark.parametrize("name", ["test_convnext", "test_vit"])
def test_pixels_beyond_last_stride_multiple_are_inspected(name):
    create_model(name)
    images = IMAGES[:, :50, :50].copy()
    detector, _ = fit_patchcore(name, images, coreset_ratio=1)
    normal_scores, _ = detector.score(images)
    images[:, :, 48:] = 1

    scores, _ = detector.score(images)

    assert (scores > 10 * normal_scores + 1e-4).all()


@pytest.mark.parametrize("missing_key", ["cls_token", "blocks.1.norm1.weight"])
def test_missing_tensor_is_an_error(missing_key):
    state = create_model("test_vit").state_dict()
    del state[missing_key]
    save_file(state, "weights.safetensors")
    with pytest.raises(fairad.InputError, match=missing_key):
        fit_patchcore("test_vit")


def test_unknown_layer_error_lists_valid_layers():
    create_model("test_convnext")
    with pytest.raises(fairad.InputError, match=r"Its layers are stages\.0, stages\.1, stages\.2, stages\.3"):
        fit_patchcore("test_convnext", layers="head")


def test_transformer_backbone_exports_to_onnx():
    import onnxruntime

    create_model("test_vit")
    detector, _ = fit_patchcore("test_vit", IMAGES[:2, :50, :70])
    image = np.ascontiguousarray(IMAGES[2:, :50, :70])

    session = onnxruntime.InferenceSession(detector.to_onnx((50, 70)).SerializeToString())

    scores, _ = session.run(None, {session.get_inputs()[0].name: image})
    np.testing.assert_allclose(scores, detector.score(image)[0], rtol=1e-3)
