import contextlib
import csv
import io
import json
import operator
import os
import pty
import re
import signal
import subprocess
import sys
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest

import rlrecord
from rlrecord.cli.options import parse_storage_options
from rlrecord.storage.parquet.reading import ParquetFile
from tests.support.cli import run_cli
from tests.support.hunt import IDS, steps, write_hunt, written

PROGRAM = [sys.executable, "-m", "rlrecord"]
NASTY = "=1+1$\\frac$\x1b[31m\x9b[/red]:smile:\u202e\r"


@pytest.fixture(scope="module")
def hunt(tmp_path_factory):
    path = tmp_path_factory.mktemp("hunt")
    with write_hunt(path) as writer:
        writer.describe(run={"env": "Hunt"}, policies={"hunter": {"action_space": {"type": "Discrete", "n": 3}}})
        writer.write(steps(IDS[2], 2, 3), policy_id="hunter", agent_id=0, iteration=3)
        yield path


@pytest.fixture(scope="module")
def nasty(tmp_path_factory):
    path = tmp_path_factory.mktemp("nasty")
    with rlrecord.Writer(path, metadata={NASTY: NASTY}) as writer:
        writer.describe(run={"env": NASTY})
        columns = steps(1, 0, 2, "terminated", final={NASTY: NASTY, f"n{NASTY}": 1}) | {NASTY: [NASTY, NASTY]}
        writer.write(columns, policy_id=NASTY, agent_id=NASTY)
    return path


def output(*arguments, **options):
    result = run_cli(*arguments, **options)
    assert result.exit_code == 0, result.stderr
    return result.stdout


def answer(*arguments):
    return json.loads(output(*arguments, "--json"), parse_constant=pytest.fail)


def test_info(hunt):
    facts = answer("info", hunt)
    assert (facts["steps"], facts["phases"], facts["files"], facts["journals"]) == (13, {"train": 10, "eval": 3}, 2, 1)
    assert [(policy["policy_id"], policy["steps"], policy["agents"]) for policy in facts["policies"]] == [
        ("hunter", 11, [0]),
        ("prey", 2, [1]),
    ]
    lines = [line.split() for line in output("info", hunt).splitlines()]
    assert all(line in lines for line in (["iterations", "1", "to", "3"], ["env", "Hunt"], ["actions", "Discrete(3)"]))


@pytest.mark.parametrize(
    ("options", "count"),
    [
        (["--policy", "prey"], 2),
        (["--agent", "0", "--phase", "eval"], 3),
        (["--iteration", "-1"], 3),
        (["--iteration", "2..3"], 8),
        (["--iteration", "1", "--iteration", "3"], 8),
        (["--iteration", "9"], 0),
    ],
)
def test_filters(hunt, options, count):
    assert answer("info", hunt, *options)["steps"] == len(answer("head", hunt, "-n", 99, *options)) == count
    assert sum(row["length"] for row in answer("episodes", hunt, *options)) == count
    assert len(output("export", hunt, *options).splitlines()) == count + 1
    assert output("info", hunt, *options) and output("head", hunt, *options) and output("episodes", hunt, *options)


def test_info_reads_only_footers_and_imports_little(tmp_path, monkeypatch):
    write_hunt(tmp_path).close()
    monkeypatch.setattr(ParquetFile, "read", pytest.fail)
    assert answer("info", tmp_path)["bytes"] == sum(file.stat().st_size for file in tmp_path.rglob("*.parquet"))
    command = [sys.executable, "-X", "importtime", *PROGRAM[1:], "info", tmp_path]
    report = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    imported = {line.split("|")[-1].strip() for line in report.splitlines()}
    assert "pyarrow" in imported
    assert imported.isdisjoint({"pandas", "polars", "matplotlib", "ray", "torch"})


def test_schema(hunt):
    hunter, prey = answer("schema", hunt)
    assert [(policy["columns"][0]["name"], policy["columns"][0]["shape"]) for policy in (hunter, prey)] == [
        ("obs.position", [2]),
        ("obs.position", [3]),
    ]
    assert {"name": "new_infos.outcome.result", "type": "text"} in hunter["info_keys"]
    assert "new_infos.speed" in output("schema", hunt)
    assert "new_infos.speed" not in output("schema", hunt, "--no-infos")


