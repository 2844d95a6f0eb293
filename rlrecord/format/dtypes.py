"""NumPy dtypes: their names in metadata, and casts that keep every bit."""

import functools
from typing import Any

import numpy as np

from rlrecord.common.arrays import Array

DType = np.dtype[Any]

#: How the names of bfloat16 and the 8-bit floats begin, in `ml_dtypes` and in torch.
SMALL_FLOATS = ("bfloat", "float8")
#: A float64 holds every int up to this size exactly.
MAX_EXACT_INT = 2**53
#: For the floats whose NaNs have a payload, which a cast has to keep.
_MANTISSA_BITS = {"float64": 52, "float32": 23, "float16": 10, "bfloat16": 7, "float8_e5m2": 2}


def is_small_float(dtype: DType) -> bool:
    """Whether this is bfloat16 or an 8-bit float, which NumPy has from `ml_dtypes`."""
    return dtype.type.__module__ == "ml_dtypes" and dtype.name.startswith(SMALL_FLOATS)


def is_float(dtype: DType) -> bool:
    return dtype.kind == "f" or is_small_float(dtype)


@functools.lru_cache(maxsize=256)
def is_number(dtype: DType) -> bool:
    """Whether Parquet has a number type that holds every value of this dtype."""
    return is_small_float(dtype) or (dtype.kind in "biuf" and dtype.itemsize <= 8 and dtype.isnative)


@functools.lru_cache(maxsize=256)
def dtype_name(dtype: DType) -> str | None:
    """The name that `parse_dtype` turns back into this dtype, or None if it has none."""
    if dtype.kind == "T":  # Strings of varying width lie outside the array.
        return None
    name = dtype.name if is_number(dtype) else dtype.str
    return name if parse_dtype(name) == dtype else None


@functools.lru_cache(maxsize=256)
def parse_dtype(name: str) -> DType:
    if name.startswith(SMALL_FLOATS):
        import ml_dtypes

        small: DType = np.dtype(getattr(ml_dtypes, name))
        return small
    return np.dtype(name)


def promote(a: DType, b: DType) -> DType:
    """The smallest dtype for values of both."""
    if a == b:
        return a
    return np.promote_types(*(np.dtype("float32") if is_small_float(d) else d for d in (a, b)))


def cast(values: Array, dtype: DType) -> Array:
    """A copy as `dtype`. Unlike `astype`, going to a wider float and back keeps a NaN's bits."""
    if values.dtype == dtype or not (is_float(values.dtype) and is_float(dtype)):
        return values.astype(dtype)
    with np.errstate(invalid="ignore"):
        result = values.astype(dtype)
        nans = np.isnan(result)
    if nans.any() and values.dtype.name in _MANTISSA_BITS and dtype.name in _MANTISSA_BITS:
        result.view(f"u{dtype.itemsize}")[nans] = _move_nan_bits(values[nans], dtype)
    return result


def raw_bytes(values: Array) -> Array:
    """The bytes of an array in C order, without a copy if it is contiguous."""
    flat = np.ascontiguousarray(values).reshape(-1)
    return flat.view(np.uint8) if values.dtype.itemsize else np.empty(0, np.uint8)


def _move_nan_bits(nans: Array, dtype: DType) -> Array:
    """The bits of these NaNs as `dtype`, with their signs and as much of their payloads as fits."""
    old_width, new_width = _MANTISSA_BITS[nans.dtype.name], _MANTISSA_BITS[dtype.name]
    bits = nans.view(f"u{nans.dtype.itemsize}").astype(np.uint64)
    payload = bits & np.uint64((1 << old_width) - 1)
    shift = np.uint64(abs(new_width - old_width))
    payload = payload << shift if new_width > old_width else payload >> shift
    sign_bit = 8 * dtype.itemsize - 1
    sign = bits >> np.uint64(8 * nans.dtype.itemsize - 1) << np.uint64(sign_bit)
    exponent = np.uint64((1 << sign_bit) - (1 << new_width))
    return np.asarray(sign | exponent | np.maximum(payload, np.uint64(1)))
