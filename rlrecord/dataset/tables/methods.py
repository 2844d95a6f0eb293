"""The methods of `Dataset` that give a row or a value per step. Each imports its own modules, as those there do."""

from typing import TYPE_CHECKING, Any, cast

import pyarrow as pa

from rlrecord.common.arguments import ColumnNames, whole_number
from rlrecord.common.arrays import Array
from rlrecord.errors import QueryError
from rlrecord.format.decode import nest

if TYPE_CHECKING:
    import pandas as pd
    import polars as pl

    from rlrecord.dataset.dataset import Dataset
    from rlrecord.dataset.trajectories.episode_order import Order


def to_arrow(self: "Dataset", columns: ColumnNames = None, *, order: "Order" = "written") -> pa.Table:
    """Read the steps in the types that the files hold, so with infos as JSON text.

    Args:
        order: `"written"`, or `"episode"` for the trajectories of `summary` one after another.

    Returns:
        A `pyarrow.Table` with a row for each step.

    Example:
        >>> rlrecord.open("runs/demo").to_arrow(["eps_id", "t"]).to_pydict()
        {'eps_id': [0, 0, 0, 1, 1], 't': [0, 1, 2, 0, 1]}
    """
    from rlrecord.dataset.tables import tables
    from rlrecord.dataset.tables.handing_out import handed_out
    from rlrecord.dataset.trajectories.episode_order import rows_in, take_table

    names = self._scan.resolve(self._checked(columns), with_run=True)
    return take_table(rows_in(order, self._scan), handed_out(self._scan, tables.to_arrow(self._scan, names)))


def to_numpy(self: "Dataset", columns: ColumnNames = None, *, order: "Order" = "written") -> dict[str, Any]:
    """Read the steps in their real dtypes, shapes and nesting.

    For a library that cuts arrays into episodes at their end flags, as d3rlpy does, read
    `filter(complete=True).to_numpy(order="episode")`.

    Args:
        order: `"written"`, or `"episode"` for the trajectories of `summary` one after another.

    Returns:
        A nested dict of `[steps, ...]` arrays. A column that some rows lack is a masked array, or has None
        there if it holds objects.

    Example:
        >>> obs = rlrecord.open("runs/demo").to_numpy("obs")["obs"]
        >>> obs.shape, obs.dtype
        ((5, 2), dtype('float32'))
    """
    from rlrecord.dataset.tables import tables
    from rlrecord.dataset.trajectories.episode_order import read_arrays

    names = self._scan.resolve(self._checked(columns), with_run=True)
    arrays = read_arrays(self._scan, names, order, are_named=columns is not None)
    return nest(arrays, tables.common_columns(self._scan, names))


def to_pandas(self: "Dataset", columns: ColumnNames = None, *, order: "Order" = "written") -> "pd.DataFrame":
    """Read the steps with a typed column for each key of the infos. `columns` may name such keys too.

    Args:
        order: `"written"`, or `"episode"` for the trajectories of `summary` one after another.

    Returns:
        A `pandas.DataFrame` with a row for each step. A column of vectors has an array in each cell.

    Example:
        >>> rlrecord.open("runs/demo").to_pandas(["t", "new_infos.won"]).tail(2)
           t  new_infos.won
        3  0          False
        4  1          False
    """
    from rlrecord.dataset.tables import frames
    from rlrecord.dataset.trajectories.episode_order import rows_in

    rows, frame = rows_in(order, self._scan), frames.to_pandas(self._scan, self._checked(columns))
    return frame if rows is None else frame.take(rows).reset_index(drop=True)


def to_polars(self: "Dataset", columns: ColumnNames = None, *, order: "Order" = "written") -> "pl.LazyFrame":
    """The columns of `to_pandas`, lazily. This call reads the chosen infos once, to find their keys.

    Args:
        order: `"written"`, or `"episode"` for the trajectories of `summary` one after another.

    Returns:
        A `polars.LazyFrame` with a row for each step.

    Example:
        >>> rlrecord.open("runs/demo").to_polars().filter("new_infos.won").collect()["t"].to_list()
        [0, 1, 2]
    """
    from rlrecord.dataset.tables.polars_frame import to_polars
    from rlrecord.dataset.trajectories.episode_order import rows_in

    return cast("pl.LazyFrame", to_polars(self._scan, self._checked(columns), rows_in(order, self._scan)))


