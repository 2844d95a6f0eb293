"""`convert`: another program's recordings into a dataset. Each format's own reading is in `interchange`."""

import hashlib
import pkgutil
import warnings
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from rlrecord.building.builder import build_dataset
from rlrecord.common.arguments import whole_number
from rlrecord.dataset.scan import Scan
from rlrecord.errors import ConfigError, ConversionError, RLRecordError, RLRecordWarning
from rlrecord.format.footer import TERMINALS_RESET
from rlrecord.interchange.d4rl.names import renames
from rlrecord.interchange.files import SourceFile
from rlrecord.interchange.formats import SOURCE_FORMATS
from rlrecord.interchange.protocols import ConversionTask, SourceFormat
from rlrecord.interchange.rllib_files.columns.tuples import SPACES
from rlrecord.interchange.rllib_files.limits import MAX_LINE_BYTES
from rlrecord.jobs.options import check_options, choose_runner
from rlrecord.storage.files.location import Location, PathLike
from rlrecord.storage.listing import Paths, parse_paths


@dataclass(frozen=True)
class Conversion:
    """What `convert` did.

    Attributes:
        steps: The rows of the dataset.
        files: The source files.
        skipped_lines: Bad lines or rows left out by `skip_bad`.
        skipped_files: Files that `skip_bad` left out, whole or from some point on.
        cut_short: Last lines left out because their writer did not finish them.
        already_done: The destination held these same files already, so they were not read again.

    Example:
        >>> with open("steps.json", "w") as file:
        ...     print('{"obs": [0.5], "actions": 1, "rewards": 1.0, "terminateds": true}', file=file)
        >>> rlrecord.convert("steps.json", "runs/steps")
        Conversion(steps=1, files=1, skipped_lines=0, skipped_files=0, cut_short=0, already_done=False)
    """

    steps: int
    files: int
    skipped_lines: int = 0
    skipped_files: int = 0
    cut_short: int = 0
    already_done: bool = False


def convert(
    source: Paths,
    destination: PathLike,
    *,
    storage_options: Mapping[str, Any] | None = None,
    skip_bad: bool = False,
    infos_with: Literal["obs", "new_obs"] | None = None,
    tuples: str | Collection[str] = (),
    max_episode_steps: int | None = None,
    terminals_reset: bool = True,
    derive_new_obs: bool = False,
    max_line_bytes: int = MAX_LINE_BYTES,
    check_memory: bool = True,
    ray: bool = False,
    progress: Callable[[int, int], None] | None = None,
) -> Conversion:
    """Turn RLlib's own recordings, Minari's datasets or D4RL's into a new dataset, which appears whole or not at all.

    Args:
        source: A file, a folder, a glob or an fsspec URL, or a list of those. It is only read. A Minari dataset is
            given by its folder.
        destination: A folder or a URL that does not exist yet, or is empty.
        storage_options: Options for the file system of whichever of the two is a URL.
        skip_bad: Leave out lines that cannot be converted, with a warning that counts them.
        infos_with: Which observation the source's `infos` came with. By default `new_obs` in files
            that have `dones`, as RLlib wrote them then, and for Minari's infos that lack one entry; otherwise `obs`.
        tuples: Values of a Tuple space, such as `"actions"` or `"obs.pair"`, where the files cannot show it.
        max_episode_steps: The env's time limit, for steps under D4RL's names that have no `timeouts`.
        terminals_reset: False if the env went on after D4RL's `terminals`, as in AntMaze.
        derive_new_obs: Where D4RL's `next_observations` is missing, take `new_obs` from the next row. An episode's
            last step has none, and is left out unless it is terminal.
        max_line_bytes: The longest line that is read. It may unpack to twice as much.
        check_memory: Refuse a line that needs more memory than is free, before the machine swaps or kills the process.
        ray: Spread the files over the Ray cluster.
        progress: Called at intervals with the bytes that are done, and the total, which grows if files
            have to be read again.

    Returns:
        A `Conversion`, with the numbers of steps and files, and of what was left out.

    Raises:
        ConversionError: A source is broken, has no step, or has a line that does not fit in memory.
        ConfigError: An argument is wrong, or the destination holds something else.

    Example:
        >>> import json
        >>> batch = {"type": "SampleBatch", "obs": [0, 1], "rewards": [1.0, 0.5], "terminateds": [False, True]}
        >>> with open("old.json", "w") as file:
        ...     json.dump(batch, file)
        >>> rlrecord.convert("old.json", "runs/old").steps
        2
        >>> rlrecord.open("runs/old").summary()["return"].tolist()
        [1.5]
        >>> rlrecord.convert("old.json", "runs/old").already_done
        True
    """
    check_options(None, check_memory=check_memory, terminals_reset=terminals_reset, derive_new_obs=derive_new_obs)
    if max_episode_steps is not None:
        max_episode_steps = whole_number("max_episode_steps", max_episode_steps, 1)
    if infos_with not in (None, "obs", "new_obs"):
        raise ConfigError(f"infos_with is {infos_with!r}; expected 'obs', 'new_obs' or None.")
    max_line_bytes = whole_number("max_line_bytes", max_line_bytes, 1)
    tuple_names = sorted({tuples} if isinstance(tuples, str) else set(map(str, tuples)))
    if any(name.partition(".")[0] not in SPACES.values() for name in tuple_names):
        raise ConfigError(f"tuples is {tuples!r}; expected 'obs', 'actions', or keys of them such as 'obs.pair'.")
    target = Location.parse(destination, storage_options)
    if isinstance(source, list | tuple) and not source:
        raise ConfigError("The list of sources is empty. Give at least one file, folder or glob.")
    sources = parse_paths(source, storage_options)
    source_format = _format_of(sources)
    files = source_format.source_files(sources, target)
    d4rl_options = max_episode_steps, bool(terminals_reset), bool(derive_new_obs)
    whole = ConversionTask(files, {}, skip_bad, infos_with, tuple_names, max_line_bytes, check_memory, *d4rl_options)
    digest = _digest(files, skip_bad, infos_with, tuple_names, *whole.d4rl_options.items())
    if (steps := _steps_already_converted(destination, storage_options, digest, files)) is not None:
        return Conversion(steps, len(files), already_done=True)
    run = {"source": "converted", "converted_from": {"files": len(files), "digest": digest}}
    whole = whole._replace(run=run if terminals_reset else {**run, TERMINALS_RESET: False})
    with build_dataset(destination, storage_options, choose_runner(ray, ConversionError), progress) as builder:
        converted = source_format.convert_files(whole, builder)
        if not converted.steps:
            name = str(files[0].location) if len(files) == 1 else f"the {len(files)} files from {files[0].location} on"
            cause = f" ({converted.first_problem})" if converted.first_problem else ""
            raise ConversionError(f"There is no step in {name}{cause}. Nothing was written.")
        for attempt in converted.attempts:
            builder.keep(attempt)
    for notice in converted.notices:
        warnings.warn(notice, RLRecordWarning, stacklevel=2)
    left_out = (converted.skipped_lines, converted.skipped_files, converted.cut_short)
    return Conversion(converted.steps, len(files), *left_out)


