"""What a forked process has to forget of its parent."""

import os
from collections.abc import Callable


def after_fork(reset: Callable[[], object]) -> None:
    """Call `reset` in each child that is forked from here on. Windows has no fork, and so no hook for it."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=reset)
