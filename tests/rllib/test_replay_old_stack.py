"""Training and off-policy estimation on the old API stack."""

import numpy as np
import pytest
import torch
from gymnasium import spaces
from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.algorithms.bc import BCConfig
from ray.rllib.algorithms.cql import CQLConfig
from ray.rllib.algorithms.marwil import MARWILConfig
from ray.rllib.callbacks.callbacks import RLlibCallback
from ray.rllib.connectors.env_to_module import FlattenObservations
from ray.rllib.offline.estimators import DirectMethod, DoublyRobust, ImportanceSampling, WeightedImportanceSampling

import rlrecord
from tests.support.algorithms import built
from tests.support.logging_envs import ComeAndGo, Walk, key_of, read_log
from tests.support.old_stack import CHOICES, OBSERVATIONS, greedy, old_stack, scripted, store, teacher, without
from tests.support.recordings import tiny

pytestmark = pytest.mark.usefixtures("ray_cluster")

TORQUES = spaces.Box(0, 4, (1,), np.float32)
WIDE = spaces.Box(-1, 1, (5,), np.float32)
UNSEEN = scripted([500], seed=9)["obs"]


def train(algorithm, iterations):
    for _ in range(iterations):
        algorithm.train()


def learn(algorithm, updates):
    """As `train`, without the reports, which take longer than these updates."""
    for _ in range(updates):
        algorithm.training_step()


def agreement(algorithm):
    return (greedy(algorithm, UNSEEN) == teacher(UNSEEN)).mean()


def by_name(*_, **__):
    raise AssertionError("No agent is mapped without an env.")


@pytest.fixture
def taught(tmp_path):
    return store(tmp_path / "taught", scripted([20] * 30))


def test_bc_takes_the_datasets_spaces_learns_and_restores(taught, tmp_path):
    with built(rlrecord.replay(old_stack(BCConfig, lr=0.03), taught)) as algorithm:
        assert (algorithm.config.observation_space, algorithm.config.action_space) == (OBSERVATIONS, CHOICES)
        assert agreement(algorithm) < 0.8
        train(algorithm, 2)
        algorithm.save(str(tmp_path / "checkpoint"))
    restored = Algorithm.from_checkpoint(str(tmp_path / "checkpoint"))
    learn(restored, 40)
    assert agreement(restored) > 0.95
    restored.stop()


@pytest.mark.slow
def test_two_remote_workers_read_disjoint_shards_and_bc_learns(taught):
    config = old_stack(BCConfig, batch=100, lr=0.03).env_runners(num_env_runners=2, rollout_fragment_length=50)
    config.offline_data(input_=rlrecord.input_from(taught, columns=["rewards"]))
    with built(rlrecord.replay(config)) as algorithm:
        epochs = algorithm.env_runner_group.foreach_env_runner(
            lambda worker: np.concatenate([worker.sample()["rewards"] for _ in range(6)]), local_env_runner=False
        )
        assert sorted(np.concatenate(epochs)) == list(range(600))
        learn(algorithm, 40)
        assert agreement(algorithm) > 0.95


def test_bc_acts_in_the_envs_units(tmp_path):
    columns = scripted([300], act=lambda obs: obs[:, :1] / 2)
    store(tmp_path, columns, spaces=(OBSERVATIONS, TORQUES), transforms={"normalized_actions": True})
    with built(rlrecord.replay(old_stack(BCConfig, lr=0.005), tmp_path)) as algorithm:
        learn(algorithm, 150)
        found = [algorithm.compute_single_action(obs, explore=False)[0] for obs in UNSEEN[:20]]
    np.testing.assert_allclose(found, 2 + UNSEEN[:20, 0], atol=0.25)


@pytest.mark.parametrize(
    "model",
    [
        {"use_lstm": True, "lstm_cell_size": 16},
        {"use_attention": True, "attention_dim": 16, "attention_memory_training": 4, "attention_memory_inference": 4},
    ],
    ids=["lstm", "attention"],
)
def test_recurrent_bc_remembers_the_first_observation(tmp_path, model):
    columns = scripted([3] * 100)
    columns["actions"] = np.repeat(teacher(columns["obs"][::3]), 3)
    columns["obs"] = np.sign(columns["obs"]) * (columns["t"] == 0)[:, None]
    config = old_stack(BCConfig, batch=60, lr=0.01, model={"max_seq_len": 3, **model})
    with built(rlrecord.replay(config, store(tmp_path, columns))) as algorithm:
        learn(algorithm, 60)
        # Without memory, two of three steps would be guesses, for a loss of 0.46.
        assert algorithm.training_step()["default_policy"]["learner_stats"]["policy_loss"] < 0.1


