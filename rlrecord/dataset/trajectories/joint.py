"""One multi-agent episode as arrays of steps by agents."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from rlrecord.common.arguments import ColumnNames
from rlrecord.common.arrays import Array
from rlrecord.dataset.dataset_ids import dataset_id, dataset_name
from rlrecord.dataset.renders import frames_of
from rlrecord.dataset.scan import Scan
from rlrecord.dataset.tables import tables
from rlrecord.dataset.tables.frames import as_cells
from rlrecord.dataset.trajectories import unfiltered
from rlrecord.dataset.trajectories.fragments import Actor
from rlrecord.dataset.trajectories.index import Trajectories, index_trajectories, narrow_index, stitch_scan
from rlrecord.dataset.trajectories.stitching import episode_codes
from rlrecord.dataset.trajectories.trajectory import NamedArrays, ScanLink
from rlrecord.dataset.trajectories.windows import spread
from rlrecord.dataset.value_filters import by_eps_id
from rlrecord.errors import QueryError
from rlrecord.format.batch import Id
from rlrecord.format.decode import nest

#: The columns that may have the env's number of each step, the better first.
CLOCK_COLUMNS = ("env_t", "source_t")
#: Steps at which nobody acted are kept, with a false mask, unless there are more than this many.
_MOST_IDLE_STEPS = 10**6


@dataclass(frozen=True, eq=False, repr=False)
class JointEpisode(NamedArrays):
    """One episode with all of its agents side by side, as `Dataset.joint` gives it.

    `episode["obs"]` is a column, and `len(episode)` counts the env's steps.

    Attributes:
        columns: A nested dict of `[steps, agents, ...]` arrays, with zeros or None where `mask` is false. A column
            whose shape differs between agents is `[steps, agents]`, and holds each one's array.
        eps_id: The episode's id.
        agents: The agents' ids, in the order in which they first acted.
        steps: `[steps]`, the env's number of each step.
        mask: `[steps, agents]`, true where the agent acted.

    Example:
        >>> episode = rlrecord.open("runs/demo").joint(0)
        >>> episode.agents, episode.steps.tolist(), episode["obs"].shape
        (['player'], [0, 1, 2], (3, 1, 2))
    """

    eps_id: Id
    agents: list[Id | None]
    steps: Array
    mask: Array

    def __len__(self) -> int:
        return len(self.steps)

    def __repr__(self) -> str:
        return f"<JointEpisode {self.eps_id!r}: {len(self)} steps of agents {self.agents}; {', '.join(self.columns)}>"

    def rendered_frames(self) -> Sequence[Array]:
        """What the env showed, if `render_one_in` chose this episode. Each frame is read when it is asked for.

        Returns:
            A sequence of `uint8` arrays of `[height, width, 3]`: a frame for each of `steps`, and then the last one if
            the episode has ended. A step at which nobody acted repeats the frame before. It is empty if the episode
            was not rendered.

        Example:
            >>> len(rlrecord.open("runs/demo").joint(0).rendered_frames())  # It was recorded without frames.
            0
        """
        whole = self._required_link().scan
        index = index_trajectories(by_eps_id(whole, [self.eps_id]).without_empty_chunks())
        frames = frames_of(whole, index, range(len(index)))
        return frames.repeated(np.diff(np.flatnonzero(self.mask.any(axis=1)), append=len(self)))


def joint(whole: Scan, eps_id: Id, columns: ColumnNames) -> JointEpisode:
    """Read one episode of a scan, for `Dataset.joint`."""
    names = whole.written_names if columns is None else whole.resolve(columns)
    scan = by_eps_id(whole, [eps_id]).without_empty_chunks()
    index = index_trajectories(scan)
    if not len(index):
        raise QueryError(f"The dataset has no episode {eps_id!r}. summary() lists those that it has.")
    _require_one_episode(whole, scan, index, eps_id)
    # Only the files that hold the episode have a say in its columns and their shapes.
    scan = Scan([(chunk.source, chunk.group) for chunk in scan.filled_chunks], scan.selection, scan.name)
    names = [name for name in names if name in scan.names]
    step = _env_steps(scan, index)
    agents, agent = _agents(index, step)
    steps = np.unique(step)
    if steps[-1] - steps[0] < len(steps) + _MOST_IDLE_STEPS:
        steps = np.arange(steps[0], steps[-1] + 1)
    places = np.searchsorted(steps, step), agent
    mask = np.zeros((len(steps), len(agents)), bool)
    mask[places] = True
    if mask.sum() < len(step):
        raise _reused(eps_id)
    arrays = {name: spread(_read(scan, name), places, mask.shape) for name in names}
    described = {column.name: column for column in scan.written_columns}
    episode = JointEpisode(nest(arrays, described), index.eps_id[0].as_py(), agents, steps, mask)
    object.__setattr__(episode, "_link", ScanLink(whole))
    return episode


def _require_one_episode(whole: Scan, scan: Scan, index: Trajectories, eps_id: Id) -> None:
    """Raise unless the rows of `scan`, which are those of `whole` with this id, are of one episode."""
    actors = [index.actors[code] for code in index.actor.tolist()]
    runners = index.fragments.writer[index.fragments.stays_with_writer]
    datasets = {dataset_id(chunk.footer): dataset_name(chunk.source) for chunk in scan.filled_chunks}
    for plural, values, remedy in (
        ("runs", [actor.run_id for actor in actors], "filter(run=...)"),
        ("datasets", list(datasets.values()), "filter(trajectories=...)"),
        ("phases", [actor.phase for actor in actors], "filter(phase=...)"),
        ("env runners", [index.writers[code] for code in np.unique(runners)], "filter(where={'writer_id': ...})"),
    ):
        if len(distinct := list(dict.fromkeys(values))) > 1:
            raise QueryError(
                f"Several episodes have the id {eps_id!r}, in the {plural} {', '.join(map(repr, distinct))}. "
                f"Choose one first, with {remedy}."
            )
    # An agent may change its policy within an episode, but it does not end twice, or act after its end.
    ended = set()
    for number in np.argsort(index.first_t, kind="stable").tolist():
        agent = agent_of(actors[number])
        if agent is not None and agent in ended:
            raise _reused(eps_id)
        if index.ended[number]:
            ended.add(agent)
    if len(set(actors)) < len(actors) or (len(actors) > 1 and _mixes_uses_of_the_id(whole, scan)):
        raise _reused(eps_id)


def _mixes_uses_of_the_id(whole: Scan, scan: Scan) -> bool:
    """Whether a filter has left, say, one agent's first trajectory under the id beside another's second."""
    if not unfiltered.may_cut(whole) or unfiltered.ids_are_unique(scan):
        return False
    index = stitch_scan(unfiltered.everything(scan))
    selected = np.unique(np.asarray(narrow_index(index, scan).labels))
    episode, began = episode_codes(index.fragments)[index.first], index.fragments.written_at[index.first]
    # An agent keeps its seat when it changes its policy.
    seats = [
        (actor.dataset_id, actor.run_id, actor.phase, actor.policy_id if agent_of(actor) is None else agent_of(actor))
        for actor in index.actors
    ]
    seat = np.array([seats.index(each) for each in seats])[index.actor]
    runner = np.where(index.fragments.stays_with_writer, index.fragments.writer, -1)[index.first]
    uses = set()
    for number in selected.tolist():
        alike = np.flatnonzero((episode == episode[number]) & (seat == seat[number]) & (runner == runner[number]))
        in_order = alike[np.lexsort((index.first_row[alike], began[alike]))].tolist()
        uses.add(np.count_nonzero(index.first_t[in_order[1 : in_order.index(number) + 1]] == 0))
    return len(uses) > 1


def agent_of(actor: Actor) -> Id | None:
    return actor.agent_index if actor.agent_id is None else actor.agent_id


def _reused(eps_id: Id) -> QueryError:
    return QueryError(
        f"Several episodes have the id {eps_id!r}, or an agent has a step twice. Filter to one first, as in "
        "filter(iteration=...) or filter(where={'writer_id': ...}); summary() has each trajectory's iteration and "
        "writer. To avoid this, write an eps_id of its own for each episode."
    )


def _env_steps(scan: Scan, index: Trajectories) -> Array:
    """Each row's `env_t`, or else the `t` that it had before conversion, or else its `t`."""
    t = np.concatenate([index.spans(number).counting_from(index.fragments.t) for number in _chunk_numbers(index)])
    name = next((name for name in CLOCK_COLUMNS if name in scan.names), None)
    if name is None:
        return t
    env_t = tables.to_arrays(scan, [name])[name].reshape(len(t))
    return np.where(np.ma.getmaskarray(env_t), t, np.ma.getdata(env_t)).astype(np.int64)


