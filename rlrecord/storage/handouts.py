"""Remembers what footers said of the arrays that `batches()` handed out, so that a writer of them can say it too.

Nothing is attached to a batch. Its observations and actions are known by their identity for as long as they live, and a
checksum tells whether they were changed in place.
"""

import itertools
import weakref
from collections.abc import Hashable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from rlrecord.common.arrays import Array
from rlrecord.common.trees import tree_leaves
from rlrecord.format.batch import Batch, Description, Part
from rlrecord.format.layout import ACTIONS_FOR_ENV
from rlrecord.format.leaves import ENV_SIDE_COLUMNS

#: The columns whose meaning a description gives. A part with none is known by its first column.
DESCRIBED_COLUMNS = ("obs", "actions", ENV_SIDE_COLUMNS["obs"], ENV_SIDE_COLUMNS["actions"])
#: The facts and transforms of a policy that are about one column, and are not copied once that has been changed.
ABOUT_COLUMN = {
    "obs": {"observation_space", "env_observation_space"}
    | {"flattened_observations", "observation_filter", "frame_stack", "connectors"},
    "actions": {"action_space", "action_distribution", "normalized_actions", "clipped_actions", "flattened_actions"}
    | {ACTIONS_FOR_ENV},
}
#: Of a larger array only about this much at its end is summed. A change of units or form reaches every row.
_SUMMED_BYTES = 2048
#: A slice is looked for among this many of the latest arrays.
_MOST_SEARCHED = 64
#: Normalised actions are also known by their first few numbers, which `copy` and `concat_samples` keep, and those of
#: a policy's latest batch by all their numbers, so many at most, of which choosing or clipping rows keeps some.
_MOST_NUMBERS = 2**12
_OPENING_SIZE = 4
_MOST_OPENINGS = 2**14


class Provenance(NamedTuple):
    """What was said of a part's rows where they were read.

    Attributes:
        unchanged: The columns that are still as they were.
        doubted: Those of a table that cannot be taken for the env's own, though nothing says what else they are.
    """

    run: Mapping[str, Any]
    policy: Mapping[str, Any]
    unchanged: frozenset[str]
    doubted: frozenset[str] = frozenset()


class _Handout(weakref.ref):  # type: ignore[type-arg]
    """Refers to one leaf that was handed out, or to a member of the episode that holds it."""

    __slots__ = ("checksum", "description", "key", "place", "policy")
    checksum: int
    description: Description
    key: Hashable
    #: Its path in the part, and how many arrays its column had.
    place: tuple[tuple[Any, ...], int]
    policy: Mapping[str, Any]


_handouts: dict[Hashable, _Handout] = {}
_openings: dict[bytes, Mapping[str, Any]] = {}
_latest_actions: dict[str, tuple[Array, Mapping[str, Any]]] = {}


def remember(batch: Batch, of_episode: Any = None) -> None:
    """Note a batch that was read.

    An episode that was made of it has other arrays, so it is known by its id, for as long as `of_episode` lives.
    """
    if (description := batch.description) is None:
        return
    for part in batch.parts:
        policy = description.policies.get(str(part.policy_id), {})
        for column in _known_columns(part):
            leaves = _arrays(part, column)
            for path, rows in leaves:
                handout = _Handout(rows if of_episode is None else of_episode, _forget)
                handout.key = id(rows) if of_episode is None else _episode_key(part, path)
                handout.description, handout.policy = description, policy
                handout.place, handout.checksum = (path, len(leaves)), _checksum(rows)
                _handouts[handout.key] = handout
        if (transforms := policy.get("transforms")) and transforms.get("normalized_actions"):
            _note_normalized(part, policy)


def facts_about(policy: Mapping[str, Any], column: str) -> dict[str, Any]:
    """The facts and the transforms of a policy that are about one of `ABOUT_COLUMN`."""
    facts = {**policy, **(policy.get("transforms") or {})}
    return {name: facts[name] for name in ABOUT_COLUMN[column] if facts.get(name)}


def has_any() -> bool:
    return bool(_handouts or _openings)


