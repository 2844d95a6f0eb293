"""The kinds of record in RLlib's JSON, written by its own `JsonWriter` wherever that can still write them."""

import json

import numpy as np
import pytest
from ray.rllib.policy.sample_batch import MultiAgentBatch, concat_samples
from ray.rllib.utils.compression import pack

import rlrecord
from tests.support.rllib_json import (
    convert_lines,
    converted,
    one_by_one,
    read_with_rllib,
    sample_batch,
    steps,
    write_with_rllib,
)
from tests.support.same import assert_same


@pytest.mark.parametrize("compress", [(), ("obs", "new_obs"), ("obs", "actions", "rewards", "eps_id", "infos", "name")])
def test_every_column_comes_out_as_it_went_in(tmp_path, compress):
    batches = [
        sample_batch(2**62 + n, 0, n, name=np.array(["a"] * n), infos=np.array([{"n": [n]}] * n)) for n in (1, 20, 2)
    ]
    data = converted(write_with_rllib(tmp_path / "json", batches, compress))
    stored = concat_samples(list(data.batches()))
    for name, expected in concat_samples(batches).items():
        assert_same(stored[name], expected.astype(object) if name == "name" else expected, name)


@pytest.mark.parametrize("compress", [(), ("obs", "new_obs")])
def test_observations_packed_per_row(tmp_path, compress):
    batch = sample_batch()
    columns = converted(write_with_rllib(tmp_path / "json", [batch.copy().compress()], compress)).to_numpy()
    assert_same(columns["obs"], batch["obs"])


def test_policies_keep_their_own_shapes_and_may_be_absent(tmp_path):
    wide = {name: np.ones((2, 5), np.float32) for name in ("obs", "new_obs")}
    batches = [
        MultiAgentBatch({"a": sample_batch(1), "b/c": sample_batch(1, 0, 2, **wide)}, 3),
        MultiAgentBatch({"a": sample_batch(2, 0, 4)}, 4),
    ]
    data = converted(write_with_rllib(tmp_path / "json", batches))
    assert data.filter(policy_id="a").to_numpy()["obs"].shape == (7, 2)
    assert data.filter(policy_id="b/c").to_numpy()["obs"].shape == (2, 5)
    assert sum(batch.env_steps() for batch in data.batches()) == 7
    assert sorted(data.summary()["length"]) == [2, 3, 4]


@pytest.mark.parametrize("compress", [(), ("obs", "new_obs", "actions")])
@pytest.mark.parametrize("lengths", [(5, 2), (2, 5), (1, 3)])
def test_nested_spaces_even_when_a_tuple_is_as_long_as_its_batch(tmp_path, compress, lengths):
    def nested(t):
        obs = {"image": np.ones((len(t), 2, 2), np.float32) * t[:, None, None].astype("f4"), "pair": (t, t + 10)}
        return {"obs": obs, "new_obs": obs, "actions": (t.astype(np.float32)[:, None], {"key": t + 20})}

    batches = [sample_batch(n, 0, n, **nested(np.arange(n))) for n in lengths]
    columns = converted(write_with_rllib(tmp_path / "json", batches, compress)).to_numpy()
    for name, expected in nested(np.concatenate([np.arange(n) for n in lengths])).items():
        assert_same(columns[name], expected, name)


def test_nested_spaces_a_step_a_line(tmp_path):
    rows = one_by_one(steps(obs=[{"a": [t, 0.5], "b": [t, [1.5, 2.5]]} for t in range(3)], without=["new_obs"]))
    obs = convert_lines(tmp_path, *rows)["obs"]
    assert (obs["a"].shape, obs["b"][0].tolist(), obs["b"][1].shape) == ((3, 2), [0, 1, 2], (3, 2))


@pytest.mark.parametrize("padded", [False, True])
def test_sequences_keep_their_state_and_lose_their_padding(tmp_path, padded):
    def batch(eps_id):
        state = {"state_in_0": np.full((2, 4), eps_id, np.float32), "state_out_0": np.ones((5, 4), np.float32)}
        return sample_batch(eps_id, 0, 5, seq_lens=np.array([3, 2], np.int32), **state)

    batches = [batch(n).right_zero_pad(4) if padded else batch(n) for n in (1, 2)]
    (stored,) = converted(write_with_rllib(tmp_path / "json", batches)).batches()
    for name, expected in concat_samples([batch(1), batch(2)]).items():
        assert_same(stored[name], expected, name)


