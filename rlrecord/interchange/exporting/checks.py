"""Whether steps are episodes of an env at all, and what their footers say of them that an export cannot."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from rlrecord.common.arrays import Array
from rlrecord.common.trees import tree_leaves
from rlrecord.dataset.meanings import KEYS_IN_ACTION_UNITS
from rlrecord.dataset.renders import has_renders
from rlrecord.dataset.scan import Scan
from rlrecord.dataset.trajectories.trajectory import Trajectory
from rlrecord.errors import QueryError
from rlrecord.format.layout import ACTIONS_FOR_ENV
from rlrecord.format.leaves import ENV_SIDE_COLUMNS
from rlrecord.interchange.exporting.env_side import CHOOSE_ONE


def refuse_unfit(scan: Scan, target: str) -> None:
    """Raise if footers show that the rows are not single steps with an observation, an action and a reward."""
    for footer in (source.footer for source in scan.unlike_sources):
        subject = f"The rows of policy {footer.policy_id!r} in run {footer.run_id!r}"
        if footer.origin.batches_are_draws:
            raise QueryError(
                f"{subject} are a learner's batches, in which steps recur or are missing, and {target} needs episodes. "
                "Export a recording of the env runners instead."
            )
        if (n_step := footer.transforms.get("n_step") or 1) > 1:
            raise QueryError(
                f"{subject} were recorded with n_step={n_step}, so each reward and new_obs spans several steps, and "
                f"{target} would take them for single ones. Record with n_step=1."
            )
        keys = {column.path[0] for column in footer.columns.values()}
        keys |= {key for key, envs_own in ENV_SIDE_COLUMNS.items() if envs_own in keys}
        if lacking := [key for key in ("obs", "actions", "rewards") if key not in keys]:
            raise QueryError(
                f"{subject} have no {' and no '.join(map(repr, lacking))}, which {target} needs. Record that too, "
                "or add it with Dataset.save(path, transform)."
            )


def lost_meanings(scan: Scan, target: str, with_columns: bool) -> Iterator[str]:
    """What footers say of the rows that the target cannot."""
    transforms = [source.footer.transforms for source in scan.unlike_sources]
    if len(scan.policies) > 1:
        yield f"The episodes of {len(scan.policies):,} policies are exported together. {CHOOSE_ONE}"
    if any(stated.get("clipped_rewards") for stated in transforms):
        yield "The rewards were clipped before they were recorded, so they are not the env's. Record without clipping."
    unconverted = [key for key in KEYS_IN_ACTION_UNITS if key != "actions" and key in scan.written_names]
    if with_columns and unconverted and any(stated.get(ACTIONS_FOR_ENV) for stated in transforms):
        yield (
            "The exported actions are those that a module or a connector chose for the env, but the values of "
            f"{', '.join(map(repr, unconverted))} are of the policy's own actions. Do not use them together."
        )
    if has_renders(scan):
        yield f"Left out the rendered frames, for which {target} has no place. They stay in the dataset."


def check_unbroken(observations: Any, following: Any, is_known: Array, trajectory: Trajectory) -> None:
    """Raise unless each step's `new_obs` is the next step's `obs`, since an episode has one place for the two."""
    differs = np.zeros(len(is_known) - 1, bool)
    after_by_path = dict(tree_leaves(following))
    for path, rows in tree_leaves(observations):
        seen, after = rows[1:], after_by_path[path][:-1]
        if seen.dtype != after.dtype and seen.dtype.kind == after.dtype.kind == "f":
            seen, after = seen.astype(np.float32), after.astype(np.float32)
        if (is_other := seen != after).any():
            is_other &= (seen == seen) | (after == after)  # NaN follows NaN.
            differs |= is_other.any(axis=tuple(range(1, is_other.ndim)))
    if len(steps := np.flatnonzero(differs & is_known[:-1])):
        raise QueryError(
            f"In episode {trajectory.eps_id!r} of policy {trajectory.policy_id!r}, the 'new_obs' of {len(steps):,} of "
            f"{len(trajectory):,} steps is not the next step's 'obs', so they are not one run of single steps. The "
            "usual causes are n-step rows, and a vector env written without 'eps_id' and 't'. Write single steps with "
            "those two, or filter this episode out."
        )
