"""Turning a finished draft into its destination. This can stop at any point without loss, and be run again.

Each file of the draft's manifest is always in the draft or in the destination. Until all are in the destination, a
marker there makes readers refuse it.
"""

import contextlib
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import orjson

from rlrecord.building import leftovers
from rlrecord.building.leftovers import DATASET_FILE, DRAFT_NAME, MANIFEST, OWNER
from rlrecord.errors import ConfigError, WriteError
from rlrecord.storage.files import disk, store
from rlrecord.storage.files.location import JOURNAL_FOLDER, Location, Suffix

#: The folder of a draft that is always part of the dataset. Each of its other folders is one attempt's.
MAIN_FOLDER = "files"


class LostFilesError(WriteError):
    """A draft lacks files, so that publishing it again would not help."""


def publish_kept(draft: Location, destination: Location, folders: Sequence[str] = ()) -> None:
    """Publish a draft that `convert`, `compact` or `save` finished and had to leave.

    Args:
        folders: Those of the draft that make up the dataset, if the job could not even write its manifest.
    """
    if draft.fs != destination.fs or _real_path(destination).startswith(_real_path(draft)):
        raise ConfigError(f"{destination} must be outside {draft} and on the same file system, as the files are moved.")
    with store.writing(destination):
        if not re.search(f"{DRAFT_NAME}$", draft.name) or not store.exists(draft):
            raise ConfigError(f"There is no draft at {draft}. Give the folder that the error named, ending in .draft.")
        with leftovers.locked(draft, destination):
            if not store.exists(draft / MANIFEST):
                if not folders:
                    raise ConfigError(f"{draft} was not finished. Run the convert or compact again.")
                write_manifest(draft, folders)
            publish(draft, destination)
            leftovers.discard(draft)


def write_manifest(draft: Location, folders: Sequence[str]) -> None:
    """Mark a draft as finished, with the files in these folders of it as the dataset."""
    sizes = store.sizes(draft)
    found = {MAIN_FOLDER, *(path.partition("/")[0] for path in sizes)}
    if not found.issuperset(folders) or not store.exists(draft / OWNER):
        raise LostFilesError(f"The unfinished files in {draft} were removed by another program. Run the job again.")
    wanted = {path: size for path, size in sizes.items() if path.partition("/")[0] in folders}
    manifest = {path: size for path, size in wanted.items() if DATASET_FILE.fullmatch(_in_dataset(path))}
    store.put(draft / MANIFEST, [orjson.dumps(manifest)])


def publish(draft: Location, destination: Location) -> None:
    """Move the files of a draft's manifest into place, and remove what other drafts for the destination left."""
    manifest: dict[str, int] = orjson.loads(store.get(draft / MANIFEST))
    names = list(map(_in_dataset, manifest))
    marker = f"{JOURNAL_FOLDER}/{draft.name.split('.')[-2]}{Suffix.UNFINISHED}"

    def move_into(folder: Location, files: Mapping[str, Location]) -> None:
        store.put(folder / marker, [orjson.dumps(names)])
        leftovers.clear_half_published(folder, keep={marker, *names})
        for name, file in files.items():
            if file != folder / name:
                store.move(file, folder / name)

    waiting = _waiting(draft, destination, manifest)
    for other in leftovers.drafts_of(destination):
        if _real_path(other) != _real_path(draft):
            with leftovers.locked(other, destination):
                leftovers.discard(other)
    if destination.is_local and not os.path.lexists(destination.path):
        # One rename makes the dataset whole at once also for programs that know nothing of the marker.
        move_into(draft / MAIN_FOLDER, waiting)
        disk.make_folder(Path(destination.parent.path))
        with contextlib.suppress(OSError):  # gcsfuse renames only files. Any other trouble is raised in moving those.
            os.rename((draft / MAIN_FOLDER).path, destination.path)
        disk.sync(destination.parent.path)
        waiting = _waiting(draft, destination, manifest)
    if waiting:
        move_into(destination, waiting)
    # A query of `**/*.parquet` would read the files of dropped attempts too, so failing to remove them is an error.
    for name in store.names_in(draft):
        if not name.startswith("."):
            store.remove_tree(draft / name)
    store.remove(destination / marker)


def _waiting(draft: Location, destination: Location, manifest: Mapping[str, int]) -> dict[str, Location]:
    """The files that are still to move, by their paths in the dataset. Raises unless they can complete it."""
    sizes = store.sizes(draft)
    waiting = {
        _in_dataset(path): draft / place
        for path, size in manifest.items()
        for place in (path, f"{MAIN_FOLDER}/{_in_dataset(path)}")
        if sizes.get(place) == size
    }
    moved = {_in_dataset(path): size for path, size in manifest.items() if _in_dataset(path) not in waiting}
    if not moved and not leftovers.is_free(destination):
        raise ConfigError(f"{destination} already exists and is not an empty folder. Free it, or publish to a new one.")
    if moved and (lost := moved.items() - store.sizes(destination).items()):
        raise LostFilesError(
            f"{len(lost)} of the {len(manifest)} files of {draft} are whole neither there nor in {destination}, such "
            f"as {min(lost)[0]}. If they went to another destination, publish to that. Otherwise run the job again."
        )
    return waiting


def _in_dataset(path_in_draft: str) -> str:
    return path_in_draft.partition("/")[2]


def _real_path(folder: Location) -> str:
    return (os.path.realpath(folder.path) if folder.is_local else folder.path) + "/"
