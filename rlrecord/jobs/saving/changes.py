"""What a transform did to the columns of some trajectories, and what that does to their meaning."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from rlrecord.common.arrays import Array
from rlrecord.errors import ConfigError
from rlrecord.format.columns import Column, merge_column
from rlrecord.format.footer import CHANGED_ACTIONS, Footer
from rlrecord.format.layout import ACTIONS_FOR_ENV
from rlrecord.format.leaves import ENV_OBSERVATION_COLUMNS

END_FLAGS = ("terminateds", "truncateds", "dones")
_TARGETS = ("advantages", "value_targets", "returns_to_go")
#: For each top-level column, those that were made from it or repeat it, and so are untrue once it has changed.
MADE_FROM = {
    "rewards": ("prev_rewards", *_TARGETS),
    **dict.fromkeys(END_FLAGS, ("dones", *_TARGETS)),
    **dict.fromkeys(ENV_OBSERVATION_COLUMNS, tuple(ENV_OBSERVATION_COLUMNS.values())),
    "actions": ("prev_actions", ACTIONS_FOR_ENV, "action_logp", "action_prob", "action_dist_inputs", "advantages"),
    "action_logp": ("action_prob",),
    "action_prob": ("action_logp",),
}
#: For each space that a footer may state, the top-level columns with its values.
COLUMNS_IN_SPACE = {
    "observation_space": tuple(ENV_OBSERVATION_COLUMNS),
    "env_observation_space": tuple(ENV_OBSERVATION_COLUMNS.values()),
    "action_space": ("actions",),
}


@dataclass
class ColumnChanges:
    """What a transform did to some trajectories of one policy in one run. Columns go by name, and keys are top-level.

    Attributes:
        example: One of the trajectories, for messages.
        columns: The columns with new values, each in a type that holds them all.
        given_for: For each of those, a trajectory that it was given for.
        whole: The columns that every step has afterwards.
        unwanted: The names that were given None.
        removed: The columns that go for that reason, or because others take their place.
        stale: For each key that is untrue now, the key whose change made it so.
        env_side: The keys that were replaced by what the env gave or got, in every trajectory.
        extremes: For each column of a space with new values, their least and greatest in each component.
    """

    example: str
    columns: dict[str, Column] = field(default_factory=dict)
    given_for: dict[str, str] = field(default_factory=dict)
    whole: set[str] = field(default_factory=set)
    unwanted: set[str] = field(default_factory=set)
    removed: dict[str, Column] = field(default_factory=dict)
    stale: dict[str, str] = field(default_factory=dict)
    env_side: set[str] = field(default_factory=set)
    extremes: dict[str, tuple[Array, Array]] = field(default_factory=dict)

    @property
    def keys(self) -> set[Any]:
        """The keys that are still there, with a leaf that is new or removed."""
        return {column.path[0] for column in (self.columns | self.removed).values()} - self.unwanted

    def add(self, other: "ColumnChanges") -> None:
        """Take in those of more trajectories. Raises unless they all end up with the same columns."""
        for one, rest in ((self, other), (other, self)):
            if lacking := one.columns.keys() - rest.whole:
                name = min(lacking)
                raise ConfigError(
                    f"The transform gave the column {name!r} for {one.given_for[name]}, but not for {rest.example}, "
                    "which lacks it. Give every trajectory of a policy the same columns, if need be filled with NaN."
                )
            if unwanted := one.unwanted - rest.unwanted:
                raise ConfigError(
                    f"The transform gave None for {min(unwanted)!r} in {one.example}, but not in {rest.example}. None "
                    "leaves a column out, so give it for every trajectory of a policy, or fill the column with NaN."
                )
        for name, column in other.columns.items():
            given_for = self.given_for.setdefault(name, other.given_for[name])
            self.columns[name] = one_column(self.columns.get(name, column), given_for, column, other.given_for[name])
        for name, (low, high) in other.extremes.items():
            own_low, own_high = self.extremes.get(name, (low, high))
            if own_low.shape == low.shape:
                self.extremes[name] = np.minimum(own_low, low), np.maximum(own_high, high)
        self.whole &= other.whole
        self.env_side &= other.env_side
        self.removed |= other.removed
        self.stale |= other.stale

    def left_out(self, footer: Footer) -> set[str]:
        """The columns of a file that its copy lacks."""
        return {name for name, column in footer.columns.items() if name in self.removed or column.path[0] in self.stale}


def one_column(new: Column, new_for: str, other: Column, other_for: str) -> Column:
    """A column for both a transform's values and others. Raises if their rows are of different shapes or kinds."""
    merged = merge_column(new, other, lambda name: True)
    is_ragged = new.is_ragged or other.is_ragged
    if merged is None or (new.shape[1:] != other.shape[1:] if is_ragged else new.shape != other.shape):
        raise ConfigError(
            f"After the transform, a row of {new.name!r} is {_row_text(new)} for {new_for}, but {_row_text(other)} for "
            f"{other_for}. Give it one dtype and shape in every trajectory of a policy."
        )
    return merged


