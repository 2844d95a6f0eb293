"""Makes each train batch of draws from several datasets, so that each gives its weight's share of the steps.

Such a batch is a list of draws, each of which is a dataset's number and some of its steps.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import tree

from rlrecord.dataset.sampling.shares import Shares
from rlrecord.replaying.steps import BatchColumns, ReaderShard, row_count, rows_at

Draws = list[tuple[int, BatchColumns]]
#: A dataset's share of a batch of trajectories comes in about so many draws. Only the last one overshoots.
_DRAWS_OF_TRAJECTORIES = 4


def draw_steps(batch_steps: int, weight: float, are_trajectories: bool) -> int:
    """How many steps the sampler of a dataset with this weight should give at a time."""
    return math.ceil(batch_steps * weight / (_DRAWS_OF_TRAJECTORIES if are_trajectories and weight < 1 else 1))


def split_budget(shards: Sequence[ReaderShard], rows: Sequence[int]) -> list[ReaderShard]:
    """A reader's shard of each dataset with a seed of its own, and with its part of the budget that they all have.

    The budget goes by the datasets' `rows` and not by weight, so that all are held in memory if they fit it together.
    """
    held = [of_dataset / shard.world_size for shard, of_dataset in zip(shards, rows, strict=True)]
    return [
        shard._replace(
            seed=None if shard.seed is None else shard.seed + number,  # Or datasets of one size would be in step.
            memory_budget=max(1, int(shard.memory_budget * (held[number] / sum(held)))),
        )
        for number, shard in enumerate(shards)
    ]


def mixed_units(sources: Sequence[Iterator[BatchColumns]], units: Sequence[float]) -> Iterator[Draws]:
    """Batches of steps or windows, with so many `units` of each source on average."""
    shares, size = Shares([of_one / sum(units) for of_one in units]), max(1, round(sum(units)))
    #: What is left of the batch that each source gave last.
    left: dict[int, BatchColumns] = {}
    while True:
        draws = []
        for number, count in enumerate(shares.split(size)):
            while count:
                batch = left.pop(number, None) or next(sources[number])
                if row_count(batch) > count:
                    batch, left[number] = rows_at(batch, slice(count)), rows_at(batch, slice(count, None))
                draws.append((number, batch))
                count -= row_count(batch)
        yield draws


def mixed_trajectories(
    sources: Sequence[Iterator[BatchColumns]], weights: Sequence[float], batch_steps: int
) -> Iterator[Draws]:
    """Batches of at least `batch_steps` steps. What a long trajectory gives too much is made up for in later ones."""
    shares = Shares(weights)
    while True:
        draws, steps = [], 0
        while steps < batch_steps:
            number = shares.most_owed
            batch = next(sources[number])
            draws.append((number, batch))
            shares.count(number, drawn := int(batch["lengths"].sum()))
            steps += drawn
        yield draws


def end_to_end(batches: Sequence[BatchColumns]) -> BatchColumns:
    """One batch of the columns that all of these have."""
    if len(batches) == 1:
        return batches[0]
    keys = [key for key in batches[0] if all(key in batch for batch in batches)]
    return {key: tree.map_structure(_concatenated, *(batch[key] for batch in batches)) for key in keys}


def _concatenated(*leaves: Any) -> Any:
    return np.concatenate(leaves)
