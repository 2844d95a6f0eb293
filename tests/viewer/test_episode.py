import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

import rlrecord
from rlrecord.spaces.documents import space_to_json
from tests.support.viewing import Viewer, episode_steps, viewer_of


def test_agents_are_lanes_on_the_envs_clock(tmp_path):
    with rlrecord.Writer(tmp_path) as writer:
        writer.write(episode_steps(2, 7, None, env_t=[1, 3]), agent_id="o", policy_id="old")
        writer.write(episode_steps(1, 7, "truncateds", 2, env_t=[5]), agent_id="o", policy_id="new")
        writer.write(episode_steps(3, 7, env_t=[0, 2, 4], rewards=[1, -3, 0.5]), agent_id="x", policy_id="old")
        writer.write(episode_steps(1, 7, None, env_t=[4]), agent_id="z", policy_id="old")
    episode = Viewer(tmp_path).of_episode()
    assert [[lane[key] for key in ("agent", "policy", "ticks", "end")] for lane in episode["lanes"]] == [
        ["o", "old", [1, 3, 5], "unfinished"],
        ["o", "new", [5, 6], "truncated"],
        ["x", "old", [0, 2, 4, 6], "terminated"],
        ["z", "old", [4, 5], "unfinished"],
    ]
    assert (episode["first_tick"], episode["last_tick"], len(episode["notes"])) == (0, 6, 1)
    assert "changed its policy" in episode["notes"][0]
    assert episode["lanes"][2]["running_sum"] == [1, -2, -1.5]


@pytest.mark.parametrize(
    ("turns", "ends"),
    [
        ([[0, 2, 4], [1, 3]], [5, 5]),
        ([[0], [1]], [2, 2]),
        ([[0, 3], [1, 4, 6, 8], [2, 5, 7]], [6, 9, 9]),
        ([[0, 1], [0, 1, 2, 3]], [2, 4]),
    ],
    ids=["two players", "one turn each", "one drops out", "at the same time"],
)
def test_a_last_observation_is_not_shown_before_the_moves_that_it_has(tmp_path, turns, ends):
    with rlrecord.Writer(tmp_path) as writer:
        for agent, ticks in zip(("car_2", "car_10", "car_11"), turns, strict=False):
            writer.write(episode_steps(len(ticks), env_t=ticks), agent_id=agent)
    assert [lane["ticks"][-1] for lane in Viewer(tmp_path).of_episode()["lanes"]] == ends


def test_an_episode_that_a_filter_has_cut_says_so(tmp_path):
    with rlrecord.Writer(tmp_path) as writer:
        writer.write(episode_steps(5, end=None), iteration=1)
        writer.write(episode_steps(2, first_t=5), iteration=2)
    assert "leave out 5 steps" in Viewer(tmp_path, iteration=2).lane["notes"][0]
    assert Viewer(tmp_path).lane["notes"] == []


def test_gamma_is_the_configs_or_else_the_users(tmp_path):
    steps, metadata = episode_steps(2, vf_preds=np.zeros(2)), {"gamma": 0.5}
    assert viewer_of(tmp_path / "a", steps, metadata=metadata).lane["value"]["returns"] == [1.5, 1]
    assert viewer_of(tmp_path / "b", steps, metadata=metadata, run={"config": {"gamma": 1}}).lane["value"]["gamma"] == 1


def test_rllibs_default_stack_says_why_it_has_no_value_chart(tmp_path):
    run = {"api_stack": "new", "source": "env_runner"}
    assert "vf_preds" in viewer_of(tmp_path / "a", episode_steps(1), run=run).lane["chart_notes"][0]
    assert viewer_of(tmp_path / "b", episode_steps(1)).lane["chart_notes"] == []


@pytest.mark.parametrize("rewards", [[0, 0.5, 2], [1, float("inf"), 3.0]])
def test_rewards_in_a_list_of_ints_and_floats_have_a_chart_or_a_note(tmp_path, rewards):
    lane = viewer_of(tmp_path, episode_steps(3, rewards=rewards)).lane
    assert list(map(float, lane["rewards"])) == rewards if lane["rewards"] else "'rewards'" in lane["notes"][0]


def test_agents_without_a_clock_are_not_said_to_line_up(tmp_path):
    with rlrecord.Writer(tmp_path) as writer:
        for agent in "ab":
            writer.write(episode_steps(2), agent_id=agent)
    assert "no env_t" in Viewer(tmp_path).of_episode()["notes"][0]


