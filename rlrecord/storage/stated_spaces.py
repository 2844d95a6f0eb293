"""The spaces that a writer was given, and whether rows and other descriptions fit them.

They are kept as a footer holds them. `rlrecord.spaces` imports Gymnasium, so it is imported only once there is a space.
"""

import math
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from rlrecord.errors import BatchError, ConfigError
from rlrecord.format.batch import Id
from rlrecord.format.columns import Column
from rlrecord.format.dtypes import parse_dtype
from rlrecord.format.encode import EncodedPart
from rlrecord.format.layout import KeyPath, Layout, Leaf, dotted

#: A policy's spaces and transforms, as a footer's `policy` holds them.
PolicyFacts = Mapping[str, Any]
#: For each space, the columns that hold its values.
SPACE_COLUMNS = {"observation_space": ("obs", "new_obs"), "action_space": ("actions",)}
_FLATTENED = {"observation_space": "flattened_observations", "action_space": "flattened_actions"}


class StatedSpaces:
    """A writer's `observation_space` and `action_space`: each is None, a space, or a mapping from policy id to one."""

    def __init__(self, observation_space: Any, action_space: Any) -> None:
        #: By the option's name and then by policy, where None stands for every policy.
        self._documents = {
            name: _documents(name, given)
            for name, given in zip(SPACE_COLUMNS, (observation_space, action_space), strict=True)
            if given is not None
        }
        #: For each layout and space that fit each other, the leaves whose values have to be among a space's choices.
        self._discrete_leaves: dict[tuple[Layout, str], list[tuple[int, dict[str, Any]]]] = {}

    def __bool__(self) -> bool:
        return bool(self._documents)

    def of(self, policy_id: Id) -> dict[str, Any]:
        """What the spaces say of a policy. It is nothing for one that a mapping leaves out."""
        key = str(policy_id)
        facts = {name: space for name, by_id in self._documents.items() if (space := by_id.get(key) or by_id.get(None))}
        return facts | {"transforms": {"normalized_actions": False}} if "action_space" in facts else facts

    def columns(self, policy_id: Id) -> dict[str, Column]:
        """The columns in which a file would have the Boxes of a policy's spaces, as far as shapes and dtypes go."""
        columns = {}
        for name, space in self.of(policy_id).items():
            for path, leaf in (found for key in SPACE_COLUMNS.get(name, ()) for found in _leaves(space, (key,))):
                if leaf["type"] == "Box" and (shape := _shape(leaf)):
                    nesting = tuple("dict" if isinstance(key, str) else "tuple" for key in path[1:])
                    dtype = leaf["dtype"]
                    columns[dotted(path)] = Column(dotted(path), path, nesting, "fixed_list", dtype, dtype, shape)
        return columns

    def contradiction(self, policy_id: Id, facts: PolicyFacts) -> tuple[str, str] | None:
        """A space that is untrue of rows with these facts, by its option's name, and what is true instead."""
        stated, transforms = self.of(policy_id), facts.get("transforms") or {}
        for name in SPACE_COLUMNS:
            if name not in stated:
                continue
            if name == "action_space" and transforms.get("normalized_actions") and is_rescaled(stated[name]):
                return name, "are normalised to [-1, 1]"
            if name == "observation_space" and transforms.get("observation_filter"):
                return name, f"went through {transforms['observation_filter']}"
            if name in facts and not _are_alike(stated[name], facts[name], bounds=name == "action_space"):
                return name, f"are of the space {_spelled(facts[name])}"
        return None

    def check(self, part: EncodedPart, facts: PolicyFacts) -> None:
        """Raise `BatchError` if rows plainly do not fit their policy's spaces. A Box's bounds are not checked.

        A space is passed over where `facts`, which the rows are stored under, say that they have another form.
        """
        layout, transforms = part.layout, facts.get("transforms") or {}
        for name, space in self.of(layout.policy_id).items():
            if name not in SPACE_COLUMNS or not part.rows or facts[name] != space or transforms.get(_FLATTENED[name]):
                continue
            if name == "observation_space" and transforms.get("observation_filter"):
                continue
            if (layout, name) not in self._discrete_leaves:
                self._discrete_leaves[layout, name] = _check_layout(layout, name, space)
            for index, choices in self._discrete_leaves[layout, name]:
                _check_choices(part, index, name, choices)


