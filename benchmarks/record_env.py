"""What `record_env` adds to a step, beside Minari's `DataCollector`, and how fast its vector recordings are read.

    python -m benchmarks.record_env [--repeats N] [--scale SHARE]

Each figure is the best time with a recorder less the best time without, in the same process. A time runs from wrapping
the env until the finished dataset is on disk: `close()` for rlrecord, and `create_dataset()` and `close()` for Minari.
Minari stores no infos, as by default, so `record_env` is timed with and without them. Ratios are to its faster way.
"""

import argparse
import functools
import os
import tempfile
import time
import warnings
from collections.abc import Callable
from typing import Any
from unittest import mock

import gymnasium as gym
import minari
import numpy as np

import rlrecord
from benchmarks.measure import best_of, print_table

#: Each env with its number of steps.
SINGLE_ENVS = {"CartPole-v1": 10_000, "Pendulum-v1": 10_000, "HalfCheetah-v5": 5_000}
#: Each kind of vector env with its number of sub-envs and of steps.
VECTOR_ENVS = {"vector_entry_point": (1024, 2_000), "sync": (1024, 200)}
WITHOUT_INFOS = ["obs", "new_obs", "actions", "rewards"]
MINARI_FORMATS = {"Minari's HDF5": "hdf5", "Minari's Arrow": "arrow"}


def step_single(env: Any, actions: list[Any]) -> None:
    env.reset(seed=0)
    for action in actions:
        _, _, terminated, truncated, _ = env.step(action)
        if terminated or truncated:
            env.reset()


def step_vector(env: Any, actions: list[Any]) -> None:
    env.reset(seed=0)
    for action in actions:
        env.step(action)


def with_rlrecord(play: Callable[[Any], None], env: Any, folder: str, **options: Any) -> None:
    env = rlrecord.record_env(env, folder, **options)
    play(env)
    env.close()


def with_minari(data_format: str, play: Callable[[Any], None], env: Any, folder: str) -> None:
    with mock.patch.dict(os.environ, MINARI_DATASETS_PATH=folder), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # It asks for an author, a description and so on.
        env = minari.DataCollector(env, data_format=data_format)
        play(env)
        env.create_dataset("steps-v0")
        env.close()


def without_recorder(play: Callable[[Any], None], env: Any, folder: str) -> None:
    play(env)
    env.close()


def added_seconds(make: Callable[[], Any], play: Any, recorders: dict[str, Any], repeats: int) -> dict[str, Any]:
    """For each recorder, the seconds of the clock and of all threads' CPU that it adds. Under "" is the env alone."""
    best = dict.fromkeys(["", *recorders], np.full(2, np.inf))
    for _ in range(repeats):
        for name, recorder in ({"": without_recorder} | recorders).items():
            env = make()
            with tempfile.TemporaryDirectory() as folder:
                start = np.array([time.perf_counter(), time.process_time()])
                recorder(play, env, folder)
                best[name] = np.minimum(best[name], [time.perf_counter(), time.process_time()] - start)
    return {name: times - best[""] if name else times for name, times in best.items()}


def random_actions(env: Any, steps: int) -> list[Any]:
    env.action_space.seed(0)
    return [env.action_space.sample() for _ in range(steps)]


def single_row(name: str, steps: int, repeats: int) -> list[str]:
    make = functools.partial(gym.make, name)
    play = functools.partial(step_single, actions=random_actions(make(), steps))
    recorders = {
        "rlrecord": with_rlrecord,
        "no infos": functools.partial(with_rlrecord, columns=WITHOUT_INFOS),
        **{name: functools.partial(with_minari, key) for name, key in MINARI_FORMATS.items()},
    }
    micros = [times[0] * 1e6 / steps for times in added_seconds(make, play, recorders, repeats).values()]
    ours, theirs = micros[1:3], micros[3:]
    return [name, *(f"{each:.1f}" for each in micros), ", ".join(f"{min(theirs) / each:.1f}x" for each in ours)]


def vector_row(kind: str, count: int, steps: int, repeats: int) -> list[str]:
    make = functools.partial(gym.make_vec, "CartPole-v1", count, kind)
    play = functools.partial(step_vector, actions=random_actions(make(), steps))
    alone, ours = added_seconds(make, play, {"rlrecord": with_rlrecord}, repeats).values()
    with tempfile.TemporaryDirectory() as folder:
        with_rlrecord(play, make(), folder)
        rows = len(rlrecord.open(folder))
        summary = best_of(repeats, lambda: rlrecord.open(folder).summary())
        episodes = best_of(1, lambda: sum(map(len, rlrecord.open(folder).episodes())))
    micros = (f"{seconds * 1e6 / rows:.2f}" for seconds in (alone[0], *ours, summary, episodes))
    return [f"{count:,} CartPoles, {type(make()).__name__}", f"{rows:,}", *micros]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--scale", type=float, default=1.0, help="The share of the usual steps to take.")
    options = parser.parse_args()
    print_table(
        "One env, µs a step",
        ["Env", "Alone", "record_env adds", "Without infos", *(f"{name} adds" for name in MINARI_FORMATS), "Ratios"],
        (single_row(name, int(steps * options.scale), options.repeats) for name, steps in SINGLE_ENVS.items()),
    )
    print_table(
        "A vector env without infos, µs a stored row",
        ["Env", "Rows", "Alone", "record_env adds", "CPU time that it adds", "summary()", "episodes()"],
        (vector_row(kind, n, int(steps * options.scale), options.repeats) for kind, (n, steps) in VECTOR_ENVS.items()),
    )


if __name__ == "__main__":
    main()
