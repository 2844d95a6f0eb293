"""Reading an HDF5 file's own arrays. HDF5 can also lead to other files, which is never followed."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from rlrecord.common.arrays import object_array
from rlrecord.common.extras import import_extra
from rlrecord.interchange.files import SourceFile, open_file
from rlrecord.interchange.rllib_files.limits import MAX_NESTING, TOO_DEEP, BadRecord


def import_h5py() -> Any:
    return import_extra("h5py", "Reading HDF5")


@contextlib.contextmanager
def open_hdf5(file: SourceFile) -> Iterator[Any]:
    """The file's root group."""
    h5py = import_h5py()
    with contextlib.ExitStack() as stack:
        # Given a path, HDF5 reads faster, and refuses a file that another process is writing.
        source = file.location.path if file.location.is_local else stack.enter_context(open_file(file))
        yield stack.enter_context(h5py.File(source, "r"))


class Hdf5Array:
    """A dataset as a `StoredArray`. Its text is read as `str`."""

    def __init__(self, dataset: Any) -> None:
        h5py = import_h5py()
        if dataset.is_virtual or dataset.external:
            raise BadRecord(f"{dataset.name} takes its values from other files, which are not read. Copy them into it")
        if dataset.shape is None or h5py.check_ref_dtype(dataset.dtype):
            raise BadRecord(f"{dataset.name} holds neither numbers nor text")
        self._dataset, self.shape, self.dtype = dataset, dataset.shape, dataset.dtype
        self._is_text = h5py.check_string_dtype(self.dtype) is not None

    def __getitem__(self, rows: Any) -> Any:
        values = self._dataset[rows]
        if not self._is_text:
            return values
        values = np.asarray(values, object)
        return object_array(list(map(_decoded, values.flat))).reshape(values.shape)[()]


def member(group: Any, name: str) -> Any:
    """A group or a dataset that is stored in this very group."""
    if not isinstance(group.get(name, getlink=True), import_h5py().HardLink):
        path = f"{group.name.rstrip('/')}/{name}"
        raise BadRecord(f"{path} is a link, which may lead to another file and is not followed. Copy its values there")
    return group[name]


def arrays_in(group: Any, depth: int = 0) -> dict[str, Any]:
    """An `Hdf5Array` for each dataset, in dicts that are nested as the groups are."""
    if depth > MAX_NESTING:
        raise BadRecord(TOO_DEEP)
    h5py = import_h5py()
    members = {name: member(group, name) for name in group}
    return {
        name: arrays_in(inner, depth + 1) if isinstance(inner, h5py.Group) else Hdf5Array(inner)
        for name, inner in members.items()
        if not isinstance(inner, h5py.Datatype)
    }


def _decoded(text: bytes) -> str | bytes:
    """HDF5 has one type for text and for bytes."""
    try:
        return text.decode()
    except UnicodeDecodeError:
        return text
