"""A vector env whose `eps_id` counts resets gives all its sub-envs one id."""

import numpy as np
import pytest

import rlrecord


@pytest.mark.parametrize("envs", [2, 4])
@pytest.mark.parametrize("files", [1, 2])
def test_episodes_that_take_turns_under_one_id_are_checked(tmp_path, envs, files):
    with rlrecord.Writer(tmp_path) as writer:
        for eps_id in range(2):
            for t in range(5):
                obs, keys = 100.0 * eps_id + 10 * np.arange(envs) + t, {"eps_id": eps_id, "t": t, "terminateds": t == 4}
                writer.write({"obs": obs, "new_obs": obs + 1} | {key: np.full(envs, one) for key, one in keys.items()})
            if files > 1:
                writer.flush()
    data = rlrecord.open(tmp_path)
    for read in (data.summary, lambda: list(data.episodes())):
        with pytest.warns(rlrecord.RLRecordWarning, match="new_obs is not the next step's obs"):
            read()
    assert "join" in [problem.kind for problem in rlrecord.verify(tmp_path).problems]
