"""Encoding the files of a writer's queued journals on several cores, ahead of the one thread that publishes them."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import pyarrow as pa

from rlrecord.common import threads
from rlrecord.storage.file_plan import PlannedFile, PreviousColumns
from rlrecord.storage.files.location import policy_folder
from rlrecord.storage.journal.appending import Journal
from rlrecord.storage.journal.seal import read_back
from rlrecord.storage.parquet.writing import encode_file

#: With more, the one thread that appends to the journal or the one that writes the files is the limit.
_MOST_THREADS = 8


def default_threads() -> int:
    """pyarrow's count follows `OMP_NUM_THREADS`, which Ray sets to the CPUs of each actor and task."""
    return min(int(pa.cpu_count()), _MOST_THREADS)


class Encoder(contextlib.AbstractContextManager["Encoder"]):
    """Plans journals in the order of their queue, and gives their files' bytes. It is for use by one thread.

    It holds the bytes of `thread_count` files at most, besides the one that it gave last.

    Args:
        columns: Those of the writer's latest files.
        is_hurried: As for `encode_file`.
    """

    def __init__(self, thread_count: int, columns: PreviousColumns, is_hurried: Callable[[], bool]) -> None:
        self._thread_count = thread_count
        self._columns = dict(columns)
        self._is_hurried = is_hurried
        self._pool = ThreadPoolExecutor(thread_count, "rlrecord-encode")
        self._plans: dict[Journal, list[PlannedFile]] = {}
        #: By a file's target, what waits for its bytes.
        self._begun: dict[str, Callable[[], list[Any]]] = {}

    def plan(self, journal: Journal) -> list[PlannedFile]:
        """A journal's files. Each keeps the columns of the one before, so journals must be planned in order."""
        if journal not in self._plans:
            self._plans[journal] = files = read_back(journal).plan(self._columns)
            self._columns.update((policy_folder(file.footer.policy_id), file.footer.columns) for file in files)
        return self._plans[journal]

    def encode(self, file: PlannedFile, queue: Sequence[Journal]) -> list[Any]:
        """The bytes of a file of the first journal in the queue. The files after it are begun too."""
        from_file = itertools.dropwhile(lambda other: other is not file, self._files_of(queue))
        upcoming = list(itertools.islice(from_file, self._thread_count + 1))
        # With nothing else to encode, a second core can work on the same file.
        has_spare_thread = len(upcoming) < min(self._thread_count, 2)
        for other in upcoming:
            if other.target not in self._begun:
                work = functools.partial(encode_file, other, is_hurried=self._is_hurried, two_threads=has_spare_thread)
                self._begun[other.target] = threads.begin(self._pool, work)
        return self._begun.pop(file.target)()

    def forget(self, journal: Journal) -> None:
        """Let go of a sealed journal, which its plan holds open."""
        del self._plans[journal]

    def __exit__(self, *exc_info: object) -> None:
        self._pool.shutdown(cancel_futures=True)
        self._plans.clear()
        self._begun.clear()

    def _files_of(self, queue: Sequence[Journal]) -> Iterator[PlannedFile]:
        # A later journal that cannot be planned is planned again when its turn comes, and fails its own seal.
        with contextlib.suppress(Exception):
            for journal in queue:
                yield from self.plan(journal)
