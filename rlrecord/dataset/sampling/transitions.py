"""The arguments `n_step`, `gamma` and `frame_stack`, and whether a dataset says enough to make what they ask for."""

import numbers
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from rlrecord.common.arguments import whole_number
from rlrecord.dataset.chunk import Chunk
from rlrecord.dataset.meanings import steps_without
from rlrecord.dataset.scan import Scan
from rlrecord.dataset.trajectories.index import Trajectories
from rlrecord.errors import ConfigError, QueryError, RLRecordWarning
from rlrecord.format.columns import Column
from rlrecord.format.dtypes import is_number, parse_dtype, promote
from rlrecord.format.leaves import END_FLAGS

DISCOUNT = "discount"
#: The top-level columns that an n-step transition takes from its last step.
LAST_STEP_KEYS = ("new_obs", "new_env_obs", "new_infos", *END_FLAGS)
_EPISODE_KEYS = ("eps_id", "t", *END_FLAGS)
#: No trajectory is longer, so a larger `n_step` means the same.
_MOST_STEPS = 2**31
#: How many rows of a converted file are searched for steps that look ahead, and up to which `n_step`.
_SEARCHED_ROWS, _SEARCHED_STEPS = 256, 16


class TransitionPlan(NamedTuple):
    """What is made of neighbouring steps. `n_step` and `frame_stack` are None where they were not asked for."""

    n_step: int | None
    gamma: float
    frame_stack: int | None

    @property
    def ahead(self) -> int:
        """How many of the steps after it a step needs."""
        return (self.n_step or 1) - 1

    @property
    def behind(self) -> int:
        """How many of the steps before it a step needs."""
        return (self.frame_stack or 1) - 1


def checked_plan(n_step: Any, gamma: Any, frame_stack: Any, unit: str) -> TransitionPlan | None:
    """The arguments, checked. None if steps are wanted as they are."""
    if n_step is not None:
        n_step = min(whole_number("n_step", n_step, 1), _MOST_STEPS)
        if gamma is None:
            raise ConfigError(f"n_step={n_step} discounts rewards, so it needs gamma too. Give your learner's.")
        if isinstance(gamma, bool) or not isinstance(gamma, numbers.Real) or not 0 <= float(gamma) <= 1:
            raise ConfigError(f"gamma is {gamma!r}; expected a number from 0 to 1.")
        if unit != "steps":
            raise ConfigError(
                f"n_step makes single transitions, and in {unit} of them each reward would count several times. "
                f"Leave out n_step, or {'window' if unit == 'windows' else 'unit'}."
            )
    elif gamma is not None:
        raise ConfigError("gamma discounts n-step transitions, so it needs n_step too. n_step=1 keeps single steps.")
    if frame_stack is not None:
        frame_stack = whole_number("frame_stack", frame_stack, 1)
    return None if n_step is None and frame_stack is None else TransitionPlan(n_step, float(gamma or 0), frame_stack)


def key_of(name: str) -> str:
    """The top-level column of a leaf."""
    return name.partition(".")[0]


def obs_leaf(name: str) -> str:
    """The leaf of `obs` that matches one of `obs` or `new_obs`."""
    return name.removeprefix("new_")


def stacked_names(names: Sequence[str]) -> list[str]:
    return [name for name in names if key_of(name) in ("obs", "new_obs")]


def names_to_read(scan: Scan, names: Sequence[str], plan: TransitionPlan) -> list[str]:
    """The chosen columns, and those that it takes to make them."""
    needed = list(names)
    if plan.n_step:
        needed += [name for name in ("terminateds", "truncateds") if name in scan.written_names]
    if plan.frame_stack:
        needed += map(obs_leaf, stacked_names(names))
    return list(dict.fromkeys(needed))


