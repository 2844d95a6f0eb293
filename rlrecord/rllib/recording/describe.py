"""What a footer says of a live run and of its policies, in the terms of `schemas/footer-v1.schema.json`."""

import contextlib
import copy
import importlib.metadata
from typing import Any

import numpy as np
from gymnasium import spaces
from ray.rllib.utils.spaces.space_utils import batch

from rlrecord import ray_compat
from rlrecord.format.batch import Id
from rlrecord.format.layout import ACTIONS_FOR_ENV
from rlrecord.rllib.recording import connectors
from rlrecord.rllib.recording.model_outputs import returns_actions_for_env
from rlrecord.spaces.documents import space_to_json


def describe_run(config: Any, source: str = "env_runner") -> dict[str, Any]:
    """The `run` of `Writer.describe`. It leaves out `env_config`, which may hold secrets."""
    return {
        "source": source,
        "env": None if config.env is None else _name(config.env),
        "algorithm": _algorithm_name(config),
        "api_stack": "new" if config.enable_env_runner_and_connector_v2 else "old",
        "multi_agent": bool(config.is_multi_agent),
        "libraries": {name: version for name in ("ray", "gymnasium", "torch") if (version := _version(name))},
    }


def describe_policy(policy: Any) -> dict[str, Any]:
    """What footers say of a policy of the old API stack, judged by the connectors that it really has."""
    config = policy.config
    by_name = {
        type(connector).__name__: connector
        for pipeline in (policy.agent_connectors, policy.action_connectors)
        for connector in getattr(pipeline, "connectors", ())
    }
    clipper, is_flat = by_name.get("ClipRewardAgentConnector"), connectors.has_preprocessor(policy)
    space = getattr(policy.observation_space, "original_space", policy.observation_space)
    if is_flat and isinstance(space, spaces.Box):  # The preprocessors of a Box rescale it.
        space, is_flat = policy.observation_space, False
    return {
        "observation_space": space_to_json(space),
        "action_space": space_to_json(policy.action_space),
        "action_distribution": _distribution_name(getattr(policy, "dist_class", None)),
        "transforms": {
            "normalized_actions": "NormalizeActionsConnector" in by_name,
            "clipped_actions": "ClipActionsConnector" in by_name,
            "flattened_actions": isinstance(policy.action_space, spaces.Dict | spaces.Tuple)
            and ray_compat.flattens_actions(config),
            "flattened_observations": is_flat,
            "observation_filter": filter_of_policy(policy),
            "clipped_rewards": False if clipper is None else clipper.sign or clipper.limit,
            "n_step": int(config.get("n_step") or 1),
            "connectors": connectors.users_of_policy(policy, policy.agent_connectors),
        },
    }


def filter_of_policy(policy: Any) -> str | None:
    """The name of the `observation_filter` of a policy of the old API stack, if it has one."""
    name = _name(policy.config.get("observation_filter") or "NoFilter")
    return None if name == "NoFilter" else name


def env_spaces(runner: Any, agent_id: Any) -> tuple[Any, Any]:
    """An agent's observation and action space in a runner of the new API stack. A single-agent env's agent is None."""
    if agent_id is None:
        return runner.env.single_observation_space, runner.env.single_action_space
    env = runner.env.envs[0].unwrapped
    return env.get_observation_space(agent_id), env.get_action_space(agent_id)


def describe_module(runner: Any, module_id: Any, agent_id: Any, obs: Any) -> dict[str, Any]:
    """What footers say of an env runner's module on the new API stack, before `comparing` adds what it finds.

    Args:
        agent_id: One of its agents, or None in a single-agent env.
        obs: Some rows as they are stored. Any connector may rewrite them, so only they can tell their space.
    """
    module = runner.module[module_id] if agent_id is not None and runner.module else runner.module
    env_space, action_space = env_spaces(runner, agent_id)
    inbound = connectors.unnested(ray_compat.env_to_module_connectors(runner))
    flatteners = [connector for connector in inbound if connectors.is_a(connector, "FlattenObservations")]
    is_raw = _fits(obs, env_space)
    is_flat = not is_raw and bool(flatteners) and getattr(obs, "shape", ())[1:] == (_flat_size(env_space),)
    described = {"observation_space": space_to_json(env_space), "action_space": space_to_json(action_space)}
    reshaper = None
    if not is_raw and not is_flat:
        outputs = [(type(c).__name__, connectors.space_of_agent(c.observation_space, agent_id)) for c in inbound]
        reshaper, space = next((output for output in outputs if _fits(obs, output[1])), (connectors.UNKNOWN, None))
        described |= {"observation_space": space_to_json(space), "env_observation_space": space_to_json(env_space)}
    outbound = connectors.unnested(ray_compat.module_to_env_connectors(runner))
    scaler = next((connector for connector in outbound if hasattr(connector, "normalize_actions")), None)
    stackers = [connector for connector in inbound if connectors.is_a(connector, *connectors.FRAME_STACKERS)]
    return {
        **described,
        "action_distribution": _module_distribution(module),
        "transforms": {
            "normalized_actions": bool(scaler and scaler.normalize_actions),
            "clipped_actions": bool(scaler and scaler.clip_actions),
            "flattened_actions": False,
            "flattened_observations": is_flat,
            "observation_filter": reshaper,
            "clipped_rewards": False,
            "n_step": 1,
            "connectors": connectors.users_names(inbound),
            **({"frame_stack": int(stackers[0].num_frames)} if stackers else {}),
        },
    }


