"""Recordings from learners, judged against what the user's own learner class saw."""

import contextlib
import copy
import pickle
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import ray
import torch
import tree
from ray import tune
from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.algorithms.appo import APPOConfig
from ray.rllib.algorithms.bc import BCConfig
from ray.rllib.algorithms.dqn import DQNConfig
from ray.rllib.algorithms.impala import IMPALAConfig
from ray.rllib.algorithms.marwil import MARWILConfig
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.algorithms.sac import SACConfig
from ray.rllib.policy.sample_batch import SampleBatch

import rlrecord
from tests.support.algorithms import built
from tests.support.footers import footer_of, validate_footers
from tests.support.logging_envs import ComeAndGo, Walk
from tests.support.old_stack import CHOICES, OBSERVATIONS, scripted, store
from tests.support.s3 import s3, s3_server  # noqa: F401
from tests.support.same import assert_same

pytestmark = pytest.mark.usefixtures("ray_cluster")

LSTM = {"use_lstm": True, "max_seq_len": 4, "lstm_cell_size": 4}


def small(config_class, env=Walk, *, model=None, env_config=None, **training):
    return (
        config_class()
        .environment(env, env_config=env_config or {})
        .env_runners(num_env_runners=0, rollout_fragment_length=20)
        .learners(num_learners=0)
        .training(train_batch_size_per_learner=20, **training)
        .rl_module(model_config={"fcnet_hiddens": [8], **(model or {})})
        .reporting(min_time_s_per_iteration=0, min_sample_timesteps_per_iteration=20)
        .debugging(seed=0)
    )


def ppo(env=Walk, **options):
    return small(PPOConfig, env, **{"num_epochs": 2, "minibatch_size": 10, **options})


def witnessed(config, folder):
    """Give the config a learner class of the user's own, which logs what each of its losses is computed from."""

    class Witness(config.learner_class):
        def compute_losses(self, *, fwd_out, batch):
            _log(batch, folder)
            return super().compute_losses(fwd_out=fwd_out, batch=batch)

    config._learner_class = Witness
    return config


def _log(batch, folder):
    rank = torch.distributed.get_rank() if torch.distributed.is_initialized() else 0
    seen = {name: {key: _plain(value) for key, value in dict.items(own)} for name, own in batch.items()}
    with open(Path(folder, f"seen-{rank}.pickle"), "ab") as file:
        file.write(pickle.dumps(seen))


def _plain(value):
    return tree.map_structure(lambda leaf: leaf.detach().numpy() if torch.is_tensor(leaf) else leaf, value)


def seen_by(folder, rank=0):
    seen = []
    with open(Path(folder, f"seen-{rank}.pickle"), "rb") as file:
        while file.peek(1):
            seen.append(pickle.load(file))
    return seen


def run(config, path, iterations=2, **options):
    with built(rlrecord.record(config, path, source="learner", **options)) as algorithm:
        return [algorithm.train() for _ in range(iterations)]


def recorded(path):
    batches = rlrecord.open(path).batches()
    return [{name: dict(dict.items(own)) for name, own in batch.policy_batches.items()} for batch in batches]


def files_by_rank(path):
    files = {}
    for file in sorted(path.rglob("*.parquet")):
        files.setdefault(footer_of(file)["run"]["learner"], []).append(file)
    return files


def assert_true_to_witness(found, seen):
    assert len(found) == len(seen) > 0
    for own, expected in zip(found, seen, strict=True):
        assert own.keys() == expected.keys()
        for name, columns in own.items():
            # A module's forward pass may add to the batch.
            assert columns.keys() >= expected[name].keys() - {"embeddings", "values_bootstrapped"}
            assert_same(_plain(columns), {key: expected[name][key] for key in columns})


def assert_finished(path):
    assert {file.suffix for file in Path(path).rglob("*") if file.is_file()} == {".parquet"}
    validate_footers(path)
    assert len(pd.read_parquet(path)) == len(rlrecord.open(path))


WHOLE = {"num_epochs": 1, "minibatch_size": None}
WARM = {"num_steps_sampled_before_learning_starts": 0}


