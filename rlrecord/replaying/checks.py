"""Whether the steps of one policy have what a learner needs: its columns, single steps, and trajectories."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from rlrecord.dataset.scan import Scan
from rlrecord.errors import ConfigError
from rlrecord.format.batch import DEFAULT_POLICY


def check_columns(scan: Scan, needed: Mapping[str, str]) -> None:
    """Every step of a scan of one policy must have these top-level columns.

    Args:
        needed: For each column who needs it, as in `{"rewards": "MARWIL"}`.
    """
    for key, user in needed.items():
        if lacking := steps_without(scan, key):
            keys = dict.fromkeys(str(c.path[0]) for source in scan.sources for c in source.footer.columns.values())
            fault = f"lacks it in {lacking} of {scan.rows} steps" if key in keys else f"has only {listed(keys)}"
            raise ConfigError(
                f"Expected the column {key!r}, which {user} needs, but {subject_of(scan)} {fault}. "
                "Record with that column, or replay only the steps that have it."
            )


def steps_without(scan: Scan, key: str) -> int:
    """How many steps were written without a top-level column, judged by footers."""
    lacking = 0
    for chunk in scan.chunks:
        layout_has_key = [any(leaf.path[0] == key for leaf in layout.leaves) for layout in chunk.footer.layouts]
        if not all(layout_has_key[entry.layout] for entry in chunk.entries):
            parts, selected = chunk.footer.row_groups[chunk.group], chunk.mask
            without = np.repeat([not layout_has_key[part.layout] for part in parts], [part.rows for part in parts])
            lacking += int((without if selected is None else without & selected).sum())
    return lacking


def check_one_step(scan: Scan, user: str) -> None:
    """For a learner that discounts rewards step by step, which `user` names: `"CQL with n_step=3"`, `"MARWIL"`."""
    n_step = max((int(source.footer.transforms.get("n_step") or 1) for source in scan.sources), default=1)
    if n_step > 1:
        raise ConfigError(
            f"Expected one-step transitions for {user}, but {subject_of(scan)} was recorded with n_step={n_step}, "
            "so each row's reward and new_obs span several steps already. Record with n_step=1, or train an "
            "algorithm that takes the transitions as they are."
        )


def check_in_order(scan: Scan, user: str) -> None:
    """For a learner that follows trajectories. Neighbours in a train batch may be unrelated draws from a buffer."""
    if any(source.footer.origin.batches_are_draws for source in scan.sources):
        raise ConfigError(
            f"Expected trajectories, since {user} needs steps in order, but {subject_of(scan)} has train batches "
            "(source='learner'), whose rows do not say which episode they are from. Record the env runners instead."
        )


def subject_of(scan: Scan) -> str:
    """What a message calls a scan of one policy."""
    return scan.name if scan.policies in ([], [DEFAULT_POLICY]) else f"the policy {scan.policies[0]!r} of {scan.name}"


def listed(names: Iterable[Any]) -> str:
    return ", ".join(map(repr, names))
