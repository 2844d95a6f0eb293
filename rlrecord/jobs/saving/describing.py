"""What a footer may still say of a policy's values after a transform, and what its user must be told.

`rlrecord.spaces` imports Gymnasium, which a save needs only if it changes the values of a space.
"""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np

from rlrecord.format.columns import Column
from rlrecord.format.decode import nest
from rlrecord.format.footer import CHANGED_ACTIONS, Footer
from rlrecord.format.layout import ACTIONS_FOR_ENV
from rlrecord.format.leaves import ENV_OBSERVATION_COLUMNS
from rlrecord.jobs.saving.changes import COLUMNS_IN_SPACE, ColumnChanges


def described_after(changes: ColumnChanges, footer: Footer, policy: Mapping[str, Any], name: str) -> dict[str, Any]:
    """A file's description of its policy, as far as it is true after the changes of the transform with this name."""
    keys, facts, transforms = changes.keys, dict(policy), dict(policy.get("transforms") or {})
    if "rewards" in keys:
        transforms.pop("clipped_rewards", None)
    observations = keys.intersection(ENV_OBSERVATION_COLUMNS)
    if observations and observations <= changes.env_side:
        if "env_observation_space" in facts:
            facts["observation_space"] = facts.pop("env_observation_space")
        transforms |= {"observation_filter": None, "flattened_observations": False}
    elif observations:
        earlier = [str(each) for each in [transforms.get("observation_filter")] if each not in (None, "", "NoFilter")]
        if stated := facts.pop("observation_space", None):
            if not earlier:
                facts.setdefault("env_observation_space", stated)
            if space := _observation_space(stated, changes, footer):
                facts["observation_space"] = space
        transforms |= {"observation_filter": ", ".join([*earlier, f"save({name})"]), "flattened_observations": False}
    if "actions" in keys:
        for stale in ("normalized_actions", "clipped_actions", ACTIONS_FOR_ENV, CHANGED_ACTIONS):
            transforms.pop(stale, None)
        if "actions" in changes.env_side:
            transforms |= {"normalized_actions": False, "flattened_actions": False}
        else:
            transforms[CHANGED_ACTIONS] = True
            if not (footer.origin.units_may_be_unknown or footer.origin.batches_are_draws):
                transforms.setdefault("observation_filter", None)  # Unknown units cast no doubt on the observations.
    for space_name in facts.keys() & {"env_observation_space", "action_space"}:
        changed = keys.intersection(COLUMNS_IN_SPACE[space_name]) - changes.env_side
        if changed and not _still_holds(facts[space_name], changes, changed):
            del facts[space_name]
    return facts | {"transforms": transforms} if transforms or "transforms" in facts else facts


def notices_of(changes: ColumnChanges, footer: Footer, after: Mapping[str, Any]) -> Iterator[str]:
    """What to warn of, given a file that was changed and its policy's description afterwards."""
    stale_by_cause: dict[str, list[str]] = {}
    for key, cause in sorted(changes.stale.items()):
        stale_by_cause.setdefault(cause, []).append(repr(key))
    for cause, keys in stale_by_cause.items():
        yield (
            f"The transform changed {cause!r}, so the new dataset leaves out {', '.join(keys)}, which would be untrue. "
            "Return new values for such a column to have it, or None to leave it out without this warning."
        )
    for name, column in changes.columns.items():
        if (old := footer.columns.get(name)) and (old.dtype, column.dtype) == ("float32", "float64"):
            yield (
                f"The transform made {name!r} float64, and it is saved as that, since float32 would round it. To keep "
                "the dtype that it had, return it with .astype('float32')."
            )
    if "rewards" in changes.columns and (n_step := footer.transforms.get("n_step") or 1) > 1:
        yield f"The rewards were recorded with n_step={n_step}, so each new one must be a sum over as many steps too."
    was_stated = footer.transforms.get("normalized_actions") is not None
    has_floats = any(c.path[0] == "actions" and "float" in c.dtype for c in changes.columns.values())
    if was_stated and has_floats and after["transforms"].get(CHANGED_ACTIONS):
        yield (
            "The transform changed 'actions', so the new dataset cannot say whether they are normalised or in the "
            "env's units. Say which when you train on it, with config.offline_data(input_config={'normalized_actions': "
            "True or False})."
        )


def _observation_space(stated: dict[str, Any], changes: ColumnChanges, footer: Footer) -> dict[str, Any] | None:
    """The space of changed observations. Each leaf keeps its own if it fits, and else is a Box of its whole dtype."""
    from gymnasium import spaces

    from rlrecord.spaces import documents, structure

    def space_of(nested: Any) -> Any:
        if isinstance(nested, Mapping):
            return spaces.Dict([(key, space_of(inner)) for key, inner in nested.items()])
        return spaces.Tuple(map(space_of, nested)) if isinstance(nested, tuple) else nested

    if _still_holds(stated, changes, ENV_OBSERVATION_COLUMNS):
        return stated
    old = dict(structure.leaves(documents.partial_space_from_json(stated)))
    columns = {name: column for name, column in footer.columns.items() if name not in changes.removed} | changes.columns
    leaves = {}
    for name, column in ((name, column) for name, column in columns.items() if column.path[0] == "obs"):
        leaf, new = old.get(column.path[1:]), filter(None, map(changes.columns.get, (name, f"new_{name}")))
        if leaf is not None and all(_is_in(leaf, changes, each) for each in new):
            leaves[name] = leaf
        elif column.is_ragged or not column.dtype.startswith(("float", "int", "uint")) or "float8" in column.dtype:
            return None
        elif column.dtype.startswith("float"):
            leaves[name] = spaces.Box(-np.inf, np.inf, column.shape, np.dtype(column.dtype).type)
        elif column.shape:
            limits = np.iinfo(column.dtype)
            leaves[name] = spaces.Box(limits.min, limits.max, column.shape, np.dtype(column.dtype).type)
        else:  # It is likely a choice, but among how many is not known.
            return None
    return documents.space_to_json(space_of(nest(leaves, columns)["obs"])) if leaves else None


def _still_holds(document: dict[str, Any], changes: ColumnChanges, keys: Collection[str]) -> bool:
    """Whether a space holds the values under these top-level keys as they are now."""
    from rlrecord.spaces import documents, structure

    if any(column.path[0] in changes.keys.intersection(keys) and column.nesting for column in changes.removed.values()):
        return False
    leaves = dict(structure.leaves(documents.partial_space_from_json(document)))
    new = (column for column in changes.columns.values() if column.path[0] in keys)
    return all(column.path[1:] in leaves and _is_in(leaves[column.path[1:]], changes, column) for column in new)


def _is_in(leaf: Any, changes: ColumnChanges, column: Column) -> bool:
    """Whether a column's new values are in the space of one leaf. Float actions may be in any units."""
    from rlrecord.spaces import documents, structure

    if isinstance(leaf, documents.UnknownLeaf) or column.name not in changes.extremes or leaf.shape != column.shape:
        return False
    if structure.is_continuous(leaf) != ("float" in column.dtype):
        return False
    if column.path[0] == "actions" and structure.is_continuous(leaf):
        return True
    extremes = np.stack(changes.extremes[column.name])
    with np.errstate(all="ignore"):
        in_dtype = extremes.astype(leaf.dtype)
    return np.allclose(extremes, in_dtype) and all(leaf.contains(np.asarray(row)) for row in in_dtype)
