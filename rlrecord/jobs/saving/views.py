"""Row groups as a copy is to hold them: with only the selected rows, and with any columns that are new."""

import copy
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, cast

import numpy as np
import pyarrow as pa

from rlrecord.common.arrays import Array
from rlrecord.dataset.chunk import Chunk, KeptRows, Selection
from rlrecord.dataset.env_view import SourceView
from rlrecord.dataset.trajectories.index import Trajectories
from rlrecord.format.codecs.base import valid_rows
from rlrecord.format.columns import Column
from rlrecord.format.footer import PartEntry
from rlrecord.format.layout import EXTRAS_COLUMN, NOTES_PREFIX, Form, Layout, Leaf, layout_of_leaves
from rlrecord.storage.footers import Source

_LOST_STATES = (
    "The selection cuts through sequences of seq_lens. Their recurrent states would then belong to other steps, so "
    "the batches that are cut are saved without seq_lens and states. To keep them, select whole trajectories."
)


class NewColumn(NamedTuple):
    """A column that is added to a chunk, or that replaces one.

    Attributes:
        read: Given the chunk, gives the column's selected rows, and then their notes if it has any. It is picklable.
    """

    column: Column
    read: Callable[[Chunk], Sequence[pa.Array]]


@dataclass
class Edit:
    """How a chunk's copy differs from it, apart from the rows that are not selected.

    Attributes:
        run, policy: What its footer is to say.
        removed: The names of the columns that it lacks.
    """

    run: dict[str, Any]
    policy: dict[str, Any]
    new: dict[str, NewColumn] = field(default_factory=dict)
    removed: Collection[str] = ()


def viewed(index: Trajectories, edits: Sequence[Edit]) -> tuple[Trajectories, list[str]]:
    """The index with a view in place of each chunk, given an edit for each; and what to warn of."""
    counts = [np.bincount(chunk.part_of_rows(), minlength=len(chunk.all_entries)) for chunk in index.chunks]
    whole_slices = Counter(
        _part_key(chunk, entry)
        for chunk, edit, rows in zip(index.chunks, edits, counts, strict=True)
        for entry, kept in zip(chunk.all_entries, rows.tolist(), strict=True)
        if entry.sliced and kept == entry.rows and not (edit.new or edit.removed)
    )
    views = [_EditedGroup.of(*each, whole_slices) for each in zip(index.chunks, edits, counts, strict=True)]
    index = copy.copy(index)
    index.chunks = [Chunk(cast(Source, view), 0) for view in views]
    return index, [_LOST_STATES] if any(view.loses_states.any() for view in views) else []


@dataclass
class _EditedGroup(SourceView):
    """A `Source` whose one row group is the selected rows of another's.

    Attributes:
        selected: Those rows. It knows nothing of other row groups, so a task on another machine gets little.
        loses_extras, loses_states: For each of the footer's entries, whether its part is copied without those.
    """

    selected: Chunk
    new: Mapping[str, NewColumn]
    loses_extras: Array
    loses_states: Array

    @classmethod
    def of(cls, chunk: Chunk, edit: Edit, rows: Array, whole_slices: Mapping[Any, int]) -> "_EditedGroup":
        """`rows` counts the selected rows of each part, and `whole_slices` each part's slices that stay as they are."""
        footer, source, mask = chunk.footer, chunk.source, chunk.mask
        is_edited, cuts_sequences = bool(edit.new or edit.removed), _cuts_sequences(chunk)
        agents = _selected_agents(chunk, rows)
        layouts: dict[Layout, int] = {}
        loosened: dict[tuple[int, bool], Layout] = {}
        entries, loses_extras, loses_states = [], [], []
        for part in np.flatnonzero(rows).tolist():
            entry, is_cut = chunk.all_entries[part], bool(cuts_sequences[part])
            layout = footer.layouts[entry.layout]
            is_whole = whole_slices[_part_key(chunk, entry)] == entry.sliced[1] if entry.sliced else True
            is_loose = is_edited or not is_whole or rows[part] < entry.rows
            if is_loose:
                if (entry.layout, is_cut) not in loosened:
                    loosened[entry.layout, is_cut] = _loosened(layout, edit, keeps_states=not is_cut)
                loses_states.append(is_cut or bool(layout.per_part))
                layout = loosened[entry.layout, is_cut]
                # An episode object cannot be rebuilt without its extras.
                kind = "columns" if entry.kind.endswith("Episode") else entry.kind
                env_steps = entry.env_steps if rows[part] == entry.rows and not entry.sliced else None
                entry = entry._replace(rows=int(rows[part]), kind=kind, env_steps=env_steps, sliced=None)
            else:
                loses_states.append(False)
            loses_extras.append(is_loose)
            number = layouts.setdefault(layout, len(layouts))
            entries.append(entry._replace(layout=number, agents=agents.get(part, entry.agents)))
        columns = _edited_columns(footer.columns, edit, layouts) if is_edited else footer.columns
        footer = replace(
            footer, run=edit.run, policy=edit.policy, columns=columns, layouts=list(layouts), row_groups=[entries]
        )
        selection = Selection() if mask is None else Selection(row_filters=(KeptRows({chunk.key: np.packbits(mask)}),))
        selected = Chunk(source, chunk.group, selection)
        return cls(source, footer, selected, edit.new, np.array(loses_extras), np.array(loses_states))

    def read(self, group: int, names: Collection[str]) -> dict[str, pa.Array]:
        column_of = {name: name.removeprefix(NOTES_PREFIX) for name in names}
        arrays = self.selected.arrow(name for name in names if column_of[name] not in self.new)
        for name in self.new.keys() & column_of.values():
            arrays.update(zip((name, NOTES_PREFIX + name), self.new[name].read(self.selected), strict=False))
        for name in names:
            if name == EXTRAS_COLUMN:
                arrays[name] = self._without(arrays[name], self.loses_extras)
            elif (column := self.footer.columns.get(column_of[name])) and column.per != "step":
                arrays[name] = self._without(arrays[name], self.loses_states)
        return {name: arrays[name] for name in names}

    def group_bytes(self, group: int) -> int:
        share = self.footer.group_rows[0] / self.stored.footer.group_rows[self.selected.group]
        return int(self.stored.group_bytes(self.selected.group) * share)

    def check(self, group: int) -> None:
        self.stored.check(self.selected.group)

    def _without(self, array: pa.Array, parts: Array) -> pa.Array:
        """The array with nulls in the rows of these parts."""
        if not parts.any():
            return array
        is_null = np.repeat(parts, [entry.rows for entry in self.footer.entries])
        return array.take(pa.array(np.arange(len(array)), mask=is_null))


