"""What every codec does, and the steps that several of them share."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np
import pyarrow as pa

from rlrecord.common.arrays import Array, object_array
from rlrecord.format.dtypes import cast, is_number, parse_dtype
from rlrecord.format.layout import Form, Leaf
from rlrecord.format.objects.values import OnUnstorable

if TYPE_CHECKING:
    from rlrecord.format.columns import Column

#: A contiguous array, or anything else with the buffer protocol.
Buffer = Any
#: One part's leaf in the journal: its form, its number of rows or sequences, and its buffers.
LeafBuffers = tuple[Form, int, Sequence[Buffer]]
#: Gives a leaf as it was written, from its part's slice of the row group's rows.
LeafDecoder = Callable[[slice], Any]
#: Tells whether the 64-bit ints of the column with this name are all exact as floats.
FitsFloat = Callable[[str], bool]


class Codec(Protocol):
    """How the columns of one encoding are written and read. A codec has no state.

    The methods stand in the order in which a leaf meets them. A subclass implements `takes`, `arrow_type` and
    `assemble`. The defaults for reading suit Arrow numbers and lists of them. For arrays of one shape that are
    stored in another way, it is enough to override `flat_values`.

    Attributes:
        name: The encoding, as the footer has it.
        nullable_as: The encoding to use instead when some rows lack the column, if this one cannot be null.
        journals_raw: Whether an array that follows nothing is its own journal buffer, which spares `encode`.
        is_scalar: Whether a row is one number.
        is_fixed_tensor: Whether each row, null or not, is decoded to `Column.row_bytes`, which a reader must limit.
        is_text: Whether a row is one string.
        holds_objects: Whether rows are decoded to Python objects. Only then may a file claim the dtype `object`.
        is_json: Whether a row is stored as JSON text, with its note in the side column `_types.<name>`.
        stores_numbers: Whether Parquet holds the values as numbers of the dtype `Column.stored`.
    """

    name: str
    nullable_as: str | None = None
    journals_raw: bool = False
    is_scalar: bool = False
    is_fixed_tensor: bool = False
    is_text: bool = False
    holds_objects: bool = False
    is_json: bool = False
    stores_numbers: bool = False

    def takes(self, form: Form) -> bool:
        """Whether leaves of this form go to this codec, unless a later one in `CODECS` takes them."""

    def encode(self, leaf: Leaf, rows: Any, followed: Any, report: OnUnstorable) -> Sequence[Buffer]:
        """The journal buffers of a leaf with at least one row. `followed` has the rows of `leaf.follows`, if any."""
        return (np.ascontiguousarray(rows),)

    def cut(
        self, leaf: Leaf, buffers: Sequence[Buffer], bounds: list[int], followed: Buffer
    ) -> Iterator[Sequence[Buffer]]:
        """What `encode` would give for the rows between each two of the bounds, which run from 0 to the leaf's length.

        `buffers` are flat, and `followed` is the one buffer of `leaf.follows`, if any. The default suits plain arrays.
        """
        width = leaf.form.row_bytes
        return ((buffers[0][start * width : stop * width],) for start, stop in itertools.pairwise(bounds))

    def column_for(self, leaf: Leaf, plain: "Column") -> "Column":
        """The column that stores a leaf. `plain` has the leaf's dtype and shape, and follows nothing."""
        return plain

    def merge(self, a: "Column", b: "Column", fits_float: FitsFloat) -> "Column | None":
        """A column that holds the rows of both, or None. `a` has this encoding, and `b` may have any."""
        is_alike = (a.encoding, a.dtype, a.shape) == (b.encoding, b.dtype, b.shape)
        return replace(a, follows=a.follows or b.follows) if is_alike else None

    def arrow_type(self, column: "Column") -> pa.DataType:
        """The column's type in the file's schema."""

    def assemble(self, column: "Column", leaves: list[LeafBuffers], present: Array | None) -> Sequence[pa.Array]:
        """A row group's column, followed by its notes if it has any.

        Args:
            leaves: The leaf of each part that has the column, in order.
            present: Which rows have a value in `leaves`, or None if all do. The others become null.
        """

    def parquet_encodings(self, column: "Column") -> dict[str, str]:
        """Parquet's encoding for each of the column's Parquet paths that should not have the default."""
        return {}

    def parquet_value_bytes(self, column: "Column") -> int:
        """The size of one Parquet value where it is large enough to decide the size of pages, and otherwise 1."""
        return 1

    def flat_values(self, column: "Column", array: pa.Array) -> Array:
        """The stored values end to end, as a view where that can be. Only a fixed tensor's rows may be null."""
        values: Array = (array if self.is_scalar else array.flatten()).to_numpy(zero_copy_only=False)
        return values if is_number(dtype := parse_dtype(column.dtype)) else np.empty(0, dtype)

    def decode(self, column: "Column", array: pa.Array, notes: pa.Array | None) -> Array:
        """Each row's value, in the column's dtype and shape. `array` has nulls only if the codec holds objects."""
        values, dtype = self.flat_values(column, array), parse_dtype(column.dtype)
        return (values if values.dtype == dtype else cast(values, dtype)).reshape(len(array), *column.shape)

    def decode_leaf(self, column: "Column", form: Form, array: pa.Array) -> Any:
        """One part's leaf as it was written, in memory of its own. `array` has just the leaf's rows."""
        return cast(self.flat_values(column, array), parse_dtype(form.dtype)).reshape(len(array), *form.shape)

    def leaf_decoder(self, column: "Column", form: Form, array: pa.Array, notes: pa.Array | None) -> LeafDecoder:
        """Prepares a row group's column for the parts whose leaf has this form. No two may share writable memory."""
        if (self.is_scalar or self.is_fixed_tensor) and not array.null_count:
            # One cast for the row group is cheaper than one for each part. Rows of other dtypes come
            # out wrong, but are read through another cast.
            values, dtype = self.flat_values(column, array), parse_dtype(form.dtype)
            if values.dtype != dtype or not values.flags.writeable:
                with np.errstate(all="ignore"):
                    values = cast(values, dtype)
            return values.reshape(len(array), *form.shape).__getitem__
        per_step = form.per == "step"
        return lambda rows: self.decode_leaf(column, form, array[rows] if per_step else array[rows].drop_null())


def as_written(rows: list[Any], form: Form) -> Any:
    """Decoded rows in the list or the kind of array that they were written in."""
    if form.is_list:
        return rows
    if form.kind == "ragged":
        return object_array(rows)
    if form.dtype != "object":
        return np.array(rows, parse_dtype(form.dtype)).reshape(len(rows), *form.shape)
    items = rows
    for _ in form.shape:
        items = [item for row in items for item in row]
    return object_array(items).reshape(len(rows), *form.shape) if form.shape else object_array(items)


def valid_rows(array: pa.Array) -> Array:
    return np.asarray(array.is_valid().to_numpy(zero_copy_only=False))


def validity_buffer(present: Array | None) -> pa.Buffer | None:
    return None if present is None else pa.py_buffer(np.packbits(present, bitorder="little"))


def fill_absent(values: Array, present: Array | None) -> Array:
    """The values in the rows that are present, and zeros in the others."""
    if present is None:
        return values
    rows = np.zeros(len(present), values.dtype)
    rows[present] = values
    return rows


def coded_strings(codes: Array, texts: list[str]) -> pa.Array:
    """`texts[code]` for each code and null for -1, dictionary-encoded."""
    missing = codes < 0
    indices = pa.array(codes, mask=missing if missing.any() else None)
    return pa.DictionaryArray.from_arrays(indices, pa.array(texts, pa.string()), safe=False)
