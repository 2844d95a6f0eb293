"""The JSON under a file's `rlrecord` footer key."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, fields
from functools import cached_property
from typing import Any, NamedTuple

import orjson
import pyarrow as pa

from rlrecord.errors import VersionError, damaged
from rlrecord.format.batch import Id
from rlrecord.format.columns import Column, arrow_schema
from rlrecord.format.layout import Layout, parse_layout
from rlrecord.format.renders import RENDER_COLUMNS, RENDERS_KEY

#: The version of files and journals that have no slices, which every release reads.
FORMAT_VERSION = 1
#: The version of the others. A reader of version 1 would take the last slice of a part for all of it.
SLICED_VERSION = NEWEST_VERSION = 2
FOOTER_KEY = b"rlrecord"
#: The id of the run that holds all files which name neither a run nor a trial.
UNNAMED_RUN = "unnamed"
#: The key of `run` that lists each save which the rows have been through, oldest first.
DERIVED_FROM = "derived_from"
#: The key of `policy.transforms` that is true once a save has changed the actions, in units that it cannot know.
CHANGED_ACTIONS = "changed_actions"
#: A transform's `observation_filter` where nobody knows what was done to `obs`.
UNKNOWN_FILTER = "unknown"
#: This key of `run` is false where the env went on after a step that is flagged as terminated.
TERMINALS_RESET = "terminals_reset"
#: The key of `run` with what else a Minari dataset said of itself.
MINARI_KEY = "minari"
#: The keys of `run` with the returns that count as 0 and 1 in a normalised score.
REFERENCE_SCORES = ("ref_min_score", "ref_max_score")


class Origin(NamedTuple):
    """What follows from where a file's rows came from, which its footer names under `run.source`.

    Readers ask for these properties and never for the name, so a new source needs only its line in `ORIGINS`.
    The defaults hold for a `Writer`, and for a source that this version does not know.

    Attributes:
        episodes_stay_with_writer: No writer continues another's episode, so an id that two of them use is two episodes.
        batches_are_draws: Each batch is drawn afresh, as from a replay buffer. It does not continue the one before,
            and steps recur or are missing by design.
        null_t_began_earlier: A null `t` marks an episode whose start the recording lacks.
        units_may_be_unknown: If a file does not say whether its actions are normalised, they may be.
    """

    episodes_stay_with_writer: bool = False
    batches_are_draws: bool = False
    null_t_began_earlier: bool = False
    units_may_be_unknown: bool = False


ORIGINS = {
    "env_runner": Origin(episodes_stay_with_writer=True),
    "env": Origin(episodes_stay_with_writer=True),
    "learner": Origin(batches_are_draws=True),
    "converted": Origin(null_t_began_earlier=True, units_may_be_unknown=True),
}


class PartEntry(NamedTuple):
    """What the footer says about one part, or one slice of it, whose rows are consecutive in one row group."""

    batch_id: int
    #: Which part of its batch this is, and how many the batch has. Each slice counts as a part.
    position: int
    parts: int
    #: An index into the footer's layouts.
    layout: int
    rows: int
    kind: str
    env_steps: int | None
    phase: str
    iteration: int | None
    #: When its batch was written, in microseconds since 1970, UTC.
    written_at: int
    agents: list[Id | None]
    #: The extras of a part without rows. Other parts keep theirs in the `_extras` column.
    extras: str | None
    #: For a slice, its index among its part's slices, and their number.
    sliced: Sequence[int] | None = None

    @property
    def key(self) -> tuple[int, int]:
        """Names the part among those of its writer, and sorts them as they were written."""
        return self.batch_id, self.position


@dataclass(frozen=True)
class Footer:
    """Describes one file: its run, its columns, and the parts in each of its row groups.

    Attributes:
        segment: The name of the journal that the file was sealed from.
        run: Env, algorithm, library versions and the user's metadata.
        policy: The policy's spaces, and what was done to its values.
        row_groups: The parts in each row group. Only the first may be without rows.
    """

    writer_id: str
    segment: str
    policy_id: Id
    run: dict[str, Any]
    policy: dict[str, Any]
    columns: dict[str, Column]
    layouts: list[Layout]
    row_groups: list[list[PartEntry]]

    @property
    def origin(self) -> Origin:
        """What follows from where the rows came from."""
        origin = ORIGINS.get(str(self.run.get("source")), Origin())
        return origin._replace(units_may_be_unknown=True) if self.transforms.get(CHANGED_ACTIONS) else origin

    @property
    def saves(self) -> list[dict[str, Any]]:
        """What each save that the rows have been through said of itself, oldest first."""
        saves = self.run.get(DERIVED_FROM)
        return [save for save in saves if isinstance(save, dict)] if isinstance(saves, list) else []

    @property
    def run_id(self) -> str:
        return run_id_of(self.run)

    @property
    def transforms(self) -> dict[str, Any]:
        """What was done to the policy's values before they were recorded, as far as the file says."""
        return self.policy.get("transforms") or {}

    @property
    def render_names(self) -> frozenset[str]:
        """The names of the columns of rendered frames, which are read only by those who ask for frames."""
        return RENDER_COLUMNS.intersection(self.columns) if self.run.get(RENDERS_KEY) else frozenset()

    @cached_property
    def visible_columns(self) -> dict[str, Column]:
        """`columns` as readers see them, without `render_names`."""
        hidden = self.render_names
        return {name: column for name, column in self.columns.items() if name not in hidden} if hidden else self.columns

    @cached_property
    def schema(self) -> pa.Schema:
        return arrow_schema(self.columns.values())

    @property
    def entries(self) -> Iterator[PartEntry]:
        """The parts of all row groups."""
        return itertools.chain.from_iterable(self.row_groups)

    @cached_property
    def has_shared_batches(self) -> bool:
        """Whether any of its batches has several parts, which may be in other files."""
        return any(entry.parts > 1 for entry in self.entries)

    @cached_property
    def group_rows(self) -> list[int]:
        return [sum(part.rows for part in group) for group in self.row_groups]

    @cached_property
    def group_iterations(self) -> list[frozenset[int | None]]:
        """For each row group, the iterations that its rows belong to."""
        return [frozenset(part.iteration for part in group if part.rows) for group in self.row_groups]

    def to_json(self) -> dict[str, Any]:
        document = {field.name: getattr(self, field.name) for field in fields(self)}
        document["columns"] = list(map(asdict, self.columns.values()))
        document["layouts"] = [orjson.Fragment(layout.text) for layout in self.layouts]
        document["row_groups"] = [
            [part[:] if part.sliced else part[:-1] for part in group] for group in self.row_groups
        ]
        return {"version": SLICED_VERSION if any(part.sliced for part in self.entries) else FORMAT_VERSION, **document}

    @classmethod
    def from_json(cls, document: dict[str, Any]) -> "Footer":
        writer_id, segment, policy_id = document["writer_id"], document["segment"], document["policy_id"]
        run, policy = dict(document["run"]), dict(document["policy"])
        columns = {column["name"]: Column.from_json(column) for column in document["columns"]}
        layouts = [parse_layout(orjson.dumps(layout)) for layout in document["layouts"]]
        row_groups = [list(itertools.starmap(PartEntry, group)) for group in document["row_groups"]]
        return cls(writer_id, segment, policy_id, run, policy, columns, layouts, row_groups)


def run_id_of(run: Mapping[str, Any]) -> str:
    """The run that rows belong to. The first release stated no id, but did state the trial under Tune."""
    return str(run.get("id") or run.get("trial") or UNNAMED_RUN)


def check_version(document: Any, file: str) -> None:
    """Raises unless this release reads the version that a footer or a journal's description states."""
    version = document.get("version") if isinstance(document, dict) else None
    if type(version) is not int or version < 1:
        raise damaged(file, "it states no format version")
    if version > NEWEST_VERSION:
        raise VersionError(
            f"{file} has format version {version}, but this rlrecord reads up to version {NEWEST_VERSION}. "
            "Upgrade rlrecord to read it."
        )
