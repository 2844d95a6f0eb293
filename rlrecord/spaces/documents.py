"""Gymnasium spaces to and from the JSON that footers hold."""

from collections import OrderedDict
from typing import Any

import numpy as np
from gymnasium import spaces

from rlrecord.spaces.bounds import bounds_from_json, bounds_to_json
from rlrecord.spaces.structure import leaves


class UnknownLeaf(spaces.Space):  # type: ignore[misc]
    """Stands for a leaf that cannot be rebuilt. In a flattened action it is taken for one integer."""


def space_to_json(space: Any) -> dict[str, Any]:
    """A space as a footer holds it. One of a class that is not listed here gets its `repr`, and cannot be rebuilt."""
    if isinstance(space, spaces.Box):
        bounds = {"low": bounds_to_json(space.low), "high": bounds_to_json(space.high)}
        return {"type": "Box", "dtype": space.dtype.name, "shape": list(space.shape), **bounds}
    if isinstance(space, spaces.Discrete):
        return {"type": "Discrete", "n": int(space.n), "start": int(space.start)}
    if isinstance(space, spaces.MultiDiscrete):
        choices = {"nvec": space.nvec.tolist(), "start": space.start.tolist()}
        return {"type": "MultiDiscrete", "dtype": space.dtype.name, **choices}
    if isinstance(space, spaces.MultiBinary):
        return {"type": "MultiBinary", "n": np.asarray(space.n).tolist()}
    if isinstance(space, spaces.Tuple):
        return {"type": "Tuple", "spaces": [space_to_json(inner) for inner in space.spaces]}
    if isinstance(space, spaces.Dict):
        return {"type": "Dict", "spaces": [[key, space_to_json(inner)] for key, inner in space.spaces.items()]}
    return {"type": "Other", "repr": repr(space)}


def space_from_json(document: dict[str, Any] | None) -> Any:
    """The space, or None if the document is missing or any leaf of it cannot be rebuilt."""
    space = partial_space_from_json(document or {})
    return None if any(isinstance(leaf, UnknownLeaf) for _, leaf in leaves(space)) else space


def partial_space_from_json(document: dict[str, Any]) -> Any:
    """The space, with an `UnknownLeaf` for each leaf that cannot be rebuilt."""
    match document:
        case {"type": "Box", "dtype": dtype, "shape": shape}:
            return spaces.Box(*bounds_from_json(document), tuple(shape), np.dtype(dtype).type)
        case {"type": "Discrete", "n": n}:
            return spaces.Discrete(n, start=document.get("start", 0))
        case {"type": "MultiDiscrete", "nvec": nvec}:
            dtype = np.dtype(document.get("dtype", "int64")).type
            return spaces.MultiDiscrete(nvec, dtype, start=document.get("start"))
        case {"type": "MultiBinary", "n": n}:
            return spaces.MultiBinary(n)
        case {"type": "Tuple", "spaces": children}:
            return spaces.Tuple(map(partial_space_from_json, children))
        case {"type": "Dict", "spaces": children}:
            return spaces.Dict(OrderedDict((key, partial_space_from_json(child)) for key, child in children))
    return UnknownLeaf((), np.int64)
