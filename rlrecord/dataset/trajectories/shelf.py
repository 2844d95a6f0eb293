"""Putting decoded rows aside until their turn, so that reordering a dataset decodes each row group only once."""

import pickle
import warnings
from collections.abc import Iterator
from typing import Generic, NamedTuple, TypeVar

import pyarrow as pa

from rlrecord.dataset.scratch import NoRoomError, ScratchFile
from rlrecord.errors import RLRecordWarning

T = TypeVar("T")

#: How much a shelf keeps in memory, once compressed. The rest goes to scratch files.
_MEMORY_BYTES = 64 * 2**20
#: A scratch file's room is given back only when all of it has been taken, so each stays small.
_FILE_BYTES = 2**30
#: An array of this size is compressed where it lies, and not copied into the pickle first.
_LARGE_BYTES = 2**16


class _InFile(NamedTuple):
    file: ScratchFile
    start: int
    size: int


#: Some bytes: how many they are, and their compressed form or its place.
_Compressed = tuple[int, bytes | _InFile]


class Shelf(Generic[T]):
    """Keeps values by number, compressed: the first in memory, and the rest in scratch files."""

    def __init__(self) -> None:
        #: For each number, its values, each as a pickle and that pickle's large buffers.
        self._values: dict[int, list[list[_Compressed]]] = {}
        self._in_memory = 0
        #: The file that is being filled. Those before it stay open for as long as a value refers to them.
        self._file: ScratchFile | None = None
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
        self._values, self._file = {}, None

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
        else:
            data = data.file.read(data.start, data.size)
        return pa.decompress(data, size, "lz4_raw")

    def _write(self, data: bytes) -> bytes | _InFile:
        """Where the bytes went in a scratch file, or the bytes themselves if there is no room for them."""
        try:
            if self._file is None or self._file.size >= _FILE_BYTES or self._file.is_inherited:
                self._file = ScratchFile()
            self._file.check_room(self._file.size + len(data))
            return _InFile(self._file, self._file.append(data), len(data))
        except NoRoomError as error:
            self._has_room = False
            warnings.warn(
                f"Steps that wait for the rest of their episodes are kept in memory, however many they are: {error}. "
                "Set TMPDIR to a folder on a disk with room, or read fewer columns.",
                RLRecordWarning,
                stacklevel=2,
            )
            return data
