"""`input_from`, and `replay` on the old API stack: a `ParquetReader` as the input, and the settings that go with it."""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ray.rllib.offline import IOContext
from ray.rllib.policy.policy import PolicySpec

from rlrecord.dataset.dataset import Dataset
from rlrecord.dataset.scan import Scan
from rlrecord.replaying.checks import dataset_spaces, match_policies, require_spaces
from rlrecord.replaying.source import SOURCE_ATTRIBUTE, ReplaySource
from rlrecord.rllib import checkpointed
from rlrecord.rllib.replaying.old_stack.feeds import Unit
from rlrecord.rllib.replaying.old_stack.marwil_faults import would_fail
from rlrecord.rllib.replaying.old_stack.reader import ParquetReader, checked_choices
from rlrecord.storage.listing import Paths


def replay_old_stack(config: Any, source: ReplaySource) -> None:
    """Each worker's reader checks the dataset against its policies when the algorithm is built."""
    config.offline_data(input_=input_of(source, *getattr(config.input_, "choices", ())))
    if config.env is None:
        _take_spaces(config, source)
    else:
        _evaluate_in_env(config)
    if would_fail(config, len(config.policies)):
        config.callbacks_class = checkpointed.bound(checkpointed.several_policy_callbacks, config.callbacks_class)


def input_from(
    path: Paths | Dataset,
    *,
    storage_options: Mapping[str, Any] | None = None,
    seed: int | None = None,
    memory_budget: int | None = None,
    unit: Unit | None = None,
    columns: Sequence[str] | None = None,
) -> Callable[[IOContext], ParquetReader]:
    """What `config.offline_data(input_=...)` takes on the old API stack. The arguments are `ParquetReader`'s."""
    source = ReplaySource.of(path, storage_options=storage_options, seed=seed, memory_budget=memory_budget)
    return input_of(source, *checked_choices(unit, columns))


def input_of(
    source: ReplaySource, unit: Unit | None = None, columns: Sequence[str] = ()
) -> Callable[[IOContext], ParquetReader]:
    # A later `replay` takes these over. Checkpoints keep their names.
    attributes = {SOURCE_ATTRIBUTE: source, "choices": (unit, columns)}
    return checkpointed.bound(checkpointed.open_input, source, unit, columns, **attributes)


def _take_spaces(config: Any, source: ReplaySource) -> None:
    if config.observation_space is not None and config.action_space is not None:
        return
    given = config.policies if isinstance(config.policies, dict) else dict.fromkeys(config.policies, ())
    specs = {
        name: copy.copy(spec) if isinstance(spec, PolicySpec) else PolicySpec(*spec) for name, spec in given.items()
    }
    lacking = [name for name, spec in specs.items() if spec.observation_space is None or spec.action_space is None]
    if not lacking:
        return
    whole, trained = source.open(), config.policies_to_train
    if trained is not None and not callable(trained):  # A policy that is not trained need not be in the dataset.
        lacking = [name for name in lacking if name in trained or name in whole.policies]
    for name, scan in match_policies(whole, lacking).items():
        _fill_spaces(specs[name] if config.is_multi_agent else config, config, scan)
    if config.is_multi_agent:
        config.multi_agent(policies=specs)


def _fill_spaces(holder: Any, config: Any, scan: Scan) -> None:
    for index, key in enumerate(("observation_space", "action_space")):
        if getattr(holder, key) is None and getattr(config, key) is None:
            found = dataset_spaces(scan)[index]
            setattr(holder, key, require_spaces(scan)[index] if found is None else found)


def _evaluate_in_env(config: Any) -> None:
    """Evaluation workers would inherit the input, and so never play. Estimators do want the dataset."""
    overrides = config.evaluation_config or {}
    if isinstance(overrides, dict) and not config.off_policy_estimation_methods:
        config.evaluation_config = (
            overrides if overrides.keys() & {"input", "input_"} else {**overrides, "input_": "sampler"}
        )
