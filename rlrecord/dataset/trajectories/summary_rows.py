"""Finding the trajectories that some rows of a summary describe, whatever has become of the frame since.

A row's position says nothing, since frames are sorted and reloaded. So rows are matched by their values, in forms that
a round trip through CSV leaves alone.
"""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from rlrecord.common.arrays import Array
from rlrecord.dataset.chunk import Selection
from rlrecord.dataset.filters import as_ids
from rlrecord.dataset.scan import Scan
from rlrecord.dataset.tables.frames import data_frame
from rlrecord.dataset.trajectories.index import Trajectories, stitch_scan
from rlrecord.dataset.trajectories.summary import final_info_columns, own_columns
from rlrecord.errors import QueryError

#: The columns that say whose a trajectory is, and those that change with a filter, a transform or the user's whim.
_NAMING = ("eps_id", "agent_id", "agent_index", "policy_id", "phase", "run", "dataset")
_DESCRIBING = ("writer_id", "first_t", "length", "iteration", "complete", "terminated", "truncated", "return")
_FLOATS, _BOOLS = (float, np.floating), (bool, np.bool_)

#: A row's values in some columns, as they are compared.
_Values = tuple[Any, ...]


def described_trajectories(scan: Scan, index: Trajectories, rows: Any) -> Array:
    """For each trajectory of a scan's index, whether it is among `Dataset.filter`'s `trajectories`."""
    matcher, kept = _Matcher(scan, index, _as_frame(rows)), np.zeros(len(index), bool)
    for alike in matcher.alike_rows():
        kept[matcher.trajectories_of(alike)] = True
    return kept


def _as_frame(rows: Any) -> pd.DataFrame:
    """Rows of any library's table, or a single one, in pandas. Values stay objects where a type would change them."""
    if hasattr(rows, "collect"):  # A lazy frame of polars.
        rows = rows.collect()
    if isinstance(rows, pd.Series):
        rows = rows.to_dict()
    elif hasattr(rows, "to_dicts") or hasattr(rows, "to_pydict"):  # A table of polars or of Arrow.
        rows = rows.to_dict(as_series=False) if hasattr(rows, "to_dicts") else rows.to_pydict()
    if isinstance(rows, Mapping) and "eps_id" in rows:
        rows = pd.DataFrame(rows if np.ndim(rows["eps_id"]) else [rows], dtype=object)
    elif isinstance(rows, list | tuple) and all(isinstance(row, Mapping | pd.Series) for row in rows):
        rows = pd.DataFrame(list(map(dict, rows)), columns=None if rows else ["eps_id"], dtype=object)
    if isinstance(rows, pd.DataFrame):
        rows = rows.reset_index([name for name in rows.index.names if name in _NAMING and name not in rows])
    if not isinstance(rows, pd.DataFrame) or "eps_id" not in rows:
        raise QueryError(
            "trajectories has no column 'eps_id'; expected rows of summary(), as in summary[summary['return'] > 0] or "
            "summary.iloc[3]. For ids alone, use filter(eps_id=...)."
        )
    return rows.loc[:, ~rows.columns.duplicated()]


