"""BC on RLlib's new API stack: through `replay`, against RLlib's own Parquet input on the same folder.

Both get the same config, with RLlib's default network and batch size, each in a process and on a Ray
cluster of its own.
"""

import logging
import tempfile
import time
from typing import Any

from benchmarks.measure import in_new_process, print_table, seconds
from tests.support.local_ray import keep_ray_local, local_ray

STEPS = 40_000
BATCH = 2_000
#: RLlib's own input has mapped all the steps, and keeps them, after the first of these epochs.
WARM_UP_EPOCHS = 1
MEASURED_S = 6


def record(folder: str) -> None:
    from ray.rllib.algorithms.ppo import PPOConfig

    import rlrecord

    config = PPOConfig().environment("CartPole-v1").env_runners(num_env_runners=0, num_envs_per_env_runner=50)
    config.training(train_batch_size_per_learner=STEPS // 4, minibatch_size=2_000, num_epochs=1)
    with local_ray():
        algorithm = rlrecord.record(config.debugging(seed=0), folder).build_algo()
        for _ in range(4):
            algorithm.train()
        algorithm.stop()


def train(folder: str, through_replay: bool) -> tuple[float, float, float]:
    """Seconds to build, seconds for the first iteration, and steps a second from then on."""
    import gymnasium
    import torch
    from ray.rllib.algorithms.bc import BCConfig

    from rlrecord import replay

    logging.disable(logging.WARNING)
    # Torch imports much when it makes its first optimizer, whatever the input.
    torch.optim.Adam([torch.zeros(1, requires_grad=True)])
    env = gymnasium.make("CartPole-v1")
    config = BCConfig().environment(observation_space=env.observation_space, action_space=env.action_space)
    config.training(train_batch_size_per_learner=BATCH).offline_data(input_=folder, dataset_num_iters_per_learner=1)
    with local_ray():
        start = time.perf_counter()
        algorithm = (replay(config) if through_replay else config).build_algo()
        build_s, first_s = time.perf_counter() - start, seconds(algorithm.train)
        for _ in range(WARM_UP_EPOCHS * STEPS // BATCH):
            result = algorithm.train()
        before, start = _trained(result), time.perf_counter()
        while time.perf_counter() - start < MEASURED_S:
            result = algorithm.train()
        rate = (_trained(result) - before) / (time.perf_counter() - start)
        algorithm.stop()
    return build_s, first_s, rate


def _trained(result: dict[str, Any]) -> int:
    return int(result["learners"]["default_policy"]["num_module_steps_trained_lifetime"])


def main() -> None:
    keep_ray_local()
    with tempfile.TemporaryDirectory() as folder:
        in_new_process(record, folder)
        theirs, ours = (in_new_process(train, folder, through_replay) for through_replay in (False, True))
    first, total = ((sum(theirs[start:2]), sum(ours[start:2])) for start in (1, 0))
    print_table(
        f"BC on {STEPS:,} CartPole steps, in batches of {BATCH:,}, with a local learner",
        ["", "RLlib's Parquet input", "replay", "Ratio", "Target"],
        [
            ["Steps a second", f"{theirs[2]:,.0f}", f"{ours[2]:,.0f}", f"{ours[2] / theirs[2]:.1f}x", "2x"],
            ["First iteration", f"{first[0]:.2f} s", f"{first[1]:.2f} s", f"{first[0] / first[1]:.0f}x", "5x"],
            ["The same with building", f"{total[0]:.2f} s", f"{total[1]:.2f} s", f"{total[0] / total[1]:.0f}x", "5x"],
        ],
    )


if __name__ == "__main__":
    main()
