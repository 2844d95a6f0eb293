"""Whether the steps of one policy fit a learner: its columns, single steps, trajectories, and its spaces."""

import math
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from gymnasium import spaces

from rlrecord.dataset.meanings import steps_without as steps_without
from rlrecord.dataset.scan import Scan
from rlrecord.errors import ConfigError, RLRecordWarning
from rlrecord.format.batch import DEFAULT_POLICY
from rlrecord.format.footer import Footer
from rlrecord.format.layout import ACTIONS_FOR_ENV
from rlrecord.replaying import filtered
from rlrecord.replaying.action_units import units_caveat
from rlrecord.spaces import flattening
from rlrecord.spaces.documents import space_from_json
from rlrecord.spaces.flattening import Flattening
from rlrecord.spaces.forms import ValueForm
from rlrecord.spaces.structure import is_nested, leaves, same_space
from rlrecord.spaces.units import is_scaled


def check_columns(scan: Scan, needed: Mapping[str, str]) -> None:
    """Raise unless every step of a scan of one policy has these top-level columns.

    Args:
        needed: For each column, who needs it, as in `{"rewards": "MARWIL"}`.
    """
    for key, needed_by in needed.items():
        if lacking := steps_without(scan, key):
            keys = dict.fromkeys(str(column.path[0]) for column in scan.written_columns)
            fault = f"lacks it in {lacking} of {scan.rows} steps" if key in keys else f"has only {listed(keys)}"
            raise ConfigError(
                f"Expected the column {key!r}, which {needed_by} needs, but {subject_of(scan)} {fault}. "
                "Record with that column, or replay only the steps that have it."
            )


def check_one_step(scan: Scan, needed_by: str) -> None:
    """Raise if the scan has n-step rewards, which a learner that discounts step by step would count several times.

    `needed_by` names that learner in the message, as in `"CQL with n_step=3"` or `"MARWIL"`.
    """
    n_step = max((int(source.footer.transforms.get("n_step") or 1) for source in scan.sources), default=1)
    if n_step > 1:
        raise ConfigError(
            f"Expected one-step transitions for {needed_by}, but {subject_of(scan)} was recorded with n_step={n_step}, "
            "so each row's reward and new_obs span several steps already. Record with n_step=1, or train an "
            "algorithm that takes the transitions as they are."
        )


def check_in_order(scan: Scan, needed_by: str) -> None:
    """Raise if the scan has train batches, whose neighbouring rows may be unrelated. `needed_by` needs trajectories."""
    if any(source.footer.origin.batches_are_draws for source in scan.sources):
        raise ConfigError(
            f"Expected trajectories, since {needed_by} needs steps in order, but {subject_of(scan)} has train batches "
            "(source='learner'), whose rows do not say which episode they are from. Record the env runners instead."
        )


def stored_form(
    scan: Scan,
    observation_space: Any,
    action_space: Any,
    *,
    evaluates: bool = False,
    actions: str = "actions",
    preprocesses: bool = False,
    refuses_mix: bool = True,
) -> ValueForm:
    """How a scan of one policy holds its values, after checking each file's spaces and shapes against a config's.

    The config's observation space may be the flattened form of the dataset's, and may have other bounds.

    Args:
        evaluates: Whether the trained policy will also act in an env, and so must learn from what that env gives.
        actions: The column that the learner takes for the actions: `actions`, or `ACTIONS_FOR_ENV`.
        preprocesses: Whether the policy has the old API stack's preprocessors, and so can take what they made.
        refuses_mix: False to only warn if the files' observations were filtered in different ways.
    """
    subject = subject_of(scan)
    try:
        name, runs = filtered.common_filter(scan, subject)
    except ConfigError as error:
        if refuses_mix:
            raise
        warnings.warn(str(error), RLRecordWarning, stacklevel=2)
        name, runs = None, []
    is_foreign = name is not None and not (preprocesses and name == filtered.ATARI_PREPROCESSOR)
    if is_foreign and evaluates:
        raise filtered.unfit_for_evaluation(name, subject)
    footers = [source.footer for source in scan.sources]
    # Files that describe themselves alike are judged once.
    distinct = {(repr(f.policy), f.run.get("api_stack"), tuple(f.columns.values())): f for f in footers}
    forms: dict[tuple[Any, ...], ValueForm] = {}
    for footer in distinct.values():
        form = _form_of(footer, observation_space, action_space, actions, subject)
        forms.setdefault((form.flat_observations, form.flat_actions, form.normalized_actions), form)
    if len(forms) > 1:
        raise ConfigError(
            f"Expected all the files of {subject} to hold their values in one form, found "
            f"{' and '.join(map(_describe, forms.values()))}. Replay them apart."
        )
    _check_discrete_actions(scan, action_space)
    if is_foreign:
        warnings.warn(filtered.filter_caveat(name, runs, subject), RLRecordWarning, stacklevel=2)
    if actions != ACTIONS_FOR_ENV and has_env_actions(scan):
        warnings.warn(
            f"In {subject} the policy gave the env {ACTIONS_FOR_ENV!r}, which does not follow from 'actions'. The "
            "learner is given 'actions', for your module or connector to turn into the other as the recorded one did. "
            f"If it does not, write a copy with the dataset's env_actions() as 'actions' and no {ACTIONS_FOR_ENV!r}.",
            RLRecordWarning,
            stacklevel=2,
        )
    (form,) = forms.values()
    return replace(form, observation_filter=name, units_caveat=units_caveat(scan, form, subject))