def described_after(
    changes: ColumnChanges, footer: Footer, policy: Mapping[str, Any], transform: str
) -> dict[str, Any]:
    """A file's description of its policy, as far as it is true after the changes of the transform with this name."""
    keys, facts, transforms = changes.keys, dict(policy), dict(policy.get("transforms") or {})

    def check_space(name: str) -> None:
        if name in facts and not _fits(facts[name], changes, COLUMNS_IN_SPACE[name]):
            del facts[name]

    if "rewards" in keys:
        transforms.pop("clipped_rewards", None)
    changed = keys.intersection(ENV_OBSERVATION_COLUMNS)
    if changed and changed <= changes.env_side:
        if "env_observation_space" in facts:
            facts["observation_space"] = facts.pop("env_observation_space")
        transforms |= {"observation_filter": None, "flattened_observations": False}
    elif changed:
        filters = [name for name in [transforms.get("observation_filter")] if name not in (None, "", "NoFilter")]
        if "observation_space" in facts and not filters:
            facts.setdefault("env_observation_space", facts["observation_space"])
        check_space("observation_space")
        transforms["observation_filter"] = ", ".join([*map(str, filters), f"save({transform})"])
        transforms["flattened_observations"] = False
    check_space("env_observation_space")
    if "actions" in keys:
        for name in ("normalized_actions", "clipped_actions", ACTIONS_FOR_ENV, CHANGED_ACTIONS):
            transforms.pop(name, None)
        if "actions" in changes.env_side:
            transforms |= {"normalized_actions": False, "flattened_actions": False}
        else:
            check_space("action_space")
            transforms[CHANGED_ACTIONS] = True
            if not (footer.origin.units_may_be_unknown or footer.origin.batches_are_draws):
                transforms.setdefault("observation_filter", None)  # Unknown units cast no doubt on the observations.
    return facts | {"transforms": transforms} if transforms or "transforms" in facts else facts


def notices_of(changes: ColumnChanges, footer: Footer, after: Mapping[str, Any]) -> Iterator[str]:
    """What to warn of, given a file that was changed and its policy's description afterwards."""
    stale_by_cause: dict[str, list[str]] = {}
    for key, cause in sorted(changes.stale.items()):
        stale_by_cause.setdefault(cause, []).append(repr(key))
    for cause, keys in stale_by_cause.items():
        yield (
            f"The transform changed {cause!r}, so the new dataset leaves out {', '.join(keys)}, which would be untrue. "
            "Return new values for such a column to have it, or None to leave it out without this warning."
        )
    for name, column in changes.columns.items():
        if (old := footer.columns.get(name)) and (old.dtype, column.dtype) == ("float32", "float64"):
            yield (
                f"The transform made {name!r} float64, and it is saved as that, since float32 would round it. To keep "
                "the dtype that it had, return it with .astype('float32')."
            )
    if "rewards" in changes.columns and (n_step := footer.transforms.get("n_step") or 1) > 1:
        yield f"The rewards were recorded with n_step={n_step}, so each new one must be a sum over as many steps too."
    was_stated = footer.transforms.get("normalized_actions") is not None
    has_floats = any(c.path[0] == "actions" and "float" in c.dtype for c in changes.columns.values())
    if was_stated and has_floats and after["transforms"].get(CHANGED_ACTIONS):
        yield (
            "The transform changed 'actions', so the new dataset cannot say whether they are normalised or in the "
            "env's units. Say which when you train on it, with config.offline_data(input_config={'normalized_actions': "
            "True or False})."
        )


def _fits(document: dict[str, Any], changes: ColumnChanges, keys: Collection[str]) -> bool:
    """Whether a space still holds for the columns under these keys. Float actions may be in any units."""
    new = [column for column in changes.columns.values() if column.path[0] in keys]
    if any(column.path[0] in changes.keys.intersection(keys) and column.nesting for column in changes.removed.values()):
        return False
    if not new:
        return True
    from rlrecord.spaces import documents, structure

    leaves = dict(structure.leaves(documents.partial_space_from_json(document)))
    for column in new:
        leaf = leaves.get(column.path[1:])
        if leaf is None or isinstance(leaf, documents.UnknownLeaf) or column.name not in changes.extremes:
            return False
        if leaf.shape != column.shape or (np.dtype(leaf.dtype).kind == "f") != ("float" in column.dtype):
            return False
        if not (column.path[0] == "actions" and structure.is_continuous(leaf)):
            bounds = [np.asarray(bound) for bound in changes.extremes[column.name]]
            in_dtype = [bound.astype(leaf.dtype) for bound in bounds]
            if not (np.allclose(bounds, in_dtype) and all(map(leaf.contains, in_dtype))):
                return False
    return True


def _row_text(column: Column) -> str:
    return column.encoding if column.holds_objects else f"{column.dtype}{list(column.shape) or ''}"
