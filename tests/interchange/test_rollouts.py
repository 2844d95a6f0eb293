"""JSON from real rollouts of the old API stack, judged against the env's own log."""

import copy

import numpy as np
import pytest
from ray.rllib.algorithms.ppo import PPOConfig

from rlrecord import RLRecordWarning
from tests.support.algorithms import built
from tests.support.logging_envs import ComeAndGo, Walk, key_of, read_log
from tests.support.old_stack import old_stack
from tests.support.rllib_json import converted, read_with_rllib


def sample_to_json(config, folder):
    config.offline_data(output=str(folder), output_write_episodes=False)
    with built(config.training(minibatch_size=16)) as algorithm:
        for _ in range(3):
            algorithm.env_runner.sample()
    return folder


@pytest.mark.parametrize("lstm", [False, True])
def test_a_vector_envs_steps_and_last_infos(tmp_path, ray_cluster, lstm):
    config = old_stack(PPOConfig, batch=32, model={"use_lstm": lstm, "lstm_cell_size": 4, "max_seq_len": 3})
    config.environment(FreshInfos, env_config={"log": tmp_path / "log"})
    config.env_runners(num_envs_per_env_runner=2, rollout_fragment_length=16)
    data, log = converted(sample_to_json(config, tmp_path / "json")), read_log(tmp_path / "log")
    columns = data.to_numpy()
    assert len(data) == 96 and ("state_out_0" in columns) == lstm
    logged = [log[key_of(obs)] for obs in columns["obs"]]
    for name in ("actions", "rewards", "terminateds", "truncateds", "t", "new_obs", "infos"):
        assert columns[name].tolist() == [step[name] for step in logged], name
    # RLlib never wrote an episode's last info, nor that of a step that the recording ends in.
    starts = set(map(key_of, columns["obs"]))
    expected = [step["new_infos"] if key_of(step["new_obs"]) in starts else None for step in logged]
    assert columns["new_infos"].tolist() == expected
    complete = data.summary().query("complete")
    assert len(complete) > 10
    np.testing.assert_array_equal(complete["return"], complete["length"] * (complete["length"] + 2) / 2)


class FreshInfos(Walk):
    """RLlib holds infos by reference, so its JSON would show a reused dict's last value in every row."""

    def reset(self, **options):
        return copy.deepcopy(super().reset(**options))

    def step(self, action):
        return copy.deepcopy(super().step(action))


def test_a_multi_agent_run_holds_what_json_reader_reads(tmp_path, ray_cluster):
    config = old_stack(PPOConfig, batch=16).environment(ComeAndGo, disable_env_checking=True)
    config.multi_agent(policies={"a", "b"}, policy_mapping_fn=lambda agent, *_, **__: "ab"[agent == "joiner"])
    folder = sample_to_json(config, tmp_path / "json")
    lines = read_with_rllib(folder)
    batches = [batch for line in lines for batch in line.policy_batches.values()]
    rows = [row for batch in batches for row in zip(batch["eps_id"], batch["agent_index"], batch["t"], strict=True)]
    with pytest.warns(RLRecordWarning, match=f"repeats {len(rows) - len(set(rows))} steps of agents that had finished"):
        data = converted(folder)
    for policy_id in "ab":
        columns = data.filter(policy_id=policy_id).to_numpy()
        for name in lines[0][policy_id].keys() - {"infos"}:
            expected = np.concatenate([line[policy_id][name] for line in lines])
            np.testing.assert_array_equal(columns[name], expected, name)
