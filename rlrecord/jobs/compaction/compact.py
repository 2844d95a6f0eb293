"""Merging datasets into large files with whole episodes together."""

import contextlib
import os
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import pyarrow as pa

from rlrecord.building.builder import DatasetBuilder, build_dataset
from rlrecord.common.arguments import whole_number
from rlrecord.dataset.chunk import Chunk
from rlrecord.dataset.scan import Scan, warn_of_damage
from rlrecord.dataset.tables.infos import Expanded, KeyLimit, expand, key_types
from rlrecord.dataset.tables.typed import typed, witnesses
from rlrecord.dataset.trajectories.index import index_trajectories
from rlrecord.errors import ConfigError, WriteError
from rlrecord.format.leaves import INFO_COLUMNS
from rlrecord.jobs.compaction.file import FilesInTurn, write_file
from rlrecord.jobs.compaction.one_schema import absent_fields
from rlrecord.jobs.compaction.plan import FilePlan, plan_compaction
from rlrecord.jobs.options import check_options, choose_runner
from rlrecord.storage.files.location import JOURNAL_FOLDER, POLICY_PREFIX, Location, PathLike
from rlrecord.storage.listing import Paths, parse_paths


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
    source: Paths,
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
        source: A folder, a file, a glob or an fsspec URL, or a list of those. It is only read.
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
    _check_apart(parse_paths(source, storage_options), target)
    with build_dataset(destination, storage_options, choose_runner(ray, WriteError), progress) as builder:
        scan = Scan.open(source, storage_options, warn_of_damage if skip_damaged else None)
        files = {file.location: file.size for file in scan.sources}
        # A glob or a policy's folder does not name the datasets that it reaches into.
        folders = {file.parent for file in files if file.parent.name.startswith((POLICY_PREFIX, JOURNAL_FOLDER))}
        _check_apart([folder.parent for folder in folders], target)
        if not scan.rows:
            raise ConfigError(f"{scan.name} has no steps, so there is nothing to compact.")
        plans = plan_compaction(index_trajectories(scan), file_bytes)
        if typed_infos:
            _add_info_fields(plans, scan.chunks, builder)
        _add_absent_fields(plans)
        if ray:
            size = builder.write_files(partial(write_file, plain_encodings=plain_encodings), plans)
        else:
            with contextlib.closing(FilesInTurn(plans, plain_encodings=plain_encodings)) as write:
                size = builder.write_files(write, plans)
    return Compaction(scan.rows, len(files), len(plans), sum(files.values()), size)


def _check_apart(sources: list[Location], destination: Location) -> None:
    def real(location: Location) -> str:
        return (os.path.realpath(location.path) if location.is_local else str(location)).rstrip("/") + "/"

    for source in sources:
        if real(destination).startswith(real(source)):
            raise ConfigError(
                f"{destination} is inside {source}, which would then hold every step twice. Choose a folder outside it."
            )


def _add_info_fields(plans: list[FilePlan], chunks: list[Chunk], builder: DatasetBuilder) -> None:
    """Give the plans a column for each key of their policy's infos, in a type that the policies share if they can."""
    samples: dict[str, list[Expanded]] = {}
    limit = KeyLimit()
    for chunk, (sample, counted) in zip(chunks, builder.compute(_info_sample, chunks), strict=True):
        limit.add(counted.rows, counted.rows_with)
        samples.setdefault(str(chunk.policy_id), []).append(sample)
    policy_types = {policy: key_types(of_policy) for policy, of_policy in samples.items()}
    for name, common in key_types(sample for of_policy in samples.values() for sample in of_policy).items():
        holders = [types for types in policy_types.values() if name in types]
        # Text holds anything, but one policy's numbers would be of no use as text.
        if _innermost(common) != pa.string() or all(_innermost(t[name]) in (pa.string(), pa.null()) for t in holders):
            for types in holders:
                types[name] = common
    for plan in plans:
        for name, kind in policy_types.get(str(plan.footer.policy_id), {}).items():
            if name not in plan.footer.columns:  # An info that was written as a dict of arrays has its columns already.
                plan.info_fields.append(pa.field(name, kind))


def _innermost(kind: pa.DataType) -> pa.DataType:
    return _innermost(kind.value_type) if pa.types.is_list(kind) else kind


def _add_absent_fields(plans: list[FilePlan]) -> None:
    files = [(str(plan.footer.policy_id), [*plan.footer.schema, *plan.info_fields]) for plan in plans]
    for plan, fields in zip(plans, absent_fields(files), strict=True):
        plan.absent_fields.extend(fields)


def _info_sample(chunk: Chunk) -> tuple[Expanded, KeyLimit]:
    """For each key of the chunk's infos, a few values that need the type that all of them do; and the keys' counts."""
    expanded = expand(chunk, INFO_COLUMNS, limit=(limit := KeyLimit()))
    return {name: typed(witnesses(array)) for name, array in expanded.items()}, limit
