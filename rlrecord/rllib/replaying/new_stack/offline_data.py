"""The `offline_data_class` through which an algorithm of the new API stack reads a dataset."""

import secrets
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import ray
from ray.rllib.algorithms.cql import CQLConfig
from ray.rllib.offline.offline_data import OfflineData
from ray.rllib.utils import force_list

from rlrecord import ray_compat
from rlrecord.dataset.sampling.sampler import MEMORY_BUDGET
from rlrecord.dataset.scan import Scan
from rlrecord.errors import ConfigError
from rlrecord.format.batch import Id
from rlrecord.replaying import checks
from rlrecord.replaying.held_out import warn_of_overlap
from rlrecord.replaying.mixing import draw_steps
from rlrecord.replaying.policies import SpacePair, unmasked
from rlrecord.replaying.portions import Portion, all_steps, check_alike
from rlrecord.replaying.source import SOURCE_ATTRIBUTE, ReplaySource
from rlrecord.replaying.steps import ModuleSteps, ReaderShard
from rlrecord.rllib.ray_check import check_ray
from rlrecord.rllib.replaying.new_stack.burn_in import burn_in_of
from rlrecord.rllib.replaying.new_stack.episodes import (
    only_redo_inputs,
    try_learner_connectors,
    users_learner_connectors,
)
from rlrecord.rllib.replaying.new_stack.feed import FeedHandle, FeedPlan, PortionPlan
from rlrecord.rllib.replaying.new_stack.inputs import ModuleInputs
from rlrecord.rllib.replaying.new_stack.learner_checks import check_unchanged, episode_form
from rlrecord.rllib.replaying.new_stack.needs import TrainedModule, check_trainable, module_needs
from rlrecord.rllib.replaying.new_stack.restore import allow_restoring
from rlrecord.rllib.replaying.new_stack.validation import LearnerValidation
from rlrecord.rllib.replaying.refusing import refuse_offline_evaluation
from rlrecord.spaces.forms import Converter

#: Under this key `input_config` has each module's spaces as the env gives them, before any connector.
SPACES_KEY = "rlrecord_spaces"
_CLOSING_SECONDS = 10


