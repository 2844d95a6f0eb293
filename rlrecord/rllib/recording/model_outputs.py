"""The outputs that a module gives only when it explores, or only when it does not.

Training and evaluation runners write separate files, and pandas and polars read a folder only if its files
agree. So each runner reserves these columns, which it learns by trying a copy of the module both ways.
"""

import contextlib
import copy
import logging
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import tree
from ray.rllib.core.rl_module.rl_module import RLModule

from rlrecord import ray_compat
from rlrecord.format.layout import ACTIONS_FOR_ENV
from rlrecord.recording.rows import column_of_output

logger = logging.getLogger(__name__)


def reserved_columns(module: Any, module_input: Any, obs: Any) -> dict[str, Any]:
    """The columns that this module may lack in one phase, as `Part.reserved` takes them.

    Args:
        module_input: A batch that the runner has ready for the module, or None.
        obs: Some stored observations, from which a batch is made if `module_input` is None.
    """
    # RLlib computes this from the action distribution, which a module need not give in both modes.
    reserved: dict[str, Any] = {"action_logp": np.zeros(0, np.float32)}
    if isinstance(module, torch.nn.Module) and _has_modes(module):
        try:
            reserved |= _one_sided_outputs(module, module_input, obs)
        except Exception:
            # Only the agreement between files is at stake, and rlrecord's own readers do not need it.
            logger.debug("Could not try %s both ways.", type(module).__name__, exc_info=True)
    return reserved


def returns_actions_for_env(module: Any, module_input: Any, obs: Any) -> bool:
    """Whether a module returns `actions_for_env` in either mode. The arguments are those of `reserved_columns`."""
    try:
        return any(ACTIONS_FOR_ENV in outputs for outputs in _try_both_ways(module, module_input, obs))
    except Exception:
        # Comparing the actions still shows it, as soon as they differ.
        logger.debug("Could not try %s both ways.", type(module).__name__, exc_info=True)
        return False


def _has_modes(module: Any) -> bool:
    return any(getattr(type(module), name) is not getattr(RLModule, name) for name in ray_compat.FORWARD_MODES)


def _try_both_ways(module: Any, module_input: Any, obs: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    with _same_random_state(), torch.no_grad():
        twin = copy.deepcopy(module)
        if module_input is None:
            device = next(twin.parameters(), torch.zeros(0)).device
            module_input = {"obs": tree.map_structure(lambda rows: torch.tensor(rows[:1], device=device), obs)}
        exploring = twin.forward_exploration(copy.deepcopy(module_input), t=0)
        return exploring, twin.forward_inference(copy.deepcopy(module_input))


def _one_sided_outputs(module: Any, module_input: Any, obs: Any) -> dict[str, Any]:
    exploring, inferring = _try_both_ways(module, module_input, obs)
    outputs = {**exploring, **inferring}

    def no_rows(value: Any, name: str) -> Any:
        array = np.asarray(value.cpu() if isinstance(value, torch.Tensor) else value)
        has_time_axis = module.is_stateful() and name != "state_out"
        return np.zeros((0, *array.shape[2 if has_time_axis else 1 :]), array.dtype)

    return {
        column_of_output(name): tree.map_structure(lambda value, name=name: no_rows(value, name), outputs[name])
        for name in sorted(exploring.keys() ^ inferring.keys())
        if name not in ("actions", ACTIONS_FOR_ENV)
    }


@contextlib.contextmanager
def _same_random_state() -> Iterator[None]:
    python_state, numpy_state = random.getstate(), np.random.get_state()
    devices = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []
    try:
        with torch.random.fork_rng(devices):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
