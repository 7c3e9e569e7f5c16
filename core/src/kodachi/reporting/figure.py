"""Styled Matplotlib figures, with no global state and no markup parsing of user text."""

import io
import os
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

lazy import matplotlib
lazy from matplotlib.axes import Axes
lazy from matplotlib.figure import Figure

from kodachi.runtime import write_atomically
from kodachi.text import escape_control_characters

ACCENT_COLOR, CONTRAST_COLOR, MUTED_COLOR = "#1f6f54", "#d9822b", "#8a9490"
_COLOR_CYCLE = [
    ACCENT_COLOR,
    CONTRAST_COLOR,
    "#3a6ea5",
    "#b5446e",
    "#7a5ea8",
    "#8c6d31",
    "#4aa8b5",
    "#555555",
]
WIDTH_INCHES, HEIGHT_INCHES = 4.6, 3.4
_MAX_LABEL_LENGTH = 32
_RC_PARAMS: dict[Any, Any] = {
    "axes.edgecolor": MUTED_COLOR,
    "axes.spines.right": False,
    "axes.spines.top": False,
    "figure.constrained_layout.use": True,
    "font.size": 9.5,
    "legend.fontsize": 8.5,
    "legend.frameon": False,
    "legend.title_fontsize": 8.5,
    "svg.fonttype": "none",  # keep text as text, so the browser picks a font with its glyphs
    "svg.hashsalt": "kodachi",
    "text.parse_math": False,
}


class Plot:
    """A chart that notebooks display as SVG.

    Args:
        figure: The underlying Matplotlib figure.

    Examples:
        >>> kd.plots.roc([0, 1], [0.2, 0.9]).svg[:4]
        '<svg'
    """

    # Not an attrs class: evaluating the field's annotation would import Matplotlib eagerly.
    def __init__(self, figure: Figure) -> None:
        self.figure = figure

    @property
    def svg(self) -> str:
        """The chart as an `<svg>` element."""
        buffer = io.StringIO()
        with _apply_style():
            empty_metadata = dict.fromkeys(("Creator", "Date", "Format", "Type"))
            self.figure.savefig(buffer, format="svg", metadata=empty_metadata)
        return buffer.getvalue()[buffer.getvalue().index("<svg") :]

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the chart to a file, atomically.

        Args:
            path: The output path. Its suffix selects the format, such as .svg, .png or .pdf.
        """
        with _apply_style(), write_atomically(path) as temporary_path:
            self.figure.savefig(temporary_path, format=Path(path).suffix[1:] or "svg", dpi=200)

    def _repr_svg_(self) -> str:
        return self.svg


@contextmanager
def create_plot(
    title: str, x_label: str = "", y_label: str = "", height: float = HEIGHT_INCHES
) -> Iterator[tuple[Plot, Axes]]:
    """Yield a new plot and its axes, with the style active. `height` is in inches."""
    with _apply_style():
        figure = Figure(figsize=(WIDTH_INCHES, height))
        axes = figure.subplots()
        figure.suptitle(
            escape_control_characters(title), x=0.01, ha="left", fontweight="bold", fontsize=11
        )
        axes.set(
            xlabel=escape_control_characters(x_label), ylabel=escape_control_characters(y_label)
        )
        axes.set_prop_cycle(color=_COLOR_CYCLE)
        yield Plot(figure), axes


def set_row_labels(axes: Axes, names: Iterable[object]) -> range:
    """Label one row per name, from the top, and return the rows' coordinates."""
    labels = [format_label(name) for name in names]
    axes.set_yticks(range(len(labels)), labels)
    axes.set_ylim(len(labels) - 0.4, -0.6)
    axes.locator_params(axis="x", nbins=4)
    # Long names narrow the axes, and a centered label would then cross the figure's right edge.
    axes.set_xlabel(axes.get_xlabel(), loc="right")
    return range(len(labels))


def format_label(text: object, max_length: int = _MAX_LABEL_LENGTH) -> str:
    """Escape `text` and elide its middle, keeping the end, where grid candidates' names differ."""
    escaped, half_length = escape_control_characters(str(text)), max_length // 2
    return (
        escaped
        if len(escaped) <= max_length
        else f"{escaped[: half_length - 1]}…{escaped[-half_length:]}"
    )


def add_legend(plot: Plot, names: Sequence[object], title: str | None = None) -> None:
    """Label the first `len(names)` lines. Matplotlib's own labels drop names starting with `_`."""
    figure, (axes,) = plot.figure, plot.figure.axes
    entries = axes.lines[: len(names)], [format_label(name) for name in names]
    if len(names) <= 2:
        axes.legend(*entries, title=title)
        return
    # With more lines, a legend inside the axes would overlap them.
    figure.legend(*entries, title=title, loc="outside lower center", ncols=2)
    figure.set_figheight(figure.get_figheight() + 0.1 * len(names))


@contextmanager
def _apply_style() -> Iterator[None]:
    with matplotlib.rc_context(_RC_PARAMS), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        yield
