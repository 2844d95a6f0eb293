"""Converting some files, in order, into one folder: all of a conversion, or one machine's share of it."""

import contextlib
import copy
import gc
import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from rlrecord.building.bulk_writer import BulkWriter
from rlrecord.building.draft import new_part
from rlrecord.errors import BatchError, ConversionError
from rlrecord.format.batch import DEFAULT_POLICY, Batch, Id, Part
from rlrecord.interchange.files import SourceFile
from rlrecord.interchange.rllib_files.columns.column_types import TypePlan, cast_to_type, example_of, type_of
from rlrecord.interchange.rllib_files.columns.derive import UNKNOWN_T, Deriver, set_env_t_aside
from rlrecord.interchange.rllib_files.columns.gather import GATHER_BYTES, Gathered
from rlrecord.interchange.rllib_files.columns.nesting import find_clash, nest_paths
from rlrecord.interchange.rllib_files.parsing.problems import Problems
from rlrecord.interchange.rllib_files.parsing.reading import read_source_records
from rlrecord.interchange.rllib_files.parsing.records import PolicyRows
from rlrecord.storage.files.location import Location

#: A longer record is written as several batches, so that the writer's copies of it stay small.
_MAX_BATCH_BYTES = 2**25
#: Reading the rest of the source takes about as long as writing this share of it.
_NEAR_END = 0.75


class Task(NamedTuple):
    files: list[SourceFile]
    #: What is known of the columns already, from an earlier attempt.
    plan: TypePlan
    draft: str
    storage_options: Mapping[str, Any] | None
    #: For the footers.
    run: dict[str, Any]
    skip_bad: bool
    infos_with: str | None
    max_line_bytes: int


@dataclass
class TaskResult:
    """What one attempt at a task left.

    Attributes:
        folder: Where the files are, inside the draft.
        plan: The task's own, widened by all that it read.
        written: The schema that each policy was written with, or None if one turned out too narrow.
    """

    folder: str
    plan: TypePlan
    problems: Problems
    written: dict[Id, Any] | None = field(default_factory=dict)
    steps: int = 0
    repeats: int = 0
    echoes: int = 0

    def fits(self, plan: TypePlan) -> bool:
        return self.written is not None and all(plan.schema(own) == schema for own, schema in self.written.items())


class _Ready(NamedTuple):
    origin: str
    env_steps: int | None
    policies: dict[Id, PolicyRows]
    with_derived_t: set[Id]


def run_task(task: Task, advance: Callable[[int], None] = lambda _: None) -> TaskResult:
    """`advance` is told of each further number of the files' bytes that has been read."""
    plan = copy.deepcopy(task.plan)
    outcome = TaskResult(new_part(task.draft), plan, Problems(task.skip_bad))
    deriver = Deriver(task.infos_with)
    total, done = sum(file.size for file in task.files), 0

    def count(size: int) -> None:
        nonlocal done
        if done < total * _NEAR_END <= done + size:
            writer.expect_end()
        done += size
        advance(size)

    with BulkWriter(Location.parse(outcome.folder, task.storage_options)) as writer:
        writer.describe(run=task.run)
        for ready in _one_behind(_prepare(_gather(task, outcome, writer, count), deriver, outcome)):
            try:
                for batch in _batches(ready, outcome):
                    writer.write_batch(batch)
            except BatchError as error:
                raise ConversionError(f"The steps from {ready.origin} on cannot be stored: {error}") from error
        # Only the last file has this, so it vouches for all of them.
        writer.describe(run={"converted_share": {"steps": outcome.steps, "bytes": total}})
    outcome.repeats, outcome.echoes = deriver.repeats, deriver.echoes
    return outcome


def _gather(task: Task, outcome: TaskResult, writer: BulkWriter, advance: Callable[[int], None]) -> Iterator[Gathered]:
    gathered = None
    described: dict[Id, Any] = {}
    for file in task.files:
        series = file.series
        for record, size, where in read_source_records(
            file, outcome.plan, outcome.problems, task.max_line_bytes, advance
        ):
            skipped = outcome.problems.lines + outcome.problems.files
            is_next = gathered is not None and (gathered.series, gathered.skipped) == (series, skipped)
            if gathered is not None and not (is_next and gathered.accepts(record, size)):
                yield gathered
                gathered = None
            if gathered is None:
                gathered = Gathered(str(where), series, None if record.env_steps is None else 0, skipped)
            gathered.add(record, size)
            if record.spaces and (spaces := dict.fromkeys(record.policies, record.spaces)) != described:
                writer.describe(policies=(described := spaces))
            del record
            if gathered.size >= GATHER_BYTES:
                yield gathered
                gathered = None
    if gathered is not None:
        yield gathered


