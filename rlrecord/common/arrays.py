"""Idioms on NumPy arrays."""

import mmap
from typing import Any

import numpy as np

Array = np.ndarray[Any, Any]


def object_array(items: list[Any]) -> Array:
    """A one-dimensional array of exactly these objects, even if they are sequences."""
    return np.fromiter(items, dtype=object, count=len(items))


def changes(*keys: Array) -> Array:
    """Which elements differ from the one before in any key. The first element counts as different."""
    differs = np.zeros(len(keys[0]), bool)
    differs[:1] = True
    for key in keys:
        differs[1:] |= key[1:] != key[:-1]
    return differs


def ranges(starts: Array, counts: Array) -> Array:
    """`arange(start, start + count)` for each pair, end to end."""
    counts = counts.astype(np.int64)
    return np.asarray(np.repeat(starts - (np.cumsum(counts) - counts), counts) + np.arange(counts.sum()))


def untouched_memory(size: int) -> memoryview:
    """Zeros that take memory only in the small pages that are written."""
    # Shared memory, which is the default on POSIX, is slower to fill. Windows has no such flag.
    private: dict[str, Any] = {"flags": mmap.MAP_PRIVATE} if hasattr(mmap, "MAP_PRIVATE") else {}
    return memoryview(mmap.mmap(-1, size, **private))
