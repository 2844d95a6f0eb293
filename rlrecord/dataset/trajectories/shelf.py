"""Putting decoded rows aside until their turn, so that reordering a dataset decodes each row group only once."""

import contextlib
import pickle
import tempfile
import warnings
from collections import Counter
from collections.abc import Iterator
from typing import IO, Generic, NamedTuple, TypeVar

import pyarrow as pa

from rlrecord.errors import RLRecordWarning

T = TypeVar("T")

#: How much a shelf keeps in memory, once compressed. The rest goes to scratch files.
_MEMORY_BYTES = 64 * 2**20
#: A scratch file's room is given back only when all of it has been taken, so each stays small.
_FILE_BYTES = 2**30
#: An array of this size is compressed where it lies, and not copied into the pickle first.
_LARGE_BYTES = 2**16


class _InFile(NamedTuple):
    file: IO[bytes]
    start: int
    size: int


#: Some bytes: how many they are, and their compressed form or its place.
_Compressed = tuple[int, bytes | _InFile]


class Shelf(Generic[T]):
    """Keeps values by number, compressed. Its scratch files are in the temporary folder, and end with the process."""

    def __init__(self) -> None:
        #: For each number, its values, each as a pickle and that pickle's large buffers.
        self._values: dict[int, list[list[_Compressed]]] = {}
        self._in_memory = 0
        #: The open files, oldest first, with how many values each holds.
        self._files: Counter[IO[bytes]] = Counter()
        self._has_room = True

    def put(self, number: int, value: T) -> None:
        large: list[memoryview] = []

        def goes_in_pickle(buffer: pickle.PickleBuffer) -> bool:
            if is_large := buffer.raw().nbytes >= _LARGE_BYTES:
                large.append(buffer.raw())
            return not is_large

        pickled = pickle.dumps(value, protocol=5, buffer_callback=goes_in_pickle)
        self._values.setdefault(number, []).append(list(map(self._keep, [memoryview(pickled), *large])))

    def take(self, number: int) -> Iterator[T]:
        """Remove the values with this number, and give them in the order in which they were put."""
        values = self._values.pop(number, [])[::-1]
        while values:
            pickled, *large = map(self._give_back, values.pop())
            yield pickle.loads(pickled, buffers=large)

    def close(self) -> None:
        for file in list(self._files):
            self._close(file)

    def _keep(self, raw: memoryview) -> _Compressed:
        compressed = pa.compress(raw, "lz4_raw").to_pybytes()
        is_kept = self._in_memory + len(compressed) <= _MEMORY_BYTES or not self._has_room
        data = compressed if is_kept else self._write(compressed)
        if isinstance(data, bytes):
            self._in_memory += len(data)
        return len(raw), data

    def _give_back(self, compressed: _Compressed) -> pa.Buffer:
        size, data = compressed
        if isinstance(data, bytes):
            self._in_memory -= len(data)
        return pa.decompress(data if isinstance(data, bytes) else self._read(data), size, "lz4_raw")

    def _write(self, data: bytes) -> bytes | _InFile:
        """Where the bytes went in a scratch file, or the bytes themselves if there is no room for them."""
        try:
            file = next(reversed(self._files), None)
            if file is None or file.seek(0, 2) >= _FILE_BYTES:
                # Without a buffer, a write that fails leaves nothing behind that would make later reads fail too.
                file = tempfile.TemporaryFile(buffering=0, prefix="rlrecord-")  # noqa: SIM115
                self._files[file] = 0
            place, rest = _InFile(file, file.seek(0, 2), len(data)), memoryview(data)
            while rest:
                rest = rest[file.write(rest) :]
        except OSError as error:
            self._has_room = False
            warnings.warn(
                f"Steps that wait for the rest of their episodes cannot go to a scratch file ({error}), so they are "
                "kept in memory, however many they are. Set TMPDIR to a folder with room, or read fewer columns.",
                RLRecordWarning,
                stacklevel=2,
            )
            return data
        self._files[file] += 1
        return place

    def _read(self, place: _InFile) -> bytes:
        file, start, size = place
        file.seek(start)
        data = file.read(size)
        while len(data) < size and (more := file.read(size - len(data))):
            data += more
        self._files[file] -= 1
        if not self._files[file]:
            self._close(file)
        return data

    def _close(self, file: IO[bytes]) -> None:
        del self._files[file]
        with contextlib.suppress(OSError):
            file.close()