def check_steps(scan: Scan, names: Sequence[str], plan: TransitionPlan, *, is_default: bool) -> None:
    """Raise unless these columns can be made of a scan's steps without a guess. `is_default` if none were named."""
    argument = "n_step" if plan.n_step else "frame_stack"
    chunks = list({id(chunk.source): chunk for chunk in scan.filled_chunks}.values())
    if any(chunk.footer.origin.batches_are_draws for chunk in chunks):
        raise QueryError(
            f"{argument} needs steps in order, but {scan.name} has a learner's batches (source='learner'), whose "
            "neighbouring rows may be unrelated. Record the env runners instead."
        )
    if any(chunk.footer.columns.keys().isdisjoint(_EPISODE_KEYS) for chunk in chunks):
        raise QueryError(
            f"{argument} must stop where an episode does, but {scan.name} has steps with none of the columns "
            f"{', '.join(_EPISODE_KEYS)}. Write them with 'eps_id' and 't'."
        )
    if plan.n_step or any(key_of(name) == "new_obs" for name in names):
        _check_single_steps(scan, chunks, argument)
    if plan.n_step:
        _check_endings(scan, chunks)
        wanted = ["rewards", "new_obs"] if is_default else [n for n in names if key_of(n) in ("rewards", "new_obs")]
        _check_present(scan, wanted, "n_step")
        if any(key_of(name) == DISCOUNT for name in names):
            raise ConfigError(
                f"n-step transitions have their own {DISCOUNT!r}, and the dataset has a column of that name. "
                "Give columns=[...] without it."
            )
    if plan.frame_stack:
        if not (stacked := stacked_names(names)):
            raise ConfigError(f"frame_stack stacks 'obs' and 'new_obs', but the columns are {', '.join(names)}.")
        _check_present(scan, list(dict.fromkeys([*stacked, *map(obs_leaf, stacked)])), "frame_stack")


def fitted_columns(columns: Mapping[str, Column], plan: TransitionPlan) -> dict[str, Column]:
    """The columns, with one dtype for a leaf of `obs` and of `new_obs`, which a stack has side by side."""
    fitted = dict(columns)
    for name, column in columns.items():
        is_numeric = not (column.holds_objects or column.is_ragged) and is_number(parse_dtype(column.dtype))
        if plan.n_step and key_of(name) == "rewards" and not is_numeric:
            raise QueryError(
                f"n_step sums {name!r}, which is not numbers of one shape. Choose a policy whose rewards are, "
                "with filter(policy_id=...), or give columns=[...] without it."
            )
        if plan.n_step and name in ("terminateds", "truncateds") and not (is_numeric and set(column.shape) <= {1}):
            raise QueryError(f"n_step needs one flag for each step in {name!r}, but its shape is {list(column.shape)}.")
        if plan.frame_stack and key_of(name) == "new_obs":
            obs = columns[obs_leaf(name)]
            if (obs.shape, obs.holds_objects) != (column.shape, column.holds_objects):
                raise QueryError(
                    f"A stack of {name!r} begins with frames of {obs.name!r}, but those are {obs.dtype}"
                    f"{list(obs.shape)} and not {column.dtype}{list(column.shape)}. Give columns=[...] without it."
                )
            if is_numeric and obs.dtype != column.dtype:
                dtype = promote(parse_dtype(obs.dtype), parse_dtype(column.dtype)).name
                fitted |= {name: replace(column, dtype=dtype), obs.name: replace(obs, dtype=dtype)}
    return fitted


def warn_of_cut_stacks(index: Trajectories, plan: TransitionPlan, name: str) -> None:
    """Warn if some stacks are padded where their episode did not begin."""
    stretches, trajectory = index.stretches, index.stretches.trajectory
    from_start = (index.first_t == 0) & ~index.fragments.began_earlier[index.first]
    is_cut = (stretches.position > 0) | ~from_start[trajectory]
    if steps := int(np.minimum(stretches.rows[is_cut], plan.behind).sum()):
        message = (
            f"{steps:,} of the {int(index.length.sum()):,} steps of {name} come just after a gap, or in an episode "
            "whose beginning was filtered out or not recorded. Their frame stacks repeat the earliest frame that "
            "there is, and so are not what the agent saw. filter(complete=True) keeps only whole trajectories."
        )
        warnings.warn(message, RLRecordWarning, stacklevel=6)


