"""The episodes of a vector env's sub-envs, a column at a time, and the parts that are made of their steps."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from rlrecord.common.arrays import Array, object_array
from rlrecord.common.hooks import replaced
from rlrecord.common.trees import map_tree, tree_leaves
from rlrecord.format.batch import Id, Part
from rlrecord.format.leaves import INFO_COLUMNS
from rlrecord.recording.envs.describe import AgentSpaces
from rlrecord.recording.envs.recorder import EnvRecorder
from rlrecord.recording.envs.steps import frame_columns, seed_columns
from rlrecord.recording.rendering import FrameLog, VectorCamera
from rlrecord.recording.rows import DEFAULT_AGENT, HAS_RESET_SEED, RESET_SEED


class VectorStep(NamedTuple):
    """One step of all sub-envs.

    Attributes:
        columns: A row for each sub-env. Infos are lists, or None if all are empty.
        is_row: Which of those rows are steps to store.
        frames: For each sub-env that is rendered, the frames' columns of its row.
    """

    columns: dict[str, Any]
    attached: dict[str, Any]
    is_row: Array
    frames: dict[int, dict[str, Any]]
    iteration: int | None


class VectorEpisodes:
    """Each sub-env's current episode. Arrays are replaced and never changed, as gathered steps keep them.

    Attributes:
        is_live: Whether the sub-env is in an episode whose reset was seen.
        has_ended: Whether its latest step ended an episode.
        obs, infos: What the sub-envs said last.
    """

    def __init__(self, recorder: EnvRecorder, camera: VectorCamera | None, count: int) -> None:
        self._recorder, self._camera = recorder, camera
        self.is_live = self.has_ended = self._is_kept = self._has_seed = np.zeros(count, bool)
        self._eps_id = self._t = np.zeros(count, np.int64)
        self._seed = np.zeros(count, np.uint64)
        self.obs: Any = None
        self.infos: list[Any] | None = None
        self._frames: dict[int, FrameLog] = {}

    def begin(self, is_reset: Array, seeds: Sequence[int | None] = (None,)) -> None:
        """Note that these sub-envs have been reset. `seeds` has one for each sub-env, or one for all."""
        self.is_live, self.has_ended = self.is_live | is_reset, self.has_ended & ~is_reset
        self._t = np.where(is_reset, 0, self._t)
        if any(seed is not None for seed in seeds) or self._has_seed.any():
            seed, has_seed = seed_columns(seeds).values()
            self._seed = np.where(is_reset, seed, self._seed)
            self._has_seed = np.where(is_reset, has_seed, self._has_seed)
        self._frames = {index: log for index, log in self._frames.items() if not is_reset[index]}

    def start(self) -> None:
        """Call this before each step. An episode gets its id then, so resets without steps cannot upset `one_in`."""
        starting = np.flatnonzero(self.is_live & (self._t == 0))
        if not len(starting):
            return
        numbers = self._recorder.count_episodes(len(starting)) + np.arange(len(starting))
        self._eps_id, self._is_kept = self._eps_id.copy(), self._is_kept.copy()
        self._eps_id[starting], self._is_kept[starting], is_rendered = self._recorder.fate_of(numbers)
        if self._camera is not None:
            rendered = starting[is_rendered].tolist()
            self._frames |= {index: FrameLog() for index in rendered}
            self._render(rendered, self._t)

    @contextlib.contextmanager
    def rendering_before_resets(self, env: Any) -> Iterator[None]:
        """Meanwhile, take the last frame of each rendered episode whose sub-env is reset within a step."""

        def render_and_reset(index: int, reset: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            self._render([index], self._t + 1)
            return reset(*args, **kwargs)

        with contextlib.ExitStack() as hooks:
            for index in self._frames:
                hook = functools.partial(render_and_reset, index, env.envs[index].reset)
                hooks.enter_context(replaced(env.envs[index], "reset", hook))
            yield

    def advance(self, outcome: dict[str, Any], attached: dict[str, Any], resets_at_once: bool) -> VectorStep:
        """Note a step, and give it with the columns that the episodes add.

        Args:
            outcome: The columns of the actions and of what followed them.
            resets_at_once: Whether the sub-envs that have ended show their next episodes already.
        """
        t, is_step = self._t, self.is_live
        columns = {
            "obs": self.obs,
            **{name: outcome[name] for name in ("new_obs", "actions", "rewards", "terminateds", "truncateds")},
            **{"infos": self.infos, "new_infos": outcome["new_infos"], "eps_id": self._eps_id, "t": t},
            **{RESET_SEED: self._seed, HAS_RESET_SEED: self._has_seed},
        }
        self.has_ended = has_ended = outcome["terminateds"] | outcome["truncateds"]
        self._t, self.is_live = t + 1, is_step & ~has_ended
        rendered = [index for index in self._frames if is_step[index]]
        self._render([index for index in rendered if not (resets_at_once and has_ended[index])], self._t)
        frames = {index: self._frames[index].take((t[index], t[index] + 1), has_ended[index]) for index in rendered}
        return VectorStep(columns, attached, is_step & self._is_kept, frames, self._recorder.iteration)

    def finish(self) -> None:
        """No step is held back."""

    def _render(self, indices: list[int], t: Array) -> None:
        if self._camera is not None:
            for index, frame in zip(indices, self._camera.frames(indices), strict=True):
                self._frames[index].add(int(t[index]), frame)


def parts_of_vector_steps(steps: list[VectorStep], spaces: Mapping[Id, AgentSpaces]) -> Iterator[Part]:
    """Parts with each sub-env's steps adjacent, which makes episodes quick to read and stores an image only once."""
    (policy_id,) = spaces
    for _, alike in itertools.groupby(steps, _attached_forms):
        yield Part(_columns(list(alike)), policy_id, DEFAULT_AGENT)


def _attached_forms(step: VectorStep) -> dict[Any, Any]:
    return {path: (leaf.shape, leaf.dtype.kind in "OU") for path, leaf in tree_leaves(step.attached)}


def _columns(steps: Sequence[VectorStep]) -> dict[str, Any]:
    count = len(steps[0].is_row)
    # Each row's place among all steps' rows, end to end.
    order = np.arange(len(steps) * count).reshape(-1, count).T[np.array([step.is_row for step in steps]).T]

    def joined(*leaves: Array) -> Any:
        return np.concatenate(leaves).take(order, axis=0)

    def joined_infos(of_steps: list[Any]) -> Any:
        if not any(of_steps):
            return [{}] * len(order)
        return joined(*(object_array(infos or [{}] * count) for infos in of_steps)).tolist()

    columns = {}
    for name in steps[0].columns:
        of_steps = [each.columns[name] for each in steps]
        columns[name] = joined_infos(of_steps) if name in INFO_COLUMNS else map_tree(joined, *of_steps)
        if name == "t":
            columns["env_t"] = columns["t"]
    columns |= {name: map_tree(joined, *(each.attached[name] for each in steps)) for name in sorted(steps[0].attached)}
    frames = {number * count + index: row for number, each in enumerate(steps) for index, row in each.frames.items()}
    rendered = np.flatnonzero(np.isin(order, list(frames))).tolist() if frames else []
    return columns | frame_columns(len(order), {row: frames[order[row]] for row in rendered})
