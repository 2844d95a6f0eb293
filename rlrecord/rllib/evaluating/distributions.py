"""The probability of recorded actions under the distributions of either API stack, or under a greedy choice."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import tree
from ray.rllib.utils.numpy import convert_to_numpy
from ray.rllib.utils.torch_utils import convert_to_torch_tensor

from rlrecord.common.arrays import Array
from rlrecord.errors import ConfigError
from rlrecord.rllib.recording.connectors import is_a
from rlrecord.rllib.replaying.new_stack.masking import FORBIDDEN
from rlrecord.spaces.structure import is_continuous, leaves, map_leaves

#: The most steps that go through a network at a time. They may be images.
BLOCK_STEPS = 512
#: How far converting an action's units may round it past a bound.
_ROUNDING = 1e-5


@contextlib.contextmanager
def acting(network: Any) -> Iterator[None]:
    """Run a network without dropout or gradients, and leave it and torch's generator as they were."""
    modes = [(layer, layer.training) for layer in network.modules()]
    network.eval()
    try:
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            yield
    finally:
        for layer, is_training in modes:
            layer.training = is_training


def blocks(steps: int, size: int) -> list[slice]:
    return [slice(start, start + size) for start in range(0, steps, size)]


def check_greedy(action_space: Any) -> None:
    if any(is_continuous(leaf) for _, leaf in leaves(action_space)):
        raise ConfigError(
            f"Expected discrete actions for a greedy policy, found {action_space}. No logged action is exactly the "
            "greedy one, so every episode would weigh 0. Judge the policy's distribution instead."
        )


def masked(logits: Any, masks: Array | None, block: slice) -> Any:
    """A block's logits without the actions that its masks forbid. One that allows nothing forbids nothing."""
    if masks is None:
        return logits
    is_forbidden = (masks[block] <= 0) & (masks[block] > 0).any(axis=1, keepdims=True)
    return logits.masked_fill(torch.as_tensor(is_forbidden, device=logits.device), FORBIDDEN)


def drawn_logp(distribution: Any, actions: Any, action_space: Any, device: Any, *, clips: bool) -> Array:
    """The log-probability with which a distribution over `[steps]` draws these actions. See `scores_clipped`."""
    actions = map_leaves(
        lambda rows, leaf: rows.reshape(len(rows), -1) if is_continuous(leaf) else rows, actions, action_space
    )
    logp: Array = convert_to_numpy(distribution.logp(convert_to_torch_tensor(actions, device)))
    if is_a(distribution, "TorchSquashedGaussian") and not clips:
        # RLlib answers for the nearest action within the bounds, but a squashed Gaussian draws none beyond them.
        is_beyond = (actions < distribution.low - _ROUNDING) | (actions > distribution.high + _ROUNDING)
        return np.where(is_beyond.any(axis=1), -np.inf, logp)
    return logp


def greedy_logp(chosen: Any, actions: Any) -> Array:
    """0 for each step whose action is the chosen one, and -inf for the others."""
    pairs = zip(tree.flatten(convert_to_numpy(chosen)), tree.flatten(actions), strict=True)
    agree = [(mine.reshape(rows.shape) == rows).reshape(len(rows), -1).all(axis=1) for mine, rows in pairs]
    return np.where(np.all(agree, axis=0), 0.0, -np.inf)
