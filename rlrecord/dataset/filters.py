"""Narrowing a scan by what a user asked for."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from rlrecord.common.arguments import whole_number
from rlrecord.dataset.scan import Scan
from rlrecord.errors import QueryError
from rlrecord.format.batch import PHASES

_TRIES = 16


def by_context(scan: Scan, policy_id: Any, agent_id: Any, phase: Any, iteration: Any) -> Scan:
    """Decided by footers. A name that the recording lacks is a mistake; an iteration may be yet to come."""
    policies, agents, phases = as_ids("policy_id", policy_id), as_ids("agent_id", agent_id), as_list(phase)
    if policies is not None:
        _check_known("policy", "policies", policies, [source.footer.policy_id for source, _ in scan.groups])
    if agents is not None:
        _check_agents(scan, agents)
    if phases is not None:
        _check_known("phase", "phases", phases, PHASES)
    scan = scan.narrow(policies=policies, agents=agents, phases=phases)
    return scan if iteration is None else scan.narrow(iterations=_iterations(scan, iteration))


def iterations_of(scan: Scan) -> list[int]:
    found = {entry.iteration for chunk in scan.chunks for entry in chunk.entries}
    return sorted(number for number in found if number is not None)


def as_list(wanted: Any) -> list[Any] | None:
    if wanted is None:
        return None
    is_many = isinstance(wanted, Iterable) and not isinstance(wanted, str | bytes) and getattr(wanted, "ndim", 1) > 0
    if isinstance(wanted, np.ndarray) and not wanted.ndim:
        return [wanted[()]]
    return list(wanted) if is_many else [wanted]


def as_ids(name: str, wanted: Any) -> list[Any] | None:
    """A pandas row of only numbers has its ids as floats."""
    ids = as_list(wanted)
    for one in ids or ():
        if _is_whole_float(one) and abs(float(one)) >= 2**53:
            raise QueryError(
                f"{name} is the float {one!r}, which has lost digits of the id. Take it from its column, as in "
                f"summary[{name!r}].iloc[0], rather than from a row of mixed types."
            )
    return ids and [int(one) if _is_whole_float(one) else one for one in ids]


def _is_whole_float(value: Any) -> bool:
    return isinstance(value, float | np.floating) and float(value).is_integer()


def _check_known(noun: str, plural: str, wanted: list[Any], known: Sequence[Any]) -> None:
    names = {str(name): name for name in known}
    for name in wanted:
        if str(name) not in names:
            listed = f"The {plural} are: {', '.join(map(repr, names.values()))}" if names else f"It names no {plural}"
            raise QueryError(f"The dataset has no {noun} {name!r}. {listed}.")


def _check_agents(scan: Scan, agents: list[Any]) -> None:
    # From the newest rows back, so that a long run costs no more than a short one.
    unseen = set(map(str, agents))
    for source, group in reversed(scan.groups):
        entries = source.footer.row_groups[group]
        unseen -= {str(agent) for entry in entries for agent in entry.agents if agent is not None}
        if not unseen:
            return
    _check_known("agent", "agents", agents, Scan(scan.groups).agents)


def _iterations(scan: Scan, iteration: Any) -> list[int]:
    if isinstance(iteration, range) and iteration and min(iteration[0], iteration[-1]) >= 0:
        return [number for number in iterations_of(scan) if number in iteration]
    hint = ", such as 3, or -1 for the newest"
    wanted = [whole_number("iteration", one, None, QueryError, hint) for one in as_ids("iteration", iteration) or ()]
    found = _newest(scan, -min(wanted)) if wanted and min(wanted) < 0 else []
    return [number if number >= 0 else found[number] for number in wanted if number >= -len(found)]


def _newest(scan: Scan, count: int) -> list[int]:
    """The last iterations with selected rows, found without looking at the parts of earlier ones."""
    stated = {number for source, group in scan.groups for number in source.footer.group_iterations[group]}
    newest_first = sorted((number for number in stated if number is not None), reverse=True)
    # Each try costs a pass over the row groups, so many of them cost more than one over the parts.
    tried = (number for number in newest_first[:_TRIES] if scan.narrow(iterations=[number]).chunks)
    found = list(itertools.islice(tried, count))
    return found[::-1] if len(found) == count else iterations_of(scan)
