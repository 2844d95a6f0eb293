"""Taking an env's rendered frames, and turning them into columns. `format/renders.py` says how they are stored."""

import contextlib
import os
import random
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from rlrecord.errors import ConfigError
from rlrecord.format import renders
from rlrecord.format.batch import Part
from rlrecord.format.renders import FRAMES_BY_IDS, LAST_RENDER, LAST_RENDER_ID, NO_FRAME, RENDER, RENDER_ID
from rlrecord.recording.options import RecordOptions

#: Where the wrappers of Gymnasium, PettingZoo and RLlib keep the env that they wrap.
_WRAPPED = ("env", "par_env", "aec_env", "envs")
_REMEDY = (
    "Make the env with render_mode='rgb_array', as in gymnasium.make(id, render_mode='rgb_array') or in RLlib "
    "env_config={'render_mode': 'rgb_array'}; an env of your own sets self.render_mode. Or leave render_one_in out."
)
_RESERVED = {
    name: np.empty(0, dtype) for pair in FRAMES_BY_IDS.items() for name, dtype in zip(pair, ("i8", "U1"), strict=True)
}


class Camera:
    """Takes one env's frames in their stored form. Building it raises `ConfigError` unless the env's mode gives images.

    Args:
        size: The longer side of a frame at most, in pixels.
    """

    def __init__(self, env: Any, size: int | None) -> None:
        self._size, self._layers = size, list(_layers(env))
        # Under the wrapper of the mode `rgb_array_list` is an env that gives single frames, and leaves that list alone.
        drawing = [layer for layer in self._layers if getattr(layer, "render_mode", None) == "rgb_array"]
        if not drawing:
            mode = next(filter(None, (getattr(layer, "render_mode", None) for layer in self._layers)), None)
            raise ConfigError(f"render_one_in needs images, but the render_mode of {self._name} is {mode!r}. {_REMEDY}")
        self._env = drawing[0]

    def frame(self) -> str:
        """What the env shows now. It must have been reset. Raises `ConfigError` if it gives no image."""
        return self.stored(self.render())

    def render(self) -> Any:
        try:
            with random_streams_kept(self._layers):
                return self._env.render()
        except Exception as error:
            problem = f"render() of {self._name} raised {type(error).__name__}: {error}".rstrip(". ")
            raise ConfigError(f"{problem}. See to that, or leave render_one_in out.") from error

    def stored(self, rendered: Any) -> str:
        pixels = np.asarray(rendered) if hasattr(rendered, "__array__") else np.empty(0)
        is_image = pixels.size and (pixels.ndim == 2 or (pixels.ndim == 3 and pixels.shape[2] in (1, 3, 4)))
        if not (is_image and pixels.dtype.kind in "iu" and 0 <= pixels.min() <= pixels.max() <= 255):
            found = f"{pixels.dtype}{list(pixels.shape)}" if pixels.size else f"{rendered!r:.40}"
            raise ConfigError(
                f"render() of {self._name} gave {found}; expected an image of [height, width, 3], with whole numbers "
                "from 0 to 255. Make it return one, or leave render_one_in out."
            )
        pixels = pixels[:, :, 0] if pixels.shape[2:] == (1,) else pixels
        return renders.encode_frame(pixels.astype(np.uint8, copy=False), self._size)

    @property
    def _name(self) -> str:
        return type(self._layers[-1]).__name__


class VectorCamera:
    """The same for the sub-envs of a vector env.

    Attributes:
        cameras: One for each sub-env, if those are in this process. Otherwise it is empty, and the vector env renders
            all of them whenever one is wanted.
    """

    def __init__(self, env: Any, size: int | None) -> None:
        self.cameras = [Camera(sub_env, size) for sub_env in getattr(env.unwrapped, "envs", ())]
        self._of_all = None if self.cameras else Camera(env, size)

    def frames(self, indices: Sequence[int]) -> list[str]:
        """What these sub-envs show now. One that has reset itself shows its next episode."""
        if self._of_all is None or not len(indices):
            return [self.cameras[index].frame() for index in indices]
        rendered = self._of_all.render()
        is_of_each = isinstance(rendered, list | tuple) or np.ndim(rendered) == 4
        if not is_of_each or len(rendered) <= max(indices):
            raise ConfigError(
                f"render() of the vector env gave {type(rendered).__name__}, and not a frame for each sub-env. Use a "
                "SyncVectorEnv, or leave render_one_in out."
            )
        return [self._of_all.stored(rendered[index]) for index in indices]


