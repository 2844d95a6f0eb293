"""What a lane shows of its observations: images, and all other numbers and texts as components."""

import itertools
import math
from functools import partial
from typing import Any

import numpy as np
from gymnasium import spaces

from rlrecord.common.arrays import Array, ranges
from rlrecord.common.trees import tree_leaves
from rlrecord.dataset.described import Meaning, ReadColumns, lacks_rows
from rlrecord.dataset.observations import own_observations
from rlrecord.errors import QueryError
from rlrecord.format.leaves import HAS_NEW_OBS
from rlrecord.spaces import documents, structure
from rlrecord.viewer.images import Bounds, ImageForm, image_form, may_be_image
from rlrecord.viewer.steps import StepReader
from rlrecord.viewer.values import component_names, holds_numbers, leaf_name, numbers_or_texts

_MOST_COMPONENTS = 2048
#: An image with no more numbers than this, such as a board, has them among the components too.
_LARGEST_LISTED_IMAGE = 256
#: So has one that is drawn rounded and has a side of at most this, since it may be a stack of feature vectors.
_NARROW = 32
#: How much of a trajectory's observations is looked at to tell what its images are.
_SAMPLE_BYTES = 2**20


class LaneObservations:
    """The env's own observations if those are known, and otherwise the stored ones.

    Attributes:
        images: By each image's path in an observation, how it is drawn.
        components: The contract's description of each.
        has_last: Whether the observation after the last step is known.
        row_bytes: What reading the components of one step takes.
    """

    def __init__(self, steps: StepReader) -> None:
        self._steps, self._is_own = steps, True
        self.notes: list[str] = []
        self.images: dict[structure.LeafPath, ImageForm] = {}
        self.components: list[dict[str, Any]] = []
        #: By the path of each leaf that has components, how many.
        self._listed: dict[structure.LeafPath, int] = {}
        self.has_last, self.row_bytes = False, 0
        if not (steps.has("obs") or steps.has("env_obs")):
            self.notes.append("The steps have no observations.")
        elif first := self._first_rows():
            self._describe(first)

    def pixels(self, image: int, position: int) -> Array:
        path, form = list(self.images.items())[image]
        is_last = position == self._steps.length
        return form.pixels(self._read(np.array([position - is_last]), new=is_last)[path][0])

    def values(self, positions: Array, *, new: bool = False) -> list[Any]:
        """For each component, its value at each of these steps or, with `new`, after it."""
        if not self.components:
            return []
        leaves = self._read(positions, new=new)
        columns = (leaves[path].reshape(len(positions), -1).T[:n] for path, n in self._listed.items() if n)
        return list(map(numbers_or_texts, itertools.chain.from_iterable(columns)))

    def _read(self, positions: Array, *, new: bool = False) -> dict[structure.LeafPath, Array]:
        read_rows = partial(own_observations if self._is_own else _stored_observations, new=new)
        return dict(tree_leaves(self._steps.read(read_rows, positions, "observations")))

    def _first_rows(self) -> dict[structure.LeafPath, Array]:
        """A step of each kind. This settles whether the env's own observations are known."""
        try:
            return self._read(self._steps.samples)
        except QueryError as error:
            if not self._is_own:
                self.notes = [str(error)]
                return {}
            self.notes.append(f"These are the observations as they were stored. {error}")
            self._is_own = False
            return self._first_rows()

    def _describe(self, first: dict[structure.LeafPath, Array]) -> None:
        steps = self._steps
        row_bytes = sum(rows[:1].nbytes for rows in first.values())
        if pictures := [path for path, rows in first.items() if holds_numbers(rows) and may_be_image(rows.shape[1:])]:
            positions = _sample_positions(steps.length, max(3, _SAMPLE_BYTES // row_bytes))
            sample, bounds = self._read(positions), _bounds(steps.files[0], self._is_own)
            for path in pictures:
                if form := image_form(sample[path], bounds.get(path), len(positions) == steps.length):
                    self.images[path] = form
        for path, rows in sorted(first.items(), key=lambda leaf: leaf[0] in self.images):
            name, size, form = leaf_name(("obs", *path)), math.prod(rows.shape[1:]), self.images.get(path)
            if form and size > _LARGEST_LISTED_IMAGE and (form.is_exact or min(form.height, form.width) > _NARROW):
                continue
            if (count := min(size, _MOST_COMPONENTS - len(self.components))) < size:
                self.notes.append(f"Only {count:,} of the {size:,} components of {name} are listed.")
            kind, self._listed[path] = "number" if holds_numbers(rows) else "text", count
            names = itertools.islice(component_names(name, rows.shape[1:]), count)
            self.components += [{"name": name, "kind": kind, "is_drawn": form is not None} for name in names]
        self.row_bytes = row_bytes if self.components else 0
        transforms = steps.files[0].transforms
        if (frames := transforms.get("frame_stack") or 1) != 1:
            self.notes.append(f"The policy saw a stack of the last {frames} of these observations.")
        self.has_last = self._last_shapes() == _shapes(first)

    def _last_shapes(self) -> dict[structure.LeafPath, tuple[int, ...]] | None:
        """Those of the observation after the last step, if there is a real one."""
        # A conversion that derives `new_obs` marks the steps for which it had only a stand-in.
        is_real = self._steps.scalars(HAS_NEW_OBS)
        try:
            is_known = is_real is None or np.ma.filled(is_real, True)[-1]
            return _shapes(self._read(np.array([self._steps.length - 1]), new=True)) if is_known else None
        except QueryError:
            return None


def _stored_observations(file: Meaning, read_columns: ReadColumns, *, new: bool) -> Any:
    key = "new_obs" if new else "obs"
    if (rows := file.read(key, read_columns)) is None or lacks_rows(rows):
        raise QueryError(f"Some steps of {file.subject} have no {key!r}.")
    return rows


def _shapes(leaves: dict[structure.LeafPath, Array]) -> dict[structure.LeafPath, tuple[int, ...]]:
    return {path: rows.shape[1:] for path, rows in leaves.items()}


def _sample_positions(length: int, count: int) -> Array:
    """All, or else some from the start, the middle and the end, which takes reading only a few row groups."""
    if length <= count:
        return np.arange(length)
    each = count // 3
    return ranges(np.array([0, (length - each) // 2, length - each]), np.full(3, each))


def _bounds(file: Meaning, is_own: bool) -> dict[structure.LeafPath, Bounds]:
    """The finite bounds of each Box in the space of the observations. A filter's output has none that are known."""
    document = file.policy.get("env_observation_space") or file.policy.get("observation_space")
    if not is_own or document is None:
        return {}
    leaves = structure.leaves(documents.partial_space_from_json(document))
    boxes = {path: leaf for path, leaf in leaves if isinstance(leaf, spaces.Box) and leaf.low.size}
    bounds = {path: (float(box.low.min()), float(box.high.max())) for path, box in boxes.items()}
    # Envs write the largest float32 for no bound.
    return {path: pair for path, pair in bounds.items() if max(map(abs, pair)) < 2**31 - 1}
