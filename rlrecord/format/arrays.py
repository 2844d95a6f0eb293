"""Other frameworks' arrays as NumPy arrays, without importing any framework."""

import sys
from typing import Any

import numpy as np

from rlrecord.common.arrays import Array
from rlrecord.format.dtypes import SMALL_FLOATS, parse_dtype

#: What `to_numpy` raises for a value that cannot become an array. Frameworks differ in which.
CONVERSION_ERRORS = (TypeError, ValueError, RuntimeError, BufferError)


def is_foreign_array(value: Any) -> bool:
    """Whether this is another library's array, such as a tensor or a pandas column."""
    return not isinstance(value, np.ndarray | np.generic | type) and (
        hasattr(value, "__array__") or hasattr(value, "__dlpack__")
    )


def to_numpy(value: Any) -> Array:
    """A view of `value` where its memory allows, and otherwise a copy on the host."""
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(value, torch.Tensor):
        return _from_torch(value)
    if hasattr(value, "__array__"):
        try:
            return np.asarray(value)
        except TypeError:  # Device arrays refuse an implicit copy, but grant one through DLPack.
            if not hasattr(value, "__dlpack__"):
                raise
    try:
        return np.from_dlpack(value)
    except (BufferError, RuntimeError):
        return np.from_dlpack(value, device="cpu")


def _from_torch(tensor: Any) -> Array:
    torch = sys.modules["torch"]
    if tensor.is_nested:  # Its rows differ in length.
        rows = tensor.detach().unbind()
        return np.fromiter(map(_from_torch, rows), object, len(rows))
    if tensor.layout is not torch.strided:
        tensor = tensor.detach().to_dense()
    if tensor.is_quantized:
        tensor = tensor.dequantize()
    name = str(tensor.dtype).removeprefix("torch.")
    if name.startswith(SMALL_FLOATS):
        same_width = torch.int16 if name == "bfloat16" else torch.uint8
        array = tensor.detach().resolve_neg().view(same_width).numpy(force=True).view(parse_dtype(name))
    elif name == "complex32":
        array = tensor.detach().to(torch.complex64).numpy(force=True)
    else:
        array = tensor.numpy(force=True)
    return np.asarray(array)
