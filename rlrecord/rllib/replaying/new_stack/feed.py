"""Hands batches to a learner, in its own process, and completes them with what only its modules know."""

import uuid
import weakref
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import tree
from gymnasium.spaces import Box
from ray.rllib.env.single_agent_episode import SingleAgentEpisode
from ray.rllib.utils.torch_utils import convert_to_torch_tensor

from rlrecord import ray_compat
from rlrecord.common.hooks import around
from rlrecord.format.batch import Id
from rlrecord.replaying import steps
from rlrecord.replaying.steps import BatchColumns, ModuleSteps, ReaderShard
from rlrecord.rllib.replaying.new_stack.burn_in import overlapped, take_over_burn_in
from rlrecord.rllib.replaying.new_stack.stream import stream_batches
from rlrecord.spaces.forms import OBSERVATION_KEYS

_FEEDS: "weakref.WeakValueDictionary[str, LearnerFeed]" = weakref.WeakValueDictionary()


class LearnerFeed:
    """Makes each batch only when its learner asks for it, so that value targets come from the latest weights."""

    def __init__(self, learner: Any, modules: Mapping[Id, ModuleSteps], shard: ReaderShard, shared_seed: int) -> None:
        self._learner, self._modules = weakref.proxy(learner), modules
        self._device = ray_compat.learner_device(learner)
        take_over_burn_in(learner)
        around(learner, "update", self._update)
        self._batches = {}
        for module_id, module in modules.items():
            # Whole trajectories span row groups, so each learner reads its own shard of them.
            streams = learner.config.num_learners and not module.needs.episodes
            self._batches[module_id] = stream_batches(module, shard, shared_seed) if streams else module.batches(shard)

    def columns(self) -> dict[Id, BatchColumns]:
        """The next batch of each module, as tensors on the learner's device."""
        by_module = {}
        for module_id, batches in self._batches.items():
            complete = self._connected if self._modules[module_id].needs.episodes else self._completed
            batch = complete(module_id, next(batches))
            # RLlib counts a batch's steps by its first column.
            if not any(map(torch.is_tensor, batch.values())):
                batch["loss_mask"] = torch.ones(steps.row_count(batch), dtype=torch.bool, device=self._device)
            tensors_first = sorted(batch, key=lambda key: not torch.is_tensor(batch[key]))
            by_module[module_id] = {key: batch[key] for key in tensors_first}
        return by_module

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
                batch[steps.RETURNS][is_open] += discount[is_open] * self._values(module, final, len(ends))[places]
        if "mask" in batch:
            batch["seq_lens"] = batch["mask"].sum(axis=1)
            batch["loss_mask"] = batch.pop("mask") & ~batch.pop(steps.BURN_IN, np.False_)
        tensors = self._tensors(module, batch)
        if "seq_lens" in batch:
            tensors["state_in"] = self._initial_state(module, len(batch["seq_lens"]))
        return tensors

    def _tensors(self, module: Any, batch: BatchColumns) -> BatchColumns:
        """The batch on the learner's device. Images travel there as bytes, also for a module that takes floats."""
        tensors: BatchColumns = convert_to_torch_tensor(batch, device=self._device)
        if isinstance(module.observation_space, Box) and module.observation_space.dtype == np.float32:
            tensors |= {key: tensors[key].float() for key in OBSERVATION_KEYS if key in tensors}
        return tensors

    def _values(self, module: Any, observations: Any, count: int) -> Any:
        batch = self._tensors(module, {"obs": observations})
        if module.is_stateful():
            batch["obs"] = tree.map_structure(lambda rows: rows.unsqueeze(1), batch["obs"])
            batch["state_in"] = self._initial_state(module, count)
        with torch.no_grad():
            return module.compute_values(batch).reshape(count).cpu().numpy()

    def _initial_state(self, module: Any, count: int) -> Any:
        """The module's initial state, `count` times. A recorded state is another network's, and so is not used."""
        state = convert_to_torch_tensor(module.get_initial_state(), device=self._device)
        return tree.map_structure(lambda leaf: leaf.expand(count, *leaf.shape).contiguous(), state)

    def _connected(self, module_id: Id, batch: BatchColumns) -> BatchColumns:
        """Whole trajectories as tensors, by way of the learner's connectors."""
        learner = self._learner
        episodes = list(_episodes(batch, module_id if learner.config.is_multi_agent else None))
        by_module = ray_compat.learner_connector(learner)(
            rl_module=learner.module, batch={}, episodes=episodes, shared_data={}, metrics=learner.metrics
        )
        tensors: BatchColumns = convert_to_torch_tensor(dict(by_module[module_id]), device=self._device)
        if burn_in := self._modules[module_id].burn_in:
            # The lengths are taken last, since a connector may add a step to an episode.
            tensors = overlapped(tensors, np.array(list(map(len, episodes))), burn_in)
            tensors["state_in"] = self._initial_state(learner.module[module_id].unwrapped(), len(tensors["seq_lens"]))
        return tensors


@dataclass(frozen=True)
class FeedHandle(ray_compat.LearnerIterator):
    """Stands where RLlib expects a Ray Data iterator. It is sent with every update, so it holds only a name."""

    name: str

    def attach(self, learner: Any, modules: Mapping[Id, ModuleSteps], shard: ReaderShard, shared_seed: int) -> None:
        """Start the feed. Call it in the learner's process, where the feed lives as long as the learner."""
        _FEEDS[self.name] = learner._rlrecord_feed = LearnerFeed(learner, modules, shard, shared_seed)

    def columns(self) -> dict[Id, BatchColumns]:
        return _FEEDS[self.name].columns()


def _episodes(batch: BatchColumns, module_id: Id | None) -> Iterator[Any]:
    """An episode for each stretch of the batch's trajectories."""
    for start, stop in steps.row_bounds(steps.stretch_lengths(batch["lengths"], batch.get("t"))):
        rows = range(start, stop)
        last_observation = steps.rows_at(batch.get("new_obs", batch["obs"]), stop - 1)
        episode = SingleAgentEpisode(
            observations=[*(steps.rows_at(batch["obs"], i) for i in rows), last_observation],
            actions=[steps.rows_at(batch["actions"], i) for i in rows],
            rewards=list(batch["rewards"][start:stop]) if "rewards" in batch else [0.0] * len(rows),
            terminated="terminateds" in batch and bool(batch["terminateds"][stop - 1]),
            truncated="truncateds" in batch and bool(batch["truncateds"][stop - 1]),
            len_lookback_buffer=0,
            agent_id=module_id,
            module_id=module_id,
            multi_agent_episode_id=None if module_id is None else uuid.uuid4().hex,
        )
        yield episode.to_numpy()