def _prepare(source: Iterator[Gathered], deriver: Deriver, outcome: TaskResult) -> Iterator[_Ready]:
    while True:
        with _without_collection():
            if (gathered := next(source, None)) is None:
                return
            policies = gathered.take()
        set_env_t_aside(policies, outcome.plan)
        with_derived_t = deriver.complete(policies, gathered.series, gathered.skipped)
        ready = _Ready(gathered.origin, gathered.env_steps, policies, with_derived_t)
        _add_to_plan(ready, outcome.plan)
        outcome.steps += sum(steps.rows for steps in policies.values())
        yield ready


@contextlib.contextmanager
def _without_collection() -> Iterator[None]:
    """Parsed lines are many small lists, which have no cycles and are gone by the end of the block."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _one_behind(source: Iterator[_Ready]) -> Iterator[_Ready]:
    """Each batch once the next has been derived, which may complete its infos."""
    held = None
    for ready in source:
        if held is not None:
            yield held
        held = ready
    if held is not None:
        yield held


def _add_to_plan(ready: _Ready, plan: TypePlan) -> None:
    for policy_id, steps in ready.policies.items():
        optional = []
        if policy_id in ready.with_derived_t:
            unknown = steps.leaves["t",] == UNKNOWN_T
            optional = [("t",)] if unknown.any() else []
            # Sequences are not cut apart to leave some of their steps without a `t`.
            if optional and steps.per_sequence:
                del steps.leaves["t",]
                ready.with_derived_t.remove(policy_id)
                optional = []
        plan.add(policy_id, {path: type_of(array, path) for path, array in steps.leaves.items()}, optional)


def _batches(ready: _Ready, outcome: TaskResult) -> list[Batch]:
    """Nothing once the plan has outgrown what was written. The rest is read only to finish it."""
    plan = outcome.plan
    if not outcome.fits(plan) or any(find_clash(plan.types[policy_id]) for policy_id in ready.policies):
        outcome.written = None
    if outcome.written is None or not ready.policies:
        return []
    parts: list[Part] = []
    for policy_id, steps in ready.policies.items():
        outcome.written[policy_id] = plan.schema(policy_id)
        parts += _parts(policy_id, steps, plan, policy_id in ready.with_derived_t)
    kind = "SampleBatch" if ready.env_steps is None and list(ready.policies) == [DEFAULT_POLICY] else "MultiAgentBatch"
    if len(parts) == len(ready.policies):
        return [Batch(parts, kind, ready.env_steps)]
    return [Batch([part], kind) for part in parts]  # RLlib's batches hold each policy once.


def _parts(policy_id: Id, steps: PolicyRows, plan: TypePlan, has_derived_t: bool) -> Iterator[Part]:
    types = plan.types[policy_id]
    leaves = {path: steps.leaves[path] for path in types if path in steps.leaves}
    agents = leaves.pop(("agent_id",)).tolist() if _are_agent_ids(steps.leaves.get(("agent_id",))) else None
    names = {path[0] for path in plan.optional[policy_id]} - {"agent_id"}
    reserved = nest_paths({path: example_of(own) for path, own in types.items() if path[0] in names})
    cuts = {0, steps.rows}
    if not steps.per_sequence:
        size = sum(array.nbytes for array in leaves.values())
        cuts.update(range(0, steps.rows, max(1, steps.rows * _MAX_BATCH_BYTES // max(1, size))))
    unknown = steps.leaves["t",] == UNKNOWN_T if has_derived_t else np.zeros(1, bool)
    cuts.update((np.flatnonzero(unknown[1:] != unknown[:-1]) + 1).tolist())
    for start, stop in itertools.pairwise(sorted(cuts)):
        own = {path: cast_to_type(rows[start:stop], types[path]) for path, rows in leaves.items()}
        if has_derived_t and unknown[start]:
            del own["t",]
        yield Part(nest_paths(own), policy_id, agents and agents[start:stop], reserved=reserved)


def _are_agent_ids(array: Any) -> bool:
    if array is None or array.ndim != 1:
        return False
    return array.dtype.kind == "i" or set(map(type, array)) <= {str, int, type(None)}
