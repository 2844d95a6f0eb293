"""What a dataset says about its policies, and whether that fits a config. Both API stacks ask here."""

import math
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from rlrecord.common.arrays import Array
from rlrecord.dataset.chunk import Chunk
from rlrecord.dataset.scan import Scan
from rlrecord.errors import ConfigError, RLRecordWarning
from rlrecord.format.batch import DEFAULT_POLICY, Id
from rlrecord.format.footer import Footer
from rlrecord.spaces.documents import space_from_json
from rlrecord.spaces.forms import (
    NEW_STACK_OBSERVATIONS,
    OLD_STACK_ACTIONS,
    OLD_STACK_OBSERVATIONS,
    Flattening,
    ValueForm,
    flat_size,
    is_nested,
    is_scaled,
    leaves,
)


def match_policies(scan: Scan, wanted: Iterable[Id]) -> dict[Id, Scan]:
    """The rows for each of a config's policies. A single-agent config takes a dataset's only policy, by any name."""
    wanted, found = list(wanted), scan.policies
    if not found:
        raise ConfigError(f"Expected steps to replay, found none in {scan.name}. Check the dataset's filters.")
    if wanted == [DEFAULT_POLICY] and len(found) == 1:
        return {DEFAULT_POLICY: scan}
    missing = [policy_id for policy_id in wanted if str(policy_id) not in map(str, found)]
    if missing:
        remedy = (
            "Choose one with rlrecord.open(path).filter(policy_id=...), or name them in config.multi_agent()"
            if wanted == [DEFAULT_POLICY]
            else "Use the dataset's names, or leave the others out of config.multi_agent(policies_to_train=...)"
        )
        raise ConfigError(
            f"Expected steps of the policy {_listed(missing)}, but {scan.name} has only {_listed(found)}. {remedy}."
        )
    return {policy_id: scan.narrow(policies=[policy_id]) for policy_id in wanted}


def unmasked(scan: Scan) -> Scan:
    """Without the rows that a `loss_mask` excludes, such as the one that PPO's learner makes up after a fragment."""
    return scan.narrow(row_filter=_is_trained_on) if "loss_mask" in scan.names else scan


def _is_trained_on(chunk: Chunk) -> Array:
    mask = chunk.numpy(["loss_mask"]).get("loss_mask")
    return np.ones(chunk.rows, bool) if mask is None else np.ma.filled(mask, True).astype(bool)


def dataset_spaces(scan: Scan) -> tuple[Any, Any]:
    """The observation and action space of a scan of one policy. Each is None if no file states it."""
    observation_space, action_space = (
        next(
            (space for footer in _footers(scan) if (space := space_from_json(footer.policy.get(key))) is not None), None
        )
        for key in ("observation_space", "action_space")
    )
    return observation_space, action_space


def require_spaces(scan: Scan) -> tuple[Any, Any]:
    """`dataset_spaces` for a config that has neither an env nor spaces."""
    found = dataset_spaces(scan)
    if any(space is None for space in found):
        raise ConfigError(
            f"Expected an env or spaces in the config, since {_subject(scan)} does not state its spaces; found "
            "neither. Call config.environment(env) or config.environment(observation_space=..., action_space=...)."
        )
    return found


def check_columns(scan: Scan, needed: Mapping[str, str]) -> None:
    """Every step of a scan of one policy must have these top-level columns.

    Args:
        needed: For each column who needs it, as in `{"rewards": "MARWIL"}`.
    """
    for key, user in needed.items():
        lacking = steps_without(scan, key)
        if lacking:
            names = dict.fromkeys(str(c.path[0]) for footer in _footers(scan) for c in footer.columns.values())
            found = f"has only {_listed(names)}" if key not in names else f"lacks it in {lacking} of {scan.rows} steps"
            raise ConfigError(
                f"Expected the column {key!r}, which {user} needs, but {_subject(scan)} {found}. "
                "Record with that column, or replay only the steps that have it."
            )


