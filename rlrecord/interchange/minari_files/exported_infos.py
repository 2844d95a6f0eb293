"""Undoing what an export did to the infos: its fillers, and the columns that it put among them."""

from typing import Any

from rlrecord.common.trees import map_tree
from rlrecord.interchange.minari_files.conventions import COLUMNS_KEY, PRESENT_KEY


def info_columns(infos: list[Any]) -> dict[str, Any]:
    """`infos`, `new_infos` and the exported columns of some steps, from the info of each of their observations."""
    last = infos[-1]
    if not isinstance(last, dict) or last.keys().isdisjoint((PRESENT_KEY, COLUMNS_KEY)):
        return {"infos": infos[:-1], "new_infos": infos[1:]}
    # A column that some steps lack stays among the infos.
    partial = last.get(PRESENT_KEY, {}).get(COLUMNS_KEY, {})
    whole = [name for name in last.get(COLUMNS_KEY, {}) if name not in partial]
    exported = [{name: info[COLUMNS_KEY].pop(name) for name in whole} for info in infos]
    columns: dict[str, Any] = map_tree(lambda *rows: list(rows), *exported[1:])
    if not partial and last.keys() <= {PRESENT_KEY, COLUMNS_KEY}:
        return columns
    for info in infos:
        _drop_fillers(info, info.pop(PRESENT_KEY, {}))
        if not info.get(COLUMNS_KEY):
            info.pop(COLUMNS_KEY, None)
    return {**columns, "infos": infos[:-1], "new_infos": infos[1:]}


def _drop_fillers(info: dict[str, Any], present: dict[str, Any]) -> None:
    for key, is_present in present.items():
        if isinstance(is_present, dict):
            _drop_fillers(info[key], is_present)
            is_present = bool(info[key])
        if not is_present:
            del info[key]
