"""`record(config, path, source="learner")`: each train batch, as a learner is about to learn from it."""

import functools
import threading
import warnings
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import ray
import torch
from ray.exceptions import RayError
from ray.rllib.algorithms.impala import IMPALA
from ray.rllib.utils import force_list

from rlrecord.common.hooks import around
from rlrecord.errors import ConfigError, RLRecordError, RLRecordWarning
from rlrecord.format.batch import Batch, Id, Padding, Part
from rlrecord.recording.options import TARGET, RecordOptions
from rlrecord.rllib.batches import part_of
from rlrecord.rllib.recording.describe import describe_run, distribution_name, module_distribution
from rlrecord.rllib.recording.recorder import Notice, count_nodes
from rlrecord.spaces.documents import space_to_json
from rlrecord.storage.writer import Writer

#: Marks our class and our callback, so that a second `record` replaces the first.
_MARK = "_rlrecord_records_learners"
#: One of IMPALA's learners may be waiting for a peer that has no batch left.
_ASYNC_CLOSE_TIMEOUT_S = 60


def record_learners(config: Any, options: RecordOptions) -> None:
    if not config.enable_rl_module_and_learner:
        raise ConfigError(
            "source='learner' needs RLlib's new API stack, but this config is on the old one, which has no "
            "learners. Switch stacks, or leave source out to record the env runners."
        )
    if options.one_in != 1 or "train" not in options.phases:
        raise ConfigError(
            f"source='learner' stores whole train batches, which have no episodes and no evaluation; found "
            f"one_in={options.one_in} and phases={options.phases}. Leave both out."
        )
    own_class = config.learner_class
    config._learner_class = _recording_class(vars(own_class).get(_MARK, own_class), options)

    def on_algorithm_init(*, algorithm: Any, **_: Any) -> None:
        LearnerDriver(algorithm, options)

    setattr(on_algorithm_init, _MARK, None)
    setattr(on_algorithm_init, TARGET, ("learner", options.path))
    others = [own for own in force_list(config.callbacks_on_algorithm_init) if not hasattr(own, _MARK)]
    config.callbacks_on_algorithm_init = [*others, on_algorithm_init]


def _recording_class(own_class: Any, options: RecordOptions) -> Any:
    class RecordingLearner(own_class):
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            self._rlrecord_recorder = LearnerRecorder(self, options)
            super().__init__(*args, **kwargs)
            # Without it no batch would know its iteration, and nothing would close a remote learner's writer.
            if not any(hasattr(own, _MARK) for own in force_list(self.config.callbacks_on_algorithm_init)):
                raise ConfigError(
                    "The callback on_algorithm_init was replaced after rlrecord.record(config, source='learner'). "
                    "Call that last."
                )

        def update(self, *args: Any, **kwargs: Any) -> Any:
            result = super().update(*args, **kwargs)
            if failure := self._rlrecord_recorder.take_failure():
                raise failure
            return result

        def _set_slicing_by_batch_id(self, batch: Any, *, value: bool) -> Any:
            # Once for each update, RLlib calls this with the whole batch, on the thread that will learn from it.
            batch = super()._set_slicing_by_batch_id(batch, value=value)
            if value:
                self._rlrecord_recorder.expect(batch)
            return batch

        def _update(self, batch: Any, *args: Any, **kwargs: Any) -> Any:
            self._rlrecord_recorder.before_gradient_step(batch)
            return super()._update(batch, *args, **kwargs)

        def after_gradient_based_update(self, **kwargs: Any) -> None:
            self._rlrecord_recorder.end_update()
            super().after_gradient_based_update(**kwargs)

        def shutdown(self) -> None:
            try:
                getattr(super(), "shutdown", lambda: None)()  # Ray 2.44 has none.
            finally:
                self._rlrecord_recorder.close()

    setattr(RecordingLearner, _MARK, own_class)
    RecordingLearner.__name__ = own_class.__name__  # It names the actors in logs.
    return RecordingLearner


