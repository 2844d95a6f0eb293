"""What a policy of the old API stack needs from a dataset: which columns, and whether in order."""

from typing import Any, NamedTuple

from rlrecord.dataset.scan import Scan
from rlrecord.errors import ConfigError
from rlrecord.format.layout import ACTIONS_FOR_ENV
from rlrecord.replaying.checks import has_env_actions, steps_without, subject_of
from rlrecord.rllib.replaying.old_stack.views import history_views

#: What a loss such as PPO's takes from the policy that acted.
_ACTING_COLUMNS = ("action_logp", "action_dist_inputs", "vf_preds")


class PolicyNeeds(NamedTuple):
    """What a feed must give one policy. No other columns than these are decoded.

    Attributes:
        required: For each column, who needs it.
        optional: Columns to deliver if every step has them, or if there is a plain default.
        order_needed_by: Who needs each trajectory whole, if anyone does.
        prefers_order: Whether to give trajectories all the same, unless the user asks for steps.
        postprocess: Whether each trajectory goes through the policy's `postprocess_trajectory`.
        sums_rewards: Who adds up rewards over steps, if anyone does.
        complete_only: Whether trajectories without their first or last step are left out.
        clips_actions: Whether Box actions are clipped to their bounds.
        actions: The column that the policy is given as its actions.
        is_offline: Whether its algorithm is one that learns only from datasets: BC, MARWIL or CQL.
    """

    required: dict[str, str]
    optional: tuple[str, ...]
    order_needed_by: str = ""
    prefers_order: bool = False
    postprocess: bool = False
    sums_rewards: str = ""
    complete_only: bool = False
    clips_actions: bool = False
    actions: str = "actions"
    is_offline: bool = False


def policy_needs(policy: Any, scan: Scan) -> PolicyNeeds:
    config, views = policy.config, policy.view_requirements
    # A policy's config is a plain dict, which does not name its algorithm.
    is_marwil, is_cql = "bc_logstd_coeff" in config, "min_q_weight" in config
    name = "CQL" if is_cql else ("MARWIL" if config["beta"] else "BC") if is_marwil else type(policy).__name__
    n_step = config.get("n_step") or 1
    estimators = "off-policy estimation" if config["off_policy_estimation_methods"] else ""
    postprocess = bool(config["postprocess_inputs"]) or n_step != 1
    history = history_views(policy)

    required = dict.fromkeys(("obs", "actions"), name)
    optional: list[str] = []
    if name != "BC" or postprocess:
        required |= dict.fromkeys(("rewards", "terminateds"), name)
        optional += ["new_obs", "truncateds"]
    if "n_step" in config:
        required["new_obs"] = name
        optional += ["weights"]
    if estimators:
        density = "action_prob" if not steps_without(scan, "action_prob") else "action_logp"
        required = dict.fromkeys(("rewards", "new_obs", "terminateds", density), estimators) | required
        optional += ["eps_id", "truncateds", "action_logp", "action_prob"]
    required |= {view.data_col: "the model" for view in history.values() if not view.data_col.startswith("state_out")}

    # Mixed inputs are concatenated, so there every reader must give the columns that a sampler gives.
    takes_bare_steps = (is_marwil or is_cql) and not isinstance(config["input"], dict)
    if not takes_bare_steps:
        optional += [key for key, view in views.items() if view.used_for_training or postprocess]
    if not (is_marwil or is_cql) and config["output"] is None:  # With an output, RLlib keeps unused views too.
        computed = () if postprocess else ("advantages", "value_targets")
        used = [key for key in (*_ACTING_COLUMNS, *computed) if key in views]
        required |= {key: name for key in used if views[key].used_for_training or postprocess}
    optional += [key for key, view in views.items() if view.used_for_compute_actions and view.data_col is None]

    # No policy of this stack has the module that turned `actions` into those for the env, so it must learn the latter.
    actions = ACTIONS_FOR_ENV if has_env_actions(scan) else "actions"
    if actions == ACTIONS_FOR_ENV:
        if densities := [key for key in required if key.startswith("action_")]:
            raise ConfigError(
                f"Expected the {densities[0]!r} of the actions that the env got, which {required[densities[0]]} needs, "
                f"but in {subject_of(scan)} a module gave the env {ACTIONS_FOR_ENV!r} instead. Train BC, MARWIL or "
                "CQL on it, without off-policy estimators."
            )
        required[ACTIONS_FOR_ENV] = required.pop("actions")

    n_step_user = f"{name} with n_step={n_step}" if n_step != 1 else ""
    sums_rewards = n_step_user or estimators or ("MARWIL" if name == "MARWIL" else "")
    splits_episodes = bool(estimators and config["ope_split_batch_by_episode"])
    order_needed_by = (
        (estimators if splits_episodes else "")
        or (n_step_user or "postprocess_inputs" if postprocess else "")
        or ("the model" if history else "")
    )
    return PolicyNeeds(
        required,
        tuple(key for key in dict.fromkeys(optional) if key not in history),
        order_needed_by,
        prefers_order=not takes_bare_steps,
        postprocess=postprocess,
        sums_rewards=sums_rewards,
        complete_only=splits_episodes and config["in_evaluation"],
        # A Q-function must value the action that the env got, and RLlib clips a normalised one on its way there.
        clips_actions=bool(config["clip_actions"] or ("n_step" in config and config["normalize_actions"])),
        actions=actions,
        is_offline=is_marwil or is_cql,
    )
