"""Whether a dataset's `obs` already went through the config's env-to-module connectors, which must not run twice.

That can only be so in files that lack the env's own observations, such as the first release's.
"""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import tree

from rlrecord.common.arrays import Array
from rlrecord.dataset.scan import Scan
from rlrecord.errors import ConfigError, RLRecordWarning
from rlrecord.format.footer import Footer
from rlrecord.replaying import checks
from rlrecord.replaying.scenes import StretchReader
from rlrecord.rllib.replaying.new_stack import probing
from rlrecord.rllib.replaying.new_stack.pipeline import flattens, names_of
from rlrecord.rllib.replaying.new_stack.rerun import Rerun
from rlrecord.spaces.flattening import NEW_STACK_OBSERVATIONS, flatten

#: The first release's footers name a connector if it derives from a class whose name ends so, or changes shapes.
_ALWAYS_NAMED = ("MeanStdFilter", "PrevActionsPrevRewards", "ObservationPreprocessor")


def names_connectors(scan: Scan, rerun: Rerun) -> bool:
    """Whether a scan's footers name the connectors as what rewrote `obs`. Raises if they name only some of them."""
    filters = [str(source.footer.transforms.get("observation_filter") or "") for source in scan.sources]
    named = {name for of_file in filters for name in of_file.split(", ")}
    connectors = names_of(connector for connector in rerun.unconnected if not flattens(connector))
    if named.isdisjoint(connectors):
        return False
    if not named.issuperset(connectors):
        raise ConfigError(
            f"Expected the env's own observations to run {rerun.subject} on, but {checks.subject_of(scan)} has only "
            f"what {checks.listed(sorted(named & set(connectors)))} made of them. Give the config just the connectors "
            "that were recorded, or record again, keeping the columns 'env_obs' and 'new_env_obs'."
        )
    return True


def may_all_hold_their_work(readers: Sequence[StretchReader], rerun: Rerun, evaluates: bool) -> bool:
    """`may_hold_their_work` for one module's steps in several datasets. Raises if it is so for only some."""
    doubted = [reader for reader in readers if may_hold_their_work(reader, rerun, evaluates)]
    if 0 < len(doubted) < len(readers):
        raise ConfigError(
            f"Expected observations of one kind, but those of {checks.subject_of(doubted[0].scan)} may have gone "
            f"through {rerun.subject} already, and those of another dataset have not. Replay them apart."
        )
    return bool(doubted)


def may_hold_their_work(reader: StretchReader, rerun: Rerun, evaluates: bool) -> bool:
    """Whether `obs` may have gone through the connectors though no footer says so. Then this warns, or raises."""
    footers, subject = [source.footer for source in reader.scan.sources], checks.subject_of(reader.scan)
    if any(footer.origin.batches_are_draws and "observation_filter" not in footer.transforms for footer in footers):
        remedy = "record the env runners instead of the learner"
    elif any(map(_lists_no_connectors, footers)) and _rewrite_unnamed(reader, rerun):
        remedy = "record it again, or derive the connector from RLlib's ObservationPreprocessor"
    else:
        return False
    doubt = f"{subject} does not say whether its observations went through {rerun.subject} already"
    if evaluates and (rerun.fitted.states or probing.stateful_places(rerun)):
        raise ConfigError(f"Expected the env's own observations to take statistics of, but {doubt}. So {remedy}.")
    warnings.warn(
        f"The connectors are not run on the dataset, because {doubt}. If it was recorded without them, and no learner "
        f"connector does their work, training does not see what evaluation sees: {remedy}.",
        RLRecordWarning,
        stacklevel=2,
    )
    return True


def _lists_no_connectors(footer: Footer) -> bool:
    is_runners = footer.run.get("api_stack") == "new" and footer.origin.episodes_stay_with_writer
    return is_runners and "connectors" not in footer.transforms


def _rewrite_unnamed(reader: StretchReader, rerun: Rerun) -> bool:
    """Whether the connectors change an episode's observations in a way that the first release did not notice."""
    if any(base.__name__.endswith(_ALWAYS_NAMED) for c in rerun.unconnected for base in type(c).__mro__):
        return False
    for stretch in reader.examples(2, probing.TRIAL_STEPS):
        try:
            (seen,) = replace(rerun)([stretch])
        except ConfigError:
            return False  # They need other agents, or cannot be run at all, which is reported later.
        # A footer had room for observations in the env's shapes, and for those flattened.
        left, given = (_vectors(value, stretch.rows) for value in (seen.left, stretch.columns["obs"]))
        flat = flatten(stretch.columns["obs"], rerun.spaces_of(stretch.agent).observation_space, NEW_STACK_OBSERVATIONS)
        alike = [form for form in (given, flat) if form.shape == left.shape]
        if alike and not any(probing.are_equal(left, form, 1e-6) for form in alike):
            return True
    return False


def _vectors(value: Any, rows: int) -> Array:
    return np.concatenate([np.reshape(leaf[:rows], (rows, -1)) for leaf in tree.flatten(value)], axis=1)
