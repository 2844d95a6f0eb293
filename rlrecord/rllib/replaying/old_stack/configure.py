"""`input_from`, and `replay` on the old API stack: a `ParquetReader` as the input, and the settings that go with it."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ray.rllib.algorithms.marwil import MARWILConfig
from ray.rllib.offline import IOContext

from rlrecord.dataset.sampling.sampler import Folder, Shuffle
from rlrecord.errors import DatasetNotFoundError
from rlrecord.replaying.policies import SpacePair, check_pools_are_used, first_known, require_spaces
from rlrecord.replaying.portions import all_steps_of, joined
from rlrecord.replaying.source import SOURCE_ATTRIBUTE, PolicyNames, Replayable, ReplaySource
from rlrecord.replaying.steps import Unit
from rlrecord.rllib import checkpointed
from rlrecord.rllib.callbacks_class import extend_callbacks
from rlrecord.rllib.ray_check import check_ray
from rlrecord.rllib.replaying.adopting import adopt_policies, configured_spaces
from rlrecord.rllib.replaying.old_stack.evaluation import has_evaluation_workers
from rlrecord.rllib.replaying.old_stack.filters import SHARES_FILTERS
from rlrecord.rllib.replaying.old_stack.marwil_faults import would_fail
from rlrecord.rllib.replaying.old_stack.masking import OBEYS_MASKS
from rlrecord.rllib.replaying.old_stack.reader import ParquetReader, checked_choices
from rlrecord.rllib.replaying.old_stack.validation import VALIDATES
from rlrecord.rllib.replaying.policy_specs import policy_spec


def replay_old_stack(config: Any, source: ReplaySource) -> None:
    """Make the config train from `source`. Each worker's reader checks that the two fit, when it is built."""
    config.offline_data(input_=_input_of(source, *getattr(config.input_, "choices", ())))
    _adopt_policies(config, source)
    check_pools_are_used(source.policies or {}, config.policies)
    if config.env is None:
        _take_spaces(config, source)
    else:
        _evaluate_in_env(config)
        # Only a built worker knows whether the env has action masks. A Q-learner's model gives no logits to mask.
        may_mask = isinstance(config, MARWILConfig) and has_evaluation_workers(config)
        if may_mask and not hasattr(config.callbacks_class, OBEYS_MASKS):
            extend_callbacks(config, checkpointed.masking_callbacks, **{OBEYS_MASKS: True})
    if would_fail(config, len(config.policies)):
        extend_callbacks(config, checkpointed.several_policy_callbacks)
    if _has_filter(config) and not hasattr(config.callbacks_class, SHARES_FILTERS):
        extend_callbacks(config, checkpointed.filter_sharing_callbacks, **{SHARES_FILTERS: True})
    if source.validation is not None and not hasattr(config.callbacks_class, VALIDATES):
        extend_callbacks(config, checkpointed.validating_callbacks, **{VALIDATES: True})


def input_from(
    path: Replayable,
    *,
    policies: PolicyNames | None = None,
    validation: Replayable | None = None,
    storage_options: Mapping[str, Any] | None = None,
    seed: int | None = None,
    memory_budget: int | None = None,
    shuffle: Shuffle | None = None,
    scratch_dir: Folder | None = None,
    unit: Unit | None = None,
    columns: Sequence[str] | None = None,
) -> Callable[[IOContext], ParquetReader]:
    """A dataset as a config's input. When the algorithm is built, it does what `replay` does, on either API stack.

    The arguments are `replay`'s, and for the old stack `ParquetReader`'s `unit` and `columns`. Nothing is read yet.

    Returns:
        A function for `config.offline_data(input_=...)`. The old stack also takes it in a mix of inputs, in
        `evaluation_config` and in `register_input`, where it only makes a `ParquetReader` of a worker's `IOContext`.

    Example:
        This recording states no spaces, so the config gives them.

        >>> from gymnasium.spaces import Box, Discrete
        >>> from ray.rllib.algorithms.bc import BCConfig
        >>> config = BCConfig().environment(observation_space=Box(0, 9, (2,)), action_space=Discrete(2))
        >>> config = config.training(train_batch_size_per_learner=4)
        >>> algorithm = config.offline_data(input_=rlrecord.input_from("runs/demo")).build_algo()
        >>> int(algorithm.train()["learners"]["default_policy"]["num_module_steps_trained"])
        4
        >>> algorithm.stop()
    """
    check_ray()
    source = ReplaySource.of(
        path,
        storage_options=storage_options,
        seed=seed,
        memory_budget=memory_budget,
        shuffle=shuffle,
        scratch_dir=scratch_dir,
        policies=policies,
        validation=validation,
    )
    return _input_of(source, *checked_choices(unit, columns))


def _input_of(
    source: ReplaySource, unit: Unit | None = None, columns: Sequence[str] = ()
) -> Callable[[IOContext], ParquetReader]:
    # A later `replay` takes these over. Checkpoints keep their names.
    attributes = {SOURCE_ATTRIBUTE: source, "choices": (unit, columns)}
    return checkpointed.bound(checkpointed.open_input, source, unit, columns, **attributes)


def _adopt_policies(config: Any, source: ReplaySource) -> None:
    # With an env or spaces, the dataset need not exist before the algorithm is built. Its reader reports any fault.
    with contextlib.nullcontext() if source.policies else contextlib.suppress(DatasetNotFoundError):
        portions = [] if config.is_multi_agent else source.portions()
        if any(portion.pools or len(portion.scan.policies) > 1 for portion in portions):
            adopt_policies(config, portions, *configured_spaces(config))


def _take_spaces(config: Any, source: ReplaySource) -> None:
    """Fill in the dataset's spaces where neither the config nor a policy's spec has them."""
    specs = {name: policy_spec(config, name) for name in config.policies}
    lacking = [name for name, spec in specs.items() if not SpacePair.of(spec).is_complete]
    if not lacking or SpacePair.of(config).is_complete:
        return
    portions, trained = source.portions(), config.policies_to_train
    if trained is not None and not callable(trained):  # A policy that is not trained need not be in the dataset.
        lacking = [name for name in lacking if name in trained or all_steps_of(portions, name).policies]
    fed = [name for name in lacking if trained is None or callable(trained) or name in trained]
    matched = [portion.match(fed) for portion in portions]
    for name in lacking:
        scan = joined([of_portion[name] for of_portion in matched]) if name in fed else all_steps_of(portions, name)
        holder = specs[name] if config.is_multi_agent else config
        configured = first_known(SpacePair.of(holder), SpacePair.of(config))
        for key, space in require_spaces(scan, configured)._asdict().items():
            if getattr(configured, key) is None:
                setattr(holder, key, space)
    if config.is_multi_agent:
        config.multi_agent(policies=specs)


def _has_filter(config: Any) -> bool:
    """Whether the config or one of its policies has an `observation_filter`."""
    settings = [config, *(policy_spec(config, name).config or {} for name in config.policies)]
    return any(of_one.get("observation_filter", "NoFilter") != "NoFilter" for of_one in settings)


def _evaluate_in_env(config: Any) -> None:
    """Make evaluation workers play in the env rather than inherit the input, unless estimators need the dataset."""
    overrides = config.evaluation_config or {}
    inherits_input = isinstance(overrides, dict) and not overrides.keys() & {"input", "input_"}
    if inherits_input and not config.off_policy_estimation_methods:
        config.evaluation_config = {**overrides, "input_": "sampler"}
