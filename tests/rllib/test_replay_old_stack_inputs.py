"""On the old API stack, a model is trained on what evaluation gives it, or else building refuses."""

import numpy as np
import pytest
from gymnasium import spaces
from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.algorithms.bc import BCConfig
from ray.rllib.algorithms.marwil import MARWILConfig
from ray.rllib.callbacks.callbacks import RLlibCallback
from ray.rllib.connectors.connector import AgentConnector
from ray.rllib.connectors.env_to_module import MeanStdFilter
from ray.rllib.models.torch.fcnet import FullyConnectedNetwork
from ray.rllib.offline.estimators import ImportanceSampling
from ray.rllib.policy.view_requirement import ViewRequirement

import rlrecord
from tests.support.algorithms import built
from tests.support.old_stack import CHOICES, OBSERVATIONS, old_stack, scripted, store
from tests.support.recordings import tiny
from tests.support.tour import REWARDS, STEPS, Tour, pair, spy_on, store_tour

pytestmark = pytest.mark.usefixtures("ray_cluster")

FILTER = {"observation_filter": "MeanStdFilter"}
NO_PREPROCESSOR = {"_disable_preprocessor_api": True}
LSTM = {"use_lstm": True, "lstm_cell_size": 4, "max_seq_len": 5}
REMEMBERS = LSTM | {"lstm_use_prev_reward": True}
RAW = np.stack([pair(t) for t in range(STEPS)]).astype(np.float64)
SCALED = (RAW - RAW.mean(axis=0)) / RAW.std(axis=0, ddof=1)


class Stacking(FullyConnectedNetwork):
    def __init__(self, obs_space, action_space, *args):
        super().__init__(obs_space, action_space, *args)
        self.view_requirements |= {
            "frames": ViewRequirement("obs", shift="-2:0", space=obs_space),
            "last_actions": ViewRequirement("actions", shift="-2:-1", space=action_space),
            "last_rewards": ViewRequirement("rewards", shift="-2:-1"),
        }

    def forward(self, inputs, state, seq_lens):
        for key in self.view_requirements:
            inputs[key]  # RLlib drops the views that a model never looks at.
        return super().forward(inputs, state, seq_lens)


class Recalling(Stacking):
    def __init__(self, obs_space, action_space, *args):
        super().__init__(obs_space, action_space, *args)
        self.view_requirements = {
            "obs": self.view_requirements["obs"],
            "prev_actions": ViewRequirement("actions", shift=-1, space=action_space),
        }


STACKING = {"custom_model": Stacking}


def student(config_class=BCConfig, kind="box", model=None, **settings):
    config = old_stack(config_class, batch=STEPS, model=model, lr=0.0).environment(Tour, env_config={"kind": kind})
    config.evaluation(evaluation_interval=1, evaluation_duration=1, evaluation_config={"explore": False})
    return config.update_from_dict(settings)


def checked_inputs(algorithm):
    """A row for each step of an episode, after checking that two rounds of training and evaluation all gave those."""
    trained, evaluated = spy_on(algorithm.env_runner, training=True), spy_on(algorithm.eval_env_runner, training=False)
    for _ in range(2):
        algorithm.train()
    episode = np.array(evaluated[:STEPS])
    np.testing.assert_allclose(evaluated[STEPS : 2 * STEPS], episode, atol=1e-12)
    is_same = np.isclose(np.array(trained)[:, None], episode, atol=1e-5).all(axis=2)
    assert is_same.shape == (2 * STEPS, STEPS)
    assert is_same.sum(axis=0).tolist() == [2] * STEPS
    return episode


def refusal(config, path):
    with pytest.raises(rlrecord.ConfigError) as caught:
        rlrecord.replay(config, path).build_algo()
    return str(caught.value)


@pytest.mark.parametrize(
    ("kind", "model", "settings"),
    [
        ("discrete", None, {}),
        ("discrete", None, NO_PREPROCESSOR),
        ("discrete", None, FILTER),
        ("dict", None, NO_PREPROCESSOR),
        ("dict", None, FILTER),
        ("unsorted", None, {}),
        ("ordered", None, {}),
        ("ram", None, {}),
        ("ram", None, NO_PREPROCESSOR),
        ("box", STACKING, {}),
        ("box", {"custom_model": Recalling}, {}),
        ("box", STACKING, FILTER | {"clip_rewards": True}),
        ("box", REMEMBERS, {"clip_rewards": 2.0}),
        ("dict", LSTM, {"burnin_len": 2}),
    ],
    ids=lambda value: "+".join(value or ["plain"]) if not isinstance(value, str) else value,
)
def test_training_sees_what_evaluation_sees(tmp_path, kind, model, settings):
    with built(rlrecord.replay(student(BCConfig, kind, model, **settings), store_tour(tmp_path, kind))) as algorithm:
        assert len(checked_inputs(algorithm)) == STEPS


