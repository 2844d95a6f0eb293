"""A whole conversion against the time that `JsonReader` takes just to read the same files, and its memory.

python -m benchmarks.conversion [WORKLOAD...]

The workload "long lines" measures the memory that one very long line takes.
"""

import shutil
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import orjson

import rlrecord
from benchmarks import workloads
from benchmarks.measure import (
    added_memory,
    allocator_keeping_buffers,
    folder_bytes,
    in_new_process,
    new_process,
    print_table,
)
from rlrecord.interchange.rllib_files.parsing.packed import pack
from tools.local_ray import keep_ray_local

ROUNDS = 15
ONE_STEP = "CartPole, a step a line"
ONE_STEP_LINES = 20_000
MEMORY_WORKLOADS = ("CartPole", "Pong")
LONG_LINES = "long lines"
#: For each line: its steps, how many of a frame's 84 rows are noise, and how it holds its `obs` and `new_obs`.
LINES: dict[str, tuple[int, int, Callable[[np.ndarray], object]]] = {
    "Plain JSON numbers": (620, 84, lambda frames: frames),
    "Packed noise": (1900, 84, pack),
    "Packed, mostly blank": (21_500, 7, pack),
    "Blank, packed a row at a time": (18_000, 0, lambda frames: list(map(pack, frames))),
}


class Times(NamedTuple):
    """Medians over the rounds. A ratio is taken within each round, as a machine's speed drifts between them."""

    read_s: float
    convert_s: float
    faster_by: float
    in_cpu_time: float


def write_json(name: str, folder: Path) -> None:
    from ray.rllib.offline import JsonWriter

    batches = workloads.load("CartPole" if name == ONE_STEP else name)
    if name == ONE_STEP:
        steps = (batch["default_policy"][row : row + 1] for batch in batches for row in range(batch.count))
        batches = [step for step, _ in zip(steps, range(ONE_STEP_LINES), strict=False)]
    writer = JsonWriter(str(folder), compress_columns=["obs", "new_obs"])
    for batch in batches:
        writer.write(batch)
    writer.cur_file.close()


def time_both(folder: Path) -> Times:
    """Each in a process of its own, as users run them. The first round imports, and does not count."""
    rounds = []
    with new_process() as reader, new_process() as converter:
        for _ in range(1 + ROUNDS):
            shutil.rmtree(f"{folder}.out", ignore_errors=True)
            read_s, read_cpu = reader.submit(wall_and_cpu, read_all, folder).result()
            convert_s, convert_cpu = converter.submit(wall_and_cpu, convert_all, folder).result()
            rounds.append((read_s, convert_s, read_s / convert_s, read_cpu / convert_cpu))
    return Times(*map(statistics.median, zip(*rounds[1:], strict=True)))


def read_all(folder: Path) -> None:
    from ray.rllib.offline import JsonReader

    for _ in JsonReader(sorted(map(str, folder.iterdir()))).read_all_files():
        pass


def convert_all(folder: Path) -> None:
    rlrecord.convert(folder, f"{folder}.out")


def wall_and_cpu(work: Callable[[Path], None], folder: Path) -> tuple[float, float]:
    wall, cpu = time.perf_counter(), time.process_time()
    work(folder)
    return time.perf_counter() - wall, time.process_time() - cpu


def memory_of(files: list[Path], destination: Path) -> tuple[float, int]:
    convert = rlrecord.convert
    return added_memory(lambda: convert(files, destination))


def joined(folder: Path, times: int) -> Path:
    """One file with all of the folder's lines, so many times over."""
    path = folder.with_name(f"{folder.name}.{times}.json")
    with path.open("wb") as target:
        for file in sorted(folder.iterdir()) * times:
            with file.open("rb") as source:
                shutil.copyfileobj(source, target)
    return path


def write_long_line(name: str, path: Path) -> int:
    """Write one of `LINES`, and return the bytes of its frames."""
    steps, noisy_rows, stored = LINES[name]
    frames = np.zeros((steps + 1, 84, 84, 4), np.uint8)
    frames[:, :noisy_rows] = np.random.default_rng(0).integers(0, 256, (steps + 1, noisy_rows, 84, 4), np.uint8)
    line = {"type": "SampleBatch", "obs": stored(frames[:-1]), "new_obs": stored(frames[1:]), "rewards": [1.0] * steps}
    path.write_bytes(orjson.dumps(line, option=orjson.OPT_SERIALIZE_NUMPY | orjson.OPT_APPEND_NEWLINE))
    return 2 * frames[1:].nbytes


def measure_long_lines() -> None:
    rows = []
    for name in LINES:
        with tempfile.TemporaryDirectory() as scratch:
            file = Path(scratch, "line.json")
            frames = write_long_line(name, file)
            elapsed, peak = in_new_process(memory_of, [file], Path(scratch, "out"))
            rows.append(
                [name, *(f"{size / 2**20:.0f}" for size in (file.stat().st_size, frames, peak)), f"{elapsed:.1f}"]
            )
    print_table("One long line", ["Frames", "Line MiB", "Frames MiB", "Added MiB", "s"], rows)


def measure_workloads(names: list[str]) -> None:
    keep_ray_local()
    workloads.prepare(["CartPole" if name == ONE_STEP else name for name in names])
    speeds, memories = [], []
    for name in names:
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch, "json")
            write_json(name, folder)
            read, convert, *ratios = time_both(folder)
            with allocator_keeping_buffers():
                ratios.append(time_both(folder).faster_by)
            size = folder_bytes(folder)
            ratios.append(size / folder_bytes(f"{folder}.out"))
            speeds.append(
                [name, f"{size / 2**20:.0f}", f"{read:.2f}", f"{convert:.2f}", *map("{:.2f}x".format, ratios)]
            )
            for times in (1, 10) if name in MEMORY_WORKLOADS else ():
                file = joined(folder, times)
                elapsed, peak = in_new_process(memory_of, [file], Path(scratch, f"out{times}"))
                memories.append([name, f"{size * times / 2**20:.0f}", f"{elapsed:.2f}", f"{peak / 2**20:.0f}"])
    header = ["Workload", "JSON MiB", "JsonReader s", "convert s", "Faster by", "In CPU time"]
    header += ["With buffers kept", "Smaller by"]
    print_table("A whole conversion, against only reading (target: 1x or more)", header, speeds)
    print_table("One file, and ten times as much in one file", ["Workload", "JSON MiB", "s", "Added MiB"], memories)


def main(names: list[str]) -> None:
    if others := [name for name in names if name != LONG_LINES]:
        measure_workloads(others)
    if LONG_LINES in names:
        measure_long_lines()


if __name__ == "__main__":
    main(sys.argv[1:] or [*workloads.ROLLOUTS, ONE_STEP, LONG_LINES])
