"""Stitched trajectories as arrays, one at a time.

A first pass over the key columns indexes only the trajectories that no single chunk holds whole. The
second pass reads each chunk once, and keeps no rows but those of such trajectories, which wait in `Unfinished`.
"""

import contextlib
import itertools
import operator
from collections.abc import Callable, ItemsView, Iterator, KeysView, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np

from rlrecord.common.arguments import ColumnNames
from rlrecord.common.arrays import Array, ranges
from rlrecord.common.trees import map_tree, tree_leaves
from rlrecord.dataset.actions import given_actions
from rlrecord.dataset.described import Meaning, ReadColumns, describe_sources, join_values
from rlrecord.dataset.observations import own_observations
from rlrecord.dataset.renders import frames_of, has_renders
from rlrecord.dataset.scan import Scan
from rlrecord.dataset.tables import tables
from rlrecord.dataset.tables.frames import arrays_to_pandas
from rlrecord.dataset.tables.handing_out import hand_out_steps, with_tokens
from rlrecord.dataset.trajectories.fragments import NO_T, Cutter, Fragments, run_bounds
from rlrecord.dataset.trajectories.index import Trajectories, index_trajectories, kept_index, needs_unselected_rows
from rlrecord.dataset.trajectories.interleaving import Tally
from rlrecord.dataset.trajectories.unfinished import Files, Unfinished
from rlrecord.errors import QueryError
from rlrecord.format.batch import Id, Part
from rlrecord.format.columns import Column
from rlrecord.format.decode import nest
from rlrecord.format.layout import dotted
from rlrecord.storage.handouts import note_if_normalized

if TYPE_CHECKING:
    import pandas as pd

#: By policy as text, the names of the columns that are read, and how the written ones among them are stored.
_ColumnsByPolicy = Mapping[str, tuple[list[str], dict[str, Column]]]


class _NoSuchColumn(QueryError, KeyError):
    """Also a `KeyError`, as a dict would raise, but with its message shown without quotes."""

    __str__ = QueryError.__str__


@dataclass(frozen=True)
class ScanLink:
    """The scan that a trajectory or a joint episode was read from, and a trajectory's position in its summary."""

    scan: Scan
    position: int = 0

    def __reduce__(self) -> tuple[Any, ...]:
        """It is pickled as None, so that a few steps do not take all of a dataset's footers with them."""
        return type(None), ()


@dataclass(frozen=True, eq=False, repr=False)
class NamedArrays:
    """The base of `Trajectory` and `JointEpisode`, which give their `columns` as a dict does."""

    columns: dict[str, Any]
    _link: ClassVar[ScanLink | None] = None

    def __getitem__(self, name: str) -> Any:
        if name not in self.columns:
            raise _NoSuchColumn(f"There is no column {name!r}. The columns are: {', '.join(self.columns)}.")
        return self.columns[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.columns)

    def keys(self) -> KeysView[str]:
        """The names of the top-level columns.

        Returns:
            A view of the names, as a dict's `keys` is.

        Example:
            >>> list(next(rlrecord.open("runs/demo").episodes(["obs", "rewards"])).keys())
            ['obs', 'rewards']
        """
        return self.columns.keys()

    def items(self) -> ItemsView[str, Any]:
        """The top-level columns with their names.

        Returns:
            A view of `(name, value)` pairs. A value is an array, or for a nested column a dict or tuple of arrays.

        Example:
            >>> trajectory = next(rlrecord.open("runs/demo").episodes(["obs", "rewards"]))
            >>> {name: array.shape for name, array in trajectory.items()}
            {'obs': (3, 2), 'rewards': (3,)}
        """
        return self.columns.items()

    def _required_link(self) -> ScanLink:
        if self._link is None:
            raise QueryError(
                "Rendered frames are read from the dataset, and these steps were pickled or made by hand. Get them "
                "from episode(), episodes() or joint() in this process; a Dataset can be pickled."
            )
        return self._link


