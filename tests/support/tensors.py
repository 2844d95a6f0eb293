"""Torch tensors of every kind, each beside the NumPy array that it should be stored as."""

import contextlib

import ml_dtypes
import numpy as np
import torch

from rlrecord.dataset.scan import Scan

SMALL_FLOATS = ["bfloat16", "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz"]
if hasattr(torch, "float8_e8m0fnu"):  # The oldest supported torch lacks it.
    SMALL_FLOATS.append("float8_e8m0fnu")
INTS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
DTYPES = ["bool", *INTS, "float16", "float32", "float64", "complex64", "complex128", *SMALL_FLOATS]


def random_bits(name, shape):
    """A tensor and an array with the same random bits, NaNs among them."""
    dtype = np.dtype(getattr(ml_dtypes, name) if name in SMALL_FLOATS else name)
    raw = np.random.default_rng(0).integers(0, 2 if name == "bool" else 256, (*shape, dtype.itemsize), np.uint8)
    return torch.from_numpy(raw.copy()).view(getattr(torch, name))[..., 0], raw.view(dtype)[..., 0]


def awkward_columns(move=lambda tensor: tensor):
    """Views, gradients and nesting, made from tensors that went through `move`."""
    array = np.arange(1, 25, dtype=np.float32).reshape(4, 6)
    tensor, weight = move(torch.tensor(array)), move(torch.tensor(array)).requires_grad_()
    waves = move(torch.tensor(array * 1j + 1))
    pairs = {
        "transposed": (tensor.reshape(6, 4).T, array.reshape(6, 4).T),
        "strided": (tensor[:, 1::2], array[:, 1::2]),
        "expanded": (tensor[:1].expand(4, 6), array[[0] * 4]),
        "leaf": (weight, array),
        "result": (weight * 2, array * 2),
        "conjugate": (waves.conj(), 1 - array * 1j),
        "negative": (waves.conj().imag, -array),
        "nothing": (tensor[:, :0], array[:, :0]),
        "rows": (list(weight * 2), array * 2),
        "obs": ({"a": (tensor[:, 0], tensor > 3)}, {"a": (array[:, 0], array > 3)}),
    }
    return tuple({name: pair[side] for name, pair in pairs.items()} for side in (0, 1))


@contextlib.contextmanager
def fast_path(writer, batches):
    """Fails unless the writer staged so many batches in all. A plain copy would store the very same values."""
    with writer:
        yield writer
    staged = writer._staging.staged if writer._staging else 0
    assert staged == batches, f"{staged} of {batches} batches took the fast path."


def stored(path):
    """The columns of each batch's first part."""
    return [batch.parts[0].columns for batch in Scan.open(path).batches()]