def test_head(hunt):
    assert answer("head", hunt, "-n", 2, "-c", "eps_id", "-c", "obs.position", "-c", "new_infos.late") == [
        {"eps_id": IDS[0], "obs.position": [t, t], "new_infos.late": None} for t in range(2)
    ]
    header, *rows = (line.split() for line in output("head", hunt, "-n", 4).splitlines())
    assert (header[:4], len(rows), rows[3][:6]) == (
        ["eps_id", "agent_id", "t", "obs.position"],
        4,
        ["3", str(IDS[0]), "0", "3", "[3,", "3]"],
    )


def test_a_narrow_terminal_loses_no_column(hunt):
    shown = output("head", hunt, env={"TTY_COMPATIBLE": "1", "FORCE_COLOR": "1", "NO_COLOR": "1", "COLUMNS": "50"})
    lines = re.sub(r"\x1b\[[\d;]*m", "", shown).splitlines()
    assert max(map(len, lines)) <= 50
    assert {*answer("head", hunt)[0], str(IDS[0])} <= {word for line in lines for word in line.split()}


def test_episodes(hunt):
    best = answer("episodes", hunt, "--sort", "return", "-n", 1)
    assert [(row["eps_id"], row["return"], row["final_info.outcome.score"]) for row in best] == [
        (IDS[0], 15, 2**60 + 1)
    ]
    chosen = answer("episodes", hunt, "--complete", "--sort", "length", "--ascending", "-c", "length")
    assert chosen == [{"length": 2}, {"length": 3}, {"length": 5}]
    shown = output("episodes", hunt, "-n", 2)
    assert all(text in shown for text in ("terminated", "truncated", "won", "2 of 4 trajectories"))


def test_export_keeps_every_value(hunt, tmp_path):
    expected = rlrecord.open(hunt).to_pandas()
    output("export", hunt, "-o", tmp_path / "steps.csv")
    output("export", hunt, "-o", tmp_path / "steps.JSONL")
    table = pd.read_csv(tmp_path / "steps.csv", dtype_backend="numpy_nullable")
    lines = [json.loads(line) for line in (tmp_path / "steps.JSONL").read_text().splitlines()]
    assert list(table) == list(lines[0]) == list(expected)
    for name in ("eps_id", "rewards", "terminateds", "new_infos.outcome.score", "new_infos.outcome.result"):
        values = expected[name].dropna().tolist()
        assert table[name].dropna().tolist() == [line[name] for line in lines if line[name] is not None] == values
    assert json.loads(table["obs.position"][12]) == lines[12]["obs.position"] == [1, 1, 1]
    assert pd.to_datetime(table["written_at"]).tolist() == expected["written_at"].tolist()
    assert pd.read_csv(io.StringIO(output("export", hunt, "--summary")))["return"].tolist() == [15, 6, 6, 3]
    assert len(pd.read_csv(io.StringIO(output("export", hunt, "-c", "new_infos.late")))) == 13


def test_odd_values_make_strict_json(tmp_path):
    odd = [{(1, 2): 10**30, "set": {1}, "half": np.ones(2, np.float16)}, "\ud800"]
    columns = {
        "rewards": [np.nan, -np.inf],
        "odd": odd,
        "phases": np.ones((2, 1), complex),
        "infos": [{"raw": b"\xff"}] * 2,
    }
    written(tmp_path, columns)
    lines = [
        json.loads(line, parse_constant=pytest.fail) for line in output("export", tmp_path, "-f", "jsonl").splitlines()
    ]
    assert lines == answer("head", tmp_path)
    assert [(line["rewards"], line["infos.raw"]) for line in lines] == [(None, "/w==")] * 2
    assert lines[0]["odd"] == {"(1, 2)": 10**30, "set": [1], "half": [1, 1]}
    assert len(pd.read_csv(io.StringIO(output("export", tmp_path)))) == 2


def test_a_negative_number_beside_arrays_stays_a_number(tmp_path):
    written(tmp_path, {"actions": [-1]}, policy_id="a")
    written(tmp_path, {"actions": [[-0.5]]}, policy_id="b")
    assert output("export", tmp_path, "-c", "actions").split() == ['"actions"', "-1", '"[-0.5]"']


