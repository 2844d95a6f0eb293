"""Each sub-env's own info, which a vector env gives as a dict of arrays with a mask `_key` beside each key."""

import contextlib
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from rlrecord.common.hooks import replaced
from rlrecord.format.arrays import is_foreign_array, to_numpy
from rlrecord.recording.env_log import snapshot
from rlrecord.recording.rows import same_values

#: Under these keys a vector env that resets in the same step gives the end of the episode before.
FINAL_OBS, FINAL_INFO = "final_obs", "final_info"
_ADD_INFO = "_add_info"


class InfoListener:
    """Copies the infos that one of Gymnasium's vector envs is given by its sub-envs, during one reset or step.

    In the arrays each value has the type of the first sub-env's, so that 0.5 after an int becomes 0.
    """

    def __init__(self, env: Any) -> None:
        self._env, self._count = env.unwrapped, env.num_envs
        self._is_wrapped = env is not env.unwrapped
        self._heard: dict[int, dict[Any, Any]] = {}
        #: The last observations themselves, which the sub-envs' resets may overwrite.
        self._uncopied_ends: dict[int, Any] = {}

    def listening(self) -> contextlib.AbstractContextManager[None]:
        return replaced(self._env, _ADD_INFO, self._hearing(getattr(self._env, _ADD_INFO)))

    def by_env(self, infos: Any) -> list[Any] | None:
        """Copies of what the vector env returned meanwhile, for each sub-env. None if that was nothing."""
        if not infos:
            return None
        if not self._is_wrapped:  # What was heard is all there is to its keys, so they need not be taken apart.
            own_keys = {key for info in self._heard.values() for key in info}
            own_keys |= {f"_{key}" for key in own_keys}
            infos = {key: value for key, value in infos.items() if key not in own_keys}
        # A list is from a wrapper such as `DictInfoToList`.
        by_env = _unbatched(infos, self._count) if isinstance(infos, Mapping) else list(map(snapshot, infos))
        for index, heard in self._heard.items():
            returned = by_env[index]
            by_env[index] = info = _uncast(returned, heard) if self._is_wrapped else heard | returned
            if FINAL_OBS in returned and same_values(returned[FINAL_OBS], self._uncopied_ends.get(index)):
                info[FINAL_OBS] = heard[FINAL_OBS]
            if FINAL_INFO in info:  # What a wrapper adds at an end, such as the episode's return, is about that end.
                info[FINAL_INFO] = info[FINAL_INFO] | {key: info[key] for key in info if key not in heard}
        return by_env

    def _hearing(self, add_info: Callable[..., Any]) -> Callable[..., Any]:
        is_in_info = False

        def hear(vector_infos: Any, info: Any, index: int) -> Any:
            nonlocal is_in_info
            if not info:  # There is nothing to add, and this runs for each sub-env at each step.
                return vector_infos
            if is_in_info:  # The vector env calls itself for each dict inside an info.
                return add_info(vector_infos, info, index)
            self._heard[index] = {**self._heard.get(index, {}), **snapshot(info)}
            if FINAL_OBS in info:
                self._uncopied_ends[index] = info[FINAL_OBS]
            is_in_info = True
            try:
                return add_info(vector_infos, info, index)
            finally:
                is_in_info = False

        return hear


def _uncast(returned: Any, heard: Any) -> Any:
    """What the wrappers of a vector env returned for a sub-env, with its own values wherever they changed nothing."""
    if isinstance(returned, dict) and isinstance(heard, dict):
        return {key: _uncast(value, heard[key]) if key in heard else value for key, value in returned.items()}
    if isinstance(returned, np.generic | np.ndarray) and isinstance(heard, int | float | np.generic | np.ndarray):
        with contextlib.suppress(TypeError, ValueError, OverflowError), np.errstate(all="ignore"):
            return heard if same_values(returned, np.asarray(heard).astype(returned.dtype)) else returned
    return returned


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
