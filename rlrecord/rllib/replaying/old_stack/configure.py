"""`replay` on the old API stack: a `ParquetReader` as the input, and the settings that go with it."""

import copy
from typing import Any

from ray.rllib.policy.policy import PolicySpec

from rlrecord.dataset.scan import Scan
from rlrecord.replaying.checks import dataset_spaces, match_policies, require_spaces
from rlrecord.replaying.source import ReplaySource
from rlrecord.rllib.replaying.old_stack.marwil_faults import allow_several_policies
from rlrecord.rllib.replaying.old_stack.reader import input_of


def replay_old_stack(config: Any, source: ReplaySource) -> None:
    """Each worker's reader checks the dataset against its policies when the algorithm is built."""
    config.offline_data(input_=input_of(source, *getattr(config.input_, "choices", ())))
    if config.env is None:
        _take_spaces(config, source)
    else:
        _evaluate_in_env(config)
    allow_several_policies(config)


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