def test_marwil_prefers_the_first_action_that_pays_at_the_end(tmp_path):
    """The data's actions are random, and every episode is cut by the end of a fragment."""
    random = np.random.default_rng(0)
    columns = scripted([4] * 300, actions=random.integers(2, size=1200))
    columns["obs"][:, 2] = columns["t"] / 4
    columns["rewards"] = np.zeros(1200, np.float32)
    columns["rewards"][3::4] = columns["actions"][::4] == teacher(columns["obs"][::4])
    store(tmp_path, columns, fragment=3)
    config = old_stack(MARWILConfig, batch=200, lr=0.02, moving_average_sqd_adv_norm_start=0.25)
    first = UNSEEN * np.array([1, 1, 0], np.float32)
    with built(rlrecord.replay(config, tmp_path)) as algorithm:
        learn(algorithm, 50)
        assert (greedy(algorithm, first) == teacher(first)).mean() > 0.8


def test_cql_finds_the_action_that_pays(tmp_path):
    actions = np.random.default_rng(0).uniform(0, 4, (1000, 1)).astype(np.float32)
    columns = scripted([1] * 1000, actions=actions)
    columns["rewards"] = 5 * (actions[:, 0] - 2) * np.sign(columns["obs"][:, 0])
    store(tmp_path, columns, spaces=(OBSERVATIONS, TORQUES), transforms={"normalized_actions": False})
    small = {"fcnet_hiddens": [32]}
    rates = {f"{part}_learning_rate": rate for part, rate in (("actor", 0.02), ("critic", 0.03), ("entropy", 0.03))}
    config = old_stack(CQLConfig, bc_iters=0, num_actions=2, min_q_weight=0.1, optimization_config=rates)
    config.training(q_model_config=small, policy_model_config=small)
    with built(rlrecord.replay(config, tmp_path)) as algorithm:
        train(algorithm, 1)
        learn(algorithm, 80)
        found = np.array([algorithm.compute_single_action(obs, explore=False)[0] for obs in UNSEEN[:50]])
    # The data's actions are random and earn 0, as imitating them would. The best earn 10.
    assert (5 * (found - 2) * np.sign(UNSEEN[:50, 0])).mean() > 6


@pytest.mark.parametrize("config_class", [BCConfig, MARWILConfig])
def test_several_policies_of_different_shapes(tmp_path, config_class):
    initialised = []

    class Own(RLlibCallback):
        def on_algorithm_init(self, **_):
            initialised.append(True)

    store(tmp_path, scripted([10] * 40, rewards=np.zeros(400)), policy_id="a")
    columns = scripted([5] * 40, size=5, act=lambda obs: 2 * teacher(-obs), rewards=np.zeros(200))
    store(tmp_path, columns, spaces=(WIDE, spaces.Discrete(3)), policy_id="b")
    config = old_stack(config_class, lr=0.03).multi_agent(policies={"a", "b"}, policy_mapping_fn=by_name).callbacks(Own)
    wide = scripted([500], size=5, seed=9)["obs"]
    with built(rlrecord.replay(config, tmp_path)) as algorithm:
        learn(algorithm, 40)
        assert set(algorithm.train()["info"]["learner"]) == {"a", "b"}
        assert (greedy(algorithm, UNSEEN, "a") == teacher(UNSEEN)).mean() > 0.9
        assert (greedy(algorithm, wide, "b") == 2 * teacher(-wide)).mean() > 0.9
    assert initialised == [True]


def test_one_policy_with_a_name(tmp_path):
    store(tmp_path, scripted([20] * 30), policy_id="scout")
    store(tmp_path, scripted([20] * 30, act=lambda obs: teacher(-obs)), policy_id="other")
    config = old_stack(BCConfig, lr=0.03).multi_agent(policies={"scout"}, policy_mapping_fn=by_name)
    with built(rlrecord.replay(config, tmp_path)) as algorithm:
        learn(algorithm, 40)
        assert (greedy(algorithm, UNSEEN, "scout") == teacher(UNSEEN)).mean() > 0.95


