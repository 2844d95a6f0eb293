"""What a way of running tasks has to offer, the way that needs no cluster, and counting a job's progress."""

import threading
from collections.abc import Callable, Sequence
from typing import Protocol, TypeVar

T = TypeVar("T")
R = TypeVar("R")

#: Is told of each further amount of work that has been done, such as bytes read.
OnAdvance = Callable[[int], None]
#: A user's `progress`, which is told of all the work done so far, and the total.
OnProgress = Callable[[int, int], None]


class TaskRunner(Protocol):
    """Runs a job's tasks: `LocalRunner` in this process, and `ray_data.tasks.RayRunner` on a cluster."""

    def count_cpus(self) -> int | None:
        """How many tasks can run at once, or None if they run one by one and dividing a job gains nothing."""

    def run(
        self,
        work: Callable[[T, OnAdvance], R],
        tasks: Sequence[T],
        advance: OnAdvance,
        on_result: Callable[[int, R], None],
    ) -> None:
        """Call `work` for each task. However this ends, no task is still running afterwards.

        Args:
            work: May be pickled, as may the tasks and results, and may be called again if its process dies.
            advance: Hears what `work` says of its progress, but only from tasks that run in this process.
            on_result: Called in this process with each task's index and result, in any order.
        """


class LocalRunner:
    """Runs tasks one after the other, in this process."""

    def count_cpus(self) -> None:
        return None

    def run(
        self,
        work: Callable[[T, OnAdvance], R],
        tasks: Sequence[T],
        advance: OnAdvance,
        on_result: Callable[[int, R], None],
    ) -> None:
        for number, task in enumerate(tasks):
            on_result(number, work(task, advance))


class ProgressCounter:
    """Adds up the work that any thread has done, and reports each new sum, one call at a time."""

    def __init__(self, progress: OnProgress | None, total: int = 0) -> None:
        self.done, self.total = 0, total
        self._progress = progress
        self._lock = threading.Lock()

    def advance(self, amount: int = 1) -> None:
        with self._lock:
            self.done += amount
            if self._progress:
                self._progress(self.done, self.total)
