"""Running a job's tasks without a cluster, and counting its progress."""

import threading
from collections.abc import Callable, Sequence
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")

#: Is told of each further amount of work that has been done, such as bytes read.
OnAdvance = Callable[[int], None]
#: A user's `progress`, which is told of all the work done so far, and the total.
OnProgress = Callable[[int, int], None]


class TaskRunner:
    """Runs a job's tasks one after the other, in this process. `ray_data.tasks.RayRunner` runs them on a cluster."""

    is_local = True

    def count_cpus(self) -> int | None:
        """How many tasks can run at once, or None if they run one by one and dividing a job gains nothing."""
        return None

    def run(self, work: Callable[[T], R], tasks: Sequence[T], on_result: Callable[[int, R], None]) -> None:
        """Call `work` for each task. However this ends, no task is still running afterwards.

        Args:
            work: Does one task. It may be pickled, as may the tasks and results, and is run again if its process dies.
            on_result: Called in this process with each task's index and result, in any order.
        """
        for number, task in enumerate(tasks):
            on_result(number, work(task))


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
