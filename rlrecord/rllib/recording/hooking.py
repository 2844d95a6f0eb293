"""Putting the hooks that record into a config, and taking them out again."""

import warnings
from collections.abc import Callable
from typing import Any

from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.utils import force_list

from rlrecord import ray_compat
from rlrecord.errors import ConfigError, RLRecordWarning
from rlrecord.recording.options import RecordOptions
from rlrecord.rllib import checkpointed
from rlrecord.rllib.callbacks_class import extend_callbacks
from rlrecord.rllib.checkpointed import bound
from rlrecord.rllib.markers import APPLIED, evaluation_settings
from rlrecord.rllib.ray_check import check_ray, check_ray_for_runners
from rlrecord.rllib.recording.callbacks import RUNNER_MARK
from rlrecord.rllib.recording.learner import LEARNER_MARK
from rlrecord.storage.files.location import redact

#: Attributes that checkpoints keep. Our `output` holds its options, and our `on_algorithm_init` its source and path.
_OPTIONS, _TARGET = "_rlrecord_options", "_rlrecord_target"
_RUNNER_CALLBACKS = ("on_algorithm_init", "on_environment_created", "on_episode_created", "on_sample_end")
_ON_INIT = "callbacks_on_algorithm_init"


def marker_of(options: RecordOptions) -> Callable[[Any], Any]:
    """The `output` that `output_to` gives. A worker that is built without an algorithm can call it as it is."""
    return bound(checkpointed.open_output, options, False, **{_OPTIONS: options})


def options_of(output: Any) -> RecordOptions | None:
    """The options of an `output` that was made here."""
    return getattr(output, _OPTIONS, None)


def has_marker(config: Any) -> bool:
    return any(map(_marked_options, (config.output, evaluation_settings(config).get("output"))))


def apply_outputs(config: Any) -> None:
    """Record as each `output_to` in a config says: its own, and that of its evaluation."""
    # Where the old stack accepts an output by itself, it also sends it what an offline input gave, as it does to JSON.
    only_env_steps = config.output_write_episodes and config.batch_mode != "complete_episodes"
    if options := _marked_options(config.output):
        check_apart(config, "env_runner", options)
        hook_runners(config, options, only_env_steps=only_env_steps)
        if isinstance(overrides := config.evaluation_config, dict) and "output" in overrides:
            _inherit_callbacks(overrides, config)
            _unhook_callbacks(overrides)
    if options := _marked_options(evaluation_settings(config).get("output")):
        check_apart(config, "env_runner", options)
        _hook_evaluation(config, options, only_env_steps)


def hook_runners(config: Any, options: RecordOptions, *, only_env_steps: bool = True) -> None:
    """Make the env runners record, those for evaluation included, unless they have an `output_to` of their own."""
    # Evaluation starts from a copy of the config, unless it was given a whole config of its own.
    evaluation = config.evaluation_config
    is_apart = isinstance(evaluation, AlgorithmConfig) and not _marked_options(evaluation.output)
    for hooked in (config, evaluation) if is_apart else (config,):
        _hook_output(vars(hooked), config, options, only_env_steps)
        if not config.enable_env_runner_and_connector_v2:
            hook_callbacks_class(hooked, options)
    if isinstance(evaluation, dict) and config.enable_env_runner_and_connector_v2:
        config.evaluation_config = dict(evaluation)
        _hook_callbacks(config.evaluation_config, options)  # Overriding a callback would otherwise drop ours.


def hook_callbacks_class(config: Any, options: RecordOptions) -> None:
    """Put ours around the user's callbacks on the old API stack."""
    unhook_callbacks_class(config)
    attributes = {RUNNER_MARK: config.callbacks_class, _OPTIONS: options}
    extend_callbacks(config, bound(checkpointed.recording_callbacks, options), **attributes)


def unhook_callbacks_class(config: Any) -> RecordOptions | None:
    """Undo `hook_callbacks_class`, and give the options that it had, if it was done."""
    hooked = config.callbacks_class
    if not hasattr(hooked, RUNNER_MARK):
        return None
    config.callbacks_class = getattr(hooked, RUNNER_MARK)
    return options_of(hooked) or options_of(config.output)  # The first release kept them only in the output.


