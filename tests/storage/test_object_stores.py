import json
import logging
import multiprocessing
import os
import shutil
import sys
import threading
import traceback

import fsspec
import numpy as np
import pyarrow.parquet as pq
import pytest
from fsspec.implementations.memory import MemoryFileSystem

import rlrecord
from rlrecord.jobs.compaction.compact import compact
from rlrecord.jobs.recover import recover
from rlrecord.jobs.verification.verify import verify
from rlrecord.storage.files import store
from rlrecord.storage.files.location import Location, redact
from tests.storage.steps import eventually
from tests.support.numbered import dead_journal, numbered, numbers_in, run_python, start_python, write_numbered
from tests.support.s3 import KEY, SECRET


class Run:
    """A dataset in a bucket, with a spool of its own."""

    def __init__(self, s3, spool):
        self.url, self.options, self.spool = f"{s3.url}/run", {"storage_options": s3.storage_options}, spool

    def writer(self, **options):
        return rlrecord.Writer(self.url, **self.options, **options)

    def numbers(self):
        return numbers_in(self.url, **self.options)

    def numbers_elsewhere(self):
        """As a machine without the spool sees them."""
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("RLRECORD_SPOOL", str(self.spool / "elsewhere"))
            return self.numbers()

    def recover(self, **options):
        return [outcome.status for outcome in recover(self.url, **self.options, **options)]


@pytest.fixture(autouse=True)
def spool(tmp_path, monkeypatch):
    monkeypatch.setenv("RLRECORD_SPOOL", str(tmp_path / "spool"))
    monkeypatch.setattr(store, "RETRY_PAUSES_S", (0, 0, 0))
    return tmp_path / "spool"


@pytest.fixture
def run(s3, spool):
    return Run(s3, spool)


def folders(s3):
    return [key.split("/")[1] for key in s3.files()]


def test_writing_and_reading(s3, run):
    with run.writer() as writer:
        write_numbered(writer, range(2))
        assert (run.numbers(), run.numbers_elsewhere()) == ([0, 1], [])
        writer.flush(seal=False)
        assert run.numbers_elsewhere() == [0, 1]
        writer.write_batch(numbered(2))
    assert run.numbers_elsewhere() == [0, 1, 2]
    assert folders(s3) == ["policy=a"] * 2 + ["policy=b"] * 2
    assert os.listdir(run.spool) == []
    paths = {"": 15, "/run/policy=a": 9, "/r*": 15, "/run/*/*.parquet": 15, f"/{s3.files()[0]}": 6}
    assert {path: len(rlrecord.open(s3.url + path, **run.options)) for path in paths} == paths


def test_the_age_limit_bounds_what_a_lost_node_loses(run):
    with run.writer(max_age_s=0.05) as writer:
        writer.write_batch(numbered(0))
        assert eventually(lambda: not os.listdir(run.spool))
        shutil.rmtree(run.spool)
        assert run.numbers() == [0]


@pytest.mark.parametrize("after", [False, True], ids=["request lost", "reply lost"])
def test_failed_requests_are_retried(s3, run, after):
    with run.writer() as writer:
        requests = [("PUT", ".upload"), ("PUT", "policy=a"), ("PUT", "policy=b"), ("DELETE", ".upload")]
        faults = [s3.fail(*request, times=2, after=after) for request in requests]
        write_numbered(writer, range(2))
    assert [fault.hits for fault in faults] == [2] * 4
    assert (run.numbers(), folders(s3)) == ([0, 1], ["policy=a", "policy=b"])


@pytest.mark.parametrize("request_", [("PUT", ".upload"), ("PUT", "policy=a"), ("PUT", "policy=b"), ("DELETE", "")])
@pytest.mark.parametrize("mended_by", ["flush", "recover"])
def test_an_upload_that_keeps_failing(s3, run, request_, mended_by):
    writer = run.writer()
    s3.fail(*request_)
    write_numbered(writer, range(2))
    with pytest.raises(rlrecord.WriteError, match=f"Cannot seal a file in {run.url}.*safe in the journal"):
        writer.flush() if mended_by == "flush" else writer.close()
    have_all_arrived = request_[0] == "DELETE"
    assert (run.numbers(), run.numbers_elsewhere()) == ([0, 1], [0, 1] if have_all_arrived else [])
    s3.heal()
    if mended_by == "recover":
        assert run.recover() == ["sealed"]
    writer.flush()
    assert (run.numbers_elsewhere(), folders(s3)) == ([0, 1], ["policy=a", "policy=b"])
    writer.close()


