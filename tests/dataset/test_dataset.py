import inspect
import itertools
import pickle
import subprocess
import sys
import tracemalloc

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import rlrecord
from rlrecord.dataset.dataset import scan_of
from tests.support.hunt import IDS, steps, write_hunt, written


@pytest.fixture(scope="module")
def hunt(tmp_path_factory):
    path = tmp_path_factory.mktemp("hunt")
    with write_hunt(path):
        yield rlrecord.open(path)


def rewards(data):
    return data.to_numpy("rewards")["rewards"].tolist()


def test_a_dataset_describes_itself(hunt):
    assert repr(hunt).endswith(": 12 steps, policies ['hunter', 'prey'], agents [0, 1], iterations 1 to 3>")
    assert repr(hunt.filter(agent_id=1)).endswith(": 2 steps, policy 'prey', agent 1, iteration 1>")
    assert repr(hunt.filter(iteration=9)).endswith(": 0 steps>")
    assert hunt.columns[:3] == ["obs.position", "obs.alive", "actions"]
    assert hunt.metadata["user"] == {"seed": 7}


def test_summary(hunt):
    summary = hunt.summary(gamma=0.5).drop(columns="writer_id")
    assert summary.astype(object).where(summary.notna(), None).to_dict("list") == {
        "eps_id": [*IDS, IDS[0]],
        "agent_id": [0, 0, 0, 1],
        "policy_id": ["hunter", "hunter", "hunter", "prey"],
        "length": [5, 3, 2, 2],
        "return": [15, 6, 3, 3],
        "discounted_return": [1 + 2 / 2 + 3 / 4 + 4 / 8 + 5 / 16, 1 + 2 / 2 + 3 / 4, 2, 2],
        "complete": [True, True, False, True],
        "terminated": [True, False, False, True],
        "truncated": [False, True, False, False],
        "phase": ["train", "eval", "train", "train"],
        "iteration": [2, 2, 3, 1],
        "first_t": [0, 0, 0, 0],
        "run": ["unnamed"] * 4,
        "final_info.speed": [2, 1, None, 0.5],
        "final_info.outcome.score": [2**60 + 1, None, None, -1],
        "final_info.outcome.result": ["won", None, None, "lost"],
        "final_info.late": [None, True, None, None],
    }
    cut = hunt.filter(iteration=2, phase="train").summary()
    assert cut[["length", "return", "first_t", "complete"]].values.tolist() == [[2, 9, 3, False]]
    assert hunt.filter(iteration=9).summary().shape == (0, 13)


def test_summary_of_bare_columns(tmp_path):
    data = written(tmp_path, {"dones": [False, True, False], "infos": [{}, {"score": 4}, {"score": 1}]})
    summary = data.summary()
    assert (summary["length"].tolist(), summary["last_info.score"].tolist()) == ([2, 1], [4, pd.NA])
    assert summary["return"].isna().all()
    assert len(data.filter(final_info={"score": 4})) == 2
    for ask in (lambda: data.filter(min_return=0), lambda: data.discounted_returns(0.9)):
        with pytest.raises(rlrecord.QueryError, match="need a column 'rewards'"):
            ask()


def test_returns_of_n_step_rewards_come_with_a_warning(tmp_path):
    with rlrecord.Writer(tmp_path) as writer:
        writer.describe(policies={"default_policy": {"transforms": {"n_step": 3}}})
        writer.write(steps(1, 0, 4) | {"terminateds": [False, True, True, True]})
    with pytest.warns(rlrecord.RLRecordWarning, match="n_step=3"):
        assert rlrecord.open(tmp_path).summary()["length"].tolist() == [4]


def test_env_runners_never_share_an_episode(tmp_path):
    for first in (0, 2):
        with rlrecord.Writer(tmp_path) as writer:
            writer.describe(run={"source": "env_runner"})
            writer.write(steps(1, first, first + 2))
    summary = rlrecord.open(tmp_path).summary()
    assert (summary["length"].tolist(), summary["writer_id"].nunique()) == ([2, 2], 2)


def test_a_converted_episode_without_its_start_is_incomplete(tmp_path):
    with rlrecord.Writer(tmp_path) as writer:
        writer.describe(run={"source": "converted"})
        writer.write({"terminateds": [False, True]})
        writer.write({"terminateds": [True], "t": [0]})
    summary = rlrecord.open(tmp_path).summary()
    assert (summary["complete"].tolist(), summary["first_t"].tolist()) == ([False, True], [pd.NA, 0])


