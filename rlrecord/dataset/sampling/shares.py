"""Splits each batch among sources by weight, so that the shares are exact in the long run."""

from collections.abc import Sequence
from fractions import Fraction


class Shares:
    """Says how many of the next units each source gives.

    What each has given follows from the number of units so far alone, so what a batch is too small to give is carried
    over to the next. A source with a weight of 0.01 is in every tenth batch of 10, and none is ever further from its
    share than half a unit for each other source.

    Args:
        weights: Only their ratios count. A source whose weight is 0 gets nothing.
        drawn: How many units have been given before.
    """

    def __init__(self, weights: Sequence[float], drawn: int = 0) -> None:
        #: The sources, lightest first, each with its share of what those before it leave, as a ratio of two ints.
        self._turns: list[tuple[int, int, int]] = []
        left = sum(map(Fraction, weights), Fraction())
        for source in sorted(range(len(weights)), key=weights.__getitem__):
            self._turns.append((source, *(Fraction(weights[source]) / left).as_integer_ratio()))
            left -= Fraction(weights[source])
        self._weights = [weight / sum(weights) for weight in weights]
        self._drawn, self._given = drawn, self._given_of(drawn)

    def split(self, size: int) -> list[int]:
        """How many of the next `size` units each source gives. Some may give none."""
        self._drawn += size
        before, self._given = self._given, self._given_of(self._drawn)
        return [now - then for now, then in zip(self._given, before, strict=True)]

    @property
    def most_owed(self) -> int:
        """The source that is furthest behind its share. With `count`, it takes the place of `split`."""
        sources = (source for source, weight in enumerate(self._weights) if weight)
        return max(sources, key=lambda source: self._weights[source] * self._drawn - self._given[source])

    def count(self, source: int, size: int) -> None:
        """Note that a source gave this many units, where that is only known once they are drawn."""
        self._drawn += size
        self._given[source] += size

    def _given_of(self, units: int) -> list[int]:
        """Each source in turn takes its rounded share of what is left, so no source's part ever shrinks."""
        given = [0] * len(self._turns)
        for source, numerator, denominator in self._turns:
            given[source] = (2 * units * numerator + denominator) // (2 * denominator)
            units -= given[source]
        return given
