"""BC on RLlib's new API stack: through `replay`, against RLlib's own Parquet input on the same folder.

Both get the same config, each in a process and on a Ray cluster of its own. The learner's work is the same for
both, and bounds the ratio. The limit is `replay` with its reading taken away: the learner gets one batch over
and over.
"""

import functools
import logging
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.measure import in_new_process, print_table, seconds
from tools.local_ray import keep_ray_local, local_ray

BATCH = 2_000
RECORDED_AT_ONCE = 10_000
WARM_UP_BATCHES = 20
#: The best of so many periods counts, each so many seconds long.
PERIODS, PERIOD_S = 4, 3


class Case(NamedTuple):
    steps: int
    hiddens: tuple[int, ...] = (256, 256)
    #: RLlib's default for BC: its input converts every step in the first iteration, and keeps them in memory.
    keeps_all: bool = True


CASES = {
    "Defaults, 10,000 steps": Case(10_000),
    "Defaults, 40,000 steps": Case(40_000),
    "A 32 x 32 network": Case(40_000, hiddens=(32, 32)),
    "`materialize_mapped_data=False`": Case(40_000, keeps_all=False),
}


class Figures(NamedTuple):
    first_s: float
    #: Steps a second after that, and the same with no reading.
    rate: float
    limit: float


def record(folder: Path, steps: int) -> None:
    from ray.rllib.algorithms.ppo import PPOConfig

    import rlrecord

    config = PPOConfig().environment("CartPole-v1").env_runners(num_env_runners=0, num_envs_per_env_runner=50)
    config.training(train_batch_size_per_learner=RECORDED_AT_ONCE, minibatch_size=BATCH, num_epochs=1)
    with local_ray():
        algorithm = rlrecord.record(config.debugging(seed=0), folder).build_algo()
        for _ in range(steps // RECORDED_AT_ONCE):
            algorithm.train()
        algorithm.stop()


def train(folder: Path, case: Case, through_replay: bool) -> Figures:
    import gymnasium
    import torch
    from ray.rllib.algorithms.bc import BCConfig

    from rlrecord import replay

    logging.disable(logging.WARNING)
    # Torch imports much when it makes its first optimizer, whatever the input.
    torch.optim.Adam([torch.zeros(1, requires_grad=True)])
    env = gymnasium.make("CartPole-v1")
    config = BCConfig().environment(observation_space=env.observation_space, action_space=env.action_space)
    config.training(train_batch_size_per_learner=BATCH).rl_module(model_config={"fcnet_hiddens": list(case.hiddens)})
    config.offline_data(input_=str(folder), dataset_num_iters_per_learner=1, materialize_mapped_data=case.keeps_all)
    with local_ray():
        algorithm = (replay(config) if through_replay else config).build_algo()
        first_s = seconds(algorithm.train)
        for _ in range(WARM_UP_BATCHES):
            algorithm.train()
        # Unless it keeps them, RLlib's input gives its steps in bursts, so only a whole epoch shows its speed.
        periods, least = (PERIODS, 0) if case.keeps_all or through_replay else (1, case.steps)
        rate = limit = max(_steps_per_second(algorithm, least) for _ in range(periods))
        if through_replay:
            feed = algorithm.learner_group._learner._rlrecord_feed
            feed.columns = functools.cache(feed.columns)
            limit = max(_steps_per_second(algorithm, least) for _ in range(periods))
        algorithm.stop()
    return Figures(first_s, rate, limit)


def _steps_per_second(algorithm: Any, least_steps: int) -> float:
    before = after = _trained(algorithm.train())
    start = time.perf_counter()
    while time.perf_counter() - start < PERIOD_S or after - before < least_steps:
        after = _trained(algorithm.train())
    return (after - before) / (time.perf_counter() - start)


def _trained(result: dict[str, Any]) -> int:
    return int(result["learners"]["default_policy"]["num_module_steps_trained_lifetime"])


def compare(name: str, case: Case, scratch: Path) -> list[str]:
    folder = scratch / str(case.steps)
    if not folder.exists():
        in_new_process(record, folder, case.steps)
    stock, ours = (in_new_process(train, folder, case, through_replay) for through_replay in (False, True))
    ratios = [f"{ours.rate / stock.rate:.1f}x", f"{ours.limit / stock.rate:.1f}x"]
    return [name, f"{stock.rate:,.0f}", f"{ours.rate:,.0f}", *ratios, f"{stock.first_s / ours.first_s:.0f}x"]


def main() -> None:
    keep_ray_local()
    with tempfile.TemporaryDirectory() as scratch:
        rows = [compare(name, case, Path(scratch)) for name, case in CASES.items()]
    print_table(
        f"BC on CartPole through replay against RLlib's Parquet input, in batches of {BATCH:,} (targets: 2x and 5x)",
        ["Case", "RLlib's steps/s", "replay's steps/s", "Faster by", "With no reading", "First iteration, sooner by"],
        rows,
    )


if __name__ == "__main__":
    main()
