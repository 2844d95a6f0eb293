"""Converts stored observations and actions into the form that a learner expects."""

import math
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from rlrecord.common.arrays import Array
from rlrecord.errors import ConfigError, RLRecordWarning
from rlrecord.spaces import units
from rlrecord.spaces.flattening import Flattening, flatten, unflatten
from rlrecord.spaces.structure import cast_to_space, is_nested, map_leaves

OBSERVATION_KEYS = ("obs", "new_obs")
ACTION_KEYS = ("actions", "prev_actions")
#: Under this key a config's `input_config` may say whether actions are normalised. RLlib's own setting,
#: `actions_in_input_normalized`, can say only that they are: its False is also its default.
UNITS_KEY = "normalized_actions"
Clip = Callable[[Array, Any], Any]


@dataclass(frozen=True)
class ValueForm:
    """How one policy's values are laid out, in a dataset or for a learner.

    Attributes:
        observation_space: The space of the observations before any flattening.
        action_space: The space of the actions in the env's own units.
        flat_observations, flat_actions: How each is flattened, or None if it has its space's shape and nesting.
        normalized_actions: Whether bounded Box actions are scaled to [-1, 1]. None for a dataset that does not say.
        observation_filter: What rewrote a dataset's observations for good, if anything did.
        units_caveat: For a dataset that does not state its units, the warning for a config that does not either.
    """

    observation_space: Any
    action_space: Any
    flat_observations: Flattening | None = None
    flat_actions: Flattening | None = None
    normalized_actions: bool | None = None
    observation_filter: str | None = None
    units_caveat: str | None = None


@dataclass(frozen=True)
class Converter:
    """Turns nested columns of `[rows, ...]` from one form into another. It is picklable, and changes no input.

    Attributes:
        assume_normalized: What holds for a dataset that does not say, according to the config.
        clip: One of the clipping functions of `units`, for each leaf of the actions once they have the wanted units.
    """

    stored: ValueForm
    wanted: ValueForm
    assume_normalized: bool = False
    clip: Clip | None = None

    @classmethod
    def for_config(cls, config: Any, stored: ValueForm, clip: Clip | None, **flat: Any) -> "Converter":
        """A converter from the stored form into the action units that a config asks for.

        It warns if the units have to be guessed.

        Args:
            config: An `AlgorithmConfig`, or the dict that a policy of the old API stack has for one.
            flat: The wanted form's `flat_observations` and `flat_actions`, each a `Flattening` or None.
        """
        is_normalized = bool(config["normalize_actions"])
        wanted = ValueForm(stored.observation_space, stored.action_space, **flat, normalized_actions=is_normalized)
        stated = _stated_units(config)
        if stated is None and stored.units_caveat:
            warnings.warn(stored.units_caveat, RLRecordWarning, stacklevel=2)
        return cls(stored, wanted, bool(stated), clip)

    def __call__(self, columns: Mapping[str, Any]) -> dict[str, Any]:
        """Convert the observations, the actions and their densities. All other columns pass through."""
        converted = dict(columns)
        for keys, convert in ((OBSERVATION_KEYS, self.observations), (ACTION_KEYS, self.actions)):
            converted |= {key: convert(columns[key]) for key in keys if key in columns}
        if shift := self._log_density_shift():
            if "action_logp" in columns:
                converted["action_logp"] = columns["action_logp"] + np.float32(shift)
            if "action_prob" in columns:
                converted["action_prob"] = columns["action_prob"] * np.float32(math.exp(shift))
        return converted

    def observations(self, value: Any) -> Any:
        space = self.stored.observation_space
        stored, wanted = self.stored.flat_observations, self.wanted.flat_observations
        if stored is not None and stored == wanted:
            return value.astype(np.float32, copy=False)
        nested = cast_to_space(value, space) if stored is None else unflatten(value, space, stored)
        return nested if wanted is None else flatten(nested, space, wanted)

    def actions(self, value: Any) -> Any:
        space, stored, wanted = self.stored.action_space, self.stored.flat_actions, self.wanted.flat_actions
        nested = cast_to_space(value, space) if stored is None else unflatten(value, space, stored)
        stated = self.stored.normalized_actions
        is_normalized = self.assume_normalized if stated is None else stated
        if is_normalized != bool(self.wanted.normalized_actions):
            nested = map_leaves(units.to_env_units if is_normalized else units.to_normalized, nested, space)
        if self.clip is not None:
            nested = map_leaves(self.clip, nested, space)
        return flatten(nested, space, wanted) if wanted is not None and is_nested(space) else nested

    def _log_density_shift(self) -> float:
        """What to add to `action_logp` when actions are rescaled. It is 0 if the dataset does not state its units."""
        if self.stored.normalized_actions in (None, bool(self.wanted.normalized_actions)):
            return 0.0
        gain = units.log_density_gain(self.stored.action_space)
        return gain if self.wanted.normalized_actions else -gain


def _stated_units(config: Any) -> bool | None:
    """Whether the config says that its input's actions are normalised, or None if it does not say."""
    stated = (config["input_config"] or {}).get(UNITS_KEY)
    if not isinstance(stated, bool | None):
        raise ConfigError(f"input_config[{UNITS_KEY!r}] is {stated!r}; expected True or False.")
    if stated is False and config["actions_in_input_normalized"]:
        raise ConfigError(
            f"Expected one answer to whether the actions are normalised, but input_config[{UNITS_KEY!r}] is False and "
            "actions_in_input_normalized is True. Leave one of them out."
        )
    return True if config["actions_in_input_normalized"] else stated
