"""Narrowing a scan by context: policy, agent, phase and iteration. Footers decide these, so no rows are read."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from rlrecord.common.arguments import whole_number
from rlrecord.dataset.scan import Scan
from rlrecord.errors import QueryError
from rlrecord.format.batch import PHASES

#: How many of the newest iterations `_newest` tries one by one. Each try costs a pass over the row groups, so
#: many of them would cost more than one pass over the parts.
_TRIES = 16


def by_context(scan: Scan, policy_id: Any, agent_id: Any, phase: Any, iteration: Any) -> Scan:
    """Narrow a scan by the arguments of `Dataset.filter` that have these names.

    An unknown policy, agent or phase is a mistake, and raises. An unknown iteration does not, as it may be yet to come.
    """
    policies, agents, phases = as_ids("policy_id", policy_id), as_ids("agent_id", agent_id), as_list(phase)
    if policies is not None:
        _check_exist("policy", "policies", policies, [source.footer.policy_id for source, _ in scan.groups])
    if agents is not None:
        _check_agents(scan, agents)
    if phases is not None:
        _check_exist("phase", "phases", phases, PHASES)
    scan = scan.narrow(policies=policies, agents=agents, phases=phases)
    return scan if iteration is None else scan.narrow(iterations=_iterations(scan, iteration))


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
            listed = f"The {plural} are: {', '.join(map(repr, names.values()))}" if names else f"It names no {plural}"
            raise QueryError(f"The dataset has no {noun} {name!r}. {listed}.")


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


def _iterations(scan: Scan, iteration: Any) -> list[int]:
    """The numbers that a user's `iteration` stands for. A negative one counts from the newest."""
    if isinstance(iteration, range) and iteration and min(iteration[0], iteration[-1]) >= 0:
        return [number for number in iterations_of(scan) if number in iteration]
    hint = ", such as 3, or -1 for the newest"
    wanted = [whole_number("iteration", n, None, QueryError, hint) for n in as_ids("iteration", iteration) or ()]
    newest = _newest(scan, -min(wanted)) if wanted and min(wanted) < 0 else []
    return [number if number >= 0 else newest[number] for number in wanted if number >= -len(newest)]


def _newest(scan: Scan, count: int) -> list[int]:
    """At least the last `count` iterations with selected rows, if possible without looking at earlier ones' parts."""
    stated = {number for source, group in scan.groups for number in source.footer.group_iterations[group]}
    newest_first = sorted((number for number in stated if number is not None), reverse=True)
    tried = (number for number in newest_first[:_TRIES] if scan.narrow(iterations=[number]).chunks)
    newest = list(itertools.islice(tried, count))
    return newest[::-1] if len(newest) == count else iterations_of(scan)
