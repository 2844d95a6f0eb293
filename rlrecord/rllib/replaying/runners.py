"""Changing an algorithm's env runners before they evaluate."""

from collections.abc import Callable
from typing import Any


def tell_runners(group: Any, change: Callable[[Any], None], config: Any) -> None:
    """Wait no longer than an evaluation would. A runner that is late still makes the change before its next sample."""
    group.foreach_env_runner(change, timeout_seconds=config.evaluation_sample_timeout_s)
