"""Turns recorded steps into what a policy's agent connectors would have made of them, or says why it cannot."""

import warnings
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from copy import deepcopy
from typing import Any

import numpy as np
from gymnasium import spaces
from ray.rllib.env.multi_agent_env import MultiAgentEnv
from ray.rllib.models.preprocessors import get_preprocessor

from rlrecord import ray_compat
from rlrecord.dataset.sampling.sampler import Sampler
from rlrecord.dataset.scan import Scan
from rlrecord.errors import ConfigError, RLRecordWarning
from rlrecord.format.batch import Id
from rlrecord.replaying import checks
from rlrecord.replaying.source import AS_STORED
from rlrecord.replaying.steps import row_count, rows_at
from rlrecord.rllib.replaying.old_stack import evaluation
from rlrecord.rllib.replaying.old_stack.filters import DatasetFilter, filter_of
from rlrecord.rllib.replaying.old_stack.needs import PolicyNeeds
from rlrecord.spaces.flattening import NEW_STACK_OBSERVATIONS, OLD_STACK_ACTIONS, OLD_STACK_OBSERVATIONS, Flattening
from rlrecord.spaces.forms import OBSERVATION_KEYS, Converter, ValueForm
from rlrecord.spaces.precision import is_taken_for_atari
from rlrecord.spaces.structure import LeafPath, leaves
from rlrecord.spaces.units import clip_normalized_to_bounds, clip_to_bounds

#: How many observations are held as float64 at a time while their statistics are taken. They may be images.
_STATISTICS_BATCH = 256


class ModelInputs:
    """Converts one policy's columns, in the order of RLlib's connectors: it preprocesses, and then it filters.

    Attributes:
        stored: How the scan holds its values.
        needs_filter: Whether the policy has a filter that these observations have yet to go through.
        filter: That filter, once the caller has set it. All the datasets of a policy share one.
    """

    def __init__(self, scan: Scan, worker: Any, policy_id: Id, needs: PolicyNeeds, memory_budget: int) -> None:
        policy = worker.policy_map[policy_id]
        self._scan, self._actions, self._memory_budget = scan, needs.actions, memory_budget
        config, seen = policy.config, policy.observation_space
        original = getattr(seen, "original_space", seen)
        # Only RLlib's own preprocessor can flatten a space such as Repeated, so those must come flattened.
        has_shape = all(leaf.shape is not None for _, leaf in leaves(original))
        preprocesses = bool(policy.agent_connectors and policy.agent_connectors["ObsPreprocessorConnector"])
        evaluates, is_as_stored = evaluation.plays_env(worker.config), evaluation.is_as_stored(worker.config)
        self.stored = stored = checks.stored_form(
            scan,
            original if has_shape else seen,
            policy.action_space,
            evaluates=evaluates,
            actions=needs.actions,
            preprocesses=preprocesses,
            refuses_mix=not is_as_stored,
        )
        # Observations that were rewritten for good are not rewritten again.
        is_raw = stored.observation_filter is None
        self._preprocessor = flat = None
        if preprocesses and is_taken_for_atari(original) and is_raw and not _is_from_json_writer(scan):
            self._preprocessor = get_preprocessor(original)(original, config["model"])
        elif isinstance(seen, spaces.Box) and not _is_box_of(stored.observation_space, seen.shape):
            flat = flattening_of_env(stored, worker)
        clip = clip_normalized_to_bounds if config["normalize_actions"] else clip_to_bounds
        self._converter = Converter.for_config(
            config,
            stored,
            clip if needs.clips_actions else None,
            flat_observations=flat,
            flat_actions=OLD_STACK_ACTIONS if ray_compat.flattens_actions(config) else None,
        )
        if filter_of(policy) is not None and is_as_stored:
            warnings.warn(AS_STORED, RLRecordWarning, stacklevel=2)
        is_unfiltered = "MeanStd" not in str(stored.observation_filter)
        self.needs_filter = filter_of(policy) is not None and is_unfiltered and not is_as_stored
        self.filter: DatasetFilter | None = None

    def __call__(self, columns: dict[str, Any]) -> dict[str, Any]:
        others = {key: rows for key, rows in columns.items() if key != self._actions}
        columns = self._converter(others | {"actions": columns[self._actions]})
        for key in columns.keys() & OBSERVATION_KEYS:
            preprocessed = self._preprocessed(columns[key])
            columns[key] = preprocessed if self.filter is None else self.filter(preprocessed)
        return columns

    def _preprocessed(self, observations: Any) -> Any:
        if self._preprocessor is None:
            return observations
        space = self._converter.stored.observation_space
        rows = (in_order_of(space, rows_at(observations, row)) for row in range(row_count(observations)))
        return np.stack([self._preprocessor.transform(row) for row in rows]).astype(np.float32, copy=False)

    def all_observations(self) -> Iterator[Any]:
        """The scan's observations in batches, as the filter takes them."""
        # Statistics are the same in any order, so they are not worth a scratch file.
        for batch in Sampler(
            self._scan, _STATISTICS_BATCH, columns="obs", memory_budget=self._memory_budget, shuffle="stream"
        ):
            yield self._preprocessed(self._converter.observations(batch["obs"]))


