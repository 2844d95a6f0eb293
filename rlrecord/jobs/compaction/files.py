"""Planning and writing all the files of a new dataset, as `compact` and `save` both do."""

import contextlib
from functools import partial

import pyarrow as pa

from rlrecord.building.builder import DatasetBuilder
from rlrecord.dataset.chunk import Chunk
from rlrecord.dataset.tables.infos import Expanded, KeyLimit, expand, key_types
from rlrecord.dataset.tables.typed import typed, witnesses
from rlrecord.dataset.trajectories.index import Trajectories
from rlrecord.format.leaves import INFO_COLUMNS
from rlrecord.jobs.compaction.file import FilesInTurn, write_file
from rlrecord.jobs.compaction.one_schema import absent_fields
from rlrecord.jobs.compaction.plan import FilePlan, plan_compaction


def write_compacted(
    index: Trajectories,
    builder: DatasetBuilder,
    file_bytes: int,
    *,
    typed_infos: bool = False,
    plain_encodings: bool = False,
) -> tuple[int, int]:
    """Write the rows of an index, whose chunks must be whole row groups. Returns how many files and bytes they made."""
    plans = plan_compaction(index, file_bytes)
    if typed_infos:
        _add_info_fields(plans, index.chunks, builder)
    _add_absent_fields(plans)
    if not builder.runner.is_local:
        return len(plans), builder.write_files(partial(write_file, plain_encodings=plain_encodings), plans)
    with contextlib.closing(FilesInTurn(plans, plain_encodings=plain_encodings)) as write:
        return len(plans), builder.write_files(write, plans)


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
