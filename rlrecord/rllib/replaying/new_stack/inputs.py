"""Sees to it that a learner's input for a step is what an evaluation runner would give the module in that state.

A module's steps take one of two ways. Where the config has no env-to-module connectors, or only ones that flatten, a
`Converter` does the same to whole batches. Otherwise the connectors themselves are run over the env's observations.
"""

import functools
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

from gymnasium import spaces

from rlrecord import ray_compat
from rlrecord.dataset.env_view import with_env_actions
from rlrecord.dataset.scan import Scan
from rlrecord.dataset.unit_view import in_same_units
from rlrecord.errors import ConfigError, RLRecordWarning
from rlrecord.format.batch import Id
from rlrecord.replaying import checks
from rlrecord.replaying.policies import SpacePair, dataset_spaces
from rlrecord.replaying.portions import Portion, all_steps_of
from rlrecord.replaying.scenes import StretchReader
from rlrecord.replaying.source import AS_STORED
from rlrecord.rllib.replaying.new_stack import fitted_config, masking, probing, recorded_with, specs
from rlrecord.rllib.replaying.new_stack.connected import ConnectedSteps
from rlrecord.rllib.replaying.new_stack.connecting import plan_portions
from rlrecord.rllib.replaying.new_stack.connector import encodable_space
from rlrecord.rllib.replaying.new_stack.needs import TrainedModule
from rlrecord.rllib.replaying.new_stack.pipeline import flattens
from rlrecord.rllib.replaying.new_stack.rerun import Rerun
from rlrecord.rllib.replaying.new_stack.untrained import UntrainedModule
from rlrecord.spaces.flattening import NEW_STACK_OBSERVATIONS, is_flattened
from rlrecord.spaces.forms import Converter, ValueForm
from rlrecord.spaces.structure import as_floats, leaves, same_space
from rlrecord.spaces.units import clip_as_unsquashed, is_scaled

_STEP_KEYS = ("obs", "actions", "rewards", "terminateds", "truncateds")


