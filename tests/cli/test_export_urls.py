"""`export` and `plot` with a URL for their output."""

import json
import os

import fsspec
import numpy as np
import pytest

import rlrecord
from rlrecord.storage.files import store
from tests.support.cli import run_cli
from tests.support.s3 import SECRET, s3, s3_server  # noqa: F401


@pytest.fixture
def run(tmp_path, s3, monkeypatch):  # noqa: F811
    monkeypatch.setitem(fsspec.config.conf, "s3", s3.storage_options)
    monkeypatch.setattr(store, "RETRY_PAUSES_S", ())
    monkeypatch.chdir(tmp_path)
    with rlrecord.Writer("run") as writer:
        for t in range(2):
            writer.write({"obs": np.zeros((1, 1)), "rewards": [t + 0.5], "t": [t], "terminateds": [t == 1]})
    return "run"


@pytest.fixture
def bucket(s3):  # noqa: F811
    return s3


@pytest.mark.parametrize(
    ("name", "options", "rewards_in"),
    [
        ("a.csv", ["-c", "rewards"], lambda lines: list(map(float, lines[1:]))),
        ("a.jsonl", [], lambda lines: [json.loads(line)["rewards"] for line in lines]),
        ("a.json", ["-f", "rllib-json"], lambda lines: [json.loads(line)["rewards"][0] for line in lines]),
    ],
)
def test_export_writes_to_the_url_and_replaces_nothing_unasked(run, bucket, name, options, rewards_in):
    url = f"{bucket.url}/out/{name}"
    assert run_cli("export", run, "-o", url, *options).exit_code == 0
    assert rewards_in(bucket.fs.cat_file(url).splitlines()) == [0.5, 1.5]
    bucket.fs.pipe_file(url, b"mine")
    assert "--overwrite" in run_cli("export", run, "-o", url, *options).stderr
    assert bucket.fs.cat_file(url) == b"mine"
    assert run_cli("export", run, "-o", url, "--overwrite", *options).exit_code == 0
    assert rewards_in(bucket.fs.cat_file(url).splitlines()) == [0.5, 1.5]
    assert (bucket.files(), os.listdir()) == ([f"out/{name}"], ["run"])


def test_a_file_that_may_not_be_seen_is_not_replaced(run, bucket):
    bucket.fs.pipe_file(f"{bucket.url}/a.json", b"mine")
    bucket.fail("HEAD", "a.json", denied=True)
    assert run_cli("export", run, "-f", "rllib-json", "-o", f"{bucket.url}/a.json").exit_code == 1
    bucket.heal()
    assert bucket.fs.cat_file(f"{bucket.url}/a.json") == b"mine"


@pytest.mark.parametrize(
    ("output", "file_format", "refused"), [("a.csv", "csv", "a.csv"), ("a", "rllib-json", "00001")]
)
def test_a_failed_export_leaves_nothing(run, bucket, monkeypatch, output, file_format, refused):
    monkeypatch.setattr("rlrecord.interchange.rllib_files.export._FILE_BYTES", 1)
    bucket.fail("PUT", refused, denied=True, message=f"No access with {SECRET}")
    result = run_cli("export", run, "-f", file_format, "-o", f"{bucket.url}/{output}")
    assert "No access with ***" in result.stderr
    assert (result.exit_code, bucket.files()) == (1, [])


def test_plot(run, bucket):
    assert run_cli("plot", run, "-o", f"{bucket.url}/a.png").exit_code == 0
    assert bucket.fs.cat_file(f"{bucket.url}/a.png").startswith(b"\x89PNG")
