"""A journal's parts once the journal is gone, taken back from the files that it was sealed into.

A scan has planned its row groups and their types from the journal. The files may have others, and later batches too,
so each part is brought back to the form that it had in the journal.
"""

from collections.abc import Collection, Iterator, Sequence
from typing import Any

import numpy as np

from rlrecord.errors import ReadError
from rlrecord.format.codecs.base import Buffer, LeafDecoder
from rlrecord.format.decode import refill
from rlrecord.format.encode import EncodedPart, encode_leaves
from rlrecord.format.footer import PartEntry
from rlrecord.format.layout import NOTES_PREFIX, Form, Layout
from rlrecord.format.parts import agents_of
from rlrecord.storage.file_plan import PlannedPart
from rlrecord.storage.files import store
from rlrecord.storage.files.location import Location, policy_folder, segment_of
from rlrecord.storage.parquet.reading import ParquetFile


def open_sealed(file: Location) -> ParquetFile:
    return ParquetFile.open(file, file.fs.size(file.path))


def without_values(part: PlannedPart) -> EncodedPart:
    """All of a part that the head of its record tells."""
    _, _, extras, *_ = part.stored_in.head["parts"][part.entry.position]
    return EncodedPart(part.layout, part.entry.rows, part.entry.agents, [()] * (len(part.layout.leaves) + 1), extras)


class SealedParts:
    """The parts in the files of one segment of a dataset. A policy's files are looked for when they are needed."""

    def __init__(self, root: Location, segment: str) -> None:
        self._root = root
        self._segment = segment
        #: By a part's `key`: its file, its row group, and its first row there.
        self._places: dict[tuple[int, int], tuple[ParquetFile, int, int]] = {}

    def load(self, parts: Sequence[PlannedPart], names: Collection[str] | None) -> Iterator[EncodedPart]:
        """Each part, with the buffers of these columns at least. A row group is read once for adjacent parts."""
        row_group = None
        for part in parts:
            encoded = without_values(part)
            if encoded.rows:
                file, group, start = self._place_of(part)
                if row_group is None or row_group.file is not file or row_group.group != group:
                    row_group = _RowGroup(file, group, names)
                encoded.buffers = row_group.encode(part.entry, part.layout, slice(start, start + encoded.rows))
            yield encoded.as_bytes()

    def _place_of(self, part: PlannedPart) -> tuple[ParquetFile, int, int]:
        folder = self._root / policy_folder(part.layout.policy_id)
        if part.entry.key not in self._places:
            with folder.driver_errors(ReadError, "read"):
                for name in store.names_in(folder):
                    if name.endswith(".parquet") and segment_of(name) == self._segment:
                        self._add(open_sealed(folder / name))
        if part.entry.key not in self._places:
            raise ReadError(
                f"Cannot read {self._root}: the journal of segment {self._segment} has gone since the dataset was "
                f"opened, and no file in {folder.name} has its batch {part.entry.batch_id}. Open the dataset again."
            )
        return self._places[part.entry.key]

    def _add(self, file: ParquetFile) -> None:
        for group, entries in enumerate(file.footer.row_groups):
            start = 0
            for entry in entries:
                self._places[entry.key] = file, group, start
                start += entry.rows


class _RowGroup:
    """Some columns of a sealed row group, and those that assembling them takes."""

    def __init__(self, file: ParquetFile, group: int, names: Collection[str] | None) -> None:
        self.file, self.group = file, group
        footer = file.footer
        wanted = set(footer.columns) if names is None else {name.removeprefix(NOTES_PREFIX) for name in names}
        wanted.add("seq_lens")
        wanted |= {column.follows for name, column in footer.columns.items() if name in wanted and column.follows}
        stored = {*wanted, *(NOTES_PREFIX + name for name in wanted), "agent_id"}.intersection(footer.schema.names)
        self._arrays = arrays = file.read(group, stored)
        for name, column in footer.columns.items():
            if name in arrays and column.follows in arrays:
                arrays[name] = refill(footer, group, column, arrays[name], arrays[column.follows])
        self._agent_names = arrays["agent_id"].dictionary_encode(null_encoding="encode")
        self._decoders: dict[tuple[str, Form], LeafDecoder] = {}

    def encode(self, entry: PartEntry, layout: Layout, rows: slice) -> list[Sequence[Buffer]]:
        """The buffers of the part in these rows. A leaf that was not read has none."""
        values: list[Any] = [None] * len(layout.leaves)
        for name, index in layout.stored_index.items():
            if name in self._arrays:
                values[index] = self._decoder(name, layout.leaves[index].form)(rows)
        # What could not be stored was told to the writer's caller, and is text by now.
        buffers = encode_leaves(layout, values, lambda *_: None)
        if len(entry.agents) == 1:
            return [*buffers, ()]
        code_of = {agent: code for code, agent in enumerate(entry.agents)}
        agents = agents_of(entry, self._agent_names, rows)
        return [*buffers, (np.fromiter(map(code_of.__getitem__, agents), np.int32),)]

    def _decoder(self, name: str, form: Form) -> LeafDecoder:
        if (name, form) not in self._decoders:
            column, notes = self.file.footer.columns[name], self._arrays.get(NOTES_PREFIX + name)
            self._decoders[name, form] = column.codec.leaf_decoder(column, form, self._arrays[name], notes)
        return self._decoders[name, form]
