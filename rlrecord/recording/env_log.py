"""What an env itself reported at each step, which RLlib's batches and episodes lose or alter.

RLlib holds infos by reference, drops the terminal one, drops `__common__`, and lets Gymnasium cast them
across sub-envs. So a recorder listens at the env, and takes everything else from RLlib.
"""

import copy
from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from rlrecord.format.layout import ACTIONS_FOR_ENV
from rlrecord.format.objects.values import MAX_DEPTH
from rlrecord.recording.rows import rows_of, stack_rows

COMMON = "__common__"

_SCALARS = frozenset({bool, int, float, str, bytes, type(None), *np.sctypeDict.values()}) - {np.void, np.object_}


class LoggedSteps(NamedTuple):
    """Consecutive steps of one agent. A step leads from one moment at which it heard from the env to the next."""

    first_t: int
    #: The env's step and the info at each of those moments, so one more than there are steps.
    times: list[int]
    infos: list[Any]
    #: False if the env ended the agent's trajectory with the last step, and gave it no observation.
    is_observed: bool
    #: Whether the env ended it by truncation alone.
    is_truncated: bool

    def columns(self) -> dict[str, Any]:
        return {
            "infos": self.infos[:-1],
            "new_infos": self.infos[1:],
            "t": np.arange(self.first_t, self.first_t + len(self.times) - 1),
            "env_t": np.array(self.times[:-1], np.int64),
        }


class ValueLog:
    """Copies of the observations that an env gave in one episode, and of the actions that it was given.

    Both are kept by agent and by the env's step, at which the agent observed and then acted.
    """

    def __init__(self) -> None:
        #: The env's latest step, for an env whose other log does not count them.
        self.env_t = -1
        self._observations: defaultdict[Any, dict[int, Any]] = defaultdict(dict)
        self._actions: defaultdict[Any, dict[int, Any]] = defaultdict(dict)

    def add_observations(self, env_t: int, by_agent: Mapping[Any, Any]) -> None:
        for agent_id, obs in by_agent.items():
            self._observations[agent_id][env_t] = snapshot(obs)

    def add_actions(self, env_t: int, by_agent: Mapping[Any, Any]) -> None:
        """The first action of a moment holds: an external env tells its own before it is sent one that it ignores."""
        for agent_id, action in by_agent.items():
            self._actions[agent_id].setdefault(env_t, snapshot(action))

    def take(self, agent_id: Any, times: Sequence[int], is_observed: bool = True) -> dict[str, Any]:
        """The columns of an agent's steps between these moments, as far as the log has them whole.

        Args:
            is_observed: False if the agent ended without an observation, so that its latest stands for that.
        """
        observations, actions = self._observations[agent_id], self._actions[agent_id]
        columns: dict[str, Any] = {}
        seen_at = times if is_observed else [*times[:-1], times[-2]]
        if all(time in observations for time in seen_at):
            obs = stack_rows([observations[time] for time in seen_at])
            columns |= {"env_obs": rows_of(obs, slice(-1)), "new_env_obs": rows_of(obs, slice(1, None))}
        if all(time in actions for time in times[:-1]):
            columns[ACTIONS_FOR_ENV] = stack_rows([actions[time] for time in times[:-1]])
        for log in (self._observations, self._actions):
            log[agent_id] = {time: value for time, value in log[agent_id].items() if time >= times[-1]}
        return columns


class InfoLog:
    """The infos of one episode of a single-agent env, from the first step that has not been stored yet.

    It is a bare list because it grows at every step of every sub-env, where a call costs more than the work.
    """

    #: Set only while a recorder has reason to doubt RLlib's observations or actions.
    values: ValueLog | None = None

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self.infos: list[Any] = []
        #: Whether the episode is one of those to be stored; None until its first steps are taken out.
        self.is_kept: bool | None = None
        #: The number of steps that have been taken out.
        self.taken = 0

    @property
    def has_steps(self) -> bool:
        return len(self.infos) > 1

    def take(self, count: int) -> list[Any] | None:
        """The infos around the next steps, one more than there are steps, or None if the log has fewer."""
        if len(self.infos) <= count:
            return None
        infos, self.infos = self.infos[: count + 1], self.infos[count:]
        self.taken += count
        return infos


