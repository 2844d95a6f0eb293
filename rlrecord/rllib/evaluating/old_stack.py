"""A policy of the old API stack as a judged one."""

from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from ray.rllib.models.preprocessors import get_preprocessor
from ray.rllib.policy.sample_batch import SampleBatch
from ray.rllib.utils.exploration.epsilon_greedy import EpsilonGreedy
from ray.rllib.utils.exploration.stochastic_sampling import StochasticSampling

from rlrecord import ray_compat
from rlrecord.common.arrays import Array
from rlrecord.dataset.actions import INPUTS
from rlrecord.dataset.scan import Scan
from rlrecord.errors import ConfigError
from rlrecord.evaluating.policies import JudgedPolicy
from rlrecord.format.batch import Id
from rlrecord.replaying import checks
from rlrecord.replaying.policies import SpacePair
from rlrecord.replaying.steps import BatchColumns, row_count, rows_at
from rlrecord.rllib.evaluating import distributions
from rlrecord.rllib.recording.connectors import is_a, users_of_policy
from rlrecord.rllib.replaying.new_stack.masking import MASK_KEY
from rlrecord.rllib.replaying.old_stack.filters import filter_of
from rlrecord.rllib.replaying.old_stack.masking import OBEYS_MASKS
from rlrecord.rllib.replaying.old_stack.model_inputs import flattening_of_env, in_order_of
from rlrecord.rllib.replaying.old_stack.views import history_views, with_states, with_views
from rlrecord.spaces.flattening import OLD_STACK_ACTIONS, Flattening, flatten
from rlrecord.spaces.forms import ValueForm
from rlrecord.spaces.precision import is_taken_for_atari
from rlrecord.spaces.structure import is_nested, leaves


class OldStackPolicy(JudgedPolicy):
    """Gives a worker's policy what its agent connectors would, with the filter's statistics as they are now."""

    def __init__(self, worker: Any, policy_id: Id, greedy: bool, scan: Scan) -> None:
        self._worker, self._policy = worker, worker.policy_map[policy_id]
        policy, seen = self._policy, self._policy.observation_space
        original = getattr(seen, "original_space", seen)
        # Only RLlib's own preprocessor can flatten a space such as Repeated, so those must come flattened.
        has_shape = all(leaf.shape is not None for _, leaf in leaves(original))
        pair = SpacePair(original if has_shape else seen, policy.action_space)
        super().__init__(pair, bool(policy.config["normalize_actions"]))
        if names := [
            *users_of_policy(policy, policy.agent_connectors),
            *users_of_policy(policy, policy.action_connectors),
        ]:
            raise ConfigError(
                f"Expected only RLlib's own connectors, found {checks.listed(names)}, which recorded steps skip. "
                "Pass a function logp(obs, actions) that does their work."
            )
        exploration = getattr(policy.exploration, "exploration_submodule", policy.exploration)
        self._greedy = greedy or isinstance(exploration, EpsilonGreedy)
        if self._greedy:
            distributions.check_greedy(policy.action_space)
        elif not isinstance(exploration, StochasticSampling):
            raise ConfigError(
                f"Expected a policy that samples from its distribution, but it explores by {type(exploration).__name__}"
                ", whose probabilities are not known. Pass greedy=True, or a function logp(obs, actions)."
            )
        if any(view.data_col == "rewards" for view in history_views(policy).values()):
            checks.check_columns(scan, {"rewards": "the model"})
            checks.check_one_step(scan, "a model that sees earlier rewards")
            self.optional = ("rewards",)
        self._preprocessor = None
        self._flattening: Flattening | None = None
        if policy.agent_connectors["ObsPreprocessorConnector"] and is_taken_for_atari(original):
            self._preprocessor = get_preprocessor(original)(original, policy.config["model"])
        # The policy as `views` asks for it, but with sequences of one step, which is how it acts.
        names = ["view_requirements", "agent_connectors", "get_initial_state", "framework", "model", "device"]
        self._stepwise = SimpleNamespace(
            config={"model": {"max_seq_len": 1}}, **{name: getattr(policy, name) for name in names}
        )

    def logp(self, steps: BatchColumns, agent_id: Id | None, stored: ValueForm) -> Array:
        policy, actions = self._policy, steps["actions"]
        masks = steps["obs"][MASK_KEY] if hasattr(policy, OBEYS_MASKS) else None
        columns = steps | {"obs": self._model_observations(steps["obs"], stored)}
        if is_nested(policy.action_space) and ray_compat.flattens_actions(policy.config):
            columns["actions"] = flatten(actions, policy.action_space, OLD_STACK_ACTIONS)
        rows = row_count(actions)
        with distributions.acting(policy.model):
            columns = with_states(columns, np.array([rows]), self._stepwise, final=False)
            viewed = with_views(columns, np.array([rows]), self._stepwise)
            inputs = {key: viewed[key] for key in ("obs", *history_views(policy))}
            blocks = distributions.blocks(rows, distributions.BLOCK_STEPS)
            return np.concatenate([self._logp(inputs, actions, masks, block) for block in blocks])

    def _model_observations(self, obs: Any, stored: ValueForm) -> Any:
        space, seen = stored.observation_space, self._policy.observation_space
        if self._preprocessor is not None:
            rows = (in_order_of(space, rows_at(obs, row)) for row in range(row_count(obs)))
            obs = np.stack([self._preprocessor.transform(row) for row in rows]).astype(np.float32, copy=False)
        elif isinstance(seen, spaces.Box) and not (isinstance(space, spaces.Box) and space.shape == seen.shape):
            self._flattening = self._flattening or flattening_of_env(stored, self._worker)
            obs = flatten(obs, space, self._flattening)
        observation_filter = filter_of(self._policy)
        return obs if observation_filter is None else observation_filter(obs, update=False)

    def _logp(self, inputs: BatchColumns, actions: Any, masks: Array | None, block: slice) -> Array:
        policy, inputs, actions = self._policy, rows_at(inputs, block), rows_at(actions, block)
        # Acting counts steps, and the schedules of learning rates and of exploration go by those counts.
        counts = policy.global_timestep, getattr(policy.exploration, "last_timestep", None)
        try:
            chosen, _, outputs = policy.compute_actions_from_input_dict(SampleBatch(inputs), explore=False)
        finally:
            policy.global_timestep, policy.exploration.last_timestep = counts
        if self._greedy and masks is None:
            return distributions.greedy_logp(chosen, actions)
        if INPUTS not in outputs:
            raise ConfigError(
                f"Expected a policy whose actions are drawn by its {INPUTS!r}, but {type(policy).__name__} gives none. "
                "Pass a function logp(obs, actions)."
            )
        logits = distributions.masked(torch.as_tensor(outputs[INPUTS], device=policy.device), masks, block)
        if self._greedy:
            return distributions.greedy_logp(logits.argmax(dim=1), actions)
        distribution = policy.dist_class(logits, policy.model)
        self.is_unbounded = is_a(distribution, "TorchDiagGaussian")
        return distributions.drawn_logp(
            distribution, actions, policy.action_space, policy.device, clips=self.scores_clipped
        )