def test_a_long_trajectory_among_others_comes_in_blocks_with_its_own_values(tmp_path):
    length, random = 2200, np.random.default_rng(0)
    obs = random.normal(size=(length + 1, 2, 3)).astype(np.float32)
    with rlrecord.Writer(tmp_path, max_file_bytes=50_000) as writer:
        for t in np.arange(length).reshape(-1, 200):
            steps = {"eps_id": np.tile([0, 1], len(t)), "t": t.repeat(2), "infos": [{"at": n} for n in t.repeat(2)]}
            writer.write(steps | {"obs": obs[t].reshape(-1, 3), "new_obs": obs[t + 1].reshape(-1, 3)})
    viewer = Viewer(tmp_path)
    answers = {url: viewer.get(url) for url in viewer.routes.urls_of(viewer.table["episode"][1])}
    blocks, infos = ([answer for url, answer in answers.items() if kind in url] for kind in ("steps", "infos"))
    assert np.array_equal(np.hstack([block["components"] for block in blocks]).astype(np.float32).T, obs[:-1, 1])
    assert blocks[0]["last"] is None and np.array_equal(np.float32(blocks[1]["last"]), obs[-1, 1])
    assert [row for block in infos for row in block["infos"]] == [[["at", str(t)]] for t in range(length)]
    assert [component["name"] for component in viewer.lane["components"]] == ["obs[0]", "obs[1]", "obs[2]"]


def test_numbers_and_text_arrive_exactly(tmp_path):
    obs = {
        "big": np.array([2**64 - 1, 3], np.uint64),
        "low": np.array([-(2**63), 2**53]),
        "odd": np.array([[np.nan, np.inf], [0.1, -np.inf]], np.float32),
        "half": np.array([0.5, 2], np.float16),
        "flag": [True, False],
        "mission": ["<script>", "go"],
    }
    info = {
        "n": 2**80,
        "x": np.float32(0.1),
        "in": {1: float("nan"), "e": {}},
        "s": "\ud800",
        "image": np.zeros((40, 40)),
    }
    viewer = viewer_of(tmp_path, episode_steps(2, 2**63 - 1, obs=obs, new_infos=[info, {}], infos={"hp": [3, 2]}))
    names = [component["name"] for component in viewer.lane["components"]]
    assert dict(zip(names, viewer.of_episode("/0/steps/0")["components"], strict=True)) == {
        "obs.big": [str(2**64 - 1), 3],
        "obs.low": [str(-(2**63)), 2**53],
        "obs.odd[0]": ["NaN", 0.1],
        "obs.odd[1]": ["Infinity", "-Infinity"],
        "obs.half": [0.5, 2],
        "obs.flag": [1, 0],
        "obs.mission": ["<script>", "go"],
    }
    infos = viewer.of_episode("/0/infos/0")
    texts = {"n": str(2**80), "x": "0.1", "in.1": "NaN", "in.e": "{}", "s": "\\ud800", "image": "float64[40, 40]"}
    assert list(map(dict, infos["new_infos"])) == [texts, {}] and infos["infos"] == [[["hp", "3"]], [["hp", "2"]]]
    assert viewer.of_episode()["eps_id"] == str(2**63 - 1)


@pytest.mark.parametrize("end", ["terminateds", "truncateds", None])
def test_the_estimate_stands_against_the_discounted_return(tmp_path, end):
    steps = episode_steps(3, end=end, rewards=[1, 2, 4], vf_preds=np.float32([0.1, 0.2, 0.3]))
    value = viewer_of(tmp_path, steps, run={"config": {"gamma": 0.5}}).lane["value"]
    assert (value["estimates"], value["returns"], value["gamma"]) == ([0.1, 0.2, 0.3], [3, 4, 4], 0.5)
    assert value["is_partial"] == bool(value["notes"]) == (end != "terminateds")


def test_no_return_is_given_without_gamma_or_across_a_gap(tmp_path):
    steps = episode_steps(4, t=[2, 3, 7, 8], vf_preds=np.zeros(4))
    value = viewer_of(tmp_path / "a", steps).lane["value"]
    assert value["returns"] is None and "gamma" in value["notes"][0]
    lane = viewer_of(tmp_path / "b", steps, run={"config": {"gamma": 1}}).lane
    assert lane["value"]["returns"] == [None, None, 2, 1]
    assert lane["gaps"] == [{"position": 0, "steps": 2}, {"position": 2, "steps": 3}]


def actions_of(path, space, actions, inputs, distribution=None, transforms=None, **columns):
    """The lane, and its first block's actions."""
    policy = {"action_distribution": distribution, "transforms": transforms or {}}
    if space is not None:
        policy["action_space"] = space_to_json(space)
    viewer = viewer_of(path, episode_steps(1, actions=actions, action_dist_inputs=[inputs], **columns), policy=policy)
    return viewer.lane, viewer.of_episode("/0/steps/0")["actions"]