def test_attention_remembers_earlier_sequences(tmp_path):
    """RLlib trains attention on a whole sequence at once, so only sequences of one step can equal evaluation."""
    model = {"use_attention": True, "attention_dim": 4, "max_seq_len": 1}
    model |= {"attention_memory_training": 3, "attention_memory_inference": 3}
    with built(rlrecord.replay(student(model=model, **FILTER), store_tour(tmp_path))) as algorithm:
        assert len(checked_inputs(algorithm)) == STEPS


def test_a_filter_has_the_datasets_statistics_and_a_checkpoint_keeps_them(tmp_path):
    config = student(MARWILConfig, model=REMEMBERS, **FILTER)
    with built(rlrecord.replay(config, store_tour(tmp_path / "run"))) as algorithm:
        np.testing.assert_allclose(checked_inputs(algorithm)[:, :2], SCALED, atol=1e-5)
        algorithm.save(str(tmp_path / "checkpoint"))
    # The weights go with the statistics that they were trained under, whatever has been recorded since.
    store_tour(tmp_path / "run", obs=np.zeros((STEPS, 2), np.float32), eps_id=np.ones(STEPS, np.int64))
    restored = Algorithm.from_checkpoint(str(tmp_path / "checkpoint"))
    try:
        evaluated = spy_on(restored.eval_env_runner, training=False)
        restored.evaluate()
        trained = restored.env_runner.sample().concat(restored.env_runner.sample())
    finally:
        restored.stop()
    np.testing.assert_allclose(np.array(evaluated)[:STEPS, :2], SCALED, atol=1e-5)
    assert np.isclose(trained["obs"][:, None], SCALED, atol=1e-5).all(axis=2).sum() == STEPS


@pytest.mark.slow
def test_remote_workers_have_the_same_statistics(tmp_path):
    config = student(**FILTER).env_runners(num_env_runners=1).evaluation(evaluation_num_env_runners=1)
    with built(rlrecord.replay(config, store_tour(tmp_path))) as algorithm:
        for _ in range(2):
            algorithm.train()
        for group in (algorithm.env_runner_group, algorithm.eval_env_runner_group):
            (obs,) = group.foreach_env_runner(
                lambda worker: worker.sample().as_multi_agent()["default_policy"]["obs"], local_env_runner=False
            )
            np.testing.assert_allclose(obs[obs[:, 0].argsort()], SCALED, atol=1e-5)


@pytest.mark.parametrize("stack", ["old", "new"])
@pytest.mark.slow
def test_a_filtered_recording_alone_and_with_a_raw_one(tmp_path, stack):
    teacher = tiny(stack, Tour, steps=STEPS)
    if stack == "old":
        teacher.env_runners(**FILTER)
    else:
        teacher.env_runners(env_to_module_connector=lambda *_, **__: MeanStdFilter())
    with built(rlrecord.record(teacher, tmp_path / "filtered")) as algorithm:
        algorithm.train()
    for paths in ([tmp_path / "filtered"], [tmp_path / "filtered", store_tour(tmp_path / "raw")]):
        with built(rlrecord.replay(student(), paths)) as algorithm:
            np.testing.assert_allclose(checked_inputs(algorithm)[:, :2], RAW)


def test_a_recording_without_the_envs_observations_is_not_filtered_twice(tmp_path):
    path = store_tour(tmp_path, transforms=FILTER)
    assert "only what 'MeanStdFilter' made of them" in refusal(student(**FILTER), path)
    config = rlrecord.replay(student(**FILTER, evaluation_interval=None), path)
    with pytest.warns(rlrecord.RLRecordWarning, match="went through 'MeanStdFilter'"), built(config) as algorithm:
        assert sorted(algorithm.env_runner.sample()["obs"][:, 0]) == RAW[:, 0].tolist()


