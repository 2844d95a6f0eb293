"""The numbers behind each panel of a plot."""

import functools
import math
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from rlrecord.common.arrays import Array
from rlrecord.common.trees import tree_leaves
from rlrecord.dataset.dataset import Dataset
from rlrecord.dataset.trajectories.summary import FINAL_INFO, LAST_INFO
from rlrecord.errors import QueryError, RLRecordWarning

_MOST_POINTS = 100
_BINS = 40
_MOST_BARS = 64
_MOST_COMPONENTS = 12


class Series(NamedTuple):
    """One policy in one phase. A curve's `y` is the mean, and `low` and `high` the 10th and 90th percentiles."""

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
        series = [{key: value for key, value in each._asdict().items() if value is not None} for each in self.series]
        return self._asdict() | {"series": series}


def panels_of(data: Dataset, names: Sequence[str]) -> list[Panel]:
    """A curve for each name of a column of the summary or of the steps, and distributions for `actions`."""
    if not len(data):
        raise QueryError("No step meets the filters, so there is nothing to plot.")
    summary = functools.cache(lambda: _finished(data.summary()))
    panels: list[Panel] = []
    for name in dict.fromkeys(names):
        if name == "actions":
            panels += _action_panels(data)
        elif name in ("return", "length") or name.partition(".")[0] in (FINAL_INFO, LAST_INFO):
            panels.append(_curve(summary(), name, "trajectory"))
        else:
            panels.append(_curve(_steps(data, name), name, "step"))
    return panels


def _finished(summary: Any) -> Any:
    """The complete trajectories, if there are any. One that was cut off would pull the mean down."""
    if summary["complete"].any():
        return summary[summary["complete"]]
    warnings.warn("No trajectory is complete, so the plot shows parts of episodes.", RLRecordWarning, stacklevel=2)
    return summary


def _steps(data: Dataset, name: str) -> Any:
    try:
        return data.to_pandas([name, "policy_id", "phase", "iteration"])
    except QueryError as error:
        raise QueryError(f"{error} A plot can also show return, length and {FINAL_INFO}.KEY.") from error


def _curve(frame: Any, name: str, row_kind: str) -> Panel:
    """A column over the iterations or, if there are not several, over groups of consecutive rows of `frame`."""
    numeric = [column for column in frame if pd.api.types.is_numeric_dtype(frame[column]) and column != "iteration"]
    if name not in numeric:
        others = [column for column in numeric if column.partition(".")[0] == name.partition(".")[0]]
        listed = f" The numeric ones are: {', '.join(others)}." if others else ""
        raise QueryError(f"There is no column {name!r} with one number for each {row_kind}.{listed}")
    has_iterations = frame["iteration"].nunique() > 1
    series = []
    for (policy_id, phase), rows in frame.groupby(["policy_id", "phase"]):
        values = rows[name].to_numpy(np.float64, na_value=np.nan)
        if has_iterations:
            x = rows["iteration"].to_numpy(np.float64, na_value=np.nan)
        else:
            size = math.ceil(len(rows) / _MOST_POINTS)
            x = np.arange(len(rows)) // size * size
        is_usable = np.isfinite(values) & np.isfinite(x)
        if is_usable.any():
            groups = pd.Series(values[is_usable]).groupby(x[is_usable].astype(np.int64))
            mean, low, high = groups.mean(), groups.quantile(0.1), groups.quantile(0.9)
            series.append(Series(policy_id, phase, mean.index.to_numpy(), *(s.to_numpy() for s in (mean, low, high))))
    series.sort(key=lambda curve: (str(curve.policy_id), curve.phase == "eval"))
    if not series:
        raise QueryError(f"{name!r} has no finite value to plot.")
    return Panel(name, "curve", "iteration" if has_iterations else row_kind, f"mean per {row_kind}", series)


def _action_panels(data: Dataset) -> Iterator[Panel]:
    """A panel for each component of each policy's actions, as policies may have nothing in common."""
    for policy_id in data.policies:
        components: dict[str, dict[str, Array]] = {}
        for phase in ("train", "eval"):
            if len(steps := data.filter(policy_id=policy_id, phase=phase)):
                for name, values in _components(_actions(steps)):
                    components.setdefault(name, {})[phase] = values
        if len(components) > _MOST_COMPONENTS:
            message = f"Only {_MOST_COMPONENTS} of the {len(components)} components of the actions are shown."
            warnings.warn(message, RLRecordWarning, stacklevel=2)
        for name, by_phase in list(components.items())[:_MOST_COMPONENTS]:
            yield _distribution(name, policy_id, by_phase)


def _actions(data: Dataset) -> Any:
    """The actions, in the env's units where the files say how to get those."""
    try:
        return data.env_actions()
    except QueryError:
        return data.to_numpy("actions")["actions"]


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


def _distribution(name: str, policy_id: Any, by_phase: dict[str, Array]) -> Panel:
    """A bar for each value if they are a few whole numbers, and else a histogram. The phases share their bins."""
    pooled = np.concatenate(list(by_phase.values()))
    distinct = np.unique(pooled)
    is_discrete = len(distinct) <= _MOST_BARS and (distinct == distinct.round()).all()
    x = distinct if is_discrete else np.histogram_bin_edges(pooled, _BINS)
    series = []
    for phase, values in by_phase.items():
        counts = np.bincount(x.searchsorted(values), minlength=len(x)) if is_discrete else np.histogram(values, x)[0]
        series.append(Series(policy_id, phase, x, counts / max(len(values), 1)))
    return Panel(name, "bars" if is_discrete else "histogram", "action", "share of steps", series)
