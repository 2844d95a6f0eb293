"""`evaluate` with a function for a policy, against values that are worked out by hand."""

import math
import pickle
import subprocess
import sys
import tracemalloc
from collections import Counter

import numpy as np
import pytest
from gymnasium import spaces

import rlrecord
from rlrecord import ConfigError, RLRecordWarning
from tests.support import two_doors
from tests.support.two_doors import GAMMA, JUDGED_VALUE, judged, play, written

few_episodes = pytest.mark.filterwarnings("ignore:Few episodes carry")


def episode(actions, probabilities, rewards, number=0, **others):
    t = np.arange(len(actions))
    columns = {"eps_id": np.full(len(t), number), "t": t, "obs": t, "actions": np.array(actions)}
    columns |= {"action_logp": np.log(probabilities), "rewards": np.array(rewards, float), "terminateds": t == t[-1]}
    return {key: np.array(rows) for key, rows in (columns | others).items() if rows is not None}


def mostly_one(obs, actions):
    return np.log([0.2, 0.8])[actions]


@pytest.fixture(scope="module")
def doors(tmp_path_factory):
    return written(tmp_path_factory.mktemp("doors"), play(600))


@few_episodes
def test_each_number_is_the_one_worked_out_by_hand(tmp_path):
    # The ratios are 1.6 and 0.8 in the first episode, and 0.4 in the second.
    data = written(tmp_path, episode([1, 0], [0.5, 0.25], [1, 10]), episode([0], [0.5], [3], 1))
    report = rlrecord.evaluate(mostly_one, data, gamma=0.5)
    ordinary = 1.28 * 6 + 0.4 * 3
    expected = {"is": ordinary / 2, "wis": ordinary / 1.68, "pdis": (1.6 * 1 + 1.28 * 5 + 0.4 * 3) / 2}
    assert {name: estimate.value for name, estimate in report.estimates.items()} == pytest.approx(expected)
    assert report.log_likelihood.value == pytest.approx(math.log(0.8 * 0.2 * 0.2) / 3)
    assert report.effective_episodes.value == pytest.approx(1.68**2 / (1.28**2 + 0.4**2))
    assert (report.logged_return, report.mean_weight) == pytest.approx((4.5, 0.84))
    assert (report.estimates["wis"].low, report.estimates["wis"].high) == pytest.approx((3, 6))
    assert (report.episodes, report.steps, report.left_out, report.agents) == (2, 3, 0, [])


def test_intervals_cover_the_true_values_at_about_their_stated_rate(tmp_path):
    trials, size, covered, means = 150, 100, Counter(), Counter()
    truths = dict.fromkeys(("is", "wis", "pdis"), JUDGED_VALUE)
    truths |= {"logged_return": two_doors.LOGGING_VALUE, "log_likelihood": two_doors.LOG_LIKELIHOOD, "mean_weight": 1}
    data = written(tmp_path, *((play(size, trial), {"policy_id": trial}) for trial in range(trials)))
    for trial in range(trials):
        report = rlrecord.evaluate(judged, data.filter(policy_id=trial), GAMMA, confidence=0.8, resamples=200)
        for name, truth in truths.items():
            estimate = (vars(report) | report.estimates)[name]
            covered[name] += (estimate.low <= truth <= estimate.high) / trials
            means[name] += estimate.value / trials
    assert means == pytest.approx(truths, rel=0.05)
    # Of 150 trials, the share that is covered has a standard error of 0.033.
    assert covered == pytest.approx(dict.fromkeys(truths, 0.8), abs=0.09)


def test_the_seed_decides_the_intervals_and_not_the_values(doors):
    first, again, other = (rlrecord.evaluate(judged, doors, seed=seed).estimates["wis"] for seed in (0, 0, 1))
    assert (first.low, first.high) == (again.low, again.high) != (other.low, other.high)
    assert first.value == other.value


