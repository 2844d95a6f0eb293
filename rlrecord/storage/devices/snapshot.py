"""A copy of a batch as `write` was given it, to be stored after its device tensors have arrived on the host."""

import functools
import sys
from collections import OrderedDict, deque
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NoReturn

import numpy as np

from rlrecord.common.arrays import Array, object_array
from rlrecord.errors import BatchError
from rlrecord.format.arrays import CONVERSION_ERRORS, is_foreign_array, to_numpy
from rlrecord.format.batch import Batch, Part
from rlrecord.format.dtypes import DType, dtype_name
from rlrecord.format.encode import encode_batch
from rlrecord.format.leaves import is_sequence_state
from rlrecord.storage.devices.owned import PinnedBuffer
from rlrecord.storage.devices.transfer import MAX_STAGED_DEPTH, Cuda, Wait
from rlrecord.storage.files.location import policy_folder

_ALIGNMENT = 64
#: This is well below what file systems allow for a folder's name, which the writer checks.
_SAFE_NAME_LENGTH = 128
_SCALARS = {bool, int, float, str, type(None), np.bool_, np.int32, np.int64, np.uint8, np.float32, np.float64}


class NotStageableError(Exception):
    """The batch may be refused or warned about, so it has to be stored while its caller waits.

    Its message is the cause. It has none in the cases that are meant to be slow, which `docs/tensors.md` lists.
    """


class _ArrivingTensor:
    """Stands for a device tensor until its bytes are on the host. The encoder takes it for a foreign array."""

    def __init__(self, shape: tuple[int, ...], dtype: DType) -> None:
        self.shape = shape
        self.dtype = dtype
        self.array: Array | None = None

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if self.array is None:
            raise NotStageableError("checking the batch needs the values of a device tensor")
        return np.array(self.array, dtype) if copy else np.asarray(self.array, dtype)


class Snapshot:
    """Copies what a batch has on the host, and checks all that can be checked without its device's values.

    Attributes:
        batch: The copy. It can be stored once `send` has been called and waited for.
        device_bytes, host_bytes: The size of the buffer that `send` needs, and roughly that of the host's copies.

    Raises:
        NotStageableError: The batch does not pass those checks, or has a value that cannot be copied.
    """

    def __init__(self, batch: Batch, devices: Cuda) -> None:
        self._devices = devices
        #: By device, each of the caller's tensors with what stands for it in the copy.
        self._tensors: dict[Any, list[tuple[Any, _ArrivingTensor]]] = {}
        self.device_bytes = self.host_bytes = 0
        self.batch = replace(batch, parts=list(map(self._copy_part, batch.parts)), extras=self._copy(batch.extras, 1))
        # Extras have been checked by copying them, as infos have, and may hold device tensors too.
        stand_in = replace(self.batch, parts=list(map(_stand_in, self.batch.parts)), extras={})
        try:
            encoded = encode_batch(stand_in, _refuse_staging)
        except BatchError as error:
            raise NotStageableError(f"without its values, the batch seemed wrong: {error}") from None
        if any(len(policy_folder(part.layout.policy_id)) > _SAFE_NAME_LENGTH for part in encoded):
            raise NotStageableError(f"a policy's folder has a name of more than {_SAFE_NAME_LENGTH} characters")
        if not self.device_bytes:
            raise NotStageableError

    @property
    def device(self) -> Any:
        """The device of the batch's first tensor."""
        return next(iter(self._tensors))

    def send(self, buffer: PinnedBuffer) -> list[Wait]:
        """Start one copy from each device into this host buffer, and let go of the caller's tensors."""
        memory, waits, end = np.asarray(buffer), [], 0
        for pairs in self._tensors.values():
            start, offsets = end, []
            for tensor, arriving in pairs:
                arriving.array = np.ndarray(arriving.shape, arriving.dtype, memory, end)
                offsets.append(end - start)
                end += _aligned_size(tensor)
            waits.append(self._devices.send([tensor for tensor, _ in pairs], offsets, buffer.value[start:end]))
        self._tensors = {}
        return waits

    def _copy_part(self, part: Part) -> Part:
        if not isinstance(part.columns, Mapping):
            raise NotStageableError
        bytes_before = self.device_bytes
        agent_id = self._copy(part.agent_id, 1, is_column=type(part.agent_id) is range)
        if self.device_bytes > bytes_before:  # The agents cannot be checked without their values.
            raise NotStageableError
        columns, reserved = self._copy(part.columns, 0, is_column=True), self._copy(part.reserved, 0, is_column=True)
        return replace(part, columns=columns, agent_id=agent_id, extras=self._copy(part.extras, 1), reserved=reserved)

    def _copy(self, value: Any, depth: int, is_column: bool = False) -> Any:
        """A deep copy in which device tensors are replaced by stand-ins. It adds to the two counts of bytes.

        Args:
            is_column: Whether the value is a column or a nesting of columns, and not something within a row.
        """
        kind = type(value)
        if kind in _SCALARS:
            return value
        if depth > MAX_STAGED_DEPTH:
            raise NotStageableError
        if isinstance(value, Mapping):
            self.host_bytes += 64 * (len(value) + 1)
            if kind is dict and _SCALARS.issuperset(map(type, (*value, *value.values()))):
                return dict(value)
            items = (
                (self._copy(key, depth + 1), self._copy(item, depth + 1, is_column)) for key, item in value.items()
            )
            return OrderedDict(items) if kind is OrderedDict else dict(items)
        if is_column and isinstance(value, range | deque):
            value = np.asarray(value) if kind is range else list(value)
        if isinstance(value, np.ndarray):
            return self._copy_array(value, depth)
        if self._devices.holds(value) and (dtype := _numpy_dtype(value.dtype)) is not None:
            arriving = _ArrivingTensor(tuple(value.shape), dtype)
            self._tensors.setdefault(value.device, []).append((value, arriving))
            self.device_bytes += _aligned_size(value)
            return arriving
        for collection in (list, tuple, set, frozenset):
            if isinstance(value, collection):
                self.host_bytes += 32 * len(value)
                return collection([self._copy(item, depth + 1, is_column and collection is tuple) for item in value])
        if isinstance(value, np.generic):
            if dtype_name(value.dtype) is None:
                raise NotStageableError
            return value
        if isinstance(value, int | float | complex | str | bytes | bytearray):
            return bytearray(value) if isinstance(value, bytearray) else value
        if not is_foreign_array(value):
            raise NotStageableError
        if is_column and getattr(value, "hasnans", False) and not isinstance(value.dtype, np.dtype):
            raise NotStageableError("a pandas column has missing values, which an array cannot hold")
        try:
            return self._copy_array(to_numpy(value), depth)
        except CONVERSION_ERRORS as error:
            raise NotStageableError(f"a {kind.__name__} could not be copied: {error}") from None

    def _copy_array(self, array: Array, depth: int) -> Array:
        if np.ma.is_masked(array):
            raise NotStageableError
        self.host_bytes += array.nbytes
        if array.dtype == object:
            copied: Array = object_array([self._copy(item, depth + 1) for item in array.flat]).reshape(array.shape)
            return copied
        if array.dtype.kind != "T" and (dtype_name(array.dtype) is None or not array.dtype.itemsize):
            raise NotStageableError
        return np.array(array, order="C")