def describe_learner_module(learner: Any, module_id: Id) -> dict[str, Any]:
    """What footers say of a module as its learner sees it, after all connectors."""
    module, config = learner.module[module_id].unwrapped(), learner.config
    n_step = getattr(config, "n_step", None) or 1
    # A learner cannot see what the user's connectors do, so only without any does it vouch for the observations.
    is_raw = not (ray_compat.users_env_to_module_connector(config) or ray_compat.users_learner_connector(config))
    return {
        "observation_space": space_to_json(module.observation_space),
        "action_space": space_to_json(module.action_space),
        "action_distribution": _module_distribution(module),
        "transforms": {
            "normalized_actions": bool(config.normalize_actions),
            "clipped_actions": bool(config.clip_actions),
            "n_step": int(max(n_step) if isinstance(n_step, tuple | list) else n_step),
            **({"observation_filter": None} if is_raw and not config.is_offline else {}),
            **({ACTIONS_FOR_ENV: True} if _may_give_env_other_actions(config, module) else {}),
        },
    }


def _may_give_env_other_actions(config: Any, module: Any) -> bool:
    """Whether env runners, which a learner cannot watch, may do more to this module's actions than RLlib does."""
    if not config.add_default_connectors_to_module_to_env_pipeline:
        return True
    if config.normalize_actions or config.clip_actions:
        return False  # RLlib's last connector then makes the env's actions anew from the stored ones.
    if ray_compat.users_module_to_env_connector(config):
        return True
    if not connectors.is_users_module(module) or module.observation_space is None:
        return False
    return returns_actions_for_env(module, None, batch([copy.deepcopy(module.observation_space).sample()]))


def _algorithm_name(config: Any) -> str | None:
    # A config that came through a checkpoint or through Tune may have lost its `algo_class`.
    name = _name(config.algo_class) if config.algo_class else type(config).__name__.removesuffix("Config")
    return None if name == "Algorithm" else name


def _version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def _name(thing: Any) -> str:
    return thing if isinstance(thing, str) else getattr(thing, "__name__", type(thing).__name__)


def _module_distribution(module: Any) -> str | None:
    with contextlib.suppress(NotImplementedError):
        return _distribution_name(module.get_exploration_action_dist_cls()) if module else None
    return None


def _distribution_name(distribution: Any) -> str | None:
    if distribution is None:
        return None
    # RLlib binds a distribution's arguments by `functools.partial` on the old stack, by a subclass on the new.
    distribution = getattr(distribution, "func", distribution)
    while "<locals>.DistributionPartial" in getattr(distribution, "__qualname__", ""):
        distribution = distribution.__base__
    return _name(distribution)


def _flat_size(space: Any) -> int | None:
    try:
        return int(spaces.flatdim(space))
    except (ValueError, NotImplementedError):
        return None


def _fits(rows: Any, space: Any) -> bool:
    """Whether rows have a space's nesting and shapes."""
    if isinstance(space, spaces.Dict):
        return isinstance(rows, dict) and set(rows) == set(space) and all(_fits(rows[key], space[key]) for key in rows)
    if isinstance(space, spaces.Tuple):
        return isinstance(rows, tuple) and len(rows) == len(space) and all(map(_fits, rows, space))
    if space is None:
        return False
    return space.shape is None or (isinstance(rows, np.ndarray) and rows.shape[1:] == space.shape)
