"""A dataset as the HDF5 file that d3rlpy's `ReplayBuffer.load` reads."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from rlrecord.common.arrays import Array
from rlrecord.common.trees import tree_leaves
from rlrecord.dataset.scan import Scan
from rlrecord.errors import ConfigError, QueryError, ReadError
from rlrecord.format.layout import dotted
from rlrecord.interchange.exporting import hdf5
from rlrecord.interchange.exporting.env_side import EnvSide
from rlrecord.interchange.exporting.episodes import (
    ONLY_COMPLETE,
    ExportedEpisode,
    ExportedEpisodes,
    with_last_row_twice,
)
from rlrecord.interchange.exporting.notices import Notices
from rlrecord.interchange.new_files import new_file
from rlrecord.spaces.structure import is_continuous
from rlrecord.storage.files import store
from rlrecord.storage.files.location import Location, PathLike

_TARGET = "d3rlpy"
#: The version of d3rlpy's file format, which d3rlpy 2.8 writes.
_FILE_VERSION = "2.1"
#: Up to this length, an axis that is shorter than the two others is taken for the channels.
_MOST_CHANNELS = 4


def export_d3rlpy(
    scan: Scan,
    destination: PathLike,
    *,
    storage_options: Mapping[str, Any] | None = None,
    overwrite: bool = False,
    advance: Callable[[int], None] = lambda _: None,
) -> None:
    """Write the file, which appears whole or not at all. With `overwrite` it replaces an earlier such export."""
    hdf5.import_h5py(_TARGET)
    target = Location.parse(destination, storage_options)
    with target.driver_errors(ReadError, "look for"):
        is_other = store.exists(target) and not (store.is_file(target) and hdf5.is_export(target, _TARGET))
    if is_other:
        raise ConfigError(f"{target} exists and is not a file that --format d3rlpy wrote. Choose another name.")
    episodes = ExportedEpisodes(scan, _TARGET, with_columns=False, advance=advance)
    notices, greatest_action, number = episodes.notices, 0, 0
    with new_file(target, overwrite=overwrite) as path, hdf5.new_hdf5(path, _TARGET, target) as file:
        for number, episode in enumerate(episodes):
            _report_losses(episode, notices)
            arrays = _arrays_of(episode, episodes)
            for name, rows in arrays.items():
                file.write_array(name.format(number), rows)
            actions = arrays["actions_{}"]
            if actions.dtype.kind != "f":
                greatest_action = max(greatest_action, int(actions.max()))
            elif not number and not (actions % 1).any():
                notices.say(
                    "d3rlpy will take the actions for discrete, since the first episode's are all whole numbers. "
                    "Give ReplayBuffer action_space=d3rlpy.ActionSpace.CONTINUOUS."
                )
        file.write_array("columns", np.array(["observations", "actions", "rewards", "terminated"], object))
        file.write_array("num_episodes", np.array(number + 1))
        file.write_array("version", np.array(_FILE_VERSION, object))
    if isinstance(space := episodes.actions.space, spaces.Discrete) and greatest_action + 1 != space.n:
        notices.say(
            f"d3rlpy will count {greatest_action + 1} actions, since no later one was taken, but the env has "
            f"{space.n}. Give ReplayBuffer action_size={space.n}."
        )
    notices.warn()


def _arrays_of(episode: ExportedEpisode, episodes: ExportedEpisodes) -> dict[str, Array]:
    """An episode's arrays by their names in the file, with `{}` for its number."""
    notices, is_terminated = episodes.notices, bool(episode.terminated[-1])
    parts = _observation_parts(episode.observations, notices)
    actions = _action_rows(episode.actions, episodes.actions, notices)
    rewards = episode.rewards.astype(np.float32)[:, None]
    if is_terminated:  # d3rlpy takes zeros for what follows.
        parts = [rows[: len(episode)] for rows in parts]
    elif episode.has_last_observation:
        # d3rlpy makes no transition of the last row of such an episode, so that row is the last observation.
        actions, rewards = with_last_row_twice(actions), np.append(rewards, np.zeros((1, 1), np.float32), axis=0)
        notices.tally(
            "A row was added to {} that did not terminate, with the last observation, the last action again and no "
            "reward, so that every step is a transition. d3rlpy's trajectory samplers take that row for a step.",
            "episode",
        )
    else:
        notices.tally(
            "The observation after the last action was not recorded for {} that did not terminate, so d3rlpy makes "
            "no transition of that action. Record new_obs to have it.",
            "episode",
        )
    names = ["observations_{}"] if len(parts) == 1 else [f"observations_{{}}_{part}" for part in range(len(parts))]
    others = {"actions_{}": actions, "rewards_{}": rewards, "terminated_{}": np.array(is_terminated)}
    return dict(zip(names, parts, strict=True)) | others


