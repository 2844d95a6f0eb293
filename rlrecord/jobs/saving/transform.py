"""Calling a user's transform on one trajectory, and checking what it gives."""

import copy
import functools
import itertools
import math
import pickle
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from rlrecord.common.arrays import Array
from rlrecord.common.trees import map_tree, tree_leaves
from rlrecord.dataset.described import lacks_rows
from rlrecord.dataset.scan import RUN_COLUMN, Scan
from rlrecord.dataset.trajectories.episodes import Trajectory
from rlrecord.errors import BatchError, ConfigError, QueryError
from rlrecord.format.batch import Part
from rlrecord.format.codecs.base import LeafBuffers
from rlrecord.format.columns import Column, columns_of
from rlrecord.format.dtypes import DType, is_number, raw_bytes
from rlrecord.format.encode import encode_leaves
from rlrecord.format.footer import UNNAMED_RUN
from rlrecord.format.layout import CONTEXT_COLUMNS, Form, KeyPath, Leaf, dotted, layout_of_leaves
from rlrecord.format.leaves import ENV_OBSERVATION_COLUMNS, INFO_COLUMNS, take_apart
from rlrecord.jobs.saving.changes import COLUMNS_IN_SPACE, END_FLAGS, MADE_FROM, Changes

Transform = Callable[[Trajectory], Mapping[str, Any] | None]

#: The top-level columns that say whose step a row is, and which.
_FIXED = frozenset({"eps_id", "t", "agent_index", "seq_lens", *CONTEXT_COLUMNS})
_ONE_NUMBER = ("rewards", *END_FLAGS)
#: For each top-level column, the one that holds the same values, and cannot be left out in its place.
_TWINS = {"dones": "terminateds"}
for _first, _second in (ENV_OBSERVATION_COLUMNS, ENV_OBSERVATION_COLUMNS.values()):
    _TWINS |= {_first: _second, _second: _first}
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


