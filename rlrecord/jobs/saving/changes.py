"""What a transform did to the columns of some trajectories."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from rlrecord.common.arrays import Array
from rlrecord.errors import ConfigError
from rlrecord.format.columns import Column, merge_column
from rlrecord.format.footer import Footer
from rlrecord.format.layout import ACTIONS_FOR_ENV
from rlrecord.format.leaves import END_FLAGS, ENV_OBSERVATION_COLUMNS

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


def _row_text(column: Column) -> str:
    return column.encoding if column.holds_objects else f"{column.dtype}{list(column.shape) or ''}"
