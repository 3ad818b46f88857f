"""Input shapes, tiling and regions: the preprocessing that all detectors share."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fairad
from fairad.data.images import read_image
from fairad.data.region import Region
from fairad.detectors.preprocessing import Preprocessing
from fairad.detectors.scoring import score_preprocessed_images
from fairad.detectors.tiling import compute_tile_boxes, stitch_tile_maps
from fairad.runtime import memory
from fairad_schemas.settings import FramingSettings
from helpers import read_stored_rows, save_image
from toy_detectors import MeanImage

SIDE_LENGTHS = st.integers(20, 90)


class PixelSum:
    """A detector whose score depends on every input pixel."""

    def score(self, images):
        return images.sum(axis=(1, 2, 3), dtype=np.float64), images.mean(axis=3)


def create_preprocessing(image_shape, region=None, **settings):
    return Preprocessing(input_size=32, region=region).apply_framing(FramingSettings(**settings), 8, image_shape)


def get_visibility_warning(result):
    (warning,) = [row for row in result.verdict.with_status("warn") if row["check_id"] == "defects_visible"]
    return warning


@given(
    SIDE_LENGTHS, SIDE_LENGTHS, st.integers(0, 999), st.sampled_from([{}, {"input_shape": "auto"}, {"tile_size": 24}])
)
def test_pixels_outside_region_do_not_affect_scores_or_maps(height, width, seed, settings):
    rng = np.random.default_rng(seed)
    region_mask = np.kron(rng.random((10, 10)) < 0.3, np.ones((9, 9), bool))[:height, :width]
    region_mask[height // 2, width // 2] = True
    preprocessing = create_preprocessing((height, width), Region.from_mask(region_mask), **settings)
    image, noise = rng.integers(0, 256, (2, height, width, 3), np.uint8)
    changed_outside = np.where(region_mask[..., None], image, noise)
    changed_inside = np.where(region_mask[..., None], image // 2, image)

    inputs = [preprocessing(pixels) for pixels in (image, changed_outside, changed_inside)]
    scores, maps = score_preprocessed_images(PixelSum(), preprocessing, inputs)
    assert scores[0] == scores[1] != scores[2]
    np.testing.assert_array_equal(maps[0], maps[1])


@given(SIDE_LENGTHS, SIDE_LENGTHS, st.sampled_from([0, 0.125, 0.5]))
def test_stitching_tiles_restores_image(height, width, overlap):
    tile_shape = (16, 20)
    image = np.random.default_rng(0).random((height, width))
    boxes = compute_tile_boxes(image.shape, tile_shape, overlap)
    stitched_image = stitch_tile_maps([image[box] for box in boxes], boxes, image.shape, tile_shape)
    np.testing.assert_allclose(stitched_image, image, atol=1e-5)
    row_starts = sorted({rows.start for rows, _ in boxes})
    assert np.diff(row_starts).max() <= tile_shape[0] * (1 - overlap)


def test_stitching_blends_different_tiles_without_seam():
    boxes = compute_tile_boxes((64, 112), (64, 64), 0.25)
    row = stitch_tile_maps([np.zeros((8, 8)), np.ones((8, 8))], boxes, (64, 112), (64, 64))[32]
    assert (row[0], row[-1]) == (0, 1)
    assert np.abs(np.diff(row)).max() < 0.15


def test_auto_input_shape_preserves_area():
    assert create_preprocessing((400, 100), input_shape="auto").input_shape == (64, 16)


def test_fixed_input_shape_is_width_by_height():
    assert create_preprocessing((400, 100), input_shape="48x24").input_shape == (24, 48)


def test_clipped_tile_keeps_scale_of_full_tile():
    preprocessing = create_preprocessing((32, 640), input_shape="auto", tile_size=64)
    assert preprocessing.input_shape == (16, 32)
    assert preprocessing.compute_downscale_factor((32, 640)) == 2


def test_large_array_is_memory_mapped_and_writable(monkeypatch, tmp_path):
    monkeypatch.setattr(memory, "_MAX_IN_MEMORY_BYTES", 0)
    rows = np.random.default_rng(0).random((9, 40, 40), np.float32)
    array = memory.stack_with_mmap(iter(rows), rows.shape, tmp_path)
    array *= 2
    assert not array.flags.owndata
    assert not list(tmp_path.iterdir())
    batches = [batch.copy() for batch in memory.iter_array_batches(array, 4)]
    np.testing.assert_array_equal(np.concatenate(batches), 2 * rows)


@pytest.mark.slow
def test_tiling_detects_defect_on_tile_boundary_with_mixed_image_sizes(tmp_path):
    rng = np.random.default_rng(0)
    directories = ["train/good"] * 3 + ["val/good"] * 5 + ["test/good"] * 2 + ["test/speck"]
    image_files = []
    for index, directory in enumerate(directories):
        width = 232 if index % 3 == 0 else 176
        pixels = rng.normal(150, 3, (120, width)).astype(np.uint8)
        if directory == "test/speck":
            pixels[61:67, 61:67] -= np.uint8(60)
        image_files.append(save_image(tmp_path / f"sheets/{directory}/{index}.png", pixels))

    messages = []
    result = fairad.run("sheets", models="patchcore[input_size=64,tile_size=64,bank_size=100]", on_scan=messages.extend)
    assert result.ok
    (summary,) = result.summary.to_pylist()
    assert (summary["image_auroc"], summary["recall"], summary["shrinkage"]) == (1, 1, 1)
    assert "as 6 tiles of 64×64, in full detail" in messages[-1]
    assert sum(len(row["coreset_rows"]) for row in read_stored_rows(result, "fit_images")) == 100

    predictions = fairad.predict(result.run_ids[0], image_files[-1], heatmaps="heatmaps")
    stored_score = read_stored_rows(result, "scores")[-1]["score"]
    assert predictions["score"][0].as_py() == pytest.approx(stored_score, rel=1e-5)


def test_region_is_stored_with_model_and_defects_outside_it_are_reported(washer_dataset, tmp_path):
    region_mask = np.zeros((128, 128), np.uint8)
    region_mask[:, :64] = 255
    region_file = save_image(tmp_path / "left.png", region_mask)
    result = fairad.run(washer_dataset, models=MeanImage(), region=region_file, settings=["input_shape=auto"])
    assert result.ok

    mask_files = {
        f"test/{file.parent.name}/{file.name.replace('_mask', '')}": file
        for file in washer_dataset.glob("ground_truth/*/*")
    }
    paths_outside_region = sorted(path for path, file in mask_files.items() if not read_image(file, path)[:, :32].any())
    assert paths_outside_region
    assert get_visibility_warning(result)["images"] == paths_outside_region
    (summary,) = result.summary.to_pylist()
    assert "+region-" in summary["protocol"]
    assert summary["true_positives"] + summary["false_negatives"] == len(mask_files)

    normal_file = washer_dataset / "test/good/000.png"
    pixels = read_image(normal_file, "").copy()
    pixels[:, 32:] = 255
    edited_file = save_image(tmp_path / "edited.png", pixels)
    region_file.unlink()
    with fairad.load(result.run_ids[0]) as model:
        original_score, edited_score = model.predict([normal_file, edited_file])["score"]
        assert original_score == edited_score
        with pytest.raises(fairad.InputError, match="region of 128×128 does not fit"):
            model.predict(save_image(tmp_path / "cropped.png", pixels[:40]))
    with pytest.raises(fairad.InputError, match="no mask"):
        fairad.run(washer_dataset, models=MeanImage(), region=normal_file)


@pytest.mark.slow
def test_fusion_and_autoencoder_accept_non_square_input(washer_dataset):
    models = ["fusion[input_size=64,bank_size=200]", "cae[steps=2,width=2]"]
    result = fairad.run(washer_dataset, models=models, settings=["input_shape=64x32"], image_only=True)
    assert result.ok, result.outcomes
    assert result.summary["shrinkage"].to_pylist() == [2, 2]
    assert result.summary["model"][0].as_py() == "fusion[bank_size=200,input_shape=64x32,input_size=64]"


@pytest.mark.parametrize("copy_count", [1, 3])
def test_fusion_fits_on_copies_of_one_image(copy_count):
    from fairad.detectors.fusion import Fusion

    image = np.random.default_rng(0).random((1, 64, 64, 3), np.float32)
    detector = Fusion(input_size=64)
    detector.fit(image.repeat(copy_count, axis=0), 0)
    (fit_image_score, inverted_image_score), _ = detector.score(np.concatenate([image, 1 - image]))
    assert fit_image_score < 1e-3 * inverted_image_score < np.inf


def test_gate_warns_about_defects_lost_in_downscaling(baseline_result):
    """The autoencoder's input is half the size of these images; PatchCore's is the full size."""
    warning = get_visibility_warning(baseline_result)
    assert warning["scope"] == baseline_result.run_ids[1]
    assert "shrunk 2.0 times" in warning["detail"]
