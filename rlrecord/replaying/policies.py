"""Which of a dataset's steps are for which of a config's policies, and the spaces that the dataset states for them."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from rlrecord.common.arrays import Array
from rlrecord.dataset.chunk import Chunk
from rlrecord.dataset.scan import Scan
from rlrecord.errors import ConfigError
from rlrecord.format.batch import DEFAULT_POLICY, Id
from rlrecord.replaying.checks import listed, subject_of
from rlrecord.spaces.documents import space_from_json


class SpacePair(NamedTuple):
    """A policy's spaces, under the names that configs, specs and footers use. Either is None if it is unknown."""

    observation_space: Any = None
    action_space: Any = None

    @classmethod
    def of(cls, holder: Any) -> "SpacePair":
        """The spaces of a config, an env, a policy's spec or a module's spec."""
        return cls(holder.observation_space, holder.action_space)

    @property
    def is_complete(self) -> bool:
        return all(space is not None for space in self)


def first_known(*pairs: SpacePair) -> SpacePair:
    """Each of the two spaces from the first pair that has it."""
    return SpacePair(*map(_first, zip(*pairs, strict=True)))


def _first(spaces: Iterable[Any]) -> Any:
    return next((space for space in spaces if space is not None), None)


def dataset_spaces(scan: Scan) -> SpacePair:
    """The spaces of a scan of one policy, each from the first file that states it."""
    policies = [source.footer.policy for source in scan.sources]
    return SpacePair(*(_first(space_from_json(policy.get(key)) for policy in policies) for key in SpacePair._fields))


def require_spaces(scan: Scan, *configured: SpacePair) -> SpacePair:
    """The `configured` spaces, with the dataset's in place of unknown ones. Raises unless that gives both."""
    pair = first_known(*configured, dataset_spaces(scan))
    if not pair.is_complete:
        raise ConfigError(
            f"Expected an env or spaces in the config, since {subject_of(scan)} does not state its spaces; found "
            "neither. Call config.environment(env) or config.environment(observation_space=..., action_space=...)."
        )
    return pair


def match_policies(scan: Scan, wanted: Iterable[Id]) -> dict[Id, Scan]:
    """The rows for each of a config's policies. A single-agent config takes a dataset's only policy, by any name."""
    wanted, recorded = list(wanted), scan.policies
    if not recorded:
        raise ConfigError(f"Expected steps to replay, found none in {scan.name}. Check the dataset's filters.")
    if wanted == [DEFAULT_POLICY] and len(recorded) == 1:
        return {DEFAULT_POLICY: scan}
    if missing := [policy_id for policy_id in wanted if str(policy_id) not in map(str, recorded)]:
        remedy = (
            "Choose one with rlrecord.open(path).filter(policy_id=...), or name them in config.multi_agent()"
            if wanted == [DEFAULT_POLICY]
            else "Use the dataset's names, or leave the others out of config.multi_agent(policies_to_train=...)"
        )
        raise ConfigError(
            f"Expected steps of the policy {listed(missing)}, but {scan.name} has only {listed(recorded)}. {remedy}."
        )
    return {policy_id: scan.narrow(policies=[policy_id]) for policy_id in wanted}


def unmasked(scan: Scan) -> Scan:
    """The scan without the rows that a `loss_mask` excludes, such as the one that PPO adds after a fragment."""
    return scan.narrow(row_filter=_is_trained_on) if "loss_mask" in scan.names else scan


def _is_trained_on(chunk: Chunk) -> Array:
    mask = chunk.numpy(["loss_mask"]).get("loss_mask")
    return np.ones(chunk.rows, bool) if mask is None else np.ma.filled(mask, True).astype(bool)