def test_a_retry_never_hides_what_readers_have_seen(s3, run):
    with run.writer() as writer:
        s3.fail("DELETE", times=4, after=True)
        writer.write_batch(numbered(0))
        with pytest.raises(rlrecord.WriteError):
            writer.flush()
    assert sum(r.method == "PUT" and r.path.endswith(".upload") for r in s3.server.requests) == 1
    assert run.numbers_elsewhere() == [0]


def test_a_new_writer_uploads_the_spool_of_a_killed_one(s3, run):
    code = """
        write_numbered(rlrecord.Writer(path), range(3))
        os.kill(os.getpid(), 9)
    """
    with start_python(code, run.url, env=os.environ | s3.environment) as process:
        assert process.wait() == -9
    assert s3.files() == []
    run.writer().close()
    assert (run.numbers_elsewhere(), os.listdir(run.spool)) == ([0, 1, 2], [])


def test_a_writer_that_is_never_closed_uploads_at_exit(s3, run):
    run_python("write_numbered(rlrecord.Writer(path), range(2))", run.url, env=os.environ | s3.environment)
    assert run.numbers_elsewhere() == [0, 1]


def test_a_driver_can_still_use_thread_pools_at_exit(tmp_path):
    code = """
        import fsspec
        from concurrent.futures import ThreadPoolExecutor
        from fsspec.implementations.memory import MemoryFileSystem

        pool = ThreadPoolExecutor(1)
        MemoryFileSystem.pipe_file = lambda self, path, data: pool.submit(print, path).result()
        rlrecord.Writer("memory://run").write({"x": [1]})
    """
    assert run_python(code, tmp_path).count(".parquet") == 1


@pytest.mark.parametrize(("fails", "arrived"), [(("PUT", "policy=b"), False), (("DELETE", ""), True)])
def test_a_node_that_is_lost_during_an_upload(s3, run, fails, arrived):
    writer = run.writer()
    writer.write_batch(numbered(0))
    writer.flush()
    s3.fail(*fails)
    writer.write_batch(numbered(1))
    with pytest.raises(rlrecord.WriteError):
        writer.close()
    s3.heal()
    shutil.rmtree(run.spool)
    assert run.numbers() == ([0, 1] if arrived else [0])
    notes = {note.kind: note.message for note in verify(run.url, **run.options).notes}
    assert ("is left over" if arrived else "has not finished") in notes["journal"]
    assert run.recover() == (["cleared"] if arrived else ["unsure"])
    assert run.recover(force=True) == ([] if arrived else ["salvaged"])
    assert run.numbers() == ([0, 1] if arrived else [0])
    assert sum(key.endswith(".parquet.damaged") for key in s3.files()) == (not arrived)


