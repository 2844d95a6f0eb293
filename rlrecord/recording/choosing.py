"""Which columns and leaves of a policy's parts a recording stores, and what footers then say of its spaces."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from rlrecord.common.arrays import object_array
from rlrecord.common.trees import tree_leaves
from rlrecord.errors import ConfigError
from rlrecord.format.batch import Part
from rlrecord.format.layout import dotted
from rlrecord.format.leaves import ENV_OBSERVATION_COLUMNS, ENV_SIDE_COLUMNS, INFO_COLUMNS
from rlrecord.format.renders import RENDER_COLUMNS
from rlrecord.recording.rows import HAS_RESET_SEED, RESET_SEED

#: Stored whatever `columns` says, because without them rows cannot be told apart or from padding.
ALWAYS_STORED = frozenset(
    {"eps_id", "t", "env_t", "terminateds", "truncateds", "seq_lens", "loss_mask", RESET_SEED, HAS_RESET_SEED}
)
#: What a policy says of its whole action, and so would be taken for facts about the part that is stored.
_OF_WHOLE_ACTIONS = ("action_logp", "action_prob", "action_dist_inputs")


class _Family(NamedTuple):
    """Columns that one space describes, and that must therefore have the same leaves.

    Attributes:
        keys: The policy's side of them. The first is the one that the others follow.
        space, flattened: The footer's names for the space, and for the transform that flattens its values.
    """

    keys: tuple[str, ...]
    space: str
    flattened: str

    def leaves_in(self, names: Collection[str]) -> list[str]:
        """The leaves that are named under any of its columns, each as if it were under the first."""
        split = (name.partition(".") for name in names if name.partition(".")[0] not in names)
        return list(dict.fromkeys(f"{self.keys[0]}.{leaf}" for key, _, leaf in split if key in self.keys and leaf))


_OBSERVATIONS = _Family(("obs", "new_obs"), "observation_space", "flattened_observations")
_ACTIONS = _Family(("actions", "prev_actions"), "action_space", "flattened_actions")


def check_names(names: Collection[str]) -> None:
    """Raise for names that no recording could follow, whatever its env."""
    for name in names:
        key, _, leaf = name.partition(".")
        if leaf and key in ENV_SIDE_COLUMNS.values():
            followed = next(stored for stored, own in ENV_SIDE_COLUMNS.items() if own == key)
            raise ConfigError(
                f"columns names {name!r}, but {key} has the leaves of {followed}. Name {followed}.{leaf}."
            )
    for family in (_OBSERVATIONS, _ACTIONS):
        first, second = family.keys
        of_first, of_second = (set(family.leaves_in([n for n in names if _is_under(n, key)])) for key in family.keys)
        if of_second and of_second != of_first and any(_is_under(name, first) for name in names):
            raise ConfigError(
                f"columns names other leaves of {second} than of {first}, but one space describes both. Name the "
                f"leaves under {first}, and add plain {second!r}, which then has the same ones."
            )
    if _ACTIONS.leaves_in(names) and (of_whole := [name for name in names if name in _OF_WHOLE_ACTIONS]):
        raise ConfigError(
            f"columns names only a part of the actions, but also {of_whole[0]!r}, which describes whole actions. Name "
            f"all of 'actions', or leave {of_whole[0]!r} out."
        )


class ColumnChoice:
    """Narrows the parts of one policy to a user's `columns`.

    Args:
        example: One of those parts. Building raises `ConfigError` if it lacks a leaf that is named.
        described: What footers would say of whole parts.

    Attributes:
        described: What they say of the narrowed ones, whose spaces have only the leaves that are stored.
        absent: The names of top-level columns that the example lacks.
        unseen: The named keys of infos that no step has had so far. Only the end of a run shows them to be mistakes.
    """

    def __init__(self, names: Collection[str], example: Part, described: dict[str, Any], api_stack: str | None) -> None:
        self._whole, self._api_stack, self.described = described, api_stack, described
        present = {**example.reserved, **example.columns}
        key_of = {
            name: next((key for key in present if _is_under(name, key)), name.partition(".")[0]) for name in names
        }
        self._keys = {*ALWAYS_STORED, *RENDER_COLUMNS, *key_of.values(), *map(ENV_SIDE_COLUMNS.get, key_of.values())}
        self.absent = [name for name, key in key_of.items() if name == key and key not in present]
        self.unseen = [name for name, key in key_of.items() if name != key and key in INFO_COLUMNS]
        #: For each column of which only some leaves are stored, their names.
        self._leaves: dict[str, list[str]] = {}
        #: The families whose flat vectors are split into leaves, and whether `env_obs` takes the place of `obs`.
        self._unflattened: list[_Family] = []
        self._takes_env_observations = False
        for name, key in key_of.items():
            if name != key and key not in names:
                self._leaves.setdefault(key, []).append(name)
        for family in (_OBSERVATIONS, _ACTIONS):
            if leaves := family.leaves_in(names):
                self._follow(family, leaves, present)
        nested = self._nested(present)
        for name, key in key_of.items():
            if name != key and not (key in INFO_COLUMNS and key in nested) and not _has(nested, key, name):
                raise _no_such_leaf(name, key, nested, example)

    def __call__(self, part: Part) -> Part:
        return replace(part, columns=self._chosen(part.columns), reserved=self._chosen(part.reserved))

    def _chosen(self, columns: Mapping[str, Any]) -> dict[str, Any]:
        chosen = self._nested({key: value for key, value in columns.items() if key in self._keys})
        for key in chosen.keys() & self._leaves.keys():
            narrowed = _narrowed_infos if key in INFO_COLUMNS else _narrowed
            chosen[key] = narrowed(chosen[key], key, self._leaves[key])
        self.unseen = [name for name in self.unseen if not _is_in_infos(name, chosen)]
        return chosen

    def _follow(self, family: _Family, leaves: list[str], present: Mapping[str, Any]) -> None:
        """Give all of a family's columns these leaves, and describe them."""
        first, transforms = family.keys[0], dict(self.described.get("transforms") or {})
        own = ENV_SIDE_COLUMNS[first]
        described = self.described = {**self.described, "transforms": transforms}
        own_has_leaves = all(_has({first: present.get(own)}, first, leaf) for leaf in leaves)
        if not all(_has(present, first, leaf) for leaf in leaves):
            is_mixed = own_has_leaves or not isinstance(present.get(first), Mapping | tuple)
            if family is _OBSERVATIONS and own in present and is_mixed:  # A connector has mixed the leaves for good.
                self._takes_env_observations = True
                described[family.space] = described.pop("env_observation_space", described[family.space])
                transforms |= {"observation_filter": None, family.flattened: False}
            elif transforms.get(family.flattened) and (family is _ACTIONS or not transforms.get("observation_filter")):
                self._unflattened.append(family)
                transforms[family.flattened] = False
        # Where a connector made a leaf, the env's side stays whole: it takes all of that to make the leaf again.
        followers = [*family.keys, *(filter(None, map(ENV_SIDE_COLUMNS.get, family.keys)) if own_has_leaves else ())]
        self._leaves |= {key: [key + leaf.removeprefix(first) for leaf in leaves] for key in followers}
        for name in (family.space, f"env_{family.space}") if own_has_leaves else (family.space,):
            if name in described:
                described[name] = _narrowed_space(described[name], first, leaves)

    def _nested(self, columns: Mapping[str, Any]) -> dict[str, Any]:
        """The columns, with leaves in place of the flat vectors that they are chosen from."""
        nested = dict(columns)
        if self._takes_env_observations:
            for key, own in ENV_OBSERVATION_COLUMNS.items():
                nested.pop(key, None)
                if own in nested:
                    nested[key] = nested.pop(own)
        for family in self._unflattened:
            for key in nested.keys() & family.keys:
                nested[key] = self._unflatten(family, nested[key])
        return nested

    def _unflatten(self, family: _Family, rows: Any) -> Any:
        from rlrecord.spaces import documents, flattening

        is_old = self._api_stack == "old"
        of_observations = flattening.OLD_STACK_OBSERVATIONS if is_old else flattening.NEW_STACK_OBSERVATIONS
        how = of_observations if family is _OBSERVATIONS else flattening.OLD_STACK_ACTIONS
        space = documents.space_from_json(self._whole[family.space])
        return rows if space is None else flattening.unflatten(np.reshape(rows, (len(rows), -1)), space, how)


