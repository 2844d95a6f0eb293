"""The encodings that Parquet holds as strings: `text`, and `json` for infos and other objects.

In the journal, text is an Arrow string array's three buffers. Objects are the four of `encode_objects`, or none if
all rows are `{}`.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rlrecord.common.arrays import Array, object_array
from rlrecord.errors import BatchError
from rlrecord.format.codecs import base
from rlrecord.format.codecs.base import Buffer, Codec, LeafBuffers, LeafDecoder
from rlrecord.format.layout import Form, Leaf
from rlrecord.format.objects.object_column import encode_objects, objects_decoder
from rlrecord.format.objects.values import OnUnstorable

if TYPE_CHECKING:
    from rlrecord.format.columns import Column


class _StringCodec(Codec):
    """Takes the leaves whose kind has the encoding's name. Their dtype and shape are left to the layout."""

    holds_objects = True

    def takes(self, form: Form) -> bool:
        return form.kind == self.name

    def column_for(self, leaf: Leaf, plain: "Column") -> "Column":
        return replace(plain, dtype="object", stored="object", shape=())

    def arrow_type(self, column: "Column") -> pa.DataType:
        return pa.string()


class TextCodec(_StringCodec):
    """A string or None in each row."""

    name = "text"
    is_text = True

    def encode(self, leaf: Leaf, rows: Any, followed: Any, report: OnUnstorable) -> Sequence[Buffer]:
        strings = pa.array(rows if type(rows) is list else rows.tolist(), pa.binary())
        if isinstance(strings, pa.ChunkedArray):
            raise BatchError(f"{leaf.name} holds more than 2 GiB of text. Write it in smaller batches.")
        return _buffers_of(strings)

    def cut(
        self, leaf: Leaf, buffers: Sequence[Buffer], bounds: list[int], followed: Buffer
    ) -> Iterator[Sequence[Buffer]]:
        strings = _strings_of(bounds[-1], *buffers)
        # Concatenating makes a copy that starts at offset 0.
        return (_buffers_of(pa.concat_arrays([strings[start:stop]])) for start, stop in itertools.pairwise(bounds))

    def assemble(self, column: "Column", leaves: list[LeafBuffers], present: Array | None) -> list[pa.Array]:
        arrays = [_strings_of(count, *buffers) for _, count, buffers in leaves]
        strings = pa.concat_arrays([pa.array([], pa.string()), *arrays])
        return [strings if present is None else strings.take(pa.array(np.cumsum(present) - 1, mask=~present))]

    def decode(self, column: "Column", array: pa.Array, notes: pa.Array | None) -> Array:
        return np.asarray(array.to_numpy(zero_copy_only=False))

    def decode_leaf(self, column: "Column", form: Form, array: pa.Array) -> Any:
        return base.as_written(array.to_pylist(), form)


class JsonCodec(_StringCodec):
    """Any object in each row, as JSON text with a note on what the text cannot say."""

    name = "json"
    is_json = True

    def encode(self, leaf: Leaf, rows: Any, followed: Any, report: OnUnstorable) -> Sequence[Buffer]:
        return encode_objects(rows if type(rows) is list else rows.tolist(), leaf.name, report)

    def cut(
        self, leaf: Leaf, buffers: Sequence[Buffer], bounds: list[int], followed: Buffer
    ) -> Iterator[Sequence[Buffer]]:
        filled, texts, notes, codes = map(bytes, buffers)
        line_at = np.append(0, np.cumsum(np.frombuffer(filled, bool)))
        text_lines, note_lines = texts.split(b"\n"), notes.split(b"\n")
        for start, stop in itertools.pairwise(bounds):
            lines = slice(line_at[start], line_at[stop])
            used, new_codes = np.unique(np.frombuffer(codes, np.int32)[lines], return_inverse=True)
            own_texts, own_notes = b"\n".join([*text_lines[lines], b""]), b"".join(note_lines[i] + b"\n" for i in used)
            yield (filled[start:stop], own_texts, own_notes, new_codes.astype(np.int32)) if own_texts else ()

    def assemble(self, column: "Column", leaves: list[LeafBuffers], present: Array | None) -> list[pa.Array]:
        encoded = [buffers for _, _, buffers in leaves if buffers]
        flags = b"".join([buffers[0] if buffers else bytes(count) for _, count, buffers in leaves])
        filled = base.fill_absent(np.frombuffer(flags, bool), present)
        # The first line stands for every row that is not filled.
        lines = pa.array([b"".join([b"{}\n", *(texts for _, texts, _, _ in encoded)])], pa.binary())
        texts = pc.split_pattern(lines, "\n").flatten().view(pa.string())
        if filled.all():
            texts = texts[1:-1]
        else:
            texts = texts.take(pa.array(np.cumsum(filled) * filled, mask=None if present is None else ~present))
        return [texts, _assemble_notes(encoded, filled)]

    def decode(self, column: "Column", array: pa.Array, notes: pa.Array | None) -> Array:
        return object_array(objects_decoder(array, notes)(slice(0, len(array))))

    def leaf_decoder(self, column: "Column", form: Form, array: pa.Array, notes: pa.Array | None) -> LeafDecoder:
        decode = objects_decoder(array, notes)
        if form.per == "step":
            return lambda rows: base.as_written(decode(rows), form)
        begins_sequence = base.valid_rows(array)
        return lambda rows: base.as_written(list(itertools.compress(decode(rows), begins_sequence[rows])), form)


def _buffers_of(strings: pa.Array) -> list[Buffer]:
    return [b"" if buffer is None else buffer for buffer in strings.buffers()]


def _strings_of(count: int, validity: Buffer, offsets: Buffer, data: Buffer) -> pa.Array:
    buffers = [pa.py_buffer(validity) if len(validity) else None, pa.py_buffer(offsets), pa.py_buffer(data)]
    return pa.Array.from_buffers(pa.string(), count, buffers)


def _assemble_notes(encoded: list[Sequence[Buffer]], filled: Array) -> pa.Array:
    """The column of notes. Each part has numbered its notes by itself, so they are numbered anew."""
    code_of = {b"": -1}
    runs = [np.empty(0, np.int32)]
    for notes, run in itertools.groupby(encoded, lambda buffers: bytes(buffers[2])):
        new_codes = np.array([code_of.setdefault(note, len(code_of) - 1) for note in notes.split(b"\n")], np.int32)
        runs.append(new_codes[np.frombuffer(b"".join([part_codes for _, _, _, part_codes in run]), np.int32)])
    codes = np.full(len(filled), -1, np.int32)
    codes[filled] = np.concatenate(runs)
    return base.coded_strings(codes, [note.decode() for note in code_of if note])
