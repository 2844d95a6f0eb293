"""What the policy could have done, and what the env was given.

`rlrecord.spaces` imports Gymnasium, which no other query needs, so it is imported only once there is a space to read.
"""

import math
import re
from typing import Any, NamedTuple

import numpy as np

from rlrecord.common.arrays import Array
from rlrecord.dataset.described import Meaning, ReadColumns, join_chunks, lacks_rows
from rlrecord.dataset.scan import Scan
from rlrecord.errors import QueryError
from rlrecord.format.layout import ACTIONS_FOR_ENV

INPUTS = "action_dist_inputs"

_READABLE_DISTRIBUTIONS = re.compile(
    r"(Torch|Tf)?(Categorical|DiagGaussian|SquashedGaussian|Multi(Categorical|(Action)?Distribution))(Partial)?"
)
#: RLlib's squashed Gaussian clips the logarithm of its deviation to these.
_LOG_STD_BOUNDS = (-5, 2)


class Gaussian(NamedTuple):
    """The distribution of a Box of floats. Both arrays are `[rows, *action shape]`."""

    mean: Array
    std: Array


def action_probs(scan: Scan, *, env_units: bool) -> Any:
    if INPUTS not in scan.names:
        raise QueryError(
            f"Action probabilities come from the column {INPUTS!r}, which this dataset lacks; not every algorithm "
            f"has it. The columns are: {', '.join(scan.names)}."
        )
    return join_chunks(scan, "action distributions", lambda chunk, file: distributions(file, chunk.numpy, env_units))


def env_actions(scan: Scan) -> Any:
    if not any(column.path[0] == ACTIONS_FOR_ENV for column in scan.written_columns):
        scan.resolve("actions")  # Its error lists the columns that there are.
    return join_chunks(scan, "actions", lambda chunk, file: given_actions(file, chunk.numpy))


def distributions(file: Meaning, read_columns: ReadColumns, env_units: bool) -> Any:
    """Probabilities or a `Gaussian` for each leaf of the action space, nested as the space is."""
    from rlrecord.spaces import documents, structure, units

    subject, policy = f"policy {file.policy_id!r}", file.policy
    if env_units and file.transforms.get(ACTIONS_FOR_ENV):
        raise QueryError(
            f"The env was given other actions than those that {subject} drew, so their distribution in the env's "
            "units is not known. Leave out env_units, or use env_actions()."
        )
    name = policy.get("action_distribution") or "Categorical"
    if not _READABLE_DISTRIBUTIONS.fullmatch(name):
        raise QueryError(
            f"The actions of {subject} were drawn from a {name}; expected a categorical or a Gaussian "
            f"distribution. Its parameters are in to_numpy({INPUTS!r})."
        )
    column = file.columns.get(INPUTS)
    if column is None or column.holds_objects or column.is_ragged:
        raise QueryError(
            f"Some steps of {subject} have no {INPUTS!r} of one fixed shape. "
            "Choose the others with filter(policy_id=...) or by their files."
        )
    stored = read_columns([INPUTS])[INPUTS]
    inputs = np.ma.filled(stored.astype(np.float64), np.nan).reshape(len(stored), math.prod(column.shape))
    document = policy.get("action_space") or _guess_space(file, inputs.shape[1], subject)
    space = documents.partial_space_from_json(document)
    blocks = _input_blocks(inputs, space, subject)
    rescales = env_units and _is_normalized(file)
    by_path: dict[structure.LeafPath, Any] = {}
    for path, leaf in structure.leaves(space):
        parameters = blocks[path]
        if structure.is_continuous(leaf):
            mean, log_std = (block.reshape(len(block), *leaf.shape) for block in parameters)
            std = np.exp(np.clip(log_std, *_LOG_STD_BOUNDS) if "Squashed" in name else log_std)
            gaussian = _moments_of_tanh(mean, std) if "Squashed" in name and env_units else Gaussian(mean, std)
            by_path[path] = _rescaled(gaussian, leaf) if rescales and units.is_scaled(leaf) else gaussian
        else:
            by_path[path] = np.concatenate(list(map(_softmax, parameters)), axis=1)
    return structure.nest_as(space, by_path)


