"""Sealing on several threads, and without compression while `write` waits."""

import itertools
import threading
import zlib

import duckdb
import numpy as np
import polars as pl
import pyarrow.parquet as pq
import pytest

import rlrecord
from rlrecord.storage.files import store
from rlrecord.storage.journal import encoder, sealer
from rlrecord.storage.parquet import raw_chunks, thrift
from rlrecord.storage.parquet.checksums import chunk_range, footer_start
from tests.support.footers import footer_of
from tests.support.numbered import leftovers, numbers_in, run_python, write_numbered
from tests.support.same import assert_same
from tests.support.slices import small_row_groups


def noise(rows, shape, dtype):
    size = rows * np.dtype(dtype).itemsize * int(np.prod(shape))
    values = np.frombuffer(np.random.default_rng(rows).bytes(size), dtype).reshape(rows, *shape)
    return np.nan_to_num(values)


def uncompressed(folder):
    """For each file, the names of the columns that have an uncompressed chunk."""
    groups = (
        map(metadata.row_group, range(metadata.num_row_groups))
        for metadata in map(pq.read_metadata, sorted(folder.rglob("*.parquet")))
    )
    chunks = ([group.column(n) for group in of_file for n in range(group.num_columns)] for of_file in groups)
    return [{c.path_in_schema.split(".")[0] for c in of_file if c.compression == "UNCOMPRESSED"} for of_file in chunks]


def written(folder, columns, monkeypatch, *, hurried):
    monkeypatch.setattr(sealer.Sealer, "_is_hurried", lambda _: hurried)
    with rlrecord.Writer(folder) as writer:
        writer.write(columns)
    (file,) = folder.rglob("*.parquet")
    return file


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        ((1,), "int64"),
        ((3,), "float32"),
        ((2, 24), "float64"),
        ((13,), "uint32"),
        ((350,), "float32"),
        ((9,), "complex64"),
    ],
)
def test_every_reader_finds_the_same_in_a_hurried_file(tmp_path, monkeypatch, shape, dtype):
    monkeypatch.setattr(raw_chunks, "PAGE_BYTES", 5000)
    rows = 2003 if shape != (350,) else 101
    columns = {"t": np.arange(rows), "x": noise(rows, shape, dtype), "zeros": np.zeros((rows, 4), np.float32)}
    with small_row_groups(20_000):
        usual, hurried = (written(tmp_path / str(h), columns, monkeypatch, hurried=h) for h in (False, True))
    assert (uncompressed(usual.parent), uncompressed(hurried.parent)) == ([set()], [{"x"}])
    assert pq.read_metadata(hurried).num_row_groups > 1
    assert pq.read_metadata(hurried).schema.equals(pq.read_metadata(usual).schema)
    assert_same(dict(next(rlrecord.open(hurried.parent).batches())), columns)

    def by_others(file):
        by_pyarrow = pq.read_table(file, columns=list(columns), page_checksum_verification=True).to_pylist()
        by_duckdb = duckdb.execute("select t, x, zeros from read_parquet(?) where t >= 7", [str(file)]).fetchall()
        return by_pyarrow, by_duckdb, pl.read_parquet(file, columns=list(columns)).rows()

    assert by_others(hurried) == by_others(usual)


def test_a_hurried_file_has_all_its_checksums(tmp_path, monkeypatch):
    file = written(tmp_path, {"x": noise(500, (20,), "float32"), "t": np.arange(500)}, monkeypatch, hurried=True)
    data, group = bytearray(file.read_bytes()), pq.read_metadata(file).row_group(0)
    ranges = [chunk_range(group.column(index)) for index in range(group.num_columns)]
    assert [start for start, _ in ranges] + [footer_start(data)] == [4] + [end for _, end in ranges]
    assert "".join(f"{zlib.crc32(data[start:end]):08x}" for start, end in ranges) == footer_of(file)["crc32"]["chunks"]
    data[ranges[0][1] - 1] ^= 1
    file.write_bytes(data)
    with pytest.raises(OSError, match="CRC checksum verification failed"):
        pq.read_table(file, page_checksum_verification=True)
    with pytest.raises(rlrecord.DamageError, match="column 'x' of row group 0 fails its checksum"):
        rlrecord.open(tmp_path).to_numpy()


def test_a_hurry_may_come_and_go_within_a_file(tmp_path, monkeypatch):
    answers, columns = itertools.cycle([False, True]), {"x": noise(4000, (5,), "float32")}
    monkeypatch.setattr(sealer.Sealer, "_is_hurried", lambda _: next(answers))
    with small_row_groups(20_000), rlrecord.Writer(tmp_path) as writer:
        writer.write(columns)
    metadata = pq.read_metadata(next(tmp_path.rglob("*.parquet")))
    assert [metadata.row_group(n).column(0).compression for n in range(4)] == ["ZSTD", "UNCOMPRESSED"] * 2
    assert_same(rlrecord.open(tmp_path).to_numpy()["x"], columns["x"])
    assert_same(pl.read_parquet(tmp_path)["x"].to_numpy(), columns["x"])


