"""Panels as a picture."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

import matplotlib
from matplotlib.axes import Axes
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from matplotlib.legend import Legend
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator, PercentFormatter

from rlrecord.common.text import safe
from rlrecord.report.panels import Panel, Series
from rlrecord.report.recordings import Recording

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
_MOST_BOLD_LINES = 10
#: More colors than this cannot be told apart, so runs are numbered as well.
_MOST_COLORS = 10


class _Look(NamedTuple):
    color: str
    marker: Any = "o"


def draw(panels: Sequence[Panel], runs: Mapping[Recording, str], path: Path, file_format: str) -> None:
    """Save the panels as a grid in one picture, with a line style for each phase.

    Each policy has a color. With several runs each run has one instead, and each policy a marker, so that the
    legend grows with the runs plus the policies and not with their product.

    Args:
        runs: The recordings in their order, each with a text that tells it from the others.
    """
    columns = min(len(panels), 2 if len(panels) == 4 else 3)
    rows = math.ceil(len(panels) / columns)
    all_series = [series for panel in panels for series in panel.series]
    policies = list(dict.fromkeys(series.policy_id for series in all_series))
    by_run = len(runs) > 1
    colors: dict[Any, str] = _colors(list(runs) if by_run else policies)
    markers = dict(zip(policies, _markers(), strict=False))
    with matplotlib.rc_context(_STYLE):
        figure = Figure(figsize=(5.2 * columns, 3.8 * rows), layout="constrained")
        for number, panel in enumerate(panels, 1):
            axes = figure.add_subplot(rows, columns, number)
            artist = {"curve": _curve, "bars": _bars, "histogram": _histogram}[panel.kind]
            looks = (
                _Look(colors[series.recording], markers[series.policy_id])
                if by_run
                else _Look(colors[series.policy_id])
                for series in panel.series
            )
            handles = [artist(axes, panel, series, look) for series, look in zip(panel.series, looks, strict=True)]
            if panel.kind == "curve" and len(runs) > _MOST_COLORS:
                _number_curves(axes, panel, list(runs), colors)
            title = _label(panel.name)
            if not by_run:
                labels = [f"{_label(series.policy_id)}, {series.phase}" for series in panel.series]
                _add_legend(axes, handles, labels, ncols=math.ceil(len(labels) / 8))
            elif panel.kind != "curve" and len(policies) > 1:
                title += f" of {_label(panel.series[0].policy_id)}"
            axes.set(xlabel=panel.x_label, ylabel=panel.y_label)
            axes.set_title(title, loc="left", fontweight="bold")
            axes.grid(axis="y", alpha=0.3)
            if panel.kind != "histogram":
                axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True, min_n_ticks=1, steps=[1, 2, 5, 10]))
            if panel.kind != "curve":
                axes.yaxis.set_major_formatter(PercentFormatter(1))
                axes.set_ylim(0, 1.2 * axes.get_ylim()[1])
        if by_run:
            _add_legend_below(figure, _legend_of_runs(all_series, runs, colors, markers))
        figure.savefig(path, format=file_format, dpi=130)


def _legend_of_runs(
    all_series: Sequence[Series],
    runs: Mapping[Recording, str],
    colors: Mapping[Recording, str],
    markers: Mapping[Any, Any],
) -> list[tuple[Line2D, str]]:
    """An entry for each run's color, and for each policy's marker and each phase's line where they vary."""
    entries = []
    for number, (run, settings) in enumerate(runs.items(), 1):
        # Generated ids may differ only at either end.
        label = _label(str(run), keep_end=True) + (f" ({_label(settings)})" if settings else "")
        label = f"{number}: {label}" if len(runs) > _MOST_COLORS else label
        entries.append((Line2D([], [], color=colors[run], linewidth=3), label))
    for policy_id, marker in markers.items() if len(markers) > 1 else ():
        entries.append((Line2D([], [], color="gray", linestyle="none", marker=marker), f"policy {_label(policy_id)}"))
    dashes = {series.phase: _dashes(series) for series in all_series}
    for phase, style in dashes.items() if "eval" in dashes else ():
        entries.append((Line2D([], [], color="gray", linestyle=style), phase))
    return entries


