"""`replay`: train from a dataset on either API stack."""

import os
import warnings
from collections.abc import Mapping
from typing import Any, TypeVar

from ray.rllib.algorithms.algorithm_config import AlgorithmConfig

from rlrecord.dataset.dataset import Dataset
from rlrecord.dataset.sampling.mix import Mix
from rlrecord.dataset.sampling.sampler import Folder, Shuffle
from rlrecord.errors import ConfigError, RLRecordWarning
from rlrecord.replaying.source import SOURCE_ATTRIBUTE, PolicyNames, Replayable, ReplaySource
from rlrecord.rllib.markers import APPLIED, evaluation_settings
from rlrecord.rllib.ray_check import check_ray
from rlrecord.rllib.recording import hooking
from rlrecord.rllib.replaying.new_stack.configure import replay_new_stack
from rlrecord.rllib.replaying.old_stack.configure import replay_old_stack

Config = TypeVar("Config", bound=AlgorithmConfig)


def replay(
    config: Config,
    path: Replayable | None = None,
    *,
    policies: PolicyNames | None = None,
    validation: Replayable | None = None,
    storage_options: Mapping[str, Any] | None = None,
    seed: int | None = None,
    memory_budget: int | None = None,
    shuffle: Shuffle | None = None,
    scratch_dir: Folder | None = None,
) -> Config:
    """Make an algorithm train from a dataset. Call it after the rest of the config, before or after `record`.

    Args:
        config: An `AlgorithmConfig` of either API stack, which is changed and returned. Without an env or spaces,
            it gets the dataset's spaces.
        path: A folder, a file, a glob or an fsspec URL, a list of those, a `Dataset`, which may be filtered, or a
            `Mix`, from whose datasets each batch draws by weight. Without it, the config's `input_` is taken over.
        policies: For a policy of the config, the recorded policy or policies that it learns from, as in
            `{"student": ["main", "main_v1"]}`. A config that names no policies gets these keys; its only policy is
            `"default_policy"`. By default each policy takes the steps of its own name.
        validation: Held-out steps, in any form that `path` may have. Each result then has the algorithm's loss on
            them as `result["validation"]["loss"]`, which is `"validation/loss"` for Tune. Of more than 10,000 steps
            for a policy, the same sample is used each time.
        storage_options: Options for the URL's file system.
        seed: Decides the order of the steps. By default it is the config's.
        memory_budget: Bytes of steps that a reading process may hold.
        shuffle: For more than that: `"exact"`, the default, or `"stream"`, as for `Dataset.sampler`.
        scratch_dir: The folder for scratch files on each reading process's machine, by default its temporary one.

    Returns:
        The same `AlgorithmConfig`, ready for `build_algo()` or for Tune.

    Raises:
        ConfigError: At once for a bad argument, and when the algorithm is built if the dataset does not fit it.

    Example:
        This recording states no spaces, so the config gives them.

        >>> from gymnasium.spaces import Box, Discrete
        >>> from ray.rllib.algorithms.bc import BCConfig
        >>> config = BCConfig().environment(observation_space=Box(0, 9, (2,)), action_space=Discrete(2))
        >>> config = config.training(train_batch_size_per_learner=4)
        >>> algorithm = rlrecord.replay(config, "runs/demo").build_algo()
        >>> int(algorithm.train()["learners"]["default_policy"]["num_module_steps_trained"])
        4
        >>> algorithm.stop()
    """
    if not isinstance(config, AlgorithmConfig):
        raise ConfigError(f"Expected an AlgorithmConfig, such as BCConfig(), found {type(config).__name__}.")
    check_ray("new replay" if config.enable_env_runner_and_connector_v2 else "old replay")
    options: dict[str, Any] = {"storage_options": storage_options, "seed": seed, "memory_budget": memory_budget}
    options |= {"shuffle": shuffle, "scratch_dir": scratch_dir, "policies": policies, "validation": validation}
    source = _taken_over(config, options) if path is None else ReplaySource.of(path, **options)
    if config.enable_env_runner_and_connector_v2:
        if path is None and any(getattr(config.input_, "choices", ())):
            _warn("The unit and columns of input_from are for the old API stack, and the new one ignores them.")
        replay_new_stack(config, source)
    else:
        # Both may wrap the user's callbacks class, and recording looks for its own on the outside.
        recording = hooking.unhook_callbacks_class(config)
        try:
            replay_old_stack(config, source)
        finally:
            if recording:
                hooking.hook_callbacks_class(config, recording)
        setattr(config.input_, APPLIED, True)
    return config


def has_marker(config: Any) -> bool:
    """Whether a config has an `input_from` that needs `apply_inputs`.

    The old API stack calls one in a mix or in `evaluation_config` by itself.
    """
    is_new_stack = config.enable_env_runner_and_connector_v2
    return _is_marker(config.input_) or (is_new_stack and (_is_in_mix(config) or _is_in_evaluation(config)))


def apply_inputs(config: Any) -> None:
    """Replay the config's `input_from`, and speak up about one that the new API stack would pass over."""
    if _is_in_mix(config):
        raise ConfigError(
            "input_ is a dict of inputs, which only RLlib's old API stack mixes. Give input_from a list of paths, "
            "or a rlrecord.mix of them."
        )
    if config.enable_env_runner_and_connector_v2 and _is_in_evaluation(config):
        _warn(
            "The input_from in evaluation_config is not read: on RLlib's new API stack, evaluation plays in the env, "
            "and offline evaluation reads only RLlib's own files. Use input_from(path, validation=held_out)."
        )
    if _is_marker(config.input_):
        replay(config)


def _is_marker(input_: Any) -> bool:
    source = getattr(input_, SOURCE_ATTRIBUTE, None)
    # A config in one of the first release's checkpoints was complete without the wrapper.
    return source is not None and not source.is_as_stored and not hasattr(input_, APPLIED)


def _is_in_mix(config: Any) -> bool:
    return isinstance(config.input_, dict) and any(map(_is_marker, config.input_))


def _is_in_evaluation(config: Any) -> bool:
    return any(_is_marker(evaluation_settings(config).get(key)) for key in ("input", "input_"))


def _warn(message: str) -> None:
    warnings.warn(message, RLRecordWarning, stacklevel=3)


def _taken_over(config: Any, options: dict[str, Any]) -> ReplaySource:
    """The source that the config's `input_` stands for: an earlier `replay`'s, an `input_from`'s, or a path."""
    input_ = config.input_
    earlier = config.input_config.get(SOURCE_ATTRIBUTE)
    source = earlier if earlier is not None and input_ == str(earlier) else getattr(input_, SOURCE_ATTRIBUTE, None)
    if isinstance(source, ReplaySource):
        chosen = {name: getattr(source, name) if value is None else value for name, value in options.items()}
        return ReplaySource.of(source.origin, **chosen)
    if isinstance(input_, str | os.PathLike | list | tuple | Dataset | Mix) and input_ not in ("sampler", "dataset"):
        return ReplaySource.of(input_, **options)
    raise ConfigError(
        f"Expected a path to replay, or a path or an input_from(...) as the config's input_, found input_={input_!r}. "
        "Call rlrecord.replay(config, path)."
    )
