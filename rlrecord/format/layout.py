"""A part's layout: its nesting, and the dtype and shape of each leaf as it was written."""

import functools
import math
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import orjson

from rlrecord.format.batch import Id
from rlrecord.format.dtypes import is_small_float, parse_dtype

CONTEXT_COLUMNS = ("policy_id", "agent_id", "phase", "iteration", "writer_id", "batch_id", "written_at")
EXTRAS_COLUMN = "_extras"
NOTES_PREFIX = "_types."
#: The column of what the env was given, where that does not follow from `actions`. It is RLlib's name for it too.
ACTIONS_FOR_ENV = "actions_for_env"
#: A tensor with at least this many bytes in a row is stored as bytes rather than as a list.
WIDE_BYTES = 1024

# Readers add `policy` from the folder's name.
_TAKEN_NAMES = frozenset({*CONTEXT_COLUMNS, EXTRAS_COLUMN, "policy"})

#: A leaf's index, or `("dict" | "ordered_dict" | "tuple", ((key, Tree), ...))`.
Tree = Any
KeyPath = tuple[Id, ...]


class Form(NamedTuple):
    """What a leaf holds.

    Attributes:
        kind: `array`, `ragged` (arrays of varying length), `text` or `json`.
        dtype: The dtype of the array, or for a ragged leaf that of each row's array.
        shape: The shape of one row. A ragged row's first dimension is -1.
        per: `step`, `sequence`, or `part` for a value that is kept with the part's extras.
        padded: Whether the caller's value included padding.
        is_list: Whether the rows came in a list and not in an array.
    """

    kind: str
    dtype: str
    shape: tuple[int, ...] = ()
    per: str = "step"
    padded: bool = False
    is_list: bool = False

    @property
    def row_bytes(self) -> int:
        return parse_dtype(self.dtype).itemsize * math.prod(self.shape)

    @property
    def is_array(self) -> bool:
        """Whether the rows are one array of plain values."""
        return self.kind == "array"

    @property
    def is_wide(self) -> bool:
        return self.is_array and self.row_bytes >= WIDE_BYTES


#: A tree, and the form of each of its leaves.
Outline = tuple[Tree, tuple[Form, ...]]
NOTHING: Outline = (("dict", ()), ())


@dataclass(frozen=True)
class Leaf:
    """One array or list in a part's nested columns, with the name of the column that stores it."""

    name: str
    path: KeyPath
    #: The container that each key of the path after the first is looked up in.
    nesting: tuple[str, ...]
    form: Form
    #: For a wide `new_obs`, the `obs` column whose next row it usually equals.
    follows: str | None = None
    #: The same for a wide `new_env_obs` and its `env_obs`. Its repeats are left out of Parquet files but not of
    #: journals, where the first release expects every row.
    follows_once_sealed: str | None = None


class Layout:
    """A part's nesting and leaves, with what writing and reading need to know of them worked out once.

    Build it with `layout_of` or `parse_layout`, which return the same object for the same layout.
    """

    def __init__(self, policy_id: Id, tree: Tree, forms: Sequence[Form], reserved: Outline) -> None:
        self.policy_id = policy_id
        self.tree = tree
        self.leaves = _name_leaves(tree, forms)
        self.reserved = _name_leaves(*reserved)
        self.index = {leaf.name: i for i, leaf in enumerate(self.leaves)}
        #: The index of each leaf that has a column. The others, `per_part`, are kept with the extras.
        self.stored_index = {leaf.name: i for i, leaf in enumerate(self.leaves) if leaf.form.per != "part"}
        self.per_part = [i for i, leaf in enumerate(self.leaves) if leaf.form.per == "part"]
        self.is_padded = any(form.padded for form in forms)
        dtypes = {i: parse_dtype(form.dtype) for i, form in enumerate(forms) if form.kind in ("array", "ragged")}
        #: The wide leaves of single bytes, which compress well.
        self.images = [i for i, dtype in dtypes.items() if forms[i].is_wide and dtype.itemsize == 1]
        #: Whether every array has a dtype that Python's buffer protocol knows.
        self.has_plain_dtypes = all(d.char in "?bBhHiIlLqQefd" and not is_small_float(d) for d in dtypes.values())
        document = {"policy_id": policy_id, **_outline_to_json(tree, self.leaves)}
        self.text = orjson.dumps(document | {"reserved": _outline_to_json(reserved[0], self.reserved)})
        #: The keys, if nothing is nested.
        self._flat_keys = [key for key, _ in tree[1]] if all(type(node) is int for _, node in tree[1]) else None

    def __reduce__(self) -> tuple[Any, ...]:
        return parse_layout, (self.text,)

    def nest(self, leaves: Sequence[Any]) -> dict[str, Any]:
        """A part's columns from the value of each leaf."""
        if self._flat_keys is not None:
            return dict(zip(self._flat_keys, leaves, strict=True))
        return {key: _nest(node, leaves) for key, node in self.tree[1]}


