"""`record` and `output_to`: what makes an algorithm's config record, on either API stack."""

import os
import warnings
from collections.abc import Callable, Collection
from typing import Any, TypeVar

from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.utils import force_list

from rlrecord import ray_compat
from rlrecord.errors import ConfigError, RLRecordWarning
from rlrecord.format.batch import PHASES
from rlrecord.recording.options import RecordOptions
from rlrecord.rllib import checkpointed
from rlrecord.rllib.checkpointed import bound
from rlrecord.rllib.recording.callbacks import RUNNER_MARK
from rlrecord.rllib.recording.learner import LEARNER_MARK
from rlrecord.rllib.recording.writer import ParquetWriter
from rlrecord.storage.files.location import PathLike, redact

_Config = TypeVar("_Config")

#: Attributes that checkpoints keep. Our `output` holds its options, and our `on_algorithm_init` its source and path.
_OPTIONS, _TARGET = "_rlrecord_options", "_rlrecord_target"


def record(
    config: _Config,
    path: PathLike | None = None,
    *,
    source: str = "env_runner",
    phases: str | Collection[str] | None = None,
    columns: str | Collection[str] | None = None,
    one_in: int | None = None,
    **writer_options: Any,
) -> _Config:
    """Make the algorithms built from `config` record. Call this last, before building.

    Args:
        config: An `AlgorithmConfig` of either API stack, single- or multi-agent.
        path: A folder, an fsspec URL, or `"logdir"` for the run's own folder. Without it, the config's
            `output` is taken over, with its options if it is an `output_to`.
        source: `"env_runner"` for each step of the envs, or `"learner"` for each train batch.
        phases: `"train"`, `"eval"`, or by default both.
        columns: Store only these, besides the few that identify a step and end a trajectory.
        one_in: Store one whole episode in this many, on each runner. By default all are stored.
        **writer_options: As for `Writer`, such as `storage_options` and `metadata`.

    Returns:
        The same config, changed in place.

    Example:
        >>> from ray.rllib.algorithms.ppo import PPOConfig
        >>> config = PPOConfig().environment("CartPole-v1").env_runners(num_env_runners=0)
        >>> config = config.training(train_batch_size=128, num_epochs=1)
        >>> ppo = rlrecord.record(config, "runs/ppo").build_algo()
        >>> result = ppo.train()
        >>> ppo.stop()
        >>> len(rlrecord.open("runs/ppo"))
        128
    """
    if not isinstance(config, AlgorithmConfig):
        raise ConfigError(f"Expected an AlgorithmConfig such as PPOConfig(), found {type(config).__name__}.")
    if ray_compat.is_frozen(config):
        raise ConfigError("This config is frozen, as a built algorithm's is. Call record before building.")
    if source not in ("env_runner", "learner"):
        raise ConfigError(f"source is {source!r}; expected 'env_runner' or 'learner'.")
    base = RecordOptions("") if path is not None else _options_in_output(config)
    options = RecordOptions.checked(
        base.path if path is None else path,
        {**base.writer_options, **writer_options},
        phases=base.phases if phases is None else phases,
        columns=base.columns if columns is None else columns,
        one_in=base.one_in if one_in is None else one_in,
    )
    _check_apart(config, source, options)
    options.try_writer()
    if source == "learner":
        _hook_learners(config, options)
        if path is None:
            config.output = None
        return config
    if path is not None:
        _warn_of_other_output(config, options)
    hook = _hook_new_stack if config.enable_env_runner_and_connector_v2 else _hook_old_stack
    hook(config, options)
    # Evaluation starts from a copy of the config, unless it was given a whole config of its own.
    if isinstance(config.evaluation_config, AlgorithmConfig):
        hook(config.evaluation_config, options)
    return config


def output_to(
    path: PathLike,
    *,
    phases: str | Collection[str] = PHASES,
    columns: str | Collection[str] | None = None,
    one_in: int = 1,
    **writer_options: Any,
) -> Callable[[Any], ParquetWriter]:
    """A value for `config.offline_data(output=..., output_write_episodes=False)` on the old API stack.

    The arguments are those of `record`, which works on both stacks and also fills the `iteration` column.

    Returns:
        A function that each worker calls with its `IOContext`, and that gives it a `ParquetWriter`.

    Example:
        >>> from ray.rllib.algorithms.ppo import PPOConfig
        >>> config = PPOConfig().api_stack(enable_rl_module_and_learner=False, enable_env_runner_and_connector_v2=False)
        >>> config = config.environment("CartPole-v1").env_runners(num_env_runners=0, rollout_fragment_length=50)
        >>> ppo = config.offline_data(output=rlrecord.output_to("runs/ppo"), output_write_episodes=False).build_algo()
        >>> batch = ppo.env_runner.sample()
        >>> ppo.stop()
        >>> len(rlrecord.open("runs/ppo"))
        50
    """
    options = RecordOptions.checked(path, writer_options, phases=phases, columns=columns, one_in=one_in)
    options.try_writer()
    return _output(options, is_from_record=False)


