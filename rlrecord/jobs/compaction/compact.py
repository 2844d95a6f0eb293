"""Merging datasets into large files with whole episodes together."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from rlrecord.building.builder import build_dataset
from rlrecord.common.arguments import whole_number
from rlrecord.dataset.dataset import Dataset, open, scan_of
from rlrecord.dataset.trajectories.index import index_trajectories
from rlrecord.errors import ConfigError, RLRecordWarning, WriteError
from rlrecord.jobs.compaction.files import write_compacted
from rlrecord.jobs.options import check_options, choose_runner
from rlrecord.jobs.saving.keys import order_tells_apart
from rlrecord.jobs.saving.save import prepare_copy
from rlrecord.jobs.sources import check_apart
from rlrecord.storage.files.location import Location, PathLike


class Compaction(NamedTuple):
    """What `compact` did.

    Attributes:
        rows: The steps of the new dataset.
        files_before: The sources' files and journals.
        files: The files of the new dataset.
        bytes_before: The size of the sources.
        bytes: The size of the new dataset.

    Example:
        >>> done = rlrecord.compact("runs/demo", "merged")
        >>> done.rows, done.files_before, done.files
        (5, 1, 1)
    """

    rows: int
    files_before: int
    files: int
    bytes_before: int
    bytes: int


def compact(
    source: PathLike | Dataset | Sequence[PathLike | Dataset],
    destination: PathLike,
    *,
    storage_options: Mapping[str, Any] | None = None,
    typed_infos: bool = False,
    plain_encodings: bool = False,
    file_bytes: int = 256 * 2**20,
    skip_damaged: bool = False,
    ray: bool = False,
    progress: Callable[[int, int], None] | None = None,
) -> Compaction:
    """Merge recordings into a new dataset with large files and whole episodes together. It appears whole or not at all.

    Each row keeps its run and its meaning. All files get one schema, and a warning names any column whose types
    do not allow that.

    Args:
        source: A folder, a file, a glob, an fsspec URL or a `Dataset`, or a list of those. It is only read. Where
            filters leave steps out, the result is a derived dataset, as that of `Dataset.save` is.
        destination: A folder or a URL that does not exist yet, or is empty, outside the sources' datasets.
        storage_options: Options for the file system of whichever of the two is a URL.
        typed_infos: Add a Parquet column for each key of the infos, for SQL.
        plain_encodings: Use only the encodings and pages of Parquet 1.0, for readers such as Spark before 4.3.
            The files are larger.
        file_bytes: About how much goes in a file, counted before compression.
        skip_damaged: Leave out what fails its checksum, with a warning.
        ray: Write the files on the Ray cluster, a task for each.
        progress: Called after each file with the files that are written, and the total.

    Returns:
        A `Compaction`, with the number of steps, and the files and bytes before and after.

    Raises:
        ConfigError: An argument is wrong, the destination is not empty, or the sources have no steps.
        DamageError: A source fails a checksum, unless `skip_damaged` is set.

    Example:
        >>> rlrecord.compact("runs/demo", "merged", typed_infos=True).rows
        5
        >>> import pyarrow.parquet as pq
        >>> pq.read_table("merged")["new_infos.won"].to_pylist()
        [True, True, True, False, False]
    """
    check_options(
        progress, typed_infos=typed_infos, plain_encodings=plain_encodings, skip_damaged=skip_damaged, ray=ray
    )
    file_bytes = min(whole_number("file_bytes", file_bytes, 1), 2**62)
    target = Location.parse(destination, storage_options)
    scan = scan_of(open(source, storage_options=storage_options, skip_damaged=skip_damaged))
    check_apart(scan, target)
    with build_dataset(destination, storage_options, choose_runner(ray, WriteError), progress) as builder:
        if not scan.rows:
            raise ConfigError(f"{scan.name} has no steps that are selected, so there is nothing to compact.")
        is_whole = scan.rows == sum(file.footer.group_rows[group] for file, group in scan.groups)
        if not is_whole or order_tells_apart(index := index_trajectories(scan)):
            index, notices = prepare_copy(scan, target, builder)
            for notice in notices:
                warnings.warn(notice, RLRecordWarning, stacklevel=2)
        files, size = write_compacted(
            index, builder, file_bytes, typed_infos=typed_infos, plain_encodings=plain_encodings
        )
    sizes = {file.location: file.size for file in scan.sources}
    return Compaction(scan.rows, len(sizes), files, sum(sizes.values()), size)
