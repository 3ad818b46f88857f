"""`examples/predict.cpp` compiles with the command in its header, and gives the verdicts of `fairad.predict`."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import cv2
import numpy as np
import pytest
from PIL import ExifTags, Image

import fairad
from helpers import copy_with_hard_links, save_image
from toy_detectors import Exportable

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif("ONNXRUNTIME_ROOT" not in os.environ, reason="ONNXRUNTIME_ROOT is not set; see .ci/run"),
    pytest.mark.filterwarnings("ignore::fairad.FairadWarning"),
]

SOURCE_FILE = Path(__file__).parents[2] / "examples/predict.cpp"


@pytest.fixture(scope="session")
def executable(shared_cache):
    def compile_example(directory):
        command = re.search(r"g\+\+.*?-lonnxruntime", SOURCE_FILE.read_text(), re.DOTALL)[0].replace("\n//", "")
        shutil.copy(SOURCE_FILE, directory)
        subprocess.run(f"{command} -Wall -Wextra -Werror", shell=True, cwd=directory, check=True)
        return directory / "predict"

    return shared_cache("cpp-example", compile_example)


def run_example(executable, directory, *files):
    return subprocess.run([executable, directory / "model.onnx", *files], capture_output=True, text=True)


@pytest.mark.parametrize("is_16_bit", [False, True], ids=["8-bit color", "16-bit gray"])
def test_example_matches_predict(executable, is_16_bit, washer_dataset, tmp_path):
    dataset = copy_with_hard_links(washer_dataset, tmp_path / "washer")
    if is_16_bit:
        for file in dataset.glob("t*/*/*.png"):
            save_image(file, cv2.imread(file, cv2.IMREAD_GRAYSCALE).astype(np.uint16) * 16)
    assert fairad.fit(dataset / "train/good", name="washer", model=Exportable(), unlinked=True).ok
    normal_image = Image.open(dataset / "train/good/000.png")
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    files = [
        *sorted(dataset.glob("test/*/*.png")),
        save_image(tmp_path / "black.png", np.zeros_like(normal_image)),
        save_image(tmp_path / "rotated.png", normal_image, exif=exif),
    ]
    if not is_16_bit:
        files.append(save_image(tmp_path / "gray.png", normal_image.convert("L")))
        files.append(save_image(tmp_path / "rotated.jpg", normal_image, exif=exif))
    expected = fairad.predict("washer", files).to_pydict()  # from the detector, not from the file
    assert set(expected["verdict"]) == {"normal", "anomalous", "invalid"}

    for is_portable in (False, True):
        directory = fairad.export("washer", out=f"export-{is_portable}", portable=is_portable)
        result = run_example(executable, directory, *files)
        assert result.returncode == 1, result.stderr
        verdicts, scores, _ = zip(*(line.split("\t") for line in result.stdout.splitlines()), strict=True)
        assert list(verdicts) == expected["verdict"]
        assert list(map(float, scores)) == pytest.approx(expected["score"], abs=1e-5)
        assert "name: washer\nversion: 1\n" in result.stderr
        assert f"threshold: {expected['threshold'][0]!r}\n" in result.stderr
        assert run_example(executable, directory, files[verdicts.index("normal")]).returncode == 0


def test_example_gives_no_verdict_on_unsupported_image(executable, washer_dataset, tmp_path):
    (run_id,) = fairad.run(washer_dataset, models=Exportable(), image_only=True).run_ids
    directory = fairad.export(run_id, out="export", portable=True)
    messages_by_file = {
        tmp_path / "missing.png": "is not a readable image",
        save_image(tmp_path / "16-bit.png", np.ones((64, 64), np.uint16)): "bit_depth=8",
        save_image(tmp_path / "wide.png", np.ones((32, 128), np.uint8)): "invalid dimensions",
    }
    for file, message in messages_by_file.items():
        result = run_example(executable, directory, file)
        assert (result.returncode, result.stdout) == (2, "")
        assert message in result.stderr