@dataclass(frozen=True, eq=False, repr=False)
class Trajectory(NamedArrays):
    """One agent's steps in one episode, as `Dataset.episodes` gives them.

    `trajectory["obs"]` is a column, and `len(trajectory)` counts steps.

    Attributes:
        columns: A nested dict of `[length, ...]` arrays, in the order of the steps.
        eps_id, agent_id: Its episode and its agent. Each is None if the data names none.
        policy_id: The policy that acted.
        phase: `"train"` or `"eval"`.
        iteration: The training iteration of its last step, or None.
        length: The number of its steps.
        terminated, truncated: How its last step ended the episode. Both are false if the episode goes on.
        complete: Whether it has every step from the first to one that ends the episode.

    Example:
        >>> trajectory = next(rlrecord.open("runs/demo").episodes(["obs", "actions"]))
        >>> trajectory
        <Trajectory 0 of agent 'player': 3 steps, terminated; obs, actions>
        >>> trajectory["actions"].tolist()
        [0, 1, 0]
    """

    eps_id: Id | None
    agent_id: Id | None
    policy_id: Id
    phase: str
    iteration: int | None
    length: int
    terminated: bool
    truncated: bool
    complete: bool
    # These are no fields, so that `dataclasses.astuple` has only the attributes above.
    _files: ClassVar[Files] = ()
    _stored: ClassVar[Mapping[str, Column]] = {}

    def __len__(self) -> int:
        return self.length

    def __repr__(self) -> str:
        agent = "" if self.agent_id is None else f" of agent {self.agent_id!r}"
        end = "terminated" if self.terminated else "truncated" if self.truncated else "not ended"
        state = end if self.complete else f"{end}, incomplete"
        return f"<Trajectory {self.eps_id!r}{agent}: {self.length} steps, {state}; {', '.join(self.columns)}>"

    def _repr_html_(self) -> str | None:
        """The viewer's player, in a notebook. It plays the steps as the dataset has them."""
        from rlrecord.viewer.sharing.notebook import player_html

        return None if self._link is None else player_html(self._link, repr(self))

    @property
    def run(self) -> str | None:
        """The run that it belongs to.

        Returns:
            The run's id, as in `Dataset.runs`. None for a trajectory that was not read from a dataset.

        Example:
            >>> next(rlrecord.open("runs/demo").episodes()).run
            'unnamed'
        """
        return self._files[0][0].run_id if self._files else None

    def to_pandas(self) -> "pd.DataFrame":
        """Its columns, named and typed as by `Dataset.to_pandas`, with one for each key that its infos have.

        Returns:
            A `pandas.DataFrame` with a row for each step.

        Example:
            >>> rlrecord.open("runs/demo").episode(1, ["t", "new_infos"]).to_pandas()
               t  new_infos.won
            0  0          False
            1  1          False
        """
        names = {tuple(column.path): name for name, column in self._stored.items() if column.nesting}
        arrays = {names.get(path, dotted(path)): array for path, array in tree_leaves(self.columns)}
        ids = {"policy_id": self.policy_id, "agent_id": self.agent_id}
        tokens = [hand_out_steps(file, arrays, steps) for file, steps in self._files]
        return with_tokens(arrays_to_pandas(arrays, self._stored, ids, self.length), tokens)

    def env_observations(self, *, new: bool = False) -> Any:
        """Each step's observation as the env gave it, as `Dataset.env_observations` has them.

        Args:
            new: Give the observation that followed each step's action.

        Returns:
            An array of `[length, ...]`, or for Dict and Tuple observations a dict or tuple of those.

        Raises:
            QueryError: The env's own were not stored, or `episodes` was not asked for their column.

        Example:
            >>> next(rlrecord.open("runs/demo").episodes()).env_observations().shape
            (3, 2)
        """
        return self._by_file("observations", partial(own_observations, new=new))

    def env_actions(self) -> Any:
        """Each step's action as the env got it, as `Dataset.env_actions` has them.

        Returns:
            An array of `[length, ...]`, or for Dict and Tuple actions a dict or tuple of those.

        Raises:
            QueryError: The files do not tell what the env got, or `episodes` was not asked for that column.

        Example:
            >>> next(rlrecord.open("runs/demo").episodes()).env_actions().tolist()
            [0, 1, 0]
        """
        return self._by_file("actions", given_actions)

    def rendered_frames(self) -> Sequence[Array]:
        """What the env showed, if `render_one_in` chose this episode. Each frame is read when it is asked for.

        Returns:
            A sequence of `uint8` arrays of `[height, width, 3]`: the frame that goes with each step's `obs`, and then
            the last one if the trajectory has ended. It is empty if the episode was not rendered.

        Example:
            >>> len(rlrecord.open("runs/demo").episode(0).rendered_frames())  # It was recorded without frames.
            0
        """
        link = self._required_link()
        return frames_of(link.scan, kept_index(link.scan), [link.position]) if has_renders(link.scan) else ()

    def _by_file(self, noun: str, read: Callable[[Meaning, ReadColumns], Any]) -> Any:
        """What `read` makes of the steps from each file, in the order of the steps."""
        if not self._files:
            raise QueryError(f"Only a trajectory from episodes() knows what was done to its {noun}.")
        by_path = dict(tree_leaves(self.columns))

        def read_columns(file: Meaning, steps: slice | Array, names: list[str]) -> dict[str, Array]:
            paths = {name: tuple(file.columns[name].path) for name in names}
            if absent := [path for path in paths.values() if path not in by_path]:
                raise QueryError(
                    f"The env's {noun} come from the column {absent[0][0]!r}, but this trajectory has only "
                    f"{', '.join(self.columns)}. Name that one too when you call episodes()."
                )
            return {name: by_path[path][steps] for name, path in paths.items()}

        values = [read(file, partial(read_columns, file, steps)) for file, steps in self._files]
        order = np.argsort(np.concatenate([np.arange(self.length)[steps] for _, steps in self._files]))
        return map_tree(operator.itemgetter(order), join_values(values, [self.policy_id] * len(values), noun))


