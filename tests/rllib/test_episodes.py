"""Hand-built episodes through `ParquetWriter` and back."""

import numpy as np
import pytest
from gymnasium import spaces
from ray.rllib.env.multi_agent_episode import MultiAgentEpisode
from ray.rllib.env.single_agent_episode import SingleAgentEpisode

import rlrecord
from tests.support.footers import footer_of, validate_footers
from tests.support.same import assert_same

OBSERVATIONS = {
    "vector": lambda t: np.array([t, -t], np.float32),
    "int": lambda t: t,
    "nested": lambda t: {"a": np.full((2, 2), t, np.uint8), "b": (t, np.float32(t / 2))},
    "image": lambda t: np.full((40, 40, 3), t, np.uint8),
    "ragged": lambda t: np.arange(t + 1),
    "text": lambda t: f"room {t}",
}


def single(kind="vector", steps=4, end=True, **arguments):
    episode = SingleAgentEpisode(**arguments)
    episode.add_env_reset(OBSERVATIONS[kind](0), {"start": True})
    for t in range(1, steps + 1):
        outputs = {"action_logp": np.float32(-t), "state_out": {"h": np.full(2, t, np.float32)}}
        info = {"t": t, 3: np.arange(t)}
        episode.add_env_step(
            OBSERVATIONS[kind](t), t % 2, t / 2, info, terminated=end and t == steps, extra_model_outputs=outputs
        )
    return episode


def play(episode, moves):
    """Two agents take turns; a third joins at step 3."""
    for t in moves:
        actions = dict.fromkeys(episode.get_agents_to_act(), t)
        obs = {agent: np.float32([t]) for agent in [["a", 1][t % 2], *(["late"] if t >= 3 else [])]}
        outputs = {agent: {"action_logp": -1.0 * t} for agent in actions}
        infos = {agent: {"at": t} for agent in obs}
        episode.add_env_step(obs, actions, dict.fromkeys(actions, 1.0), infos, extra_model_outputs=outputs)
    return episode


def game(steps=5):
    episode = MultiAgentEpisode(
        agent_to_module_mapping_fn=lambda agent, _: "own" if agent == 1 else "shared",
        action_space={"a": spaces.Discrete(9), 1: spaces.Discrete(8), "late": spaces.Discrete(9)},
    )
    episode.add_env_reset(observations={"a": np.float32([0])}, infos={"a": {"at": 0}})
    return play(episode, range(1, steps + 1))


def round_trip(folder, *episodes):
    with rlrecord.ParquetWriter(folder) as writer:
        for episode in episodes:
            writer.write(episode)
    return list(rlrecord.open(folder).batches())


def state(episode):
    if isinstance(episode, MultiAgentEpisode):
        names = ("id_", "env_t", "env_t_started", "is_terminated", "is_truncated")
        return {
            **{name: getattr(episode, name) for name in names},
            "agents": {agent: state(own) for agent, own in episode.agent_episodes.items()},
            "modules": {agent: episode.module_for(agent) for agent in episode.agent_episodes},
            "by_env_step": episode.get_observations(return_list=True) if episode.agent_episodes else None,
            "waiting": [dict(episode._hanging_actions_end), dict(episode._hanging_rewards_end)],
        }
    buffers = {name: getattr(episode, name) for name in ("observations", "actions", "rewards", "infos")}
    names = ("id_", "agent_id", "module_id", "multi_agent_episode_id", "t", "t_started", "is_terminated")
    return {
        **{name: getattr(episode, name) for name in (*names, "is_truncated", "is_numpy")},
        **{name: [own.data, own.lookback] for name, own in (buffers | episode.extra_model_outputs).items()},
    }


@pytest.mark.parametrize("kind", OBSERVATIONS)
def test_a_single_agent_episode_comes_back(kind, tmp_path):
    episodes = [single(kind), single(kind, steps=1)]
    if kind not in ("ragged", "text"):
        episodes.append(single(kind).to_numpy())
    for found, episode in zip(round_trip(tmp_path, *episodes), episodes, strict=True):
        assert_same(state(found), state(episode))
        found.validate()