def _report_losses(episode: ExportedEpisode, notices: Notices) -> None:
    if not episode.has_ended:
        notices.tally(f"d3rlpy cannot tell {{}} that had not ended from truncated ones. {ONLY_COMPLETE}", "episode")
    if any(episode.infos):
        notices.tally("Left out the infos of {}, for which d3rlpy has no place. They stay in the dataset.", "episode")
    if episode.seed is not None:
        notices.tally("Left out the seeds of {}, for which d3rlpy has no place. They stay in the dataset.", "episode")
    notices.tally(
        "Left out the termination of {} in mid-episode, since d3rlpy has that flag only for an episode's last step.",
        "step",
        np.count_nonzero(episode.terminated[:-1]),
    )


def _observation_parts(observations: Any, notices: Notices) -> list[Array]:
    """The arrays of an episode's observations: d3rlpy has a list of them in place of a Dict or a Tuple."""
    by_name = {dotted(path): rows for path, rows in tree_leaves(observations, ("obs",))}
    for name in [name for name, rows in by_name.items() if rows.dtype == object]:
        notices.name("Left out {}, since d3rlpy's observations cannot be text.", name)
        del by_name[name]
    if not by_name:
        raise QueryError("d3rlpy's observations cannot be text. Encode them with Dataset.save(path, transform).")
    if len(by_name) > 1:
        notices.say(
            f"Each observation is a list of {', '.join(by_name)}, in that order. d3rlpy needs an encoder of your own "
            "for a list."
        )
    return [_vectors_or_images(rows, name, notices) for name, rows in by_name.items()]


def _vectors_or_images(rows: Array, name: str, notices: Notices) -> Array:
    """Rows in one of the two forms that d3rlpy has encoders for: a vector, or an image with its channels first."""
    shape, how = rows.shape[1:], None
    if len(shape) < 2:
        return rows.reshape(len(rows), -1)
    if len(shape) == 3:
        axis = _channel_axis(shape)
        if axis is None:
            notices.say(
                f"The shape {list(shape)} of {name!r} does not show which axis has the channels, so it is unchanged, "
                "and d3rlpy takes the first. If that is wrong, transpose it with Dataset.save(path, transform)."
            )
        elif axis:
            rows, how = np.moveaxis(rows, -1, 1), "its last axis moved to the front, as the channels"
    elif rows.dtype == np.uint8 and len(shape) == 2:
        rows, how = rows[:, None], "an axis of one channel in front"
    elif rows.dtype == np.uint8 and len(shape) == 4 and _channel_axis(shape[1:]) is not None:
        stacks = np.moveaxis(rows, -1, 2) if _channel_axis(shape[1:]) else rows
        rows, how = stacks.reshape(len(rows), -1, *stacks.shape[3:]), "the channels of each stacked frame in turn"
    else:
        rows, how = rows.reshape(len(rows), -1), "its axes flattened"
    if how:
        notices.say(
            f"{name!r} of shape {list(shape)} is exported as {list(rows.shape[1:])}, with {how}. Do the same to the "
            "env's observations for a policy that is trained on them."
        )
    return rows


def _channel_axis(shape: tuple[int, ...]) -> int | None:
    """0 or -1 for an image with three axes, or None if its shape fits both or neither."""
    first, middle, last = shape
    if first != last and middle in (first, last):  # A square picture or board.
        return -1 if middle == first else 0
    if last <= _MOST_CHANNELS and last < min(first, middle):
        return -1
    return 0 if first <= _MOST_CHANNELS and first < min(middle, last) else None


def _action_rows(actions: Any, side: EnvSide, notices: Notices) -> Array:
    """`[steps, 1]` ints for a choice, or `[steps, size]` floats."""
    space = side.space
    if isinstance(space, spaces.Discrete):
        if space.start:
            notices.say(f"d3rlpy counts actions from 0, so add {space.start} to a policy's actions for the env.")
        return np.asarray(actions - space.start)[:, None]
    if is_continuous(space):
        if side.is_stated and ((space.low != -1).any() or (space.high != 1).any()):
            notices.say(
                "The actions are in the env's units, but d3rlpy's policies act in [-1, 1]. Give the algorithm "
                "action_scaler=d3rlpy.preprocessing.MinMaxActionScaler()."
            )
        return np.asarray(actions.reshape(len(actions), -1))
    is_one_int = isinstance(space, spaces.Box) and space.shape in ((), (1,))
    if is_one_int and not side.is_stated and actions.min() >= 0:
        notices.say(
            "The files state no action space, so d3rlpy will count the actions up to the greatest that was taken. "
            "If the env has more, give ReplayBuffer action_size=."
        )
        return np.asarray(actions, np.int64).reshape(-1, 1)
    raise QueryError(
        f"d3rlpy's actions are one choice or a vector of floats, but these are {space}. Make them one of the two with "
        "Dataset.save(path, transform), or export with --format minari."
    )
