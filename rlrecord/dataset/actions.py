"""What the policy could have done, and what the env was given."""

import math
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from rlrecord.common.arrays import Array
from rlrecord.dataset.chunk import Chunk
from rlrecord.dataset.progress import each_chunk
from rlrecord.dataset.scan import Scan
from rlrecord.dataset.tables import tables
from rlrecord.errors import QueryError
from rlrecord.format.decode import nest
from rlrecord.format.layout import KeyPath
from rlrecord.spaces.bounds import bounds_from_json

INPUTS = "action_dist_inputs"

Space = dict[str, Any]

_KNOWN = re.compile(
    r"(Torch|Tf)?(Categorical|DiagGaussian|SquashedGaussian|Multi(Categorical|(Action)?Distribution))(Partial)?"
)
#: RLlib's squashed Gaussian clips the logarithm of its deviation to these.
_LOG_STD_BOUNDS = (-5, 2)


class Gaussian(NamedTuple):
    """Each `[rows, *action shape]`."""

    mean: Array
    std: Array


def action_probs(scan: Scan, *, env_units: bool) -> Any:
    if INPUTS not in scan.names:
        raise QueryError(
            f"Action probabilities come from the column {INPUTS!r}, which this dataset lacks; not every algorithm "
            f"has it. The columns are: {', '.join(scan.names)}."
        )
    return _join(scan, "action distributions", lambda chunk: _distributions(chunk, _policy(scan, chunk), env_units))


def env_actions(scan: Scan) -> Any:
    names = scan.resolve("actions")
    return _join(scan, "actions", lambda chunk: _env_actions(chunk, _policy(scan, chunk), names))


def _policy(scan: Scan, chunk: Chunk) -> dict[str, Any]:
    return chunk.footer.policy or scan.describe_policy(chunk.policy_id)


def _join(scan: Scan, noun: str, read: Callable[[Chunk], Any]) -> Any:
    """The nested arrays of all chunks, end to end."""
    chunks = [chunk for _, chunk in each_chunk(scan.chunks, "Reading actions")]
    # Without rows, any row group of the policy still gives the shapes.
    pieces = [read(chunk) for chunk in chunks or [Chunk(source, 0) for source in scan.sources[:1]]]
    if not pieces:
        raise QueryError(f"No policy meets all the filters, so there are no {noun}.")
    shapes = [_map(lambda rows: list(rows.shape[1:]), piece) for piece in pieces]
    kinds = {f"{shape} for policy {chunk.policy_id!r}" for shape, chunk in zip(shapes, chunks, strict=False)}
    if any(shape != shapes[0] for shape in shapes):
        raise QueryError(
            f"The {noun} have shapes that fit no one array: {'; '.join(sorted(kinds))}. "
            "Choose one with filter(policy_id=...)."
        )
    return _map(lambda *rows: tables.concatenate(rows)[: scan.rows], *pieces)


def _map(function: Callable[..., Any], *values: Any) -> Any:
    first = values[0]
    if isinstance(first, dict):
        return {key: _map(function, *(value[key] for value in values)) for key in first}
    if isinstance(first, tuple):
        items = [_map(function, *same) for same in zip(*values, strict=True)]
        return Gaussian(*items) if isinstance(first, Gaussian) else tuple(items)
    return function(*values)


def _leaves(space: Space, path: KeyPath = ()) -> Iterator[tuple[KeyPath, Space]]:
    """In the order in which RLlib flattens them, with a Dict's keys sorted."""
    if space["type"] not in ("Dict", "Tuple"):
        yield path, space
        return
    items = sorted(space["spaces"], key=lambda item: item[0]) if space["type"] == "Dict" else enumerate(space["spaces"])
    for key, inner in items:
        yield from _leaves(inner, (*path, key))