class ReplayData(OfflineData):
    """Feeds an algorithm's learners from a dataset.

    RLlib makes it first, which checks the dataset. RLlib then builds the learners, and sets `module_spec`.
    """

    def __init__(self, config: Any) -> None:
        check_ray("new replay")  # A config from a checkpoint has not been through `replay` in this process.
        # The base class would open the path with Ray Data's own reader.
        self.config = config
        self.iter_batches_kwargs: dict[str, Any] = {}
        self.learner_handles: list[Any] = []
        self._source: ReplaySource = config.input_config[SOURCE_ATTRIBUTE]
        if config.input_ != str(self._source):
            raise ConfigError(
                f"Expected the input that replay set, {self._source}, found input_={config.input_!r}. "
                "Call rlrecord.replay after everything else that changes the config."
            )
        refuse_offline_evaluation(config)
        if self._source.validation is not None and allow_restoring not in force_list(
            config.callbacks_on_algorithm_init
        ):
            raise ConfigError(
                "The callback on_algorithm_init, which reports the validation loss, was replaced after "
                "rlrecord.replay. Call that last."
            )
        opened, trained = self._source.portions(with_held_out=True), _trained_modules(config)
        self._portions = portions = [replace(portion, scan=unmasked(portion.scan)) for portion in opened]
        scans, spaces = [portion.match(trained) for portion in portions], _complete_spaces(config, all_steps(portions))
        self._inputs = ModuleInputs(config, portions, spaces, self._source.is_as_stored)
        #: This and `_converters` have, for each module to train, an element for each portion.
        self._modules = {
            id_: _checked_portions(config, id_, portions, [of_portion[id_] for of_portion in scans], self._inputs)
            for id_ in trained
        }
        self._inputs.prepare(self._modules)
        self._converters: dict[Id, list[Converter]] = {}
        self._episode_spaces: dict[Id, SpacePair] = {}
        self._module_spec: Any = None
        self._handle = FeedHandle(secrets.token_hex(16))
        self._is_started = False

    @property
    def module_spec(self) -> Any:
        return self._module_spec

    @module_spec.setter
    def module_spec(self, spec: Any) -> None:
        self._module_spec = spec
        for module_id, by_portion in self._modules.items():
            built = spec.rl_module_specs[module_id]
            self._converters[module_id] = [self._inputs.converter(module_id, module, built) for module in by_portion]
            for module in by_portion:
                self._inputs.warn_of_single_frames(module_id, module.scan, lambda: self._in_learner(_windows))
            if ray_compat.users_learner_connector(self.config) is not None:
                self._check_learner_connectors(module_id, by_portion[0])

    def _check_learner_connectors(self, module_id: Id, module: TrainedModule) -> None:
        """Try them on the first portion. All are converted to one form, so what is found holds for the others."""
        inputs, trial = self._inputs, partial(self._in_learner, try_learner_connectors, module_id)
        if module_id not in inputs.copied:
            converter = self._converters[module_id][0]
            self._episode_spaces[module_id] = check_unchanged(inputs, module_id, module, converter, trial)
            return
        form, self._episode_spaces[module_id] = episode_form(inputs.connected[0], module_id, trial)
        # If their work is in the scratch copy already, that can be sampled step by step.
        needs = module_needs(module.config, skips_connectors=only_redo_inputs(users_learner_connectors(self.config)))
        self._modules[module_id] = [of_portion._replace(needs=needs) for of_portion in self._modules[module_id]]
        if needs.episodes:
            inputs.connected = [replace(one, forms={**one.forms, module_id: form}) for one in inputs.connected]

    def validate(self) -> dict[str, Any]:
        """What the held-out steps add to an iteration's result. The learners have the same weights, so one is asked."""
        return {} if self._source.validation is None else self._in_learner(LearnerValidation.results_of)

    def adopt_states(self, states: Mapping[int, Any]) -> bool:
        """Train on with a checkpoint's statistics. Returns whether they differ from those that the algorithm had."""
        are_new = self._inputs.adopt_states(states)
        self._is_started &= not are_new
        return are_new

    def close(self) -> None:
        """Have the learners remove their scratch copies. Ray may end a learner's process before it would by itself."""
        if not self._inputs.connected:
            return
        if self.config.num_learners:
            closing = [learner.apply.remote(_close, self._handle) for learner in self.learner_handles]
            ray.wait(closing, num_returns=len(closing), timeout=_CLOSING_SECONDS)
        else:
            self._in_learner(_close, self._handle)

    def _in_learner(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """`function(learner, *arguments)`, in the process of the first learner."""
        learner = self.learner_handles[0]
        if self.config.num_learners:
            return ray.get(learner.apply.remote(function, *arguments))
        return function(learner, *arguments)

    def sample(self, num_samples: int, return_iterator: bool = False, num_shards: int = 1, **ignored: Any) -> Any:
        """A batch of `num_samples` steps for each module, or for each learner an iterator of such batches."""
        if not self._is_started:
            self._start(num_samples)
            self._is_started = True
        # CQL takes whatever it gets for iterators.
        if return_iterator or isinstance(self.config, CQLConfig):
            return [self._handle] * len(self.learner_handles)
        return self._handle.batch()

    def _start(self, batch_steps: int) -> None:
        """Attach a feed of its shard of each module's steps to each learner."""
        learners, windows = self.learner_handles, self._in_learner(_windows)
        seed = self.config.seed if self._source.seed is None else self._source.seed
        budget = max(1, (self._source.memory_budget or MEMORY_BUDGET) // len(self._modules))
        by_role: dict[bool, list[PortionPlan]] = {False: [], True: []}
        for number, portion in enumerate(self._portions):
            by_role[portion.is_held_out].append(self._portion_plan(number, batch_steps, windows))
        # Learners must agree on their shards even where no seed is given.
        shared_seed = secrets.randbits(32) if seed is None else seed
        plan = FeedPlan(by_role[False], batch_steps, self._inputs.copied, self._episode_spaces, shared_seed)
        options = seed, budget, self._source.shuffle, self._source.scratch_dir
        shards = [ReaderShard(rank, len(learners), *options) for rank in range(len(learners))]
        if self.config.num_learners:
            ray.get([learners[shard.rank].apply.remote(self._handle.attach, plan, shard) for shard in shards])
        else:
            self._handle.attach(learners[0], plan, shards[0])
        if by_role[True]:
            self._in_learner(LearnerValidation.attach, plan._replace(portions=by_role[True]), shards[0])

    def _portion_plan(self, number: int, batch_steps: int, windows: Mapping[Id, int]) -> PortionPlan:
        portion, connected = self._portions[number], self._inputs.connected
        direct: dict[Id, ModuleSteps] = {}
        copied: dict[Id, Callable[[Scan], ModuleSteps]] = {}
        for module_id, by_portion in self._modules.items():
            (scan, config, needs, _), window = by_portion[number], windows.get(module_id)
            if window:  # Only a built module tells whether it is recurrent.
                checks.check_in_order(scan, "a recurrent module")
            steps_of = partial(
                ModuleSteps,
                needs=needs,
                converter=self._converters[module_id][number],
                gamma=config.gamma,
                # Held-out datasets are gone through one after the other, and only their losses are weighted.
                batch_steps=draw_steps(batch_steps, 1 if portion.is_held_out else portion.weight, needs.episodes),
                window=window,
                burn_in=burn_in_of(self.config, module_id, window),
            )
            if module_id in self._inputs.copied:
                copied[module_id] = steps_of
            else:
                direct[module_id] = steps_of(scan)
        return PortionPlan(portion.weight, direct, copied, connected[number] if connected else None)


def _close(learner: Any, handle: FeedHandle) -> None:
    handle.close(learner)
    LearnerValidation.detach(learner)


def _complete_spaces(config: Any, scan: Scan) -> dict[Id, SpacePair]:
    spaces = {module_id: SpacePair(*pair) for module_id, pair in config.input_config[SPACES_KEY].items()}
    for module_id in config.policies:
        if not spaces.get(module_id, SpacePair()).is_complete:
            raise ConfigError(
                f"Expected spaces for the policy {module_id!r}, found none in the config or in {scan.name}. Give the "
                "config an env, or Dict spaces by agent with a policy_mapping_fn, and call rlrecord.replay last. If "
                f"the dataset has that policy under another name, give replay policies={{{module_id!r}: that name}}."
            )
    return spaces


def _checked_portions(
    config: Any, module_id: Id, portions: Sequence[Portion], scans: Sequence[Scan], inputs: ModuleInputs
) -> list[TrainedModule]:
    """A module with its `scans`, one of each portion, after checking those against it and against each other."""
    modules = [_checked_module(config, module_id, scan, inputs) for scan in scans]
    check_alike(scans, [module.stored for module in modules], modules[0].config, "rewards" in modules[0].needs.required)
    warn_of_overlap(portions, scans)
    return modules


def _checked_module(config: Any, module_id: Id, scan: Scan, inputs: ModuleInputs) -> TrainedModule:
    module_config, scan = config.get_config_for_module(module_id), inputs.steps_for(module_id, scan)
    needs = module_needs(module_config)
    checks.check_columns(scan, dict.fromkeys(needs.required, needs.algorithm))
    if "rewards" in needs.required:
        checks.check_one_step(scan, needs.algorithm)
    if needs.returns or needs.episodes:
        checks.check_in_order(scan, needs.algorithm if needs.returns else "a learner connector")
    stored = inputs.stored_form(module_id, scan)
    check_trainable(module_config, needs, stored.action_space)
    return TrainedModule(scan, module_config, needs, stored)


def _trained_modules(config: Any) -> list[Id]:
    chosen, trained = config.policies_to_train, list(config.policies)
    if chosen is not None:
        trained = [name for name in trained if (chosen(name, None) if callable(chosen) else name in chosen)]
    if not trained:
        raise ConfigError(f"Expected policies_to_train to choose some of {list(config.policies)}, found {chosen!r}.")
    return trained


def _windows(learner: Any) -> dict[Id, int]:
    """How many steps each recurrent module takes at a time."""
    modules = {module_id: module.unwrapped() for module_id, module in learner.module.items()}
    recurrent = {module_id: module for module_id, module in modules.items() if module.is_stateful()}
    return {module_id: int(module.model_config["max_seq_len"]) for module_id, module in recurrent.items()}