@pytest.mark.slow
def test_what_the_atari_preprocessor_made_is_not_rescaled_twice(tmp_path):
    with built(rlrecord.record(tiny("old", Tour, steps=STEPS, kind="ram"), tmp_path)) as ppo:
        ppo.train()
    with built(rlrecord.replay(student(kind="ram"), tmp_path)) as algorithm:
        assert checked_inputs(algorithm)[:, 0].tolist() == [(t - 128) / 128 for t in range(STEPS)]


class Doubling(AgentConnector):
    def transform(self, data):
        data.data["new_obs"] = 2 * data.data["new_obs"]
        return data


class AddsConnector(RLlibCallback):
    def on_create_policy(self, *, policy_id, policy):
        policy.agent_connectors.prepend(Doubling(None))


@pytest.mark.parametrize(
    ("settings", "transforms", "message"),
    [
        ({"evaluation_config": FILTER}, {}, "observation_filter='NoFilter'; found 'MeanStdFilter'"),
        ({"clip_rewards": True, "evaluation_config": {"clip_rewards": False}}, {}, "clip_rewards=True; found False"),
        ({"clip_rewards": 3.0}, {"clipped_rewards": 2.0}, "recorded with clip_rewards=2.0"),
        ({}, {"n_step": 3}, "one-step transitions for a model that sees earlier rewards"),
        ({"callbacks_class": AddsConnector}, {}, "found 'Doubling'"),
    ],
)
def test_refusals(tmp_path, settings, transforms, message):
    assert message in refusal(student(model=REMEMBERS, **settings), store_tour(tmp_path, transforms=transforms))


def test_rewards_that_rllib_gives_too_late_are_refused(tmp_path):
    """Without evaluation it is a warning, so the fault itself can be seen, and a Ray that mends it fails here."""
    model = {"use_attention": True, "attention_dim": 4, "max_seq_len": 4, "attention_use_n_prev_rewards": 2}
    path = store_tour(tmp_path)
    assert "'prev_rewards' that it is trained on" in refusal(student(model=model), path)
    config = rlrecord.replay(student(model=model, evaluation_interval=None), path)
    with pytest.warns(rlrecord.RLRecordWarning, match="a step too late"), built(config) as algorithm:
        seen = spy_on(algorithm.env_runner, training=False)
        algorithm.env_runner.sampler.next()
    assert [row[3] for row in seen[:3]] == [0, 0, REWARDS[0]]


def test_a_filter_keeps_the_users_callbacks(tmp_path):
    class Counting(RLlibCallback):
        def __init__(self):
            super().__init__()
            self.key = "rows"

        def on_learn_on_batch(self, *, train_batch, result, **_):
            result[self.key] = train_batch.count

    config = student(observation_filter="MeanStdFilter").callbacks(Counting)
    with built(rlrecord.record(rlrecord.replay(config, store_tour(tmp_path / "in")), tmp_path / "out")) as algorithm:
        assert algorithm.train()["info"]["learner"]["default_policy"]["custom_metrics"]["rows"] > 0


def test_a_filter_needs_replay_to_reach_evaluation(tmp_path):
    config = student(**FILTER).offline_data(
        input_="rlrecord.ParquetReader", input_config={"path": store_tour(tmp_path)}
    )
    with pytest.raises(rlrecord.ConfigError, match=r"Call rlrecord.replay\(config, path\)"):
        config.evaluation(evaluation_config={"input": "sampler"}).build_algo()


def test_estimators_filter_as_training_does_and_warnings_come_once(tmp_path):
    path = store_tour(tmp_path, transforms={"frame_stack": 4}, action_prob=np.full(STEPS, 0.5))
    config = student(**FILTER).evaluation(off_policy_estimation_methods={"is": {"type": ImportanceSampling}})
    with pytest.warns(rlrecord.RLRecordWarning) as caught, built(rlrecord.replay(config, path)) as algorithm:
        np.testing.assert_allclose(algorithm.eval_env_runner.sample()["obs"], SCALED, atol=1e-5)
    (message,) = [str(warning.message) for warning in caught if warning.category is rlrecord.RLRecordWarning]
    assert "saw 4 stacked frames, but this model sees 1" in message