def _is_box_of(space: Any, shape: tuple[int, ...]) -> bool:
    return isinstance(space, spaces.Box) and space.shape == shape


def _is_from_json_writer(scan: Scan) -> bool:
    """Whether the steps were converted from files that state no spaces, as those that hold a preprocessor's output."""
    footers = (source.footer for source in scan.sources)
    return all(footer.origin.units_may_be_unknown and "observation_space" not in footer.policy for footer in footers)


def in_order_of(space: Any, value: Any) -> Any:
    """The value with an `OrderedDict` for each Dict, since RLlib's preprocessor sorts the keys of any other."""
    if isinstance(space, spaces.Dict):
        return OrderedDict((key, in_order_of(inner, value[key])) for key, inner in space.spaces.items())
    return tuple(map(in_order_of, space.spaces, value)) if isinstance(space, spaces.Tuple) else value


def flattening_of_env(stored: ValueForm, worker: Any) -> Flattening:
    """How RLlib's preprocessor flattens this env's observations.

    It joins an `OrderedDict`'s values in their order, but a plain dict's by sorted keys. So where the space's keys are
    not sorted, only an observation of the env can tell.
    """
    space = stored.observation_space
    orders = {
        how: [path for path, _ in leaves(space, how.sorted_keys)]
        for how in (OLD_STACK_OBSERVATIONS, NEW_STACK_OBSERVATIONS)
    }
    is_sorted = orders[OLD_STACK_OBSERVATIONS] == orders[NEW_STACK_OBSERVATIONS]
    if is_sorted or stored.flat_observations == OLD_STACK_OBSERVATIONS or worker.config.env is None:
        return OLD_STACK_OBSERVATIONS
    found = [list(_paths_as_joined(observation)) for observation in _first_observations(worker)]
    found = [paths for paths in found if set(paths) == set(orders[OLD_STACK_OBSERVATIONS])]
    for how, order in orders.items():
        if all(paths == order for paths in found):
            return how
    raise ConfigError(
        f"Expected the env's observations to have their keys sorted or in the order of {space}, since RLlib's "
        f"preprocessor joins them as they come; found {found[0]}. Sort the keys of the space and of the observations."
    )


def _first_observations(worker: Any) -> list[Any]:
    """What a new env gives each agent at its reset. The worker's own env is left as it is."""
    env = worker.env_creator(deepcopy(worker.env_context))
    if not hasattr(env, "reset"):  # As an ExternalEnv, which cannot be asked.
        return []
    try:
        observations, _ = env.reset()
    finally:
        env.close()
    return list(observations.values()) if isinstance(getattr(env, "unwrapped", env), MultiAgentEnv) else [observations]


def _paths_as_joined(value: Any, path: LeafPath = ()) -> Iterator[LeafPath]:
    if isinstance(value, Mapping):
        for key in value if isinstance(value, OrderedDict) else sorted(value):
            yield from _paths_as_joined(value[key], (*path, key))
    elif isinstance(value, tuple):
        for index, inner in enumerate(value):
            yield from _paths_as_joined(inner, (*path, index))
    else:
        yield path
