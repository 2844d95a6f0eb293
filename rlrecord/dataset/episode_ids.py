"""Finding the episodes that a user names. Ids are compared as text, so 3 and "3" are one id."""

import json
import numbers
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rlrecord.common.arrays import Array
from rlrecord.dataset.chunk import Chunk
from rlrecord.dataset.filters import as_ids
from rlrecord.dataset.scan import Scan
from rlrecord.errors import QueryError

#: The text of a whole number, and of any other number that is not huge.
WHOLE_NUMBER = re.compile(r"0|-?[1-9][0-9]{0,19}")
NUMBER = re.compile(rf"-?[0-9]+\.[0-9]+|{WHOLE_NUMBER.pattern}")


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
    columns = {column for source in whole.sources if (column := source.footer.columns.get("eps_id"))}
    if columns and all(column.codec.stores_numbers for column in columns):
        pattern = WHOLE_NUMBER if all("int" in column.stored for column in columns) else NUMBER
        if odd := [value for value in ids if not pattern.fullmatch(str(value))]:
            raise _of_another_kind(odd[0], "whole numbers" if pattern is WHOLE_NUMBER else "numbers", whole)
    elif columns and all(column.codec.is_text for column in columns):
        numeric = [value for value in ids if not isinstance(value, str)]
        if numeric and whole.rows and not any(map(_has_numeric_id, whole.chunks)):
            raise _of_another_kind(numeric[0], "text", whole)
    return ids


def id_texts(ids: list[Any]) -> pa.Array:
    return pa.array(list(map(str, ids)), pa.string())


def has_id(chunk: Chunk, texts: pa.Array) -> Array:
    """Which of a chunk's selected rows have one of the ids that `id_texts` was given."""
    stored = _stored_ids(chunk)
    if stored is None:
        return np.zeros(chunk.rows, bool)
    if chunk.footer.columns["eps_id"].codec.is_json:  # A list of both numbers and text is stored so.
        texts = pa.concat_arrays(
            [texts, id_texts([json.dumps(text, ensure_ascii=False) for text in texts.to_pylist()])]
        )
    encoded = stored.dictionary_encode(null_encoding="encode")
    is_wanted = pc.is_in(encoded.dictionary.cast(pa.string()), texts).to_numpy(zero_copy_only=False)
    return np.asarray(is_wanted[encoded.indices.to_numpy()])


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
