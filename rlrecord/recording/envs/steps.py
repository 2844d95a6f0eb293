"""Single steps of single agents, and the parts that are made of them."""

import itertools
import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from rlrecord.format.batch import Id, Part
from rlrecord.recording.envs.describe import AgentSpaces
from rlrecord.recording.envs.recorder import EnvRecorder
from rlrecord.recording.envs.values import REWARDS, column_in
from rlrecord.recording.rendering import Camera, FrameLog, no_frames
from rlrecord.recording.rows import HAS_RESET_SEED, RESET_SEED, stack_rows


class EnvEpisode:
    """What all steps of an episode share.

    Attributes:
        seed: That of its reset, or None.
        eps_id, is_kept: They hold from `start` on.
        env_t: How many steps the env has taken in it.
    """

    def __init__(self, recorder: EnvRecorder, camera: Camera | None, seed: Any) -> None:
        self.recorder, self.seed = recorder, storable_seed(recorder, seed)
        self.eps_id, self.is_kept, self.env_t = -1, True, 0
        self._camera = camera
        self._frames: FrameLog | None = None

    def start(self) -> None:
        """Call this before each step. The first gives the id, so resets without steps cannot upset `one_in`."""
        if self.eps_id >= 0:
            return
        self.eps_id, self.is_kept, is_rendered = self.recorder.fate_of(self.recorder.count_episodes(1))
        if is_rendered and self._camera is not None:
            self._frames = FrameLog()
            self._frames.add(0, self._camera.frame())

    def advance(self) -> None:
        """Call this after each step of the env."""
        self.env_t += 1
        if self._frames is not None and self._camera is not None:
            self._frames.add(self.env_t, self._camera.frame())

    def frames(self, env_t: int, new_env_t: int, has_ended: bool) -> dict[str, Any] | None:
        """The frames' columns for the one row between two of the env's steps, if the episode is rendered."""
        return None if self._frames is None else self._frames.take((env_t, new_env_t), has_ended)

    def finish(self) -> None:
        """Gather the steps that are still held back."""


class AgentStep(NamedTuple):
    """A row, with copies of the env's values. `frames` holds columns of one row."""

    policy_id: Id
    eps_id: int
    agent_id: Any
    seed: int | None
    t: int
    env_t: int
    obs: Any
    info: Any
    action: Any
    attached: dict[str, Any]
    reward: Any
    new_obs: Any
    new_info: Any
    terminated: bool
    truncated: bool
    frames: dict[str, Any] | None
    iteration: int | None


# Plain tuples may stand for steps.
_TRAJECTORY, _ATTACHED = operator.itemgetter(slice(3)), operator.itemgetter(AgentStep._fields.index("attached"))


def storable_seed(recorder: EnvRecorder, seed: Any) -> int | None:
    if isinstance(seed, int | np.integer) and 0 <= int(seed) < 2**64:
        return int(seed)
    if seed is not None:
        recorder.warn_once("A reset's seed is not a whole number from 0 to 2**64 - 1, so its episode states none.")
    return None


def parts_of_steps(steps: list[AgentStep], spaces: Mapping[Id, AgentSpaces]) -> Iterator[Part]:
    """Parts with each trajectory's steps adjacent and in order. Another set of attached values begins another part."""
    by_policy: dict[Id, dict[Any, list[AgentStep]]] = {}
    for (policy_id, *trajectory), adjacent in itertools.groupby(steps, _TRAJECTORY):
        by_policy.setdefault(policy_id, {}).setdefault(tuple(trajectory), []).extend(adjacent)
    for policy_id, trajectories in by_policy.items():
        in_order = list(itertools.chain.from_iterable(trajectories.values()))
        if not any(map(_ATTACHED, in_order)):
            yield _part(in_order, spaces[policy_id])
            continue
        for _, alike in itertools.groupby(in_order, lambda step: _ATTACHED(step).keys()):
            yield _part(list(alike), spaces[policy_id])


def seed_columns(seeds: Sequence[int | None]) -> dict[str, Any]:
    return {
        RESET_SEED: np.array([seed or 0 for seed in seeds], np.uint64),
        HAS_RESET_SEED: np.array([seed is not None for seed in seeds]),
    }


def frame_columns(rows: int, by_row: Mapping[int, dict[str, Any]]) -> dict[str, Any]:
    """The frames' columns of a part, from those of its rows that are rendered."""
    if not by_row:
        return {}
    columns = no_frames(rows)
    for row, of_row in by_row.items():
        for name, (value,) in of_row.items():
            columns[name][row] = value
    return columns


def _part(steps: Sequence[AgentStep], spaces: AgentSpaces) -> Part:
    of: Any = AgentStep._make(zip(*steps, strict=True))  # Each field has all steps' values.
    columns = {
        "obs": column_in(spaces.observations, of.obs),
        "new_obs": column_in(spaces.observations, of.new_obs),
        "actions": column_in(spaces.actions, of.action),
        "rewards": column_in(REWARDS, of.reward),
        "terminateds": np.array(of.terminated),
        "truncateds": np.array(of.truncated),
        "infos": list(of.info),
        "new_infos": list(of.new_info),
        "eps_id": np.array(of.eps_id, np.int64),
        "t": np.array(of.t, np.int64),
        "env_t": np.array(of.env_t, np.int64),
        **seed_columns(of.seed),
        **{name: stack_rows([attached[name] for attached in of.attached]) for name in sorted(of.attached[0])},
        **frame_columns(len(steps), {row: frames for row, frames in enumerate(of.frames) if frames}),
    }
    is_one_agent = of.agent_id.count(of.agent_id[0]) == len(steps)
    return Part(columns, of.policy_id[0], of.agent_id[0] if is_one_agent else list(of.agent_id))
