"""The part of recording beside the algorithm: it tells the recorders the iteration, and raises their errors."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import orjson
import ray
from ray.exceptions import RayError
from ray.rllib.algorithms.impala import IMPALA

from rlrecord import ray_compat
from rlrecord.common.hooks import around
from rlrecord.errors import ConfigError, RLRecordError, RLRecordWarning
from rlrecord.recording.options import RecordOptions
from rlrecord.recording.recorder import Notice, Settlement
from rlrecord.rllib.markers import evaluation_settings
from rlrecord.rllib.recording.learner import LEARNER_MARK
from rlrecord.rllib.recording.recorder import recorder_of
from rlrecord.rllib.recording.run import AlgorithmRun

#: One of IMPALA's learners may be waiting for a peer that has no batch left.
_ASYNC_CLOSE_TIMEOUT_S = 60


class BaseDriver:
    """Wraps one algorithm's `step` and `cleanup`. A subclass says whose recorders it drives, and when it waits.

    The iteration is read from the algorithm as each step begins, so it is right however that was restored.

    Args:
        all_options: Those of each dataset that the recorders write to.
    """

    def __init__(self, algorithm: Any, *all_options: RecordOptions) -> None:
        self._algorithm = algorithm
        self._run = AlgorithmRun.of(algorithm)
        for options in all_options:
            self._run.add_dataset(options)
        self._run.listeners.append(self._announce_anew)
        self._has_stepped = False
        # IMPALA's and APPO's runners and learners are always busy, and waiting for them would stall training.
        self._is_async = isinstance(algorithm, IMPALA)
        self._is_stepping = False
        #: References to the answers to `_settle` that Ray actors still owe.
        self._owed: list[Any] = []
        self._announce_anew()
        around(algorithm, "step", self._step)
        around(algorithm, "cleanup", self._cleanup)

    def _locals(self) -> list[Any]:
        """The runners or learners in this process."""
        raise NotImplementedError

    def _remotes(self, *, healthy_only: bool) -> list[Any]:
        """The runners or learners that are Ray actors."""
        raise NotImplementedError

    def _after_step(self, *, seal: bool) -> None:
        """Let readers see the step's batches: with `seal`, also those readers who know only Parquet."""
        raise NotImplementedError

    def _close(self) -> None:
        raise NotImplementedError

    def _on_death(self) -> None:
        """Called if a Ray actor died before it answered. RLlib deals with that, and its batches are in its journal."""

    def _step(self, step: Callable[[], Any]) -> Any:
        self._run.begin_writing()
        iteration, self._is_stepping = self._algorithm.iteration + 1, True
        try:
            self._announce(iteration)
            result = step()
        finally:
            self._is_stepping = False
            self._announce(iteration)
        is_first, self._has_stepped = not self._has_stepped, True
        self._after_step(seal=is_first)
        return result

    def _cleanup(self, cleanup: Callable[[], None]) -> None:
        # RLlib only logs what stopping a runner raises, and it ends remote learners without a word to them.
        try:
            self._close()
        finally:
            cleanup()

    def _is_training(self) -> bool:
        """Whether what the recorders get from now on belongs to an iteration's training."""
        return self._is_stepping

    def _announce_anew(self) -> None:
        self._announce(self._algorithm.iteration + self._is_stepping)

    def _announce(self, iteration: int) -> None:
        notice = Notice(iteration, str(self._algorithm.logdir), self._run.facts, not self._is_training())
        for local in self._locals():
            _tell(notice, local)
        for remote in self._remotes(healthy_only=False) if ray.is_initialized() else ():
            self._send(notice, remote)

    def _send(self, notice: Notice, remote: Any) -> None:
        # A Ray actor runs its calls in order, so there is no need to wait.
        remote.apply.remote(functools.partial(_tell, notice))

    def _settle(self, action: Settlement, timeout_s: float | None) -> None:
        """Have each recorder settle, and raise the first error. An answer that is late is heard by the next call."""
        settle, is_connected = functools.partial(_settle, action), ray.is_initialized()
        if is_connected:
            self._owed += [remote.apply.remote(settle) for remote in self._remotes(healthy_only=True)]
        failures = list(map(settle, self._locals()))
        if self._owed and is_connected:
            answers, self._owed = ray.wait(self._owed, num_returns=len(self._owed), timeout=timeout_s)
            for answer in answers:
                try:
                    failures.append(ray.get(answer))
                except RayError:
                    self._on_death()
        for failure in filter(None, failures):
            raise failure


