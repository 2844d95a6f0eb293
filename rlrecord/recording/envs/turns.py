"""An episode of several agents. A step stays open, and earns rewards, until its agent acts again or ends."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from rlrecord.format.batch import Id
from rlrecord.recording.env_log import snapshot
from rlrecord.recording.envs.recorder import EnvRecorder
from rlrecord.recording.envs.steps import AgentStep, EnvEpisode
from rlrecord.recording.envs.values import size_of
from rlrecord.recording.rendering import Camera

#: The key of `new_infos`, in one of an episode's last rows, with the rewards that belong to no step.
UNCLAIMED_REWARDS = "__unclaimed_rewards__"
_UNCLAIMED = (
    "An agent earned a reward that no row can hold, as it never acted in the episode or had ended. Such "
    f"rewards are kept by agent under {UNCLAIMED_REWARDS!r}, in the new_infos of another agent's last row, if any."
)
#: The key of `new_infos` that is true in a step whose agent's next turn never came.
CUT_SHORT = "__cut_short__"
_CUT_SHORT = (
    "A game was left before an agent's next turn, so its last step may lack the reward and the observation that its "
    f"action would have led to. Such steps have {CUT_SHORT!r} in their new_infos; filter(complete=True) has none."
)


class _Observed(NamedTuple):
    env_t: int
    obs: Any
    info: Any


@dataclass
class _AgentState:
    """One agent in one episode.

    Attributes:
        latest: What it observed last.
        open_step: What it had observed when it last acted, that action, the attached values and the iteration.
        reward: What it has earned since then. Its first step also gets what it earned before it.
    """

    latest: _Observed | None = None
    open_step: tuple[_Observed, Any, dict[str, Any], int | None] | None = None
    reward: Any = 0.0
    policy_id: Id = ""
    t: int = 0
    has_ended: bool = False

    @property
    def has_unclaimed_reward(self) -> bool:
        return self.open_step is None and bool(np.any(self.reward))


class TurnLog(EnvEpisode):
    """Pairs each agent's actions with what follows them.

    Args:
        policy_of: Gives an agent's policy.
        catch_up: Tells the log what its waiting agents observe now, before an episode is cut short.
    """

    def __init__(
        self,
        recorder: EnvRecorder,
        camera: Camera | None,
        seed: Any,
        policy_of: Callable[[Any], Id],
        catch_up: Callable[["TurnLog"], None] | None = None,
    ) -> None:
        super().__init__(recorder, camera, seed)
        self._policy_of, self._catch_up = policy_of, catch_up
        self._agents: dict[Any, _AgentState] = {}
        #: The last steps of agents, while another's reward may yet have to go into one of them.
        self._held: list[AgentStep] = []
        self._is_cut_short = False

    @property
    def waiting(self) -> list[Any]:
        """The agents whose steps are open."""
        return [agent_id for agent_id, agent in self._agents.items() if agent.open_step is not None]

    def can_act(self, agent_id: Any) -> bool:
        agent = self._agents.get(agent_id)
        return agent is not None and agent.latest is not None and not agent.has_ended

    def observe(self, agent_id: Any, obs: Any, info: Any) -> None:
        """Note copies of what an agent observes now."""
        self._agent(agent_id).latest = _Observed(self.env_t, obs, info)

    def repeat_observation(self, agent_id: Any, info: Any) -> None:
        """For an agent that ends without an observation, so that its latest stands for that."""
        if (latest := self._agent(agent_id).latest) is not None:
            self.observe(agent_id, latest.obs, info)

    def mark_cut_short(self, agent_id: Any) -> None:
        """Say of an agent's open step, which is about to be closed, that the env may not have played it out."""
        agent = self._agents[agent_id]
        assert agent.latest is not None
        agent.latest = agent.latest._replace(info={**(agent.latest.info or {}), CUT_SHORT: True})
        self._is_cut_short = True

    def earn(self, agent_id: Any, reward: Any) -> None:
        agent = self._agent(agent_id)
        agent.reward = agent.reward + reward  # Unlike `+=`, this keeps no array of the env's.

    def prepare(self, agent_id: Any, action: Any) -> Any:
        """Close an agent's open step, since it is about to act on its latest observation. Returns the action's copy."""
        agent = self._agents[agent_id]
        if agent.open_step is not None:
            self._gather(self._close(agent_id, False, False))
        else:
            agent.policy_id = self._policy_of(agent_id)
        return snapshot(action)

    def act(self, agent_id: Any, action: Any, attached: dict[str, Any]) -> None:
        """Open a step, once the env has taken its action and before anything else is noted."""
        agent = self._agents[agent_id]
        assert agent.latest is not None
        agent.open_step = agent.latest, action, attached, self.recorder.iteration

    def end(self, agent_id: Any, terminated: bool, truncated: bool) -> None:
        """Close an agent's last step."""
        agent = self._agent(agent_id)
        agent.has_ended = True
        if agent.open_step is not None:
            self._held.append(self._close(agent_id, terminated, truncated))
            if not any(other.has_unclaimed_reward for other in self._agents.values()):
                self._gather_held()

    def finish(self) -> None:
        try:
            if self._catch_up is not None:
                self._catch_up(self)
            self._held += [self._close(agent_id, False, False) for agent_id in self.waiting]
            unclaimed = {key: agent.reward for key, agent in self._agents.items() if agent.has_unclaimed_reward}
            if unclaimed and self._held:
                last = self._held[-1]
                self._held[-1] = last._replace(new_info={**(last.new_info or {}), UNCLAIMED_REWARDS: unclaimed})
        finally:
            self._gather_held()
        if unclaimed and self.is_kept:
            self.recorder.warn_once(_UNCLAIMED)
        if self._is_cut_short and self.is_kept:
            self.recorder.warn_once(_CUT_SHORT)

    def _agent(self, agent_id: Any) -> _AgentState:
        return self._agents.get(agent_id) or self._agents.setdefault(agent_id, _AgentState())

    def _close(self, agent_id: Any, terminated: bool, truncated: bool) -> AgentStep:
        agent = self._agents[agent_id]
        assert agent.open_step is not None and agent.latest is not None
        (before, action, attached, iteration), after = agent.open_step, agent.latest
        frames = self.frames(before.env_t, after.env_t, terminated or truncated)
        step = AgentStep(
            agent.policy_id, self.eps_id, agent_id, self.seed, agent.t, before.env_t, before.obs, before.info,
            action, attached, agent.reward, after.obs, after.info, terminated, truncated, frames, iteration,
        )  # fmt: skip
        agent.open_step, agent.reward, agent.t = None, 0.0, agent.t + 1
        return step

    def _gather(self, step: AgentStep) -> None:
        if self.is_kept:
            self.recorder.gather(step, size_of((step.new_obs, step.action, step.new_info, step.attached, step.frames)))

    def _gather_held(self) -> None:
        while self._held:
            self._gather(self._held.pop(0))
