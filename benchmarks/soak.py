"""Writes 10 million rows with the default limits, and shows memory and open files along the way. Linux only."""

import os
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np

import rlrecord
from benchmarks.measure import print_table

BATCH_ROWS = 500


class Sample(NamedTuple):
    rows: int
    #: Resident bytes.
    memory: int
    open_files: int


def soak(folder: str | Path, rows: int, max_file_bytes: int = 64 * 2**20) -> list[Sample]:
    """A sample after each batch's write."""
    rng = np.random.default_rng(0)
    samples = []
    with rlrecord.Writer(folder, max_file_bytes=max_file_bytes, max_pending_bytes=4 * max_file_bytes) as writer:
        for start in range(0, rows, BATCH_ROWS):
            step = np.arange(start, start + BATCH_ROWS)
            columns = {
                "obs": rng.random((BATCH_ROWS, 8), np.float32),
                "actions": rng.integers(4, size=BATCH_ROWS),
                "rewards": rng.random(BATCH_ROWS),
                "eps_id": step // 200,
                "t": step % 200,
                # A new key in each batch, so that caches keyed by the infos' form would grow.
                "infos": [{f"key{start}": 1}] * BATCH_ROWS,
            }
            writer.write(columns, policy_id=f"p{start // BATCH_ROWS % 2}", iteration=start // 4000)
            memory = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
            samples.append(Sample(start + BATCH_ROWS, memory, len(os.listdir("/proc/self/fd"))))
    return samples


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        samples = soak(folder, 10_000_000)
        print(f"{len(rlrecord.open(folder)):,} rows read back")
    tenth = len(samples) // 10
    spans = [samples[start : start + tenth] for start in range(0, len(samples), tenth)]
    print_table(
        "The most in each tenth of the run",
        ["Rows written", "Resident MiB", "Open files"],
        [
            (f"{span[-1].rows:,}", max(s.memory for s in span) // 2**20, max(s.open_files for s in span))
            for span in spans
        ],
    )


if __name__ == "__main__":
    main()