def _nested(space: Space, found: dict[KeyPath, Any], path: KeyPath = ()) -> Any:
    if space["type"] == "Dict":
        return {key: _nested(inner, found, (*path, key)) for key, inner in space["spaces"]}
    if space["type"] == "Tuple":
        return tuple(_nested(inner, found, (*path, key)) for key, inner in enumerate(space["spaces"]))
    return found[path]


def _distributions(chunk: Chunk, policy: dict[str, Any], env_units: bool) -> Any:
    subject = f"policy {chunk.policy_id!r}"
    name = policy.get("action_distribution") or "Categorical"
    if not _KNOWN.fullmatch(name):
        raise QueryError(
            f"The actions of {subject} were drawn from a {name}; expected a categorical or a Gaussian "
            f"distribution. Its parameters are in to_numpy({INPUTS!r})."
        )
    column = chunk.footer.columns.get(INPUTS)
    if column is None or column.dtype == "object" or column.is_ragged:
        raise QueryError(
            f"Some steps of {subject} have no {INPUTS!r} of one fixed shape. "
            "Choose the others with filter(policy_id=...) or by their files."
        )
    stored = chunk.numpy([INPUTS])[INPUTS]
    inputs = np.ma.filled(stored.astype(np.float64), np.nan).reshape(len(stored), math.prod(column.shape))
    space = policy.get("action_space") or _guess_space(chunk, inputs.shape[1], subject)
    leaves = dict(_leaves(space))
    sizes = {path: _input_sizes(leaf, subject) for path, leaf in leaves.items()}
    if (expected := sum(map(sum, sizes.values()))) != inputs.shape[1]:
        raise QueryError(
            f"The action space of {subject} needs {expected} values of {INPUTS!r} in each row, but there are "
            f"{inputs.shape[1]}. They are in to_numpy({INPUTS!r})."
        )
    pieces = iter(np.split(inputs, np.cumsum([size for own in sizes.values() for size in own])[:-1], axis=1))
    scales = env_units and _is_normalized(policy, chunk)
    found: dict[KeyPath, Any] = {}
    for path, leaf in leaves.items():
        own = [next(pieces) for _ in sizes[path]]
        if _is_continuous(leaf):
            mean, log_std = (piece.reshape(len(piece), *leaf["shape"]) for piece in own)
            found[path] = _gaussian(mean, log_std, leaf, "Squashed" in name, env_units, scales)
        else:
            found[path] = np.concatenate(list(map(_softmax, own)), axis=1)
    return _nested(space, found)


def _guess_space(chunk: Chunk, width: int, subject: str) -> Space:
    actions = chunk.footer.columns.get("actions")
    if actions is not None and "int" in actions.dtype and math.prod(actions.shape) == 1:
        return {"type": "Discrete", "n": width}
    if actions is not None and "float" in actions.dtype and 2 * math.prod(actions.shape) == width:
        return {"type": "Box", "dtype": "float32", "shape": list(actions.shape), "low": "-inf", "high": "inf"}
    raise QueryError(
        f"The files of {subject} state no action space, and its actions do not show how to read {INPUTS!r}. "
        f"The values are in to_numpy({INPUTS!r})."
    )


def _input_sizes(leaf: Space, subject: str) -> list[int]:
    """Of the logits of each choice, or of a Gaussian's mean and of its deviation."""
    if leaf["type"] == "Discrete":
        return [leaf["n"]]
    if leaf["type"] == "MultiDiscrete":
        return list(np.ravel(leaf["nvec"]).tolist())
    if leaf["type"] != "Box":
        raise QueryError(f"The actions of {subject} are {leaf['type']}; expected Discrete, MultiDiscrete or Box.")
    if _is_continuous(leaf):
        return [math.prod(leaf["shape"])] * 2
    low, high = bounds_from_json(leaf)
    return list((high.astype(np.int64) - low + 1).ravel().tolist())


def _softmax(logits: Array) -> Array:
    with np.errstate(invalid="ignore"):
        weights = np.exp(logits - logits.max(axis=1, keepdims=True))
    probabilities: Array = weights / weights.sum(axis=1, keepdims=True)
    return probabilities


