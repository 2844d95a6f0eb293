"""A scan whose actions are in the same units in every file, along with the columns that depend on those units.

`rlrecord.spaces` imports Gymnasium, which no other query needs, so it is imported only once there is a file to convert.
"""

import math
import warnings
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from rlrecord.common.arrays import Array
from rlrecord.dataset import actions
from rlrecord.dataset.env_view import SourceView, through_views
from rlrecord.dataset.meanings import KEYS_IN_ACTION_UNITS, scaled_bounds, space_in_words
from rlrecord.dataset.scan import Scan
from rlrecord.errors import QueryError, RLRecordWarning
from rlrecord.format.codecs.base import valid_rows
from rlrecord.format.columns import Column
from rlrecord.format.decode import nest
from rlrecord.format.footer import Footer
from rlrecord.format.layout import ACTIONS_FOR_ENV, Form
from rlrecord.storage.footers import Source


def in_same_units(scans: Iterable[Scan], *, normalized: bool = False) -> list[Scan]:
    """The same rows, with the actions of each space that the files hold in both units converted to one.

    A scan that needs no change is returned as it is, and so are files that do not state their units. The footers of
    the others state the new units.

    Args:
        normalized: Convert to RLlib's normalised units. By default actions are as the env got them, so also clipped.
    """
    scans = list(scans)
    stated = {_units_of(source.footer) for scan in scans for source in scan.unlike_sources}
    in_both = {space for space, is_normalized in filter(None, stated) if (space, not is_normalized) in stated}

    def view_of(source: Source) -> SourceView | None:
        footer = source.footer
        if (units := _units_of(footer)) is None or units[0] not in in_both:
            return None
        if units[1] == normalized and (normalized or not footer.transforms.get("clipped_actions")):
            return None
        return _view_in_units(source, normalized=normalized)

    return [through_views(scan, view_of) for scan in scans] if in_both else scans


def in_env_units(scan: Scan) -> Scan:
    """The same rows, with the actions of each file as the env got them, if its footer tells how to convert them."""

    def view_of(source: Source) -> SourceView | None:
        footer, transforms = source.footer, source.footer.transforms
        if transforms.get("normalized_actions") is None or transforms.get(ACTIONS_FOR_ENV):
            return None
        has_box = "Box" in repr(footer.policy.get("action_space"))
        is_changed = has_box and (transforms["normalized_actions"] or transforms.get("clipped_actions"))
        return _view_in_units(source, normalized=False) if is_changed else None

    return through_views(scan, view_of)


def _view_in_units(source: Source, *, normalized: bool) -> SourceView:
    transforms = source.footer.transforms | {"normalized_actions": normalized}
    return _ConvertingView(source, replace(source.footer, policy=source.footer.policy | {"transforms": transforms}))


def unconverted_inputs(scan: Scan) -> str | None:
    """Why `action_dist_inputs` is not in the units of the actions in a scan from `in_same_units`, if it is not."""
    for source in scan.unlike_sources:
        is_rescaled, policy = isinstance(source, _ConvertingView) and source.rescales, source.footer.policy
        if is_rescaled and actions.INPUTS in source.footer.columns and not actions.can_rescale_inputs(policy):
            return (
                f"The actions of run {source.footer.run_id!r} are converted to other units, but its "
                f"{actions.INPUTS!r} cannot be, as they are those of a "
                f"{policy.get('action_distribution') or 'distribution that is not named'}. "
                f"Give columns=[...] without {actions.INPUTS!r}."
            )
    return None


def _units_of(footer: Footer) -> tuple[str, bool] | None:
    """A file's action space in words, and whether its actions are normalised. None if that is unknown, or all one."""
    space, is_normalized = footer.policy.get("action_space"), footer.transforms.get("normalized_actions")
    if is_normalized is None or footer.transforms.get(ACTIONS_FOR_ENV) or not any(scaled_bounds(space)):
        return None
    return space_in_words(space, bounds=True), bool(is_normalized)


