"""Finding the episodes that a user names. Ids are compared as text, so 3 and "3" are one id."""

import json
import numbers
import re
import weakref
from bisect import bisect_left
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rlrecord.common.arrays import Array
from rlrecord.dataset.chunk import Chunk
from rlrecord.dataset.filters import as_ids
from rlrecord.dataset.scan import Scan
from rlrecord.errors import QueryError
from rlrecord.format.footer import Footer
from rlrecord.storage.cache import BoundedCache
from rlrecord.storage.footers import Source
from rlrecord.storage.parquet.reading import ParquetFile

#: The text of a whole number, and of any other number that is not huge.
WHOLE_NUMBER = re.compile(r"0|-?[1-9][0-9]{0,19}")
NUMBER = re.compile(rf"-?[0-9]+\.[0-9]+|{WHOLE_NUMBER.pattern}")


class _KnownIds(NamedTuple):
    """What an earlier look-up learned of a row group's ids, so that later ones need not read them.

    Attributes:
        footer: Whose `id` it is kept under. Once that footer is gone, another may have the same `id`.
        ids: A range that holds them all, or the distinct ones as uint64: an int's own bits, or its text's `hash`.
    """

    footer: weakref.ref[Footer]
    ids: range | Array


#: By the `id` of a footer, which a dataset that is opened again has too, and a row group. The limit is in bytes.
_known = BoundedCache[_KnownIds](128 * 2**20)
_ENTRY_BYTES = 600


def wanted_ids(scan: Scan, wanted: Any) -> list[Any]:
    """A user's `eps_id` as a list. An id of a kind that the dataset has none of is a mistake, and raises."""
    ids = as_ids("eps_id", wanted) or []
    # A table or a dict would give the names of its columns.
    for value in [wanted] if getattr(wanted, "ndim", 1) > 1 or isinstance(wanted, Mapping) else ids:
        if isinstance(value, bool) or not isinstance(value, str | bytes | numbers.Number | None):
            raise QueryError(
                f"eps_id holds a {type(value).__name__}; expected an id or a list of ids, as in "
                "summary.loc[summary['return'] > 0, 'eps_id']."
            )
    # None and NaN are how a table shows a missing id.
    ids = [value.decode(errors="replace") if isinstance(value, bytes) else value for value in ids if value == value]
    ids = [value for value in ids if value is not None]
    whole = Scan(scan.groups)
    # Files with the same columns share the dict of them.
    footers = (source.footer for source, group in scan.groups if source.footer.group_rows[group])
    distinct = {id(footer.columns): footer for footer in footers}.values() or [each.footer for each in whole.sources]
    columns = [column for footer in distinct if (column := footer.columns.get("eps_id"))]
    if columns and all(column.codec.stores_numbers for column in columns):
        pattern = WHOLE_NUMBER if all("int" in column.stored for column in columns) else NUMBER
        if odd := [value for value in ids if not pattern.fullmatch(str(value))]:
            raise _of_another_kind(odd[0], "whole numbers" if pattern is WHOLE_NUMBER else "numbers", whole)
    elif columns and all(column.codec.is_text for column in columns):
        numeric = [value for value in ids if not isinstance(value, str)]
        if numeric and whole.rows and not any(map(_has_numeric_id, whole.chunks)):
            raise _of_another_kind(numeric[0], "text", whole)
    return ids


