"""The commands on a folder with several runs."""

import json
from xml.etree import ElementTree

import numpy as np
import pytest

import rlrecord
from rlrecord.dataset.policy_text import meaning_of, transforms_text
from rlrecord.storage.parquet.reading import ParquetFile
from tests.support.cli import run_cli
from tests.support.runs import write_run

NASTY = "_$\\frac$\x1b[31m[/red]:smile:"
DISCRETE = {"type": "Discrete", "n": 2}
BOX = {"type": "Box", "dtype": "float32", "shape": [2], "low": -2.0, "high": 2.0}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("runs")
    policy = {"action_space": DISCRETE, "transforms": {"normalized_actions": True}}
    write_run(path, {"id": "old", "env": "A", "config": {"lr": 0.1, "gamma": 1}}, [1, 2, 3], 10, policy=policy)
    write_run(path, {"id": NASTY, "env": "A", "config": {"lr": 0.2, "gamma": 1}}, [1, 2], 20, policy=policy)
    policy = {"action_space": DISCRETE | {"n": 5}}
    write_run(path, {"id": "new", "env": "B", "config": {"lr": 0.3, "gamma": 1}}, [1], 30, policy=policy)
    return path


def output(*arguments):
    result = run_cli(*arguments)
    assert (result.exit_code, result.stderr) == (0, "")
    return result.stdout


def answer(*arguments):
    return json.loads(output(*arguments, "--json"))


@pytest.mark.parametrize(
    ("options", "runs"),
    [
        (["--run", "old"], ["old"] * 3),
        (["--run", "-1", "--run", "-3", "--iteration", "1"], ["old", "new"]),
        (["--iteration", "-1"], ["new"]),
    ],
)
def test_every_command_takes_a_run(folder, options, runs):
    assert answer("info", folder, *options)["steps"] == 2 * len(runs)
    assert [row["run"] for row in answer("episodes", folder, *options)] == runs
    assert [row["run"] for row in answer("head", folder, "-c", "run", *options)][::2] == runs
    assert output("export", folder, "-c", "run", *options).split()[1::2] == [f'"{run}"' for run in runs]
    assert {series["run"] for series in answer("plot", folder, *options)[0]["series"]} == set(runs)
    assert len(answer("schema", folder, *options)) == 1


def test_info_keeps_the_runs_apart(folder, monkeypatch):
    monkeypatch.setattr(ParquetFile, "read", pytest.fail)
    facts = answer("info", folder)
    assert [(run["run"], run["steps"], run["iterations"]["last"]) for run in facts["runs"]] == [
        ("old", 6, 3),
        (NASTY, 4, 2),
        ("new", 2, 1),
    ]
    assert [(policy["runs"], policy["steps"], policy["action_space"]["n"]) for policy in facts["policies"]] == [
        (["old", NASTY], 10, 2),
        (["new"], 2, 5),
    ]
    shown = output("info", folder)
    lines = [line.split() for line in shown.splitlines() if line]
    assert ["run", "started", "steps", "iterations", "env", "config.lr"] in lines
    assert ["6", "1", "to", "3", "A", "0.1"] in [line[4:] for line in lines if line[0] == "old"]
    assert {"iterations", "env", "transforms"}.isdisjoint(line[0] for line in lines)
    assert "[/red]:smile:" in shown and shown.replace("\n", "").isprintable()


def test_episodes_names_the_run_where_there_are_several(folder):
    assert output("episodes", folder, "-n", 1).split()[0] == "run"
    assert "run" not in output("episodes", folder, "--run", "old").split()


def test_plot_has_a_line_for_each_run(folder, tmp_path):
    shows = ["-s", "return", "-s", "rewards", "-s", "actions"]
    panels = answer("plot", folder, *shows, "-o", tmp_path / "plot.svg")
    assert [[(series["run"], series["y"]) for series in panel["series"]] for panel in panels] == [
        [("old", [22, 24, 26]), (NASTY, [42, 44]), ("new", [62])],
        [("old", [11, 12, 13]), (NASTY, [21, 22]), ("new", [31])],
        [("old", [4 / 6, 2 / 6]), (NASTY, [0.75, 0.25]), ("new", [0.5, 0.5])],
    ]
    assert ElementTree.parse(tmp_path / "plot.svg").getroot().tag.endswith("svg")
    picture = (tmp_path / "plot.svg").read_text()
    assert "old (env=A, lr=0.1)" in picture and "_$\\frac$\\x1b[31m" in picture


def test_a_legend_names_a_policy_that_begins_with_an_underscore(tmp_path):
    with rlrecord.Writer(tmp_path / "data") as writer:
        writer.write({"actions": [0, 1]}, policy_id="_frozen")
    output("plot", tmp_path / "data", "-s", "actions", "-o", tmp_path / "plot.svg")
    assert "_frozen, train" in (tmp_path / "plot.svg").read_text()


def test_plot_says_which_runs_it_lacks_and_takes_a_users_column_run(tmp_path):
    write_run(tmp_path, "a", [1, 2], columns={"run": np.array([1, 3])})
    write_run(tmp_path, "b", [1], 10, columns={"terminateds": np.zeros(2, bool)})
    result = run_cli("plot", tmp_path, "--json", "-s", "return", "-s", "run")
    lines = [[(series["run"], series["y"]) for series in panel["series"]] for panel in json.loads(result.stdout)]
    assert lines == [[("a", [2, 4])], [("a", [2, 2])]]
    assert [line.endswith(": 'b'.") for line in result.stderr.splitlines()] == [True, True]


@pytest.mark.parametrize(
    ("space", "text"),
    [
        (DISCRETE, ""),
        (BOX | {"high": [1, "inf"]}, "clipped_actions"),
        ({"type": "Dict", "spaces": [["a", DISCRETE], ["b", BOX]]}, "normalized_actions, clipped_actions"),
        (None, "normalized_actions, clipped_actions"),
    ],
)
def test_units_are_named_only_for_spaces_that_have_them(space, text):
    assert transforms_text({"normalized_actions": True, "clipped_actions": True}, space) == text


def test_info_says_what_was_done_to_observations(tmp_path):
    transforms = {"frame_stack": 4, "connectors": ["Stack", "Norm"], "observation_filter": "Norm"}
    write_run(tmp_path, "a", [1], policy={"transforms": transforms}, columns={"env_obs": np.zeros(2)})
    lines = [" ".join(line.split()) for line in output("info", tmp_path).splitlines()]
    assert lines[-3:] == [
        "obs rewritten by Norm (the env's own are in env_obs)",
        "frame stack 4 (the policy saw that many frames, and obs holds one)",
        "connectors Stack, Norm",
    ]
    assert meaning_of({"transforms": transforms})["obs rewritten by"] == "Norm (the env's own are not stored)"
    assert not any(meaning_of({"transforms": {"frame_stack": 1, "connectors": [], "n_step": 1}}).values())


def test_many_runs_are_numbered_on_their_curves_and_in_the_legend(tmp_path):
    for number in range(11):
        write_run(tmp_path / "runs", f"run{number}", [1, 2], 100 * number)
    output("plot", tmp_path / "runs", "-s", "return", "-o", tmp_path / "plot.svg")
    picture = (tmp_path / "plot.svg").read_text()
    assert "<!-- 11: run10 -->" in picture and "<!-- 11 -->" in picture
