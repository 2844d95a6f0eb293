"""The part of recording beside the algorithm: it tells the recorders the iteration, and raises their errors."""

import functools
import math
import time
import warnings
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import ray
from ray.exceptions import RayError
from ray.rllib.algorithms.impala import IMPALA

from rlrecord import ray_compat
from rlrecord.common.hooks import around, before
from rlrecord.errors import ConfigError, RLRecordError, RLRecordWarning
from rlrecord.recording.options import LogDir, RecordOptions
from rlrecord.recording.recorder import Notice, Settlement
from rlrecord.rllib.markers import evaluation_settings
from rlrecord.rllib.ray_check import check_ray, check_ray_for_runners
from rlrecord.rllib.recording.learner import LEARNER_MARK
from rlrecord.rllib.recording.placement import count_nodes, warn_if_scattered
from rlrecord.rllib.recording.recorder import recorder_of
from rlrecord.rllib.recording.run import AlgorithmRun
from rlrecord.storage.destination import warn_if_temporary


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
            warn_if_temporary(options.path)  # A checkpoint's config may have the path of an earlier job.
        self._has_url = any(options.resolved(self._run.log_dir).is_url for options in all_options)
        self._run.listeners.append(self._announce_anew)
        self._has_stepped = False
        # IMPALA's and APPO's runners and learners are always busy, and waiting for them would stall training.
        self._is_async = isinstance(algorithm, IMPALA)
        self._is_stepping = self._is_stopped = False
        #: By its reference, who still owes an answer to `_settle`.
        self._owed: dict[Any, Any] = {}
        #: The runners or learners that the user has been told are late.
        self._told_late: set[Any] = set()
        self._opened_in: LogDir | None = None
        self._announce_anew()
        around(algorithm, "step", self._step)
        around(algorithm, "cleanup", self._cleanup)
        if (trainable := ray_compat.trainable_of_this_process()) not in (None, algorithm):
            _drivers_in(trainable).add(self)

    def _locals(self) -> list[Any]:
        """The runners or learners in this process."""
        raise NotImplementedError

    def _remotes(self, *, healthy_only: bool) -> list[Any]:
        """The runners or learners that are Ray actors."""
        raise NotImplementedError

    def _timeouts(self) -> dict[Any, float]:
        """For each Ray actor, the seconds after which RLlib goes on without it."""
        return dict.fromkeys(self._remotes(healthy_only=False), _seconds(self._algorithm.config.sample_timeout_s))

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
            self._open_writers()
            result = step()
        finally:
            self._is_stepping = False
            self._announce(iteration)
        is_first, self._has_stepped = not self._has_stepped, True
        self._after_step(seal=is_first)
        return result

    def _open_writers(self) -> None:
        """Connecting to a store takes time. Spent inside a first sample, it could make RLlib give that sample up."""
        if self._has_url and self._opened_in != self._run.log_dir:
            self._opened_in = self._run.log_dir
            self._settle_in_time("open")

    def seal(self) -> None:
        """Turn what has been recorded into Parquet files, unless the algorithm is in a step or has been stopped."""
        if not (self._is_stepping or self._is_stopped):
            self._settle_in_time("seal")

    def _cleanup(self, cleanup: Callable[[], None]) -> None:
        self._is_stopped = True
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
        notice = Notice(iteration, self._run.log_dir, self._run.facts, not self._is_training())
        for local in self._locals():
            _tell(notice, local)
        for remote in self._remotes(healthy_only=False) if ray.is_initialized() else ():
            self._send(notice, remote)

    def _send(self, notice: Notice, remote: Any) -> None:
        # A Ray actor runs its calls in order, so there is no need to wait.
        remote.apply.remote(functools.partial(_tell, notice))

    def _settle_in_time(self, action: Settlement) -> None:
        """Wait for each Ray actor as long as RLlib would, and not again for one that has not answered since."""
        timeouts = self._timeouts() if ray.is_initialized() else {}
        behind = {self._owed[answer] for answer in _unanswered(self._owed, {})} if timeouts else set()
        late = self._settle(action, {remote: limit for remote, limit in timeouts.items() if remote not in behind})
        if action and not late <= self._told_late:
            self._told_late |= late
            _warn(
                "A runner or learner did not answer within sample_timeout_s, or its upload took longer, so the "
                "algorithm goes on without waiting. Its latest rows are safe in its journal, but may be missing from "
                "the dataset for a while. If it or the store is only slow, raise sample_timeout_s."
            )

    def _settle(self, action: Settlement, timeouts: Mapping[Any, float]) -> set[Any]:
        """Have each recorder settle, and raise the first error. An answer that is late is heard by the next call.

        Args:
            timeouts: How many seconds to wait for each Ray actor. Any other is not waited for.

        Returns:
            The runners or learners that have not answered, or are still uploading.
        """
        settle = functools.partial(_settle, action, _seconds(self._algorithm.config.sample_timeout_s))
        if is_connected := ray.is_initialized():
            self._owed |= {remote.apply.remote(settle): remote for remote in self._remotes(healthy_only=True)}
        answers = [(local, *settle(local)) for local in self._locals()]
        unanswered = _unanswered(self._owed, timeouts) if is_connected else set(self._owed)
        for answer in [answer for answer in self._owed if answer not in unanswered]:
            remote = self._owed.pop(answer)
            try:
                answers.append((remote, *ray.get(answer)))
            except RayError:
                self._on_death()
        for _, failure, _ in answers:
            if failure is not None:
                raise failure
        return {*self._owed.values(), *(asked for asked, _, is_uploading in answers if is_uploading)}


