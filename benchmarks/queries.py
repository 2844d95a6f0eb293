"""How fast questions are answered: `rlrecord info`, `summary()`, `episodes()` and the newest iteration.

The data are real PPO rollouts of CartPole, repeated under new episode ids to reach each size.
"""

import functools
import os
import subprocess
import sys
import tempfile
from collections import deque
from pathlib import Path
from typing import Any

import numpy as np

import rlrecord
from benchmarks import workloads
from benchmarks.measure import added_memory, best_of, in_new_process, print_table
from rlrecord.storage import footers
from tools.local_ray import keep_ray_local

SIZES = (10**6, 10**7)
BATCHES_PER_ITERATION = 20


def repeated(batches: list[Any], rows: int) -> Any:
    """The batches over and over until there are this many rows, each round with its own episodes."""
    for round_number in range(rows):
        for batch in batches:
            if rows <= 0:
                return
            steps = batch["default_policy"].copy(shallow=True)
            steps["eps_id"] = steps["eps_id"] + round_number
            rows -= len(steps)
            yield steps


def record(path: Path, batches: list[Any], rows: int) -> None:
    with rlrecord.Writer(path) as writer:
        for number, steps in enumerate(repeated(batches, rows)):
            columns = dict(steps) | {"new_infos": steps["infos"]}
            writer.write(columns, agent_id="agent0", iteration=1 + number // BATCHES_PER_ITERATION)


def summary_from_json(path: Path) -> Any:
    """With RLlib's own reader, keeping only the columns that the table needs."""
    import pandas as pd
    from ray.rllib.offline import JsonReader

    names = ("eps_id", "t", "rewards", "terminateds", "truncateds", "infos")
    reader = JsonReader(sorted(map(str, path.glob("*.json")), key=lambda file: int(file.rpartition("_")[2][:-5])))
    pieces = [[batch[name] for name in names] for batch in reader.read_all_files()]
    steps = pd.DataFrame(dict(zip(names, map(np.concatenate, zip(*pieces, strict=True)), strict=True)))
    table = steps.groupby("eps_id").agg(
        length=("t", "size"),
        total=("rewards", "sum"),
        first_t=("t", "min"),
        terminated=("terminateds", "last"),
        truncated=("truncateds", "last"),
        info=("infos", "last"),
    )
    return table.assign(complete=(table["first_t"] == 0) & (table["terminated"] | table["truncated"]))


def summary_from_parquet(path: Path) -> Any:
    footers.cache.clear()
    return rlrecord.open(path).summary()


def compare_summaries(folder: Path, batches: list[Any], dataset: Path, rows: int) -> None:
    from ray.rllib.offline import JsonWriter

    writer = JsonWriter(str(folder / "json"), compress_columns=["obs", "new_obs"])
    for steps in repeated(batches, rows):
        writer.write(steps)
    writer.cur_file.close()
    tables = {}
    theirs = best_of(2, lambda: tables.update(json=summary_from_json(folder / "json")))
    ours = best_of(5, lambda: tables.update(parquet=summary_from_parquet(dataset)))
    same = tables["parquet"].sort_values("eps_id")[["length", "return", "complete"]].to_numpy()
    if not np.array_equal(same, tables["json"][["length", "total", "complete"]].to_numpy()):
        raise SystemExit("The two tables differ.")
    print_table(
        f"A row for each of {len(same):,} trajectories, from {rows:,} steps",
        ["JsonReader and pandas", "summary()", "Faster by"],
        [[f"{theirs:.2f} s", f"{ours:.3f} s", f"{theirs / ours:.0f}x"]],
    )


def stream_episodes(path: Path, warm_up: Path) -> tuple[float, int]:
    """The first read loads libraries and starts threads, which is no cost of the data."""
    deque(rlrecord.open(warm_up).filter(iteration=1).episodes(), 0)
    data = rlrecord.open(path)
    return added_memory(lambda: deque(data.episodes(), 0))


def read_newest(path: Path) -> None:
    """As a training loop does after each iteration. Footers that it has seen are cached."""
    deque(rlrecord.open(path).filter(iteration=-1, phase="train").episodes(), 0)


def run_info(path: Path) -> None:
    # With cached bytecode, as an installed package has.
    environment = os.environ | {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": str(path.parent / "bytecode")}
    subprocess.run([sys.executable, "-m", "rlrecord", "info", path], check=True, capture_output=True, env=environment)


def main() -> None:
    keep_ray_local()
    workloads.prepare(["CartPole"])
    batches = workloads.load("CartPole")
    with tempfile.TemporaryDirectory() as name:
        paths = [Path(name, str(rows)) for rows in SIZES]
        for path, rows in zip(paths, SIZES, strict=True):
            record(path, batches, rows)
        compare_summaries(Path(name), batches, paths[0], SIZES[0])
        table = []
        for path, rows in zip(paths, SIZES, strict=True):
            info, newest = (best_of(5, functools.partial(work, path)) for work in (run_info, read_newest))
            elapsed, memory = in_new_process(stream_episodes, path, paths[0])
            table.append(
                [
                    f"{rows:,}",
                    f"{info:.2f} s",
                    f"{1000 * newest:.0f} ms",
                    f"{elapsed:.1f} s",
                    f"{memory / 2**20:.0f} MiB",
                ]
            )
    header = ["Steps", "rlrecord info", "Newest iteration's episodes", "All episodes()", "Memory that those add"]
    print_table("As a run grows", header, table)


if __name__ == "__main__":
    main()