layout_of = functools.lru_cache(maxsize=1024)(Layout)


@functools.lru_cache(maxsize=1024)
def parse_layout(text: bytes) -> Layout:
    document = orjson.loads(text)
    return layout_of(document["policy_id"], *_outline_from_json(document), _outline_from_json(document["reserved"]))


def layout_of_leaves(policy_id: Id, leaves: Iterable[Leaf]) -> Layout:
    """The layout with these leaves, going by their paths, nesting and forms. It reserves no columns."""
    forms: list[Form] = []

    def tree_of(below: list[Leaf], depth: int) -> Tree:
        if depth and len(below[0].path) == depth:
            forms.append(below[0].form)
            return len(forms) - 1
        by_key: dict[Id, list[Leaf]] = {}
        for leaf in below:
            by_key.setdefault(leaf.path[depth], []).append(leaf)
        container = below[0].nesting[depth - 1] if depth else "dict"
        return container, tuple((key, tree_of(of_key, depth + 1)) for key, of_key in by_key.items())

    tree = tree_of(list(leaves), 0)
    return layout_of(policy_id, tree, tuple(forms), NOTHING)


def dotted(path: KeyPath) -> str:
    return ".".join(map(str, path))


def is_side_column(name: str) -> bool:
    """Whether this column only serves exact readback."""
    return name == EXTRAS_COLUMN or name.startswith(NOTES_PREFIX)


def _name_leaves(tree: Tree, forms: Sequence[Form]) -> tuple[Leaf, ...]:
    """The leaves of a tree, each with a column name that is free."""
    places = list(_walk(tree, (), ()))
    form_at = {path: form for (path, _), form in zip(places, forms, strict=True)}
    name_at: dict[KeyPath, str] = {}
    taken: set[str] = set()
    for path, _ in places:
        name = dotted(path)
        # DuckDB ignores the case of column names.
        if name.lower() in _TAKEN_NAMES or name.startswith(NOTES_PREFIX) or not name:
            name = f"user.{name}"
        while name in taken:
            name += "~"
        taken.add(name)
        name_at[path] = name
    leaves = []
    for path, nesting in places:
        form = form_at[path]
        followed = {}
        for key in ("obs", "env_obs"):
            other = (key, *path[1:])
            if path[0] == f"new_{key}" and form.is_wide and form.per == "step" and form_at.get(other) == form:
                followed[key] = name_at[other]
        leaves.append(Leaf(name_at[path], path, nesting[1:], form, followed.get("obs"), followed.get("env_obs")))
    return tuple(leaves)


def _walk(tree: Tree, path: KeyPath, nesting: tuple[str, ...]) -> Iterator[tuple[KeyPath, tuple[str, ...]]]:
    """Each leaf's path, and the container that each key of it is looked up in."""
    if type(tree) is int:
        yield path, nesting
    else:
        for key, node in tree[1]:
            yield from _walk(node, (*path, key), (*nesting, tree[0]))


def _nest(tree: Tree, leaves: Sequence[Any]) -> Any:
    if type(tree) is int:
        return leaves[tree]
    items = {key: _nest(node, leaves) for key, node in tree[1]}
    if tree[0] == "tuple":
        return tuple(items.values())
    return OrderedDict(items) if tree[0] == "ordered_dict" else items


def _frozen(node: Any) -> Any:
    """Parsed JSON with tuples for lists, so that it can be a cache's key."""
    return tuple(map(_frozen, node)) if type(node) is list else node


def _outline_to_json(tree: Tree, leaves: Sequence[Leaf]) -> dict[str, Any]:
    """The tree, and each leaf's name and form. A field that has its default is left out."""
    defaults = Form._field_defaults.items()
    forms = ([("name", leaf.name), *leaf.form._asdict().items()] for leaf in leaves)
    return {"tree": tree, "leaves": [dict(item for item in form if item not in defaults) for form in forms]}


def _outline_from_json(document: dict[str, Any]) -> Outline:
    for leaf in document["leaves"]:  # A `Layout` multiplies the dimensions, which would repeat text or a list.
        if any(type(size) is not int for size in leaf.get("shape", ())):
            raise ValueError(f"a dimension of column {leaf['name']!r} is not a whole number")
    forms = ({key: _frozen(value) for key, value in leaf.items() if key != "name"} for leaf in document["leaves"])
    return _frozen(document["tree"]), tuple(Form(**fields) for fields in forms)
