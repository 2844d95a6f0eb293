"""The main job, as the examples do it on each API stack: record PPO, read it with pandas, and train BC from it."""

import re
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

from tests.support.footers import validate_footers
from tools.local_ray import REPOSITORY


@pytest.mark.parametrize("name", ["quickstart.py", pytest.param("old_api_stack.py", marks=pytest.mark.slow)])
def test_record_look_and_train(name, tmp_path):
    folder = tmp_path / "run"
    script = REPOSITORY / "examples" / name
    result = subprocess.run([sys.executable, script, folder], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr

    sampled = int(re.findall(r"PPO has sampled (\d+) steps", result.stdout)[-1])
    steps = pd.read_parquet(folder)
    assert len(steps) == sampled >= 10_000
    assert f"pandas reads {sampled} steps" in result.stdout
    for _, episode in steps.groupby("eps_id"):
        assert episode.t.tolist() == list(range(len(episode)))
        np.testing.assert_array_equal(np.stack(episode.new_obs)[:-1], np.stack(episode.obs)[1:])
    assert {file.suffix for file in folder.rglob("*") if file.is_file()} == {".parquet"}
    validate_footers(folder)

    random, cloned = map(int, re.search(r"Random play returns (\d+); BC returns (\d+)", result.stdout).groups())
    assert 10 < random < 40
    assert cloned > 5 * random
