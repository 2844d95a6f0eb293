"""Whether evaluation will give a policy's model what a dataset can give it in training."""

import math
import warnings
from typing import Any

import numpy as np

from rlrecord import ray_compat
from rlrecord.dataset.scan import Scan
from rlrecord.dataset.trajectories.index import index_trajectories
from rlrecord.errors import ConfigError, RLRecordWarning
from rlrecord.replaying.checks import check_one_step, listed, subject_of
from rlrecord.replaying.source import SOURCE_ATTRIBUTE
from rlrecord.rllib.replaying.old_stack.filters import SHARES_FILTERS
from rlrecord.rllib.replaying.old_stack.masking import plan_masking
from rlrecord.rllib.replaying.old_stack.views import history_views, reward_clipping

#: The settings that decide how an observation reaches a model, and how its action reaches the env.
_MODEL_SETTINGS = ("observation_filter", "preprocessor_pref", "normalize_actions", *ray_compat.FLATTENING_SETTINGS)
_OWN_PACKAGES = ("ray.rllib.connectors.", "rlrecord.")


def is_as_stored(config: Any) -> bool:
    """Whether the config's input `is_as_stored`, as a `ReplaySource` defines that."""
    return bool(getattr(getattr(config.input_, SOURCE_ATTRIBUTE, None), "is_as_stored", False))


def plays_env(config: Any) -> bool:
    """Whether a training worker's algorithm has evaluation workers that act in an env, and must be matched."""
    if is_as_stored(config) or not has_evaluation_workers(config):
        return False
    evaluation = config.get_evaluation_config_object()
    return evaluation.env is not None and evaluation.input_ == "sampler"


def has_evaluation_workers(config: Any) -> bool:
    return not config.in_evaluation and bool(config.evaluation_interval or config.evaluation_num_env_runners)


def check_filter_is_shared(worker: Any) -> None:
    """Raise if the statistics that this worker takes from a dataset would not be the ones that apply everywhere."""
    if isinstance(worker.config.input_, dict):
        raise ConfigError(
            "Expected one input with observation_filter, found a mix, whose other inputs RLlib would not filter. Give "
            "rlrecord.replay(config, paths) a list or a rlrecord.mix of datasets, or leave the filter out."
        )
    if has_evaluation_workers(worker.config) and not hasattr(worker.callbacks, SHARES_FILTERS):
        raise ConfigError(
            "Expected evaluation to filter observations as training does, but nothing gives it the dataset's "
            "statistics for observation_filter. Call rlrecord.replay(config, path) last, or leave the filter out."
        )


def check_model_inputs(scan: Scan, config: Any, policy: Any) -> None:
    """Raise if evaluation would give the model other inputs than training, and warn of what else it cannot know."""
    seen = {view.data_col for view in history_views(policy).values()}
    evaluates = plays_env(config)
    if evaluates:
        _check_settings(config, (*_MODEL_SETTINGS, "clip_rewards") if "rewards" in seen else _MODEL_SETTINGS)
        plan_masking(scan, config, policy)
    faults = [_foreign_connectors(policy), _lost_state(policy), _late_views(policy)]
    faults += [_lost_rewards(scan, policy)] if "rewards" in seen else []
    for fault in filter(None, faults):
        if evaluates:
            raise ConfigError(fault)
        warnings.warn(fault, RLRecordWarning, stacklevel=2)
    if "rewards" in seen:
        check_one_step(scan, "a model that sees earlier rewards")
    caveats = [_lost_frames(scan, policy), _lost_history(scan) if seen else None]
    for caveat in filter(None, caveats):
        warnings.warn(caveat, RLRecordWarning, stacklevel=2)


def _check_settings(config: Any, names: tuple[str, ...]) -> None:
    evaluation = config.get_evaluation_config_object()
    for name in names:
        # As text, because True and 1.0 clip rewards differently.
        if repr(config[name] or None) != repr(evaluation[name] or None):
            raise ConfigError(
                f"Expected evaluation to run the model as training does, with {name}={config[name]!r}; found "
                f"{evaluation[name]!r} in evaluation_config. Leave it out there."
            )


def _foreign_connectors(policy: Any) -> str | None:
    classes = map(type, getattr(policy.agent_connectors, "connectors", ()))
    if names := [cls.__name__ for cls in classes if not cls.__module__.startswith(_OWN_PACKAGES)]:
        return (
            f"Expected only RLlib's own agent connectors, found {listed(names)}, which the policy acts through but "
            "recorded steps do not pass. Do that work in the model, or in an env wrapper that is also recorded."
        )
    return None


def _lost_state(policy: Any) -> str | None:
    if policy.is_recurrent() and policy.framework != "torch":
        return (
            f"Expected a torch model, whose state can be carried from one sequence to the next; found "
            f"{policy.framework!r}, whose sequences each start from the initial state. Use config.framework('torch')."
        )
    return None


def _late_views(policy: Any) -> str | None:
    """A message if RLlib's sampler will give the model earlier actions or rewards a step too late.

    It does so for views of these two names, unless its buffers hold just one step.
    """
    views = history_views(policy)
    looks_further = any(min(view.shift_arr) < (0 if view.data_col == "obs" else -1) for view in views.values())
    if looks_further and (late := [key for key in ("prev_actions", "prev_rewards") if key in views]):
        return (
            f"Expected the model to act on the {listed(late)} that it is trained on, but RLlib gives those a step too "
            "late to a model that also has earlier frames or looks further back. Give the views other names, or leave "
            "attention_use_n_prev_actions and attention_use_n_prev_rewards at 0."
        )
    return None


def _lost_rewards(scan: Scan, policy: Any) -> str | None:
    """A message if the rewards were recorded with less of their size than the model sees in an env."""
    limit = reward_clipping(policy)
    for recorded in (source.footer.transforms.get("clipped_rewards") for source in scan.sources):
        if recorded and limit is not True and (recorded is True or recorded < (limit or math.inf)):
            return (
                f"Expected the rewards that the model sees in an env, with clip_rewards={limit!r}, but "
                f"{subject_of(scan)} was recorded with clip_rewards={recorded!r}. Give the config that setting too."
            )
    return None


def _lost_frames(scan: Scan, policy: Any) -> str | None:
    recorded = max((int(source.footer.transforms.get("frame_stack") or 1) for source in scan.sources), default=1)
    shifts = [view.shift_arr for view in history_views(policy).values() if view.data_col == "obs"]
    frames = len(np.unique(np.concatenate([[0], *shifts])))
    if recorded <= frames or policy.is_recurrent():
        return None
    return (
        f"The policy that {subject_of(scan)} was recorded with saw {recorded} stacked frames, but this model sees "
        f"{frames}, and may be unable to tell why it acted as it did. Use model={{'use_lstm': True}}, or a model "
        f"with a ViewRequirement('obs', shift='{1 - recorded}:0')."
    )


def _lost_history(scan: Scan) -> str | None:
    index = index_trajectories(scan)
    fragments, stretches = index.fragments, index.stretches
    first_t = fragments.t[stretches.last] + fragments.rows[stretches.last] - stretches.rows
    if late := int(((first_t > 0) | fragments.began_earlier[stretches.last]).sum()):
        return (
            f"The model sees earlier steps, but {late} of the {len(first_t)} stretches of {subject_of(scan)} begin "
            "in the middle of an episode, where it is trained as if the episode began there. "
            "rlrecord.open(path).filter(complete=True) leaves them out."
        )
    return None
