"""The one scan under every reader: a snapshot of a dataset's row groups, narrowed by a selection."""

import contextlib
import copy
import heapq
import itertools
import operator
import warnings
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

from rlrecord.common.arguments import ColumnNames, columns_under
from rlrecord.dataset.chunk import Chunk, RowFilter, Selection
from rlrecord.dataset.read_ahead import ReadAhead
from rlrecord.errors import DamageError, OnDamage, RLRecordWarning
from rlrecord.format.batch import Batch, Description, Id
from rlrecord.format.columns import Column
from rlrecord.format.footer import MINARI_KEY
from rlrecord.format.layout import CONTEXT_COLUMNS
from rlrecord.format.leaves import ENV_OBSERVATION_COLUMNS, EPISODE_METADATA, INFO_COLUMNS
from rlrecord.format.parts import DecodedPart, join_slices
from rlrecord.storage.footers import Source, open_files
from rlrecord.storage.journal.overlap import stale_journals, torn_segments
from rlrecord.storage.listing import Listing, Paths, list_dataset
from rlrecord.storage.parquet.reading import ParquetFile

#: The column that tables add on request, with `Footer.run_id`. No file stores it.
RUN_COLUMN = "run"


class Scan:
    """Says which rows and columns a reader gets. It is immutable and picklable.

    Rows are ordered by policy, then by segment, then as they were written.

    Attributes:
        groups: Every row group of the snapshot, selected or not, as its source and its number there.
        name: What was opened, for messages.
    """

    def __init__(
        self, groups: Sequence[tuple[Source, int]], selection: Selection | None = None, name: str = ""
    ) -> None:
        self.groups = groups
        self.selection = selection or Selection()
        self.name = name

    @classmethod
    def open(
        cls, paths: Paths, storage_options: Mapping[str, Any] | None = None, on_damage: OnDamage | None = None
    ) -> "Scan":
        """A scan of all that is under these paths. It reads only footers, unless `on_damage` is given.

        With `on_damage` every checksum is checked while opening, and what fails is told to it and left out.
        """
        listing = list_dataset(paths, storage_options, on_damage)
        files = open_files(list(listing.files.values()), on_damage)
        for doubt in _doubts(listing, files, may_skip=on_damage is not None):
            warnings.warn(doubt, RLRecordWarning, stacklevel=3)
        sources: list[Source] = [*files, *listing.journalled.values()]
        sources.sort(key=scan_order)
        groups = [(source, group) for source in sources for group in range(len(source.footer.row_groups))]
        scan = cls(groups, name=listing.name)
        return scan if on_damage is None else scan.without_damage(on_damage)

    def without_damage(self, on_damage: OnDamage) -> "Scan":
        """Check every checksum. A row group that fails is told to `on_damage` and left out."""
        intact = [(source, group) for source, group in self.groups if _is_intact(source, group, on_damage)]
        return Scan(intact, self.selection, self.name)

    def narrow(
        self,
        *,
        policies: Iterable[Id] | None = None,
        agents: Iterable[Id] | None = None,
        phases: Iterable[str] | None = None,
        iterations: Iterable[int] | None = None,
        row_filter: RowFilter | None = None,
        runs: Iterable[str] | None = None,
    ) -> "Scan":
        """A scan of the rows that also meet these conditions."""

        def intersect(old: frozenset[Any] | None, new: Iterable[Any] | None, convert: Any) -> frozenset[Any] | None:
            if new is None:
                return old
            return frozenset(map(convert, new)) if old is None else old.intersection(map(convert, new))

        old = self.selection
        selection = Selection(
            intersect(old.policies, policies, str),
            intersect(old.agents, agents, str),
            intersect(old.phases, phases, str),
            intersect(old.iterations, iterations, int),
            old.row_filters if row_filter is None else (*old.row_filters, row_filter),
            intersect(old.runs, runs, str),
            old.unwanted_parts,
        )
        return Scan(self.groups, selection, self.name)

    @cached_property
    def chunks(self) -> list[Chunk]:
        """The row groups that may have selected rows, judged by their footers."""
        return list(self._chunks_among(self.groups))

    @property
    def has_rows(self) -> bool:
        """Whether any row is selected. It looks from the newest back, and stops at the first."""
        return any(not self.selection.row_filters or chunk.rows for chunk in self._chunks_among(reversed(self.groups)))

    def _chunks_among(self, groups: Iterable[tuple[Source, int]]) -> Iterator[Chunk]:
        iterations = self.selection.iterations
        chunks = (
            Chunk(source, group, self.selection)
            for source, group in groups
            if self.selection.wants_policy(source.footer.policy_id)
            and (iterations is None or not iterations.isdisjoint(source.footer.group_iterations[group]))
        )
        return (chunk for chunk in chunks if chunk.entries)

    @cached_property
    def rows(self) -> int:
        """The number of selected rows."""
        return sum(chunk.rows for chunk in self.chunks)

    @cached_property
    def sources(self) -> list[Source]:
        """The files with selected rows. If there are none, those of the selected policies, which still give columns."""
        sources = [chunk.source for chunk in self.chunks]
        if not sources:
            sources = [source for source, _ in self.groups if self.selection.wants_policy(source.footer.policy_id)]
            sources = [source for source in sources if self.selection.wants_run(source.footer)] or sources
        return list({id(source): source for source in sources}.values())

    @cached_property
    def unlike_sources(self) -> list[Source]:
        """The first of `sources` with each policy, run, origin, description and set of columns. They speak for all."""
        firsts: dict[tuple[Any, ...], Source] = {}
        for source in self.sources:
            footer = source.footer
            run = footer.run_id, footer.origin, str(footer.run.get("api_stack"))
            # Files with the same columns share the dict of them.
            firsts.setdefault((str(footer.policy_id), run, repr(footer.policy), id(footer.columns)), source)
        return list(firsts.values())

    @cached_property
    def filled_chunks(self) -> list[Chunk]:
        """The `chunks` that do have selected rows."""
        return [chunk for chunk in self.chunks if chunk.rows]

    def without_empty_chunks(self) -> "Scan":
        """The same rows from the same `sources`, for a reader that makes many passes over `chunks`."""
        scan = copy.copy(self)
        scan.sources, scan.unlike_sources, scan.chunks = self.sources, self.unlike_sources, self.filled_chunks
        return scan

    @cached_property
    def policies(self) -> list[Id]:
        return list(dict.fromkeys(chunk.policy_id for chunk in self.chunks))

    @cached_property
    def agents(self) -> list[Id]:
        agents = dict.fromkeys(agent for chunk in self.chunks for entry in chunk.entries for agent in entry.agents)
        return [agent for agent in agents if agent is not None and self.selection.wants_agent(agent)]

    @property
    def written_columns(self) -> Iterator[Column]:
        """Each source's description of each of its columns. A name comes once for every source that has it."""
        return (column for source in self.sources for column in source.footer.visible_columns.values())

    @cached_property
    def written_names(self) -> list[str]:
        """The names of the columns that were written, without the context columns and the rendered frames."""
        return list(dict.fromkeys(name for source in self.sources for name in source.footer.visible_columns))

    @cached_property
    def names(self) -> list[str]:
        """The columns that were written, then the context columns."""
        return [*self.written_names, *CONTEXT_COLUMNS]

    @cached_property
    def step_names(self) -> list[str]:
        """The default of windows and samplers: the columns of each step, but no infos, metadata or `env_obs`."""
        per_step = (column for column in self.written_columns if column.per == "step")
        unasked = {*INFO_COLUMNS, *ENV_OBSERVATION_COLUMNS.values()}
        if any(MINARI_KEY in source.footer.run for source in self.sources):  # Elsewhere it is a user's own column.
            unasked.add(EPISODE_METADATA)
        return list(dict.fromkeys(column.name for column in per_step if column.path[0] not in unasked))

    @cached_property
    def has_own_run_column(self) -> bool:
        """Whether the user wrote a `RUN_COLUMN` in any file, selected or not, so that no filter changes its meaning."""
        return any(name.partition(".")[0] == RUN_COLUMN for source, _ in self.groups for name in source.footer.columns)

    def resolve(self, columns: ColumnNames, *, with_run: bool = False) -> list[str]:
        """Column names, with a nested value such as `obs` standing for all of its leaves.

        Args:
            with_run: Accept `RUN_COLUMN` too, for the run's id, unless the dataset has its own.
        """
        if columns is None:
            return self.names
        wanted, names = [columns] if isinstance(columns, str) else list(columns), self.names
        if with_run and RUN_COLUMN in wanted and not self.has_own_run_column:
            names = [*names, RUN_COLUMN]
        return list(dict.fromkeys(leaf for name in wanted for leaf in columns_under(name, names)))

    def describe_policy(self, policy_id: Id) -> dict[str, Any]:
        """A policy's spaces and transforms, from its latest file that has them, whatever its run."""
        footers = (source.footer for source in reversed(self.sources) if str(source.footer.policy_id) == str(policy_id))
        return next((footer.policy for footer in footers if footer.policy), {})

    def segments(self) -> list["Scan"]:
        """A scan for each sealed or open journal, oldest first. No batch spans two."""
        by_segment: dict[str, list[tuple[Source, int]]] = {}
        for source, group in self.groups:
            by_segment.setdefault(source.footer.segment, []).append((source, group))
        return [Scan(by_segment[name], self.selection, self.name) for name in sorted(by_segment)]

    def batches(self, keys: Collection[str] | None = None) -> Iterator[Batch]:
        """Each written batch with its selected parts, every writer's in order. See `Chunk.parts`."""
        segments = [[Chunk(*group, self.selection) for group in segment.groups] for segment in self.segments()]
        in_order_of_need = [chunk for chunks in segments for chunk in sorted(chunks, key=lambda chunk: chunk.place)]
        with contextlib.closing(ReadAhead(in_order_of_need, lambda chunk: chunk.parts(keys))) as reader:
            for chunks in segments:
                yield from _merge_parts(chunks, reader)


