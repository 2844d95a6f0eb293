import json
import shutil

import numpy as np
import pandas as pd
import pytest

import rlrecord
from tests.jobs.recordings import record, steps
from tests.support.cli import run_cli
from tests.support.numbered import dead_journal, write_numbered


def verify(*paths):
    result = run_cli("verify", *paths, "--json")
    report = json.loads(result.stdout)
    assert result.exit_code == bool(report["problems"]) == (not report["ok"])
    return report


def said(findings):
    return "\n".join(f"{finding['kind']}: {finding['message']}" for finding in findings)


def write(folder, *batches, run=None):
    with rlrecord.Writer(folder) as writer:
        writer.describe(run=run)
        for batch in batches:
            writer.write(batch)
    return folder


def test_a_sound_recording(tmp_path):
    record(tmp_path)
    assert verify(tmp_path) == {"ok": True, "files": 8, "rows": 96, "trajectories": 12, "problems": [], "notes": []}
    assert run_cli("verify", tmp_path).stdout == "Checked: files 8, rows 96, trajectories 12. Problems: none.\n"
    assert verify(tmp_path / "policy=b")["ok"]
    assert verify(sorted(tmp_path.rglob("*.parquet"))[1])["ok"]


def test_it_names_every_bad_file(tmp_path):
    page, footer, *_ = sorted(record(tmp_path).rglob("*.parquet"))
    journal = dead_journal(tmp_path, range(2))
    for file, offset in ((page, 30), (footer, -200), (journal, -1)):
        data = bytearray(file.read_bytes())
        data[offset] ^= 4
        file.write_bytes(data)
    pd.DataFrame({"x": [1]}).to_parquet(tmp_path / "foreign.parquet")
    result = run_cli("verify", tmp_path)
    named = [line.split()[1] for line in result.stdout.splitlines() if line.startswith("file: ")]
    assert (result.exit_code, set(named)) == (1, set(map(str, [page, footer, journal, tmp_path / "foreign.parquet"])))


def test_a_journal_without_one_whole_batch(tmp_path):
    journal = dead_journal(tmp_path, [0])
    journal.write_bytes(journal.read_bytes()[:-1] + b"?")
    assert journal.name in said(verify(tmp_path)["problems"])


def test_a_lost_file(tmp_path):
    sorted(record(tmp_path).glob("policy=a/*"))[1].unlink()
    problems = said(verify(tmp_path)["problems"])
    assert "lacks batches: 4 to 5." in problems
    assert problems.count("lacks steps: 2, the first at t=2.") == 6
    assert "gap: Episode 1 (policy 'a', agent 'a0')" in problems


def test_a_lost_policy(tmp_path):
    with rlrecord.Writer(tmp_path) as writer:
        write_numbered(writer, range(3))
    shutil.rmtree(tmp_path / "policy=b")
    assert "without all their policies or rows: 0 to 2." in said(verify(tmp_path)["problems"])


def test_a_copied_file(tmp_path):
    file = sorted(record(tmp_path).glob("policy=a/*"))[1]
    shutil.copy(file, file.with_name("copy.parquet"))
    problems = said(verify(tmp_path)["problems"])
    assert "has batches twice: 4 to 5." in problems
    assert "has steps twice, from t=2." in problems


@pytest.mark.parametrize("again", [range(2), range(4), range(2, 4), [3]])
def test_steps_that_were_written_twice(tmp_path, again):
    write(tmp_path, steps(7, range(4), 4), steps(7, again, 4))
    (problem,) = verify(tmp_path)["problems"]
    assert problem["kind"] == "repeat"
    assert problem["message"].endswith(f"has steps twice, from t={again[0]}.")


def test_an_id_that_is_used_again_and_a_late_start_are_only_noted(tmp_path):
    write(tmp_path, steps(7, range(4), 4), steps(8, range(4), 4) | {"eps_id": np.full(4, 7)}, steps(9, [2, 3], 4))
    report = verify(tmp_path)
    assert (report["ok"], [note["kind"] for note in report["notes"]]) == (True, ["id", "start"])


def test_datasets_are_not_compared_with_each_other(tmp_path):
    for name in "xy":
        record(tmp_path / name)
    assert (verify(tmp_path)["ok"], verify(f"{tmp_path}/*")["trajectories"]) == (True, 24)


def test_a_learners_draws_may_repeat(tmp_path):
    assert verify(write(tmp_path, steps(1, [0, 5, 5], 9), steps(1, [5], 9), run={"source": "learner"}))["ok"]


def test_many_gaps_are_counted(tmp_path):
    write(tmp_path, steps(np.repeat(range(25), 2), [0, 2] * 25, 3))
    problems = verify(tmp_path)["problems"]
    assert (len(problems), problems[-1]["message"]) == (21, "5 more trajectories lack steps.")


def test_a_running_writer_is_no_problem(tmp_path):
    with rlrecord.Writer(tmp_path) as writer:
        writer.write(steps(0, range(2), 9))
        writer.flush()
        writer.write(steps(0, range(2, 4), 9))
        report = verify(tmp_path)
    assert (report["ok"], report["rows"]) == (True, 4)
    assert "rlrecord recover" in said(report["notes"])


def test_nothing_there(tmp_path):
    result = run_cli("verify", tmp_path)
    assert (result.exit_code, "holds no recording" in result.stderr) == (1, True)


@pytest.mark.parametrize("name", ["policy=ppo", "PPO_policy=mlp/steps", "run.parquet"])
def test_a_lost_file_is_found_whatever_the_dataset_is_called(tmp_path, name):
    with rlrecord.Writer(tmp_path / name) as writer:
        for episode in range(3):
            writer.write({"eps_id": [episode], "t": [0]})
            writer.flush()
    sorted((tmp_path / name).glob("*/*.parquet"))[1].unlink()
    assert "lacks batches: 1." in said(verify(tmp_path / name)["problems"])


def test_the_result_is_true_only_if_it_is_ok(tmp_path):
    with rlrecord.Writer(tmp_path) as writer:
        writer.write({"eps_id": [0], "t": [0]})
        assert rlrecord.verify(tmp_path)
        writer.write({"eps_id": [0], "t": [2]})
    assert not rlrecord.verify(tmp_path)
