"""Writing a scan's selected steps as a new dataset."""

import warnings
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np

from rlrecord.building.builder import DatasetBuilder, build_dataset
from rlrecord.building.tasks import OnProgress
from rlrecord.common.arrays import Array
from rlrecord.common.text import count
from rlrecord.dataset.dataset_ids import as_new_dataset
from rlrecord.dataset.described import describe_sources
from rlrecord.dataset.scan import Scan
from rlrecord.dataset.trajectories.index import Trajectories, index_trajectories
from rlrecord.errors import ConfigError, RLRecordWarning, WriteError
from rlrecord.format.leaves import END_FLAGS
from rlrecord.jobs.compaction.files import write_compacted
from rlrecord.jobs.options import check_options, choose_runner
from rlrecord.jobs.saving import history
from rlrecord.jobs.saving.borrowing import borrowed_frames
from rlrecord.jobs.saving.describing import described_after, notices_of
from rlrecord.jobs.saving.keys import episode_of_each, missing_keys
from rlrecord.jobs.saving.transform import Transform, fingerprint_of, name_of
from rlrecord.jobs.saving.transforming import RunKey, Transformed, by_run, run_key, transform_all, with_trajectories
from rlrecord.jobs.saving.views import Edit, viewed
from rlrecord.jobs.sources import check_apart
from rlrecord.storage.file_plan import MAX_FILE_BYTES
from rlrecord.storage.files.location import Location, PathLike


def save(
    scan: Scan,
    path: PathLike,
    transform: Transform | None = None,
    *,
    storage_options: Mapping[str, Any] | None = None,
    ray: bool = False,
    progress: OnProgress | None = None,
) -> None:
    """`Dataset.save`."""
    check_options(progress, ray=ray)
    if transform is not None and not callable(transform):
        raise ConfigError(f"transform is a {type(transform).__name__}; expected a function of a trajectory, or None.")
    destination = Location.parse(path, storage_options)
    check_apart(scan, destination)
    if transform is not None and progress is not None:
        progress = partial(_report_both_passes, progress, scan.rows)
    with build_dataset(path, storage_options, choose_runner(ray, WriteError), progress) as builder:
        if not scan.rows:
            raise ConfigError(f"No step of {scan.name} is selected, so there is nothing to save. Check the filters.")
        index, notices = prepare_copy(scan, destination, builder, transform)
        for notice in notices:
            warnings.warn(notice, RLRecordWarning, stacklevel=3)
        write_compacted(index, builder, MAX_FILE_BYTES)


def prepare_copy(
    scan: Scan, destination: Location, builder: DatasetBuilder, transform: Transform | None = None
) -> tuple[Trajectories, list[str]]:
    """An index whose chunks hold just what a copy of the scan is to hold and say; and what to warn of."""
    scan = as_new_dataset(scan, destination.name).without_empty_chunks()
    index = index_trajectories(scan)
    this_save: dict[str, Any] = history.describe_selection(scan, index) | {"transform": None, "dropped": 0}
    notices: list[str] = []
    of_runs: dict[RunKey, Transformed] = {}
    exact_name = ""
    if transform is not None:
        exact_name = f"{name_of(transform)} #{fingerprint_of(transform)}"  # Before calls can change what it holds.
        is_kept, of_runs = transform_all(scan, index, transform, builder)
        this_save |= {"transform": name_of(transform), "dropped": int((~is_kept).sum())}
        notices += [notice for transformed in of_runs.values() for notice in transformed.notices]
        if not is_kept.all():
            notices += _check_dropped(index, is_kept)
            scan = with_trajectories(scan, index, is_kept).without_empty_chunks()
            index = index_trajectories(scan)
    edits = _edits(scan, of_runs, exact_name, notices)
    this_save |= history.describe_columns(scan.chunks, edits)
    for chunk, edit in zip(scan.chunks, edits, strict=True):
        edit.run = history.run_after(chunk.footer, this_save)
    for number, name, frames in borrowed_frames(scan):
        edits[number].new[name] = frames
    index, of_views = viewed(index, edits)
    return index, list(dict.fromkeys([*notices, *of_views]))


def _edits(scan: Scan, of_runs: Mapping[RunKey, Transformed], transform: str, notices: list[str]) -> list[Edit]:
    """An edit for each chunk, with its run as it was. What to warn of is added to `notices`."""
    keys = {}
    for run, of_run in by_run(scan).items():
        of_policies = of_runs[run].changes.values() if run in of_runs else ()
        changed = {name for changes in of_policies for name in changes.columns | changes.removed}
        keys[run], of_keys = missing_keys(of_run, ends_change=not changed.isdisjoint(END_FLAGS))
        notices += of_keys
    meanings, edits = describe_sources(scan, scan.chunks), []
    policies: dict[int, dict[str, Any]] = {}
    for chunk in scan.chunks:
        footer, file, run = chunk.footer, id(chunk.source), run_key(chunk.footer)
        edit = Edit(footer.run, meanings[file].policy, dict(keys[run].get(chunk.key, {})))
        if run in of_runs:
            changes = of_runs[run].changes[str(chunk.policy_id)]
            if file not in policies:
                policies[file] = described_after(changes, footer, edit.policy, transform)
                notices += notices_of(changes, footer, policies[file])
            edit.policy, edit.removed = policies[file], changes.left_out(footer)
            edit.new.update(of_runs[run].new_columns(chunk))
        edits.append(edit)
    return edits


def _check_dropped(index: Trajectories, is_kept: Array) -> Iterator[str]:
    """Raise if a transform kept no trajectory, and tell of episodes that keep only some of their agents."""
    if not is_kept.any():
        raise ConfigError(
            f"The transform returned None for each of the {len(index):,} trajectories, which drops them all. Nothing "
            "was written. If it edits a trajectory in place, let it return the columns that it changed, as in "
            "{'rewards': rewards}. {} keeps a trajectory as it is."
        )
    episodes = episode_of_each(index)
    if torn := len(np.intersect1d(episodes[is_kept], episodes[~is_kept])):
        yield (
            f"The transform dropped only some of the agents of {count(torn, 'episode')}, so joint() and multi-agent "
            "training will find those agents missing. If that is meant, select them with filter() before saving."
        )


def _report_both_passes(progress: OnProgress, steps: int, done: int, total: int) -> None:
    """Count each step as it is transformed and again as it is written, which the builder counts in files after them."""
    progress(done if total == steps else steps + steps * (done - steps) // (total - steps), 2 * steps)