def hook_learners(config: Any, options: RecordOptions) -> None:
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
    if options.render_one_in is not None:
        raise ConfigError(
            "source='learner' stores train batches, and a learner has no env to render. Leave render_one_in out, or "
            "record the env runners too, to another folder."
        )
    check_ray("recording", "learners")
    users_class = vars(config.learner_class).get(LEARNER_MARK, config.learner_class)
    # The class keeps the user's name, which names the Ray actors in logs. It has no code, as it is pickled whole.
    attributes = {"__module__": checkpointed.__name__, LEARNER_MARK: users_class, _OPTIONS: options}
    learner_class = type(users_class.__name__, (checkpointed.RecordingLearner, users_class), attributes)
    ray_compat.set_learner_class(config, learner_class)
    callback = bound(checkpointed.on_learners_built, options, **{_TARGET: ("learner", options.path)})
    _put_callback(vars(config), _ON_INIT, callback, LEARNER_MARK)


def unhook(config: Any) -> None:
    """Take out all that makes a config record, whichever release put it there."""
    unhook_callbacks_class(config)
    if users_class := getattr(ray_compat.users_learner_class(config), LEARNER_MARK, None):
        ray_compat.set_learner_class(config, users_class)
    for settings in (vars(config), evaluation_settings(config)):
        _unhook_callbacks(settings)
        if "output" in settings:
            settings["output"] = None


def check_apart(config: Any, source: str, options: RecordOptions) -> None:
    for callback in force_list(config.callbacks_on_algorithm_init):
        other_source, path = getattr(callback, _TARGET, (source, None))
        if other_source != source and path == options.path:
            raise ConfigError(
                f"This config records source={other_source!r} to {redact(options.path)} already. Steps and train "
                "batches in one dataset would count each step twice: give each its own folder."
            )


def _marked_options(output: Any) -> RecordOptions | None:
    """The options of an `output_to` that has yet to be applied. The first release's `record` wrapped its `output`."""
    return None if hasattr(output, APPLIED) or hasattr(output, "__wrapped__") else options_of(output)


def _hook_evaluation(config: Any, options: RecordOptions, only_env_steps: bool) -> None:
    """Make the evaluation runners record to a place of their own, whether or not the others record."""
    settings = evaluation_settings(config)
    _inherit_callbacks(settings, config)
    _hook_output(settings, config, options, only_env_steps)
    if not (config.evaluation_interval or config.evaluation_num_env_runners):
        warnings.warn(
            f"Nothing is recorded to {redact(options.path)}: only evaluation runners use the output in "
            "evaluation_config, and this config has none. Set evaluation_interval.",
            RLRecordWarning,
            stacklevel=2,
        )
    elif not config.enable_env_runner_and_connector_v2:
        if not hasattr(config.callbacks_class, RUNNER_MARK):
            hook_callbacks_class(config, options)
    elif not any(hasattr(callback, RUNNER_MARK) for callback in force_list(config.callbacks_on_algorithm_init)):
        _put_callback(vars(config), _ON_INIT, bound(checkpointed.on_evaluation_built, options), RUNNER_MARK)


def _hook_output(settings: dict[str, Any], config: Any, options: RecordOptions, only_env_steps: bool) -> None:
    """Change the settings that a runner records by: the callbacks on the new API stack, and `output` on the old."""
    check_ray_for_runners(config)
    if config.enable_env_runner_and_connector_v2:
        settings["output"] = None
        _hook_callbacks(settings, options)
    else:
        output = bound(checkpointed.open_output, options, only_env_steps, **{_OPTIONS: options, APPLIED: True})
        settings.update(output=output, output_write_episodes=False)


def _inherit_callbacks(settings: dict[str, Any], config: Any) -> None:
    """Spell out the callbacks that evaluation would inherit, so that they can differ from the config's."""
    for name in _RUNNER_CALLBACKS:
        settings.setdefault(f"callbacks_{name}", getattr(config, f"callbacks_{name}"))


def _hook_callbacks(settings: dict[str, Any], options: RecordOptions) -> None:
    for name in _RUNNER_CALLBACKS:
        if f"callbacks_{name}" in settings:
            callback = bound(getattr(checkpointed, name), options, **{_TARGET: ("env_runner", options.path)})
            _put_callback(settings, f"callbacks_{name}", callback, RUNNER_MARK)


def _unhook_callbacks(settings: dict[str, Any]) -> None:
    for key in settings.keys() & {f"callbacks_{name}" for name in _RUNNER_CALLBACKS}:
        settings[key] = _without(_without(settings[key], RUNNER_MARK), LEARNER_MARK) or None


def _put_callback(settings: dict[str, Any], key: str, callback: Callable[..., None], mark: str) -> None:
    """Add a callback after the user's, in place of any earlier one of ours that has this mark."""
    setattr(callback, mark, None)
    settings[key] = [*_without(settings[key], mark), callback]


def _without(callbacks: Any, mark: str) -> list[Callable[..., None]]:
    return [callback for callback in force_list(callbacks) if not hasattr(callback, mark)]
