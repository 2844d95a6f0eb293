"""The options that the jobs share."""

from typing import Any

import numpy as np

from rlrecord.building.tasks import TaskRunner
from rlrecord.errors import ConfigError, RLRecordError


def check_options(progress: Any, **flags: Any) -> None:
    """Refuse a `progress` that cannot be called, and flags such as `force="no"`, which would count as true."""
    if progress is not None and not callable(progress):
        raise ConfigError(f"progress is {progress!r}; expected a function of the work done and the total, or None.")
    for name, value in flags.items():
        if not isinstance(value, bool | np.bool_):
            raise ConfigError(f"{name} is {value!r}; expected True or False.")


def choose_runner(ray: bool, failure: type[RLRecordError]) -> TaskRunner:
    """What runs a job's tasks. Ray is imported only if it is asked for, and its failures are raised as `failure`."""
    if not ray:
        return TaskRunner()
    from rlrecord.ray_data.tasks import RayRunner

    return RayRunner(failure)
