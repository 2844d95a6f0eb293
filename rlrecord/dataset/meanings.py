"""Whether the files of a scan mean the same by a column, so that their rows may stand side by side."""

import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from rlrecord.common.arguments import ColumnNames
from rlrecord.dataset.scan import Scan
from rlrecord.errors import RLRecordWarning
from rlrecord.format.footer import Footer
from rlrecord.spaces.bounds import bounds_from_json


class _Aspect(NamedTuple):
    """Something that files may disagree on.

    Attributes:
        keys: The top-level columns that it concerns.
        of: What a file says of it, in words. None if that fits whatever the others say.
    """

    noun: str
    keys: tuple[str, ...]
    of: Callable[[Footer], str | None]
    remedy: str


def warn_if_mixed(scan: Scan, columns: ColumnNames) -> None:
    """Warn if one policy's files hold different things under a column that a user asks for. Only footers are read."""
    names = scan.written_names if columns is None else [columns] if isinstance(columns, str) else columns
    keys = {str(name).partition(".")[0] for name in names}
    by_policy: dict[str, dict[tuple[str, str], Footer]] = {}
    for footer in (source.footer for source in scan.unlike_sources):
        by_policy.setdefault(str(footer.policy_id), {}).setdefault((footer.run_id, repr(footer.policy)), footer)
    for policy_id, footers in by_policy.items():
        for aspect in _ASPECTS if len(footers) > 1 else ():
            runs: dict[str, dict[str, None]] = {}
            for footer in footers.values():
                is_read = any(c.path[0] in aspect.keys and c.path[0] in keys for c in footer.columns.values())
                if is_read and (words := aspect.of(footer)):
                    runs.setdefault(words, {})[footer.run_id] = None
            if len(runs) > 1:
                kinds = "; ".join(f"{words} (run {', '.join(map(repr, ids))})" for words, ids in runs.items())
                message = f"The policy {policy_id!r} of {scan.name} mixes {aspect.noun}: {kinds}. {aspect.remedy}"
                warnings.warn(message, RLRecordWarning, stacklevel=4)


def _observations(footer: Footer) -> str:
    name = footer.transforms.get("observation_filter") or "NoFilter"
    if name == "NoFilter":
        return "as the env gave them"
    # Each run of a filter with statistics has its own.
    return f"through {name}" + (f" with the statistics of {footer.run_id!r}" if "MeanStd" in str(name) else "")


def _action_units(footer: Footer) -> str | None:
    space, is_normalized = footer.policy.get("action_space"), footer.transforms.get("normalized_actions")
    if space is None or is_normalized is None:
        has_floats = any(c.path[0] == "actions" and "float" in c.dtype for c in footer.columns.values())
        return "in unstated units" if has_floats else None
    scaled = list(_scaled_bounds(space))
    if not scaled:
        return None
    return f"normalised from {', '.join(scaled)}" if is_normalized else "in the env's units"


def _scaled_bounds(space: Any) -> Iterator[str]:
    """The bounds of each Box in a space's JSON whose actions normalising changes."""
    if isinstance(space, dict) and space.get("type") == "Box":
        low, high = bounds_from_json(space)
        is_unit = (low == -1).all() and (high == 1).all() if low.dtype.kind == "f" else not low.any()
        if not is_unit and (abs(low) < float("inf")).all() and (abs(high) < float("inf")).all():
            yield f"{space['low']} to {space['high']}"
    elif isinstance(space, dict | list):
        for child in space.values() if isinstance(space, dict) else space:
            yield from _scaled_bounds(child)


def _reward_clipping(footer: Footer) -> str:
    limit = footer.transforms.get("clipped_rewards")
    return "as the env gave them" if not limit else "as their sign" if limit is True else f"clipped to {limit}"


def _steps_spanned(footer: Footer) -> str:
    return f"with n_step={footer.transforms.get('n_step') or 1}"


_APART = "Choose one kind with filter(run=...) or by its files"
_ASPECTS = (
    _Aspect("observations", ("obs", "new_obs"), _observations, f"{_APART}, or use env_observations()."),
    _Aspect("actions", ("actions", "prev_actions"), _action_units, f"{_APART}, or use env_actions()."),
    _Aspect("rewards", ("rewards", "prev_rewards"), _reward_clipping, f"{_APART}."),
    _Aspect("transitions", ("rewards", "new_obs", "terminateds"), _steps_spanned, f"{_APART}."),
)
