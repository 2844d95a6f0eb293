"""`record_env` on PettingZoo's envs, judged by what the players were told."""

import copy
from collections import defaultdict
from contextlib import nullcontext

import numpy as np
import pytest
from gymnasium import spaces
from mpe2 import simple_adversary_v3, simple_v3
from pettingzoo import ParallelEnv
from pettingzoo.classic import tictactoe_v3
from pettingzoo.test import api_test, parallel_api_test
from pettingzoo.utils import BaseWrapper, parallel_to_aec

import rlrecord
from rlrecord import BatchError, ConfigError, RLRecordWarning, record_env
from rlrecord.recording.rows import same_values
from tests.recording.envs import FIELDS, steps_of
from tests.support.footers import validate_footers


def play_turns(env, seed, turns=2**63):
    """Each agent's steps, by `last()`."""
    rng, steps, open_steps = np.random.default_rng(seed), defaultdict(list), {}
    env.reset(seed=seed)
    for agent in env.agent_iter(turns):
        obs, reward, terminated, truncated, info = copy.deepcopy(env.last())
        if agent in open_steps:
            values = *open_steps.pop(agent), obs, reward, terminated, truncated, info
            steps[agent].append(dict(zip(FIELDS, values, strict=True)))
        action = None
        if not (terminated or truncated):
            action = rng.choice(np.flatnonzero(obs["action_mask"]) if isinstance(obs, dict) else 5)
            open_steps[agent] = obs, info, action
        env.step(action)
    return steps


def play_parallel(env, seed):
    rng, steps = np.random.default_rng(seed), defaultdict(list)
    obs, infos = copy.deepcopy(env.reset(seed=seed))
    while env.agents:
        actions = {agent: rng.integers(5) for agent in env.agents}
        result = copy.deepcopy(env.step(actions))
        for agent in actions:
            steps[agent].append(
                {key: of[agent] for key, of in zip(FIELDS, (obs, infos, actions, *result), strict=True)}
            )
        obs, infos = result[0], result[4]
    return steps


GAMES = {
    "tic-tac-toe": (tictactoe_v3.env, play_turns),
    "mpe-turns": (lambda: simple_adversary_v3.env(max_cycles=4), play_turns),
    "mpe-parallel": (lambda: simple_adversary_v3.parallel_env(max_cycles=4), play_parallel),
}


class Scripted(ParallelEnv):
    """Each step of the script has, by agent, its reward and whether it ends. One that ends observes nothing."""

    metadata = {"name": "scripted"}  # noqa: RUF012
    possible_agents, render_mode = ("a", "b", "c"), None

    def __init__(self, *script):
        self.script = script

    def observation_space(self, agent):
        return spaces.Discrete(9)

    action_space = observation_space

    def reset(self, seed=None, options=None):
        self.t, self.agents = 0, ["a"]
        return {"a": 0}, {"a": {}}

    def step(self, actions):
        told, self.t = self.script[self.t], self.t + 1
        self.agents = [agent for agent, (_, ends) in told.items() if not ends]
        rewards, ends = ({agent: pair[index] for agent, pair in told.items()} for index in (0, 1))
        infos = {agent: {"t": self.t} for agent in told} | {"__common__": {"all": self.t}}
        return dict.fromkeys(self.agents, self.t), rewards, ends, dict.fromkeys(told, False), infos


@pytest.mark.parametrize("name", GAMES)
def test_rows_are_what_the_players_were_told_without_the_wrapper(name, tmp_path):
    make, play = GAMES[name]
    env = record_env(make(), tmp_path)
    for seed in range(4):
        play(env, seed)
    env.close()
    told = {(seed, agent): steps for seed in range(4) for agent, steps in play(make(), seed).items()}
    data = rlrecord.open(tmp_path)
    recorded = {(int(steps["reset_seed"][0]), steps.agent_id): steps_of(steps) for steps in data.episodes()}
    assert same_values(recorded, told)
    assert data.summary().complete.all() and data.summary().eps_id.nunique() == 4
    assert data.policies == (["adversary_0", "agent_0", "agent_1"] if "mpe" in name else ["default_policy"])
    mask = data.joint(data.summary().eps_id.iloc[0]).mask
    assert mask.all() if "parallel" in name else mask.argmax(axis=1).tolist()[:2] == [0, 1] and mask.sum() == len(mask)
    validate_footers(tmp_path)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_pettingzoos_checkers_accept_them(tmp_path):
    api_test(turns := record_env(tictactoe_v3.env(), tmp_path / "turns"), num_cycles=10)
    parallel_api_test(parallel := record_env(simple_adversary_v3.parallel_env(max_cycles=3), tmp_path / "parallel"), 5)
    turns.close(), parallel.close()


