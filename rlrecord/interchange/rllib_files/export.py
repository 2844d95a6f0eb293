"""A dataset as the JSON lines that RLlib's own `JsonReader` reads."""

import contextlib
import json
import os
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from rlrecord.common.plain import plain
from rlrecord.dataset.scan import Scan
from rlrecord.errors import ConfigError, QueryError, RLRecordWarning
from rlrecord.format.batch import DEFAULT_POLICY, Batch, Id, Part
from rlrecord.format.dtypes import is_small_float
from rlrecord.format.leaves import INFO_COLUMNS, is_sequence_state
from rlrecord.interchange.rllib_files.parsing.packed import pack
from rlrecord.storage.files import store
from rlrecord.storage.files.location import Location, PathLike

#: `JsonReader` gives each worker a file of its own to start with.
_FILE_BYTES = 64 * 2**20


def export_rllib_json(
    scan: Scan,
    destination: PathLike,
    *,
    storage_options: Mapping[str, Any] | None = None,
    advance: Callable[[int], None] = lambda _: None,
) -> int:
    """Write a line for each batch, and return the number of steps.

    Args:
        destination: A file that ends in `.json` or `.jsonl`, which is replaced, or else a new or empty folder.
        advance: Told of each further number of steps that has been written.
    """
    if not scan.rows:
        raise QueryError(f"No step of {scan.name} is selected, and JsonReader refuses an empty file.")
    target = Location.parse(destination, storage_options)
    is_file = target.name.lower().endswith((".json", ".jsonl"))
    with store.writing(target):
        if not is_file and (target.fs.isfile(target.path) or store.names_in(target)):
            raise ConfigError(
                f"{target} already exists and is not an empty folder. Choose a new one, or a file that ends in .json."
            )
    folder = target.parent if is_file else target
    lines = _lines(scan, advance)
    drafts: list[Location] = []
    try:
        line = next(lines, None)
        while line is not None:
            drafts.append(folder / f".{os.urandom(6).hex()}.tmp")
            with store.writing(target):
                folder.fs.makedirs(folder.path, exist_ok=True)
                with folder.fs.open(drafts[-1].path, "wb") as file:
                    while line is not None and (is_file or file.tell() < _FILE_BYTES):
                        file.write(line)
                        line = next(lines, None)
        with store.writing(target):
            for number, draft in enumerate(drafts):
                store.move(draft, target if is_file else folder / f"output-{number:05}.json")
    except BaseException:
        for draft in drafts:
            with contextlib.suppress(Exception):
                store.remove(draft, and_empty_folder=False)
        raise
    return scan.rows


def _lines(scan: Scan, advance: Callable[[int], None]) -> Iterator[bytes]:
    keys = {policy_id: _keys_of_all_parts(scan, policy_id) for policy_id in scan.policies}
    is_multi_agent = len(scan.policies) > 1
    # Without this, agents that share a policy could not be told apart again.
    with_agents = len(scan.agents) > 1
    unreported = scan.rows
    for batch in scan.batches():
        for parts, env_steps in _without_repeated_policies(batch):
            columns = {part.policy_id: _columns(part, keys.get(part.policy_id, set()), with_agents) for part in parts}
            rows = {policy_id: _count_rows(own) for policy_id, own in columns.items()}
            policies = {str(policy_id): _as_json(own) for policy_id, own in columns.items() if rows[policy_id]}
            if not policies:
                continue
            if is_multi_agent or list(policies) != [DEFAULT_POLICY]:
                count = env_steps or max(rows.values())
                record = {"type": "MultiAgentBatch", "count": count, "policy_batches": policies}
            else:
                record = {"type": "SampleBatch", **policies[DEFAULT_POLICY]}
            yield json.dumps(record).encode() + b"\n"
            advance(steps := min(unreported, sum(rows.values())))
            unreported -= steps


def _keys_of_all_parts(scan: Scan, policy_id: Id) -> set[Id]:
    """`JsonReader` joins lines into train batches, and fails if their keys differ."""
    layouts = {
        chunk.footer.layouts[entry.layout]
        for chunk in scan.chunks
        if chunk.policy_id == policy_id
        for entry in chunk.entries
    }
    keys = [{leaf.path[0] for leaf in layout.leaves} for layout in layouts]
    common = set.intersection(*keys)
    if left_out := sorted(map(str, set.union(*keys) - common)):
        warnings.warn(
            f"Left out {', '.join(left_out)} of policy {policy_id!r}: some steps have none, and RLlib cannot join "
            "batches whose columns differ.",
            RLRecordWarning,
            stacklevel=2,
        )
    return common


def _without_repeated_policies(batch: Batch) -> list[tuple[list[Part], int | None]]:
    if len({part.policy_id for part in batch.parts}) == len(batch.parts):
        return [(batch.parts, batch.env_steps)]
    return [([part], None) for part in batch.parts]


def _columns(part: Part, keys: set[Id], with_agents: bool) -> dict[str, Any]:
    # A `SampleBatch` computes `dones` itself, and `JsonReader` would take it for `terminateds`.
    columns = {
        key: value
        for key, value in part.columns.items()
        if key in keys and key != "type" and not (key == "dones" and "terminateds" in keys)
    }
    if part.padding is not None and columns:
        is_real = np.arange(part.padding.length) < np.asarray(part.columns["seq_lens"])[:, None]
        for key, value in columns.items():
            if not is_sequence_state(key):
                columns[key] = _unpadded(value, is_real, part.padding.stacked)
    if with_agents and columns:
        agents = part.agent_id
        columns.setdefault(
            "agent_id", agents if isinstance(agents, np.ndarray | list) else [agents] * _count_rows(columns)
        )
    return columns


def _unpadded(value: Any, is_real: Any, is_stacked: bool) -> Any:
    if isinstance(value, dict):
        return {key: _unpadded(inner, is_real, is_stacked) for key, inner in value.items()}
    if isinstance(value, tuple):
        return tuple(_unpadded(inner, is_real, is_stacked) for inner in value)
    if is_stacked:
        return value[is_real] if isinstance(value, np.ndarray) and value.shape[:2] == is_real.shape else value
    if len(value) != is_real.size:
        return value
    rows = np.flatnonzero(is_real)
    return [value[row] for row in rows] if isinstance(value, list) else value[rows]


def _count_rows(columns: Any) -> int:
    if isinstance(columns, dict) and len(columns.get("seq_lens", ())):
        return int(np.sum(columns["seq_lens"]))
    if isinstance(columns, dict | tuple):
        return max(map(_count_rows, columns.values() if isinstance(columns, dict) else columns), default=0)
    return len(columns)


def _as_json(columns: dict[str, Any]) -> dict[str, Any]:
    """Observations are packed, as by `JsonWriter`, and so is whatever `JsonReader` could not rebuild from lists."""

    def needs_packing(key: str, value: Any) -> bool:
        if key in INFO_COLUMNS:
            return False
        return key in ("obs", "new_obs") or isinstance(value, dict | tuple) or _is_uneven(value)

    return {key: pack(_packable(own)) if needs_packing(key, own) else plain(own) for key, own in columns.items()}


def _is_uneven(rows: Any) -> bool:
    is_objects = isinstance(rows, list) or rows.dtype == object
    return is_objects and any(isinstance(row, list | tuple | np.ndarray) for row in rows)


def _packable(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _packable(inner) for key, inner in value.items()}
    if isinstance(value, tuple):
        return tuple(map(_packable, value))
    if isinstance(value, list):
        return np.fromiter(value, object, len(value))
    return value.astype(np.float32) if is_small_float(value.dtype) else value
