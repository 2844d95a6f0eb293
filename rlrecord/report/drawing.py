"""Panels as a picture."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from rlrecord.common.text import safe
from rlrecord.report.panels import Panel, Series

_STYLE: Any = {
    # Names from a dataset are text, whatever dollar signs they hold.
    "text.parse_math": False,
    "text.usetex": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "legend.edgecolor": "none",
}
_LONGEST_LABEL = 40
_MOST_MARKERS = 30
#: More bands than this hide each other.
_MOST_BANDS = 4


def draw(panels: Sequence[Panel], path: Path, file_format: str) -> None:
    """Save the panels as a grid in one picture, with a color for each policy and a line style for each phase."""
    columns = min(len(panels), 2 if len(panels) == 4 else 3)
    rows = math.ceil(len(panels) / columns)
    policies = list(dict.fromkeys(series.policy_id for panel in panels for series in panel.series))
    colors = dict(zip(policies, _colors(len(policies)), strict=True))
    with matplotlib.rc_context(_STYLE):
        figure = Figure(figsize=(5.2 * columns, 3.8 * rows), layout="constrained")
        for number, panel in enumerate(panels, 1):
            axes = figure.add_subplot(rows, columns, number)
            artist = {"curve": _curve, "bars": _bars, "histogram": _histogram}[panel.kind]
            handles = [artist(axes, panel, series, colors[series.policy_id]) for series in panel.series]
            labels = [f"{_label(series.policy_id)}, {series.phase}" for series in panel.series]
            # With handles given, a label that begins with an underscore is shown too.
            axes.legend(handles, labels, fontsize="small", ncols=math.ceil(len(labels) / 8))
            axes.set(xlabel=panel.x_label, ylabel=panel.y_label)
            axes.set_title(_label(panel.name), loc="left", fontweight="bold")
            axes.grid(axis="y", alpha=0.3)
            if panel.kind != "histogram":
                axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True, min_n_ticks=1, steps=[1, 2, 5, 10]))
            if panel.kind != "curve":
                axes.yaxis.set_major_formatter(PercentFormatter(1))
                axes.set_ylim(0, 1.2 * axes.get_ylim()[1])
        figure.savefig(path, format=file_format, dpi=130)


def _colors(count: int) -> list[str]:
    """A color for each policy: matplotlib's default ten, or else a colormap, as those ten would repeat."""
    if count <= 10:
        return [f"C{number}" for number in range(count)]
    return [to_hex(matplotlib.colormaps["turbo"]((number + 0.5) / count)) for number in range(count)]


def _curve(axes: Any, panel: Panel, series: Series, color: str) -> Any:
    """The mean as a line. Of a policy's phases, only the main one gets a band for its percentiles."""
    is_main = series.phase == "train" or all(other.phase == "eval" for other in panel.series)
    if is_main and len({other.policy_id for other in panel.series}) <= _MOST_BANDS:
        axes.fill_between(series.x, series.low, series.high, color=color, alpha=0.13, linewidth=0)
    marker = "o" if len(series.x) <= _MOST_MARKERS else None
    return axes.plot(series.x, series.y, color=color, linestyle=_dashes(series), marker=marker, markersize=3)[0]


def _bars(axes: Any, panel: Panel, series: Series, color: str) -> Any:
    width = 0.8 / len(panel.series)
    shift = ([other.phase for other in panel.series].index(series.phase) + 0.5) * width - 0.4
    return axes.bar(series.x + shift, series.y, width, color=color, alpha=1 if series.phase == "train" else 0.45)


def _histogram(axes: Any, panel: Panel, series: Series, color: str) -> Any:
    return axes.stairs(series.y, series.x, color=color, linestyle=_dashes(series), linewidth=1.5)


def _dashes(series: Series) -> str:
    return "solid" if series.phase == "train" else "dashed"


def _label(name: Any) -> str:
    text = safe(name)
    return text if len(text) <= _LONGEST_LABEL else f"{text[: _LONGEST_LABEL - 1]}…"