class _TrajectoryRows(NamedTuple):
    """The rows of one trajectory in one chunk.

    Attributes:
        last_start: The row at which its last span here starts. It orders the trajectories that a chunk finishes.
        rows, positions: Its rows among the chunk's selected ones, and how many of its rows precede each.
        trajectory: Its number in its index.
        attributes: The fields of its `Trajectory` after `columns`.
    """

    last_start: int
    rows: slice | Array
    positions: Array
    trajectory: int
    attributes: tuple[Any, ...]


def episodes(scan: Scan, columns: ColumnNames) -> Iterator[Trajectory]:
    """Stream a scan's trajectories, each with the columns and shapes of its own policy.

    This is not a generator itself, so that a wrong column raises at the call and not at the first trajectory.
    """
    return _episodes(scan, columns_by_policy(scan, columns))


def make_trajectory(
    steps: dict[str, Any],
    attributes: tuple[Any, ...],
    files: Files,
    stored: Mapping[str, Column],
    text_id: bool,
    link: ScanLink,
) -> Trajectory:
    """`attributes` are from `attributes_of`, and `text_id` from `has_text_ids`."""
    eps_id, *others = attributes
    trajectory = Trajectory(steps, str(eps_id) if text_id and eps_id is not None else eps_id, *others)
    object.__setattr__(trajectory, "_files", files)
    object.__setattr__(trajectory, "_stored", stored)
    object.__setattr__(trajectory, "_link", link)
    if files and (file := files[0][0]).transforms.get("normalized_actions"):
        note_if_normalized(Part(steps, file.policy_id), file.policy)
    return trajectory