def _output(options: RecordOptions, *, is_from_record: bool) -> Callable[[Any], ParquetWriter]:
    return bound(checkpointed.open_output, options, is_from_record, **{_OPTIONS: options})


def _options_in_output(config: Any) -> RecordOptions:
    """What the config's `output` says, for a call of `record` without a path."""
    output = config.output
    if isinstance(options := getattr(output, _OPTIONS, None), RecordOptions):
        return options
    if output == "dataset":
        output = config.output_config.get("path")
    if not isinstance(output, str | os.PathLike):
        state = "is not set" if output is None else f"is a {type(output).__name__}, which names no path"
        raise ConfigError(f'record was given no path, and config.output {state}. Call record(config, "some/folder").')
    # RLlib's own recorder marks a local path with Ray Data's scheme.
    return RecordOptions(os.fspath(output).removeprefix("local://"))


def _check_apart(config: Any, source: str, options: RecordOptions) -> None:
    for callback in force_list(config.callbacks_on_algorithm_init):
        other_source, path = getattr(callback, _TARGET, (source, None))
        if other_source != source and path == options.path:
            raise ConfigError(
                f"This config records source={other_source!r} to {redact(options.path)} already. Steps and train "
                "batches in one dataset would count each step twice: give each its own folder."
            )


def _warn_of_other_output(config: Any, options: RecordOptions) -> None:
    output = config.output
    if output is not None and not hasattr(output, _OPTIONS) and output != options.path:
        warnings.warn(
            f"config.output ({redact(str(output))}) is replaced by the recording to {redact(options.path)}. "
            "Leave output unset, or leave out the path to record there.",
            RLRecordWarning,
            stacklevel=3,
        )


def _hook_old_stack(config: Any, options: RecordOptions) -> None:
    config.output, config.output_write_episodes = _output(options, is_from_record=True), False
    users_class = getattr(config.callbacks_class, RUNNER_MARK, config.callbacks_class)
    config.callbacks_class = bound(checkpointed.recording_callbacks, options, users_class, **{RUNNER_MARK: users_class})


def _hook_new_stack(config: Any, options: RecordOptions) -> None:
    config.output = None
    for name in ("on_algorithm_init", "on_environment_created", "on_episode_created", "on_sample_end"):
        callback = bound(getattr(checkpointed, name), options, **{_TARGET: ("env_runner", options.path)})
        _put_callback(config, name, callback, RUNNER_MARK)


def _hook_learners(config: Any, options: RecordOptions) -> None:
    if not config.enable_rl_module_and_learner:
        raise ConfigError(
            "source='learner' needs RLlib's new API stack, but this config is on the old one, which has no "
            "learners. Switch stacks, or leave source out to record the env runners."
        )
    if options.one_in != 1 or "train" not in options.phases:
        raise ConfigError(
            f"source='learner' stores whole train batches, which have no episodes and no evaluation; found "
            f"one_in={options.one_in} and phases={options.phases}. Leave both out."
        )
    users_class = vars(config.learner_class).get(LEARNER_MARK, config.learner_class)
    # The class keeps the user's name, which names the Ray actors in logs. It has no code, as it is pickled whole.
    attributes = {"__module__": checkpointed.__name__, LEARNER_MARK: users_class, _OPTIONS: options}
    learner_class = type(users_class.__name__, (checkpointed.RecordingLearner, users_class), attributes)
    ray_compat.set_learner_class(config, learner_class)
    callback = bound(checkpointed.on_learners_built, options, **{_TARGET: ("learner", options.path)})
    _put_callback(config, "on_algorithm_init", callback, LEARNER_MARK)


def _put_callback(config: Any, name: str, callback: Callable[..., None], mark: str) -> None:
    """Add a callback after the user's, in place of any earlier one of ours that has this mark."""
    setattr(callback, mark, None)
    others = [other for other in force_list(getattr(config, f"callbacks_{name}")) if not hasattr(other, mark)]
    setattr(config, f"callbacks_{name}", [*others, callback])
