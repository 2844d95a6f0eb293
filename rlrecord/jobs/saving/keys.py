"""Giving a copy the `eps_id` and `t` that it needs to have the same trajectories as its selection.

Where ids are missing or used again, or there is no `t`, readers tell trajectories apart by all the rows around them.
A copy lacks the rows that a filter left out, so its keys have to tell by themselves.
"""

import itertools
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from rlrecord.common.arrays import Array, changes, ranges
from rlrecord.dataset.chunk import Chunk
from rlrecord.dataset.scan import Scan
from rlrecord.dataset.trajectories import unfiltered
from rlrecord.dataset.trajectories.index import Trajectories, narrow_index, stitch_scan
from rlrecord.dataset.trajectories.stitching import stitch
from rlrecord.errors import ConfigError
from rlrecord.format.columns import Column
from rlrecord.jobs.saving.views import NewColumn

#: For each chunk by its `key`, new columns by their names.
NewColumns = dict[Any, dict[str, NewColumn]]


def missing_keys(scan: Scan, *, ends_change: bool) -> tuple[NewColumns, list[str]]:
    """The keys that a copy of one run's selected steps needs, which are usually none; and what to warn of.

    Args:
        ends_change: Whether the copy has other flags for the ends of episodes, which then cannot tell them apart.
    """
    if unfiltered.ids_are_unique(scan):
        return {}, []
    alone = stitch_scan(scan)
    if not (ends_change or unfiltered.may_cut(scan) or order_tells_apart(alone)):
        return {}, []
    whole = stitch_scan(Scan(scan.groups))
    index = narrow_index(whole, scan)
    needs_order = order_tells_apart(index)
    needs_flags = ends_change and (not alone.is_keyed.all() or bool(alone.repeats.any()))
    facts = ("first_row", "length", "first_t", "missing")
    is_alike = all(np.array_equal(getattr(index, name), getattr(alone, name)) for name in facts)
    if is_alike and not (needs_flags or needs_order):
        return {}, []
    new: NewColumns = {chunk.key: {} for chunk in index.chunks}
    added = []
    if added_t := dict(_missing_t(index)):
        added.append("the column 't'")
        for key, column in added_t.items():
            new[key]["t"] = column
    has_hidden_gaps = (index.fragments.began_earlier & (index.missing[index.trajectory] > 0)).any()
    needs_ids = needs_flags or needs_order or has_hidden_gaps
    if needs_ids or not np.array_equal(stitch(index.fragments).trajectory, index.trajectory):
        added.append("an eps_id of its own for each episode that had none, or that of an earlier one")
        for key, column in _distinct_ids(index, whole):
            new[key]["eps_id"] = column
    cause = "With their steps in episode order" if is_alike else "Without the steps that are left out"
    cause = "With other flags at their ends" if needs_flags else cause
    return new, [
        f"{cause}, the trajectories of the run {index.actors[0].run_id!r} could not be told apart or would seem whole. "
        f"So the new dataset has {' and '.join(added)}."
    ]


def order_tells_apart(index: Trajectories) -> bool:
    """Whether some trajectories under one id would be stitched otherwise once each one's rows lie together.

    One that stops at a `t` where a later one sets in may be kept from it only by the rows that lay between.
    """
    fragments, stretches = index.fragments, index.stretches
    first = index.order[changes(index.stretch[index.order])]
    kept = np.flatnonzero(index.is_keyed[first])
    if not fragments.t[first[kept]].any():
        return False
    kept = kept[np.argsort(index.first_row[stretches.trajectory[kept]], kind="stable")]
    beginnings = {name: getattr(fragments, name)[first[kept]] for name in ("t", "written_at")}
    together = replace(fragments.take(stretches.last[kept]), rows=stretches.rows[kept], **beginnings)
    # Both number the trajectories in the order of their last stretches.
    return not np.array_equal(stitch(together).trajectory, np.cumsum(changes(stretches.trajectory[kept])) - 1)


