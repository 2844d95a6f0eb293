"""Work handed to another thread only for speed."""

import concurrent.futures.thread
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar

T = TypeVar("T")


def begin(pool: ThreadPoolExecutor, work: Callable[..., T], *arguments: Any) -> Callable[[], T]:
    """Start `work`, and return what waits for its result.

    Pools refuse work while the interpreter exits, which is when many writers are closed. Then the
    work is done by the thread that asks for the result.
    """
    try:
        return pool.submit(work, *arguments).result
    except RuntimeError:
        if not getattr(concurrent.futures.thread, "_shutdown", False):
            raise
        return partial(work, *arguments)
