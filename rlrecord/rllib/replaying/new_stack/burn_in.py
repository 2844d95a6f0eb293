"""Burn-in: a window's first steps only warm up a recurrent module's state, and are not trained on.

RLlib's learner masks the first `burnin_len` steps of every window, so with windows that lie end to end those steps
never get a gradient. Here windows overlap by that much instead. A stretch's first window has no burn-in, as there is
nothing before it.
"""

from typing import Any

import numpy as np
import torch
import tree

from rlrecord.common.arrays import Array
from rlrecord.errors import ConfigError
from rlrecord.format.batch import Id
from rlrecord.replaying.steps import BatchColumns


def burn_in_of(config: Any, module_id: Id, window: int | None) -> int:
    """The burn-in of a module that takes `window` steps at a time, or None if it is not recurrent."""
    burn_in = int(getattr(config, "burnin_len", 0)) if window else 0
    if window and burn_in >= window:
        raise ConfigError(
            f"Expected burnin_len below the max_seq_len of the module {module_id!r}, which is {window}, found "
            f"{burn_in}. No step after an episode's first window would be trained on."
        )
    return burn_in


def take_over_burn_in(learner: Any) -> None:
    """Keep a learner from masking steps itself, since the `loss_mask` that it is given has the burn-in already."""
    if getattr(learner.config, "burnin_len", 0):
        learner.config = learner.config.copy(copy_frozen=False)
        learner.config.burnin_len = 0
        learner.config.freeze()


def overlapped(batch: BatchColumns, lengths: Array, burn_in: int) -> BatchColumns:
    """The tensors of RLlib's learner connectors, cut into windows that overlap. `state_in` is left to the caller.

    Args:
        batch: Columns of `[windows, steps, ...]`, in which each episode's windows lie end to end.
        lengths: The steps of each episode.
    """
    seq_lens, mask = batch["seq_lens"], batch["loss_mask"]
    window, device = mask.shape[1], mask.device
    offsets = [np.arange(0, max(length - burn_in, 1), window - burn_in) for length in lengths]
    episode = np.repeat(np.arange(len(lengths)), list(map(len, offsets)))
    t = np.concatenate(offsets)[:, None] + np.arange(window)
    is_step = t < lengths[episode, None]
    is_trained = is_step & ((t[:, :1] == 0) | (np.arange(window) >= burn_in))
    was_step = torch.arange(window, device=device) < seq_lens[:, None]
    rows = torch.as_tensor(((np.cumsum(lengths) - lengths)[episode, None] + t) * is_step, device=device)

    def recut(column: Any) -> Any:
        return column[was_step][rows] if torch.is_tensor(column) and column.shape[:2] == mask.shape else column

    windows: BatchColumns = tree.map_structure(recut, {key: batch[key] for key in batch if key != "state_in"})
    windows["loss_mask"] = windows["loss_mask"].bool() & torch.as_tensor(is_trained, device=device)
    return windows | {"seq_lens": torch.as_tensor(is_step.sum(axis=1), device=device)}
