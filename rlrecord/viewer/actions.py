"""What a lane shows of its actions: each component in the env's units, against what the policy might have done."""

import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from rlrecord.common.arrays import Array
from rlrecord.common.trees import tree_leaves
from rlrecord.dataset.actions import INPUTS, Gaussian, distributions, given_actions, to_env_actions
from rlrecord.dataset.described import Meaning, ReadColumns
from rlrecord.errors import QueryError
from rlrecord.format.layout import ACTIONS_FOR_ENV
from rlrecord.spaces import documents, flattening, structure, units
from rlrecord.viewer.steps import StepReader
from rlrecord.viewer.values import component_names, holds_numbers, leaf_name, number, numbers, numbers_or_texts

_MOST_CHOICES = 10_000
#: How many steps' `action_logp` is compared with what their distributions give, and how far apart the two may be.
_CHECKED_STEPS, _TOLERANCE = 64, 0.02


class _Component(NamedTuple):
    """One number or text of an action.

    Attributes:
        path, column: Its leaf, and its place in a flattened row of that.
        choices: The values that it can take, if they are few.
        first_prob: Where its probabilities begin among those of its leaf.
        bounds: Those of any other number, which may be infinite.
    """

    name: str
    kind: str
    path: structure.LeafPath
    column: int
    choices: range = range(0)
    first_prob: int = 0
    bounds: tuple[float, float] = (-math.inf, math.inf)
    distribution: str | None = None

    def to_json(self) -> dict[str, Any]:
        described: dict[str, Any] = {"name": self.name, "kind": self.kind, "distribution": self.distribution}
        if self.kind == "choice":
            described["choices"] = list(map(str, self.choices))
        elif self.kind == "number":
            low, high = (number(bound) if math.isfinite(bound) else None for bound in self.bounds)
            described |= {"low": low, "high": high}
        return described


