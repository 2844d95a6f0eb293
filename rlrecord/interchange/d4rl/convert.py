"""D4RL's HDF5, and `.npz` files under its names, as a `SourceFormat`. Each file is a run, and a task."""

import contextlib
import itertools
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from rlrecord.building.builder import DatasetBuilder
from rlrecord.building.tasks import OnAdvance
from rlrecord.common.plain import plain
from rlrecord.common.trees import tree_leaves
from rlrecord.format.batch import DEFAULT_POLICY, Batch, Part
from rlrecord.interchange.arrays import AS_IN_THE_ENV, StoredArray, block_rows, converting, info_rows
from rlrecord.interchange.d4rl.episodes import EpisodeCutter, episode_notices
from rlrecord.interchange.d4rl.names import renames
from rlrecord.interchange.d4rl.npz import open_npz
from rlrecord.interchange.files import FileNames, SourceFile, run_ids
from rlrecord.interchange.finding import find_files
from rlrecord.interchange.hdf5 import arrays_in, open_hdf5
from rlrecord.interchange.protocols import EPISODE_KEYS, ConversionTask, Converted, no_episodes_notices
from rlrecord.interchange.rllib_files.limits import BadRecord
from rlrecord.interchange.rllib_files.records import SourcePath, nest_paths
from rlrecord.storage.files.location import Location

_FILES = FileNames((".hdf5", ".h5", ".hdf", ".npz"))
#: These have a row for each step, or the file is broken.
_STEP_KEYS = ("obs", "new_obs", "actions", "rewards", *EPISODE_KEYS)

#: A file's arrays, by the names of the groups that lead to each, and its own.
FileArrays = dict[SourcePath, StoredArray]


class _FileResult(NamedTuple):
    steps: int
    #: As `EpisodeCutter` has them.
    counts: Counter[str]
    #: The steps that have neither flags nor ids.
    unmarked_steps: int
    #: The names of the arrays that are neither steps nor single values.
    left_out: list[str]


def recognises(source: Location) -> bool:
    return source.name.lower().endswith(_FILES.suffixes)


def source_files(sources: list[Location], destination: Location) -> list[SourceFile]:
    return find_files(sources, destination, _FILES)


def convert_files(whole: ConversionTask, builder: DatasetBuilder) -> Converted:
    ids = run_ids({str(file.location): file.location.name.rpartition(".")[0] for file in whole.files})
    tasks = [whole._replace(files=[file], run={**whole.run, "id": ids[str(file.location)]}) for file in whole.files]
    attempts = builder.attempt(_convert_file, tasks, [task.size for task in tasks])
    results = [attempt.result for attempt in attempts]
    notices = episode_notices(sum((result.counts for result in results), Counter[str]()))
    notices += no_episodes_notices(sum(result.unmarked_steps for result in results))
    if left_out := list(dict.fromkeys(name for result in results for name in result.left_out)):
        listed = ", ".join(left_out[:8]) + (f" and {len(left_out) - 8} more" if len(left_out) > 8 else "")
        notices.append(f"These arrays do not have a row for each step, and were left out: {listed}.")
    return Converted(attempts, sum(result.steps for result in results), notices)


def _convert_file(task: ConversionTask, folder: Location, advance: OnAdvance) -> _FileResult:
    (file,) = task.files
    cutter, unmarked_steps = EpisodeCutter(task), 0
    with converting(file.location), _open_arrays(file) as arrays, task.writer(folder) as writer:
        columns, rows, others = _step_columns(arrays)
        facts = {"/".join(path): plain(array[()], strict=True) for path, array in others.items() if not array.shape}
        writer.describe(run={"d4rl": facts}, policies={DEFAULT_POLICY: AS_IN_THE_ENV})
        size = block_rows(columns.values())
        starts = range(0, rows, size)
        blocks = ({path: array[start : start + size] for path, array in columns.items()} for start in starts)
        for block, following in itertools.pairwise(itertools.chain(blocks, [None])):
            assert block is not None
            steps = nest_paths(cutter.cut(block, following))
            kept = len(next(leaf for _, leaf in tree_leaves(steps)))
            if "infos" in steps:
                steps["new_infos" if task.infos_with == "new_obs" else "infos"] = info_rows(steps.pop("infos"), kept)
            if kept:
                writer.write_batch(Batch([Part(steps)]))
            unmarked_steps += kept if steps.keys().isdisjoint(EPISODE_KEYS) else 0
            advance(file.size // len(starts))
        if not writer.steps:
            raise BadRecord("there is no step in it")
    left_out = ["/".join(path) for path, array in others.items() if array.shape]
    return _FileResult(writer.steps, cutter.counts, unmarked_steps, left_out)


@contextlib.contextmanager
def _open_arrays(file: SourceFile) -> Iterator[FileArrays]:
    if file.location.name.lower().endswith(".npz"):
        with open_npz(file) as arrays:
            _check_names([path[0] for path in arrays])
            yield dict(arrays)
    else:
        with open_hdf5(file) as root:
            _check_names(list(root))
            yield dict(tree_leaves(arrays_in(root)))


def _check_names(names: list[str]) -> None:
    """Refuse a file that is not D4RL's, and say whose it is where that is known."""
    if "actions" in names and ("observations" in names or "obs" in names):
        return
    if {"columns", "num_episodes"} <= set(names):
        raise BadRecord(
            "it is a dump of d3rlpy's, which is not read. Load it with d3rlpy, and give its episodes to a Writer"
        )
    if "episode_0" in names:
        raise BadRecord("it is part of a Minari dataset. Convert the folder that has its metadata.json too")
    found = ", ".join(dict.fromkeys(names))[:200] or "nothing"
    raise BadRecord(f"it is neither D4RL's nor Minari's: expected the arrays observations and actions, found {found}")


def _step_columns(arrays: FileArrays) -> tuple[FileArrays, int, FileArrays]:
    """The arrays with a row for each step, under a dataset's names; the number of steps; and the other arrays."""
    ours = renames({path[0] for path in arrays})
    first, shape = next(((path, array.shape) for path, array in arrays.items() if path[0] == "actions"), ((), ()))
    if not shape:
        raise BadRecord("actions is no array")
    columns, others = {}, {}
    for path, array in arrays.items():
        key = ours.get(path[0], path[0])
        renamed = (key, *path[1:])
        if array.shape[:1] == shape[:1] and key != "metadata":
            columns[renamed] = array
        elif key in _STEP_KEYS:
            rows = array.shape[0] if array.shape else "no"
            raise BadRecord(f"{'/'.join(first)} has {shape[0]} rows but {'/'.join(path)} has {rows}")
        else:
            others[path] = array
    return columns, shape[0], others
