"""A scan with the env's side of each step in the usual columns: its own observations, or the actions that it got.

A view is made of renamed sources, so every reader gets those values without knowing of `env_obs` or `actions_for_env`,
and files that were recorded with and without a filter agree.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

import pyarrow as pa

from rlrecord.dataset.scan import Scan
from rlrecord.format.columns import Column
from rlrecord.format.footer import Footer
from rlrecord.format.layout import ACTIONS_FOR_ENV, NOTES_PREFIX, NOTHING, Form, Layout, Leaf, Tree, layout_of
from rlrecord.format.leaves import ENV_OBSERVATION_COLUMNS
from rlrecord.storage.files.location import Location
from rlrecord.storage.footers import Source

#: For each column of a view, the stored one that takes its place.
_Replacements = Mapping[Any, str]


def with_env_observations(scan: Scan) -> Scan:
    """The same rows, with `env_obs` and `new_env_obs` in place of `obs` and `new_obs` in each file that has them.

    Such a file's footer then states the env's space, and no filter or flattening. Other files are as they were.
    """

    def describe(footer: Footer) -> dict[str, Any]:
        policy, transforms = dict(footer.policy), {"observation_filter": None, "flattened_observations": False}
        if "env_observation_space" in policy:
            policy["observation_space"] = policy.pop("env_observation_space")
        return policy | {"transforms": footer.transforms | transforms}

    return _viewed(scan, ENV_OBSERVATION_COLUMNS, describe)


def with_env_actions(scan: Scan) -> Scan:
    """The same rows, with `actions_for_env` in place of `actions` in each file that has it, in the env's units."""
    untransformed = dict.fromkeys(("normalized_actions", "flattened_actions", ACTIONS_FOR_ENV), False)
    replacements = {"actions": ACTIONS_FOR_ENV}
    return _viewed(scan, replacements, lambda footer: footer.policy | {"transforms": footer.transforms | untransformed})


def _viewed(scan: Scan, replacements: _Replacements, describe: Callable[[Footer], dict[str, Any]]) -> Scan:
    """`describe` gives the policy's description for a file in which columns are replaced."""

    def view_of(source: Source) -> SourceView | None:
        # Judged by its parts, since a file keeps the columns of its writer's earlier files even if they are all null.
        if any(leaf.path[0] in replacements.values() for layout in source.footer.layouts for leaf in layout.leaves):
            return _RenamingView.of(source, replacements, describe(source.footer))
        return None

    return through_views(scan, view_of)


def through_views(scan: Scan, view_of: Callable[[Source], "SourceView | None"]) -> Scan:
    """The same rows, read through the view of each source that has one."""
    views = {key: view_of(source) for key, source in {id(source): source for source, _ in scan.groups}.items()}
    if not any(views.values()):
        return scan
    groups = [(cast(Source, views[id(source)] or source), group) for source, group in scan.groups]
    return Scan(groups, scan.selection, scan.name)


@dataclass
class SourceView:
    """A `Source` that stands for another, with a footer of its own. A subclass has the `read` that fits that footer."""

    stored: Source
    footer: Footer

    @property
    def location(self) -> Location:
        return self.stored.location

    @property
    def size(self) -> int:
        return self.stored.size

    @property
    def is_journal(self) -> bool:
        return self.stored.is_journal

    def group_bytes(self, group: int) -> int:
        return self.stored.group_bytes(group)

    def check(self, group: int) -> None:
        self.stored.check(group)


@dataclass
class _RenamingView(SourceView):
    """Reads a source under the names of the view.

    Attributes:
        stored_names: For each renamed column, its name in the file.
    """

    stored_names: dict[str, str]

    @classmethod
    def of(cls, source: Source, replacements: _Replacements, policy: dict[str, Any]) -> "_RenamingView":
        footer, new_keys = source.footer, {stored: key for key, stored in replacements.items()}
        kept = [column for column in footer.columns.values() if column.path[0] not in replacements]
        columns = [_renamed_column(column, new_keys) for column in kept]
        stored_names = {
            prefix + column.name: prefix + stored.name
            for column, stored in zip(columns, kept, strict=True)
            for prefix in ("", NOTES_PREFIX)
            if column is not stored
        }
        in_view = replace(
            footer,
            policy=policy,
            columns={column.name: column for column in columns},
            layouts=[_renamed_layout(layout, new_keys) for layout in footer.layouts],
        )
        return cls(source, in_view, stored_names)

    def read(self, group: int, names: Collection[str]) -> dict[str, pa.Array]:
        stored_names = [self.stored_names.get(name, name) for name in names]
        arrays = self.stored.read(group, stored_names)
        return {name: arrays[stored_name] for name, stored_name in zip(names, stored_names, strict=True)}


def _renamed_column(column: Column, new_keys: Mapping[Any, str]) -> Column:
    def renamed(name: str) -> str:
        key, dot, rest = name.partition(".")
        return new_keys[key] + dot + rest

    if column.path[0] not in new_keys:
        return column
    path = (new_keys[column.path[0]], *column.path[1:])
    return replace(column, name=renamed(column.name), path=path, follows=column.follows and renamed(column.follows))


def _renamed_layout(layout: Layout, new_keys: Mapping[Any, str]) -> Layout:
    forms: list[Form] = []
    container, children = layout.tree
    kept = ((new_keys.get(key, key), node) for key, node in children if key not in new_keys.values())
    tree = _renumbered((container, kept), layout.leaves, forms)
    return layout_of(layout.policy_id, tree, tuple(forms), NOTHING)


def _renumbered(tree: Tree, leaves: Sequence[Leaf], forms: list[Form]) -> Tree:
    """A tree that has lost some leaves, with the others numbered anew. Their forms are added to `forms`."""
    if type(tree) is int:
        forms.append(leaves[tree].form)
        return len(forms) - 1
    return tree[0], tuple((key, _renumbered(node, leaves, forms)) for key, node in tree[1])
