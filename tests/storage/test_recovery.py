import errno
import fcntl
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest

import rlrecord
from rlrecord.storage import intake, writer
from rlrecord.storage.files.location import Location
from rlrecord.storage.journal import recovery, resealing
from tests.storage.steps import FailAt, before_each_step, contents, restore, states_during
from tests.support.numbered import (
    dead_journal,
    leftovers,
    let_die,
    numbered,
    numbers_by_source,
    numbers_in,
    write_numbered,
)


def recover(folder, **options):
    return [outcome[1:3] for outcome in recovery.recover_dataset(Location.parse(folder), **options)]


def damage(journal, number):
    data = bytearray(journal.read_bytes())
    data[data.index(numbered(number).parts[0].columns["obs"].tobytes())] ^= 1
    journal.write_bytes(data)
    return bytes(data)


@pytest.fixture
def half_sealed(tmp_path):
    """A folder whose writer died with one policy's file published and the other's half written."""
    with rlrecord.Writer(tmp_path / "live") as live:
        write_numbered(live, range(3))
        states = states_during(tmp_path / "live", live.flush)
    return next(state for state in states if {".parquet", ".tmp"} <= {path.suffix for path in state})


def test_it_seals_the_dead_and_leaves_the_living(tmp_path):
    with rlrecord.Writer(tmp_path) as live:
        dead_journal(tmp_path, range(3))
        live.write_batch(numbered(0, source=1))
        assert recover(tmp_path) == [("sealed", 15), ("live", 0)]
        assert recover(tmp_path, force=True) == [("live", 0)]
        live.write_batch(numbered(1, source=1))
    assert numbers_by_source(tmp_path) == {0: [0, 1, 2], 1: [0, 1]}
    assert (recover(tmp_path), leftovers(tmp_path)) == ([], [])


def test_death_at_each_step_of_recovery(tmp_path, half_sealed):
    folder = restore(half_sealed, tmp_path / "run")
    states = states_during(folder, lambda: recover(folder))
    assert len(states) > 5
    for number, state in enumerate(states):
        again = restore(state, tmp_path / str(number))
        assert numbers_in(again) == [0, 1, 2]
        recover(again)
        assert (numbers_in(again), leftovers(again)) == ([0, 1, 2], [])


@pytest.mark.parametrize("error", [OSError(errno.EIO, "Input/output error"), KeyboardInterrupt()], ids=repr)
def test_a_failure_at_each_step_of_recovery(tmp_path, half_sealed, error):
    for step in itertools.count():
        folder, fault = restore(half_sealed, tmp_path / str(step)), FailAt(step, error)
        with before_each_step(fault):
            try:
                outcomes = recover(folder)
            except (KeyboardInterrupt, rlrecord.WriteError):
                outcomes = None
        assert numbers_in(folder) == [0, 1, 2]
        if outcomes == [("sealed", 15)]:
            assert not list(folder.rglob("*.journal"))
        recover(folder)
        assert (numbers_in(folder), leftovers(folder)) == ([0, 1, 2], [])
        if not fault.has_failed:
            break
    assert step > 15


def test_several_recover_at_once(tmp_path):
    writers = [rlrecord.Writer(tmp_path) for _ in range(6)]
    for source, dying in enumerate(writers):
        write_numbered(dying, range(2), source)
        let_die(dying)
    with ThreadPoolExecutor(4) as pool:
        outcomes = list(itertools.chain(*pool.map(recover, [tmp_path] * 4)))
    assert [outcome for outcome in outcomes if outcome[0] != "live"] == [("sealed", 10)] * 6
    assert (numbers_by_source(tmp_path), leftovers(tmp_path)) == ({source: [0, 1] for source in range(6)}, [])


def test_another_recovery_replaces_the_writers_earlier_files_meanwhile(tmp_path, monkeypatch):
    dying = rlrecord.Writer(tmp_path)
    dying.write_batch(numbered(0))
    dying.flush()
    dying.write_batch(numbered(1))
    let_die(dying)
    earlier, real = {file: file.read_bytes() for file in tmp_path.rglob("*.parquet")}, resealing.policy_files

    def list_then_remove(root):
        files = real(root)
        for file in earlier:
            file.unlink(missing_ok=True)
        return files

    monkeypatch.setattr(resealing, "policy_files", list_then_remove)
    assert recover(tmp_path) == [("sealed", 5)]
    for file, content in earlier.items():
        file.write_bytes(content)
    assert numbers_in(tmp_path) == [0, 1]


def test_it_keeps_to_the_schema_of_the_writers_earlier_files(tmp_path):
    dying = rlrecord.Writer(tmp_path)
    dying.write({"x": [0.5], "y": [1]})
    dying.flush()
    dying.write({"x": [2]})
    let_die(dying)
    recover(tmp_path)
    first, second = map(pq.read_schema, tmp_path.rglob("*.parquet"))
    assert first == second
    assert pd.read_parquet(tmp_path)["x"].tolist() == [0.5, 2]


def test_files_of_an_earlier_try_that_this_one_does_not_make_are_removed(tmp_path, half_sealed):
    folder = restore(half_sealed, tmp_path / "run")
    (file,) = folder.rglob("*.parquet")
    file.with_stem(f"{file.stem}_0001").write_bytes(file.read_bytes())
    recover(folder)
    assert (numbers_in(folder), leftovers(folder)) == ([0, 1, 2], [])


