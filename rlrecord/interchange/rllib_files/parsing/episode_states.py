"""The new API stack's recorded episodes: `SingleAgentEpisode.get_state()` in msgpack."""

import base64
import io
import zlib
from typing import Any

import msgpack
import numpy as np

from rlrecord.common.arrays import Array
from rlrecord.interchange.rllib_files.limits import TOO_DEEP, BadRecord, Budget, check_nesting
from rlrecord.interchange.rllib_files.parsing.pickles import array_from_bytes, parse_plain_dtype, unpickle
from rlrecord.spaces.bounds import bounds_to_json

_MAX_BOUNDS_BYTES = 2**27


def read_episode(data: bytes, budget: Budget) -> tuple[dict[str, Any], dict[str, Any]]:
    """The columns, each with a value for each step, and the spaces as a footer holds them."""
    budget.spend(len(data))
    budget.reserve(len(data))
    try:
        state = msgpack.unpackb(data, object_hook=lambda item: _numpy(item, budget), strict_map_key=False)
        check_nesting(state)
        return _episode(state)
    except msgpack.StackError:
        raise BadRecord(TOO_DEEP) from None
    except (ValueError, TypeError, LookupError, AttributeError, zlib.error, msgpack.UnpackException) as error:
        raise BadRecord(f"it is not an episode in msgpack ({type(error).__name__}: {str(error)[:100]})") from None


def _numpy(item: dict[Any, Any], budget: Budget) -> Any:
    """Decode an array or a scalar that msgpack-numpy encoded. An array of objects is a pickle."""
    if b"nd" not in item:
        return complex(item[b"data"]) if b"complex" in item else item
    if item.get(b"kind") == b"O":
        return unpickle(item[b"data"], budget)
    dtype = parse_plain_dtype(item[b"type"])
    return array_from_bytes(item[b"data"], dtype, item[b"shape"] if item[b"nd"] else ())[()]


def _episode(state: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The columns and spaces of an episode's steps from `t_started` on. It has one more observation and info."""
    if "agent_episodes" in state:
        raise BadRecord("it is a multi-agent episode, which RLlib's recorder does not write")
    spaces = {
        "observation_space": state.get("_observation_space") or state["observations"].get("space"),
        "action_space": state.get("_action_space") or state["actions"].get("space"),
    }
    observations = _rows(state["observations"], spaces["observation_space"])
    actions, infos = _rows(state["actions"], spaces["action_space"]), _rows(state["infos"])
    steps = len(actions)
    is_last = np.arange(steps) == steps - 1
    columns = {
        "obs": observations[:-1],
        "new_obs": observations[1:],
        "actions": actions,
        "rewards": _rows(state["rewards"]),
        "terminateds": is_last & bool(state["is_terminated"]),
        "truncateds": is_last & bool(state["is_truncated"]),
        "infos": infos[:-1],
        "new_infos": infos[1:],
        "eps_id": [state.get("multi_agent_episode_id") or state["id_"]] * steps,
        "t": np.arange(steps) + int(state["t_started"]),
        "agent_id": [state.get("agent_id")] * steps,
        "module_id": [state.get("module_id")] * steps,
    }
    for name, buffer in (state.get("extra_model_outputs") or {}).items():
        if buffer and name not in columns:
            columns[name] = _rows(buffer)
    if state.get("custom_data") and steps:
        columns["custom_data"] = [None] * (steps - 1) + [state["custom_data"]]
    return columns, {name: _space(space) for name, space in spaces.items() if space}


def _rows(buffer: dict[str, Any], space: dict[str, Any] | None = None) -> list[Any]:
    """The values after the lookback, which repeats the steps before `t_started`."""
    data = buffer["data"]
    if buffer.get("finalized") and not (type(data) is list and data and type(data[0]) is dict):
        data = _unbatched(data)
    rows = list(data[buffer["lookback"] :])
    return [_with_tuples(row, space) for row in rows] if space and space["space"] in ("tuple", "dict") else rows


def _unbatched(data: Any) -> list[Any]:
    """A finalized buffer holds a Dict or Tuple space as a dict or list of arrays. This gives its rows."""
    if isinstance(data, dict):
        return [dict(zip(data, row, strict=True)) for row in zip(*map(_unbatched, data.values()), strict=True)]
    return list(zip(*map(_unbatched, data), strict=True)) if isinstance(data, list) else list(data)


def _with_tuples(value: Any, space: dict[str, Any]) -> Any:
    """The value with a tuple wherever its space has one, since msgpack writes a tuple as a list."""
    if space["space"] == "tuple" and isinstance(value, list | tuple):
        return tuple(_with_tuples(*pair) for pair in zip(value, space["spaces"], strict=True))
    if space["space"] == "dict" and isinstance(value, dict):
        return {key: _with_tuples(item, space["spaces"][key]) for key, item in value.items()}
    return value


def _space(space: dict[str, Any]) -> dict[str, Any]:
    """A space as RLlib's `gym_space_to_dict` wrote it, in the form that a footer holds."""
    match space["space"]:
        case "box":
            bounds = {end: bounds_to_json(_saved_array(space[end])) for end in ("low", "high")}
            dtype = parse_plain_dtype(space["dtype"]).name
            return {"type": "Box", "dtype": dtype, "shape": list(map(int, space["shape"])), **bounds}
        case "discrete":
            return {"type": "Discrete", "n": int(space["n"]), "start": int(space.get("start", 0))}
        case "multi-discrete":
            nvec = _saved_array(space["nvec"])
            start = np.zeros_like(nvec).tolist()
            return {"type": "MultiDiscrete", "dtype": nvec.dtype.name, "nvec": nvec.tolist(), "start": start}
        case "multi-binary":
            return {"type": "MultiBinary", "n": np.asarray(space["n"], np.int64).tolist()}
        case "tuple":
            return {"type": "Tuple", "spaces": list(map(_space, space["spaces"]))}
        case "dict":
            return {"type": "Dict", "spaces": [[key, _space(inner)] for key, inner in space["spaces"].items()]}
    return {"type": "Other", "repr": str(space["space"])}


def _saved_array(text: str) -> Array:
    """The array in base64 of zlib of `np.save`. It avoids `np.load`, which allocates whatever the header claims."""
    stream = io.BytesIO(zlib.decompressobj().decompress(base64.b64decode(text), _MAX_BOUNDS_BYTES))
    np.lib.format.read_magic(stream)
    shape, is_fortran, dtype = np.lib.format.read_array_header_1_0(stream)
    return array_from_bytes(stream.read(), dtype, shape, "F" if is_fortran else "C")
