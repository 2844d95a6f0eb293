"""How fast `save`, `stats` and `evaluate` are beside `compact`, and whether ten times the data takes more memory.

The steps are random floats of a humanoid's size, in episodes of 500 steps, with a small info each.
"""

import shutil
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import rlrecord
from benchmarks.measure import added_memory, in_new_process, print_table

EPISODE_STEPS, FEATURES = 500, 200
LOGP = -1.0
#: The smaller size fills several files, and all that `save` holds before it turns to a scratch file.
SMALLER_STEPS = 150_000


def relabelled(steps: Any) -> dict[str, Any]:
    return {"rewards": steps["rewards"] - np.square(steps["actions"]).sum(axis=1)}


def rescaled(steps: Any) -> dict[str, Any]:
    return {"obs": steps["obs"] / 2, "new_obs": steps["new_obs"] / 2}


JOBS: dict[str, Callable[[Any, Path], Any]] = {
    "compact, 64 MiB files": lambda data, path: rlrecord.compact(data, path, file_bytes=64 * 2**20),
    "save": lambda data, path: data.save(path),
    "save of 9 in 10 episodes": lambda data, path: data.split(0.1)[0].save(path),
    "save with new rewards": lambda data, path: data.save(path, relabelled),
    "save with new observations": lambda data, path: data.save(path, rescaled),
    "stats": lambda data, _: data.stats(),
    "evaluate": lambda data, _: rlrecord.evaluate(lambda obs, _: np.full(len(obs), LOGP), data),
}


def record(path: Path, steps: int) -> None:
    random, t = np.random.default_rng(0), np.arange(EPISODE_STEPS)
    with rlrecord.Writer(path) as writer:
        for episode in range(steps // EPISODE_STEPS):
            obs = random.random((EPISODE_STEPS + 1, FEATURES), np.float32)
            columns = {"obs": obs[:-1], "new_obs": obs[1:], "actions": obs[1:, :17], "rewards": obs[1:, 0]}
            columns["action_logp"] = np.full(EPISODE_STEPS, LOGP)
            keys = {"eps_id": np.full_like(t, episode), "t": t, "terminateds": t == t[-1]}
            writer.write(columns | keys | {"new_infos": [{"x": x} for x in obs[1:, 1].tolist()]})


def measure(job: str, source: Path, destination: Path) -> tuple[float, int]:
    data = rlrecord.open(source)
    data.filter(eps_id=0).save(destination / "imports", relabelled)
    return added_memory(partial(JOBS[job], data, destination / "copy"))


def main(smaller_steps: int) -> None:
    sizes = smaller_steps, 10 * smaller_steps
    results: dict[str, list[tuple[float, int]]] = {job: [] for job in JOBS}
    for steps in sizes:
        with tempfile.TemporaryDirectory() as name:
            source, destination = Path(name, "source"), Path(name, "copies")
            record(source, steps)
            for job in JOBS:
                results[job].append(in_new_process(measure, job, source, destination))
                shutil.rmtree(destination)
    compact_seconds = next(iter(results.values()))[1][0]
    rows = [
        (
            job,
            f"{seconds / compact_seconds:.2f}",
            f"{small / 2**20:.0f}",
            f"{large / 2**20:.0f}",
            f"{large / small:.2f}",
        )
        for job, ((_, small), (seconds, large)) in results.items()
    ]
    header = ["Job", "Time against compact", *(f"MiB for {steps:,} steps" for steps in sizes), "Memory ratio"]
    print_table(f"Deriving a dataset. compact took {compact_seconds:.1f} s for {sizes[1]:,} steps.", header, rows)


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else SMALLER_STEPS)
