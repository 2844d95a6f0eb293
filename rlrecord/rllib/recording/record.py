"""`record` and `output_to`: what makes an algorithm's config record, on either API stack."""

import os
import warnings
from collections.abc import Callable, Collection
from typing import Any, TypeVar

from ray.rllib.algorithms.algorithm_config import AlgorithmConfig

from rlrecord import ray_compat
from rlrecord.errors import ConfigError, RLRecordWarning
from rlrecord.format.batch import PHASES
from rlrecord.recording.options import RecordOptions
from rlrecord.rllib.ray_check import check_ray
from rlrecord.rllib.recording import hooking
from rlrecord.rllib.recording.writer import ParquetWriter
from rlrecord.storage.destination import warn_if_temporary
from rlrecord.storage.files.location import PathLike, redact

_Config = TypeVar("_Config")


def record(
    config: _Config,
    path: PathLike | None = None,
    *,
    source: str = "env_runner",
    phases: str | Collection[str] | None = None,
    columns: str | Collection[str] | None = None,
    one_in: int | None = None,
    render_one_in: int | None = None,
    render_size: int | None = None,
    **writer_options: Any,
) -> _Config:
    """Make the algorithms built from `config` record. Call this last, before building.

    Args:
        config: An `AlgorithmConfig` of either API stack, single- or multi-agent.
        path: A folder, an fsspec URL, or `"logdir"` for the algorithm's own folder, which under Tune is the trial's
            lasting one. Without it, the config's `output` is taken over, with its options if it is an `output_to`.
        source: `"env_runner"` for each step of the envs, or `"learner"` for each train batch.
        phases: `"train"`, `"eval"`, or by default both.
        columns: Store only these, besides the few that identify a step and end a trajectory. A name may be a leaf,
            such as `obs.camera`, or a key of the infos. `new_obs` has the same leaves as `obs`.
        one_in: Store one whole episode in this many, on each runner. By default all are stored.
        render_one_in: Keep the env's rendered frames for one in this many of the stored episodes, on each runner. The
            env needs `render_mode="rgb_array"`. By default nothing is rendered.
        render_size: Scale frames down until their longer side has at most this many pixels.
        **writer_options: As for `Writer`, such as `storage_options`, `metadata`, and `run` to name the run.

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
    check_ray()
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
        render_one_in=base.render_one_in if render_one_in is None else render_one_in,
        render_size=base.render_size if render_size is None else render_size,
    )
    hooking.check_apart(config, source, options)
    options.try_writer()
    if path is not None or not hooking.options_of(config.output):  # `output_to` has looked at its own.
        warn_if_temporary(options.path)
    if source == "learner":
        hooking.hook_learners(config, options)
        if path is None:
            config.output = None
        return config
    if path is not None:
        _warn_of_other_output(config, options)
    hooking.hook_runners(config, options)
    return config


def output_to(
    path: PathLike,
    *,
    phases: str | Collection[str] = PHASES,
    columns: str | Collection[str] | None = None,
    one_in: int = 1,
    render_one_in: int | None = None,
    render_size: int | None = None,
    **writer_options: Any,
) -> Callable[[Any], ParquetWriter]:
    """A value for `config.offline_data(output=...)`. It does what `record` does, as each algorithm is built.

    It needs no other setting, on either API stack. The arguments are those of `record`.

    Returns:
        A function, which on the old API stack also gives a `ParquetWriter` for a worker's `IOContext`.

    Example:
        >>> from ray.rllib.algorithms.ppo import PPOConfig
        >>> config = PPOConfig().environment("CartPole-v1").env_runners(num_env_runners=0)
        >>> config = config.training(train_batch_size=128, num_epochs=1)
        >>> ppo = config.offline_data(output=rlrecord.output_to("runs/ppo")).build_algo()
        >>> result = ppo.train()
        >>> ppo.stop()
        >>> len(rlrecord.open("runs/ppo"))
        128
    """
    check_ray()
    options = RecordOptions.checked(
        path,
        writer_options,
        phases=phases,
        columns=columns,
        one_in=one_in,
        render_one_in=render_one_in,
        render_size=render_size,
    )
    options.try_writer()
    warn_if_temporary(options.path)
    return hooking.marker_of(options)


def _options_in_output(config: Any) -> RecordOptions:
    """What the config's `output` says, for a call of `record` without a path."""
    output = config.output
    if options := hooking.options_of(output):
        return options
    if output == "dataset":
        output = config.output_config.get("path")
    if not isinstance(output, str | os.PathLike):
        state = "is not set" if output is None else f"is a {type(output).__name__}, which names no path"
        raise ConfigError(f'record was given no path, and config.output {state}. Call record(config, "some/folder").')
    # RLlib's own recorder marks a local path with Ray Data's scheme.
    return RecordOptions(os.fspath(output).removeprefix("local://"))


def _warn_of_other_output(config: Any, options: RecordOptions) -> None:
    output = config.output
    if output is not None and not hooking.options_of(output) and output != options.path:
        warnings.warn(
            f"config.output ({redact(str(output))}) is replaced by the recording to {redact(options.path)}. "
            "Leave output unset, or leave out the path to record there.",
            RLRecordWarning,
            stacklevel=3,
        )
