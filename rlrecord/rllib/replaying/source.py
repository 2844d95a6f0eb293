"""What to replay, in a form that travels with an RLlib config to workers, trials and checkpoints."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from rlrecord.dataset.dataset import Dataset, scan_of
from rlrecord.dataset.scan import Scan
from rlrecord.errors import ConfigError
from rlrecord.storage.listing import Paths
from rlrecord.storage.location import redact

#: `input_from` leaves its `ReplaySource` under this attribute of the function that it returns. On the new API
#: stack it is under this key of `input_config`.
SOURCE_ATTRIBUTE = "rlrecord_source"


@dataclass(frozen=True, eq=False, repr=False)
class ReplaySource:
    """Immutable and picklable. It prints without credentials.

    Attributes:
        origin: Absolute paths and URLs, which are listed anew by each `open`, or the scan of a `Dataset`.
        seed: None leaves it to the config.
        memory_budget: Bytes for each reading process; None for the sampler's default.
    """

    origin: tuple[str, ...] | Scan
    storage_options: Mapping[str, Any] | None = None
    seed: int | None = None
    memory_budget: int | None = None

    @classmethod
    def of(
        cls,
        path: "Paths | Dataset",
        *,
        storage_options: Mapping[str, Any] | None = None,
        seed: int | None = None,
        memory_budget: int | None = None,
    ) -> "ReplaySource":
        """Call it on the driver: workers and Tune trials have another working folder. Nothing is read."""
        _check_number("seed", seed, 0)
        _check_number("memory_budget", memory_budget, 1)
        origin: tuple[str, ...] | Scan
        if isinstance(path, Dataset):
            if storage_options is not None:
                raise ConfigError("A Dataset is open already. Give storage_options to rlrecord.open instead.")
            origin = scan_of(path)
        else:
            origin = tuple(map(_absolute, path if isinstance(path, list | tuple) else [path]))
        return cls(origin, None if storage_options is None else dict(storage_options), seed, memory_budget)

    def with_options(self, **options: Any) -> "ReplaySource":
        """The same steps, with those of the options of `of` that are not None replaced."""
        own: dict[str, Any] = {
            "storage_options": self.storage_options,
            "seed": self.seed,
            "memory_budget": self.memory_budget,
        }
        path = Dataset(self.origin) if isinstance(self.origin, Scan) else self.origin
        return self.of(path, **own | {name: value for name, value in options.items() if value is not None})

    def open(self) -> Scan:
        return self.origin if isinstance(self.origin, Scan) else Scan.open(self.origin, self.storage_options)

    def __str__(self) -> str:
        return self.origin.name if isinstance(self.origin, Scan) else ", ".join(map(redact, self.origin))

    def __repr__(self) -> str:
        return f"<rlrecord replay of {self}>"

    def __deepcopy__(self, memo: dict[int, Any]) -> "ReplaySource":
        # RLlib copies a config many times over, and a scan holds every footer.
        return self


def _absolute(path: Any) -> str:
    if not isinstance(path, str | os.PathLike) or not os.fspath(path):
        raise ConfigError(f"Expected a path, a URL, a list of those or a Dataset to replay, found {path!r}.")
    text: str = os.fspath(path)
    return text if "://" in text else os.path.abspath(os.path.expanduser(text))


def _check_number(name: str, value: Any, least: int) -> None:
    if value is not None and (isinstance(value, bool) or not isinstance(value, int | np.integer) or value < least):
        raise ConfigError(f"{name} is {value!r}; expected a whole number of at least {least}.")
