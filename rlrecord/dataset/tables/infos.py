"""Infos as typed columns, one for each key: `new_infos.outcome.score`."""

from collections.abc import Collection, Iterable
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from rlrecord.common.arrays import Array
from rlrecord.dataset.chunk import Chunk
from rlrecord.dataset.progress import each_chunk
from rlrecord.dataset.scan import Scan
from rlrecord.dataset.tables.typed import as_text, common_type, typed, witnesses
from rlrecord.errors import QueryError
from rlrecord.format.decode import decode_column
from rlrecord.format.layout import NOTES_PREFIX
from rlrecord.format.leaves import INFO_COLUMNS

#: The infos of some rows, as a typed array for each key.
Expanded = dict[str, pa.Array]

_MOST_KEYS_LISTED = 100


def is_info(name: str) -> bool:
    """Whether this names a column of infos, or a key of one."""
    return name.partition(".")[0] in INFO_COLUMNS


def is_under(name: str, prefix: str) -> bool:
    return name == prefix or name.startswith(f"{prefix}.")


def expand(chunk: Chunk, prefixes: Collection[str], rows: Array | None = None) -> Expanded:
    """The keys at or under these names that the selected rows have, or those of them in `rows`."""
    stored = [column for name, column in chunk.footer.columns.items() if _may_hold(name, prefixes)]
    if not stored:
        return {}
    arrays = chunk.arrow(prefix + column.name for column in stored for prefix in ("", NOTES_PREFIX))
    if rows is not None:
        arrays = {name: array.take(rows) for name, array in arrays.items()}
    by_key: dict[str, list[Any]] = {}
    for column in stored:
        if not column.codec.is_json:
            # An info that was written as a dict of arrays has a stored column for each key.
            present = arrays[column.name].is_valid().to_pylist()
            values = decode_column(arrays, column)
            _add_column(by_key, column.name, [row if has else None for row, has in zip(values, present, strict=True)])
        elif pc.any(pc.not_equal(arrays[column.name], "{}")).as_py():
            _add_keys(decode_column(arrays, column).tolist(), column.name, prefixes, by_key)
    return {name: typed(values) for name, values in by_key.items() if any(is_under(name, p) for p in prefixes)}


def key_types(expansions: Iterable[Expanded]) -> dict[str, pa.DataType]:
    """A type for each key that any of these results of `expand` has, in the order in which the keys appear."""
    by_key: dict[str, list[list[Any]]] = {}
    for expanded in expansions:
        for name, array in expanded.items():
            by_key.setdefault(name, []).append(witnesses(array))
    return {name: common_type(witness_lists) for name, witness_lists in by_key.items()}


def scan_key_types(scan: Scan, prefixes: Collection[str]) -> dict[str, pa.DataType]:
    """The type of each key at or under these names, for which it reads all of the scan's infos."""
    chunks = scan.chunks if prefixes else []
    return key_types(expand(chunk, prefixes) for _, chunk in each_chunk(chunks, "Reading infos"))


def with_absent_keys(scan: Scan, prefixes: Iterable[str], types: dict[str, pa.DataType]) -> dict[str, pa.DataType]:
    """Add the keys that were asked for and that only unselected rows have. One that no row has is a mistake."""
    whole = Scan(scan.groups, name=scan.name)
    for prefix in prefixes:
        if prefix not in INFO_COLUMNS and not any(is_under(name, prefix) for name in types):
            expanded = next(filter(None, (expand(chunk, [prefix]) for chunk in whole.chunks)), None)
            if expanded is None:
                keys = list(scan_key_types(whole, INFO_COLUMNS))
                more = f", and {len(keys) - _MOST_KEYS_LISTED} more" if len(keys) > _MOST_KEYS_LISTED else ""
                listed = f"The keys are: {', '.join(keys[:_MOST_KEYS_LISTED])}{more}" if keys else "They have no keys"
                raise QueryError(f"The infos have no key {prefix!r}. {listed}.")
            types = types | key_types([expanded])
    return types


def _may_hold(name: str, prefixes: Collection[str]) -> bool:
    """Whether the column or key `name` is one that was asked for, or lies above or under one."""
    return any(is_under(name, prefix) or is_under(prefix, name) for prefix in prefixes)


def _add_keys(values: list[Any], name: str, prefixes: Collection[str], by_key: dict[str, list[Any]]) -> None:
    """Adds the rows' values to `by_key`: dicts key by key, to any depth, and the rest under `name`."""
    kinds = set(map(type, values))
    dict_kinds = {kind for kind in kinds if issubclass(kind, dict)}
    if not dict_kinds:
        if kinds != {type(None)} or name not in INFO_COLUMNS:
            _add_column(by_key, name, values)
        return
    if kinds - dict_kinds - {type(None)}:
        _add_column(by_key, name, [None if isinstance(value, dict) else value for value in values])
    nothing: dict[Any, Any] = {}
    rows = values if kinds == dict_kinds else [value if isinstance(value, dict) else nothing for value in values]
    keys: dict[Any, Any] = {}
    for row in rows:
        keys.update(row)
    for key in keys:
        inner = f"{name}.{as_text(key)}"
        if _may_hold(inner, [prefix.rstrip("~") for prefix in prefixes]) or inner in prefixes:
            _add_keys([row.get(key) for row in rows], inner, prefixes, by_key)


def _add_column(by_key: dict[str, list[Any]], name: str, values: list[Any]) -> None:
    """Adds one key's values to `by_key`. Keys such as `1` and `"1"` share a column, unless a row has both."""
    while name in by_key:
        pairs = list(zip(by_key[name], values, strict=True))
        if all(old is None or new is None for old, new in pairs):
            values = [old if new is None else new for old, new in pairs]
            break
        name += "~"
    by_key[name] = values