class ModuleInputs:
    """Decides each module's way while its algorithm is built, and gives the algorithm's config the fitted connectors.

    Attributes:
        evaluates: Whether the config has an env to evaluate in.
        as_stored: The modules whose recorded observations went through the connectors already.
        copied: The modules whose steps must go through the connectors, and so are read from a scratch copy.
        connected: If there are any, how the connectors are run over each portion.

    Args:
        portions: The held-out ones come last, and decide nothing.
        is_as_stored: As for a `ReplaySource`. The config and its observations are then left as they are.
    """

    def __init__(
        self, config: Any, portions: Sequence[Portion], env_spaces: Mapping[Id, SpacePair], is_as_stored: bool
    ) -> None:
        self._is_as_stored = is_as_stored
        self._config, self._portions, self._env_spaces = config, portions, env_spaces
        self._training = [portion for portion in portions if not portion.is_held_out]
        self.evaluates = not is_as_stored and fitted_config.evaluation_setting(config, "env") is not None
        self._agents, by_agent, used = _agents_and_spaces(config, self._training, env_spaces)
        explore = bool(fitted_config.evaluation_setting(config, "explore"))
        self.rerun = Rerun(fitted_config.fitted_in(config), by_agent, used, explore)
        self._fitted = self.rerun.fitted
        self.as_stored: set[Id] = set()
        self.copied: set[Id] = set()
        self.connected: list[ConnectedSteps] = []

    def steps_for(self, module_id: Id, scan: Scan) -> Scan:
        """A module's steps, with their actions in the same units.

        Unless the user's code may turn its actions into the env's, it learns those themselves.
        """
        has_connector = fitted_config.users_outbound_connectors(self._config) is not None
        is_default = specs.is_default_module(specs.module_spec(self._config, module_id))
        return self._in_same_units(module_id, with_env_actions(scan) if is_default and not has_connector else scan)

    def _in_same_units(self, module_id: Id, scan: Scan) -> Scan:
        normalized = bool(self._config.get_config_for_module(module_id).normalize_actions)
        return in_same_units([scan], normalized=normalized)[0]

    def stored_form(self, module_id: Id, scan: Scan) -> ValueForm:
        """How a module's steps are stored, after checking them against the config."""
        pair, evaluates = self._env_spaces[module_id], self.evaluates
        if self._is_as_stored:
            self.as_stored.add(module_id)
            return checks.stored_form(scan, *pair, refuses_mix=False)
        if recorded_with.names_connectors(scan, self.rerun):
            self.as_stored.add(module_id)
            pair = pair._replace(observation_space=dataset_spaces(scan).observation_space or pair.observation_space)
            # The same connectors make the same of an observation in evaluation, unless they have statistics.
            evaluates = evaluates and bool(self._fitted.states or probing.stateful_places(self.rerun))
        return checks.stored_form(scan, *pair, evaluates=evaluates)

    def prepare(self, by_module: Mapping[Id, Sequence[TrainedModule]]) -> None:
        """Fit the connectors to the datasets, and put them into the config with the spaces that they give.

        Args:
            by_module: Each module to train, with its steps in each portion.
        """
        modules = {module_id: by_portion[0] for module_id, by_portion in by_module.items()}
        if self._is_as_stored:
            if not all(map(flattens, self.rerun.unconnected)):
                warnings.warn(AS_STORED, RLRecordWarning, stacklevel=2)
            return
        self._check_action_units()
        outputs = {module_id: self._output_space(module_id, modules) for module_id in self._config.policies}
        if not (self.as_stored >= modules.keys() or self.rerun.is_plain):
            connected = {id_: self._env_spaces[id_]._replace(observation_space=space) for id_, space in outputs.items()}
            self.rerun = replace(self.rerun, untrained=UntrainedModule.of(self._config, connected))
        readers: dict[Id, list[StretchReader]] = {}
        for module_id, by_portion in by_module.items():
            if module_id not in self.as_stored and not self._only_flattens(module_id, outputs[module_id]):
                of_module = [self._reader(module_id, module.scan, module.stored, module) for module in by_portion]
                if recorded_with.may_all_hold_their_work(of_module, self.rerun, self.evaluates):
                    self.as_stored.add(module_id)
                else:
                    readers[module_id] = of_module
        adapted = {module_id: space for module_id, space in outputs.items() if self._needs_adapting(module_id, space)}
        if readers:
            # Images stay bytes until they are on the learner's device.
            reshaped = [space for space in adapted.values() if encodable_space(space).shape != space.shape]
            rerun = replace(self.rerun, fitted=replace(self._fitted, adapted=reshaped))
            trained = [
                dict(zip(readers, of_portion, strict=True)) for of_portion in zip(*readers.values(), strict=True)
            ]
            others = functools.partial(self._untrained_readers, modules)
            self.copied, self.connected = set(readers), plan_portions(rerun, self._portions, trained, others)
            self.rerun = self.connected[0].rerun
            fitted_config.keep_history(self._config, max(one.memory for one in self.connected[: len(self._training)]))
        masked = [
            agent
            for module_id, by_portion in by_module.items()
            if all(self._is_masked(module_id, module) for module in by_portion[: len(self._training)])
            for agent in self._agents[module_id]
        ]
        self._fitted = replace(self.rerun.fitted, adapted=list(adapted.values()), masked_agents=masked)
        fitted_config.install(self._config, self._fitted)
        self._given = outputs | {module_id: encodable_space(space) for module_id, space in adapted.items()}
        if self._fitted.factory is not None or adapted:
            pairs = {id_: SpacePair(space, self._env_spaces[id_].action_space) for id_, space in self._given.items()}
            fitted_config.set_module_spaces(self._config, pairs)

    def adopt_states(self, states: Mapping[int, Any]) -> bool:
        """Take the statistics that the same connectors had in a checkpoint. Returns whether that changed any."""
        mine = self._fitted.states
        if not self.connected or states.keys() != mine.keys() or probing.are_equal(dict(states), dict(mine)):
            return False
        self._fitted, self.rerun = replace(self._fitted, states=states), probing.with_states(self.rerun, states)
        self.connected = [replace(connected, rerun=self.rerun) for connected in self.connected]
        fitted_config.install(self._config, self._fitted)
        return True

    def converter(self, module_id: Id, module: TrainedModule, spec: Any) -> Converter:
        """Converts steps, the dataset's or the scratch copy's, into what a module or its learner connectors take."""
        stored, config = module.stored, module.config
        if not same_space(spec.action_space, stored.action_space, bounds=True):
            raise ConfigError(
                f"Expected actions in the space of the module {module_id!r}, {spec.action_space}, but "
                f"{module.scan.name} has {stored.action_space}. Use the env that was recorded."
            )
        clip = clip_as_unsquashed if module.needs.values_actions and config.normalize_actions else None
        if module_id in self.copied:
            return self.connected[0].converter(module_id, clip)
        fits, is_flat = (check(spec.observation_space, stored.observation_space) for check in (takes, takes_flattened))
        if ray_compat.users_learner_connector(config) is not None:
            is_flat = is_flat and ray_compat.users_env_to_module_connector(self._config) is not None
        elif not (fits or is_flat):
            raise ConfigError(
                f"Expected observations in the space of the module {module_id!r}, {spec.observation_space}, but "
                f"{module.scan.name} has {stored.observation_space}. Use the env that was recorded, and an "
                "env-to-module connector that makes the module's observations of the env's."
            )
        elif self.evaluates and not takes(spec.observation_space, self._given[module_id]):
            raise ConfigError(
                f"Expected evaluation to give the module {module_id!r} observations in its space, "
                f"{spec.observation_space}, found {self._given[module_id]}. Leave the space out of the module's "
                "spec, or make the config's env-to-module connectors give it, as FlattenObservations may."
            )
        return Converter.for_config(config, stored, clip, flat_observations=NEW_STACK_OBSERVATIONS if is_flat else None)

    def warn_of_single_frames(self, module_id: Id, scan: Scan, recurrent: Callable[[], Mapping[Id, Any]]) -> None:
        """Warn if the recorded policy saw more frames than the module will. `recurrent` gives the stateful ones."""
        frames = max(int(source.footer.transforms.get("frame_stack") or 1) for source in scan.sources)
        seen = 1 + (self.connected[0].memory if module_id in self.copied else 0)
        if seen < frames and module_id not in recurrent():
            warnings.warn(
                f"The policy that was recorded in {checks.subject_of(scan)} saw {frames} frames at a time, but the "
                f"module {module_id!r} will see {int(seen)}, and so may lack what the actions depended on. Give the "
                f"config FrameStackingEnvToModule(num_frames={frames}) as an env_to_module_connector, or a recurrent "
                "module.",
                RLRecordWarning,
                stacklevel=2,
            )

    def _check_action_units(self) -> None:
        trained = bool(self._config.normalize_actions)
        evaluated = bool(fitted_config.evaluation_setting(self._config, "normalize_actions"))
        has_units = any(is_scaled(leaf) for pair in self._env_spaces.values() for _, leaf in leaves(pair.action_space))
        if self.evaluates and has_units and evaluated != trained:
            raise ConfigError(
                f"Expected evaluation to take the module's actions in the units that it learns, with normalize_actions="
                f"{trained}; found {evaluated} in evaluation_config. Leave it out there."
            )

    def _output_space(self, module_id: Id, modules: Mapping[Id, TrainedModule]) -> Any:
        """The space of a module's observations after the config's own connectors."""
        env_space = self._env_spaces[module_id].observation_space
        if module_id in self.as_stored and not self.evaluates:
            # Without an env, the config's space may be the dataset's, and so be their output already.
            return modules[module_id].stored.observation_space
        if self._fitted.factory is None or (self.as_stored and not self.evaluates):
            return env_space
        return self.rerun.output_space(self._agents[module_id][0])

    def _only_flattens(self, module_id: Id, output: Any) -> bool:
        env_space = self._env_spaces[module_id].observation_space
        keeps_all = takes(output, env_space) or takes_flattened(output, env_space)
        return keeps_all and all(map(flattens, self.rerun.unconnected))

    def _needs_adapting(self, module_id: Id, output: Any) -> bool:
        """Whether a module takes the connectors' output only as floats, or only flattened."""
        wanted = specs.spec_spaces(self._config, module_id).observation_space
        if wanted is None:
            is_default = specs.is_default_module(specs.module_spec(self._config, module_id))
            return is_default and encodable_space(output) is not output
        return not same_space(wanted, output, bounds=False) and same_space(
            wanted, encodable_space(output), bounds=False
        )

    def _is_masked(self, module_id: Id, module: TrainedModule) -> bool:
        """Whether a module is one of RLlib's, which obeys no action mask by itself, in an env that has one."""
        if not (
            masking.has_mask(*self._env_spaces[module_id])
            and masking.has_mask(module.stored.observation_space, module.stored.action_space)
            and specs.is_default_module(specs.module_spec(self._config, module_id))
            and self._config.add_default_connectors_to_module_to_env_pipeline
        ):
            return False
        reader = self._reader(module_id, module.scan, module.stored)
        return all(map(masking.obeys_mask, reader.examples(8, probing.TRIAL_STEPS)))

    def _reader(
        self, module_id: Id, scan: Scan, stored: ValueForm, module: TrainedModule | None = None
    ) -> StretchReader:
        """Reads steps as a runner's episode has them: the env's observations, and actions as the module gave them."""
        is_flat = takes_flattened(self._env_spaces[module_id].observation_space, stored.observation_space)
        config = self._config.get_config_for_module(module_id)
        converter = Converter.for_config(
            config, stored, None, flat_observations=NEW_STACK_OBSERVATIONS if is_flat else None
        )
        keys = [*_STEP_KEYS, *([] if self.rerun.is_plain else ["infos", "new_infos"])]
        is_one_step = all((source.footer.transforms.get("n_step") or 1) == 1 for source in scan.sources)
        if module and is_one_step and (module.needs.returns or "new_obs" in module.needs.read + module.needs.optional):
            keys.append("new_obs")
        return StretchReader(module_id, scan, converter, keys, self._agents[module_id])

    def _untrained_readers(self, trained: Collection[Id], portion: Portion) -> dict[Id, StretchReader]:
        readers = {}
        for module_id in self._config.policies:
            if module_id not in trained and (scan := portion.steps_of(module_id)).rows:
                scan = self._in_same_units(module_id, scan)
                checks.check_columns(scan, dict.fromkeys(("obs", "actions"), "running the env-to-module connectors"))
                stored = checks.stored_form(scan, *self._env_spaces[module_id], evaluates=self.evaluates)
                readers[module_id] = self._reader(module_id, scan, stored)
        return readers


