"""`mix` and the `Mix` that it returns."""

import math
import numbers
import os
from collections.abc import Iterable, Mapping, Set
from typing import Any, Literal

from rlrecord.common.arguments import ColumnNames
from rlrecord.dataset.dataset import Dataset, open
from rlrecord.dataset.reconciling import of_filled_files
from rlrecord.dataset.sampling.mix_sampler import MixSampler
from rlrecord.dataset.sampling.sampler import MEMORY_BUDGET, Sampler
from rlrecord.dataset.unit_view import in_same_units
from rlrecord.errors import ConfigError
from rlrecord.storage.listing import Paths


def mix(datasets: Iterable[Dataset | Paths], weights: Iterable[float] | None = None) -> "Mix":
    """Draw from several datasets by weight, whatever their sizes.

    Args:
        datasets: Each is a `Dataset`, filtered or not, or what `open` takes.
        weights: Each one's share of the steps that are drawn; equal by default. Only their ratios count, and a
            dataset whose weight is 0 is not read.

    Returns:
        A `Mix`, which has a `sampler`, and which `replay` takes in place of a dataset.

    Example:
        >>> data = rlrecord.open("runs/demo")
        >>> rlrecord.mix([data.filter(eps_id=0), data.filter(eps_id=1)], weights=[3, 1]).weights
        (0.75, 0.25)
    """
    return Mix(datasets, weights)


class Mix:
    """Datasets with the share of each, as `rlrecord.mix` gives them. It can be pickled.

    Attributes:
        datasets: A tuple of `Dataset`.
        weights: A tuple of as many floats, which sum to 1.

    Example:
        >>> rlrecord.mix(["runs/demo", rlrecord.open("runs/demo").filter(eps_id=1)])
        <rlrecord.Mix: 50% '...demo' (5 steps), 50% '...demo' (2 steps)>
    """

    def __init__(self, datasets: Iterable[Dataset | Paths], weights: Iterable[float] | None = None) -> None:
        sources = _in_order("datasets", datasets, "a list of Datasets or paths, as in mix([a, b])")
        if not sources:
            raise ConfigError("datasets is empty; expected at least one Dataset or path.")
        if any(isinstance(source, Mix) for source in sources):
            raise ConfigError("datasets has a Mix. List its datasets instead, with their weights times its own.")
        self.weights: tuple[float, ...] = _checked_weights(weights, len(sources))
        self.datasets: tuple[Dataset, ...] = tuple(s if isinstance(s, Dataset) else open(s) for s in sources)
        for number, (dataset, weight) in enumerate(zip(self.datasets, self.weights, strict=True)):
            if weight and not dataset._scan.has_rows:
                raise ConfigError(
                    f"Dataset {number} of the mix, {dataset._scan.name}, has no steps, so it cannot give "
                    f"{_percent(weight)} of them. Check its filters, or give it the weight 0."
                )

    def __getstate__(self) -> dict[str, Any]:
        # Checkpoints hold this, so keys may be added, but none may change.
        return {"datasets": [dataset.__getstate__() for dataset in self.datasets], "weights": list(self.weights)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.weights = tuple(state["weights"])
        self.datasets = tuple(Dataset.__new__(Dataset) for _ in self.weights)
        for dataset, plain in zip(self.datasets, state["datasets"], strict=True):
            dataset.__setstate__(plain)

    def __repr__(self) -> str:
        shares = (
            f"{_percent(weight)} {dataset._scan.name!r} ({len(dataset):,} steps)"
            for dataset, weight in zip(self.datasets, self.weights, strict=True)
        )
        return f"<rlrecord.Mix: {', '.join(shares)}>"

    def sampler(
        self,
        batch_size: int,
        seed: int | None = 0,
        *,
        columns: ColumnNames = None,
        unit: Literal["step", "trajectory"] = "step",
        window: int | None = None,
        n_step: int | None = None,
        gamma: float | None = None,
        frame_stack: int | None = None,
        epochs: int | None = 1,
        rank: int = 0,
        world_size: int = 1,
        drop_last: bool = False,
        memory_budget: float = MEMORY_BUDGET,
        prefetch: int = 2,
        shuffle: Literal["exact", "stream"] = "exact",
        scratch_dir: str | os.PathLike[str] | None = None,
    ) -> Sampler:
        """Shuffled batches that have each dataset's share. The arguments are those of `Dataset.sampler`.

        A weight is a share of the steps, or with `window` of the windows. An epoch is as long as the datasets
        together. In it, a dataset repeats no unit until it has given them all. `memory_budget` is for all datasets.

        By default a batch has the columns that all of them have. If some have normalised actions and others the
        env's own, all come in the env's units.

        Returns:
            A `Sampler`, which yields a nested dict of `[batch_size, ...]` arrays for each batch of steps.

        Raises:
            QueryError: The datasets do not mean the same by a column, or only some have one that was named.

        Example:
            >>> data = rlrecord.open("runs/demo")
            >>> mixed = rlrecord.mix([data.filter(eps_id=0), data.filter(eps_id=1)], weights=[1, 3])
            >>> sorted(next(iter(mixed.sampler(4)))["eps_id"].tolist())
            [0, 1, 1, 1]
        """
        arguments = dict(locals())  # First, while the arguments are the only locals. `Sampler` takes them all.
        del arguments["self"]
        # Those of weight 0 have a say in the units too, so that these stay the same to the ends of a sweep.
        in_units = in_same_units(of_filled_files(dataset._scan) for dataset in self.datasets)
        scans = {number: scan for number, scan in enumerate(in_units) if self.weights[number]}
        return MixSampler(scans, [self.weights[number] for number in scans], **arguments)


def _in_order(name: str, values: Any, expected: str) -> list[Any]:
    """The items of an argument that must have an order, since datasets and weights are paired by it."""
    if not isinstance(values, str | bytes | os.PathLike | Dataset | Mapping | Set):
        try:
            items = iter(values)
        except TypeError:
            pass
        else:
            return list(items)
    raise ConfigError(f"{name} is a {type(values).__name__}; expected {expected}.")


def _checked_weights(weights: Any, count: int) -> tuple[float, ...]:
    """The weights, scaled to sum to 1."""
    given = [1] * count if weights is None else _in_order("weights", weights, "a list with a number for each dataset")
    if len(given) != count:
        raise ConfigError(f"There are {len(given)} weights for {count} datasets; expected one for each.")
    for number, weight in enumerate(given):
        if isinstance(weight, bool) or not isinstance(weight, numbers.Real) or not 0 <= float(weight) < math.inf:
            raise ConfigError(f"Weight {number} is {weight!r}; expected a finite number from 0 up.")
    if not any(given):
        raise ConfigError("Every weight is 0; expected at least one above 0.")
    # A power of two scales without rounding, and keeps the sum of huge weights finite.
    scaled = [math.ldexp(weight, -math.frexp(max(given))[1]) for weight in given]
    return tuple(weight / math.fsum(scaled) for weight in scaled)


def _percent(weight: float) -> str:
    return f"{100 * weight:.3g}%"