def test_episodes_are_stitched_in_their_own_shapes(hunt):
    first, evaluated, unfinished, prey = hunt.episodes()
    assert first["obs"]["position"].tolist() == [[t, t] for t in range(5)]
    assert first["obs"]["position"].dtype == first["rewards"].dtype == np.float32
    assert first["new_infos"][-1]["outcome"] == {"score": 2**60 + 1, "result": "won"}
    assert prey["obs"]["position"].shape == (2, 3)
    assert (first.eps_id, first.agent_id, first.policy_id, first.iteration, len(first)) == (IDS[0], 0, "hunter", 2, 5)
    assert (evaluated.phase, evaluated.truncated, evaluated.complete, unfinished.complete) == (
        "eval",
        True,
        True,
        False,
    )
    assert repr(unfinished).startswith(f"<Trajectory {IDS[2]} of agent 0: 2 steps, not ended, incomplete; obs, actions")
    assert list(dict(next(hunt.episodes(["t", "phase"])))) == ["t", "phase"]
    assert list(hunt.filter(iteration=9).episodes()) == []
    prey["rewards"][0] = 0
    with pytest.raises(KeyError, match="The columns are: obs, actions"):
        first["observations"]
    with pytest.raises(rlrecord.QueryError, match="The columns are"):
        hunt.episodes("observations")


def test_a_column_that_some_steps_lack_is_masked_only_there(tmp_path):
    with rlrecord.Writer(tmp_path) as writer:
        writer.write(steps(1, 0, 1, "terminated") | {"value": [1.0]})
        writer.write(steps(2, 0, 1))
        writer.flush()
        writer.write(steps(2, 1, 2) | {"value": [2.0]})
    whole, partial = rlrecord.open(tmp_path).episodes()
    assert (type(whole["value"]), partial["value"].tolist()) == (np.ndarray, [None, 2])


@settings(max_examples=30)
@given(st.randoms(use_true_random=False), st.sampled_from([(), ("t",), ("eps_id",), ("t", "eps_id")]), st.booleans())
def test_interleaved_agents_stream_as_summary_lists_them(tmp_path_factory, random, without, reuses_ids):
    rows, truth, state = [], {}, dict.fromkeys(range(3), (0, 0))
    for serial in range(30):
        agent = random.randrange(3)
        episode, t = state[agent]
        ends = random.random() < 0.3
        rows.append(
            {"eps_id": 0 if reuses_ids else episode, "t": t, "rewards": serial, "terminateds": ends, "agent_id": agent}
        )
        truth.setdefault((agent, episode), []).append(serial)
        state[agent] = (episode + 1, 0) if ends else (episode, t + 1)
    frame = pd.DataFrame(rows).drop(columns=list(without))
    cuts = sorted({0, 30, *random.sample(range(30), 3)})
    batches = [frame[first:stop].to_dict("list") for first, stop in itertools.pairwise(cuts)]
    data = written(tmp_path_factory.mktemp("run"), *batches)
    found = list(data.episodes())
    assert [episode["rewards"].tolist() for episode in found] == sorted(truth.values(), key=max)
    described = [[episode.agent_id, episode["rewards"].sum(), episode.complete] for episode in found]
    assert described == data.summary()[["agent_id", "return", "complete"]].values.tolist()


@pytest.mark.parametrize("next_ends", [True, False])
def test_an_episodes_end_in_a_later_file_is_not_joined_to_the_next_one_with_its_id(tmp_path, next_ends):
    first = {"eps_id": [0], "t": [0], "rewards": [1.0], "terminateds": [False]}
    second = {"eps_id": [0, 0], "t": [1, 0], "rewards": [2.0, 30.0], "terminateds": [True, next_ends]}
    assert [episode["rewards"].tolist() for episode in written(tmp_path, first, second).episodes()] == [[1, 2], [30]]


