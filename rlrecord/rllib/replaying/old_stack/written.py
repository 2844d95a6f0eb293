"""What a `ParquetReader` without a worker gives by default: the batches as they were written."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from rlrecord.dataset.scan import Scan
from rlrecord.errors import ConfigError
from rlrecord.rllib.batches import to_rllib
from rlrecord.rllib.replaying.old_stack.feeds import ReadOptions


def written_batches(scan: Scan, options: ReadOptions) -> Iterator[Any]:
    """A shard of the batches, for ever: in order, or shuffled if there is a seed."""
    rank, world_size = options.rank, options.world_size
    shard, total = [], 0
    for segment in scan.segments():
        all_ids = sorted({entry.batch_id for chunk in segment.chunks for entry in chunk.entries})
        if batch_ids := set(all_ids[(rank - total) % world_size :: world_size]):
            shard.append((segment, batch_ids))
        total += len(all_ids)
    if total < world_size:
        raise ConfigError(
            f"Expected a batch for each of {world_size} workers, but {scan.name} has {total}. "
            "Pass unit='step' or unit='trajectory', which split batches."
        )
    random = None if options.seed is None else np.random.default_rng([options.seed, rank])
    while True:
        for position in range(len(shard)) if random is None else random.permutation(len(shard)):
            segment, batch_ids = shard[position]
            batches = (batch for batch in segment.batches() if batch.batch_id in batch_ids)
            if random is None:
                yield from map(to_rllib, batches)
            else:
                held = list(batches)
                yield from (to_rllib(held[index]) for index in random.permutation(len(held)))


def has_episodes(scan: Scan) -> bool:
    """Whether episode objects were written, which an `InputReader` may not return."""
    return any(entry.kind.endswith("Episode") for chunk in scan.chunks for entry in chunk.entries)