def test_nested_actions_have_their_distributions_in_the_envs_units(tmp_path):
    space = spaces.Dict(
        turn=spaces.Discrete(2, start=5), aim=spaces.Box(0, 10, (1,)), keys=spaces.MultiDiscrete([2, 3])
    )
    inputs = [0.5, np.log(0.2), *np.log([0.25, 0.75]), *np.log([0.5, 0.3, 0.2]), *np.log([0.1, 0.9])]
    actions = {"turn": [6], "aim": np.float32([[0.5]]), "keys": [[0, 2]]}
    logp = np.log(0.9 * 0.25 * 0.2 / (0.2 * np.sqrt(2 * np.pi)))
    lane, blocks = actions_of(tmp_path, space, actions, inputs, None, {"normalized_actions": True}, action_logp=[logp])
    shown = {component["name"]: component | block for component, block in zip(lane["actions"], blocks, strict=True)}
    aim, key, turn = shown["actions.aim[0]"], shown["actions.keys[1]"], shown["actions.turn"]
    assert (aim["values"], aim["low"], aim["high"], aim["distribution"]) == ([7.5], 0, 10, "gaussian")
    assert aim["mean"] + aim["std"] == pytest.approx([7.5, 1])
    assert key["chosen"] == [2] and key["probs"][0] == pytest.approx([0.5, 0.3, 0.2])
    assert (turn["choices"], turn["values"], turn["chosen"]) == (["5", "6"], [6], [1])
    assert turn["probs"][0] == pytest.approx([0.1, 0.9])


def test_a_squashed_gaussian_comes_with_the_one_inside(tmp_path):
    lane, (block,) = actions_of(
        tmp_path, spaces.Box(-2, 2, (1,)), [[0.5]], [1.0, -1.0], "TorchSquashedGaussian", {"normalized_actions": True}
    )
    draws = 2 * np.tanh(np.random.default_rng(0).normal(1, np.exp(-1), 10**5))
    assert lane["actions"][0]["distribution"] == "squashed" and block["values"] == [1]
    assert block["inner_mean"] + block["inner_std"] == pytest.approx([1, np.exp(-1)])
    assert block["mean"] + block["std"] == pytest.approx([draws.mean(), draws.std()], abs=0.01)


@pytest.mark.parametrize(
    ("distribution", "logp", "reason"),
    [
        (None, None, "do not name"),
        (None, np.log(0.8), None),
        ("TorchCategorical", 0.0, None),
        ("TorchCategorical", np.log(0.5), "contradicts"),
        ("TorchBeta", None, "TorchBeta"),
    ],
)
def test_a_distribution_is_never_guessed(tmp_path, distribution, logp, reason):
    columns = {} if logp is None else {"action_logp": [logp]}
    lane, (block,) = actions_of(tmp_path, None, [1], np.log([0.2, 0.8]), distribution, **columns)
    assert block["values"] == [1] and ("probs" in block) == (reason is None)
    assert reason in lane["action_notes"][0] if reason else not lane["action_notes"]


def test_what_is_not_the_envs_own_says_so(tmp_path):
    steps = episode_steps(1, obs=[[0.5]], actions=[[0.25]])
    viewer = viewer_of(tmp_path, steps, run={"source": "converted"})
    assert all("as they were stored" in viewer.lane[notes][0] for notes in ("action_notes", "observation_notes"))
    block = viewer.of_episode("/0/steps/0")
    assert (block["components"], block["actions"]) == ([[0.5]], [{"values": [0.25]}])


def test_rendered_frames_are_the_envs_at_each_tick(tmp_path):
    env = rlrecord.record_env(
        gym.make("CartPole-v1", render_mode="rgb_array", max_episode_steps=3),
        tmp_path,
        render_one_in=1,
        render_size=None,
    )
    env.reset(seed=0)
    frames = [env.render(), *(env.step(1) and env.render() for _ in range(3))]
    env.close()
    viewer = Viewer(tmp_path)
    assert viewer.of_episode()["renders"] == {"width": 600, "height": 400, "ticks": [0, 1, 2, 3]}
    assert viewer.table["rendered"] == ["yes"]
    assert all(np.array_equal(viewer.of_episode(f"/render/{n}.png"), frame) for n, frame in enumerate(frames))


@pytest.mark.parametrize(
    "rest", ["/1/steps/0", "/0/steps/1", "/0/infos/0", "/0/image/0/0.png", "/render/0.png", "/0", "0"]
)
def test_what_an_episode_lacks_is_not_found(tmp_path, rest):
    viewer = viewer_of(tmp_path, episode_steps(2))
    assert viewer.get(f"api/episode/{viewer.table['episode'][0]}{rest}", 404)["error"]
    assert "no such episode" in viewer.get(f"api/episode/{'0' * 16}", 404)["error"]


def test_a_column_that_some_steps_lack_leaves_the_rest_to_be_shown(tmp_path):
    viewer = viewer_of(tmp_path, episode_steps(1, end=None, obs=[[1.0]]), episode_steps(1, first_t=1))
    assert "have no 'obs'" in viewer.lane["observation_notes"][0] and viewer.lane["rewards"] == [1, 1]
    assert viewer.of_episode("/0/steps/0")["components"] == []


def test_a_stand_in_is_not_shown_as_the_last_observation(tmp_path):
    viewer = viewer_of(tmp_path, episode_steps(2, obs=[1, 2], new_obs=[2, 2], has_new_obs=[True, False]))
    assert viewer.of_episode("/0/steps/0")["last"] is None
