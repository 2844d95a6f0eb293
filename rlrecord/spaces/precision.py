"""Which spaces' values RLlib's casts to float32 keep, and casting values back without changing any."""

from typing import Any

import numpy as np
from gymnasium import spaces

from rlrecord.spaces.flattening import NEW_STACK_OBSERVATIONS, Flattening, discrete_choices
from rlrecord.spaces.structure import leaves, map_leaves

#: Up to here, float32 has every whole number.
_LARGEST_EXACT_INT = 2**24
#: The shapes of Atari's screen and memory.
_ATARI_SHAPES = ((210, 160, 3), (128,))


def survives_flattening(space: Any, how: Flattening) -> bool:
    """Whether `unflatten` restores every value of a space from the vector that RLlib makes of it."""

    def survives(leaf: Any) -> bool:
        if choices := discrete_choices(leaf):
            # The new API stack's one-hot blocks ignore where a choice starts.
            return how != NEW_STACK_OBSERVATIONS or not any(start for start, _ in choices)
        if not isinstance(leaf, spaces.Box):
            return isinstance(leaf, spaces.MultiBinary)
        if np.can_cast(leaf.dtype, np.float32):
            return True
        is_small = (leaf.low >= -_LARGEST_EXACT_INT).all() and (leaf.high <= _LARGEST_EXACT_INT).all()
        return bool(leaf.dtype.kind != "f" and is_small)

    return all(survives(leaf) for _, leaf in leaves(space))


def has_doubles(space: Any) -> bool:
    """Whether a space has float64 values, which the old API stack rounds even if it has no preprocessor."""
    return any(getattr(leaf, "dtype", None) == np.float64 for _, leaf in leaves(space))


def is_taken_for_atari(space: Any) -> bool:
    """Whether a space has a Box that the old API stack's preprocessors rescale, which they tell by its shape alone."""
    return any(isinstance(leaf, spaces.Box) and leaf.shape in _ATARI_SHAPES for _, leaf in leaves(space))


def in_dtypes_of(space: Any, rows: Any, *, may_round: bool = False) -> Any:
    """Rows in the nesting, shapes and dtypes of a space. What does not fit it, or would change, stays as it is.

    Args:
        may_round: Cast floats to the space's narrower floats too, as a vector env does.
    """

    def convert(leaf_rows: Any, leaf: Any) -> Any:
        is_plain = isinstance(leaf, spaces.Box | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary)
        if not is_plain or not isinstance(leaf_rows, np.ndarray):
            return leaf_rows
        # The column is ragged if a policy's agents differ in their spaces, though these rows may not.
        if leaf_rows.dtype == object and _are_arrays_of_one_shape(leaf_rows):
            leaf_rows = np.array(leaf_rows.tolist())
        if leaf_rows.dtype.kind not in "biuf":
            return leaf_rows
        if leaf_rows.size == len(leaf_rows) * np.prod(leaf.shape):
            leaf_rows = leaf_rows.reshape(len(leaf_rows), *leaf.shape)
        if leaf_rows.dtype == leaf.dtype:
            return leaf_rows
        with np.errstate(invalid="ignore", over="ignore"):
            cast = leaf_rows.astype(leaf.dtype)
            is_exact = np.array_equal(cast.astype(leaf_rows.dtype), leaf_rows, equal_nan=True)
        return cast if is_exact or (may_round and cast.dtype.kind == leaf_rows.dtype.kind == "f") else leaf_rows

    return map_leaves(convert, rows, space) if _is_nested_as(space, rows) else rows


def _are_arrays_of_one_shape(rows: Any) -> bool:
    return len(rows) > 0 and all(isinstance(row, np.ndarray) and row.shape == rows[0].shape for row in rows)


def _is_nested_as(space: Any, rows: Any) -> bool:
    if isinstance(space, spaces.Dict):
        is_alike = isinstance(rows, dict) and rows.keys() == space.spaces.keys()
        return is_alike and all(_is_nested_as(space[key], rows[key]) for key in rows)
    if isinstance(space, spaces.Tuple):
        return isinstance(rows, tuple) and len(rows) == len(space) and all(map(_is_nested_as, space, rows))
    return True