class _Update(threading.local):
    """The update that a thread is in."""

    #: Its batch, until the first gradient step. RLlib may still skip the update, or leave modules out.
    expected: Batch | None = None
    is_stored = False


class LearnerRecorder:
    """Owns one learner's writer.

    An error is kept until the update is over: raised within it, it would leave the other learners
    waiting for this one's gradients, or end IMPALA's learner thread unseen.
    """

    def __init__(self, learner: Any, options: RecordOptions) -> None:
        self.notice: Notice | None = None
        self._learner = learner
        self._options = options
        self._update = _Update()
        self._lock = threading.RLock()
        self._writer: Writer | None = None
        self._is_closed = False
        self._described: set[Id] = set()
        self._failure: RLRecordError | None = None

    def __getstate__(self) -> tuple[Any, RecordOptions]:
        """RLlib may pickle a local learner for Ray Data. The copy gets no writer."""
        return self._learner, self._options

    def __setstate__(self, state: tuple[Any, RecordOptions]) -> None:
        vars(self).update(vars(LearnerRecorder(*state)))

    def expect(self, batch: Any) -> None:
        # Taken now, because minibatching shuffles a batch by replacing its tensors.
        self._update.expected = _batch_of(batch.policy_batches, int(batch.env_steps()))

    def before_gradient_step(self, minibatch: Mapping[Id, Any]) -> None:
        update = self._update
        if update.expected is not None:
            whole, update.expected, update.is_stored = update.expected, None, True
            self._store(replace(whole, parts=[part for part in whole.parts if part.policy_id in minibatch]))
        elif not update.is_stored:  # Ray Data has no whole batch: it brings a new one for each gradient step.
            self._store(_batch_of(minibatch, max((own.count for own in minibatch.values()), default=0)))

    def end_update(self) -> None:
        self._update.is_stored = False

    def flush(self) -> None:
        if self._writer is not None:
            self._attempt(functools.partial(self._writer.flush, seal=False))

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            if self._writer is not None:
                self._writer.close()

    def settle(self) -> RLRecordError | None:
        """Close, and hand over any error."""
        self._attempt(self.close)
        return self.take_failure()

    def take_failure(self) -> RLRecordError | None:
        with self._lock:
            failure, self._failure = self._failure, None
        return failure

    def _store(self, batch: Batch) -> None:
        if batch.parts:
            self._attempt(functools.partial(self._write, batch))

    def _attempt(self, action: Callable[[], Any]) -> None:
        with self._lock:
            try:
                action()
            except RLRecordError as error:
                self._failure = self._failure or error

    def _write(self, batch: Batch) -> None:
        if self._is_closed:  # IMPALA's learner thread can outlive the algorithm.
            return
        notice, config = self.notice, self._learner.config
        if self._writer is None:
            self._writer = self._options.open_writer(config, notice.log_dir if notice else None)
            rank = torch.distributed.get_rank() if config.num_learners > 1 else 0
            trial = {"trial": notice.trial} if notice and notice.trial else {}
            self._writer.describe(run=describe_run(config, "learner") | {"learner": rank} | trial)
        for part in batch.parts:
            if part.policy_id not in self._described:
                self._described.add(part.policy_id)
                self._writer.describe(policies={part.policy_id: _describe_module(self._learner, part.policy_id)})
                self._warn_of_absent_columns(part)
        parts = [replace(part, columns=self._options.select(part.columns)) for part in batch.parts]
        self._writer.write_batch(replace(batch, parts=parts, iteration=notice.iteration if notice else None))

    def _warn_of_absent_columns(self, part: Part) -> None:
        if absent := [name for name in self._options.columns or () if name not in part.columns]:
            warnings.warn(
                f"columns names {', '.join(absent)}, which the train batches of {part.policy_id!r} lack. "
                f"They have: {', '.join(part.columns)}.",
                RLRecordWarning,
                stacklevel=2,
            )


