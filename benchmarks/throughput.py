"""rlrecord at its defaults against RLlib's JSON pair and other stores, on real PPO rollouts.

python -m benchmarks.throughput [--only json peers scaling] [--workloads CartPole Pong]
"""

import argparse
import gc
import itertools
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import rlrecord
from benchmarks import peers, workloads
from benchmarks.measure import (
    added_memory,
    allocator_keeping_buffers,
    folder_bytes,
    in_new_process,
    print_table,
    seconds,
)
from rlrecord.storage import footers
from tools.local_ray import keep_ray_local, local_ray

REPEATS = 5
LONGER = 10
#: The slower stores take too long over more than this many batches.
PEER_BATCHES = {"CartPole": 150, "HalfCheetah": 30, "8 agents": 30, "Pong": 15}
#: Minari's time to write grows faster than its episodes, so it gets fewer. Figures are compared for each row.
MINARI_BATCHES = {"CartPole": 10, "HalfCheetah": 10, "8 agents": 2, "Pong": 10}


def write_all(writer: Any, batches: Any) -> tuple[float, float]:
    """The seconds spent in `write()`, and those with closing."""
    start = time.perf_counter()
    for batch in batches:
        writer.write(batch)
    blocked = time.perf_counter() - start
    (writer.close if hasattr(writer, "close") else writer.cur_file.close)()
    return blocked, time.perf_counter() - start


def count_rows(batches: Any) -> int:
    return sum(batch.agent_steps() for batch in batches)


def time_read(read: Callable[[], int], rows: int) -> float:
    footers.cache.clear()
    start = time.perf_counter()
    found = read()
    if found != rows:
        raise RuntimeError(f"Read {found} rows of {rows}")
    return time.perf_counter() - start


def seconds_per_row(draws: Iterator[int], warm_up_rows: int) -> float:
    """Over half a second of draws, after a first pass over the data."""
    rows = 0
    while rows < warm_up_rows:
        rows += next(draws)
    rows, start = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - start) < 0.5:
        rows += next(draws)
    return elapsed / rows


def our_draws(folder: Path, batch: Any) -> Iterator[int]:
    data = rlrecord.open(folder)
    samplers = [
        data.filter(policy_id=policy_id).sampler(
            peers.DRAW_ROWS, columns=[key for key in own if key != "infos"], epochs=None
        )
        for policy_id, own in batch.policy_batches.items()
    ]
    return (len(draw["rewards"]) for draws in zip(*samplers, strict=True) for draw in draws)


def against_json(name: str) -> dict[str, tuple[float, float]]:
    """For each measure, JSON's best and ours. The two take turns, so that they meet the same machine."""
    from ray.rllib.offline import JsonReader, JsonWriter

    batches = workloads.load(name)
    gc.freeze()
    rows = count_rows(batches)
    keys = [key for key in next(iter(batches[0].policy_batches.values())) if key != "infos"]

    def once(scratch: Path) -> dict[str, tuple[float, float]]:
        theirs, ours = scratch / "json", scratch / "ours"
        json_write = write_all(JsonWriter(str(theirs)), batches)
        os.sync()  # JSON's unwritten pages would otherwise be charged to our fsync.
        our_write = write_all(rlrecord.ParquetWriter(ours), batches)
        reader = JsonReader(str(theirs))
        json_read = time_read(lambda: count_rows(reader.read_all_files()), rows)
        return {
            "Time blocked in `write()`": (json_write[0], our_write[0]),
            "Write and close": (json_write[1], our_write[1]),
            "`batches()`, infos included": (
                json_read,
                time_read(lambda: count_rows(rlrecord.open(ours).batches()), rows),
            ),
            "Read without infos": (json_read, time_read(lambda: count_rows(rlrecord.open(ours).batches(keys)), rows)),
            "Shuffled 1,024-row batches": (
                seconds_per_row((reader.next().agent_steps() for _ in itertools.count()), 1),
                seconds_per_row(our_draws(ours, batches[0]), rows),
            ),
            "Size": (folder_bytes(theirs), folder_bytes(ours)),
        }

    def longer(scratch: Path) -> dict[str, tuple[float, float]]:
        """A run of several files, in which sealing goes on beside writing."""
        json_write = write_all(JsonWriter(str(scratch / "json")), batches * LONGER)
        os.sync()
        our_write = write_all(rlrecord.ParquetWriter(scratch / "ours"), batches * LONGER)
        return {f"Write and close, {LONGER} times as many batches": (json_write[1], our_write[1])}

    best: dict[str, tuple[float, float]] = {}
    for measure in [once] * REPEATS + [longer]:
        with tempfile.TemporaryDirectory() as scratch:
            for key, (theirs, ours) in measure(Path(scratch)).items():
                before = best.get(key, (theirs, ours))
                best[key] = min(before[0], theirs), min(before[1], ours)
    return best


