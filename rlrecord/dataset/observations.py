"""Observations as the env gave them."""

from typing import Any

from rlrecord.dataset.scan import Scan
from rlrecord.dataset.tables import tables
from rlrecord.format.decode import nest
from rlrecord.format.leaves import ENV_OBSERVATION_COLUMNS


def env_observations(scan: Scan, *, new: bool) -> Any:
    key = "new_obs" if new else "obs"
    if any(column.path[0] == ENV_OBSERVATION_COLUMNS[key] for column in scan.written_columns):
        key = ENV_OBSERVATION_COLUMNS[key]
    names = scan.resolve(key)
    return nest(tables.to_arrays(scan, names), tables.common_columns(scan, names))[key]
