"""The numbers behind each panel of a plot."""

import functools
import itertools
import math
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from rlrecord.common.arrays import Array
from rlrecord.common.text import show
from rlrecord.common.trees import tree_leaves
from rlrecord.dataset.dataset import Dataset, scan_of
from rlrecord.dataset.runs import differing_settings, facts_of, listed
from rlrecord.dataset.trajectories.index import index_trajectories
from rlrecord.dataset.trajectories.summary import FINAL_INFO, LAST_INFO
from rlrecord.errors import QueryError, RLRecordWarning
from rlrecord.report.recordings import Recording, Recordings

_MOST_POINTS = 100
_BINS = 40
_MOST_BARS = 64
_MOST_COMPONENTS = 12
_MOST_SETTINGS = 2


class Series(NamedTuple):
    """A recording's policy in one phase. A curve's `y` is the mean, `low` and `high` its 10th and 90th percentiles."""

    recording: Recording
    policy_id: Any
    phase: str
    x: Array
    y: Array
    low: Array | None = None
    high: Array | None = None


class Panel(NamedTuple):
    """One chart of a plot. `kind` is `curve`, `bars`, or `histogram`, whose `x` are the edges of its bins."""

    name: str
    kind: str
    x_label: str
    y_label: str
    series: list[Series]

    def to_json(self) -> dict[str, Any]:
        fields = (each.recording._asdict() | each._asdict() | {"recording": None} for each in self.series)
        series = [{key: value for key, value in each.items() if value is not None} for each in fields]
        return self._asdict() | {"series": series}


def panels_of(data: Dataset, names: Sequence[str]) -> list[Panel]:
    """A curve for each name of a column of the summary or of the steps, and distributions for `actions`."""
    if not len(data):
        raise QueryError("No step meets the filters, so there is nothing to plot.")
    scan = scan_of(data)
    recordings = Recordings(scan)
    summary = functools.cache(
        lambda: plotted_rows(data.summary(), recordings.of_trajectories(index_trajectories(scan)))
    )
    panels: list[Panel] = []
    for name in dict.fromkeys(names):
        if name == "actions":
            panels += _action_panels(data, recordings)
        elif name in ("return", "length") or name.partition(".")[0] in (FINAL_INFO, LAST_INFO):
            panels.append(trajectory_panel(summary(), recordings.all, name))
        else:
            of_rows = np.repeat(recordings.of_chunks(scan.chunks), [chunk.rows for chunk in scan.chunks])
            panels.append(_curve(_steps(data, name), of_rows, recordings.all, name, "step"))
    return panels


def trajectory_panel(plotted: Any, recordings: list[Recording], name: str) -> Panel:
    """The curve of a column of `plotted_rows`."""
    return _curve(plotted, plotted["recording"].to_numpy(), recordings, name, "trajectory")


def series_rows(frame: Any, recording_of_rows: Array) -> Iterator[tuple[tuple[Any, ...], Any, Array]]:
    """For each number of a recording, policy and phase, its rows and the x of each.

    That is its iteration or, if there are not several, the number of the first in its group of consecutive rows.
    """
    has_iterations = _has_iterations(frame)
    for whose, rows in frame.groupby([recording_of_rows, "policy_id", "phase"]):
        if has_iterations:
            yield whose, rows, rows["iteration"].to_numpy(np.float64, na_value=np.nan)
        else:
            size = math.ceil(len(rows) / _MOST_POINTS)
            yield whose, rows, np.arange(len(rows)) // size * size


def settings_by_run(data: Dataset) -> dict[Recording, str]:
    """`telling_settings` of a dataset's recordings."""
    return telling_settings(Recordings(scan_of(data)))


def telling_settings(recordings: Recordings) -> dict[Recording, str]:
    """For each recording, oldest first, a few settings that tell it from the others, such as `lr=0.001`."""
    runs = [facts_of(recording.run, scan) for recording, scan in recordings.scans.items()]
    names = [name for name in ("env", "algorithm") if len({run[name] for run in runs} - {None}) > 1]
    names += differing_settings(runs)
    names += ["seed"] if len({show(run["seed"]) for run in runs}) > 1 else []

    def settings(run: dict[str, Any]) -> str:
        stated = (name for name in names[:_MOST_SETTINGS] if run.get(name) is not None)
        return ", ".join(f"{name.removeprefix('config.')}={show(run[name])}" for name in stated)

    return dict(zip(recordings.all, map(settings, runs), strict=True))


def plotted_rows(summary: Any, recording_of_rows: Array) -> Any:
    """The complete trajectories if there are any, with their `recording`. One that was cut off would skew the mean."""
    summary = summary.assign(recording=recording_of_rows)
    if summary["complete"].any():
        return summary[summary["complete"]]
    warnings.warn("No trajectory is complete, so the plot shows parts of episodes.", RLRecordWarning, stacklevel=2)
    return summary


def _has_iterations(frame: Any) -> bool:
    return bool(frame["iteration"].nunique() > 1)


def _steps(data: Dataset, name: str) -> Any:
    try:
        return data.to_pandas([name, "policy_id", "phase", "iteration"])
    except QueryError as error:
        raise QueryError(f"{error} A plot can also show return, length and {FINAL_INFO}.KEY.") from error


