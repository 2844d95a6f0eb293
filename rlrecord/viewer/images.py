"""Which leaves of an observation are images, and how their values become pixels.

Nothing states an image's layout, and often nothing its scale. Whatever has to be assumed is said in its notes.
"""

import colorsys
import functools
import io
import itertools
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from rlrecord.common.arrays import Array
from rlrecord.common.text import count as counted
from rlrecord.common.text import show

Bounds = tuple[float, float]
_Ints = tuple[int, ...]

_SHORTEST_SIDE = 3
_MOST_LAYERS = 128
#: With a longer side, it takes more than small whole numbers to make a grid.
_LONGEST_BOARD = 32
#: With a shorter side, what is no grid is more likely a table of features than a picture.
_SHORTEST_PICTURE = 8
#: The whole numbers that a grid's cells may hold.
_LEAST_CELL, _GREATEST_CELL = -8, 23
#: For cells with 0, 1, 2 and so on; negative ones count from the end. Those between get colours from `_palette`.
_FIRST_COLOURS = ("eceff3", "2f6fdb", "e8710a", "1e9e63", "c5221f", "8e44ad", "f2c230", "12a4b8", "7b5134", "e377c2")
_LAST_COLOURS = ("00695c", "7a1f3d", "d93025")


class _Scale(NamedTuple):
    """A value `x` is the shade `(x - black) * factor`, and `white` is the greatest."""

    black: float
    white: float
    factor: float


_BYTES = _Scale(0, 255, 1)
#: How programs scale bytes. RLlib's Atari wrapper divides by 128.
_USUAL_SCALES = (
    _Scale(0, 1, 255),
    _Scale(0, 1, 256),
    _Scale(-0.5, 0.5, 255),
    _Scale(-1, 1, 127.5),
    _Scale(-1, 1, 128),
    _BYTES,
)


@dataclass(frozen=True)
class ImageForm:
    """How to draw a leaf.

    Attributes:
        shape, axes: A row in this shape, transposed so, has the axes of its layers, its height, width and any colours.
        scale: None for a grid, whose values are colours of a palette.
        is_exact: Whether the pixels tell the values.
    """

    shape: _Ints
    axes: _Ints
    height: int
    width: int
    is_coloured: bool
    layers: list[str]
    scale: _Scale | None
    is_exact: bool
    legend: list[tuple[str, str]] | None
    notes: list[str]

    def pixels(self, row: Array) -> Array:
        """One step's value as `uint8`, of `[height, layers * width]` or that by 3."""
        channels = (3,) if self.is_coloured else ()
        layers = (
            np.ma.getdata(row).reshape(self.shape).transpose(self.axes).reshape(-1, self.height, self.width, *channels)
        )
        strip = np.concatenate(list(layers), axis=1)
        if strip.dtype == np.uint8 and self.scale == _BYTES:
            return strip
        values = np.nan_to_num(strip.astype(np.float64))
        if self.scale is None:
            return np.asarray(_palette()[np.clip(np.rint(values), -128, 255).astype(np.int64)])
        clipped = np.clip(values, self.scale.black, self.scale.white)
        return np.asarray(np.minimum(np.rint((clipped - self.scale.black) * self.scale.factor), 255).astype(np.uint8))


def may_be_image(shape: tuple[int, ...]) -> bool:
    return _first_side(shape) is not None


def image_form(sample: Array, bounds: Bounds | None, is_whole_episode: bool) -> ImageForm | None:
    """How to draw a leaf, judged by some of its rows and by the bounds of its space. None if it is no image."""
    shape, values = sample.shape[1:], _distinct(sample)
    is_finite, values = bool(np.isfinite(values).all()), values[np.isfinite(values)]
    if (first_side := _first_side(shape)) is None or not len(values):
        return None
    height, width = shape[first_side : first_side + 2]
    if bounds is not None and not bounds[0] <= values[0] <= values[-1] <= bounds[1]:
        bounds = None
    is_grid = _is_grid(values, sample.dtype, bounds, max(height, width))
    if not is_grid and min(height, width) < _SHORTEST_PICTURE:
        return None
    notes = [] if is_finite else ["NaN is drawn as 0, and infinity as the darkest or the lightest shade."]
    judged = "" if is_whole_episode else f", going by {len(sample):,} of the steps"
    scale, legend, is_exact = None, None, True
    if is_grid:
        low, high = bounds if bounds and _are_cells(*bounds) else (values[0], values[-1])
        legend = [(str(cell), f"#{_palette()[cell].tobytes().hex()}") for cell in range(int(low), int(high) + 1)]
        notes.append(f"Taken for a grid of small whole numbers{judged}. Each number has a colour of its own.")
    else:
        scale, is_exact = (_BYTES, True) if sample.dtype == np.uint8 else _scale_of(values, bounds)
        if sample.dtype != np.uint8:
            black, white = (show(float(end)) for end in scale[:2])
            source = "as its space says" if bounds else f"which is assumed{judged}"
            rounding = "" if is_exact else " Values are rounded to 256 shades."
            notes.append(f"Black is {black} and white is {white}, {source}.{rounding}")
    split, axes, is_coloured = _layout(shape, first_side, may_be_coloured=not is_grid)
    count = math.prod(shape) // (height * width * (3 if is_coloured else 1))
    if count > _MOST_LAYERS:
        return None
    if count > 1 or is_coloured:
        kind = "channel" if is_grid else "colour frame" if is_coloured else "grey frame"
        notes.append(f"The shape {list(shape)} is taken for {counted(count, kind)}, {width} wide and {height} high.")
    layers = [f"{'channel' if is_grid else 'frame'} {number}" for number in range(count)]
    return ImageForm(split, axes, height, width, is_coloured, layers, scale, is_exact, legend, notes)