class LaneActions:
    """The actions that the env got if those are known, and otherwise the stored ones."""

    def __init__(self, steps: StepReader) -> None:
        self._steps, self._in_env_units = steps, True
        self.notes: list[str] = []
        self.components: list[_Component] = []
        document = steps.files[0].policy.get("action_space")
        #: The space of each leaf, if the files state it.
        self._spaces = dict(structure.leaves(documents.partial_space_from_json(document))) if document else {}
        if not (steps.has("actions") or steps.has(ACTIONS_FOR_ENV)):
            self.notes.append("The steps have no actions.")
        elif first := self._first_rows():
            parameters = self._first_distributions()
            for path, rows in first.items():
                self.components += self._components(path, rows, self._spaces.get(path), parameters.get(path))

    @property
    def row_numbers(self) -> int:
        """About how many numbers the page gets for each step."""
        return sum(5 + len(component.choices) * bool(component.distribution) for component in self.components)

    def values(self, positions: Array) -> list[dict[str, Any]]:
        """The contract's `actions` of a block with these steps."""
        kinds = {component.distribution for component in self.components}
        actions = self._actions(positions) if self.components else {}
        parameters = self._distributions(positions, self._in_env_units) if kinds - {None} else {}
        inner = self._distributions(positions, env_units=False) if "squashed" in kinds else {}
        blocks = []
        for component in self.components:
            path, choices = component.path, component.choices
            values = _column(actions[path], component.column)
            block = {"values": numbers_or_texts(values)}
            if choices:
                is_choice = np.isin(np.ma.getdata(values), choices) & ~np.ma.getmaskarray(values)
                places = np.where(is_choice, np.ma.getdata(values), 0).astype(np.int64) - choices.start
                block["chosen"] = numbers(np.ma.MaskedArray(places, ~is_choice))
            if component.distribution == "categorical":
                block["probs"] = numbers(parameters[path][:, component.first_prob :][:, : len(choices)])
            elif component.distribution:
                gaussians = {"": parameters[path], **({"inner_": inner[path]} if inner else {})}
                for (prefix, gaussian), field in itertools.product(gaussians.items(), Gaussian._fields):
                    block[prefix + field] = numbers(_column(getattr(gaussian, field), component.column))
            blocks.append(block)
        return blocks

    def _actions(self, positions: Array) -> dict[structure.LeafPath, Array]:
        read_rows = given_actions if self._in_env_units else _stored_actions
        return dict(tree_leaves(self._steps.read(read_rows, positions, "actions")))

    def _distributions(self, positions: Array, env_units: bool) -> dict[structure.LeafPath, Any]:
        def read_rows(file: Meaning, read_columns: ReadColumns) -> Any:
            return distributions(file, read_columns, env_units)

        return dict(_leaves_of(self._steps.read(read_rows, positions, "action distributions")))

    def _first_rows(self) -> dict[structure.LeafPath, Array]:
        """A step of each kind. This settles whether the env's units are known."""
        try:
            return self._actions(self._steps.samples)
        except QueryError as error:
            if not self._in_env_units:
                self.notes = [str(error)]
                return {}
            self.notes.append(f"These are the actions as they were stored, and may not be what the env got. {error}")
            self._in_env_units = False
            return self._first_rows()

    def _first_distributions(self) -> dict[structure.LeafPath, Any]:
        """By leaf, the distributions of a few steps. There are none unless it is certain what their inputs mean."""
        if not self._steps.has(INPUTS):
            return {}
        try:
            first = self._distributions(self._steps.samples, self._in_env_units)
            agrees = self._agrees_with_logp()
        except QueryError as error:
            self.notes.append(str(error))
            return {}
        if agrees or (agrees is None and all(file.policy.get("action_distribution") for file in self._steps.files)):
            return first
        self.notes.append(
            f"No distribution is shown. The files do not name the one that {INPUTS} describes, and have no action_logp "
            "to confirm it by."
            if agrees is None
            else f"No distribution is shown, since the one that {INPUTS} seems to describe contradicts action_logp."
        )
        return {}

    def _agrees_with_logp(self) -> bool | None:
        """Whether the first steps' `action_logp` is what their distributions give. None if that cannot be told."""
        steps, policy = self._steps, self._steps.files[0].policy
        if (stated := steps.scalars("action_logp")) is None or _is_squashed(policy):
            return None
        # Without exploration, `action_logp` is 0 whatever the distribution.
        if not len(positions := np.flatnonzero(np.ma.filled(stated != 0, False))[:_CHECKED_STEPS]):
            return None
        actions = dict(tree_leaves(steps.read(_stored_actions, positions, "actions")))
        logp = np.zeros(len(positions))
        for path, parameters in self._distributions(positions, env_units=False).items():
            if path not in actions or not holds_numbers(actions[path]):
                return None
            logp += _log_probability(actions[path], parameters, self._spaces.get(path))
        return bool(np.isclose(logp, stated[positions].astype(np.float64), _TOLERANCE, _TOLERANCE).all())

    def _components(self, path: structure.LeafPath, rows: Array, leaf: Any, parameters: Any) -> Iterator[_Component]:
        """Those of one leaf, given its space and its distribution if they are known."""
        names = list(component_names(leaf_name(("actions", *path)), rows.shape[1:]))
        if not holds_numbers(rows):
            yield from (_Component(name, "text", path, column) for column, name in enumerate(names))
            return
        probs = None if isinstance(parameters, Gaussian) else parameters
        is_shifted = self._in_env_units and self._steps.files[0].transforms.get("normalized_actions")
        if probs is not None and isinstance(leaf, spaces.Box) and leaf.low.any() and not is_shifted:
            self.notes.append("No distribution is shown, since the policy's choices count from 0 and these do not.")
            probs = None
        choices = _choices(leaf, probs)
        if len(choices) == len(names) and all(each.stop - each.start <= _MOST_CHOICES for each in choices):
            starts = itertools.accumulate(map(len, choices), initial=0)
            distribution = None if probs is None else "categorical"
            for column, (name, own, start) in enumerate(zip(names, choices, starts, strict=False)):
                yield _Component(name, "choice", path, column, own, start, distribution=distribution)
            return
        bounds = [(-math.inf, math.inf)] * len(names)
        if self._in_env_units and structure.is_continuous(leaf) and leaf.low.size == len(names):
            # Through text, so that a float32's 0.4 stays 0.4.
            lows, highs = (map(float, bound.ravel().astype(str)) for bound in (leaf.low, leaf.high))
            bounds = list(zip(lows, highs, strict=True))
        distribution = self._gaussian_kind(leaf) if isinstance(parameters, Gaussian) else None
        for column, (name, own_bounds) in enumerate(zip(names, bounds, strict=True)):
            yield _Component(name, "number", path, column, bounds=own_bounds, distribution=distribution)

    def _gaussian_kind(self, leaf: Any) -> str | None:
        file = self._steps.files[0]
        if not _is_squashed(file.policy):
            return "gaussian"
        spans_the_bounds = file.transforms.get("normalized_actions") or not units.changes_when_normalized(leaf)
        if self._in_env_units and units.is_scaled(leaf) and spans_the_bounds:
            return "squashed"
        self.notes.append("No distribution is shown, since the files do not say to what range the policy squashed it.")
        return None


