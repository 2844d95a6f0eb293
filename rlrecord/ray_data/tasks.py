"""Running a job's tasks on a Ray cluster."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import ray

from rlrecord.building.tasks import R, T, TaskRunner
from rlrecord.errors import RLRecordError

#: Each `ray.wait` looks at every task that it is given, so no more than these are submitted at a time.
_MAX_SUBMITTED = 1000


class RayRunner(TaskRunner):
    """Runs each task as a Ray task. It connects as `ray.init()` does, unless the caller has already.

    Args:
        failure: What to raise if Ray cannot finish a task, or a task raises an error that is not rlrecord's.
    """

    is_local = False

    def __init__(self, failure: type[RLRecordError]) -> None:
        self._failure = failure

    def count_cpus(self) -> int:
        if not ray.is_initialized():
            ray.init()
        return max(1, int(ray.cluster_resources().get("CPU", 1)))

    def run(self, work: Callable[[T], R], tasks: Sequence[T], on_result: Callable[[int, R], None]) -> None:
        remote = ray.remote(_result_or_error)
        waiting = enumerate(tasks)
        submitted: dict[Any, int] = {}
        try:
            for _ in tasks:
                for number, task in itertools.islice(waiting, _MAX_SUBMITTED - len(submitted)):
                    submitted[remote.remote(work, task)] = number
                (finished,), _ = ray.wait(list(submitted))
                number, result = submitted.pop(finished), ray.get(finished)
                if isinstance(result, RLRecordError):
                    raise result
                on_result(number, result)
        except ray.exceptions.RayError as error:
            raise self._failure(f"A Ray task failed, and nothing was written: {error}") from error
        finally:
            # No task may still be writing when the draft is removed.
            for reference in submitted:
                ray.cancel(reference, force=True)
            if submitted:
                ray.wait(list(submitted), num_returns=len(submitted), timeout=60)


def _result_or_error(work: Callable[[T], R], task: T) -> R | RLRecordError:
    try:
        return work(task)
    except RLRecordError as error:
        return error  # Raised, it would reach the user inside a remote traceback.