def test_the_report_reads_well_and_pickles(doors):
    report = rlrecord.evaluate(judged, doors, GAMMA, estimators="wis")
    lines = repr(report).splitlines()
    assert lines[0] == f"<rlrecord.Evaluation of 600 episodes, {len(doors):,} steps; gamma 0.9, 95% intervals>"
    names = ["log_likelihood", "wis", "logged_return", "effective_episodes", "mean_weight"]
    assert [line.split()[0] for line in lines[1:]] == names
    assert repr(pickle.loads(pickle.dumps(report))) == repr(report)


@few_episodes
@pytest.mark.parametrize("action", [0, 1])
def test_weights_beyond_any_float_give_no_nan(tmp_path, action):
    lengths = (3000, 6000, 6000)  # The weights are 1.6 or 0.4 to these powers.
    batches = [episode([action] * n, [0.5] * n, [i + 1.0] + [0] * (n - 1), i) for i, n in enumerate(lengths)]
    report = rlrecord.evaluate(mostly_one, written(tmp_path, *batches))
    assert report.estimates["wis"] == pytest.approx(2.5 if action else 1)
    assert report.effective_episodes == pytest.approx(2 if action else 1)
    assert report.estimates["pdis"] == pytest.approx(2 * (1.6 if action else 0.4))
    assert report.estimates["is"] == (math.inf if action else 0)
    assert not np.isnan([(estimate.low, estimate.high) for estimate in report.estimates.values()]).any()


def test_a_deterministic_policy_is_judged_by_the_episodes_that_follow_it(doors):
    report = rlrecord.evaluate(lambda obs, actions: np.where(actions == (obs < 2), 0, -np.inf), doors, GAMMA)
    assert report.estimates["wis"].low < 0.9 * 2 + 0.81 < report.estimates["wis"].high
    steps = doors.to_numpy(["obs", "actions"])
    assert report.impossible_steps == (steps["actions"] != (steps["obs"] < 2)).sum()
    assert report.log_likelihood == -math.inf and "never takes the logged action" in repr(report)


def test_it_warns_when_few_episodes_carry_the_weight(tmp_path):
    actions = np.random.default_rng(0).integers(2, size=(100, 30))
    data = written(tmp_path, *(episode(row, [0.5] * 30, row, i) for i, row in enumerate(actions)))
    with pytest.warns(RLRecordWarning, match="Few episodes carry the weight: 100 episodes count as") as caught:
        report = rlrecord.evaluate(mostly_one, data)
    assert report.effective_episodes < 10 and caught[0].filename == __file__
    assert report.caveats == [str(caught[0].message)]
    with pytest.warns(RLRecordWarning, match="count as 0 effective"):
        report = rlrecord.evaluate(lambda obs, actions: np.full(30, -np.inf), data)
    assert report.estimates["is"] == 0 and math.isnan(report.estimates["wis"])


def test_it_warns_when_the_policy_takes_actions_that_were_never_logged(doors):
    with pytest.warns(RLRecordWarning, match="weights average 0.6.* where 1 is expected"):
        rlrecord.evaluate(lambda obs, actions: judged(obs, actions) + np.log(np.where(obs, 1, 0.65)), doors)


@few_episodes
def test_one_episode_has_no_interval(tmp_path):
    estimate = rlrecord.evaluate(mostly_one, written(tmp_path, episode([1], [0.5], [2]))).estimates["wis"]
    assert (estimate.value, estimate.low, estimate.high) == (2, -math.inf, math.inf)


@few_episodes
def test_only_complete_episodes_are_used(tmp_path):
    no, end = [False, False], [False, True]
    data = written(
        tmp_path,
        episode([1, 1], [0.8] * 2, [1, 1], 0, truncateds=no),
        episode([1, 1], [0.8] * 2, [2, 2], 1, terminateds=no, truncateds=end),
        episode([1, 1], [0.8] * 2, [50, 50], 2, terminateds=no, truncateds=no),
        episode([1, 1], [0.8] * 2, [50, 50], 3, t=[4, 5], truncateds=no),
        episode([1, 1], [0.8] * 2, [50, 50], 4, t=[0, 2], truncateds=no),
    )
    with pytest.warns(RLRecordWarning, match="60% of the steps are in incomplete episodes"):
        report = rlrecord.evaluate(mostly_one, data)
    assert (report.episodes, report.left_out, report.truncated, report.estimates["is"]) == (2, 3, 1, pytest.approx(3))
    assert "2 episodes, 4 steps, 1 truncated, 3 more left out as incomplete" in repr(report)
    # The likelihood needs an episode's beginning, but not its end.
    assert rlrecord.evaluate(mostly_one, data, estimators=()).episodes == 3
    with pytest.raises(ConfigError, match=r"only 4 incomplete ones. Choose whole episodes"):
        rlrecord.evaluate(mostly_one, data.filter(where={"t": 0}))


