"""Whether values of one space can stand for values of another."""

from typing import Any

import numpy as np
from gymnasium import spaces

from rlrecord.spaces.flattening import NEW_STACK_OBSERVATIONS, flat_size
from rlrecord.spaces.structure import is_continuous, leaves


def same_space(a: Any, b: Any, *, bounds: bool) -> bool:
    """Whatever the order of a Dict's keys and the width of a Box's dtype. Bounds count only with `bounds`."""

    def same_leaf(x: Any, y: Any) -> bool:
        if isinstance(x, spaces.Box) and isinstance(y, spaces.Box):
            if x.shape != y.shape or is_continuous(x) != is_continuous(y):
                return False
            return not bounds or bool(np.allclose(x.low, y.low) and np.allclose(x.high, y.high))
        if isinstance(x, spaces.Discrete) and isinstance(y, spaces.Discrete):
            return bool(x.n == y.n and x.start == y.start)
        return bool(x == y)

    of_a, of_b = dict(leaves(a)), dict(leaves(b))
    return of_a.keys() == of_b.keys() and all(same_leaf(of_a[path], of_b[path]) for path in of_a)


def is_flattened(flat: Any, space: Any) -> bool:
    """Whether `flat` is the space of the vector that RLlib makes of observations of `space`."""
    return isinstance(flat, spaces.Box) and flat.shape == (flat_size(space, NEW_STACK_OBSERVATIONS),)
