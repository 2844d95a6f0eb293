"""Hands batches to a learner, in its own process, and completes them with what only its modules know."""

import os
import tempfile
import weakref
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import torch
import tree
from gymnasium.spaces import Box
from ray.rllib.algorithms.bc import BCConfig
from ray.rllib.algorithms.marwil import MARWILConfig
from ray.rllib.core.rl_module.apis import ValueFunctionAPI
from ray.rllib.utils.torch_utils import convert_to_torch_tensor

from rlrecord import ray_compat
from rlrecord.common.hooks import around
from rlrecord.dataset.scan import Scan
from rlrecord.format.batch import Id
from rlrecord.replaying import steps
from rlrecord.replaying.policies import SpacePair
from rlrecord.replaying.steps import BatchColumns, ModuleSteps, ReaderShard
from rlrecord.rllib.replaying.new_stack.burn_in import overlapped, take_over_burn_in
from rlrecord.rllib.replaying.new_stack.connected import EPISODE, MODULE, ConnectedSteps
from rlrecord.rllib.replaying.new_stack.episodes import GivenInputsPipeline, episode_of, stretches_of
from rlrecord.rllib.replaying.new_stack.needs import RLLIB_ALGORITHMS
from rlrecord.rllib.replaying.new_stack.stream import stream_batches
from rlrecord.spaces.forms import OBSERVATION_KEYS

_FEEDS: "weakref.WeakValueDictionary[str, LearnerFeed]" = weakref.WeakValueDictionary()


class FeedPlan(NamedTuple):
    """What a learner is sent in order to start its feed.

    Attributes:
        direct: The modules that read the dataset itself.
        copied: For each of the others, what makes its steps of the scratch copy that `connected` writes.
        episode_spaces: For each module that has learner connectors, the spaces of the episodes that those get.
        shared_seed: A seed that is the same for all learners.
    """

    direct: Mapping[Id, ModuleSteps]
    copied: Mapping[Id, Callable[[Scan], ModuleSteps]]
    connected: ConnectedSteps | None
    episode_spaces: Mapping[Id, SpacePair]
    shared_seed: int


