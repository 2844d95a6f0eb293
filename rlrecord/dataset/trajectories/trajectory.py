"""`Trajectory`: one agent's steps in one episode, as users get them."""

import operator
from collections.abc import Callable, ItemsView, Iterator, KeysView, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from rlrecord.common.arrays import Array
from rlrecord.common.trees import map_tree, tree_leaves
from rlrecord.dataset.actions import given_actions
from rlrecord.dataset.described import Meaning, ReadColumns, join_values
from rlrecord.dataset.observations import own_observations
from rlrecord.dataset.renders import frames_of, has_renders
from rlrecord.dataset.scan import Scan
from rlrecord.dataset.tables.frames import arrays_to_pandas
from rlrecord.dataset.tables.handing_out import hand_out_steps, with_tokens
from rlrecord.dataset.trajectories.index import kept_index
from rlrecord.dataset.trajectories.unfinished import Files
from rlrecord.errors import QueryError
from rlrecord.format.batch import Id
from rlrecord.format.columns import Column
from rlrecord.format.layout import dotted

if TYPE_CHECKING:
    import pandas as pd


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
    return trajectory
