"""One episode of Minari's, from either kind of storage, as blocks of the same form."""

import contextlib
import mmap
import shutil
import tempfile
from collections.abc import Callable, Iterator
from typing import IO, Any, NamedTuple

import numpy as np
import pyarrow as pa

from rlrecord.common.trees import map_tree, tree_leaves
from rlrecord.interchange.arrays import block_rows, info_rows
from rlrecord.interchange.files import SourceFile, open_file
from rlrecord.interchange.hdf5 import arrays_in
from rlrecord.interchange.minari_files.conventions import TUPLE_PREFIX
from rlrecord.interchange.rllib_files.limits import BadRecord, Budget
from rlrecord.interchange.rllib_files.parsing.ray_tables import read_table

#: The members of an episode with a row for each step. `observations` has one more.
STEP_KEYS = ("actions", "rewards", "terminations", "truncations")


class EpisodeBlock(NamedTuple):
    """Consecutive steps of an episode, as they are stored: images may be JPEG, and tensors flat."""

    #: `observations` and the `STEP_KEYS`, each an array or dicts and tuples of arrays.
    columns: dict[str, Any]
    #: The info that came with each observation, or None if the episode has no infos.
    infos: list[Any] | None


class Hdf5Episode:
    """An episode's group.

    Attributes:
        metadata: Its attributes, and under `infos` the unplaced infos.
        has_short_infos: Whether some info has a row for each step, and not for each observation.
        has_unplaced_infos: Whether the length of some info does not tell which steps it is of.
    """

    def __init__(self, group: Any) -> None:
        arrays = _with_tuples(arrays_in(group))
        _check_members(arrays)
        self._columns = {key: arrays[key] for key in ("observations", *STEP_KEYS)}
        self._steps = steps = next((array.shape[0] for _, array in tree_leaves(arrays["rewards"]) if array.shape), 0)
        for path, array in tree_leaves(self._columns):
            if array.shape[:1] != (expected := steps + (path[0] == "observations"),):
                name = "/".join(map(str, path))
                raise BadRecord(f"{name} has the shape {array.shape}, but {steps} rewards call for {expected} rows")
        infos = arrays.get("infos", {})
        self._infos = _pruned(infos, lambda array: array.shape[:1] in ((steps,), (steps + 1,)))
        self.has_short_infos = any(array.shape[0] == steps for _, array in tree_leaves(self._infos or {}))
        self.metadata = _nested_attributes(group)
        unplaced = _pruned(infos, lambda array: array.shape[:1] not in ((steps,), (steps + 1,)))
        self.has_unplaced_infos = unplaced is not None
        if unplaced:
            self.metadata["infos"] = map_tree(lambda array: array[()], unplaced)

    def blocks(self, decoded_bytes: int, infos_with: str) -> Iterator[EpisodeBlock]:
        """`decoded_bytes` is the size of a step's values in memory, and `infos_with` what short infos came with."""
        size = block_rows((array for _, array in tree_leaves((self._columns, self._infos or {}))), decoded_bytes)
        for start in range(0, self._steps, size):
            stop = min(start + size, self._steps)
            columns = {key: _read(self._columns[key], start, stop) for key in STEP_KEYS}
            columns["observations"] = _read(self._columns["observations"], start, stop + 1)
            yield EpisodeBlock(columns, self._infos and self._info_rows(start, stop + 1, infos_with))

    def _info_rows(self, start: int, stop: int, infos_with: str) -> list[Any]:
        """The infos of these observations. Short infos have nothing for the episode's first one, or for its last."""
        lag = int(infos_with == "new_obs")

        def rows_of(infos: Any, first: int, last: int) -> list[Any]:
            def read(array: Any) -> Any:
                shift = lag if array.shape[0] == self._steps else 0
                return array[first - shift : last - shift]

            return info_rows(map_tree(read, infos or {}), last - first)

        lacking = 0 if lag else self._steps
        if not self.has_short_infos or not start <= lacking < stop:
            return rows_of(self._infos, start, stop)
        edge = rows_of(_pruned(self._infos, lambda array: array.shape[0] > self._steps), lacking, lacking + 1)
        return edge + rows_of(self._infos, 1, stop) if lag else rows_of(self._infos, start, lacking) + edge


def _check_members(names: Any) -> None:
    if missing := [key for key in ("observations", *STEP_KEYS) if key not in names]:
        raise BadRecord(f"it has no {', '.join(missing)}")


def _read(arrays: Any, start: int, stop: int) -> Any:
    return map_tree(lambda array: array[start:stop], arrays)


def _with_tuples(node: Any) -> Any:
    if not isinstance(node, dict):
        return node
    names = [f"{TUPLE_PREFIX}{index}" for index in range(len(node))]
    if node and node.keys() == set(names):
        return tuple(_with_tuples(node[name]) for name in names)
    return {name: _with_tuples(inner) for name, inner in node.items()}