def _agents(index: Trajectories, step: Array) -> tuple[list[Id | None], Array]:
    """The agents, and each row's index among them. One that changes its policy stays one agent."""
    ids = list(map(agent_of, index.actors))
    present = [index.actors[code] for code in np.unique(index.actor).tolist()]
    if all(agent_of(actor) is None for actor in present) and len({actor.policy_id for actor in present}) > 1:
        ids = [actor.policy_id for actor in index.actors]
    actor = np.concatenate([index.for_rows(number, index.fragments.actor) for number in _chunk_numbers(index)])
    arrival = {code: step[actor == code].min() for code in np.unique(actor).tolist()}
    order = sorted(arrival, key=lambda code: (arrival[code], *agent_order(ids[code])))
    agents = list(dict.fromkeys(ids[code] for code in order))
    return agents, np.array([agents.index(agent) if agent in agents else -1 for agent in ids])[actor]


def _chunk_numbers(index: Trajectories) -> list[int]:
    return [number for number, chunk in enumerate(index.chunks) if chunk.rows]


def agent_order(agent: Id | None) -> tuple[bool, Id]:
    """Orders agents that arrive together: numbered ones first, then by id."""
    return not isinstance(agent, int), "" if agent is None else agent


def _read(scan: Scan, name: str) -> Array:
    """A column's rows in one array, or as an object for each row if no one type fits all the agents."""
    try:
        return tables.to_arrays(scan, [name])[name]
    except QueryError:
        by_chunk = [chunk.numpy([name]).get(name, np.full(chunk.rows, None)) for chunk in scan.chunks]
        return np.concatenate(list(map(as_cells, by_chunk)))
