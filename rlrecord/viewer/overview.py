"""The answer of `api/overview`: the facts of `info`, the curves of `plot`, and the table of `episodes`."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rlrecord.common.arrays import Array
from rlrecord.common.text import show
from rlrecord.dataset.dataset import Dataset
from rlrecord.dataset.overview import overview_of
from rlrecord.dataset.runs import listed
from rlrecord.dataset.tables.typed import as_text
from rlrecord.dataset.trajectories.summary import FINAL_INFO, LAST_INFO
from rlrecord.errors import QueryError
from rlrecord.format.dtypes import MAX_EXACT_INT
from rlrecord.report.facts import headline_fields
from rlrecord.report.panels import plotted_rows, series_rows, telling_settings, trajectory_panel
from rlrecord.report.recordings import Recordings
from rlrecord.viewer.catalogue import RANKS, Catalogue, noting
from rlrecord.viewer.values import all_masked, natural_order, numbers

#: The columns that say whose a trajectory is, each with the argument of `filter` that keeps whole ones by it.
_ACTOR_COLUMNS = {
    "run": "run",
    "dataset": None,
    "policy_id": "policy_id",
    "agent_id": "agent_id",
    "agent_index": None,
    "phase": "phase",
}
_MOST_CHOICES = 20
_MOST_INFO_COLUMNS = 40


def overview_answer(catalogue: Catalogue, code: str | None, rows: Array) -> dict[str, Any]:
    """`rows` are those of the summary that the table has. The facts and the curves are of all."""
    notes, recordings = list(catalogue.notes), Recordings(catalogue.scan)
    excerpt = _excerpt(catalogue, rows, notes) if len(rows) < len(catalogue.index) else None
    folders = _folder_column(catalogue, recordings, rows)
    with noting(notes):
        series, panels, series_of_rows, x_of_rows = _charts(catalogue, recordings, notes)
    table = {
        "rows": len(rows),
        "episode": catalogue.keys if len(rows) == len(catalogue.keys) else [catalogue.keys[row] for row in rows],
        "lane": catalogue.lane[rows],
        "series": numbers(series_of_rows[rows]),
        "x": numbers(x_of_rows[rows]),
        "columns": list(_columns(catalogue, rows, folders, notes)),
    }
    empty = "No step meets the filters yet." if catalogue.scan.groups else "The dataset has no steps yet."
    lacks_iterations = bool(panels) and (catalogue.index.iteration < 0).all()
    can_copy = not excerpt and (folders is None or all(choice["code"] for choice in folders["choices"]))
    return {
        "version": catalogue.version,
        **facts_answer(catalogue),
        "message": None if len(catalogue.index) else empty,
        "notes": list(map(as_text, [*_what_is_lacking(catalogue), *notes])),
        "series": series,
        "panels": panels,
        "chart_notes": ["The steps name no iteration, so the charts count trajectories."] if lacks_iterations else [],
        "code": code if can_copy else None,
        "excerpt": excerpt,
        "table": table,
    }


def facts_answer(catalogue: Catalogue) -> dict[str, Any]:
    facts = overview_of(Dataset(catalogue.scan))
    fields = [[name, as_text(show(value))] for name, value in headline_fields(facts).items()]
    return {"title": as_text(facts["path"]), "facts": fields}


def _excerpt(catalogue: Catalogue, rows: Array, notes: list[str]) -> dict[str, Any]:
    """What a table of only these rows cannot tell of the whole. `notes` is told that it is a part."""
    held, total = len({catalogue.keys[row] for row in rows}), len(set(catalogue.keys))
    notes.append(f"This page holds {held:,} of {total:,} episodes. Its curves and facts are of all {total:,}.")
    places = {rank: np.flatnonzero(np.isin(rows, catalogue.rows_ranked(rank))) for rank in RANKS}
    ranks = [[rank.title(), int(found[0])] for rank, found in places.items() if len(found)]
    return {"rows": len(catalogue.index), "ranks": ranks}


def _what_is_lacking(catalogue: Catalogue) -> Iterator[str]:
    if not len(catalogue.index):
        return
    if catalogue.columns["eps_id"].null_count:
        yield (
            "Some steps have no eps_id. They are divided into episodes where a flag ends one or t goes back, and "
            "each agent is shown by itself."
        )
    if not _has_rewards(catalogue):
        yield "The steps have no column 'rewards' with one number each, so there are no returns."


def _has_rewards(catalogue: Catalogue) -> bool:
    return "rewards" in catalogue.scan.names and not np.isnan(catalogue.columns["return"]).all()


def _charts(
    catalogue: Catalogue, recordings: Recordings, notes: list[str]
) -> tuple[list[Any], list[Any], Array, Array]:
    """The answer's `series` and `panels`, and for each row of the summary its series and its x."""
    series_of_rows, x_of_rows = (all_masked(len(catalogue.index), np.int64) for _ in range(2))
    if not len(catalogue.index):
        return [], [], series_of_rows, x_of_rows
    needed = ["policy_id", "phase", "iteration", "complete", "length", "return"]
    plotted = plotted_rows(catalogue.summary[needed], recordings.of_trajectories(catalogue.index))
    panels = []
    for name in ("return", "length") if _has_rewards(catalogue) else ("length",):
        try:
            panels.append(trajectory_panel(plotted, recordings.all, name))
        except QueryError as error:
            notes.append(str(error))
    # Every trajectory has a length, so the last panel has every series.
    numbers_of_series = {curve[:3]: number for number, curve in enumerate(panels[-1].series if panels else ())}
    for (recording, policy_id, phase), rows, x in series_rows(plotted, plotted["recording"].to_numpy()):
        whose = recordings.all[recording], policy_id, phase
        if (has_x := np.isfinite(x)).any():
            series_of_rows[rows.index[has_x]], x_of_rows[rows.index[has_x]] = numbers_of_series[whose], x[has_x]
    described = [
        {
            **{field: getattr(panel, field) for field in ("name", "x_label", "y_label")},
            "curves": [
                {"series": numbers_of_series[curve[:3]]}
                | {field: numbers(getattr(curve, field)) for field in ("x", "y", "low", "high")}
                for curve in panel.series
            ],
        }
        for panel in panels
    ]
    return _series(recordings, list(numbers_of_series)), described, series_of_rows, x_of_rows


