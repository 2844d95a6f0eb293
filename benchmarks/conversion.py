"""A whole conversion against the time that `JsonReader` takes just to read the same files, and its memory.

python -m benchmarks.conversion [WORKLOAD...]
"""

import shutil
import sys
import tempfile
import time
from pathlib import Path

import rlrecord
from benchmarks import workloads
from benchmarks.measure import added_memory, allocator_keeping_buffers, folder_bytes, in_new_process, print_table
from tests.support.local_ray import keep_ray_local

REPEATS = 5
ONE_STEP = "CartPole, a step a line"
ONE_STEP_LINES = 20_000
MEMORY_WORKLOADS = ("CartPole", "Pong")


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


def time_both(folder: Path) -> list[tuple[float, float]]:
    """The best seconds on the clock and of CPU time: of `JsonReader`, then of `convert`."""
    from ray.rllib.offline import JsonReader

    def read() -> None:
        for _ in JsonReader(sorted(map(str, folder.iterdir()))).read_all_files():
            pass

    def convert() -> None:
        rlrecord.convert(folder, f"{folder}.out")

    runs: list[list[tuple[float, float]]] = [[], []]
    for _ in range(REPEATS):
        shutil.rmtree(f"{folder}.out", ignore_errors=True)
        for work, own in zip((read, convert), runs, strict=True):
            wall, cpu = time.perf_counter(), time.process_time()
            work()
            own.append((time.perf_counter() - wall, time.process_time() - cpu))
    return [(min(wall for wall, _ in own), min(cpu for _, cpu in own)) for own in runs]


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


def main(names: list[str]) -> None:
    keep_ray_local()
    workloads.prepare(["CartPole" if name == ONE_STEP else name for name in names])
    speeds, memories = [], []
    for name in names:
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch, "json")
            write_json(name, folder)
            (read, read_cpu), (convert, convert_cpu) = in_new_process(time_both, folder)
            with allocator_keeping_buffers():
                (tuned_read, _), (tuned_convert, _) = in_new_process(time_both, folder)
            size = folder_bytes(folder)
            ratios = (
                read / convert,
                read_cpu / convert_cpu,
                tuned_read / tuned_convert,
                size / folder_bytes(f"{folder}.out"),
            )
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


if __name__ == "__main__":
    main(sys.argv[1:] or [*workloads.ROLLOUTS, ONE_STEP])
