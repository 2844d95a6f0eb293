"""Makes the updates of one offline policy rest on all the steps of a train batch, and on nothing else."""

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
import tree
from ray.rllib.algorithms.marwil.marwil_torch_policy import MARWILTorchPolicy
from ray.rllib.utils.torch_utils import sequence_mask

from rlrecord.common.hooks import around


def train_on_every_step(policy: Any) -> None:
    """Spread a train batch over the minibatches that RLlib takes from it.

    RLlib leaves out the steps after the last full minibatch. In a batch of whole trajectories, those are always a
    trajectory's last ones. With several GPUs it splits the batch in another way, which is left as it is.
    """
    if policy.framework != "torch" or len(policy.devices) > 1:
        return
    minibatches: list[Any] = []

    def size() -> int:
        return int(policy.config.get("minibatch_size") or policy.config["train_batch_size"])

    def load_batch_into_buffer(batch: Any, buffer_index: int = 0) -> int:
        batch.set_training(True)
        minibatches[:] = _split(batch, max(batch.count // size(), 1))
        return len(minibatches) * size()

    def learn_on_loaded_batch(offset: int = 0, buffer_index: int = 0) -> Any:
        return policy.learn_on_batch(minibatches[offset // size()])

    policy.load_batch_into_buffer, policy.learn_on_loaded_batch = load_batch_into_buffer, learn_on_loaded_batch


def _split(batch: Any, count: int) -> list[Any]:
    """Up to `count` parts of about one size, with no sequence cut in two."""
    if count == 1:
        return [batch]
    bounds = np.arange(count + 1) * batch.count // count
    if (seq_lens := batch.get("seq_lens")) is not None and len(seq_lens):
        starts = np.cumsum([0, *seq_lens])
        bounds = np.unique(starts[np.searchsorted(starts, bounds)])
    return [batch[start:stop] for start, stop in itertools.pairwise(bounds.tolist())]


def ignore_padding(policy: Any) -> None:
    """Keep BC's and MARWIL's loss from taking the zeros that pad a short sequence for steps."""
    if getattr(type(policy), "loss", None) is MARWILTorchPolicy.loss and policy.is_recurrent():
        around(policy, "loss", _loss_of_steps)


def _loss_of_steps(loss: Callable[..., Any], model: Any, dist_class: Any, train_batch: Any) -> Any:
    if "seq_lens" not in train_batch:
        return loss(model, dist_class, train_batch)
    seq_lens = train_batch["seq_lens"]
    is_step = sequence_mask(seq_lens, len(tree.flatten(train_batch["actions"])[0]) // len(seq_lens)).reshape(-1)
    keys = train_batch.keys() & {"actions", "advantages"}
    steps = {key: tree.map_structure(lambda rows: rows[is_step], train_batch[key]) for key in keys}
    return loss(_UnpaddedModel(model, train_batch, is_step), dist_class, steps)


class _UnpaddedModel:
    """Runs a model on a padded batch, whatever batch it is called with, and gives only the outputs for steps."""

    def __init__(self, model: Any, padded: Any, is_step: Any) -> None:
        self._model, self._padded, self._is_step = model, padded, is_step

    def __call__(self, batch: Any) -> tuple[Any, Any]:
        outputs, state = self._model(self._padded)
        return outputs[self._is_step], state

    def value_function(self) -> Any:
        return self._model.value_function()[self._is_step]

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)
