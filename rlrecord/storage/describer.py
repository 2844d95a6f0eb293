"""Which description each of a writer's batches is stored under, and which batches may share a segment."""

import functools
import threading
import time
import warnings
from collections.abc import Container, Mapping
from typing import Any

from rlrecord.common.callers import level_of_caller
from rlrecord.common.trees import tree_leaves
from rlrecord.errors import BatchError, ConfigError, RLRecordWarning
from rlrecord.format.batch import Batch, Description, Part
from rlrecord.format.encode import EncodedPart
from rlrecord.format.footer import CHANGED_ACTIONS, UNKNOWN_FILTER
from rlrecord.format.leaves import ENV_SIDE_COLUMNS
from rlrecord.format.renders import RENDERS_KEY
from rlrecord.storage import handouts
from rlrecord.storage.handouts import ABOUT_COLUMN
from rlrecord.storage.intake import Intake
from rlrecord.storage.stated_spaces import SPACE_COLUMNS, PolicyFacts, StatedSpaces, is_rescaled

#: Facts of a run that say whose rows these are and how to read them. To state one for the first time changes that.
_RUN_IDENTITY = ("id", "trial", "source", "dataset")
#: Facts of a run and of a policy that may be stated late, but of which a second value is untrue of the earlier rows.
_RUN_SETTINGS = ("env", "algorithm", "api_stack", "seed", "config")
_POLICY_SETTINGS = (*SPACE_COLUMNS, "env_observation_space", "action_distribution")
#: Facts of a run that are about its files and not its rows.
_ABOUT_FILES = ("compacted", "converted_from", "converted_share", "derived_from", RENDERS_KEY)
_IN_ENV_UNITS = {"observation_space": "env_observations()", "action_space": "env_actions()"}
#: D4RL's names for the end flags, with those that readers know in their place.
FOREIGN_FLAGS = {"terminals": ("terminateds", "dones"), "timeouts": ("truncateds", "dones")}
_MAX_SHAPES = 1024


