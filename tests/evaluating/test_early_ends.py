"""Episodes whose flags contradict their steps."""

import numpy as np
import pytest

import rlrecord


def test_steps_after_a_terminal_one_are_not_summed_in_silence(tmp_path):
    episode, t = np.divmod(np.arange(80), 4)
    with rlrecord.Writer(tmp_path / "run") as writer:
        steps = {"eps_id": episode, "t": t, "obs": t, "actions": t % 2, "action_logp": np.log(np.full(80, 0.5))}
        writer.write(steps | {"rewards": np.ones(80), "terminateds": t % 2 == 1})
    data = rlrecord.open(tmp_path / "run")

    def coin(obs, actions):
        return np.log(np.full(len(actions), 0.5))

    with pytest.raises(rlrecord.ConfigError, match="goes on after 'terminateds'"):
        rlrecord.evaluate(coin, data)
    with pytest.warns(rlrecord.RLRecordWarning, match="saved from some"):
        assert rlrecord.evaluate(coin, data.filter(where={"t": [0, 1]}).save(tmp_path / "cut")).logged_return == 2