@pytest.mark.parametrize(
    "make",
    [
        lambda: ppo(**WHOLE),
        lambda: ppo(model=LSTM, **WHOLE),
        lambda: small(DQNConfig, n_step=2, **WARM),
        pytest.param(
            lambda: small(DQNConfig, model=LSTM, replay_buffer_config={"type": "EpisodeReplayBuffer"}, **WARM),
            marks=pytest.mark.skipif(ray.__version__.startswith("2.44."), reason="Its recurrent DQN fails by itself."),
        ),
        lambda: small(SACConfig, env_config={"continuous": True}, **WARM),
    ],
    ids=["ppo", "ppo-lstm", "dqn", "dqn-lstm", "sac"],
)
def test_each_batch_reads_back_exactly(tmp_path, make):
    run(witnessed(make(), tmp_path), tmp_path / "run")
    assert_true_to_witness(recorded(tmp_path / "run"), seen_by(tmp_path))
    assert_finished(tmp_path / "run")
    assert sorted(set(pd.read_parquet(tmp_path / "run").iteration)) == [1, 2]


@pytest.mark.parametrize("model", [{}, LSTM], ids=["plain", "lstm"])
def test_ppo_stores_a_batch_once_however_many_epochs_and_without_padding(tmp_path, model):
    run(witnessed(ppo(model=model), tmp_path), tmp_path / "run")
    assert len(seen_by(tmp_path)) > 4
    frame = pd.read_parquet(tmp_path / "run")
    assert frame.groupby("iteration").batch_id.nunique().to_dict() == {1: 1, 2: 1}
    assert frame.groupby("iteration").loss_mask.sum().to_dict() == {1: 20, 2: 20}
    assert frame.advantages.notna().all()
    taken = rlrecord.open(tmp_path / "run").action_probs()[frame.index, frame.actions]
    np.testing.assert_allclose(np.log(taken), frame.action_logp, atol=1e-5)
    assert (np.stack(frame.obs)[:, 0] != 0).all()  # The env's token, where padding has 0.
    # In the env's order, and each chunk of an episode ends with the row that PPO adds to bootstrap from.
    t = np.stack(frame.obs)[:, 1] * 64
    assert (np.diff(t)[frame.loss_mask[:-1]] == 1).all()
    if model:
        batches = [batch["default_policy"] for batch in recorded(tmp_path / "run")]
        assert {batch["obs"].shape[1:] for batch in batches} == {(4, 3)}
        assert len(frame) == sum(batch["seq_lens"].sum() for batch in batches) < sum(b["rewards"].size for b in batches)


def test_only_the_modules_that_are_trained_are_stored(tmp_path):
    config = ppo(ComeAndGo, **WHOLE).multi_agent(
        policies={"stayer", "leaver", "joiner"},
        policy_mapping_fn=lambda agent, *_, **__: agent,
        policies_to_train=["stayer", "joiner"],
    )
    run(witnessed(config, tmp_path), tmp_path / "run")
    assert_true_to_witness(recorded(tmp_path / "run"), seen_by(tmp_path))
    assert set(pd.read_parquet(tmp_path / "run").policy_id) == {"stayer", "joiner"}


@pytest.mark.skipif(ray.__version__.startswith("2.44."), reason="It cannot shard a batch without minibatches.")
@pytest.mark.slow
def test_two_remote_learners_each_store_their_own_batches(tmp_path):
    config = witnessed(ppo(model=LSTM, **WHOLE).learners(num_learners=2), tmp_path)
    with built(rlrecord.record(config, tmp_path / "run", source="learner")) as algorithm:
        for iteration in (1, 2):
            algorithm.train()
            assert rlrecord.open(tmp_path / "run").filter(iteration=iteration).to_numpy()["loss_mask"].sum() == 40
    algorithm.stop()
    assert_finished(tmp_path / "run")
    files = files_by_rank(tmp_path / "run")
    assert files.keys() == {0, 1}
    for rank, own in files.items():
        assert_true_to_witness(recorded(own), seen_by(tmp_path, rank))


@pytest.mark.parametrize(
    ("config_class", "model", "learners"),
    [
        (IMPALAConfig, {}, {}),
        (APPOConfig, LSTM, {}),
        pytest.param(
            APPOConfig, LSTM, {"num_learners": 1, "num_aggregator_actors_per_learner": 1}, marks=pytest.mark.slow
        ),
        pytest.param(IMPALAConfig, {}, {"num_learners": 2}, marks=pytest.mark.slow),
    ],
    ids=["impala", "appo-lstm", "appo-aggregator", "impala-two-learners"],
)
def test_a_learner_thread_stores_each_update_once(tmp_path, config_class, model, learners):
    config = witnessed(small(config_class, model=model).learners(**learners), tmp_path)
    config.env_runners(num_env_runners=1 if learners else 0)
    with built(rlrecord.record(config, tmp_path / "run", source="learner")) as algorithm:
        while not (tmp_path / "seen-0.pickle").exists() or len(rlrecord.open(tmp_path / "run")) < 150:
            algorithm.train()
    assert_finished(tmp_path / "run")
    for rank, files in files_by_rank(tmp_path / "run").items():
        found, seen = recorded(files), seen_by(tmp_path, rank)
        # The thread may have been in the middle of an update at the end, or may go on with its queue.
        assert len(found) <= len(seen) + 1
        assert_true_to_witness(found[: len(seen)], seen[: len(found)])
    frame = pd.read_parquet(tmp_path / "run")
    assert frame.iteration.between(1, algorithm.iteration).all()
    assert (np.stack(frame.obs)[:, 0] != 0).all()


