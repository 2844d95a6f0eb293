"""One task of a conversion: some of RLlib's files, read in order and written into one folder."""

import contextlib
import copy
import gc
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from rlrecord.building.bulk_writer import BulkWriter
from rlrecord.building.tasks import OnAdvance
from rlrecord.errors import BatchError, ConversionError
from rlrecord.format.batch import DEFAULT_POLICY, Batch, Id, Part
from rlrecord.interchange.protocols import ConversionTask
from rlrecord.interchange.rllib_files.columns.column_types import TypePlan, cast_to_type, example_of, type_of
from rlrecord.interchange.rllib_files.columns.derive import UNKNOWN_T, Deriver, set_env_t_aside
from rlrecord.interchange.rllib_files.columns.gather import GATHER_BYTES, Gathered
from rlrecord.interchange.rllib_files.columns.nesting import find_clash, nest_paths
from rlrecord.interchange.rllib_files.parsing.problems import Problems
from rlrecord.interchange.rllib_files.parsing.reading import read_source_records
from rlrecord.interchange.rllib_files.parsing.records import PolicyRows
from rlrecord.interchange.rllib_files.series import series_of
from rlrecord.storage.files.location import Location

#: A longer record is written as several batches, so that the writer's copies of it stay small.
_MAX_BATCH_BYTES = 2**25
#: Reading the rest of the source takes about as long as writing this fraction of it.
_NEAR_END = 0.75


@dataclass
class TaskResult:
    """What one attempt at a task read and wrote.

    Attributes:
        plan: The types that the task began with, widened by all that it read.
        written: The schema that each policy was written with, or None if one turned out too narrow.
        repeats: How often an episode that the source already held was started again.
        echoes: How many steps of agents that had finished the source held again.
    """

    plan: TypePlan
    problems: Problems
    written: dict[Id, Any] | None = field(default_factory=dict)
    steps: int = 0
    repeats: int = 0
    echoes: int = 0

    def fits(self, plan: TypePlan) -> bool:
        """Whether its files have all of its steps, in the schemas of `plan`."""
        return self.written is not None and all(
            plan.schema(policy_id) == schema for policy_id, schema in self.written.items()
        )


class _DerivedRows(NamedTuple):
    """The rows of some consecutive records, with the columns that could be derived for them."""

    #: The file and line of the first record.
    where: str
    env_steps: int | None
    policies: dict[Id, PolicyRows]
    #: The policies whose `t` was counted, and may be `UNKNOWN_T` in some rows.
    with_derived_t: set[Id]


def run_task(plan: TypePlan, task: ConversionTask, folder: Location, advance: OnAdvance) -> TaskResult:
    """Convert the task's files into `folder`.

    Args:
        plan: What earlier attempts have learned of the columns. It is not changed.
        advance: Told of each further number of the files' bytes that has been read.
    """
    result = TaskResult(copy.deepcopy(plan), Problems(task.skip_bad))
    deriver = Deriver(task.infos_with)
    near_end, done = task.size * _NEAR_END, 0

    def on_read(size: int) -> None:
        nonlocal done
        if done < near_end <= done + size:
            writer.expect_end()
        done += size
        advance(size)

    with task.writer(folder) as writer:
        gathered = _gather(task, result, writer, on_read)
        for derived in _one_behind(_derive(gathered, deriver, result)):
            try:
                for batch in _batches(derived, result):
                    writer.write_batch(batch)
            except BatchError as error:
                raise ConversionError(f"The steps from {derived.where} on cannot be stored: {error}") from error
    result.repeats, result.echoes = deriver.repeats, deriver.echoes
    return result


def _gather(task: ConversionTask, result: TaskResult, writer: BulkWriter, advance: OnAdvance) -> Iterator[Gathered]:
    """Join consecutive records of one series into batches, but never across input that was skipped."""
    gathered = None
    described: dict[Id, Any] = {}
    for file in task.files:
        series = series_of(file)
        for record, size, where in read_source_records(
            file, result.plan, result.problems, task.max_line_bytes, advance
        ):
            skipped = result.problems.lines + result.problems.files
            is_next = gathered is not None and (gathered.series, gathered.skipped) == (series, skipped)
            if gathered is not None and not (is_next and gathered.accepts(record, size)):
                yield gathered
                gathered = None
            if gathered is None:
                gathered = Gathered(str(where), series, None if record.env_steps is None else 0, skipped)
            gathered.add(record, size)
            if record.spaces and (spaces := dict.fromkeys(record.policies, record.spaces)) != described:
                writer.describe(policies=spaces)
                described = spaces
            del record  # A record may be huge, so it is not held while the next is read.
            if gathered.size >= GATHER_BYTES:
                yield gathered
                gathered = None
    if gathered is not None:
        yield gathered