class LearnerDriver:
    """Wraps one algorithm's `step` and `cleanup`: tells its learners the iteration, and closes their writers."""

    def __init__(self, algorithm: Any, options: RecordOptions) -> None:
        if not hasattr(algorithm.config.learner_class, _MARK):
            raise ConfigError(
                "The learner class was changed after rlrecord.record(config, source='learner'), so nothing would "
                "be recorded. Call record last."
            )
        if algorithm.config.num_learners and not options.is_url and count_nodes() > 1:
            warnings.warn(
                f"{options.path} is a local path, but this Ray cluster has {count_nodes()} nodes. Unless that folder "
                "is shared, each node keeps its own learners' batches. Record to a shared folder or to a URL.",
                RLRecordWarning,
                stacklevel=2,
            )
        self._algorithm = algorithm
        # IMPALA's and APPO's learners are always busy, and waiting for them would stall training.
        self._is_async = isinstance(algorithm, IMPALA)
        self._is_closed = False
        self._announce(algorithm.iteration)
        around(algorithm, "step", self._step)
        around(algorithm, "cleanup", self._cleanup)

    def _step(self, step: Callable[[], Any]) -> Any:
        self._announce(self._algorithm.iteration + 1)
        result = step()
        self._ask(LearnerRecorder.flush, timeout_s=0)
        if not self._is_async:
            self._ask(LearnerRecorder.take_failure, timeout_s=None)
        return result

    def _cleanup(self, cleanup: Callable[[], None]) -> None:
        # RLlib ends remote learners without a word to them.
        try:
            if not self._is_closed:
                self._is_closed = True
                if not self._ask(LearnerRecorder.settle, _ASYNC_CLOSE_TIMEOUT_S if self._is_async else None):
                    warnings.warn(
                        "A learner ended without closing its writer. Its batches are in its journal, which "
                        "rlrecord.open reads; `rlrecord recover` turns it into Parquet.",
                        RLRecordWarning,
                        stacklevel=2,
                    )
        finally:
            cleanup()

    def _announce(self, iteration: int) -> None:
        algorithm = self._algorithm
        notice = Notice(iteration, str(algorithm.logdir), getattr(algorithm._storage, "trial_dir_name", None))
        # An actor runs its calls in order, so there is no need to wait.
        self._ask(lambda recorder: setattr(recorder, "notice", notice), timeout_s=0)

    def _ask(self, question: Callable[[LearnerRecorder], Any], timeout_s: float | None) -> bool:
        """Raises an error that a learner answers with, and says whether all answered in time."""
        group = self._algorithm.learner_group
        if group.is_local:
            answers, expected = [question(group._learner._rlrecord_recorder)], 1
        elif timeout_s != 0 and not ray.is_initialized():
            return False
        else:
            asked = [
                actor.apply.remote(lambda learner: question(learner._rlrecord_recorder)) for actor in group._workers
            ]
            answers, expected = [], len(asked)
            for answer in ray.wait(asked, num_returns=expected, timeout=timeout_s)[0]:
                try:
                    answers.append(ray.get(answer))
                except RayError:  # RLlib reports a learner that died.
                    continue
        for failure in filter(None, answers):
            raise failure
        return len(answers) == expected


def _batch_of(module_batches: Mapping[Id, Any], env_steps: int) -> Batch:
    parts = [part_of(own, module_id) for module_id, own in module_batches.items()]
    for part in parts:
        # Aggregator actors and Ray Data lose the flag that says a batch is padded.
        shape: tuple[int, ...] = getattr(part.columns.get("loss_mask"), "shape", ())
        if "seq_lens" in part.columns and len(shape) == 2:
            part.padding = Padding(shape[1], stacked=True)
    return Batch(parts, "MultiAgentBatch", env_steps)


def _describe_module(learner: Any, module_id: Id) -> dict[str, Any]:
    module, config = learner.module[module_id].unwrapped(), learner.config
    n_step = getattr(config, "n_step", None) or 1
    return {
        "observation_space": space_to_json(module.observation_space),
        "action_space": space_to_json(module.action_space),
        "action_distribution": distribution_name(module_distribution(module)),
        "transforms": {
            "normalized_actions": bool(config.normalize_actions),
            "n_step": int(max(n_step) if isinstance(n_step, tuple | list) else n_step),
        },
    }
