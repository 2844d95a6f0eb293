"""One task of a conversion: some of RLlib's files, read in order and written into one folder."""

import copy
import functools
import gc
import itertools
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from rlrecord.building.bulk_writer import BulkWriter
from rlrecord.building.tasks import OnAdvance
from rlrecord.common.arrays import changes
from rlrecord.errors import BatchError, ConversionError, ReadError
from rlrecord.format.batch import DEFAULT_POLICY, Batch, Description, Id, Part
from rlrecord.interchange.d4rl.episodes import EpisodeCutter
from rlrecord.interchange.d4rl.tables import with_episodes
from rlrecord.interchange.protocols import EPISODE_KEYS, ConversionTask
from rlrecord.interchange.rllib_files.columns.column_types import TypePlan, cast_to_type, example_of, type_of
from rlrecord.interchange.rllib_files.columns.derive import UNKNOWN_T, Deriver, set_env_t_aside
from rlrecord.interchange.rllib_files.columns.gather import GATHER_BYTES, Gathered, series_of
from rlrecord.interchange.rllib_files.limits import Budget, OutOfMemory
from rlrecord.interchange.rllib_files.parsing.problems import Problems
from rlrecord.interchange.rllib_files.parsing.reading import read_source_records
from rlrecord.interchange.rllib_files.records import PolicyRows, find_clash, nest_paths
from rlrecord.storage.files.location import Location

#: A longer record is written as several batches, so that the writer's copies of it stay small.
_MAX_BATCH_BYTES = 2**25
#: The same in rows, as encoding an info takes some KiB. It spares a `MultiAgentBatch`, which would lose its env steps.
_MAX_BATCH_ROWS = 2**16
#: Reading the rest of the source takes about as long as writing this fraction of it.
_NEAR_END = 0.75
#: Tune writes these into the folder of each trial.
_TRIAL_FILES = ("params.json", "result.json")


@dataclass
class TaskResult:
    """What one attempt at a task read and wrote.

    Attributes:
        plan: The types that the task began with, widened by all that it read.
        written: The schema that each policy was written with, or None if one turned out too narrow.
        repeats: How often an episode that the source already held was started again.
        echoes: How many steps of agents that had finished the source held again.
        largest: The size of the largest record, and where it is.
        unmarked_steps: How many steps have neither end flags nor ids.
        cutter: What made episodes of the steps under D4RL's names.
    """

    plan: TypePlan
    problems: Problems
    cutter: EpisodeCutter
    written: dict[Id, Any] | None = field(default_factory=dict)
    steps: int = 0
    repeats: int = 0
    echoes: int = 0
    unmarked_steps: int = 0
    largest: tuple[int, str] = (0, "")

    def fits(self, plan: TypePlan) -> bool:
        """Whether its files have all of its steps, in the schemas of `plan`."""
        return self.written is not None and all(
            plan.schema(policy_id) == schema for policy_id, schema in self.written.items()
        )


def run_task(plan: TypePlan, task: ConversionTask, folder: Location, advance: OnAdvance) -> TaskResult:
    """Convert the task's files into `folder`.

    Args:
        plan: What earlier attempts have learned of the columns. It is not changed.
        advance: Told of each further number of the files' bytes that has been read.
    """
    result = TaskResult(copy.deepcopy(plan), Problems(task.skip_bad), EpisodeCutter(task))
    deriver = Deriver(task.infos_with)
    near_end, done = task.size * _NEAR_END, 0

    def on_read(size: int) -> None:
        nonlocal done
        if done < near_end <= done + size:
            writer.expect_end()
        done += size
        advance(size)

    try:
        with task.writer(folder) as writer:
            source, previous = with_episodes(_gather(task, result, on_read), result.cutter), None
            while gathered := _next_without_collection(source):
                _derive(gathered, deriver, result)
                if previous:  # It had to wait for this batch, which may have completed its infos.
                    _write(previous, result, writer)
                previous = gathered
            if previous:
                _write(previous, result, writer)
    except MemoryError as error:
        # Records are joined, and written on another thread, so the one that was read last need not be the cause.
        _, where = result.largest
        raise OutOfMemory.at(f"{where}, the largest so far" if where else str(task.files[0].location), error) from None
    result.repeats, result.echoes = deriver.repeats, deriver.echoes
    return result


