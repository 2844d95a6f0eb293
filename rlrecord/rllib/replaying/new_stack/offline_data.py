"""The `offline_data_class` through which an algorithm of the new API stack reads a dataset."""

import secrets
from typing import Any, NamedTuple

import ray
from ray.rllib.algorithms.cql import CQLConfig
from ray.rllib.offline.offline_data import OfflineData

from rlrecord import ray_compat
from rlrecord.dataset.sampling.sampler import MEMORY_BUDGET
from rlrecord.dataset.scan import Scan
from rlrecord.errors import ConfigError
from rlrecord.format.batch import Id
from rlrecord.replaying import checks
from rlrecord.replaying.policies import SpacePair, match_policies, unmasked
from rlrecord.replaying.source import SOURCE_ATTRIBUTE, ReplaySource
from rlrecord.replaying.steps import ModuleNeeds, ModuleSteps, ReaderShard
from rlrecord.rllib.replaying.new_stack.burn_in import burn_in_of
from rlrecord.rllib.replaying.new_stack.feed import FeedHandle
from rlrecord.rllib.replaying.new_stack.needs import check_trainable, module_needs
from rlrecord.spaces.flattening import NEW_STACK_OBSERVATIONS, is_flattened
from rlrecord.spaces.forms import Converter, ValueForm
from rlrecord.spaces.structure import as_floats, same_space
from rlrecord.spaces.units import clip_as_unsquashed

#: Under this key `input_config` has each module's spaces as the env gives them, before any connector.
SPACES_KEY = "rlrecord_spaces"


class _TrainedModule(NamedTuple):
    """A module to train, with its steps and its config, after they were checked against each other."""

    scan: Scan
    config: Any
    needs: ModuleNeeds
    stored: ValueForm


