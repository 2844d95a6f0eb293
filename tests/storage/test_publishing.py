"""Whatever fails in the last step of `convert` and `compact`, the finished files stay and can be published."""

import contextlib
import errno
import itertools
import json
import os
import re
import shlex
import shutil
from pathlib import Path

import fsspec
import pytest

import rlrecord
from rlrecord.building.builder import build_dataset
from rlrecord.building.leftovers import prefix_beside
from rlrecord.building.publishing import publish_kept
from rlrecord.building.tasks import TaskRunner
from rlrecord.storage.files import store
from rlrecord.storage.files.location import Location
from tests.storage.steps import FailAt, before_each_step, contents, restore, states_during
from tests.support.cli import run_cli
from tests.support.numbered import leftovers, numbers_in, write_numbered
from tests.support.rllib_json import steps, write_lines
from tests.support.s3 import SECRET


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    """Datasets with the batches 0 and 1, and with the batch 7."""
    folders = [tmp_path_factory.mktemp("recorded") for _ in range(2)]
    for folder, numbers in zip(folders, [[0, 1], [7]], strict=True):
        with rlrecord.Writer(folder) as writer:
            write_numbered(writer, numbers)
    return folders


@pytest.fixture
def build(recorded, monkeypatch):
    """Runs a job that keeps one of `recorded` and drops the other. It calls `when_finished` just before publishing."""
    monkeypatch.setattr(store, "RETRY_PAUSES_S", ())
    monkeypatch.setattr(os, "fsync", lambda fd: None)

    def copy(source, folder, advance):
        for file in source.glob("*/*"):
            store.put(folder / str(file.relative_to(source)), [file.read_bytes()])

    def build(destination, when_finished=lambda: None, options=None, keep=0):
        with build_dataset(destination, options, TaskRunner(), None) as builder:
            builder.keep(builder.attempt(copy, recorded, [1, 1])[keep])
            when_finished()

    return build


def command_in(message):
    """The arguments of the command that a message tells the user to run."""
    return shlex.split(re.search("run: rlrecord (publish .*)", str(message))[1])


def follow(command, **options):
    result = run_cli(*command, **options)
    assert (result.exit_code, result.stderr) == (0, "")


def refuse_renames(patch, is_refused, code):
    """Make each rename for which `is_refused(source, target)` fail."""
    real = os.rename

    def rename(source, target):
        if is_refused(Path(source), Path(target)):
            raise OSError(code, os.strerror(code))
        real(source, target)

    patch.setattr(os, "rename", rename)
    patch.setattr(os, "replace", rename)


def interrupted(build, destination):
    """The command that completes a job which had moved one of its two files into an empty folder."""
    destination.mkdir()
    with pytest.MonkeyPatch.context() as patch, pytest.raises(rlrecord.WriteError) as caught:
        refuse_renames(patch, lambda _, target: target.parent == destination / "policy=b", errno.EIO)
        build(destination)
    assert len(list(destination.glob("policy=*/*"))) == 1
    return command_in(caught.value)


@pytest.mark.parametrize("code", [errno.EMFILE, errno.ENOTSUP])
def test_convert_and_compact_where_only_files_can_be_renamed(tmp_path, recorded, monkeypatch, code):
    source = write_lines(tmp_path / "a.json", steps())
    refuse_renames(monkeypatch, lambda source, _: source.is_dir(), code)
    rlrecord.convert(source, tmp_path / "converted")
    rlrecord.compact(recorded[0], tmp_path / "compacted")
    assert rlrecord.open(tmp_path / "converted").to_numpy()["rewards"].tolist() == [0.5, 1.5, 2.5]
    assert sorted(rlrecord.open(tmp_path / "compacted").to_numpy(["number"])["number"]) == [0] * 5 + [1] * 5
    assert sorted(os.listdir(tmp_path)) == ["a.json", "compacted", "converted"]
    assert leftovers(tmp_path / "converted") == leftovers(tmp_path / "compacted") == []