def test_the_layout_of_the_files_plays_no_part(tmp_path, doors):
    steps = play(600)
    order = np.argsort(steps["t"], kind="stable")
    batches = [{key: rows[part] for key, rows in steps.items()} for part in np.array_split(order, 7)]
    data = written(tmp_path, *batches, max_file_bytes=10_000)
    assert rlrecord.evaluate(judged, data).estimates == pytest.approx(rlrecord.evaluate(judged, doors).estimates)


def test_a_choice_by_return_gets_a_warning_and_a_random_one_none(doors):
    with pytest.warns(RLRecordWarning) as caught:
        rlrecord.evaluate(judged, doors.filter(min_return=1))
    assert any("chosen by how they went, as by min_return" in str(warning.message) for warning in caught)
    for seed in range(5):
        assert rlrecord.evaluate(judged, doors.split(0.3, seed)[1]).episodes == 180


def test_a_saved_copy_is_judged_alike_and_says_what_it_cannot_tell(tmp_path):
    data = written(tmp_path / "all", play(60))
    expected = rlrecord.evaluate(judged, data).estimates
    shifted = data.save(tmp_path / "shifted", lambda steps: {"obs": steps["obs"] + 5})
    with pytest.warns(RLRecordWarning, match="went through 'save"):
        assert rlrecord.evaluate(lambda obs, actions: judged(obs - 5, actions), shifted).estimates == expected
    with pytest.warns(RLRecordWarning) as caught:
        rlrecord.evaluate(judged, data.filter(min_return=1).save(tmp_path / "best"))
    assert "does not say how they were chosen" in str(caught[0].message)


def test_demonstrations_give_the_likelihood_alone(tmp_path):
    steps = play(50)
    data = written(tmp_path, {key: steps[key] for key in ("eps_id", "t", "obs", "actions")})
    with pytest.raises(ConfigError, match=r"'action_logp'.* pass estimators=\(\)"):
        rlrecord.evaluate(judged, data)
    report = rlrecord.evaluate(judged, tmp_path, estimators=())
    assert report.log_likelihood == pytest.approx(judged(steps["obs"], steps["actions"]).mean())
    assert report.log_likelihood.low < report.log_likelihood < report.log_likelihood.high
    assert (report.estimates, report.effective_episodes, report.logged_return) == ({}, None, None)


def policy_with(**transforms):
    return {"policies": {"default_policy": {"transforms": transforms}}}