def _part_key(chunk: Chunk, entry: PartEntry) -> tuple[str, int, int]:
    """What the slices of one part share."""
    return chunk.footer.segment, entry.batch_id, entry.position - (entry.sliced[0] if entry.sliced else 0)


def _cuts_sequences(chunk: Chunk) -> Array:
    """For each of a chunk's parts, whether only some steps of one of its sequences are selected."""
    footer, entries, mask = chunk.footer, chunk.all_entries, chunk.mask
    is_cut = np.zeros(len(entries), bool)
    if mask is not None and "seq_lens" in footer.columns:
        part = np.repeat(np.arange(len(entries)), [entry.rows for entry in entries])
        goes_on = ~valid_rows(Chunk(chunk.source, chunk.group).arrow(["seq_lens"])["seq_lens"])[1:]
        is_cut[part[1:][goes_on & (mask[1:] != mask[:-1]) & (part[1:] == part[:-1])]] = True
        is_cut &= ["seq_lens" in footer.layouts[entry.layout].index for entry in entries]
    return is_cut


def _selected_agents(chunk: Chunk, rows: Array) -> dict[int, list[Any]]:
    """For each part with several agents that loses rows, the agents that are left."""
    entries, ends = chunk.all_entries, np.cumsum(rows)
    parts = [part for part, entry in enumerate(entries) if len(entry.agents) > 1 and 0 < rows[part] < entry.rows]
    if not parts:
        return {}
    names, agents = chunk.arrow(["agent_id"])["agent_id"], {}
    for part in parts:
        left = set(names[ends[part] - rows[part] : ends[part]].unique().to_pylist())
        agents[part] = [agent for agent in entries[part].agents if (None if agent is None else str(agent)) in left]
    return agents


def _loosened(layout: Layout, edit: Edit, *, keeps_states: bool) -> Layout:
    """The layout of a part that has no extras, and so no padding, with the edit's columns."""
    leaves = {
        leaf.name: replace(leaf, form=leaf.form._replace(padded=False))
        for leaf in layout.leaves
        if leaf.name not in edit.removed and (leaf.form.per == "step" or (keeps_states and leaf.form.per == "sequence"))
    }
    for name, (column, _) in edit.new.items():
        if column.holds_objects:
            form = Form(column.encoding, "object", is_list=name not in leaves or leaves[name].form.is_list)
        else:
            form = Form("ragged" if column.is_ragged else "array", column.dtype, column.shape)
        leaves[name] = Leaf(name, column.path, column.nesting, form)
    return layout_of_leaves(layout.policy_id, leaves.values())


def _edited_columns(old: dict[str, Column], edit: Edit, layouts: Collection[Layout]) -> dict[str, Column]:
    columns = {name: column for name, column in old.items() if name not in edit.removed}
    columns |= {name: new.column for name, new in edit.new.items()}
    # A wide `new_obs` follows `obs` for as long as they have one form, whichever of them is new.
    follows = {leaf.name: leaf.follows or leaf.follows_once_sealed for layout in layouts for leaf in layout.leaves}
    return {name: replace(column, follows=follows.get(name)) for name, column in columns.items()}
