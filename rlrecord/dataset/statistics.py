"""The count, mean, deviation and range of each component of some columns, taken in one pass."""

import warnings
from dataclasses import dataclass, fields
from operator import attrgetter
from typing import Any

import numpy as np

from rlrecord.common.arguments import ColumnNames
from rlrecord.common.arrays import Array
from rlrecord.common.trees import map_tree
from rlrecord.dataset.progress import each_chunk
from rlrecord.dataset.scan import Scan
from rlrecord.dataset.tables import tables
from rlrecord.errors import QueryError, RLRecordWarning
from rlrecord.format.columns import CONTEXT_NUMBERS, Column
from rlrecord.format.decode import nest
from rlrecord.format.dtypes import is_float, is_number, parse_dtype
from rlrecord.format.layout import dotted
from rlrecord.format.leaves import INFO_COLUMNS

#: How many values are held as float64 at a time. A row group of frames would take eight times its own size.
_BLOCK_VALUES = 2**19


@dataclass(frozen=True, eq=False)
class Statistics:
    """What `Dataset.stats` found of one column. Each attribute has the shape of one step's value.

    For a nested column each attribute is nested as the column is, and indexing gives the statistics of a part.

    Attributes:
        count: How many steps have a finite value. The others have no part in any attribute.
        mean, std, min, max: As float64, and NaN where `count` is 0. As in NumPy, `std` divides by `count`.

    Example:
        >>> stats = rlrecord.open("runs/demo").stats("obs")["obs"]
        >>> stats.count.tolist(), stats.max.tolist(), stats.std.round(2).tolist()
        ([5, 5], [1.0, 2.0], [0.49, 0.75])
    """

    count: Any
    mean: Any
    std: Any
    min: Any
    max: Any

    def __getitem__(self, key: Any) -> "Statistics":
        return Statistics(*(getattr(self, field.name)[key] for field in fields(self)))


