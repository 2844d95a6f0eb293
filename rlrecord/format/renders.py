"""How rendered frames are stored: as PNGs in text columns, which rows name by id so that agents can share one."""

import base64
import io

import numpy as np

from rlrecord.common.arrays import Array

#: The key of a footer's `run` which says that the columns below are rlrecord's, and not a user's of the same names.
RENDERS_KEY = "renders"
#: The id of the frame that goes with a row's `obs`, and that frame unless another row has it.
RENDER_ID, RENDER = "_render_id", "_render"
#: The same for the frame that follows the action, on a row that ends its trajectory.
LAST_RENDER_ID, LAST_RENDER = "_last_render_id", "_last_render"
#: For each column of ids, the column of their frames.
FRAMES_BY_IDS = {RENDER_ID: RENDER, LAST_RENDER_ID: LAST_RENDER}
RENDER_COLUMNS = frozenset({*FRAMES_BY_IDS, *FRAMES_BY_IDS.values()})
#: In place of an id. Those of one episode are consecutive, from a random start.
NO_FRAME = 0


def encode_frame(pixels: Array, size: int | None) -> str:
    """A `uint8` image as it is stored, scaled down if its longer side is over `size`."""
    from PIL import Image

    image = Image.fromarray(pixels)
    if size is not None and (scale := size / max(image.size)) < 1:
        width, height = (max(1, round(side * scale)) for side in image.size)
        image = image.resize((width, height), Image.Resampling.BOX)
    image.save(png := io.BytesIO(), "PNG", compress_level=1)
    return base64.b64encode(png.getvalue()).decode()


def png_of(stored: str) -> bytes:
    return base64.b64decode(stored)


def pixels_of(png: bytes) -> Array:
    from PIL import Image

    return np.array(Image.open(io.BytesIO(png), formats=["PNG"]))
