import json

import numpy as np
import pytest

import rlrecord
from rlrecord.report.panels import panels_of
from tests.support.cli import run_cli
from tests.support.viewing import Viewer, episode_steps, run_code, viewer_of


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    """Two runs of two policies, whose episodes end in each way and reach over iterations."""
    path, random = tmp_path_factory.mktemp("sweep"), np.random.default_rng(0)
    for run in ("first", "second"):
        with rlrecord.Writer(path, run=run) as writer:
            for number in range(12):
                eps_id, phase = 2**62 + number, "eval" if number % 4 == 3 else "train"
                info = {
                    "won": bool(number % 2),
                    "score": number / 4,
                    "seed": 2**60 + number,
                    "who": f"<b>'{number % 3}",
                }
                for agent in (0, 1):
                    whose = {"policy_id": f"p{agent}", "agent_id": agent, "phase": phase}
                    end = ("terminateds", "truncateds", None)[number % 3]
                    writer.write(episode_steps(2, eps_id, None, new_infos=[{}] * 2), iteration=number // 3, **whose)
                    rest = episode_steps(3, eps_id, end, 2, rewards=random.normal(size=3), new_infos=[info] * 3)
                    writer.write(rest, iteration=number // 3 + 1, **whose)
    return path


def test_the_table_is_the_summary(sweep):
    table, summary = Viewer(sweep).table, rlrecord.open(sweep).summary()
    for name in ("length", "return", "iteration", "run", "policy_id", "phase"):
        assert table[name] == summary[name].tolist()
    assert table["eps_id"] == [str(eps_id) for eps_id in summary["eps_id"]]
    numbers = [int(eps_id) - 2**62 for eps_id in table["eps_id"]]
    assert table["end"] == [("terminated", "truncated", "unfinished")[number % 3] for number in numbers]
    assert table["final_info.seed"] == [None if number % 3 == 2 else str(2**60 + number) for number in numbers]
    assert table["final_info.score"] == [None if number % 3 == 2 else number / 4 for number in numbers]
    assert len(set(zip(table["episode"], table["run"], numbers, strict=True))) == len(set(table["episode"])) == 24
    assert table["lane"] == [int(agent) for agent in table["agent_id"]]


def test_facts_and_curves_are_those_of_info_and_plot(sweep):
    viewer = Viewer(sweep)
    overview, table, printed = viewer.get("api/overview"), viewer.table, run_cli("info", sweep).stdout.splitlines()
    assert [line.split(None, 1) for line in printed[1 : 1 + len(overview["facts"])]] == overview["facts"]
    for shown, panel in zip(overview["panels"], panels_of(rlrecord.open(sweep), ["return", "length"]), strict=True):
        for curve, series in zip(shown["curves"], panel.series, strict=True):
            assert (
                overview["series"][curve["series"]]["label"]
                == f"{series.recording.run}, {series.policy_id}, {series.phase}"
            )
            assert (curve["x"], curve["y"]) == (series.x.tolist(), series.y.tolist())
            for x, y in zip(curve["x"], curve["y"], strict=True):
                points = zip(table["series"], table["x"], table[panel.name], strict=True)
                assert np.mean([value for *at, value in points if at == [curve["series"], x]]) == pytest.approx(y)


@pytest.mark.parametrize("filters", [{}, {"iteration": [1, 2, 3], "agent_id": 1}, {"iteration": -1, "phase": "train"}])
def test_code_selects_exactly_the_rows_that_meet_a_condition(sweep, filters):
    overview = Viewer(sweep, **filters).get("api/overview")
    data = run_code(overview["code"], "data")
    summary = data.summary()
    assert summary.equals(rlrecord.open(sweep).filter(**filters).summary()) and "=-1" not in overview["code"]

    def check(code, is_kept):
        kept = eval(code, {"data": data, "summary": summary})
        if isinstance(kept, rlrecord.Dataset):
            assert kept.summary()["return"].tolist() == summary["return"][is_kept].tolist()
        else:
            assert summary[kept].index.tolist() == np.flatnonzero(is_kept).tolist(), code

    for column in overview["table"]["columns"]:
        values = column["values"]
        first = next(value for value in values if value is not None)
        for number, choice in enumerate(column.get("choices", ())):
            check(choice["code"], is_kept := [value == number for value in values])
            if column["argument"]:
                check(f"data.filter({column['argument']}=[{choice['literal']}])", is_kept)
        if column["kind"] == "text":
            check(f"{column['code']} == {json.dumps(first)}", [value == first for value in values])
        if column["kind"] == "number":
            check(f"{column['code']} >= {first}", is_kept := [v is not None and v >= first for v in values])
            if column["arguments"]:
                check(f"data.filter({column['arguments'][0]}={first})", is_kept)


def test_a_table_of_some_episodes_has_no_code(sweep):
    routes = Viewer(sweep).routes
    key = routes.catalogue.keys[5]
    overview = json.loads(routes.overview([key]).body)
    assert overview["table"]["episode"] == [key, key] and overview["code"] is None


def test_folders_whose_runs_have_no_name_are_curves_of_their_own(tmp_path):
    folders = [str(tmp_path / name) for name in "ab"]
    for folder, reward in zip(folders, (30.0, 0.0), strict=True):
        with rlrecord.Writer(folder) as writer:
            for number in range(2):
                writer.write(episode_steps(1, number, rewards=[reward], actions=[int(reward)]), iteration=number)
    viewer = Viewer(folders)
    overview = viewer.get("api/overview")
    assert [curve["y"] for curve in overview["panels"][0]["curves"]] == [[30, 30], [0, 0]]
    assert [series["label"] for series in overview["series"]] == [f"unnamed in {folder}" for folder in folders]
    assert set(zip(viewer.table["dataset"], viewer.table["return"], strict=True)) == {(folders[0], 30), (folders[1], 0)}
    (column,) = (column for column in overview["table"]["columns"] if column["name"] == "dataset")
    code = f"{overview['code']}\nsummary = data.summary()\nkept = data.filter(trajectories=summary[{{}}])"
    assert run_code(code.format(column["choices"][0]["code"]), "kept").summary()["return"].tolist() == [30, 30]

    shows = ["-s", "return", "-s", "rewards", "-s", "actions"]
    panels = json.loads(run_cli("plot", *folders, *shows, "--json", "-o", tmp_path / "p.svg").stdout)
    assert [[series["y"] for series in panel["series"]] for panel in panels] == [[[30, 30], [0, 0]]] * 2 + [
        [[0, 1], [1, 0]]
    ]
    assert [series["dataset"] for series in panels[0]["series"]] == folders
    (united,) = panels_of(rlrecord.open([rlrecord.open(folder) for folder in folders]), ["return"])
    assert [series.y.tolist() for series in united.series] == [[30, 30], [0, 0]]


def test_filters_that_leave_nothing_get_a_message(sweep):
    overview = Viewer(sweep, iteration=99).get("api/overview")
    assert (overview["message"], overview["panels"]) == ("No step meets the filters yet.", [])
    assert overview["table"]["rows"] == 0


def test_data_without_ids_rewards_or_iterations_says_so_and_can_be_watched(tmp_path):
    viewer = viewer_of(tmp_path, {"obs": [1, 2, 3], "terminateds": [False, True, True]})
    overview = viewer.get("api/overview")
    assert all(any(word in note for note in overview["notes"]) for word in ("eps_id", "'rewards'"))
    assert "no iteration" in overview["chart_notes"][0]
    assert [(panel["name"], panel["x_label"]) for panel in overview["panels"]] == [("length", "trajectory")]
    assert "return" not in viewer.table and viewer.table["length"] == [2, 1]
    assert viewer.lane["rewards"] is None and viewer.of_episode("/0/steps/0", row=1)["components"] == [[3]]


def test_returns_that_are_not_finite_are_shown(tmp_path):
    rewards = [np.nan, np.inf, -np.inf]
    viewer = viewer_of(tmp_path, *(episode_steps(1, n, rewards=[reward]) for n, reward in enumerate(rewards)))
    assert viewer.table["return"] == ["NaN", "Infinity", "-Infinity"]
    assert any("no finite value" in note for note in viewer.get("api/overview")["notes"])


def test_final_infos_that_the_table_lacks_are_named(tmp_path):
    viewer = viewer_of(tmp_path, episode_steps(1, new_infos=[{"path": [1, 2], "text": "\ud800", "none": None}]))
    assert viewer.table["final_info.text"] == ["\\ud800"]
    assert "'final_info.path'" in viewer.get("api/overview")["notes"][-1]