def steps_without(scan: Scan, key: str) -> int:
    """How many steps were written without a top-level column, judged by footers."""
    lacking = 0
    for chunk in scan.chunks:
        has = [any(leaf.path[0] == key for leaf in layout.leaves) for layout in chunk.footer.layouts]
        if not all(has[entry.layout] for entry in chunk.entries):
            entries, mask = chunk.footer.row_groups[chunk.group], chunk.mask
            without = np.repeat([not has[entry.layout] for entry in entries], [entry.rows for entry in entries])
            lacking += int((without if mask is None else without & mask).sum())
    return lacking


def recorded_n_step(scan: Scan) -> int:
    """Over how many steps, at most, the recording folded `rewards`, `new_obs` and `terminateds`."""
    return max((int(_transforms(footer).get("n_step") or 1) for footer in _footers(scan)), default=1)


def check_one_step(scan: Scan, user: str) -> None:
    """For a learner that discounts rewards step by step, which `user` names: `"CQL with n_step=3"`, `"MARWIL"`."""
    n_step = recorded_n_step(scan)
    if n_step > 1:
        raise ConfigError(
            f"Expected one-step transitions for {user}, but {_subject(scan)} was recorded with n_step={n_step}, "
            "so each row's reward and new_obs span several steps already. Record with n_step=1, or train an "
            "algorithm that takes the transitions as they are."
        )


def check_in_order(scan: Scan, user: str) -> None:
    """For a learner that follows trajectories. Neighbours in a train batch may be unrelated draws from a buffer."""
    if any(footer.origin.batches_are_draws for footer in _footers(scan)):
        raise ConfigError(
            f"Expected trajectories, since {user} needs steps in order, but {_subject(scan)} has train batches "
            "(source='learner'), whose rows do not say which episode they are from. Record the env runners instead."
        )


def stored_form(scan: Scan, observation_space: Any, action_space: Any) -> ValueForm:
    """How a scan of one policy holds its values, after checking each file's spaces and shapes against a config's.

    The config's observation space may be the flattened form of the dataset's, and may have other bounds.
    """
    forms: dict[tuple[Any, ...], ValueForm] = {}
    seen = set()
    for footer in _footers(scan):
        key = (repr(footer.policy), footer.run.get("api_stack"), tuple(footer.columns.values()))
        if key not in seen:
            seen.add(key)
            form = _form_of(footer, observation_space, action_space, _subject(scan))
            forms.setdefault((form.flat_observations, form.flat_actions, form.normalized_actions), form)
    if len(forms) > 1:
        raise ConfigError(
            f"Expected all the files of {_subject(scan)} to hold their values in one form, found "
            f"{' and '.join(map(_describe, forms.values()))}. Replay them apart."
        )
    _check_discrete_actions(scan, action_space)
    if names := {name for footer in _footers(scan) if (name := _transforms(footer).get("observation_filter"))} - {
        "NoFilter"
    }:
        warnings.warn(
            f"The observations of {_subject(scan)} went through {_listed(sorted(names))} before they were recorded. "
            "A policy trained on them expects observations filtered in the same way.",
            RLRecordWarning,
            stacklevel=2,
        )
    return next(iter(forms.values()))


def _form_of(footer: Footer, observation_space: Any, action_space: Any, subject: str) -> ValueForm:
    own_observations = space_from_json(footer.policy.get("observation_space"))
    if own_observations is not None and not same_space(observation_space, own_observations, bounds=False):
        if not is_flattened(observation_space, own_observations):
            raise _other_space("observation", observation_space, own_observations, subject)
        observation_space = own_observations
    own_actions = space_from_json(footer.policy.get("action_space"))
    if own_actions is not None and not same_space(action_space, own_actions, bounds=True):
        raise _other_space("action", action_space, own_actions, subject)

    # The two stacks differ only for a Dict whose keys are out of order.
    in_order = [path for path, _ in leaves(observation_space)] == [path for path, _ in leaves(observation_space, True)]
    how = NEW_STACK_OBSERVATIONS if in_order or footer.run.get("api_stack") == "new" else OLD_STACK_OBSERVATIONS
    is_scalable = any(is_scaled(leaf) for _, leaf in leaves(action_space))
    return ValueForm(
        observation_space,
        action_space,
        _flattening(footer, "obs", observation_space, how, subject),
        _flattening(footer, "actions", action_space, OLD_STACK_ACTIONS, subject),
        _transforms(footer).get("normalized_actions") if is_scalable else None,
    )


