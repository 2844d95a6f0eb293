"""Inputs on which time or memory could grow faster than the job: large infos, countless keys, and many files.

Each case runs in a new process, beside a limit: the least that a program with pyarrow alone would do for the same
answer. Times are CPU seconds. `--folder` keeps the generated datasets for the next run.
"""

import argparse
import base64
import contextlib
import os
import tempfile
import time
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import orjson
import pyarrow.parquet as pq

import rlrecord
from benchmarks.measure import added_memory, in_new_process, print_table
from rlrecord.storage.parquet.reading import ParquetFile

IMAGES, KEYS, FILES_OPENED, FILES_SEARCHED = 1_000, 10_000, 10_000, 5_000
STEPS = 10


def episode(eps_id: Any, final_info: dict[str, Any]) -> dict[str, Any]:
    t = np.arange(STEPS)
    columns = {"eps_id": np.full(STEPS, eps_id), "t": t, "obs": np.ones((STEPS, 4), np.float32), "actions": t % 2}
    ending = {"terminateds": t == STEPS - 1, "new_infos": [{}] * (STEPS - 1) + [final_info]}
    return columns | {"rewards": np.ones(STEPS)} | ending


def write_images(path: Path, episodes: int, *, as_bytes: bool = False) -> None:
    rng = np.random.default_rng(0)
    with rlrecord.Writer(path) as writer:
        for number in range(episodes):
            image = rng.integers(0, 256, (84, 84, 4), np.uint8)
            writer.write(episode(number, {"won": number % 2 == 0, "image": image.tobytes() if as_bytes else image}))


def write_bytes(path: Path, episodes: int) -> None:
    write_images(path, episodes, as_bytes=True)


def write_keys(path: Path, rows: int) -> None:
    with rlrecord.Writer(path) as writer:
        for start in range(0, rows, STEPS):
            writer.write(episode(start, {}) | {"new_infos": [{f"key{start + t}": t} for t in range(STEPS)]})


def write_counted(path: Path, files: int, id_of: Callable[[int], Any] = int) -> None:
    """A file for each batch of four episodes."""
    with mock.patch("os.fsync"), rlrecord.Writer(path, max_file_bytes=1) as writer:
        for file in range(files):
            parts = [episode(id_of(4 * file + number), {"won": True}) for number in range(4)]
            writer.write({name: np.concatenate([part[name] for part in parts]) for name in parts[0]})


def random_id(number: int) -> str:
    return uuid.uuid5(uuid.NAMESPACE_OID, str(number)).hex


def write_random(path: Path, files: int) -> None:
    write_counted(path, files, random_id)


def cpu_seconds(work: Callable[[], Any]) -> float:
    start = time.process_time()
    work()
    return time.process_time() - start


def bare_infos(path: Path) -> list[Any]:
    """Every info, with the bytes of its image if it has one."""
    found = []
    for file in map(pq.ParquetFile, sorted(path.rglob("*.parquet"))):
        for group in range(file.num_row_groups):
            texts, notes = file.read_row_group(group, ["new_infos", "_types.new_infos"]).columns
            found += map(orjson.loads, texts.to_pylist())
            found += [base64.b64decode(orjson.loads(note.as_py())["image"][-1]) for note in notes.drop_null()]
    return found


INFO_QUERIES: dict[str, Callable[[Path], Any]] = {
    "limit": bare_infos,
    "summary()": lambda path: rlrecord.open(path).summary(),
    "to_pandas()": lambda path: rlrecord.open(path).to_pandas(),
    "to_polars()": lambda path: rlrecord.open(path).to_polars(),
    "filter(final_info=...)": lambda path: rlrecord.open(path).filter(final_info={"won": True}),
    "to_pandas() of one key": lambda path: rlrecord.open(path).to_pandas("new_infos.key7"),
}


def query_infos(name: str, path: Path, warm_up: Path) -> tuple[float, int, bool]:
    """The seconds and the added memory of a query, and whether it was refused. Imports are not counted."""
    query, answers = INFO_QUERIES[name], []

    def ask() -> None:
        with contextlib.suppress(rlrecord.QueryError):
            answers.append(query(path))

    query(warm_up)
    start = time.process_time()
    _, memory = added_memory(ask)
    return time.process_time() - start, memory, not answers


