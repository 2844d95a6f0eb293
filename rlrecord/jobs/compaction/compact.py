"""Merging datasets into large files with whole episodes together."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import pyarrow as pa

from rlrecord.building.draft import new_dataset
from rlrecord.dataset.chunk import Chunk
from rlrecord.dataset.scan import Scan, warn_of_damage
from rlrecord.dataset.tables.infos import expand
from rlrecord.dataset.tables.typed import common_type, witnesses
from rlrecord.dataset.trajectories.index import index_trajectories
from rlrecord.errors import ConfigError, WriteError
from rlrecord.format.leaves import INFO_COLUMNS
from rlrecord.jobs.compaction.file import write_file
from rlrecord.jobs.compaction.plan import FilePlan, plan_compaction
from rlrecord.storage.files import store
from rlrecord.storage.files.location import JOURNAL_FOLDER, POLICY_PREFIX, Location, PathLike
from rlrecord.storage.listing import Paths, parse_paths

#: Like `map`, but it may give the results in any order.
Mapper = Callable[[Callable[[Any], Any], Sequence[Any]], Iterable[Any]]


class Compacted(NamedTuple):
    rows: int
    files_before: int
    files: int
    bytes_before: int
    bytes: int


def compact(
    sources: Paths,
    dest: PathLike,
    *,
    storage_options: Mapping[str, Any] | None = None,
    file_bytes: int = 256 * 2**20,
    typed_infos: bool = False,
    skip_damaged: bool = False,
    mapper: Mapper = map,
    on_file: Callable[[int], None] = lambda total: None,
) -> Compacted:
    """Write the steps of `sources`, which are not changed, as a new dataset.

    Args:
        file_bytes: About how much goes in a file, counted before compression.
        on_file: Called after each file is written, with the number of files in all.
    """
    destination = Location.parse(dest, storage_options)
    _check_apart(parse_paths(sources, storage_options), destination)
    with new_dataset(dest, storage_options) as draft:
        root = Location.parse(draft, storage_options)
        scan = Scan.open(sources, storage_options, warn_of_damage if skip_damaged else None)
        # A glob or a policy's folder does not name the datasets that it reaches into.
        folders = {source.location.parent for source in scan.sources}
        _check_apart([f.parent for f in folders if f.name.startswith((POLICY_PREFIX, JOURNAL_FOLDER))], destination)
        if not scan.rows:
            raise ConfigError(f"{scan.name} has no steps, so there is nothing to compact.")
        plans = plan_compaction(index_trajectories(scan), file_bytes)
        if typed_infos:
            plans = _with_typed_infos(plans, scan.chunks, mapper)
        size = 0
        for target, written in mapper(write_file, [(root, plan) for plan in plans]):
            with store.writing(root):
                if not store.exists(root / target):
                    raise WriteError(
                        "A file that another node wrote cannot be seen from this one. "
                        "Choose a destination that all nodes share, such as an s3:// URL."
                    )
            size += written
            on_file(len(plans))
    files = len({source.location for source in scan.sources})
    return Compacted(scan.rows, files, len(plans), sum(source.size for source in scan.sources), size)


def _check_apart(sources: list[Location], dest: Location) -> None:
    def real(location: Location) -> str:
        return (os.path.realpath(location.path) if location.is_local else str(location)).rstrip("/") + "/"

    for source in sources:
        if real(dest).startswith(real(source)):
            raise ConfigError(
                f"{dest} is inside {source}, which would then hold every step twice. Choose a folder outside it."
            )


def _with_typed_infos(plans: list[FilePlan], chunks: list[Chunk], mapper: Mapper) -> list[FilePlan]:
    """Every file of a policy gets the keys of all of them."""
    found: dict[str, dict[str, list[list[Any]]]] = {}
    for number, keys in sorted(mapper(_info_keys, list(enumerate(chunks))), key=lambda result: result[0]):
        for name, samples in keys.items():
            found.setdefault(str(chunks[number].policy_id), {}).setdefault(name, []).append(samples)
    types = {policy: {name: common_type(own) for name, own in keys.items()} for policy, keys in found.items()}
    typed = []
    for plan in plans:
        # An info that was written as a dict of arrays has its columns already.
        own = types.get(str(plan.footer.policy_id), {})
        fields = [pa.field(name, kind) for name, kind in own.items() if name not in plan.footer.columns]
        typed.append(replace(plan, info_fields=fields))
    return typed


def _info_keys(numbered: tuple[int, Chunk]) -> tuple[int, dict[str, list[Any]]]:
    number, chunk = numbered
    return number, {name: witnesses(array) for name, array in expand(chunk, INFO_COLUMNS).items()}