def _aligned_size(tensor: Any) -> int:
    size: int = tensor.numel() * tensor.element_size()
    return -(-size // _ALIGNMENT) * _ALIGNMENT


@functools.cache
def _numpy_dtype(torch_dtype: Any) -> DType | None:
    """The NumPy dtype that a torch dtype is stored as, or None unless its bytes can be taken as they are."""
    try:
        dtype = to_numpy(sys.modules["torch"].empty(0, dtype=torch_dtype, device="cpu")).dtype
    except (TypeError, ValueError, RuntimeError):
        return None
    return dtype if dtype.itemsize == torch_dtype.itemsize else None


def _refuse_staging(key: str, value: Any) -> NoReturn:
    raise NotStageableError


def _stand_in(part: Part) -> Part:
    """A part with the same names and lengths but next to no bytes, which is quick to check."""
    lengths: list[int] = []
    columns = {}
    for key, value in part.columns.items():
        is_state = is_sequence_state(key)
        is_needed = key in ("seq_lens", "agent_id") and not isinstance(value, _ArrivingTensor)
        columns[key] = value if is_needed else _without_values(value, [] if is_state else lengths)
    seq_lens = part.columns.get("seq_lens")
    if isinstance(seq_lens, _ArrivingTensor) and len(seq_lens.shape) == 1 and seq_lens.shape[0]:
        # Its values are not here yet, so take any that fit the other columns.
        (sequences,) = seq_lens.shape
        padding = part.padding
        padded_length = None if padding is None else sequences * (1 if padding.stacked else padding.length)
        steps = next((length for length in lengths if length != padded_length), sequences)
        if isinstance(part.agent_id, list | np.ndarray):
            steps = len(part.agent_id)
        columns["seq_lens"] = ((steps + np.arange(sequences)) // sequences).astype(seq_lens.dtype)
    return replace(part, columns=columns, extras={})


def _without_values(value: Any, lengths: list[int]) -> Any:
    """The same nesting, with an empty array of the same length for each leaf. It adds those to `lengths`."""
    if isinstance(value, Mapping):
        return {key: _without_values(item, lengths) for key, item in value.items()}
    if isinstance(value, tuple):
        return tuple(_without_values(item, lengths) for item in value)
    shape = (len(value),) if isinstance(value, list) else getattr(value, "shape", ())
    if not shape:
        raise NotStageableError(f"a column is a single {type(value).__name__}")
    lengths.append(shape[0])
    return np.empty((*shape[:2], 0), np.uint8)
