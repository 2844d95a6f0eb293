"""Keeps BC's and MARWIL's default models, which know nothing of masks, from taking an action that the env forbids.

The convention is that of `new_stack/masking.py`. A training worker judges the dataset, and evaluation follows it.
"""

import functools
import warnings
from collections.abc import Callable
from typing import Any

from rlrecord.common.hooks import around, before
from rlrecord.dataset.scan import Scan
from rlrecord.errors import RLRecordWarning
from rlrecord.format.batch import DEFAULT_POLICY
from rlrecord.replaying import checks
from rlrecord.replaying.scenes import StretchReader
from rlrecord.rllib.replaying.new_stack.masking import FORBIDDEN, MASK_KEY, has_mask, obeys_mask
from rlrecord.rllib.replaying.new_stack.probing import TRIAL_STEPS
from rlrecord.rllib.replaying.old_stack.filters import filter_of
from rlrecord.rllib.replaying.runners import tell_runners
from rlrecord.spaces.forms import Converter

#: Marks the callbacks that apply the masks, the training policies that need them, and the models that have them.
OBEYS_MASKS = "rlrecord_obeys_masks"


def plan_masking(scan: Scan, config: Any, policy: Any) -> None:
    """Mark a training policy whose evaluation is to obey action masks, or warn if it ought to and cannot."""
    space = getattr(policy.observation_space, "original_space", policy.observation_space)
    is_default = not policy.config["model"].get("custom_model")
    if not (is_default and has_mask(space, policy.action_space) and _is_obeyed(scan, space, policy)):
        return
    # A filter scales the mask before the model gets it.
    if hasattr(config.callbacks_class, OBEYS_MASKS) and policy.framework == "torch" and filter_of(policy) is None:
        setattr(policy, OBEYS_MASKS, True)
        return
    warnings.warn(
        f"The actions of {checks.subject_of(scan)} obey the observation's {MASK_KEY!r}, but RLlib's default model does "
        "not, so evaluation may give the env a forbidden action. Use a custom_model that applies the mask, or train BC "
        "or MARWIL in torch without an observation_filter and call rlrecord.replay(config, path) last.",
        RLRecordWarning,
        stacklevel=2,
    )


def _is_obeyed(scan: Scan, space: Any, policy: Any) -> bool:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RLRecordWarning)  # The policy's feed has given them.
        stored = checks.stored_form(scan, space, policy.action_space, preprocesses=True)
    if not has_mask(stored.observation_space, stored.action_space):
        return False
    converter = Converter.for_config(policy.config, stored, None)
    reader = StretchReader(DEFAULT_POLICY, scan, converter, ["obs", "actions"], [None])
    return all(map(obeys_mask, reader.examples(8, TRIAL_STEPS)))


def masking_callbacks(users_class: Callable[[], Any]) -> Any:
    """The user's callbacks, which also make evaluation workers choose among the actions that a mask allows."""
    callbacks = users_class()
    for method in ("on_algorithm_init", "on_evaluate_start"):  # Ray may have restarted a worker between evaluations.
        before(callbacks, method, _mask_evaluation)
    return callbacks


def _mask_evaluation(*, algorithm: Any, **_: Any) -> None:
    policies = algorithm.env_runner.policy_map
    if masked := [policy_id for policy_id in policies if hasattr(policies[policy_id], OBEYS_MASKS)]:
        tell_runners(algorithm.eval_env_runner_group, functools.partial(_mask_models, masked), algorithm.config)


def _mask_models(policy_ids: list[Any], worker: Any) -> None:
    for model in (worker.policy_map[policy_id].model for policy_id in policy_ids if policy_id in worker.policy_map):
        if not hasattr(model, OBEYS_MASKS):
            around(model, "forward", _masked_forward)
            setattr(model, OBEYS_MASKS, True)


def _masked_forward(forward: Callable[..., Any], inputs: Any, state: Any, seq_lens: Any) -> tuple[Any, Any]:
    is_allowed = inputs["obs"][MASK_KEY] > 0
    logits, state = forward(inputs, state, seq_lens)
    # A mask that allows nothing leaves the choice to the model.
    return logits.masked_fill(~is_allowed & is_allowed.any(dim=-1, keepdim=True), FORBIDDEN), state
