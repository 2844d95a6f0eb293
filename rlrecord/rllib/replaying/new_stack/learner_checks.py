"""Tries whether the user's learner connectors give a module the observations that evaluation gives it."""

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium import spaces

from rlrecord.errors import ConfigError, RLRecordWarning
from rlrecord.format.batch import Id
from rlrecord.replaying.policies import SpacePair
from rlrecord.replaying.scenes import StretchReader
from rlrecord.replaying.steps import BatchColumns, rows_at
from rlrecord.rllib.replaying.new_stack import probing
from rlrecord.rllib.replaying.new_stack.connected import ConnectedSteps, EpisodeForm, in_form
from rlrecord.rllib.replaying.new_stack.connecting import example_scenes
from rlrecord.rllib.replaying.new_stack.episodes import LearnerTrial
from rlrecord.rllib.replaying.new_stack.inputs import ModuleInputs, takes_flattened
from rlrecord.rllib.replaying.new_stack.needs import TrainedModule
from rlrecord.rllib.replaying.new_stack.rerun import space_of_agent
from rlrecord.spaces.flattening import NEW_STACK_OBSERVATIONS, flat_size
from rlrecord.spaces.forms import Converter

#: Runs the learner connectors on some stretches' columns, in episodes with these spaces.
Trial = Callable[[list[BatchColumns], SpacePair], LearnerTrial]

#: Two connectors that do the same may round differently.
_TOLERANCE = 1e-5
_EXAMPLES = 4
_REMEDY = (
    "Change observations in an env-to-module connector, which replay runs for training too, and leave them alone in "
    "the learner connectors."
)


def episode_form(connected: ConnectedSteps, module_id: Id, trial: Trial) -> tuple[EpisodeForm, SpacePair]:
    """Which observations the learner connectors must get beside these env-to-module connectors, and in which spaces.

    One that repeats all the work of the env-to-module connectors needs the env's own. One that was written for
    RLlib's online algorithms expects what those connectors leave in an episode.
    """
    rerun, scene = connected.rerun, example_scenes(connected.scenes, module_id)[0]
    stretch, seen = next(pair for pair in zip(scene, rerun(scene), strict=True) if pair[0].module_id == module_id)
    wanted, (env_space, actions) = rows_at(seen.inputs["obs"], slice(stretch.rows)), rerun.spaces_of(stretch.agent)
    forms: dict[EpisodeForm, Any] = {"env": env_space}
    if takes_flattened(rerun.output_space(stretch.agent), env_space):
        forms = {"flat": _flat_space(env_space)}
    forms["left"] = space_of_agent(seen.episode.observation_space, stretch.agent)
    for form, space in forms.items():
        columns = stretch.columns | in_form(form, stretch, seen, rerun)
        made = trial([columns], SpacePair(space, actions))
        # Connectors that leave observations alone have the module's put in after them.
        allowed = [wanted, columns["obs"]] if form == "left" else [wanted]
        if made.error is None and any(probing.are_equal(made.obs, [obs], _TOLERANCE) for obs in allowed):
            return form, SpacePair(space, actions)
    found = "they give others" if made.error is None else f"they raised {made.error}"
    raise ConfigError(
        f"Expected the learner connectors to give the module {module_id!r} the observations that {rerun.subject} "
        f"give it in evaluation, but {found}. {_REMEDY}"
    )


def check_unchanged(
    inputs: ModuleInputs, module_id: Id, module: TrainedModule, converter: Converter, trial: Trial
) -> SpacePair:
    """Speak up if learner connectors change observations that evaluation does not. Returns their episodes' spaces."""
    stored, needs = module.stored, module.needs
    is_flat = converter.wanted.flat_observations is not None
    pair = SpacePair(
        _flat_space(stored.observation_space) if is_flat else stored.observation_space, stored.action_space
    )
    if module_id in inputs.as_stored:
        return pair
    reader = StretchReader(module_id, module.scan, converter, [*needs.read, *needs.optional], [None])
    examples = [stretch.columns for stretch in reader.examples(_EXAMPLES, probing.TRIAL_STEPS)]
    made = trial(examples, pair)
    if made.error is not None:
        raise ConfigError(f"Expected the learner connectors to run on recorded steps, but they raised {made.error}.")
    if not probing.are_equal(made.obs, [columns["obs"] for columns in examples], _TOLERANCE):
        _report_change(module_id, inputs.evaluates, probing.are_equal(made.obs, trial(examples, pair).obs))
    return pair


def _report_change(module_id: Id, evaluates: bool, is_repeatable: bool) -> None:
    change = f"learner connectors change the observations of the module {module_id!r}"
    if not is_repeatable:  # That is augmentation, which evaluation is meant to lack.
        message = f"The {change} at random, so it is trained on other observations than an env runner will give it."
    elif evaluates:
        raise ConfigError(
            f"Expected training to see what evaluation sees, but the {change}, and no env-to-module connector does "
            f"the same. {_REMEDY}"
        )
    else:
        message = f"The {change}, and no env-to-module connector does the same, so whoever uses it must. {_REMEDY}"
    warnings.warn(message, RLRecordWarning, stacklevel=2)


def _flat_space(space: Any) -> Any:
    return spaces.Box(-np.inf, np.inf, (flat_size(space, NEW_STACK_OBSERVATIONS),), np.float32)
