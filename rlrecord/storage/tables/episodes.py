"""Keeping episodes apart that only their runs or their writers told apart, when one writer stores them all."""

from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple


class StepRange(NamedTuple):
    """Some steps of a trajectory. `first` and `last` are their least and greatest `t`, or 0 if they have none."""

    phase: str | None
    eps_id: Any
    agent: tuple[Any, ...]
    first: float
    last: float


class RowHome(NamedTuple):
    """Where rows were read. Either is None if it is not known."""

    run_id: str | None
    writer_id: str | None

    def __str__(self) -> str:
        return "/".join(filter(None, self))


class EpisodeOwners:
    """Remembers, for one writer, whose episode each id has meant in the tables so far."""

    def __init__(self) -> None:
        self._episodes: dict[Hashable, RowHome] = {}
        self._trajectories: dict[Hashable, dict[RowHome, tuple[float, float]]] = {}
        self._apart: set[Hashable] = set()

    def must_stay_apart(
        self, target: Hashable, home: RowHome, trajectories: Iterable[StepRange], *, may_continue: bool
    ) -> bool:
        """Whether these steps could be joined with another home's, or earlier steps of this home could have been.

        Args:
            target: The run and the dataset that they are about to be stored under.
            may_continue: Whether steps that other writers of their run stored under the same id are of the same
                episode, unless their `t` overlap. That is how readers took them.
        """
        if (target, home) in self._apart:
            return True
        owner = home._replace(writer_id=None) if may_continue else home
        for phase, eps_id, agent, first, last in trajectories:
            is_taken = self._episodes.setdefault((target, phase, eps_id), owner) != owner
            if may_continue:
                spans = self._trajectories.setdefault((target, phase, eps_id, agent), {})
                least, greatest = spans.get(home, (first, last))
                spans[home] = min(least, first), max(greatest, last)
                is_taken |= any(other != home and a <= last and first <= b for other, (a, b) in spans.items())
            if is_taken:
                self._apart.add((target, home))
                return True
        return False