@pytest.mark.parametrize("stack", ["old", "new"])
def test_a_live_recording_of_either_stack_gives_marwil_the_envs_own_steps(tmp_path, stack):
    recording = tiny(stack, Walk, tmp_path / "log", nested="dict", continuous=True)
    if stack == "new":
        recording.env_runners(env_to_module_connector=lambda *_, **__: FlattenObservations())
    with built(rlrecord.record(recording, tmp_path / "run")) as algorithm:
        train(algorithm, 3)
    log = read_log(tmp_path / "log")
    config = old_stack(MARWILConfig, batch=60, gamma=1.0).environment(clip_actions=True)
    with built(rlrecord.replay(config, tmp_path / "run")) as algorithm:
        batch = algorithm.env_runner.sample()
        assert np.isfinite(algorithm.train()["info"]["learner"]["default_policy"]["learner_stats"]["total_loss"])
    steps = [log[key_of(obs[:3])] for obs in batch["obs"]]
    assert len({key_of(step["obs"]) for step in steps}) == 60
    assert batch["obs"][:, 3:].tolist() == [[1 - step["t"] % 2, step["t"] % 2] for step in steps]
    np.testing.assert_allclose(5 + 5 * batch["actions"], [step["actions"] for step in steps], atol=1e-5)
    last = {step["obs"][0]: step["t"] for step in steps if step["terminateds"]}
    returns = [
        (found, sum(t + 1.5 for t in range(step["t"], last[step["obs"][0]] + 1)))
        for found, step in zip(batch["advantages"], steps, strict=True)
        if step["obs"][0] in last
    ]
    assert len(returns) > 20
    np.testing.assert_allclose(*zip(*returns, strict=True))


def test_agents_of_the_new_stack_that_share_a_policy_keep_their_own_returns(tmp_path):
    recording = tiny("new", ComeAndGo, tmp_path / "log", steps=18)
    recording.multi_agent(policies={"shared"}, policy_mapping_fn=lambda *_, **__: "shared")
    with built(rlrecord.record(recording, tmp_path / "run")) as algorithm:
        algorithm.train()
    log = read_log(tmp_path / "log")
    with built(rlrecord.replay(old_stack(MARWILConfig, batch=34, gamma=1.0), tmp_path / "run")) as algorithm:
        batch = algorithm.env_runner.sample()
    assert sorted(map(key_of, batch["obs"])) == sorted(log)
    for (token, t, agent), found in zip(map(key_of, batch["obs"]), batch["advantages"], strict=True):
        assert found == sum(step["rewards"] for key, step in log.items() if key[::2] == (token, agent) and key[1] >= t)


def test_evaluation_plays_the_env(tmp_path):
    store(tmp_path, scripted([50], size=4), spaces=None)
    config = old_stack(BCConfig).environment("CartPole-v1").evaluation(evaluation_interval=1, evaluation_duration=2)
    with built(rlrecord.replay(config, tmp_path)) as algorithm:
        assert algorithm.train()["evaluation"]["env_runners"]["num_episodes"] == 2


def test_estimators_get_whole_episodes(tmp_path):
    """Two episodes of two steps, each cut in two, and one that never ended. Action 1 pays 1."""
    actions = np.array([1, 1, 0, 0, 1])
    columns = scripted([2, 2, 1], actions=actions, rewards=actions.astype(np.float32))
    columns["obs"] = np.eye(3, dtype=np.float32)[columns["t"]]
    columns["new_obs"] = np.eye(3, dtype=np.float32)[columns["t"] + 1]
    columns["terminateds"][-1] = False
    columns["action_logp"] = np.log(np.full(5, 0.5))
    store(tmp_path, columns, fragment=1)
    fitted = {"q_model_config": {"n_iters": 40, "lr": 0.01, "polyak_coef": 1.0, "min_loss_threshold": 0}}
    methods = {
        "is": {"type": ImportanceSampling},
        "wis": {"type": WeightedImportanceSampling},
        "dm": {"type": DirectMethod, **fitted},
        "dr": {"type": DoublyRobust, **fitted},
    }
    config = old_stack(BCConfig, batch=4, lr=0.0, gamma=0.5).environment(observation_space=OBSERVATIONS)
    config.evaluation(evaluation_interval=1, evaluation_duration=1, off_policy_estimation_methods=methods)
    with built(rlrecord.replay(config, tmp_path)) as algorithm:
        logits = algorithm.get_policy().model._logits._model[0]
        logits.weight.data.zero_()
        logits.bias.data = torch.tensor([0.25, 0.75]).log()
        learn(algorithm, 8)
        estimates = algorithm.train()["evaluation"]["off_policy_estimator"]
    assert {name: found["v_behavior"] for name, found in estimates.items()} == dict.fromkeys(methods, 1.5 / 2)
    # The ratios are 1.5 and 2.25 in the episode that pays, and 0.5 and 0.25 in the other.
    assert estimates["is"]["v_target"] == pytest.approx((1.5 + 0.5 * 2.25) / 2)
    assert estimates["wis"]["v_target"] == pytest.approx((1.5 / 1 + 0.5 * 2.25 / 1.25) / 2)
    assert estimates["dm"]["v_target"] == pytest.approx(0.75 + 0.5 * 0.75, abs=0.05)
    assert estimates["dr"]["v_target"] == pytest.approx(0.75 + 0.5 * 0.75, abs=0.05)


