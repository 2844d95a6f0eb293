"""One row group of one policy, narrowed by a selection: the unit that every reader reads."""

from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rlrecord.common.arrays import Array
from rlrecord.format import decode
from rlrecord.format.batch import Id
from rlrecord.format.columns import Column
from rlrecord.format.footer import Footer, PartEntry
from rlrecord.format.layout import EXTRAS_COLUMN, NOTES_PREFIX
from rlrecord.format.parts import DecodedPart, decode_parts, take_rows
from rlrecord.storage.footers import Source

#: Given a chunk with all the rows of its row group, says which to keep. It must be picklable.
RowFilter = Callable[["Chunk"], Array]
#: Names a part in any scan: its segment, its batch's id, and its position in that batch.
PartId = tuple[str, int, int]


class Selection(NamedTuple):
    """Which rows are wanted; None stands for all. Ids are compared as text.

    Old checkpoints hold these fields by position (see `old_names.py`), so their order must stay.

    Attributes:
        unwanted_parts: Those that meet the other conditions, but that none of the scans in a union selected.
    """

    policies: frozenset[str] | None = None
    agents: frozenset[str] | None = None
    phases: frozenset[str] | None = None
    iterations: frozenset[int] | None = None
    row_filters: tuple[RowFilter, ...] = ()
    runs: frozenset[str] | None = None
    unwanted_parts: frozenset[PartId] = frozenset()

    def wants(self, entry: PartEntry) -> bool:
        """Whether a part may have wanted rows, judged by the footer alone."""
        return (
            (self.phases is None or entry.phase in self.phases)
            and (self.iterations is None or entry.iteration in self.iterations)
            and (self.agents is None or any(map(self.wants_agent, entry.agents)))
        )

    def wants_policy(self, policy_id: Id) -> bool:
        return self.policies is None or str(policy_id) in self.policies

    def wants_run(self, footer: Footer) -> bool:
        return self.runs is None or footer.run_id in self.runs

    def wants_agent(self, agent: Id | None) -> bool:
        return self.agents is None or (agent is not None and str(agent) in self.agents)


