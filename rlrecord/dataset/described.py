"""Reading a value whose meaning each file states for itself, such as an action's units, into one set of arrays."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from rlrecord.common.arrays import Array
from rlrecord.common.trees import map_tree, tree_leaves
from rlrecord.dataset.chunk import Chunk
from rlrecord.dataset.progress import each_chunk
from rlrecord.dataset.scan import Scan
from rlrecord.dataset.tables import tables
from rlrecord.errors import QueryError
from rlrecord.format.batch import Id
from rlrecord.format.columns import Column
from rlrecord.format.decode import nest
from rlrecord.format.footer import Origin
from rlrecord.storage.footers import Source

#: Given the names of columns, gives some rows of each.
ReadColumns = Callable[[list[str]], dict[str, Array]]


class Meaning(NamedTuple):
    """What a file says of its values. It is small, so that each `Trajectory` can keep those of its files.

    Attributes:
        columns: Those that some part has written, without any that the file has only to agree with others.
    """

    run_id: str
    policy_id: Id
    file: str
    policy: dict[str, Any]
    api_stack: str | None
    origin: Origin
    columns: dict[str, Column]
    run: Mapping[str, Any] = {}

    @property
    def transforms(self) -> dict[str, Any]:
        return self.policy.get("transforms") or {}

    @property
    def subject(self) -> str:
        return f"policy {self.policy_id!r} in {self.file}"

    def read(self, key: str, read_columns: ReadColumns) -> Any:
        """A top-level column in its nesting, or None if the file lacks it."""
        names = [name for name, column in self.columns.items() if column.path[0] == key]
        return nest(read_columns(names), self.columns).get(key) if names else None


def describe_sources(scan: Scan, chunks: Iterable[Chunk]) -> dict[int, Meaning]:
    """The description of the source of each of these chunks of a scan, by its `id`.

    A file that does not describe its policy takes the description in its writer's other files of the same run.
    Another writer's says nothing of these rows: it may have stored the same policy's actions in other units.
    """

    def key(source: Source) -> tuple[str, str, str]:
        return source.footer.writer_id, source.footer.run_id, str(source.footer.policy_id)

    sources = {id(chunk.source): chunk.source for chunk in chunks}.values()
    others = () if all(source.footer.policy for source in sources) else reversed(scan.groups)
    stated = {key(source): source.footer.policy for source, _ in others if source.footer.policy}
    descriptions = {}
    for source in sources:
        footer = source.footer
        written = {name for layout in footer.layouts for name in layout.index}
        descriptions[id(source)] = Meaning(
            footer.run_id,
            footer.policy_id,
            str(source.location),
            footer.policy or stated.get(key(source), {}),
            footer.run.get("api_stack"),
            footer.origin,
            {name: column for name, column in footer.columns.items() if name in written},
            footer.run,
        )
    return descriptions


def join_chunks(scan: Scan, noun: str, read: Callable[[Chunk, Meaning], Any]) -> Any:
    """The nested arrays that `read` makes of each chunk, end to end."""
    chunks = [chunk for _, chunk in each_chunk(scan.chunks, f"Reading {noun}")]
    # Without rows, any row group of the policy still gives the shapes.
    chunks = chunks or [Chunk(source, 0) for source in scan.sources[:1]]
    if not chunks:
        raise QueryError(f"No policy meets all the filters, so there are no {noun}.")
    descriptions = describe_sources(scan, chunks)
    values = [read(chunk, descriptions[id(chunk.source)]) for chunk in chunks]
    return map_tree(lambda rows: rows[: scan.rows], join_values(values, [chunk.policy_id for chunk in chunks], noun))


def join_values(values: Sequence[Any], policy_ids: Sequence[Id], noun: str) -> Any:
    """Nested arrays end to end, given whose each is."""
    shapes = [{path: rows.shape[1:] for path, rows in tree_leaves(value)} for value in values]
    if any(shape != shapes[0] for shape in shapes):
        kinds = {
            f"{map_tree(lambda rows: list(rows.shape[1:]), value)} for policy {policy_id!r}"
            for value, policy_id in zip(values, policy_ids, strict=True)
        }
        choices = "policy_id=..." if len(set(policy_ids)) > 1 else "run=...) or filter(agent_id=..."
        raise QueryError(
            f"The {noun} have shapes that fit no one array: {'; '.join(sorted(kinds))}. "
            f"Choose one with filter({choices})."
        )
    return map_tree(lambda *rows: tables.concatenate(rows), *values)


def lacks_rows(value: Any) -> bool:
    """Whether a nested column is missing in any of its rows."""
    return any(
        np.ma.is_masked(rows) or (rows.dtype == object and any(row is None for row in rows))
        for _, rows in tree_leaves(value)
    )
