"""Stored observations and actions as the values of their space."""

import io
import math
from typing import Any

import numpy as np
from gymnasium import spaces
from PIL import Image

from rlrecord.common.arrays import Array
from rlrecord.common.trees import tree_leaves
from rlrecord.interchange.minari_files.conventions import is_image
from rlrecord.interchange.rllib_files.limits import BadRecord
from rlrecord.spaces.structure import leaves, nest_as


class SpaceDecoder:
    """Gives the rows of one member of the episodes their space's nesting and shapes. They keep their dtypes.

    Args:
        name: The member: `observations` or `actions`.
        space: Its space, or None to leave the rows as they are.
        stores_flat: Whether the storage flattens tensors, as Arrow and Parquet do.

    Attributes:
        row_bytes: About how much memory a decoded row takes.
        decoded_jpeg: Whether any rows were JPEG.
    """

    def __init__(self, name: str, space: Any, *, stores_flat: bool) -> None:
        self._name, self._space, self._stores_flat = name, space, stores_flat
        self._leaves = {} if space is None else dict(leaves(space))
        self._images = {path for path, leaf in self._leaves.items() if is_image(leaf)}
        self.row_bytes = sum(math.prod(leaf.shape or ()) * leaf.dtype.itemsize for leaf in self._leaves.values())
        self.decoded_jpeg = False

    def __call__(self, stored: Any) -> Any:
        if self._space is None:
            return stored
        # By name, since HDF5 makes groups of a key with a slash in it, and Arrow makes a struct of a Tuple.
        by_name = {self._name_of(path): rows for path, rows in tree_leaves(stored)}
        if by_name.keys() != (expected := set(map(self._name_of, self._leaves))):
            raise BadRecord(f"its space calls for {', '.join(sorted(expected))}, but it has {', '.join(by_name)}")
        return nest_as(self._space, {path: self._decode(path, by_name[self._name_of(path)]) for path in self._leaves})

    def _name_of(self, path: tuple[Any, ...]) -> str:
        return "/".join(map(str, (self._name, *path)))

    def _decode(self, path: tuple[Any, ...], rows: Array) -> Array:
        leaf = self._leaves[path]
        if isinstance(leaf, spaces.Text):
            return rows
        # The rows decide, as older datasets lack `jpeg_encoding` whether or not they have JPEG. In HDF5, JPEGs that
        # happen to be of one length form an array of bytes.
        if path in self._images and (rows.dtype == object or (rows.ndim == 2 and not self._stores_flat)):
            self.decoded_jpeg = True
            return np.stack([_from_jpeg(bytes(row), leaf.shape) for row in rows])
        size = math.prod(leaf.shape)
        fits = rows.shape[1:] == leaf.shape or (rows.size == len(rows) * size and (size == 1 or self._stores_flat))
        if not fits or rows.dtype.kind not in "biuf":
            found = f"{rows.dtype}{list(rows.shape[1:])}"
            raise BadRecord(f"{self._name_of(path)} has rows of {found}, which do not fit its space {leaf}")
        return rows.reshape(len(rows), *leaf.shape)


def _from_jpeg(data: bytes, shape: tuple[int, ...]) -> Array:
    with Image.open(io.BytesIO(data), formats=["JPEG"]) as image:
        if (image.height, image.width, len(image.getbands())) != (*shape, 1)[:3]:
            raise BadRecord(f"it has a JPEG of {image.height} by {image.width} in {image.mode}, for the shape {shape}")
        return np.asarray(image).reshape(shape)