class CheckedTransform:
    """A transform for the trajectories of a scan of one policy in one run.

    Attributes:
        notices: What to warn of, by the key that it concerns.
    """

    def __init__(self, transform: Transform, scan: Scan) -> None:
        self._transform, self._policy_id = transform, scan.policies[0]
        self._columns = {column.name: column for column in scan.written_columns}
        layouts = {layout for source in scan.sources for layout in source.footer.layouts}
        self._in_every_part = {name for name in self._columns if all(name in layout.index for layout in layouts)}
        self._stored_as = functools.cache(self._layout_and_column)
        self.notices: dict[str, str] = {}

    def __call__(self, trajectory: Trajectory) -> tuple[Changes, list[tuple[Column, LeafBuffers]]] | None:
        """What it changes, and the leaves with new values; or None if it drops the trajectory."""
        label, old = _label(trajectory), _by_name(trajectory.columns)
        # It gets a copy, so that its edits in place can be seen. Objects are shared, and are compared as pickles.
        lent = copy.copy(trajectory)
        object.__setattr__(lent, "columns", map_tree(lambda rows: rows.copy(), trajectory.columns))
        lent_leaves = _by_name(lent.columns)
        pickles = {name: pickle.dumps(rows) for name, rows in old.items() if rows.dtype == object}
        try:
            result = self._transform(lent)
        except Exception as error:
            raise ConfigError(
                f"The transform raised {type(error).__name__} for {label}: {error}. Nothing was written."
            ) from error
        if result is None:
            return None
        result = result.columns if isinstance(result, Trajectory) else result
        if not isinstance(result, Mapping):
            raise ConfigError(
                f"The transform returned a {type(result).__name__} for {label}; expected a dict of the columns to add "
                "or replace, such as {'rewards': rewards}, {} to keep the trajectory as it is, or None to drop it."
            )
        now = _by_name(lent.columns)
        edited = (old.keys() ^ now.keys()) | {
            name
            for name, rows in now.items()
            if name in old and not (rows is lent_leaves[name] and _is_intact(rows, old[name], pickles.get(name)))
        }
        try:
            given = dict(self._leaves_in(result, (), ()))
            returned = {dotted(path) for path, _ in given}
            unwanted = {dotted(path) for (path, _), value in given.items() if value is None}
            if lost := [name for name in edited if name not in returned and not _is_under(name, unwanted)]:
                raise BatchError(
                    f"It changed {min(lost)!r} in place, but only what it returns is saved. Return that column, or "
                    "work on a copy of it."
                )
            fresh = {
                place: value
                for place, value in given.items()
                if value is not None and ((name := dotted(place[0])) in edited or value is not lent_leaves.get(name))
            }
            return self._changes(trajectory, label, fresh, unwanted)
        except BatchError as error:
            raise ConfigError(f"The transform's result for {label} cannot be saved. {error}") from error.__cause__

    def _leaves_in(self, node: Any, path: KeyPath, nesting: tuple[str, ...]) -> Iterator[tuple[Any, Any]]:
        """Each leaf of a result, as its path and its nesting, and its value. A dotted name stands for a path."""
        for key, value in enumerate(node) if isinstance(node, tuple) else node.items():
            if not isinstance(key, (str, int) if path else str):
                raise BatchError(f"{key!r} cannot be a column's name: those are strings.")
            if path:
                place = (*path, key), (*nesting, "tuple" if isinstance(node, tuple) else "dict")
            else:
                place = self._place_of(str(key))
            if not isinstance(value, Mapping | tuple):
                yield place, value
            elif place[0][0] in INFO_COLUMNS and place[0][0] in self._columns:
                raise _in_objects(dotted(place[0]))
            else:
                yield from self._leaves_in(value, *place)

    def _place_of(self, name: str) -> tuple[KeyPath, tuple[str, ...]]:
        """The path and the nesting that a top-level key of a result stands for."""
        if name in self._columns or "." not in name:
            return (name,), ()
        path = tuple(name.split("."))
        if parents := [parent for parent in self._columns if name.startswith(f"{parent}.")]:
            if self._columns[parents[0]].holds_objects:
                raise _in_objects(parents[0])
            raise BatchError(f"{name!r} would be a leaf inside {parents[0]!r}, which is an array. Rename it.")
        return path, ("dict",) * (len(path) - 1)

    def _changes(
        self, trajectory: Trajectory, label: str, fresh: Mapping[Any, Any], unwanted: set[str]
    ) -> tuple[Changes, list[tuple[Column, LeafBuffers]]]:
        """`fresh` has the result's leaves that are not just the arrays which the transform was lent."""
        old, changes, leaves = _by_name(trajectory.columns), Changes(label, unwanted=unwanted), []
        values = {}
        for (path, nesting), value in fresh.items():
            name = dotted(path)
            if name in values:
                raise BatchError(f"It has {name!r} twice, nested and by that name. Give it once.")
            if known := self._columns.get(name):
                path, nesting = known.path, known.nesting
            form, rows = _checked_rows(path, value, len(trajectory), old.get(name))
            values[name] = rows
            if name in old and _is_same(rows, old[name]):
                continue
            layout, column = self._stored_as(Leaf(name, path, nesting, form))
            (buffers,) = encode_leaves(layout, [rows], self._report)
            # Copies, since the transform may use its arrays again.
            leaves.append((column, (form, len(rows), [bytes(_flat(buffer)) for buffer in buffers])))
            changes.columns[name], changes.given_for[name] = column, label
            if path[0] in _IN_SPACES and form.is_array and is_number(rows.dtype):
                changes.extremes[name] = rows.min(axis=0), rows.max(axis=0)
        for name, column in self._columns.items() if values or unwanted else ():
            is_displaced = any(_is_under(name, [new]) or _is_under(new, [name]) for new in values if new != name)
            if is_displaced or _is_under(name, unwanted):
                changes.removed[name] = column
        if clashing := [name for name in values if _is_under(name, values.keys() - {name} | unwanted)]:
            raise BatchError(f"It has {clashing[0]!r}, and also the column that this is in. Give one of the two.")
        has_all = {name for name, rows in old.items() if name in self._in_every_part or not lacks_rows(rows)}
        changes.whole = has_all - changes.removed.keys() | values.keys()
        if changes.columns or changes.removed:
            self._follow_up(changes, values.keys() | unwanted)
        for key in _ENV_SIDE.keys() & {name.partition(".")[0] for name in values}:
            if _is_env_side(trajectory, key, values):
                changes.env_side.add(key)
        return changes, leaves

    def _follow_up(self, changes: Changes, seen_to: set[str]) -> None:
        """Refuse changes that contradict other columns, and note which are stale. `seen_to` names those it gave."""
        for name, column in (changes.columns | changes.removed).items():
            key = column.path[0]
            if key in _FIXED or self._columns.get(name, column).per != "step":
                raise BatchError(
                    f"{name!r} says whose steps these are or how they are divided, so it cannot be set, changed or "
                    "left out. Give your values under another name."
                )
            twin = dotted((_TWINS.get(str(key), key), *column.path[1:]))
            twin_keys = {other.path[0] for other in self._columns.values()} & {_TWINS.get(str(key))}
            if twin_keys and name in changes.columns and not _is_under(twin, seen_to):
                raise BatchError(
                    f"It changes {name!r} but not {twin!r}, which holds the same values and would contradict it. "
                    f"Return a new {twin!r} too, or None for it to leave it out."
                )
            for stale in MADE_FROM.get(str(key), ()) if name in changes.columns or column.nesting else ():
                names = [other.name for other in self._columns.values() if other.path[0] == stale]
                if not all(_is_under(other, seen_to) for other in names):
                    changes.stale[stale] = str(key)

    def _layout_and_column(self, leaf: Leaf) -> tuple[Any, Column]:
        """A layout of one leaf, and its column. A new leaf is nested as the others beside it are."""
        path, nesting = list(leaf.path), list(leaf.nesting)
        for other in () if leaf.name in self._columns else self._columns.values():
            for depth in range(1, min(len(path), len(other.path))):
                if dotted(other.path[:depth]) == dotted(leaf.path[:depth]):
                    path[:depth], nesting[:depth] = other.path[:depth], other.nesting[:depth]
        layout = layout_of_leaves(self._policy_id, [Leaf(leaf.name, tuple(path), tuple(nesting), leaf.form)])
        (column,) = columns_of(layout).values()
        is_reserved = column.name != leaf.name or (leaf.name == RUN_COLUMN and leaf.name not in self._columns)
        if is_reserved:
            raise BatchError(f"rlrecord uses the name {leaf.name!r} itself. Give your values under another name.")
        return layout, column

    def _report(self, key: str, value: Any) -> None:
        self.notices[key] = f"The transform put a {type(value).__name__} in {key}, which is saved as its repr."


