"""Infos as typed columns, one for each key: `new_infos.outcome.score`."""

import itertools
import operator
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rlrecord.common.arrays import Array
from rlrecord.dataset.chunk import Chunk
from rlrecord.dataset.progress import each_chunk
from rlrecord.dataset.scan import Scan
from rlrecord.dataset.tables.typed import Packed, as_text, common_type, pack, witnesses
from rlrecord.errors import QueryError
from rlrecord.format.decode import decode_column
from rlrecord.format.layout import NOTES_PREFIX
from rlrecord.format.leaves import INFO_COLUMNS

#: The infos of some rows, as a typed column for each key. `cast_typed` makes an Arrow array of either kind.
Expanded = dict[str, Packed | pa.Array]

#: How many rare keys may become columns that are made a chunk at a time, and columns that are all held at once.
MOST_RARE_KEYS, MOST_RARE_KEYS_HELD = 5_000, 1_000
#: Any number may while their columns have no more cells than this, as those take only seconds.
MOST_RARE_CELLS = 50_000_000
#: The same for a summary, which is wanted for more than its keys, and so keeps them until they take about 6 GB.
MOST_RARE_SUMMARY_CELLS = 200_000_000
#: A key is rare if fewer than one in so many rows have it.
_RARE = 100
_MOST_KEYS_LISTED = 100


class _Found(NamedTuple):
    """One key's values, and the row of each. Without `places` there is a value for each row."""

    places: Sequence[int] | None
    values: list[Any]
    may_have_none: bool = True

    @property
    def filled(self) -> int:
        if not self.may_have_none:
            return len(self.values)
        return sum(map(operator.is_not, self.values, itertools.repeat(None)))


