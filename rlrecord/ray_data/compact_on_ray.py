"""Running `compact`'s tasks on Ray Data."""

import functools
import pickle
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import pyarrow as pa
import ray.data

from rlrecord.errors import RLRecordError


def map_on_ray(function: Callable[[Any], Any], tasks: Sequence[Any]) -> Iterator[Any]:
    """A block for each task. Connects as `ray.init()` does, unless the caller has already."""
    blocks = ray.data.from_arrow([_block(task) for task in tasks])
    results = blocks.map_batches(functools.partial(_run, function), batch_size=None, batch_format="pyarrow")
    for row in results.iter_rows():
        result = pickle.loads(row["item"])
        if isinstance(result, RLRecordError):
            raise result
        yield result


def _run(function: Callable[[Any], Any], block: pa.Table) -> Iterator[pa.Table]:
    for task in block["item"].to_pylist():
        try:
            yield _block(function(pickle.loads(task)))
        except RLRecordError as error:  # Sent as a result, or Ray would bury its message in a traceback.
            yield _block(error)


def _block(item: Any) -> pa.Table:
    return pa.table({"item": pa.array([pickle.dumps(item)], pa.large_binary())})