def _label(trajectory: Trajectory) -> str:
    """Names a trajectory in a message."""
    episode = "an episode without an eps_id" if trajectory.eps_id is None else f"the episode {trajectory.eps_id!r}"
    facts = {"run": trajectory.run, "policy": trajectory.policy_id, "agent": trajectory.agent_id}
    shown = ", ".join(f"{noun} {value!r}" for noun, value in facts.items() if value not in (None, UNNAMED_RUN))
    return f"{episode} ({shown})"


def _by_name(columns: Mapping[str, Any]) -> dict[str, Any]:
    return {dotted(path): rows for path, rows in tree_leaves(columns)}


def _is_under(name: str, others: Any) -> bool:
    """Whether a column is one of these, or a leaf of one."""
    return any(name == other or name.startswith(f"{other}.") for other in others)


def _in_objects(name: str) -> BatchError:
    return BatchError(f"{name!r} holds an object for each step. To change a key in them, return a list of them all.")


def _flat(buffer: Any) -> Any:
    return raw_bytes(buffer).data if isinstance(buffer, np.ndarray) else buffer


def _checked_rows(path: KeyPath, value: Any, length: int, old: Array | None) -> tuple[Form, Any]:
    """The form and the rows of a leaf of a result. Numbers keep the dtype of those they replace if that is exact."""
    name = dotted(path)

    def taken_apart(rows: Any) -> tuple[Form, Any]:
        leaves = take_apart(Part({str(path[0]) if path[0] in INFO_COLUMNS else name: rows}))
        return leaves.forms[0], leaves.values[0]

    form, rows = taken_apart(value)
    if len(rows) != length:
        raise BatchError(
            f"{name!r} has {len(rows):,} rows, but the trajectory has {length:,} steps. Give one row for each step; to "
            "leave steps out, filter before saving."
        )
    if name in _ONE_NUMBER and (old is None or (old.dtype != object and old.size == length)):
        if not form.is_array or math.prod(form.shape) != 1:
            found = f"the shape {rows.shape}" if form.is_array else "other objects"
            raise BatchError(f"{name!r} needs one number for each step, but has {found}. Check what was broadcast.")
        form, rows = taken_apart(rows.reshape(length if old is None else old.shape))
    if form.kind == "json" and path[0] not in INFO_COLUMNS and not form.shape and all(row is None for row in rows):
        return form._replace(kind="text"), rows
    # A wide leaf cannot share a column with one of another dtype, so its own must not depend on a trajectory's values.
    if old is not None and form.is_array and not form.is_wide and rows.shape == old.shape and _fits(rows, old.dtype):
        return taken_apart(rows.astype(old.dtype))
    return form, rows


