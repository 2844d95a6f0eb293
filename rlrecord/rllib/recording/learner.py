"""`record(config, path, source="learner")`: each train batch, as a learner is about to learn from it."""

import threading
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from ray.rllib.utils import force_list

from rlrecord import ray_compat
from rlrecord.errors import ConfigError, RLRecordError
from rlrecord.format.batch import Batch, Id, Padding, Part
from rlrecord.recording.options import RecordOptions
from rlrecord.recording.recorder import Recorder
from rlrecord.rllib.batches import part_of
from rlrecord.rllib.recording.describe import describe_learner_module, describe_run

#: An attribute of the class and the callback that record learners, by which a second `record` replaces the first. On
#: the class it holds the user's own. Checkpoints keep this name.
LEARNER_MARK = "_rlrecord_records_learners"


class RecordingLearner(ray_compat.ObservedLearner):
    """`record` derives a class from this and the config's own learner class, and gives it the options."""

    config: Any
    _rlrecord_options: RecordOptions

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._rlrecord_recorder = LearnerRecorder(self, self._rlrecord_options)
        super().__init__(*args, **kwargs)
        # Without that callback no batch would know its iteration, and nothing would close a remote learner's writer.
        if not any(hasattr(callback, LEARNER_MARK) for callback in force_list(self.config.callbacks_on_algorithm_init)):
            raise ConfigError(
                "The callback on_algorithm_init was replaced after rlrecord.record(config, source='learner'). "
                "Call that last."
            )

    def update(self, *args: Any, **kwargs: Any) -> Any:
        result = super().update(*args, **kwargs)  # type: ignore[misc]
        if failure := self._rlrecord_recorder.take_failure():
            raise failure
        return result


class _Update(threading.local):
    """The update that a thread is in."""

    #: The update's batch, until the first gradient step. RLlib may still skip the update, or leave modules out.
    expected: Batch | None = None
    is_stored = False


class LearnerRecorder(Recorder):
    """Stores the batch of each update of one learner. The first release's checkpoints call its public methods.

    An error is kept until the update is over: raised within it, it would leave the other learners
    waiting for this one's gradients, or end IMPALA's learner thread unseen.
    """

    def __init__(self, learner: Any, options: RecordOptions) -> None:
        super().__init__(options, None)
        self._learner = learner
        self._update = _Update()
        self._is_closed = False

    def __getstate__(self) -> tuple[Any, RecordOptions]:
        """RLlib may pickle a local learner for Ray Data. The copy gets no writer."""
        return self._learner, self.options

    def __setstate__(self, state: tuple[Any, RecordOptions]) -> None:
        vars(self).update(vars(LearnerRecorder(*state)))

    def describe_run(self) -> dict[str, Any]:
        config = self._learner.config
        rank = torch.distributed.get_rank() if config.num_learners > 1 else 0
        return describe_run(config, "learner") | {"learner": rank}

    def describe_policy(self, part: Part) -> dict[str, Any]:
        return describe_learner_module(self._learner, part.policy_id)

    def expect(self, batch: Any) -> None:
        """Keep an update's whole batch at its start, because minibatching shuffles it by replacing its tensors."""
        self._update.expected = _batch_of(batch.policy_batches, int(batch.env_steps()))

    def before_gradient_step(self, minibatch: Mapping[Id, Any]) -> None:
        update = self._update
        if update.expected is not None:
            whole, update.expected, update.is_stored = update.expected, None, True
            self._store(replace(whole, parts=[part for part in whole.parts if part.policy_id in minibatch]))
        elif not update.is_stored:  # Ray Data has no whole batch: it brings a new one for each gradient step.
            self._store(_batch_of(minibatch, max((rows.count for rows in minibatch.values()), default=0)))

    def end_update(self) -> None:
        self._update.is_stored = False

    def take_failure(self) -> RLRecordError | None:
        return self.settle(None)

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            super().close()

    def _store(self, batch: Batch) -> None:
        with self._lock:
            if batch.parts and not self._is_closed:  # IMPALA's learner thread can outlive the algorithm.
                # A learner has no config yet when its recorder is made.
                self._max_file_bytes = self._learner.config.output_max_file_size
                self.write(batch, "train batches")


def _batch_of(module_batches: Mapping[Id, Any], env_steps: int) -> Batch:
    parts = [part_of(sample_batch, module_id) for module_id, sample_batch in module_batches.items()]
    for part in parts:
        # RLlib's aggregators and Ray Data lose the flag that says a batch is padded.
        shape: tuple[int, ...] = getattr(part.columns.get("loss_mask"), "shape", ())
        if "seq_lens" in part.columns and len(shape) == 2:
            part.padding = Padding(shape[1], stacked=True)
    return Batch(parts, "MultiAgentBatch", env_steps)
