"""`input_from`, and `replay` on the old API stack: a `ParquetReader` as the input, and the settings that go with it."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ray.rllib.offline import IOContext

from rlrecord.dataset.dataset import Dataset
from rlrecord.replaying.policies import SpacePair, first_known, match_policies, require_spaces
from rlrecord.replaying.source import SOURCE_ATTRIBUTE, ReplaySource
from rlrecord.replaying.steps import Unit
from rlrecord.rllib import checkpointed
from rlrecord.rllib.replaying.old_stack.marwil_faults import would_fail
from rlrecord.rllib.replaying.old_stack.reader import ParquetReader, checked_choices
from rlrecord.rllib.replaying.policy_specs import policy_spec
from rlrecord.storage.listing import Paths


def replay_old_stack(config: Any, source: ReplaySource) -> None:
    """Make the config train from `source`. Each worker's reader checks that the two fit, when it is built."""
    config.offline_data(input_=_input_of(source, *getattr(config.input_, "choices", ())))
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
    """A dataset as the input of the old API stack. The arguments are `ParquetReader`'s. Nothing is read yet.

    Returns:
        A function for `config.offline_data(input_=...)`, which makes a `ParquetReader` of a worker's `IOContext`.

    Example:
        This recording states no spaces, so the config gives them.

        >>> from gymnasium.spaces import Box, Discrete
        >>> from ray.rllib.algorithms.bc import BCConfig
        >>> config = BCConfig().api_stack(enable_rl_module_and_learner=False, enable_env_runner_and_connector_v2=False)
        >>> config = config.environment(observation_space=Box(0, 9, (2,)), action_space=Discrete(2))
        >>> config = config.training(train_batch_size=5).offline_data(input_=rlrecord.input_from("runs/demo"))
        >>> algorithm = config.build_algo()
        >>> algorithm.train()["num_env_steps_trained"]
        5
        >>> algorithm.stop()
    """
    source = ReplaySource.of(path, storage_options=storage_options, seed=seed, memory_budget=memory_budget)
    return _input_of(source, *checked_choices(unit, columns))


def _input_of(
    source: ReplaySource, unit: Unit | None = None, columns: Sequence[str] = ()
) -> Callable[[IOContext], ParquetReader]:
    # A later `replay` takes these over. Checkpoints keep their names.
    attributes = {SOURCE_ATTRIBUTE: source, "choices": (unit, columns)}
    return checkpointed.bound(checkpointed.open_input, source, unit, columns, **attributes)


def _take_spaces(config: Any, source: ReplaySource) -> None:
    """Fill in the dataset's spaces where neither the config nor a policy's spec has them."""
    specs = {name: policy_spec(config, name) for name in config.policies}
    lacking = [name for name, spec in specs.items() if not SpacePair.of(spec).is_complete]
    if not lacking or SpacePair.of(config).is_complete:
        return
    whole, trained = source.open(), config.policies_to_train
    if trained is not None and not callable(trained):  # A policy that is not trained need not be in the dataset.
        lacking = [name for name in lacking if name in trained or name in whole.policies]
    for name, scan in match_policies(whole, lacking).items():
        holder = specs[name] if config.is_multi_agent else config
        configured = first_known(SpacePair.of(holder), SpacePair.of(config))
        for key, space in require_spaces(scan, configured)._asdict().items():
            if getattr(configured, key) is None:
                setattr(holder, key, space)
    if config.is_multi_agent:
        config.multi_agent(policies=specs)


def _evaluate_in_env(config: Any) -> None:
    """Make evaluation workers play in the env rather than inherit the input, unless estimators need the dataset."""
    overrides = config.evaluation_config or {}
    inherits_input = isinstance(overrides, dict) and not overrides.keys() & {"input", "input_"}
    if inherits_input and not config.off_policy_estimation_methods:
        config.evaluation_config = {**overrides, "input_": "sampler"}
