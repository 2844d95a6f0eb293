"""Calling a user's transform on one trajectory, and finding what it changed."""

import functools
import hashlib
import os
from collections.abc import Callable, Collection, Mapping
from typing import Any

import cloudpickle
import numpy as np

from rlrecord.dataset.described import lacks_rows
from rlrecord.dataset.scan import RUN_COLUMN, Scan
from rlrecord.dataset.trajectories.trajectory import Trajectory
from rlrecord.errors import BatchError, ConfigError, QueryError
from rlrecord.format.codecs.base import LeafBuffers
from rlrecord.format.columns import Column, columns_of
from rlrecord.format.dtypes import is_number, raw_bytes
from rlrecord.format.encode import encode_leaves
from rlrecord.format.footer import UNNAMED_RUN
from rlrecord.format.layout import CONTEXT_COLUMNS, Layout, Leaf, dotted, layout_of_leaves
from rlrecord.format.leaves import END_FLAGS
from rlrecord.jobs.saving.changes import COLUMNS_IN_SPACE, MADE_FROM, ColumnChanges
from rlrecord.jobs.saving.lending import LentTrajectory, by_name
from rlrecord.jobs.saving.results import GivenLeaf, checked_rows, given_leaves, is_unchanged, is_under

Transform = Callable[[Trajectory], Mapping[str, Any] | None]
#: What was done to a trajectory, and its leaves that have new values.
Changed = tuple[ColumnChanges, list[tuple[Column, LeafBuffers]]]

#: The top-level columns that say whose step a row is, and which.
_FIXED = frozenset({"eps_id", "t", "agent_index", "seq_lens", *CONTEXT_COLUMNS})
#: For each top-level column, one that holds the same values, and is needed too much to be left out as stale.
_TWINS: dict[Any, str] = {
    **{"obs": "new_obs", "new_obs": "obs", "env_obs": "new_env_obs", "new_env_obs": "env_obs"},
    "dones": "terminateds",
}
_IN_SPACES = frozenset(key for keys in COLUMNS_IN_SPACE.values() for key in keys)
_ENV_SIDE: dict[Any, Callable[[Trajectory], Any]] = {
    "obs": Trajectory.env_observations,
    "new_obs": functools.partial(Trajectory.env_observations, new=True),
    "actions": Trajectory.env_actions,
}


def name_of(transform: Transform) -> str:
    """Its name alone, since its `repr` may show what it holds, such as a credential."""
    while isinstance(transform, functools.partial):
        transform = transform.func
    return str(getattr(transform, "__name__", type(transform).__name__))


def fingerprint_of(transform: Transform) -> str:
    """Differs between functions of one name whose code or captured values differ, such as each dataset's own mean."""
    try:
        pickled = cloudpickle.dumps(transform)
    except Exception:  # Whatever it holds that cannot be pickled cannot be compared either.
        pickled = os.urandom(8)
    return hashlib.sha256(pickled).hexdigest()[:8]


