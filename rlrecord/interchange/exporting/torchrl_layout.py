"""A dataset as one TensorDict in TorchRL's layout, with the keys, shapes and dtypes that its `GymEnv` gives."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from rlrecord.common.arrays import Array, object_array, ranges
from rlrecord.common.extras import import_extra
from rlrecord.common.trees import map_tree, tree_leaves
from rlrecord.dataset.scan import Scan
from rlrecord.dataset.tables import tables
from rlrecord.errors import QueryError
from rlrecord.format.layout import dotted
from rlrecord.format.leaves import HAS_NEW_OBS
from rlrecord.interchange.exporting.dense import Dense, dense_column, dense_infos, joined
from rlrecord.interchange.exporting.episodes import ONLY_COMPLETE, ExportedEpisode, ExportedEpisodes
from rlrecord.interchange.exporting.notices import Notices
from rlrecord.recording.rows import RESET_SEED
from rlrecord.spaces.flattening import discrete_choices

#: TorchRL's names for columns that RLlib names otherwise.
_TORCHRL_NAMES = {"action_logp": "action_log_prob"}
#: Under this key are the masks of the values that only some steps have, nested as those values are.
_PRESENT = "present"


def to_tensordict(scan: Scan, *, one_hot: bool) -> Any:
    """`Dataset.to_tensordict`."""
    tensordict = import_extra("tensordict", "to_tensordict")
    source = ExportedEpisodes(scan, "TorchRL")
    episodes, notices = list(source.with_last_observations()), source.notices
    lengths = np.array(list(map(len, episodes)))
    # With each episode's T + 1 observations end to end, the one that each step was taken in.
    before = ranges(np.cumsum(lengths + 1) - (lengths + 1), lengths)
    observations = _end_to_end([episode.observations for episode in episodes])
    observations = _as_gym_env_gives(observations, source.observations.space, one_hot)
    observations = _observations_by_key(observations, source.observations.space)
    actions = _as_gym_env_gives(_end_to_end([episode.actions for episode in episodes]), source.actions.space, one_hot)
    if one_hot and not source.actions.is_stated and any(rows.dtype.kind in "iu" for _, rows in tree_leaves(actions)):
        notices.say(
            "The files state no action space, so the actions are not one-hot, but whole numbers as they were stored. "
            "Give one_hot=False to have that without this warning."
        )
    infos = dense_infos([info for episode in episodes for info in episode.infos], notices)

    root: dict[str, Any] = {name: np.zeros((len(before), 1), bool) for name in ("done", "terminated", "truncated")}
    root["collector"] = {"traj_ids": np.repeat(np.arange(len(episodes)), lengths)}
    root["next"] = after = _outcomes(episodes, notices)
    # An observation's keys are the same in both places, so those of either are taken.
    taken = {*root, *after, _PRESENT}
    actions = actions if isinstance(source.actions.space, spaces.Dict) else {"action": actions}
    root |= _under_free_keys(actions, taken, notices)
    seen = _under_free_keys(observations, taken, notices)
    if infos.values:
        _add_with_masks(seen, joined({"info": infos}, "infos", notices), taken, notices)
    root |= map_tree(lambda rows: rows[before], seen)
    after |= map_tree(lambda rows: rows[before + 1], seen)
    _add_with_masks(root, _further_columns(episodes, notices), taken, notices)
    result = tensordict.TensorDict(_as_tensors(root, tensordict, (), notices), batch_size=[len(before)])
    notices.warn(stacklevel=3)
    return result


def _end_to_end(values: Sequence[Any]) -> Any:
    return map_tree(lambda *rows: np.concatenate(rows), *values)


def _outcomes(episodes: Sequence[ExportedEpisode], notices: Notices) -> dict[str, Any]:
    """The rewards and the flags under `next`."""
    rewards, terminated, truncated = _end_to_end([(e.rewards, e.terminated, e.truncated) for e in episodes])
    last_rows = np.cumsum(list(map(len, episodes))) - 1
    unfinished = last_rows[[not episode.has_ended for episode in episodes]]
    truncated[unfinished] = True
    notices.tally(
        f"Marked {{}} that had not ended as truncated, so that TorchRL does not run on into the next. {ONLY_COMPLETE}",
        "episode",
        len(unfinished),
    )
    flags = {"done": terminated | truncated, "terminated": terminated, "truncated": truncated}
    return {name: rows[:, None] for name, rows in ({"reward": rewards.astype(np.float32)} | flags).items()}


def _as_gym_env_gives(value: Any, space: Any, one_hot: bool) -> Any:
    """Rows of a space in the form of TorchRL's spec for it."""
    if isinstance(space, spaces.Dict):
        return {key: _as_gym_env_gives(value[key], inner, one_hot) for key, inner in space.spaces.items()}
    if isinstance(space, spaces.Tuple):
        items = tuple(_as_gym_env_gives(item, inner, one_hot) for item, inner in zip(value, space.spaces, strict=True))
        forms = {
            (item.shape, item.dtype) if isinstance(item, np.ndarray) and item.dtype != object else None
            for item in items
        }
        return np.stack(items, axis=1) if len(forms) == 1 and None not in forms else items
    if choices := discrete_choices(space):
        starts, sizes = np.array(choices).T
        positions = value.reshape(len(value), -1) - starts
        if ((positions < 0) | (positions >= sizes) | (positions % 1 != 0)).any():
            raise QueryError(f"Some values are not in their space, {space}. Correct them, or filter their steps out.")
        if not one_hot:
            return value.astype(np.int64)
        blocks = [positions[:, [number]] == np.arange(size) for number, size in enumerate(sizes)]
        return np.concatenate(blocks, axis=1).astype(np.int64)
    if isinstance(space, spaces.Box) and space.dtype.kind == value.dtype.kind == "f":
        value = value.astype(space.dtype, copy=False)
        return value if space.shape else value[:, None]
    return value


