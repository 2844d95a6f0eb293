"""The one way to make a new dataset: tasks write files into a draft, which then becomes the destination."""

import contextlib
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic

from rlrecord.building.draft import Draft, new_draft
from rlrecord.building.tasks import OnAdvance, OnProgress, ProgressCounter, R, T, TaskRunner
from rlrecord.errors import WriteError
from rlrecord.storage.files import store
from rlrecord.storage.files.location import Location, PathLike

#: Each attempt leaves this file, which tells a task that had nothing to write from one whose files cannot be seen.
_FINISHED = ".finished"


@dataclass(frozen=True)
class Attempt(Generic[R]):
    """One run of a task: the folder in the draft that holds its files, and what the task returned."""

    folder: Location
    result: R


class DatasetBuilder:
    """Runs the tasks that fill one draft, and reports their progress. `build_dataset` makes it.

    A job that knows its files beforehand uses `write_files`. One that learns only by writing what the files will be,
    or whether they are right, uses `attempt` and then `keep`. Every method gives its results in the tasks' order.
    """

    def __init__(self, draft: Draft, runner: TaskRunner, progress: OnProgress | None) -> None:
        self.runner = runner
        self._draft = draft
        self._progress = ProgressCounter(progress)

    def compute(self, work: Callable[[T], R], tasks: Sequence[T]) -> list[R]:
        """Run tasks that write nothing, and do not count as progress."""
        return self._run(work, tasks, [0] * len(tasks))

    def write_files(self, write: Callable[[tuple[Location, T]], tuple[str, int]], plans: Sequence[T]) -> int:
        """Write a file for each plan, and return their bytes. Progress is counted in files.

        Args:
            write: Given the draft and a plan, writes a file and returns its path in the draft and its size. Run
                again, it must write the same file. So the file needs no folder of its own to be moved out of, which
                on an object store would be a copy.
        """

        def check_seen(written: tuple[str, int]) -> None:
            path, _ = written
            self._check_seen(self._draft.files / path, "A file that another node wrote cannot be seen from this one.")

        files = self._run(write, [(self._draft.files, plan) for plan in plans], [1] * len(plans), check_seen)
        return sum(size for _, size in files)

    def attempt(
        self, write: Callable[[T, Location, OnAdvance], R], tasks: Sequence[T], sizes: Sequence[int]
    ) -> list[Attempt[R]]:
        """Run tasks that each write into a new folder. Their files are dropped unless given to `keep`.

        Args:
            write: Is given a task, its folder, and a function that it may tell of its progress.
            sizes: How much work each task is, such as the bytes that it reads. They add to the progress's total.
        """

        def check_seen(attempt: Attempt[R]) -> None:
            problem = f"{attempt.folder} was written on another machine and cannot be seen from this one."
            self._check_seen(attempt.folder / _FINISHED, problem)

        advance: OnAdvance = self._progress.advance if self.runner.is_local else lambda amount: None
        return self._run(partial(_in_new_folder, write, self._draft.folder, advance), tasks, sizes, check_seen)

    def keep(self, attempt: Attempt[Any]) -> None:
        """Make an attempt's files part of the dataset. They move when the draft is published, so this cannot fail."""
        self._draft.kept.append(attempt.folder.name)

    def _check_seen(self, file: Location, problem: str) -> None:
        with store.writing(self._draft.folder):
            if not store.exists(file):
                raise WriteError(f"{problem} Choose a destination that all nodes share, such as an s3:// URL.")

    def _run(
        self, work: Callable[[T], R], tasks: Sequence[T], sizes: Sequence[int], check: Callable[[R], None] | None = None
    ) -> list[R]:
        results: dict[int, R] = {}
        finished = self._progress.done
        self._progress.total += sum(sizes)

        def on_result(number: int, result: R) -> None:
            nonlocal finished
            if check:
                check(result)
            results[number] = result
            finished += sizes[number]
            # A task that ran elsewhere, or said nothing of its progress, counts once it has finished.
            if finished > self._progress.done:
                self._progress.advance(finished - self._progress.done)

        self.runner.run(work, tasks, on_result)
        return [results[number] for number in range(len(tasks))]


@contextlib.contextmanager
def build_dataset(
    destination: PathLike, storage_options: Mapping[str, Any] | None, runner: TaskRunner, progress: OnProgress | None
) -> Iterator[DatasetBuilder]:
    """What the builder writes and keeps becomes `destination` if the block succeeds. If it fails, nothing is left."""
    with new_draft(Location.parse(destination, storage_options)) as draft:
        yield DatasetBuilder(draft, runner, progress)


def _in_new_folder(
    write: Callable[[T, Location, OnAdvance], R], draft: Location, advance: OnAdvance, task: T
) -> Attempt[R]:
    # The folder is chosen where the task runs, so that a task that Ray runs again does not add to its earlier files.
    folder = draft / os.urandom(6).hex()
    result = write(task, folder, advance)
    with store.writing(draft):
        store.put(folder / _FINISHED, [b""])
    return Attempt(folder, result)
