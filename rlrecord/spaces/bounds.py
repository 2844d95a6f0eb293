"""The bounds of a Box space as a footer holds them."""

from typing import Any

import numpy as np

from rlrecord.common.arrays import Array


def bounds_to_json(bounds: Array) -> Any:
    """One value if all are the same, or else a flat list. JSON has no infinity, so that is text."""
    flat = np.asarray(bounds).reshape(-1)
    is_uniform = bool(flat.size) and bool((flat == flat[0]).all())
    values = [value if np.isfinite(value) else str(value) for value in (flat[:1] if is_uniform else flat).tolist()]
    return values[0] if is_uniform else values


def bounds_from_json(box: dict[str, Any]) -> tuple[Array, Array]:
    """A Box's low and high, each in its dtype and shape."""
    shape: list[int] = box["shape"]

    def parse(bounds: Any) -> Array:
        if isinstance(bounds, list):
            return np.array([float(x) if isinstance(x, str) else x for x in bounds], box["dtype"]).reshape(shape)
        return np.full(shape, float(bounds) if isinstance(bounds, str) else bounds, box["dtype"])

    return parse(box["low"]), parse(box["high"])
