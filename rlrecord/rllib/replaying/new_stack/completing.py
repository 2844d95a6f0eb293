"""Completes sampled steps with what only a learner's modules know, and makes tensors of them."""

from collections.abc import Collection, Mapping, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
import tree
from gymnasium.spaces import Box
from ray.rllib.algorithms.bc import BCConfig
from ray.rllib.algorithms.marwil import MARWILConfig
from ray.rllib.core.rl_module.apis import ValueFunctionAPI
from ray.rllib.utils.torch_utils import convert_to_torch_tensor

from rlrecord import ray_compat
from rlrecord.format.batch import Id
from rlrecord.replaying import steps
from rlrecord.replaying.mixing import Draws, end_to_end
from rlrecord.replaying.policies import SpacePair
from rlrecord.replaying.steps import BatchColumns, ModuleSteps
from rlrecord.rllib.replaying.new_stack.burn_in import overlapped
from rlrecord.rllib.replaying.new_stack.connected import EPISODE, MODULE
from rlrecord.rllib.replaying.new_stack.episodes import GivenInputsPipeline, episode_of, stretches_of
from rlrecord.rllib.replaying.new_stack.needs import RLLIB_ALGORITHMS
from rlrecord.spaces.forms import OBSERVATION_KEYS


class BatchCompleter:
    """Makes a module's train batch of what was drawn for it, with the learner's weights as they are at that moment.

    Args:
        modules: Each module's steps in each dataset, by the numbers that draws have.
        copied, episode_spaces: As in a `FeedPlan`.
    """

    def __init__(
        self,
        learner: Any,
        modules: Mapping[Id, Sequence[ModuleSteps]],
        copied: Collection[Id],
        episode_spaces: Mapping[Id, SpacePair],
    ) -> None:
        self._learner, self._device = learner, ray_compat.learner_device(learner)
        self._modules, self._copied, self._episode_spaces = modules, copied, episode_spaces
        self._valued_first = set(filter(self._may_need_valuing, modules))

    def __call__(self, module_id: Id, draws: Draws) -> BatchColumns:
        """The batch as tensors on the learner's device."""
        complete = self._connected if self._modules[module_id][0].needs.episodes else self._completed
        batch = complete(module_id, draws)
        if module_id in self._valued_first:
            self._value_first(module_id, batch)
        # RLlib counts a batch's steps by its first column.
        if not any(map(torch.is_tensor, batch.values())):
            batch["loss_mask"] = torch.ones(steps.row_count(batch), dtype=torch.bool, device=self._device)
        return {key: batch[key] for key in sorted(batch, key=lambda key: not torch.is_tensor(batch[key]))}

    @cached_property
    def _given_inputs(self) -> GivenInputsPipeline:
        return GivenInputsPipeline(self._learner)

    def _may_need_valuing(self, module_id: Id) -> bool:
        """Whether a module may count on its `compute_values` getting each batch before its `forward_train` does.

        MARWIL's learner connectors make that call, and RLlib's example of action masking unpacks observations in it.
        BC's do not make it, so there only that example gets it, which could not train otherwise.
        """
        module, config = self._learner.module[module_id].unwrapped(), self._learner.config
        if isinstance(config, BCConfig):
            return any(cls.__name__ == "ActionMaskingTorchRLModule" for cls in type(module).__mro__)
        needs, is_users = self._modules[module_id][0].needs, not type(module).__module__.startswith(RLLIB_ALGORITHMS)
        is_marwil = isinstance(config, MARWILConfig) and not needs.values_actions
        return is_marwil and is_users and isinstance(module, ValueFunctionAPI) and not needs.episodes

    def _value_first(self, module_id: Id, batch: BatchColumns) -> None:
        """Call `compute_values` for what it does to the batch. It costs a forward pass, so stop if that is nothing."""
        before = dict(tree.flatten_with_path(batch))
        with torch.no_grad():
            self._learner.module[module_id].unwrapped().compute_values(batch)
        if all(before.get(path) is leaf for path, leaf in tree.flatten_with_path(batch)):
            self._valued_first.remove(module_id)

    def _completed(self, module_id: Id, draws: Draws) -> BatchColumns:
        """Steps or windows as tensors, with bootstrapped value targets and a recurrent module's state."""
        module = self._learner.module[module_id].unwrapped()
        batch = end_to_end([self._bootstrapped(module_id, *draw) for draw in draws])
        if "mask" in batch:
            batch["seq_lens"] = batch["mask"].sum(axis=1)
            batch["loss_mask"] = batch.pop("mask") & ~batch.pop(steps.BURN_IN, np.False_)
        tensors = self._tensors(module, self._unpacked(module_id, batch))
        if "seq_lens" in batch:
            tensors["state_in"] = self._initial_state(module, len(batch["seq_lens"]))
        return tensors

    def _bootstrapped(self, module_id: Id, dataset: int, batch: BatchColumns) -> BatchColumns:
        """One dataset's draw, in which each return that breaks off has gained the value of what follows."""
        if steps.END in batch:
            discount, end = batch.pop(steps.DISCOUNT), batch.pop(steps.END)
            is_open = discount > 0
            if is_open.any():
                ends, places = np.unique(end[is_open], return_inverse=True)
                final = steps.rows_at(self._modules[module_id][dataset].final_observations, ends)
                module = self._learner.module[module_id].unwrapped()
                values = self._values(module, self._unpacked(module_id, {"obs": final}), len(ends))
                batch[steps.RETURNS][is_open] += discount[is_open] * values[places]
        return batch

    def _unpacked(self, module_id: Id, batch: BatchColumns) -> BatchColumns:
        """The batch with the module's own columns, if it comes from the scratch copy."""
        if module_id not in self._copied:
            return batch
        following = {"new_obs": batch["new_obs"][MODULE]["obs"]} if "new_obs" in batch else {}
        return {**batch, **batch["obs"][MODULE], **following}

    def _tensors(self, module: Any, batch: BatchColumns) -> BatchColumns:
        """The batch on the learner's device. Images travel there as bytes, also for a module that takes floats."""
        tensors: BatchColumns = convert_to_torch_tensor(batch, device=self._device)
        if _takes_floats(module):
            tensors |= {key: tensors[key].float() for key in OBSERVATION_KEYS if torch.is_tensor(tensors.get(key))}
        return tensors

    def _values(self, module: Any, inputs: BatchColumns, count: int) -> Any:
        batch = self._tensors(module, inputs)
        if module.is_stateful():
            batch = tree.map_structure(lambda rows: rows.unsqueeze(1), batch)
            batch["state_in"] = self._initial_state(module, count)
        with torch.no_grad():
            return module.compute_values(batch).reshape(count).cpu().numpy()

    def _initial_state(self, module: Any, count: int) -> Any:
        """The module's initial state, `count` times. A recorded state is another network's, and so is not used."""
        state = convert_to_torch_tensor(module.get_initial_state(), device=self._device)
        return tree.map_structure(lambda leaf: leaf.expand(count, *leaf.shape).contiguous(), state)

    def _connected(self, module_id: Id, draws: Draws) -> BatchColumns:
        """Whole trajectories as tensors, by way of the learner's connectors."""
        learner, is_copied = self._learner, module_id in self._copied
        connect, module = ray_compat.learner_connector(learner), learner.module[module_id].unwrapped()
        stretches = [rows for _, batch in draws for rows in stretches_of(_with_floats(batch, module, is_copied))]
        if is_copied:
            inputs = [{key: rows[key][MODULE] for key in OBSERVATION_KEYS if key in rows} for rows in stretches]
            connect = partial(self._given_inputs, inputs)
            for rows, given in zip(stretches, inputs, strict=True):
                rows |= {key: rows[key].get(EPISODE, given[key]["obs"]) for key in given}
        spaces = self._episode_spaces.get(module_id, SpacePair())
        episodes = [
            episode_of(rows, module_id if learner.config.is_multi_agent else None, spaces) for rows in stretches
        ]
        by_module = connect(
            rl_module=learner.module, batch={}, episodes=episodes, shared_data={}, metrics=learner.metrics
        )
        tensors = self._tensors(module, dict(by_module[module_id]))
        if burn_in := self._modules[module_id][0].burn_in:
            # The lengths are taken last, since a connector may add a step to an episode.
            tensors = overlapped(tensors, np.array(list(map(len, episodes))), burn_in)
            tensors["state_in"] = self._initial_state(module, len(tensors["seq_lens"]))
        return tensors


def _with_floats(batch: BatchColumns, module: Any, is_copied: bool) -> BatchColumns:
    """A learner connector may ask the module for values, so its bytes cannot wait until they are on its device."""
    keys = [key for key in OBSERVATION_KEYS if key in batch]
    for holder, key in [(batch[key][MODULE], "obs") if is_copied else (batch, key) for key in keys]:
        if _takes_floats(module) and getattr(holder[key], "shape", ())[1:] == module.observation_space.shape:
            holder[key] = holder[key].astype(np.float32, copy=False)
    return batch


def _takes_floats(module: Any) -> bool:
    return isinstance(module.observation_space, Box) and module.observation_space.dtype == np.float32
