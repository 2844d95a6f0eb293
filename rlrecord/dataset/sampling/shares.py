"""Splits each batch among sources by weight, so that the shares are exact in the long run."""

from collections.abc import Sequence

import numpy as np


class Shares:
    """Keeps account of what each source is owed, and gives each batch to those that are owed most.

    What a batch is too small to give is carried over to the next. So a source with a weight of 0.01 is in every
    tenth batch of 10, and no source is ever more than a unit or two from its share of all batches so far.

    Args:
        weights: They sum to 1. A source whose weight is 0 gets nothing.
    """

    def __init__(self, weights: Sequence[float]) -> None:
        self._weights = list(weights)
        self._owed = [0.0 if weight else -np.inf for weight in weights]

    def split(self, size: int) -> list[int]:
        """How many of the next batch's `size` units each source gives. Some may give none."""
        counts = [int(weight * size) for weight in self._weights]
        self._owed = [
            owed + weight * size - count for owed, weight, count in zip(self._owed, self._weights, counts, strict=True)
        ]
        for _ in range(size - sum(counts)):
            source = self.most_owed
            counts[source] += 1
            self._owed[source] -= 1
        return counts

    @property
    def most_owed(self) -> int:
        """The source that is furthest behind its share."""
        return self._owed.index(max(self._owed))

    def count(self, source: int, size: int) -> None:
        """Note that a source gave this much, for units whose size is only known once they are drawn."""
        self._owed = [owed + weight * size for owed, weight in zip(self._owed, self._weights, strict=True)]
        self._owed[source] -= size
