"""The scripts behind docs/recipes.md."""

import re
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

from tests.test_docs import blocks
from tools.local_ray import REPOSITORY

EXAMPLES = REPOSITORY / "examples"


def output_of(name, folder):
    result = subprocess.run([sys.executable, EXAMPLES / name, folder], cwd=folder, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "RLRecordWarning" not in result.stderr
    return result.stdout


def test_the_page_shows_the_scripts_own_code():
    scripts = "".join(script.read_text() for script in EXAMPLES.glob("*.py"))
    shown = [code for _, code, _ in blocks(REPOSITORY / "docs" / "recipes.md")]
    assert shown and [code for code in shown if code not in scripts] == []


@pytest.mark.slow
def test_iql_learns_from_a_relabelled_mix(tmp_path):
    pytest.importorskip("ray.rllib.algorithms.iql")
    output = output_of("medium_expert.py", tmp_path)
    medium, expert, iql = map(int, re.findall(r"returns (-\d+)", output))
    assert medium < (medium + expert) / 2 < iql
    losses = list(map(float, re.findall(r"Validation loss (\S+)", output)))
    assert losses[-1] < losses[0]
    steps = pd.read_parquet(tmp_path / "medium-height")
    np.testing.assert_allclose(steps.rewards, (1 + np.stack(steps.new_obs)[:, 0]) / 2, atol=1e-6)


@pytest.mark.slow
def test_the_student_plays_as_the_winners_did(tmp_path):
    output = output_of("self_play.py", tmp_path)
    moves = {int(stones): int(taken) for stones, taken in re.findall(r"Of (\d+) stones the student takes (\d)", output)}
    assert (moves[2], moves[3]) == (2, 3)

    # The last mover wins, which the bare files tell without infos or `summary`.
    steps = pd.read_parquet(tmp_path).sort_values("env_t")
    games = steps.groupby("eps_id")
    won = steps[(steps.agent_id == games.agent_id.transform("last")) & games.terminateds.transform("last")]
    stones = np.stack(won.obs).argmax(axis=1)
    counts = pd.crosstab(stones, np.minimum(stones, won.actions.to_numpy() + 1))
    assert all(counts.loc[heap, taken] > 0.7 * counts.loc[heap].max() for heap, taken in moves.items())

    last = games.last().assign(opponent=games.policy_id.max()).query("terminateds and iteration == 6")
    rates = (last.policy_id == "main").groupby(last.opponent).mean()
    printed = re.search(r"^6 +(\S+) +(\S+)$", output, re.MULTILINE).groups()
    assert list(map(float, printed)) == pytest.approx(rates[["main_v1", "main_v2"]].tolist(), abs=0.006)
    assert rates["main_v1"] > 0.7 and rates["main_v1"] > rates["main_v2"]


@pytest.mark.slow
def test_stable_baselines_ppo_is_recorded_while_it_learns(tmp_path):
    pytest.importorskip("stable_baselines3")
    returns = list(map(float, re.findall(r"^\d+ +(\S+)$", output_of("stable_baselines.py", tmp_path), re.MULTILINE)))
    assert len(returns) == 10 and returns[-1] > 2 * returns[0]
    assert pd.read_parquet(tmp_path).groupby("iteration").size().tolist() == [4 * 256] * 10
