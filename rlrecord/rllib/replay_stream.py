"""Streams one module's steps to remote learners through Ray Data."""

import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import ray
import tree

from rlrecord.dataset.chunk import Chunk
from rlrecord.rllib.ray_data import RowGroupDatasource
from rlrecord.rllib.replay_steps import Columns, ModuleSteps, full_batches

#: Ray Data takes a moment to start each pass, so a small dataset is repeated to give a learner this many batches.
_LEAST_BATCHES = 64
#: Ray's shuffle buffer holds a second copy while it shuffles, and blocks wait in front of it.
_BUFFER_SHARE = 3


@dataclass(frozen=True)
class Stream:
    """One learner's share. Call it in that learner's process, and in all the others at the same time.

    An item travels as one fixed-size record, which Ray shuffles with a single copy whatever its nesting.
    """

    split: Any
    example: Columns
    batch_items: int
    buffer_items: int
    seed: int

    def __call__(self) -> Iterator[Columns]:
        return full_batches(map(self._unpacked, self._tables()), self.batch_items)

    def _tables(self) -> Iterator[pa.Table]:
        for epoch in itertools.count():
            yield from self.split.iter_batches(
                batch_size=self.batch_items,
                batch_format="pyarrow",
                local_shuffle_buffer_size=self.buffer_items,
                local_shuffle_seed=(self.seed + epoch) % 2**32,
            )

    def _unpacked(self, table: pa.Table) -> Columns:
        dtype, packed = _record_dtype(self.example), table.column(0).combine_chunks()
        records = np.frombuffer(packed.buffers()[1], dtype, len(packed), packed.offset * dtype.itemsize)
        batch: Columns = tree.unflatten_as(self.example, [records[name].copy() for name in dtype.names or ()])
        return batch


def streams(steps: ModuleSteps, nodes: list[str], *, seed: int | None, memory_budget: int) -> list[Stream]:
    """Disjoint, equal shares for the learners on these nodes. Row groups are read in a new order in each pass."""
    learners, rng = len(nodes), np.random.default_rng(seed)
    first = next(items for chunk in steps.scan.chunks for items in steps.items_of(chunk, 0))
    example = tree.map_structure(lambda rows: rows[:0].copy(), first)
    affordable = memory_budget // (_BUFFER_SHARE * _record_dtype(example).itemsize)
    wanted = max(steps.batch_items, min(_LEAST_BATCHES * steps.batch_items, affordable))
    repeats = math.ceil(wanted * learners / steps.items)
    read = functools.partial(_read_records, steps=ray.put(steps), seed=int(rng.integers(2**32)), repeats=repeats)
    dataset = RowGroupDatasource(steps.scan.chunks, read, rng=rng.spawn(1)[0]).dataset()
    dataset.context.enable_progress_bars = False
    dataset.context.execution_options.preserve_order = seed is not None
    buffer_items = max(steps.batch_items, min(affordable, math.ceil(steps.items * repeats / learners)))
    splits = dataset.streaming_split(learners, equal=True, locality_hints=None if seed is not None else nodes)
    return [Stream(split, example, steps.batch_items, buffer_items, int(rng.integers(2**32))) for split in splits]


def _read_records(chunk: Chunk, steps: Any, seed: int, repeats: int) -> Iterator[pa.Table]:
    for items in _fetched(steps).items_of(chunk, seed):
        leaves, dtype = tree.flatten(items), _record_dtype(items)
        records = np.empty(len(leaves[0]), dtype)
        for name, rows in zip(dtype.names or (), leaves, strict=True):
            records[name] = rows
        buffer = pa.py_buffer(np.tile(records.view(np.uint8), repeats))
        yield pa.table(
            {"item": pa.Array.from_buffers(pa.binary(dtype.itemsize), len(records) * repeats, [None, buffer])}
        )


@functools.lru_cache(maxsize=8)
def _fetched(reference: Any) -> ModuleSteps:
    """It holds every footer, so a worker unpickles it once, not for each row group."""
    steps: ModuleSteps = ray.get(reference)
    return steps


def _record_dtype(items: Columns) -> np.dtype[np.void]:
    return np.dtype([(str(i), rows.dtype, rows.shape[1:]) for i, rows in enumerate(tree.flatten(items))])