def head(self: "Dataset", n: int = 5, columns: ColumnNames = None) -> "pd.DataFrame":
    """The first `n` rows of `to_pandas`, with the keys that their infos have. No later row group is read.

    Returns:
        A `pandas.DataFrame` with a row for each step.

    Example:
        >>> rlrecord.open("runs/demo").head(2, ["eps_id", "t", "obs"])
           eps_id  t         obs
        0       0  0  [0.0, 0.0]
        1       0  1  [0.0, 1.0]
    """
    from rlrecord.dataset.tables import frames
    from rlrecord.dataset.value_filters import first_rows

    return frames.to_pandas(first_rows(self._scan, whole_number("n", n, 0, QueryError)), self._checked(columns))


def discounted_returns(self: "Dataset", gamma: float, *, order: "Order" = "written") -> Array:
    """For each row, the discounted rewards from its step to the last that follows it without a gap.

    Args:
        order: `"written"`, or `"episode"` for the trajectories of `summary` one after another.

    Returns:
        A float64 array of `[steps]`. Nothing is bootstrapped.

    Example:
        >>> rlrecord.open("runs/demo").discounted_returns(0.5).tolist()
        [1.75, 1.5, 1.0, 1.5, 1.0]
    """
    from rlrecord.dataset.trajectories import returns
    from rlrecord.dataset.trajectories.episode_order import rows_in, take_nested

    return cast(Array, take_nested(rows_in(order, self._scan), returns.row_returns(self._scan, gamma)))


def action_probs(self: "Dataset", *, env_units: bool = False, order: "Order" = "written") -> Any:
    """The policy's distribution in each row, from the column `action_dist_inputs`.

    Args:
        env_units: Scale a Gaussian as its actions were scaled for the env. A squashed one, which is
            otherwise given before its tanh, then has the mean and deviation after it.
        order: `"written"`, or `"episode"` for the trajectories of `summary` one after another.

    Returns:
        For Discrete actions an array of `[steps, actions]`; MultiDiscrete ones have their components side by side.
        For Gaussian ones a named tuple `(mean, std)`. For Dict and Tuple actions a dict or tuple of those.

    Example:
        >>> rlrecord.open("runs/demo").action_probs()[0].tolist()
        [0.5, 0.5]
    """
    from rlrecord.dataset import actions
    from rlrecord.dataset.trajectories.episode_order import rows_in, take_nested

    return take_nested(rows_in(order, self._scan), actions.action_probs(self._scan, env_units=env_units))


def env_actions(self: "Dataset", *, order: "Order" = "written") -> Any:
    """Each row's action as the env got it: in its units and nesting, and clipped if RLlib clipped it.

    Args:
        order: `"written"`, or `"episode"` for the trajectories of `summary` one after another.

    Returns:
        An array of `[steps, ...]`, or for Dict and Tuple actions a dict or tuple of those.

    Example:
        >>> rlrecord.open("runs/demo").env_actions().tolist()
        [0, 1, 0, 0, 1]
    """
    from rlrecord.dataset import actions
    from rlrecord.dataset.trajectories.episode_order import rows_in, take_nested

    return take_nested(rows_in(order, self._scan), actions.env_actions(self._scan))


def env_observations(self: "Dataset", *, new: bool = False, order: "Order" = "written") -> Any:
    """Each row's observation as the env gave it: in its nesting, and before any filter or preprocessor.

    Args:
        new: Give the observation that followed each row's action.
        order: `"written"`, or `"episode"` for the trajectories of `summary` one after another.

    Returns:
        An array of `[steps, ...]`, or for Dict and Tuple observations a dict or tuple of those.

    Raises:
        QueryError: The observations were rewritten for good, and the env's own were not stored.

    Example:
        >>> rlrecord.open("runs/demo").env_observations().shape
        (5, 2)
    """
    from rlrecord.dataset import observations
    from rlrecord.dataset.trajectories.episode_order import rows_in, take_nested

    return take_nested(rows_in(order, self._scan), observations.env_observations(self._scan, new=new))
