"""Listening to one of RLlib's objects. Only that object is changed, never its class."""

import functools
from collections.abc import Callable
from typing import Any


def around(target: Any, method: str, wrapper: Callable[..., Any]) -> None:
    """Make `target.method(...)` call `wrapper(original, ...)`."""
    setattr(target, method, functools.partial(wrapper, getattr(target, method)))


def finally_after(target: Any, method: str, action: Callable[[], None]) -> None:
    """Run `action` after each call of `target.method`, also one that fails."""

    def wrapper(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        try:
            return original(*args, **kwargs)
        finally:
            action()

    around(target, method, wrapper)
