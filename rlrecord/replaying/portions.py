"""The datasets that a learner reads: one, or those of a mix, and any that are held out.

Each stays a scan of its own, so no trajectory has steps of two, and each is converted from its own stored form.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from rlrecord.dataset.chunk import Selection
from rlrecord.dataset.scan import Scan
from rlrecord.errors import ConfigError
from rlrecord.format.batch import Id
from rlrecord.replaying import checks, filtered
from rlrecord.replaying.policies import Pools, match_policies, pooled
from rlrecord.spaces.forms import UNITS_KEY, ValueForm


@dataclass(frozen=True)
class Portion:
    """One dataset, as `replay` was asked to read it.

    Attributes:
        weight: Its share of the steps that are trained on, or of the held-out ones. It is above 0.
    """

    scan: Scan
    weight: float = 1.0
    pools: Pools = field(default_factory=dict)
    is_held_out: bool = False

    def steps_of(self, policy_id: Id) -> Scan:
        """The steps for one of a config's policies, which may be none."""
        return pooled(self.scan, policy_id, self.pools)

    def match(self, wanted: Iterable[Id]) -> dict[Id, Scan]:
        """The steps for each of these policies of a config. Raises unless each has some."""
        try:
            return match_policies(self.scan, wanted, self.pools)
        except ConfigError as error:
            if self.is_held_out or self.weight < 1:
                role = "The validation data" if self.is_held_out else "Each dataset of a mix"
                raise ConfigError(f"{role} needs steps of every policy that is trained. {error}") from None
            raise


def joined(scans: Sequence[Scan]) -> Scan:
    """One scan of the row groups of several, to ask what their footers say. Its rows are not just theirs."""
    if len(scans) == 1:
        return scans[0]
    groups = [(chunk.source, chunk.group) for scan in scans for chunk in scan.chunks]
    chosen = [scan.selection.agents for scan in scans]
    agents = None if None in chosen else frozenset(agent for of_scan in chosen for agent in of_scan or ())
    return Scan(groups, Selection(agents=agents), " and ".join(dict.fromkeys(scan.name for scan in scans)))


def all_steps(portions: Sequence[Portion]) -> Scan:
    """The portions' steps, `joined`."""
    return joined([portion.scan for portion in portions])


def all_steps_of(portions: Sequence[Portion], policy_id: Id) -> Scan:
    """The portions' steps for one of a config's policies, `joined`."""
    return joined([portion.steps_of(policy_id) for portion in portions])


def check_pools_exist(portions: Sequence[Portion]) -> None:
    """Raise if `policies` names a recorded policy that no dataset has. One that a filter left out is no mistake."""
    recorded = {str(source.footer.policy_id): None for portion in portions for source, _ in portion.scan.groups}
    for policy_id, names in portions[0].pools.items():
        if unknown := [name for name in names if str(name) not in recorded]:
            raise ConfigError(
                f"Expected recorded policies for {policy_id!r} to learn from, found {checks.listed(unknown)} in "
                f"policies, but {all_steps(portions).name} has only {checks.listed(recorded)}. Each key of policies "
                "is a policy of the config, and its value names the dataset's."
            )


def check_alike(scans: Sequence[Scan], forms: Sequence[ValueForm], config: Any, uses_rewards: bool) -> None:
    """Raise unless one policy's steps in several datasets mean the same once each is converted from its own form."""
    if len(scans) == 1:
        return
    together = joined(scans)
    filtered.common_filter(together, checks.subject_of(together))
    kinds = [_kinds_of_rewards(scan) for scan in scans] if uses_rewards else []
    if any(of_scan != kinds[0] for of_scan in kinds):
        found = "; ".join(f"{scan.name} has {of_scan}" for scan, of_scan in zip(scans, kinds, strict=True))
        raise ConfigError(f"Expected rewards of one kind, but {found}. Replay datasets that were recorded alike.")
    states_units = (config["input_config"] or {}).get(UNITS_KEY) is not None or config["actions_in_input_normalized"]
    guessed = [scan for scan, form in zip(scans, forms, strict=True) if form.units_caveat]
    if guessed and not states_units and any(form.normalized_actions is not None for form in forms):
        raise ConfigError(
            f"Expected actions in known units, since those of several datasets are converted to the same, but "
            f"{checks.subject_of(guessed[0])} does not say whether its actions are normalised. Say which with "
            f"config.offline_data(input_config={{{UNITS_KEY!r}: True or False}}); that holds only for such datasets."
        )


def _kinds_of_rewards(scan: Scan) -> str:
    """The settings of the recordings that changed a scan's rewards, in words."""
    kinds = {
        f"clip_rewards={transforms.get('clipped_rewards') or False} and n_step={transforms.get('n_step') or 1}"
        for transforms in (source.footer.transforms for source in scan.unlike_sources)
    }
    return ", and ".join(sorted(kinds))
