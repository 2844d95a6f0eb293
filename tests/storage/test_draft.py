import contextlib
import os
import shutil

import pytest

import rlrecord
from rlrecord.building.builder import build_dataset
from rlrecord.building.draft import new_draft
from rlrecord.building.tasks import TaskRunner
from rlrecord.storage.files.location import Location
from tests.storage.steps import restore, states_during
from tests.support.numbered import leftovers, numbers_in, write_numbered


@contextlib.contextmanager
def new_dataset(dest, storage_options=None):
    with new_draft(Location.parse(dest, storage_options)) as draft:
        yield draft.files


def fill(folder, numbers=range(2), **options):
    with rlrecord.Writer(str(folder), **options) as writer:
        write_numbered(writer, numbers)


def make(dest, **options):
    with new_dataset(dest, **options) as draft:
        fill(draft, **options)


@pytest.mark.parametrize("exists", [False, True])
def test_death_at_each_step_leaves_all_or_nothing(tmp_path, exists):
    (tmp_path / "disk" / ("dest" if exists else "")).mkdir(parents=True)
    states = states_during(tmp_path / "disk", lambda: make(tmp_path / "disk" / "dest"))
    assert os.listdir(tmp_path / "disk") == ["dest"]
    assert leftovers(tmp_path / "disk" / "dest") == []
    for number, state in enumerate(states):
        dest = restore(state, tmp_path / str(number)) / "dest"
        if not numbers_in(dest):
            make(dest)
            assert (os.listdir(dest.parent), leftovers(dest)) == (["dest"], [])
        assert numbers_in(dest) == [0, 1]


@pytest.mark.parametrize("exists", [False, True])
def test_a_failure_leaves_nothing(tmp_path, exists):
    with pytest.raises(KeyboardInterrupt), new_dataset(tmp_path if exists else tmp_path / "dest") as draft:
        fill(draft)
        raise KeyboardInterrupt
    assert os.listdir(tmp_path) == []


@pytest.mark.parametrize("dest", ["", "mine"])
def test_a_destination_that_holds_anything_is_refused(tmp_path, dest):
    (tmp_path / "mine").write_text("mine")
    with pytest.raises(rlrecord.ConfigError, match="already exists"):
        make(tmp_path / dest)
    assert os.listdir(tmp_path) == ["mine"]


def test_two_at_once(tmp_path):
    with new_dataset(tmp_path / "dest") as draft:
        fill(draft)
        with pytest.raises(rlrecord.ConfigError, match="Another program is writing"):
            make(tmp_path / "dest")
        make(tmp_path / "other")
    assert numbers_in(tmp_path / "dest") == [0, 1]


def test_a_draft_that_was_removed_and_begun_again_is_not_published(tmp_path):
    with pytest.raises(rlrecord.WriteError, match="removed by another"), new_dataset(tmp_path / "dest") as draft:
        fill(draft)
        shutil.rmtree(draft.parent.path)
        fill(draft, [2])
    assert os.listdir(tmp_path) == []


def test_only_the_attempt_that_is_kept_counts(tmp_path):
    def write(has_steps, folder, advance):
        if has_steps:
            fill(folder)

    with build_dataset(tmp_path / "dest", None, TaskRunner(), None) as builder:
        _, kept, empty = builder.attempt(write, [True, True, False], [1] * 3)
        builder.keep(kept)
        builder.keep(empty)
    assert (numbers_in(tmp_path / "dest"), leftovers(tmp_path / "dest")) == ([0, 1], [])


def test_a_draft_that_lost_a_kept_attempt_is_not_published(tmp_path):
    with (
        pytest.raises(rlrecord.WriteError, match="removed by another"),
        build_dataset(tmp_path / "dest", None, TaskRunner(), None) as builder,
    ):
        for attempt in builder.attempt(lambda _, folder, advance: fill(folder), [0, 1], [1, 1]):
            builder.keep(attempt)
        shutil.rmtree(attempt.folder.path)
    assert os.listdir(tmp_path) == []


def test_on_an_object_store(s3):
    url, options = f"{s3.url}/dest", s3.storage_options
    s3.fail("PUT", "dest/policy=b", denied=True)
    with pytest.raises(rlrecord.WriteError):
        make(url, storage_options=options)
    with pytest.raises(rlrecord.DatasetNotFoundError, match="is unfinished"):
        rlrecord.open(url, storage_options=options)
    s3.heal()
    make(url, storage_options=options)
    assert numbers_in(url, options) == [0, 1]
    assert [key.split("/")[1] for key in s3.files()] == ["policy=a", "policy=b"]
    with pytest.raises(rlrecord.ConfigError, match="already exists"):
        make(url, storage_options=options)
