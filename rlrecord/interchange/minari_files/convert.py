"""Minari's datasets as a `SourceFormat`: finding them, and what the user is told. Each becomes a run."""

import glob
import re
from collections import Counter

from rlrecord.building.builder import DatasetBuilder
from rlrecord.common.text import count
from rlrecord.errors import ConversionError, ReadError
from rlrecord.format.leaves import EPISODE_METADATA
from rlrecord.interchange.files import FileNames, SourceFile, natural_key, run_ids
from rlrecord.interchange.finding import find_files
from rlrecord.interchange.minari_files.conventions import (
    DATA_FOLDER,
    HDF5_FILE,
    METADATA_FILE,
    NAMESPACE_FILE,
)
from rlrecord.interchange.protocols import ConversionTask, Converted
from rlrecord.interchange.rllib_files.parsing.archives import RLLIB_FILES
from rlrecord.storage.files.globs import expand_glob
from rlrecord.storage.files.location import Location

_FILES = FileNames((METADATA_FILE, HDF5_FILE, ".arrow", ".parquet"))
#: What marks Minari's metadata. The second comes so early that a file which is cut short still has it.
_MINARI_KEYS = re.compile(rb'"minari_version"|"total_steps": [0-9]+, "data_format"')
#: A file of one episode, and the folder of its dataset's metadata.
_EPISODE_FILE = re.compile(r"(?P<folder>.*)/[0-9]+/(?:part-[0-9]+\.(?:arrow|parquet)|metadata\.json)")


def recognises(source: Location) -> bool:
    """Raises `ConversionError` for a namespace, whose datasets may be of different envs."""
    if _data_folder(_matches(source)[0]) is not None:
        return True
    with source.driver_errors(ReadError, "list"):
        if not RLLIB_FILES.accepts(source.name) and source.fs.isfile((source / NAMESPACE_FILE).path):
            raise ConversionError(f"{source} is a namespace of Minari's. Name a dataset in it, or all by '{source}/*'.")
    return False


def source_files(sources: list[Location], destination: Location) -> list[SourceFile]:
    folders = [_data_folder(match) or match for source in sources for match in _matches(source)]
    return find_files(folders, destination, _FILES)


def convert_files(whole: ConversionTask, builder: DatasetBuilder) -> Converted:
    # These import Gymnasium and Pillow.
    from rlrecord.interchange.minari_files.folders import MinariFolder
    from rlrecord.interchange.minari_files.task import convert_episodes

    whole.refuse_d4rl_options("Minari's datasets, which have their episodes and last observations")
    by_folder: dict[str, dict[str, SourceFile]] = {}
    for file in whole.files:
        name = str(file.location)
        folder = match["folder"] if (match := _EPISODE_FILE.fullmatch(name)) else name.rpartition("/")[0]
        by_folder.setdefault(folder, {})[name.removeprefix(f"{folder}/")] = file
    datasets = [MinariFolder(folder, files) for folder, files in by_folder.items()]
    ids = run_ids({dataset.name: dataset.dataset_id for dataset in datasets})
    cpus = builder.runner.count_cpus()
    divided = [dataset.divide(whole._replace(run={**whole.run, "id": ids[dataset.name]}), cpus) for dataset in datasets]
    tasks = [task for of_dataset in divided for task in of_dataset]
    attempts = builder.attempt(convert_episodes, tasks, [task.size for task in tasks])
    results, counts = (attempt.result for attempt in attempts), Counter[str]()
    for dataset, of_dataset in zip(datasets, divided, strict=True):
        found = sum((next(results) for _ in of_dataset), Counter[str]())
        if found["steps"] != dataset.total_steps:
            raise ConversionError(
                f"Cannot convert {dataset.name}: its episodes have {count(found['steps'], 'step')}, but total_steps is "
                f"{dataset.total_steps:,}. Copy or download it again. Nothing was written."
            )
        counts += found + Counter({"without spaces": len(dataset.spaces) < 2})
    return Converted(attempts, counts["steps"], _notices(counts, whole))


def _matches(source: Location) -> list[Location]:
    """The folders that a glob matches, or else the source itself."""
    if not glob.has_magic(source.path) or RLLIB_FILES.accepts(source.name):
        return [source]
    with source.driver_errors(ReadError, "list"):
        found = {} if source.fs.exists(source.path) else expand_glob(source)
    folders = sorted((path for path, info in found.items() if info["type"] == "directory"), key=natural_key)
    return [source.at(path) for path in folders] or [source]


def _data_folder(source: Location) -> Location | None:
    """The folder with a dataset's metadata, given that folder, the one above it, or one of its two main files."""
    if source.name in (METADATA_FILE, HDF5_FILE):
        candidates = [source.parent]
    else:
        candidates = [] if RLLIB_FILES.accepts(source.name) else [source, source / DATA_FOLDER]
    with source.driver_errors(ReadError, "list"):
        for folder in candidates:
            fs, metadata = folder.fs, (folder / METADATA_FILE).path
            # Checkpoints, and users' own recordings, have a file of that name too.
            if fs.isfile(metadata) and _MINARI_KEYS.search(fs.cat_file(metadata)):
                return folder
            if fs.isfile((folder / HDF5_FILE).path):
                return folder
    return None


def _notices(counts: Counter[str], whole: ConversionTask) -> list[str]:
    notices = []
    if counts["jpeg"]:
        notices.append(
            "The source stores its images as JPEG, which is lossy, so they are not exactly what the env gave. Minari "
            "keeps them exact with jpeg_encoding=False."
        )
    if counts["without spaces"]:
        notices.append(
            "The source does not state its spaces, and its env is not built to find them. Values are as they were "
            "stored, and replay needs the env or both spaces."
        )
    if counts["short infos"] and not whole.infos_with:
        notices.append(
            f"In {count(counts['short infos'], 'episode')}, infos have an entry for each step, and not for each "
            "observation. They are taken to be what the steps returned. If they begin with the reset's, convert again "
            "with --infos-with obs (infos_with='obs')."
        )
    if counts["unplaced infos"]:
        notices.append(
            f"In {count(counts['unplaced infos'], 'episode')}, the length of some infos does not tell which steps they "
            f"are of. They are whole under 'infos' in the column {EPISODE_METADATA}, in the episode's first row."
        )
    if counts["empty"]:
        notices.append(f"Left out {count(counts['empty'], 'episode')} without a step.")
    return notices
