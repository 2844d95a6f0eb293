"""Checking a dataset: every byte against its checksum, the schemas, and that no batch or step is missing or doubled."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from rlrecord.building.tasks import OnProgress, ProgressCounter
from rlrecord.dataset.scan import Scan
from rlrecord.dataset.trajectories.index import stitch_scan
from rlrecord.errors import DatasetNotFoundError, FormatError, ReadError, RLRecordError
from rlrecord.jobs.options import check_options
from rlrecord.jobs.verification import checks
from rlrecord.jobs.verification.checks import NOTE_KINDS, Finding
from rlrecord.storage.files.location import POLICY_PREFIX, Location
from rlrecord.storage.folder_view import Listed
from rlrecord.storage.footers import Source, open_files
from rlrecord.storage.listing import Listing, Paths, is_policy_folder, list_dataset, map_at_once, parse_paths

#: A file or None if it cannot be opened, the indices of its row groups that can be read, and its errors.
_CheckedFile = tuple[Source | None, list[int], list[RLRecordError]]


@dataclass(frozen=True)
class Verification:
    """What `verify` found. It is true if it is `ok`.

    Attributes:
        files: The files and journals that were checked.
        rows: The steps that could be read.
        trajectories: The trajectories that were checked for gaps and repeats.
        problems: A `Finding` for each thing that is lost, doubled, wrongly joined or unreadable.
        notes: A `Finding` for each thing that is worth knowing, and no fault.

    Example:
        >>> rlrecord.verify("runs/demo")
        Verification(files=1, rows=5, trajectories=2, problems=[], notes=[])
    """

    files: int
    rows: int
    trajectories: int
    problems: list[Finding]
    notes: list[Finding]

    @property
    def ok(self) -> bool:
        """Whether the recordings are sound.

        Returns:
            True if there are no problems, whatever the notes.

        Example:
            >>> rlrecord.verify("runs/demo").ok
            True
        """
        return not self.problems

    def __bool__(self) -> bool:
        return self.ok


def verify(
    path: Paths, *, storage_options: Mapping[str, Any] | None = None, progress: Callable[[int, int], None] | None = None
) -> Verification:
    """Check checksums and schemas, and look for gaps and repeats. It reads everything, and changes nothing.

    Args:
        path: A folder, a file, a glob or an fsspec URL, or a list of those.
        storage_options: Options for the file system of a URL.
        progress: Called after each file with the files that are checked, and the total. For a URL the calls come
            from other threads, one at a time.

    Returns:
        A `Verification`. Damage raises no error, so look at its `ok` and `problems`.

    Raises:
        DatasetNotFoundError: A path holds no recording.
        ConfigError: An argument is wrong.

    Example:
        >>> with rlrecord.Writer("runs/gap") as writer:
        ...     writer.write({"eps_id": [0, 0], "t": [0, 2]})
        >>> report = rlrecord.verify("runs/gap")
        >>> report.ok, [problem.kind for problem in report.problems]
        (False, ['gap'])
    """
    check_options(progress)
    errors: list[RLRecordError] = []
    try:
        listing = list_dataset(path, storage_options, errors.append)
    except DatasetNotFoundError:
        if not errors:
            raise
        listing = Listing()  # The dataset's only journal has no whole batch.
    groups_by_root, sources = _check_files(listing, errors, progress)
    findings = [Finding("file", f"{error.problem}.") for error in errors]
    files = {source.location for source in sources} | {file.location for file in listing.files.values()}
    # Missing batches are no news if only some of a dataset's files were named, or if a damaged file held them.
    is_whole = not findings and not any(map(_is_part_of_a_dataset, parse_paths(path, storage_options)))
    findings += [Finding(*doubt) for doubt in listing.doubts]
    findings += checks.check_batches(sources, is_whole)
    rows = trajectories = 0
    for root, groups in groups_by_root.items():
        scan = Scan(groups, name=str(root))
        # A learner draws the same steps again and again, and leaves others out, so its trajectories are never whole.
        env_steps = Scan([(source, group) for source, group in groups if not source.footer.origin.batches_are_draws])
        index = stitch_scan(env_steps)
        rows += scan.rows
        trajectories += len(index)
        findings += [*checks.check_schemas(scan), *checks.find_leftovers(root, scan)]
        findings += checks.check_trajectories(index)
    problems = [finding for finding in findings if finding.kind not in NOTE_KINDS]
    notes = [finding for finding in findings if finding.kind in NOTE_KINDS]
    return Verification(len(files), rows, trajectories, problems, notes)


def _is_part_of_a_dataset(path: Location) -> bool:
    """Whether a path names a policy's folder or some files, rather than whole datasets."""
    if path.fs.isdir(path.path):
        return is_policy_folder(path)
    names = (path.name, path.parent.name)
    return path.name.endswith(".parquet") or any(name.startswith(POLICY_PREFIX) for name in names)


def _check_files(
    listing: Listing, errors: list[RLRecordError], progress: OnProgress | None
) -> tuple[dict[Location, list[tuple[Source, int]]], list[Source]]:
    """The readable row groups of each dataset, in a scan's order, and every source that could be opened.

    What is wrong with the files is added to `errors`.
    """
    files: dict[Location, Listed | Source] = {**listing.files, **listing.journalled}
    keys = sorted(files, key=lambda key: key.path)
    counter = ProgressCounter(progress, len(keys))

    def check(key: Location) -> _CheckedFile:
        result = _check_file(files[key])
        counter.advance()
        return result

    by_root: dict[Location, list[tuple[Source, int]]] = {}
    sources = []
    for key, (source, groups, file_errors) in zip(keys, map_at_once(check, keys, keys), strict=True):
        errors += file_errors
        if source is not None:
            sources.append(source)
            root = key.parent.parent if key.parent.name.startswith(POLICY_PREFIX) else key.parent
            by_root.setdefault(root, []).extend((source, group) for group in groups)
    return by_root, sources


def _check_file(file: Listed | Source) -> _CheckedFile:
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