class CheckedTransform:
    """A transform for the trajectories of a scan of one policy in one run.

    Attributes:
        notices: What to warn of, by the key that it concerns.
    """

    def __init__(self, transform: Transform, scan: Scan) -> None:
        self._transform, self._policy_id = transform, scan.policies[0]
        self._columns = {column.name: column for column in scan.written_columns}
        self._names_under: dict[Any, list[str]] = {}
        for name, column in self._columns.items():
            self._names_under.setdefault(column.path[0], []).append(name)
        layouts = {layout for source in scan.sources for layout in source.footer.layouts}
        self._in_every_part = {name for name in self._columns if all(name in layout.index for layout in layouts)}
        self._render_names = {name for source in scan.sources for name in source.footer.render_names}
        self._stored_as = functools.cache(self._layout_and_column)
        self._displaced_by = functools.cache(self._in_the_way)
        self.notices: dict[str, str] = {}

    def __call__(self, trajectory: Trajectory) -> Changed | None:
        """None if the trajectory is dropped."""
        label, lent = _label(trajectory), LentTrajectory(trajectory)
        try:
            result: Any = self._transform(lent.trajectory)
        except Exception as error:
            problem = f"The transform raised {type(error).__name__} for {label}: {error}"
            raise ConfigError(f"{problem.rstrip('.: ')}. Nothing was written.") from error
        if result is None:
            return None
        result = result.columns if isinstance(result, Trajectory) else result
        if not isinstance(result, Mapping):
            raise ConfigError(
                f"The transform's result for {label} is of type {type(result).__name__}; expected a dict of columns "
                "to add or replace, such as {'rewards': rewards}, {} to keep the trajectory, or None to drop it."
            )
        try:
            given, edited = given_leaves(result, self._columns), lent.edited()
            if lost := [name for name in edited if not is_under(name, given)]:
                raise BatchError(
                    f"It changed {min(lost)!r} in place, but only what it returns is saved. Return that column, or "
                    "work on a copy of it."
                )
            # An array that is only handed on, as by `{**trajectory.columns}`, has not been seen to.
            seen_to = {
                name: leaf for name, leaf in given.items() if name in edited or not lent.is_lent(name, leaf.value)
            }
            return self._changed(trajectory, lent.old, ColumnChanges(label), seen_to)
        except BatchError as error:
            raise ConfigError(f"The transform's result for {label} cannot be saved. {error}") from error.__cause__

    def _changed(
        self, trajectory: Trajectory, old: Mapping[str, Any], changes: ColumnChanges, seen_to: Mapping[str, GivenLeaf]
    ) -> Changed:
        values: dict[str, Any] = {}
        leaves: list[tuple[Column, LeafBuffers]] = []
        for name, given in seen_to.items():
            changes.removed |= self._displaced_by(name, given.value is None)
            if given.value is None:
                changes.unwanted.add(name)
                continue
            form, rows = checked_rows(name, given.value, len(trajectory), old.get(name))
            values[name] = rows
            if name in old and is_unchanged(rows, old[name]):
                continue
            if name in END_FLAGS:
                _check_ends(name, rows, old)
            layout, column = self._stored_as(Leaf(name, given.path, given.nesting, form))
            (buffers,) = encode_leaves(layout, [rows], self._report)
            # Copies, since the transform may use its arrays again.
            copies = [bytes(raw_bytes(data).data if isinstance(data, np.ndarray) else data) for data in buffers]
            leaves.append((column, (form, len(rows), copies)))
            changes.columns[name], changes.given_for[name] = column, changes.example
            if given.path[0] in _IN_SPACES and form.is_array and is_number(rows.dtype):
                changes.extremes[name] = rows.min(axis=0), rows.max(axis=0)
        has_all = {name for name, rows in old.items() if name in self._in_every_part or not lacks_rows(rows)}
        changes.whole = (has_all - changes.removed.keys()) | values.keys()
        keys = _ENV_SIDE.keys() & {seen_to[name].path[0] for name in values}
        changes.env_side = {key for key in keys if _is_env_side(trajectory, key, values)}
        self._follow_up(changes, seen_to)
        return changes, leaves

    def _follow_up(self, changes: ColumnChanges, seen_to: Collection[str]) -> None:
        """Refuse changes that would contradict other columns, and note which of those are stale."""
        for name, column in (changes.columns | changes.removed).items():
            key = column.path[0]
            if key in _FIXED or self._columns.get(name, column).per != "step":
                raise BatchError(
                    f"{name!r} says whose steps these are or how they are divided, so it cannot be set, changed or "
                    "left out. Give your values under another name."
                )
            if key in changes.unwanted:
                continue
            if _TWINS.get(key) in self._names_under:
                twin = dotted((_TWINS[key], *column.path[1:]))
                if not is_under(twin, seen_to) and not any(is_under(other, [twin]) for other in seen_to):
                    raise BatchError(
                        f"It changes {name!r} but not {twin!r}, which holds the same values and would contradict it. "
                        f"Change {twin!r} too, or give None for it to leave it out."
                    )
            for stale in MADE_FROM.get(str(key), ()):
                if not all(is_under(other, seen_to) for other in self._names_under.get(stale, ())):
                    changes.stale[stale] = str(key)

    def _in_the_way(self, name: str, is_unwanted: bool) -> dict[str, Column]:
        """The columns that go if a name is given None, or else is given values: its own leaves, or the one it is in."""
        if is_unwanted:
            return {other: column for other, column in self._columns.items() if is_under(other, [name])}
        others = ((other, column) for other, column in self._columns.items() if other != name)
        return {other: column for other, column in others if is_under(other, [name]) or is_under(name, [other])}

    def _layout_and_column(self, leaf: Leaf) -> tuple[Layout, Column]:
        """A layout of one leaf, and its column. A new leaf is nested as the others beside it are."""
        path, nesting = list(leaf.path), list(leaf.nesting)
        for other in () if leaf.name in self._columns else self._columns.values():
            for depth in range(1, min(len(path), len(other.path))):
                if dotted(other.path[:depth]) == dotted(leaf.path[:depth]):
                    path[:depth], nesting[:depth] = other.path[:depth], other.nesting[:depth]
        layout = layout_of_leaves(self._policy_id, [Leaf(leaf.name, tuple(path), tuple(nesting), leaf.form)])
        (column,) = columns_of(layout).values()
        is_taken = column.name != leaf.name or leaf.name in self._render_names
        if is_taken or (path[0] == RUN_COLUMN and RUN_COLUMN not in self._names_under):
            raise BatchError(f"rlrecord uses the name {leaf.name!r} itself. Give your values under another name.")
        return layout, column

    def _report(self, key: str, value: Any) -> None:
        self.notices[key] = f"The transform put an object of type {type(value).__name__} in {key}; its repr is saved."


def _check_ends(name: str, rows: Any, old: Mapping[str, Any]) -> None:
    """Raise if new flags end a trajectory before its last step, where some readers would stop and others go on."""
    was_end = np.any([np.ma.filled(old[flag], False).reshape(-1) for flag in END_FLAGS if flag in old], axis=0)
    if len(early := np.flatnonzero((np.ravel(rows).astype(bool) & ~was_end)[:-1])):
        raise BatchError(
            f"It sets {name!r} in step {early[0]} of {len(rows)}, though the trajectory goes on. To end it there, save "
            "a column that marks the steps to keep, choose them with filter(where=...), and then flag the last."
        )


def _label(trajectory: Trajectory) -> str:
    """Names a trajectory in a message."""
    episode = "an episode without an eps_id" if trajectory.eps_id is None else f"the episode {trajectory.eps_id!r}"
    facts = {"run": trajectory.run, "policy": trajectory.policy_id, "agent": trajectory.agent_id}
    shown = ", ".join(f"{noun} {value!r}" for noun, value in facts.items() if value not in (None, UNNAMED_RUN))
    return f"{episode} ({shown})"


def _is_env_side(trajectory: Trajectory, key: str, values: Mapping[str, Any]) -> bool:
    """Whether the new leaves under a key are the observations that the env gave, or the actions that it got."""
    try:
        expected = by_name({key: _ENV_SIDE[key](trajectory)})
    except QueryError:
        return False
    return {name for name in values if is_under(name, [key])} == expected.keys() and all(
        isinstance(values[name], np.ndarray) and rows.dtype != object and np.array_equal(values[name], rows)
        for name, rows in expected.items()
    )
