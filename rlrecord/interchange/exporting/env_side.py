"""The observations and the actions of an export: as the env had them, and in one space."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from rlrecord.common.arrays import Array
from rlrecord.common.trees import map_tree, tree_leaves
from rlrecord.dataset.described import Meaning, lacks_rows
from rlrecord.dataset.env_spaces import SpaceName, stated_spaces
from rlrecord.dataset.policy_text import space_text
from rlrecord.dataset.scan import Scan
from rlrecord.dataset.trajectories.trajectory import Trajectory
from rlrecord.errors import QueryError
from rlrecord.format.footer import UNKNOWN_FILTER
from rlrecord.format.layout import ACTIONS_FOR_ENV, dotted
from rlrecord.format.leaves import ENV_OBSERVATION_COLUMNS, HAS_NEW_OBS
from rlrecord.interchange.exporting.notices import Notices
from rlrecord.spaces.documents import UnknownLeaf, partial_space_from_json
from rlrecord.spaces.precision import in_dtypes_of
from rlrecord.spaces.structure import LeafPath, leaves

CHOOSE_ONE = "Choose one with --policy, --agent or --run, or in Python with filter(...)."
_COLUMN_OF_SPACE = {"observation_space": "obs", "action_space": "actions"}


class EnvSide:
    """Reads the observations, or the actions, of a scan's trajectories, and holds them all to one space.

    Attributes:
        is_as_stored: Whether the files cannot tell what the env had, so that the stored values are given.
        is_stated, has_stand_ins: Whether the files state the env's space; whether any part of it is not known.
        space: That space, with a stand-in for each part that is not known. It fits all that has been read so far.
    """

    def __init__(self, scan: Scan, name: SpaceName, notices: Notices) -> None:
        self._name, self._key, self._notices = name, _COLUMN_OF_SPACE[name], notices
        stated = stated_spaces(scan, name)
        doubts = {_doubt(file, self._key) for _, files in stated for file in files}
        if None in doubts and len(doubts) > 1:
            raise QueryError(
                f"In some files {self._key!r} is as the env had it, but in others it {max(filter(None, doubts))}. "
                f"One export cannot hold both. {CHOOSE_ONE}"
            )
        self.is_as_stored = None not in doubts
        for doubt in filter(None, doubts):
            notices.say(
                f"The column {self._key!r} {doubt}. It is exported as it was stored, which may not be as the env had "
                "it. Check that before you use a policy that is trained on it in the env."
            )
        self.space = UnknownLeaf() if self.is_as_stored else _one_space(stated, name)
        self.is_stated = not self.is_as_stored and stated[0][0] is not None
        self.has_stand_ins = self._may_grow = any(isinstance(leaf, UnknownLeaf) for _, leaf in leaves(self.space))
        #: For each leaf of text that has a stand-in: the characters that were seen, and the greatest length.
        self._texts: dict[LeafPath, tuple[set[str], int]] = {}

    def read(self, trajectory: Trajectory) -> Any:
        """`obs` or `actions`, with a row for each step."""
        if not self.is_as_stored:
            return self._fitted(trajectory.env_observations() if self._key == "obs" else trajectory.env_actions())
        if lacks_rows(trajectory[self._key]):
            raise QueryError(f"Some steps of episode {trajectory.eps_id!r} have no {self._key!r}. Filter them out.")
        return self._fitted(trajectory[self._key])

    def read_following(self, trajectory: Trajectory) -> tuple[Any, Array]:
        """The observation that followed each step, or None, and which of its rows are known."""
        # Where a connector rewrote `obs`, the env's own are in columns of their own.
        has_own = not self.is_as_stored and not lacks_rows(trajectory.columns.get("env_obs", np.full(1, None)))
        key = "new_env_obs" if has_own else "new_obs"
        if key not in trajectory.columns:
            return None, np.zeros(len(trajectory), bool)
        is_known = ~np.any([missing_in(rows) for _, rows in tree_leaves(trajectory[key])], axis=0)
        if not is_known.any():
            return None, is_known
        if is_known.all() and not self.is_as_stored:
            following = trajectory.env_observations(new=True)
        else:
            following = map_tree(np.ma.getdata, trajectory[key])
        if HAS_NEW_OBS in trajectory.columns:
            is_known &= np.ma.filled(trajectory[HAS_NEW_OBS], True).astype(bool)
        return self._fitted(following), is_known

    def _fitted(self, value: Any) -> Any:
        """The value in the space's shapes, and in its dtypes unless that would change it."""
        if self._may_grow:
            self.space = self._with_stand_ins(self.space, value, ())
            self._may_grow = bool(self._texts)
        value = in_dtypes_of(self.space, value)
        expected = {path: leaf.shape or () for path, leaf in leaves(self.space)}
        found = {path: rows.shape[1:] for path, rows in tree_leaves(value)}
        has_objects = {path for path, rows in tree_leaves(value) if rows.dtype == object}
        if found != expected or has_objects != {path for path, leaf in leaves(self.space) if leaf.shape is None}:
            shown = map_tree(lambda rows: f"{rows.dtype}{list(rows.shape[1:])}", value)
            raise QueryError(
                f"Expected {self._key!r} to fit the {self._name} {self.space} in every episode, found {shown}. "
                f"Agents, policies or runs may differ in it. {CHOOSE_ONE}"
            )
        return value

    def _with_stand_ins(self, space: Any, value: Any, path: LeafPath) -> Any:
        """The space, with one that fits the value for each part that is not known."""
        is_unknown = isinstance(space, UnknownLeaf) or path in self._texts
        if isinstance(value, Mapping) and (is_unknown or isinstance(space, spaces.Dict)):
            children = dict.fromkeys(value, space) if is_unknown else space.spaces
            if children.keys() == value.keys():
                return spaces.Dict([(k, self._with_stand_ins(s, value[k], (*path, k))) for k, s in children.items()])
        elif isinstance(value, tuple) and (is_unknown or isinstance(space, spaces.Tuple)):
            items = [space] * len(value) if is_unknown else space.spaces
            if len(items) == len(value):
                return spaces.Tuple(self._with_stand_ins(s, value[i], (*path, i)) for i, s in enumerate(items))
        elif is_unknown:
            return self._stand_in(value, path)
        return space

    def _stand_in(self, rows: Array, path: LeafPath) -> Any:
        """A Box with every value of the rows' dtype, or a Text with all the texts so far."""
        if rows.dtype.kind == "f":
            return spaces.Box(-np.inf, np.inf, rows.shape[1:], rows.dtype.type)
        if rows.dtype.kind in "iub":
            low, high = (0, 1) if rows.dtype == bool else (np.iinfo(rows.dtype).min, np.iinfo(rows.dtype).max)
            return spaces.Box(low, high, rows.shape[1:], rows.dtype.type)
        texts = [row for row in rows.tolist() if row is not None]
        if not all(isinstance(text, str) for text in texts):
            raise QueryError(
                f"{dotted((self._key, *path))!r} is neither text nor numbers of one shape, as with a Sequence, a Graph "
                "or agents whose spaces differ. Pad it to one shape with Dataset.save(path, transform), or choose one "
                "agent."
            )
        characters, longest = self._texts.get(path, (set(), 0))
        self._texts[path] = characters, longest = characters.union(*texts), max(longest, 1, *map(len, texts))
        return spaces.Text(longest, min_length=0, charset="".join(sorted(characters)))