def _stored_actions(file: Meaning, read_columns: ReadColumns) -> Any:
    """In the nesting of their space, but in the policy's units."""
    if (actions := file.read("actions", read_columns)) is None:
        raise QueryError(f"Some steps of {file.subject} have no actions.")
    return to_env_actions(actions, file.policy | {"transforms": {}}, file.api_stack)


def _is_squashed(policy: dict[str, Any]) -> bool:
    return "Squashed" in (policy.get("action_distribution") or "")


def _column(rows: Array, column: int) -> Array:
    return rows.reshape(len(rows), -1)[:, column]


def _leaves_of(tree: Any, path: structure.LeafPath = ()) -> Iterator[tuple[structure.LeafPath, Any]]:
    """As `tree_leaves`, but a `Gaussian` is one leaf."""
    if isinstance(tree, Gaussian | np.ndarray):
        yield path, tree
    else:
        for key, inner in enumerate(tree) if isinstance(tree, tuple) else tree.items():
            yield from _leaves_of(inner, (*path, key))


def _choices(leaf: Any, probs: Array | None) -> list[range]:
    """The values that each component of a leaf can take, by its space or else by its probabilities."""
    if leaf is None:
        return [] if probs is None else [range(probs.shape[1])]
    if discrete := flattening.discrete_choices(leaf):
        return [range(start, start + count) for start, count in discrete]
    if isinstance(leaf, spaces.Box) and not structure.is_continuous(leaf):
        pairs = zip(leaf.low.ravel().tolist(), leaf.high.ravel().tolist(), strict=True)
        return [range(low, high + 1) for low, high in pairs]
    return [range(2)] * math.prod(leaf.shape) if isinstance(leaf, spaces.MultiBinary) else []


def _log_probability(actions: Array, parameters: Any, leaf: Any) -> Array:
    """Of each row of one leaf's stored actions."""
    rows = np.ma.filled(actions.astype(np.float64), np.nan).reshape(len(actions), -1)
    with np.errstate(all="ignore"):
        if isinstance(parameters, Gaussian):
            mean, std = (field.reshape(len(rows), -1) for field in parameters)
            return np.asarray((-(((rows - mean) / std) ** 2) / 2 - np.log(std * math.sqrt(math.tau))).sum(axis=1))
        choices = _choices(leaf, parameters)
        # A policy counts the values of a Box of ints from 0.
        firsts = 0 if isinstance(leaf, spaces.Box) else np.array([each.start for each in choices])
        places = rows - firsts + np.cumsum([0, *map(len, choices[:-1])])
        places = np.clip(np.nan_to_num(places), 0, parameters.shape[1] - 1).astype(np.int64)
        return np.asarray(np.log(np.take_along_axis(parameters, places, axis=1)).sum(axis=1))
