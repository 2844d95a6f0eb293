import errno
import gc
import hashlib
import json
import signal
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
from ray.rllib.algorithms.bc import BCConfig

import rlrecord
from rlrecord.building import bulk_writer
from rlrecord.interchange.rllib_files.columns import gather
from rlrecord.interchange.rllib_files.convert import divide, source_files
from rlrecord.storage.files import store
from rlrecord.storage.files.location import Location
from tests.support import old_stack, students
from tests.support.algorithms import built
from tests.support.cli import run_cli
from tests.support.footers import footer_of
from tests.support.rllib_json import converted, steps, write_lines, write_with_rllib


@pytest.fixture
def source(tmp_path):
    for number in (1, 2):
        write_lines(tmp_path / "json" / f"{number}.json", steps(number))
    return tmp_path / "json"


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("name", ["out", "json/out"])
def test_running_it_twice_changes_nothing(source, tmp_path, name):
    assert not rlrecord.convert(source, tmp_path / name).already_done
    before = files_in(tmp_path)
    again = rlrecord.convert(source, tmp_path / name)
    assert (again.already_done, again.steps, files_in(tmp_path)) == (True, 6, before)


def test_the_digest_is_the_first_releases(source, tmp_path):
    rlrecord.convert(source, tmp_path / "out", skip_bad=True, infos_with="obs", tuples="obs.pair")
    files = [(str(file), file.stat().st_size, str(file.stat().st_mtime_ns)) for file in sorted(source.iterdir())]
    digest = hashlib.sha256(ascii((files, (True, "obs", ["obs.pair"]))).encode()).hexdigest()[:32]
    run = footer_of(next((tmp_path / "out").rglob("*.parquet")))["run"]
    assert run["converted_from"] == {"files": 2, "digest": digest}
    assert run["converted_share"] == {"steps": 6, "bytes": sum(size for _, size, _ in files)}


def test_a_destination_that_holds_anything_else_is_left_alone(source, tmp_path):
    rlrecord.convert(source, tmp_path / "out")
    write_lines(source / "3.json", steps(3))
    before = files_in(tmp_path)
    for sources, destination in [(source, tmp_path / "out"), (source / "1.json", source / "2.json")]:
        with pytest.raises(rlrecord.ConfigError, match="already exists"):
            rlrecord.convert(sources, destination)
    with pytest.raises(rlrecord.ConversionError, match="an rlrecord file already"):
        rlrecord.convert(tmp_path / "out", tmp_path / "again")
    assert files_in(tmp_path) == before


def test_an_interrupted_conversion_leaves_nothing(source, tmp_path):
    def interrupt(done, total):
        if done == total:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        rlrecord.convert(source, tmp_path / "out", progress=interrupt)
    assert list(tmp_path.iterdir()) == [source]


def test_a_killed_conversion_leaves_no_dataset_and_imports_no_ray(source, tmp_path):
    script = """
import os, sys, rlrecord
from rlrecord.building.builder import DatasetBuilder
def die(*_):
    assert "ray" not in sys.modules and "torch" not in sys.modules
    os.kill(os.getpid(), 9)
DatasetBuilder.keep = die
rlrecord.convert(*sys.argv[1:])
"""
    assert subprocess.run([sys.executable, "-c", script, source, tmp_path / "out"]).returncode == -signal.SIGKILL
    assert not (tmp_path / "out").exists()
    assert rlrecord.convert(source, tmp_path / "out").steps == 6
    assert sorted(path.name for path in tmp_path.iterdir()) == ["json", "out"]


