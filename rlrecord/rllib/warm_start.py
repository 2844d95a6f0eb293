"""`warm_start`: begin an online algorithm with the policy that an offline one has learnt.

RLlib loads a module's weights by name, and passes over the names that it does not know. BC's module has none of PPO's.
"""

import copy
import functools
import os
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
import tree
from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.core.rl_module.rl_module import RLModule
from ray.rllib.utils.numpy import convert_to_numpy
from ray.rllib.utils.spaces.space_utils import batch

from rlrecord import ray_compat
from rlrecord.errors import ConfigError
from rlrecord.format.batch import Id
from rlrecord.replaying.checks import listed
from rlrecord.rllib import runner_states
from rlrecord.rllib.ray_check import check_ray
from rlrecord.rllib.replaying.adopting import configured_spaces
from rlrecord.rllib.replaying.new_stack import fitted_config, probing
from rlrecord.rllib.replaying.new_stack.pipeline import flattens, names_of, unnested, without_batchers
from rlrecord.spaces.structure import leaves, same_space
from rlrecord.spaces.units import changes_when_normalized

_ENCODERS = ("_encoder.", "encoder.encoder.", "encoder.actor_encoder.")
_HEADS = ("_pi_head.", "pi.")
_CRITIC = "encoder.critic_encoder."
#: For each part of the modules of PPO and APPO, the names that it may have in those of BC, MARWIL and PPO.
_ALIASES = {
    **dict.fromkeys((*_ENCODERS, "_old_encoder.encoder.", "_old_encoder.actor_encoder."), _ENCODERS),
    **dict.fromkeys((*_HEADS, "_old_pi."), _HEADS),
    _CRITIC: ("encoder.encoder.",),
}
_PROBED_OBSERVATIONS = 8


def warm_start(algorithm: Algorithm, source: Algorithm, *, policies: Mapping[Id, Id] | None = None) -> None:
    """Make a built algorithm act as another does, on its learners and on all its env runners.

    It copies the policy's weights, the value function's if both have one, and the statistics of connectors such as
    `MeanStdFilter`. First it checks that the two then give the same action distributions.

    Args:
        algorithm: PPO, APPO or IMPALA on the new API stack, or any whose module is of the source's class.
        source: A built algorithm such as BC or MARWIL. For a checkpoint, use `Algorithm.from_checkpoint`.
        policies: For each policy to start, the source's that it takes after. By default those with the same ids, or
            the only one of each.

    Raises:
        ConfigError: The two differ in their models, spaces, connectors or action units. Nothing has changed then.

    Example:
        >>> from ray.rllib.algorithms.bc import BCConfig
        >>> from ray.rllib.algorithms.ppo import PPOConfig
        >>> config = PPOConfig().environment("CartPole-v1").env_runners(num_env_runners=0)
        >>> ppo = rlrecord.record(config, "runs/ppo").build_algo()
        >>> _ = ppo.env_runner.sample(num_timesteps=100)
        >>> bc = rlrecord.replay(BCConfig(), "runs/ppo").build_algo()
        >>> rlrecord.warm_start(ppo, bc)
        >>> bc.stop(), ppo.stop()
        (None, None)
    """
    for role, given in (("algorithm", algorithm), ("source", source)):
        _check_built(role, given)
    check_ray("new replay")
    own_weights, source_weights = algorithm.learner_group.get_weights(), source.learner_group.get_weights()
    weights = {}
    for module_id, source_id in _paired(list(own_weights), list(source_weights), policies).items():
        weights[module_id] = _renamed(source_weights[source_id], own_weights[module_id], module_id)
        module = runner_states.ask_runner(algorithm, functools.partial(_copy_of_module, module_id))
        module.set_state(weights[module_id])
        _check_same_policy(module, _acting_module(source, source_id, source_weights[source_id]), module_id)
        _check_action_units(algorithm.config, source.config, module.action_space)
    states = _connector_states(algorithm, source)

    algorithm.learner_group.set_weights(weights)
    # RLlib's own sync is not waited for, and a runner ignores it unless the learner has trained since the last.
    runner_states.change_runners(algorithm, functools.partial(_set_weights, weights))
    runner_states.set_connector_states(algorithm, states)


