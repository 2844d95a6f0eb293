"""Streams one module's steps to remote learners through Ray Data.

Each learner executes a dataset of its own over a disjoint share of the row groups. A `streaming_split`
would make learners wait for each other in Ray Data while they also wait for each other's gradients.
"""

import functools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import ray
import tree
from ray.data import ExecutionResources

from rlrecord.dataset.chunk import Chunk
from rlrecord.ray_data.datasource import RowGroupDatasource
from rlrecord.replaying.steps import BatchColumns, ModuleSteps, full_batches

#: Ray Data takes a moment to start each pass, so a small share is repeated until it has this many batches.
_LEAST_BATCHES = 256
#: Ray's shuffle buffer holds a second copy while it shuffles, and blocks wait in front of it.
_BUFFER_SHARE = 3
_LEAST_WAITING_BYTES = 64 * 2**20

#: By `Chunk.key`, which of a row group's shuffled rows are meant.
Share = Mapping[Any, range]


@dataclass(frozen=True)
class LearnerStream:
    """One learner's batches, without end. Call it in that learner's process.

    An item travels as one fixed-size record, which Ray shuffles with a single copy whatever its nesting.

    Attributes:
        seed: The same for all learners, so that they agree on how to divide a row group.
        is_ordered: Whether blocks must arrive in the seed's order, though a slow task then holds up the others.
    """

    steps: ModuleSteps
    rank: int
    world_size: int
    seed: int
    is_ordered: bool
    memory_budget: int

    def __call__(self) -> Iterator[BatchColumns]:
        steps = self.steps
        share = share_of(steps.scan.chunks, self.rank, self.world_size, self.seed)
        chunks = [chunk for chunk in steps.scan.chunks if chunk.key in share]
        example = tree.map_structure(lambda rows: rows[:0].copy(), steps.items_of(chunks[0], 0))
        tables = self._tables(chunks, share, _record_dtype(example).itemsize)
        return full_batches((_unpacked(table, example) for table in tables), steps.batch_items)

    def _tables(self, chunks: list[Chunk], share: Share, item_bytes: int) -> Iterator[pa.Table]:
        steps, rng = self.steps, np.random.default_rng([self.seed, self.rank])
        budget = self.memory_budget // _BUFFER_SHARE
        affordable, own = max(steps.batch_items, budget // item_bytes), math.ceil(steps.items / self.world_size)
        repeats = max(1, min(_LEAST_BATCHES * steps.batch_items, affordable) // own)
        read = functools.partial(_read_records, work=ray.put((steps, share)), seed=self.seed, repeats=repeats)
        while True:
            dataset = RowGroupDatasource([chunks[i] for i in rng.permutation(len(chunks))], read).dataset()
            dataset.context.enable_progress_bars = False
            options = dataset.context.execution_options
            options.preserve_order = self.is_ordered
            waiting = max(budget, _LEAST_WAITING_BYTES)
            options.resource_limits = ExecutionResources.for_limits(object_store_memory=waiting)
            yield from dataset.iter_batches(
                batch_size=steps.batch_items,
                batch_format="pyarrow",
                local_shuffle_buffer_size=min(affordable, max(steps.batch_items, own * repeats)),
                local_shuffle_seed=int(rng.integers(2**32)),
            )


def share_of(chunks: list[Chunk], rank: int, world_size: int, seed: int) -> Share:
    """An equal part of the rows, from row groups chosen at random. Only one at each end is divided."""
    total = sum(chunk.rows for chunk in chunks)
    first = total * rank // world_size
    end = max(total * (rank + 1) // world_size, first + 1)
    share, start = {}, 0
    for index in np.random.default_rng(seed).permutation(len(chunks)):
        chunk = chunks[index]
        if rows := range(max(first - start, 0), min(end - start, chunk.rows)):
            share[chunk.key] = rows
        start += chunk.rows
    return share


def _read_records(chunk: Chunk, work: Any, seed: int, repeats: int) -> Iterator[pa.Table]:
    steps, share = _fetched(work)
    items = steps.items_of(chunk, seed)
    leaves, dtype, rows = tree.flatten(items), _record_dtype(items), share[chunk.key]
    start, stop = (row * len(leaves[0]) // chunk.rows for row in (rows.start, rows.stop))
    records = np.empty(max(stop - start, 1), dtype)
    for name, values in zip(dtype.names or (), leaves, strict=True):
        records[name] = values[start : start + len(records)]
    buffer = pa.py_buffer(np.tile(records.view(np.uint8), repeats))
    yield pa.table({"item": pa.Array.from_buffers(pa.binary(dtype.itemsize), len(records) * repeats, [None, buffer])})


@functools.lru_cache(maxsize=8)
def _fetched(reference: Any) -> tuple[ModuleSteps, Share]:
    """It holds every footer, so a worker unpickles it once, not for each row group."""
    work: tuple[ModuleSteps, Share] = ray.get(reference)
    return work


def _unpacked(table: pa.Table, example: BatchColumns) -> BatchColumns:
    dtype, packed = _record_dtype(example), table.column(0).combine_chunks()
    records = np.frombuffer(packed.buffers()[1], dtype, len(packed), packed.offset * dtype.itemsize)
    batch: BatchColumns = tree.unflatten_as(example, [records[name].copy() for name in dtype.names or ()])
    return batch


def _record_dtype(items: BatchColumns) -> np.dtype[np.void]:
    return np.dtype([(str(i), rows.dtype, rows.shape[1:]) for i, rows in enumerate(tree.flatten(items))])
