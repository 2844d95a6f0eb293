"""What to replay, in a form that travels with an RLlib config to workers, trials and checkpoints."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from rlrecord.common.arguments import whole_number
from rlrecord.dataset.dataset import Dataset, scan_of
from rlrecord.dataset.env_view import with_env_observations
from rlrecord.dataset.sampling.mix import Mix
from rlrecord.dataset.sampling.sampler import Folder, Shuffle, checked_shuffle
from rlrecord.errors import ConfigError
from rlrecord.format.batch import Id
from rlrecord.replaying.policies import Pools, checked_pools
from rlrecord.replaying.portions import Portion, check_pools_exist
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

#: What a user may give as the steps to train or to validate on.
Replayable = Paths | Dataset | Mix
#: The argument `policies`, as a user gives it.
PolicyNames = Mapping[Any, Id | Iterable[Id]]
#: A `Replayable` that was checked: absolute paths and URLs, which are listed anew each time, a `Dataset` or a `Mix`.
_CheckedSteps = tuple[str, ...] | Dataset | Mix


@dataclass(frozen=True, eq=False, repr=False)
class ReplaySource:
    """A dataset to replay, with the options for reading it. It is immutable, pickles, and prints no credentials.

    A field that an older checkpoint lacks has its default.

    Attributes:
        origin, validation: The steps to train on, and those that are held out, if any.
        seed: The seed for the order of the steps, or None for the config's.
        memory_budget: Bytes for each reading process; None for the sampler's default.
        is_as_stored: Set in the first release's checkpoints, whose weights were trained on the stored observations
            whatever evaluation did to its own. They go on so, with a warning where a new config would be refused.
        shuffle, scratch_dir: The sampler's arguments of those names.
        policies: Which recorded policies train which of the config's, if the user said so.
    """

    origin: _CheckedSteps
    storage_options: Mapping[str, Any] | None = None
    seed: int | None = None
    memory_budget: int | None = None
    is_as_stored: bool = False
    shuffle: Shuffle = "exact"
    scratch_dir: str | None = None
    policies: Pools | None = None
    validation: _CheckedSteps | None = None

    @classmethod
    def of(
        cls,
        path: Replayable,
        *,
        storage_options: Mapping[str, Any] | None = None,
        seed: int | None = None,
        memory_budget: int | None = None,
        shuffle: Shuffle | None = None,
        scratch_dir: Folder | None = None,
        policies: PolicyNames | None = None,
        validation: Replayable | None = None,
    ) -> "ReplaySource":
        """Check a user's arguments and make their paths absolute. Nothing is read.

        Call it in the user's process, because workers and Tune's trials have another working folder.
        """
        seed = None if seed is None else whole_number("seed", seed, 0)
        memory_budget = None if memory_budget is None else whole_number("memory_budget", memory_budget, 1)
        shuffle, scratch_dir = checked_shuffle("exact" if shuffle is None else shuffle, scratch_dir)
        origin, held_out = _checked(path, "replay"), None if validation is None else _checked(validation, "validate on")
        if storage_options is not None and not any(isinstance(steps, tuple) for steps in (origin, held_out)):
            raise ConfigError("A Dataset is open already. Give storage_options to rlrecord.open instead.")
        storage_options = None if storage_options is None else dict(storage_options)
        pools = None if policies is None else checked_pools(policies)
        return cls(origin, storage_options, seed, memory_budget, False, shuffle, scratch_dir, pools, held_out)

    def portions(self, *, with_held_out: bool = False) -> list[Portion]:
        """The datasets to train on, and after them the held-out ones if those are asked for.

        They have the env's own observations wherever a connector rewrote them and those were stored.
        """
        portions = self._opened(self.origin, is_held_out=False)
        if with_held_out and self.validation is not None:
            portions += self._opened(self.validation, is_held_out=True)
        if with_held_out or self.validation is None:  # A name may be only in the held-out data.
            check_pools_exist(portions)
        return portions

    def _opened(self, steps: _CheckedSteps, is_held_out: bool) -> list[Portion]:
        weighted = zip(steps.datasets, steps.weights, strict=True) if isinstance(steps, Mix) else [(steps, 1.0)]
        scans = ((scan_of(dataset, self.storage_options), weight) for dataset, weight in weighted if weight)
        return [
            Portion(with_env_observations(scan), weight, self.policies or {}, is_held_out) for scan, weight in scans
        ]

    def __str__(self) -> str:
        if isinstance(self.origin, tuple):
            return ", ".join(map(redact, self.origin))
        datasets = self.origin.datasets if isinstance(self.origin, Mix) else [self.origin]
        return ", ".join(scan_of(dataset).name for dataset in datasets)

    def __repr__(self) -> str:
        return f"<rlrecord replay of {self}>"

    def __getstate__(self) -> dict[str, Any]:
        """Plain data for checkpoints. Keys may be added, but none may change."""
        return vars(self) | {key: _to_plain(getattr(self, key)) for key in ("origin", "validation")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, **{key: _from_plain(state.get(key)) for key in ("origin", "validation")})

    def __deepcopy__(self, memo: dict[int, Any]) -> "ReplaySource":
        # RLlib copies a config many times over, and a scan holds every footer.
        return self


def _checked(steps: Replayable, purpose: str) -> _CheckedSteps:
    if isinstance(steps, Dataset | Mix):
        return steps
    return tuple(_absolute(path, purpose) for path in (steps if isinstance(steps, list | tuple) else [steps]))


def _absolute(path: Any, purpose: str) -> str:
    if not isinstance(path, str | os.PathLike) or not os.fspath(path):
        remedy = " Join Datasets with rlrecord.open([a, b]) or rlrecord.mix([a, b])." * isinstance(path, Dataset)
        raise ConfigError(
            f"Expected a path, a URL, a list of those, a Dataset or a Mix to {purpose}, found {path!r}.{remedy}"
        )
    text: str = os.fspath(path)
    return text if "://" in text else os.path.abspath(os.path.expanduser(text))


def _to_plain(steps: _CheckedSteps | None) -> Any:
    if isinstance(steps, Mix):
        return {"mix": steps.__getstate__()}
    return steps.__getstate__() if isinstance(steps, Dataset) else steps


def _from_plain(plain: Any) -> Any:
    if not isinstance(plain, dict):
        return plain
    steps: Any = object.__new__(Mix if "mix" in plain else Dataset)
    steps.__setstate__(plain.get("mix", plain))
    return steps