def _check_built(role: str, given: Any) -> None:
    if not isinstance(given, Algorithm):
        remedy = "Algorithm.from_checkpoint(path)" if isinstance(given, str | os.PathLike) else "config.build_algo()"
        raise ConfigError(f"Expected a built algorithm as the {role}, found {type(given).__name__}. Pass {remedy}.")
    if not given.config.enable_rl_module_and_learner:
        raise ConfigError(
            f"Expected the {role} on RLlib's new API stack. On the old one, BC and PPO have the same model, so call "
            "ppo.set_weights(bc.get_weights()) and then ppo.env_runner_group.sync_weights()."
        )
    if role == "algorithm" and given.env_runner_group is None:
        raise ConfigError(
            f"Expected the algorithm that is to go on in an env first, found {type(given).__name__}, which trains "
            "offline. The order is warm_start(ppo, bc)."
        )


def _paired(own: list[Id], of_source: list[Id], policies: Mapping[Id, Id] | None) -> Mapping[Id, Id]:
    if policies is None:
        is_single = len(own) == len(of_source) == 1
        policies = {own[0]: of_source[0]} if is_single else {module_id: module_id for module_id in own}
    is_mapping = isinstance(policies, Mapping) and bool(policies)
    if not (is_mapping and all(mine in own and theirs in of_source for mine, theirs in policies.items())):
        raise ConfigError(
            f"Expected to pair policies of the algorithm, which has {listed(own)}, with the source's, "
            f"{listed(of_source)}; found {policies!r}. Name those to start, as in policies="
            f"{{{own[0]!r}: {of_source[0]!r}}}."
        )
    return policies


def _renamed(source: Mapping[str, Any], own: Mapping[str, Any], module_id: Id) -> dict[str, Any]:
    """The module's own weights, with the source's in place of each that it has under any name."""
    if any(name.startswith(_CRITIC) for name in source) and not any(name.startswith(_CRITIC) for name in own):
        # That value head reads an encoder for which this module has no place.
        source = {name: values for name, values in source.items() if not name.startswith("vf.")}
    copied = {}
    for name, values in own.items():
        part = next((prefix for prefix in _ALIASES if name.startswith(prefix)), "")
        names = [name, *(alias + name.removeprefix(part) for alias in _ALIASES.get(part, ()))]
        if found := next((one for one in names if one in source), None):
            if source[found].shape != values.shape:
                raise _other_model(module_id, f"{name} is {list(values.shape)}, and there {list(source[found].shape)}")
            copied[name] = source[found]
    if not copied:
        raise _other_model(module_id, "no weights of the two modules have the same name or role")
    return {**own, **copied}


def _acting_module(source: Any, module_id: Id, weights: Mapping[str, Any]) -> Any:
    """A copy of one of the source's modules, on the CPU and with its learner's weights."""
    if source.env_runner_group is not None:
        module = runner_states.ask_runner(source, functools.partial(_copy_of_module, module_id))
    else:
        module = source.learner_group.foreach_learner(functools.partial(_copy_of_module, module_id))
        module = next(iter(module)).get()
    module.set_state(weights)
    return module


def _copy_of_module(module_id: Id, holder: Any) -> Any:
    """`holder` is an env runner or a learner."""
    return copy.deepcopy(_module_in(holder, module_id)).cpu()


def _module_in(holder: Any, module_id: Id) -> Any:
    modules = holder.module
    return (modules[module_id] if hasattr(modules, "keys") else modules).unwrapped()


