"""`rlrecord.compact`, `verify` and `recover`, as programs call them."""

import json
import os
import uuid

import fsspec
import pytest

import rlrecord
from tests.jobs.recordings import record
from tests.support.cli import run_cli
from tests.support.numbered import dead_journal, leftovers


def test_recover_has_done_its_work_when_it_returns(tmp_path):
    journal = dead_journal(tmp_path / "run", range(2))
    calls = []
    recoveries = rlrecord.recover(tmp_path, progress=lambda *call: calls.append(call))
    assert (leftovers(tmp_path / "run"), calls) == ([], [(1, 2), (2, 2)])
    assert recoveries == [rlrecord.Recovery(str(journal), "sealed", 10)]
    assert isinstance(recoveries[0], rlrecord.Recovery)
    assert rlrecord.recover(tmp_path) == []


def test_verify_is_ok_with_notes_but_not_with_problems(tmp_path):
    journal = dead_journal(tmp_path, range(2))
    report = rlrecord.verify(tmp_path)
    assert (report.ok, report.notes[0].kind) == (True, "journal")
    journal.write_bytes(journal.read_bytes()[:-1] + b"?")
    report = rlrecord.verify(tmp_path)
    assert (report.ok, report.problems[0].kind) == (False, "file")
    assert json.loads(run_cli("verify", tmp_path, "--json").stdout)["problems"] == [report.problems[0]._asdict()]


def test_progress_counts_files_also_at_a_url(tmp_path):
    url = f"memory://{uuid.uuid4().hex}"
    written, checked = [], []
    done = rlrecord.compact(record(tmp_path), url, file_bytes=2000, progress=lambda *call: written.append(call))
    assert rlrecord.verify(url, progress=lambda *call: checked.append(call)).ok
    assert done.files > 2
    assert written == checked == [(number + 1, done.files) for number in range(done.files)]
    fsspec.filesystem("memory").rm(url, recursive=True)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *(("compact", {"file_bytes": value}) for value in (0, 1.5, True, None)),
        *(("compact", {flag: "no"}) for flag in ("typed_infos", "skip_damaged", "ray")),
        ("recover", {"force": "no"}),
        *((name, {"progress": True}) for name in ("compact", "verify", "recover")),
        *((name, {"storage_options": "anon"}) for name in ("compact", "verify", "recover")),
    ],
    ids=str,
)
def test_bad_options_change_nothing(tmp_path, name, options):
    journal = dead_journal(tmp_path / "run", [0])
    paths = [tmp_path / "run", tmp_path / "all"] if name == "compact" else [tmp_path / "run"]
    with pytest.raises(rlrecord.ConfigError, match=f"^{next(iter(options))} is "):
        getattr(rlrecord, name)(*paths, **options)
    assert (os.listdir(tmp_path), journal.exists()) == (["run"], True)


@pytest.mark.parametrize("path", [None, [], "", 7])
def test_bad_paths(tmp_path, path):
    for call in (rlrecord.verify, rlrecord.recover, lambda path: rlrecord.compact(path, tmp_path / "all")):
        with pytest.raises(rlrecord.ConfigError):
            call(path)
