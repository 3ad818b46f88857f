"""Print the result of `predict`."""

import pyarrow as pa

from fairad.deploy.prediction_writer import MANUAL_THRESHOLD_SOURCE
from fairad_cli.output.terminal import print_arrow_table


def print_predictions(predictions: pa.Table, output_format: str, has_heatmaps: bool) -> None:
    """Only JSON can hold the nested list of defects; the other formats show its length."""
    if "defects" in predictions.column_names and output_format != "json":
        defect_counts = pa.array([len(defects) for defects in predictions["defects"]], pa.int64())
        predictions = predictions.set_column(predictions.column_names.index("defects"), "defects", defect_counts)
    if output_format == "table" and "heatmap" in predictions.column_names:
        predictions = _drop_uninformative_columns(predictions, has_heatmaps)
    print_arrow_table(predictions, output_format)


def _drop_uninformative_columns(predictions: pa.Table, has_heatmaps: bool) -> pa.Table:
    if not has_heatmaps:
        predictions = predictions.drop_columns("heatmap")
    if MANUAL_THRESHOLD_SOURCE not in predictions["threshold_source"].to_pylist():
        predictions = predictions.drop_columns("threshold_source")
    if predictions["invalid_cause"].null_count == len(predictions):
        predictions = predictions.drop_columns("invalid_cause")
    return predictions