def missing_in(rows: Array) -> Array:
    """Which rows of a column's leaf have no value."""
    if rows.dtype == object:
        return np.array([row is None for row in rows], bool)
    return np.asarray(np.ma.getmaskarray(rows).any(axis=tuple(range(1, rows.ndim))))


def _doubt(file: Meaning, key: str) -> str | None:
    """Why nobody can say how a file's `obs` or `actions` relate to the env's, as the end of a sentence; else None.

    Values that are known to differ from the env's are no doubt: reading them raises, unless the env's are stored too.
    """
    stored_keys = {column.path[0] for column in file.columns.values()}
    if key == "actions":
        has_floats = any(column.path[0] == key and "float" in column.dtype for column in file.columns.values())
        is_unstated = file.transforms.get("normalized_actions") is None and file.origin.units_may_be_unknown
        if has_floats and is_unstated and ACTIONS_FOR_ENV not in stored_keys:
            return "is in units that its files do not state, and RLlib normalises actions to [-1, 1] by default"
    elif ENV_OBSERVATION_COLUMNS[key] not in stored_keys:
        if "save(" in str(file.transforms.get("observation_filter")):
            return f"was rewritten by {file.transforms['observation_filter']}"
        if file.transforms.get("observation_filter") == UNKNOWN_FILTER:
            return "came from a table in which it was changed, or of which nothing was known"
        if "observation_filter" not in file.transforms and file.origin.units_may_be_unknown:
            return "was converted from files that do not say whether a filter or a preprocessor rewrote it"
    return None


def _one_space(stated: list[tuple[dict[str, Any] | None, list[Meaning]]], name: SpaceName) -> Any:
    """The space that all these files state, with an `UnknownLeaf` for what they do not."""
    first, *others = [partial_space_from_json(document or {}, with_text=True) for document, _ in stated]

    def known_leaves(space: Any) -> dict[LeafPath, Any]:
        # The text that stands for an unknown space may differ between processes, by an address in it.
        return {path: None if isinstance(leaf, UnknownLeaf) else leaf for path, leaf in leaves(space)}

    if any(known_leaves(other) != known_leaves(first) for other in others):
        kinds = (
            f"{space_text(document) or 'not stated'} for policy {files[0].policy_id!r} in run {files[0].run_id!r}"
            for document, files in stated
        )
        raise QueryError(f"An export has one {name}, but it is {'; '.join(kinds)}. {CHOOSE_ONE}")
    return first
