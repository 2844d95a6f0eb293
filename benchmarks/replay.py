"""BC on RLlib's new API stack: through `replay`, against RLlib's own Parquet input on the same folder.

Both get the same config, each in a process and on a Ray cluster of its own. The learner's own work is the same
for both, so the ratio is given for RLlib's default network and for a small one. The limit is `replay` with
its reading taken away: the learner gets one batch over and over.
"""

import functools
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
MEASURED_S = 4
NETWORKS = {"256 x 256, the default": [256, 256], "32 x 32": [32, 32]}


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


def train(folder: str, through_replay: bool) -> list[tuple[float, float, float]]:
    """For each network: seconds for the first iteration, steps a second from then on, and their limit."""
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
    figures = []
    with local_ray():
        for hiddens in NETWORKS.values():
            own = config.copy().rl_module(model_config={"fcnet_hiddens": hiddens})
            algorithm = (replay(own) if through_replay else own).build_algo()
            first_s = seconds(algorithm.train)
            for _ in range(WARM_UP_EPOCHS * STEPS // BATCH):
                algorithm.train()
            rate = limit = _steps_per_second(algorithm)
            if through_replay:
                feed = algorithm.learner_group._learner._rlrecord_feed
                feed.columns = functools.cache(feed.columns)
                limit = _steps_per_second(algorithm)
            algorithm.stop()
            figures.append((first_s, rate, limit))
    return figures


def _steps_per_second(algorithm: Any) -> float:
    result = algorithm.train()
    before, start = _trained(result), time.perf_counter()
    while time.perf_counter() - start < MEASURED_S:
        result = algorithm.train()
    return (_trained(result) - before) / (time.perf_counter() - start)


def _trained(result: dict[str, Any]) -> int:
    return int(result["learners"]["default_policy"]["num_module_steps_trained_lifetime"])


def main() -> None:
    keep_ray_local()
    with tempfile.TemporaryDirectory() as folder:
        in_new_process(record, folder)
        theirs, ours = (in_new_process(train, folder, through_replay) for through_replay in (False, True))
    rows = [
        [name, f"{rate / stock:.1f}x", f"{limit / stock:.1f}x", f"{stock_first_s / first_s:.0f}x"]
        for name, (stock_first_s, stock, _), (first_s, rate, limit) in zip(NETWORKS, theirs, ours, strict=True)
    ]
    print_table(
        f"BC through replay against RLlib's Parquet input: {STEPS:,} CartPole steps, batches of {BATCH:,}",
        ["Network", "Steps a second", "The same with no reading at all", "First iteration, sooner by"],
        rows,
    )


if __name__ == "__main__":
    main()
