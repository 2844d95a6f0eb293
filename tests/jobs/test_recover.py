import json

import pytest

import rlrecord
from tests.support.cli import run_cli
from tests.support.numbered import dead_journal, leftovers, numbered, numbers_in


@pytest.mark.parametrize("path", ["", "trial*", "trial1/run", "trial1/run/_journal"])
def test_it_finds_the_datasets_under_a_path_and_can_be_run_twice(tmp_path, path):
    journal = dead_journal(tmp_path / "trial1" / "run", range(2))
    result = run_cli("recover", tmp_path / path, "--json")
    assert json.loads(result.stdout) == [{"file": str(journal), "status": "sealed", "rows": 10, "detail": ""}]
    again = run_cli("recover", tmp_path)
    assert (result.exit_code, again.exit_code, again.stdout) == (0, 0, "Nothing to recover.\n")
    assert (numbers_in(tmp_path), leftovers(journal.parents[1])) == ([0, 1], [])


def test_a_live_writer_is_left_alone(tmp_path):
    with rlrecord.Writer(tmp_path) as writer:
        writer.write_batch(numbered(0))
        result = run_cli("recover", tmp_path, "--force")
        writer.write_batch(numbered(1))
    assert (result.exit_code, "Its writer is running" in result.stdout) == (0, True)
    assert numbers_in(tmp_path) == [0, 1]


def test_another_hosts_journal_needs_force(tmp_path, monkeypatch):
    monkeypatch.setattr("rlrecord.storage.writer.this_machine", lambda: {"host": "node7", "boot": "other"})
    dead_journal(tmp_path, [0])
    result = run_cli("recover", tmp_path)
    assert (result.exit_code, "'node7'" in result.stdout, "--force" in result.stdout) == (1, True, True)
    assert (run_cli("recover", tmp_path, "--force").exit_code, leftovers(tmp_path)) == (0, [])


def test_lost_batches_are_told_by_the_exit_status(tmp_path):
    journal = dead_journal(tmp_path, range(2))
    journal.write_bytes(journal.read_bytes()[:-1] + b"?")
    result = run_cli("recover", tmp_path)
    assert (result.exit_code, numbers_in(tmp_path)) == (1, [0])
    assert "Damaged records left out: 1" in result.stdout
    assert f"{journal}.damaged was set aside" in run_cli("verify", tmp_path).stdout


@pytest.mark.parametrize(("name", "words"), [("missing", "does not exist"), ("file", "is a file")])
def test_not_a_folder(tmp_path, name, words):
    (tmp_path / "file").touch()
    result = run_cli("recover", tmp_path / name)
    assert (result.exit_code, words in result.stderr) == (1, True)
