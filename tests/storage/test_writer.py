import copy
import errno
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest

import rlrecord
from rlrecord.storage.journal import sealer
from tests.storage.steps import before_each_step, eventually
from tests.support.footers import footer_of
from tests.support.numbered import leftovers, numbered, numbers_by_source, numbers_in, run_python, write_numbered


def files_of(folder, policy="a"):
    return sorted(folder.glob(f"policy={policy}/*.parquet"))


class Gate:
    """Stands before each seal: holds it until opened, then raises `error` if there is one."""

    def __init__(self, monkeypatch):
        self.opened, self.error = threading.Event(), None
        real = sealer.publish_segment

        def publish(*arguments, **options):
            self.opened.wait()
            if self.error:
                raise self.error
            return real(*arguments, **options)

        monkeypatch.setattr(sealer, "publish_segment", publish)


@pytest.fixture
def gate(monkeypatch):
    gate = Gate(monkeypatch)
    yield gate
    gate.opened.set()


def test_a_batch_can_be_read_as_soon_as_it_is_written(tmp_path):
    with rlrecord.Writer(tmp_path) as writer:
        for number in range(3):
            writer.write_batch(numbered(number))
            assert numbers_in(tmp_path) == list(range(number + 1))
        assert not files_of(tmp_path)
    assert numbers_in(tmp_path) == [0, 1, 2]
    assert leftovers(tmp_path) == []


def test_it_seals_by_size(tmp_path):
    with rlrecord.Writer(tmp_path, max_file_bytes=100_000) as writer:
        for number in range(10):
            writer.write({"x": np.full(3000, number)}, policy_id="a")
    assert [len(pd.read_parquet(file)) for file in files_of(tmp_path)] == [12000, 12000, 6000]
    assert pd.read_parquet(tmp_path)["x"].tolist() == np.repeat(range(10), 3000).tolist()


def test_it_seals_before_a_footer_can_outgrow_its_limit(tmp_path, monkeypatch):
    monkeypatch.setattr("rlrecord.storage.writer.MAX_PARTS", 6)
    with rlrecord.Writer(tmp_path) as writer:
        write_numbered(writer, range(7))
    assert [len(footer_of(file)["row_groups"][0]) for file in files_of(tmp_path)] == [3, 3, 1]


def test_an_idle_writer_seals_by_age(tmp_path):
    with rlrecord.Writer(tmp_path, max_age_s=0.05) as writer:
        for count in (1, 2):
            writer.write_batch(numbered(count))
            assert eventually(lambda: not (tmp_path / "_journal").exists())
            assert len(files_of(tmp_path)) == count


def test_flush_seals_unless_told_not_to(tmp_path):
    with rlrecord.Writer(tmp_path) as writer:
        writer.flush()
        writer.write_batch(numbered(0))
        writer.flush(seal=False)
        assert not files_of(tmp_path)
        writer.flush()
        writer.flush()
        assert len(files_of(tmp_path)) == 1
        assert leftovers(tmp_path) == []


def test_close_can_be_repeated_and_ends_writing(tmp_path):
    writer = rlrecord.Writer(tmp_path)
    writer.write_batch(numbered(0))
    writer.close()
    writer.close()
    writer.flush()
    assert writer.closed
    with pytest.raises(rlrecord.WriteError, match="is closed"):
        writer.write_batch(numbered(1))
    assert numbers_in(tmp_path) == [0]


def test_a_writer_without_batches_leaves_an_empty_folder(tmp_path):
    rlrecord.Writer(tmp_path / "a" / "b").close()
    assert list((tmp_path / "a" / "b").iterdir()) == []


@pytest.mark.parametrize("shape", [(4, 2), (4, 600, 600)])
def test_it_takes_its_own_copy(tmp_path, shape):
    obs, info = np.ones(shape, np.uint8), {"seen": [1]}
    with rlrecord.Writer(tmp_path) as writer:
        writer.write({"obs": obs, "infos": [info] * 4})
        obs[:] = 7
        info["seen"].append(2)
    found = rlrecord.open(tmp_path).to_numpy()
    assert (found["obs"] == 1).all()
    assert list(found["infos"]) == [{"seen": [1]}] * 4


def test_a_full_queue_holds_the_caller_back_and_drops_nothing(tmp_path, gate):
    written = []

    def write():
        for number in range(10):
            writer.write({"x": np.full(1000, number)})
            written.append(number)

    with rlrecord.Writer(tmp_path, max_file_bytes=1, max_pending_bytes=20_000) as writer:
        thread = threading.Thread(target=write)
        thread.start()
        assert eventually(lambda: len(written) >= 3)
        thread.join(0.2)
        held_at = len(written)
        gate.opened.set()
        thread.join()
    assert held_at == 3  # Of 8,000 bytes each: the fourth finds the queue over its limit.
    assert rlrecord.open(tmp_path).to_numpy()["x"].tolist() == np.repeat(range(10), 1000).tolist()


@pytest.mark.parametrize("call", ["write", "flush", "close"])
def test_a_failed_seal_is_raised_by_the_next_call(tmp_path, gate, call):
    gate.error = OSError(errno.EIO, "Input/output error")
    gate.opened.set()
    writer = rlrecord.Writer(tmp_path, max_file_bytes=1)
    writer.write_batch(numbered(0))
    assert eventually(lambda: writer._sealer._failure)
    with pytest.raises(rlrecord.WriteError, match=r"Input/output error.*rlrecord recover"):
        writer.write_batch(numbered(1)) if call == "write" else getattr(writer, call)()
    assert numbers_in(tmp_path) == [0]
    if call != "close":
        assert eventually(lambda: writer._sealer._failure)  # The retry has failed too.
        gate.error = None
        writer.flush()
        writer.write_batch(numbered(1))
        writer.close()
        assert (numbers_in(tmp_path), leftovers(tmp_path)) == ([0, 1], [])
    assert writer.closed


