"""Remembering what passes work out from each chunk, for a reader that opens a growing dataset again and again."""

import contextlib
import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextvars import ContextVar, copy_context
from typing import Any, TypeVar

import numpy as np

from rlrecord.dataset.chunk import Chunk
from rlrecord.dataset.dataset_ids import dataset_id
from rlrecord.dataset.progress import each_chunk
from rlrecord.dataset.read_ahead import ReadAhead
from rlrecord.dataset.trajectories.fragments import Cutter

_T = TypeVar("_T")

_FEW = 16

_in_use: ContextVar["Memo | None"] = ContextVar("memo", default=None)


class Memo:
    """Answers about chunks, which hold in any later scan that has the same rows.

    Attributes:
        cutter: Remembered fragments have its numbers for their actors and writers.
    """

    def __init__(self) -> None:
        self.cutter = Cutter()
        self._answers: dict[Hashable, Any] = {}
        self._earlier: dict[Hashable, Any] = {}

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """Serve the passes within this block, and then forget what they did not ask for."""
        self._earlier, self._answers = self._answers, {}
        token = _in_use.set(self)
        try:
            yield
        finally:
            _in_use.reset(token)
            self._earlier = {}

    def answer(self, key: Hashable, work: Callable[[], Any], is_small: Callable[[Any], bool]) -> Any:
        answer = self._answers.get(key, self._earlier.get(key))
        if answer is None and not is_small(answer := work()):
            return answer
        self._answers[key] = answer
        return answer


def remembered(
    chunk: Chunk, question: Hashable, work: Callable[[], _T], is_small: Callable[[_T], bool] = lambda _: True
) -> _T:
    """`work()`, unless a memo is in use and has the answer. `question` is all that it depends on besides the chunk."""
    memo = _in_use.get()
    answer: _T = work() if memo is None else memo.answer((identity_of(chunk), question), work, is_small)
    return answer


def map_chunks(work: Callable[[int, Chunk], _T], chunks: Sequence[Chunk], activity: str) -> Iterator[_T]:
    """`work` of each item of `each_chunk`. With a memo in use, someone waits at a page, so threads share it."""
    if _in_use.get() is None:
        yield from itertools.starmap(work, each_chunk(chunks, activity))
        return
    numbers, context = {chunk: number for number, chunk in each_chunk(chunks, activity)}, copy_context()
    reader = ReadAhead(list(numbers), lambda chunk: context.copy().run(work, numbers[chunk], chunk))
    with contextlib.closing(reader):
        yield from map(reader.take, numbers)


def are_few(count: int, chunk: Chunk) -> bool:
    """Whether so many items of a chunk are small enough to remember. Interleaved steps have one for each row."""
    return count <= max(_FEW, chunk.rows // _FEW)


def shared_cutter() -> Cutter:
    """That of the memo in use, or else a new one."""
    memo = _in_use.get()
    return Cutter() if memo is None else memo.cutter


def identity_of(chunk: Chunk) -> Hashable:
    """Equal for chunks of any two scans that have the same rows in the same types."""
    source, mask = chunk.source, chunk.mask
    selected = None if mask is None else np.packbits(mask).tobytes()
    # A journal's columns may become wider as it grows.
    columns = tuple(chunk.footer.columns.values()) if source.is_journal else ()
    return source.location.path, dataset_id(chunk.footer), chunk.key, chunk.rows, selected, columns