@pytest.mark.parametrize("moves", [[0, 3, 1, 4, 2], [0, 3, 1]])
def test_a_game_that_is_left_early_keeps_its_last_moves(moves, tmp_path):
    env = record_env(tictactoe_v3.env(), tmp_path, policy_id={"player_1": "x", "player_2": "o"})
    env.reset()
    for move in moves:
        env.attach(echo=move)
        env.step(move)
    is_won = len(moves) == 5
    with nullcontext() if is_won else pytest.warns(rlrecord.RLRecordWarning, match="left before an agent's next turn"):
        env.close()
    x, o = (rlrecord.open(tmp_path).filter(policy_id=policy).episode(0) for policy in "xo")
    assert (x["new_infos"][-1], o["new_infos"][-1]) == ({} if is_won else {"__cut_short__": True}, {})
    assert x["actions"].tolist() == x["echo"].tolist() == moves[::2] and o["actions"].tolist() == moves[1::2]
    assert (x["rewards"][-1], o["rewards"][-1]) == ((1, -1) if is_won else (0, 0))
    assert x["terminateds"][-1] == o["terminateds"][-1] == is_won and not x["truncateds"].any()
    assert o["new_obs"]["observation"][-1].sum() == len(moves)


@pytest.mark.parametrize("looks", [True, False])
def test_noisy_observations_are_the_callers_and_use_up_no_random_numbers(looks, tmp_path):
    class Noisy(BaseWrapper):
        def observe(self, agent):
            return self.env.observe(agent) + self.unwrapped.np_random.random()

    def play(env):
        env.reset(seed=0)
        seen = []
        for _ in range(6):
            seen.append(env.last(observe=looks)[0])
            env.step(1)
        env.close()
        return seen, env.unwrapped.np_random.random()

    seen, next_number = play(record_env(Noisy(simple_v3.env()), tmp_path))
    assert next_number == play(Noisy(simple_v3.env()))[1]
    stored = rlrecord.open(tmp_path).to_numpy()["obs"]
    assert len(stored) == 6 and (not looks or np.array_equal(stored, seen))


def test_agents_that_join_sit_out_end_unobserved_or_never_act(tmp_path):
    script = (
        {"a": (1, False), "b": (10, False)},
        {"a": (2, False), "b": (20, False), "c": (100, False)},
        {"a": (4, True), "b": (40, False), "c": (200, False)},
        {"b": (80, True), "c": (400, True)},
    )
    env = record_env(Scripted(*script), tmp_path)
    env.reset()
    env.step({"a": 1, "b": 7})  # b has not joined yet.
    env.attach(mood={"b": 0.5})
    env.step({"a": 2, "b": 3})
    with pytest.raises(BatchError, match="a dict by agent"):
        env.attach(mood=0.5)
    env.step({"b": 4})
    with pytest.warns(RLRecordWarning, match="never acted"):
        env.step({"b": 5})
    env.close()
    steps = rlrecord.open(tmp_path).to_pandas().sort_values(["agent_id", "t"])
    assert steps[["agent_id", "t", "env_t", "obs", "actions", "rewards", "new_obs", "terminateds"]].values.tolist() == [
        ["a", 0, 0, 0, 1, 1, 1, False],
        ["a", 1, 1, 1, 2, 2 + 4, 2, True],
        ["b", 0, 1, 1, 3, 10 + 20, 2, False],
        ["b", 1, 2, 2, 4, 40, 3, False],
        ["b", 2, 3, 3, 5, 80, 3, True],
    ]
    assert steps.mood.fillna(0).tolist() == [0, 0, 0.5, 0, 0]
    last_info = rlrecord.open(tmp_path).filter(agent_id="b").episode(0)["new_infos"][-1]
    assert last_info == {"t": 4, "__common__": {"all": 4}, "__unclaimed_rewards__": {"c": 700}}


