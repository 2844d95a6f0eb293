"""Whether the files of a scan mean the same by a column, so that their rows may stand side by side."""

import re
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from rlrecord.common.arguments import ColumnNames
from rlrecord.dataset.scan import Scan
from rlrecord.errors import RLRecordWarning
from rlrecord.format.footer import Footer
from rlrecord.format.layout import ACTIONS_FOR_ENV
from rlrecord.spaces.bounds import bounds_from_json

#: The top-level columns whose values depend on the units of actions.
KEYS_IN_ACTION_UNITS = ("actions", "prev_actions", "action_logp", "action_prob", "action_dist_inputs")


class _Aspect(NamedTuple):
    """Something that files may disagree on.

    Attributes:
        keys: The top-level columns that it concerns.
        of: What a file says of it, in words. None if that fits whatever the others say.
        remedy, remedy_in_a_mix: A sentence for the user of one dataset, and the beginning of one for that of a mix.
    """

    noun: str
    keys: tuple[str, ...]
    of: Callable[[Footer], str | None]
    remedy: str = ""
    remedy_in_a_mix: str = "Mix only datasets that agree"


def warn_if_mixed(scan: Scan, columns: ColumnNames, *, with_spaces: bool = False) -> None:
    """Warn if one policy's files hold different things under a column that a user asks for. Only footers are read.

    Args:
        with_spaces: Also if they agree in all else, but state different spaces, as matters to a learner.
    """
    by_policy: dict[str, list[tuple[str, Footer]]] = {}
    for footer in (source.footer for source in scan.unlike_sources):
        by_policy.setdefault(str(footer.policy_id), []).append((repr(footer.run_id), footer))
    for policy_id, footers in by_policy.items():
        for aspects in [_ASPECTS, _SPACES if with_spaces else ()] if len(footers) > 1 else []:
            found = [(a, kinds) for a in aspects if (kinds := _kinds(a, footers, keys_of(scan, columns), "run"))]
            for aspect, kinds in found:
                message = f"The policy {policy_id!r} of {scan.name} mixes {aspect.noun}: {kinds}. {aspect.remedy}"
                warnings.warn(message, RLRecordWarning, stacklevel=4)
            if found:
                break


def disagreement(scans: Mapping[int, Scan], keys: Collection[str]) -> str | None:
    """Why the files of a mix's datasets, by their numbers, do not mean the same by these top-level columns, if so."""
    footers = [(str(number), source.footer) for number, scan in scans.items() for source in scan.unlike_sources]
    for aspect in _ASPECTS_OF_A_MIX:
        if kinds := _kinds(aspect, footers, keys, "dataset"):
            read = " and ".join(repr(key) for key in aspect.keys if key in keys)
            return (
                f"The mix has different kinds of {aspect.noun}: {kinds}. {aspect.remedy_in_a_mix}, "
                f"or give columns=[...] without {read}."
            )
    return None


def keys_of(scan: Scan, columns: ColumnNames) -> set[str]:
    """The top-level columns that a `columns` argument asks for."""
    names = scan.written_names if columns is None else [columns] if isinstance(columns, str) else columns
    return {str(name).partition(".")[0] for name in names}


def steps_without(scan: Scan, name: str) -> int:
    """How many steps were written without a column, be it a top-level one or a leaf, judged by footers."""
    lacking = 0
    for chunk in scan.chunks:
        layouts = chunk.footer.layouts
        layout_has = [
            name in layout.index or any(str(leaf.path[0]) == name for leaf in layout.leaves) for layout in layouts
        ]
        if not all(layout_has[entry.layout] for entry in chunk.entries):
            part_lacks = np.array([not layout_has[entry.layout] for entry in chunk.all_entries])
            lacking += int(part_lacks[chunk.part_of_rows()].sum())
    return lacking


def _kinds(aspect: _Aspect, footers: Iterable[tuple[str, Footer]], keys: Collection[str], owner: str) -> str | None:
    """What the files say of an aspect, and whose each saying is, unless they agree. Each comes with its `owner`."""
    owners: dict[str, dict[str, None]] = {}
    for name, footer in footers:
        is_read = any(c.path[0] in aspect.keys and c.path[0] in keys for c in footer.columns.values())
        if is_read and (words := aspect.of(footer)):
            owners.setdefault(words, {})[name] = None
    if len(owners) < 2:
        return None
    return "; ".join(f"{words} ({owner} {', '.join(names)})" for words, names in owners.items())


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
    scaled = list(scaled_bounds(space))
    if not scaled:
        return None
    return f"normalised from {', '.join(scaled)}" if is_normalized else "in the env's units"