class FrameLog:
    """The frames of one episode that no row has taken yet, by the env's step."""

    def __init__(self) -> None:
        self._first_id = 1 + int.from_bytes(os.urandom(8), "little") // 4
        self._frames: dict[int, str] = {}
        self._latest = -1

    def add(self, env_t: int, frame: str) -> None:
        """Note what the env showed after so many steps."""
        self._frames[env_t], self._latest = frame, env_t

    def take(self, times: Sequence[int], has_ended: bool) -> dict[str, Any]:
        """The columns of one agent's steps. Of the agents that saw a frame, the first to come here stores it.

        Args:
            times: The env's step at each row's `obs`, and then at the last row's `new_obs`.
            has_ended: Whether the last row ends its trajectory.
        """
        columns = no_frames(len(times) - 1)
        # A log ends early if rendering fails.
        ids = [self._first_id + int(time) if time <= self._latest else NO_FRAME for time in times]
        columns[RENDER_ID][:], columns[RENDER] = ids[:-1], [self._frames.pop(time, None) for time in times[:-1]]
        if has_ended:
            columns[LAST_RENDER_ID][-1], columns[LAST_RENDER][-1] = ids[-1], self._frames.pop(times[-1], None)
        return columns


def no_frames(rows: int) -> dict[str, Any]:
    """The columns of steps that are not rendered, for joining them with steps that are."""
    return {name: np.zeros(rows, np.int64) if name in FRAMES_BY_IDS else [None] * rows for name in _RESERVED}


def with_frames_reserved(part: Part, rows: int) -> Part:
    """A part of a recording that renders, as it is to be written. It may lack the frames' columns."""
    columns = dict(part.columns)
    for ids, frames in FRAMES_BY_IDS.items():
        columns.setdefault(ids, np.zeros(rows, np.int64))
        if frames in columns and not any(columns[frames]):  # Nothing but None would not be taken for text.
            del columns[frames]
    return replace(part, columns=columns, reserved={**part.reserved, **_RESERVED})


def describe_renders(options: RecordOptions) -> dict[str, Any]:
    """What a recording adds to its footers' `run`. Readers know the frames' columns by it."""
    if options.render_one_in is None:
        return {}
    return {renders.RENDERS_KEY: {"one_in": options.render_one_in, "size": options.render_size}}


def _layers(env: Any) -> Iterator[Any]:
    """An env and those that it wraps, from the outside in. Of a list of envs, RLlib renders the first."""
    seen: set[int] = set()
    while hasattr(env, "__dict__") and id(env) not in seen:
        seen.add(id(env))
        yield env
        wrapped = (vars(env).get(name) for name in _WRAPPED)
        inner = (each[0] if isinstance(each, list) and each else each for each in wrapped)
        env = next((each for each in inner if hasattr(each, "render")), None)


@contextlib.contextmanager
def random_streams_kept(layers: list[Any]) -> Iterator[None]:
    """Undo what is drawn meanwhile from the global generators, and from those that are attributes of these envs."""
    attributes = [value for layer in layers for value in vars(layer).values()]
    modern = [
        (each.bit_generator, each.bit_generator.state) for each in attributes if type(each) is np.random.Generator
    ]
    legacy: list[Any] = [np.random, *(each for each in attributes if type(each) is np.random.RandomState)]
    builtin: list[Any] = [random, *(each for each in attributes if type(each) is random.Random)]
    states = [(each.set_state, each.get_state()) for each in legacy]
    states += [(each.setstate, each.getstate()) for each in builtin]
    try:
        yield
    finally:
        for generator, state in modern:
            generator.state = state
        for set_state, state in states:
            set_state(state)
