"""Stored observations and actions in the form that a learner expects. Everything here works on whole columns."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from rlrecord.common.arrays import Array

OBSERVATION_KEYS = ("obs", "new_obs")
ACTION_KEYS = ("actions", "prev_actions")


class Flattening(NamedTuple):
    """One of the ways in which RLlib joins the leaves of a value into a vector."""

    one_hot: bool
    #: Whether a Dict's keys come sorted, or in the space's own order.
    sorted_keys: bool


OLD_STACK_OBSERVATIONS = Flattening(one_hot=True, sorted_keys=False)
NEW_STACK_OBSERVATIONS = Flattening(one_hot=True, sorted_keys=True)
OLD_STACK_ACTIONS = Flattening(one_hot=False, sorted_keys=True)


@dataclass(frozen=True)
class ValueForm:
    """How one policy's values are laid out, in a dataset or for a learner.

    Attributes:
        observation_space: Before any flattening.
        action_space: In the env's own units.
        flat_observations, flat_actions: None for values in the space's own shape and nesting.
        normalized_actions: Whether bounded Box actions are scaled to [-1, 1]. None for a dataset that does not say.
    """

    observation_space: Any
    action_space: Any
    flat_observations: Flattening | None = None
    flat_actions: Flattening | None = None
    normalized_actions: bool | None = None


@dataclass(frozen=True)
class Converter:
    """Turns nested columns of `[rows, ...]` from one form into another. It is picklable, and changes no input.

    Attributes:
        assume_normalized: What holds for a dataset that does not say: the config's `actions_in_input_normalized`.
    """

    stored: ValueForm
    wanted: ValueForm
    assume_normalized: bool = False

    def __call__(self, columns: Mapping[str, Any]) -> dict[str, Any]:
        """Columns that hold neither observations nor actions, nor the density of an action, pass through."""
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
        space, stored, wanted = (
            self.stored.observation_space,
            self.stored.flat_observations,
            self.wanted.flat_observations,
        )
        if stored is not None and stored == wanted:
            return value.astype(np.float32, copy=False)
        nested = cast_to_space(value, space) if stored is None else unflatten(value, space, stored)
        return nested if wanted is None else flatten(nested, space, wanted)

    def actions(self, value: Any) -> Any:
        space, stored, wanted = self.stored.action_space, self.stored.flat_actions, self.wanted.flat_actions
        nested = cast_to_space(value, space) if stored is None else unflatten(value, space, stored)
        if self._is_normalized != bool(self.wanted.normalized_actions):
            nested = map_leaves(_to_env_units if self._is_normalized else _normalized, nested, space)
        return flatten(nested, space, wanted) if wanted is not None and is_nested(space) else nested

    @property
    def _is_normalized(self) -> bool:
        return self.assume_normalized if self.stored.normalized_actions is None else self.stored.normalized_actions

    def _log_density_shift(self) -> float:
        """Rescaling an action rescales its density. Where the dataset is silent, the density's units are unknown."""
        if self.stored.normalized_actions in (None, bool(self.wanted.normalized_actions)):
            return 0.0
        boxes = [leaf for _, leaf in leaves(self.stored.action_space) if is_scaled(leaf) and leaf.dtype.kind == "f"]
        shift = sum(float(np.log(_half_range(box)).sum()) for box in boxes)
        return shift if self.wanted.normalized_actions else -shift


def is_nested(space: Any) -> bool:
    return isinstance(space, spaces.Dict | spaces.Tuple)


def is_scaled(space: Any) -> bool:
    """Whether RLlib's `normalize_actions` applies to this leaf."""
    return isinstance(space, spaces.Box) and space.is_bounded("both")


def leaves(space: Any, sorted_keys: bool = False) -> Iterator[tuple[tuple[Any, ...], Any]]:
    """Each space that is neither Dict nor Tuple, with the keys that lead to it."""
    if not is_nested(space):
        yield (), space
        return
    items = list(space.spaces.items() if isinstance(space, spaces.Dict) else enumerate(space.spaces))
    for key, inner in sorted(items, key=lambda item: item[0]) if sorted_keys else items:
        for path, leaf in leaves(inner, sorted_keys):
            yield (key, *path), leaf