def listed(names: Iterable[str]) -> str:
    """The names of those columns that a user may choose from, for a message."""
    return ", ".join(name for name in names if name not in RENDER_COLUMNS)


def _is_under(name: str, above: str) -> bool:
    return name == above or name.startswith(f"{above}.")


def _leaf_names(columns: Mapping[str, Any], key: str) -> list[str]:
    return [dotted(path) for path, _ in tree_leaves(columns[key], (key,))] if key in columns else []


def _has(columns: Mapping[str, Any], key: str, name: str) -> bool:
    return any(_is_under(leaf, name) for leaf in _leaf_names(columns, key))


def _no_such_leaf(name: str, key: str, columns: Mapping[str, Any], part: Part) -> ConfigError:
    leaves = _leaf_names(columns, key)
    found = f"Its {key} has {', '.join(leaves)}" if leaves else f"It has the columns {listed(columns)}"
    if leaves == [key]:
        found = f"Its {key} is one array, as the env gave it or as a connector left it, so name plain {key!r}"
    return ConfigError(f"columns names the leaf {name!r}, which the policy {part.policy_id!r} lacks. {found}.")


def _narrowed(value: Any, name: str, wanted: list[str]) -> Any:
    """The part of a nested value that is wanted, or else None. A tuple that loses an item becomes a dict by index."""
    if any(_is_under(name, leaf) for leaf in wanted):
        return value
    if not isinstance(value, Mapping | tuple):
        return None
    items = enumerate(value) if isinstance(value, tuple) else value.items()
    kept = {
        key: _narrowed(inner, f"{name}.{key}", wanted) for key, inner in items if _leads_to(f"{name}.{key}", wanted)
    }
    kept = {key: inner for key, inner in kept.items() if inner is not None}
    return tuple(kept.values()) if isinstance(value, tuple) and len(kept) == len(value) else kept or None


