"""A dataset as the JSON lines that RLlib's own `JsonReader` reads."""

import contextlib
import json
import os
import warnings
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np

from rlrecord.common.arrays import Array, object_array
from rlrecord.common.plain import plain
from rlrecord.common.trees import map_tree, tree_leaves
from rlrecord.dataset.scan import Scan
from rlrecord.errors import ConfigError, QueryError, RLRecordWarning
from rlrecord.format.batch import DEFAULT_POLICY, Id, Part
from rlrecord.format.dtypes import is_small_float
from rlrecord.format.footer import Footer
from rlrecord.format.leaves import INFO_COLUMNS, is_sequence_state
from rlrecord.interchange.rllib_files.parsing.packed import pack
from rlrecord.storage.destination import check_renames
from rlrecord.storage.files import store
from rlrecord.storage.files.location import Location, PathLike
from rlrecord.storage.stated_spaces import is_rescaled

#: A folder gets files of about this size, because `JsonReader` gives each worker a file of its own to start with.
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
        if not is_file and (store.is_file(target) or store.names_in(target)):
            raise ConfigError(
                f"{target} already exists and is not an empty folder. Choose a new one, or a file that ends in .json."
            )
        folder = target.parent if is_file else target
        check_renames(folder, target)
    lines = _lines(scan, advance)
    temporaries: list[Location] = []
    numbered: list[Location] = []
    try:
        line = next(lines, None)
        while line is not None:
            temporaries.append(folder / f".{os.urandom(6).hex()}.tmp")
            with store.writing(target), folder.fs.open(temporaries[-1].path, "wb") as file:
                while line is not None and (is_file or file.tell() < _FILE_BYTES):
                    file.write(line)
                    line = next(lines, None)
        if not is_file:
            numbered = [folder / f"output-{number:05}.json" for number in range(len(temporaries))]
        with store.writing(target):
            for temporary, final in zip(temporaries, numbered or [target], strict=False):
                store.move(temporary, final)
    except BaseException:
        # `JsonReader` would take some of a folder's files for all of them.
        for written in [*numbered, *temporaries]:
            with contextlib.suppress(Exception):
                store.remove(written, and_empty_folder=False)
        raise
    for loss in _lost_meanings(scan):
        warnings.warn(f"RLlib's JSON cannot say that {loss}.", RLRecordWarning, stacklevel=2)
    return scan.rows


def _lost_meanings(scan: Scan) -> Iterator[str]:
    """What footers say of the rows that a reader of the JSON would get wrong, each with its remedy."""
    if len(runs := {source.footer.run_id for source in scan.sources}) > 1:
        yield f"the steps are of {len(runs)} runs, whose episodes may share ids. Export one at a time with --run"
    for policy_id in scan.policies:
        footers = [source.footer for source in scan.sources if source.footer.policy_id == policy_id]
        subject = f"policy {policy_id!r}"
        if any(are_normalized := list(map(_has_normalized_actions, footers))):
            if all(are_normalized):
                yield f"the actions of {subject} are normalised. Read it with actions_in_input_normalized=True"
            else:
                yield f"only some actions of {subject} are normalised, so no config reads all right. Export them apart"
        if filters := {str(f.transforms.get("observation_filter") or "NoFilter") for f in footers} - {"NoFilter"}:
            yield (
                f"the observations of {subject} went through {', '.join(sorted(filters))}. A policy that is trained "
                "on them misreads the env's own; train with rlrecord.replay instead"
            )
        if (n_step := max(int(footer.transforms.get("n_step") or 1) for footer in footers)) > 1:
            yield f"the rewards and new_obs of {subject} span up to {n_step} steps. Do not sum them over steps again"


def _has_normalized_actions(footer: Footer) -> bool:
    """Whether a file says that its actions are in other units than the env's."""
    if not footer.transforms.get("normalized_actions"):
        return False
    if space := footer.policy.get("action_space"):
        return is_rescaled(space)
    return any(column.path[0] == "actions" and "float" in column.dtype for column in footer.columns.values())