class RunnerDriver(BaseDriver):
    """Drives the recorders of an algorithm's env runners, those for evaluation included."""

    def __init__(self, algorithm: Any, options: RecordOptions) -> None:
        #: The ids of the Ray actors for which a notice is posted in the cluster.
        self._posted: set[str] = set()
        training, evaluation = map(_options_in, (algorithm.env_runner_group, algorithm.eval_env_runner_group))
        # With an `output_to` in `evaluation_config` alone, the training runners are not meant to record.
        if None in training and not (any(evaluation) and "output" in evaluation_settings(algorithm.config)):
            raise ConfigError(
                f"The runners ({algorithm.env_runner_group.env_runner_cls.__name__}) cannot be recorded: they ignore "
                "RLlib's callbacks, or the config was changed after rlrecord.record(config). Call that last, and "
                "derive a custom runner from RLlib's own. To stop recording, build inside rlrecord.without_recording()."
            )
        all_options = options, *filter(None, evaluation)
        self._has_url = any(found.is_url for found in all_options)
        self._has_evaluated = False
        super().__init__(algorithm, *all_options)
        around(algorithm, "evaluate", self._evaluate)

    def _locals(self) -> list[Any]:
        runners = (group.local_env_runner for group in _runner_groups(self._algorithm))
        return [runner for runner in runners if runner is not None]

    def _remotes(self, *, healthy_only: bool) -> list[Any]:
        groups = _runner_groups(self._algorithm)
        return [remote for group in groups for remote in ray_compat.runner_actors(group, healthy_only=healthy_only)]

    def _send(self, notice: Notice, remote: Any) -> None:
        # It is also left where the runner finds it after a restart, which the algorithm may never notice.
        self._posted.add(actor_id := ray_compat.actor_id(remote))
        ray_compat.post(actor_id, orjson.dumps(tuple(notice)))
        super()._send(notice, remote)

    def _after_step(self, *, seal: bool) -> None:
        config = self._algorithm.config
        # Elsewhere than on its own node, a journal cannot be read until it is flushed.
        if self._has_url or count_nodes() > 1:
            self._settle("seal" if seal else "flush", timeout_s=None)
        elif self._is_async and config.num_env_runners:
            self._settle("seal_soon" if seal else None, timeout_s=0)
        else:
            self._settle("seal" if seal else None, timeout_s=0 if self._is_async else config.sample_timeout_s)

    def _close(self) -> None:
        try:
            self._settle("close", timeout_s=None)
        finally:
            while self._posted and ray.is_initialized():
                ray_compat.post(self._posted.pop(), None)

    def _on_death(self) -> None:
        if self._has_url:
            _warn(
                "A runner died before it uploaded its latest steps. They are in its node's spool: "
                "run `rlrecord recover` with the dataset's URL there."
            )

    def _evaluate(self, evaluate: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        algorithm = self._algorithm
        if not self._is_stepping:
            self._run.begin_writing()
            self._announce_anew()
        # Without runners of its own, evaluation borrows the local one.
        borrowed = None if algorithm.eval_env_runner_group else recorder_of(algorithm.env_runner)
        if borrowed:
            borrowed.notice = borrowed.notice._replace(is_evaluating=True)
        try:
            result = evaluate(*args, **kwargs)
        finally:
            if borrowed:
                borrowed.notice = borrowed.notice._replace(is_evaluating=False)
        if not self._is_stepping:
            is_first, self._has_evaluated = not (self._has_stepped or self._has_evaluated), True
            self._after_step(seal=is_first)
        return result


class LearnerDriver(BaseDriver):
    """Drives the recorders of an algorithm's learners."""

    def __init__(self, algorithm: Any, options: RecordOptions) -> None:
        if not hasattr(algorithm.config.learner_class, LEARNER_MARK):
            raise ConfigError(
                "The learner class was changed after rlrecord.record(config, source='learner'), so nothing would "
                "be recorded. Call record last."
            )
        warn_if_scattered(options, algorithm.config, of_learners=True)
        self._is_closed = self._has_lost_a_learner = False
        super().__init__(algorithm, options)

    def _locals(self) -> list[Any]:
        return [ray_compat.local_learner(self._algorithm)] if self._algorithm.learner_group.is_local else []

    def _remotes(self, *, healthy_only: bool) -> list[Any]:
        return [] if self._algorithm.learner_group.is_local else list(ray_compat.learner_actors(self._algorithm))

    def _is_training(self) -> bool:
        return self._is_stepping or self._is_async  # Such learners go on between iterations.

    def _after_step(self, *, seal: bool) -> None:
        if self._is_async:
            self._settle("seal_soon" if seal else "flush", timeout_s=0)
        else:
            self._settle("seal" if seal else "flush", timeout_s=None)

    def _close(self) -> None:
        if self._is_closed:
            return
        self._is_closed, self._has_lost_a_learner = True, not (self._locals() or ray.is_initialized())
        self._settle("close", timeout_s=_ASYNC_CLOSE_TIMEOUT_S if self._is_async else None)
        if self._has_lost_a_learner or self._owed:
            _warn(
                "A learner ended without closing its writer. Its batches are in its journal, which "
                "rlrecord.open reads; `rlrecord recover` turns it into Parquet."
            )

    def _on_death(self) -> None:
        self._has_lost_a_learner = True


def warn_if_scattered(options: RecordOptions, config: Any, *, of_learners: bool = False) -> None:
    """Warn, beside the algorithm, if runners or learners on other nodes would write to their own disks."""
    remotes = config.num_learners if of_learners else config.num_env_runners or config.evaluation_num_env_runners
    if remotes and not options.is_url and (nodes := count_nodes()) > 1:
        kept = "learners' batches" if of_learners else "runners' steps"
        _warn(
            f"{options.path} is a local path, but this Ray cluster has {nodes} nodes. Unless that folder is shared "
            f"between them, each node keeps its own {kept}. Record to a shared folder or to a URL such as "
            "s3://bucket/run."
        )


def count_nodes() -> int:
    return sum(bool(node["Alive"]) for node in ray.nodes()) if ray.is_initialized() else 1


def _runner_groups(algorithm: Any) -> list[Any]:
    # While an offline algorithm is restored, a false stand-in takes the place of its training runners.
    return [group for group in (algorithm.env_runner_group, algorithm.eval_env_runner_group) if group]


def _options_in(group: Any) -> list[RecordOptions | None]:
    """For each runner of a group that has an env, how it records, or None if it does not."""
    return [] if group is None else [found for answer in group.foreach_env_runner(_ask_options) for found in answer]


def _warn(message: str) -> None:
    warnings.warn(message, RLRecordWarning, stacklevel=3)


# These three are sent to each runner or learner, and run in its process.


def _ask_options(runner: Any) -> list[RecordOptions | None]:
    recorder = recorder_of(runner)
    return [recorder.options] if recorder else [] if runner.env is None else [None]


def _tell(notice: Notice, runner_or_learner: Any) -> None:
    if recorder := recorder_of(runner_or_learner):
        recorder.notice = notice


def _settle(action: Settlement, runner_or_learner: Any) -> RLRecordError | None:
    recorder = recorder_of(runner_or_learner)
    return recorder.settle(action) if recorder else None
