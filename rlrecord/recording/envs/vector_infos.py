"""Each sub-env's own info, which a vector env gives as a dict of arrays with a mask `_key` beside each key."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from rlrecord.common.hooks import replaced
from rlrecord.format.arrays import is_foreign_array, to_numpy
from rlrecord.recording.env_log import snapshot

#: Under these keys a vector env that resets in the same step gives the end of the episode before.
FINAL_OBS, FINAL_INFO = "final_obs", "final_info"
_ADD_INFO = "_add_info"


class InfoListener:
    """Copies the infos that one of Gymnasium's vector envs is given by its sub-envs, during one reset or step.

    In the arrays each value has the type of the first sub-env's, so that 0.5 after an int becomes 0.
    """

    def __init__(self, env: Any) -> None:
        self._env, self._count = env.unwrapped, env.num_envs
        self._heard: dict[int, dict[Any, Any]] = {}

    def listening(self) -> AbstractContextManager[None]:
        return replaced(self._env, _ADD_INFO, _hearing(getattr(self._env, _ADD_INFO), self._heard))

    def by_env(self, infos: Any) -> list[Any] | None:
        """Copies of what the vector env returned meanwhile, for each sub-env. None if that was nothing."""
        if not infos:
            return None
        if not isinstance(infos, Mapping):  # Such as from `DictInfoToList`.
            return list(map(snapshot, infos))
        own_keys = {key for info in self._heard.values() for key in info}
        own_keys |= {f"_{key}" for key in own_keys}
        by_env = _unbatched({key: value for key, value in infos.items() if key not in own_keys}, self._count)
        # The other keys are from wrappers of the vector env, or from one that has no sub-envs of its own.
        for index, info in self._heard.items():
            if FINAL_INFO in info:
                info[FINAL_INFO] = {**info[FINAL_INFO], **by_env[index]}
            by_env[index] = info | by_env[index]
        return by_env


def _hearing(add_info: Callable[..., Any], heard: dict[int, dict[Any, Any]]) -> Callable[..., Any]:
    is_in_info = False

    def hear(vector_infos: Any, info: Any, index: int) -> Any:
        nonlocal is_in_info
        if not info:  # There is nothing to add, and this runs for each sub-env at each step.
            return vector_infos
        if is_in_info:  # The vector env calls itself for each dict inside an info.
            return add_info(vector_infos, info, index)
        heard[index] = {**heard.get(index, {}), **snapshot(info)}
        is_in_info = True
        try:
            return add_info(vector_infos, info, index)
        finally:
            is_in_info = False

    return hear


def _unbatched(infos: Mapping[Any, Any], count: int) -> list[dict[Any, Any]]:
    by_env: list[dict[Any, Any]] = [{} for _ in range(count)]
    for key, value in infos.items():
        if isinstance(key, str) and key.startswith("_") and key[1:] in infos:
            continue
        rows, mask = _rows(value, count), infos.get(f"_{key}")
        for index in range(count) if mask is None else np.flatnonzero(to_numpy(mask)).tolist():
            by_env[index][key] = rows[index]
    return by_env


def _rows(value: Any, count: int) -> list[Any]:
    """Each sub-env's share of a value. One that does not have a row for each is the same for all."""
    if isinstance(value, Mapping):
        return _unbatched(value, count)
    value = to_numpy(value) if is_foreign_array(value) else value
    if isinstance(value, np.ndarray) and value.shape[:1] == (count,):
        return list(map(snapshot, value) if value.dtype.kind == "O" else value.copy())
    return snapshot(value) if isinstance(value, list) and len(value) == count else [snapshot(value)] * count
