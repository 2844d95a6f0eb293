"""Writing a GPU simulator's batches without a pause, against a raw `writev` and `fsync` of the same bytes.

python -m benchmarks.sustained [--only writing reading] [--gigabytes 1 10] [--floats 48 350] [--threads N] [--cuda]
"""

import argparse
import math
import os
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

import rlrecord
from benchmarks.measure import added_memory, folder_bytes, in_new_process, print_table, seconds
from rlrecord.storage.files import disk

ENVS, STEPS, ACTIONS = 4096, 24, 12
EPISODE_STEPS = 960
#: The readers' single batch has this many rows of 350 floats for each gigabyte, twice over with `new_obs`.
ROWS_PER_GIGABYTE = 85 * ENVS

Columns = dict[str, Any]


def rollout(floats: int, steps: int) -> Columns:
    """Time-major noise, which is the hardest case: it hardly compresses, and no `new_obs` is the next row's `obs`."""
    random, rows = np.random.default_rng(0), ENVS * steps
    observations = random.standard_normal((rows + ENVS, floats), np.float32)
    return {
        "obs": observations[:rows],
        "new_obs": observations[ENVS:],
        "actions": random.standard_normal((rows, ACTIONS), np.float32),
        **{name: random.standard_normal(rows, np.float32) for name in ("rewards", "action_logp", "vf_preds")},
        **clock(0, steps),
    }


def clock(first_step: int, steps: int) -> Columns:
    step, env = np.divmod(np.arange(first_step * ENVS, (first_step + steps) * ENVS), ENVS)
    episode, t = np.divmod(step, EPISODE_STEPS)
    return {"eps_id": episode * ENVS + env, "t": t, "terminateds": t == EPISODE_STEPS - 1}


def size_of(batch: Columns) -> int:
    return sum(column.nbytes for column in batch.values())


def write_raw(batches: Iterator[Columns], folder: str) -> None:
    with open(Path(folder, "raw"), "wb", buffering=0) as file:
        for batch in batches:
            disk.write_all(file.fileno(), [column.reshape(-1).view(np.uint8) for column in batch.values()])
            os.fsync(file.fileno())


def write_ours(batches: Iterator[Columns], folder: str, options: dict[str, Any]) -> None:
    with rlrecord.Writer(folder, **options) as writer:
        for batch in batches:
            writer.write(batch)


def writing(floats: int, gigabytes: float, options: dict[str, Any], cuda: bool) -> list[str]:
    """The raw rate is taken before ours and after it, since a disk's speed drifts. The faster one counts."""
    values = rollout(floats, STEPS)
    count = math.ceil(gigabytes * 1e9 / size_of(values))
    total = count * size_of(values)
    clocks = [clock(number * STEPS, STEPS) for number in range(count)]
    on_device = values
    if cuda:
        import torch

        on_device = {name: torch.from_numpy(column).cuda() for name, column in values.items()}

    def raw_seconds() -> float:
        with tempfile.TemporaryDirectory() as folder:
            os.sync()
            return seconds(lambda: write_raw((values | times for times in clocks), folder))

    raw = raw_seconds()
    with tempfile.TemporaryDirectory() as folder:
        os.sync()
        ours, memory = added_memory(lambda: write_ours((on_device | times for times in clocks), folder, options))
        if (rows := len(rlrecord.open(folder))) != count * ENVS * STEPS:
            raise RuntimeError(f"The dataset has {rows} rows of {count * ENVS * STEPS}")
        size = folder_bytes(folder)
    raw = min(raw, raw_seconds())
    rates = (f"{total / 1e6 / elapsed:.0f}" for elapsed in (raw, ours))
    figures = [f"{raw / ours:.0%}", f"{size / total:.2f}", f"{memory / 2**20:.0f} MiB"]
    return [str(floats), f"{size_of(values) / 1e6:.0f} MB", f"{total / 1e9:.1f} GB", *rates, *figures]


def write_one_batch(folder: str, gigabytes: float) -> int:
    batch = rollout(350, round(gigabytes * ROWS_PER_GIGABYTE / ENVS))
    write_ours(iter([batch]), folder, {})
    return size_of(batch)


def _head(folder: str) -> None:
    from typer.testing import CliRunner

    from rlrecord.cli.main import build_app

    CliRunner().invoke(build_app("head"), ["head", folder, "-n", "1"], catch_exceptions=False)


def _epoch(folder: str) -> None:
    for _ in rlrecord.open(folder).sampler(1024, memory_budget=256 * 2**20):
        pass


READERS: dict[str, Callable[[str], Any]] = {
    "`rlrecord head -n 1`": _head,
    "An epoch of a sampler with 256 MiB": _epoch,
    "`batches()`": lambda folder: next(rlrecord.open(folder).batches()),
}


def reading(name: str, folder: str) -> str:
    import ray.rllib.policy.sample_batch  # noqa: F401

    elapsed, memory = added_memory(lambda: READERS[name](folder))
    return f"{elapsed:.1f} s, {memory / 2**20:.0f} MiB"


def one_batch(gigabytes: float) -> list[str]:
    with tempfile.TemporaryDirectory() as folder:
        size = in_new_process(write_one_batch, folder, gigabytes)
        return [f"{size / 1e9:.1f} GB", *(in_new_process(reading, name, folder) for name in READERS)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=["writing", "reading"], default=["writing", "reading"])
    parser.add_argument("--gigabytes", nargs="+", type=float, default=[1, 10], help="how much to write in a run")
    parser.add_argument("--floats", nargs="+", type=int, default=[48, 350], help="the size of an observation")
    parser.add_argument("--threads", type=int, help="the writer's seal_threads")
    parser.add_argument("--cuda", action="store_true", help="write the floats from CUDA tensors")
    arguments = parser.parse_args()
    if "writing" in arguments.only:
        options = {"seal_threads": arguments.threads} if arguments.threads else {}
        cases = [(floats, gigabytes) for floats in arguments.floats for gigabytes in arguments.gigabytes]
        header = ["Floats", "A batch", "In all", "Raw MB/s", "rlrecord's", "Share", "Size", "Added memory"]
        rows = (in_new_process(writing, *case, options, arguments.cuda) for case in cases)
        print_table(f"Writing and closing, on {os.cpu_count()} cores", header, rows)
    if "reading" in arguments.only:
        print_table("Reading one large batch", ["The batch", *READERS], map(one_batch, (0.22, 2.2)))


if __name__ == "__main__":
    main()
