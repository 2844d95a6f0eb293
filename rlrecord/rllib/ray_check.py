"""Whether the installed Ray has what the adapter relies on, asked before anything is sampled or trained."""

import functools
import pkgutil
import re
import sys
import warnings
from collections.abc import Iterator
from types import CodeType
from typing import Any

import ray

from rlrecord import ray_compat
from rlrecord.errors import ConfigError, RLRecordWarning

_TESTED = "{}.{}".format(*ray_compat.NEWEST_TESTED)
_REMEDY = f"Upgrade rlrecord, or install the Ray that it was tested with: pip install 'ray[rllib]=={_TESTED}.*'"


def check_ray(*uses: str) -> None:
    """Warn once of a Ray that is newer than the tested one, and raise `ConfigError` if it lacks a hook.

    Args:
        uses: Keys of `ray_compat.HOOKS`. A hook that only other uses need may be missing.
    """
    _warn_if_newer(ray.__version__)
    if missing := [hook for use in ("config", *uses) for hook in _missing_hooks(use)]:
        names = ", ".join(dict.fromkeys(missing))
        raise ConfigError(f"rlrecord needs {names}, which Ray {ray.__version__} lacks. {_REMEDY}")


def check_ray_for_runners(config: Any) -> None:
    check_ray("recording", "new runners" if config.enable_env_runner_and_connector_v2 else "old runners")


@functools.cache
def _warn_if_newer(version: str) -> None:
    if tuple(map(int, re.findall(r"\d+", version)[:2])) > ray_compat.NEWEST_TESTED:
        warnings.warn(
            f"Ray {version} is newer than {_TESTED}, the newest that this rlrecord was tested with. It relies on "
            "RLlib's internals, so check a short run first, and upgrade rlrecord if there is a newer one.",
            RLRecordWarning,
            stacklevel=4,
        )


def _missing_hooks(use: str) -> Iterator[str]:
    for place, hooks in ray_compat.HOOKS[use].items():
        shown = place.replace(":", ".")
        try:
            owner = pkgutil.resolve_name(place)
        except (ImportError, AttributeError):
            yield shown
            continue
        for hook in hooks.split():
            if not any(_has(owner, name) for name in hook.split("|")):
                yield f"{shown}.{hook.split('|')[0].lstrip('.')}"


def _has(owner: Any, name: str) -> bool:
    if not name.startswith("."):
        return hasattr(owner, name)
    # A runner may be in another process, and a learner is not built yet, so their classes' code has to tell.
    return hasattr(owner, name[1:]) or any(name[1:] in _names_in(cls) for cls in owner.__mro__)


@functools.cache
def _names_in(cls: type) -> frozenset[str]:
    """The names that the code of one of Ray's classes mentions, whatever has wrapped its methods since."""
    if not cls.__module__.startswith("ray."):
        return frozenset()
    loader: Any = sys.modules[cls.__module__].__loader__
    bodies = [code for code in _nested(loader.get_code(cls.__module__)) if code.co_name == cls.__name__]
    return frozenset(name for body in bodies for code in _nested(body) for name in code.co_names)


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)