class _Matcher:
    """Compares a user's rows with the summary of an index."""

    def __init__(self, scan: Scan, index: Trajectories, rows: pd.DataFrame) -> None:
        self._scan, self._index, self._rows = scan, index, rows
        self._summary = _summary_of(index)
        self._naming = [name for name in _NAMING if name in rows]
        self._compared = [*self._naming, *(name for name in _DESCRIBING if name in rows)]
        self._wanted, found = self._values(self._summary, self._compared)
        self._equal = _places(found)

    def alike_rows(self) -> list[list[int]]:
        """The positions of the rows, with those together that are the same in the compared columns."""
        return list(_places(self._wanted).values())

    def trajectories_of(self, alike: list[int]) -> list[int]:
        """The trajectories that one item of `alike_rows` describes."""
        equal = self._equal.get(self._wanted[alike[0]])
        if equal is None:
            return [self._changed_trajectory(alike[0])]
        if self._are_decided(alike, equal):
            return equal
        wanted, found = self._final_infos
        by_info, chosen = _places([found[number] for number in equal]), []
        for info, places in _places([wanted[row] for row in alike]).items():
            rows, candidates = [alike[place] for place in places], [equal[place] for place in by_info.get(info, ())]
            if not self._are_decided(rows, candidates):
                raise self._ambiguous(rows[0], candidates or equal)
            chosen += candidates
        return chosen

    def _are_decided(self, rows: list[int], candidates: list[int]) -> bool:
        """Trajectories that look the same can only be chosen all together, by a row for each."""
        return len(candidates) == 1 or len(set(self._rows.index[rows])) == len(candidates)

    def _changed_trajectory(self, row: int) -> int:
        """The trajectory that a row names but describes otherwise, as when it is of a summary with other filters.

        Only an id that no other of the actor's trajectories has, selected or not, and the writer make that certain.
        """
        name, (selected, anywhere) = self._wanted[row][: len(self._naming)], self._by_name
        if name not in selected:
            raise QueryError(
                f"{self._show(row)} is no trajectory of this dataset. Take the rows from its own summary(), with "
                "their ids as they were."
            )
        wanted_writers, writers = self._writers
        number, *_ = candidates = selected[name]
        if len(candidates) == len(anywhere[name]) == 1 and wanted_writers[row] in writers(anywhere[name][0]):
            return number
        found = next(values for values, numbers in self._equal.items() if number in numbers)
        column = next(column for column, a, b in zip(self._compared, self._wanted[row], found, strict=True) if a != b)
        raise QueryError(
            f"{self._show(row)} matches no trajectory: its {column} is {self._rows[column].iloc[[row]].tolist()[0]!r}, "
            f"but one with these ids has {self._summary[column].iloc[[number]].tolist()[0]!r}, and may be another. "
            "Take the rows from this dataset's own summary(), or give only their columns of ids."
        )

    @cached_property
    def _whole(self) -> tuple[Trajectories, pd.DataFrame]:
        """The index and the summary of the dataset without its filters."""
        if self._scan.selection == Selection():
            return self._index, self._summary
        index = stitch_scan(Scan(self._scan.groups))
        return index, _summary_of(index)

    @cached_property
    def _by_name(self) -> list[dict[_Values, list[int]]]:
        """The selected trajectories and all of them, by their values in the naming columns."""
        return [_places(self._values(summary, self._naming)[1]) for summary in (self._summary, self._whole[1])]

    @cached_property
    def _writers(self) -> tuple[list[Any], Callable[[int], list[Any]]]:
        """Each row's writer, and a function that gives those of a trajectory of `_whole`."""
        index = self._whole[0]
        stated = _cells(self._rows, "writer_id")
        wanted, found = _comparable("writer_id", stated, index.writers)
        return wanted, lambda number: [found[code] for code in index.fragments.writer[index.fragments_of(number)]]

    @cached_property
    def _final_infos(self) -> tuple[list[_Values], list[_Values]]:
        """The rows' and the trajectories' values in the columns of final infos that both have, and that are scalar."""
        infos = data_frame(final_info_columns(self._scan, self._index, None), len(self._index))
        names = [name for name in infos if name in self._rows and all(map(pd.api.types.is_scalar, infos[name]))]
        return self._values(infos, names)

    def _values(self, summary: pd.DataFrame, names: Sequence[str]) -> tuple[list[_Values], list[_Values]]:
        """The values of each of the user's rows and of each of a summary's."""
        pairs = [_comparable(name, _cells(self._rows, name), _cells(summary, name)) for name in names]
        wanted, found = (list(zip(*(pair[side] for pair in pairs), strict=True)) for side in (0, 1))
        return wanted or [()] * len(self._rows), found or [()] * len(summary)

    def _show(self, row: int) -> str:
        cells = {name: _cells(self._rows.iloc[[row]], name)[0] for name in self._naming}
        ids = ", ".join(f"{name} {value!r}" for name, value in cells.items() if value is not None or name == "eps_id")
        return f"Row {row} of trajectories ({ids})"

    def _ambiguous(self, row: int, candidates: list[int]) -> QueryError:
        alike = self._summary.iloc[candidates]
        telling = [name for name in alike if name not in self._compared and alike[name].nunique(dropna=False) > 1]
        remedy = (
            f"They differ in {', '.join(telling)}. Take the rows from this dataset's own summary(), with such columns."
            if telling
            else "Nothing in summary() tells them apart, so give all their rows or none, or read one with episode(). "
            "To avoid this, write an eps_id of its own for each episode."
        )
        return QueryError(f"{self._show(row)} matches {len(candidates):,} trajectories. {remedy}")


def _summary_of(index: Trajectories) -> pd.DataFrame:
    """With `dataset` even if there is one, since the rows may be of a union that has this one among others."""
    return data_frame(own_columns(index, with_dataset=True), len(index))


def _cells(frame: pd.DataFrame, name: str) -> list[Any]:
    """A column's values, with None for each that is missing."""
    if name not in frame:
        return [None] * len(frame)
    cells: list[Any] = frame[name].astype(object).where(frame[name].notna(), None).tolist()
    return cells


def _comparable(name: str, wanted: list[Any], found: list[Any]) -> tuple[list[Any], list[Any]]:
    """A column's values in the user's rows and in a summary, as texts that are equal where the values are."""
    kinds = set(map(type, wanted))
    if name in _NAMING and any(issubclass(kind, _FLOATS) for kind in kinds):
        wanted = as_ids(name, wanted) or []  # Raises for a float that has lost an id's digits.
    # A reader of CSV takes a column of texts such as 007 for numbers.
    parses = not any(issubclass(kind, str) for kind in kinds)
    texts = {value: _text(_parsed(value) if parses and isinstance(value, str) else value) for value in set(found)}
    return list(map(_text, wanted)), [texts[value] for value in found]


def _parsed(text: str) -> Any:
    """The number that a text spells, or else the text."""
    for parse in (int, float):
        with contextlib.suppress(ValueError):
            return parse(text)
    return text


def _text(value: Any) -> str | None:
    """Floats lose their last digits, which readers of CSV do not keep either."""
    if isinstance(value, _FLOATS):
        return str(int(value)) if float(value).is_integer() else f"{value:.10g}"
    return None if value is None else str(int(value) if isinstance(value, _BOOLS) else value)


def _places(items: Sequence[_Values]) -> dict[_Values, list[int]]:
    places: dict[_Values, list[int]] = {}
    for place, item in enumerate(items):
        places.setdefault(item, []).append(place)
    return places
