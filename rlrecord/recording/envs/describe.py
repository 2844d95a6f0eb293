"""What footers say of an env that `record_env` wraps, and of its policies."""

import dataclasses
import hashlib
import multiprocessing
import sys
import time
from typing import Any, NamedTuple

from rlrecord.common.credentials import is_secret_option
from rlrecord.common.trees import tree_leaves
from rlrecord.recording.options import RecordOptions
from rlrecord.recording.rendering import describe_renders
from rlrecord.spaces.documents import space_to_json
from rlrecord.storage.files.location import redact

#: What `make_vec` adds to the keyword arguments in a spec.
_VECTOR_KWARGS = ("num_envs", "vectorization_mode", "vector_kwargs", "max_episode_steps")
#: Gymnasium's wrappers of vector envs that leave observations, actions and rewards as they are.
_NEUTRAL_WRAPPERS = ("RecordEpisodeStatistics", "DictInfoToList", "RecordVideo", "HumanRendering", "NumpyToTorch")


class AgentSpaces(NamedTuple):
    observations: Any
    actions: Any

    def describe(self) -> dict[str, Any]:
        """What footers say of a policy with these spaces, whose rows are what the env gave and was given."""
        untouched = ("normalized_actions", "clipped_actions", "flattened_actions", "flattened_observations")
        transforms: dict[str, Any] = {
            "observation_filter": None,
            "clipped_rewards": False,
            "n_step": 1,
            "connectors": [],
        }
        return {
            "observation_space": space_to_json(self.observations),
            "action_space": space_to_json(self.actions),
            "action_distribution": None,
            "transforms": dict.fromkeys(untouched, False) | transforms,
        }


def describe_env(options: RecordOptions, name: str | None, spec: Any, is_multi_agent: bool = False) -> dict[str, Any]:
    """The `run` of `Writer.describe`.

    Args:
        name: What the env is called if it has no Gymnasium `spec`.
    """
    name = name if spec is None else spec.id
    libraries = ("gymnasium", "pettingzoo") if is_multi_agent else ("gymnasium",)
    run = {
        "id": options.writer_options.get("run") or f"{name or 'env'}-{_program_id()}",
        "started": time.time_ns() // 1000,
        "source": "env",
        "env": name,
        "multi_agent": is_multi_agent,
        "libraries": {library: sys.modules[library].__version__ for library in libraries},
        **describe_renders(options),
    }
    return run | {"env_spec": text} if spec is not None and (text := _spec_text(spec)) else run


def sub_env_spec(env: Any) -> Any:
    """The spec of one of a vector env's sub-envs, or None. Workers are not asked: one dies of what it cannot pickle."""
    if sub_envs := getattr(env.unwrapped, "envs", None):
        return sub_envs[0].spec
    if (spec := env.spec) is None:
        return None
    kwargs = {key: value for key, value in spec.kwargs.items() if key not in _VECTOR_KWARGS}
    limit = spec.kwargs.get("max_episode_steps", spec.max_episode_steps)
    return dataclasses.replace(spec, kwargs=kwargs, max_episode_steps=limit)


def is_like_its_sub_envs(env: Any) -> bool:
    """Whether one sub-env's spec makes an env that gives and takes what each of this vector env's does."""
    while env is not env.unwrapped:
        if type(env).__name__ not in _NEUTRAL_WRAPPERS:
            return False
        env = env.env
    texts = [sub_env.spec and _spec_text(sub_env.spec) for sub_env in getattr(env, "envs", ())]
    return len(set(texts)) <= 1


def _spec_text(spec: Any) -> str | None:
    """A spec as JSON, or None if JSON cannot hold it or it may hold a credential. A part of it would be another env."""
    arguments = (spec.kwargs, *(wrapper.kwargs for wrapper in spec.additional_wrappers))
    for path, value in tree_leaves(arguments):
        if isinstance(value, str | list) and any(is_secret_option(str(key)) for key in path):
            return None
    try:
        text: str = spec.to_json()
    except (TypeError, ValueError):
        return None
    return text if redact(text) == text else None


def _program_id() -> str:
    """Eight hex digits that are new for each program, and the same in its workers, so that their envs make one run.

    They are a digest of the random bytes that `multiprocessing` hands to each process that it starts.
    """
    return hashlib.blake2b(multiprocessing.current_process().authkey, digest_size=4).hexdigest()
