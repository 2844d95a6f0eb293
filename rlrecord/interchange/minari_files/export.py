"""A dataset as one of Minari's, in its HDF5 storage. Its other storages cut an episode off after 32,767 steps."""

import json
import os
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from rlrecord.common.arrays import Array
from rlrecord.common.plain import plain
from rlrecord.common.trees import map_tree
from rlrecord.dataset.scan import Scan
from rlrecord.errors import ConfigError, QueryError, ReadError
from rlrecord.format.footer import MINARI_KEY, REFERENCE_SCORES
from rlrecord.format.leaves import EPISODE_METADATA
from rlrecord.interchange.exporting import hdf5
from rlrecord.interchange.exporting.dense import (
    dense_column,
    dense_infos,
    is_plain_text,
    is_usable_key,
    joined,
    one_array,
)
from rlrecord.interchange.exporting.episodes import ONLY_COMPLETE, ExportedEpisode, ExportedEpisodes
from rlrecord.interchange.exporting.notices import Notices
from rlrecord.interchange.minari_files import conventions
from rlrecord.interchange.new_files import new_folder, reporting_write_errors
from rlrecord.recording.rows import same_values
from rlrecord.storage.files import store
from rlrecord.storage.files.location import Location, PathLike

_TARGET = "Minari"
#: The release that exports are tested with. An earlier one refuses them, rather than take their images for JPEG.
_MINARI_VERSION = "0.5.4"
_NAME, _NAMESPACE = re.compile(r"[-\w]+-v(0|[1-9]\d*)"), re.compile(r"[-\w][-\w/]*[-\w]")
#: An export's files. Minari does not open a folder that lacks the last.
_FILES = tuple(f"{conventions.DATA_FOLDER}/{name}" for name in (conventions.HDF5_FILE, conventions.METADATA_FILE))
#: What Minari notes of each episode's rewards.
_REWARD_STATISTICS: dict[str, Callable[[Array], Any]] = {
    f"rewards_{name}": getattr(np, name) for name in ("sum", "mean", "std", "max", "min")
}


def export_minari(
    scan: Scan,
    destination: PathLike,
    *,
    storage_options: Mapping[str, Any] | None = None,
    overwrite: bool = False,
    advance: Callable[[int], None] = lambda _: None,
) -> None:
    """Write the folder, which appears whole or not at all. With `overwrite` it replaces an earlier such export."""
    hdf5.import_h5py(_TARGET)
    target = Location.parse(destination, storage_options)
    if not _NAME.fullmatch(target.name):
        raise ConfigError(
            f"Minari takes a dataset's id from its folder, and {target.name!r} is none. Name it with letters, digits, "
            "_ and -, and a version at the end, as in -o out/cartpole-v0."
        )
    _check_destination(target, overwrite)
    namespace = _namespace_of(target)
    episodes = ExportedEpisodes(scan, _TARGET, advance=advance)
    # An episode that came from Minari has its own metadata, and gets no more.
    with_identity = not all(MINARI_KEY in source.footer.run for source in episodes.scan.sources)
    steps = number = 0
    with new_folder(target, _FILES) as folder:
        episodes_file, metadata_file = (folder / name for name in _FILES)
        with hdf5.new_hdf5(episodes_file, _TARGET, target) as file:
            for number, episode in enumerate(episodes.with_last_observations()):
                _write_episode(file, number, episode, episodes.notices, with_identity)
                steps += len(episode)
        metadata = _facts_of_runs(episodes) | _spaces(episodes)
        metadata |= {
            "dataset_id": "/".join([*namespace, target.name]),
            "total_episodes": number + 1,
            "total_steps": steps,
            "data_format": "hdf5",
            "jpeg_encoding": False,
            "dataset_size": round(episodes_file.stat().st_size / 1e6, 1),
            "minari_version": _MINARI_VERSION,
        }
        with reporting_write_errors(target):
            metadata_file.write_text(json.dumps(metadata))
    level = target
    for _ in namespace:
        level = level.parent
        with store.writing(level):
            if not store.exists(level / conventions.NAMESPACE_FILE):
                store.put(level / conventions.NAMESPACE_FILE, [b"{}"])
    episodes.notices.warn()


