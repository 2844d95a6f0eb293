"""A scan as if no connector had rewritten its observations: `obs` and `new_obs` are the env's own.

The view is made of renamed sources, so every reader gets the env's observations without knowing of `env_obs`, and files
that were recorded with and without a filter agree.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

import pyarrow as pa

from rlrecord.dataset.scan import Scan
from rlrecord.format.columns import Column
from rlrecord.format.footer import Footer
from rlrecord.format.layout import NOTES_PREFIX, NOTHING, Form, Layout, Leaf, Tree, layout_of
from rlrecord.format.leaves import ENV_OBSERVATION_COLUMNS
from rlrecord.storage.files.location import Location
from rlrecord.storage.footers import Source

#: The key that each column of the env's observations has in the view.
_KEY_IN_VIEW: dict[Any, str] = {stored: key for key, stored in ENV_OBSERVATION_COLUMNS.items()}


def with_env_observations(scan: Scan) -> Scan:
    """The same rows, with `env_obs` and `new_env_obs` in place of `obs` and `new_obs` in each file that has them.

    Such a file's footer then states the env's space, and no filter or flattening. Other files are as they were.
    """
    sources = {id(source): source for source, _ in scan.groups}
    views = {key: _View.of(source) for key, source in sources.items() if _has_env_observations(source.footer)}
    if not views:
        return scan
    groups = [(cast(Source, views.get(id(source), source)), group) for source, group in scan.groups]
    return Scan(groups, scan.selection, scan.name)


@dataclass
class _View:
    """A `Source` that reads another under the names of the view.

    Attributes:
        stored_names: For each renamed column, its name in the file.
    """

    stored: Source
    footer: Footer
    stored_names: dict[str, str]
    location: Location
    size: int
    is_journal: bool

    @classmethod
    def of(cls, source: Source) -> "_View":
        footer = source.footer
        kept = [column for column in footer.columns.values() if column.path[0] not in ENV_OBSERVATION_COLUMNS]
        columns = list(map(_column_in_view, kept))
        stored_names = {
            prefix + column.name: prefix + stored.name
            for column, stored in zip(columns, kept, strict=True)
            for prefix in ("", NOTES_PREFIX)
            if column is not stored
        }
        in_view = replace(
            footer,
            policy=_policy_in_view(footer),
            columns={column.name: column for column in columns},
            layouts=list(map(_layout_in_view, footer.layouts)),
        )
        return cls(source, in_view, stored_names, source.location, source.size, source.is_journal)

    def read(self, group: int, names: Collection[str]) -> dict[str, pa.Array]:
        stored_names = [self.stored_names.get(name, name) for name in names]
        arrays = self.stored.read(group, stored_names)
        return {name: arrays[stored_name] for name, stored_name in zip(names, stored_names, strict=True)}

    def group_bytes(self, group: int) -> int:
        return self.stored.group_bytes(group)

    def check(self, group: int) -> None:
        self.stored.check(group)


def _has_env_observations(footer: Footer) -> bool:
    """Judged by its parts, since a file keeps the columns of its writer's earlier files even if they are all null."""
    return any(leaf.path[0] in _KEY_IN_VIEW for layout in footer.layouts for leaf in layout.leaves)


def _policy_in_view(footer: Footer) -> dict[str, Any]:
    policy = dict(footer.policy)
    if "env_observation_space" in policy:
        policy["observation_space"] = policy.pop("env_observation_space")
    return policy | {"transforms": footer.transforms | {"observation_filter": None, "flattened_observations": False}}


def _column_in_view(column: Column) -> Column:
    if column.path[0] not in _KEY_IN_VIEW:
        return column
    follows = column.follows and _name_in_view(column.follows)
    path = (_KEY_IN_VIEW[column.path[0]], *column.path[1:])
    return replace(column, name=_name_in_view(column.name), path=path, follows=follows)


def _name_in_view(name: str) -> str:
    key, dot, rest = name.partition(".")
    return _KEY_IN_VIEW[key] + dot + rest


def _layout_in_view(layout: Layout) -> Layout:
    forms: list[Form] = []
    container, children = layout.tree
    kept = ((_KEY_IN_VIEW.get(key, key), node) for key, node in children if key not in ENV_OBSERVATION_COLUMNS)
    tree = _renumbered((container, kept), layout.leaves, forms)
    return layout_of(layout.policy_id, tree, tuple(forms), NOTHING)


def _renumbered(tree: Tree, leaves: Sequence[Leaf], forms: list[Form]) -> Tree:
    """A tree that has lost some leaves, with the others numbered anew. Their forms are added to `forms`."""
    if type(tree) is int:
        forms.append(leaves[tree].form)
        return len(forms) - 1
    return tree[0], tuple((key, _renumbered(node, leaves, forms)) for key, node in tree[1])
