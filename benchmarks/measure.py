"""Timing, peak memory and tables for the benchmarks."""

import contextlib
import itertools
import multiprocessing
import os
import re
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, TypeVar
from unittest import mock

T = TypeVar("T")


def seconds(work: Callable[[], Any]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def best_of(repeats: int, work: Callable[[], Any]) -> float:
    return min(seconds(work) for _ in range(repeats))


def new_process() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def in_new_process(work: Callable[..., T], *arguments: Any) -> T:
    """Run a module-level function in a fresh interpreter, so that earlier work cannot colour its figures."""
    with new_process() as pool:
        return pool.submit(work, *arguments).result()


@contextlib.contextmanager
def allocator_keeping_buffers() -> Iterator[None]:
    """New processes get a glibc allocator that never hands memory back. RLlib's JSON is far faster on images so."""
    with mock.patch.dict(os.environ, MALLOC_MMAP_THRESHOLD_=str(2**30), MALLOC_TRIM_THRESHOLD_=str(2**31)):
        yield


def added_memory(work: Callable[[], Any]) -> tuple[float, int]:
    """The seconds that `work` takes, and by how many bytes it raises the peak resident memory. Linux only."""
    Path("/proc/self/clear_refs").write_text("5")
    before = _status("VmRSS")
    elapsed = seconds(work)
    return elapsed, _status("VmHWM") - before


def folder_bytes(folder: str | Path) -> int:
    return sum(path.stat().st_size for path in Path(folder).rglob("*") if path.is_file())


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """As Markdown, ready for docs/benchmarks.md."""
    print(f"\n{title}\n")
    for row in itertools.chain([header, ["---"] * len(header)], rows):
        print("| " + " | ".join(map(str, row)) + " |", flush=True)


def _status(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0])