class Moments:
    """Gathers the statistics of rows of one shape.

    Each block's squares are taken around its own mean and then merged, so a large mean costs them no precision.

    Attributes:
        not_finite: How many values were left out because they are NaN or infinite.
    """

    def __init__(self, shape: tuple[int, ...]) -> None:
        self.not_finite = 0
        self._count = np.zeros(shape, np.int64)
        self._mean, self._squares = np.zeros(shape), np.zeros(shape)
        self._min, self._max = np.full(shape, np.inf), np.full(shape, -np.inf)

    def add(self, rows: Array) -> None:
        """Take in an array of `[rows, *shape]`. Its masked values are left out."""
        size = max(1, _BLOCK_VALUES // max(1, self._count.size))
        for start in range(0, len(rows), size):
            self._add_block(rows[start : start + size])

    def statistics(self) -> Statistics:
        # Rounding must not give a constant a deviation, which would be divided by.
        std = np.where(self._min < self._max, np.sqrt(self._squares / np.maximum(self._count, 1)), 0)
        measures = np.clip(self._mean, self._min, self._max), std, self._min, self._max
        return Statistics(self._count[()], *(np.where(self._count > 0, measure, np.nan)[()] for measure in measures))

    def _add_block(self, block: Array) -> None:
        values = np.asarray(block).astype(np.float64)
        is_present = ~np.ma.getmaskarray(block)
        is_used = is_present & np.isfinite(values) if is_float(block.dtype) else is_present
        where: Any = True  # NumPy is several times faster without a mask.
        if not is_used.all():
            where = is_used
            self.not_finite += int(is_present.sum() - is_used.sum())
        count = np.int64(len(values)) if where is True else is_used.sum(axis=0)
        self._min = np.minimum(self._min, values.min(axis=0, where=where, initial=np.inf))
        self._max = np.maximum(self._max, values.max(axis=0, where=where, initial=-np.inf))
        mean = values.sum(axis=0, where=where) / np.maximum(count, 1)
        values -= mean
        squares = np.square(values, out=values).sum(axis=0, where=where)
        share, shift = count / np.maximum(self._count + count, 1), mean - self._mean
        self._squares += squares + shift * (share * self._count) * shift
        self._mean += shift * share
        self._count = self._count + count


def statistics_of(scan: Scan, columns: ColumnNames) -> dict[str, Statistics]:
    """The statistics under each of these names, or by default of each top-level column's numbers."""
    if columns is None:
        leaves_by_name = _numbers_of_steps(scan)
    else:
        leaves_by_name = {name: scan.resolve(name) for name in ([columns] if isinstance(columns, str) else columns)}
    leaves = list(dict.fromkeys(leaf for under in leaves_by_name.values() for leaf in under))
    described = tables.common_columns(scan, leaves)
    moments = {leaf: Moments(_shape_of(scan, leaf, described.get(leaf))) for leaf in leaves}
    for _, chunk in each_chunk(scan.chunks, "Measuring"):
        for leaf, rows in chunk.numpy(leaves).items():
            moments[leaf].add(rows)
    if faults := [f"{leaf} has {of_leaf.not_finite:,}" for leaf, of_leaf in moments.items() if of_leaf.not_finite]:
        warnings.warn(
            f"The statistics leave out values that are NaN or infinite: {', '.join(faults)}. `count` has the number "
            "of the others, for each component.",
            RLRecordWarning,
            stacklevel=3,
        )
    found = {leaf: of_leaf.statistics() for leaf, of_leaf in moments.items()}
    return {
        name: _nested(name, {leaf: found[leaf] for leaf in under}, described) for name, under in leaves_by_name.items()
    }


def _numbers_of_steps(scan: Scan) -> dict[str, list[str]]:
    """By top-level column, the leaves that hold numbers. It warns of those whose shape varies."""
    others = {column.name for column in scan.written_columns if not _holds_numbers(column)}
    described = tables.common_columns(scan, [name for name in scan.step_names if name not in others])
    if ragged := [name for name, column in described.items() if column.is_ragged]:
        warnings.warn(
            f"The statistics leave out {', '.join(ragged)}: {_why_ragged(scan)}", RLRecordWarning, stacklevel=4
        )
    leaves_by_name: dict[str, list[str]] = {}
    for name, column in described.items():
        if name not in ragged:
            leaves_by_name.setdefault(_name_of_top(name, column), []).append(name)
    return leaves_by_name


def _name_of_top(name: str, column: Column) -> str:
    return name if name.startswith("user.") else str(column.path[0])


def _holds_numbers(column: Column) -> bool:
    return not column.holds_objects and is_number(parse_dtype(column.dtype))


def _shape_of(scan: Scan, name: str, column: Column | None) -> tuple[int, ...]:
    """The shape of a leaf's rows, or of a context column's if `column` is None. Raises unless it has statistics."""
    if not (name in CONTEXT_NUMBERS if column is None else _holds_numbers(column)):
        kind = "text" if column is None or column.codec.is_text else "objects" if column.holds_objects else column.dtype
        remedy = f"For its keys, use to_pandas({name!r}).describe()" if name in INFO_COLUMNS else "Name other columns"
        raise QueryError(f"Expected real numbers to take statistics of, but {name!r} holds {kind}. {remedy}.")
    if column is not None and column.is_ragged:
        raise QueryError(f"There are no statistics of {name!r}: {_why_ragged(scan)}")
    return () if column is None else column.shape


def _why_ragged(scan: Scan) -> str:
    choice = "policy_id=..." if len(scan.policies) > 1 else "run=...) or filter(agent_id=..."
    return f"the shape differs between steps, so the components do not match. Choose one shape with filter({choice})."


def _nested(name: str, by_leaf: dict[str, Statistics], columns: dict[str, Column]) -> Statistics:
    """One `Statistics` of the leaves under a name, each of whose attributes is nested as they are."""
    if list(by_leaf) == [name]:
        return by_leaf[name]
    value: Any = nest(by_leaf, columns)
    first = next(iter(by_leaf))
    path = () if first.startswith("user.") else columns[first].path
    for key in (key for depth, key in enumerate(path, 1) if len(dotted(path[:depth])) <= len(name)):
        value = value[key]
    return Statistics(*(map_tree(attrgetter(field.name), value) for field in fields(Statistics)))