def is_flattened(flat: Any, space: Any) -> bool:
    """Whether `flat` is the vector that RLlib makes of observations of `space`."""
    return isinstance(flat, spaces.Box) and flat.shape == (flat_size(space, NEW_STACK_OBSERVATIONS),)


def _flattening(footer: Footer, key: str, space: Any, how: Flattening, subject: str) -> Flattening | None:
    """The shapes decide, so that a dataset which states no transforms is understood too."""
    found = {column.path[1:]: column for column in footer.columns.values() if column.path[0] == key}
    expected = {path: leaf.shape for path, leaf in leaves(space)}
    if not found or None in expected.values():
        return None
    numbers = {path: column.shape for path, column in found.items() if column.dtype != "object"}
    if found.keys() == expected.keys() == numbers.keys() and all(_fits(numbers[p], expected[p]) for p in expected):
        return None
    if len(found) == 1 and numbers == {(): (flat_size(space, how),)} and (how.one_hot or is_nested(space)):
        return how
    shapes = ", ".join(f"{column.name} as {column.dtype}{list(column.shape)}" for column in found.values())
    raise ConfigError(
        f"Expected {key!r} to fit the config's space {space}, but {subject} has {shapes}. "
        "Give the config the env or the spaces that the steps came from."
    )


def _fits(shape: Sequence[int], expected: Sequence[int]) -> bool:
    return tuple(shape) == tuple(expected) or math.prod(shape) == math.prod(expected) == 1


def same_space(a: Any, b: Any, *, bounds: bool) -> bool:
    ours, theirs = dict(leaves(a)), dict(leaves(b))

    def same(x: Any, y: Any) -> bool:
        if isinstance(x, spaces.Box) and isinstance(y, spaces.Box):
            if x.shape != y.shape or (x.dtype.kind == "f") != (y.dtype.kind == "f"):
                return False
            return not bounds or bool(np.allclose(x.low, y.low) and np.allclose(x.high, y.high))
        if isinstance(x, spaces.Discrete) and isinstance(y, spaces.Discrete):
            return bool(x.n == y.n and x.start == y.start)
        return bool(x == y)

    return ours.keys() == theirs.keys() and all(same(ours[path], theirs[path]) for path in ours)


def _check_discrete_actions(scan: Scan, space: Any) -> None:
    """A file that states no action space is judged by its actions."""
    if not isinstance(space, spaces.Discrete):
        return
    for chunk in scan.chunks:
        if "action_space" not in chunk.footer.policy and "actions" in chunk.footer.columns:
            actions = np.ma.compressed(chunk.numpy(["actions"])["actions"])
            outside = actions[(actions < space.start) | (actions >= space.start + space.n) | (actions % 1 != 0)]
            if len(outside):
                raise ConfigError(
                    f"Expected actions in the config's space {space}, but {_subject(scan)} has the action "
                    f"{outside[0]}. Give the config the env or the spaces that the steps came from."
                )


def _other_space(kind: str, expected: Any, found: Any, subject: str) -> ConfigError:
    return ConfigError(
        f"Expected the config's {kind} space {expected}, but {subject} was recorded with {found}. Use the env "
        "that was recorded, or give replay a new config without an env or spaces, which takes those of the dataset's "
        "first file. Replay recordings of different envs apart."
    )


def _describe(form: ValueForm) -> str:
    units = {True: "normalised actions", False: "actions in the env's units", None: "actions in unstated units"}
    observations = "flattened" if form.flat_observations else "unflattened"
    return (
        f"{observations} observations with {'flattened ' if form.flat_actions else ''}{units[form.normalized_actions]}"
    )


def _footers(scan: Scan) -> list[Footer]:
    return [source.footer for source in scan.sources]


def _transforms(footer: Footer) -> Mapping[str, Any]:
    return footer.policy.get("transforms") or {}


def _subject(scan: Scan) -> str:
    return scan.name if scan.policies in ([], [DEFAULT_POLICY]) else f"the policy {scan.policies[0]!r} of {scan.name}"


def _listed(names: Iterable[Any]) -> str:
    return ", ".join(map(repr, names))