def _format_of(sources: list[Location]) -> SourceFormat:
    def name_of(source: Location) -> str:
        return next(name for name, module in SOURCE_FORMATS.items() if pkgutil.resolve_name(module).recognises(source))

    name, *others = sorted(set(map(name_of, sources)))
    if others:
        raise ConfigError(f"The sources are of different formats, {name} and {others[0]}. Convert them apart.")
    source_format: SourceFormat = pkgutil.resolve_name(SOURCE_FORMATS[name])
    return source_format


def _digest(files: list[SourceFile], *options: Any) -> str:
    """Names a conversion by its files and the options that affect its steps. Datasets hold it, so never change it."""
    described = [(file.location.short_url, file.size, file.stamp) for file in files]
    return hashlib.sha256(ascii((described, options)).encode()).hexdigest()[:32]


def _steps_already_converted(
    destination: PathLike, storage_options: Mapping[str, Any] | None, digest: str, files: list[SourceFile]
) -> int | None:
    """The destination's steps if it is the whole conversion that `digest` names, or None if it is something else."""
    try:
        scan = Scan.open(destination, storage_options)
    except RLRecordError:
        return None
    footers = [source.footer for source in scan.sources]
    if any(footer.run.get("converted_from", {}).get("digest") != digest for footer in footers):
        return None
    # The first release kept D4RL's names, and so did not see the ends of episodes.
    if any(renames({str(column.path[0]) for column in footer.columns.values()}) for footer in footers):
        raise ConfigError(
            f"{scan.name} was converted from these files by a release that did not know D4RL's column names, so its "
            "episodes may be joined. Convert to a new folder, or delete that one first."
        )
    by_task = {footer.writer_id: footer.run["converted_share"] for footer in footers if "converted_share" in footer.run}
    stated = [sum(totals[key] for totals in by_task.values()) for key in ("steps", "bytes")]
    if stated != [scan.rows, sum(file.size for file in files)]:
        raise ConfigError(
            f"{scan.name} was converted from these files, but its own files are no longer those that were written, "
            "so steps may be missing. Convert to a new folder, or delete that one first."
        )
    return scan.rows