def has_text_ids(scan: Scan) -> bool:
    """Whether the files disagree on the type of `eps_id`, so that only text holds all."""
    id_columns = (source.footer.columns.get("eps_id") for source in scan.unlike_sources)
    return len({column.stored for column in id_columns if column}) > 1


def columns_by_policy(scan: Scan, columns: ColumnNames) -> _ColumnsByPolicy:
    names = scan.written_names if columns is None else scan.resolve(columns)
    by_policy = {}
    for policy_id in scan.policies:
        sources = [source for source in scan.unlike_sources if str(source.footer.policy_id) == str(policy_id)]
        of_policy = Scan([(source, group) for source in sources for group in range(len(source.footer.row_groups))])
        present = [name for name in names if name in of_policy.names]
        by_policy[str(policy_id)] = present, tables.common_columns(of_policy, present)
    return by_policy


def _episodes(scan: Scan, by_policy: _ColumnsByPolicy) -> Iterator[Trajectory]:
    links = map(partial(ScanLink, scan), itertools.count())
    scan = scan.without_empty_chunks()
    if not scan.chunks:
        return
    ids_are_text = has_text_ids(scan)
    descriptions = describe_sources(scan, scan.chunks)
    meanings = [descriptions[id(chunk.source)] for chunk in scan.chunks]
    index, index_whole = _indexes(scan)
    with contextlib.closing(Unfinished(index, meanings, _row_bytes(scan, by_policy))) as unfinished:
        for number, chunk in enumerate(scan.chunks):
            whole = [(meanings[number], slice(None))]
            names, columns = by_policy[str(chunk.policy_id)]
            arrays = tables.chunk_arrays(chunk, columns, names)
            is_nested = any(column.nesting for column in columns.values())
            masked = [name for name, array in arrays.items() if np.ma.isMaskedArray(array)]
            in_chunk, far = _trajectory_rows(index, number, unfinished.first_far(number))
            unfinished.shelve(number, arrays, *far)
            if index_whole is not None:
                local = index_whole(number)
                in_chunk += _trajectory_rows(local, number, len(local))[0]
            in_chunk.sort(key=operator.attrgetter("last_start"))
            for _, rows, positions, trajectory, attributes in in_chunk:
                *_, length, _terminated, _truncated, _complete = attributes
                # Copies, so that a trajectory that is kept does not keep its whole chunk.
                if isinstance(rows, slice):
                    steps = {name: array[rows].copy() for name, array in arrays.items()}
                else:
                    steps = {name: array.take(rows, 0) for name, array in arrays.items()}
                files: Files = whole
                if len(positions) < length:
                    if (finished := unfinished.add(trajectory, number, positions, steps)) is None:
                        continue
                    steps, files = finished
                elif masked:  # `concatenate` drops the mask of a column that none of these steps lacks.
                    steps |= {name: tables.concatenate([steps[name]]) for name in masked}
                steps = nest(steps, columns) if is_nested else steps
                yield make_trajectory(steps, attributes, files, columns, ids_are_text, next(links))
            del arrays


def _row_bytes(scan: Scan, by_policy: _ColumnsByPolicy) -> dict[str, int]:
    """By policy, about the most that a row of these columns takes."""
    sizes: dict[str, int] = {}
    for chunk in scan.chunks:
        policy = str(chunk.policy_id)
        columns = by_policy[policy][1].values()
        size = sum(column.row_bytes for column in columns)
        if any(column.holds_objects or column.is_ragged for column in columns):
            size += chunk.source.group_bytes(chunk.group) // chunk.footer.group_rows[chunk.group]
        sizes[policy] = max(sizes.get(policy, 0), size)
    return sizes


