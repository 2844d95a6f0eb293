"""Giving all of `compact`'s files one schema, since pandas, polars and DuckDB take a folder's from its first file.

A column that several policies have is stored in a type that holds all their values. One that a file lacks is added to
it as nulls after the columns that its footer lists, so rlrecord's own readers see each policy's columns as they were.
"""

import functools
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import replace

import pyarrow as pa

from rlrecord.errors import RLRecordWarning
from rlrecord.format.codecs.base import FitsFloat
from rlrecord.format.columns import Column
from rlrecord.format.dtypes import parse_dtype, promote

ColumnsByName = dict[str, Column]


def stored_alike(schemas: list[ColumnsByName], fits_float: FitsFloat) -> list[ColumnsByName]:
    """The same columns with their own dtypes and shapes, each stored as the others of its name are if it can be."""
    alike = [dict(schema) for schema in schemas]
    for name in {name for schema in schemas for name in schema}:
        holders = [schema for schema in alike if name in schema]
        columns = _in_one_type([schema[name] for schema in holders], len(holders) < len(alike), fits_float)
        for schema, column in zip(holders, columns, strict=True):
            schema[name] = column
    return alike


def _in_one_type(columns: list[Column], is_ever_absent: bool, fits_float: FitsFloat) -> list[Column]:
    if not all(c.codec.stores_numbers and c.codec.is_scalar == columns[0].codec.is_scalar for c in columns):
        return columns
    stored = functools.reduce(promote, (parse_dtype(column.stored) for column in columns))
    if stored.kind == "f" and any(column.has_64_bit_ints for column in columns) and not fits_float(columns[0].name):
        return columns
    columns = [replace(column, stored=stored.name) for column in columns]
    # A list that may be null may also have any length.
    needs_list = is_ever_absent or len({column.arrow_type for column in columns}) > 1
    return [column.nullable() for column in columns] if needs_list else columns


def absent_fields(files: list[tuple[str, list[pa.Field]]]) -> list[list[pa.Field]]:
    """For each file, given as its policy and its fields, those of the others that it lacks. Warns of any that clash."""
    policies_by_type: dict[str, dict[pa.DataType, dict[str, None]]] = {}
    for policy, fields in files:
        for field in fields:
            policies_by_type.setdefault(field.name, {}).setdefault(field.type, {})[policy] = None
    # Of a clash within one policy, `file_kinds` has warned.
    if clashes := {
        name: by_type
        for name, by_type in policies_by_type.items()
        if len(by_type) > 1 and len({frozenset(policies) for policies in by_type.values()}) > 1
    }:
        _warn_of(clashes)
    agreed = [pa.field(name, *by_type) for name, by_type in policies_by_type.items() if len(by_type) == 1]
    own_names = ({field.name for field in fields} for _, fields in files)
    return [[field for field in agreed if field.name not in names] for names in own_names]


def _warn_of(clashes: Mapping[str, Mapping[pa.DataType, Iterable[str]]]) -> None:
    def types(name: str) -> str:
        return " and ".join(f"{kind} for {', '.join(map(repr, of))}" for kind, of in clashes[name].items())

    found = "; ".join(f"{name!r} is {types(name)}" for name in clashes)
    warnings.warn(
        f"The policies could not be given one schema: {found}. Nothing is lost, and all other columns agree. With "
        "pandas, polars or DuckDB, read one policy's folder at a time; rlrecord.open reads them all.",
        RLRecordWarning,
        stacklevel=4,
    )