def test_a_player_who_wins_without_a_move(tmp_path):
    class Forfeit(Scripted):
        def step(self, actions):
            self.agents = []
            ends = {"a": True, "b": True}
            return {"a": 1, "b": 1}, {"a": -1, "b": 1}, ends, dict.fromkeys(ends, False), {"a": {}, "b": {}}

    inner = parallel_to_aec(Forfeit())
    env = record_env(inner, tmp_path)
    env.reset()
    env.step(0)
    with pytest.warns(RLRecordWarning, match="never acted"):
        env.reset()
    env.close()
    (loser,) = rlrecord.open(tmp_path).episodes()
    assert loser["rewards"].tolist() == [-1] and loser["new_infos"][0] == {"__unclaimed_rewards__": {"b": 1}}


def test_a_function_seats_the_policies_anew_in_each_kept_episode(tmp_path):
    seats = iter("abcdef")
    env = record_env(tictactoe_v3.env(), tmp_path, policy_id=lambda agent: next(seats), one_in=2)
    for seed in range(3):
        play_turns(env, seed)
    env.close()
    summary = rlrecord.open(tmp_path).summary().sort_values(["eps_id", "agent_id"])
    assert summary.policy_id.tolist() == [*"abef"]


@pytest.mark.parametrize(("policy_id", "message"), [("all", "different spaces"), ({"agent_0": 0}, "lacks the agent")])
def test_policies_that_cannot_work_are_refused_at_the_start(policy_id, message, tmp_path):
    with pytest.raises(ConfigError, match=message):
        record_env(simple_adversary_v3.parallel_env(), tmp_path, policy_id=policy_id)


@pytest.mark.parametrize("is_parallel", [True, False])
def test_frames_are_those_of_render(is_parallel, tmp_path):
    class Drawn(Scripted):
        render_mode = "rgb_array"

        def step(self, actions):
            return {"a": self.t + 1, "b": self.t + 1}, *super().step(actions)[1:]

        def render(self):
            return np.full((8, 4, 3), self.t, np.uint8)

    both, last = {"a": (0, False), "b": (0, False)}, {"a": (0, True), "b": (0, True)}
    inner = Drawn(both, both, last)
    env = record_env(inner if is_parallel else parallel_to_aec(inner), tmp_path, render_one_in=2, render_size=4)
    for seed in range(2):
        (play_parallel if is_parallel else play_turns)(env, seed)
    env.close()
    data = rlrecord.open(tmp_path)
    summary = data.summary().sort_values("eps_id")
    assert summary.rendered.tolist() == [True, True, False, False]
    frames = np.array(data.joint(summary.eps_id.iloc[0]).rendered_frames())
    assert frames.shape[1:] == (4, 2, 3)
    assert frames[:, 0, 0, 0].tolist() == ([0, 1, 2, 3] if is_parallel else [0, 1, 1, 2, 2, 3])


def test_a_step_has_the_iteration_of_its_action_and_a_flush_has_a_decided_games_last_moves(tmp_path):
    game = rlrecord.record_env(tictactoe_v3.env(), tmp_path)
    for iteration in range(2):
        game.set_iteration(iteration)
        game.reset()
        for move in (0, 3, 1, 4, 2):
            game.attach(truth=iteration)
            game.step(move)
    game.flush()
    steps = rlrecord.open(tmp_path).to_pandas()
    assert sorted(steps["iteration"]) == [0] * 5 + [1] * 5 and (steps["iteration"] == steps["truth"]).all()
    game.step(None), game.step(None)
    game.close()
    data = rlrecord.open(tmp_path)
    assert len(data) == 10 and sorted(data.filter(iteration=0).summary()["return"]) == [-1, 1]