def _check_same_policy(module: RLModule, source: RLModule, module_id: Id) -> None:
    """Weights of the same shapes may still go through other activations, or lack a layer."""
    for name in ("observation_space", "action_space"):
        mine, theirs = getattr(module, name), getattr(source, name)
        if not same_space(mine, theirs, bounds=name == "action_space"):
            raise ConfigError(
                f"Expected the {name} of the source's module, {theirs}, but the module {module_id!r} has {mine}. Give "
                "both configs the same env and the same env-to-module connectors."
            )
    space = copy.deepcopy(module.observation_space)
    space.seed(0)
    observations = batch([space.sample() for _ in range(_PROBED_OBSERVATIONS)])
    # Bounds such as float32's largest value would saturate any network, or overflow in it.
    observations = tree.map_structure(lambda rows: np.tanh(rows) if rows.dtype.kind == "f" else rows, observations)
    mine, theirs = (_distribution_inputs(one, observations) for one in (module, source))
    if mine is None or not probing.are_equal(mine, theirs, 1e-5):
        raise _other_model(module_id, "with the source's weights it gives other action distributions")


def _distribution_inputs(module: Any, observations: Any) -> Any:
    inputs = {"obs": observations}
    if module.is_stateful():
        state = batch([convert_to_numpy(module.get_initial_state())])
        inputs = {"obs": batch([observations]), "state_in": state}
    with torch.no_grad():
        outputs = module.eval().forward_inference(tree.map_structure(_as_tensor, inputs))
    return convert_to_numpy(outputs.get("action_dist_inputs"))


def _as_tensor(rows: Any) -> Any:
    return torch.as_tensor(rows.astype(np.float32) if rows.dtype.kind == "f" else rows)


def _other_model(module_id: Id, fault: str) -> ConfigError:
    return ConfigError(
        f"Expected the module {module_id!r} to have the source's model, but {fault}. Give both configs the same "
        "rl_module(model_config=...), or the same module class."
    )


def _check_action_units(config: Any, source_config: Any, space: Any) -> None:
    has_units = any(changes_when_normalized(leaf) for _, leaf in leaves(space))
    if has_units and bool(config.normalize_actions) != bool(source_config.normalize_actions):
        raise ConfigError(
            f"Expected actions in the units that the source learnt, with normalize_actions="
            f"{source_config.normalize_actions}; found {config.normalize_actions}. Give both configs the same."
        )


def _connector_states(algorithm: Any, source: Any) -> dict[int, Any]:
    """The statistics of the source's connectors, by the places of the algorithm's. Raises unless it has the same."""
    own, of_source = _users_connectors(algorithm), _users_connectors(source)
    if names_of(own.values()) != names_of(of_source.values()):
        raise ConfigError(
            f"Expected the env-to-module connectors that the source learnt behind, {names_of(of_source.values())}, "
            f"found {names_of(own.values())}. Give both configs the same env_to_module_connector."
        )
    is_online = source.env_runner_group is not None
    states = runner_states.connector_states(source) if is_online else fitted_config.fitted_in(source.config).states
    places = list(zip(own, of_source, strict=True))
    for place, source_place in places:
        mine, theirs = _settings(own[place]), _settings(of_source[source_place])
        if unlike := [name for name in mine if name in theirs and not probing.are_equal(mine[name], theirs[name])]:
            raise ConfigError(
                f"Expected the env-to-module connectors that the source learnt behind, but {names_of([own[place]])[0]} "
                f"differs in {listed(unlike)}. Give both configs the same env_to_module_connector."
            )
    return {place: states[source_place] for place, source_place in places if source_place in states}


def _settings(connector: Any) -> dict[str, Any]:
    """The public attributes of a newly made connector that are numbers, such as a mean to subtract."""
    return {
        name: value
        for name, value in vars(connector).items()
        if not name.startswith("_")
        and all(isinstance(leaf, int | float | np.number | np.ndarray) for leaf in tree.flatten(value))
    }


def _users_connectors(algorithm: Any) -> dict[int, Any]:
    """By their places, the user's env-to-module connectors. Flattening is left out, since the spaces show it."""
    factory = fitted_config.fitted_in(algorithm.config).factory
    if factory is None:
        return {}
    connectors = unnested(ray_compat.call_connector_factory(factory, *configured_spaces(algorithm.config)[0]))
    return {place: one for place, one in enumerate(without_batchers(connectors)) if not flattens(one)}


def _set_weights(weights: Mapping[Id, Any], runner: Any) -> None:
    if runner.module is not None:
        for module_id, of_module in weights.items():
            _module_in(runner, module_id).set_state(of_module)