def _curve(frame: Any, recording_of_rows: Array, recordings: list[Recording], name: str, row_kind: str) -> Panel:
    """A column of `frame` over the x of `series_rows`."""
    numeric = [column for column in frame if pd.api.types.is_numeric_dtype(frame[column]) and column != "iteration"]
    if name not in numeric:
        others = [column for column in numeric if column.partition(".")[0] == name.partition(".")[0]]
        hint = f" The numeric ones are: {', '.join(others)}." if others else ""
        raise QueryError(f"There is no column {name!r} with one number for each {row_kind}.{hint}")
    has_iterations, series = _has_iterations(frame), []
    for (number, policy_id, phase), rows, x in series_rows(frame, recording_of_rows):
        values = rows[name].to_numpy(np.float64, na_value=np.nan)
        is_usable = np.isfinite(values) & np.isfinite(x)
        if is_usable.any():
            groups = pd.Series(values[is_usable]).groupby(x[is_usable].astype(np.int64))
            mean, low, high = groups.mean(), groups.quantile(0.1), groups.quantile(0.9)
            ys = (each.to_numpy() for each in (mean, low, high))
            series.append(Series(recordings[number], policy_id, phase, mean.index.to_numpy(), *ys))
    series.sort(key=lambda curve: (recordings.index(curve.recording), str(curve.policy_id), curve.phase == "eval"))
    if not series:
        raise QueryError(f"{name!r} has no finite value to plot.")
    if missing := [str(each) for each in recordings if all(curve.recording != each for curve in series)]:
        needed = ("complete " if row_kind == "trajectory" else "") + f"{row_kind} with a value"
        needed += " and an iteration" if has_iterations else ""
        message = f"The plot of {name!r} lacks the runs that have no {needed}: {listed(missing)}."
        warnings.warn(message, RLRecordWarning, stacklevel=2)
    return Panel(name, "curve", "iteration" if has_iterations else row_kind, f"mean per {row_kind}", series)


def _action_panels(data: Dataset, recordings: Recordings) -> Iterator[Panel]:
    """A panel for each component of each policy's actions, as policies may have nothing in common."""
    for policy_id in data.policies:
        components: dict[str, dict[tuple[Recording, str], Array]] = {}
        runs_by_units: dict[bool, dict[str, None]] = {}
        for (recording, scan), phase in itertools.product(recordings.scans.items(), ("train", "eval")):
            if len(steps := Dataset(scan.narrow(policies=[policy_id], phases=[phase]))):
                actions, in_env_units = _actions(steps)
                runs_by_units.setdefault(in_env_units, {})[str(recording)] = None
                for name, values in _components(actions):
                    components.setdefault(name, {})[recording, phase] = values
        if len(runs_by_units) > 1:
            message = (
                f"The actions of policy {policy_id!r} are shown in the env's units, but as they are stored for the "
                f"runs that do not state theirs: {listed([*runs_by_units[False]])}."
            )
            warnings.warn(message, RLRecordWarning, stacklevel=2)
        if len(components) > _MOST_COMPONENTS:
            message = f"Only {_MOST_COMPONENTS} of the {len(components)} components of the actions are shown."
            warnings.warn(message, RLRecordWarning, stacklevel=2)
        for name, by_series in list(components.items())[:_MOST_COMPONENTS]:
            yield _distribution(name, policy_id, by_series)


def _actions(data: Dataset) -> tuple[Any, bool]:
    """The actions, and whether they are in the env's units, as they are where the files say how to get those."""
    try:
        return data.env_actions(), True
    except QueryError:
        return data.to_numpy("actions")["actions"], False


def _components(actions: Any) -> Iterator[tuple[str, Array]]:
    """The name and the finite values of each number in an action, such as `actions.move[0]`."""
    for path, leaf in tree_leaves(actions, ("actions",)):
        name = ".".join(map(str, path))
        if leaf.dtype.kind in "OUSM":
            raise QueryError(f"{name!r} holds no numbers of one fixed shape, so its distribution cannot be drawn.")
        columns = leaf.reshape(len(leaf), -1).T
        for number, column in enumerate(columns):
            values = np.ma.filled(column.astype(np.float64), np.nan)
            yield name if len(columns) == 1 else f"{name}[{number}]", values[np.isfinite(values)]


def _distribution(name: str, policy_id: Any, by_series: dict[tuple[Recording, str], Array]) -> Panel:
    """A bar for each value if they are a few whole numbers, and else a histogram. All series share their bins."""
    pooled = np.concatenate(list(by_series.values()))
    distinct = np.unique(pooled)
    is_discrete = len(distinct) <= _MOST_BARS and (distinct == distinct.round()).all()
    x = distinct if is_discrete else np.histogram_bin_edges(pooled, _BINS)
    series = []
    for (recording, phase), values in by_series.items():
        counts = np.bincount(x.searchsorted(values), minlength=len(x)) if is_discrete else np.histogram(values, x)[0]
        series.append(Series(recording, policy_id, phase, x, counts / max(len(values), 1)))
    return Panel(name, "bars" if is_discrete else "histogram", "action", "share of steps", series)