def per_row(store: Any, folder: Path, rows: int) -> tuple[float, ...]:
    """A store's seconds to write, to read and to draw, and its bytes."""
    runs: list[tuple[float, float]] = []
    while len(runs) < REPEATS and (len(runs) < 2 or sum(runs[-1]) < 0.5):
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        os.sync()
        runs.append((seconds(lambda: store.write(folder)), time_read(lambda: store.read(folder), rows)))
    write, read = map(min, zip(*runs, strict=True))
    return write / rows, read / rows, seconds_per_row(store.draws(folder), rows), folder_bytes(folder) / rows


def against_peers(name: str) -> list[list[str]]:
    loaded = workloads.load(name)
    figures = {}
    with local_ray(num_cpus=4), tempfile.TemporaryDirectory() as scratch:
        for kind in peers.STORES:
            batches = loaded[: (MINARI_BATCHES if issubclass(kind, peers.MinariHDF5) else PEER_BATCHES)[name]]
            figures[kind.name] = per_row(kind(batches), Path(scratch, kind.__name__), count_rows(batches))
    ours = figures.pop(peers.RLRecord.name)
    return [
        [name, peer, *(_ratio(a / b) if a else "" for a, b in zip(own, ours, strict=True))]
        for peer, own in figures.items()
    ]


def at_scale(name: str, step: str, times: int, folder: str) -> tuple[float, int]:
    """Seconds and added memory for one step on the workload repeated `times` over."""
    import ray.rllib.offline  # noqa: F401

    batches = workloads.load(name) * times if step == "write" else []
    writer = rlrecord.ParquetWriter(folder)
    gc.freeze()
    if step == "write":
        return added_memory(lambda: write_all(writer, batches))
    return added_memory(lambda: count_rows(rlrecord.open(folder).batches()))


def scaling(name: str) -> list[list[str]]:
    rows = []
    for times in (1, 10):
        with tempfile.TemporaryDirectory() as folder:
            steps = [in_new_process(at_scale, name, step, times, folder) for step in ("write", "read")]
        rows.append([name, f"{times}x", *(f"{elapsed:.2f} s, {memory / 2**20:.0f} MiB" for elapsed, memory in steps)])
    return rows


def _ratio(ratio: float) -> str:
    text = f"{ratio:.0f}x" if ratio >= 20 else f"{ratio:.1f}x" if ratio >= 1 else f"{ratio:.2f}x"
    return text if ratio >= 1 else f"**{text}**"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=["json", "peers", "scaling"], default=["json", "peers", "scaling"])
    parser.add_argument("--workloads", nargs="+", choices=workloads.NAMES, default=workloads.NAMES)
    arguments = parser.parse_args()
    names = arguments.workloads
    keep_ray_local()
    os.environ["RL_LOGGING_LEVEL"] = "WARNING"  # TorchRL would log into the tables.
    workloads.prepare(names)
    rollouts = [name for name in names if name in workloads.ROLLOUTS]
    if "scaling" in arguments.only:
        rows = [row for name in rollouts for row in scaling(name)]
        print_table("Time and added peak memory", ["Workload", "Size", "Write and close", "`batches()`"], rows)
    if "json" in arguments.only:
        with allocator_keeping_buffers():
            results = [in_new_process(against_json, name) for name in names]
        rows = [[key, *(_ratio(own[key][0] / own[key][1]) for own in results)] for key in results[0]]
        print_table("JSON's time or size over rlrecord's", ["", *names], rows)
    if "peers" in arguments.only:
        with allocator_keeping_buffers():
            rows = [row for name in rollouts for row in in_new_process(against_peers, name)]
        header = ["Workload", "Peer", "Write", "Read", "Shuffled draws", "Size"]
        print_table("A peer's time or size over rlrecord's; in bold where the peer wins", header, rows)


if __name__ == "__main__":
    main()
