"""Python code that selects what the page shows, for users to copy. It never holds a credential."""

import math
from collections.abc import Mapping
from typing import Any

from rlrecord.common.arrays import Array
from rlrecord.dataset.chunk import Selection
from rlrecord.storage.listing import Paths, parse_paths
from rlrecord.viewer.catalogue import Catalogue

#: The columns of a summary by which `filter(trajectories=...)` tells apart episodes that share an id.
_TELLING = ("eps_id", "agent_id", "agent_index", "policy_id", "phase", "run", "dataset", "writer_id", "iteration")


def opening_code(paths: Paths, storage_options: Mapping[str, Any] | None, skip_damaged: bool) -> str:
    """The call that opens these paths from any folder. Any option may hide a credential, so the user fills them in."""
    names = list(map(str, parse_paths(paths, storage_options)))
    arguments = [repr(names[0] if len(names) == 1 else names)]
    if storage_options:
        arguments.append(f"storage_options={{{', '.join(f'{key!r}: ...' for key in storage_options)}}}")
    if skip_damaged:
        arguments.append("skip_damaged=True")
    return f"rlrecord.open({', '.join(arguments)})"


def dataset_code(opening: str | None, selection: Selection) -> str | None:
    """Code that sets `data`. It has the ids and numbers that a -1 stood for, since those move as a run grows."""
    if opening is None or selection.row_filters or selection.unwanted_parts:
        return None
    ids = {"run": selection.runs, "policy_id": selection.policies, "agent_id": selection.agents}
    chosen = ids | {"phase": selection.phases, "iteration": selection.iterations}
    arguments = [f"{name}={_literal(values)}" for name, values in chosen.items() if values is not None]
    return f"import rlrecord\n\ndata = {opening}" + (f".filter({', '.join(arguments)})" if arguments else "")


def episode_code(dataset: str | None, catalogue: Catalogue, rows: Array) -> str | None:
    """Lines that set `episode` to these rows of the summary, if anything tells them from all others."""
    if dataset is None:
        return None
    summary, eps_id = catalogue.summary, catalogue.columns["eps_id"][rows[0]].as_py()
    lacks_id = summary["eps_id"].isna()
    namesakes = summary[lacks_id if lacks_id[rows[0]] else summary["eps_id"] == eps_id]
    if not lacks_id[rows[0]] and len(namesakes) == len(rows):
        return f"{dataset}\nepisode = data.filter(eps_id={eps_id!r})"
    names = [name for name in _TELLING if name in summary] + ["first_t", "length", "terminated", "truncated"]
    names += ["return"] if all(map(math.isfinite, summary["return"][rows])) else []
    if namesakes.duplicated(names, keep=False)[rows].any():
        return None
    own = summary.loc[rows, names].astype(object)
    described = "".join(f"    {row!r},\n" for row in own.where(own.notna(), None).to_dict("records"))
    return f"{dataset}\nepisode = data.filter(trajectories=[\n{described}])"


def _literal(values: frozenset[Any]) -> str:
    items = sorted(values)
    if len(items) > 2 and isinstance(items[0], int) and items[-1] - items[0] == len(items) - 1:
        return f"range({items[0]}, {items[-1] + 1})"
    return repr(items[0] if len(items) == 1 else items)
