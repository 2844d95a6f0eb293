"""Which of a dataset's steps are for which of a config's policies, and the spaces that the dataset states for them."""

import itertools
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from rlrecord.common.arrays import Array
from rlrecord.dataset.chunk import Chunk
from rlrecord.dataset.filters import as_list
from rlrecord.dataset.scan import Scan
from rlrecord.errors import ConfigError
from rlrecord.format.batch import DEFAULT_POLICY, Id
from rlrecord.format.layout import dotted
from rlrecord.replaying.checks import listed, subject_of
from rlrecord.spaces.documents import UnknownLeaf, partial_space_from_json, space_from_json
from rlrecord.spaces.structure import leaves, same_space

#: For some of a config's policies, the recorded policies whose steps each learns from. Any other takes its own name's.
Pools = Mapping[Id, tuple[Id, ...]]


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
        fault, remedy = "does not state its spaces", ""
        if parts := _unknown_parts(scan):
            fault = f"has {', '.join(parts)} in a kind of space that cannot be rebuilt"
            remedy = " Or record without that, by columns=[...]."
        raise ConfigError(
            f"Expected an env or spaces in the config, since {subject_of(scan)} {fault}; found neither. Call "
            f"config.environment(env) or config.environment(observation_space=..., action_space=...).{remedy}"
        )
    return pair


def _unknown_parts(scan: Scan) -> list[str]:
    """The columns whose stated space is of a class of the env's own, such as MiniGrid's mission."""
    parts = (
        repr(dotted((column, *path)))
        for source in scan.unlike_sources
        for key, column in zip(SpacePair._fields, ("obs", "actions"), strict=True)
        if (document := source.footer.policy.get(key))
        for path, leaf in leaves(partial_space_from_json(document, with_text=True))
        if isinstance(leaf, UnknownLeaf)
    )
    return list(dict.fromkeys(parts))


def checked_pools(policies: Any) -> Pools:
    """The argument `policies` of `replay`, with a tuple of names for each key."""
    form = "a dict such as {'student': ['main', 'main_v1']}, or {'default_policy': ...} for a config's only policy"
    if not isinstance(policies, Mapping) or not policies:
        raise ConfigError(f"policies is {policies!r}; expected {form}.")
    pools = {}
    for policy_id, recorded in policies.items():
        names = [name.item() if isinstance(name, np.generic) else name for name in as_list(recorded) or ()]
        if not names or isinstance(recorded, Mapping) or not all(map(_is_id, [policy_id, *names])):
            raise ConfigError(f"policies has {policy_id!r}: {recorded!r}; expected names of policies, in {form}.")
        pools[policy_id] = tuple(dict.fromkeys(names))
    return pools


def _is_id(name: Any) -> bool:
    return isinstance(name, str | int) and not isinstance(name, bool)


def check_pools_are_used(pools: Pools, configured: Iterable[Id]) -> None:
    """Raise if a key of `policies` is none of a config's policies."""
    configured = list(configured)
    if unknown := [policy_id for policy_id in pools if policy_id not in configured]:
        raise ConfigError(
            f"Expected the keys of policies to be policies of the config, which has {listed(configured)}; found "
            f"{listed(unknown)}. Each key is a policy to train, and its value names the recorded ones to learn from."
        )


def pooled(scan: Scan, policy_id: Id, pools: Pools) -> Scan:
    """The steps for one of a config's policies, which may be none."""
    return scan.narrow(policies=pools.get(policy_id, [policy_id]))


def match_policies(scan: Scan, wanted: Iterable[Id], pools: Pools | None = None) -> dict[Id, Scan]:
    """The rows for each of a config's policies. A single-agent config takes a dataset's only policy, by any name."""
    wanted, recorded, pools = list(wanted), scan.policies, pools or {}
    if not recorded:
        raise ConfigError(f"Expected steps to replay, found none in {scan.name}. Check the dataset's filters.")
    if wanted == [DEFAULT_POLICY] and len(recorded) == 1 and not pools:
        return {DEFAULT_POLICY: scan}
    scans = {policy_id: pooled(scan, policy_id, pools) for policy_id in wanted}
    for policy_id in scans.keys() & pools.keys():
        _check_pool(policy_id, pools[policy_id], scans[policy_id])
    if missing := [policy_id for policy_id in wanted if not scans[policy_id].policies]:
        example = f"policies={{{missing[0]!r}: {recorded[0] if len(recorded) == 1 else recorded!r}}}"
        others = (
            "choose one with rlrecord.open(path).filter(policy_id=...), or name them in config.multi_agent()"
            if wanted == [DEFAULT_POLICY]
            else "use the dataset's names, or leave the others out of config.multi_agent(policies_to_train=...)"
        )
        raise ConfigError(
            f"Expected steps of the policy {listed(missing)}, but {scan.name} has only {listed(recorded)}. Tell replay "
            f"which to learn from, as in {example}, {others}."
        )
    return scans


def _check_pool(policy_id: Id, names: Iterable[Id], pool: Scan) -> None:
    """Raise unless the recorded policies that train one policy have steps, and state no unlike spaces."""
    if not pool.has_rows:
        raise ConfigError(
            f"Expected steps of {listed(names)} for the policy {policy_id!r}, found none in {pool.name}. Check the "
            "dataset's filters, and the names in policies."
        )
    by_name = {name: dataset_spaces(pool.narrow(policies=[name])) for name in pool.policies}
    for kind, key in (("observation", "observation_space"), ("action", "action_space")):
        stated = [(name, space) for name, pair in by_name.items() if (space := getattr(pair, key)) is not None]
        for (one, space), (other, others_space) in itertools.pairwise(stated):
            if not same_space(space, others_space, bounds=kind == "action"):
                raise ConfigError(
                    f"Expected the policies that train {policy_id!r} to have one {kind} space, but in {pool.name} "
                    f"{one!r} has {space} and {other!r} has {others_space}. Pool only policies with the same spaces."
                )


def unmasked(scan: Scan) -> Scan:
    """The scan without the rows that a `loss_mask` excludes, such as the one that PPO adds after a fragment."""
    return scan.narrow(row_filter=_is_trained_on) if "loss_mask" in scan.names else scan


def _is_trained_on(chunk: Chunk) -> Array:
    mask = chunk.numpy(["loss_mask"]).get("loss_mask")
    return np.ones(chunk.rows, bool) if mask is None else np.ma.filled(mask, True).astype(bool)
