"""Any value in the types that JSON has, for printing and exporting. Unlike `format.objects`, this is one way."""

import base64
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np


def plain(value: Any, *, strict: bool = False, key_text: Callable[[Any], str] = str) -> Any:
    """Arrays, tuples and sets become lists, bytes become base64, and any other object becomes its `str`.

    Args:
        strict: For parsers that hold to the standards: NaN and infinity become None, and times ISO 8601.
        key_text: Turns a dict's key into text.
    """
    if isinstance(value, float):
        return None if strict and not math.isfinite(value) else float(value)
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, Mapping):
        return {key_text(key): plain(item, strict=strict, key_text=key_text) for key, item in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        return [plain(item, strict=strict, key_text=key_text) for item in value]
    if isinstance(value, bytes | bytearray):
        return base64.b64encode(value).decode()
    if isinstance(value, np.ndarray | np.generic) and type(listed := value.tolist()) is not type(value):
        is_done = not strict and value.dtype.kind in "biuf" and value.dtype.itemsize <= 8
        return listed if is_done else plain(listed, strict=strict, key_text=key_text)
    return value.isoformat() if strict and hasattr(value, "isoformat") else str(value)