class Describer:
    """Joins a writer's options, what it is told through `describe`, and what was said of rows that it copies."""

    def __init__(self, intake: Intake, run: str | None, spaces: StatedSpaces) -> None:
        if not (run is None or (isinstance(run, str) and run)):
            raise ConfigError(f"run is {run!r}; expected a name, as text that is not empty.")
        self._intake = intake
        self.spaces = spaces
        self._lock = threading.RLock()
        self._checked_shapes: set[Any] = set()
        self._warned: set[str] = set()
        self.describe({"id": run, "started": time.time_ns() // 1000} if run else None, None)

    def describe(self, run: Mapping[str, Any] | None, policies: Mapping[Any, PolicyFacts] | None) -> None:
        """As `Writer.describe`. Whoever calls that knows the rows, as a recorder does, so it overrules the spaces."""
        with self._lock:
            self._intake.describe(run, policies)
            described = self._intake.description["policies"]
            stated = {key: _overlay(self.spaces.of(key), facts) for key, facts in described.items()}
            self._own = Description(self._intake.description["run"], stated)
        for key in map(str, policies or ()):
            if contradiction := self.spaces.contradiction(key, described[key]):
                name, truth = contradiction
                self.warn(
                    f"The writer's {name} says that {SPACE_COLUMNS[name][0]!r} is in that space and in the env's own "
                    f"units, but the values of the policy {key!r} {truth}. The files describe them as they are. "
                    f"Leave {name} out: a recording of RLlib states its spaces by itself."
                )

    def description_of(self, batch: Batch) -> Description:
        """What footers are to say of a batch. Raises `BatchError` if copied rows contradict a stated space."""
        if self.spaces and (new := {str(part.policy_id) for part in batch.parts} - self._own.policies.keys()):
            self.describe(None, {key: {} for key in new})
        return self._with_copied(batch, self._own) if handouts.has_any() else self._own

    def description_of_table(self, part: Part, source: handouts.Provenance) -> Description:
        """The same for rows of a table. Of the part, only its policy and the names of its columns count."""
        stated, key = self.description_of(Batch([Part({}, part.policy_id)])), str(part.policy_id)
        facts = _still_true(source)
        self._refuse_contradiction(key, facts)
        _refuse_stale_env_side(part, source)
        if not (_says_anything(source, facts) or source.doubted):
            return stated
        facts = _overlay(_overlay(self.spaces.of(key), facts), self._intake.description["policies"].get(key, {}))
        return _copied_description(source.run, stated, {key: self._with_doubts(key, facts, source)})

    def warn_of_foreign_flags(self, names: Container[str]) -> None:
        """Warn if only columns that readers do not know say where episodes end."""
        unread = [flag for flag, known in FOREIGN_FLAGS.items() if flag in names and not any(k in names for k in known)]
        if unread and "eps_id" not in names and "t" not in names:
            renaming = " and ".join(f"{flag!r} to {FOREIGN_FLAGS[flag][0]!r}" for flag in unread)
            self.warn(
                f"Readers do not end episodes at {' or '.join(map(repr, unread))}, so these steps will be read as "
                f"longer episodes than they are. Rename {renaming}, or write each step's eps_id and t."
            )

    def has_checked_shapes(self, batch: Batch) -> bool:
        """Whether a batch of these shapes has passed `check`. If not, its caller has to wait to hear of a misfit."""
        return not self.spaces or _shapes_of(batch) <= self._checked_shapes

    def check(self, batch: Batch, parts: list[EncodedPart], description: Description) -> None:
        """Raise `BatchError` unless these parts fit the stated spaces."""
        if self.spaces:
            for part in parts:
                self.spaces.check(part, description.policies.get(str(part.layout.policy_id), {}))
            if len(self._checked_shapes) < _MAX_SHAPES:
                self._checked_shapes |= _shapes_of(batch)

    def _with_copied(self, batch: Batch, stated: Description) -> Description:
        """The writer's own description, on top of what was said where the batch's rows were read."""
        runs: list[Mapping[str, Any]] = []
        policies: dict[str, PolicyFacts] = {}
        for part in batch.parts:
            if not isinstance(part.columns, Mapping) or not part.columns:
                continue
            key, source = str(part.policy_id), handouts.provenance_of(part, batch.kind.endswith("Episode"))
            facts = {} if source is None else _still_true(source)
            self._refuse_contradiction(key, facts)
            if source is not None:
                _refuse_stale_env_side(part, source)
            told = self._intake.description["policies"].get(key, {})
            has_units = "normalized_actions" in (told.get("transforms") or {})
            if not has_units and (source is None or "actions" not in source.unchanged):
                self._check_lost_units(part)
            if source is not None and _says_anything(source, facts):
                runs.append(source.run)
            # The spaces only fill in: they do not know, for one, that actions between -1 and 1 were clipped.
            facts = _overlay(_overlay(self.spaces.of(key), facts), told)
            policies[key] = self._agreed(policies.get(key, facts), facts, f"the policy {key!r}")
        if not runs:
            return stated
        copied = functools.reduce(lambda a, b: self._agreed(a, b, "their run"), runs)
        return _copied_description(copied, stated, policies)

    def _with_doubts(self, key: str, facts: PolicyFacts, source: handouts.Provenance) -> PolicyFacts:
        """The facts, and that the meaning of a doubted column is unknown, unless the writer has been told it."""
        transforms = dict(facts.get("transforms") or {})
        unknown = []
        if "obs" in source.doubted and "observation_space" not in facts and "observation_filter" not in transforms:
            transforms["observation_filter"] = UNKNOWN_FILTER
            unknown.append("observation_space")
        if "actions" in source.doubted and "normalized_actions" not in transforms:
            transforms[CHANGED_ACTIONS] = True
            if "observation_space" in facts:
                transforms.setdefault("observation_filter", None)  # Unknown units cast no doubt on the observations.
            unknown.append("action_space")
        if not unknown:
            return facts
        columns = " and ".join(repr(SPACE_COLUMNS[name][0]) for name in unknown)
        cause = "are not as they were read" if source.run else "come from a dataset that this process has not read"
        self.warn(
            f"The table's {columns} of the policy {key!r} {cause}, so the new files say that it is unknown whether "
            "they are the env's own or, as RLlib may record them, filtered or normalised. If they are the env's own, "
            f"give the writer its {' and '.join(unknown)}. To keep what the dataset says of them, read it with "
            "rlrecord.open(path).to_pandas() or to_polars(), and leave those columns and writer_id as they are."
        )
        return {**facts, "transforms": transforms}

    def _refuse_contradiction(self, key: str, facts: PolicyFacts) -> None:
        if self.spaces and (contradiction := self.spaces.contradiction(key, facts)):
            name, truth = contradiction
            column = SPACE_COLUMNS[name][0]
            raise BatchError(
                f"Expected {column!r} in the writer's {name} and in the env's own units, but these values of the "
                f"policy {key!r} come from a dataset and {truth}. Write its {_IN_ENV_UNITS[name]} in their place, or "
                f"leave {name} out and write them as batches() or a table gave them, which keeps their meaning."
            )

    def _check_lost_units(self, part: Part) -> None:
        """Refuse or warn if normalised actions from `batches()` arrive in another array, without their description."""
        if (source := handouts.normalized_source_of(part)) is None:
            return
        self._refuse_contradiction(str(part.policy_id), {"transforms": {"normalized_actions": True}})
        if "action_space" in source and is_rescaled(source["action_space"]):
            self.warn(
                f"The actions of the policy {part.policy_id!r} look like normalised ones from batches(), but were "
                "copied, joined or changed, so the new files cannot state their units. Write each batch with the "
                "actions that batches() gave it, or write the dataset's env_actions() to a writer with an action_space."
            )

    def _agreed(self, a: Mapping[str, Any], b: Mapping[str, Any], subject: str) -> Mapping[str, Any]:
        """What holds for two parts of one batch, which have to share a description."""
        if a is b or a == b:
            return a
        self.warn(
            f"The parts of one batch differ in what is known of {subject}, so the files state only what they agree "
            "on. Write rows of different recordings in batches of their own."
        )
        return {name: value for name, value in a.items() if b.get(name) == value}

    def warn(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warnings.warn(message, RLRecordWarning, stacklevel=level_of_caller())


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
        if old.is_copied or new.is_copied:  # Rows from elsewhere say nothing of those before them, so none may differ.
            shared = self._policies_with_rows & new.policies.keys()
            return (
                old.is_copied == new.is_copied
                and all(old.run.get(key) == new.run.get(key) for key in (*_RUN_IDENTITY, *_RUN_SETTINGS, "user"))
                and all(old.policies.get(key) == new.policies[key] for key in shared)
            )
        return _is_same_run(old.run, new.run) and all(
            _is_same_policy(old.policies.get(key, {}), new.policies.get(key, {})) for key in self._policies_with_rows
        )

    def update_for(self, new: Description) -> Description | None:
        """The description that the journal needs before a batch that it admits, or None if it has that already."""
        old = self.description
        if old is not None and old.is_copied and new.is_copied:  # Each names only the policies of its own batch.
            new = new._replace(policies={**old.policies, **new.policies})
        return None if new is old or new == old else new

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


def _refuse_stale_env_side(part: Part, source: handouts.Provenance) -> None:
    """Raise if a column was changed but the env's side of it was not, which readers would take in its place."""
    for column in ABOUT_COLUMN:
        if column in part.columns and column not in source.unchanged and ENV_SIDE_COLUMNS[column] in source.unchanged:
            stale = [name for key, name in ENV_SIDE_COLUMNS.items() if key.endswith(column) and name in part.columns]
            names = " and ".join(map(repr, stale))
            raise BatchError(
                f"{column!r} of the policy {part.policy_id!r} has been changed since it was read, but the batch "
                f"still has the old {names}, which training would read instead. Leave out {names} if the new "
                f"{column!r} is to count as the env's own, or change that too."
            )


def _says_anything(source: handouts.Provenance, facts: PolicyFacts) -> bool:
    return bool(facts) or any(value for name, value in source.run.items() if name != "libraries")


def _copied_description(
    copied: Mapping[str, Any], stated: Description, policies: dict[str, PolicyFacts]
) -> Description:
    """A description with what was said of the rows' run, under what the writer was told of its own."""
    run = {name: value for name, value in copied.items() if name not in _ABOUT_FILES} | dict(stated.run)
    run["user"] = stated.run.get("user") or copied.get("user", {})
    run["libraries"] = copied.get("libraries", {}) | stated.run["libraries"]
    return Description(run, policies, is_copied=True)


def _still_true(source: handouts.Provenance) -> PolicyFacts:
    """What was said of a policy, without what it said of columns that have been changed since."""
    stale = {name for column, names in ABOUT_COLUMN.items() if column not in source.unchanged for name in names}
    if not stale:
        return source.policy
    facts = {name: value for name, value in source.policy.items() if name not in {*stale, "transforms"}}
    transforms = {name: value for name, value in (source.policy.get("transforms") or {}).items() if name not in stale}
    return facts | {"transforms": transforms} if transforms else facts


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