class TestBadInputIsReportedByTheBuild:
    @staticmethod
    def refuses(config, path, message):
        with pytest.raises(rlrecord.ConfigError, match=message):
            rlrecord.replay(config, path).build_algo()

    def test_other_spaces(self, taught):
        config = old_stack(BCConfig).environment("CartPole-v1")
        self.refuses(config, taught, r"(?s)Expected the config's observation space .*\(4,\).* recorded with .*\(3,\)")

    @pytest.mark.slow
    def test_other_spaces_with_a_remote_worker(self, taught):
        config = old_stack(BCConfig).environment(action_space=spaces.Discrete(3)).env_runners(num_env_runners=1)
        self.refuses(config, taught, r"action space Discrete\(3\).* recorded with Discrete\(2\)")

    def test_no_spaces_anywhere(self, tmp_path):
        self.refuses(old_stack(BCConfig), store(tmp_path, scripted([4]), spaces=None), "Expected an env or spaces")

    @pytest.mark.parametrize("given", [{}, {"observation_space": OBSERVATIONS, "action_space": CHOICES}])
    def test_a_policy_that_the_dataset_lacks(self, tmp_path, given):
        config = old_stack(BCConfig).environment(**given).multi_agent(policies={"a", "b"}, policy_mapping_fn=by_name)
        self.refuses(config, store(tmp_path, scripted([4]), policy_id="a"), "the policy 'b', but .* has only 'a'")

    def test_a_column_that_cql_needs(self, tmp_path):
        store(tmp_path, without(scripted([4], act=lambda obs: obs[:, :1]), "new_obs"), spaces=(OBSERVATIONS, TORQUES))
        self.refuses(old_stack(CQLConfig), tmp_path, "Expected the column 'new_obs', which CQL needs")

    @pytest.mark.parametrize(
        ("config_class", "training", "user"),
        [(CQLConfig, {"n_step": 2}, "CQL with n_step=2"), (MARWILConfig, {}, "MARWIL")],
    )
    def test_n_step_data(self, tmp_path, config_class, training, user):
        columns = scripted([4], act=lambda obs: obs[:, :1])
        store(tmp_path, columns, spaces=(OBSERVATIONS, TORQUES), transforms={"n_step": 3})
        self.refuses(old_stack(config_class, **training), tmp_path, f"transitions for {user}, but .* with n_step=3")

    @pytest.mark.parametrize(
        ("columns", "message"),
        [
            ({}, "the column 'action_logp', which off-policy estimation needs"),
            ({"action_prob": np.ones(4), "terminateds": np.zeros(4, bool)}, "Expected complete episodes"),
        ],
    )
    def test_what_estimators_need(self, tmp_path, columns, message):
        methods = {"is": {"type": ImportanceSampling}}
        config = old_stack(BCConfig).evaluation(evaluation_interval=1, off_policy_estimation_methods=methods)
        self.refuses(config, store(tmp_path, scripted([4], **columns)), message)

    def test_several_policies_without_replay(self, tmp_path):
        for name in "ab":
            store(tmp_path, scripted([4]), policy_id=name)
        config = old_stack(BCConfig).environment(observation_space=OBSERVATIONS, action_space=CHOICES)
        config.multi_agent(policies={"a", "b"}, policy_mapping_fn=by_name)
        with pytest.raises(rlrecord.ConfigError, match=r"found 2\. Call rlrecord.replay\(config\)"):
            config.offline_data(input_=lambda ioctx: rlrecord.ParquetReader(tmp_path, ioctx)).build_algo()