def test_dones_become_terminateds_as_in_rllib(tmp_path):
    columns = convert_lines(tmp_path, steps(dones=[False, False, True], without=["terminateds"]))
    (tmp_path / "json").mkdir()
    (tmp_path / "source.json").rename(tmp_path / "json" / "source.json")
    assert_same(columns["terminateds"], read_with_rllib(tmp_path / "json")[0]["terminateds"])
    assert not columns.keys() & {"dones", "truncateds", "agent_index", "infos", "new_infos"}


def test_dones_beside_terminateds_are_kept_only_if_they_say_more(tmp_path):
    flags = {"terminateds": [False] * 3, "truncateds": [False, False, True]}
    assert "source_dones" not in convert_lines(tmp_path / "a", steps(**flags, dones=[False, False, True]))
    assert convert_lines(tmp_path / "b", steps(**flags, dones=[True] * 3))["source_dones"].all()


@pytest.mark.parametrize(
    "records",
    [
        [{"value": steps()}],
        [{"value": json.dumps(steps())}],
        [steps(without=["type"])],
        one_by_one(steps()),
        [{"value": row} for row in one_by_one(steps())],
        [{"type": "SampleBatch", **row} for row in one_by_one(steps())],
        [{**row, "obs": pack(np.array(row["obs"], np.float32))} for row in one_by_one(steps())],
        [steps(1, t, t + 1, ends=t == 2) for t in range(3)],
    ],
)
def test_other_layouts_give_the_same_dataset(tmp_path, records):
    stored, expected = convert_lines(tmp_path / "a", *records), convert_lines(tmp_path / "b", steps())
    for name in steps(without=["type"]):
        assert_same(stored[name], expected[name], name)


def test_steps_name_their_agents_and_modules(tmp_path):
    rows = one_by_one(steps(agent_id=["x", "y", "x"], module_id=["left", "right", "left"], t=[0, 0, 1]))
    columns = convert_lines(tmp_path, *rows)
    assert list(zip(columns["policy_id"], columns["agent_id"], strict=True)) == [*[("left", "x")] * 2, ("right", "y")]
    assert not columns.keys() & {"user.agent_id", "module_id"}


def test_many_short_lines_become_few_batches(tmp_path):
    assert len(set(convert_lines(tmp_path, *one_by_one(steps(1, 0, 2000)))["batch_id"])) == 1


def nested_list(depth):
    return json.loads("[" * depth + "]" * depth)


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ("{'type': 'SampleBatch'}", "not valid JSON"),
        ("[1, 2]", "is a list"),
        ("7", "single value"),
        ({"lr": 0.1}, "none of the columns obs.*lr"),
        (steps(actions=[0]), "rewards has 3 rows but actions has 1"),
        (steps(obs={"a": [1, 2, 3], "b": [1]}), "obs.b has 1"),
        (steps(rewards=[1.0, "x", 1.0]), "rewards holds 'x'"),
        (steps(terminateds=[False, None, True]), "terminateds holds None"),
        (steps(obs="text"), "obs is 'text'"),
        (steps(obs=pack(np.ones(3))[:40]), "not base64 of LZ4"),
        (steps(obs=pack(7)), "obs is 7"),
        (steps(seq_lens=[2, 2]), "seq_lens adds up to 4 rows but obs has 3"),
        (steps(seq_lens=[[1], [1, 1]]), "seq_lens must hold"),
        (steps(seq_lens=[-1, 4]), "seq_lens must hold"),
        ({"type": "MultiAgentBatch", "count": 1}, "no policy_batches"),
        ({"type": "MultiAgentBatch", "count": "x", "policy_batches": {}}, "count is 'x'"),
        (steps(infos=[{}, {"a": nested_list(60)}, {}]), "nested more than 50"),
        (steps(extra=[1, nested_list(60), 2]), "nested more than 50"),
        (steps(obs=nested_list(300)), "nested more than 50"),
        pytest.param("[" * 100_000, "nested more than 50", id="brackets"),
    ],
)
def test_a_bad_line_is_named_with_its_cause_or_skipped(tmp_path, record, cause):
    with pytest.raises(rlrecord.ConversionError, match=rf"source\.json, line 3: .*{cause}.*--skip-bad"):
        convert_lines(tmp_path, steps(1), "", record, steps(2))
    with pytest.warns(rlrecord.RLRecordWarning, match="Skipped 2 bad lines"):
        columns = convert_lines(tmp_path, steps(1), record, record, steps(2), skip_bad=True)
    assert columns["eps_id"].tolist() == [1, 1, 1, 2, 2, 2]
