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


def finally_after(target: Any, method: str, action: Callable[[], None]) -> None:
    """Run `action` after each call of `target.method`, also one that fails."""

    def wrapper(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        try:
            return original(*args, **kwargs)
        finally:
            action()

    around(target, method, wrapper)