class ReplayData(OfflineData):
    """Feeds an algorithm's learners from a dataset.

    RLlib makes it first, which checks the dataset. RLlib then builds the learners, and sets `module_spec`.
    """

    def __init__(self, config: Any) -> None:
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
        self._modules = _checked_modules(config, self._source.open())
        self._converters: dict[Id, Converter] = {}
        self._module_spec: Any = None
        self._handle: FeedHandle | None = None

    @property
    def module_spec(self) -> Any:
        return self._module_spec

    @module_spec.setter
    def module_spec(self, spec: Any) -> None:
        self._module_spec = spec
        for module_id, module in self._modules.items():
            self._converters[module_id] = _converter(module_id, module, spec.rl_module_specs[module_id])

    def sample(self, num_samples: int, return_iterator: bool = False, num_shards: int = 1, **ignored: Any) -> Any:
        """A batch of `num_samples` steps for each module, or for each learner an iterator of such batches."""
        if self._handle is None:
            self._handle = self._start(num_samples)
        # CQL takes whatever it gets for iterators.
        if return_iterator or isinstance(self.config, CQLConfig):
            return [self._handle] * len(self.learner_handles)
        return self._handle.batch()

    def _start(self, batch_steps: int) -> FeedHandle:
        """Attach a feed of its shard of each module's steps to each learner."""
        handle, learners, is_remote = FeedHandle(secrets.token_hex(16)), self.learner_handles, self.config.num_learners
        windows = ray.get(learners[0].apply.remote(_windows)) if is_remote else _windows(learners[0])
        seed = self.config.seed if self._source.seed is None else self._source.seed
        # Learners must agree on their shards even where no seed is given.
        shared_seed = secrets.randbits(32) if seed is None else seed
        budget = max(1, (self._source.memory_budget or MEMORY_BUDGET) // len(self._modules))
        modules = {}
        for module_id, (scan, config, needs, _) in self._modules.items():
            converter, window = self._converters[module_id], windows.get(module_id)
            if window:  # Only a built module tells whether it is recurrent.
                checks.check_in_order(scan, "a recurrent module")
            burn_in = burn_in_of(self.config, module_id, window)
            modules[module_id] = ModuleSteps(scan, needs, converter, config.gamma, batch_steps, window, burn_in)
        shards = [ReaderShard(rank, len(learners), seed, budget) for rank in range(len(learners))]
        if is_remote:
            ray.get([learners[shard.rank].apply.remote(handle.attach, modules, shard, shared_seed) for shard in shards])
        else:
            handle.attach(learners[0], modules, shards[0], shared_seed)
        return handle


def _checked_modules(config: Any, scan: Scan) -> dict[Id, _TrainedModule]:
    spaces = {module_id: SpacePair(*pair) for module_id, pair in config.input_config[SPACES_KEY].items()}
    scans = match_policies(unmasked(scan), _trained_modules(config))
    for module_id in config.policies:
        if not spaces.get(module_id, SpacePair()).is_complete:
            raise ConfigError(
                f"Expected spaces for the policy {module_id!r}, found none in the config or in {scan.name}. Give the "
                "config an env, or Dict spaces by agent with a policy_mapping_fn, and call rlrecord.replay last."
            )
    modules = {}
    for module_id, module_scan in scans.items():
        module_config = config.get_config_for_module(module_id)
        needs = module_needs(module_config)
        checks.check_columns(module_scan, dict.fromkeys(needs.required, needs.algorithm))
        if "rewards" in needs.required:
            checks.check_one_step(module_scan, needs.algorithm)
        if needs.returns or needs.episodes:
            checks.check_in_order(module_scan, needs.algorithm if needs.returns else "a learner connector")
        stored = checks.stored_form(module_scan, *spaces[module_id])
        modules[module_id] = _TrainedModule(module_scan, module_config, needs, stored)
        check_trainable(module_config, needs, spaces[module_id].action_space)
    return modules


def _trained_modules(config: Any) -> list[Id]:
    chosen, trained = config.policies_to_train, list(config.policies)
    if chosen is not None:
        trained = [name for name in trained if (chosen(name, None) if callable(chosen) else name in chosen)]
    if not trained:
        raise ConfigError(f"Expected policies_to_train to choose some of {list(config.policies)}, found {chosen!r}.")
    return trained


def _converter(module_id: Id, module: _TrainedModule, spec: Any) -> Converter:
    """Converts steps into what the module takes, or with connectors of the user's into what those take."""
    stored, config = module.stored, module.config
    forms = (stored.observation_space, as_floats(stored.observation_space))
    fits = any(same_space(spec.observation_space, form, bounds=False) for form in forms)
    is_flat = not fits and is_flattened(spec.observation_space, stored.observation_space)
    if ray_compat.users_learner_connector(config) is not None:
        is_flat = is_flat and ray_compat.users_env_to_module_connector(config) is not None
    elif not (fits or is_flat):
        raise ConfigError(
            f"Expected observations in the space of the module {module_id!r}, {spec.observation_space}, but "
            f"{module.scan.name} has {stored.observation_space}. Use the env that was recorded. An env-to-module "
            "connector that does more than flatten needs a learner connector that does the same."
        )
    if not same_space(spec.action_space, stored.action_space, bounds=True):
        raise ConfigError(
            f"Expected actions in the space of the module {module_id!r}, {spec.action_space}, but "
            f"{module.scan.name} has {stored.action_space}. Use the env that was recorded."
        )
    clip = clip_as_unsquashed if module.needs.values_actions and config.normalize_actions else None
    return Converter.for_config(config, stored, clip, flat_observations=NEW_STACK_OBSERVATIONS if is_flat else None)


def _windows(learner: Any) -> dict[Id, int]:
    """How many steps each recurrent module takes at a time."""
    modules = {module_id: module.unwrapped() for module_id, module in learner.module.items()}
    recurrent = {module_id: module for module_id, module in modules.items() if module.is_stateful()}
    return {module_id: int(module.model_config["max_seq_len"]) for module_id, module in recurrent.items()}
