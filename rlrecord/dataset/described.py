"""Reading a value whose meaning each file states for itself, such as an action's units, into one set of arrays."""

from collections.abc import Callable
from typing import Any

from rlrecord.common.trees import map_tree, tree_leaves
from rlrecord.dataset.chunk import Chunk
from rlrecord.dataset.progress import each_chunk
from rlrecord.dataset.scan import Scan
from rlrecord.dataset.tables import tables
from rlrecord.errors import QueryError
from rlrecord.format.decode import nest
from rlrecord.format.footer import Footer


def join_chunks(scan: Scan, noun: str, read: Callable[[Chunk, dict[str, Any]], Any]) -> Any:
    """The nested arrays of all chunks, end to end. `read` gets each chunk with the description of its policy."""
    chunks = [chunk for _, chunk in each_chunk(scan.chunks, f"Reading {noun}")]
    # Without rows, any row group of the policy still gives the shapes.
    chunks = chunks or [Chunk(source, 0) for source in scan.sources[:1]]
    if not chunks:
        raise QueryError(f"No policy meets all the filters, so there are no {noun}.")
    values = [read(chunk, policy_of(chunk.footer, scan)) for chunk in chunks]
    shapes = [{path: rows.shape[1:] for path, rows in tree_leaves(value)} for value in values]
    if any(shape != shapes[0] for shape in shapes):
        kinds = {
            f"{map_tree(lambda rows: list(rows.shape[1:]), value)} for policy {chunk.policy_id!r}"
            for value, chunk in zip(values, chunks, strict=True)
        }
        raise QueryError(
            f"The {noun} have shapes that fit no one array: {'; '.join(sorted(kinds))}. "
            "Choose one with filter(policy_id=...)."
        )
    return map_tree(lambda *rows: tables.concatenate(rows)[: scan.rows], *values)


def read_key(chunk: Chunk, key: str) -> Any:
    """A top-level column of a chunk's selected rows, in its nesting, or None if the file lacks it."""
    names = [name for name, column in chunk.footer.columns.items() if column.path[0] == key]
    return nest(chunk.numpy(names), chunk.footer.columns).get(key) if names else None


def policy_of(footer: Footer, scan: Scan) -> dict[str, Any]:
    """A file's description of its policy. One without any takes that of its writer's other files of the same run.

    Another writer's says nothing of these rows: it may have stored the same policy's actions in other units.
    """
    if footer.policy:
        return footer.policy
    key = footer.writer_id, footer.run_id, str(footer.policy_id)
    footers = (source.footer for source, _ in scan.groups)
    return next((f.policy for f in footers if f.policy and (f.writer_id, f.run_id, str(f.policy_id)) == key), {})
