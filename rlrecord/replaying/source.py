"""What to replay, in a form that travels with an RLlib config to workers, trials and checkpoints."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from rlrecord.common.arguments import whole_number
from rlrecord.dataset.dataset import Dataset, scan_of
from rlrecord.dataset.env_view import with_env_observations
from rlrecord.dataset.sampling.sampler import Folder, Shuffle, checked_shuffle
from rlrecord.dataset.scan import Scan
from rlrecord.errors import ConfigError
from rlrecord.storage.files.location import redact
from rlrecord.storage.listing import Paths

#: `input_from` leaves its `ReplaySource` under this attribute of the function that it returns. On the new API
#: stack it is under this key of `input_config`.
SOURCE_ATTRIBUTE = "rlrecord_source"
#: The warning for a source that `is_as_stored`, if its config changes observations.
AS_STORED = (
    "This config is from a checkpoint of rlrecord's first release. It goes on training without the connectors or the "
    "filter that change observations in evaluation, so the two may see different inputs. To make them agree, train "
    "anew from rlrecord.replay(config, path)."
)


@dataclass(frozen=True, eq=False, repr=False)
class ReplaySource:
    """A dataset to replay, with the options for reading it. It is immutable, pickles, and prints no credentials.

    Attributes:
        origin: Absolute paths and URLs, which are listed anew by each `open`, or a `Dataset`.
        seed: The seed for the order of the steps, or None for the config's.
        memory_budget: Bytes for each reading process; None for the sampler's default.
        is_as_stored: Set in the first release's checkpoints, whose weights were trained on the stored observations
            whatever evaluation did to its own. They go on so, with a warning where a new config would be refused.
        shuffle, scratch_dir: The sampler's arguments of those names. Older checkpoints lack them, and get the defaults.
    """

    origin: tuple[str, ...] | Dataset
    storage_options: Mapping[str, Any] | None = None
    seed: int | None = None
    memory_budget: int | None = None
    is_as_stored: bool = False
    shuffle: Shuffle = "exact"
    scratch_dir: str | None = None

    @classmethod
    def of(
        cls,
        path: "Paths | Dataset",
        *,
        storage_options: Mapping[str, Any] | None = None,
        seed: int | None = None,
        memory_budget: int | None = None,
        shuffle: Shuffle | None = None,
        scratch_dir: Folder | None = None,
    ) -> "ReplaySource":
        """Check a user's arguments and make their paths absolute. Nothing is read.

        Call it in the user's process, because workers and Tune's trials have another working folder.
        """
        seed = None if seed is None else whole_number("seed", seed, 0)
        memory_budget = None if memory_budget is None else whole_number("memory_budget", memory_budget, 1)
        shuffle, scratch_dir = checked_shuffle("exact" if shuffle is None else shuffle, scratch_dir)
        if isinstance(path, Dataset):
            if storage_options is not None:
                raise ConfigError("A Dataset is open already. Give storage_options to rlrecord.open instead.")
            return cls(path, None, seed, memory_budget, shuffle=shuffle, scratch_dir=scratch_dir)
        origin = tuple(map(_absolute, path if isinstance(path, list | tuple) else [path]))
        storage_options = None if storage_options is None else dict(storage_options)
        return cls(origin, storage_options, seed, memory_budget, shuffle=shuffle, scratch_dir=scratch_dir)

    def open(self) -> Scan:
        """The steps, with the env's own observations wherever a connector rewrote them and those were stored."""
        return with_env_observations(scan_of(self.origin, self.storage_options))

    def __str__(self) -> str:
        return scan_of(self.origin).name if isinstance(self.origin, Dataset) else ", ".join(map(redact, self.origin))

    def __repr__(self) -> str:
        return f"<rlrecord replay of {self}>"

    def __getstate__(self) -> dict[str, Any]:
        """Plain data for checkpoints. Keys may be added, but none may change."""
        return vars(self) | {"origin": self.origin.__getstate__() if isinstance(self.origin, Dataset) else self.origin}

    def __setstate__(self, state: dict[str, Any]) -> None:
        origin = state["origin"]
        if isinstance(origin, dict):
            origin = Dataset.__new__(Dataset)
            origin.__setstate__(state["origin"])
        vars(self).update(state, origin=origin)

    def __deepcopy__(self, memo: dict[int, Any]) -> "ReplaySource":
        # RLlib copies a config many times over, and a scan holds every footer.
        return self


def _absolute(path: Any) -> str:
    if not isinstance(path, str | os.PathLike) or not os.fspath(path):
        raise ConfigError(f"Expected a path, a URL, a list of those or a Dataset to replay, found {path!r}.")
    text: str = os.fspath(path)
    return text if "://" in text else os.path.abspath(os.path.expanduser(text))