def _series(recordings: Recordings, owners: list[tuple[Any, ...]]) -> list[dict[str, Any]]:
    settings, pairs = telling_settings(recordings), list(dict.fromkeys(owner[:2] for owner in owners))
    differing = [len(set(values)) > 1 for values in zip(*owners, strict=True)]
    described = []
    for recording, policy_id, phase in owners:
        names = str(recording) + (f" ({settings[recording]})" if settings[recording] else ""), str(policy_id), phase
        label = ", ".join(name for name, differs in zip(names, differing, strict=True) if differs) or names[1]
        fields = {"run": recording.run, "policy": str(policy_id), "phase": phase, "label": label}
        pair = pairs.index((recording, policy_id))
        described.append({name: as_text(value) for name, value in fields.items()} | {"pair": pair})
    return described


def _folder_column(catalogue: Catalogue, recordings: Recordings, rows: Array) -> dict[str, Any] | None:
    """The column `dataset`, if the curves are told apart by folders, which `summary` takes for one dataset.

    Code can then choose a folder only by its writers. A choice has no code if another folder has one of those too.
    """
    if "dataset" in catalogue.columns or all(recording.dataset is None for recording in recordings.all):
        return None
    index, writer_ids = catalogue.index, catalogue.summary["writer_id"]
    names, of_chunks = np.unique(recordings.datasets_of(index.chunks), return_inverse=True)
    folder, codes = of_chunks[index.fragments.chunk[index.last]], {}
    for number, name in enumerate(names.tolist()):
        writers = writer_ids[folder == number].unique().tolist()
        is_shared = writer_ids[folder != number].isin(writers).any()
        codes[as_text(name)] = "" if is_shared else f"{_code('writer_id')}.isin({writers!r})"
    return _choices("dataset", folder[rows], codes)


