"""Brings a batch's device tensors to the host before it is stored."""

from collections.abc import Callable

from rlrecord.format.batch import Batch


class Staging:
    def __init__(self, store: Callable[[Batch], None], max_bytes: int) -> None:
        self._store = store

    def submit(self, batch: Batch) -> None:
        self._store(batch)

    def drain(self) -> None:
        """Wait until every submitted batch is stored."""