def scan_order(source: Source) -> tuple[Any, ...]:
    """What a scan's sources are sorted by."""
    return str(source.footer.policy_id), source.footer.segment, Chunk(source, 0).place


def _doubts(listing: Listing, files: Sequence[ParquetFile], *, may_skip: bool) -> Iterator[str]:
    """What shows that a dataset is not whole. Whatever was skipped as damaged has been told of, and is not missed."""
    yield from (doubt.message for doubt in listing.doubts)
    if len(files) == len(listing.files):
        whole = listing.in_whole_datasets
        sealed = {place: file for place, file in zip(listing.files, files, strict=True) if place in whole}
        yield from torn_segments(sealed)
        journalled = {place: source.footer for place, source in listing.journalled.items() if place in whole}
        if not (may_skip or listing.doubts):
            yield from stale_journals(journalled, sealed)


def _merge_parts(chunks: list[Chunk], reader: ReadAhead[Iterator[DecodedPart]]) -> Iterator[Batch]:
    """The batches of one segment's chunks. A batch of several policies has a part in the file of each."""
    files = [list(of_file) for _, of_file in itertools.groupby(chunks, lambda chunk: id(chunk.source))]
    streams = [itertools.chain.from_iterable(map(reader.take, of_file)) for of_file in files]
    merged = streams[0] if len(streams) == 1 else heapq.merge(*streams, key=lambda decoded: decoded.entry.key)
    writer_id = chunks[0].footer.writer_id
    described = Description(chunks[0].footer.run, {str(chunk.policy_id): chunk.footer.policy for chunk in chunks})
    for batch_id, group in itertools.groupby(merged, operator.attrgetter("entry.batch_id")):
        of_batch = list(group)
        # Every part's entry says the same of their batch.
        entry, part, extras, *_ = of_batch[0]
        parts = [part] if entry.parts == 1 and not entry.sliced else list(join_slices(of_batch))
        del of_batch  # Slices have been copied, and need not be held while the caller has the batch.
        context = (entry.kind, entry.env_steps, entry.phase, entry.iteration)
        yield Batch(parts, *context, extras.get("batch", {}), writer_id, batch_id, described)


def warn_of_damage(error: DamageError) -> None:
    warnings.warn(f"Skipped: {error.problem}.", RLRecordWarning, stacklevel=2)


def _is_intact(source: Source, group: int, on_damage: OnDamage) -> bool:
    try:
        source.check(group)
    except DamageError as error:
        on_damage(error)
        return False
    return True