@dataclass(frozen=True, eq=False)
class Chunk:
    """The selected rows of row group number `group` of a source.

    It reads only the columns that are asked for. A name that this chunk lacks is left out of results.
    """

    source: Source
    group: int
    selection: Selection = Selection()  # noqa: RUF009

    @property
    def footer(self) -> Footer:
        return self.source.footer

    @property
    def policy_id(self) -> Id:
        return self.footer.policy_id

    @property
    def place(self) -> tuple[int, int]:
        """Where the row group begins in its segment's written order."""
        return self.all_entries[0].key

    @property
    def key(self) -> tuple[str, str, int, int]:
        """Names the row group within its scan, in any process."""
        return (self.footer.segment, str(self.policy_id), *self.place)

    @property
    def all_entries(self) -> list[PartEntry]:
        """The footer's entry for each part of the row group, selected or not."""
        return self.footer.row_groups[self.group]

    @cached_property
    def entries(self) -> list[PartEntry]:
        """The parts with rows that the footer cannot rule out."""
        if not self.selection.wants_run(self.footer):
            return []
        return [entry for entry in self.all_entries if entry.rows and self._wants(entry)]

    def part_id(self, entry: PartEntry) -> PartId:
        return (self.footer.segment, *entry.key)

    def wanted_parts(self) -> list[bool]:
        """For each of `all_entries`, with rows or without, whether the footer cannot rule it out."""
        if not self.selection.wants_run(self.footer):
            return [False] * len(self.all_entries)
        # A part without rows may be listed in another policy's file.
        of_wanted_policy = [self.selection.wants_policy(layout.policy_id) for layout in self.footer.layouts]
        return [of_wanted_policy[entry.layout] and self._wants(entry) for entry in self.all_entries]

    @cached_property
    def rows(self) -> int:
        """The number of selected rows. Only a filter on rows makes it read anything."""
        if not self._splits_parts:
            return sum(entry.rows for entry in self.entries)
        mask = self.mask
        return self.footer.group_rows[self.group] if mask is None else int(mask.sum())

    @property
    def mask(self) -> Array | None:
        """Which of the row group's rows are selected, or None for all."""
        packed = self._packed_mask
        return None if packed is None else np.unpackbits(packed, count=self.footer.group_rows[self.group]).view(bool)

    def part_of_rows(self) -> Array:
        """For each selected row, the index of its part in `all_entries`."""
        entries, mask = self.all_entries, self.mask
        part = np.repeat(np.arange(len(entries)), [entry.rows for entry in entries])
        return part if mask is None else part[mask]

    def arrow(self, names: Iterable[str]) -> dict[str, pa.Array]:
        """The selected rows of columns in their stored types, with every row of `new_obs` filled in."""
        mask, schema = self.mask, self.footer.schema
        if mask is None:
            return self._read(names)
        if not mask.any():
            return {name: pa.array([], schema.field(name).type) for name in names if name in schema.names}
        keep = pa.array(mask)
        return {name: array.filter(keep) for name, array in self._read(names).items()}

    def numpy(self, names: Iterable[str]) -> dict[str, Array]:
        """The selected rows of columns in their own dtypes and shapes. See `decode.decode_column`."""
        names = [name for name in names if name in self.footer.schema.names]
        arrays = self.arrow([*names, *(NOTES_PREFIX + name for name in names)])
        columns = self.footer.columns
        return {
            name: self._decode(arrays, columns[name]) if name in columns else _context(arrays[name]) for name in names
        }

    def parts(self, keys: Collection[str] | None = None) -> Iterator[DecodedPart]:
        """The parts and slices as they were written. The file is read before the iterator returns.

        A part of which only some rows are selected comes with just those, and without padding,
        extras, or values per sequence.

        Args:
            keys: Only these top-level keys of each part.
        """
        footer, entries, wanted = self.footer, self.all_entries, self.wanted_parts()
        mask = self.mask if any(wanted) and self._splits_parts else None
        if not any(wanted) or (mask is not None and not mask.any()):
            return iter(())
        columns = footer.visible_columns
        names = [name for name, column in columns.items() if keys is None or column.path[0] in {*keys, "seq_lens"}]
        agent_column = ["agent_id"] if any(len(entry.agents) > 1 for entry in entries) else []
        arrays = self._read([*names, *(NOTES_PREFIX + name for name in names), EXTRAS_COLUMN, *agent_column])
        parts = decode_parts(footer, self.group, arrays, wanted)
        return parts if mask is None else _narrowed(parts, mask)

    def _wants(self, entry: PartEntry) -> bool:
        unwanted = self.selection.unwanted_parts
        return self.selection.wants(entry) and not (unwanted and self.part_id(entry) in unwanted)

    def _decode(self, arrays: dict[str, pa.Array], column: Column) -> Array:
        rows, name = decode.decode_column(arrays, column), column.name
        if column.shape != (-1,):
            return rows
        # Parts whose shapes have nothing in common share a flat column; each one's layout has its own shape.
        layouts, entries = self.footer.layouts, self.all_entries
        shapes = [layout.leaves[layout.index[name]].form.shape if name in layout.index else () for layout in layouts]
        if any(len(shape) > 1 for shape in shapes):
            for row, layout in enumerate(np.array([entry.layout for entry in entries])[self.part_of_rows()]):
                rows[row] = None if rows[row] is None else rows[row].reshape(shapes[layout])
        return rows

    def _read(self, names: Iterable[str]) -> dict[str, pa.Array]:
        """All the row group's rows. A column that follows another, as `new_obs` does `obs`, is filled in from it."""
        footer, stored = self.footer, set(self.footer.schema.names)
        names = [name for name in dict.fromkeys(names) if name in stored]
        follows = {name: column.follows for name in names if (column := footer.columns.get(name)) and column.follows}
        arrays = self.source.read(self.group, stored & {*names, *follows.values()})
        for name, followed in follows.items():
            if followed in arrays:
                arrays[name] = decode.refill(footer, self.group, footer.columns[name], arrays[name], arrays[followed])
        return {name: arrays[name] for name in names}

    @cached_property
    def _has_unwanted_agents(self) -> bool:
        wants = self.selection.wants_agent
        return self.selection.agents is not None and not all(wants(a) for entry in self.entries for a in entry.agents)

    @property
    def _splits_parts(self) -> bool:
        """Whether the selection may keep only some of a part's rows, which the footer cannot tell."""
        return bool(self.selection.row_filters) or self._has_unwanted_agents

    @cached_property
    def _packed_mask(self) -> Array | None:
        """`mask` as it is cached: a bit for each row."""
        entries, selection = self.all_entries, self.selection
        wanted = list(map(self._wants, entries)) if selection.wants_run(self.footer) else [False] * len(entries)
        if all(wanted) and not self._splits_parts:
            return None
        mask = np.repeat(wanted, [entry.rows for entry in entries])
        if self._has_unwanted_agents:
            agents = self.source.read(self.group, ["agent_id"])["agent_id"]
            mask &= pc.is_in(agents, pa.array(selection.agents, pa.string())).to_numpy(zero_copy_only=False)
        for row_filter in selection.row_filters:
            if mask.any():
                mask &= row_filter(Chunk(self.source, self.group))
        return None if mask.all() else np.packbits(mask)


@dataclass(frozen=True, eq=False)
class KeptRows:
    """A `RowFilter` whose rows are already chosen: by `Chunk.key`, packed bits for each row group that keeps any."""

    bits: dict[Any, Array]

    def __call__(self, chunk: Chunk) -> Array:
        rows, bits = chunk.rows, self.bits.get(chunk.key)
        return np.zeros(rows, bool) if bits is None else np.unpackbits(bits, count=rows).view(bool)


def _narrowed(parts: Iterator[DecodedPart], mask: Array) -> Iterator[DecodedPart]:
    for decoded in parts:
        kept = mask[decoded.start : decoded.start + decoded.rows]
        if kept.any():
            yield decoded if kept.all() else take_rows(decoded, kept)


def _context(array: pa.Array) -> Array:
    """A context column in NumPy. Ints with nulls are masked, since NumPy would make them floats."""
    if pa.types.is_integer(array.type) and array.null_count:
        return np.ma.MaskedArray(array.fill_null(0).to_numpy(), array.is_null().to_numpy(zero_copy_only=False))
    return np.asarray(array.to_numpy(zero_copy_only=False))