def test_no_formula_comes_out_of_a_csv(tmp_path):
    formulas = ["=A1", "+1", "-1", "@SUM(1)", "\t=1", "\r=1", " =1", "\n=1", "\uff1d1"]
    texts = [*formulas, 'a";=1', "a,\n=1"]
    written(tmp_path / "run", {"=name": texts, "n": [-1.5] * len(texts), "infos": [{"k": text} for text in texts]})
    output("export", tmp_path / "run", "-o", tmp_path / "out.csv", "-c", "=name", "-c", "n", "-c", "infos")
    with open(tmp_path / "out.csv", newline="", encoding="utf-8") as file:
        header, *rows = csv.reader(file)
    assert header == ["'=name", "n", "infos.k"]
    assert rows == [[text, "-1.5", text] for text in [f"'{formula}" for formula in formulas] + texts[-2:]]


def test_export_replaces_no_file_unasked_and_leaves_none_half_written(hunt, tmp_path):
    target = tmp_path / "out.csv"
    target.write_text("mine")
    assert "--overwrite" in run_cli("export", hunt, "-o", target).stderr
    assert run_cli("export", hunt, "-o", target, "--overwrite", "-c", "nothing").exit_code == 1
    assert (os.listdir(tmp_path), target.read_text()) == (["out.csv"], "mine")
    output("export", hunt, "-o", target, "--overwrite")
    assert target.read_text().startswith('"obs.position"')


def test_export_for_rllib(tmp_path):
    written(tmp_path / "run", {"obs": np.zeros((2, 1)), "rewards": [1.0, 2.0]})
    output("export", tmp_path / "run", "-f", "rllib-json", "-o", tmp_path / "out.json")
    assert json.loads((tmp_path / "out.json").read_text())["rewards"] == [1, 2]
    assert "--overwrite" in run_cli("export", tmp_path / "run", "-f", "rllib-json", "-o", tmp_path / "out.json").stderr


def test_plot_shows_the_right_numbers(hunt, tmp_path):
    shows = ["-s", "return", "-s", "actions", "-s", "new_infos.speed", "-s", "final_info.speed"]
    panels = answer("plot", hunt, *shows, "-o", tmp_path / "plot.png")
    numbers = operator.itemgetter("policy_id", "phase", "x", "y")
    assert [list(map(numbers, panel["series"])) for panel in panels] == [
        [("hunter", "train", [2], [15]), ("hunter", "eval", [2], [6]), ("prey", "train", [1], [3])],
        [("hunter", "train", [0, 1, 2], [3 / 8, 3 / 8, 2 / 8]), ("hunter", "eval", [0, 1, 2], [1 / 3] * 3)],
        [("prey", "train", [0, 1], [0.5, 0.5])],
        [
            ("hunter", "train", [1, 2, 3], [0.5, 1.75, 0.5]),
            ("hunter", "eval", [2], [0.5]),
            ("prey", "train", [1], [0.25]),
        ],
        [("hunter", "train", [2], [2]), ("hunter", "eval", [2], [1]), ("prey", "train", [1], [0.5])],
    ]
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_plot_of_continuous_actions_and_of_a_run_without_iterations(tmp_path):
    written(
        tmp_path / "run", steps(1, 0, 4) | {"actions": np.array([[0.5, 1.5], [0.5, np.nan], [0.5, 1.5], [4.5, 2.5]])}
    )
    result = run_cli("plot", tmp_path / "run", "-s", "return", "-s", "actions", "--json", "-o", tmp_path / "plot.svg")
    assert result.stderr.startswith("warning: No trajectory is complete")
    curve, first, second = json.loads(result.stdout)
    assert (curve["x_label"], curve["series"][0]["y"]) == ("trajectory", [10])
    assert [(panel["name"], panel["series"][0]["y"][0]) for panel in (first, second)] == [
        ("actions[0]", 0.75),
        ("actions[1]", 2 / 3),
    ]


def test_names_in_a_plot_stay_text(nasty, tmp_path):
    output("plot", nasty, "-s", "length", "-s", f"final_info.n{NASTY}", "-o", tmp_path / "plot.svg")
    assert ElementTree.parse(tmp_path / "plot.svg").getroot().tag.endswith("svg")
    assert "$\\frac$" in (tmp_path / "plot.svg").read_text()


