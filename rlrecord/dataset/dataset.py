"""`open` and the `Dataset` that it returns."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import pyarrow as pa

from rlrecord.dataset import filters, tables
from rlrecord.dataset.scan import Scan, warn_of_damage
from rlrecord.format.batch import Id
from rlrecord.format.decode import nest
from rlrecord.storage.listing import Paths

Columns = str | Sequence[str] | None


def open(path: Paths, *, storage_options: Mapping[str, Any] | None = None, skip_damaged: bool = False) -> "Dataset":
    """Open a recording, which may still be running. The result holds what had been written by now.

    Args:
        path: A folder, a file, a glob or an fsspec URL, or a list of those.
        storage_options: For the URL's file system.
        skip_damaged: Check every checksum now, and leave out what fails, with a warning. Otherwise
            damage raises `DamageError` when it is read.
    """
    return Dataset(Scan.open(path, storage_options, warn_of_damage if skip_damaged else None))


class Dataset:
    """The steps of a recording. It is lazy: nothing but footers is read until rows are asked for."""

    def __init__(self, scan: Scan) -> None:
        self._scan = scan

    def __len__(self) -> int:
        return self._scan.rows

    def filter(
        self,
        *,
        policy_id: Id | Iterable[Id] | None = None,
        agent_id: Id | Iterable[Id] | None = None,
        phase: str | Iterable[str] | None = None,
        iteration: int | Iterable[int] | None = None,
    ) -> "Dataset":
        """The steps that meet every condition. Each takes one value or several."""
        return Dataset(filters.by_context(self._scan, policy_id, agent_id, phase, iteration))

    def sampler(self, batch_size: int, seed: int | None = 0, **options: Any) -> Any:
        """Shuffled transitions or windows."""
        from rlrecord.dataset.sampler import Sampler

        return Sampler(self._scan, batch_size, seed=seed, **options)

    def to_ray(self, columns: Columns = None) -> Any:
        """A Ray Data dataset that reads a row group in each task. Imports Ray."""
        from rlrecord.rllib.ray_data import to_ray

        return to_ray(self._scan, self._scan.resolve(columns))

    def to_arrow(self, columns: Columns = None) -> pa.Table:
        """A row for each step, in the types that the files hold. `obs` stands for all its leaves."""
        return tables.to_arrow(self._scan, self._scan.resolve(columns))

    def to_numpy(self, columns: Columns = None) -> dict[str, Any]:
        """An array for each column, in its real dtype, shape and nesting.

        A column that some rows lack is a masked array, or has None there if it holds objects.
        """
        names = self._scan.resolve(columns)
        return nest(tables.to_arrays(self._scan, names), tables.common_columns(self._scan, names))

    def batches(self, columns: Columns = None) -> Iterator[Any]:
        """Each written batch once, in order, exactly as it was written. Imports RLlib.

        Args:
            columns: Only these top-level keys of each batch.
        """
        from rlrecord.rllib.batches import to_rllib

        keys = None
        if columns is not None:
            keys = {
                str(column.path[0])
                for source in self._scan.sources
                for column in source.footer.columns.values()
                if column.name in self._scan.resolve(columns)
            }
        return map(to_rllib, self._scan.batches(keys))


def scan_of(source: "Paths | Dataset", storage_options: Mapping[str, Any] | None = None) -> Scan:
    """The scan behind a dataset, or a new one of paths."""
    return source._scan if isinstance(source, Dataset) else Scan.open(source, storage_options)
