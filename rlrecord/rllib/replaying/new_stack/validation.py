"""A learner's own loss on held-out steps, computed in its process without changing it."""

import contextlib
import copy
import itertools
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from rlrecord import ray_compat
from rlrecord.format.batch import Id
from rlrecord.replaying import held_out
from rlrecord.replaying.held_out import BatchLoss
from rlrecord.replaying.steps import BatchColumns, ModuleSteps, ReaderShard, row_count
from rlrecord.rllib.replaying.isolation import evaluating, fixed_randomness, unchanged
from rlrecord.rllib.replaying.new_stack.completing import BatchCompleter
from rlrecord.rllib.replaying.new_stack.feed import FeedPlan, ScratchFolders
from rlrecord.rllib.replaying.new_stack.pipeline import unnested


class LearnerValidation:
    """It lives on its learner. The static methods take that learner first, as a remote one's `apply` passes it."""

    def __init__(self, learner: Any, plan: FeedPlan, training: ReaderShard) -> None:
        self._learner, self._scratch = weakref.proxy(learner), ScratchFolders()
        self._weights = [portion.weight for portion in plan.portions]
        #: For each dataset and each module, what gives its batches.
        self._epochs: list[dict[Id, Callable[[], Iterator[BatchColumns]]]] = []
        modules: dict[Id, list[ModuleSteps]] = {}
        for portion in plan.portions:
            found = dict(portion.direct)
            if portion.connected is not None:
                folder, most = self._scratch.new(training.scratch_dir), held_out.VALIDATION_STEPS * portion.weight
                found |= portion.steps_in(portion.connected.write_sample(folder, most))
            self._epochs.append({})
            for module_id, steps in found.items():
                modules.setdefault(module_id, []).append(steps)
                shard = held_out.sample_shard(steps.scan, portion.weight, training)
                self._epochs[-1][module_id] = steps.same_batches(shard)
        self._complete = BatchCompleter(self._learner, modules, plan.copied, plan.episode_spaces)

    @staticmethod
    def attach(learner: Any, plan: FeedPlan, training: ReaderShard) -> None:
        """Give a learner the held-out portions of a plan, in place of any that it had."""
        LearnerValidation.detach(learner)
        with fixed_randomness(ray_compat.learner_device(learner)):
            learner._rlrecord_validation = LearnerValidation(learner, plan, training)

    @staticmethod
    def detach(learner: Any) -> None:
        if (validation := vars(learner).pop("_rlrecord_validation", None)) is not None:
            validation.close()

    @staticmethod
    def results_of(learner: Any) -> dict[str, Any]:
        results: dict[str, Any] = learner._rlrecord_validation.results()
        return results

    def close(self) -> None:
        self._epochs = []
        self._scratch.clear()

    def results(self) -> dict[str, Any]:
        learner = self._learner
        modules = {module_id: module.unwrapped() for module_id, module in learner.module.items()}
        with (
            fixed_randomness(ray_compat.learner_device(learner)),
            unchanged([learner.module]),
            evaluating([learner.module, *modules.values()]),
        ):
            # With several learners each module has a wrapper, which would wait for the other learners.
            for module_id, module in modules.items():
                if module is not learner.module[module_id]:
                    learner.module.add_module(module_id, module, override=True)
            return held_out.validation_results(self._losses(), self._weights)

    def _losses(self) -> Iterator[BatchLoss]:
        for dataset, epochs in enumerate(self._epochs):
            # As in training, the modules get their batches together, though here some run out before others.
            for batches in itertools.zip_longest(*(epoch() for epoch in epochs.values())):
                drawn = {id_: batch for id_, batch in zip(epochs, batches, strict=True) if batch is not None}
                yield from self._losses_of(dataset, drawn)

    def _losses_of(self, dataset: int, drawn: Mapping[Id, BatchColumns]) -> list[BatchLoss]:
        learner = self._learner
        with _as_before_an_update(learner):
            columns = {module_id: self._complete(module_id, [(dataset, batch)]) for module_id, batch in drawn.items()}
            steps = {module_id: _trained_steps(batch) for module_id, batch in columns.items()}
            batches = ray_compat.sample_batches(columns)
            losses = learner.compute_losses(fwd_out=learner.module.forward_train(batches), batch=batches)
            return [BatchLoss(module_id, dataset, float(losses[module_id]), steps[module_id]) for module_id in drawn]


@contextlib.contextmanager
def _as_before_an_update(learner: Any) -> Iterator[None]:
    """Undo what one batch does to a learner, to its metrics and to its connectors."""
    connectors = unnested(ray_compat.learner_connector(learner) or [])
    states = [copy.deepcopy(connector.get_state()) for connector in connectors]
    with unchanged([learner, *connectors]):
        # A copy and not a blank one, since CQL's loss reads from its metrics whether it is still cloning.
        learner.metrics = copy.deepcopy(learner.metrics)
        try:
            yield
        finally:
            for connector, state in zip(connectors, states, strict=True):
                if state:
                    connector.set_state(state)


def _trained_steps(batch: BatchColumns) -> int:
    return int(batch["loss_mask"].sum()) if "loss_mask" in batch else row_count(batch["actions"])