class EnvLog:
    """What each agent heard from the env in one episode, from its first step that has not been stored yet.

    Args:
        awaits_observations: Whether an agent that the env ends unobserved may yet get a last observation. The old
            API stack waits for one until the episode is over.
    """

    #: Set only while a recorder has reason to doubt RLlib's observations or actions.
    values: ValueLog | None = None

    def __init__(self, awaits_observations: bool = False) -> None:
        self._awaits_observations = awaits_observations
        self.clear()

    def clear(self) -> None:
        self.env_t = -1
        #: Whether the env has said `__all__`.
        self.is_over = False
        #: Whether the episode is one of those to be stored; None until its first steps are taken out.
        self.is_kept: bool | None = None
        self._times: defaultdict[Any, list[int]] = defaultdict(list)
        self._infos: defaultdict[Any, list[Any]] = defaultdict(list)
        self._taken: defaultdict[Any, int] = defaultdict(int)
        #: For each agent that is done, `is_observed` and `is_truncated` of its last step.
        self._endings: dict[Any, tuple[bool, bool]] = {}
        #: For each agent that awaits its last observation, the info and `is_truncated` of the moment that it ended.
        self._awaiting: dict[Any, tuple[Any, bool]] = {}
        #: The env's step at which each agent ended without an observation. Its last step may reach beyond that.
        self.left_at: dict[Any, int] = {}

    def add_joint(
        self, obs: Mapping[Any, Any], infos: Any, terminateds: Mapping[Any, Any], truncateds: Mapping[Any, Any]
    ) -> None:
        """Note a reset or a step of a multi-agent env."""
        self.env_t += 1
        infos = infos or {}
        common = snapshot(infos[COMMON]) if COMMON in infos else None
        for agent_id in obs:
            if agent_id not in self._endings:
                self._times[agent_id].append(self.env_t)
                # Most infos are empty, and at every step of every agent a call costs more than the work.
                info = infos.get(agent_id)
                is_empty = type(info) is dict and not info and common is None
                self._infos[agent_id].append({} if is_empty else info_of(agent_id, infos, common))
                if self._awaiting:
                    self._awaiting.pop(agent_id, None)
        if not (any(terminateds.values()) or any(truncateds.values())):
            return
        self.is_over = bool(terminateds.get("__all__") or truncateds.get("__all__"))
        for agent_id in self._infos.keys() - self._endings.keys():
            is_terminated = terminateds.get(agent_id) or terminateds.get("__all__")
            if not (self.is_over or is_terminated or truncateds.get(agent_id)):
                continue
            if agent_id in obs:
                self._endings[agent_id] = True, not is_terminated
                continue
            if agent_id not in self._awaiting:
                self.left_at[agent_id] = self.env_t
                self._awaiting[agent_id] = info_of(agent_id, infos, common), not is_terminated
            if self.is_over or not self._awaits_observations:
                info, is_truncated = self._awaiting.pop(agent_id)
                self._times[agent_id].append(self.env_t)
                self._infos[agent_id].append(info)
                self._endings[agent_id] = False, is_truncated

    @property
    def is_empty(self) -> bool:
        return not self._infos

    @property
    def has_steps(self) -> bool:
        return any(map(self.waiting, self._infos))

    def waiting(self, agent_id: Any) -> int:
        """The number of an agent's steps that have not been taken out."""
        return max(len(self._infos.get(agent_id, ())) - 1, 0)

    def skip(self, agent_id: Any, keep: int) -> bool:
        """Forget all but an agent's latest `keep` steps, and say whether there were more."""
        count = self.waiting(agent_id) - keep
        return count > 0 and self.take(agent_id, count) is not None

    def take(self, agent_id: Any, count: int) -> LoggedSteps | None:
        """An agent's next steps, or None if the log has fewer."""
        waiting = self.waiting(agent_id)
        if waiting < count:
            return None
        times, infos = self._times[agent_id], self._infos[agent_id]
        ending = self._endings.get(agent_id, (True, False)) if count == waiting else (True, False)
        steps = LoggedSteps(self._taken[agent_id], times[: count + 1], infos[: count + 1], *ending)
        del times[:count], infos[:count]
        self._taken[agent_id] += count
        return steps


def info_of(agent_id: Any, infos: Mapping[Any, Any], common: Any) -> Any:
    """A copy of an agent's info, with the info that is common to all agents under `__common__`."""
    info = snapshot(infos.get(agent_id, {}))
    return {**(info or {}), COMMON: common} if common and isinstance(info, dict | None) else info


def snapshot(value: Any, depth: int = 0) -> Any:
    """A copy that the env cannot change later. Objects that are stored as their `repr` are not copied."""
    kind = type(value)
    if kind is np.ndarray or (kind is dict and (not value or _SCALARS.issuperset(map(type, value.values())))):
        return value.copy()
    if kind in _SCALARS:
        return value
    try:
        return _copy_container(value, depth + 1)
    except _TooDeepError:
        if depth:
            raise
        return copy.copy(value)


class _TooDeepError(Exception):
    """A value contains itself, or nests more deeply than can be stored."""


def _copy_container(value: Any, depth: int) -> Any:
    if depth > MAX_DEPTH:
        raise _TooDeepError
    if isinstance(value, Mapping):
        copied = copy.copy(value) if isinstance(value, dict) else {}
        for key, item in value.items():
            copied[key] = snapshot(item, depth)
        return copied
    if isinstance(value, list | tuple):
        items = [snapshot(item, depth) for item in value]
        return items if isinstance(value, list) else tuple(items)
    if isinstance(value, np.ndarray | set | bytearray | deque):
        return value.copy()
    return value.detach().clone() if hasattr(value, "detach") and hasattr(value, "clone") else value
