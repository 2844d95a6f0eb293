"""The ways to get a table of a dataset, and the same edits in each library."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq

import rlrecord

OURS = {
    "pandas": lambda path: rlrecord.open(path).to_pandas(),
    "polars": lambda path: rlrecord.open(path).to_polars().collect(),
    "lazy": lambda path: rlrecord.open(path).to_polars(),
    "arrow": lambda path: rlrecord.open(path).to_arrow(),
    "arrow in pandas": lambda path: rlrecord.open(path).to_arrow().to_pandas(),
    "polars in pandas": lambda path: rlrecord.open(path).to_polars().collect().to_pandas(),
}
BARE = {"bare pandas": pd.read_parquet, "bare polars": pl.read_parquet, "bare arrow": pq.read_table}


def take(table, rows):
    if isinstance(table, pd.DataFrame):
        return table.iloc[rows]
    return table.take(rows) if isinstance(table, pa.Table) else table.select(pl.all().gather(pl.Series(rows)))


def with_column(table, name, values):
    if isinstance(table, pd.DataFrame):
        return table.assign(**{name: list(values) if values.ndim > 1 else values})
    if isinstance(table, pa.Table):
        return without(table, name).append_column(name, pa.array(list(values) if values.ndim > 1 else values))
    return table.with_columns(pl.Series(name, values))


def without(table, *names):
    if isinstance(table, pd.DataFrame):
        return table.drop(columns=list(names))
    if isinstance(table, pa.Table):
        return table.drop_columns([name for name in names if name in table.column_names])
    return table.drop(names)


def concat(tables):
    kinds = {pd.DataFrame: pd.concat, pa.Table: pa.concat_tables}
    return kinds.get(type(tables[0]), pl.concat)(tables)


def written(path, *tables, options=None, **arguments):
    with rlrecord.Writer(path, **(options or {})) as writer:
        for table in tables:
            writer.write(table, **arguments)
    return rlrecord.open(path)


def episode(eps_id, length, reward=1.0):
    t = np.arange(length)
    return {"eps_id": np.full(length, eps_id), "t": t, "rewards": np.full(length, reward), "terminateds": t == t[-1]}
