"""Plots and thumbnails as data URLs. Embedded as images, they cannot run scripts or make requests."""

import base64
import io
import warnings
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass

import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from fairad_schemas.arrays import Floats

COLOR_PALETTE = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
"""Okabe and Ito's palette for color vision deficiency, without its yellow, which is faint on white."""
GRAY = "#8a94a0"
FOREGROUND_COLOR = "#1c232b"
PLOT_WIDTH = 4.6
SQUARE_FIGURE_SIZE = (PLOT_WIDTH, 4.2)

_COMMON_RC_PARAMS = {
    "text.parse_math": False,  # a `$` in a model or class name is literal
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
}
_RC_PARAMS = {
    "svg.fonttype": "none",
    "svg.hashsalt": "fairad",
    "font.size": 9.5,
    "lines.linewidth": 1.7,
    "lines.markersize": 4,
    "axes.edgecolor": GRAY,
    "xtick.color": "#49525c",
    "ytick.color": "#49525c",
}
_BOTTOM_MARGIN = 0.5  # in inches, as are the next two
_RIGHT_MARGIN = 0.2
_TOP_MARGIN = 0.1
_MAX_LABEL_LENGTH = 22
_TARGET_TICK_COUNT = 25
_MAX_ANNOTATED_CLASS_COUNT = 12
_MIN_ANNOTATED_FRACTION = 0.005
_DARK_CELL_FRACTION = 0.55


@dataclass
class Plot:
    caption: str
    axes: Axes
    url: str = ""


@dataclass(frozen=True)
class Thumbnail:
    """An image in a gallery. If `url` is empty, only the caption is shown."""

    url: str
    caption: str
    is_misclassified: bool = False


def get_palette_color(index: int) -> str:
    return COLOR_PALETTE[index % len(COLOR_PALETTE)]


def truncate_label(name: str) -> str:
    """Remove unprintable characters, and shorten the name to fit an axis or a legend."""
    label = "".join(filter(str.isprintable, name))
    return label if len(label) <= _MAX_LABEL_LENGTH else f"{label[: _MAX_LABEL_LENGTH - 1]}…"


def encode_data_url(content: bytes, mime_subtype: str = "jpeg") -> str:
    return f"data:image/{mime_subtype};base64,{base64.b64encode(content).decode()}"


def use_plot_style(rc_params: Mapping[str, object]) -> AbstractContextManager[None]:
    """Start from the defaults, since the user's settings may include `text.usetex`, which passes names to LaTeX."""
    return matplotlib.style.context(["default", {**_COMMON_RC_PARAMS, **rc_params}])


@contextmanager
def create_plot(
    caption: str,
    x_label: str = "",
    y_label: str = "",
    figure_size: tuple[float, float] = (PLOT_WIDTH, 3.8),
    left_margin: float | None = None,
) -> Iterator[Plot]:
    """Yield a plot to draw on, and set its `url` when the block exits.

    Without `left_margin`, in inches, the margins fit the labels, which takes twice as long as drawing the plot.
    """
    with use_plot_style(_RC_PARAMS), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # the browser renders the text with its own fonts
        figure = Figure(figure_size, layout="constrained" if left_margin is None else None)
        if left_margin is not None:
            width, height = figure_size
            figure.subplots_adjust(
                left_margin / width, _BOTTOM_MARGIN / height, 1 - _RIGHT_MARGIN / width, 1 - _TOP_MARGIN / height
            )
        plot = Plot(caption, figure.add_subplot(xlabel=x_label, ylabel=y_label))
        yield plot
        buffer = io.BytesIO()
        figure.savefig(buffer, format="svg", metadata={"Date": None, "Creator": None})
        plot.url = encode_data_url(buffer.getvalue(), "svg+xml")


def draw_threshold_line(axes: Axes, x: float) -> None:
    axes.axvline(x, color=FOREGROUND_COLOR, linestyle="--", linewidth=1)


def draw_diagonal(axes: Axes) -> None:
    axes.plot([0, 1], [0, 1], color=GRAY, linewidth=0.7)


def plot_matrix(caption: str, fractions: Floats, class_names: list[str], x_label: str, y_label: str) -> Plot:
    """Plot a class-by-class matrix whose rows sum to 1."""
    with create_plot(caption, x_label, y_label, SQUARE_FIGURE_SIZE) as plot:
        plot.axes.imshow(fractions, cmap="Blues", vmin=0, vmax=1, interpolation="none")
        step = max(len(class_names) // _TARGET_TICK_COUNT, 1)
        ticks = range(0, len(class_names), step)
        labels = [truncate_label(name) for name in class_names[::step]]
        plot.axes.set_xticks(ticks, labels, rotation=45, ha="right", rotation_mode="anchor")
        plot.axes.set_yticks(ticks, labels)
        if len(class_names) <= _MAX_ANNOTATED_CLASS_COUNT:
            _annotate_matrix(plot.axes, fractions)
    return plot


def _annotate_matrix(axes: Axes, fractions: Floats) -> None:
    for (row, column), fraction in np.ndenumerate(fractions):
        text = f"{100 * fraction:.0f}" if fraction >= _MIN_ANNOTATED_FRACTION else ""
        color = "white" if fraction > _DARK_CELL_FRACTION else FOREGROUND_COLOR
        axes.text(column, row, text, ha="center", va="center", color=color, fontsize=8)
