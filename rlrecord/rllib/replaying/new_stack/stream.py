"""Streams one module's steps to remote learners through Ray Data, for `shuffle="stream"`.

Each learner executes a dataset of its own over a disjoint shard of the row groups. A `streaming_split`
would make learners wait for each other in Ray Data while they also wait for each other's gradients.
"""

import functools
import math
from collections.abc import Iterator, Mapping
from typing import Any, cast

import numpy as np
import pyarrow as pa
import ray
import tree
from ray.data import ExecutionResources

from rlrecord.dataset.chunk import Chunk
from rlrecord.ray_data.datasource import RowGroupDatasource
from rlrecord.replaying.steps import BatchColumns, ModuleSteps, ReaderShard, full_batches

#: Ray Data takes a moment to start each pass, so a small shard is repeated until it has this many batches.
_LEAST_BATCHES = 256
#: Ray's shuffle buffer holds a second copy while it shuffles, and blocks wait in front of it.
_BUDGET_PER_BUFFER = 3
_LEAST_WAITING_BYTES = 64 * 2**20

#: By `Chunk.key`, which of a chunk's shuffled rows are in a learner's shard.
ShardRows = Mapping[Any, range]


def stream_batches(steps: ModuleSteps, shard: ReaderShard, shared_seed: int) -> Iterator[BatchColumns]:
    """One learner's batches, without end. Call it in that learner's process.

    A unit travels as one struct of a fixed size, which Ray shuffles with a single copy whatever its nesting. If the
    shard has a seed, blocks arrive in that seed's order, though a slow task then holds up the others.

    Args:
        shared_seed: A seed that is the same for all learners, so that they agree on how to divide a row group.
    """
    shard_rows = shard_of(steps.scan.chunks, shard.rank, shard.world_size, shared_seed)
    chunks = [chunk for chunk in steps.scan.chunks if chunk.key in shard_rows]
    example = tree.map_structure(lambda rows: rows[:0].copy(), steps.units_of(chunks[0], 0))
    budget = shard.memory_budget // _BUDGET_PER_BUFFER
    affordable = max(steps.batch_units, budget // _struct_dtype(example).itemsize)
    shard_units = math.ceil(steps.units / shard.world_size)
    repeats = max(1, min(_LEAST_BATCHES * steps.batch_units, affordable) // shard_units)

    def tables() -> Iterator[pa.Table]:
        rng = np.random.default_rng([shared_seed, shard.rank])
        read = functools.partial(_read_packed, work=ray.put((steps, shard_rows)), seed=shared_seed, repeats=repeats)
        while True:
            dataset = RowGroupDatasource([chunks[i] for i in rng.permutation(len(chunks))], read).dataset()
            dataset.context.enable_progress_bars = False
            options = dataset.context.execution_options
            options.preserve_order = shard.seed is not None
            waiting = max(budget, _LEAST_WAITING_BYTES)
            options.resource_limits = ExecutionResources.for_limits(object_store_memory=waiting)
            yield from dataset.iter_batches(
                batch_size=steps.batch_units,
                batch_format="pyarrow",
                local_shuffle_buffer_size=min(affordable, max(steps.batch_units, shard_units * repeats)),
                local_shuffle_seed=int(rng.integers(2**32)),
            )

    return full_batches((_unpacked(table, example) for table in tables()), steps.batch_units)


def shard_of(chunks: list[Chunk], rank: int, world_size: int, seed: int) -> ShardRows:
    """One learner's equal shard of the rows, from chunks chosen at random. Only one at each end is divided."""
    total = sum(chunk.rows for chunk in chunks)
    first = total * rank // world_size
    end = max(total * (rank + 1) // world_size, first + 1)
    shard, start = {}, 0
    for index in np.random.default_rng(seed).permutation(len(chunks)):
        chunk = chunks[index]
        if rows := range(max(first - start, 0), min(end - start, chunk.rows)):
            shard[chunk.key] = rows
        start += chunk.rows
    return shard


def _read_packed(chunk: Chunk, work: Any, seed: int, repeats: int) -> Iterator[pa.Table]:
    """A read task: the shard's units of one chunk, `repeats` times over, as one column of structs."""
    steps, shard = _fetched(work)
    units = steps.units_of(chunk, seed)
    leaves, dtype, rows = tree.flatten(units), _struct_dtype(units), shard[chunk.key]
    start, stop = (row * len(leaves[0]) // chunk.rows for row in (rows.start, rows.stop))
    structs = np.empty(max(stop - start, 1), dtype)
    for name, values in zip(dtype.names or (), leaves, strict=True):
        structs[name] = values[start : start + len(structs)]
    buffer = pa.py_buffer(np.tile(structs.view(np.uint8), repeats))
    yield pa.table({"unit": pa.Array.from_buffers(pa.binary(dtype.itemsize), len(structs) * repeats, [None, buffer])})


def _unpacked(table: pa.Table, example: BatchColumns) -> BatchColumns:
    dtype, packed = _struct_dtype(example), table.column(0).combine_chunks()
    structs = np.frombuffer(packed.buffers()[1], dtype, len(packed), packed.offset * dtype.itemsize)
    return cast(BatchColumns, tree.unflatten_as(example, [structs[name].copy() for name in dtype.names or ()]))


def _struct_dtype(units: BatchColumns) -> np.dtype[np.void]:
    return np.dtype([(str(i), rows.dtype, rows.shape[1:]) for i, rows in enumerate(tree.flatten(units))])


@functools.lru_cache(maxsize=8)
def _fetched(reference: Any) -> tuple[ModuleSteps, ShardRows]:
    """`ray.get`, cached: `ModuleSteps` holds every footer, so a worker should not unpickle it for each chunk."""
    return cast(tuple[ModuleSteps, ShardRows], ray.get(reference))
