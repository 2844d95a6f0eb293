"""Choosing which of a runner's episodes are rendered, and keeping their frames until their steps are stored."""

import itertools
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from rlrecord.common.trees import tree_leaves
from rlrecord.dataset.trajectories.fragments import run_bounds
from rlrecord.errors import ConfigError
from rlrecord.format.batch import Batch, Part
from rlrecord.format.leaves import is_sequence_state
from rlrecord.format.renders import FRAMES_BY_IDS
from rlrecord.recording.env_log import EnvLog, InfoLog
from rlrecord.recording.rendering import FrameLog, no_frames, with_frames_reserved
from rlrecord.recording.rows import rows_of
from rlrecord.storage.file_plan import ROW_GROUP_BYTES

#: By sub-env, the log of its episode and how many steps the env has taken in it.
EnvMoments = Mapping[Any, tuple[EnvLog | InfoLog, int]]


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

    def before_step(self, moments: EnvMoments, phase: str) -> None:
        """Choose among the episodes that are about to take their first step. RLlib also resets without stepping."""
        beginning = {env_id: moment for env_id, moment in moments.items() if moment[0] not in self._frames}
        for log, _ in beginning.values():
            self._frames[log] = None
            if self._keeps(log, phase):
                if not self._episodes_by_phase[phase] % self._one_in:
                    self._frames[log] = FrameLog()
                self._episodes_by_phase[phase] += 1
        self.render(beginning)

    def render(self, moments: EnvMoments) -> None:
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


def batches_with_frames(batch: Batch) -> Iterator[Batch]:
    """A sample as it is written: in several batches if its frames would overfill a row group.

    The writer would otherwise cut it into slices, which take a format version that the first release cannot read.
    """
    turns = [list(filter(None, parts)) for parts in itertools.zip_longest(*map(_cut_by_frames, batch.parts))]
    rows = np.cumsum([0, *(sum(len(part.columns["t"]) for part in parts) for parts in turns)])
    env_steps = np.diff(rows * (batch.env_steps or 0) // rows[-1]).tolist()
    for parts, share in zip(turns, env_steps, strict=True):
        reserved = [with_frames_reserved(part, len(part.columns["t"])) for part in parts]
        yield replace(batch, parts=reserved, env_steps=None if batch.env_steps is None else share)


def _cut_by_frames(part: Part) -> Iterator[Part]:
    """A part's rows in runs that have about a row group of frames at most. No sequence of `seq_lens` is divided."""
    columns = part.columns
    sizes = np.zeros(len(columns["t"]), np.int64)
    for name in columns.keys() & FRAMES_BY_IDS.values():
        sizes += [len(frame or "") for frame in columns[name]]
    if sizes.sum() <= ROW_GROUP_BYTES:
        yield part
        return
    lengths = np.asarray(columns.get("seq_lens", np.ones_like(sizes)), np.int64)
    starts = np.append(0, np.cumsum(lengths))
    for first, stop in itertools.pairwise(run_bounds((np.cumsum(sizes) - sizes)[starts[:-1]] // ROW_GROUP_BYTES)):
        rows = slice(starts[first], starts[stop])
        cut = {
            name: rows_of(value, slice(first, stop) if _is_per_sequence(name, value, len(lengths)) else rows)
            for name, value in columns.items()
        }
        yield replace(part, columns=cut, agent_id=part.agent_id[rows] if type(part.agent_id) is list else part.agent_id)


def _is_per_sequence(name: str, value: Any, sequences: int) -> bool:
    return is_sequence_state(name) and all(len(leaf) == sequences for _, leaf in tree_leaves(value))