def test_whole_files_are_not_replaced_from_a_journal_that_a_power_cut_shortened(tmp_path):
    with rlrecord.Writer(tmp_path) as live:
        live.write_batch(numbered(0))
        (journal,) = tmp_path.glob("_journal/*")
        synced = journal.read_bytes()
        live.write_batch(numbered(1))
    journal.parent.mkdir()
    journal.write_bytes(synced)
    assert recover(tmp_path) == [("sealed", 10)]
    assert numbers_in(tmp_path) == [0, 1]


def test_a_damaged_journal_gives_its_good_batches_and_is_kept(tmp_path, half_sealed):
    folder = restore(half_sealed, tmp_path / "run")
    (published,) = (file.read_bytes() for file in folder.rglob("*.parquet"))
    damaged = damage(next(folder.glob("_journal/*")), 1)
    for number, state in enumerate(states_during(folder, lambda: recover(folder))):
        again = restore(state, tmp_path / str(number))
        assert recover(again) in ([("salvaged", 10)], [])
        assert numbers_in(again) == [0, 2]
        assert {damaged, published} <= {file.read_bytes() for file in again.rglob("*.damaged")}


@pytest.mark.parametrize("content", [b"", b"RL", bytes(100)])
def test_a_journal_that_never_reached_the_disk(tmp_path, content):
    dead_journal(tmp_path, [0]).write_bytes(content)
    assert (recover(tmp_path), leftovers(tmp_path)) == ([("sealed", 0)], [])


def test_a_journal_of_a_newer_version_is_left_alone(tmp_path, monkeypatch):
    monkeypatch.setattr(intake, "FORMAT_VERSION", 3)
    dead_journal(tmp_path, [0])
    before = contents(tmp_path)
    (outcome,) = recovery.recover_dataset(Location.parse(tmp_path), force=True)
    assert (outcome.status, contents(tmp_path)) == ("failed", before)
    assert "Upgrade rlrecord" in outcome.detail


def test_a_half_written_file_without_its_journal_is_cleared(tmp_path, half_sealed):
    folder = restore({path: data for path, data in half_sealed.items() if path.suffix != ".journal"}, tmp_path / "run")
    (folder / "policy=a" / ".mine").write_text("not rlrecord's")
    assert (recover(folder), leftovers(folder)) == ([("cleared", 0)], ["policy=a/.mine"])


@pytest.mark.parametrize(
    ("machine", "by_a_writer", "by_the_command"),
    [
        ({"host": "container"}, True, True),
        ({"boot": "earlier"}, False, True),
        ({"host": "b", "boot": "b"}, False, False),
    ],
)
def test_who_may_take_a_journal_from_another_machine(tmp_path, monkeypatch, machine, by_a_writer, by_the_command):
    here = {"host": "a", "boot": "a"}
    monkeypatch.setattr(recovery, "this_machine", lambda: here)
    monkeypatch.setattr(writer, "this_machine", lambda: here | machine)
    journal = dead_journal(tmp_path, [0])
    rlrecord.Writer(tmp_path).close()
    assert journal.exists() != by_a_writer
    recover(tmp_path)
    assert journal.exists() != by_the_command
    recover(tmp_path, force=True)
    assert (numbers_in(tmp_path), leftovers(tmp_path)) == ([0], [])


def test_without_locks_only_force_takes_a_journal_and_a_live_writer_still_loses_nothing(tmp_path, monkeypatch):
    def flock(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "flock", flock)
    with rlrecord.Writer(tmp_path) as live:
        live.write_batch(numbered(0))
        rlrecord.Writer(tmp_path).close()
        assert recover(tmp_path) == [("unsure", 0)]
        assert recover(tmp_path, force=True) == [("sealed", 5)]
        with pytest.raises(rlrecord.WriteError, match="journal was deleted"):
            live.write_batch(numbered(1))
        live.write_batch(numbered(1))
    assert (numbers_in(tmp_path), leftovers(tmp_path)) == ([0, 1], [])


def test_a_new_writer_recovers_without_waiting_for_it(tmp_path, monkeypatch):
    journal, go, real = dead_journal(tmp_path, range(2)), threading.Event(), resealing.publish_segment
    monkeypatch.setattr(resealing, "publish_segment", lambda *args, **options: go.wait() and real(*args, **options))
    with rlrecord.Writer(tmp_path) as new:
        try:
            new.write_batch(numbered(2))
            new.flush()
            assert journal.exists()
        finally:
            go.set()
    assert (numbers_in(tmp_path), leftovers(tmp_path)) == ([0, 1, 2], [])


def test_a_new_writer_leaves_damage_to_be_seen_and_goes_on(tmp_path, caplog):
    journal = dead_journal(tmp_path, range(2))
    damaged = damage(journal, 0)
    (journal.parent / "folder.journal").mkdir()
    with rlrecord.Writer(tmp_path) as new:
        new.write({"x": np.arange(3)})
    assert journal.read_bytes() == damaged
    assert journal.name in caplog.text
    assert "rlrecord recover" in caplog.text
    assert len(pd.read_parquet(tmp_path)) == 3
