"""Listening to another library's object. Only that object is changed, never its class."""

import functools
from collections.abc import Callable
from typing import Any


def around(target: Any, method: str, wrapper: Callable[..., Any]) -> None:
    """Make `target.method(...)` call `wrapper(original, ...)`."""
    setattr(target, method, functools.partial(wrapper, getattr(target, method)))


def before(target: Any, method: str, action: Callable[..., Any]) -> None:
    """Run `action` before each call of `target.method`, with the same arguments."""

    def wrapper(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        action(*args, **kwargs)
        return original(*args, **kwargs)

    around(target, method, wrapper)