def test_episodes_hold_no_more_memory_for_more_data(tmp_path):
    def peak(files):
        t = np.arange(2001 * files) % 10
        columns = {"obs": np.zeros((len(t), 16)), "eps_id": np.arange(len(t)) // 10, "t": t, "terminateds": t == 9}
        batches = ({name: rows[at : at + 2001] for name, rows in columns.items()} for at in range(0, len(t), 2001))
        data = written(tmp_path / str(files), *batches)
        tracemalloc.start()
        try:
            assert sum(map(len, data.episodes())) == len(t)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    peak(1)
    # A file's footer may cost a little. An index of all fragments would cost about 20 bytes a step.
    assert (peak(20) - peak(2)) / (18 * 2001) < 3


@pytest.mark.parametrize(
    ("conditions", "expected"),
    [
        ({"policy_id": "prey"}, [1, 2]),
        ({"agent_id": "1"}, [1, 2]),
        ({"agent_id": [0, 1], "iteration": np.int64(1)}, [1, 2, 3, 1, 2]),
        ({"phase": "eval"}, [1, 2, 3]),
        ({"iteration": -1}, [1, 2]),
        ({"iteration": -1, "phase": "eval"}, [1, 2, 3]),
        ({"iteration": [-2, -9], "phase": "train"}, [4, 5]),
        ({"iteration": range(3, 10**12)}, [1, 2]),
        ({"policy_id": "prey", "agent_id": 0}, []),
        ({"eps_id": IDS[1]}, [1, 2, 3]),
        ({"complete": False}, [1, 2]),
        ({"min_return": 6}, [1, 2, 3, 4, 5, 1, 2, 3]),
        ({"max_return": 6, "complete": True}, [1, 2, 3, 1, 2]),
        ({"final_info": {"outcome.result": "won"}}, [1, 2, 3, 4, 5]),
        ({"final_info": {"outcome.score": 2**60}}, []),
        ({"final_info": {"outcome.score": lambda score: score < 0}}, [1, 2]),
        ({"final_info": {"outcome.result": None}}, [1, 2, 3]),
        ({"iteration": 3, "final_info": {"late": True}}, []),
        ({"where": {"new_infos.speed": [1, 2]}}, [3, 5, 3]),
        ({"where": {"new_infos.late": True}}, [3]),
        ({"where": {"new_infos.speed": lambda speed: speed > 1, "actions": 1}}, [5]),
        ({"min_return": 10, "where": {"t": range(2)}}, [1, 2]),
    ],
)
def test_filter(hunt, conditions, expected):
    data = hunt.filter(**conditions)
    assert (rewards(data), len(data)) == (expected, len(expected))
    assert (
        data.summary()["return"].sum() == sum(episode["rewards"].sum() for episode in data.episodes()) == sum(expected)
    )


def test_filtered_data_can_be_pickled_and_filtered_again(hunt):
    data = pickle.loads(pickle.dumps(hunt.filter(where={"rewards": lambda value: value > 1})))
    assert rewards(data.filter(where={"t": [0, 1, 4]}).filter(policy_id="hunter")) == [2, 5, 2, 2]


def test_a_decimal_finds_the_float32_that_was_written(tmp_path):
    data = written(
        tmp_path, {"rewards": np.float32([0.1, 0.2]), "infos": [{"k": np.float32(0.1)}, {"k": np.float32(1)}]}
    )
    assert len(data.filter(where={"rewards": 0.1, "infos.k": 0.1})) == 1


@pytest.mark.parametrize(
    ("conditions", "message"),
    [
        ({"policy_id": "huntr"}, "no policy 'huntr'. The policies are: 'hunter', 'prey'"),
        ({"agent_id": 2}, "no agent 2. The agents are: 0, 1"),
        ({"phase": "test"}, "The phases are: 'train', 'eval'"),
        ({"iteration": "3"}, "expected a whole number"),
        ({"eps_id": float(IDS[0])}, "lost digits"),
        ({"min_return": "3"}, "expected a number"),
        ({"final_info": {"result": "won"}}, "The keys are: .*new_infos.outcome.result"),
        ({"where": {"new_infos.outcome": 1}}, "holds new_infos.outcome.score, new_infos.outcome.result"),
        ({"where": {"obs.position": 1}}, "Give a function"),
        ({"where": {"t": lambda t: t + 1}}, "give a bool for each"),
        ({"where": "t > 1"}, "expected a dict"),
    ],
)
def test_a_mistaken_filter_says_what_there_is(hunt, conditions, message):
    with pytest.raises(rlrecord.QueryError, match=message):
        hunt.filter(**conditions)


def test_split_is_by_episode_seeded_and_blind_to_layout(tmp_path):
    def held_out(order, seed):
        path = tmp_path / f"{order}-{seed}"
        with rlrecord.Writer(path) as writer:
            for first in (0, 2):
                for eps_id, agent in itertools.product(range(20)[::order], "ab"):
                    writer.write(steps(eps_id, first, first + 2), policy_id=agent, agent_id=agent)
                writer.flush()
        train, validation = rlrecord.open(path).split(0.25, seed)
        assert (len(train), len(validation)) == (15 * 8, 5 * 8)
        ids = set(validation.summary()["eps_id"])
        assert ids.isdisjoint(train.summary()["eps_id"])
        return ids

    assert held_out(1, 0) == held_out(-1, 0) != held_out(1, 1)


def test_a_split_of_data_without_ids_keeps_trajectories_whole(tmp_path):
    ends = np.arange(12) % 3 == 2
    data = written(tmp_path, *({"rewards": np.arange(12.0)[half], "dones": ends[half]} for half in np.s_[:5, 5:]))
    sides = [[episode["rewards"].tolist() for episode in side.episodes()] for side in data.split(0.5)]
    assert (len(sides[0]), sorted(sides[0] + sides[1])) == (2, np.arange(12).reshape(4, 3).tolist())


def test_a_split_that_cannot_be_made(hunt):
    assert all(len(side) for side in hunt.split(0.001))
    with pytest.raises(rlrecord.QueryError, match="between 0 and 1"):
        hunt.split(10)
    with pytest.raises(rlrecord.QueryError, match="at least 2 episodes"):
        hunt.filter(eps_id=IDS[0]).split()


def test_discounted_returns(hunt):
    assert hunt.discounted_returns(0.5).tolist() == [3.5625, 5.125, 6.25, 6.5, 5, 2.75, 3.5, 3, 2, 2, 2, 2]
    assert hunt.filter(agent_id=1, min_return=0).discounted_returns(1).tolist() == [3, 2]
    with pytest.raises(rlrecord.QueryError, match="from 0 to 1"):
        hunt.discounted_returns(99)


def test_joint_view_shows_who_acted(hunt):
    joint = hunt.joint(IDS[0])
    assert (joint.eps_id, joint.agents, joint.steps.tolist()) == (IDS[0], [0, 1], [0, 1, 2, 3, 4])
    assert joint.mask.T.tolist() == [[True] * 5, [False, True, True, False, False]]
    assert joint["rewards"].T.tolist() == [[1, 2, 3, 4, 5], [0, 1, 2, 0, 0]]
    assert [cell.tolist() for cell in joint["obs"]["position"][2]] == [[2, 2], [1, 1, 1]]
    assert joint["new_infos"][0].tolist() == [{"speed": 0}, None]
    assert hunt.joint(IDS[1], "obs")["obs"]["position"].shape == (3, 1, 2)
    assert "5 steps of agents [0, 1]" in repr(joint)
    with pytest.raises(rlrecord.QueryError, match="no episode 5"):
        hunt.joint(5)


def test_joint_view_of_unlike_agents_and_of_a_reused_id(tmp_path):
    written(tmp_path, {"eps_id": [1, 1], "t": [0, 2], "actions": [4, 5]}, policy_id="p", agent_id="b")
    data = written(tmp_path, {"eps_id": [1], "t": [0], "actions": [[0.5, 1]]}, policy_id="q", agent_id="a")
    joint = data.joint(1)
    assert (joint.agents, joint.mask.tolist()) == (["a", "b"], [[True, True], [False, False], [False, True]])
    assert (joint["actions"][0, 0].tolist(), joint["actions"][:, 1].tolist()) == ([0.5, 1], [4, None, 5])
    with pytest.raises(rlrecord.QueryError, match="Several episodes have the id 1"):
        written(tmp_path, {"eps_id": [1], "t": [0]}, policy_id="q", agent_id="a").joint(1)


def test_windows_cross_no_episode_or_agent(hunt):
    windows = hunt.windows(3, columns="rewards")
    assert windows["rewards"].tolist() == [[1, 2, 3], [4, 5, 0], [1, 2, 3], [1, 2, 0], [1, 2, 0]]
    assert (windows["mask"] == (windows["rewards"] > 0)).all()
    nested = hunt.filter(policy_id="hunter").windows(4, stride=1)
    assert nested["obs"]["position"][:, :, 1].tolist() == [[0, 1, 2, 3], [1, 2, 3, 4], [0, 1, 2, 0], [0, 1, 0, 0]]
    assert "infos" not in nested
    assert hunt.filter(iteration=9, policy_id="prey").windows(4)["obs"]["position"].shape == (0, 4, 3)
    with pytest.raises(rlrecord.QueryError, match="length is 0"):
        hunt.windows(0)


def test_the_sampler_takes_every_argument_of_its_class(hunt):
    from rlrecord.dataset.sampling.sampler import Sampler

    def defaults(function):
        return {name: parameter.default for name, parameter in inspect.signature(function).parameters.items()}

    assert (
        defaults(hunt.sampler).items()
        == {n: d for n, d in defaults(Sampler).items() if n not in ("scan", "derive", "stride")}.items()
    )
    assert sorted(next(iter(hunt.sampler(12, columns="rewards")))["rewards"]) == sorted(rewards(hunt))


def test_queries_import_neither_ray_nor_torch(tmp_path):
    write_hunt(tmp_path).close()
    script = f"""
import sys, rlrecord
data = rlrecord.open({str(tmp_path)!r}).filter(policy_id="hunter")
assert "pandas" not in sys.modules
data.to_pandas(), data.to_polars().collect(), data.summary(), list(data.episodes()), data.windows(2), data.split()
data.joint({IDS[0]}), data.env_actions(), data.filter(min_return=1).discounted_returns(0.9)
assert not {{"ray", "torch", "gymnasium", "matplotlib"}} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.fixture
def numbered(tmp_path):
    with rlrecord.Writer(tmp_path) as writer:
        for episode in range(3):
            t = np.arange(episode + 1)
            columns = {"rewards": t / 2, "t": t, "eps_id": np.full(len(t), episode), "infos": [{"k": 1}] * len(t)}
            writer.write(columns, agent_id=7, iteration=episode)
    return rlrecord.open(tmp_path)


def test_ids_from_a_row_of_only_numbers_find_their_episode(numbered):
    row = numbered.summary()[["eps_id", "agent_id", "iteration", "return"]].iloc[2]
    assert row.dtype == float
    assert len(numbered.filter(eps_id=row["eps_id"], agent_id=row["agent_id"], iteration=row["iteration"])) == 3
    assert len(numbered.joint(row["eps_id"])) == 3


@pytest.mark.parametrize(
    ("conditions", "message"),
    [
        ({"eps_id": pd.Series([True, False, True])}, "holds a bool"),
        ({"eps_id": pd.DataFrame({"eps_id": [1]})}, "holds a DataFrame"),
        ({"eps_id": lambda ids: ids > 1}, "holds a function"),
        ({"complete": "False"}, "expected True or False"),
        ({"where": {"t": ">1"}}, "no integer value equals"),
        ({"where": {"infos.k": {"gt": 0}}}, "no integer value equals"),
        ({"where": {"policy_id": "default"}}, "The policies are: 'default_policy'"),
        ({"where": {"agent_id": [8]}}, "The agents are: 7"),
    ],
)
def test_a_condition_that_nothing_could_meet_is_a_mistake(numbered, conditions, message):
    with pytest.raises(rlrecord.QueryError, match=message):
        numbered.filter(**conditions)


def test_text_may_be_sought_in_an_info_that_holds_only_numbers_so_far(numbered):
    with pytest.warns(rlrecord.RLRecordWarning, match="only integer values there, such as 1"):
        assert len(numbered.filter(where={"infos.k": "timeout"})) == 0


def test_a_scan_names_the_columns_of_its_selected_files(tmp_path):
    sequences = {"obs": {"x": [1, 2]}, "infos": [{}, {}], "seq_lens": [2], "state_in_0": np.ones((1, 3))}
    written(tmp_path, sequences, policy_id="a")
    scan = scan_of(written(tmp_path, {"obs": {"x": [3]}, "rewards": [1.0]}, policy_id="b"))
    assert scan.written_names == ["obs.x", "infos", "seq_lens", "state_in_0", "rewards"]
    assert scan.step_names == ["obs.x", "rewards"]
    assert [column.name for column in scan.written_columns].count("obs.x") == 2
    assert scan.narrow(policies=["b"]).written_names == ["obs.x", "rewards"]