def _derive(source: Iterator[Gathered], deriver: Deriver, result: TaskResult) -> Iterator[_DerivedRows]:
    """Add the columns that the source lacks, and widen the task's plan to hold all the rows."""
    while True:
        with _without_collection():
            if (gathered := next(source, None)) is None:
                return
            policies = gathered.take()
        set_env_t_aside(policies, result.plan)
        with_derived_t = deriver.complete(policies, gathered.series, gathered.skipped)
        derived = _DerivedRows(gathered.origin, gathered.env_steps, policies, with_derived_t)
        _add_to_plan(derived, result.plan)
        result.steps += sum(steps.rows for steps in policies.values())
        yield derived


@contextlib.contextmanager
def _without_collection() -> Iterator[None]:
    """Pause the garbage collector. Parsed lines are many small lists without cycles, all gone when the block ends."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _one_behind(source: Iterator[_DerivedRows]) -> Iterator[_DerivedRows]:
    """Yield each item only once the next has been derived, which may complete its infos."""
    held = None
    for derived in source:
        if held is not None:
            yield held
        held = derived
    if held is not None:
        yield held


def _add_to_plan(derived: _DerivedRows, plan: TypePlan) -> None:
    for policy_id, steps in derived.policies.items():
        optional = []
        if policy_id in derived.with_derived_t and (steps.leaves["t",] == UNKNOWN_T).any():
            if steps.per_sequence:  # Sequences are not cut apart to leave some of their steps without a `t`.
                del steps.leaves["t",]
                derived.with_derived_t.remove(policy_id)
            else:
                optional = [("t",)]
        plan.add(policy_id, {path: type_of(array, path) for path, array in steps.leaves.items()}, optional)


def _batches(derived: _DerivedRows, result: TaskResult) -> list[Batch]:
    """The batches to write. Once the plan has outgrown the files there are none, and reading only finishes the plan."""
    plan = result.plan
    if not result.fits(plan) or any(find_clash(plan.types[policy_id]) for policy_id in derived.policies):
        result.written = None
    if result.written is None or not derived.policies:
        return []
    parts: list[Part] = []
    for policy_id, steps in derived.policies.items():
        result.written[policy_id] = plan.schema(policy_id)
        parts += _parts(policy_id, steps, plan, policy_id in derived.with_derived_t)
    kind = (
        "SampleBatch" if derived.env_steps is None and list(derived.policies) == [DEFAULT_POLICY] else "MultiAgentBatch"
    )
    if len(parts) == len(derived.policies):
        return [Batch(parts, kind, derived.env_steps)]
    return [Batch([part], kind) for part in parts]  # RLlib's batches hold each policy once.


def _parts(policy_id: Id, steps: PolicyRows, plan: TypePlan, has_derived_t: bool) -> Iterator[Part]:
    """A policy's rows in the plan's types, cut where they are too many and where `t` becomes known or unknown."""
    types = plan.types[policy_id]
    leaves = {path: steps.leaves[path] for path in types if path in steps.leaves}
    agents = leaves.pop(("agent_id",)).tolist() if _are_agent_ids(steps.leaves.get(("agent_id",))) else None
    # Columns that only some rows have are reserved in every part, so that all files get one schema.
    optional = {path[0] for path in plan.optional[policy_id]} - {"agent_id"}
    reserved = nest_paths({path: example_of(leaf_type) for path, leaf_type in types.items() if path[0] in optional})
    cuts = {0, steps.rows}
    if not steps.per_sequence:
        size = sum(array.nbytes for array in leaves.values())
        rows_per_part = max(1, steps.rows * _MAX_BATCH_BYTES // max(1, size))
        cuts.update(range(0, steps.rows, rows_per_part))
    unknown = steps.leaves["t",] == UNKNOWN_T if has_derived_t else np.zeros(1, bool)
    cuts.update((np.flatnonzero(unknown[1:] != unknown[:-1]) + 1).tolist())
    for start, stop in itertools.pairwise(sorted(cuts)):
        part_leaves = {path: cast_to_type(rows[start:stop], types[path]) for path, rows in leaves.items()}
        if has_derived_t and unknown[start]:
            del part_leaves["t",]
        yield Part(nest_paths(part_leaves), policy_id, agents and agents[start:stop], reserved=reserved)


def _are_agent_ids(array: Any) -> bool:
    if array is None or array.ndim != 1:
        return False
    return array.dtype.kind == "i" or set(map(type, array)) <= {str, int, type(None)}
