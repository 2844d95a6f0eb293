"""Adding to a user's callbacks on the old API stack, whose config takes one class or a function that stands for one."""

from collections.abc import Callable
from typing import Any

#: Given what makes the user's callbacks, makes them and adds to their methods.
Extend = Callable[[Callable[[], Any]], Any]


def extend_callbacks(config: Any, extend: Extend, **attributes: Any) -> None:
    """Make a config's callbacks go through `extend`, which a checkpoint must be able to name.

    A class stays a class, since policies call `on_learn_on_batch` only if the config has one.

    Args:
        attributes: Set on the new class or function, so that it can be recognised.
    """
    from rlrecord.rllib import checkpointed  # It imports this module.

    users_class = config.callbacks_class
    if isinstance(users_class, type):
        init = checkpointed.bound(checkpointed.init_callbacks, extend, users_class)
        members = attributes | {"__init__": init, "__module__": checkpointed.__name__}
        config.callbacks_class = type(users_class.__name__, (users_class,), members)
    else:
        config.callbacks_class = checkpointed.bound(extend, users_class, **attributes)


def init_callbacks(extend: Extend, users_class: Any, callbacks: Any) -> None:
    """The `__init__` of a class that `extend_callbacks` has derived from the user's."""
    users_class.__init__(callbacks)
    extend(lambda: callbacks)
