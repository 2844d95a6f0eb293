"""Checks of the arguments that users give."""

from collections.abc import Collection, Iterable
from typing import Any

import numpy as np

from rlrecord.errors import ConfigError, QueryError, RLRecordError

#: One column's name, several, or None for the default.
ColumnNames = str | Iterable[str] | None


def whole_number(
    name: str, value: Any, least: int | None = None, error: type[RLRecordError] = ConfigError, hint: str = ""
) -> int:
    """`value` as a Python int. Raises `error` unless it is a whole number, and not a bool, from `least` up."""
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or (least is not None and value < least):
        raise error(
            f"{name} is {value!r}; expected a whole number{'' if least is None else f' from {least} up'}{hint}."
        )
    return int(value)


def columns_under(wanted: str, names: Collection[str]) -> list[str]:
    """The column of this name, or all that are under it, as `obs.camera` is under `obs`. Raises if there is none."""
    if columns := [name for name in names if name == wanted or name.startswith(f"{wanted}.")]:
        return columns
    raise QueryError(f"There is no column {wanted!r}. The columns are: {', '.join(names)}.")
