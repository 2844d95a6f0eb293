"""The copy of a trajectory that a transform gets, by which its edits in place are seen."""

import copy
import pickle
from collections.abc import Mapping
from typing import Any

from rlrecord.common.trees import map_tree, tree_leaves
from rlrecord.dataset.trajectories.trajectory import Trajectory
from rlrecord.format.layout import dotted


class LentTrajectory:
    """A trajectory's copy, with arrays of its own. The objects in them are shared, and are compared as pickles.

    Attributes:
        old: The original's leaves by their names.
    """

    def __init__(self, original: Trajectory) -> None:
        self.old = by_name(original.columns)
        self.trajectory = copy.copy(original)
        object.__setattr__(self.trajectory, "columns", map_tree(lambda rows: rows.copy(), original.columns))
        self._lent = by_name(self.trajectory.columns)
        self._pickles = {name: pickle.dumps(rows) for name, rows in self.old.items() if rows.dtype == object}

    def edited(self) -> set[str]:
        """The names of the leaves that have been changed, added or removed in the copy."""
        now = by_name(self.trajectory.columns)
        intact = {name for name, rows in now.items() if self.is_lent(name, rows) and self._is_intact(name)}
        return (now.keys() | self.old.keys()) - intact

    def is_lent(self, name: str, rows: Any) -> bool:
        """Whether these rows are the very array that the copy was given under a name."""
        return name in self._lent and rows is self._lent[name]

    def _is_intact(self, name: str) -> bool:
        lent, old = self._lent[name], self.old[name]
        if name not in self._pickles:
            return bool(lent.shape == old.shape and lent.tobytes() == old.tobytes())
        try:
            return pickle.dumps(lent) == self._pickles[name]
        except Exception:  # Whatever cannot be pickled was put there by the transform.
            return False


def by_name(columns: Mapping[str, Any]) -> dict[str, Any]:
    """The leaves of nested columns, under names such as `obs.camera`."""
    return {dotted(path): rows for path, rows in tree_leaves(columns)}
