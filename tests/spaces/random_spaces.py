"""Seeded random spaces, and values of them both one at a time, as RLlib takes them, and as whole columns."""

from collections import OrderedDict

import numpy as np
import tree
from gymnasium import spaces

SEEDS = range(40)
ROWS = 12


def random_leaf(rng, with_starts):
    shape = [(), (1,), (3,), (2, 2)][rng.integers(4)]
    kind = rng.choice(["bounded", "pinned", "half-bounded", "unbounded", "integers", "discrete", "multi", "binary"])
    if kind == "discrete":
        return spaces.Discrete(rng.integers(1, 5), start=with_starts * rng.integers(-3, 4))
    if kind == "multi":
        return spaces.MultiDiscrete(rng.integers(1, 5, 3), start=with_starts * rng.integers(-3, 4, 3))
    if kind == "binary":
        return spaces.MultiBinary(3)
    if kind == "integers":
        dtype, low = rng.choice([np.uint8, np.int32, np.int64]), rng.integers(0, 9, shape)
        return spaces.Box(np.asarray(low, dtype), np.asarray(low + rng.integers(0, 4, shape), dtype), shape, dtype)
    dtype = rng.choice([np.float32, np.float64])
    low = np.asarray(rng.uniform(-50, 50, shape), dtype)
    high = np.asarray(low + rng.uniform(0.5, 50, shape), dtype)
    if kind == "pinned":
        high.flat[0] = low.flat[0]
    if kind in ("half-bounded", "unbounded"):
        high.flat[0] = np.inf
    if kind == "unbounded":
        low[...] = -np.inf
    return spaces.Box(low, high, shape, dtype)


def random_space(seed, with_starts=True):
    """A Dict or a Tuple, up to two levels deep. A Dict's keys are in any order."""
    rng = np.random.default_rng(seed)

    def nested(depth):
        children = [
            nested(depth - 1) if depth and rng.random() < 0.3 else random_leaf(rng, with_starts)
            for _ in range(rng.integers(2, 4))
        ]
        keys = rng.permutation(list("abc")).tolist()
        return (
            spaces.Tuple(children)
            if rng.random() < 0.4
            else spaces.Dict(OrderedDict(zip(keys, children, strict=False)))
        )

    space = nested(1)
    space.seed(seed)
    return space


def sample(space):
    """With a Dict's keys in the space's order, which is how the old stack's preprocessor must get them."""
    if isinstance(space, spaces.Dict):
        return OrderedDict((key, sample(inner)) for key, inner in space.spaces.items())
    return tuple(map(sample, space)) if isinstance(space, spaces.Tuple) else np.asarray(space.sample())


def policy_actions(space, rng):
    """One normalised action. Its floats are often outside [-1, 1], as a Gaussian's are."""
    if isinstance(space, spaces.Dict):
        return {key: policy_actions(inner, rng) for key, inner in space.spaces.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(policy_actions(inner, rng) for inner in space)
    if not isinstance(space, spaces.Box):
        return np.asarray(space.sample())
    if space.dtype.kind != "f":
        return np.asarray(space.sample() - space.low)
    return np.asarray(rng.normal(0, 1.5, space.shape), np.float32).astype(space.dtype)


def as_columns(rows):
    return tree.map_structure(lambda *values: np.array(values), *rows)


def assert_same(ours, theirs):
    """In each leaf's values, shape and dtype."""
    tree.assert_same_structure(ours, theirs, check_types=False)
    for our_leaf, their_leaf in zip(tree.flatten(ours), tree.flatten(theirs), strict=True):
        np.testing.assert_array_equal(our_leaf, their_leaf, strict=True)