class RunnerDriver(BaseDriver):
    """Drives the recorders of an algorithm's env runners, those for evaluation included."""

    def __init__(self, algorithm: Any, options: RecordOptions) -> None:
        check_ray_for_runners(algorithm.config)
        #: The ids of the Ray actors for which a notice is posted in the cluster.
        self._posted: set[str] = set()
        groups = algorithm.env_runner_group, algorithm.eval_env_runner_group
        training, evaluation = (_options_in(group, algorithm.config) for group in groups)
        # With an `output_to` in `evaluation_config` alone, the training runners are not meant to record.
        if None in training and not (any(evaluation) and "output" in evaluation_settings(algorithm.config)):
            raise ConfigError(
                f"The runners ({algorithm.env_runner_group.env_runner_cls.__name__}) cannot be recorded: they ignore "
                "RLlib's callbacks, or the config was changed after rlrecord.record(config). Call that last, and "
                "derive a custom runner from RLlib's own. To stop recording, build inside rlrecord.without_recording()."
            )
        for group, found in zip(groups, (training, evaluation), strict=True):
            if any(each and each.render_one_in for each in found):
                for refusal in filter(None, _ask_runners(group, algorithm.config, _ask_why_not_rendered)):
                    raise refusal
        by_path = {found.path: found for found in filter(None, evaluation)}
        if "output" in evaluation_settings(algorithm.config):
            for path in by_path.keys() - {found.path for found in filter(None, training)}:
                warn_if_scattered(by_path[path], algorithm.evaluation_config)
        self._has_evaluated = False
        super().__init__(algorithm, options, *by_path.values())
        around(algorithm, "evaluate", self._evaluate)

    def _locals(self) -> list[Any]:
        runners = (group.local_env_runner for group in _runner_groups(self._algorithm))
        return [runner for runner in runners if runner is not None]

    def _remotes(self, *, healthy_only: bool) -> list[Any]:
        groups = _runner_groups(self._algorithm)
        return [remote for group in groups for remote in ray_compat.runner_actors(group, healthy_only=healthy_only)]

    def _timeouts(self) -> dict[Any, float]:
        timeouts = super()._timeouts()
        if group := self._algorithm.eval_env_runner_group:
            for remote in ray_compat.runner_actors(group, healthy_only=False):
                timeouts[remote] = min(timeouts[remote], _seconds(self._algorithm.config.evaluation_sample_timeout_s))
        return timeouts

    def _send(self, notice: Notice, remote: Any) -> None:
        # It is also left where the runner finds it after a restart, which the algorithm may never notice.
        self._posted.add(actor_id := ray_compat.actor_id(remote))
        ray_compat.post(actor_id, notice)
        super()._send(notice, remote)

    def _after_step(self, *, seal: bool) -> None:
        # Elsewhere than on its own node, a journal cannot be read until it is flushed.
        if self._has_url or count_nodes() > 1:
            self._settle_in_time("seal" if seal else "flush")
        elif not self._is_async:
            self._settle_in_time("seal" if seal else None)
        else:
            self._settle(("seal_soon" if self._algorithm.config.num_env_runners else "seal") if seal else None, {})

    def _close(self) -> None:
        try:
            # RLlib itself goes on to wait for each runner's `stop`, without a limit.
            self._settle("close", dict.fromkeys(self._remotes(healthy_only=False), math.inf))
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
            self._open_writers()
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
        check_ray("recording", "learners")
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
            self._settle("seal_soon" if seal else "flush", {})
        else:
            self._settle_in_time("seal" if seal else "flush")

    def _close(self) -> None:
        if self._is_closed:
            return
        self._is_closed, self._has_lost_a_learner = True, not (self._locals() or ray.is_initialized())
        # A learner may be waiting for a peer for ever. One that is free to close gets the time that its seal takes.
        remotes = self._remotes(healthy_only=False) if ray.is_initialized() else []
        asked = {remote.apply.remote(_answer): remote for remote in remotes}
        busy = _unanswered(asked, dict.fromkeys(remotes, ray_compat.LEARNER_SHUTDOWN_S))
        self._settle("close", {remote: math.inf for answer, remote in asked.items() if answer not in busy})
        if self._has_lost_a_learner or self._owed:
            _warn(
                "A learner ended without closing its writer. Its batches are in its journal, which "
                "rlrecord.open reads; `rlrecord recover` turns it into Parquet."
            )

    def _on_death(self) -> None:
        self._has_lost_a_learner = True


