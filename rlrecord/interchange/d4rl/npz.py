"""NumPy's `.npz`, read a block of rows at a time."""

import contextlib
import shutil
import tempfile
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from rlrecord.errors import WriteError
from rlrecord.interchange.files import SourceFile, open_file
from rlrecord.interchange.rllib_files.limits import BadRecord


class NpyArray:
    """A `.npy` file as a `StoredArray`. It is mapped anew for each read, so that the pages read do not add up."""

    def __init__(self, path: Path, name: str) -> None:
        self._path = path
        try:
            array = self._mapped()
        except ValueError as error:
            if "Python objects" not in str(error):
                raise
            raise BadRecord(f"{name} is a pickle, which was not run. Save it as arrays of numbers") from None
        self.shape, self.dtype = array.shape, array.dtype

    def __getitem__(self, rows: Any) -> Any:
        return np.array(self._mapped()[rows], order="C")[()]

    def _mapped(self) -> Any:
        return np.lib.format.open_memmap(self._path, mode="r")


@contextlib.contextmanager
def open_npz(file: SourceFile) -> Iterator[dict[tuple[str, ...], NpyArray]]:
    """Each array, by the parts of its name. They are unpacked to disk, since a zip cannot be read in any order."""
    with tempfile.TemporaryDirectory(prefix="rlrecord-") as folder:
        arrays = {}
        with open_file(file) as stream, zipfile.ZipFile(stream) as archive:
            needed = sum(member.file_size for member in archive.infolist())
            if needed > shutil.disk_usage(folder).free:
                raise WriteError(
                    f"{file.location} unpacks to {needed >> 20:,} MiB, which {Path(folder).parent} has "
                    "no room for. Set TMPDIR to a folder that has."
                )
            for number, name in enumerate(archive.namelist()):
                path = Path(folder, str(number))
                with archive.open(name) as packed, path.open("wb") as unpacked:
                    shutil.copyfileobj(packed, unpacked)
                arrays[tuple(name.removesuffix(".npy").split("/"))] = NpyArray(path, name)
        yield arrays