def _pruned(node: Any, keeps: Callable[[Any], bool]) -> Any:
    """The tree with only the arrays for which `keeps` is true, or None. A tuple that loses items becomes a dict."""
    if not isinstance(node, dict | tuple):
        return node if keeps(node) else None
    items = node.items() if isinstance(node, dict) else enumerate(node)
    kept = {key: pruned for key, inner in items if (pruned := _pruned(inner, keeps)) is not None}
    return (tuple(kept.values()) if isinstance(node, tuple) and len(kept) == len(node) else kept) or None


def _nested_attributes(group: Any) -> dict[str, Any]:
    """Minari stores a dict, such as the reset's options, as attributes with names like `options/goal`."""
    metadata: dict[str, Any] = {}
    for name, value in group.attrs.items():
        *parents, key = name.split("/")
        node = metadata
        for parent in parents:
            node = node.setdefault(parent, {})
            if not isinstance(node, dict):
                raise BadRecord(f"its attribute {parent} is both a value and a dict")
        node[key] = value
    return metadata


def table_blocks(file: SourceFile, decoded_bytes: int, budget: Budget) -> Iterator[EpisodeBlock]:
    """An episode's Arrow or Parquet file. It has a row for each observation, the last with padding for its step."""
    size, last_row = block_rows((), decoded_bytes), None
    with open_file(file) as stream:
        is_parquet = file.location.name.endswith(".parquet")
        for batch, schema in read_table(stream, budget) if is_parquet else _arrow_batches(file, stream):
            _check_members(schema.names)
            for start in range(0, len(batch), size):
                piece = batch.slice(start, size)
                piece.validate(full=True)
                table = pa.Table.from_batches([piece] if last_row is None else [last_row, piece])
                last_row = piece.take([len(piece) - 1])
                if len(table) > 1:
                    yield _table_block(table, schema)
    # Without this, a file that lost its last rows, or has them out of order, would lose a step and pass.
    if last_row is None or any(last_row[key][0].as_py() for key in STEP_KEYS[1:]):
        raise BadRecord("its last row is not the padding that Minari ends an episode with")


def _arrow_batches(file: SourceFile, stream: IO[bytes]) -> Iterator[tuple[pa.RecordBatch, pa.Schema]]:
    """The rows of an Arrow file, a few MiB at a time. One of its batches may take GiBs, so the file is mapped."""
    with contextlib.ExitStack() as stack:
        if not file.location.is_local:
            copy = stack.enter_context(tempfile.TemporaryFile(prefix="rlrecord-"))
            shutil.copyfileobj(stream, copy)
            copy.flush()
            stream = copy

        def mapped() -> pa.Buffer:
            return pa.py_buffer(mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ))

        # pyarrow hands an extension type to whatever class is registered for it, and some of Ray's unpickle.
        footer_size = int.from_bytes(mapped()[-10:-6].to_pybytes(), "little")
        if b"ARROW:extension:name" in mapped()[-10 - footer_size :].to_pybytes():
            raise BadRecord("it has an Arrow extension type, which Minari does not write")
        for number in range(pa.ipc.open_file(mapped()).num_record_batches):
            batch = pa.ipc.open_file(mapped()).get_batch(number)
            rows = len(batch)
            size = block_rows((), batch.get_total_buffer_size() // max(1, rows))
            for start in range(0, rows, size):
                # The pages that were read stay in memory as long as their mapping does, so each slice has its own.
                batch = pa.ipc.open_file(mapped()).get_batch(number)
                yield batch.slice(start, size), batch.schema


def _table_block(table: pa.Table, schema: pa.Schema) -> EpisodeBlock:
    columns = {key: _column(table[key][:-1].combine_chunks()) for key in STEP_KEYS}
    columns["observations"] = _column(table["observations"].combine_chunks())
    if "infos" not in schema.names:
        return EpisodeBlock(columns, None)
    return EpisodeBlock(columns, _table_infos(table["infos"].combine_chunks(), schema.field("infos")))


def _is_list(array: pa.Array) -> bool:
    return isinstance(array.type, pa.ListType | pa.FixedSizeListType | pa.LargeListType)


def _column(array: pa.Array) -> Any:
    """Arrays, in dicts for a struct. A list is a flat tensor."""
    if array.null_count:
        raise BadRecord("some of its steps have null for a value")
    if pa.types.is_struct(array.type):
        return {field.name: _column(inner) for field, inner in zip(array.type, array.flatten(), strict=True)}
    if _is_list(array):
        return _column(array.flatten()).reshape(len(array), -1)
    return array.to_numpy(zero_copy_only=False)


def _table_infos(array: pa.Array, field: pa.Field) -> list[Any]:
    """A value for each row. `field` is as it was declared, with the shape of a tensor."""
    if pa.types.is_struct(array.type) and not array.null_count:
        children = zip(field.type, array.flatten(), strict=True)
        return info_rows({child.name: _table_infos(inner, child) for child, inner in children}, len(array))
    if (shape := (field.metadata or {}).get(b"shape")) is not None:
        sizes = [int(size) for size in shape.split(b",") if size]
        return info_rows(np.array(_column(array)).reshape(len(array), *sizes), len(array))
    if (pa.types.is_integer(array.type) or pa.types.is_floating(array.type)) and not array.null_count:
        return info_rows(array.to_numpy(), len(array))
    return list(array.to_pylist())
