"""Gymnasium spaces to and from the JSON that footers hold."""

from collections import OrderedDict
from functools import partial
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
    if isinstance(space, spaces.Text):  # Released readers know no such type, and pass over the further key.
        text = {"min_length": space.min_length, "max_length": space.max_length, "charset": space.characters}
        return {"type": "Other", "repr": repr(space), "text": text}
    return {"type": "Other", "repr": repr(space)}


def space_from_json(document: dict[str, Any] | None) -> Any:
    """The space, or None if the document is missing or any leaf of it cannot be rebuilt."""
    space = partial_space_from_json(document or {}, with_text=True)
    return None if any(isinstance(leaf, UnknownLeaf) for _, leaf in leaves(space)) else space


def partial_space_from_json(document: dict[str, Any], *, with_text: bool = False) -> Any:
    """The space, with an `UnknownLeaf` for each leaf that cannot be rebuilt.

    A Text has no shape, which those who compute with a space's values need, so it is rebuilt only `with_text`.
    """
    child_space = partial(partial_space_from_json, with_text=with_text)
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
            return spaces.Tuple(map(child_space, children))
        case {"type": "Dict", "spaces": children}:
            return spaces.Dict(OrderedDict((key, child_space(child)) for key, child in children))
        case {"type": "Other", "text": text} if with_text:
            return spaces.Text(text["max_length"], min_length=text["min_length"], charset=text["charset"])
    return UnknownLeaf((), np.int64)
