"""Gymnasium spaces to and from the JSON that footers hold."""

from collections import OrderedDict
from typing import Any

import numpy as np
from gymnasium import spaces

from rlrecord.spaces.bounds import bounds_from_json, bounds_to_json


def space_to_json(space: Any) -> dict[str, Any]:
    """A space of any other class than these is described by its `repr`, and cannot be rebuilt."""
    if isinstance(space, spaces.Box):
        bounds = {"low": bounds_to_json(space.low), "high": bounds_to_json(space.high)}
        return {"type": "Box", "dtype": space.dtype.name, "shape": list(space.shape), **bounds}
    if isinstance(space, spaces.Discrete):
        return {"type": "Discrete", "n": int(space.n), "start": int(space.start)}
    if isinstance(space, spaces.MultiDiscrete):
        return {
            "type": "MultiDiscrete",
            "dtype": space.dtype.name,
            "nvec": space.nvec.tolist(),
            "start": space.start.tolist(),
        }
    if isinstance(space, spaces.MultiBinary):
        return {"type": "MultiBinary", "n": np.asarray(space.n).tolist()}
    if isinstance(space, spaces.Tuple):
        return {"type": "Tuple", "spaces": [space_to_json(inner) for inner in space.spaces]}
    if isinstance(space, spaces.Dict):
        return {"type": "Dict", "spaces": [[key, space_to_json(inner)] for key, inner in space.spaces.items()]}
    return {"type": "Other", "repr": repr(space)}


def space_from_json(document: dict[str, Any] | None) -> Any:
    """The space, or None if the document is missing or any part of it cannot be rebuilt."""
    if document is None:
        return None
    match document:
        case {"type": "Box", "dtype": dtype, "shape": shape}:
            return spaces.Box(*bounds_from_json(document), tuple(shape), np.dtype(dtype).type)
        case {"type": "Discrete", "n": n, "start": start}:
            return spaces.Discrete(n, start=start)
        case {"type": "MultiDiscrete", "dtype": dtype, "nvec": nvec, "start": start}:
            return spaces.MultiDiscrete(nvec, np.dtype(dtype).type, start=start)
        case {"type": "MultiBinary", "n": n}:
            return spaces.MultiBinary(n)
        case {"type": "Tuple", "spaces": items}:
            inner = [space_from_json(item) for item in items]
            return None if any(space is None for space in inner) else spaces.Tuple(inner)
        case {"type": "Dict", "spaces": items}:
            by_key = OrderedDict((key, space_from_json(item)) for key, item in items)
            return None if any(space is None for space in by_key.values()) else spaces.Dict(by_key)
    return None
