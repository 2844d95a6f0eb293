"""Running a job's tasks on a Ray cluster."""

import itertools
import pickle
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import ray

from rlrecord.building.tasks import R, T, TaskRunner
from rlrecord.errors import ConfigError, RLRecordError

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
                    try:
                        submitted[remote.remote(work, task)] = number
                    except (TypeError, pickle.PicklingError) as error:
                        raise ConfigError(
                            f"The job cannot be sent to Ray, as it does not pickle ({error.__cause__ or error}). "
                            "Let its function open what it needs itself, or run without Ray."
                        ) from error
                (finished,), _ = ray.wait(list(submitted))
                number, result = submitted.pop(finished), ray.get(finished)
                if isinstance(result, _Failure):
                    raise result.error from result.cause
                on_result(number, result)
        except ray.exceptions.RayError as error:
            raise self._failure(f"A Ray task failed, and nothing was written: {error}") from error
        finally:
            # No task may still be writing when the draft is removed.
            for reference in submitted:
                ray.cancel(reference, force=True)
            if submitted:
                ray.wait(list(submitted), num_returns=len(submitted), timeout=60)


class _Failure(NamedTuple):
    """A task's error, and its cause, which pickling the error would lose."""

    error: RLRecordError
    cause: BaseException | None


def _result_or_error(work: Callable[[T], R], task: T) -> R | _Failure:
    try:
        return work(task)
    except RLRecordError as error:  # Raised, it would reach the user inside a remote traceback.
        try:
            return _Failure(error, pickle.loads(ray.cloudpickle.dumps(error.__cause__)))
        except Exception:  # Not every exception survives pickling, and the error's message names its cause too.
            return _Failure(error, None)
