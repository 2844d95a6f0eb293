"""The one scan under every reader: a snapshot of a dataset's row groups, narrowed by a selection."""

import contextlib
import heapq
import itertools
import warnings
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

from rlrecord.common.arguments import ColumnNames
from rlrecord.dataset.chunk import Chunk, RowFilter, Selection
from rlrecord.dataset.read_ahead import ReadAhead
from rlrecord.errors import DamageError, QueryError, RLRecordWarning
from rlrecord.format.batch import Batch, Id, Part
from rlrecord.format.footer import PartEntry
from rlrecord.format.layout import CONTEXT_COLUMNS
from rlrecord.storage.footers import open_files
from rlrecord.storage.listing import OnDamage, Paths, list_dataset
from rlrecord.storage.source import Source


class Scan:
    """Immutable and picklable. Rows are ordered by policy, then by segment, then as they were written."""

    def __init__(
        self, groups: Sequence[tuple[Source, int]], selection: Selection | None = None, name: str = ""
    ) -> None:
        self.groups = groups
        self.selection = selection or Selection()
        #: What was opened, for messages.
        self.name = name

    @classmethod
    def open(
        cls, paths: Paths, storage_options: Mapping[str, Any] | None = None, on_damage: OnDamage | None = None
    ) -> "Scan":
        """Reads footers only, unless `on_damage` is given.

        Then every checksum is checked now, and what fails is told to it and left out.
        """
        listing = list_dataset(paths, storage_options, on_damage)
        sources: list[Source] = [*open_files(list(listing.files.values()), on_damage), *listing.journalled.values()]
        sources.sort(
            key=lambda source: (str(source.footer.policy_id), source.footer.segment, source.footer.row_groups[0][0][:2])
        )
        groups = [(source, group) for source in sources for group in range(len(source.footer.row_groups))]
        if on_damage is not None:
            groups = [(source, group) for source, group in groups if _is_intact(source, group, on_damage)]
        return cls(groups, name=listing.name)

    def narrow(
        self,
        *,
        policies: Iterable[Id] | None = None,
        agents: Iterable[Id] | None = None,
        phases: Iterable[str] | None = None,
        iterations: Iterable[int] | None = None,
        row_filter: RowFilter | None = None,
    ) -> "Scan":
        """A scan of the rows that also meet these conditions."""

        def both(old: frozenset[Any] | None, new: Iterable[Any] | None, convert: Any) -> frozenset[Any] | None:
            if new is None:
                return old
            return frozenset(map(convert, new)) if old is None else old.intersection(map(convert, new))

        old = self.selection
        selection = Selection(
            both(old.policies, policies, str),
            both(old.agents, agents, str),
            both(old.phases, phases, str),
            both(old.iterations, iterations, int),
            old.row_filters if row_filter is None else (*old.row_filters, row_filter),
        )
        return Scan(self.groups, selection, self.name)

    @cached_property
    def chunks(self) -> list[Chunk]:
        """The row groups that may have selected rows, judged by their footers."""
        policies, iterations = self.selection.policies, self.selection.iterations
        chunks = (
            Chunk(source, group, self.selection)
            for source, group in self.groups
            if (policies is None or str(source.footer.policy_id) in policies)
            and (iterations is None or not iterations.isdisjoint(source.footer.group_iterations[group]))
        )
        return [chunk for chunk in chunks if chunk.entries]

    @cached_property
    def rows(self) -> int:
        return sum(chunk.rows for chunk in self.chunks)

    @cached_property
    def sources(self) -> list[Source]:
        """The files with selected rows. If there are none, those of the selected policies, which still give columns."""
        policies = self.selection.policies
        sources = [chunk.source for chunk in self.chunks] or [
            source for source, _ in self.groups if policies is None or str(source.footer.policy_id) in policies
        ]
        return list({id(source): source for source in sources}.values())

    @cached_property
    def policies(self) -> list[Id]:
        return list(dict.fromkeys(chunk.policy_id for chunk in self.chunks))

    @cached_property
    def agents(self) -> list[Id]:
        found = dict.fromkeys(agent for chunk in self.chunks for entry in chunk.entries for agent in entry.agents)
        return [agent for agent in found if agent is not None and self.selection.wants_agent(agent)]

    @cached_property
    def names(self) -> list[str]:
        """The columns that were written, then the context columns."""
        return [*dict.fromkeys(name for source in self.sources for name in source.footer.columns), *CONTEXT_COLUMNS]

    def resolve(self, columns: ColumnNames) -> list[str]:
        """Column names, with a nested value such as `obs` standing for all of its leaves."""
        if columns is None:
            return self.names
        resolved: list[str] = []
        for wanted in [columns] if isinstance(columns, str) else columns:
            found = [name for name in self.names if name == wanted or name.startswith(f"{wanted}.")]
            if not found:
                raise QueryError(f"There is no column {wanted!r}. The columns are: {', '.join(self.names)}.")
            resolved += found
        return list(dict.fromkeys(resolved))

    def describe_policy(self, policy_id: Id) -> dict[str, Any]:
        """A policy's spaces and transforms, from its latest file that has them."""
        footers = (source.footer for source in reversed(self.sources))
        return next((f.policy for f in footers if str(f.policy_id) == str(policy_id) and f.policy), {})

    def segments(self) -> list["Scan"]:
        """A scan for each sealed or open journal, oldest first. No batch spans two."""
        by_segment: dict[str, list[tuple[Source, int]]] = {}
        for source, group in self.groups:
            by_segment.setdefault(source.footer.segment, []).append((source, group))
        return [Scan(by_segment[name], self.selection, self.name) for name in sorted(by_segment)]

    def batches(self, keys: Collection[str] | None = None) -> Iterator[Batch]:
        """Each written batch with its selected parts, every writer's in order. See `Chunk.parts`."""
        segments = [[Chunk(*group, self.selection) for group in segment.groups] for segment in self.segments()]
        in_order_of_need = [chunk for chunks in segments for chunk in sorted(chunks, key=lambda own: own.key[2:])]
        with contextlib.closing(ReadAhead(in_order_of_need, lambda chunk: chunk.parts(keys))) as reader:
            for chunks in segments:
                files = [list(own) for _, own in itertools.groupby(chunks, lambda chunk: id(chunk.source))]
                streams = [itertools.chain.from_iterable(map(reader.take, own)) for own in files]
                merged = streams[0] if len(streams) == 1 else heapq.merge(*streams, key=lambda found: found[0][:2])
                for _, found in itertools.groupby(merged, lambda found: found[0].batch_id):
                    yield _batch_of(chunks[0].footer.writer_id, *zip(*found, strict=True))


def _batch_of(writer_id: str, entries: Sequence[PartEntry], parts: Sequence[Part], extras: Sequence[Any]) -> Batch:
    own = entries[0]
    return Batch(list(parts), own.kind, own.env_steps, own.phase, own.iteration, extras[0], writer_id, own.batch_id)


def warn_of_damage(error: DamageError) -> None:
    warnings.warn(f"Skipped: {error.problem}.", RLRecordWarning, stacklevel=2)


def _is_intact(source: Source, group: int, on_damage: OnDamage) -> bool:
    try:
        source.check(group)
    except DamageError as error:
        on_damage(error)
        return False
    return True