class KeyLimit:
    """Counts the keys of the rows that are expanded, and refuses those that would make a vast and nearly empty table.

    With a new key in each row, the table grows as the square of the data.

    Args:
        most: How many rare keys are allowed, or None for any number. Those that are asked for by name never count.
    """

    def __init__(self, most: int | None = MOST_RARE_KEYS) -> None:
        self._most = most
        self.rows = 0
        self.rows_with: Counter[str] = Counter()

    def add(self, rows: int, rows_with: dict[str, int]) -> None:
        self.rows += rows
        self.rows_with.update(rows_with)
        if self._most is not None and (rare := self.excess(self._most, MOST_RARE_CELLS)):
            raise QueryError(
                f"{self.describe(rare, self._most, MOST_RARE_CELLS)} Name the columns or keys that you need, as in "
                f"to_pandas(['rewards', {rare[0]!r}]) or with --column; rlrecord schema lists the keys. to_numpy() and "
                "to_arrow() keep each info whole, as does compact without --typed-infos."
            )

    def excess(self, most: int, most_cells: int) -> list[str]:
        """The rare keys so far, if they are more than `most` and their columns have more than `most_cells`."""
        most = max(most, most_cells // max(self.rows, 1))
        if len(self.rows_with) <= most:
            return []
        rare = [name for name, count in self.rows_with.items() if count * _RARE < self.rows]
        return rare if len(rare) > most else []

    def describe(self, rare: list[str], most: int, most_cells: int) -> str:
        return (
            f"The infos of {self.rows:,} rows have {len(rare):,} keys that fewer than 1 in {_RARE} of them hold, such "
            f"as {rare[0]!r}. A column for each would be nearly empty, and the limit for so many rows is "
            f"{max(most, most_cells // self.rows):,}."
        )


def is_info(name: str) -> bool:
    """Whether this names a column of infos, or a key of one."""
    return name.partition(".")[0] in INFO_COLUMNS


def is_under(name: str, prefix: str) -> bool:
    return name == prefix or name.startswith(f"{prefix}.")


def lineage(name: str) -> Iterator[str]:
    """Every prefix that `name` is under, itself included: `infos`, `infos.a` and `infos.a.b`."""
    return itertools.accumulate(name.split("."), "{}.{}".format)


def expand(
    chunk: Chunk, prefixes: Collection[str], rows: Array | None = None, limit: KeyLimit | None = None
) -> Expanded:
    """The keys at or under these names that the selected rows have, or those of them in `rows`.

    Args:
        limit: What counts the keys of a pass over several chunks. By default this chunk is judged alone.
    """
    wanted = _Wanted(prefixes)
    stored = [column for name, column in chunk.footer.columns.items() if wanted.may_hold(name)]
    arrays = chunk.arrow(p + column.name for column in stored for p in ("", NOTES_PREFIX)) if stored else {}
    if rows is not None:
        arrays = {name: array.take(rows) for name, array in arrays.items()}
    by_key: dict[str, _Found] = {}
    for column in stored:
        if not column.codec.is_json:
            # An info that was written as a dict of arrays has a stored column for each key.
            present = arrays[column.name].is_valid().to_pylist()
            decoded = np.ma.getdata(decode_column(arrays, column))
            values = [row if has else None for row, has in zip(decoded, present, strict=True)]
            _add_column(by_key, column.name, _Found(None, values))
        elif pc.any(pc.not_equal(arrays[column.name], "{}")).as_py():
            _add_keys(_Found(None, decode_column(arrays, column).tolist()), column.name, wanted, by_key)
    by_key = {name: found for name, found in by_key.items() if wanted.has(name)}
    unnamed = {name: found.filled for name, found in by_key.items() if name not in wanted.names}
    (limit or KeyLimit()).add(chunk.rows if rows is None else len(rows), unnamed)
    return {name: pack(found.values, found.places) for name, found in by_key.items()}


def expand_values(stored: Mapping[str, list[Any]]) -> Expanded:
    """As `expand`, for infos that are read already: under each stored column's name, a value or None for each row."""
    by_key: dict[str, _Found] = {}
    for name, values in stored.items():
        _add_keys(_Found(None, values), name, _Wanted(INFO_COLUMNS), by_key)
    return {name: pack(found.values, found.places) for name, found in by_key.items()}


def key_types(expansions: Iterable[Expanded]) -> dict[str, pa.DataType]:
    """A type for each key that any of these results of `expand` has, in the order in which the keys appear."""
    by_key: dict[str, list[list[Any]]] = {}
    for expanded in expansions:
        for name, array in expanded.items():
            by_key.setdefault(name, []).append(witnesses(array))
    return {name: common_type(witness_lists) for name, witness_lists in by_key.items()}


def scan_key_types(scan: Scan, prefixes: Collection[str], most_keys: int | None = None) -> dict[str, pa.DataType]:
    """The type of each key at or under these names, for which it reads all of the scan's infos. See `KeyLimit`."""
    chunks, limit = scan.chunks if prefixes else [], KeyLimit(most_keys)
    return key_types(expand(chunk, prefixes, limit=limit) for _, chunk in each_chunk(chunks, "Reading infos"))


def with_absent_keys(scan: Scan, prefixes: Iterable[str], types: dict[str, pa.DataType]) -> dict[str, pa.DataType]:
    """Add the keys that were asked for and that only unselected rows have. One that no row has is a mistake."""
    whole = Scan(scan.groups, name=scan.name)
    present = {prefix for name in types for prefix in lineage(name)}
    for prefix in prefixes:
        if prefix not in INFO_COLUMNS and prefix not in present:
            expanded = next(filter(None, (expand(chunk, [prefix]) for chunk in whole.chunks)), None)
            if expanded is None:
                keys = list(scan_key_types(whole, INFO_COLUMNS))
                more = f", and {len(keys) - _MOST_KEYS_LISTED} more" if len(keys) > _MOST_KEYS_LISTED else ""
                listed = f"The keys are: {', '.join(keys[:_MOST_KEYS_LISTED])}{more}" if keys else "They have no keys"
                raise QueryError(f"The infos have no key {prefix!r}. {listed}.")
            types = types | key_types([expanded])
            present.update(*map(lineage, expanded))
    return types


class _Wanted:
    """The names that were asked for, as sets, since there may be as many of them as there are keys."""

    def __init__(self, prefixes: Collection[str]) -> None:
        self.names = set(prefixes)
        # A key that `_add_column` renamed is found under the name that it shares with another.
        self._sought = self.names | {prefix.rstrip("~") for prefix in prefixes}
        self._above = {above for name in self._sought for above in lineage(name)}

    def has(self, name: str) -> bool:
        return not self.names.isdisjoint(lineage(name))

    def may_hold(self, name: str) -> bool:
        """Whether the column or key `name` is one that was asked for, or lies above or under one."""
        return name in self._above or not self._sought.isdisjoint(lineage(name))


def _add_keys(found: _Found, name: str, wanted: _Wanted, by_key: dict[str, _Found]) -> None:
    """Adds the rows' values to `by_key`: dicts key by key, to any depth, and the rest under `name`."""
    places, values, _ = found
    kinds = set(map(type, values))
    dict_kinds = {kind for kind in kinds if issubclass(kind, dict)}
    if not dict_kinds:
        if kinds != {type(None)} or name not in INFO_COLUMNS:
            _add_column(by_key, name, _Found(places, values, type(None) in kinds))
        return
    if kinds - dict_kinds - {type(None)}:
        _add_column(by_key, name, _Found(places, [None if isinstance(value, dict) else value for value in values]))
    nothing: dict[Any, Any] = {}
    rows = values if kinds == dict_kinds else [value if isinstance(value, dict) else nothing for value in values]
    keys: dict[Any, Any] = {}
    for row in rows:
        keys.update(row)
    # Asking every row for every key is fastest while most rows have most keys, and quadratic where they do not.
    by_name = _group(rows, places) if len(keys) * len(rows) > 8 * sum(map(len, rows)) else None
    for key in keys:
        if wanted.may_hold(inner := f"{name}.{as_text(key)}"):
            of_key = by_name[key] if by_name else _Found(places, [row.get(key) for row in rows])
            _add_keys(of_key, inner, wanted, by_key)


def _group(rows: list[dict[Any, Any]], places: Sequence[int] | None) -> dict[Any, _Found]:
    """Each key's values, from only the rows that have it."""
    groups: defaultdict[Any, tuple[list[int], list[Any]]] = defaultdict(lambda: ([], []))
    for place, row in itertools.compress(zip(places or itertools.count(), rows, strict=False), rows):
        for key, value in row.items():
            key_places, values = groups[key]
            key_places.append(place)
            values.append(value)
    return {key: _Found(*group) for key, group in groups.items()}


def _add_column(by_key: dict[str, _Found], name: str, found: _Found) -> None:
    """Adds one key's values to `by_key`. Keys such as `1` and `"1"` share a column, unless a row has both."""
    while name in by_key:
        old, new = _by_place(by_key[name]), _by_place(found)
        if old.keys().isdisjoint(new):
            found = _Found([*old, *new], [*old.values(), *new.values()])
            break
        name += "~"
    by_key[name] = found


def _by_place(found: _Found) -> dict[int, Any]:
    pairs = enumerate(found.values) if found.places is None else zip(found.places, found.values, strict=True)
    return {place: value for place, value in pairs if value is not None}
