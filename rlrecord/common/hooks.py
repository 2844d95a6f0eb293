"""Listening to another library's object. Only that object is changed, never its class."""

import contextlib
import functools
from collections.abc import Callable, Iterator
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


@contextlib.contextmanager
def replaced(target: Any, method: str, function: Callable[..., Any]) -> Iterator[None]:
    """Make `target.method(...)` call `function(...)`, and leave no trace of that afterwards."""
    earlier = vars(target).get(method)
    setattr(target, method, function)
    try:
        yield
    finally:
        if earlier is None:
            delattr(target, method)
        else:
            setattr(target, method, earlier)