def _check_destination(target: Location, overwrite: bool) -> None:
    """Raise unless nothing is there, or with `overwrite` only an export."""
    with target.driver_errors(ReadError, "look for"):
        is_file = store.is_file(target)
        if not is_file and not (names := store.names_in(target)):
            return
        is_export = not is_file and names == [conventions.DATA_FOLDER]
        if is_export:
            inside = {f"{names[0]}/{name}" for name in store.names_in(target / names[0])}
            is_export = _FILES[0] in inside and inside <= set(_FILES) and hdf5.is_export(target / _FILES[0], _TARGET)
    if not is_export:
        raise ConfigError(
            f"{target} exists, and holds something other than what --format minari wrote. Choose another name."
        )
    if not overwrite:
        raise ConfigError(f"{target} exists. Choose another name, or add --overwrite.")


def _namespace_of(target: Location) -> list[str]:
    """The folders between Minari's root and the dataset. Outside the root, those above it that are namespaces."""
    root = Path(os.environ.get("MINARI_DATASETS_PATH") or "~/.minari/datasets").expanduser().resolve()
    levels: list[str] = []
    if target.is_local and (parent := Path(target.parent.path).resolve()).is_relative_to(root):
        levels = list(parent.relative_to(root).parts)
    else:
        level = target.parent
        with target.driver_errors(ReadError, "look for"):
            while level.name and store.is_file(level / conventions.NAMESPACE_FILE):
                levels, level = [level.name, *levels], level.parent
    if levels and not _NAMESPACE.fullmatch("/".join(levels)):
        raise ConfigError(
            f"The folder {'/'.join(levels)!r} would be the dataset's namespace, for which Minari takes two or more "
            "letters, digits, _ and -. Choose another folder."
        )
    return levels


def _spaces(episodes: ExportedEpisodes) -> dict[str, str]:
    """The two spaces for the metadata, once every episode has been read."""
    sides = {"observation_space": episodes.observations, "action_space": episodes.actions}
    for name, side in sides.items():
        if side.has_stand_ins:
            episodes.notices.say(
                f"Minari needs the {name}, which the files do not state in a form that it has. The export states "
                f"{side.space}, which only fits the values."
            )
    return {name: conventions.space_to_minari(side.space) for name, side in sides.items()}


def _facts_of_runs(episodes: ExportedEpisodes) -> dict[str, Any]:
    """What every run says of its env and of itself, as far as it is true of the export."""
    stated = []
    for footer in (source.footer for source in episodes.scan.sources):
        facts = {"algorithm_name": footer.run.get("algorithm")} | dict(footer.run.get(MINARI_KEY) or {})
        facts |= {key: footer.run.get(key) for key in conventions.SHARED_KEYS}
        stated.append({key: value for key, value in facts.items() if value is not None and key != "dataset_id"})
    saves = [save for source in episodes.scan.sources for save in source.footer.saves]
    outdated = set()
    if any("rewards" in (save.get("replaced") or ()) for save in saves):
        outdated |= set(REFERENCE_SCORES)
    if episodes.observations.is_as_stored or episodes.actions.is_as_stored:
        outdated |= {"env_spec", "eval_env_spec"}
    common = {}
    for key, value in {key: value for facts in stated for key, value in facts.items()}.items():
        if any(facts.get(key) != value for facts in stated):
            episodes.notices.name("Left out of the metadata what the runs differ in: {}. Export one with --run.", key)
        elif key in outdated:
            episodes.notices.name("Left out of the metadata what no longer fits the steps' values: {}.", key)
        else:
            common[key] = value
    return common


def _write_episode(
    file: hdf5.Hdf5Writer, number: int, episode: ExportedEpisode, notices: Notices, with_identity: bool
) -> None:
    if not episode.has_ended:
        notices.tally(
            f"The last step of {{}} is neither terminated nor truncated, since they had not ended. Their returns are "
            f"too short, and code that finds episodes by those flags joins each to the next. {ONLY_COMPLETE}",
            "episode",
        )
    columns = dict(episode.columns)
    metadata = _pop_metadata(columns)
    arrays = {
        "observations": episode.observations,
        "actions": episode.actions,
        "rewards": episode.rewards,
        "terminations": episode.terminated,
        "truncations": episode.truncated,
        # Even if there are none: Minari cannot print an episode without this group.
        "infos": _merged(metadata.pop("infos", {}), _infos(episode, columns, notices)),
    }
    metadata |= _outdated_statistics(metadata, episode.rewards)
    metadata = ({conventions.IDENTITY_KEY: episode.identity} if with_identity else {}) | metadata
    metadata |= {"id": number, "total_steps": len(episode)} | ({} if episode.seed is None else {"seed": episode.seed})
    name = f"{conventions.EPISODE_PREFIX}{number}"
    file.add_group(name, dict(_attributes(metadata, "")))
    _write_tree(file, name, arrays)