def _observations_by_key(observations: Any, space: Any) -> dict[Any, Any]:
    if isinstance(space, spaces.Dict):
        renames = "observation" not in observations
        return {"observation" if key == "state" and renames else key: rows for key, rows in observations.items()}
    is_rgb = isinstance(space, spaces.Box) and len(space.shape) == 3 and space.shape[-1] == 3
    return {"pixels" if is_rgb and not space.low.any() and (space.high == 255).all() else "observation": observations}


def _further_columns(episodes: Sequence[ExportedEpisode], notices: Notices) -> Dense:
    """The columns that TorchRL has no keys of its own for, the seeds, and the agent and policy if they vary."""
    varying = [
        name for name in ("agent_id", "policy_id") if len({episode.identity.get(name) for episode in episodes}) > 1
    ]
    has_stand_ins = any(HAS_NEW_OBS in episode.identity for episode in episodes)
    by_path: dict[tuple[Any, ...], dict[int, Array]] = {}
    for number, episode in enumerate(episodes):
        constants = {name: episode.identity.get(name) for name in varying}
        columns = {name: object_array([value] * len(episode)) for name, value in constants.items()} | episode.columns
        if episode.seed is not None:
            columns[RESET_SEED] = np.full(len(episode), episode.seed, np.uint64)
        if has_stand_ins:
            columns[HAS_NEW_OBS] = np.append(np.ones(len(episode) - 1, bool), episode.identity.get(HAS_NEW_OBS, True))
        for path, rows in tree_leaves(columns):
            by_path.setdefault(path, {})[number] = rows
    nested: dict[Any, Any] = {}
    for path, by_episode in by_path.items():
        first = next(iter(by_episode.values()))
        if len({(rows.shape[1:], rows.dtype == object) for rows in by_episode.values()}) > 1:
            notices.name("Left out the columns that differ in type or shape between policies: {}.", dotted(path))
            continue
        rows = [by_episode[n] if n in by_episode else _missing_like(first, len(e)) for n, e in enumerate(episodes)]
        parent = nested
        for key in path[:-1]:
            parent = parent.setdefault(str(key), {})
        parent[str(path[-1])] = tables.concatenate(rows)
    names = {ours: theirs for ours, theirs in _TORCHRL_NAMES.items() if theirs not in nested}
    dense = {names.get(key, key): dense_column(column, key, notices) for key, column in nested.items()}
    return joined({key: column for key, column in dense.items() if column}, "columns", notices)


def _missing_like(rows: Array, count: int) -> Array:
    shape = (count, *rows.shape[1:])
    return np.full(shape, None) if rows.dtype == object else np.ma.MaskedArray(np.zeros(shape, rows.dtype), mask=True)


def _under_free_keys(values: Mapping[Any, Any], taken: set[str], notices: Notices) -> dict[str, Any]:
    """The values under keys that are not taken, in the same order. Those keys are taken afterwards."""
    renamed = {}
    for key, value in values.items():
        free = str(key)
        while free in taken:
            free += "_"
        if free != str(key):
            notices.name("Renamed the keys that were taken in TorchRL's layout: {}.", f"{key} to {free}")
        taken.add(free)
        renamed[free] = value
    return renamed


def _add_with_masks(step: dict[str, Any], dense: Dense, taken: set[str], notices: Notices) -> None:
    """Add a dict's values under free keys, and their masks under the same keys of `_PRESENT`."""
    renamed = _under_free_keys(dense.values, taken, notices)
    step |= renamed
    for name, key in zip(dense.values, renamed, strict=True):
        if name in (dense.present or {}):
            step.setdefault(_PRESENT, {})[key] = dense.present[name]


def _as_tensors(value: Any, tensordict: Any, path: tuple[Any, ...], notices: Notices) -> Any:
    """Nested arrays as what a TensorDict is made of."""
    import torch

    if isinstance(value, Mapping | tuple):
        items = enumerate(value) if isinstance(value, tuple) else value.items()
        return {str(key): _as_tensors(item, tensordict, (*path, key), notices) for key, item in items}
    if value.dtype == object:
        return tensordict.NonTensorStack(*value.tolist())
    if value.dtype.kind == "u" and value.dtype != np.uint8:  # Torch can hardly index these.
        if value.max(initial=0) > np.iinfo(np.int64).max:
            notices.name("These values of 2**63 and above are negative as int64, so add 2**64: {}.", dotted(path))
        value = value.astype(np.int64)
    return torch.from_numpy(np.require(value, value.dtype.newbyteorder("="), ["C", "W"]))
