"""A bar for the `progress` argument of the jobs."""

import contextlib
from collections.abc import Callable, Iterator

from rlrecord.cli import console


@contextlib.contextmanager
def progress_bar(description: str) -> Iterator[Callable[[int, int], None]]:
    """Yields a function that is told the work done so far and the total, and shows them."""
    with console.progress(description) as advance:
        shown = 0

        def show(done: int, total: int) -> None:
            nonlocal shown
            advance(done - shown, total=total)
            shown = done

        yield show
