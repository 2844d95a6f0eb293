"""A sampler as a torch `IterableDataset`. Only `Sampler.to_torch` imports this module."""

from collections.abc import Generator
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterableDataset, get_worker_info

from rlrecord.dataset.sampling.sampler import Sampler
from rlrecord.format.dtypes import is_small_float

_MAX_WORKERS = 1024


class TorchDataset(IterableDataset):
    """Yields whole batches, so give `batch_size=None` to its `DataLoader`. Each pass has a new order.

    Numbers become tensors without a copy. Text, objects and times become lists, and so does a column
    that some steps of the batch lack, with None for those, since a tensor would hide that.
    """

    def __init__(self, sampler: Sampler, epoch: int, epochs: int) -> None:
        self._sampler = sampler
        #: Each worker's sampler is kept, so that a persistent worker loads its shard only once.
        self._by_worker: dict[tuple[int, int], Sampler] = {}
        self._epochs = epochs
        # Workers get a copy of this object for each pass, so only shared memory can count the passes.
        # Each has its own counter, since they begin at different moments.
        self._next_epoch = torch.full((_MAX_WORKERS,), epoch, dtype=torch.int64).share_memory_()

    def set_epoch(self, epoch: int) -> None:
        """Begin the next pass with this epoch, also in persistent workers."""
        self._sampler.set_epoch(epoch)
        self._next_epoch.fill_(epoch)

    def __iter__(self) -> Generator[dict[str, Any], None, None]:
        info = get_worker_info()
        worker, workers = (0, 1) if info is None else (info.id, info.num_workers)
        if info is not None and (worker, workers) not in self._by_worker:
            self._by_worker[worker, workers] = self._sampler._for_worker(worker, workers)
        sampler = self._sampler if info is None else self._by_worker[worker, workers]
        epoch = int(self._next_epoch[worker])
        # A later loader may have more workers.
        self._next_epoch[worker::workers] = epoch + self._epochs
        return sampler._batches(epoch, _convert)


def _convert(value: Any) -> Any:
    """A batch or a column in tensors and lists. Unlike `map_tree`, it keeps the class of an `OrderedDict`."""
    if isinstance(value, dict):
        return type(value)({key: _convert(item) for key, item in value.items()})
    if isinstance(value, tuple):
        return tuple(map(_convert, value))
    if value.dtype == object:
        return _in_objects(value.tolist())
    if np.ma.isMaskedArray(value):
        return value.tolist()
    dtype = value.dtype
    if is_small_float(dtype):
        if not hasattr(torch, dtype.name):
            return torch.from_numpy(value.astype(np.float32))
        return torch.from_numpy(value.view(f"i{dtype.itemsize}")).view(getattr(torch, dtype.name))
    if dtype.kind not in "biufc" or dtype.char in "gG":
        return value.tolist()
    return torch.from_numpy(value if dtype.isnative else value.astype(dtype.newbyteorder("=")))


def _in_objects(value: Any) -> Any:
    """Convert the NumPy values inside lists and dicts that a `DataLoader` would fail to make tensors of."""
    if isinstance(value, np.ndarray | np.generic):
        dtype = value.dtype
        is_refused = is_small_float(dtype) or not dtype.isnative or dtype.char in "gGmM"
        return _convert(np.array(value)) if is_refused else value
    if isinstance(value, dict):
        return type(value)({key: _in_objects(item) for key, item in value.items()})
    return type(value)(map(_in_objects, value)) if isinstance(value, list | tuple) else value