@pytest.mark.parametrize(
    ("changes", "describe", "message"),
    [
        ({"action_logp": [0.0, 0.0]}, None, "logged without exploration.* 0 in 2 of the 2 steps"),
        ({"action_logp": [0.0, 0.0], "actions": [0.3, 0.4]}, None, "logged without exploration"),
        ({}, {"run": {"config": {"explore": False}}}, "logged without exploration.*explore=False"),
        ({"action_logp": [0.5, 0.5]}, None, "at most 0 for discrete actions"),
        ({"action_logp": [-1, np.nan]}, None, "one finite number .* 'action_logp'.* has nan"),
        ({"action_logp": [-1.0, -np.inf]}, None, "has -inf"),
        ({"action_logp": -np.ones((2, 3))}, None, r"has float64\[3\]"),
        ({"rewards": [1, np.nan]}, None, "one finite number .* 'rewards'"),
        ({"rewards": None}, None, "Expected 'rewards' in every step"),
        ({"obs": None}, None, "Expected the column 'obs'"),
        ({}, policy_with(n_step=3), "n_step=3"),
        ({"actions_for_env": [1, 0]}, None, "probabilities of the actions that the env got"),
        ({}, policy_with(actions_for_env=True), "probabilities of the actions that the env got"),
        ({}, policy_with(observation_filter="MeanStdFilter"), "only what 'MeanStdFilter' made of them"),
        ({}, {"run": {"source": "learner"}}, "train batches"),
    ],
)
def test_data_that_cannot_be_weighted_is_refused(tmp_path, changes, describe, message):
    steps = episode([0, 1], [0.5, 0.5], [1, 1]) | changes
    data = written(tmp_path, {key: rows for key, rows in steps.items() if rows is not None}, describe=describe)
    with pytest.raises(ConfigError, match=message):
        rlrecord.evaluate(lambda obs, actions: np.full(2, -0.5), data)


def test_a_phase_without_exploration_is_refused_and_forced_moves_are_not(tmp_path):
    forced = play(200)
    forced["action_logp"] = np.where(forced["obs"] == 2, 0, forced["action_logp"])
    greedy = episode([1], [1.0], [1], obs=[2])
    data = written(tmp_path, forced, (greedy, {"phase": "eval"}))

    def policy(obs, actions):
        return np.where(obs == 2, 0, judged(obs, actions))

    with pytest.raises(ConfigError, match=r"the phase 'eval' .* 0 in every step.*filter\(phase"):
        rlrecord.evaluate(policy, data)
    assert rlrecord.evaluate(policy, data.filter(phase="train")).episodes == 200


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        (lambda n: np.zeros((n, 2)), r"the shape \(\d, 2\)"),
        (lambda n: -1.0, r"the shape \(\)"),
        (lambda n: None, "a NoneType that is no array of numbers"),
        (lambda n: np.full(n, np.nan), "gave nan"),
        (lambda n: np.full(n, np.inf), "gave inf"),
        (lambda n: np.full(n, 0.5), "Give logarithms, not probabilities"),
    ],
)
def test_what_the_function_returns_is_checked(doors, answer, message):
    with pytest.raises(ConfigError, match=message):
        rlrecord.evaluate(lambda obs, actions: answer(len(actions)), doors)


@pytest.mark.parametrize(
    "bad",
    [
        *({"gamma": 1.5}, {"estimators": "dr"}, {"estimators": None}, {"confidence": 95}, {"resamples": 3}),
        *({"seed": -1}, {"greedy": True}, {"greedy": "no"}, {"policy_id": "main"}, {"policy_units": "metres"}),
        *({"policy": "checkpoint"}, {"data": 7}),
    ],
    ids=str,
)
def test_a_bad_argument_is_named(doors, bad):
    with pytest.raises(rlrecord.RLRecordError, match=next(iter(bad))):
        rlrecord.evaluate(**{"policy": judged, "data": doors} | bad)


def gaussian(actions, mean, std):
    return (-(((actions - mean) / std) ** 2) / 2 - np.log(std * math.sqrt(2 * math.pi))).sum(axis=1)


#: In these bounds a normalised Gaussian of mean 0 and deviation 1 has the mean 15 and the deviation 5.
BOX = {"type": "Box", "dtype": "float32", "shape": [1], "low": 10, "high": 20}


def steering(path, *, normalized=True, clipped=False, describe=None, **options):
    """Episodes of one step, each paid its action as the env got it."""
    drawn = np.random.default_rng(0).normal(size=(500, 1))
    drawn = drawn.clip(-1, 1) if clipped else drawn
    steps = {"obs": np.zeros(500), "rewards": 15 + 5 * drawn[:, 0].clip(-1, 1), "terminateds": np.full(500, True)}
    steps |= {"actions": drawn if normalized else 15 + 5 * drawn}
    steps |= {"action_logp": gaussian(drawn, 0, 1) - (0 if normalized else math.log(5))}
    policy = {"action_space": BOX, "transforms": {"normalized_actions": normalized}}
    return written(path, steps, describe=describe or {"policies": {"default_policy": policy}}, **options)


