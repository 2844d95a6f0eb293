"""The part of recording that runs beside the algorithm: it tells runners the iteration, and collects their errors."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import ray
from ray.exceptions import RayError
from ray.rllib.algorithms.impala import IMPALA

from rlrecord.common.hooks import around
from rlrecord.errors import ConfigError, RLRecordError, RLRecordWarning
from rlrecord.recording.options import RecordOptions
from rlrecord.rllib.recording.recorder import Notice, Recorder, count_nodes


class Driver:
    """Wraps one algorithm's `step`, `evaluate` and `cleanup`.

    The iteration is read from the algorithm as each step begins, so it is right however that was restored.
    """

    def __init__(self, algorithm: Any, options: RecordOptions) -> None:
        self._algorithm = algorithm
        self._options = options
        self._is_stepping = False
        self._posted: set[str] = set()
        #: Answers to `_settle` that runners still owe.
        self._owed: list[Any] = []
        self._check_runners()
        self._announce(algorithm.iteration)
        around(algorithm, "step", self._step)
        around(algorithm, "evaluate", self._evaluate)
        around(algorithm, "cleanup", self._cleanup)

    def _step(self, step: Callable[[], Any]) -> Any:
        self._announce(self._algorithm.iteration + 1)
        self._is_stepping = True
        try:
            result = step()
        finally:
            self._is_stepping = False
        self._finish_sampling()
        return result

    def _evaluate(self, evaluate: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        algorithm = self._algorithm
        if not self._is_stepping:
            self._announce(algorithm.iteration)
        # Without runners of its own, evaluation borrows the local one.
        borrowed = None if algorithm.eval_env_runner_group else Recorder.of(algorithm.env_runner)
        notice = borrowed.notice if borrowed else None
        if borrowed and notice:
            borrowed.notice = notice._replace(is_evaluating=True)
        try:
            result = evaluate(*args, **kwargs)
        finally:
            if borrowed:
                borrowed.notice = notice
        if not self._is_stepping:
            self._finish_sampling()
        return result

    def _cleanup(self, cleanup: Callable[[], None]) -> None:
        # RLlib would close the writers too, by stopping the runners, but it only logs what that raises.
        try:
            self._settle("close", timeout_s=None)
        finally:
            cleanup()
            while self._posted and ray.is_initialized():
                Notice.withdraw(self._posted.pop())

    def _finish_sampling(self) -> None:
        # Elsewhere than on this node, a journal cannot be read until it is flushed.
        must_flush = self._options.is_url or count_nodes() > 1
        # IMPALA's and APPO's runners are busy with the next samples, and waiting for them would stall training.
        is_async = isinstance(self._algorithm, IMPALA)
        if must_flush:
            self._settle("flush", timeout_s=None)
        else:
            self._settle(None, timeout_s=0 if is_async else self._algorithm.config.sample_timeout_s)

    def _announce(self, iteration: int) -> None:
        algorithm = self._algorithm
        # An algorithm's `trial_id` is "default" even under Tune.
        trial = getattr(algorithm._storage, "trial_dir_name", None)
        notice = Notice(iteration, str(algorithm.logdir), trial)
        for runner in self._local_runners():
            _tell(notice, runner)
        for actor in self._actors(healthy_only=False):
            self._posted.add(actor._actor_id.hex())
            notice.post(actor._actor_id.hex())
            # An actor runs its calls in order, so there is no need to wait.
            actor.apply.remote(functools.partial(_tell, notice))

    def _settle(self, action: str | None, timeout_s: float | None) -> None:
        settle = functools.partial(_settle, action)
        self._owed += [actor.apply.remote(settle) for actor in self._actors(healthy_only=True)]
        failures = [settle(runner) for runner in self._local_runners()]
        if self._owed and ray.is_initialized():
            answers, self._owed = ray.wait(self._owed, num_returns=len(self._owed), timeout=timeout_s)
            failures += map(self._failure_in, answers)
        for failure in filter(None, failures):
            raise failure

    def _failure_in(self, answer: Any) -> RLRecordError | None:
        try:
            failure: RLRecordError | None = ray.get(answer)
        except RayError:
            # RLlib deals with a runner that died. What it had written is in its journal.
            if self._options.is_url:
                warnings.warn(
                    "A runner died before it uploaded its latest steps. They are in its node's spool: "
                    "run `rlrecord recover` with the dataset's URL there.",
                    RLRecordWarning,
                    stacklevel=2,
                )
            return None
        return failure

    def _check_runners(self) -> None:
        for group in self._groups():
            if not all(group.foreach_env_runner(_can_record)):
                raise ConfigError(
                    f"The runners ({group.env_runner_cls.__name__}) cannot be recorded: they ignore RLlib's "
                    "callbacks, or the config was changed after rlrecord.record(config). Call that last, and derive "
                    "a custom runner from RLlib's own."
                )

    def _groups(self) -> list[Any]:
        groups = (self._algorithm.env_runner_group, self._algorithm.eval_env_runner_group)
        return [group for group in groups if group is not None]

    def _local_runners(self) -> list[Any]:
        return [group.local_env_runner for group in self._groups() if group.local_env_runner is not None]

    def _actors(self, *, healthy_only: bool) -> list[Any]:
        if not ray.is_initialized():
            return []
        return [
            actor
            for group in self._groups()
            for index, actor in group._worker_manager.actors().items()
            if not healthy_only or group._worker_manager.is_actor_healthy(index)
        ]


def _can_record(runner: Any) -> bool:
    # An `output` in `evaluation_config` sends the evaluation elsewhere on purpose.
    return Recorder.of(runner) is not None or runner.env is None or runner.config.in_evaluation


def _tell(notice: Notice, runner: Any) -> None:
    if recorder := Recorder.of(runner):
        recorder.notice = notice


def _settle(action: str | None, runner: Any) -> RLRecordError | None:
    recorder = Recorder.of(runner)
    return recorder.settle(action) if recorder else None