@pytest.mark.parametrize("source", ["replay", pytest.param("ray data", marks=pytest.mark.slow)])
def test_bc_stores_each_batch_that_it_draws(tmp_path, source):
    config = small(BCConfig, None).offline_data(dataset_num_iters_per_learner=3)
    config.reporting(min_sample_timesteps_per_iteration=0).learners(num_learners=int(source == "ray data"))
    run(witnessed(rlrecord.replay(config, store(tmp_path / "data", scripted([10] * 20))), tmp_path), tmp_path / "run")
    assert_true_to_witness(recorded(tmp_path / "run"), seen_by(tmp_path))
    assert pd.read_parquet(tmp_path / "run").iteration.value_counts().to_dict() == {1: 60, 2: 60}


@pytest.mark.slow
def test_bc_on_rllibs_own_input(tmp_path):
    config = small(BCConfig, None).reporting(min_sample_timesteps_per_iteration=0)
    config.environment(observation_space=OBSERVATIONS, action_space=CHOICES)
    steps = pd.DataFrame({key: list(values) for key, values in scripted([10] * 20).items()})
    steps.drop(columns=["t", "eps_id"]).to_parquet(tmp_path / "steps.parquet")
    config.offline_data(input_=str(tmp_path / "steps.parquet"), dataset_num_iters_per_learner=2)
    config.offline_data(map_batches_kwargs={"concurrency": 1}, input_read_method_kwargs={"override_num_blocks": 1})
    run(witnessed(config, tmp_path), tmp_path / "run")
    assert_true_to_witness(recorded(tmp_path / "run"), seen_by(tmp_path))
    assert len(recorded(tmp_path / "run")) == 4


def test_training_is_unchanged_and_the_users_callback_runs(tmp_path):
    calls = []

    def weights_after(config):
        with built(config) as algorithm:
            for _ in range(2):
                algorithm.train()
            return algorithm.learner_group.get_weights()

    config = ppo("CartPole-v1").callbacks(on_algorithm_init=lambda **_: calls.append(1))
    plain = weights_after(copy.deepcopy(config))
    assert_same(weights_after(rlrecord.record(config, tmp_path, source="learner")), plain)
    assert len(calls) == 2
    assert len(recorded(tmp_path)) == 2


def test_the_iteration_goes_on_after_a_checkpoint(tmp_path):
    with built(rlrecord.record(ppo(), tmp_path / "run", source="learner")) as algorithm:
        algorithm.train()
        algorithm.save_to_path(tmp_path / "checkpoint")
    restored = Algorithm.from_checkpoint(str(tmp_path / "checkpoint"))
    assert restored.train()["training_iteration"] == 2
    restored.stop()
    assert_finished(tmp_path / "run")
    assert pd.read_parquet(tmp_path / "run").groupby("iteration").loss_mask.sum().to_dict() == {1: 20, 2: 20}


@pytest.mark.slow
def test_under_tune(tmp_path):
    config = rlrecord.record(ppo(), tmp_path / "run", source="learner")
    run_config = tune.RunConfig(storage_path=str(tmp_path / "tune"), stop={"training_iteration": 2}, verbose=0)
    assert not tune.Tuner("PPO", param_space=config, run_config=run_config).fit().errors
    assert_finished(tmp_path / "run")
    assert pd.read_parquet(tmp_path / "run").groupby("iteration").loss_mask.sum().to_dict() == {1: 20, 2: 20}


def test_chosen_columns_and_a_second_record_that_replaces_the_first(tmp_path):
    config = rlrecord.record(ppo(), tmp_path / "first", source="learner")
    with pytest.warns(rlrecord.RLRecordWarning, match="columns names advantage, .* They have: .*advantages"):
        run(config, tmp_path / "run", 1, columns=["value_targets", "advantage"])
    [batch] = recorded(tmp_path / "run")
    assert batch["default_policy"].keys() == {"value_targets", "loss_mask", "terminateds", "truncateds"}
    assert not list((tmp_path / "first").rglob("*"))