def takes(wanted: Any, space: Any) -> bool:
    """Whether observations of `space` are in the `wanted` one, if need be as floats."""
    return any(same_space(wanted, form, bounds=False) for form in (space, as_floats(space)))


def takes_flattened(wanted: Any, space: Any) -> bool:
    return not takes(wanted, space) and is_flattened(wanted, space)


def _agents_and_spaces(
    config: Any, portions: Sequence[Portion], by_module: Mapping[Id, SpacePair]
) -> tuple[dict[Id, list[Id | None]], SpacePair, list[Id]]:
    """Each module's agents, the spaces that connectors get, and the modules that some agent is known to use."""
    if not config.is_multi_agent:
        ((module_id, pair),) = by_module.items()
        return {module_id: [None]}, pair, [module_id]
    # Unless actions are a Dict, the config's spaces cannot be by agent: they are those of all agents.
    is_by_agent = all(isinstance(space, spaces.Dict) for space in SpacePair.of(config))
    known = SpacePair(*(dict(space.spaces) if is_by_agent else {} for space in SpacePair.of(config)))
    listed, agents, used = list(known.action_space), {}, []
    for module_id, pair in by_module.items():
        module_scan = all_steps_of(portions, module_id)
        found: list[Any] = specs.agents_of(config, module_id, module_scan, listed) or module_scan.agents
        used += [module_id] if found or module_scan.chunks else []
        # A module whose agents only an episode tells may have any agent with its spaces.
        alike = [agent for agent in listed if SpacePair(*(of_agents.get(agent) for of_agents in known)) == pair]
        agents[module_id] = [agent for agent in found if agent in listed] or alike or found or [module_id]
        for of_agents, space in zip(known, pair, strict=True):
            of_agents |= {agent: space for agent in agents[module_id] if agent not in of_agents}
    return agents, SpacePair(*map(spaces.Dict, known)), used