def can_rescale_inputs(policy: dict[str, Any]) -> bool:
    """Whether `rescaled_inputs` knows the distribution that a footer's description of a policy names."""
    return bool(_READABLE_DISTRIBUTIONS.fullmatch(policy.get("action_distribution") or ""))


def rescaled_inputs(inputs: Array, policy: dict[str, Any], subject: str, *, to_normalized: bool) -> Array:
    """Rows of `INPUTS` that give the same distribution over actions in the other units.

    Only a plain Gaussian's change. Logits have no units, and nor has what a squashed Gaussian is before its tanh.
    """
    from rlrecord.spaces import documents, structure, units

    if "Squashed" in policy["action_distribution"]:
        return inputs
    space = documents.partial_space_from_json(policy["action_space"])
    rescaled = inputs.reshape(len(inputs), math.prod(inputs.shape[1:])).astype(np.float64)
    blocks = _input_blocks(rescaled, space, subject)
    for path, leaf in structure.leaves(space):
        if structure.is_continuous(leaf) and units.is_scaled(leaf):
            (mean, log_std), scale = blocks[path], units.half_range(leaf).ravel().astype(np.float64)
            centre = leaf.low.ravel() / 2 + leaf.high.ravel() / 2
            mean[:] = (mean - centre) / scale if to_normalized else centre + mean * scale
            log_std += -np.log(scale) if to_normalized else np.log(scale)
    return np.asarray(rescaled.reshape(inputs.shape))


def _input_blocks(inputs: Array, space: Any, subject: str) -> dict[tuple[Any, ...], list[Array]]:
    """For each leaf of the action space, a view of `[rows, inputs]` for each of its `_input_sizes`."""
    from rlrecord.spaces import structure

    leaves = structure.leaves(space, sorted_keys=True)  # RLlib lays out the inputs in this order.
    sizes = {path: _input_sizes(leaf, subject) for path, leaf in leaves}
    if (expected := sum(map(sum, sizes.values()))) != inputs.shape[1]:
        raise QueryError(
            f"The action space of {subject} needs {expected} values of {INPUTS!r} in each row, but there are "
            f"{inputs.shape[1]}. They are in to_numpy({INPUTS!r})."
        )
    block_ends = np.cumsum([size for leaf_sizes in sizes.values() for size in leaf_sizes])
    blocks = iter(np.split(inputs, block_ends[:-1], axis=1))
    return {path: [next(blocks) for _ in leaf_sizes] for path, leaf_sizes in sizes.items()}


def _guess_space(file: Meaning, width: int, subject: str) -> dict[str, Any]:
    """The JSON of the action space that fits the actions, and `width` distribution inputs in each row."""
    actions = file.columns.get("actions")
    if actions is not None and "int" in actions.dtype and math.prod(actions.shape) == 1:
        return {"type": "Discrete", "n": width}
    if actions is not None and "float" in actions.dtype and 2 * math.prod(actions.shape) == width:
        return {"type": "Box", "dtype": "float32", "shape": list(actions.shape), "low": "-inf", "high": "inf"}
    raise QueryError(
        f"The files of {subject} state no action space, and its actions do not show how to read {INPUTS!r}. "
        f"The values are in to_numpy({INPUTS!r})."
    )


def _input_sizes(leaf: Any, subject: str) -> list[int]:
    """How many inputs hold the logits of each choice, or a Gaussian's mean and then its deviation."""
    from rlrecord.spaces import documents, flattening, structure

    if choices := flattening.discrete_choices(leaf):
        return [n for _, n in choices]
    if structure.is_continuous(leaf):
        return [math.prod(leaf.shape)] * 2
    if (kind := documents.space_to_json(leaf)["type"]) != "Box":
        raise QueryError(f"The actions of {subject} are {kind}; expected Discrete, MultiDiscrete or Box.")
    return list((leaf.high.astype(np.int64) - leaf.low + 1).ravel().tolist())