@dataclass
class _ConvertingView(SourceView):
    """Reads a source in the units that the view's footer states."""

    @property
    def rescales(self) -> bool:
        """Whether the units change. Otherwise the actions are only clipped."""
        return self._to_normalized != bool(self.stored.footer.transforms["normalized_actions"])

    def read(self, group: int, names: Collection[str]) -> dict[str, pa.Array]:
        arrays = dict(self.stored.read(group, names))
        for key in KEYS_IN_ACTION_UNITS:
            if any(column.name in arrays for column in self._columns_of(key)):
                stored, present = self._decoded(group, key, arrays)
                for name, rows in self._converted(group, key, stored, present).items():
                    arrays[name] = _encoded(self.footer.columns[name], rows, present)
        return {name: arrays[name] for name in names}

    @property
    def _to_normalized(self) -> bool:
        return bool(self.footer.transforms["normalized_actions"])

    @cached_property
    def _space(self) -> Any:
        from rlrecord.spaces import documents

        return documents.partial_space_from_json(self.footer.policy["action_space"])

    def _columns_of(self, key: str) -> list[Column]:
        return [column for column in self.footer.columns.values() if column.path[0] == key]

    def _decoded(self, group: int, key: str, known: dict[str, pa.Array]) -> tuple[dict[str, Array], Array]:
        """Each leaf of a top-level column in the rows that have them all, and which rows those are."""
        columns = self._columns_of(key)
        unread = [column.name for column in columns if column.name not in known]
        arrays = known | (self.stored.read(group, unread) if unread else {})
        present = np.all([valid_rows(arrays[column.name]) for column in columns], axis=0)
        for column in columns:
            if column.holds_objects or column.is_ragged or arrays[column.name].null_count != np.sum(~present):
                raise self._unfit(column.name, "is not numbers of one shape in every step")
        return {c.name: c.codec.decode(c, arrays[c.name].drop_null(), None) for c in columns}, present

    def _converted(self, group: int, key: str, stored: dict[str, Array], present: Array) -> dict[str, Array]:
        """The leaves of a top-level column that change."""
        from rlrecord.spaces import units

        if not present.any():
            return {}
        if key == "actions":
            return self._actions(key, stored)
        if key == "prev_actions":
            # Zeros stand for the action before an episode's first, in any units.
            is_first = self._is_first_step(group)[present]
            converted = self._actions(key, stored)
            for name, rows in converted.items():
                rows[is_first & ~stored[name].reshape(len(rows), -1).any(axis=1)] = 0
            return converted
        if key != actions.INPUTS:
            self._warn_if_clipped(group)
        if not self.rescales or key not in stored:
            return {}
        if key == actions.INPUTS:
            policy, subject = self.footer.policy, f"policy {self.footer.policy_id!r}"
            if not actions.can_rescale_inputs(policy):
                return {}
            return {key: actions.rescaled_inputs(stored[key], policy, subject, to_normalized=self._to_normalized)}
        gain = units.log_density_gain(self._space) * (1 if self._to_normalized else -1)
        return {key: stored[key] + gain if key == "action_logp" else stored[key] * math.exp(gain)}

    def _in_space(self, key: str, stored: dict[str, Array]) -> Any:
        """Stored actions in the nesting, shapes and dtypes of their space."""
        from rlrecord.spaces import flattening, structure

        space, how = self._space, flattening.OLD_STACK_ACTIONS
        nested = nest(stored, self.footer.columns)[key]
        try:
            if structure.is_nested(space) and key in stored:
                return flattening.unflatten(nested.reshape(len(nested), flattening.flat_size(space, how)), space, how)
            return structure.cast_to_space(nested, space)
        except (ValueError, LookupError, AttributeError):
            raise self._unfit(key, f"does not fit the file's action space, {space}") from None

    def _actions(self, key: str, stored: dict[str, Array]) -> dict[str, Array]:
        """New arrays of actions in the view's units, in the shapes and the flattening of the stored ones."""
        from rlrecord.spaces import flattening, structure, units

        space, footer, nested = self._space, self.stored.footer, self._in_space(key, stored)
        if self._to_normalized:
            nested = structure.map_leaves(units.to_normalized, nested, space)
        else:
            nested = actions.to_env_actions(nested, footer.policy, footer.run.get("api_stack"))
        if structure.is_nested(space) and key in stored:
            nested = flattening.flatten(nested, space, flattening.OLD_STACK_ACTIONS)
        leaves = {name: structure.value_at(nested, footer.columns[name].path[1:]) for name in stored}
        for name, rows in leaves.items():
            if stored[name].dtype.kind in "iub" and (rows % 1).any():
                raise self._unfit(name, "has whole numbers for a space of floats")
        return {name: np.array(rows).reshape(stored[name].shape) for name, rows in leaves.items()}

    def _is_first_step(self, group: int) -> Array:
        t = self.footer.columns.get("t")
        if t is None or not t.codec.is_scalar:
            return np.zeros(self.footer.group_rows[group], bool)
        return np.asarray(self.stored.read(group, ["t"])["t"].to_numpy(zero_copy_only=False) == 0)

    def _warn_if_clipped(self, group: int) -> None:
        """A density can be rescaled, but an action that was clipped to a bound has none."""
        from rlrecord.spaces import structure, units

        if self._to_normalized or not self._columns_of("actions"):
            return
        drawn = self._in_space("actions", self._decoded(group, "actions", {})[0])
        clip = units.clip_as_unsquashed if self.rescales else units.clip_to_bounds
        leaves = ((structure.value_at(drawn, path), leaf) for path, leaf in structure.leaves(self._space))
        if any(not np.array_equal(clip(rows, leaf), rows, equal_nan=True) for rows, leaf in leaves):
            message = (
                f"Some actions of run {self.footer.run_id!r} are given clipped to their bounds, as the env got them, "
                "but their 'action_logp' is the density of the action that was drawn beyond the bound. "
                "Do without that column, or read that run with to_numpy() for the actions as they were drawn."
            )
            warnings.warn(message, RLRecordWarning, stacklevel=2)

    def _unfit(self, name: str, fault: str) -> QueryError:
        return QueryError(
            f"The column {name!r} of {self.location} {fault}, so it cannot be converted to the units of the other "
            "files. Choose one run with filter(run=...), or give columns=[...] without it."
        )


def _encoded(column: Column, rows: Array, present: Array) -> pa.Array:
    """A column as its file would hold it, given the rows that are not null."""
    leaf = Form("array", rows.dtype.name, column.shape), len(rows), [np.ascontiguousarray(rows)]
    return column.codec.assemble(column, [leaf], None if present.all() else present)[0]