def test_beside_a_recording_of_the_env_runners(tmp_path):
    run(rlrecord.record(ppo(), tmp_path / "steps"), tmp_path / "batches", 1)
    learned = rlrecord.open(tmp_path / "batches").to_numpy()
    assert_same(learned["obs"][learned["loss_mask"]], rlrecord.open(tmp_path / "steps").to_numpy()["obs"])


def test_a_url_can_be_read_after_each_iteration(s3):  # noqa: F811
    options = {"storage_options": s3.storage_options}
    with built(rlrecord.record(ppo(), f"{s3.url}/run", source="learner", **options)) as algorithm:
        algorithm.train()
        assert rlrecord.open(f"{s3.url}/run", **options).to_numpy()["loss_mask"].sum() == 20


def test_a_learner_without_an_algorithm(tmp_path):
    config = rlrecord.record(small(BCConfig), tmp_path, source="learner")
    learner = config.build_learner(env=Walk())
    given = {"obs": np.ones((5, 3), np.float32), "actions": np.arange(5) % 3}
    learner.update(batch=SampleBatch(given).as_multi_agent(), num_epochs=2)
    learner.shutdown()
    assert_finished(tmp_path)
    [batch] = recorded(tmp_path)
    assert batch["default_policy"]["actions"].tolist() == [0, 1, 2, 0, 1]


@pytest.mark.parametrize("config_class", [PPOConfig, IMPALAConfig])
def test_a_failed_write_is_raised_by_train(tmp_path, config_class):
    config = ppo() if config_class is PPOConfig else small(config_class)
    algorithm = rlrecord.record(config, tmp_path / "run", source="learner").build_algo()
    shutil.rmtree(tmp_path / "run")
    (tmp_path / "run").write_text("in the way")
    with pytest.raises(rlrecord.WriteError, match="a file is in the way"):
        for _ in range(200):
            algorithm.train()
    (tmp_path / "run").unlink()
    with contextlib.suppress(rlrecord.WriteError):  # A learner thread may have failed again.
        algorithm.stop()


@pytest.mark.parametrize(
    ("stack", "options", "message"),
    [(False, {}, "needs RLlib's new API stack"), (True, {"one_in": 2}, "one_in=2"), (True, {"phases": "eval"}, "eval")],
)
def test_what_learners_cannot_do_is_refused(tmp_path, stack, options, message):
    config = ppo().api_stack(enable_rl_module_and_learner=stack, enable_env_runner_and_connector_v2=stack)
    with pytest.raises(rlrecord.ConfigError, match=message):
        rlrecord.record(config, tmp_path, source="learner", **options)


def test_a_learner_class_set_too_late_is_refused(tmp_path):
    config = rlrecord.record(ppo(), tmp_path, source="learner")
    config._learner_class = config.get_default_learner_class()
    with pytest.raises(rlrecord.ConfigError, match="Call record last"):
        config.build_algo()


@pytest.mark.parametrize("sources", [("env_runner", "learner"), ("learner", "env_runner")])
def test_steps_and_train_batches_cannot_share_a_folder(tmp_path, sources):
    config = rlrecord.record(ppo(), tmp_path, source=sources[0])
    rlrecord.record(config, tmp_path, source=sources[0])
    with pytest.raises(rlrecord.ConfigError, match="its own folder"):
        rlrecord.record(config, tmp_path, source=sources[1])


@pytest.mark.parametrize("is_new", [False, True])
def test_train_batches_are_replayed_as_real_steps_and_never_as_trajectories(tmp_path, is_new):
    with built(rlrecord.record(ppo("CartPole-v1"), tmp_path, source="learner")) as algorithm:
        algorithm.train()
    frame = rlrecord.open(tmp_path).to_pandas()
    assert not frame.loss_mask.all()

    def replayed(config):
        config.api_stack(enable_rl_module_and_learner=is_new, enable_env_runner_and_connector_v2=is_new)
        return rlrecord.replay(config, tmp_path)

    with built(replayed(BCConfig())) as bc:
        batch = bc.offline_data.sample(100)["default_policy"] if is_new else bc.env_runner.input_reader.next()
    assert {tuple(row) for row in np.asarray(batch["obs"])} == {tuple(row) for row in frame[frame.loss_mask].obs}
    with pytest.raises(rlrecord.ConfigError, match="MARWIL needs steps in order"):
        replayed(MARWILConfig()).build_algo()