def _softmax(logits: Array) -> Array:
    with np.errstate(invalid="ignore"):
        weights = np.exp(logits - logits.max(axis=1, keepdims=True))
    return np.asarray(weights / weights.sum(axis=1, keepdims=True))


def _rescaled(gaussian: Gaussian, box: Any) -> Gaussian:
    """From [-1, 1] to the Box's bounds. Unlike an action, a distribution is not clipped."""
    low, high = box.low.astype(np.float64), box.high.astype(np.float64)
    return Gaussian(low + (gaussian.mean + 1) * (high - low) / 2, gaussian.std * (high - low) / 2)


def _moments_of_tanh(mean: Array, std: Array) -> Gaussian:
    """The mean and deviation of a Gaussian's tanh, by the trapezoid rule on a grid that suits the widest deviation."""
    nodes = np.linspace(-6, 6, 161)
    weights = np.exp(-(nodes**2) / 2)
    centre, first, second = np.tanh(mean), np.zeros_like(mean), np.zeros_like(mean)
    for node, weight in zip(nodes, weights / weights.sum(), strict=True):
        offset = np.tanh(mean + node * std) - centre
        first += weight * offset
        second += weight * offset**2
    return Gaussian(centre + first, np.sqrt(np.maximum(second - first**2, 0)))


def given_actions(file: Meaning, read_columns: ReadColumns) -> Any:
    """The actions that the env was given in some rows of a file."""
    given = file.read(ACTIONS_FOR_ENV, read_columns)
    if given is not None and not lacks_rows(given):
        return given
    if given is not None or file.transforms.get(ACTIONS_FOR_ENV):
        raise QueryError(
            f"A module or a connector chose the env's actions for {file.subject}, and some steps lack them. "
            f"rlrecord.record stores those of env runners as {ACTIONS_FOR_ENV!r}, unless columns= leaves that out. "
            "to_numpy('actions') has the policy's own."
        )
    actions = file.read("actions", read_columns)
    if actions is None:
        raise QueryError(f"Some steps of policy {file.policy_id!r} have no actions. Filter them out first.")
    _is_normalized(file)
    return to_env_actions(actions, file.policy, file.api_stack)


def to_env_actions(actions: Any, policy: dict[str, Any], api_stack: str | None) -> Any:
    """What RLlib's own connectors make of stored actions, by a footer's description of their policy."""
    if policy.get("action_space") is None:
        return actions
    from rlrecord.spaces import documents, flattening, structure, units

    transforms = policy.get("transforms") or {}
    is_normalized = transforms.get("normalized_actions")
    space = documents.partial_space_from_json(policy["action_space"])
    if structure.is_nested(space) and isinstance(actions, np.ndarray):
        actions = flattening.unflatten(actions.reshape(len(actions), -1), space, flattening.OLD_STACK_ACTIONS)
    actions = structure.map_leaves(units.to_env_units if is_normalized else lambda rows, _: rows, actions, space)
    # Asked both to normalise and to clip, the old API stack does both, and the new one only normalises.
    if transforms.get("clipped_actions") and (not is_normalized or api_stack == "old"):
        actions = structure.map_leaves(units.clip_to_bounds, actions, space)
    return actions


def _is_normalized(file: Meaning) -> bool:
    """Raises if the file has float actions and nothing says what the env made of them."""
    stated = file.transforms.get("normalized_actions")
    has_floats = any(column.path[0] == "actions" and "float" in column.dtype for column in file.columns.values())
    is_unknown = stated is None and file.origin.units_may_be_unknown
    if has_floats and (is_unknown or (stated and "action_space" not in file.policy)):
        raise QueryError(
            f"The files of policy {file.policy_id!r} do not say how its actions map to the env's units, as "
            "converted ones cannot. to_numpy('actions') has them as they were stored."
        )
    return bool(stated)
