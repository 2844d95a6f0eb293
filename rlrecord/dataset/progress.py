"""Passes over chunks, which tell whoever is watching how far they are."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar

from rlrecord.dataset.chunk import Chunk

#: Given a pass's name and its number of chunks, yields what to call after each.
Watcher = Callable[[str, int], contextlib.AbstractContextManager[Callable[[], None]]]

_watcher: ContextVar[Watcher | None] = ContextVar("watcher", default=None)


@contextlib.contextmanager
def watched_by(watcher: Watcher | None) -> Iterator[None]:
    """Tell `watcher`, such as a progress bar, of each pass within this block."""
    token = _watcher.set(watcher)
    try:
        yield
    finally:
        _watcher.reset(token)


def each_chunk(chunks: Sequence[Chunk], activity: str) -> Iterator[tuple[int, Chunk]]:
    """`(index, chunk)` for each chunk that has selected rows. The watcher hears of the pass as `activity`."""
    watcher = _watcher.get() if len(chunks) > 1 else None
    with watcher(activity, len(chunks)) if watcher else contextlib.nullcontext(lambda: None) as advance:
        for number, chunk in enumerate(chunks):
            if chunk.rows:
                yield number, chunk
            advance()