def _lines(scan: Scan, advance: Callable[[int], None]) -> Iterator[bytes]:
    keys = {policy_id: _keys_to_write(scan, policy_id) for policy_id in scan.policies}
    # Without a column for them, agents that share a policy could not be told apart again.
    with_agents = len(scan.agents) > 1
    unreported = scan.rows
    for batch in scan.batches():
        # A line holds a policy once, so a batch that repeats one is divided.
        is_one_line = len({part.policy_id for part in batch.parts}) == len(batch.parts)
        env_steps = batch.env_steps if is_one_line else None
        for parts in [batch.parts] if is_one_line else [[part] for part in batch.parts]:
            policies: dict[str, dict[str, Any]] = {}
            rows = []
            for part in parts:
                columns = _columns(part, keys.get(part.policy_id, set()), with_agents)
                if count := _count_rows(columns):
                    policies[str(part.policy_id)] = {name: _as_json(name, column) for name, column in columns.items()}
                    rows.append(count)
            if not policies:
                continue
            if len(scan.policies) > 1 or list(policies) != [DEFAULT_POLICY]:
                record = {"type": "MultiAgentBatch", "count": env_steps or max(rows), "policy_batches": policies}
            else:
                record = {"type": "SampleBatch", **policies[DEFAULT_POLICY]}
            yield json.dumps(record).encode() + b"\n"
            steps = min(unreported, sum(rows))
            advance(steps)
            unreported -= steps


def _keys_to_write(scan: Scan, policy_id: Id) -> set[Id]:
    """The columns to write: those in all of a policy's parts. `JsonReader` cannot join lines whose keys differ."""
    chunks = (chunk for chunk in scan.chunks if chunk.policy_id == policy_id)
    layouts = {chunk.footer.layouts[entry.layout] for chunk in chunks for entry in chunk.entries}
    keys = [{leaf.path[0] for leaf in layout.leaves} for layout in layouts]
    common = set.intersection(*keys)
    if uneven := set.union(*keys) - common:
        left_out = ", ".join(sorted(map(str, uneven)))
        reason = "some steps have none, and RLlib cannot join batches whose columns differ"
        warnings.warn(f"Left out {left_out} of policy {policy_id!r}: {reason}.", RLRecordWarning, stacklevel=2)
    # A `SampleBatch` computes `dones` itself, and `JsonReader` would take it for `terminateds`.
    return common - ({"type", "dones"} if "terminateds" in common else {"type"})


def _columns(part: Part, keys: set[Id], with_agents: bool) -> dict[str, Any]:
    """The part's columns among `keys`, without padding."""
    columns = {key: value for key, value in part.columns.items() if key in keys}
    if part.padding is not None and columns:
        is_real = np.arange(part.padding.length) < np.asarray(part.columns["seq_lens"])[:, None]
        for key, value in columns.items():
            if not is_sequence_state(key):
                columns[key] = map_tree(partial(_unpadded, is_real, part.padding.stacked), value)
    if with_agents and columns:
        is_per_row = isinstance(part.agent_id, np.ndarray | list)
        columns.setdefault("agent_id", part.agent_id if is_per_row else [part.agent_id] * _count_rows(columns))
    return columns


def _unpadded(is_real: Array, is_stacked: bool, leaf: Any) -> Any:
    """A leaf's real steps. `is_real` has a row for each sequence, and a leaf of another shape is left as it is."""
    if is_stacked:
        return leaf[is_real] if isinstance(leaf, np.ndarray) and leaf.shape[:2] == is_real.shape else leaf
    if len(leaf) != is_real.size:
        return leaf
    rows = np.flatnonzero(is_real)
    return [leaf[row] for row in rows] if isinstance(leaf, list) else leaf[rows]


def _count_rows(columns: dict[str, Any]) -> int:
    if len(columns.get("seq_lens", ())):
        return int(np.sum(columns["seq_lens"]))
    return max((len(leaf) for _, leaf in tree_leaves(columns)), default=0)


def _as_json(name: str, column: Any) -> Any:
    """Observations are packed, as by `JsonWriter`, and so is whatever `JsonReader` could not rebuild from lists."""
    if name in INFO_COLUMNS:
        return plain(column)
    needs_packing = name in ("obs", "new_obs") or isinstance(column, dict | tuple) or _is_uneven(column)
    return pack(map_tree(_packable, column)) if needs_packing else plain(column)


def _is_uneven(rows: Any) -> bool:
    """Whether the rows are sequences that do not form one array."""
    is_objects = isinstance(rows, list) or rows.dtype == object
    return is_objects and any(isinstance(row, list | tuple | np.ndarray) for row in rows)


def _packable(leaf: Any) -> Any:
    if isinstance(leaf, list):
        return object_array(leaf)
    return leaf.astype(np.float32) if is_small_float(leaf.dtype) else leaf