def episode_of_each(index: Trajectories) -> Array:
    """For each trajectory, a number that only the other agents' trajectories in its episode share."""
    first, fragments = index.first, index.fragments
    writers = np.where(fragments.stays_with_writer[first], fragments.writer[first], -1).tolist()
    keys, has_id, actors = index.episode_keys(), index.eps_id.is_valid().to_pylist(), index.actor.tolist()
    uses: Counter[Any] = Counter()
    numbers: dict[Any, int] = {}
    episodes = np.empty(len(index), np.int64)
    for number in np.lexsort((index.first_row, fragments.written_at[first])).tolist():
        actor, name = index.actors[actors[number]], (keys[number], writers[number])
        # An agent is in an episode once, so where it meets an id again, a new episode has that id.
        seat = name, actor.policy_id if actor.agent_id is None else actor.agent_id, actor.agent_index
        uses[seat] += 1
        episodes[number] = numbers.setdefault((name, uses[seat]) if has_id[number] else number, len(numbers))
    return episodes


def _missing_t(index: Trajectories) -> Iterator[tuple[Any, NewColumn]]:
    """A `t` for each chunk that has rows without one. It stays null where it marks an episode that began earlier."""
    for number, chunk in enumerate(index.chunks):
        footer, spans = chunk.footer, index.spans(number)
        if index.fragments.began_earlier[spans.fragment].any():
            continue
        starts = index.fragments.t[spans.fragment] + spans.skipped
        if not all("t" in footer.layouts[entry.layout].index for entry in chunk.entries):
            yield chunk.key, NewColumn(_key_column("t", "int64"), partial(_counted, starts, spans.rows))
        elif not np.array_equal(chunk.numpy(["t"])["t"].reshape(-1), ranges(starts, spans.rows)):
            raise ConfigError(
                f"The column 't' of {chunk.source.location} does not count steps, so a copy could not show where the "
                "selection leaves some out. Select whole trajectories."
            )


def _distinct_ids(index: Trajectories, whole: Trajectories) -> Iterator[tuple[Any, NewColumn]]:
    """An `eps_id` for each chunk. The first episode with an id keeps it."""
    assert index.labels is not None
    episodes = episode_of_each(whole)[index.labels]
    # Where `t` is null, only another id can show a gap.
    stretches = np.where(index.fragments.began_earlier & (index.missing[index.trajectory] > 0), index.stretch, -1)
    _, firsts, of_fragment = np.unique(np.stack([episodes, stretches]), axis=1, return_index=True, return_inverse=True)
    old_ids = index.fragments.eps_id.take(firsts).to_pylist()
    is_text, taken = pa.types.is_string(index.fragments.eps_id.type), set(whole.eps_id.to_pylist())
    unused = (eps_id for eps_id in map(str if is_text else int, itertools.count()) if eps_id not in taken)
    ids, seen = [], {None}
    for eps_id in old_ids:
        ids.append(next(unused) if eps_id in seen else eps_id)
        seen.add(eps_id)
    of_fragments = pa.array(ids, index.fragments.eps_id.type).take(of_fragment.reshape(-1))
    column = _key_column("eps_id", "object" if is_text else of_fragments.to_numpy().dtype.name)
    for number, chunk in enumerate(index.chunks):
        spans = index.spans(number)
        yield chunk.key, NewColumn(column, partial(_repeated, of_fragments.take(spans.fragment), spans.rows))


def _key_column(name: str, dtype: str) -> Column:
    return Column(name, (name,), (), "text" if dtype == "object" else "scalar", dtype, dtype)


def _counted(starts: Array, counts: Array, chunk: Chunk) -> list[pa.Array]:
    return [pa.array(ranges(starts, counts))]


def _repeated(values: pa.Array, counts: Array, chunk: Chunk) -> list[pa.Array]:
    return [values.take(np.repeat(np.arange(len(counts)), counts))]
