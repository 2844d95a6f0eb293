"""What `verify` looks for in readable files: lost or doubled batches and steps, unlike schemas, and leftovers."""

import itertools
from collections.abc import Collection, Iterator
from typing import Literal, NamedTuple

import numpy as np
import pyarrow as pa

from rlrecord.dataset.scan import Scan
from rlrecord.dataset.trajectories.contradictions import chunks_with_guesses, find_contradictions
from rlrecord.dataset.trajectories.index import Trajectories
from rlrecord.format.footer import UNNAMED_RUN
from rlrecord.format.layout import NOTES_PREFIX
from rlrecord.jobs.compaction.one_schema import stored_alike
from rlrecord.jobs.verification.repeats import find_copies
from rlrecord.storage.files import store
from rlrecord.storage.files.location import JOURNAL_FOLDER, Location, Suffix, segment_of, writer_of
from rlrecord.storage.footers import Source
from rlrecord.storage.journal.overlap import doubled_and_torn
from rlrecord.storage.parquet.reading import ParquetFile

#: The kinds of finding that are no fault.
NOTE_KINDS = ("journal", "id", "start", "selection", "policies")
#: How many trajectories with gaps, and how many with repeats, get a finding each. The rest are counted.
_MOST_NAMED = 20


class Finding(NamedTuple):
    """One problem or note of a `Verification`.

    Attributes:
        kind: For a problem, `"file"` (damaged or unreadable), `"schema"` (a policy's files differ in their columns),
            `"gap"` (steps or batches are missing), `"repeat"` (they are there twice) or `"join"` (observations
            contradict guessed trajectories). For a note, `"journal"` (one is unsealed or set aside), `"id"` (an
            `eps_id` is used again), `"start"` (trajectories start after `t=0`), `"selection"` (they lack steps that
            a saved selection left out) or `"policies"` (they differ in their columns, so other programs misread the
            folder).
        message: What was found and where, for people to read.

    Example:
        >>> with rlrecord.Writer("runs/late") as writer:
        ...     writer.write({"eps_id": [0, 0], "t": [4, 5]})
        >>> rlrecord.verify("runs/late").notes
        [Finding(kind='start', message='Trajectories that start after t=0: 1.')]
    """

    kind: Literal["file", "schema", "gap", "repeat", "join", "journal", "id", "start", "selection", "policies"]
    message: str


def check_batches(sources: list[Source], is_whole: bool) -> Iterator[Finding]:
    """Find batches that a writer has twice, and if `sources` should be whole datasets, those that it lacks."""
    by_writer: dict[str, list[Source]] = {}
    for source in sources:
        by_writer.setdefault(source.footer.writer_id, []).append(source)
    for writer, written in by_writer.items():
        entries = [entry for source in written for entry in source.footer.entries]
        doubled, torn = map(sorted, doubled_and_torn(entries))
        if doubled:
            yield Finding("repeat", f"Writer {writer} has batches twice: {_show_numbers(doubled)}. A file was copied.")
        if not is_whole:
            continue
        if torn:
            yield Finding(
                "gap", f"Writer {writer} has batches without all their policies or rows: {_show_numbers(torn)}."
            )
        neighbours = itertools.pairwise([-1, *sorted({entry.batch_id for entry in entries})])
        if gaps := [(before + 1, after - 1) for before, after in neighbours if after > before + 1]:
            yield Finding("gap", f"Writer {writer} lacks batches: {_show_spans(gaps)}. A file was lost or removed.")


def check_schemas(scan: Scan) -> Iterator[Finding]:
    """Find the files that other programs cannot read together, since they take a folder's schema from its first."""
    # A journal's columns are settled when it is sealed.
    files = [source for source in scan.sources if isinstance(source, ParquetFile)]
    # By policy: each of its schemas, with the first file that has it. `compact` adds columns that no footer lists.
    schemas: dict[str, dict[frozenset[tuple[str, pa.DataType]], ParquetFile]] = {}
    for file in files:
        fields = frozenset((field.name, field.type) for field in file.metadata.schema.to_arrow_schema())
        schemas.setdefault(str(file.footer.policy_id), {}).setdefault(fields, file)
    for policy, of_policy in schemas.items():
        first, *others = of_policy
        if others:
            names = sorted({name for other in others for name, _ in first ^ other})
            shown = [name for name in names if not name.startswith("_")] or names
            problem = f"The files of policy {policy!r} differ in {shown}, first {of_policy[others[0]].location}."
            yield Finding("schema", f"{problem} rlrecord reads them all; for other programs, run rlrecord compact.")
    fields_of = {repr(policy): frozenset().union(*of_policy) for policy, of_policy in schemas.items()}
    yield from _compare_policies(scan, fields_of)


def _compare_policies(scan: Scan, fields_of: dict[str, frozenset[tuple[str, pa.DataType]]]) -> Iterator[Finding]:
    """Note the columns in which policies differ, given the names and types that the files of each have."""
    types: dict[str, dict[str, set[pa.DataType]]] = {}
    for policy, fields in fields_of.items():
        for name, kind in fields:
            if not name.startswith(NOTES_PREFIX):  # It comes and goes with its column.
                types.setdefault(name, {}).setdefault(policy, set()).add(kind)
    #: The columns, by what is the matter with them.
    faults: dict[str, list[str]] = {}
    clashing = []
    for name, by_policy in sorted(types.items()):
        if lacking := [policy for policy in fields_of if policy not in by_policy]:
            faults.setdefault(f"only in {_show_names(by_policy)}, not in {_show_names(lacking)}", []).append(repr(name))
        if len(set(map(frozenset, by_policy.values()))) > 1:
            faults.setdefault(f"of different types in {_show_names(by_policy)}", []).append(repr(name))
            if not _fits_one_type(scan, name):
                clashing.append(repr(name))
    if not faults:
        return
    found = "; ".join(f"{_show_names(names)} {fault}" for fault, names in faults.items())
    remedy = "run rlrecord compact, which gives all policies one schema"
    if clashing:
        remedy = f"read one policy's folder at a time, since no one type holds {_show_names(clashing)}"
    yield Finding(
        "policies",
        f"The policies of {scan.name} differ in their columns: {found}. Given the whole folder, pandas, polars and "
        f"DuckDB may drop such a column, change its values or fail. rlrecord reads them all; for other programs, "
        f"{remedy}.",
    )


