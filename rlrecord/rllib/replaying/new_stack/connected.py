"""A learner's scratch copy of a dataset, which holds what the env-to-module connectors make of its steps.

The connectors go step by step, which is slow, so they run once. The copy is then sampled like any other dataset. Its
`obs` and `new_obs` are dicts: `MODULE` has the module's input columns, and `EPISODE`, where learner connectors follow,
the observations for those.
"""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import tree
from gymnasium import spaces

from rlrecord.common.arrays import Array
from rlrecord.dataset.scan import Scan
from rlrecord.format.batch import Id
from rlrecord.replaying.scenes import NO_SCENE, Scene, Scenes, Stretch
from rlrecord.replaying.steps import BatchColumns, ReaderShard, rows_at
from rlrecord.rllib.replaying.new_stack.rerun import Rerun, Seen
from rlrecord.spaces.flattening import NEW_STACK_OBSERVATIONS, flatten
from rlrecord.spaces.forms import Clip, Converter
from rlrecord.storage.writer import Writer

MODULE, EPISODE = "module", "episode"
#: Which observations learner connectors get: the env's, those flattened, or what the env-to-module connectors left.
EpisodeForm = Literal["env", "flat", "left"]

_BATCH_BYTES = 4 * 2**20
#: With fewer scenes than this for each learner, shards of whole scenes would be too unequal.
_LEAST_SCENES = 16


@dataclass(frozen=True)
class ConnectedSteps:
    """All that it takes to write the copy. It is picklable.

    Attributes:
        skipped: For each module to train, how many of the first steps of each of its stretches are left out.
        memory: For how many steps the connectors remember the past.
        forms: The modules that have learner connectors, with what those get.
    """

    rerun: Rerun
    scenes: Scenes
    skipped: Mapping[Id, Array]
    memory: float
    forms: Mapping[Id, EpisodeForm]

    def write(self, folder: str, shard: ReaderShard) -> tuple[Scan, ReaderShard]:
        """Write a learner's copy. Returns it, and which shard of it is the learner's."""
        numbers, shard = self._scenes_of(shard)
        return self._write(folder, numbers), shard

    def write_sample(self, folder: str, steps: float) -> Scan:
        """Write a copy of the same random scenes each time: for each module, as many as fit in `steps`, or one."""
        rng, chosen = np.random.default_rng(0), []
        for of_module in self._useful_scenes():
            numbers = rng.permutation(np.unique(of_module))
            chosen.append(numbers[: max(1, int((np.cumsum(self.scenes.rows[numbers]) <= steps).sum()))])
        return self._write(folder, np.concatenate(chosen))

    def _write(self, folder: str, numbers: Array) -> Scan:
        held: dict[Id, list[BatchColumns]] = {module_id: [] for module_id in self.skipped}
        with Writer(
            folder, strict=True, max_pending_bytes=8 * _BATCH_BYTES, max_file_bytes=16 * _BATCH_BYTES
        ) as writer:
            size = 0
            for module_id, columns in itertools.chain.from_iterable(map(self._copied, self.scenes.read(numbers))):
                held[module_id].append(columns)
                size += sum(rows.nbytes for rows in tree.flatten(columns))
                if size >= _BATCH_BYTES:
                    _write_held(writer, held)
                    size = 0
            _write_held(writer, held)
        return Scan.open(folder)

    def _useful_scenes(self) -> list[Array]:
        """For each module to train, the scene of each of its stretches that is not left out."""
        return [
            self.scenes.scene[module_id][skipped < self.scenes.readers[module_id].rows]
            for module_id, skipped in self.skipped.items()
        ]

    def _scenes_of(self, shard: ReaderShard) -> tuple[Array, ReaderShard]:
        """The scenes that a learner copies: a random share with about as many steps as the others', or else all."""
        useful = self._useful_scenes()
        rank, learners, rng = np.full(len(self.scenes), -1), shard.world_size, np.random.default_rng(0)
        for of_module in useful:
            numbers = rng.permutation(np.unique(of_module[rank[of_module] < 0]))
            rows = self.scenes.rows[numbers]
            rank[numbers] = (np.cumsum(rows) - rows / 2) * learners // max(rows.sum(), 1)
        if all(len(ones) >= _LEAST_SCENES * learners and len(set(rank[ones])) == learners for ones in useful):
            return np.flatnonzero(rank == shard.rank), shard._replace(rank=0, world_size=1)
        return np.flatnonzero(rank >= 0), shard

    def converter(self, module_id: Id, clip: Clip | None) -> Converter:
        """For the copy, whose actions have the learner's units already, and whose observations stay as they are."""
        converter = self.scenes.readers[module_id].converter
        form = replace(converter.wanted, observation_space=spaces.Space(), flat_observations=None)
        return replace(converter, stored=form, wanted=form, clip=clip)

    def _copied(self, scene: Scene) -> Iterator[tuple[Id, BatchColumns]]:
        """The copy's rows for each of a scene's stretches."""
        parts = [scene] if self.memory or len(scene) > 1 else [[part] for part in continuous_parts(scene[0])]
        for stretch, seen in (pair for part in parts for pair in zip(part, self.rerun(part), strict=True)):
            if stretch.module_id in self.skipped:
                skipped = self.skipped[stretch.module_id][stretch.number]
                if skipped < stretch.rows:
                    yield stretch.module_id, rows_at(self._columns(stretch, seen), slice(skipped, None))

    def _columns(self, stretch: Stretch, seen: Seen) -> BatchColumns:
        made, rows = {MODULE: seen.inputs}, stretch.rows
        columns = {key: value for key, value in stretch.columns.items() if not key.endswith("infos")}
        columns |= {key: rows_at(made, at) for key, at in _observation_rows(stretch).items()}
        if form := self.forms.get(stretch.module_id):
            for key, value in in_form(form, stretch, seen, self.rerun).items():
                columns[key][EPISODE] = value
        return columns | {"eps_id": np.full(rows, stretch.number), "t": stretch.t + np.arange(rows)}


