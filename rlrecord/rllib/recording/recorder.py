"""The recorder of an env runner, as far as it is the same on both API stacks."""

import logging
from collections.abc import Callable
from typing import Any

from rlrecord import ray_compat
from rlrecord.common.hooks import around
from rlrecord.errors import RLRecordError
from rlrecord.format.batch import DEFAULT_POLICY, Batch, Part
from rlrecord.recording.options import RecordOptions
from rlrecord.recording.recorder import Notice, Recorder
from rlrecord.recording.rendering import describe_renders
from rlrecord.rllib.recording.describe import describe_run
from rlrecord.rllib.recording.rendering import Renderer, batches_with_frames
from rlrecord.storage.writer import Writer

logger = logging.getLogger(__name__)


class RunnerRecorder(Recorder):
    """Attaches itself to a runner, and closes its writer when the runner stops."""

    def __init__(self, runner: Any, options: RecordOptions) -> None:
        super().__init__(options, runner.config.output_max_file_size)
        self.runner = runner
        self.is_multi_agent = bool(runner.config.is_multi_agent)
        self.renderer = Renderer(options.render_one_in, self.take_frames, self.keeps) if options.render_one_in else None
        runner._rlrecord_recorder = self
        around(runner, "stop", self._stop)

    @property
    def phase(self) -> str:
        return "eval" if self.runner.config.in_evaluation or self.notice.is_evaluating else "train"

    def describe_run(self) -> dict[str, Any]:
        of_recording = {"multi_agent": self.is_multi_agent, "one_in": self.options.one_in}
        return describe_run(self.runner.config) | of_recording | describe_renders(self.options)

    def take_frames(self, env_ids: list[Any]) -> list[str]:
        """What these sub-envs show now. Raises `ConfigError` if they cannot render."""
        raise NotImplementedError

    def check_render_mode(self) -> None:
        """Raise `ConfigError` if it is plain, before any reset, that the runner's envs cannot render."""
        raise NotImplementedError

    def store(self, parts: list[Part], env_steps: int) -> None:
        """Store one sample of the runner as one batch."""
        if not parts:
            return
        self._catch_up()
        is_plain = not self.is_multi_agent and [part.policy_id for part in parts] == [DEFAULT_POLICY]
        kind, steps = ("SampleBatch", None) if is_plain else ("MultiAgentBatch", env_steps)
        sample = Batch(parts, kind, steps, self.phase)
        for batch in batches_with_frames(sample) if self.renderer else [sample]:
            self.write(batch, f"{self.phase} steps")
        if self.renderer and (failure := self.renderer.failure):
            self.renderer.failure = None
            self.fail(failure)

    def writer(self) -> Writer:
        self._catch_up()
        return super().writer()

    def fail(self, error: RLRecordError) -> None:
        """Raise the error, or on a remote runner keep it for the driver, if there is one that will ask.

        RLlib would only log a remote runner's error, and restart the runner.
        """
        if self.notice == Notice() or not self.runner.worker_index:
            raise error
        logger.error("%s", error)
        super().fail(error)

    def _catch_up(self) -> None:
        """Fetch the algorithm's latest notice, which a runner has missed if it was restarted."""
        if not self._described and self.notice == Notice() and (posted := ray_compat.posted_for_this_actor()):
            self.notice = posted

    def _stop(self, stop: Callable[[], Any]) -> Any:
        try:
            return stop()
        finally:
            self.close()


def recorder_of(runner_or_learner: Any) -> Any:
    """The recorder that is attached to a runner or a learner, or None if there is none."""
    return getattr(runner_or_learner, "_rlrecord_recorder", None)