def _gaussian(mean: Array, log_std: Array, box: Space, is_squashed: bool, env_units: bool, scales: bool) -> Gaussian:
    std = np.exp(np.clip(log_std, *_LOG_STD_BOUNDS) if is_squashed else log_std)
    if is_squashed and env_units:
        mean, std = _moments_of_tanh(mean, std)
    if not scales or not _is_bounded(box):
        return Gaussian(mean, std)
    low, high = (bound.astype(np.float64) for bound in bounds_from_json(box))
    return Gaussian(low + (mean + 1) * (high - low) / 2, std * (high - low) / 2)


def _moments_of_tanh(mean: Array, std: Array) -> tuple[Array, Array]:
    """By the trapezoid rule, on a grid that is fine enough for the widest deviation."""
    nodes = np.linspace(-6, 6, 161)
    weights = np.exp(-(nodes**2) / 2)
    centre, first, second = np.tanh(mean), np.zeros_like(mean), np.zeros_like(mean)
    for node, weight in zip(nodes, weights / weights.sum(), strict=True):
        offset = np.tanh(mean + node * std) - centre
        first += weight * offset
        second += weight * offset**2
    return centre + first, np.sqrt(np.maximum(second - first**2, 0))


def _env_actions(chunk: Chunk, policy: dict[str, Any], names: list[str]) -> Any:
    actions = nest(chunk.numpy(names), chunk.footer.columns).get("actions")
    if actions is None:
        raise QueryError(f"Some steps of policy {chunk.policy_id!r} have no actions. Filter them out first.")
    is_normalized = _is_normalized(policy, chunk)
    is_clipped = (policy.get("transforms") or {}).get("clipped_actions")
    space = policy.get("action_space")
    if space is None:
        return actions
    leaves = dict(_leaves(space))
    is_flattened = () not in leaves and isinstance(actions, np.ndarray)
    found, at = {}, 0
    for path, leaf in leaves.items():
        if is_flattened:
            shape = _shape(leaf)
            rows = actions.reshape(len(actions), -1)[:, at : at + math.prod(shape)]
            rows = rows.astype(leaf.get("dtype", "int64")).reshape(len(rows), *shape)
            at += math.prod(shape)
        else:
            rows = actions
            for key in path:
                rows = rows[key]
        if leaf["type"] == "Box":
            low, high = bounds_from_json(leaf)
            if is_normalized and _is_bounded(leaf):
                rows = np.clip(low + (rows + 1) * (high - low) / 2, low, high) if _is_continuous(leaf) else low + rows
            elif is_clipped and not is_normalized:
                rows = np.clip(rows, low, high)
        found[path] = rows
    return _nested(space, found)


def _is_normalized(policy: dict[str, Any], chunk: Chunk) -> bool:
    stated = (policy.get("transforms") or {}).get("normalized_actions")
    has_floats = any(c.path[0] == "actions" and "float" in c.dtype for c in chunk.footer.columns.values())
    is_unknown = stated is None and chunk.footer.origin.units_may_be_unknown
    if has_floats and (is_unknown or (stated and "action_space" not in policy)):
        raise QueryError(
            f"The files of policy {chunk.policy_id!r} do not say how its actions map to the env's units, as "
            "converted ones cannot. to_numpy('actions') has them as they were stored."
        )
    return bool(stated)


def _shape(leaf: Space) -> tuple[int, ...]:
    if leaf["type"] == "MultiBinary":
        return tuple(np.atleast_1d(leaf["n"]).tolist())
    return tuple(leaf["shape"] if leaf["type"] == "Box" else np.shape(leaf.get("nvec", 0)))


def _is_continuous(leaf: Space) -> bool:
    return bool(leaf["type"] == "Box" and "float" in leaf["dtype"])


def _is_bounded(box: Space) -> bool:
    return all(np.isfinite(bound).all() for bound in bounds_from_json(box))