def scaled_bounds(space: Any) -> Iterator[str]:
    """The bounds of each Box in a space's JSON whose actions normalising changes."""
    if isinstance(space, dict) and space.get("type") == "Box":
        low, high = bounds_from_json(space)
        is_unit = (low == -1).all() and (high == 1).all() if low.dtype.kind == "f" else not low.any()
        if not is_unit and (abs(low) < float("inf")).all() and (abs(high) < float("inf")).all():
            yield f"{space['low']} to {space['high']}"
    elif isinstance(space, dict | list):
        for child in space.values() if isinstance(space, dict) else space:
            yield from scaled_bounds(child)


def _reward_clipping(footer: Footer) -> str:
    limit = footer.transforms.get("clipped_rewards")
    return "as the env gave them" if not limit else "as their sign" if limit is True else f"clipped to {limit}"


def _steps_spanned(footer: Footer) -> str:
    return f"with n_step={footer.transforms.get('n_step') or 1}"


def space_in_words(space: Any, *, bounds: bool) -> str:
    """A space's JSON as text, which is the same whatever the order of a Dict's keys and the width of a dtype."""
    match space:
        case {"type": "Box", "shape": shape}:
            low, high = (np.asarray(space[side], np.float64).astype(np.float32).tolist() for side in ("low", "high"))
            words = f"Box of {'floats' if 'float' in space['dtype'] else 'ints'} {shape}"
            return f"{words} from {_short(low)} to {_short(high)}" if bounds else words
        case {"type": "Tuple", "spaces": children}:
            return f"Tuple({', '.join(space_in_words(child, bounds=bounds) for child in children)})"
        case {"type": "Dict", "spaces": children}:
            items = sorted(f"{key}: {space_in_words(child, bounds=bounds)}" for key, child in children)
            return f"Dict({', '.join(items)})"
    settings = (f"{key}={value}" for key, value in space.items() if key not in ("type", "dtype") and np.any(value))
    return f"{space.get('type')}({', '.join(settings)})"


def _short(bound: Any) -> str:
    return f"[{', '.join(map(_short, bound))}]" if isinstance(bound, list) else f"{bound:g}"


def _action_space(footer: Footer) -> str | None:
    space = footer.policy.get("action_space")
    return space and space_in_words(space, bounds=True)


def _observation_space(footer: Footer) -> str | None:
    """Without its bounds, which change no value, and which those who state a space by hand often leave open."""
    space = footer.policy.get("observation_space")
    return space and space_in_words(space, bounds=False)


def _action_origin(footer: Footer) -> str:
    is_rewritten = footer.transforms.get(ACTIONS_FOR_ENV)
    return "that a module or a connector turned into others for the env" if is_rewritten else "that the env was given"


def _distribution(footer: Footer) -> str:
    name = re.sub("^(Torch|Tf)|Partial$", "", footer.policy.get("action_distribution") or "")
    return f"of a {name or 'distribution that is not named'}"


def _flattened_order(footer: Footer) -> str | None:
    """The two API stacks flatten a Dict whose keys are out of order differently, into vectors of one shape."""
    space = footer.policy.get("observation_space") or {}
    if not footer.transforms.get("flattened_observations") or space.get("type") != "Dict":
        return None
    keys = [key for key, _ in space["spaces"]]
    return f"flattened in the order {keys if footer.run.get('api_stack') == 'old' else sorted(keys)}"


_APART = "Choose one kind with filter(run=...) or by its files"
_OBSERVATIONS, _ACTIONS = ("obs", "new_obs"), ("actions", "prev_actions")
_ASPECTS = (
    _Aspect(
        "observations",
        _OBSERVATIONS,
        _observations,
        f"{_APART}, or use env_observations().",
        "Write the filtered ones anew with their env_observations() as 'obs' and 'new_obs', transform all in one save",
    ),
    _Aspect(
        "actions",
        _ACTIONS,
        _action_units,
        f"{_APART}, or use env_actions().",
        "Write those in unstated units anew, in the env's units, to a Writer(path, action_space=...)",
    ),
    _Aspect("rewards", ("rewards", "prev_rewards"), _reward_clipping, f"{_APART}."),
    _Aspect("transitions", ("rewards", "new_obs", "terminateds"), _steps_spanned, f"{_APART}."),
)
_SPACES = (
    _Aspect("observation spaces", _OBSERVATIONS, _observation_space, f"{_APART}."),
    _Aspect("action spaces", KEYS_IN_ACTION_UNITS, _action_space, f"{_APART}."),
)
#: A mix is made to feed one learner, whatever the policies of its datasets, so it must agree in more.
_ASPECTS_OF_A_MIX = (
    *_SPACES,
    _Aspect("observations", _OBSERVATIONS, _flattened_order),
    _Aspect("actions", _ACTIONS, _action_origin, "", "Write the former anew with their env_actions() as 'actions'"),
    *_ASPECTS,
    _Aspect("action_dist_inputs", ("action_dist_inputs",), _distribution),
)