def _indexes(scan: Scan) -> tuple[Trajectories, Callable[[int], Trajectories] | None]:
    """An index with at least the trajectories that reach over several chunks. Every chunk must have rows.

    If it lacks the others, it comes with a function that indexes those in the chunk with a given number.
    """
    cutter, has_guesses = Cutter(), False

    def cut(number: int, *, whole: bool) -> Fragments:
        """A chunk's fragments of the trajectories that it holds whole, or else all its others."""
        nonlocal has_guesses
        fragments = cutter.cut(scan.chunks[number], number)
        local = Trajectories(scan.chunks, cutter, fragments)
        has_guesses = has_guesses or (not whole and bool(local.is_guessed.any()))
        is_whole = local.complete[local.trajectory] & (fragments.t != NO_T)
        # Steps that were written before the start of their trajectory may end an earlier episode with the same id.
        before_start = np.arange(len(fragments)) < local.first[local.trajectory]
        is_whole &= ~np.isin(local.trajectory, local.trajectory[before_start])
        return fragments.take(np.flatnonzero(is_whole == whole))

    if len(scan.chunks) > 1 and not needs_unselected_rows(scan):
        cuts, tally = [], Tally()
        for number in range(len(scan.chunks)):
            cuts.append(cut(number, whole=False))
            tally.add(cuts[-1])
            if tally.is_interleaved:  # Only the whole index joins fragments.
                break
        else:
            spanning = Trajectories(scan.chunks, cutter, Fragments.join(cuts))
            # Only the whole index checks guesses. And steps from a later `t` may continue a trajectory that looked
            # whole in its chunk, since n-step learning flags the last n steps.
            if not (has_guesses or spanning.is_guessed.any() or spanning.first_t.any()):
                return spanning, lambda number: Trajectories(scan.chunks, cutter, cut(number, whole=True))
    return index_trajectories(scan), None


def _trajectory_rows(index: Trajectories, chunk: int, first_far: int) -> tuple[list[_TrajectoryRows], list[Array]]:
    """Where each trajectory before `first_far` lies in a chunk; and the rows of the rest, as `shelve` takes them."""
    spans = index.spans(chunk)
    trajectory, position = index.trajectory[spans.fragment], index.position[spans.fragment] + spans.skipped
    order = np.lexsort((position, trajectory))
    starts, counts, trajectory = spans.start[order], spans.rows[order], trajectory[order]
    all_rows, positions = ranges(starts, counts), ranges(position[order], counts)
    near = int(np.searchsorted(trajectory, first_far))
    near_rows = int(counts[:near].sum())
    far = [all_rows[near_rows:], np.repeat(trajectory[near:], counts[near:]), positions[near_rows:]]
    span_bounds = run_bounds(trajectory[:near])
    numbers = trajectory[span_bounds[:-1]]
    bounds = itertools.pairwise(np.append(0, np.cumsum(counts))[span_bounds].tolist())
    last_starts = np.maximum.reduceat(starts[:near], span_bounds[:-1]).tolist()
    is_single = (np.diff(span_bounds) == 1).tolist()
    described = zip(bounds, last_starts, is_single, numbers.tolist(), attributes_of(index, numbers), strict=True)
    found = []
    for (first, stop), last_start, is_one_span, number, attributes in described:
        rows = slice(last_start, last_start + stop - first) if is_one_span else all_rows[first:stop]
        found.append(_TrajectoryRows(last_start, rows, positions[first:stop], number, attributes))
    return found, far


def attributes_of(index: Trajectories, numbers: Array) -> Iterator[tuple[Any, ...]]:
    """For each of these trajectories, the fields of its `Trajectory` after `columns`."""
    actors = [index.actors[code] for code in index.actor[numbers].tolist()]
    return zip(
        index.fragments.eps_id.take(index.first[numbers]).to_pylist(),
        (actor.agent_id for actor in actors),
        (actor.policy_id for actor in actors),
        (actor.phase for actor in actors),
        (None if iteration < 0 else iteration for iteration in index.iteration[numbers].tolist()),
        *(array[numbers].tolist() for array in (index.length, index.terminated, index.truncated, index.complete)),
        strict=True,
    )