def png(pixels: Array) -> bytes:
    from PIL import Image

    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG", compress_level=3)
    return file.getvalue()


def _distinct(sample: Array) -> Array:
    """The sorted values that occur, as doubles. Counting bytes is many times faster than sorting them."""
    values = np.ma.compressed(sample)
    return (np.flatnonzero(np.bincount(values)) if values.dtype == np.uint8 else np.unique(values)).astype(np.float64)


def _is_grid(values: Array, dtype: np.dtype[Any], bounds: Bounds | None, longer_side: int) -> bool:
    if not ((values == np.rint(values)).all() and _are_cells(values[0], values[-1])):
        return False
    if longer_side <= _LONGEST_BOARD or dtype.kind == "b":
        return True
    # A picture may be dark, all black, or have only the floats 0 and 1.
    low, high = bounds or (values[0], values[-1])
    return _are_cells(low, high) and low < high and (high > 1 or dtype.kind in "iu")


def _are_cells(least: float, greatest: float) -> bool:
    return bool(least >= _LEAST_CELL and greatest <= _GREATEST_CELL)


def _first_side(shape: tuple[int, ...]) -> int | None:
    """The axis of the height, which that of the width follows. None if the shape is not an image's."""
    pairs = list(itertools.pairwise(shape))
    if not 1 <= len(pairs) <= 4 or not math.prod(shape):
        return None
    # A board may have more channels than squares on a side, as in 8 by 8 by 111, but a stack of frames has not.
    squares = [axis for axis, (height, width) in enumerate(pairs) if height == width >= _SHORTEST_SIDE]
    axis = squares[0] if squares and len(pairs) == 2 else max(range(len(pairs)), key=lambda at: sorted(pairs[at]))
    return axis if min(pairs[axis]) >= _SHORTEST_SIDE else None


def _layout(shape: tuple[int, ...], first_side: int, *, may_be_coloured: bool) -> tuple[_Ints, _Ints, bool]:
    """The `shape` and `axes` of an `ImageForm`, and whether it is coloured."""
    others = [axis for axis in range(len(shape)) if axis not in (first_side, first_side + 1)]
    colours = [axis for axis in others if shape[axis] == 3] if may_be_coloured else []
    if may_be_coloured and not colours and len(others) == 1 and shape[others[0]] % 3 == 0:
        (axis,) = others  # Colour frames that were joined along their channels.
        split = (*shape[:axis], shape[axis] // 3, 3, *shape[axis + 1 :])
        return _layout(split, first_side + (axis < first_side), may_be_coloured=True)
    colour = colours[-1:]
    return shape, (*(axis for axis in others if axis not in colour), first_side, first_side + 1, *colour), bool(colour)


def _scale_of(values: Array, bounds: Bounds | None) -> tuple[_Scale, bool]:
    """The scale for a picture with these distinct values, and whether it makes bytes of them without rounding."""
    low, high = bounds or (values[0], values[-1])
    fitting = [scale for scale in _USUAL_SCALES if scale.black <= low and high <= scale.white]
    if bounds:
        fitting = [scale for scale in fitting if scale[:2] == bounds]
    exact = next((scale for scale in fitting if _gives_bytes(scale, values)), None)
    # A few features from 0 to 2 would be all but black on the scale of bytes.
    usual = next((scale for scale in fitting if scale is not _BYTES or high > _GREATEST_CELL), None)
    return exact or usual or _Scale(low, high, 255 / (high - low) if high > low else 0), exact is not None


def _gives_bytes(scale: _Scale, values: Array) -> bool:
    shades = (values - scale.black) * scale.factor
    return bool(shades[-1] < 255.5 and np.abs(shades - np.rint(shades)).max() < 0.01)


@functools.cache
def _palette() -> Array:
    """A colour for each whole number from -128 to 255, as an index. No two are the same."""
    hues = (colorsys.hsv_to_rgb(cell * 0.618034 % 1, 0.45 + cell % 3 / 5, 0.9 - cell % 5 / 10) for cell in range(384))
    palette: Array = np.rint(255 * np.array(list(hues))).astype(np.uint8)
    for place, colours in (
        (slice(len(_FIRST_COLOURS)), _FIRST_COLOURS),
        (slice(-len(_LAST_COLOURS), None), _LAST_COLOURS),
    ):
        palette[place] = [list(bytes.fromhex(colour)) for colour in colours]
    return palette