@pytest.mark.parametrize("exists", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("error", [OSError(errno.EIO, "Input/output error"), KeyboardInterrupt()], ids=["EIO", "^C"])
def test_a_failure_at_each_step_of_publishing(tmp_path, build, caplog, exists, error):
    commands = []
    for step in itertools.count():
        destination, fault = tmp_path / str(step) / "new data", FailAt(step, error)
        (destination if exists else destination.parent).mkdir(parents=True)
        caplog.clear()
        told = ""
        try:
            with contextlib.ExitStack() as stack:
                build(destination, lambda: stack.enter_context(before_each_step(fault)))  # noqa: B023
        except type(error) as caught:
            told = f"{caught}{caplog.text}"
        assert numbers_in(destination) in ([], [0, 1])
        if "publish" in told:
            commands.append(command_in(told))
            publish_kept(*map(Location.parse, commands[-1][1:3]), "".join(commands[-1][4:]).split(","))
            assert (os.listdir(destination.parent), leftovers(destination)) == (["new data"], [])
        assert numbers_in(destination) == [0, 1]
        assert len(list(destination.parent.rglob("*.parquet"))) == 2
        if not fault.has_failed:
            break
    assert {"--finished" in command for command in commands} == {False, True}


@pytest.mark.parametrize("exists", [False, True])
def test_death_at_each_step_of_publishing(tmp_path, build, exists):
    (tmp_path / "disk" / ("dest" if exists else "")).mkdir(parents=True)
    states = states_during(tmp_path / "disk", lambda: build(tmp_path / "disk" / "dest"))
    first = next(number for number, state in enumerate(states) if any(path.name == ".manifest" for path in state))
    for number, state in enumerate(states[first:]):
        folder = restore(state, tmp_path / str(number))
        assert numbers_in(folder / "dest") in ([], [0, 1])
        for manifest in list(folder.rglob(".manifest")):
            publish_kept(Location.parse(manifest.parent), Location.parse(folder / "dest"))
        assert numbers_in(folder / "dest") == [0, 1]


@pytest.mark.parametrize("exists", [False, True])
def test_a_destination_that_appears_meanwhile(tmp_path, recorded, build, caplog, exists):
    destination = tmp_path / "dest"
    if exists:
        destination.mkdir()
    with pytest.raises(rlrecord.ConfigError, match="already exists") as caught:
        build(destination, lambda: shutil.copytree(recorded[1], destination, dirs_exist_ok=True))
    command = command_in(caught.value)
    before = contents(tmp_path)
    with pytest.raises(rlrecord.ConfigError, match="already exists"):
        build(destination)
    assert "already exists" in run_cli(*command).stderr
    assert (contents(tmp_path), command_in(caplog.text)) == (before, command)
    follow([*command[:2], tmp_path / "other"])
    assert (numbers_in(destination), numbers_in(tmp_path / "other")) == ([7], [0, 1])
    assert (sorted(os.listdir(tmp_path)), leftovers(destination)) == (["dest", "other"], [])


def test_a_rerun_with_other_inputs_publishes_only_its_own_files(tmp_path, build, caplog):
    command = interrupted(build, tmp_path / "dest")
    build(tmp_path / "dest", keep=1)
    assert (numbers_in(tmp_path / "dest"), leftovers(tmp_path / "dest")) == ([7], [])
    assert command_in(caplog.text) == command
    assert "There is no draft" in run_cli(*command).stderr


def test_a_rerun_that_fails_leaves_the_finished_draft(tmp_path, build):
    command = interrupted(build, tmp_path / "dest")
    with pytest.raises(ZeroDivisionError):
        build(tmp_path / "dest", lambda: 1 / 0)
    follow(command)
    assert (numbers_in(tmp_path / "dest"), leftovers(tmp_path / "dest")) == ([0, 1], [])


def test_what_publish_refuses(tmp_path, recorded, build):
    _, draft, destination = interrupted(build, tmp_path / "dest")
    (unfinished := tmp_path / ".0123456789ab.draft").mkdir()
    before = contents(tmp_path)
    for paths, problem in {
        (draft, tmp_path / "other"): "If they went to another destination",
        (draft, f"{draft}/inside"): "must be outside",
        (draft, "memory://other"): "on the same file system",
        (recorded[0], tmp_path / "other"): "There is no draft",
        (unfinished, tmp_path / "other"): "was not finished",
        (unfinished, tmp_path / "other", "--finished", "files"): "removed by another program",
    }.items():
        assert problem in run_cli("publish", *paths).stderr
    assert contents(tmp_path) == before
    for file in Path(draft).glob("*/policy=b/*"):
        os.truncate(file, 100)
    assert "1 of the 2 files" in run_cli("publish", draft, destination).stderr
    assert numbers_in(destination) == []


@pytest.mark.parametrize("lost", ["everything", "a copy", "a delete"])
def test_a_connection_that_drops(s3, build, lost):
    url = f"{s3.url}/dest"
    faults = {
        "everything": [("GET", ""), ("HEAD", ""), ("PUT", ""), ("DELETE", "")],
        "a copy": [("PUT", "dest/policy=b")],
        "a delete": [("DELETE", "policy=a")],
    }[lost]
    with pytest.MonkeyPatch.context() as patch, pytest.raises(rlrecord.WriteError) as caught:
        patch.setattr("s3fs.S3FileSystem.retries", 1)
        build(url, lambda: [s3.fail(*fault) for fault in faults], s3.storage_options)
    s3.heal()
    assert numbers_in(url, s3.storage_options) == []
    assert SECRET not in str(caught.value)
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(fsspec.config.conf, "s3", s3.storage_options)
        follow(command_in(caught.value))
    assert numbers_in(url, s3.storage_options) == [0, 1]
    assert [key.split("/")[1] for key in s3.files()] == ["policy=a", "policy=b"]


def test_a_copy_that_comes_out_short_keeps_its_source(tmp_path, monkeypatch):
    source = Location.parse(f"memory://{tmp_path.name}/source")
    store.put(source, [b"whole"])
    monkeypatch.setattr(store, "RETRY_PAUSES_S", ())
    monkeypatch.setattr(type(source.fs), "cp_file", lambda fs, _, target: fs.pipe_file(target, b"wh"))
    with pytest.raises(OSError, match="has 2 bytes, but its source has 5"):
        store.move(source, source.parent / "target")
    assert store.get(source) == b"whole"


@pytest.mark.parametrize("is_beside", [False, True])
def test_what_the_release_left_is_cleared(tmp_path, recorded, build, is_beside):
    destination = tmp_path / "dest"
    if is_beside:
        shutil.copytree(recorded[1], tmp_path / f"{prefix_beside(Location.parse(destination))}.0123456789ab.draft")
    else:
        draft = shutil.copytree(recorded[1], destination / ".0123456789ab.draft")
        names = [str(path.relative_to(draft)) for path in draft.glob("*/*")]
        (destination / "_journal").mkdir()
        (destination / "_journal" / "0123456789ab.unfinished").write_text(json.dumps(names))
        (draft / "policy=a").rename(destination / "policy=a")
    build(destination)
    assert (numbers_in(destination), leftovers(destination), os.listdir(tmp_path)) == ([0, 1], [], ["dest"])


def test_the_empty_folders_of_a_hierarchical_bucket_are_not_in_the_way(tmp_path, build):
    url = f"memory://{tmp_path.name}/dest"
    for folder in ("_journal", "policy=a", ".0123456789ab.draft/policy=a"):
        fsspec.filesystem("memory").makedirs(f"{url}/{folder}")
    build(url)
    assert numbers_in(url) == [0, 1]


def test_objects_that_stand_for_folders_are_not_in_the_way(s3, build):
    for folder in ("dest/", "dest/_journal/", "dest/policy=a/"):
        s3.fs.call_s3("put_object", Bucket=s3.name, Key=folder)
    build(f"{s3.url}/dest", options=s3.storage_options)
    assert numbers_in(f"{s3.url}/dest", s3.storage_options) == [0, 1]