def _add_legend_below(figure: Figure, entries: Sequence[tuple[Line2D, str]]) -> None:
    """One legend for all panels, in as many columns as fit. The figure grows, so the panels keep their size."""
    handles, labels = zip(*entries, strict=True)
    width, height = figure.get_size_inches()
    one_column = _add_legend(figure, handles, labels)
    entry_width = one_column.get_window_extent().width / figure.dpi + 0.2
    one_column.remove()
    columns = max(1, int(width / entry_width))
    legend = _add_legend(figure, handles, labels, loc="outside lower center", ncols=columns)
    figure.set_size_inches(max(width, entry_width), height + legend.get_window_extent().height / figure.dpi)


def _add_legend(parent: Axes | Figure, handles: Sequence[Any], labels: Sequence[str], **layout: Any) -> Legend:
    """The labels are set afterwards, since matplotlib before 3.10 drops one that begins with an underscore."""
    legend = parent.legend(handles, [""] * len(labels), fontsize="small", **layout)
    for text, label in zip(legend.get_texts(), labels, strict=True):
        text.set_text(label)
    return legend


def _colors(keys: Sequence[Any]) -> dict[Any, str]:
    """A color for each key: matplotlib's default ten, or else a colormap, as those ten would repeat."""
    if len(keys) <= _MOST_COLORS:
        return {key: f"C{number}" for number, key in enumerate(keys)}
    return {key: to_hex(matplotlib.colormaps["turbo"]((number + 0.5) / len(keys))) for number, key in enumerate(keys)}


def _markers() -> Iterator[Any]:
    """No end of different markers: the common shapes, then asterisks with more and more arms."""
    yield from "os^Dv*PX<>"
    yield from ((arms, 2, 0) for arms in itertools.count(3))


def _curve(axes: Any, panel: Panel, series: Series, look: _Look) -> Any:
    """The mean as a line. Of a policy's phases, only the main one gets a band for its percentiles."""
    lines = {(other.recording, other.policy_id) for other in panel.series}
    if _is_main(panel, series) and len(lines) <= _MOST_BANDS:
        axes.fill_between(series.x, series.low, series.high, color=look.color, alpha=0.13, linewidth=0)
    run_count, policy_count = (len(set(ids)) for ids in zip(*lines, strict=True))
    is_crowded = len(lines) > _MOST_BOLD_LINES
    # Markers tell the policies of several runs apart, and are all that shows of a single point.
    marks_policy = look.marker != "o" or (run_count > 1 and policy_count > 1)
    has_markers = marks_policy or len(series.x) <= (1 if is_crowded else _MOST_MARKERS)
    return axes.plot(
        series.x,
        series.y,
        color=look.color,
        linestyle=_dashes(series),
        linewidth=0.9 if is_crowded else 1.5,
        marker=look.marker if has_markers else None,
        markersize=4 if marks_policy else 3,
        markevery=math.ceil(len(series.x) / 8) if marks_policy else 1,
    )[0]


def _number_curves(axes: Any, panel: Panel, runs: list[Recording], colors: Mapping[Recording, str]) -> None:
    """Put each run's number on its main curves, each run further along, so that curves that meet keep theirs apart."""
    for series in panel.series:
        if _is_main(panel, series):
            place = runs.index(series.recording)
            point = int(len(series.x) * (0.2 + 0.8 * place / len(runs)))
            box = {"boxstyle": "round,pad=0.15", "facecolor": "white", "edgecolor": colors[series.recording]}
            axes.text(series.x[point], series.y[point], str(place + 1), size=6, ha="center", va="center", bbox=box)


def _is_main(panel: Panel, series: Series) -> bool:
    return series.phase == "train" or all(other.phase == "eval" for other in panel.series)


def _bars(axes: Any, panel: Panel, series: Series, look: _Look) -> Any:
    width = 0.8 / len(panel.series)
    place = [(other.recording, other.phase) for other in panel.series].index((series.recording, series.phase))
    shift = (place + 0.5) * width - 0.4
    return axes.bar(series.x + shift, series.y, width, color=look.color, alpha=1 if series.phase == "train" else 0.45)


def _histogram(axes: Any, panel: Panel, series: Series, look: _Look) -> Any:
    return axes.stairs(series.y, series.x, color=look.color, linestyle=_dashes(series), linewidth=1.5)


def _dashes(series: Series) -> Literal["solid", "dashed"]:
    return "solid" if series.phase == "train" else "dashed"


def _label(name: Any, *, keep_end: bool = False) -> str:
    text = safe(name)
    if len(text) <= _LONGEST_LABEL:
        return text
    end = _LONGEST_LABEL // 2 if keep_end else 0
    return f"{text[: _LONGEST_LABEL - end - 1]}…{text[len(text) - end :]}"