def map_leaves(convert: Callable[[Any, Any], Any], value: Any, space: Any) -> Any:
    """`convert(leaf of value, leaf of space)` for each leaf, nested as the space is."""
    return _nest(space, {path: convert(_at(value, path), leaf) for path, leaf in leaves(space)})


def cast_to_space(value: Any, space: Any) -> Any:
    """In the space's nesting, shapes and dtypes. Floats in a space of integers stay so: a filter made them."""

    def convert(rows: Array, leaf: Any) -> Array:
        if leaf.shape is None or leaf.dtype is None:
            return rows
        keeps_floats = isinstance(leaf, spaces.Box) and leaf.dtype.kind != "f" and rows.dtype.kind == "f"
        return rows.astype(np.float32 if keeps_floats else leaf.dtype, copy=False).reshape(len(rows), *leaf.shape)

    return map_leaves(convert, value, space)


def flat_size(space: Any, how: Flattening) -> int:
    return sum(_width(leaf, how) for _, leaf in leaves(space))


def flatten(value: Any, space: Any, how: Flattening) -> Array:
    pieces = []
    for path, leaf in leaves(space, how.sorted_keys):
        rows = _at(value, path)
        rows = rows.reshape(len(rows), math.prod(rows.shape[1:]))
        if how.one_hot and (choices := _choices(leaf)):
            pieces += [rows[:, i, None] == np.arange(start, start + n) for i, (start, n) in enumerate(choices)]
        else:
            pieces.append(rows)
    return np.concatenate(pieces, axis=1, dtype=np.float32, casting="unsafe")


def unflatten(rows: Array, space: Any, how: Flattening) -> Any:
    found, at = {}, 0
    for path, leaf in leaves(space, how.sorted_keys):
        piece = rows[:, at : at + _width(leaf, how)]
        at += piece.shape[1]
        if how.one_hot and (choices := _choices(leaf)):
            starts, sizes = zip(*choices, strict=True)
            blocks = np.split(piece, np.cumsum(sizes)[:-1], axis=1)
            piece = np.stack([block.argmax(axis=1) for block in blocks], axis=1) + starts
        found[path] = piece.astype(leaf.dtype).reshape(len(rows), *leaf.shape)
    return _nest(space, found)


def _choices(leaf: Any) -> list[tuple[int, int]]:
    """The first value and the number of values of each discrete component."""
    if isinstance(leaf, spaces.Discrete):
        return [(int(leaf.start), int(leaf.n))]
    if isinstance(leaf, spaces.MultiDiscrete):
        return list(zip(leaf.start.reshape(-1).tolist(), leaf.nvec.reshape(-1).tolist(), strict=True))
    return []


def _width(leaf: Any, how: Flattening) -> int:
    choices = _choices(leaf) if how.one_hot else []
    return sum(n for _, n in choices) if choices else math.prod(leaf.shape or ())


def _at(value: Any, path: tuple[Any, ...]) -> Any:
    for key in path:
        value = value[key]
    return value


def _nest(space: Any, found: Mapping[tuple[Any, ...], Any], path: tuple[Any, ...] = ()) -> Any:
    if isinstance(space, spaces.Dict):
        return {key: _nest(inner, found, (*path, key)) for key, inner in space.spaces.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(_nest(inner, found, (*path, index)) for index, inner in enumerate(space.spaces))
    return found[path]


def _half_range(box: Any) -> Array:
    # A component with one possible value has no scale.
    return np.where(box.high > box.low, box.high / 2 - box.low / 2, 1).astype(box.dtype)


def _normalized(rows: Array, leaf: Any) -> Any:
    if not is_scaled(leaf):
        return rows
    return (rows - leaf.low) / _half_range(leaf) - 1 if leaf.dtype.kind == "f" else rows - leaf.low


def _to_env_units(rows: Array, leaf: Any) -> Any:
    """What the env was given, as RLlib's `unsquash_action` computes it."""
    if not is_scaled(leaf):
        return rows
    if leaf.dtype.kind != "f":
        return rows + leaf.low
    return np.clip(leaf.low + (rows + 1) * _half_range(leaf), leaf.low, leaf.high)
