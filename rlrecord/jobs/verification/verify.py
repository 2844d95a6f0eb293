"""Checking a dataset: every byte against its checksum, the schemas, and that no batch or step is missing or doubled."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from rlrecord.dataset.scan import Scan
from rlrecord.errors import DatasetNotFoundError, FormatError, ReadError, RLRecordError
from rlrecord.jobs.verification.findings import Finding
from rlrecord.jobs.verification.trajectories import check_trajectories
from rlrecord.storage.files import store
from rlrecord.storage.files.location import (
    DAMAGED_SUFFIX,
    JOURNAL_FOLDER,
    POLICY_PREFIX,
    UPLOAD_SUFFIX,
    Location,
    writer_of,
)
from rlrecord.storage.footers import open_files
from rlrecord.storage.listing import Listed, Listing, Paths, is_policy_folder, list_dataset, map_at_once, parse_paths
from rlrecord.storage.source import Source

_Group = tuple[Source, int]


@dataclass
class Verification:
    """Problems are what is lost, doubled or unreadable. Notes are worth knowing, and no fault."""

    files: int = 0
    rows: int = 0
    trajectories: int = 0
    problems: list[Finding] = field(default_factory=list)
    notes: list[Finding] = field(default_factory=list)


def verify(
    paths: Paths,
    *,
    storage_options: Mapping[str, Any] | None = None,
    on_file: Callable[[int], None] = lambda total: None,
) -> Verification:
    """Reads everything, and goes on after each problem.

    Args:
        on_file: Called after each file is checked, with the number of files in all.
    """
    report = Verification()

    def on_error(error: RLRecordError) -> None:
        report.problems.append(Finding("file", f"{error.problem}."))

    try:
        listing = list_dataset(paths, storage_options, on_error)
    except DatasetNotFoundError:
        if not report.problems:
            raise
        return report  # Its only journal has no whole batch.
    by_root, sources = _check_files(listing, on_error, on_file)
    report.files = len({source.location for source in sources} | {file.location for file in listing.files.values()})
    # Part of a dataset lacks batches by design, and a damaged file explains its own.
    is_whole = not report.problems and not any(map(_is_part, parse_paths(paths, storage_options)))
    report.problems += _check_batches(sources, is_whole)
    for root, groups in by_root.items():
        scan = Scan(groups, name=str(root))
        report.rows += scan.rows
        report.problems += _check_schemas(scan)
        report.notes += _leftovers(root, scan)
        count, problems, notes = check_trajectories(scan)
        report.trajectories += count
        report.problems += problems
        report.notes += notes
    return report


def _is_part(path: Location) -> bool:
    """Whether a path names a policy's folder or some files, rather than whole datasets."""
    if path.fs.isdir(path.path):
        return is_policy_folder(path)
    return path.name.endswith(".parquet") or any(p.name.startswith(POLICY_PREFIX) for p in (path, path.parent))


def _check_files(
    listing: Listing, on_error: Callable[[RLRecordError], None], on_file: Callable[[int], None]
) -> tuple[dict[Location, list[_Group]], list[Source]]:
    """The readable row groups of each dataset, in a scan's order, and every source that could be opened."""
    files: dict[Location, Listed | Source] = {**listing.files, **listing.journalled}
    keys = sorted(files, key=lambda key: key.path)

    def check(key: Location) -> tuple[Source | None, list[int], list[RLRecordError]]:
        result = _check_file(files[key])
        on_file(len(keys))
        return result

    by_root: dict[Location, list[_Group]] = {}
    sources = []
    for key, (source, groups, errors) in zip(keys, map_at_once(check, keys, keys), strict=True):
        for error in errors:
            on_error(error)
        if source is not None:
            sources.append(source)
            root = key.parent.parent if key.parent.name.startswith(POLICY_PREFIX) else key.parent
            by_root.setdefault(root, []).extend((source, group) for group in groups)
    return by_root, sources


def _check_file(file: Listed | Source) -> tuple[Source | None, list[int], list[RLRecordError]]:
    errors: list[RLRecordError] = []
    try:
        opened: Sequence[Source] = open_files([file], errors.append) if isinstance(file, Listed) else [file]
    except (FormatError, ReadError) as error:
        return None, [], [error]
    groups = []
    for source in opened:
        for group in range(len(source.footer.row_groups)):
            try:
                source.check(group)
                source.read(group, source.footer.schema.names)
                groups.append(group)
            except (FormatError, ReadError) as error:
                errors.append(error)
    return next(iter(opened), None), groups, errors


def _check_batches(sources: list[Source], is_whole: bool) -> Iterator[Finding]:
    by_writer: dict[str, list[Source]] = {}
    for source in sources:
        by_writer.setdefault(source.footer.writer_id, []).append(source)
    for writer, own in by_writer.items():
        entries = [entry for source in own for group in source.footer.row_groups for entry in group]
        copies = Counter((entry.batch_id, entry.position) for entry in entries)
        if doubled := sorted({batch for (batch, _), count in copies.items() if count > 1}):
            yield Finding("repeat", f"Writer {writer} has batches twice: {_spans(doubled)}. A file was copied.")
        if not is_whole:
            continue
        found = Counter(batch for batch, _ in copies)
        if torn := sorted({entry.batch_id for entry in entries if found[entry.batch_id] < entry.parts}):
            yield Finding("gap", f"Writer {writer} has batches without all their policies: {_spans(torn)}.")
        gaps = [(a + 1, b - 1) for a, b in itertools.pairwise([-1, *sorted(found)]) if b > a + 1]
        if gaps:
            yield Finding("gap", f"Writer {writer} lacks batches: {_show(gaps)}. A file was lost or removed.")


def _check_schemas(scan: Scan) -> Iterator[Finding]:
    by_policy: dict[str, list[Source]] = {}
    for source in scan.sources:
        if not source.is_journal:  # Its columns are settled when it is sealed.
            by_policy.setdefault(str(source.footer.policy_id), []).append(source)
    for policy, (first, *others) in by_policy.items():
        fields = set(first.footer.schema)
        odd = [source for source in others if set(source.footer.schema) != fields]
        if odd:
            changed = {field.name for source in odd for field in fields ^ set(source.footer.schema)}
            yield Finding(
                "schema",
                f"The files of policy {policy!r} differ in {sorted(n for n in changed if not n.startswith('_'))}, "
                f"first {odd[0].location}. rlrecord reads them all; for other programs, run rlrecord compact.",
            )


def _leftovers(root: Location, scan: Scan) -> Iterator[Finding]:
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


def _spans(numbers: list[int]) -> str:
    runs = ([number for _, number in run] for _, run in itertools.groupby(enumerate(numbers), lambda p: p[1] - p[0]))
    return _show([(run[0], run[-1]) for run in runs])


def _show(spans: list[tuple[int, int]]) -> str:
    shown = ", ".join(str(first) if first == last else f"{first} to {last}" for first, last in spans[:10])
    return shown + (" and more" if len(spans) > 10 else "")