def _gather(task: ConversionTask, result: TaskResult, advance: OnAdvance) -> Iterator[Gathered]:
    """Join consecutive records of one series into batches, but never across input that was skipped."""
    gathered, problems = None, result.problems
    trial_of = functools.cache(_trial_of)
    new_budget = functools.partial(Budget, task.max_line_bytes, task.check_memory)
    for file in task.files:
        series, trial = series_of(file), trial_of(file.location.parent)
        records = read_source_records(file, result.plan.tuples, problems, new_budget, advance)
        for record, size, where in records:
            if size > result.largest[0]:
                result.largest = size, where
            skipped = problems.lines + problems.files
            is_next = gathered is not None and (gathered.series, gathered.skipped) == (series, skipped)
            if gathered is None or not (is_next and gathered.accepts(record, size)):
                if gathered is not None:
                    yield gathered.joined()
                env_steps = None if record.env_steps is None else 0
                gathered = Gathered(where, series, env_steps, skipped, trial, record.spaces)
            gathered.add(record, size)
            del record  # A record may be huge, so it is not held while the next is read.
            if gathered.size >= GATHER_BYTES:
                yield gathered.joined()
                gathered = None
    if gathered is not None:
        yield gathered.joined()


def _trial_of(folder: Location) -> str | None:
    """The name of a folder that is a Tune trial's, into which only that trial writes, as with `output="logdir"`.

    Nothing else shows a run. A file's name has only its worker and the time at which the file was begun.
    """
    with folder.driver_errors(ReadError, "list"):
        return folder.name if all(folder.fs.exists((folder / name).path) for name in _TRIAL_FILES) else None


def _next_without_collection(source: Iterator[Gathered]) -> Gathered | None:
    """The next batch, read with the garbage collector paused.

    Parsed lines are many small lists without cycles, all gone once they are joined, so collecting only costs time.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        return next(source, None)
    finally:
        if was_enabled:
            gc.enable()


def _derive(gathered: Gathered, deriver: Deriver, result: TaskResult) -> None:
    """Add the columns that the source lacks, and widen the task's plan to hold all the rows."""
    for steps in gathered.policies.values():
        result.unmarked_steps += 0 if any((key,) in steps.leaves for key in EPISODE_KEYS) else steps.rows
    set_env_t_aside(gathered.policies, result.plan)
    deriver.complete(gathered)
    for policy_id, steps in gathered.policies.items():
        lacks_some_t = steps.has_derived_t and (steps.leaves["t",] == UNKNOWN_T).any()
        # Sequences are not cut apart to leave some of their steps without a `t`.
        if lacks_some_t and steps.per_sequence:
            del steps.leaves["t",]
            steps.has_derived_t = lacks_some_t = False
        types = {path: type_of(array, path) for path, array in steps.leaves.items()}
        result.plan.add(policy_id, types, optional=[("t",)] if lacks_some_t else [])
        result.steps += steps.rows


def _write(gathered: Gathered, result: TaskResult, writer: BulkWriter) -> None:
    """Write a batch, unless the plan has outgrown the files written so far. Reading then only finishes the plan."""
    plan, policies, env_steps = result.plan, gathered.policies, gathered.env_steps
    if not result.fits(plan) or any(find_clash(plan.types[policy_id]) for policy_id in policies):
        result.written = None
    if result.written is None or not policies:
        return
    result.written |= {policy_id: plan.schema(policy_id) for policy_id in policies}
    max_rows = _MAX_BATCH_ROWS if env_steps is None else sys.maxsize
    parts = [part for policy_id, steps in policies.items() for part in _parts(policy_id, steps, plan, max_rows)]
    kind = "SampleBatch" if env_steps is None and list(policies) == [DEFAULT_POLICY] else "MultiAgentBatch"
    is_one_batch = len(parts) == len(policies)  # RLlib's batches hold each policy once.
    run = {"trial": gathered.trial} if gathered.trial else {}
    description = Description(run, {str(policy_id): gathered.spaces or {} for policy_id in policies})
    try:
        for batch in [Batch(parts, kind, env_steps)] if is_one_batch else [Batch([part], kind) for part in parts]:
            batch.description = description
            writer.write_batch(batch)
    except BatchError as error:
        raise ConversionError(f"The steps from {gathered.origin} on cannot be stored: {error}") from error


def _parts(policy_id: Id, steps: PolicyRows, plan: TypePlan, max_rows: int) -> Iterator[Part]:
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
        rows_per_part = max(1, min(max_rows, steps.rows * _MAX_BATCH_BYTES // max(1, size)))
        cuts.update(range(0, steps.rows, rows_per_part))
    unknown = steps.leaves["t",] == UNKNOWN_T if steps.has_derived_t else np.zeros(1, bool)
    cuts.update(np.flatnonzero(changes(unknown)).tolist())
    for start, stop in itertools.pairwise(sorted(cuts)):
        part_leaves = {path: cast_to_type(rows[start:stop], types[path]) for path, rows in leaves.items()}
        if steps.has_derived_t and unknown[start]:
            del part_leaves["t",]
        yield Part(nest_paths(part_leaves), policy_id, agents and agents[start:stop], reserved=reserved)


def _are_agent_ids(array: Any) -> bool:
    is_column = array is not None and array.ndim == 1
    return is_column and (array.dtype.kind == "i" or set(map(type, array)) <= {str, int, type(None)})