def test_close_tells_of_a_failure_that_passed(tmp_path, gate):
    gate.error = OSError(errno.EIO, "Input/output error")
    gate.opened.set()
    writer = rlrecord.Writer(tmp_path, max_file_bytes=1)
    writer.write_batch(numbered(0))
    assert eventually(lambda: writer._sealer._failure)
    gate.error = None
    with pytest.warns(rlrecord.RLRecordWarning, match="Input/output error.*Nothing is lost"):
        writer.close()
    assert (numbers_in(tmp_path), leftovers(tmp_path)) == ([0], [])


def test_threads_share_a_writer(tmp_path):
    def work(source):
        for number in range(30):
            writer.write_batch(numbered(number, source))
            if number % 10 == source:
                writer.flush(seal=bool(source % 2))

    with rlrecord.Writer(tmp_path, max_file_bytes=20_000) as writer, ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    assert numbers_by_source(tmp_path) == {source: list(range(30)) for source in range(4)}
    assert leftovers(tmp_path) == []


def test_a_write_that_races_close_is_refused_rather_than_left_behind(tmp_path, gate):
    writer = rlrecord.Writer(tmp_path)
    writer.write_batch(numbered(0))
    closing = threading.Thread(target=writer.close)
    closing.start()
    assert eventually(lambda: writer._sealer.current is None)
    with pytest.raises(rlrecord.WriteError, match="is closed"):
        writer.write_batch(numbered(1))
    gate.opened.set()
    closing.join()
    assert (numbers_in(tmp_path), leftovers(tmp_path)) == ([0], [])


def test_a_writer_that_is_never_closed_is_sealed_at_exit(tmp_path):
    run_python("write_numbered(rlrecord.Writer(path), range(3))", tmp_path)
    assert (numbers_in(tmp_path), leftovers(tmp_path)) == ([0, 1, 2], [])


@pytest.mark.parametrize("below", ["", "run"])
def test_a_file_in_the_way(tmp_path, below):
    (tmp_path / "file").write_text("mine")
    with pytest.raises(rlrecord.WriteError, match=r"Cannot write to .*file.*Choose a folder"):
        rlrecord.Writer(tmp_path / "file" / below)
    assert (tmp_path / "file").read_text() == "mine"


def test_a_folder_that_refuses_files_is_reported_at_once(tmp_path):
    def refuse(name, arguments):  # Permissions do not bind root.
        if name == "open" and arguments[1] & (os.O_WRONLY | os.O_RDWR):
            raise OSError(errno.EROFS, "Read-only file system")

    with before_each_step(refuse), pytest.raises(rlrecord.WriteError, match=f"{tmp_path}: Read-only file system"):
        rlrecord.Writer(tmp_path)


@pytest.mark.parametrize(
    "options",
    [
        {"max_file_bytes": 0},
        {"max_age_s": float("nan")},
        {"max_pending_bytes": "1"},
        {"metadata": [1]},
        {"storage_options": 1},
    ],
)
def test_bad_options(tmp_path, options):
    with pytest.raises(rlrecord.ConfigError, match=next(iter(options))):
        rlrecord.Writer(tmp_path, **options)


def test_it_cannot_be_copied(tmp_path):
    with rlrecord.Writer(tmp_path) as writer, pytest.raises(TypeError, match="Open one in each process"):
        copy.deepcopy(writer)


def test_odd_policy_ids_stay_apart_and_inside_the_dataset(tmp_path):
    ids = ["../up", "a/b", "", ".", "_hidden", "A", "a", "naïve 策", "100%", "x=y", "*", "a\nb", 7, "7", -1]
    with rlrecord.Writer(tmp_path / "run") as writer:
        for number, policy_id in enumerate(ids):
            writer.write({"x": [number]}, policy_id=policy_id)
        with pytest.raises(rlrecord.BatchError, match="too long"):
            writer.write({"x": [0]}, policy_id="策" * 40)
    assert os.listdir(tmp_path) == ["run"]
    assert leftovers(tmp_path / "run") == []
    table = rlrecord.open(tmp_path / "run").to_arrow().sort_by("x")
    assert table["policy_id"].to_pylist() == list(map(str, ids))


def test_metadata_that_json_lacks_is_not_nulled(tmp_path):
    given = {"mean": np.arange(376.0), "clip": {"at": float("inf")}, "seed": 2**100, "out": tmp_path, "n": np.int8(3)}
    with rlrecord.Writer(tmp_path, metadata=given) as writer:
        writer.write({"rewards": [1.0]})
    expected = {"mean": list(range(376)), "clip": {"at": "inf"}, "seed": str(2**100), "out": str(tmp_path), "n": 3}
    assert rlrecord.open(tmp_path).metadata["user"] == expected


@pytest.mark.parametrize("words", ["an object", "an Env", "a Sensor", "a UUID"])
def test_the_warning_for_an_unstorable_value_has_the_article_of_its_type(tmp_path, words):
    value = type(words.split()[1], (), {})()
    with pytest.warns(rlrecord.RLRecordWarning, match=f"x holds {words},"), rlrecord.Writer(tmp_path) as writer:
        writer.write({"infos": [{"x": value}]})