def test_a_history_that_was_filtered_out_gets_a_warning(tmp_path):
    data = rlrecord.open(store_tour(tmp_path, transforms={"frame_stack": 3})).filter(iteration=[1, 3, 4])
    with pytest.warns(rlrecord.RLRecordWarning) as caught, built(rlrecord.replay(student(model=STACKING), data)):
        (message,) = [str(warning.message) for warning in caught if warning.category is rlrecord.RLRecordWarning]
    assert "1 of the 2 stretches" in message


def test_bc_learns_what_the_env_was_given(tmp_path):
    torques = spaces.Box(0, 4, (1,))
    columns = scripted([3], actions=np.array([0, 1, 0]), actions_for_env=np.array([[1], [3], [4]], np.float32))
    store(tmp_path, columns, spaces=(OBSERVATIONS, torques), transforms={"normalized_actions": True})
    with built(rlrecord.replay(old_stack(BCConfig, batch=3), tmp_path)) as algorithm:
        assert sorted(algorithm.env_runner.sample()["actions"][:, 0]) == [-0.5, 0.5, 1]


@pytest.mark.parametrize(
    ("config_class", "model", "training"),
    [(MARWILConfig, None, {}), (BCConfig, LSTM, {"burnin_len": 2}), (MARWILConfig, LSTM, {})],
)
def test_an_epoch_gives_each_step_a_gradient_once_and_padding_none(tmp_path, config_class, model, training):
    """Each trajectory is longer than a train batch, and is no whole number of batches or of sequences."""
    if not all(hasattr(config_class(), name) for name in training):
        pytest.skip("This Ray has no burn-in.")
    columns, learned = scripted([23, 23], rewards=np.zeros(46)), []
    config = old_stack(config_class, batch=8, model=model, **training)
    with built(rlrecord.replay(config, store(tmp_path, columns))) as algorithm:
        network = algorithm.get_policy().model
        forward = network.forward

        def noting_gradients(inputs, *args):
            logits, state = forward(inputs, *args)
            if logits.requires_grad:
                obs = inputs["obs"][:, 0]
                logits.register_hook(lambda gradient: learned.extend(obs[gradient.any(dim=1)].tolist()))
            return logits, state

        network.forward = noting_gradients
        for _ in range(2):
            algorithm.training_step()
    assert sorted(learned) == sorted(columns["obs"][:, 0].tolist())


def test_a_single_agents_config_is_not_given_one_of_several_policies(tmp_path):
    for policy_id, agent_id in [("main", "x"), ("rival", "o"), ("main", "o"), ("rival", "x")]:
        store(tmp_path, scripted([2]), policy_id=policy_id, agent_id=agent_id)
    config = old_stack(BCConfig).environment(observation_space=OBSERVATIONS, action_space=CHOICES)
    assert "name them in config.multi_agent()" in refusal(config, tmp_path)


def test_policies_share_the_default_memory_budget_and_their_ids_are_text(tmp_path, monkeypatch):
    for policy_id in (0, 1, 2):
        store(tmp_path, scripted([4]), policy_id=policy_id)
    budgets = []
    sampler = rlrecord.Sampler
    monkeypatch.setattr(
        "rlrecord.rllib.replaying.old_stack.feeds.Sampler",
        lambda *args, **options: budgets.append(options["memory_budget"]) or sampler(*args, **options),
    )
    config = old_stack(BCConfig, batch=4).multi_agent(policies={"0", "1", "2"}, policies_to_train=["0", "1"])
    with built(rlrecord.replay(config, tmp_path)) as algorithm:
        assert set(algorithm.training_step()) == {"0", "1"}
        assert algorithm.get_policy("2").action_space == CHOICES
    assert budgets == [2**29] * 2


@pytest.mark.parametrize("is_new", [False, True])
def test_either_stack_says_once_that_it_guesses_the_units(tmp_path, is_new):
    path = store(tmp_path, scripted([8], act=lambda obs: obs[:, :1]), spaces=None)
    config = (BCConfig() if is_new else old_stack(BCConfig)).environment("Pendulum-v1")
    with pytest.warns(rlrecord.RLRecordWarning) as caught, built(rlrecord.replay(config, path)):
        (message,) = [str(warning.message) for warning in caught if warning.category is rlrecord.RLRecordWarning]
    assert "taken to be in the env's units" in message
    with built(rlrecord.replay(config.offline_data(input_config={"normalized_actions": False}), path)) as algorithm:
        assert algorithm.config.input_config["normalized_actions"] is False
