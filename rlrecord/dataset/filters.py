"""Narrowing a scan by context: run, policy, agent, phase and iteration. Footers decide these, so no rows are read."""

import itertools
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from rlrecord.common.arguments import whole_number
from rlrecord.common.text import count
from rlrecord.dataset.runs import last_written, listed, runs_of
from rlrecord.dataset.scan import RUN_COLUMN, Scan
from rlrecord.errors import QueryError, RLRecordWarning
from rlrecord.format.batch import PHASES

#: How many of the newest iterations `_newest` tries one by one. Each try costs a pass over the row groups, so
#: many of them would cost more than one pass over the parts.
_TRIES = 16


def by_context(scan: Scan, policy_id: Any, agent_id: Any, phase: Any, iteration: Any, run: Any = None) -> Scan:
    """Narrow a scan by the arguments of `Dataset.filter` that have these names.

    An unknown run, policy, agent or phase raises. An unknown iteration does not, as it may be yet to come.
    """
    if run is not None:
        scan = scan.narrow(runs=_run_ids(scan, as_ids("run", run) or []))
    numbers = None if iteration is None else _iterations(scan, iteration)
    counts_back = min(numbers or [0]) < 0
    if counts_back:
        # The run is chosen first, so that one which has not evaluated yet does not give an older run's evaluation.
        scan = scan.narrow(runs=list(runs_of(scan))[-1:])
    policies, agents, phases = as_ids("policy_id", policy_id), as_ids("agent_id", agent_id), as_list(phase)
    if policies is not None:
        _check_exist("policy", "policies", policies, [source.footer.policy_id for source, _ in scan.groups])
    if agents is not None:
        _check_agents(scan, agents)
    if phases is not None:
        _check_exist("phase", "phases", phases, PHASES)
    if (policies, agents, phases) != (None, None, None):  # A new scan has to go through all the footers again.
        scan = scan.narrow(policies=policies, agents=agents, phases=phases)
    return scan if numbers is None else scan.narrow(iterations=_counted_back(scan, numbers) if counts_back else numbers)


def check_where(scan: Scan, where: Any, iteration: Any) -> None:
    """Raise if `Dataset.filter`'s `where` would keep nothing because it is taken for `run=` or `iteration=`."""
    conditions = where if isinstance(where, Mapping) else {}
    run, numbers = conditions.get(RUN_COLUMN), conditions.get("iteration")
    if run is not None and not scan.has_own_run_column:
        if iteration is not None and min(_iterations(scan, iteration) or [0]) < 0:
            raise QueryError("A negative iteration chooses its run before `where` applies. Give the run as run=.")
        if not callable(run):
            _check_runs(scan, as_list(run) or ())
    if any(isinstance(number, int | np.integer) and number < 0 for number in as_list(numbers) or ()):
        raise QueryError(f"where compares stored values, and no iteration is {numbers}. Give iteration={numbers}.")


def iterations_of(scan: Scan) -> list[int]:
    return sorted({entry.iteration for chunk in scan.chunks for entry in chunk.entries if entry.iteration is not None})


def as_list(wanted: Any) -> list[Any] | None:
    """An argument that is one value or several, as a list. None, which means no condition, stays None."""
    if wanted is None:
        return None
    if isinstance(wanted, np.ndarray) and not wanted.ndim:
        return [wanted[()]]
    is_many = isinstance(wanted, Iterable) and not isinstance(wanted, str | bytes) and getattr(wanted, "ndim", 1) > 0
    return list(wanted) if is_many else [wanted]


def as_ids(name: str, wanted: Any) -> list[Any] | None:
    """`as_list`, with whole floats as ints, because a pandas row of only numbers has its ids as floats."""
    ids = as_list(wanted)
    for value in ids or ():
        if _is_whole_float(value) and abs(float(value)) >= 2**53:
            raise QueryError(
                f"{name} is the float {value!r}, which has lost digits of the id. Take it from its column, as in "
                f"summary[{name!r}].iloc[0], rather than from a row of mixed types."
            )
    return ids and [int(value) if _is_whole_float(value) else value for value in ids]


def _is_whole_float(value: Any) -> bool:
    return isinstance(value, float | np.floating) and float(value).is_integer()


def _check_exist(noun: str, plural: str, wanted: list[Any], existing: Sequence[Any]) -> None:
    names = {str(name): name for name in existing}
    for name in wanted:
        if str(name) not in names:
            known = f"The {plural} are: {', '.join(map(repr, names.values()))}" if names else f"It names no {plural}"
            raise QueryError(f"The dataset has no {noun} {name!r}. {known}.")


