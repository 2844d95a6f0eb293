"""What `verify` can find from footers and listings alone: lost or doubled batches, unlike schemas, and leftovers."""

import itertools
from collections import Counter
from collections.abc import Iterator
from typing import Literal, NamedTuple

from rlrecord.dataset.scan import Scan
from rlrecord.storage.files import store
from rlrecord.storage.files.location import DAMAGED_SUFFIX, JOURNAL_FOLDER, UPLOAD_SUFFIX, Location, writer_of
from rlrecord.storage.source import Source

#: The kinds of finding that are no fault.
NOTE_KINDS = ("journal", "id", "start")


class Finding(NamedTuple):
    """One problem or note of a `Verification`.

    Attributes:
        kind: For a problem, `"file"` (damaged or unreadable), `"schema"` (a policy's files differ in their columns),
            `"gap"` (steps or batches are missing) or `"repeat"` (they are there twice). For a note, `"journal"` (one
            is unsealed or set aside), `"id"` (an `eps_id` is used again) or `"start"` (trajectories start after `t=0`).
        message: What was found and where, for people to read.

    Example:
        >>> with rlrecord.Writer("runs/late") as writer:
        ...     writer.write({"eps_id": [0, 0], "t": [4, 5]})
        >>> rlrecord.verify("runs/late").notes
        [Finding(kind='start', message='Trajectories that start after t=0: 1.')]
    """

    kind: Literal["file", "schema", "gap", "repeat", "journal", "id", "start"]
    message: str


def check_batches(sources: list[Source], is_whole: bool) -> Iterator[Finding]:
    """Find batches that a writer has twice, and if `sources` should be whole datasets, those that it lacks."""
    by_writer: dict[str, list[Source]] = {}
    for source in sources:
        by_writer.setdefault(source.footer.writer_id, []).append(source)
    for writer, written in by_writer.items():
        entries = [entry for source in written for group in source.footer.row_groups for entry in group]
        copies = Counter((entry.batch_id, entry.position) for entry in entries)
        if doubled := sorted({batch for (batch, _), count in copies.items() if count > 1}):
            yield Finding("repeat", f"Writer {writer} has batches twice: {_show_numbers(doubled)}. A file was copied.")
        if not is_whole:
            continue
        parts_present = Counter(batch for batch, _ in copies)
        if torn := sorted({entry.batch_id for entry in entries if parts_present[entry.batch_id] < entry.parts}):
            yield Finding("gap", f"Writer {writer} has batches without all their policies: {_show_numbers(torn)}.")
        neighbours = itertools.pairwise([-1, *sorted(parts_present)])
        if gaps := [(before + 1, after - 1) for before, after in neighbours if after > before + 1]:
            yield Finding("gap", f"Writer {writer} lacks batches: {_show_spans(gaps)}. A file was lost or removed.")


def check_schemas(scan: Scan) -> Iterator[Finding]:
    by_policy: dict[str, list[Source]] = {}
    for source in scan.sources:
        if not source.is_journal:  # Its columns are settled when it is sealed.
            by_policy.setdefault(str(source.footer.policy_id), []).append(source)
    for policy, (first, *others) in by_policy.items():
        fields = set(first.footer.schema)
        odd = [source for source in others if set(source.footer.schema) != fields]
        if odd:
            changed = {field.name for source in odd for field in fields ^ set(source.footer.schema)}
            shown = sorted(name for name in changed if not name.startswith("_"))
            yield Finding(
                "schema",
                f"The files of policy {policy!r} differ in {shown}, "
                f"first {odd[0].location}. rlrecord reads them all; for other programs, run rlrecord compact.",
            )


def find_leftovers(root: Location, scan: Scan) -> Iterator[Finding]:
    if journals := {source.location for source in scan.sources if source.is_journal}:
        yield Finding(
            "journal",
            f"Unsealed journals of {root}: {len(journals)}. If their writers are dead, run rlrecord recover.",
        )
    for folder in dict.fromkeys([root / JOURNAL_FOLDER, Location.parse(root.journal_folder())]):
        for name in store.find(folder):
            if name.endswith(DAMAGED_SUFFIX):
                yield Finding("journal", f"{folder / name} was set aside by recover. Delete it when it is not needed.")
            elif name.endswith(UPLOAD_SUFFIX):
                yield Finding(
                    "journal", f"An upload by writer {writer_of(name)} has not finished; its files are hidden."
                )


def _show_numbers(numbers: list[int]) -> str:
    """Rising numbers, with consecutive ones as a span."""
    present = set(numbers)
    firsts = [number for number in numbers if number - 1 not in present]
    lasts = [number for number in numbers if number + 1 not in present]
    return _show_spans(list(zip(firsts, lasts, strict=True)))


def _show_spans(spans: list[tuple[int, int]]) -> str:
    shown = ", ".join(str(first) if first == last else f"{first} to {last}" for first, last in spans[:10])
    return shown + (" and more" if len(spans) > 10 else "")
