"""Hands batches to a learner, in its own process, and completes them with what only its modules know."""

import uuid
import weakref
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
import tree
from gymnasium.spaces import Box
from ray.rllib.env.single_agent_episode import SingleAgentEpisode
from ray.rllib.utils.torch_utils import convert_to_torch_tensor

from rlrecord import ray_compat
from rlrecord.format.batch import Id
from rlrecord.replaying.columns import BatchColumns, row_bounds, row_count, stretch_lengths, take_rows
from rlrecord.replaying.steps import DISCOUNT, END, RETURNS
from rlrecord.spaces.forms import OBSERVATION_KEYS

_FEEDS: "weakref.WeakValueDictionary[str, LearnerFeed]" = weakref.WeakValueDictionary()


class ModuleInput(NamedTuple):
    """One module's steps for one learner. It is picklable until `start` is called.

    Attributes:
        start: Gives the endless batches.
        final_observations: See `ModuleSteps.final_observations`.
        episodes: Whether the batches are trajectories for the learner's connectors.
    """

    start: Callable[[], Iterator[BatchColumns]]
    final_observations: Any
    episodes: bool


class LearnerFeed:
    """Makes each batch only when its learner asks for it, so that value targets come from the latest weights."""

    def __init__(self, learner: Any, inputs: Mapping[Id, ModuleInput]) -> None:
        self._learner = weakref.proxy(learner)
        self._inputs = inputs
        self._batches = {module_id: module_input.start() for module_id, module_input in inputs.items()}

    def columns(self) -> dict[Id, BatchColumns]:
        """The next batch of each module, as tensors on the learner's device."""
        by_module = {}
        for module_id, batches in self._batches.items():
            complete = self._connected if self._inputs[module_id].episodes else self._completed
            batch = complete(module_id, next(batches))
            # RLlib counts a batch's steps by its first column.
            if not any(map(torch.is_tensor, batch.values())):
                batch["loss_mask"] = torch.ones(row_count(batch), dtype=torch.bool, device=self._device)
            tensors_first = sorted(batch, key=lambda key: not torch.is_tensor(batch[key]))
            by_module[module_id] = {key: batch[key] for key in tensors_first}
        return by_module

    @property
    def _device(self) -> Any:
        return ray_compat.learner_device(self._learner)

    def _completed(self, module_id: Id, batch: BatchColumns) -> BatchColumns:
        """Steps or windows as tensors, with bootstrapped value targets and a recurrent module's state."""
        module = self._learner.module[module_id].unwrapped()
        if END in batch:
            discount, end = batch.pop(DISCOUNT), batch.pop(END)
            is_open = discount > 0
            if is_open.any():
                ends, places = np.unique(end[is_open], return_inverse=True)
                final = take_rows(self._inputs[module_id].final_observations, ends)
                batch[RETURNS][is_open] += discount[is_open] * self._values(module, final, len(ends))[places]
        if "mask" in batch:
            batch["loss_mask"] = mask = batch.pop("mask")
            batch["seq_lens"] = mask.sum(axis=1)
        tensors = self._tensors(module, batch)
        if "seq_lens" in batch:
            tensors["state_in"] = self._initial_state(module, len(batch["seq_lens"]))
        return tensors

    def _tensors(self, module: Any, batch: BatchColumns) -> BatchColumns:
        """Images travel as bytes as far as the device, also for a module that takes floats."""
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
        """A recorded state belongs to the network that was recorded, and means nothing to this one."""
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
        return tensors


@dataclass(frozen=True)
class FeedHandle(ray_compat.LearnerIterator):
    """Stands where RLlib expects a Ray Data iterator. It is sent with every update, so it holds only a name."""

    name: str

    @classmethod
    def new(cls) -> "FeedHandle":
        return cls(uuid.uuid4().hex)

    def attach(self, learner: Any, inputs: Mapping[Id, ModuleInput]) -> None:
        """Start the feed. Call it in the learner's process, where the feed lives as long as the learner."""
        _FEEDS[self.name] = learner._rlrecord_feed = LearnerFeed(learner, inputs)

    def columns(self) -> dict[Id, BatchColumns]:
        return _FEEDS[self.name].columns()


def _episodes(batch: BatchColumns, module_id: Id | None) -> Iterator[Any]:
    """An episode for each stretch of the batch's trajectories."""
    for start, stop in row_bounds(stretch_lengths(batch["lengths"], batch.get("t"))):
        steps = range(start, stop)
        last_observation = take_rows(batch.get("new_obs", batch["obs"]), stop - 1)
        episode = SingleAgentEpisode(
            observations=[*(take_rows(batch["obs"], i) for i in steps), last_observation],
            actions=[take_rows(batch["actions"], i) for i in steps],
            rewards=list(batch["rewards"][start:stop]) if "rewards" in batch else [0.0] * len(steps),
            terminated="terminateds" in batch and bool(batch["terminateds"][stop - 1]),
            truncated="truncateds" in batch and bool(batch["truncateds"][stop - 1]),
            len_lookback_buffer=0,
            agent_id=module_id,
            module_id=module_id,
            multi_agent_episode_id=None if module_id is None else uuid.uuid4().hex,
        )
        yield episode.to_numpy()
