"""Validation, as far as both API stacks share it: which held-out steps are read, and what is reported of them."""

import math
import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from rlrecord.dataset.chunk import Chunk
from rlrecord.dataset.scan import Scan
from rlrecord.errors import RLRecordWarning
from rlrecord.format.batch import Id
from rlrecord.replaying.checks import subject_of
from rlrecord.replaying.portions import Portion
from rlrecord.replaying.steps import ReaderShard

#: The most held-out steps of one policy that each iteration goes through.
VALIDATION_STEPS = 10_000
#: The memory for each policy's. It is not taken from training's budget, which decides the order of training's steps.
_VALIDATION_BYTES = 128 * 2**20


class BatchLoss(NamedTuple):
    """The loss of one batch of a policy's held-out steps, from the dataset with this number."""

    policy_id: Id
    dataset: int
    loss: float
    steps: int


def sample_shard(scan: Scan, weight: float, training: ReaderShard) -> ReaderShard:
    """A shard of a held-out dataset that is small enough. It is spread over all of it, and the same in every run."""
    shards = math.ceil(scan.rows / (VALIDATION_STEPS * weight))
    budget = max(1, int(min(training.memory_budget, _VALIDATION_BYTES) * weight))
    return ReaderShard(0, shards, 0, budget, "exact", training.scratch_dir)


def validation_results(losses: Iterable[BatchLoss], weights: Sequence[float]) -> dict[str, Any]:
    """What an iteration's result gains. Each step counts alike within its dataset, and each dataset by its weight."""
    by_policy: dict[Id, list[list[BatchLoss]]] = {}
    for batch in losses:
        by_policy.setdefault(batch.policy_id, [[] for _ in weights])[batch.dataset].append(batch)
    policies = {
        policy_id: {
            "loss": sum(weight * _mean(batches) for weight, batches in zip(weights, by_dataset, strict=True)),
            "steps": sum(batch.steps for batches in by_dataset for batch in batches),
        }
        for policy_id, by_dataset in by_policy.items()
    }
    totals = {key: sum(of_policy[key] for of_policy in policies.values()) for key in ("loss", "steps")}
    # Tune flattens a result for its schedulers, but hands it to a `Stopper` as it is.
    flat = {f"validation/policies/{policy_id}/loss": of_policy["loss"] for policy_id, of_policy in policies.items()}
    return {"validation": totals | {"policies": policies}, "validation/loss": totals["loss"], **flat}


def _mean(batches: Sequence[BatchLoss]) -> float:
    return sum(batch.loss * batch.steps for batch in batches) / sum(batch.steps for batch in batches)


def warn_of_overlap(portions: Sequence[Portion], scans: Sequence[Scan]) -> None:
    """Warn if held-out rows are among the training rows. A rewritten copy of them goes unnoticed.

    Args:
        scans: One policy's steps in each portion. The held-out ones come last.
    """
    first = sum(not portion.is_held_out for portion in portions)
    trained, held_out = scans[:first], scans[first:]
    if not held_out:
        return
    by_key: dict[Any, list[Chunk]] = {}
    for chunk in (chunk for scan in trained for chunk in scan.filled_chunks):
        by_key.setdefault(chunk.key, []).append(chunk)
    for scan in held_out:
        if shared := sum(_shared_rows(scan, by_key)):
            warnings.warn(
                f"{shared:,} of the {scan.rows:,} validation steps of {subject_of(scan)} are trained on too, so the "
                "validation loss will look better than it is. Give replay two selections that share no episode, as "
                "split() makes.",
                RLRecordWarning,
                stacklevel=2,
            )


def _shared_rows(scan: Scan, trained: dict[Any, list[Chunk]]) -> Iterator[int]:
    for chunk in scan.filled_chunks:
        rows = chunk.footer.group_rows[chunk.group]
        is_trained = np.zeros(rows, bool)
        for other in trained.get(chunk.key, ()):
            # A journal may have grown between two openings, which lengthens its last row group.
            mask = np.ones(other.rows, bool) if other.mask is None else other.mask
            is_trained[: len(mask)] |= mask[:rows]
        yield int((is_trained if chunk.mask is None else is_trained & chunk.mask).sum())
