"""Which description each of a writer's batches is stored under, and which batches may share a segment."""

import threading
import time
import warnings
from collections.abc import Mapping
from typing import Any

from rlrecord.common.trees import tree_leaves
from rlrecord.errors import ConfigError, RLRecordWarning
from rlrecord.format.batch import Batch, Description
from rlrecord.format.encode import EncodedPart
from rlrecord.storage.intake import Intake
from rlrecord.storage.stated_spaces import SPACE_COLUMNS, PolicyFacts, StatedSpaces

#: Facts of a run that say whose rows these are and how to read them. To state one for the first time changes that.
_RUN_IDENTITY = ("id", "trial", "source")
#: Facts of a run and of a policy that may be stated late, but of which a second value is untrue of the earlier rows.
_RUN_SETTINGS = ("env", "algorithm", "api_stack", "seed", "config")
_POLICY_SETTINGS = (*SPACE_COLUMNS, "env_observation_space", "action_distribution")
_MAX_SHAPES = 1024


class Describer:
    """Joins what a writer was given as options with what it is told through `describe`."""

    def __init__(self, intake: Intake, run: str | None, spaces: StatedSpaces) -> None:
        if not (run is None or (isinstance(run, str) and run)):
            raise ConfigError(f"run is {run!r}; expected a name, as text that is not empty.")
        self._intake = intake
        self._spaces = spaces
        self._lock = threading.RLock()
        self._checked_shapes: set[Any] = set()
        self._warned: set[str] = set()
        self.describe({"id": run, "started": time.time_ns() // 1000} if run else None, None)

    def describe(self, run: Mapping[str, Any] | None, policies: Mapping[Any, PolicyFacts] | None) -> None:
        """As `Writer.describe`. Whoever calls that knows the rows, as a recorder does, so it overrules the spaces."""
        with self._lock:
            self._intake.describe(run, policies)
            described = self._intake.description["policies"]
            stated = {key: _overlay(self._spaces.of(key), facts) for key, facts in described.items()}
            self._own = Description(self._intake.description["run"], stated)
        for key in map(str, policies or ()):
            if contradiction := self._spaces.contradiction(key, described[key]):
                name, truth = contradiction
                self._warn(
                    f"The writer's {name} says that {SPACE_COLUMNS[name][0]!r} is in that space and in the env's own "
                    f"units, but the values of the policy {key!r} {truth}. The files describe them as they are. "
                    f"Leave {name} out: a recording of RLlib states its spaces by itself."
                )

    def description_of(self, batch: Batch) -> Description:
        """What footers are to say of a batch. It is the same object for as long as nothing changes."""
        if self._spaces and (new := {str(part.policy_id) for part in batch.parts} - self._own.policies.keys()):
            self.describe(None, {key: {} for key in new})
        return self._own

    def has_checked_shapes(self, batch: Batch) -> bool:
        """Whether a batch of these shapes has passed `check`. If not, its caller has to wait to hear of a misfit."""
        return not self._spaces or _shapes_of(batch) <= self._checked_shapes

    def check(self, batch: Batch, parts: list[EncodedPart], description: Description) -> None:
        """Raise `BatchError` unless these parts fit the stated spaces."""
        if self._spaces:
            for part in parts:
                self._spaces.check(part, description.policies.get(str(part.layout.policy_id), {}))
            if len(self._checked_shapes) < _MAX_SHAPES:
                self._checked_shapes |= _shapes_of(batch)

    def _warn(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warnings.warn(message, RLRecordWarning, stacklevel=4)


class SegmentLabel:
    """The description in a writer's current journal. The last one in a journal holds for all of its rows.

    Attributes:
        description: None until the journal has one.
    """

    def __init__(self, description: Description | None = None) -> None:
        self.description = description
        self._policies_with_rows: set[str] = set()

    def admits(self, new: Description) -> bool:
        """Whether the rows so far would mean the same under another description."""
        old = self.description
        if old is None or old is new or not self._policies_with_rows:
            return True
        return _is_same_run(old.run, new.run) and all(
            _is_same_policy(old.policies.get(key, {}), new.policies.get(key, {})) for key in self._policies_with_rows
        )

    def add(self, parts: list[EncodedPart]) -> None:
        for part in parts:
            if part.rows:
                self._policies_with_rows.add(str(part.layout.policy_id))


def _shapes_of(batch: Batch) -> set[Any]:
    """The nesting and row shapes of each part's observations and actions, which a device need not be asked for."""

    def row_shape(rows: Any) -> tuple[int, ...]:
        return tuple(getattr(rows[0], "shape", ()) if type(rows) is list and rows else getattr(rows, "shape", ())[1:])

    return {
        (str(part.policy_id), key, tuple((path, row_shape(rows)) for path, rows in tree_leaves(part.columns[key])))
        for part in batch.parts
        for key in ("obs", "new_obs", "actions")
        if isinstance(part.columns, Mapping) and key in part.columns
    }


def _overlay(below: PolicyFacts, above: PolicyFacts) -> PolicyFacts:
    """The facts of both, and the transforms of both. Where they differ, `above` holds."""
    if not below.get("transforms"):
        return {**below, **above}
    return {**below, **above, "transforms": below["transforms"] | (above.get("transforms") or {})}


def _keeps(old: Mapping[str, Any], new: Mapping[str, Any], keys: tuple[str, ...]) -> bool:
    return all(old.get(key) in (None, new.get(key)) for key in keys)


def _is_same_run(old: Mapping[str, Any], new: Mapping[str, Any]) -> bool:
    return all(old.get(key) == new.get(key) for key in _RUN_IDENTITY) and _keeps(old, new, _RUN_SETTINGS)


def _is_same_policy(old: PolicyFacts, new: PolicyFacts) -> bool:
    return _keeps(old, new, _POLICY_SETTINGS) and (old.get("transforms") or {}) == (new.get("transforms") or {})
