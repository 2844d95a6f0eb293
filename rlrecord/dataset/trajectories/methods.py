"""The methods of `Dataset` that give trajectories. Each imports its own modules, as those there do."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from rlrecord.common.arguments import ColumnNames
from rlrecord.format.batch import Id

if TYPE_CHECKING:
    import pandas as pd

    from rlrecord.dataset.dataset import Dataset
    from rlrecord.dataset.trajectories.joint import JointEpisode
    from rlrecord.dataset.trajectories.trajectory import Trajectory


def summary(self: "Dataset", *, gamma: float | None = None, info_keys: ColumnNames = None) -> "pd.DataFrame":
    """Each trajectory's length, its return, how it ended and its final info.

    Args:
        gamma: Add the column `discounted_return`, with this discount.
        info_keys: Only these keys of the final info, such as `outcome.score`, however few trajectories have them.

    Returns:
        A `pandas.DataFrame` with a row for each trajectory. docs/querying.md lists its columns.

    Example:
        >>> rlrecord.open("runs/demo").summary()[["eps_id", "length", "return", "final_info.won"]]
           eps_id  length  return  final_info.won
        0       0       3     3.0            True
        1       1       2     2.0           False
    """
    from rlrecord.dataset.trajectories import summary

    return summary.summarize(self._scan, gamma, info_keys)


def episodes(self: "Dataset", columns: ColumnNames = None) -> "Iterator[Trajectory]":
    """Stream the trajectories, one for each episode and agent. By default they have no context columns.

    Returns:
        An iterator of `Trajectory`, in the order of `summary`.

    Example:
        >>> [trajectory["obs"].shape for trajectory in rlrecord.open("runs/demo").episodes()]
        [(3, 2), (2, 2)]
    """
    from rlrecord.dataset.trajectories import episodes

    return episodes.episodes(self._scan, self._checked(columns))


def episode(self: "Dataset", position: int, columns: ColumnNames = None) -> "Trajectory":
    """Read the trajectory at a position in `summary`, from only the row groups that hold its steps.

    Args:
        position: From 0, or negative to count from the end. It is not an `eps_id`.

    Returns:
        The `Trajectory` that `episodes` gives there.

    Example:
        >>> rlrecord.open("runs/demo").episode(-1, "obs")
        <Trajectory 1 of agent 'player': 2 steps, terminated; obs>
    """
    from rlrecord.dataset.trajectories.one_episode import read_episode

    return read_episode(self._scan, position, self._checked(columns))


def joint(self: "Dataset", eps_id: Id, columns: ColumnNames = None) -> "JointEpisode":
    """Read one episode with all of its agents side by side. By default it has no context columns.

    Returns:
        A `JointEpisode`: arrays of `[steps, agents, ...]`, and a mask of who acted.

    Example:
        >>> rlrecord.open("runs/demo").joint(eps_id=1).mask.tolist()
        [[True], [True]]
    """
    from rlrecord.dataset.trajectories import joint

    return joint.joint(self._scan, eps_id, columns)


def windows(self: "Dataset", length: int, *, stride: int | None = None, columns: ColumnNames = None) -> dict[str, Any]:
    """Cut the trajectories into windows of `length` steps. None crosses an episode, an agent or a gap in `t`.

    Args:
        stride: The steps from one window's start to the next; by default `length`.
        columns: By default, all that was written for each step except infos.

    Returns:
        A nested dict of `[windows, length, ...]` arrays, and under `mask` a `[windows, length]` array that is
        false for the padding at a window's end.

    Example:
        >>> windows = rlrecord.open("runs/demo").windows(2)
        >>> windows["obs"].shape, windows["mask"].tolist()
        ((3, 2, 2), [[True, True], [True, False], [True, True]])
    """
    from rlrecord.dataset.trajectories import windows

    return windows.read_windows(self._scan, length, stride, self._checked(columns))
