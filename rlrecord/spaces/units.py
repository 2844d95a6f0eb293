"""Actions in the policy's units and in the env's. Most functions take one leaf's rows, and its space.

With `normalize_actions`, RLlib's default, a policy acts in [-1, 1] for a bounded Box of floats, and counts from 0 for a
bounded Box of integers. All other leaves have the same units on both sides, also a Box with any bound that is infinite.
"""

from typing import Any

import numpy as np
from gymnasium import spaces

from rlrecord.common.arrays import Array
from rlrecord.spaces.structure import is_continuous, leaves


def is_scaled(leaf: Any) -> bool:
    """Whether RLlib's `normalize_actions` applies to this leaf."""
    return isinstance(leaf, spaces.Box) and leaf.is_bounded("both")


def changes_when_normalized(leaf: Any) -> bool:
    """Whether normalising gives this leaf other values. It does not for floats in [-1, 1], nor for ints from 0."""
    if not is_scaled(leaf):
        return False
    return bool(np.any(leaf.low != -1) or np.any(leaf.high != 1)) if is_continuous(leaf) else bool(leaf.low.any())


def to_env_units(rows: Array, leaf: Any) -> Any:
    """What the env was given for normalised actions.

    This is the arithmetic of RLlib's `unsquash_action`, overflow included. Where `high - low` exceeds the dtype, as for
    bounds of plus and minus float32's largest value, the env really gets `high` for every action above -1.
    """
    if not is_scaled(leaf):
        return rows
    if not is_continuous(leaf):
        return leaf.low + rows
    # Halved by a product, because dividing a masked array also masks each result that is not finite.
    return np.clip(leaf.low + (rows + 1.0) * (leaf.high - leaf.low) * 0.5, leaf.low, leaf.high)


def to_normalized(rows: Array, leaf: Any) -> Any:
    """The reverse of `to_env_units`.

    RLlib's `normalize_action` is no true reverse: it leaves integers alone, and gives NaN where `high - low` is 0 or
    infinite.
    """
    if not is_scaled(leaf):
        return rows
    return (rows - leaf.low) / half_range(leaf) - 1 if is_continuous(leaf) else rows - leaf.low


def clip_to_bounds(rows: Array, leaf: Any) -> Any:
    """Clip actions that are in the env's units, as RLlib's `clip_action` does."""
    return np.clip(rows, leaf.low, leaf.high) if isinstance(leaf, spaces.Box) else rows


def clip_as_unsquashed(rows: Array, leaf: Any) -> Any:
    """Clip normalised actions as `to_env_units` does. A Gaussian's actions are recorded before that clipping."""
    return np.clip(rows, -1, 1) if is_scaled(leaf) and is_continuous(leaf) else rows


def clip_normalized_to_bounds(rows: Array, leaf: Any) -> Any:
    """Clip normalised actions as `clip_to_bounds` would clip them in the env's units."""
    if not is_scaled(leaf):
        return clip_to_bounds(rows, leaf)
    return np.clip(rows, -1, 1) if is_continuous(leaf) else np.clip(rows, 0, leaf.high - leaf.low)


def log_density_gain(space: Any) -> float:
    """By how much the log density of an action in a whole space grows when the action is normalised."""
    boxes = [leaf for _, leaf in leaves(space) if is_scaled(leaf) and is_continuous(leaf)]
    return sum(float(np.log(half_range(box)).sum()) for box in boxes)


def half_range(box: Any) -> Array:
    """What one unit of a normalised action is in the env's. A component with one possible value has no scale."""
    return np.where(box.high > box.low, box.high / 2 - box.low / 2, 1).astype(box.dtype)