def _documents(name: str, given: Any) -> dict[str | None, dict[str, Any]]:
    gymnasium = sys.modules.get("gymnasium")  # Whoever has a space has imported it.

    def document(space: Any, subject: str) -> dict[str, Any]:
        if gymnasium is None or not isinstance(space, gymnasium.Space):
            raise ConfigError(
                f"{subject} is a {type(space).__name__}; expected a Gymnasium space such as env.{name}, "
                "or a dict with one for each policy id."
            )
        from rlrecord.spaces.documents import space_to_json

        return space_to_json(space)

    if isinstance(given, Mapping) and not (gymnasium and isinstance(given, gymnasium.Space)):
        return {str(policy_id): document(space, f"{name}[{policy_id!r}]") for policy_id, space in given.items()}
    return {None: document(given, name)}


def _leaves(space: dict[str, Any], path: KeyPath) -> Iterator[tuple[KeyPath, dict[str, Any]]]:
    if space["type"] in ("Dict", "Tuple"):
        for key, inner in space["spaces"] if space["type"] == "Dict" else enumerate(space["spaces"]):
            yield from _leaves(inner, (*path, key))
    else:
        yield path, space


def _shape(space: dict[str, Any]) -> tuple[int, ...]:
    if space["type"] == "MultiBinary":
        return tuple(np.atleast_1d(space["n"]).tolist())
    return np.shape(space["nvec"]) if space["type"] == "MultiDiscrete" else tuple(space.get("shape", ()))


def _check_layout(layout: Layout, name: str, space: dict[str, Any]) -> list[tuple[int, dict[str, Any]]]:
    """Check nesting and shapes. Returns the index and the space of each leaf whose values are choices."""
    discrete = []
    for key in SPACE_COLUMNS[name]:
        expected = dict(_leaves(space, (key,)))
        # Nothing is known of the values of a space such as Text or Graph.
        unknown = [path for path, inner in expected.items() if inner["type"] == "Other"]
        found = {
            leaf.path: index
            for index, leaf in enumerate(layout.leaves)
            if leaf.path[0] == key and not any(leaf.path[: len(path)] == path for path in unknown)
        }
        known = [path for path in expected if path not in unknown]
        if found and found.keys() != set(known):
            raise _misfit(
                layout,
                f"Expected the columns {', '.join(map(dotted, expected))} for the writer's {name}, "
                f"found {', '.join(map(dotted, found))}",
                "Nest a dict or tuple of columns as the space is nested",
            )
        for path, index in found.items():
            _check_shape(layout, layout.leaves[index], name, expected[path])
            if expected[path]["type"] in ("Discrete", "MultiDiscrete"):
                discrete.append((index, expected[path]))
    return discrete


def _check_shape(layout: Layout, leaf: Leaf, name: str, space: dict[str, Any]) -> None:
    form, shape = leaf.form, _shape(space)
    if not form.is_array or not (form.shape == shape or math.prod(form.shape) == math.prod(shape) == 1):
        found = f"the shape {form.shape}" if form.is_array else "text, objects or arrays of several shapes"
        raise _misfit(
            layout,
            f"Expected each row of {leaf.name} to have the shape {shape} of the writer's {name}, found {found}",
            "Give the values as the env has them, with a row for each step",
        )


def _check_choices(part: EncodedPart, index: int, name: str, space: dict[str, Any]) -> None:
    leaf = part.layout.leaves[index]
    dtype = parse_dtype(leaf.form.dtype)
    if dtype.kind not in "iuf":
        return
    start, count = np.ravel(space["start"]), np.ravel(space["nvec"] if "nvec" in space else space["n"])
    values = np.frombuffer(part.buffers[index][-1], dtype).reshape(-1, len(count))
    fits = (values >= start) & (values < start + count)
    if dtype.kind == "f":
        fits &= values == np.floor(values)
    if not fits.all():
        raise _misfit(
            part.layout,
            f"Expected {leaf.name} to be in {_spelled(space)} of the writer's {name}, found {values[~fits][0]}",
            "Give the values as the env has them",
        )


def _misfit(layout: Layout, problem: str, remedy: str) -> BatchError:
    return BatchError(
        f"{problem} in rows of the policy {layout.policy_id!r}. {remedy}, or correct the space; "
        "nothing of this batch was written."
    )


def _space(document: dict[str, Any]) -> Any:
    from rlrecord.spaces.documents import partial_space_from_json

    return partial_space_from_json(document)


def _spelled(document: dict[str, Any]) -> str:
    return str(document.get("repr") or _space(document))


def is_rescaled(space: dict[str, Any]) -> bool:
    """Whether normalised actions of this space are in other units than the env's."""
    from rlrecord.spaces import structure, units

    return any(units.changes_when_normalized(leaf) for _, leaf in structure.leaves(_space(space)))


def _are_alike(a: dict[str, Any], b: dict[str, Any], bounds: bool) -> bool:
    from rlrecord.spaces.structure import same_space

    return a == b or same_space(_space(a), _space(b), bounds=bounds)
