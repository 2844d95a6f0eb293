"""The RLlib callbacks that `record` adds to a config, each bound to its options. `checkpointed` pins their names."""

from collections.abc import Callable
from typing import Any

from ray.rllib.utils import force_list

from rlrecord.common.hooks import before
from rlrecord.errors import ConfigError
from rlrecord.recording.options import RecordOptions
from rlrecord.rllib.recording.driver import LearnerDriver, RunnerDriver
from rlrecord.rllib.recording.new_stack import NewStackRecorder
from rlrecord.rllib.recording.placement import warn_if_scattered
from rlrecord.rllib.recording.recorder import recorder_of

#: An attribute of the callbacks that record env runners, by which a second `record` replaces the first. On the old
#: API stack it holds the user's own callbacks class. Checkpoints keep this name.
RUNNER_MARK = "_rlrecord_wraps"


def on_algorithm_init(options: RecordOptions, *, algorithm: Any, **_: Any) -> None:
    check_hooked(algorithm.config, "on_environment_created", "on_episode_created", "on_sample_end")
    warn_if_scattered(options, algorithm.config)
    RunnerDriver(algorithm, options)


def on_environment_created(options: RecordOptions, *, env_runner: Any, **_: Any) -> None:
    check_hooked(env_runner.config, "on_algorithm_init")
    new_stack_recorder(env_runner, options).listen()


def on_episode_created(options: RecordOptions, *, env_runner: Any, episode: Any, env_index: int, **_: Any) -> None:
    new_stack_recorder(env_runner, options).begin(episode, env_index)


def on_sample_end(options: RecordOptions, *, env_runner: Any, samples: list[Any], **_: Any) -> None:
    new_stack_recorder(env_runner, options).record(samples)


def on_evaluation_built(options: RecordOptions, *, algorithm: Any, **_: Any) -> None:
    """The `on_algorithm_init` of a config that has an `output_to` only in its `evaluation_config`."""
    RunnerDriver(algorithm, options)


def on_learners_built(options: RecordOptions, *, algorithm: Any, **_: Any) -> None:
    """The `on_algorithm_init` of a config that records its learners."""
    LearnerDriver(algorithm, options)


def recording_callbacks(options: RecordOptions, users_class: Callable[[], Any]) -> Any:
    """The user's callbacks of the old API stack, which also start the driver."""
    callbacks = users_class()
    before(callbacks, "on_algorithm_init", lambda *, algorithm, **_: RunnerDriver(algorithm, options))
    return callbacks


def new_stack_recorder(runner: Any, options: RecordOptions) -> NewStackRecorder:
    """The runner's recorder, which the first callback attaches."""
    return recorder_of(runner) or NewStackRecorder(runner, options)


def check_hooked(config: Any, *names: str) -> None:
    """Raise if a later `config.callbacks(...)` replaced ours, which would lose the iteration and runners' errors."""
    for name in names:
        if not any(hasattr(callback, RUNNER_MARK) for callback in force_list(getattr(config, f"callbacks_{name}"))):
            raise ConfigError(f"The callback {name} was replaced after rlrecord.record(config). Call that last.")
