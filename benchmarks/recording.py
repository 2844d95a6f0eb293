"""What recording adds to the time that PPO takes to sample, on both API stacks.

    python -m benchmarks.recording

Two algorithms with one seed, of which one records, take turns to sample the same steps. Each round gives a
ratio, and the median is shown, because the difference is smaller than the noise of any one round. The seal
on closing is spread over the rounds. The time is CPU time, so it includes the sealing thread's.
"""

import statistics
import tempfile
import time
from collections.abc import Callable
from typing import Any

from benchmarks.measure import print_table
from tools.local_ray import keep_ray_local, local_ray

TARGET = 0.03


def cpu_seconds(work: Callable[[], Any]) -> float:
    start = time.process_time()
    work()
    return time.process_time() - start


def config_of(stack: str, agents: int, envs: int, fragment: int) -> Any:
    from ray.rllib.algorithms.ppo import PPOConfig
    from ray.rllib.examples.envs.classes.multi_agent import MultiAgentCartPole

    config = PPOConfig().environment("CartPole-v1").debugging(seed=0, log_level="ERROR")
    config.api_stack(enable_rl_module_and_learner=stack == "new", enable_env_runner_and_connector_v2=stack == "new")
    config.env_runners(num_env_runners=0, num_envs_per_env_runner=envs, rollout_fragment_length=fragment)
    config.training(train_batch_size=envs * fragment, minibatch_size=100)
    if agents > 1:
        config.environment(MultiAgentCartPole, env_config={"num_agents": agents})
        config.multi_agent(policies={"p0", "p1"}, policy_mapping_fn=lambda agent, *_, **__: f"p{agent % 2}")
    return config


def measure(stack: str, agents: int, envs: int, fragment: int, rounds: int) -> list[str]:
    import rlrecord

    with tempfile.TemporaryDirectory() as folder:
        plain = config_of(stack, agents, envs, fragment).build_algo()
        recording = rlrecord.record(config_of(stack, agents, envs, fragment), folder).build_algo()
        times: dict[Any, list[float]] = {plain: [], recording: []}
        for number in range(rounds + 1):
            for algorithm in (plain, recording)[:: 1 if number % 2 else -1]:
                seed_actions(number)
                times[algorithm].append(cpu_seconds(algorithm.env_runner.sample))
                algorithm.env_runner.get_metrics()
        closing = cpu_seconds(recording.stop) - cpu_seconds(plain.stop)
        rows = len(rlrecord.open(folder))
    # The first round warms up.
    ratios = sorted(own / base for own, base in zip(times[recording][1:], times[plain][1:], strict=True))
    added = statistics.median(ratios) - 1 + max(closing, 0) / sum(times[plain])
    # A 95% confidence interval of a median spans this many ranks to each side.
    reach = round(0.98 * rounds**0.5)
    error = (ratios[rounds // 2 + reach] - ratios[rounds // 2 - reach]) / 2
    steps_per_second = envs * fragment / statistics.median(times[plain])
    return [f"{rows:,}", f"{steps_per_second:,.0f}", f"{added:+.1%} ± {error:.1%}"]


def seed_actions(seed: int) -> None:
    import torch

    torch.manual_seed(seed)


def main() -> None:
    keep_ray_local()
    cases = {
        "CartPole, 200 steps": (1, 1, 200, 250),
        "CartPole, 8 envs of 50 steps": (1, 8, 50, 250),
        "4-agent CartPole, 100 steps": (4, 1, 100, 150),
    }
    with local_ray():
        rows = [[stack, name, *measure(stack, *case)] for stack in ("new", "old") for name, case in cases.items()]
    print_table(
        f"What recording adds to PPO's sampling time (target: under {TARGET:.0%} on CartPole)",
        ["API stack", "Each sample", "Rows stored", "Env steps/s without", "Added"],
        rows,
    )


if __name__ == "__main__":
    main()