def _columns(
    catalogue: Catalogue, rows: Array, folders: dict[str, Any] | None, notes: list[str]
) -> Iterator[dict[str, Any]]:
    """The table's columns. `notes` is told of those that are left out."""
    arrays = {name: array for name, array in catalogue.columns.items() if not _is_empty(array)}
    if "eps_id" in arrays:
        yield _text_column("eps_id", catalogue, rows)
    for name, argument in _ACTOR_COLUMNS.items():
        if name in arrays:
            yield _choice_column(name, arrays[name].take(rows), argument)
        elif name == "dataset" and folders:
            yield folders
    for name in ("iteration", "length"):
        if name in arrays:
            yield _number_column(name, pa.array(arrays[name]).take(rows))
    if _has_rewards(catalogue):
        yield _number_column("return", pa.array(arrays["return"][rows]), ["min_return", "max_return"])
    index, terminated, truncated = catalogue.index, _code("terminated"), _code("truncated")
    ends = {
        "terminated": terminated,
        "truncated": f"({truncated} & ~{terminated})",
        "unfinished": f"~({terminated} | {truncated})",
    }
    yield _choices("end", np.where(index.terminated, 0, np.where(index.truncated, 1, 2))[rows], ends)
    for name in ("complete", "rendered"):
        if name in arrays:
            yield _choices(name, ~arrays[name][rows], {"yes": _code(name), "no": f"~{_code(name)}"})
    infos = [name for name in arrays if name.partition(".")[0] in (FINAL_INFO, LAST_INFO)]
    plain = sorted((name for name in infos if _is_plain(arrays[name])), key=lambda name: arrays[name].null_count)
    shown = set(plain[:_MOST_INFO_COLUMNS])
    yield from (_info_column(name, catalogue, rows) for name in infos if name in shown)
    if left_out := [name for name in infos if name not in shown]:
        notes.append(
            f"The table has at most {_MOST_INFO_COLUMNS} keys of the final infos, and no lists. An episode's last step "
            f"shows the others: {listed(left_out)}."
        )


def _is_empty(array: Any) -> bool:
    return bool(getattr(array, "null_count", 0) == len(array))


def _is_plain(array: Any) -> bool:
    return isinstance(array, pa.ChunkedArray) and (pa.types.is_primitive(array.type) or array.type == pa.string())


def _info_column(name: str, catalogue: Catalogue, rows: Array) -> dict[str, Any]:
    array = catalogue.columns[name].combine_chunks()
    if array.type == pa.bool_() or (array.type == pa.string() and len(array.unique()) <= _MOST_CHOICES):
        return _choice_column(name, array.take(rows), None)
    # The page compares numbers as doubles.
    is_large = pa.types.is_integer(array.type) and max(map(abs, pc.min_max(array).as_py().values())) > MAX_EXACT_INT
    if array.type == pa.string() or is_large:
        return _text_column(name, catalogue, rows)
    return _number_column(name, array.take(rows))


def _code(name: str) -> str:
    return f"summary[{name!r}]"


def _number_column(name: str, array: pa.Array, arguments: list[str] | None = None) -> dict[str, Any]:
    values = np.ma.MaskedArray(array.fill_null(0).to_numpy(), array.is_null().to_numpy(zero_copy_only=False))
    return {"name": name, "kind": "number", "values": numbers(values), "code": _code(name), "arguments": arguments}


def _text_column(name: str, catalogue: Catalogue, rows: Array) -> dict[str, Any]:
    texts = catalogue.summary[name].iloc[rows].astype("string").to_numpy(object, na_value=None).tolist()
    return {"name": name, "kind": "text", "values": texts, "code": f"{_code(name)}.astype('string')"}


def _choice_column(name: str, array: pa.Array, argument: str | None) -> dict[str, Any]:
    distinct = sorted(array.unique().drop_null().to_pylist(), key=natural_order)
    places = pc.index_in(array, pa.array(distinct, array.type)).fill_null(-1).to_numpy()
    choices = [
        {"text": as_text(value), "code": f"({_code(name)} == {value!r})", "literal": repr(value)} for value in distinct
    ]
    values = numbers(np.ma.masked_less(places, 0))
    return {"name": name, "kind": "choice", "values": values, "choices": choices, "argument": argument}


def _choices(name: str, places: Array, codes: dict[str, str]) -> dict[str, Any]:
    """A column that the summary does not have as such. `codes` has the condition of each choice."""
    choices = [{"text": text, "code": code, "literal": None} for text, code in codes.items()]
    return {"name": name, "kind": "choice", "values": numbers(places), "choices": choices, "argument": None}
