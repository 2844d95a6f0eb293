"""Whose steps may share a curve: those of one run in one dataset or folder."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rlrecord.common.arrays import Array
from rlrecord.dataset.chunk import Chunk
from rlrecord.dataset.dataset_ids import dataset_id, dataset_name
from rlrecord.dataset.runs import runs_of
from rlrecord.dataset.scan import Scan
from rlrecord.dataset.trajectories.index import Trajectories
from rlrecord.storage.footers import Source


class Recording(NamedTuple):
    """A run, or its share of one dataset if several have its id, as all do whose writers were given no name."""

    run: str
    dataset: str | None

    def __str__(self) -> str:
        return self.run if self.dataset is None else f"{self.run} in {self.dataset}"


class Recordings:
    """Those that have selected rows in a scan.

    Attributes:
        scans: A scan of each, in the order of their runs.
        all: The same recordings, which have the numbers of their places here.
    """

    def __init__(self, scan: Scan) -> None:
        self.scans: dict[Recording, Scan] = {}
        self._datasets = _dataset_names(scan.sources)
        for run, of_run in runs_of(scan).items():
            names = sorted({self._datasets[id(source)] for source in of_run.sources})
            if len(names) == 1:
                self.scans[Recording(run, None)] = of_run
                continue
            for name in names:
                groups = [group for group in of_run.groups if self._datasets.get(id(group[0])) == name]
                self.scans[Recording(run, name)] = Scan(groups, scan.selection, scan.name)
        self.all = list(self.scans)

    def of_chunks(self, chunks: Sequence[Chunk]) -> Array:
        """The number of each chunk's recording."""
        numbers = {id(source): number for number, scan in enumerate(self.scans.values()) for source in scan.sources}
        return np.array([numbers[id(chunk.source)] for chunk in chunks], np.int64)

    def of_trajectories(self, index: Trajectories) -> Array:
        """The number of the recording in which each trajectory ends."""
        return np.asarray(self.of_chunks(index.chunks)[index.fragments.chunk[index.last]])

    def datasets_of(self, chunks: Sequence[Chunk]) -> list[str]:
        """The name of each chunk's dataset, whether or not its run needs one."""
        return [self._datasets[id(chunk.source)] for chunk in chunks]


def _dataset_names(sources: Sequence[Source]) -> dict[int, str]:
    """By the `id` of each source, its dataset's id or else its folder."""
    names = {id(source): dataset_name(source) for source in sources}
    # The journals of a dataset at a URL lie in a spool, so they go by their writer's files there, or else their run's.
    remote = [source for source in sources if not source.location.is_local]
    by_writer = {source.footer.writer_id: names[id(source)] for source in remote}
    by_run: dict[str, set[str]] = {}
    for source in remote:
        by_run.setdefault(source.footer.run_id, set()).add(names[id(source)])
    for source in sources:
        if source.is_journal and not dataset_id(source.footer):
            of_run = by_run.get(source.footer.run_id, set())
            likely = min(of_run) if len(of_run) == 1 else names[id(source)]
            names[id(source)] = by_writer.get(source.footer.writer_id, likely)
    return names