def _fits(rows: Array, dtype: DType) -> bool:
    """Whether numbers are exact in another dtype. Floats stay floats, and a narrower dtype was chosen on purpose."""
    own = rows.dtype
    if own == dtype or not {own.kind, dtype.kind} <= set("biuf") or (own.kind == "f" and dtype.kind != "f"):
        return False
    if own.kind == dtype.kind and own.itemsize < dtype.itemsize:
        return False
    with np.errstate(all="ignore"):
        cast = rows.astype(dtype)
        return np.array_equal(cast, rows, equal_nan=True) and np.array_equal(cast.astype(own), rows, equal_nan=True)


def _is_same(rows: Any, old: Array) -> bool:
    """Whether a leaf has the very values that it had. Objects other than text are taken for new."""
    if old.dtype == object:
        return all(isinstance(row, str | None) for row in itertools.chain(rows, old)) and list(rows) == list(old)
    is_alike = isinstance(rows, np.ndarray) and (rows.dtype, rows.shape) == (old.dtype, old.shape)
    return is_alike and not np.ma.is_masked(old) and rows.tobytes() == np.asarray(old).tobytes()


def _is_intact(lent: Array, old: Array, pickled: bytes | None) -> bool:
    """Whether an array that a transform was lent is as it was. One of objects comes with its earlier pickle."""
    if pickled is None:
        return lent.shape == old.shape and lent.tobytes() == old.tobytes()
    try:
        return pickle.dumps(lent) == pickled
    except Exception:  # Whatever cannot be pickled was put there by the transform.
        return False


def _is_env_side(trajectory: Trajectory, key: str, values: Mapping[str, Any]) -> bool:
    """Whether the new leaves under a key are the observations that the env gave, or the actions that it got."""
    try:
        expected = _by_name({key: _ENV_SIDE[key](trajectory)})
    except QueryError:
        return False
    given = {name for name in values if _is_under(name, [key])}
    return given == expected.keys() and all(
        isinstance(values[name], np.ndarray) and rows.dtype != object and np.array_equal(values[name], rows)
        for name, rows in expected.items()
    )
