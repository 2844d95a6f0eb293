"""A dataset's steps in the order in which an env runner had them, so that its connectors can be run over them again.

A scene is the stretches that go through the connectors together: a single one, or, for connectors that look at
several agents at once, one of each agent of an episode.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from rlrecord.common.arrays import Array
from rlrecord.dataset.sampling.loader import Loader
from rlrecord.dataset.scan import Scan
from rlrecord.dataset.tables import tables
from rlrecord.dataset.trajectories.fragments import run_bounds
from rlrecord.dataset.trajectories.index import index_trajectories
from rlrecord.errors import ConfigError
from rlrecord.format.batch import Id
from rlrecord.format.decode import nest
from rlrecord.replaying import checks
from rlrecord.replaying.steps import BatchColumns, row_bounds, row_count, rows_at
from rlrecord.spaces.forms import Converter

#: The scene of a stretch that cannot be used.
NO_SCENE = -1
#: About how many bytes of steps, and at most how many steps, are decoded at a time.
_GROUP_BYTES, _GROUP_ROWS = 32 * 2**20, 2**16


class Stretch(NamedTuple):
    """One agent's consecutive steps.

    Attributes:
        agent: The config's name for the agent. None in a single-agent config.
        t: The `t` of its first step.
        offset: How many of the env's steps its scene has before that.
        number: Its index in its `StretchReader`.
    """

    module_id: Id
    agent: Id | None
    columns: BatchColumns
    t: int = 0
    offset: int = 0
    number: int = 0

    @property
    def rows(self) -> int:
        return row_count(self.columns["obs"])

    def part(self, start: int, stop: int) -> "Stretch":
        return self._replace(columns=rows_at(self.columns, slice(start, stop)), t=self.t + start)


Scene = list[Stretch]


class StretchReader:
    """Reads any of one module's stretches, converted. It is picklable. Its arrays have an element for each stretch.

    Args:
        agents: The config's agents that use the module. The first stands in for a recorded one that is not among them.

    Attributes:
        agent: An index into `agents`.
        t, start: The `t` of its first step, and that step's number among the scan's rows.
        begins_episode: Whether its agent had no step before it.
    """

    def __init__(
        self, module_id: Id, scan: Scan, converter: Converter, keys: Sequence[str], agents: Sequence[Id | None]
    ) -> None:
        self.module_id, self.scan, self.converter, self.agents = module_id, scan, converter, list(agents)
        self.index = index = index_trajectories(scan)
        self.read_columns(keys)
        stretches, fragments = index.stretches, index.fragments
        self.rows = stretches.rows
        self.t = fragments.t[stretches.last] + fragments.rows[stretches.last] - self.rows
        self.start = index.scan_rows(stretches.trajectory, stretches.position, np.ones_like(self.rows))
        self.begins_episode = (self.t == 0) & ~fragments.began_earlier[index.first[stretches.trajectory]]
        names = list(map(str, agents))
        of_actor = [names.index(str(actor.agent_id)) if str(actor.agent_id) in names else 0 for actor in index.actors]
        self.agent = np.array(of_actor)[index.actor[stretches.trajectory]]

    def __len__(self) -> int:
        return len(self.rows)

    def read_columns(self, keys: Sequence[str]) -> None:
        """Choose the top-level columns to read. One that some steps lack is left out."""
        self.keys = [key for key in dict.fromkeys(keys) if not checks.steps_without(self.scan, key)]
        self._loader = Loader(self.scan, self.scan.resolve(self.keys), None)

    @property
    def row_bytes(self) -> int:
        return self._loader.probe.row_bytes

    def scan_rows(self, numbers: Array, most_rows: int | None = None) -> tuple[Array, Array]:
        """The scan's rows of these stretches, end to end, and how many each has."""
        stretches, lengths = self.index.stretches, self.rows[numbers].clip(max=most_rows or self.scan.rows)
        return self.index.scan_rows(stretches.trajectory[numbers], stretches.position[numbers], lengths), lengths

    def read(self, numbers: Array, most_rows: int | None = None) -> list[Stretch]:
        """These stretches, or only the first `most_rows` steps of each."""
        if not len(numbers):
            return []
        rows, lengths = self.scan_rows(numbers, most_rows)
        places, loaded = zip(*self._loader.read(rows), strict=True)
        order = np.argsort(np.concatenate(places))
        flat = {name: tables.concatenate([arrays[name] for arrays in loaded])[order] for name in loaded[0]}
        columns = self.converter(nest(flat, self._loader.columns))
        return [
            Stretch(self.module_id, self.agents[self.agent[n]], rows_at(columns, slice(*bounds)), int(self.t[n]), 0, n)
            for n, bounds in zip(numbers.tolist(), row_bounds(lengths), strict=True)
        ]

    def examples(self, count: int, most_rows: int) -> list[Stretch]:
        """The beginnings of a few stretches from the start of the scan, if possible ones that begin an episode."""
        return self.read(np.lexsort((self.start, ~self.begins_episode))[:count], most_rows)


