"""Build the table that `predict` returns, and write its heatmap, map and defect files."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import fields
from functools import cached_property
from typing import Any

import pyarrow as pa

from fairad.data.heatmaps import compute_heatmap_range, overlay_heatmap, save_heatmap
from fairad.data.images import create_preview
from fairad.data.map_files import write_map
from fairad.deploy.defects import Defect
from fairad.deploy.inputs import InputImage, build_output_names
from fairad.deploy.prediction import Prediction
from fairad.pipeline.stored_model import StoredModel
from fairad.runtime.arguments import PathLike, validate_output_directory
from fairad.runtime.output_files import OutputFile, StagedDirectories
from fairad_schemas.arrays import Array
from fairad_schemas.errors import InputError
from fairad_warehouse.files import translate_write_errors
from fairad_warehouse.tabular import format_csv, format_json

MANUAL_THRESHOLD_SOURCE = "chosen by hand"

_CALIBRATED_THRESHOLD_SOURCE = "good images"
_MAX_HEATMAP_SIZE = 1024
_DEFECT_COLUMNS = {field.name: pa.int64() if field.type is int else pa.float64() for field in fields(Defect)}
_PREDICTION_COLUMNS = {
    "image": pa.string(),
    "score": pa.float64(),
    "threshold": pa.float64(),
    "verdict": pa.string(),
    "heatmap": pa.string(),
    "threshold_source": pa.string(),
}


class PredictionWriter:
    """Writes one prediction for each of `images`, in order. The other arguments are those of `Predictor.predict`."""

    def __init__(
        self,
        model: StoredModel,
        images: Sequence[InputImage],
        heatmaps: PathLike | None,
        defects: PathLike | bool,
        maps: PathLike | None,
    ) -> None:
        self._model = model
        self._output_names = build_output_names(images)
        self._heatmap_directory = None if heatmaps is None else validate_output_directory(heatmaps, "--heatmaps")
        self._map_directory = None if maps is None else validate_output_directory(maps, "--maps")
        self._defect_file: OutputFile | None = None
        if isinstance(defects, str | os.PathLike):
            self._defect_file = OutputFile(defects, "--defects", (".csv", ".json"))

        self._columns = dict(_PREDICTION_COLUMNS)
        if defects:
            self._columns["defects"] = pa.list_(pa.struct(_DEFECT_COLUMNS))
        if maps:
            self._columns["map"] = pa.string()
        self._columns["invalid_cause"] = pa.string()

    def write_predictions(self, predictions: Iterable[tuple[Prediction, Array]]) -> pa.Table:
        """Return the table of `predictions`, which come with their images. After an error, no new file remains."""
        with StagedDirectories() as staging:
            staging.stage_directories([path for path in (self._heatmap_directory, self._map_directory) if path])
            rows = [
                self._write_prediction(prediction, pixels, output_name, staging)
                for (prediction, pixels), output_name in zip(predictions, self._output_names, strict=True)
            ]
            if self._defect_file:
                text = _format_defects(rows, is_json=self._defect_file.path.suffix.casefold() == ".json")
                self._defect_file.write_text(text, staging)
        return pa.Table.from_pylist(rows, pa.schema(self._columns))

    def _write_prediction(
        self, prediction: Prediction, pixels: Array, output_name: str, staging: StagedDirectories
    ) -> dict[str, Any]:
        is_manual_threshold = self._model.threshold.rule == "by_hand"
        row: dict[str, Any] = {
            "image": prediction.image,
            "score": prediction.score,
            "threshold": prediction.threshold,
            "verdict": prediction.verdict,
            "invalid_cause": prediction.invalid_cause,
            "threshold_source": MANUAL_THRESHOLD_SOURCE if is_manual_threshold else _CALIBRATED_THRESHOLD_SOURCE,
        }
        if "defects" in self._columns:
            row["defects"] = [vars(defect) for defect in prediction.defects]
        if self._heatmap_directory:
            heatmap_file = self._heatmap_directory / f"{output_name}.png"
            preview = create_preview(pixels, _MAX_HEATMAP_SIZE)
            anomaly_map = _require_map(prediction, "--heatmaps")
            save_heatmap(
                staging.get_staged_path(heatmap_file), overlay_heatmap(preview, anomaly_map, self._heatmap_range)
            )
            row["heatmap"] = str(heatmap_file)
        if self._map_directory:
            map_file = self._map_directory / f"{output_name}.tiff"
            with translate_write_errors(map_file):
                write_map(staging.get_staged_path(map_file), _require_map(prediction, "--maps"))
            row["map"] = str(map_file)
        return row

    @cached_property
    def _heatmap_range(self) -> Any:
        run = self._model.run
        context = run.require_metadata().context
        if "heat_scale" in context:
            return context["heat_scale"]
        return compute_heatmap_range(run.read_table("pixel_scores"))


def _require_map(prediction: Prediction, option: str) -> Array:
    if prediction.map is None:
        raise InputError(f"{option}: this detector returns no anomaly maps.")
    return prediction.map


def _format_defects(prediction_rows: list[dict[str, Any]], is_json: bool) -> str:
    defect_rows = [{"image": row["image"], **defect} for row in prediction_rows for defect in row["defects"]]
    table = pa.Table.from_pylist(defect_rows, pa.schema({"image": pa.string(), **_DEFECT_COLUMNS}))
    return format_json({"defects": table}) if is_json else format_csv(table)
