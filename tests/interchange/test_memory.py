"""Lines that do not fit in memory. The machine is made small by what it says is free."""

import gzip
import os
import subprocess
import sys
import zipfile
from unittest import mock

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import rlrecord
from rlrecord.building.tasks import TaskRunner
from rlrecord.interchange import memory
from rlrecord.interchange.rllib_files import convert
from rlrecord.interchange.rllib_files.parsing.packed import pack
from tests.support.cli import run_cli
from tests.support.rllib_json import as_lines, convert_lines, steps, write_lines

MIB = 2**20
PACKAGE = "rlrecord.interchange.rllib_files"
REFUSAL = r"it needs at least \d+ MiB more memory, but \d+ MiB are free\. Nothing was written.*--no-check-memory"


def blank(mib, rows=3):
    return np.zeros((rows, mib * MIB // rows), np.uint8)


def with_obs(obs, rows=3, **others):
    return steps(2, 0, rows, without=["new_obs"], obs=obs, **others)


def set_free(monkeypatch, mib):
    monkeypatch.setattr(memory, "free_memory", lambda: int(mib * MIB))


#: Each line takes more than 40 MiB.
TOO_LARGE = {
    "packed": lambda: with_obs(pack(blank(48))),
    "packed rows": lambda: with_obs([pack(blank(1, 1)[0])] * 48, 48),
    "packed rows of two dtypes": lambda: with_obs([pack(blank(1, 1)[0]), *[pack(blank(1, 1)[0].view(np.int8))] * 2]),
    "a packed dict": lambda: with_obs(pack({"camera": blank(18)})),
    "sequences": lambda: with_obs(pack(blank(33)), seq_lens=[3]),
    "lists": lambda: steps(2, infos=[{"path": [[1]] * 400_000}] * 3),
}


@pytest.mark.parametrize("name", TOO_LARGE)
def test_a_line_that_would_not_fit_is_refused_even_with_skip_bad(tmp_path, monkeypatch, name):
    file = write_lines(tmp_path / "a.json", steps(1, without=["obs", "new_obs"]), TOO_LARGE[name]())
    set_free(monkeypatch, 40)
    with pytest.raises(rlrecord.ConversionError, match=rf"^Cannot convert {file}, line 2: {REFUSAL}"):
        rlrecord.convert(file, tmp_path / "out", skip_bad=True)
    assert list(tmp_path.iterdir()) == [file]


def test_each_remedy_works(tmp_path, monkeypatch):
    file = write_lines(tmp_path / "a.json", steps(1, without=["obs", "new_obs"]), TOO_LARGE["packed"]())
    set_free(monkeypatch, 40)
    assert run_cli("convert", file, tmp_path / "refused").exit_code == 1
    assert "6 steps" in run_cli("convert", file, tmp_path / "anyway", "--no-check-memory").stdout
    with pytest.warns(rlrecord.RLRecordWarning, match="1 bad line"):
        assert rlrecord.convert(file, tmp_path / "without", skip_bad=True, max_line_bytes=MIB).steps == 3
    set_free(monkeypatch, 64)
    assert rlrecord.convert(file, tmp_path / "larger").steps == 6


def test_a_line_that_is_too_long_to_hold_is_refused_inside_an_archive_or_skipped_by_its_length(tmp_path, monkeypatch):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("b.json.gz", gzip.compress(as_lines(steps(1), " " * 60 * MIB, steps(3)), 1))
    set_free(monkeypatch, 0)
    with pytest.raises(rlrecord.ConversionError, match=rf"a\.zip/b\.json\.gz, line 2: {REFUSAL}"):
        rlrecord.convert(tmp_path / "a.zip", tmp_path / "out")
    with pytest.warns(rlrecord.RLRecordWarning, match="line 2: it is longer than the limit"):
        assert rlrecord.convert(tmp_path / "a.zip", tmp_path / "out", skip_bad=True, max_line_bytes=55 * MIB).steps == 6


def test_a_row_of_a_table_that_would_not_fit_is_refused(tmp_path, monkeypatch):
    pq.write_table(
        pa.table({"obs": [pack(blank(1, 1)), pack(blank(48, 1))], "rewards": [[1.0]] * 2}), tmp_path / "a.parquet"
    )
    set_free(monkeypatch, 40)
    with pytest.raises(rlrecord.ConversionError, match=rf"a\.parquet, row 2: {REFUSAL}"):
        rlrecord.convert(tmp_path / "a.parquet", tmp_path / "out", skip_bad=True)


def test_ordinary_lines_do_not_ask_what_is_free(tmp_path, monkeypatch):
    monkeypatch.delattr(memory, "free_memory")
    assert len(convert_lines(tmp_path, *[with_obs(pack(blank(3)))] * 15)["t"]) == 45


def run_out(*_, **__):
    raise pa.ArrowMemoryError("malloc failed")


@pytest.mark.parametrize(
    "function",
    [
        f"{PACKAGE}.parsing.packed._decompress",
        f"{PACKAGE}.parsing.pickles._Machine._step",
        f"{PACKAGE}.columns.gather.concatenate_typed",
        f"{PACKAGE}.task.cast_to_type",
        "rlrecord.building.bulk_writer.encode_file",
    ],
)
def test_a_memory_error_anywhere_names_the_line(tmp_path, monkeypatch, function):
    file = write_lines(tmp_path / "a.json", steps(1), steps(2, camera=pack({"left": blank(3)})), steps(3))
    monkeypatch.setattr(f"{PACKAGE}.parsing.reading._SHORT_LINE_BYTES", 0)
    monkeypatch.setattr(function, run_out)
    with pytest.raises(rlrecord.ConversionError, match=rf"{file}, line 2\b.*: memory ran out.*more memory is free"):
        rlrecord.convert(file, tmp_path / "out", skip_bad=True)
    assert list(tmp_path.iterdir()) == [file]


@pytest.mark.parametrize("function", ["_read_footer", "_numbers"])
def test_a_table_is_not_taken_for_damaged_when_memory_runs_out(tmp_path, monkeypatch, function):
    pq.write_table(pa.table({"rewards": [1.0]}), tmp_path / "a.parquet")
    monkeypatch.setattr(f"{PACKAGE}.parsing.ray_tables.{function}", run_out)
    with pytest.raises(rlrecord.ConversionError, match=r"a\.parquet, row 1: memory ran out"):
        rlrecord.convert(tmp_path / "a.parquet", tmp_path / "out", skip_bad=True)


UNDER_ULIMIT = """
import re, resource, sys
from rlrecord import convert

convert(sys.argv[1], sys.argv[3])
limit = 1024 * int(re.search(r"VmSize:\\s+(\\d+)", open("/proc/self/status").read())[1]) + 200 * 2**20
resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
convert(sys.argv[2], sys.argv[4])
"""


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux enforces the limit")
def test_memory_that_really_runs_out_under_a_ulimit_is_an_error_and_no_crash(tmp_path):
    small = write_lines(tmp_path / "small.json", steps(1))
    large = write_lines(tmp_path / "large.json", '{"rewards":[1],"infos":[{"a":[' + "[1]," * 3_000_000 + "[1]]}]}")
    command = [sys.executable, "-c", UNDER_ULIMIT, small, large, tmp_path / "first", tmp_path / "out"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert f"Cannot convert {large}, line 1: memory ran out" in result.stderr
    assert sorted(path.name for path in tmp_path.iterdir()) == ["first", "large.json", "small.json"]


def test_a_task_that_its_neighbours_left_no_memory_is_run_again_alone(tmp_path, monkeypatch):
    class CrowdedNode(TaskRunner):
        def count_cpus(self):
            return 2

        def run(self, work, tasks, on_result):
            set_free(monkeypatch, 80 / len(tasks))
            super().run(work, tasks, on_result)

    write_lines(tmp_path / "in/a/1.json", steps(1, without=["obs", "new_obs"]))
    write_lines(tmp_path / "in/b/1.json", steps(2, without=["obs", "new_obs"]))
    write_lines(tmp_path / "in/b/2.json", TOO_LARGE["packed"]())
    monkeypatch.setattr("rlrecord.jobs.convert.choose_runner", lambda *_: CrowdedNode())
    rlrecord.convert(tmp_path / "in", tmp_path / "out")
    assert sorted(rlrecord.open(tmp_path / "out").to_numpy(["eps_id"])["eps_id"]) == [1] * 3 + [2] * 6


def test_on_ray_the_node_refuses_the_line_by_name(tmp_path, monkeypatch, ray_cluster):
    real_task = convert.run_task

    def on_a_small_node(*arguments):
        with mock.patch.object(memory, "free_memory", lambda: 40 * MIB):
            return real_task(*arguments)

    write_lines(tmp_path / "in/a.json", TOO_LARGE["packed"]())
    monkeypatch.setattr(convert, "run_task", on_a_small_node)
    with pytest.raises(rlrecord.ConversionError, match=rf"^Cannot convert \S*a\.json, line 1: {REFUSAL}"):
        rlrecord.convert(tmp_path / "in", tmp_path / "out", ray=True)
    assert [path.name for path in tmp_path.iterdir()] == ["in"]


@pytest.mark.parametrize(
    ("files", "free"),
    [
        ({}, 1000 * 1024),
        ({"job/step/memory.max": "max", "job/step/memory.current": "5"}, 1000 * 1024),
        ({"job/memory.max": "900", "job/memory.current": "700", "job/step/memory.max": "max"}, 200),
        ({"memory.max": "900", "memory.current": "700", "memory.stat": "anon 9\ninactive_file 30\nactive_file 4"}, 234),
        (
            {
                "memory/old/memory.limit_in_bytes": "900",
                "memory/old/memory.usage_in_bytes": "800",
                "memory/old/memory.stat": "inactive_file 1\ntotal_inactive_file 30",
            },
            130,
        ),
    ],
)
def test_free_memory_is_the_least_that_the_machine_and_the_control_groups_leave(tmp_path, monkeypatch, files, free):
    system = {"meminfo": "MemFree: 1 kB\nMemAvailable:    1000 kB", "self/cgroup": "4:memory:/old\n0::/job/step"}
    for name, text in (system | files).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(memory, "_PROC", tmp_path)
    monkeypatch.setattr(memory, "_CGROUPS", tmp_path)
    assert memory.free_memory() == free


def test_without_proc_all_of_the_machines_memory_counts(tmp_path, monkeypatch):
    here = memory.free_memory()
    monkeypatch.setattr(memory, "_PROC", tmp_path)
    assert 0 < here <= memory.free_memory() == os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