def rows_with_ids(scan: Scan, ids: list[Any]) -> Callable[[Chunk], Array | None]:
    """A function that says which of a chunk's selected rows have one of these ids.

    It says None, and reads nothing, where the footer or an earlier look-up shows that none has.
    """
    texts = list(map(str, ids))
    # A list of both numbers and text is stored as JSON.
    json_texts = [*texts, *(json.dumps(text, ensure_ascii=False) for text in texts)]
    text_array, json_array = pa.array(texts, pa.string()), pa.array(json_texts, pa.string())
    ints = sorted(int(text) for text in texts if WHOLE_NUMBER.fullmatch(text))
    codes = np.array([number % 2**64 for number in (*ints, *map(hash, json_texts))], np.uint64)
    lacking = _known_to_lack(scan, ints, codes)

    def has_id(chunk: Chunk) -> Array | None:
        if (id(chunk.footer), chunk.group) in lacking or not chunk.rows or "eps_id" not in chunk.footer.columns:
            return None
        if (span := _counted_ids(chunk.source, chunk.group)) is not None and not _holds_any(span, ints):
            _remember(chunk, span)
            return None
        # All rows of the row group, as the next look-up may select others.
        stored: pa.Array = _stored_ids(Chunk(chunk.source, chunk.group))
        encoded = stored.dictionary_encode(null_encoding="encode")
        _remember(chunk, _codes_of(encoded.dictionary.drop_null()))
        wanted = json_array if chunk.footer.columns["eps_id"].codec.is_json else text_array
        is_wanted = pc.is_in(encoded.dictionary.cast(pa.string()), wanted)
        kept: Array = is_wanted.to_numpy(zero_copy_only=False)[encoded.indices.to_numpy()]
        return kept if (mask := chunk.mask) is None else kept[mask]

    return has_id


def _known_to_lack(scan: Scan, ints: list[int], codes: Array) -> set[tuple[int, int]]:
    """The keys in `_known` of the scan's row groups that have none of the ids with these values or codes."""
    lacking, coded = set(), {}
    keys = [(id(source.footer), group) for source, group in scan.groups]
    for key, known, (source, _) in zip(keys, _known.get_all(keys), scan.groups, strict=True):
        if known is not None and known.footer() is source.footer:
            if not isinstance(known.ids, range):
                coded[key] = known.ids
            elif not _holds_any(known.ids, ints):
                lacking.add(key)
    if coded:
        found = np.flatnonzero(np.isin(np.concatenate(list(coded.values())), codes))
        holders = set(np.searchsorted(np.cumsum(list(map(len, coded.values()))), found, "right").tolist())
        lacking.update(key for number, key in enumerate(coded) if number not in holders)
    return lacking


def _remember(chunk: Chunk, ids: range | Array) -> None:
    size = _ENTRY_BYTES + (0 if isinstance(ids, range) else ids.nbytes)
    _known.put((id(chunk.footer), chunk.group), _KnownIds(weakref.ref(chunk.footer), ids), size)


def _counted_ids(source: Source, group: int) -> range | None:
    """The range of a row group's ids by its footer, if they lie as close as a counter's do.

    A wider range would rule out one id and not the next, so that any look-up might be the one that reads them all.
    """
    bounds = source.int_range(group, "eps_id") if isinstance(source, ParquetFile) else None
    if bounds is None or bounds[1] - bounds[0] >= source.footer.group_rows[group]:
        return None
    return range(bounds[0], bounds[1] + 1)


def _holds_any(span: range, ints: list[int]) -> bool:
    return bisect_left(ints, span.start) < bisect_left(ints, span.stop)


def _codes_of(ids: pa.Array) -> Array:
    if pa.types.is_integer(ids.type):
        return np.asarray(ids.to_numpy()).astype(np.uint64)
    texts = ids.cast(pa.string()).to_numpy(zero_copy_only=False)
    return np.fromiter(map(hash, texts), np.int64, len(texts)).view(np.uint64)


def _stored_ids(chunk: Chunk) -> pa.Array | None:
    stored = chunk.arrow(["eps_id"]).get("eps_id")
    return pc.list_element(stored, 0) if stored is not None and pa.types.is_nested(stored.type) else stored


def _has_numeric_id(chunk: Chunk) -> bool:
    stored = _stored_ids(chunk)
    return stored is not None and bool(pc.any(pc.match_substring_regex(stored, f"^({NUMBER.pattern})$")).as_py())


def _of_another_kind(value: Any, kind: str, whole: Scan) -> QueryError:
    columns = (stored.drop_null() for chunk in whole.chunks if (stored := _stored_ids(chunk)) is not None)
    example = next((f", such as {stored[0].as_py()!r:.60}" for stored in columns if len(stored)), "")
    return QueryError(
        f"eps_id is {value!r:.60}, but the dataset's ids are {kind}{example}. An id is not a position: take one "
        "from the summary, as in summary()['eps_id'].iloc[3]."
    )
