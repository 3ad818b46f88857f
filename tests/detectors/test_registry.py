"""Each model of a command receives the settings of its own section."""

from pathlib import Path

import pytest

import fairad
from fairad.detectors.selection import DetectorSelection
from fairad.pipeline.request import DataRequest
from fairad.runtime.devices import Devices


def resolve_specs(models, **options):
    selection = DetectorSelection(models)
    _, values = DataRequest("data", **options).resolve_settings(selection.get_config_sections(), ignored_sections=())
    return selection.resolve_specs(values, Devices("cpu", "cpu"))


def test_selection_accepts_model_labels_and_deduplicates():
    labels = ["patchcore[input_size=64]", 'patchcore[input_size=64,layers=["layer1","layer2"],neighbours=3]']
    models = ["patchcore", "patchcore[layers=layer1,layer2, neighbours=3]", *labels]
    specs = resolve_specs(models, settings=["input_size=64"])
    assert [spec.label for spec in specs] == labels


def test_builtin_and_anomalib_patchcore_have_separate_sections():
    settings = ["patchcore.neighbours=3", "anomalib:patchcore.backbone=resnet18"]
    specs = resolve_specs(["patchcore", "anomalib:patchcore"], settings=settings)
    assert [spec.label for spec in specs] == ["patchcore[neighbours=3]", "anomalib:patchcore[backbone=resnet18]"]


def test_ambiguous_class_name_requires_full_section_name():
    Path("package").mkdir()
    Path("package/other.py").write_text("import toy_detectors\nclass MeanImage(toy_detectors.MeanImage): pass\n")
    models = ["toy_detectors:MeanImage", "package.other:MeanImage"]
    with pytest.raises(fairad.InputError, match=r"meanimage\.blur is ambiguous"):
        resolve_specs(models, settings=["meanimage.blur=2"])
    specs = resolve_specs(models, settings=["package.other:MeanImage.blur=2"])
    assert [spec.changed_settings for spec in specs] == [{}, {"blur": 2}]


def test_only_path_settings_are_relative_to_config_file():
    Path("config").mkdir()
    Path("config/settings.toml").write_text('[configurable]\nclass_weights = "balanced"\ntable = "table.csv"\n')
    (spec,) = resolve_specs(["toy_detectors:Configurable"], config="config/settings.toml")
    assert spec.changed_settings == {"class_weights": "balanced", "table": "config/table.csv"}