def test_a_spool_can_be_recovered_on_another_machine(run, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("rlrecord.storage.writer.this_machine", lambda: {"host": "lost", "boot": "lost"})
        dead_journal(run.url, range(2), **run.options)
    monkeypatch.setenv("RLRECORD_SPOOL", str(run.spool.rename(run.spool.with_name("copied"))))
    assert (run.recover(), run.recover(force=True)) == (["unsure"], ["sealed"])
    assert run.numbers_elsewhere() == [0, 1]


def test_verify_and_compact(s3, run):
    with run.writer(max_file_bytes=1) as writer:
        write_numbered(writer, range(3))
    assert compact(run.url, f"{s3.url}/merged", **run.options)[:3] == (15, 6, 2)
    report = verify(f"{s3.url}/merged", **run.options)
    assert (report.rows, report.problems) == (15, [])


def test_one_column_fetches_about_its_own_bytes(s3, run):
    rng = np.random.default_rng(0)
    rewards = rng.random(50_000)
    with run.writer() as writer:
        for batch_rewards in np.split(rewards, 10):
            writer.write({"obs": rng.random((5000, 40)), "rewards": batch_rewards})
    with s3.fs.open(f"{s3.name}/{s3.files()[0]}") as file:
        metadata = pq.read_metadata(file)
    stored = sum(metadata.row_group(g).column(1).total_compressed_size for g in range(metadata.num_row_groups))
    s3.server.reset()
    assert (rlrecord.open(run.url, **run.options).to_numpy("rewards")["rewards"] == rewards).all()
    # One request for the end of the file, which has the footer.
    assert sum(r.sent for r in s3.server.requests if r.path.endswith(".parquet")) == stored + 2**16
    assert stored < rewards.nbytes * 1.1


def one_file(tmp_path):
    with rlrecord.Writer(tmp_path / "one") as writer:
        writer.write({"x": [1]})
    return next(tmp_path.glob("one/*/*")).read_bytes()


@pytest.mark.filterwarnings("ignore:.*there twice")  # Its files are copies of one.
def test_footers_are_requested_at_once(s3, run, tmp_path):
    data = one_file(tmp_path)
    s3.fs.pipe({f"{s3.name}/run/policy=p/{number}.parquet": data for number in range(30)})
    s3.server.reset()
    s3.server.latency_s = 0.1
    assert len(rlrecord.open(run.url, **run.options)) == 30
    assert s3.server.most_in_flight >= 5
    assert sum(request.path.endswith(".parquet") for request in s3.server.requests) == 30


@pytest.mark.filterwarnings("ignore:.*there twice")  # Its files are copies of one.
@pytest.mark.parametrize("count", [160, pytest.param(10_000, marks=pytest.mark.slow)])
def test_many_files_open_only_if_sixteen_reads_wait_together(tmp_path, monkeypatch, count):
    url, data, real = f"memory://{tmp_path.name}", one_file(tmp_path), MemoryFileSystem.cat_file
    fs, together = fsspec.filesystem("memory"), threading.Barrier(16, timeout=60)
    fs.pipe({f"{url}/policy=p/{number}.parquet": data for number in range(count)})
    monkeypatch.setattr(
        MemoryFileSystem, "cat_file", lambda *args, **kwargs: (together.wait(), real(*args, **kwargs))[1]
    )
    assert len(rlrecord.open(url)) == count
    fs.rm(url, recursive=True)


@pytest.mark.skipif(fsspec.__version__.startswith("2025"), reason="Its dir:// cannot read ranges of local files")
def test_a_file_system_with_real_folders(tmp_path):
    url, options = "dir://run", {"path": str(tmp_path), "target_protocol": "file"}
    with rlrecord.Writer(url, storage_options=options, max_file_bytes=1) as writer:
        write_numbered(writer, range(2))
    assert numbers_in(url, options) == numbers_in(tmp_path / "run") == [0, 1]
    assert sorted(os.listdir(tmp_path / "run")) == ["policy=a", "policy=b"]


def test_a_bucket_that_does_not_exist_is_reported_at_once(s3):
    with pytest.raises(rlrecord.WriteError, match=r"Cannot write to s3://absent/run: .*bucket does not exist"):
        rlrecord.Writer("s3://absent/run", storage_options=s3.storage_options)
    with pytest.raises(rlrecord.DatasetNotFoundError, match="s3://absent/run does not exist"):
        rlrecord.open("s3://absent/run", storage_options=s3.storage_options)


@pytest.mark.parametrize("method", ["PUT", "DELETE"])
def test_a_bucket_that_refuses_is_reported_at_once(s3, run, method):
    fault = s3.fail(method, denied=True)
    with pytest.raises(rlrecord.WriteError, match="allow writing and deleting"):
        run.writer()
    assert fault.hits == 1


def test_being_refused_is_not_taken_for_a_missing_dataset(s3, run):
    s3.fail("GET", denied=True)
    with pytest.raises(rlrecord.ReadError, match="Cannot list"):
        run.numbers()


def test_a_spool_that_cannot_be_written(run):
    run.spool.write_text("a file")
    with pytest.raises(rlrecord.WriteError, match="Set RLRECORD_SPOOL"):
        run.writer()


@pytest.mark.parametrize("given", ["as an argument", "in fsspec's configuration"])
def test_credentials_reach_no_file_log_or_error(s3, run, caplog, monkeypatch, given):
    caplog.set_level(logging.DEBUG, "rlrecord")
    if given != "as an argument":
        monkeypatch.setitem(fsspec.config.conf, "s3", s3.storage_options)
        run.options = {"storage_options": {"endpoint_url": s3.server.endpoint}}
    shown = []

    def refused(call):
        with pytest.raises(rlrecord.RLRecordError, match=r"\*\*\*") as caught:
            call()
        shown.extend(traceback.format_exception(caught.value))

    echo = {"denied": True, "message": f"{KEY} and {SECRET} do not match"}
    writer = run.writer()
    writer.write_batch(numbered(0))
    writer.flush()
    writer.write_batch(numbered(1))
    data = rlrecord.open(run.url, **run.options)
    shown += [repr(writer), repr(writer.location), repr(data), *map(str, run.spool.rglob("*"))]
    shown += [str(file.read_bytes()) for file in run.spool.rglob("*.journal")]
    shown += [str(s3.fs.cat_file(f"{s3.name}/{key}")) for key in s3.files()]
    s3.fail("PUT", ".parquet", **echo)
    refused(writer.close)
    run.writer().close()
    shown += [json.dumps(outcome) for outcome in recover(run.url, **run.options)]
    s3.fail("PUT", **echo)
    refused(run.writer)
    s3.fail("GET", **echo)
    refused(lambda: data.to_arrow("number"))
    refused(run.numbers)
    assert "***" in caplog.text
    assert not [text for text in [*shown, caplog.text] if KEY in text or SECRET in text]


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("sftp://me:hunter2@host/run", "sftp://host/run"),
        ("s3://id:sec/r@t@bucket/run", "s3://bucket/run"),
        ("https://host/run?sv=1&sig=hunter2", "https://host/run"),
        ("abfs://container@account/run", "abfs://container@account/run"),
        ("http://host:9000/a@b", "http://host:9000/a@b"),
        ("s3://bucket/run?/policy=a", "s3://bucket/run?/policy=a"),
    ],
)
def test_a_url_is_shown_without_its_secrets(url, shown):
    assert redact(url) == shown