def _outdated_statistics(metadata: Mapping[str, Any], rewards: Array) -> dict[str, float]:
    """The true value of each of Minari's statistics that an edit or a cut has made untrue."""
    true = {key: float(of(rewards)) for key, of in _REWARD_STATISTICS.items() if key in metadata}
    return {key: value for key, value in true.items() if not same_values(metadata[key], value, 1e-6)}


def _pop_metadata(columns: dict[str, Any]) -> dict[str, Any]:
    """The metadata that an episode had in Minari. Any other column of that name stays among the columns."""
    rows = columns.get(EPISODE_METADATA)
    if isinstance(rows, np.ndarray) and all(isinstance(row, dict) for row in rows) and not any(rows[1:]):
        return dict(columns.pop(EPISODE_METADATA)[0])
    return {}


def _infos(episode: ExportedEpisode, columns: dict[str, Any], notices: Notices) -> dict[str, Any]:
    """An episode's infos as arrays of T + 1 rows, with its further columns and the masks of what is missing."""
    infos = dense_infos(episode.infos, notices)
    values, present = dict(infos.values), dict(infos.present or {})
    by_name = {name: dense for name, column in columns.items() if (dense := dense_column(column, name, notices))}
    further = joined(by_name, "columns", notices)
    for tree, of_columns in ((values, further.values), (present, further.present)):
        if of_columns:
            tree.update(_merged(tree, {conventions.COLUMNS_KEY: map_tree(_after_filler, of_columns)}))
    return values | ({conventions.PRESENT_KEY: present} if present else {})


def _after_filler(rows: Array) -> Array:
    """A value for each step as one for each info. The first info is the reset's, which belongs to no step."""
    return np.concatenate([np.full_like(rows[:1], "" if rows.dtype == object else 0), rows])


def _merged(first: Mapping[str, Any], second: Mapping[str, Any]) -> dict[str, Any]:
    """The items of two nested dicts."""
    both = {
        key for key in first.keys() & second.keys() if isinstance(first[key], dict) and isinstance(second[key], dict)
    }
    return {**first, **second, **{key: _merged(first[key], second[key]) for key in both}}


def _attributes(metadata: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    """An episode's metadata as HDF5's attributes, with the keys of nested dicts joined as Minari joins them."""
    for key, value in metadata.items():
        if isinstance(value, Mapping):
            yield from _attributes(value, f"{prefix}{key}/")
        elif isinstance(value, list) and value and all(map(is_plain_text, value)):
            yield f"{prefix}{key}", value
        else:
            yield f"{prefix}{key}", json.dumps(plain(value)) if (rows := one_array([value])) is None else rows[0]


def _write_tree(file: hdf5.Hdf5Writer, name: str, tree: Mapping[str, Any] | tuple[Any, ...]) -> None:
    if isinstance(tree, tuple):
        tree = {f"{conventions.TUPLE_PREFIX}{number}": item for number, item in enumerate(tree)}
    for key, item in tree.items():
        if not is_usable_key(key):  # The keys of infos have been renamed, but a space's must stay as they are.
            raise QueryError(
                f"Minari cannot read the key {key!r} of {name} back: its keys are text without '/'. Rename it with "
                "Dataset.save(path, transform)."
            )
        if isinstance(item, Mapping | tuple):
            file.add_group(f"{name}/{key}")
            _write_tree(file, f"{name}/{key}", item)
            continue
        rows = np.asarray(item)
        rows = rows.astype(object) if rows.dtype.kind == "U" else rows
        if rows.dtype == object and not all(map(is_plain_text, rows.flat)):
            raise QueryError(
                f"HDF5 cannot hold a text of {name}/{key}, which has a NUL or is not valid Unicode. Replace it with "
                "Dataset.save(path, transform)."
            )
        file.write_array(f"{name}/{key}", rows)
