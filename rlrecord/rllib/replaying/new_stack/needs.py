"""What each offline algorithm of the new API stack needs from a dataset."""

from typing import Any, NamedTuple

from gymnasium import spaces

from rlrecord import ray_compat
from rlrecord.dataset.scan import Scan
from rlrecord.errors import ConfigError
from rlrecord.replaying.steps import ModuleNeeds
from rlrecord.spaces.forms import ValueForm

_STEP = ("obs", "actions")
_TRANSITION = (*_STEP, "rewards", "terminateds", "new_obs")
RLLIB_ALGORITHMS = "ray.rllib.algorithms."


class TrainedModule(NamedTuple):
    """A module to train, with its steps and its config, after they were checked against each other."""

    scan: Scan
    config: Any
    needs: ModuleNeeds
    stored: ValueForm


def module_needs(config: Any, *, skips_connectors: bool = False) -> ModuleNeeds:
    """What a module needs, judged by that module's config.

    Args:
        skips_connectors: Whether the user's learner connectors have nothing left to do.
    """
    families = _families(config)
    values_actions = bool(families & {"cql", "iql"})
    returns = "marwil" in families and not values_actions and config.beta != 0
    # Only returns without TD(lambda) can be computed before training.
    has_connectors = ray_compat.users_learner_connector(config) is not None and not skips_connectors
    episodes = has_connectors or (returns and config.lambda_ != 1)
    read = _TRANSITION if values_actions else _STEP
    # A learner or an algorithm of the user's may want more than its base class.
    is_custom = not families or ray_compat.users_learner_class(config) is not None
    return ModuleNeeds(
        algorithm=getattr(config.algo_class, "__name__", "the algorithm"),
        required=(*_STEP, "rewards", "terminateds") if returns else read,
        read=read,
        optional=(*_TRANSITION, "truncateds", *(["t"] if episodes else [])) if is_custom or episodes else (),
        returns=returns,
        values_actions=values_actions,
        episodes=episodes,
    )


def check_offline(config: Any) -> None:
    if (families := _families(config)) and not families & {"marwil", "cql"}:
        raise ConfigError(
            f"Expected an offline algorithm (BC, MARWIL, CQL or IQL), found {type(config).__name__}, which on the "
            "new API stack learns only from an env. Choose one of those, or use the old API stack."
        )


def check_trainable(config: Any, needs: ModuleNeeds, action_space: Any) -> None:
    """Refuse what RLlib's CQL and IQL would pass over in silence, or fail on only in the first update."""
    if not needs.values_actions or ray_compat.users_learner_class(config) is not None:
        return
    if getattr(config, "n_step", 1) != 1:
        raise ConfigError(
            f"Expected n_step=1, since {needs.algorithm}'s loss on the new API stack discounts by one step, found "
            f"n_step={config.n_step}. Leave n_step out of the config."
        )
    if not isinstance(action_space, spaces.Box):
        raise ConfigError(
            f"Expected Box actions, which {needs.algorithm} needs, found {action_space}. Train BC or MARWIL instead."
        )


def _families(config: Any) -> set[str]:
    """The packages of RLlib's algorithms that the config derives from. Older versions of Ray have no IQL to import."""
    modules = [cls.__module__ for cls in type(config).__mro__ if cls.__module__.startswith(RLLIB_ALGORITHMS)]
    return {module.removeprefix(RLLIB_ALGORITHMS).split(".")[0] for module in modules} - {"algorithm_config"}