def test_densities_are_compared_in_the_envs_units_and_before_clipping(tmp_path):
    steering(tmp_path, run="normalised")
    data = steering(tmp_path, normalized=False, run="as it is")
    same = rlrecord.evaluate(lambda obs, actions: gaussian(actions, 15, 5), data)
    assert (same.mean_weight, same.effective_episodes) == pytest.approx((1, 1000))
    # Half of the judged actions are clipped to 20, and the others average 2.5 * sqrt(2 / pi) less.
    report = rlrecord.evaluate(lambda obs, actions: gaussian(actions, 20, 2.5), data.filter(run="normalised"))
    assert report.estimates["wis"].low < 20 - 2.5 / math.sqrt(2 * math.pi) < report.estimates["wis"].high
    other = rlrecord.evaluate(lambda obs, actions: gaussian(actions, 1, 0.5), data, policy_units="normalized")
    assert (other.log_likelihood, other.estimates["is"]) == pytest.approx(
        (report.log_likelihood, report.estimates["is"]), rel=1e-5
    )


@few_episodes
def test_datasets_that_are_opened_together_keep_their_episodes_and_their_units(tmp_path):
    data = rlrecord.open([steering(tmp_path / "a"), steering(tmp_path / "b", normalized=False)])
    report = rlrecord.evaluate(lambda obs, actions: gaussian(actions, 15, 5), data)
    assert (report.mean_weight, report.effective_episodes) == pytest.approx((1, 1000))
    as_one_run = rlrecord.evaluate(lambda obs, actions: gaussian(actions, 15, 5), [tmp_path / "a", tmp_path / "b"])
    assert as_one_run.estimates == pytest.approx(report.estimates, rel=1e-5)
    report = rlrecord.evaluate(mostly_one, rlrecord.open([duet(tmp_path / "c"), duet(tmp_path / "d")]))
    assert (report.episodes, report.logged_return) == (2, 1111)


def test_converted_floats_need_their_units_stated(tmp_path):
    converted = {"run": {"source": "converted"}}
    data = steering(tmp_path / "a", describe=converted | {"policies": {"default_policy": {"action_space": BOX}}})
    with pytest.raises(ConfigError, match="Pass data_units='normalized' or data_units='env'"):
        rlrecord.evaluate(lambda obs, actions: gaussian(actions, 15, 5), data)
    report = rlrecord.evaluate(lambda obs, actions: gaussian(actions, 15, 5), data, data_units="normalized")
    assert report.mean_weight == pytest.approx(1)
    with pytest.raises(ConfigError, match="states no action space"):
        rlrecord.evaluate(judged, steering(tmp_path / "b", describe=converted), data_units="normalized")
    with pytest.raises(ConfigError, match="data_units contradicts"):
        rlrecord.evaluate(judged, steering(tmp_path / "c"), data_units="env")


def test_actions_that_were_clipped_before_they_were_stored_get_a_warning(tmp_path):
    with pytest.warns(RLRecordWarning, match="exactly on a bound"):
        rlrecord.evaluate(lambda obs, actions: gaussian(actions, 15, 5), steering(tmp_path, clipped=True))


def test_the_function_gets_each_trajectory_as_the_env_had_it(tmp_path):
    space = spaces.Dict(door=spaces.Discrete(2), where=spaces.Box(0, 9, (1,)))
    flat = {"obs": np.float32([[0, 1, 7], [1, 0, 8]]), "actions": [1, 0]}
    data = written(tmp_path, flat, describe=policy_with(flattened_observations=True), observation_space=space)
    calls = []
    rlrecord.evaluate(lambda obs, actions: calls.append(obs) or np.zeros(2), data, estimators=())
    assert [{key: rows.tolist() for key, rows in obs.items()} for obs in calls] == [
        {"door": [1, 0], "where": [[7], [8]]}
    ]