class Scenes:
    """Which stretches make each scene. It is picklable.

    Attributes:
        scene, offset: By module, each stretch's scene or `NO_SCENE`, and its `Stretch.offset`.
        begins_episode: For each scene, whether none of its agents had a step before it.
    """

    def __init__(
        self, readers: Mapping[Id, StretchReader], scene: Mapping[Id, Array], offset: Mapping[Id, Array]
    ) -> None:
        self.readers, self.scene, self.offset = dict(readers), scene, offset
        count = max(int(numbers.max()) for numbers in scene.values()) + 1
        self.begins_episode, self.rows = np.ones(count, bool), np.zeros(count, np.int64)
        for module_id, reader in readers.items():
            is_used = scene[module_id] != NO_SCENE
            self.begins_episode[scene[module_id][is_used & ~reader.begins_episode]] = False
            np.add.at(self.rows, scene[module_id][is_used], reader.rows[is_used])

    @classmethod
    def apart(cls, readers: Mapping[Id, StretchReader]) -> "Scenes":
        """Each stretch as a scene of its own. Neighbouring scenes begin in the same row groups."""
        scene, first = {}, 0
        for module_id, reader in readers.items():
            scene[module_id] = first + np.argsort(np.argsort(reader.start))
            first += len(reader)
        return cls(readers, scene, {module_id: np.zeros_like(numbers) for module_id, numbers in scene.items()})

    @classmethod
    def together(cls, readers: Mapping[Id, StretchReader], scan: Scan, needed_by: str) -> "Scenes":
        """Each episode as a scene, unless `scan`, which the readers divide, lacks steps of some of its agents."""
        by_episode: dict[Any, list[_Span]] = {}
        for reader in readers.values():
            checks.check_columns(reader.scan, dict.fromkeys(("eps_id", "t", "env_t", "new_obs"), needed_by))
            episodes = reader.index.episode_keys()
            for span in _spans(reader, needed_by):
                by_episode.setdefault(episodes[reader.index.stretches.trajectory[span.number]], []).append(span)
        agents = Counter(index_trajectories(Scan(scan.groups)).episode_keys())
        whole = [spans for episode, spans in by_episode.items() if _is_whole(spans, agents[episode])]
        scene = {module_id: np.full(len(reader), NO_SCENE) for module_id, reader in readers.items()}
        offset = {module_id: np.zeros(len(reader), np.int64) for module_id, reader in readers.items()}
        for number, spans in enumerate(whole):
            for span in spans:
                scene[span.module_id][span.number] = number
                offset[span.module_id][span.number] = span.start - min(other.start for other in spans)
        return cls(readers, scene, offset)

    def __len__(self) -> int:
        return len(self.rows)

    def read(self, numbers: Array, most_rows: int | None = None) -> Iterator[Scene]:
        """These scenes, in rising order and a few megabytes at a time, or only `most_rows` steps of each stretch."""
        numbers = np.unique(numbers)
        row_bytes = max(reader.row_bytes for reader in self.readers.values())
        group = np.cumsum(self.rows[numbers]) // min(_GROUP_ROWS, _GROUP_BYTES // row_bytes + 1)
        for chosen in np.split(numbers, run_bounds(group)[1:-1]):
            scenes: dict[int, Scene] = {number: [] for number in chosen.tolist()}
            for module_id, reader in self.readers.items():
                scene, offset = self.scene[module_id], self.offset[module_id]
                for stretch in reader.read(np.flatnonzero(np.isin(scene, chosen)), most_rows):
                    scenes[scene[stretch.number]].append(stretch._replace(offset=int(offset[stretch.number])))
            yield from scenes.values()


class _Span(NamedTuple):
    """A stretch on its env's clock: it acts at each `env_t` from `start` until before `stop`."""

    module_id: Id
    number: int
    agent: Id | None
    start: int
    stop: int
    begins_episode: bool
    ends_episode: bool


def _spans(reader: StretchReader, needed_by: str) -> Iterator[_Span]:
    env_t = tables.to_arrays(reader.scan, ["env_t"])["env_t"]
    stretches, fragments = reader.index.stretches, reader.index.fragments
    last_rows = reader.index.scan_rows(stretches.trajectory, stretches.position + reader.rows - 1, reader.rows * 0 + 1)
    start, stop = env_t[reader.start], env_t[last_rows] + 1
    if (stop - start != reader.rows).any():
        raise ConfigError(
            f"Expected agents that act at every step of the env, which {needed_by} needs, but those of "
            f"{checks.subject_of(reader.scan)} take turns, and what they were paid in between was not recorded. "
            "Do the connector's work in a wrapper of the env, and record that env."
        )
    columns = (reader.agent, start, stop, reader.begins_episode, fragments.ended[stretches.last])
    for number, (agent, *rest) in enumerate(zip(*(column.tolist() for column in columns), strict=True)):
        yield _Span(reader.module_id, number, reader.agents[agent], *rest)


def _is_whole(spans: list[_Span], agents: int) -> bool:
    """Whether these are one stretch of each of an episode's agents, and none lacks a step that the others have."""
    start, stop = min(span.start for span in spans), max(span.stop for span in spans)
    return len(spans) == len({span.agent for span in spans}) == agents and all(
        (span.begins_episode or span.start == start) and (span.ends_episode or span.stop == stop) for span in spans
    )