class LearnerFeed:
    """Makes each batch only when its learner asks for it, so that value targets come from the latest weights."""

    def __init__(self, learner: Any) -> None:
        self._learner, self._device = weakref.proxy(learner), ray_compat.learner_device(learner)
        self._batches: dict[Id, Iterator[BatchColumns]] = {}
        self._scratch: tempfile.TemporaryDirectory[str] | None = None
        take_over_burn_in(learner)
        around(learner, "update", self._update)

    def start(self, plan: FeedPlan, shard: ReaderShard) -> None:
        """Begin the first epoch, or begin anew."""
        self.close()
        self._plan, self._modules = plan, dict(plan.direct)
        for module_id, module in plan.direct.items():
            # Ray Data mixes only the row groups in its buffer, and whole trajectories span row groups.
            streams = self._learner.config.num_learners and shard.shuffle == "stream" and not module.needs.episodes
            batches = stream_batches(module, shard, plan.shared_seed) if streams else module.batches(shard)
            self._batches[module_id] = batches
        if plan.connected is not None:
            if shard.scratch_dir is not None:
                os.makedirs(shard.scratch_dir, exist_ok=True)
            self._scratch = tempfile.TemporaryDirectory(prefix="rlrecord-replay-", dir=shard.scratch_dir)
            copy, shard = plan.connected.write(self._scratch.name, shard)
            for module_id, steps_of in plan.copied.items():
                self._modules[module_id] = module = steps_of(copy.narrow(policies=[module_id]))
                self._batches[module_id] = module.batches(shard)
        self._valued_first = set(filter(self._may_need_valuing, self._modules))

    def close(self) -> None:
        """Stop reading, and remove the scratch copy."""
        self._batches = {}
        if self._scratch is not None:
            self._scratch.cleanup()

    @cached_property
    def _given_inputs(self) -> GivenInputsPipeline:
        return GivenInputsPipeline(self._learner)

    def columns(self) -> dict[Id, BatchColumns]:
        """The next batch of each module, as tensors on the learner's device."""
        by_module = {}
        for module_id, batches in self._batches.items():
            complete = self._connected if self._modules[module_id].needs.episodes else self._completed
            batch = complete(module_id, next(batches))
            if module_id in self._valued_first:
                self._value_first(module_id, batch)
            # RLlib counts a batch's steps by its first column.
            if not any(map(torch.is_tensor, batch.values())):
                batch["loss_mask"] = torch.ones(steps.row_count(batch), dtype=torch.bool, device=self._device)
            tensors_first = sorted(batch, key=lambda key: not torch.is_tensor(batch[key]))
            by_module[module_id] = {key: batch[key] for key in tensors_first}
        return by_module

    def _may_need_valuing(self, module_id: Id) -> bool:
        """Whether a module may count on its `compute_values` getting each batch before its `forward_train` does.

        MARWIL's learner connectors make that call, and RLlib's example of action masking unpacks observations in it.
        BC's do not make it, so there only that example gets it, which could not train otherwise.
        """
        module, config = self._learner.module[module_id].unwrapped(), self._learner.config
        if isinstance(config, BCConfig):
            return any(cls.__name__ == "ActionMaskingTorchRLModule" for cls in type(module).__mro__)
        needs, is_users = self._modules[module_id].needs, not type(module).__module__.startswith(RLLIB_ALGORITHMS)
        is_marwil = isinstance(config, MARWILConfig) and not needs.values_actions
        return is_marwil and is_users and isinstance(module, ValueFunctionAPI) and not needs.episodes

    def _value_first(self, module_id: Id, batch: BatchColumns) -> None:
        """Call `compute_values` for what it does to the batch. It costs a forward pass, so stop if that is nothing."""
        before = dict(tree.flatten_with_path(batch))
        with torch.no_grad():
            self._learner.module[module_id].unwrapped().compute_values(batch)
        if all(before.get(path) is leaf for path, leaf in tree.flatten_with_path(batch)):
            self._valued_first.remove(module_id)

    def _update(self, update: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Take one gradient step on a whole batch.

        A batch of windows or trajectories has only about the configured number of steps. RLlib would go round it to
        fill minibatches of exactly that size, and so train on some of its steps twice.
        """
        is_one_batch = getattr(kwargs.get("training_data"), "batch", None) is not None
        if is_one_batch and kwargs.get("minibatch_size") == self._learner.config.train_batch_size_per_learner:
            kwargs["minibatch_size"] = None
        return update(*args, **kwargs)

    def _completed(self, module_id: Id, batch: BatchColumns) -> BatchColumns:
        """Steps or windows as tensors, with bootstrapped value targets and a recurrent module's state."""
        module = self._learner.module[module_id].unwrapped()
        if steps.END in batch:
            discount, end = batch.pop(steps.DISCOUNT), batch.pop(steps.END)
            is_open = discount > 0
            if is_open.any():
                ends, places = np.unique(end[is_open], return_inverse=True)
                final = steps.rows_at(self._modules[module_id].final_observations, ends)
                values = self._values(module, self._unpacked(module_id, {"obs": final}), len(ends))
                batch[steps.RETURNS][is_open] += discount[is_open] * values[places]
        if "mask" in batch:
            batch["seq_lens"] = batch["mask"].sum(axis=1)
            batch["loss_mask"] = batch.pop("mask") & ~batch.pop(steps.BURN_IN, np.False_)
        tensors = self._tensors(module, self._unpacked(module_id, batch))
        if "seq_lens" in batch:
            tensors["state_in"] = self._initial_state(module, len(batch["seq_lens"]))
        return tensors

    def _unpacked(self, module_id: Id, batch: BatchColumns) -> BatchColumns:
        """The batch with the module's own columns, if it comes from the scratch copy."""
        if module_id not in self._plan.copied:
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

    def _connected(self, module_id: Id, batch: BatchColumns) -> BatchColumns:
        """Whole trajectories as tensors, by way of the learner's connectors."""
        learner, is_copied = self._learner, module_id in self._plan.copied
        connect, module = ray_compat.learner_connector(learner), learner.module[module_id].unwrapped()
        keys = [key for key in OBSERVATION_KEYS if key in batch]
        # One of the connectors may ask the module for values, so bytes cannot wait until they are on its device.
        for holder, key in [(batch[key][MODULE], "obs") if is_copied else (batch, key) for key in keys]:
            if _takes_floats(module) and getattr(holder[key], "shape", ())[1:] == module.observation_space.shape:
                holder[key] = holder[key].astype(np.float32, copy=False)
        stretches = list(stretches_of(batch))
        if is_copied:
            connect = partial(self._given_inputs, [{key: rows[key][MODULE] for key in keys} for rows in stretches])
            for rows in stretches:
                rows |= {key: rows[key].get(EPISODE, rows[key][MODULE]["obs"]) for key in keys}
        spaces = self._plan.episode_spaces.get(module_id, SpacePair())
        episodes = [
            episode_of(rows, module_id if learner.config.is_multi_agent else None, spaces) for rows in stretches
        ]
        by_module = connect(
            rl_module=learner.module, batch={}, episodes=episodes, shared_data={}, metrics=learner.metrics
        )
        tensors = self._tensors(module, dict(by_module[module_id]))
        if burn_in := self._modules[module_id].burn_in:
            # The lengths are taken last, since a connector may add a step to an episode.
            tensors = overlapped(tensors, np.array(list(map(len, episodes))), burn_in)
            tensors["state_in"] = self._initial_state(module, len(tensors["seq_lens"]))
        return tensors


@dataclass(frozen=True)
class FeedHandle(ray_compat.LearnerIterator):
    """Stands where RLlib expects a Ray Data iterator. It is sent with every update, so it holds only a name."""

    name: str

    def attach(self, learner: Any, plan: FeedPlan, shard: ReaderShard) -> None:
        """Start the feed, or start it anew. Call it in the learner's process, where it lives as long as the learner."""
        if self.name not in _FEEDS:
            _FEEDS[self.name] = learner._rlrecord_feed = LearnerFeed(learner)
        _FEEDS[self.name].start(plan, shard)

    def close(self, learner: Any) -> None:
        if self.name in _FEEDS:
            _FEEDS[self.name].close()

    def columns(self) -> dict[Id, BatchColumns]:
        return _FEEDS[self.name].columns()


def _takes_floats(module: Any) -> bool:
    return isinstance(module.observation_space, Box) and module.observation_space.dtype == np.float32
