"""An episode as a GIF, which is made a frame at a time."""

import itertools
from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from PIL import GifImagePlugin, Image

from rlrecord.common.arrays import Array
from rlrecord.common.text import count
from rlrecord.errors import QueryError
from rlrecord.viewer.episode import Episode
from rlrecord.viewer.values import leaf_name

#: Small frames are enlarged by a whole factor, until their longer side has at least so many pixels.
_LEAST_SIDE = 240
#: Milliseconds a frame, for an episode of up to so many frames. The page's player starts at about the same speeds.
_DURATIONS = {21: 500, 101: 100}
_SHORTEST_DURATION, _LAST_DURATION = 30, 1000


class Animation(NamedTuple):
    frames: Iterator[Array]
    length: int
    #: What the frames are, in words.
    text: str


def animation_of(episode: Episode, lane_number: int) -> Animation:
    """The env's rendered frames, or else the first image that this lane's agent observed."""
    if length := len(episode.frames):
        return Animation(map(episode.render, range(length)), length, count(length, "rendered frame"))
    lane = episode.lanes[lane_number]
    if not lane.observations.images:
        raise QueryError(
            "This episode has nothing to animate: it was not rendered, and its observations are not images. Record "
            "with render_one_in and choose --episode best-rendered, or write a .html file."
        )
    path, length = next(iter(lane.observations.images)), lane.count_pictures()
    text = f"{count(length, 'frame')} of {leaf_name(('obs', *path))}"
    return Animation(map(partial(lane.picture, 0), range(length)), length, text)


def gif_of(animation: Animation) -> Iterator[bytes]:
    """The file, in pieces. Pillow's `save_all` would hold every frame in memory."""
    duration = next((ms for most, ms in _DURATIONS.items() if animation.length <= most), _SHORTEST_DURATION)
    first = next(animation.frames)
    factor = -(-_LEAST_SIDE // max(first.shape[:2]))
    size = first.shape[1] * factor, first.shape[0] * factor
    for number, pixels in enumerate(itertools.chain([first], animation.frames), 1):
        frame = _with_palette(pixels, size)
        if number == 1:
            yield from GifImagePlugin.getheader(frame.copy(), info={"loop": 0})[0]
        shown_for = _LAST_DURATION if number == animation.length else duration
        yield from GifImagePlugin.getdata(frame, duration=shown_for, include_color_table=True)
    yield b";"


def _with_palette(pixels: Array, size: Sequence[int]) -> Image.Image:
    """A frame keeps its colours if it has at most 256, which is all that a GIF's frame can hold."""
    frame = Image.fromarray(np.ascontiguousarray(pixels)).convert("RGB").quantize(dither=Image.Dither.NONE)
    return frame.resize((size[0], size[1]), Image.Resampling.NEAREST)
