"""Real PPO rollouts, as RLlib's old API stack hands them to an output writer.

Sampling them takes a few minutes, so they are kept in build/workloads.
"""

import copy
import pickle
from typing import Any, NamedTuple

from tools.local_ray import REPOSITORY, local_ray

CACHE = REPOSITORY / "build" / "workloads"
LEARNER_ROWS = 65_536


class Workload(NamedTuple):
    env: str
    envs: int
    batch_steps: int
    batches: int


ROLLOUTS = {
    "CartPole": Workload("CartPole-v1", 4, 200, 660),
    "HalfCheetah": Workload("HalfCheetah-v5", 8, 1000, 66),
    "8 agents": Workload("MultiAgentCartPole", 2, 200, 100),
    "Pong": Workload("Pong", 1, 200, 40),
}
LEARNER_SIZED = "CartPole, 65,536 rows"
NAMES = [*ROLLOUTS, LEARNER_SIZED]


def load(name: str) -> list[Any]:
    """The workload's `MultiAgentBatch`es. No two hold the same steps."""
    if name == LEARNER_SIZED:
        from ray.rllib.policy.sample_batch import MultiAgentBatch, concat_samples

        steps = concat_samples([batch["default_policy"] for batch in load("CartPole")])
        starts = range(0, len(steps) - LEARNER_ROWS + 1, LEARNER_ROWS)
        return [MultiAgentBatch({"default_policy": steps[i : i + LEARNER_ROWS].copy()}, LEARNER_ROWS) for i in starts]
    return pickle.loads((CACHE / f"{name}.pickle").read_bytes())


def prepare(names: list[str]) -> None:
    needed = dict.fromkeys("CartPole" if name == LEARNER_SIZED else name for name in names)
    missing = [name for name in needed if not (CACHE / f"{name}.pickle").exists()]
    if missing:
        CACHE.mkdir(parents=True, exist_ok=True)
        with local_ray():
            for name in missing:
                (CACHE / f"{name}.pickle").write_bytes(pickle.dumps(_sample(ROLLOUTS[name])))


def _pong(_: Any) -> Any:
    import ale_py
    import gymnasium as gym

    gym.register_envs(ale_py)
    return gym.make("ALE/Pong-v5", frameskip=1)


def _sample(workload: Workload) -> list[Any]:
    from ray.rllib.algorithms.ppo import PPOConfig
    from ray.rllib.env.wrappers.atari_wrappers import wrap_deepmind
    from ray.rllib.examples.envs.classes.multi_agent import MultiAgentCartPole
    from ray.rllib.offline import OutputWriter
    from ray.tune import register_env

    written = []

    class Keeper(OutputWriter):
        def write(self, batch: Any) -> None:
            written.append(copy.deepcopy(batch))

    register_env("Pong", lambda config: wrap_deepmind(_pong(config)))
    register_env("MultiAgentCartPole", lambda _: MultiAgentCartPole({"num_agents": 8}))
    config = (
        PPOConfig()
        .api_stack(enable_rl_module_and_learner=False, enable_env_runner_and_connector_v2=False)
        .environment(workload.env, is_atari=False)
        .env_runners(
            num_env_runners=0,
            num_envs_per_env_runner=workload.envs,
            rollout_fragment_length=workload.batch_steps // workload.envs,
        )
        .training(train_batch_size=workload.batch_steps)
        .offline_data(output=lambda _: Keeper(), output_write_episodes=False)
        .debugging(seed=0)
    )
    if workload.env == "MultiAgentCartPole":
        config.multi_agent(
            policies={"even", "odd"}, policy_mapping_fn=lambda agent, *_, **__: ("even", "odd")[agent % 2]
        )
    algorithm = config.build_algo()
    while len(written) < workload.batches:
        algorithm.env_runner.sample()
    algorithm.stop()
    return written
