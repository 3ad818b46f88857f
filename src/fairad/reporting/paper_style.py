"""The size, fonts and file formats of figures for papers."""

import io
import textwrap
import warnings
from collections.abc import Sequence
from contextlib import AbstractContextManager

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from fairad.reporting.figures import use_plot_style
from fairad_schemas.errors import RunError
from fairad_warehouse.tabular import format_cell

COLUMN_WIDTH = 3.25
"""In inches: one column of CVPR, ICML and IEEE papers."""
PAGE_WIDTH = 6.75
_METADATA_BY_FORMAT = {"pdf": {"CreationDate": None}, "png": {}}  # without a date, the bytes are reproducible
FILE_FORMATS = tuple(_METADATA_BY_FORMAT)

_RC_PARAMS = {
    "pdf.fonttype": 42,  # TrueType: publishers reject the default, Type 3
    "savefig.dpi": 300,
    "font.size": 8,
    "legend.fontsize": 7,
    "legend.handlelength": 2.8,
    "xtick.labelsize": 7,
    "ytick.labelsize": 7,
    "axes.linewidth": 0.6,
    "lines.linewidth": 1.2,
    "lines.markersize": 3.5,
}
_PLOT_HEIGHT = 2.1
_LEGEND_LINE_HEIGHT = 0.15
_LEGEND_LINE_LENGTH = 40


def use_paper_style() -> AbstractContextManager[None]:
    return use_plot_style(_RC_PARAMS)


def create_column_axes(x_label: str, y_label: str) -> tuple[Figure, Axes]:
    figure = Figure((COLUMN_WIDTH, _PLOT_HEIGHT), layout="constrained")
    axes = figure.add_subplot(xlabel=x_label, ylabel=format_cell(y_label))
    axes.grid(color="0.92", linewidth=0.5)
    axes.set_axisbelow(True)
    return figure, axes


def add_legend(figure: Figure, lines: Sequence[Line2D], labels: Sequence[str]) -> None:
    """Add the legend below the plot, where it covers no curve, and increase the figure's height by its own."""
    wrapped_labels = [wrap_label(label, _LEGEND_LINE_LENGTH) for label in labels]
    line_count = sum(label.count("\n") + 1 for label in wrapped_labels)
    figure.set_figheight(_PLOT_HEIGHT + _LEGEND_LINE_HEIGHT * line_count)
    figure.legend(lines, wrapped_labels, loc="outside lower center", borderpad=0, labelspacing=0.3)


def wrap_label(label: str, line_length: int) -> str:
    """Wrap rather than truncate, since two labels may differ only at their ends."""
    return textwrap.fill(format_cell(label), line_length)


def encode_figure(figure: Figure) -> dict[str, bytes]:
    """Return the file content by format. Raise `RunError` if a character would be drawn as an empty box."""
    contents = {}
    for file_format, metadata in _METADATA_BY_FORMAT.items():
        buffer = io.BytesIO()
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "Glyph")
            try:
                figure.savefig(buffer, format=file_format, metadata=metadata)
            except UserWarning as error:
                raise RunError(
                    f"a name has a character that the font lacks; replace it with --rename. {error}"
                ) from error
        contents[file_format] = buffer.getvalue()
    return contents
