"""The memory and time that converting Minari's and D4RL's files takes, at one size and at ten times that.

python -m benchmarks.importing [SOURCE...]
"""

import os
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import rlrecord
from benchmarks.measure import added_memory, in_new_process, print_table

#: Enough to fill the writer's two segments, which are most of a conversion's memory.
STEPS = 100_000
OBSERVATION_SIZE = 256


def observations(rows: int) -> np.ndarray:
    return np.random.default_rng(0).random((rows, OBSERVATION_SIZE), np.float32)


def write_minari(storage: str, folder: Path, steps: int) -> Path:
    """All steps are of one episode."""
    import minari
    from gymnasium import spaces

    os.environ["MINARI_DATASETS_PATH"] = str(folder)
    ends = np.arange(steps) == steps - 1
    episode = minari.data_collector.EpisodeBuffer(
        observations=observations(steps + 1),
        actions=np.zeros(steps, int),
        rewards=np.ones(steps),
        terminations=ends,
        truncations=ends,
    )
    both = {"observation_space": spaces.Box(0, 1, (OBSERVATION_SIZE,)), "action_space": spaces.Discrete(2)}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        minari.create_dataset_from_buffers("long-v0", [episode], data_format=storage, **both)
    return folder / "long-v0"


def write_d4rl(suffix: str, folder: Path, steps: int) -> Path:
    path, obs, ends = folder / f"steps.{suffix}", observations(steps), np.arange(steps) % 1000 == 999
    arrays = {"actions": obs[:, 0], "rewards": obs[:, 1], "terminals": ends, "timeouts": ends}
    if suffix == "parquet":
        vectors = pa.FixedSizeListArray.from_arrays(obs.reshape(-1), OBSERVATION_SIZE)
        pq.write_table(pa.table({"observations": vectors, **arrays}), path)
    elif suffix == "npz":
        np.savez(path, observations=obs, **arrays)
    else:
        with h5py.File(path, "w") as file:
            file.update({"observations": obs, **arrays})
    return path


SOURCES: dict[str, Callable[[Path, int], Path]] = {
    **{f"minari-{storage}": partial(write_minari, storage) for storage in ("hdf5", "arrow", "parquet")},
    **{f"d4rl-{suffix}": partial(write_d4rl, suffix) for suffix in ("hdf5", "npz", "parquet")},
}


def measure(source: Path, derives: bool) -> tuple[float, int]:
    """CPU seconds, and the bytes added to the peak memory."""
    warnings.simplefilter("ignore", rlrecord.RLRecordWarning)
    convert, start = rlrecord.convert, time.process_time()
    _, peak = added_memory(lambda: convert(source, source.with_name("out"), derive_new_obs=derives))
    return time.process_time() - start, peak


def main(names: list[str]) -> None:
    rows = []
    for name in names:
        row = [name]
        for times in (1, 10):
            with tempfile.TemporaryDirectory() as scratch:
                source = in_new_process(SOURCES[name], Path(scratch), STEPS * times)
                cpu_s, peak = in_new_process(measure, source, name.startswith("d4rl"))
            row += [f"{peak / 2**20:.0f}", f"{cpu_s:.1f}"]
        rows.append(row)
    header = ["Source", "Added MiB", "CPU s", "At 10x: added MiB", "CPU s"]
    print_table(f"{STEPS:,} steps of 1 KiB in one file, and ten times as many", header, rows)


if __name__ == "__main__":
    main(sys.argv[1:] or list(SOURCES))