def _fits_one_type(scan: Scan, name: str) -> bool:
    """Whether `compact` would store a column alike for all policies."""
    columns = dict.fromkeys(column for column in scan.written_columns if column.name == name)
    # Whether ints are small enough to be exact as floats takes reading them, and they nearly always are.
    alike = stored_alike([{name: column} for column in columns], lambda name: True)
    return len({schema[name].arrow_type for schema in alike}) == 1


def find_leftovers(root: Location, scan: Scan) -> Iterator[Finding]:
    if journals := {source.location for source in scan.sources if source.is_journal}:
        remedy = "If their writers are dead, run rlrecord recover."
        yield Finding("journal", f"Unsealed journals of {root}: {len(journals)}. {remedy}")
    read = {source.location.name for source in scan.sources}
    shown = {source.footer.segment for source in scan.sources}
    for folder in dict.fromkeys([root / JOURNAL_FOLDER, *map(Location.parse, root.journal_folders())]):
        for name in store.find(folder):
            if name.endswith(Suffix.DAMAGED):
                yield Finding("journal", f"{folder / name} was set aside by recover. Delete it when it is not needed.")
            elif name.endswith(Suffix.UPLOAD) and segment_of(name) not in shown:
                writer = writer_of(name)
                yield Finding("journal", f"An upload by writer {writer} has not finished; its files are hidden.")
            elif name.endswith((Suffix.UPLOAD, Suffix.JOURNAL)) and name not in read and segment_of(name) in shown:
                yield Finding("journal", f"{folder / name} is left over from a sealed segment. Run rlrecord recover.")


def check_trajectories(index: Trajectories) -> Iterator[Finding]:
    if not len(index):
        return
    is_copy = find_copies(index)
    is_selected = np.array([any(save.get("left_gaps") for save in chunk.footer.saves) for chunk in index.chunks])
    may_lack_steps = is_selected[index.fragments.chunk[index.first]]
    missing, first_t = np.where(may_lack_steps, 0, index.missing), index.first_t
    for number in np.flatnonzero(missing)[:_MOST_NAMED]:
        fragments = index.fragments.take(index.fragments_of(number))
        ends = (fragments.t + fragments.rows)[:-1]
        first_gap = ends[ends != fragments.t[1:]][0]
        yield Finding("gap", f"{_name(index, number)} lacks steps: {missing[number]}, the first at t={first_gap}.")
    for number in np.flatnonzero(is_copy)[:_MOST_NAMED]:
        yield Finding("repeat", f"{_name(index, number)} has steps twice, from t={first_t[number]}.")
    if (more := np.count_nonzero(missing) - _MOST_NAMED) > 0:
        yield Finding("gap", f"{more} more trajectories lack steps.")
    if (more := np.count_nonzero(is_copy) - _MOST_NAMED) > 0:
        yield Finding("repeat", f"{more} more trajectories have steps twice.")
    if contradictions := find_contradictions(index, chunks_with_guesses(index)):
        yield Finding("join", str(contradictions))
    if count := np.count_nonzero(index.repeats & ~is_copy):
        yield Finding("id", f"Trajectories that are new episodes under the eps_id of an earlier one: {count}.")
    if count := np.count_nonzero((first_t > 0) & ~is_copy):
        yield Finding("start", f"Trajectories that start after t=0: {count}.")
    if count := np.count_nonzero(index.missing[may_lack_steps]):
        yield Finding("selection", f"Trajectories with gaps, in a dataset saved from some of their steps: {count}.")


def _name(index: Trajectories, number: int) -> str:
    first = index.first[number]
    actor, eps_id = index.actors[index.fragments.actor[first]], index.fragments.eps_id[first].as_py()
    agent = "" if actor.agent_id is None else f", agent {actor.agent_id!r}"
    episode = "An episode" if eps_id is None else f"Episode {eps_id!r}"
    file = index.chunks[np.searchsorted(index.chunk_starts, index.first_row[number], "right") - 1].source.location
    run = "" if actor.run_id == UNNAMED_RUN else f"run {actor.run_id!r}, "
    return f"{episode} ({run}policy {actor.policy_id!r}{agent}) in {file}"


def _show_names(names: Collection[str]) -> str:
    more = f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
    return ", ".join(itertools.islice(names, _MOST_NAMED)) + more


def _show_numbers(numbers: list[int]) -> str:
    """Rising numbers, with consecutive ones as a span."""
    present = set(numbers)
    firsts = [number for number in numbers if number - 1 not in present]
    lasts = [number for number in numbers if number + 1 not in present]
    return _show_spans(list(zip(firsts, lasts, strict=True)))


def _show_spans(spans: list[tuple[int, int]]) -> str:
    shown = ", ".join(str(first) if first == last else f"{first} to {last}" for first, last in spans[:10])
    return shown + (" and more" if len(spans) > 10 else "")