def reopen(path: Path) -> list[str]:
    """The limit lists the files and asks whether each has changed."""
    times = []
    _, memory = added_memory(lambda: times.append(cpu_seconds(lambda: rlrecord.open(path))))
    with mock.patch.object(ParquetFile, "open", wraps=ParquetFile.open) as opened:
        again = cpu_seconds(lambda: rlrecord.open(path))
    limit = cpu_seconds(lambda: [entry.stat() for folder in path.glob("policy=*") for entry in os.scandir(folder)])
    first = [f"{times[0]:.2f} s", f"{memory / 1e6:.0f} MB"]
    return [*first, f"{again:.2f} s", f"{again / limit:.0f}x", f"{opened.call_count:,}"]


def look_up(path: Path, ids: list[Any]) -> list[str]:
    """The limit reads one file. Each look-up is of another episode, and reads all of it."""

    def read(data: rlrecord.Dataset, eps_id: Any) -> float:
        return cpu_seconds(lambda: next(data.filter(eps_id=eps_id).episodes()))

    data, file = rlrecord.open(path), next(path.rglob("*.parquet"))
    first, *later = (read(data, eps_id) for eps_id in ids[:-1])
    reopened = read(rlrecord.open(path), ids[-1])
    limit, median = min(cpu_seconds(lambda: pq.ParquetFile(file).read()) for _ in range(5)), np.median(later)
    return [f"{first:.2f} s", f"{median:.3f} s", f"{median / limit:.0f}x", f"{reopened:.3f} s"]


def dataset(folder: Path, write: Callable[[Path, int], None], size: int) -> Path:
    path = folder / f"{write.__name__.removeprefix('write_')}-{size}"
    if not path.exists():
        write(path.with_suffix(".draft"), size)
        path.with_suffix(".draft").rename(path)
    return path


def infos_table(folder: Path, scales: list[int]) -> None:
    of_large = ["summary()", "to_pandas()", "to_polars()", "filter(final_info=...)"]
    cases = [
        ("final infos with an image", write_images, IMAGES, of_large),
        ("final infos with 28 kB of bytes", write_bytes, IMAGES, ["summary()"]),
        ("steps with a new key", write_keys, KEYS, ["to_pandas()", "to_pandas() of one key"]),
    ]
    rows = []
    for title, write, size, names in cases:
        for scale in scales:
            paths = dataset(folder, write, size * scale), dataset(folder, write, STEPS)
            least_time, least_memory, _ = in_new_process(query_infos, "limit", *paths)
            for name in names:
                elapsed, memory, is_refused = in_new_process(query_infos, name, *paths)
                row = [f"{size * scale:,} {title}", name + ", refused" * is_refused]
                row += [f"{elapsed:.2f} s", f"{elapsed / least_time:.1f}x"]
                rows.append([*row, f"{memory / 1e6:.0f} MB", f"{memory / max(least_memory, 1):.1f}x"])
    print_table("Infos", ["Input", "Query", "Time", "Of the limit", "Added memory", "Of the limit"], rows)


def reopening_table(folder: Path, scales: list[int]) -> None:
    sizes = [FILES_OPENED * scale for scale in scales]
    rows = [[f"{size:,}", *in_new_process(reopen, dataset(folder, write_counted, size))] for size in sizes]
    print_table("Opening again", ["Files", "First", "Added memory", "Again", "Of the limit", "Footers read"], rows)


def look_up_table(folder: Path, scales: list[int]) -> None:
    rows = []
    for title, write, id_of in (("counted", write_counted, int), ("random text", write_random, random_id)):
        for size in (FILES_SEARCHED * scale for scale in scales):
            ids = [id_of(int(number)) for number in np.random.default_rng(0).choice(4 * size, 7, replace=False)]
            rows.append([f"{size:,}", title, *in_new_process(look_up, dataset(folder, write, size), ids)])
    print_table("One episode by id", ["Files", "Ids", "First", "Later", "Of the limit", "Once opened again"], rows)


def main() -> None:
    tables = {"infos": infos_table, "reopening": reopening_table, "look-up": look_up_table}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=tables, nargs="+", default=list(tables))
    parser.add_argument("--scales", type=int, nargs="+", default=[1, 10])
    parser.add_argument("--folder", type=Path)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        for table in options.only:
            tables[table](options.folder or Path(name), options.scales)


if __name__ == "__main__":
    main()