def skipped_steps(scenes: Scenes, module_id: Id, memory: float) -> Array:
    """For each of a module's stretches, how many of its first steps have inputs that depend on missing steps."""
    scene, rows = scenes.scene[module_id], scenes.readers[module_id].rows
    unknown = np.where(np.append(scenes.begins_episode, False)[scene], 0, memory - scenes.offset[module_id])
    return np.where(scene == NO_SCENE, rows, unknown.clip(0, rows)).astype(np.int64)


def in_form(form: EpisodeForm, stretch: Stretch, seen: Seen, rerun: Rerun) -> BatchColumns:
    """A stretch's `obs`, and its `new_obs` if it has them, for learner connectors."""
    if form == "left":
        left = seen.left
        return {key: rows_at(left, at) for key, at in _observation_rows(stretch).items()}
    given = {key: stretch.columns[key] for key in _observation_rows(stretch)}
    space = rerun.spaces_of(stretch.agent).observation_space
    return (
        given if form == "env" else {key: flatten(rows, space, NEW_STACK_OBSERVATIONS) for key, rows in given.items()}
    )


def _observation_rows(stretch: Stretch) -> dict[str, slice]:
    """Which of the rows of a `Seen` belong to `obs`, and to `new_obs` if the stretch has that."""
    rows = {"obs": slice(stretch.rows), "new_obs": slice(1, None)}
    return {key: at for key, at in rows.items() if key in stretch.columns}


def continuous_parts(stretch: Stretch) -> list[Stretch]:
    """A stretch, cut wherever `new_obs` is not the next `obs`, as among transitions that were stored in no order."""
    if "new_obs" not in stretch.columns:
        return [stretch]
    jumps = np.zeros(stretch.rows - 1, bool)
    for obs, new_obs in zip(*(tree.flatten(stretch.columns[key]) for key in ("obs", "new_obs")), strict=True):
        jumps |= (obs[1:] != new_obs[:-1]).any(axis=tuple(range(1, obs.ndim)))
    return list(itertools.starmap(stretch.part, itertools.pairwise([0, *np.flatnonzero(jumps) + 1, stretch.rows])))


def _write_held(writer: Any, held: dict[Id, list[BatchColumns]]) -> None:
    """Write each module's rows as one batch."""
    for module_id, stretches in held.items():
        if stretches:
            writer.write(tree.map_structure(lambda *rows: np.concatenate(rows), *stretches), policy_id=module_id)
            stretches.clear()