def _check_present(scan: Scan, names: Sequence[str], argument: str) -> None:
    for name in names:
        if lacking := steps_without(scan, name):
            raise QueryError(
                f"{argument} needs {name!r} in every step, but {lacking:,} of the {scan.rows:,} steps of {scan.name} "
                "lack it. Filter those out, or give columns=[...] without it."
            )


def _check_endings(scan: Scan, chunks: Sequence[Chunk]) -> None:
    """A time limit still bootstraps and a termination does not, so the data must tell them apart."""
    # Converting renames an old file's `dones` to `terminateds`, and makes up no `truncateds`.
    converted_runs = {chunk.footer.run_id for chunk in chunks if chunk.footer.origin.units_may_be_unknown}
    if steps_without(scan, "terminateds"):
        fault = "has only 'dones'" if "dones" in scan.written_names else "has steps without 'terminateds'"
    elif converted_runs and steps_without(scan.narrow(runs=converted_runs), "truncateds"):
        fault = "was converted from files without 'truncateds', so its 'terminateds' may be their 'dones'"
    else:
        return
    raise QueryError(
        f"n_step must tell termination from a time limit, which still bootstraps, but {scan.name} {fault}. "
        "Say which each ending was: save(path, transform) can add 'terminateds' and 'truncateds'."
    )


def _check_single_steps(scan: Scan, chunks: Sequence[Chunk], argument: str) -> None:
    searched = set()
    for chunk in chunks:
        footer = chunk.footer
        n_step = footer.transforms.get("n_step")
        if n_step is None and footer.origin.units_may_be_unknown and (footer.run_id, footer.policy_id) not in searched:
            searched.add((footer.run_id, footer.policy_id))
            n_step = _apparent_n_step(Chunk(chunk.source, chunk.group))
        if n_step and n_step > 1:
            remedy = f"Leave out {argument}" if argument == "n_step" else "Give columns=[...] without 'new_obs'"
            raise QueryError(
                f"{argument} needs single steps, but in run {footer.run_id!r} of {scan.name} each row's rewards and "
                f"new_obs span {n_step} steps already. {remedy}, or record with n_step=1."
            )


def _apparent_n_step(chunk: Chunk) -> int:
    """For a file that cannot state it: how many steps on a `new_obs` is the `obs`, if for most rows there is such."""
    columns, rows = chunk.footer.columns, min(chunk.rows, _SEARCHED_ROWS)
    names = [name for name in columns if key_of(name) == "new_obs" and obs_leaf(name) in columns]
    arrays = {name: array[:rows] for name, array in chunk.numpy([*names, *map(obs_leaf, names), "t"]).items()}
    pairs = [(arrays[name], arrays[obs_leaf(name)]) for name in names]
    pairs = [(new, obs) for new, obs in pairs if new.shape == obs.shape and new.dtype != object]
    if not pairs or (t := arrays.get("t")) is None or t.ndim != 1 or t.dtype == object:
        return 1
    matches = []
    for lead in range(1, min(_SEARCHED_STEPS + 1, rows)):
        are_equal = [(new[:-lead] == obs[lead:]).reshape(rows - lead, -1).all(axis=1) for new, obs in pairs]
        # In time-major data too a `new_obs` is the `obs` of several rows on, but that row is only one step later.
        matches.append(np.count_nonzero(np.all(are_equal, axis=0) & np.ma.filled(t[lead:] - t[:-lead] == lead, True)))
    return 1 + int(np.argmax(matches)) if 2 * max(matches, default=0) > rows else 1