@pytest.mark.parametrize("refused", ["first", "last"])
def test_a_file_that_cannot_be_written_fails_the_conversion(tmp_path, monkeypatch, refused):
    monkeypatch.setattr(gather, "GATHER_BYTES", 1)
    monkeypatch.setattr(bulk_writer, "MAX_FILE_BYTES", 1)
    file = write_lines(tmp_path / "a.json", *(steps(n, 0, 500) for n in range(4)))
    put, paths = store.put, []

    def put_unless_full(target, buffers):
        if target.name.endswith(".parquet"):
            paths.append(target.name)
            if len(paths) == {"first": 1, "last": 4}[refused]:
                raise OSError(errno.ENOSPC, "No space left on device")
        put(target, buffers)

    monkeypatch.setattr(store, "put", put_unless_full)
    with pytest.raises(rlrecord.WriteError, match="No space left"):
        rlrecord.convert(file, tmp_path / "out")
    assert list(tmp_path.iterdir()) == [file]
    assert rlrecord.convert(file, tmp_path / "out").steps == len(rlrecord.open(tmp_path / "out")) == 2000


def test_progress_runs_up_to_the_size_of_the_files(tmp_path):
    file = write_lines(tmp_path / "a.json", *(steps(n, 0, 500) for n in range(150)))
    calls = []
    rlrecord.convert(file, tmp_path / "out", progress=lambda *call: calls.append(call))
    assert calls == sorted(calls) and len(set(calls)) > 3 and calls[-1] == (file.stat().st_size,) * 2


def test_memory_does_not_follow_the_file(tmp_path, monkeypatch):
    monkeypatch.setattr(gather, "GATHER_BYTES", 2**16)
    monkeypatch.setattr(bulk_writer, "MAX_FILE_BYTES", 2**17)
    peaks = []
    for lines in (20, 200):
        file = write_lines(tmp_path / f"{lines}.json", *(steps(n, 0, 2, text=["x" * 20_000] * 2) for n in range(lines)))
        tracemalloc.start()
        converted_steps = rlrecord.convert(file, tmp_path / f"out{lines}").steps
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        assert converted_steps == 2 * lines
    assert peaks[1] < 1.3 * peaks[0]


@pytest.mark.parametrize("options", [{"infos_with": "next"}, {"max_line_bytes": 0}])
def test_bad_options(source, tmp_path, options):
    with pytest.raises(rlrecord.ConfigError, match=next(iter(options))):
        rlrecord.convert(source, tmp_path / "out", **options)


def test_the_command(source, tmp_path):
    bad = write_lines(tmp_path / "bad.json", "\x1b[31m{", steps(3))
    failed = run_cli("convert", source, bad, tmp_path / "out")
    assert failed.exit_code == 1 and "bad.json, line 1" in failed.stderr and "\x1b" not in failed.stderr
    done = run_cli("convert", source, bad, tmp_path / "out", "--skip-bad")
    assert done.stdout == f"Converted 9 steps from 3 files into {tmp_path / 'out'}. Skipped 1 bad line.\n"
    again = run_cli("convert", source, bad, tmp_path / "out", "--skip-bad", "--json")
    assert json.loads(again.stdout)["already_done"]


def test_a_folder_of_json_says_to_convert_it(source):
    with pytest.raises(rlrecord.DatasetNotFoundError, match="rlrecord convert"):
        rlrecord.open(source)
    for config in (BCConfig(), old_stack.old_stack(BCConfig)):
        with pytest.raises(rlrecord.DatasetNotFoundError, match="rlrecord convert"):
            rlrecord.replay(config, source)


@pytest.mark.parametrize("stack", ["old", "new"])
def test_a_converted_dataset_teaches_what_its_json_showed(tmp_path, ray_cluster, stack):
    """As an early version wrote it: with `dones`, without `t`, and beginning in the middle of an episode."""
    columns = old_stack.scripted([20] * 50)
    columns |= {"dones": columns["terminateds"], "prev_rewards": np.where(columns["t"], -1.0, 0)}
    columns = old_stack.without(columns, "t", "terminateds", "truncateds") | {"infos": np.array([{}] * 1000)}
    batches = [{name: rows[start : start + 100] for name, rows in columns.items()} for start in range(5, 1000, 100)]
    data = converted(write_with_rllib(tmp_path / "json", batches))
    assert data.summary()["length"].tolist() == [15] + [20] * 49
    config = old_stack.old_stack(BCConfig, lr=0.02) if stack == "old" else students.small(BCConfig())
    config.environment(observation_space=old_stack.OBSERVATIONS, action_space=old_stack.CHOICES)
    with built(rlrecord.replay(config, data)) as algorithm:
        for _ in range(40):
            algorithm.train()
        obs = old_stack.scripted([200], seed=1)["obs"]
        if stack == "old":
            chosen = old_stack.greedy(algorithm, obs)
        else:
            chosen = students.outputs(students.module_of(algorithm), obs).argmax(axis=1)
    assert (chosen == old_stack.teacher(obs)).mean() > 0.9


