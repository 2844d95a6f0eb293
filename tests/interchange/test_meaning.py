"""Trials and spaces stay with their steps in `convert`, and `export` says what RLlib's JSON cannot hold."""

import numpy as np
import pytest
from gymnasium import spaces
from ray.rllib.env.single_agent_episode import SingleAgentEpisode

import rlrecord
from rlrecord.building.tasks import TaskRunner
from rlrecord.dataset.scan import Scan
from rlrecord.interchange.rllib_files.export import export_rllib_json
from tests.interchange.test_ray_tables import episode_table, write_table
from tests.storage.test_copies import recording
from tests.storage.test_meaning import footers
from tests.support.footers import validate_footers
from tests.support.rllib_json import converted, steps, write_lines


def test_only_the_folders_of_tunes_trials_name_runs(tmp_path):
    for length, folder in enumerate(("PPO_00000", "PPO_00001", "mine"), 1):
        write_lines(tmp_path / "in" / folder / "output-2024-01-01_worker-0_0.json", steps(stop=length))
        for name in ("params.json", "result.json") if folder != "mine" else ():
            write_lines(tmp_path / "in" / folder / name, {})
    runs = converted(tmp_path / "in").runs
    assert dict(zip(runs.run, runs.steps, strict=True)) == {"PPO_00000": 1, "PPO_00001": 2, "unnamed": 3}
    assert rlrecord.convert(tmp_path / "in", tmp_path / "in.out").already_done
    validate_footers(tmp_path / "in.out")


def test_each_episode_keeps_its_own_action_space(tmp_path):
    states = []
    for bound in (1, 2, 2, None):
        episode = SingleAgentEpisode(action_space=bound and spaces.Box(-bound, bound, (1,)))
        episode.add_env_reset(np.float32([0]))
        episode.add_env_step(np.float32([1]), np.float32([0.5]), 1.0, terminated=True)
        states.append(episode.get_state())
    converted(write_table(tmp_path / "a.parquet", episode_table(*states)))
    found = [(f.policy.get("action_space", {}).get("high"), f.group_rows) for f in footers(tmp_path / "a.parquet.out")]
    assert found == [(1, [1]), (2, [2]), (None, [1])]


def test_a_conversion_with_a_task_without_steps_is_known_to_be_done(tmp_path, monkeypatch):
    monkeypatch.setattr(TaskRunner, "count_cpus", lambda self: 2)
    write_lines(tmp_path / "in/a/steps.json", steps())
    write_lines(tmp_path / "in/b/blank.json", "")
    assert rlrecord.convert(tmp_path / "in", tmp_path / "out").steps == 3
    again = rlrecord.convert(tmp_path / "in", tmp_path / "out")
    assert (again.already_done, again.steps) == (True, 3)


@pytest.mark.parametrize(
    ("recordings", "message"),
    [
        ([{}], "are normalised. Read it with actions_in_input_normalized=True"),
        ([{}, {"normalized": False}], "only some actions"),
        ([{"normalized": False, "observation_filter": "MeanStdFilter"}], "went through MeanStdFilter"),
        ([{"normalized": False, "n_step": 3}], "up to 3 steps"),
        ([{"normalized": False, "run": run} for run in "ab"], "of 2 runs"),
    ],
)
def test_an_export_says_what_the_json_does_not(tmp_path, recordings, message):
    for options in recordings:
        recording(tmp_path / "data", **options)
    with pytest.warns(rlrecord.RLRecordWarning, match=message) as caught:
        export_rllib_json(Scan.open(tmp_path / "data"), tmp_path / "json")
    assert len(caught) == 1
