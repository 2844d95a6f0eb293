"""Where a saved dataset came from, in the words of `rlrecord info`."""

from collections.abc import Iterator, Mapping
from typing import Any


def saves_of(run: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """The fields to print for each save that a footer's `run` lists, the latest first. A footer may hold anything."""
    saves = run.get("derived_from")
    for save in reversed(saves) if isinstance(saves, list) else ():
        if isinstance(save, dict):
            steps = (save.get("selected_steps"), save.get("source_steps"))
            yield {
                "sources": _listed(save.get("sources")),
                "selected": "{:,} of {:,} steps".format(*steps) if all(type(n) is int for n in steps) else None,
                "filters": _filters_text(save.get("selection")),
                "transform": save.get("transform"),
                "trajectories dropped": save.get("dropped") or None,
                **{f"columns {verb}": _listed(save.get(verb)) for verb in ("added", "replaced", "removed")},
            }


def _filters_text(selection: Any) -> str | None:
    filters = selection.items() if isinstance(selection, dict) else ()
    return (
        "; ".join("by values" if name == "by_values" else f"{name} {_listed(kept)}" for name, kept in filters) or None
    )


def _listed(items: Any) -> str | None:
    """Names, or spans of iterations as `--iteration` takes them."""
    spans = (item if isinstance(item, list) else [item] for item in (items if isinstance(items, list) else ()))
    return ", ".join("..".join(dict.fromkeys(map(str, span))) for span in spans) or None