def write_workers(folder):
    """Worker 1 has no `t` and goes on from file to file. Worker 2's last file has a wider type and a new column."""
    for part in range(3):
        name = f"output-2021-01-01_00-00-0{part}_worker-{{}}_{part}.json"
        write_lines(folder / name.format(1), steps(1, 2 * part, 2 * part + 2, ends=part == 2, without=["t"]))
        write_lines(
            folder / name.format(2), steps(2 + part, **({"rewards": [0.1] * 3, "x": [[1]] * 3} if part == 2 else {}))
        )
    return folder


def test_files_that_continue_each_other_stay_in_one_task(tmp_path):
    files = source_files([Location.parse(write_workers(tmp_path / "json"))], Location.parse(tmp_path / "out"))
    tasks = [[file.location.name[-8:-5] for file in task] for task in divide(files, 8, 2**20)]
    assert tasks == [["1_0", "1_1", "1_2"], ["2_0"], ["2_1"], ["2_2"]]


def test_a_ray_cluster_gives_the_same_dataset(tmp_path, ray_cluster):
    source = write_workers(tmp_path / "json")
    assert run_cli("convert", source, tmp_path / "ray", "--ray").exit_code == 0
    here, there = (
        data.to_arrow()
        .drop_columns(["writer_id", "batch_id", "written_at"])
        .sort_by([("eps_id", "ascending"), ("t", "ascending")])
        for data in (converted(source), rlrecord.open(tmp_path / "ray"))
    )
    assert here.select(there.column_names).equals(there)
    assert len(set(rlrecord.open(tmp_path / "ray").to_numpy()["writer_id"])) > 1

    write_lines(source / "bad.json", "{}")
    with pytest.raises(rlrecord.ConversionError, match=r"^Cannot convert .*bad\.json, line 1"):
        rlrecord.convert(source, tmp_path / "failed", ray=True)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["json", "json.out", "ray"]


def test_tasks_that_nest_a_value_differently_are_refused(tmp_path, ray_cluster):
    write_lines(tmp_path / "json" / "a" / "1.json", steps(1))
    write_lines(tmp_path / "json" / "b" / "1.json", steps(2, obs={"a": [1, 2, 3]}))
    with pytest.raises(rlrecord.ConversionError, match=r"obs of policy .* is nested in one way"):
        rlrecord.convert(tmp_path / "json", tmp_path / "out", ray=True)


def test_writing_starts_before_the_source_ends_and_loses_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr("rlrecord.building.bulk_writer._LEAST_EARLY_BYTES", 1)
    source = [write_lines(tmp_path / str(n) / "a.json", steps(n)) for n in range(8)]
    rlrecord.convert(source, tmp_path / "out")
    assert len(list((tmp_path / "out").rglob("*.parquet"))) == 2
    assert rlrecord.open(tmp_path / "out").to_numpy()["eps_id"].tolist() == sorted(list(range(8)) * 3)
    assert rlrecord.convert(source, tmp_path / "out").already_done


@pytest.mark.parametrize("is_enabled", [True, False])
def test_garbage_collection_is_left_as_it_was_after_a_failure(tmp_path, is_enabled):
    (gc.enable if is_enabled else gc.disable)()
    try:
        with pytest.raises(rlrecord.ConversionError):
            rlrecord.convert(write_lines(tmp_path / "a.json", steps(1), "broken"), tmp_path / "out")
        assert gc.isenabled() is is_enabled
    finally:
        gc.enable()
