"""`record`: one call that makes an algorithm's config record, on either API stack."""

import functools
import os
import warnings
from collections.abc import Callable, Collection
from typing import Any, TypeVar

from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.utils import force_list

from rlrecord.common.hooks import around
from rlrecord.errors import ConfigError, RLRecordWarning
from rlrecord.recording.options import TARGET, RecordOptions
from rlrecord.rllib.recording.driver import Driver
from rlrecord.rllib.recording.new_stack import RunnerRecorder
from rlrecord.rllib.recording.recorder import Recorder, warn_if_scattered
from rlrecord.rllib.recording.writer import make_output, options_of
from rlrecord.storage.files.location import PathLike, redact

_Config = TypeVar("_Config")

#: Marks our callbacks, so that a second `record` replaces the first. A wrapped class keeps the user's under it.
_MARK = "_rlrecord_wraps"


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
    """Make the algorithms built from `config` record, and return it. Call this last, before building.

    Args:
        config: An `AlgorithmConfig` of either API stack, single- or multi-agent. It is changed in place.
        path: A folder, an fsspec URL, or `"logdir"` for the run's own folder. Without it, the config's
            `output` is taken over, with its options if it is an `output_to`.
        source: `"env_runner"` for each step of the envs, or `"learner"` for each train batch.
        phases: `"train"`, `"eval"`, or by default both.
        columns: Store only these, besides the few that identify a step and end a trajectory.
        one_in: Store one whole episode in this many, on each runner. By default all are stored.
        **writer_options: As for `Writer`, such as `storage_options` and `metadata`.
    """
    if not isinstance(config, AlgorithmConfig):
        raise ConfigError(f"Expected an AlgorithmConfig such as PPOConfig(), found {type(config).__name__}.")
    if getattr(config, "_is_frozen", False):
        raise ConfigError("This config is frozen, as a built algorithm's is. Call record before building.")
    if source not in ("env_runner", "learner"):
        raise ConfigError(f"source is {source!r}; expected 'env_runner' or 'learner'.")
    base = RecordOptions("") if path is not None else _taken_over(config)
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
        from rlrecord.rllib.recording.learner import record_learners

        record_learners(config, options)
        if path is None:
            config.output = None
        return config
    if path is not None:
        _warn_of_other_output(config, options)
    # Evaluation starts from a copy of the config, unless it was given a whole config of its own.
    for own in (config, config.evaluation_config):
        if isinstance(own, AlgorithmConfig):
            (_hook_new_stack if config.enable_env_runner_and_connector_v2 else _hook_old_stack)(own, options)
    return config


def _taken_over(config: Any) -> RecordOptions:
    output = config.output
    if options := options_of(output):
        return options
    if output == "dataset":
        output = config.output_config.get("path")
    if not isinstance(output, str | os.PathLike):
        found = "is not set" if output is None else f"is a {type(output).__name__}, which names no path"
        raise ConfigError(f'record was given no path, and config.output {found}. Call record(config, "some/folder").')
    # RLlib's own recorder marks a local path with Ray Data's scheme.
    return RecordOptions(os.fspath(output).removeprefix("local://"))


def _check_apart(config: Any, source: str, options: RecordOptions) -> None:
    for callback in force_list(config.callbacks_on_algorithm_init):
        other_source, path = getattr(callback, TARGET, (source, None))
        if other_source != source and path == options.path:
            raise ConfigError(
                f"This config records source={other_source!r} to {redact(options.path)} already. Steps and train "
                "batches in one dataset would count each step twice: give each its own folder."
            )


def _check_hooked(config: Any, *names: str) -> None:
    """A later `config.callbacks(...)` replaces ours, and with it the iteration and the runners' errors."""
    for name in names:
        if not any(hasattr(own, _MARK) for own in force_list(getattr(config, f"callbacks_{name}"))):
            raise ConfigError(f"The callback {name} was replaced after rlrecord.record(config). Call that last.")


def _warn_of_other_output(config: Any, options: RecordOptions) -> None:
    output = config.output
    if output is not None and not options_of(output) and output != options.path:
        warnings.warn(
            f"config.output ({redact(str(output))}) is replaced by the recording to {redact(options.path)}. "
            "Leave output unset, or leave out the path to record there.",
            RLRecordWarning,
            stacklevel=3,
        )


def _hook_old_stack(config: Any, options: RecordOptions) -> None:
    output = make_output(options, only_env_steps=True)

    @functools.wraps(output)
    def checked_output(ioctx: Any) -> Any:
        worker = getattr(ioctx, "worker", None)
        if worker is not None and not worker.config.in_evaluation:
            _check_hooked(worker.config, "class")
        return output(ioctx)

    config.output, config.output_write_episodes = checked_output, False
    users = getattr(config.callbacks_class, _MARK, config.callbacks_class)

    def on_algorithm_init(original: Callable[..., None], /, **kwargs: Any) -> None:
        Driver(kwargs["algorithm"], options)
        original(**kwargs)

    # The old stack takes a single class, or a function that stands for one.
    def make_callbacks() -> Any:
        callbacks = users()
        around(callbacks, "on_algorithm_init", on_algorithm_init)
        return callbacks

    setattr(make_callbacks, _MARK, users)
    config.callbacks_class = make_callbacks


def _hook_new_stack(config: Any, options: RecordOptions) -> None:
    config.output = None

    def on_algorithm_init(*, algorithm: Any, **_: Any) -> None:
        _check_hooked(algorithm.config, "on_environment_created", "on_episode_created", "on_sample_end")
        warn_if_scattered(options, algorithm.config)
        Driver(algorithm, options)

    def on_environment_created(*, env_runner: Any, **_: Any) -> None:
        _check_hooked(env_runner.config, "on_algorithm_init")
        _recorder(env_runner, options).listen()

    def on_episode_created(*, env_runner: Any, episode: Any, env_index: int, **_: Any) -> None:
        _recorder(env_runner, options).begin(episode, env_index)

    def on_sample_end(*, env_runner: Any, samples: list[Any], **_: Any) -> None:
        _recorder(env_runner, options).record(samples)

    setattr(on_algorithm_init, TARGET, ("env_runner", options.path))
    for callback in (on_algorithm_init, on_environment_created, on_episode_created, on_sample_end):
        setattr(callback, _MARK, None)
        setting = f"callbacks_{callback.__name__}"
        users = [own for own in force_list(getattr(config, setting)) if not hasattr(own, _MARK)]
        setattr(config, setting, [*users, callback])


def _recorder(runner: Any, options: RecordOptions) -> RunnerRecorder:
    recorder = Recorder.of(runner)
    return recorder if isinstance(recorder, RunnerRecorder) else RunnerRecorder(runner, options)