@pytest.mark.parametrize(
    "arguments",
    [
        ["info"],
        ["info", "--json"],
        ["schema"],
        ["head"],
        ["episodes"],
        ["export"],
        ["export", "-f", "jsonl"],
        ["info", "--policy", "other"],
        ["head", "-c", "other"],
    ],
    ids=" ".join,
)
def test_text_from_a_dataset_stays_text(nasty, arguments):
    result = run_cli(*arguments, nasty)
    shown = result.stdout_bytes.decode() + result.stderr
    assert "[/red]:smile:" in shown
    assert shown.replace("\n", "").isprintable()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["head", "-c", "reward"], "The columns are: obs.position, obs.alive, actions, rewards"),
        (["head", "-c", "new_infos.sped"], "The keys are: new_infos.speed"),
        (["info", "--policy", "huntr"], "The policies are: 'hunter', 'prey'"),
        (["episodes", "--agent", "7"], "The agents are: 0, 1"),
        (["episodes", "--sort", "reward"], "The columns are: eps_id"),
        (["info", "--iteration", "last"], "expected a number"),
        (["info", "no/such/folder"], "does not exist"),
        (["info", "--storage-option", "hunter2"], "number 1 is not of the form KEY=VALUE"),
        (["plot"], "--output"),
        (["plot", "-o", "x.gif"], "neither .png nor .svg"),
        (["plot", "--json", "-s", "final_info.outcome.result"], "The numeric ones are: final_info.speed"),
        (["plot", "--json", "--iteration", "9"], "nothing to plot"),
        (["export", "-o", "x.txt"], "Add --format"),
        (["export", "-o", "no/such/folder/x.csv"], "no/such/folder/x.csv: No such file"),
        (["export", "-f", "rllib-json"], "Name it with --output"),
    ],
)
def test_an_error_is_one_line_that_says_what_to_do(hunt, arguments, message):
    result = run_cli(*arguments, hunt)
    assert (result.exit_code, result.stdout, result.stderr.count("\n")) == (1, "", 1)
    assert result.stderr.startswith("error: ")
    assert message in result.stderr


def test_damage_is_an_error_or_a_warning(tmp_path):
    written(tmp_path, steps(1, 0, 2), steps(2, 0, 3))
    min(tmp_path.rglob("*.parquet")).write_bytes(b"not Parquet")
    assert run_cli("info", tmp_path).exit_code == 1
    result = run_cli("info", tmp_path, "--skip-damaged", "--json")
    assert (json.loads(result.stdout)["steps"], result.stderr[:16]) == (3, "warning: Skipped")


def test_storage_options_have_types_but_credentials_are_text():
    options = ["anon=true", "secret=123", 'client_kwargs={"a": 1}', "endpoint_url=http://x/?a=b"]
    expected = {"anon": True, "secret": "123", "client_kwargs": {"a": 1}, "endpoint_url": "http://x/?a=b"}
    assert parse_storage_options(options) == expected
    options = ["pass=1234", "look_for_keys=false", "auth_timeout=5", 'auth=["me", "x"]']
    assert parse_storage_options(options) == {
        "pass": "1234",
        "look_for_keys": False,
        "auth_timeout": 5,
        "auth": ["me", "x"],
    }


@pytest.mark.parametrize(
    ("how", "status", "message"), [("close", 141, b""), ("interrupt", 130, b"error: Interrupted.\n")]
)
def test_a_command_that_is_stopped_ends_quietly(tmp_path, how, status, message):
    written(tmp_path, {"t": np.arange(50_000)})
    with subprocess.Popen([*PROGRAM, "export", tmp_path], stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.read(1)
        if how == "close":
            process.stdout.close()
        else:
            process.send_signal(signal.SIGINT)
            process.stdout.read()
        assert (process.stderr.read(), process.wait()) == (message, status)


def test_progress_shows_on_a_terminal_and_stays_out_of_the_result(hunt):
    assert run_cli("episodes", hunt).stderr == ""
    screen, terminal = pty.openpty()
    command, environment = [*PROGRAM, "episodes", hunt, "--json"], os.environ | {"TERM": "xterm"}
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=terminal, env=environment) as process:
        os.close(terminal)
        drawn = b""
        with contextlib.suppress(OSError):
            while block := os.read(screen, 4096):
                drawn += block
        os.close(screen)
        assert len(json.loads(process.stdout.read())) == 4
    assert b"Stitching" in drawn
