"""Hands batches to a learner, in its own process."""

import os
import tempfile
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from rlrecord import ray_compat
from rlrecord.common.hooks import around
from rlrecord.dataset.scan import Scan
from rlrecord.format.batch import Id
from rlrecord.replaying.mixing import Draws, mixed_trajectories, mixed_units, split_budget
from rlrecord.replaying.policies import SpacePair
from rlrecord.replaying.steps import BatchColumns, ModuleSteps, ReaderShard
from rlrecord.rllib.replaying.new_stack.burn_in import take_over_burn_in
from rlrecord.rllib.replaying.new_stack.completing import BatchCompleter
from rlrecord.rllib.replaying.new_stack.connected import ConnectedSteps
from rlrecord.rllib.replaying.new_stack.stream import stream_batches

_FEEDS: "weakref.WeakValueDictionary[str, LearnerFeed]" = weakref.WeakValueDictionary()


class PortionPlan(NamedTuple):
    """How a learner reads one dataset.

    Attributes:
        direct: The modules that read the dataset itself.
        copied: For each of the others, what makes its steps of the scratch copy that `connected` writes.
    """

    weight: float
    direct: Mapping[Id, ModuleSteps]
    copied: Mapping[Id, Callable[[Scan], ModuleSteps]]
    connected: ConnectedSteps | None

    def steps_in(self, copy: Scan) -> dict[Id, ModuleSteps]:
        """The steps of the `copied` modules, once their copy is written."""
        return {module_id: steps_of(copy.narrow(policies=[module_id])) for module_id, steps_of in self.copied.items()}


class FeedPlan(NamedTuple):
    """What a learner is sent in order to start its feed.

    Attributes:
        batch_steps: How many steps of each module a batch has, from all the portions together.
        copied: The modules that read scratch copies.
        episode_spaces: For each module that has learner connectors, the spaces of the episodes that those get.
        shared_seed: A seed that is the same for all learners.
    """

    portions: Sequence[PortionPlan]
    batch_steps: int
    copied: Collection[Id]
    episode_spaces: Mapping[Id, SpacePair]
    shared_seed: int


class ScratchFolders:
    """The folders of a learner's scratch copies. They are removed by `clear`, or else along with this object."""

    def __init__(self) -> None:
        self._folders: list[tempfile.TemporaryDirectory[str]] = []

    def new(self, parent: str | None) -> str:
        if parent is not None:
            os.makedirs(parent, exist_ok=True)
        self._folders.append(tempfile.TemporaryDirectory(prefix="rlrecord-replay-", dir=parent))
        return self._folders[-1].name

    def clear(self) -> None:
        while self._folders:
            self._folders.pop().cleanup()


class LearnerFeed:
    """Makes each batch only when its learner asks for it, so that value targets come from the latest weights."""

    def __init__(self, learner: Any) -> None:
        self._learner = weakref.proxy(learner)
        self._draws: dict[Id, Iterator[Draws]] = {}
        self._scratch = ScratchFolders()
        take_over_burn_in(learner)
        around(learner, "update", self._update)

    def start(self, plan: FeedPlan, shard: ReaderShard) -> None:
        """Begin the first epoch, or begin anew."""
        self.close()
        modules: dict[Id, list[ModuleSteps]] = {}
        shards: dict[Id, list[ReaderShard]] = {}
        for portion in plan.portions:
            found = [(portion.direct, shard)]
            if portion.connected is not None:
                copy, shard_of_copy = portion.connected.write(self._scratch.new(shard.scratch_dir), shard)
                found.append((portion.steps_in(copy), shard_of_copy))
            for by_module, their_shard in found:
                for module_id, steps in by_module.items():
                    modules.setdefault(module_id, []).append(steps)
                    shards.setdefault(module_id, []).append(their_shard)
        self._draws = {id_: self._drawn(plan, id_, modules[id_], shards[id_]) for id_ in modules}
        self._complete = BatchCompleter(self._learner, modules, plan.copied, plan.episode_spaces)

    def _drawn(
        self, plan: FeedPlan, module_id: Id, datasets: Sequence[ModuleSteps], shards: Sequence[ReaderShard]
    ) -> Iterator[Draws]:
        """One module's batches, as draws from its shard of each dataset."""
        are_episodes = datasets[0].needs.episodes
        # Ray Data mixes only the row groups in its buffer, and whole trajectories span row groups.
        may_stream = self._learner.config.num_learners and not are_episodes and module_id not in plan.copied
        streams = may_stream and shards[0].shuffle == "stream"
        shards = split_budget(shards, [steps.scan.rows for steps in datasets])
        sources = [
            stream_batches(steps, shard, plan.shared_seed + number) if streams else steps.batches(shard)
            for number, (steps, shard) in enumerate(zip(datasets, shards, strict=True))
        ]
        if len(sources) == 1:
            return ([(0, batch)] for batch in sources[0])
        weights = [portion.weight for portion in plan.portions]
        if are_episodes:
            return mixed_trajectories(sources, weights, plan.batch_steps)
        # A dataset of short episodes has emptier windows, and so needs more of them for its share of the steps.
        units = [
            w * plan.batch_steps * steps.units / steps.scan.rows for w, steps in zip(weights, datasets, strict=True)
        ]
        return mixed_units(sources, units)

    def close(self) -> None:
        """Stop reading, and remove the scratch copies."""
        self._draws = {}
        self._scratch.clear()

    def columns(self) -> dict[Id, BatchColumns]:
        """The next batch of each module, as tensors on the learner's device."""
        return {module_id: self._complete(module_id, next(draws)) for module_id, draws in self._draws.items()}

    def _update(self, update: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Take one gradient step on a whole batch.

        A batch of windows or trajectories has only about the configured number of steps. RLlib would go round it to
        fill minibatches of exactly that size, and so train on some of its steps twice.
        """
        is_one_batch = getattr(kwargs.get("training_data"), "batch", None) is not None
        if is_one_batch and kwargs.get("minibatch_size") == self._learner.config.train_batch_size_per_learner:
            kwargs["minibatch_size"] = None
        return update(*args, **kwargs)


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