def test_a_hurry_leaves_alone_what_compresses_or_has_nulls_or_is_widened(tmp_path, monkeypatch):
    frames = noise(101, (1024,), "uint8")
    columns = {"obs": frames[:-1], "new_obs": np.where(np.arange(100)[:, None] % 2, frames[1:], ~frames[1:])}
    columns |= {"narrow": noise(100, (250,), "int16"), "flat": np.ones((100, 1024), np.uint8)}
    written(tmp_path, columns, monkeypatch, hurried=True)
    assert uncompressed(tmp_path) == [{"obs"}]
    assert_same(dict(next(rlrecord.open(tmp_path).batches())), columns)


def test_a_footer_is_encoded_as_pyarrow_did(tmp_path, monkeypatch):
    columns = {f"column {number}": np.arange(-3, 4) for number in range(20)} | {"eps_id": np.arange(7)}
    data = written(tmp_path, columns, monkeypatch, hurried=False).read_bytes()
    footer = data[footer_start(data) : -8]
    for wanted in ({}, {1: {}, 2: {5: {}}, 3: {}, 4: {1: {3: {2: {}, 5: {}, 9: {}}}}}):
        assert thrift.encode(thrift.STRUCT, thrift.Reader(footer).value(thrift.STRUCT, wanted)) == footer


@pytest.mark.parametrize(("max_pending_bytes", "expected"), [(2**30, set()), (1, {"x"})])
def test_only_a_write_that_waits_makes_a_hurry(tmp_path, monkeypatch, max_pending_bytes, expected):
    monkeypatch.setattr(sealer, "_HURRY_S", 600)
    is_waiting, wait, put = threading.Event(), sealer.Sealer._wait, store.put
    monkeypatch.setattr(sealer.Sealer, "_wait", lambda self: is_waiting.set() or wait(self))
    monkeypatch.setattr(store, "put", lambda *arguments: is_waiting.wait() and put(*arguments))
    with rlrecord.Writer(tmp_path, max_file_bytes=1, max_pending_bytes=max_pending_bytes) as writer:
        for _ in range(3):
            writer.write({"x": noise(100, (20,), "float32")})
    assert uncompressed(tmp_path)[1:] == [expected] * 2


def queue_up(writer, numbers):
    """Write a segment for each number before the sealer can begin."""
    with writer._sealer.lock:
        write_numbered(writer, numbers)


@pytest.mark.parametrize("threads", [1, 3])
def test_files_are_encoded_at_once_up_to_the_limit_and_published_in_order(tmp_path, monkeypatch, threads):
    # Each encoding waits until as many are running as may, so fewer threads would break the barrier.
    together, names, published = threading.Barrier(threads, timeout=60), set(), []
    encode_file, put = encoder.encode_file, store.put

    def encode(file, **options):
        names.add(threading.current_thread().name)
        together.wait()
        return encode_file(file, **options)

    monkeypatch.setattr(encoder, "encode_file", encode)
    monkeypatch.setattr(store, "put", lambda target, buffers: published.append(target.name) or put(target, buffers))
    with rlrecord.Writer(tmp_path, max_file_bytes=1, seal_threads=threads) as writer:
        queue_up(writer, range(6))
    assert (len(names), len(published), published) == (threads, 12, sorted(published))
    assert (numbers_in(tmp_path), leftovers(tmp_path)) == (list(range(6)), [])


def test_columns_are_kept_from_files_that_are_not_published_yet(tmp_path):
    with rlrecord.Writer(tmp_path, max_file_bytes=1, seal_threads=4) as writer, writer._sealer.lock:
        for columns in ({"t": [0], "first": [1.5]}, {"t": [1]}, {"t": [2]}):
            writer.write(columns)
    assert pl.read_parquet(tmp_path)["first"].to_list() == [1.5, None, None]


@pytest.mark.parametrize("step", ["read_back", "encode_file"])
def test_a_failure_ahead_waits_for_its_turn_and_loses_nothing(tmp_path, monkeypatch, step):
    real = getattr(encoder, step)

    def fail_third(subject, **options):
        name = subject.path.stem if step == "read_back" else subject.footer.segment
        if name.endswith("2"):
            raise OSError("the third fails")
        return real(subject, **options)

    with rlrecord.Writer(tmp_path, max_file_bytes=1, seal_threads=4) as writer:
        with monkeypatch.context() as patch:
            patch.setattr(encoder, step, fail_third)
            queue_up(writer, range(5))
            with pytest.raises(rlrecord.WriteError, match="the third fails"):
                writer.flush()
            assert len(list(tmp_path.rglob("*.parquet"))) == 4
            assert numbers_in(tmp_path) == list(range(5))
        writer.flush()
    assert (numbers_in(tmp_path), leftovers(tmp_path)) == (list(range(5)), [])


@pytest.mark.parametrize(("cpus", "expected"), [("1", 1), ("3", 3), ("64", 8)])
def test_the_default_follows_the_cpus_that_ray_gives_a_process(tmp_path, monkeypatch, cpus, expected):
    monkeypatch.setenv("OMP_NUM_THREADS", cpus)
    run_python(f"assert rlrecord.Writer(path)._sealer._thread_count == {expected}", tmp_path)


@pytest.mark.parametrize("threads", [0, 1.5, "2"])
def test_a_bad_number_of_threads(tmp_path, threads):
    with pytest.raises(rlrecord.ConfigError, match="seal_threads is"):
        rlrecord.Writer(tmp_path, seal_threads=threads)
