"""An `RLModule` as a judged policy."""

from typing import Any

import numpy as np
import torch
import tree
from ray.rllib.algorithms.dqn.default_dqn_rl_module import DefaultDQNRLModule
from ray.rllib.utils.torch_utils import convert_to_torch_tensor

from rlrecord.common.arrays import Array
from rlrecord.dataset.actions import INPUTS
from rlrecord.dataset.scan import Scan
from rlrecord.errors import ConfigError
from rlrecord.evaluating.policies import JudgedPolicy
from rlrecord.format.batch import Id
from rlrecord.format.layout import ACTIONS_FOR_ENV
from rlrecord.replaying.checks import listed, subject_of
from rlrecord.replaying.policies import SpacePair, dataset_spaces, first_known
from rlrecord.replaying.steps import BatchColumns, row_count, rows_at
from rlrecord.rllib.evaluating import distributions
from rlrecord.rllib.recording.connectors import is_a, is_users_module
from rlrecord.rllib.replaying.new_stack.inputs import takes, takes_flattened
from rlrecord.spaces.flattening import NEW_STACK_OBSERVATIONS, flatten
from rlrecord.spaces.forms import ValueForm
from rlrecord.spaces.structure import cast_to_space


class ModulePolicy(JudgedPolicy):
    """Runs a module over a trajectory. A subclass says what its inputs are."""

    def __init__(self, module: Any, greedy: bool, spaces: SpacePair, is_normalized: bool | None) -> None:
        super().__init__(spaces, is_normalized)
        self._module = module = module.unwrapped()
        self._device = next(module.parameters(), torch.zeros(0)).device
        self._greedy = greedy or isinstance(module, DefaultDQNRLModule)
        if self._greedy:
            distributions.check_greedy(spaces.action_space)

    def _logp(self, inputs: BatchColumns, actions: Any, masks: Array | None = None) -> Array:
        """The actions' log-probabilities, given the module's input columns for each step from an episode's first on."""
        module, is_recurrent = self._module, self._module.is_stateful()
        # An env runner gives a module one step at a time, and only RLlib's own are known to do the same with several.
        size = 1 if is_recurrent and is_users_module(module) else distributions.BLOCK_STEPS
        state = self._with_batch_axis(module.get_initial_state()) if is_recurrent else None
        logp = []
        with distributions.acting(module):
            for block in distributions.blocks(row_count(actions), size):
                if is_recurrent:
                    outputs = self._forward(self._with_batch_axis(rows_at(inputs, block)) | {"state_in": state})
                    state = outputs.pop("state_out")
                    outputs = tree.map_structure(lambda rows: rows[0], _action_outputs(outputs))
                else:
                    outputs = _action_outputs(self._forward(self._tensors(rows_at(inputs, block))))
                if INPUTS in outputs:
                    outputs[INPUTS] = distributions.masked(outputs[INPUTS], masks, block)
                logp.append(self._of_outputs(outputs, rows_at(actions, block)))
        return np.concatenate(logp)

    def _forward(self, batch: BatchColumns) -> Any:
        return self._module.forward_inference(batch) if self._greedy else self._module.forward_exploration(batch, t=0)

    def _tensors(self, value: Any) -> Any:
        return convert_to_torch_tensor(value, self._device)

    def _with_batch_axis(self, value: Any) -> Any:
        return tree.map_structure(lambda leaf: leaf[None], self._tensors(value))

    def _of_outputs(self, outputs: BatchColumns, actions: Any) -> Array:
        module = self._module
        if ACTIONS_FOR_ENV in outputs:
            raise self._unknown_choice()
        if self._greedy and "actions" in outputs:
            return distributions.greedy_logp(outputs["actions"], actions)
        if INPUTS not in outputs:
            raise self._unknown_choice()
        if self._greedy:
            likeliest = module.get_inference_action_dist_cls().from_logits(outputs[INPUTS]).to_deterministic()
            return distributions.greedy_logp(likeliest.sample(), actions)
        distribution = module.get_exploration_action_dist_cls().from_logits(outputs[INPUTS])
        self.is_unbounded = is_a(distribution, "TorchDiagGaussian")
        # A module that draws its own actions must show that it draws them from this distribution.
        if "actions" in outputs and not (
            "action_logp" in outputs
            and torch.allclose(distribution.logp(outputs["actions"]), outputs["action_logp"], atol=1e-3)
        ):
            raise self._unknown_choice()
        return distributions.drawn_logp(
            distribution, actions, self.spaces.action_space, self._device, clips=self.scores_clipped
        )

    def _unknown_choice(self) -> ConfigError:
        return ConfigError(
            f"Expected a module whose actions are drawn by its {INPUTS!r}, but {type(self._module).__name__} chooses "
            "them in a way of its own, so their probabilities are not known. Pass a function logp(obs, actions)."
        )


class BareModulePolicy(ModulePolicy):
    """A module without its config, which gets the env's observations, flattened or as floats if its space says so."""

    def __init__(self, module: Any, greedy: bool, is_normalized: bool | None, scan: Scan) -> None:
        recorded = dataset_spaces(scan)
        spaces = first_known(recorded._replace(action_space=module.action_space), SpacePair.of(module), recorded)
        if not spaces.is_complete:
            raise ConfigError(f"Expected spaces in the module or in {subject_of(scan)}. Build the module with both.")
        super().__init__(module, greedy, spaces, is_normalized)
        if module.observation_space is not None and not can_take(module.observation_space, spaces.observation_space):
            raise ConfigError(
                f"Expected observations in the module's space, {module.observation_space}, but {subject_of(scan)} has "
                f"{spaces.observation_space}. If connectors make the one of the other, pass the module's Algorithm."
            )
        transforms = [source.footer.transforms for source in scan.unlike_sources]
        names = {name for of_file in transforms for name in of_file.get("connectors") or ()}
        if names := names - {"FlattenObservations", "EncodableObservations", "EncodableBatch", "RememberActionMasks"}:
            self.caveats.append(
                f"The policy that logged {subject_of(scan)} had the connectors {listed(sorted(names))}, but a bare "
                "module is given the env's own observations. If it needs connectors too, pass its Algorithm."
            )

    def logp(self, steps: BatchColumns, agent_id: Id | None, stored: ValueForm) -> Array:
        obs = in_space(self._module.observation_space, steps["obs"], stored.observation_space)
        return self._logp({"obs": obs}, steps["actions"])


def can_take(wanted: Any, space: Any) -> bool:
    return takes(wanted, space) or takes_flattened(wanted, space)


def in_space(wanted: Any, obs: Any, space: Any) -> Any:
    """Observations of `space` in the `wanted` one, if flattening or casting makes them so, and else as they are."""
    if takes_flattened(wanted, space):
        return flatten(obs, space, NEW_STACK_OBSERVATIONS)
    return cast_to_space(obs, wanted) if takes(wanted, space) else obs


def _action_outputs(outputs: BatchColumns) -> BatchColumns:
    return {key: outputs[key] for key in (INPUTS, "actions", "action_logp", ACTIONS_FOR_ENV) if key in outputs}
