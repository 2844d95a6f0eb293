"""A policy's own loss on held-out steps, computed on the local worker without changing it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from ray.rllib.policy.rnn_sequencing import pad_batch_to_sequences_of_same_size
from ray.rllib.utils import force_list
from ray.rllib.utils.torch_utils import convert_to_torch_tensor

from rlrecord import ray_compat
from rlrecord.common.hooks import around, before
from rlrecord.errors import ConfigError
from rlrecord.format.batch import Id
from rlrecord.replaying.held_out import BatchLoss, validation_results
from rlrecord.rllib.replaying.isolation import evaluating, fixed_randomness, unchanged
from rlrecord.rllib.replaying.old_stack.feeds import PolicyFeed

#: Marks the callbacks that report the loss, and the function that makes them.
VALIDATES = "rlrecord_validates"
#: Under this name the local worker has a function that gives what each result gains.
_RESULTS = "rlrecord_validation_results"


def start_validating(worker: Any, feeds: Mapping[Id, PolicyFeed], weights: Sequence[float]) -> None:
    """Have the local worker's algorithm report the loss on these feeds' held-out datasets, which have these weights."""
    if not hasattr(worker.config.callbacks_class, VALIDATES):
        raise ConfigError(
            "Expected the callbacks that report the validation loss, but the input was set by hand or the callbacks "
            "were replaced. Call rlrecord.replay(config, path, validation=...) last."
        )
    if worker.config.framework_str != "torch" or not all(feed.is_offline for feed in feeds.values()):
        raise ConfigError(
            f"Expected BC, MARWIL or CQL in torch for validation, found {type(worker.config).__name__} in "
            f"{worker.config.framework_str!r}. Leave validation out, and judge the policy with rlrecord.evaluate."
        )
    setattr(worker, _RESULTS, lambda: validation_results(_losses(worker, feeds), weights))


def validating_callbacks(users_class: Callable[[], Any]) -> Any:
    """The user's callbacks, which also add the validation loss to each result, before `on_train_result` gets it."""

    def report_losses(*, algorithm: Any, **_: Any) -> None:
        # A later `replay` of the same config may have no held-out steps.
        if (results := getattr(algorithm.env_runner, _RESULTS, None)) is not None:
            around(algorithm, "step", lambda step: step() | results())

    callbacks = users_class()
    before(callbacks, "on_algorithm_init", report_losses)
    return callbacks


def _losses(worker: Any, feeds: Mapping[Id, PolicyFeed]) -> Iterator[BatchLoss]:
    for policy_id, feed in feeds.items():
        policy = worker.policy_map[policy_id]
        networks = [policy.model, *(getattr(policy, "target_models", None) or {}).values()]
        with fixed_randomness(policy.device), evaluating(networks):
            losses = [
                BatchLoss(policy_id, dataset, steps=batch.count, loss=_loss(policy, batch))
                for dataset, batch in feed.held_out_batches()
            ]
        yield from losses


def _loss(policy: Any, batch: Any) -> float:
    """The sum of the losses that the policy's optimisers would minimise. It pads the batch."""
    pad_batch_to_sequences_of_same_size(
        batch,
        max_seq_len=policy.max_seq_len,
        batch_divisibility_req=policy.batch_divisibility_req,
        view_requirements=policy.view_requirements,
    )
    batch.set_training(False)
    batch.set_get_interceptor(partial(convert_to_torch_tensor, device=policy.device))
    with unchanged([policy]):
        # CQL's loss steps its optimisers itself whenever a batch has this size.
        policy.config = {**policy.config, "train_batch_size": -1}
        losses = policy.model.custom_loss(force_list(ray_compat.policy_loss(policy, batch)), batch)
        return sum(map(float, force_list(losses)))
