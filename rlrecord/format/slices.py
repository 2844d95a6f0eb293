"""Cutting a part that is too large for one row group into slices. `parts.join_slices` makes it whole again."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from rlrecord.format.assemble import seq_lens_of
from rlrecord.format.batch import Id
from rlrecord.format.codecs import codec_for
from rlrecord.format.codecs.base import Buffer
from rlrecord.format.encode import EncodedPart


def cut_part(part: EncodedPart, slice_bytes: int) -> list[EncodedPart]:
    """A part with flat buffers as slices of about this size. No row or sequence is divided, so it may stay whole."""
    slices = list(_slices(part, slice_bytes))
    if len(slices) > 1:
        for index, one in enumerate(slices):
            one.sliced = index, len(slices)
    return slices


def _slices(part: EncodedPart, slice_bytes: int) -> Iterator[EncodedPart]:
    leaves = part.layout.leaves
    # The part is cut between its sequences if it has any, and otherwise between its rows.
    has_sequences = any(leaf.form.per == "sequence" for leaf in leaves)
    starts = np.append(0, np.cumsum(seq_lens_of(part))) if has_sequences else np.arange(part.rows + 1)
    count = min(-(-(part.size - len(part.extras or "")) // slice_bytes), len(starts) - 1)
    if count < 2:
        yield part
        return
    sequence_bounds = np.arange(count + 1) * (len(starts) - 1) // count
    bounds = {"sequence": sequence_bounds.tolist(), "step": starts[sequence_bounds].tolist()}
    by_leaf = []
    for leaf, buffers in zip(leaves, part.buffers, strict=False):
        followed = part.buffers[part.layout.index[leaf.follows]][0] if leaf.follows else None
        by_leaf.append(codec_for(leaf.form).cut(leaf, buffers, bounds[leaf.form.per], followed) if buffers else None)
    for start, stop in itertools.pairwise(bounds["step"]):
        agents, agent_buffers = _agents_among(part, slice(start, stop))
        own = [*(next(cut) if cut else () for cut in by_leaf), agent_buffers]
        one = EncodedPart(part.layout, stop - start, agents, own, None if start else part.extras).as_bytes()
        # Rows differ in size, as when a few have images in their infos.
        yield from _slices(one, slice_bytes) if one.size > 2 * slice_bytes else [one]


def _agents_among(part: EncodedPart, rows: slice) -> tuple[list[Id | None], Sequence[Buffer]]:
    """The distinct agents of these rows and, if there are several, a buffer with each row's index into them."""
    if not part.buffers[-1]:
        return part.agents, ()
    used, codes = np.unique(np.frombuffer(part.buffers[-1][0], np.int32)[rows], return_inverse=True)
    return [part.agents[code] for code in used], (codes.astype(np.int32),) if len(used) > 1 else ()
