"""The builder, with each way of running its tasks."""

import os
import time

import pytest

import rlrecord
from rlrecord.building.builder import build_dataset
from rlrecord.jobs.options import choose_runner
from rlrecord.storage.files import store
from rlrecord.storage.files.location import Location
from tests.support.rllib_json import steps, write_lines


@pytest.fixture(params=["local", "ray"])
def runner(request):
    if request.param == "ray":
        request.getfixturevalue("ray_cluster")
    return choose_runner(request.param == "ray", rlrecord.WriteError)


@pytest.fixture
def on_ray(ray_cluster):
    return choose_runner(True, rlrecord.WriteError)


def test_results_are_in_order_and_progress_adds_up(tmp_path, runner, monkeypatch):
    monkeypatch.setattr("rlrecord.ray_data.tasks._MAX_SUBMITTED", 2)

    def write(number, folder, advance):
        advance(1)
        store.put(folder / f"policy=a/{number}.parquet", [b""])
        return -number

    calls = []
    with build_dataset(tmp_path / "new", None, runner, lambda *call: calls.append(call)) as builder:
        assert (builder.compute(str, range(5)), calls) == (list("01234"), [])
        attempts = builder.attempt(write, [1, 2, 3], [10, 20, 30])
        assert ([attempt.result for attempt in attempts], calls[-1]) == ([-1, -2, -3], (60, 60))
        builder.keep(attempts[0])
        builder.keep(*builder.attempt(write, [4], [5]))
    assert (calls, calls[-1]) == (sorted(calls), (65, 65))
    assert store.find(attempts[0].folder.at(str(tmp_path))) == ["new/policy=a/1.parquet", "new/policy=a/4.parquet"]


def test_a_file_that_cannot_be_seen_leaves_nothing(tmp_path, runner):
    with (
        pytest.raises(rlrecord.WriteError, match="all nodes share"),
        build_dataset(tmp_path / "new", None, runner, None) as builder,
    ):
        builder.write_files(lambda task: ("policy=a/elsewhere.parquet", 1), [None])
    assert os.listdir(tmp_path) == []


def test_an_error_on_ray_comes_as_it_was_raised_and_stops_the_other_tasks(tmp_path, on_ray):
    started = tmp_path / "started"

    def write(fails, folder, advance):
        while not (fails and started.exists()):
            if not fails:
                store.put(folder / "policy=a/busy.parquet", [b""])
                started.touch()
            time.sleep(0.01)
        raise rlrecord.BatchError("Plain.")

    with (
        pytest.raises(rlrecord.BatchError, match=r"^Plain\.$"),
        build_dataset(tmp_path / "new", None, on_ray, None) as builder,
    ):
        builder.attempt(write, [False, True], [1, 1])
    time.sleep(0.3)
    assert os.listdir(tmp_path) == ["started"]


def test_another_error_on_ray_becomes_the_jobs(tmp_path, on_ray):
    with (
        pytest.raises(rlrecord.WriteError, match="A Ray task failed"),
        build_dataset(tmp_path / "new", None, on_ray, None) as builder,
    ):
        builder.compute(int, ["no number"])


def test_a_task_that_ray_runs_again_leaves_its_first_files_out(tmp_path, on_ray):
    died = tmp_path / "died"

    def write(task, folder, advance):
        store.put(folder / f"policy=a/{'second' if died.exists() else 'first'}.parquet", [b""])
        if not died.exists():
            died.touch()
            os._exit(1)

    with build_dataset(tmp_path / "new", None, on_ray, None) as builder:
        builder.keep(*builder.attempt(write, [None], [1]))
    assert os.listdir(tmp_path / "new" / "policy=a") == ["second.parquet"]


def test_a_task_without_steps_does_not_fail_a_conversion_on_ray(tmp_path, ray_cluster):
    write_lines(tmp_path / "json" / "a" / "1.json", steps(1))
    write_lines(tmp_path / "json" / "b" / "1.json")
    assert rlrecord.convert(tmp_path / "json", tmp_path / "new", ray=True) == rlrecord.Conversion(steps=3, files=2)
    assert (len(rlrecord.open(tmp_path / "new")), os.listdir(tmp_path / "new")) == (3, ["policy=default_policy"])
    assert rlrecord.convert(tmp_path / "json", tmp_path / "new").already_done


def test_a_conversion_to_a_url_that_the_nodes_do_not_share_fails_and_leaves_nothing(tmp_path, ray_cluster):
    source, url = write_lines(tmp_path / "a.json", steps(1)), f"memory://{tmp_path.name}/new"
    with pytest.raises(rlrecord.WriteError, match="all nodes share"):
        rlrecord.convert(source, url, ray=True)
    assert store.find(Location.parse(url).parent) == []
    assert rlrecord.convert(source, url).steps == len(rlrecord.open(url)) == 3
    store.remove_tree(Location.parse(url))
