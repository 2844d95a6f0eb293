"""Reading a vector env's steps as it gives them: all envs at one step, then all at the next.

Each figure stands beside that of the same steps written by episode. Time is CPU time. Memory is what the call adds to
the peak of a process that has made the same call on a few rows. Run `python -m benchmarks.time_major [SCALE ...]`.
"""

import shutil
import sys
import tempfile
import time
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import rlrecord
from benchmarks.measure import added_memory, in_new_process, print_table
from rlrecord.dataset.trajectories.index import index_trajectories
from rlrecord.dataset.trajectories.windows import cut_windows


class Workload(NamedTuple):
    """Episodes last `longest // 2` to `longest` steps. `absent` is the chance that an env sits a step out."""

    envs: int
    steps: int
    longest: int
    batch_rows: int
    frames: bool = False
    absent: float = 0.0


def workloads(scale: float) -> dict[str, tuple[Workload, list[str]]]:
    """Each workload with what is measured on it. Frames get longer episodes with the scale, which is the hard way."""
    steps, frames = int(1000 * scale), int(100 * scale)
    queries = ["summary()", "index of windows", "episodes()"]
    return {
        "4,096 envs": (Workload(4096, steps, 500, 4096 * 24), queries),
        "4,096 envs that come and go": (Workload(4096, steps, 500, 4096 * 24, absent=0.05), queries),
        "frames from 200 envs": (Workload(200, frames, frames, 200, frames=True), ["episodes()", "compact"]),
    }


def key_columns(workload: Workload) -> dict[str, np.ndarray]:
    """The time-major rows, without their observations."""
    rng = np.random.default_rng(0)
    envs, longest = workload.envs, workload.longest
    eps_id, t, length = np.arange(envs), np.zeros(envs, int), rng.integers(longest // 2, longest + 1, envs)
    steps = []
    for _ in range(workload.steps):
        acts = rng.random(envs) >= workload.absent
        ends = acts & (t == length - 1)
        steps.append((eps_id[acts], t[acts], ends[acts]))
        eps_id, t = eps_id + envs * ends, np.where(ends, 0, t + acts)
        length = np.where(ends, rng.integers(longest // 2, longest + 1, envs), length)
    return dict(zip(("eps_id", "t", "terminateds"), map(np.concatenate, zip(*steps, strict=True)), strict=True))


def observations(eps_id: np.ndarray, t: np.ndarray, frames: bool) -> np.ndarray:
    """Eight floats, or a stack of four frames in which a few sprites move over a court."""
    if not frames:
        return np.sin(eps_id[:, None] + t[:, None] * np.arange(1, 9)).astype(np.float32)
    stacks = np.full((len(t), 84, 84, 4), 87, np.uint8)
    stacks[:, :10], stacks[:, 78:] = 236, 236
    rows, side = np.arange(len(t))[:, None, None], np.arange(4)
    for frame in range(4):
        for sprite in range(1, 7):
            y, x = ((eps_id * (sprite + axis) + (t + frame) * (sprite + 2 * axis)) % 80 for axis in (1, 2))
            stacks[rows, y[:, None, None] + side[:, None], x[:, None, None] + side, frame] = 40 * sprite
    return stacks


def write(path: Path, workload: Workload, by_episode: bool) -> None:
    keys = key_columns(workload)
    order = np.argsort(keys["eps_id"], kind="stable") if by_episode else np.arange(len(keys["t"]))
    with rlrecord.Writer(path) as writer:
        for rows in np.split(order, range(workload.batch_rows, len(order), workload.batch_rows)):
            batch = {name: column[rows] for name, column in keys.items()}
            eps_id, t = batch["eps_id"], batch["t"]
            batch |= {"actions": t % 4, "rewards": (t % 3).astype(np.float32)}
            batch["obs"] = observations(eps_id, t, workload.frames)
            batch["new_obs"] = observations(eps_id, t + 1, workload.frames)
            writer.write(batch)


def compact(path: Path) -> None:
    with tempfile.TemporaryDirectory() as folder:
        rlrecord.compact(path, Path(folder, "compacted"))


CALLS: dict[str, Callable[[Path], Any]] = {
    "summary()": lambda path: rlrecord.open(path).summary(),
    "index of windows": lambda path: cut_windows(index_trajectories(rlrecord.open(path)._scan), 32),
    "episodes()": lambda path: deque(rlrecord.open(path).episodes(), 0),
    "compact": compact,
}


def measure(call: str, path: Path, few_rows: Path) -> tuple[float, int]:
    CALLS[call](few_rows)
    start = time.process_time()
    _, added = added_memory(lambda: CALLS[call](path))
    return time.process_time() - start, added


def main(scales: list[float]) -> None:
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        few_rows, paths = Path(folder, "few"), [Path(folder, "time-major"), Path(folder, "by-episode")]
        write(few_rows, Workload(4, 20, 8, 40), False)
        for scale in scales:
            for name, (workload, calls) in workloads(scale).items():
                for by_episode, path in enumerate(paths):
                    in_new_process(write, path, workload, bool(by_episode))
                steps = f"{len(rlrecord.open(paths[0])):,}"
                for call in calls:
                    (spent, added), (limit, least) = (in_new_process(measure, call, path, few_rows) for path in paths)
                    times = f"{spent:.2f} s", f"{limit:.2f} s", f"{spent / limit:.1f}x"
                    rows.append([name, steps, call, *times, f"{added / 1e6:.0f} MB", f"{least / 1e6:.0f} MB"])
                for path in paths:
                    shutil.rmtree(path)
    header = ["Data", "Steps", "Call", "Time-major", "By episode", "Ratio", "Memory", "Memory by episode"]
    print_table("Time-major data against the same steps by episode", header, rows)


if __name__ == "__main__":
    main([float(scale) for scale in sys.argv[1:]] or [1, 10])
