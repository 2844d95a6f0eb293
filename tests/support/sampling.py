"""Recording a lone env runner, which is far quicker to make than an algorithm."""

import pytest
import ray
from packaging.version import Version
from ray.rllib.algorithms.ppo.ppo_torch_policy import PPOTorchPolicy
from ray.rllib.env.multi_agent_env_runner import MultiAgentEnvRunner
from ray.rllib.env.single_agent_env_runner import SingleAgentEnvRunner
from ray.rllib.evaluation.rollout_worker import RolloutWorker

import rlrecord
from tests.support.footers import footer_of, validate_footers
from tests.support.logging_envs import Crowd


def shared(config):
    return config.multi_agent(policies={"shared"}, policy_mapping_fn=lambda *_, **__: "shared")


def recorded(config, path, samples=3, prepare=lambda runner: None, **options):
    """The dataset of a few samples of a runner, which `prepare` gets first."""
    if config.env is Crowd and config.enable_env_runner_and_connector_v2 and Version(ray.__version__) < Version("2.45"):
        pytest.skip("This Ray's own runner fails when it cuts such an episode.")
    config = rlrecord.record(config, path, **options)
    if not config.enable_env_runner_and_connector_v2:
        runner = RolloutWorker(env_creator=config.env, default_policy_class=PPOTorchPolicy, config=config)
    else:
        runner = (MultiAgentEnvRunner if config.is_multi_agent else SingleAgentEnvRunner)(config=config)
    try:
        prepare(runner)
        for _ in range(samples):
            runner.sample()
    finally:
        runner.stop()
    validate_footers(path)
    return rlrecord.open(path)


def policies(path):
    """What each file says of its policy."""
    return [footer_of(file)["policy"] for file in sorted(path.rglob("*.parquet"))]