def provenance_of(part: Part, is_episode: bool) -> Provenance | None:
    """Where a part's rows were read, or None unless some column that tells is unchanged. A slice counts as such."""
    first, unchanged = None, set()
    for column in _known_columns(part):
        leaves = _arrays(part, column)
        for path, rows in leaves:
            handout = _handouts.get(_episode_key(part, path)) if is_episode else _handout_of(rows)
            if handout is None or handout.place != (path, len(leaves)):
                break
            whole = rows if is_episode else handout()
            if whole is None or _checksum(whole) != handout.checksum or handout.policy != (first or handout).policy:
                break
            first = first or handout
        else:
            unchanged |= {column} if leaves else set()
    return Provenance(first.description.run, first.policy, frozenset(unchanged)) if first and unchanged else None


def normalized_source_of(part: Part) -> Mapping[str, Any] | None:
    """The facts of the policy whose normalised actions this part has some of, though in another array."""
    numbers = _action_numbers(part) if _openings else None
    if numbers is None:
        return None
    # Actions that repeat, such as zeros or a bound, may be anyone's.
    opening, telling = numbers[:_OPENING_SIZE], list(set(numbers[:_MOST_SEARCHED].tolist()) - {-1.0, 0.0, 1.0})
    if len(set(opening.tolist())) > 2 and (policy := _openings.get(opening.tobytes())):
        return policy
    latest = list(_latest_actions.values()) if len(telling) > 2 else []
    return next((policy for known, policy in latest if np.isin(telling, known).all()), None)


def _known_columns(part: Part) -> list[str]:
    return [name for name in DESCRIBED_COLUMNS if name in part.columns] or list(itertools.islice(part.columns, 1))


def _arrays(part: Part, column: str) -> list[tuple[tuple[Any, ...], Array]]:
    value = part.columns[column]
    if type(value) is np.ndarray:
        return [((column,), value)] if value.ndim else []
    return [(path, rows) for path, rows in tree_leaves(value, (column,)) if type(rows) is np.ndarray and rows.ndim]


def _episode_key(part: Part, path: tuple[Any, ...]) -> Hashable:
    attributes = part.extras.get("attributes", {})
    return attributes.get("id_"), attributes.get("t_started"), path


def _checksum(rows: Array) -> int:
    if rows.nbytes > _SUMMED_BYTES:
        rows = rows[-1 - len(rows) * _SUMMED_BYTES // rows.nbytes :]
    # The sum never leaves this process, so Python's own hash will do, which is faster than a CRC.
    return 0 if rows.dtype.hasobject else hash(rows.tobytes())


def _forget(handout: _Handout) -> None:
    if _handouts.get(handout.key) is handout:
        _handouts.pop(handout.key, None)


def _handout_of(rows: Array) -> _Handout | None:
    """The handout of this array, or of the one that it has some whole rows of."""
    if (handout := _handouts.get(id(rows))) is not None or rows.base is None:
        return handout
    for handout in _latest():
        whole = handout()
        is_related = type(whole) is np.ndarray and (rows.base is whole or rows.base is whole.base)
        if is_related and _row_form(whole) == _row_form(rows) and np.may_share_memory(whole, rows):
            return handout
    return None


def _latest() -> Iterator[_Handout]:
    while True:
        try:
            return iter(list(itertools.islice(reversed(_handouts.values()), _MOST_SEARCHED)))
        except RuntimeError:  # The garbage collector has freed an array meanwhile.
            continue


def _row_form(rows: Any) -> tuple[Any, ...]:
    return rows.dtype, rows.shape[1:], rows.strides[1:]


def _action_numbers(part: Part) -> Array | None:
    """A flat copy of the first numbers of the actions' first leaf of floats."""
    for _, rows in _arrays(part, "actions") if "actions" in part.columns else ():
        if rows.dtype.kind == "f":
            return rows.reshape(-1)[:_MOST_NUMBERS].copy() if rows.flags.c_contiguous else rows.flat[:_MOST_NUMBERS]
    return None


def _note_normalized(part: Part, policy: Mapping[str, Any]) -> None:
    if (numbers := _action_numbers(part)) is not None:
        if len(_openings) >= _MOST_OPENINGS:  # The earliest stay, since a whole dataset that is joined begins there.
            for key in list(_openings)[_MOST_OPENINGS // 4 : -_MOST_OPENINGS // 4]:
                _openings.pop(key, None)
        _openings[numbers[:_OPENING_SIZE].tobytes()] = policy
        _latest_actions[str(part.policy_id)] = numbers, policy