def _check_agents(scan: Scan, agents: list[Any]) -> None:
    # From the newest rows back, so that a long run costs no more than a short one.
    unseen = set(map(str, agents))
    for source, group in reversed(scan.groups):
        unseen -= {
            str(agent) for entry in source.footer.row_groups[group] for agent in entry.agents if agent is not None
        }
        if not unseen:
            return
    _check_exist("agent", "agents", agents, Scan(scan.groups).agents)


def _check_runs(scan: Scan, ids: Iterable[Any]) -> None:
    existing = {source.footer.run_id for source, _ in scan.groups}
    if unknown := [run for run in ids if str(run) not in existing]:
        runs = list(runs_of(Scan(scan.groups)))
        known = f"The runs are, oldest first: {listed(runs)}. Give one of these, or filter(run=-1) for the newest"
        raise QueryError(f"The dataset has no run {unknown[0]!r}. {known if runs else 'It has no steps'}.")


def _run_ids(scan: Scan, wanted: list[Any]) -> list[str]:
    """The ids that a user's `run` stands for. A negative int counts from the newest run that has selected rows."""
    counts = [int(run) for run in wanted if isinstance(run, int | np.integer) and run < 0]
    ids = [str(run) for run in wanted if not (isinstance(run, int | np.integer) and run < 0)]
    _check_runs(scan, ids)
    runs = list(runs_of(scan)) if counts else []
    if runs and min(counts) < -len(runs):
        raise QueryError(
            f"run is {min(counts)}, but the dataset has only {count(len(runs), 'run')}, oldest first: {listed(runs)}."
        )
    return ids + [runs[number] for number in counts if runs]


def _iterations(scan: Scan, iteration: Any) -> list[int]:
    """The numbers in a user's `iteration`, negative ones too."""
    if isinstance(iteration, range) and iteration and min(iteration[0], iteration[-1]) >= 0:
        stated = {number for source, group in scan.groups for number in source.footer.group_iterations[group]}
        return [number for number in stated if number is not None and number in iteration]
    hint = ", such as 3, or -1 for the newest"
    return [whole_number("iteration", n, None, QueryError, hint) for n in as_ids("iteration", iteration) or ()]


def _counted_back(scan: Scan, numbers: list[int]) -> list[int]:
    """The numbers with each negative one counted from the newest iteration, in a scan that selects at most one run."""
    of_run = Scan([group for group in scan.groups if scan.selection.wants_run(group[0].footer)], scan.selection)
    newest = _newest(of_run, -min(numbers))
    if newest:
        _warn_if_gone_back(of_run, newest[-1])
    return [number if number >= 0 else newest[number] for number in numbers if number >= -len(newest)]


def _newest(scan: Scan, how_many: int) -> list[int]:
    """At least the last `how_many` iterations with selected rows, if possible without a look at earlier parts."""
    stated = {number for source, group in scan.groups for number in source.footer.group_iterations[group]}
    newest_first = sorted((number for number in stated if number is not None), reverse=True)
    tried = (number for number in newest_first[:_TRIES] if scan.narrow(iterations=[number]).chunks)
    newest = list(itertools.islice(tried, how_many))
    return newest[::-1] if len(newest) == how_many else iterations_of(scan)


def _warn_if_gone_back(scan: Scan, highest: int) -> None:
    """Warn if the run's latest writer is training below its highest iteration, and is not just lagging behind."""
    recorded = [(source, group) for source, group in scan.groups if not source.footer.run.get("compacted")]
    if not recorded:
        return
    source, group = max(recorded, key=lambda group: group[0].footer.row_groups[group[1]][-1].written_at)
    footer, latest = source.footer, source.footer.row_groups[group][-1]
    if latest.phase != "train" or latest.iteration is None or latest.iteration >= highest:
        return
    of_writer = [other.footer for other, _ in recorded if other.footer.writer_id == footer.writer_id]
    began = min(other.row_groups[0][0].written_at for other in of_writer)
    at_highest = [group for group in scan.groups if highest in group[0].footer.group_iterations[group[1]]]
    if began > last_written(at_highest) or any(other.footer.writer_id == footer.writer_id for other, _ in at_highest):
        warnings.warn(
            f"Run {footer.run_id!r} went back to a lower iteration after {highest}, as happens when an earlier "
            f"checkpoint is restored, or when recordings that name no run share a folder. Iteration -1 is {highest}, "
            "its highest. For the one that was written last, filter by its number.",
            RLRecordWarning,
            stacklevel=5,
        )