def duet(path, *others, **changes):
    """Ann acts at the env's steps 0 and 2, with the ratios 1.6 and 0.4, and Bob at 1 and 3, with 2 and 0.8."""
    ann = episode([1, 0], [0.5, 0.5], [1, 10], **{"env_t": [0, 2]} | changes)
    bob = episode([1, 0], [0.4, 0.25], [100, 1000], **{"env_t": [1, 3]} | changes)
    batches = [(steps, {"agent_id": name, "policy_id": name[0]}) for name, steps in (("ann", ann), ("bob", bob))]
    return written(path, *batches, *others)


@few_episodes
def test_agents_are_weighed_together_and_a_reward_by_all_that_came_before_it(tmp_path):
    data, whole = duet(tmp_path / "a"), 1.6 * 2 * 0.4 * 0.8
    report = rlrecord.evaluate(mostly_one, data)
    expected = {"is": whole * 1111, "wis": 1111, "pdis": 3.2 * 1 + 1.28 * 100 + whole * 1010}
    assert report.estimates == pytest.approx(expected)
    assert (report.episodes, report.agents) == (1, ["ann", "bob"]) and "'ann', 'bob'" in repr(report)
    alone = rlrecord.evaluate(mostly_one, data.filter(agent_id="bob"))
    assert alone.estimates == pytest.approx({"is": 1.6 * 1100, "wis": 1100, "pdis": 200 + 1600})
    without_clock = rlrecord.evaluate(mostly_one, duet(tmp_path / "b", env_t=None))
    assert without_clock.estimates["pdis"] == pytest.approx(whole * 1111)


@few_episodes
@pytest.mark.filterwarnings("ignore:.*incomplete episodes")
def test_an_episode_is_complete_only_with_all_its_selected_agents(tmp_path):
    ann = episode([1], [0.8], [5], 1, env_t=[0]), {"agent_id": "ann", "policy_id": "a"}
    bob = episode([1], [0.8], [5], 1, env_t=[0], terminateds=[False]), {"agent_id": "bob", "policy_id": "b"}
    data = duet(tmp_path, ann, bob)
    for chosen in (data, data.filter(complete=True)):
        report = rlrecord.evaluate(mostly_one, chosen)
        assert (report.episodes, report.left_out, report.logged_return) == (1, 1, 1111)
    assert rlrecord.evaluate(mostly_one, data.filter(where={"agent_id": "ann"})).episodes == 2


def test_agents_whose_episodes_cannot_be_told_are_refused(tmp_path):
    with pytest.raises(ConfigError, match=r"played together.*filter\(agent_id"):
        rlrecord.evaluate(mostly_one, duet(tmp_path / "a", eps_id=None))
    data = written(tmp_path / "b", *((play(20), {"policy_id": name}) for name in ("medium", "expert")))
    with pytest.raises(ConfigError, match=r"played together.*filter\(policy_id"):
        rlrecord.evaluate(judged, data)


@pytest.mark.slow
def test_ten_times_the_steps_take_no_more_memory(tmp_path):
    def peak(episodes):
        steps = episode([1] * 2000, [0.8] * 2000, [1] * 2000, obs=np.ones((2000, 16), np.float32), env_t=range(2000))
        batches = [
            (steps | {"eps_id": steps["eps_id"] + number}, {"agent_id": name, "policy_id": name})
            for number in range(episodes)
            for name in "ab"
        ]
        data = written(tmp_path / str(episodes), *batches, max_file_bytes=2**20)
        tracemalloc.start()
        rlrecord.evaluate(mostly_one, data, resamples=100)
        try:
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(120) < 1.5 * peak(12)


def test_a_function_is_judged_without_ray_or_torch(doors):
    script = """
import sys, numpy as np, rlrecord
rlrecord.evaluate(lambda obs, actions: np.full(len(actions), -0.7), sys.argv[1], estimators=())
print(sorted({"ray", "torch"} & set(sys.modules)))
"""
    result = subprocess.run([sys.executable, "-c", script, doors._scan.name], capture_output=True, text=True)
    assert result.stdout == "[]\n", result.stderr