def test_a_password_in_a_url_reaches_no_error():
    with pytest.raises(rlrecord.ConfigError, match="nowhere://host/run") as caught:
        Location.parse("".join(["nowhere://me:", "hunter", "2@host/run"]))
    assert "hunter2" not in "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize(("scheme", "package"), [("s3", "s3fs"), ("gs", "gcsfs"), ("abfs", "adlfs")])
def test_a_missing_driver_names_its_package(monkeypatch, scheme, package):
    monkeypatch.setitem(sys.modules, package, None)
    monkeypatch.delitem(sys.modules["fsspec.registry"]._registry, scheme, raising=False)
    for call in (rlrecord.Writer, rlrecord.open):
        with pytest.raises(rlrecord.ConfigError, match=f"pip install {package}"):
            call(f"{scheme}://bucket/run")


def test_a_dataset_is_read_in_a_forked_process(run):
    with run.writer() as writer:
        writer.write({"id": [1, 2]})
    data, context = rlrecord.open(run.url, **run.options), multiprocessing.get_context("fork")
    child = context.Process(target=lambda: sys.exit(int(data.to_numpy()["id"].sum())))
    child.start()
    child.join(30)
    child.kill()
    assert child.exitcode == 3
    assert data.to_numpy()["id"].tolist() == [1, 2]


def test_a_run_that_is_named_like_a_policys_folder(run):
    run.url += "/policy=ppo"
    with run.writer() as writer:
        writer.write_batch(numbered(0))
        writer.flush()
        writer.write_batch(numbered(1))
        assert (run.numbers(), run.recover()) == ([0, 1], ["live"])
    assert run.numbers_elsewhere() == [0, 1]