def test_lookback_is_kept_but_is_no_step(tmp_path):
    first = single(end=False)
    second = first.cut(len_lookback_buffer=2)
    outputs = {"action_logp": np.float32(0), "state_out": {"h": np.zeros(2, np.float32)}}
    empty = first.cut(len_lookback_buffer=2)
    second.add_env_step(OBSERVATIONS["vector"](5), 1, 9.0, truncated=True, extra_model_outputs=outputs)
    episodes = [first, second, empty, SingleAgentEpisode(), single(steps=0)]
    for found, episode in zip(round_trip(tmp_path, *episodes), episodes, strict=True):
        assert_same(state(found), state(episode))
    rows = rlrecord.open(tmp_path).to_numpy()
    assert (rows["t"].tolist(), rows["rewards"].tolist()) == ([0, 1, 2, 3, 4], [0.5, 1.0, 1.5, 2.0, 9.0])
    assert (set(rows["eps_id"]), rows["truncateds"].tolist()) == ({first.id_}, [False] * 4 + [True])
    assert (rows["infos"][0], rows["new_infos"][3]["t"]) == ({"start": True}, 4)


def test_spaces_come_back_and_describe_the_policy(tmp_path):
    given = {"observation_space": spaces.Box(-9, 9, (2,), np.float32), "action_space": spaces.Discrete(2)}
    (found,) = round_trip(tmp_path, single(**given))
    assert (found.observation_space, found.action_space) == tuple(given.values())
    assert footer_of(next(tmp_path.rglob("*.parquet")))["policy"]["action_space"]["n"] == 2
    validate_footers(tmp_path)


def test_a_multi_agent_episode_comes_back_and_can_go_on(tmp_path):
    episodes = [game(), game().to_numpy(), play(game().cut(1), [6, 7]), game(steps=0), MultiAgentEpisode()]
    found = round_trip(tmp_path, *episodes)
    for own, episode in zip(found, episodes, strict=True):
        assert_same(state(own), state(episode))
        assert own.action_space == episode.action_space
    assert_same(state(play(found[0], [6, 7])), state(play(episodes[0], [6, 7])))


@pytest.mark.parametrize("cut", [1, 2, 3, 4, 5])
def test_rows_of_a_multi_agent_episode_have_both_step_numbers(cut, tmp_path):
    first = game(cut)
    round_trip(tmp_path, first, play(first.cut(1), range(cut + 1, 7)))
    rows = rlrecord.open(tmp_path).to_numpy()
    assert set(rows["eps_id"]) == {first.id_}
    assert rows["env_t"].tolist() == rows["obs"][:, 0].tolist()
    assert sorted(zip(rows["agent_id"], rows["t"], rows["env_t"], rows["policy_id"], strict=True)) == [
        *(("1", t, 2 * t + 1, "own") for t in range(2)),
        *(("a", t, 2 * t, "shared") for t in range(3)),
        *(("late", t, t + 3, "shared") for t in range(3)),
    ]


def test_a_filter_narrows_an_episode_to_its_agents(tmp_path):
    episode = game()
    round_trip(tmp_path, episode)
    (found,) = rlrecord.open(tmp_path).filter(policy_id="own").batches()
    assert (found.id_, list(found.agent_episodes)) == (episode.id_, [1])
    assert_same(state(found.agent_episodes[1]), state(episode.agent_episodes[1]))
    with pytest.raises(rlrecord.QueryError, match="use episodes"):
        list(rlrecord.open(tmp_path).batches(columns=["obs"]))


def test_the_episode_is_copied_and_left_as_it_was(tmp_path):
    episode, untouched = single(id_="same"), single(id_="same")
    with rlrecord.ParquetWriter(tmp_path) as writer:
        writer.write(episode)
        assert_same(state(episode), state(untouched))
        episode.get_observations(0)[:] = 99
        episode.get_infos(0)["start"] = False
    assert_same(state(next(rlrecord.open(tmp_path).batches())), state(untouched))


def test_an_output_that_some_steps_lack_is_refused(tmp_path):
    broken = single(steps=5)
    broken.extra_model_outputs["action_logp"].data.pop()
    with rlrecord.ParquetWriter(tmp_path) as writer:
        with pytest.raises(rlrecord.BatchError, match="has 5 rows but action_logp has 4"):
            writer.write(broken)
        writer.write(single())
    assert len(rlrecord.open(tmp_path)) == 4
