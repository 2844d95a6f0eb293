"""gs://, az:// and abfs:// through their real drivers, against emulators on loopback."""

import json
import os
import signal
from types import SimpleNamespace

import fsspec
import pyarrow.parquet as pq
import pytest

import rlrecord
from rlrecord.storage.files import store
from tests.support.cli import run_cli
from tests.support.clouds import az, azurite, gcs_emulator, gs  # noqa: F401
from tests.support.numbered import BATCH_ROWS, numbers_by_source, numbers_in, start_python, write_numbered

pytestmark = pytest.mark.slow


@pytest.fixture(params=["gs", "az", "abfs"])
def bucket(request, tmp_path, monkeypatch):
    monkeypatch.setenv("RLRECORD_SPOOL", str(tmp_path / "spool"))
    bucket = request.getfixturevalue("gs" if request.param == "gs" else "az")
    if request.param == "abfs":
        bucket.url = bucket.long_url
    return bucket


def record(bucket, folder, numbers, source=0):
    with rlrecord.Writer(f"{bucket.url}/{folder}", storage_options=bucket.storage_options) as writer:
        write_numbered(writer, numbers, source)


def stored(bucket, folder, column):
    """A column of all that is under a folder, read by pyarrow alone. Anything but a policy's file fails."""
    files = [name for name in bucket.files() if name.startswith(f"{folder}/")]
    assert all(name.startswith(f"{folder}/policy=") and name.endswith(".parquet") for name in files), files
    values = []
    for name in files:
        with bucket.fs.open(f"{bucket.name}/{name}") as file:
            values += pq.ParquetFile(file).read([column])[column].to_pylist()
    return sorted(values)


def test_a_top_folder_with_brackets(bucket):
    record(bucket, "lr=[1, 2]/run", range(2))
    url, options = f"{bucket.url}/lr=[1, 2]", bucket.storage_options
    rlrecord.compact(f"{url}/r*", f"{url}/merged", storage_options=options)
    assert stored(bucket, "lr=[1, 2]/merged", "number") == [0] * BATCH_ROWS + [1] * BATCH_ROWS


def test_write_and_read_live(bucket, monkeypatch, tmp_path):
    url, options = f"{bucket.url}/run", bucket.storage_options
    with rlrecord.Writer(url, storage_options=options) as writer:
        write_numbered(writer, [0, 1])
        writer.flush()
        write_numbered(writer, [2])
        assert numbers_in(url, options) == [0, 1, 2]
        with monkeypatch.context() as elsewhere:
            elsewhere.setenv("RLRECORD_SPOOL", str(tmp_path / "another machine"))
            assert numbers_in(url, options) == [0, 1]
    assert numbers_in(url, options) == [0, 1, 2]
    assert stored(bucket, "run", "number") == sorted([0, 1, 2] * BATCH_ROWS)


def test_a_killed_writer_is_recovered(bucket):
    url, options = f"{bucket.url}/run", bucket.storage_options
    code = "writer = rlrecord.Writer(path); write_numbered(writer, range(3)); os.kill(os.getpid(), 9)"
    with start_python(code, url, env={**os.environ, **bucket.environment}) as process:
        assert (process.communicate()[1], process.returncode) == ("", -signal.SIGKILL)
    assert bucket.files() == []
    recoveries = rlrecord.recover(url, storage_options=options)
    assert [(recovery.status, recovery.rows) for recovery in recoveries] == [("sealed", 3 * BATCH_ROWS)]
    assert stored(bucket, "run", "number") == sorted([0, 1, 2] * BATCH_ROWS)
    assert rlrecord.recover(url, storage_options=options) == []


def test_globs_and_neighbours(bucket):
    for source, folder in enumerate(["runs/a", "runs/a2", "runs/b"]):
        record(bucket, folder, [source], source)
    for pattern, sources in {"runs/a": [0], "runs/a*": [0, 1], "*/b": [2], "runs": [0, 1, 2]}.items():
        assert numbers_by_source(f"{bucket.url}/{pattern}", bucket.storage_options) == {n: [n] for n in sources}
    with pytest.raises(rlrecord.DatasetNotFoundError):
        rlrecord.open(f"{bucket.url}/runs/c", storage_options=bucket.storage_options)


def test_convert(bucket):
    for number in range(2):
        batch = {"type": "SampleBatch", "obs": [0, 1], "rewards": [number, 0.5], "terminateds": [False, True]}
        bucket.fs.pipe_file(f"{bucket.name}/new-from/output-{number}.json", json.dumps(batch).encode() + b"\n")
    paths = f"{bucket.url}/new-from", f"{bucket.url}/new"
    assert rlrecord.convert(*paths, storage_options=bucket.storage_options) == rlrecord.Conversion(4, 2)
    assert stored(bucket, "new", "rewards") == [0, 0.5, 0.5, 1]
    assert rlrecord.convert(*paths, storage_options=bucket.storage_options).already_done