def _leads_to(name: str, wanted: list[str]) -> bool:
    return any(_is_under(name, leaf) or _is_under(leaf, name) for leaf in wanted)


def _narrowed_infos(infos: Any, name: str, wanted: list[str]) -> Any:
    """Each info with only the wanted keys. No step has to have them."""
    if isinstance(infos, Mapping):
        return _narrowed(infos, name, wanted) or {}
    rows = [_narrowed(info, name, wanted) or {} for info in infos]
    return rows if isinstance(infos, list) else object_array(rows)


def _is_in_infos(name: str, columns: Mapping[str, Any]) -> bool:
    key = name.partition(".")[0]
    infos = columns.get(key, ())
    return any(_narrowed(info, key, [name]) for info in ([infos] if isinstance(infos, Mapping) else infos))


def _narrowed_space(space: dict[str, Any], name: str, wanted: list[str]) -> dict[str, Any]:
    """A space's JSON, narrowed as `_narrowed` does it to the space's values."""
    if space["type"] not in ("Dict", "Tuple"):
        return space
    items = space["spaces"] if space["type"] == "Dict" else enumerate(space["spaces"])
    kept = [
        [key, _narrowed_space(inner, f"{name}.{key}", wanted)]
        for key, inner in items
        if _leads_to(f"{name}.{key}", wanted)
    ]
    if space["type"] == "Tuple" and len(kept) == len(space["spaces"]):
        return {"type": "Tuple", "spaces": [inner for _, inner in kept]}
    return {"type": "Dict", "spaces": kept}
