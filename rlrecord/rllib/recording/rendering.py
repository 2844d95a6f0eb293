"""Choosing which of a runner's episodes are rendered, and keeping their frames until their steps are stored."""

import weakref
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from rlrecord.errors import ConfigError
from rlrecord.recording.env_log import EnvLog, InfoLog
from rlrecord.recording.rendering import FrameLog, no_frames

#: By sub-env, the log of its episode and how many steps the env has taken in it.
Moments = Mapping[Any, tuple[EnvLog | InfoLog, int]]


class Renderer:
    """Renders one in `one_in` of a runner's stored episodes, counted in each phase.

    Args:
        take_frames: Gives what these sub-envs show now.
        keeps: As `Recorder.keeps`.

    Attributes:
        failure: The first error of rendering, for the recorder to take. RLlib would hold one that is raised within a
            step for the env's own, and may then restart the env for ever.
    """

    def __init__(
        self, one_in: int, take_frames: Callable[[list[Any]], list[str]], keeps: Callable[[Any, str], bool]
    ) -> None:
        self._one_in, self._take_frames, self._keeps = one_in, take_frames, keeps
        self._episodes_by_phase: Counter[str] = Counter()
        #: By the log of each episode that has begun, its frames, or None if it is not rendered.
        self._frames: weakref.WeakKeyDictionary[Any, FrameLog | None] = weakref.WeakKeyDictionary()
        self._broken: weakref.WeakSet[Any] = weakref.WeakSet()
        self.failure: ConfigError | None = None

    def before_step(self, moments: Moments, phase: str) -> None:
        """Choose among the episodes that are about to take their first step. RLlib also resets without stepping."""
        beginning = {env_id: moment for env_id, moment in moments.items() if moment[0] not in self._frames}
        for log, _ in beginning.values():
            self._frames[log] = None
            if self._keeps(log, phase):
                if not self._episodes_by_phase[phase] % self._one_in:
                    self._frames[log] = FrameLog()
                self._episodes_by_phase[phase] += 1
        self.render(beginning)

    def render(self, moments: Moments) -> None:
        """Take a frame of each of these episodes that is rendered."""
        wanted = {
            env_id: (frames, env_t)
            for env_id, (log, env_t) in moments.items()
            if (frames := self._frames.get(log)) and log not in self._broken
        }
        try:
            for (frames, env_t), frame in zip(wanted.values(), self._take_frames(list(wanted)), strict=True):
                frames.add(env_t, frame)
        except ConfigError as error:
            self.failure = self.failure or error
            self._broken.update(moments[env_id][0] for env_id in wanted)

    def columns(self, log: EnvLog | InfoLog, times: Sequence[int], steps: Mapping[str, Any]) -> dict[str, Any]:
        """The frames' columns for a fragment that is about to be stored. `times` are as in `FrameLog.take`."""
        if (frames := self._frames.get(log)) is None:
            return no_frames(len(times) - 1)
        return frames.take(times, has_ended=any(steps[flag][-1] for flag in ("terminateds", "truncateds")))