def test_compact(bucket):
    record(bucket, "run", [0, 1])
    record(bucket, "run", [2])
    done = rlrecord.compact(f"{bucket.url}/run", f"{bucket.url}/merged", storage_options=bucket.storage_options)
    assert done.rows == 3 * BATCH_ROWS
    assert stored(bucket, "merged", "number") == sorted([0, 1, 2] * BATCH_ROWS)
    with pytest.raises(rlrecord.ConfigError, match="already exists"):
        rlrecord.compact(f"{bucket.url}/merged", f"{bucket.url}/run", storage_options=bucket.storage_options)


def test_verify(bucket):
    record(bucket, "run", [0, 1])
    assert rlrecord.verify(f"{bucket.url}/run", storage_options=bucket.storage_options).problems == []
    path = f"{bucket.name}/{bucket.files()[0]}"
    data = bytearray(bucket.fs.cat_file(path))
    data[30] ^= 1
    bucket.fs.pipe_file(path, bytes(data))
    [problem] = rlrecord.verify(f"{bucket.url}/run", storage_options=bucket.storage_options).problems
    assert path.rpartition("/")[2] in str(problem)


def test_a_missing_bucket_is_refused_at_once(bucket, monkeypatch):
    monkeypatch.setattr(store, "time", SimpleNamespace(sleep=lambda _: pytest.fail("It was tried again.")))
    with pytest.raises(rlrecord.WriteError, match="Check that the bucket exists"):
        rlrecord.Writer(bucket.url.replace(bucket.name, "missing") + "/run", storage_options=bucket.storage_options)


@pytest.mark.parametrize("file_format", ["jsonl", "rllib-json"])
def test_export(bucket, monkeypatch, file_format):
    for protocol in bucket.fs.protocol:
        monkeypatch.setitem(fsspec.config.conf, protocol, bucket.storage_options)
    with rlrecord.Writer(f"{bucket.url}/run") as writer:
        writer.write({"rewards": [0.5]})
    command = ["export", f"{bucket.url}/run", "-f", file_format, "-o", f"{bucket.url}/out/a.json"]
    assert run_cli(*command).stderr == ""
    assert json.loads(bucket.fs.cat_file(f"{bucket.name}/out/a.json"))["rewards"] in (0.5, [0.5])
    assert "--overwrite" in run_cli(*command).stderr
    assert [name for name in bucket.files() if not name.startswith("run/")] == ["out/a.json"]


@pytest.fixture
def container(request):
    container = request.getfixturevalue("az")
    record(container, "run", [0, 1])
    return container


def compact_in(container):
    return rlrecord.compact(f"{container.url}/run", f"{container.url}/new", storage_options=container.storage_options)


def test_the_empty_folders_of_data_lake_storage_are_not_in_the_way(container):
    async def make_folder(path):
        blob = container.fs.service_client.get_blob_client(container.name, path)
        await blob.upload_blob(b"", metadata={"hdi_isfolder": "true"})

    for path in ("new", "new/_journal", "new/policy=a", "new/.0123456789ab.draft"):
        fsspec.asyn.sync(container.fs.loop, make_folder, path)
    compact_in(container)
    assert stored(container, "new", "number") == sorted([0, 1] * BATCH_ROWS)


@pytest.mark.parametrize("outcome", ["success", "failed", "pending"])
def test_a_copy_that_azure_takes_its_time_over(container, monkeypatch, outcome):
    """Azurite copies at once. Azure may leave an empty blob, whose copy is pending and needs its source to the end."""
    from azure.storage.blob.aio import BlobClient

    start_copy, get_properties, copies = BlobClient.start_copy_from_url, BlobClient.get_blob_properties, {}

    async def start_slowly(blob, source):
        await blob.upload_blob(b"", overwrite=True)
        copies[blob.blob_name] = (source, iter(["pending"] * 4))

    async def get_with_status(blob, **options):
        source, statuses = copies.get(blob.blob_name, (None, None))
        status = next(statuses, outcome) if source else None
        if status == "success":
            await start_copy(blob, copies.pop(blob.blob_name)[0])
        properties = await get_properties(blob, **options)
        properties.copy.status = status or properties.copy.status
        return properties

    with monkeypatch.context() as patch:
        patch.setattr(BlobClient, "start_copy_from_url", start_slowly)
        patch.setattr(BlobClient, "get_blob_properties", get_with_status)
        patch.setattr(store, "RETRY_PAUSES_S", ())
        if outcome == "success":
            compact_in(container)
        else:
            patch.setattr(store, "COPY_PATIENCE_S", 0 if outcome == "pending" else 60)
            with pytest.raises(rlrecord.WriteError, match=r"ended as 'failed'|has stood at") as caught:
                compact_in(container)
    if outcome != "success":
        assert numbers_in(f"{container.url}/new", container.storage_options) == []
        monkeypatch.setitem(fsspec.config.conf, "az", container.storage_options)
        monkeypatch.setitem(fsspec.config.conf, "abfs", container.storage_options)
        assert run_cli(*str(caught.value).partition("run: rlrecord ")[2].split()).stderr == ""
    assert stored(container, "new", "number") == sorted([0, 1] * BATCH_ROWS)
