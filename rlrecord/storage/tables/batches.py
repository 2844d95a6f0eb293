"""A table as the batches that store it."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from rlrecord.common.arrays import Array, changes
from rlrecord.format.batch import DEFAULT_POLICY, Batch, Description, Part
from rlrecord.format.decode import nest
from rlrecord.format.footer import ORIGINS, Origin, run_id_of
from rlrecord.format.leaves import INFO_COLUMNS, is_sequence_state
from rlrecord.storage.describer import Describer
from rlrecord.storage.tables.context import distinct, rows_by_code
from rlrecord.storage.tables.episodes import EpisodeOwners, RowHome, StepRange
from rlrecord.storage.tables.given import TableColumn, read_table
from rlrecord.storage.tables.groups import TableGroup, groups_of
from rlrecord.storage.tables.handouts import remembered
from rlrecord.storage.tables.provenance import rewritten_leaves, with_these_values

#: Rows keep their order unless that takes more parts than this, and those have fewer rows than this on average.
_MANY_PARTS, _FEW_ROWS = 256, 16


class TableSplitter:
    """Turns the tables that one writer is given into batches, each with its description."""

    def __init__(self, describer: Describer) -> None:
        self._describer = describer
        self._owners = EpisodeOwners()

    def batches(self, table: Any, arguments: dict[str, Any]) -> Iterator[tuple[Batch, Description]]:
        """The batches of a value that `is_table`. `arguments` has those of `write` that were given."""
        given = read_table(table)
        if not given.rows:
            part = Part({}, arguments.get("policy_id", DEFAULT_POLICY))
            batch = Batch([part], phase=arguments.get("phase", "train"), iteration=arguments.get("iteration"))
            yield batch, self._describer.description_of(batch)
            return
        for group in groups_of(given, arguments, self._describer.spaces, self._describer.warn):
            names = dict.fromkeys(name.partition(".")[0] for name in group.leaves)
            self._describer.warn_of_foreign_flags(names)
            description = self._describer.description_of_table(Part(names, group.policy_id), group.provenance)
            for dataset_id, rows in self._by_dataset(group, dict(description.run)):
                run = {**description.run, "dataset": dataset_id}
                of_rows = description._replace(run=run, is_copied=True) if dataset_id else description
                for batch in self._batches_of(rows, arguments):
                    yield batch, of_rows

    def warn_if_taken_apart(self, columns: Mapping[str, Any]) -> None:
        """Warn if a mapping such as `dict(frame)` has normalised actions or filtered observations from a table."""
        rewritten = {name for handout in remembered() for name in rewritten_leaves(handout)}
        series = {name: rows for name in rewritten & columns.keys() if hasattr(rows := columns[name], "to_frame")}
        found: dict[str, TableColumn] = {}
        for name, rows in series.items():
            found |= read_table(rows.to_frame(name)).columns if len(rows) else {}
        if with_these_values(remembered(), found):
            self._describer.warn(
                "These columns of a table have normalised actions or filtered observations, but a mapping is stored "
                "as if they were the env's own. Write the table itself, which keeps their meaning."
            )

    def _by_dataset(self, group: TableGroup, run: dict[str, Any]) -> Iterator[tuple[str | None, TableGroup]]:
        """The rows that keep the `run` that they are described with, and those that need a dataset of their own.

        Steps of different datasets never share an episode, so that keeps equal ids apart without changing them.
        """
        source, context = group.provenance.run, group.context
        origin = ORIGINS.get(str(source.get("source")), Origin())
        if origin.batches_are_draws or (context.writer_id is None and not source):
            yield None, group
            return
        eps_id, t = group.key("eps_id"), group.key("t")
        t = t if t is not None and t.dtype.kind in "iu" else None
        # Where it is not known how readers took the rows, it is safer to part an episode than to join two.
        may_continue = "libraries" in source and not origin.episodes_stay_with_writer and _is_keyed(group)
        codes, keys = distinct(group.rows, context.writer_id, context.phase, eps_id, context.agent_id)
        first, last = np.full((2, len(keys)), [[np.inf], [-np.inf]])
        times = np.zeros(group.rows) if t is None else t.astype(np.float64)
        np.minimum.at(first, codes, times)
        np.maximum.at(last, codes, times)
        by_writer: dict[Any, list[StepRange]] = {}
        for (writer_id, phase, episode, agent), *span in zip(keys, first.tolist(), last.tolist(), strict=True):
            by_writer.setdefault(writer_id, []).append(StepRange(phase, str(episode), (group.policy_id, agent), *span))
        target, datasets = (run_id_of(run), run.get("dataset")), {}
        for writer_id, steps in by_writer.items():
            home = RowHome(run_id_of(source), writer_id)
            is_apart = self._owners.must_stay_apart(target, home, steps, may_continue=may_continue)
            datasets[writer_id] = "/".join(filter(None, [run.get("dataset"), str(home)])) if is_apart else None
        dataset_ids = list(dict.fromkeys(datasets.values()))
        codes = np.array([dataset_ids.index(datasets[writer_id]) for writer_id, *_ in keys])[codes]
        yield from zip(dataset_ids, map(group.take, rows_by_code(codes)), strict=True)

    def _batches_of(self, group: TableGroup, arguments: dict[str, Any]) -> Iterator[Batch]:
        """A batch wherever the phase or the iteration changes, with a part wherever a column begins or stops."""
        # A learner's batches do not continue each other, so each stays one.
        are_draws = ORIGINS.get(str(group.provenance.run.get("source")), Origin()).batches_are_draws
        context = group.context
        draws = (context.writer_id, context.batch_id) if are_draws else ()
        batch_codes, batch_keys = distinct(group.rows, context.phase, context.iteration, *draws)
        per_sequence = _per_sequence(group)
        gaps = [leaf.present for name, leaf in group.leaves.items() if name not in per_sequence]
        labels = [batch_codes, *(present for present in gaps if present is not None)]
        if changes(*labels).sum() > max(_MANY_PARTS, group.rows // _FEW_ROWS) and _may_be_reordered(group):
            order = np.lexsort(labels[::-1])
            group, labels = group.take(order), [label[order] for label in labels]
        bounds = np.append(np.flatnonzero(changes(*labels)), group.rows).tolist()
        parts = list(itertools.starmap(slice, itertools.pairwise(bounds)))
        if per_sequence and not all(_has_whole_sequences(group.leaves["seq_lens"].take(rows)) for rows in parts):
            self._describer.warn(
                f"The table's rows are no longer the sequences that seq_lens counts, so {', '.join(per_sequence)} are "
                "left out. Keep whole sequences in their order, or drop those columns."
            )
            group = replace(group, leaves={n: leaf for n, leaf in group.leaves.items() if n not in per_sequence})
        for code, of_batch in itertools.groupby(parts, lambda rows: labels[0][rows.start]):
            phase, iteration, *_ = batch_keys[code]
            yield Batch(
                [_part(group, rows, arguments.get("agent_id")) for rows in of_batch],
                phase=arguments.get("phase", phase or "train"),
                iteration=arguments.get("iteration", iteration),
            )


def _is_keyed(group: TableGroup) -> bool:
    """Whether each row says which step of which episode it is."""
    return all(name in group.leaves and group.leaves[name].present is None for name in ("eps_id", "t"))


def _may_be_reordered(group: TableGroup) -> bool:
    """Whether the keys tell all steps apart. Where an id is used again, only the order tells its episodes apart."""
    keys = group.context.phase, group.context.agent_id, group.key("eps_id"), group.key("t")
    return _is_keyed(group) and len(distinct(group.rows, *keys)[1]) == group.rows


def _per_sequence(group: TableGroup) -> list[str]:
    """The leaves that have a value on the first row of each sequence."""
    if (seq_lens := group.leaves.get("seq_lens")) is None:
        return []

    def begins(leaf: TableColumn) -> Array:
        return np.ones(group.rows, bool) if leaf.present is None else leaf.present

    states = (name for name in group.leaves if is_sequence_state(name.partition(".")[0]))
    return [name for name in states if np.array_equal(begins(group.leaves[name]), begins(seq_lens))]


def _has_whole_sequences(seq_lens: TableColumn) -> bool:
    rows = len(seq_lens.values)
    starts = np.arange(rows) if seq_lens.present is None else np.flatnonzero(seq_lens.present)
    return not len(starts) or (starts[0] == 0 and np.array_equal(seq_lens.filled, np.diff(starts, append=rows)))


def _part(group: TableGroup, rows: slice, agent_id: Any) -> Part:
    leaves = ((name, leaf.take(rows)) for name, leaf in group.leaves.items())
    # Nothing but None would be stored as objects, and so not in one column with the text of other parts.
    filled = {name: leaf.filled for name, leaf in leaves if any(row is not None for row in leaf.filled)}
    infos = {name: filled[name].tolist() for name in INFO_COLUMNS if name in filled and filled[name].dtype == object}
    agents = group.context.agent_id
    return Part(nest(filled | infos, group.nesting), group.policy_id, agent_id if agents is None else agents[rows])
