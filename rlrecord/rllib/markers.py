"""The one change that rlrecord makes to a class of RLlib's: a wrapper around `AlgorithmConfig.validate`.

`output_to` and `input_from` give *markers*: functions that RLlib's new API stack would never call, and that need
other settings beside them on the old one. An algorithm validates its own copy of the config before it builds
anything, in a Tune trial too, and each of RLlib's configs calls this base method before it checks the rest. So that
is where the wrapper does what `record` and `replay` would have done. It changes no config that has no marker.

`checkpointed` installs the wrapper as it is imported, which unpickling a marker does.
"""

import contextlib
import copy
import functools
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

from ray.rllib.algorithms.algorithm_config import AlgorithmConfig

from rlrecord import ray_compat
from rlrecord.errors import ConfigError
from rlrecord.replaying.source import SOURCE_ATTRIBUTE

#: An attribute of an `output` or `input_` whose config has all that goes with it, so that it is no marker any more.
#: Checkpoints keep this name.
APPLIED = "_rlrecord_is_applied"

is_recording_off = ContextVar("is_recording_off", default=False)


def install() -> None:
    original = AlgorithmConfig.validate

    @functools.wraps(original)
    def validate(config: Any) -> None:
        if not ray_compat.is_frozen(config):
            _apply_markers(config)
        original(config)

    AlgorithmConfig.validate = validate


@contextlib.contextmanager
def without_recording() -> Iterator[None]:
    """Algorithms that are built in this `with` block, also by `from_checkpoint`, record nothing, then or later.

    Their configs lose what `record` put there, and any `output`. The recorded folder is not touched, and may be gone.
    It holds for this thread, and so not for Tune's trials.

    Returns:
        A context manager.

    Example:
        >>> import os
        >>> from ray.rllib.algorithms.algorithm import Algorithm
        >>> from ray.rllib.algorithms.ppo import PPOConfig
        >>> config = PPOConfig().environment("CartPole-v1").env_runners(num_env_runners=0)
        >>> ppo = config.offline_data(output=rlrecord.output_to("runs/ppo")).build_algo()
        >>> checkpoint = ppo.save_to_path(os.path.abspath("checkpoint"))
        >>> ppo.stop()
        >>> with rlrecord.without_recording():
        ...     ppo = Algorithm.from_checkpoint(checkpoint)
        >>> episodes = ppo.env_runner.sample(num_timesteps=10)
        >>> ppo.stop()
        >>> os.listdir("runs/ppo")
        []
    """
    from rlrecord.rllib import checkpointed  # noqa: F401 - It installs the wrapper.

    token = is_recording_off.set(True)
    try:
        yield
    finally:
        is_recording_off.reset(token)


def evaluation_settings(config: Any) -> dict[str, Any]:
    """What evaluation has in place of the config's settings, be that a dict of overrides or a whole config."""
    evaluation = config.evaluation_config
    return vars(evaluation) if isinstance(evaluation, AlgorithmConfig) else evaluation or {}


def _apply_markers(config: Any) -> None:
    # These modules import `checkpointed`, which imports this one.
    from rlrecord.rllib.recording import hooking
    from rlrecord.rllib.replaying import replay

    if config.in_evaluation:
        return  # It is derived from a config that has been through here.
    if hasattr(config.output, SOURCE_ATTRIBUTE) or hooking.options_of(config.input_):
        raise ConfigError("Expected offline_data(output=output_to(...), input_=input_from(...)), found them swapped.")
    change_output = hooking.unhook if is_recording_off.get() else hooking.apply_outputs
    has_output, has_input = is_recording_off.get() or hooking.has_marker(config), replay.has_marker(config)
    if has_output or has_input:
        _unshare(config)
    if has_input:
        replay.apply_inputs(config)
    if has_output:
        change_output(config)


def _unshare(config: Any) -> None:
    """Give a config its own containers. An algorithm's copy may share them with the user's, which must not change."""
    for name, value in vars(config).items():
        if isinstance(value, AlgorithmConfig):
            vars(config)[name] = value.copy(copy_frozen=False)
        elif isinstance(value, dict | list | set):
            vars(config)[name] = copy.copy(value)
