"""The tasks of a conversion, run on a Ray cluster."""

from collections.abc import Callable

import ray

from rlrecord.errors import ConversionError, RLRecordError
from rlrecord.interchange.rllib_files.task import Task, TaskResult, run_task


def count_cpus() -> int:
    """Connects as `ray.init()` does, unless the caller has already."""
    if not ray.is_initialized():
        ray.init()
    return max(1, int(ray.cluster_resources().get("CPU", 1)))


def run_on_ray(tasks: list[Task], advance: Callable[[int], None]) -> list[TaskResult]:
    remote = ray.remote(_run)
    references = [remote.remote(task) for task in tasks]
    running = dict(zip(references, tasks, strict=True))
    try:
        while running:
            (finished,), _ = ray.wait(list(running))
            task = running.pop(finished)
            if isinstance(outcome := ray.get(finished), RLRecordError):
                raise outcome
            advance(sum(file.size for file in task.files))
    except ray.exceptions.RayError as error:
        raise ConversionError(f"A Ray task failed, and nothing was written: {error}") from error
    finally:
        # None may still be writing when the draft is removed.
        for reference in running:
            ray.cancel(reference, force=True)
        if running:
            ray.wait(list(running), num_returns=len(running), timeout=60)
    outcomes: list[TaskResult] = ray.get(references)
    return outcomes


def _run(task: Task) -> TaskResult | RLRecordError:
    try:
        return run_task(task)
    except RLRecordError as error:
        return error  # Raised, it would reach the user inside a remote traceback.
