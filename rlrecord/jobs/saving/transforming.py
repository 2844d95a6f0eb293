"""Running a transform over all of a scan's trajectories, in tasks that put its new values aside."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from rlrecord.building.builder import DatasetBuilder
from rlrecord.building.tasks import OnAdvance
from rlrecord.common.arrays import Array, changes
from rlrecord.dataset.chunk import Chunk
from rlrecord.dataset.dataset_ids import dataset_id
from rlrecord.dataset.scan import Scan
from rlrecord.dataset.trajectories.episodes import episodes
from rlrecord.dataset.trajectories.index import Trajectories, index_trajectories
from rlrecord.dataset.value_filters import keep_rows
from rlrecord.format.footer import Footer
from rlrecord.jobs.saving.changes import ColumnChanges, one_column
from rlrecord.jobs.saving.new_values import NewRows, NewValues, read_new_values
from rlrecord.jobs.saving.transform import CheckedTransform, Transform
from rlrecord.jobs.saving.views import NewColumn
from rlrecord.storage.files.location import Location

#: A run's id, and that of the dataset which has these steps of it. No trajectory has steps of two.
RunKey = tuple[str, str]
#: How many times a task tells of its progress.
_REPORTS = 100
_TASKS_PER_CPU = 2


def run_key(footer: Footer) -> RunKey:
    return footer.run_id, dataset_id(footer)


def by_run(scan: Scan) -> dict[RunKey, Scan]:
    """A scan for each run of each dataset that has selected rows."""
    groups: dict[RunKey, list[Any]] = {}
    for source, group in scan.groups:
        groups.setdefault(run_key(source.footer), []).append((source, group))
    scans = {key: Scan(of_run, scan.selection, scan.name) for key, of_run in groups.items()}
    return {key: of_run.without_empty_chunks() for key, of_run in scans.items() if of_run.rows}


@dataclass
class Transformed:
    """What a transform did to some trajectories of one run.

    Attributes:
        changes: For each policy that keeps any, by its id as text.
        new_rows: Where the new values are, by each chunk's `key` and each column's name.
    """

    changes: dict[str, ColumnChanges] = field(default_factory=dict)
    new_rows: dict[tuple[Any, str], list[NewRows]] = field(default_factory=dict)
    notices: list[str] = field(default_factory=list)

    def add_changes(self, policy: str, more: ColumnChanges) -> None:
        if self.changes.setdefault(policy, more) is not more:
            self.changes[policy].add(more)

    def add(self, other: "Transformed") -> None:
        for policy, more in other.changes.items():
            self.add_changes(policy, more)
        for key, places in other.new_rows.items():
            self.new_rows.setdefault(key, []).extend(places)
        self.notices += other.notices

    def new_columns(self, chunk: Chunk) -> Iterator[tuple[str, NewColumn]]:
        """The columns of a chunk that have new values. Raises if those do not fit the ones that stay."""
        of_policy = self.changes[str(chunk.policy_id)]
        for name, column in of_policy.columns.items():
            if column.path[0] in of_policy.stale:
                continue
            places = self.new_rows.get((chunk.key, name), [])
            if sum(place.rows for place in places) < chunk.rows:
                unchanged = f"the steps of {chunk.source.location} that it left as they were"
                column = one_column(column, of_policy.given_for[name], chunk.footer.columns[name], unchanged)
            if places:
                yield name, NewColumn(column, partial(read_new_values, column, places))


class _TransformTask(NamedTuple):
    run: RunKey
    #: The numbers of its trajectories in the index of them all, and a scan of their steps.
    trajectories: Array
    scan: Scan


def transform_all(
    scan: Scan, index: Trajectories, transform: Transform, builder: DatasetBuilder
) -> tuple[Array, dict[RunKey, Transformed]]:
    """Whether each of a scan's trajectories is kept, and what was done to each run's. Progress is counted in steps."""
    tasks = list(_tasks(scan, index, builder.runner.count_cpus()))
    sizes = [int(index.length[task.trajectories].sum()) for task in tasks]
    attempts = builder.attempt(partial(_run_task, transform), [task.scan for task in tasks], sizes)
    is_kept, of_runs = np.zeros(len(index), bool), {task.run: Transformed() for task in tasks}
    for task, attempt in zip(tasks, attempts, strict=True):
        is_kept[task.trajectories], transformed = attempt.result
        of_runs[task.run].add(transformed)
    return is_kept, of_runs


def with_trajectories(scan: Scan, index: Trajectories, is_kept: Array) -> Scan:
    """A scan of the steps of these trajectories of its index."""
    of_fragments = is_kept[index.trajectory]
    return keep_rows(scan, lambda number, _: index.for_rows(number, of_fragments))


def _tasks(scan: Scan, index: Trajectories, cpus: int | None) -> Iterator[_TransformTask]:
    """A task for each run, whose trajectories then come in their own dtypes and shapes; or several on a cluster."""
    most_rows = -(-scan.rows // (_TASKS_PER_CPU * cpus)) if cpus else scan.rows
    for run, of_run in by_run(scan).items():
        is_of_run = np.array([(actor.run_id, actor.dataset_id) == run for actor in index.actors])
        numbers = np.flatnonzero(is_of_run[index.actor])
        rows_before = np.cumsum(index.length[numbers]) - index.length[numbers]
        for share in np.split(numbers, np.flatnonzero(changes(rows_before // most_rows))[1:]):
            selection = scan.selection
            if len(share) < len(numbers):
                selection = with_trajectories(scan, index, np.isin(np.arange(len(index)), share)).selection
            yield _TransformTask(run, share, Scan(of_run.groups, selection, scan.name))


def _run_task(transform: Transform, scan: Scan, folder: Location, advance: OnAdvance) -> tuple[Array, Transformed]:
    checked = {str(policy): CheckedTransform(transform, scan.narrow(policies=[policy])) for policy in scan.policies}
    index, transformed = index_trajectories(scan.without_empty_chunks()), Transformed()
    is_kept, unreported = np.zeros(len(index), bool), 0
    with contextlib.closing(NewValues(index, folder)) as new_values:
        for number, trajectory in zip(range(len(index)), episodes(scan, None), strict=True):
            policy = str(trajectory.policy_id)
            if (result := checked[policy](trajectory)) is not None:
                is_kept[number] = True
                transformed.add_changes(policy, result[0])
                for column, leaf in result[1]:
                    new_values.add(number, column, leaf)
            unreported += len(trajectory)
            if unreported * _REPORTS >= scan.rows:
                advance(unreported)
                unreported = 0
        transformed.new_rows = new_values.write()
    transformed.notices = [notice for of_policy in checked.values() for notice in of_policy.notices.values()]
    return is_kept, transformed
