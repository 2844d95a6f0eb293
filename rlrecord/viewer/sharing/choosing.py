"""Which episodes go into a file that is to be shared."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rlrecord.common.arrays import Array
from rlrecord.common.text import count
from rlrecord.errors import QueryError
from rlrecord.viewer.catalogue import RANKS, Catalogue

#: With `render_one_in`, the best episode of all seldom has frames.
_BEST_RENDERED = "best-rendered"
#: A page gets all the episodes of a dataset that has at most so many, unless others are named.
_FEW_EPISODES = 10


class SharedEpisodes(NamedTuple):
    #: A row of the catalogue's summary for each episode. Its agent is the one that is shown first.
    rows: list[int]
    #: Which those are, in words: "the best episode".
    text: str


def choose_episodes(catalogue: Catalogue, names: Sequence[str], *, only_one: bool) -> SharedEpisodes:
    """`names` are the values of `--episode`. Without any, all of a few episodes are chosen, or else the notable."""
    if not (total := len(set(catalogue.keys))):
        raise QueryError("There is no episode to show: the dataset has no steps, or none meets the filters.")
    if not names and total <= (1 if only_one else _FEW_EPISODES):
        names = ["all"]
    if not names and not len(catalogue.rows_ranked("best")):
        rows = _first_episodes(catalogue, 1 if only_one else len(RANKS))
        which = "the first, rendered ones before others" if _are_rendered(catalogue).any() else "the first"
        return SharedEpisodes(rows, f"{len(rows)} of {count(total, 'episode')} ({which}, as none has a return)")
    if not names:
        rendered = [_BEST_RENDERED] if _are_rendered(catalogue).any() else []
        names = (rendered or ["best"]) if only_one else [*RANKS, *rendered]
    first_rows: dict[str, int] = {}
    for name in names:
        for row in _rows_named(catalogue, name):
            first_rows.setdefault(catalogue.keys[row], row)
    if only_one and len(first_rows) > 1:
        raise QueryError(f"An animation shows one episode, but --episode names {len(first_rows):,}.")
    text = count(len(first_rows), "episode")
    if len(first_rows) < total:
        text = f"{len(first_rows):,} of {count(total, 'episode')} ({', '.join(dict.fromkeys(names))})"
    return SharedEpisodes(list(first_rows.values()), text)


def _rows_named(catalogue: Catalogue, name: str) -> list[int]:
    if name == "all":
        return list(range(len(catalogue.keys)))
    if name in RANKS:
        return [_ranked_row(catalogue, name)]
    if name == _BEST_RENDERED:
        if not _are_rendered(catalogue).any():
            raise QueryError(f"--episode is {name!r}, but no episode was rendered. Record with render_one_in.")
        return [_ranked_row(catalogue, "best", _are_rendered(catalogue))]
    if name in catalogue.keys:
        return [int(catalogue.rows_of(name)[0])]
    ids = catalogue.columns["eps_id"].to_pylist()
    rows = [row for row, eps_id in enumerate(ids) if eps_id is not None and str(eps_id) == name]
    if not rows:
        raise QueryError(
            f"--episode is {name!r}; expected best, median, worst, {_BEST_RENDERED}, all, an eps_id that "
            "`rlrecord episodes` lists, or the key in the address of an episode's page."
        )
    if len(keys := list(dict.fromkeys(catalogue.keys[row] for row in rows))) > 1:
        raise QueryError(
            f"{len(keys):,} episodes have the eps_id {name!r}. Narrow them with a filter such as --run, or name one by "
            f"its key, such as {keys[0]} or {keys[1]}."
        )
    return rows[:1]


def _are_rendered(catalogue: Catalogue) -> Array:
    return np.asarray(catalogue.columns.get("rendered", np.zeros(len(catalogue.index))), bool)


def _first_episodes(catalogue: Catalogue, how_many: int) -> list[int]:
    """The first row of each, with those that were rendered before the others."""
    first_rows = np.sort(np.unique(catalogue.keys, return_index=True)[1])
    rows: list[int] = first_rows[np.argsort(~_are_rendered(catalogue)[first_rows], kind="stable")][:how_many].tolist()
    return rows


def _ranked_row(catalogue: Catalogue, name: str, among: Array | bool = True) -> int:
    if not len(rows := catalogue.rows_ranked(name, among)):
        raise QueryError(f"No episode is the {name}, since the steps have no rewards. Name one with --episode.")
    return int(rows[0])
