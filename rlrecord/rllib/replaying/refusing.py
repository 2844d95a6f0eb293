"""RLlib's own ways of judging a policy offline, which cannot read what `replay` reads."""

from typing import Any

from rlrecord.errors import ConfigError
from rlrecord.rllib.markers import evaluation_settings


def refuse_offline_evaluation(config: Any) -> None:
    """Raise for the settings that RLlib would crash on. The old API stack's estimators work, and are let through."""
    names = ["offline_evaluation_interval", "num_offline_eval_runners"]
    names += ["off_policy_estimation_methods"] if config.enable_env_runner_and_connector_v2 else []
    overrides = evaluation_settings(config)
    if found := [name for name in names if getattr(config, name, None) or overrides.get(name)]:
        raise ConfigError(
            f"Expected a config without {' and '.join(found)}, since RLlib's own offline evaluation cannot read from "
            "rlrecord.replay on this API stack. For a held-out loss in each result, give replay validation=held_out. "
            "For a policy's estimated return, call rlrecord.evaluate(algorithm, held_out)."
        )