@functools.cache
def _drivers_in(trainable: Any) -> "weakref.WeakSet[BaseDriver]":
    """The drivers of the algorithms that a trial's own function or class builds, which seal when the trial ends.

    Tune ends a function where it reports, so that an `algo.stop()` after its loop is never reached.
    """
    drivers: weakref.WeakSet[BaseDriver] = weakref.WeakSet()

    def seal(*_: Any, **__: Any) -> None:
        for driver in list(drivers):
            driver.seal()

    before(trainable, "cleanup", seal)
    before(trainable, "reset_config", seal)
    return drivers


def _unanswered(asked: Mapping[Any, Any], timeouts: Mapping[Any, float]) -> set[Any]:
    """The references that are not ready when the time is up for the Ray actor that each was asked of."""
    start = time.monotonic()
    for answer, remote in asked.items():
        if (left := start + timeouts.get(remote, 0) - time.monotonic()) > 0:
            ray.wait([answer], timeout=None if left == math.inf else left)
    return set(ray.wait(list(asked), num_returns=len(asked), timeout=0)[1]) if asked else set()


def _seconds(timeout_s: float | None) -> float:
    return math.inf if timeout_s is None else timeout_s


def _runner_groups(algorithm: Any) -> list[Any]:
    # While an offline algorithm is restored, a false stand-in takes the place of its training runners.
    return [group for group in (algorithm.env_runner_group, algorithm.eval_env_runner_group) if group]


def _options_in(group: Any, config: Any) -> list[RecordOptions | None]:
    """For each runner of a group that has an env, how it records, or None if it does not."""
    if group is None:
        return []
    return [found for answer in _ask_runners(group, config, _ask_options) for found in answer]


def _ask_runners(group: Any, config: Any, question: Callable[[Any], Any]) -> list[Any]:
    # RLlib has waited for each runner to start, unless it was told not to.
    timeout_s = None if config.validate_env_runners_after_construction else config.sample_timeout_s
    return list(group.foreach_env_runner(question, timeout_seconds=timeout_s))


def _warn(message: str) -> None:
    warnings.warn(message, RLRecordWarning, stacklevel=3)


# These are sent to each runner or learner, and run in its process.


def _answer(learner: Any) -> None:
    pass


def _ask_options(runner: Any) -> list[RecordOptions | None]:
    recorder = recorder_of(runner)
    return [recorder.options] if recorder else [] if runner.env is None else [None]


def _ask_why_not_rendered(runner: Any) -> ConfigError | None:
    """The error is returned, as RLlib would take a runner that raises for a failed one."""
    recorder = recorder_of(runner)
    if recorder and runner.env is not None and recorder.phase in recorder.options.phases:
        try:
            recorder.check_render_mode()
        except ConfigError as error:
            return error
    return None


def _tell(notice: Notice, runner_or_learner: Any) -> None:
    if recorder := recorder_of(runner_or_learner):
        recorder.notice = notice


def _settle(action: Settlement, upload_timeout_s: float, runner_or_learner: Any) -> tuple[RLRecordError | None, bool]:
    """The recorder's error, and whether it is still uploading."""
    recorder = recorder_of(runner_or_learner)
    return (recorder.settle(action, upload_timeout_s), recorder.is_uploading) if recorder else (None, False)