def has_env_actions(scan: Scan) -> bool:
    """Whether some file has the column `ACTIONS_FOR_ENV`."""
    return any(column.path[0] == ACTIONS_FOR_ENV for column in scan.written_columns)


def _form_of(footer: Footer, observation_space: Any, action_space: Any, actions: str, subject: str) -> ValueForm:
    recorded_observations = space_from_json(footer.policy.get("observation_space"))
    if recorded_observations is not None and not same_space(observation_space, recorded_observations, bounds=False):
        if not flattening.is_flattened(observation_space, recorded_observations):
            raise _other_space("observation", observation_space, recorded_observations, subject)
        observation_space = recorded_observations
    recorded_actions = space_from_json(footer.policy.get("action_space"))
    if recorded_actions is not None and not same_space(action_space, recorded_actions, bounds=True):
        raise _other_space("action", action_space, recorded_actions, subject)

    # The two stacks differ only for a Dict whose keys are out of order.
    in_order = [path for path, _ in leaves(observation_space)] == [path for path, _ in leaves(observation_space, True)]
    is_sorted = in_order or footer.run.get("api_stack") == "new"
    how = flattening.NEW_STACK_OBSERVATIONS if is_sorted else flattening.OLD_STACK_OBSERVATIONS
    is_scalable = any(is_scaled(leaf) for _, leaf in leaves(action_space))
    is_normalized = False if actions == ACTIONS_FOR_ENV else footer.transforms.get("normalized_actions")
    return ValueForm(
        observation_space,
        action_space,
        _flattening(footer, "obs", observation_space, how, subject),
        _flattening(footer, actions, action_space, flattening.OLD_STACK_ACTIONS, subject),
        is_normalized if is_scalable else None,
    )


def _flattening(footer: Footer, key: str, space: Any, how: Flattening, subject: str) -> Flattening | None:
    """How the column `key` is flattened, if it is. The shapes decide, since a dataset may state no transforms."""
    columns = {column.path[1:]: column for column in footer.columns.values() if column.path[0] == key}
    expected = {path: leaf.shape for path, leaf in leaves(space)}
    if not columns or None in expected.values():
        return None
    numeric = {path: column.shape for path, column in columns.items() if not column.holds_objects}
    if columns.keys() == expected.keys() == numeric.keys() and all(_fits(numeric[p], expected[p]) for p in expected):
        return None
    if len(columns) == 1 and numeric == {(): (flattening.flat_size(space, how),)} and (how.one_hot or is_nested(space)):
        return how
    shapes = ", ".join(f"{column.name} as {column.dtype}{list(column.shape)}" for column in columns.values())
    raise ConfigError(
        f"Expected {key!r} to fit the config's space {space}, but {subject} has {shapes}. "
        "Give the config the env or the spaces that the steps came from."
    )


def _fits(shape: Sequence[int], expected: Sequence[int]) -> bool:
    return tuple(shape) == tuple(expected) or math.prod(shape) == math.prod(expected) == 1


def _check_discrete_actions(scan: Scan, space: Any) -> None:
    """Raise if a file that states no action space has an action outside the config's Discrete space."""
    if not isinstance(space, spaces.Discrete):
        return
    for chunk in scan.chunks:
        if "action_space" not in chunk.footer.policy and "actions" in chunk.footer.columns:
            actions = np.ma.compressed(chunk.numpy(["actions"])["actions"])
            outside = actions[(actions < space.start) | (actions >= space.start + space.n) | (actions % 1 != 0)]
            if len(outside):
                raise ConfigError(
                    f"Expected actions in the config's space {space}, but {subject_of(scan)} has the action "
                    f"{outside[0]}. Give the config the env or the spaces that the steps came from."
                )


def _other_space(kind: str, expected: Any, recorded: Any, subject: str) -> ConfigError:
    return ConfigError(
        f"Expected the config's {kind} space {expected}, but {subject} was recorded with {recorded}. Use the env "
        "that was recorded, and keep recordings of different envs apart. In replay, a new config without an env or "
        "spaces takes those of the dataset's first file."
    )


def _describe(form: ValueForm) -> str:
    units = {True: "normalised actions", False: "actions in the env's units", None: "actions in unstated units"}
    observations = "flattened" if form.flat_observations else "unflattened"
    has_units = any(is_scaled(leaf) for _, leaf in leaves(form.action_space))
    actions = ("flattened " if form.flat_actions else "") + (units[form.normalized_actions] if has_units else "actions")
    return f"{observations} observations with {actions}"


def subject_of(scan: Scan) -> str:
    """What a message calls the steps of one policy, or of several that are pooled."""
    if scan.policies in ([], [DEFAULT_POLICY]):
        return scan.name
    return f"the {'policy' if len(scan.policies) == 1 else 'pool'} {listed(scan.policies)} of {scan.name}"


def listed(names: Iterable[Any]) -> str:
    return ", ".join(map(repr, names))
