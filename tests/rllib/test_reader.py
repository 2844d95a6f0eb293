"""What a `ParquetReader` delivers. test_replay_old_stack.py trains on it."""

import numpy as np
import pytest
from gymnasium import spaces
from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.algorithms.bc import BCConfig
from ray.rllib.algorithms.cql import CQLConfig
from ray.rllib.algorithms.marwil import MARWILConfig
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.evaluation.rollout_worker import RolloutWorker
from ray.rllib.models.catalog import ModelCatalog
from ray.rllib.offline import InputReader, IOContext, JsonWriter
from ray.rllib.policy.policy import PolicySpec
from ray.rllib.policy.sample_batch import MultiAgentBatch, SampleBatch
from ray.tune.registry import register_input

import rlrecord
from rlrecord.dataset.chunk import Chunk
from rlrecord.rllib.batches import from_rllib
from tests.support.old_stack import CHOICES, OBSERVATIONS, old_stack, scripted, store, without
from tests.support.s3 import SECRET, s3, s3_server  # noqa: F401
from tests.support.same import assert_same

pytestmark = pytest.mark.usefixtures("ray_cluster")

TORQUES = spaces.Box(0, 4, (1,), np.float32)


def worker_of(config, source, *, policy_spaces=(OBSERVATIONS, CHOICES), index=0, **options):
    """A real worker, which is quicker to build than an algorithm."""
    if source is not None:
        config.offline_data(input_=rlrecord.input_from(source, **options))
    config.environment(observation_space=policy_spaces[0], action_space=policy_spaces[1])
    return RolloutWorker(
        env_creator=lambda _: None,
        default_policy_class=config.algo_class.get_default_policy_class(config),
        config=config,
        worker_index=index,
        num_workers=config.num_env_runners,
    )


def first_batch(config, source, **options):
    return worker_of(config, source, **options).input_reader.next()


def names(reader, batches):
    return np.concatenate([reader.next()["rewards"] for _ in range(batches)]).astype(int).tolist()


def context(*, batch=1, workers=0, index=0):
    config = AlgorithmConfig().training(train_batch_size=batch).env_runners(num_env_runners=workers)
    return IOContext(config=config, worker_index=index)


@pytest.fixture
def folder(tmp_path):
    """One file of 120 steps."""
    return store(tmp_path / "run", scripted([10] * 12), fragment=15)


class TestWithoutAWorker:
    def test_gives_the_written_batches_for_ever(self, tmp_path):
        first = SampleBatch(scripted([4], infos=np.array([{"n": n} for n in range(4)])))
        second = MultiAgentBatch({"a": SampleBatch(scripted([2])), "b": SampleBatch(scripted([3], size=5))}, 3)
        with rlrecord.Writer(tmp_path) as writer:
            writer.write_batch(from_rllib(first))
            writer.write_batch(from_rllib(second))
        reader = rlrecord.ParquetReader(tmp_path)
        assert isinstance(reader, InputReader)
        assert_same([reader.next() for _ in range(5)], [first, second, first, second, first])
        assert_same(list(reader.read_all_files()), [first, second])

    def test_joins_batches_up_to_the_workers_share(self, folder):
        assert rlrecord.ParquetReader(folder, context(batch=61, workers=2, index=1)).next().count == 45

    def test_takes_a_list_a_glob_a_file_and_a_dataset(self, tmp_path):
        a = store(tmp_path / "a", scripted([3]))
        b = store(tmp_path / "b", scripted([4], rewards=np.arange(3.0, 7)), fragment=2)
        [file] = (tmp_path / "a").rglob("*.parquet")
        assert names(rlrecord.ParquetReader([a, b]), 3) == list(range(7))
        assert names(rlrecord.ParquetReader(f"{tmp_path}/*/*/*.parquet"), 3) == list(range(7))
        assert names(rlrecord.ParquetReader(file), 2) == [0, 1, 2] * 2
        assert names(rlrecord.ParquetReader(rlrecord.open(b).filter(iteration=2)), 2) == [5, 6] * 2

    @pytest.mark.parametrize(("unit", "batches"), [(None, 8), ("step", 120), ("trajectory", 12)])
    def test_the_seed_decides_the_order(self, folder, unit, batches):
        one, same, other = (names(rlrecord.ParquetReader(folder, seed=seed, unit=unit), batches) for seed in (1, 1, 2))
        assert one == same != other
        assert sorted(one) == sorted(other) == list(range(120))

    @pytest.mark.parametrize("unit", [None, "step", "trajectory"])
    def test_shards_of_one_file_are_disjoint_and_cover_it(self, folder, unit):
        readers = [rlrecord.ParquetReader(folder, context(batch=90, workers=3, index=i), unit=unit) for i in (1, 2, 3)]
        assert sorted(name for reader in readers for name in set(names(reader, 4))) == list(range(120))

    def test_more_workers_than_batches(self, folder):
        with pytest.raises(rlrecord.ConfigError, match=r"each of 9 workers, .* has 8\. Pass unit='step'"):
            rlrecord.ParquetReader(folder, context(workers=9, index=1)).next()

    def test_agents_of_one_episode_are_separate_trajectories(self, tmp_path):
        for agent in ("a", "b"):
            store(tmp_path, scripted([5]), agent_id=agent, fragment=2)
        batch = rlrecord.ParquetReader(tmp_path, context(batch=30), unit="trajectory").next()
        assert [episode["t"].tolist() for episode in batch.split_by_episode()] == [[0, 1, 2, 3, 4]] * 6


class TestOnAWorker:
    def test_shards_follow_the_worker_index_and_the_configs_seed(self, folder):
        def drawn(index, seed):
            config = old_stack(BCConfig, batch=40).env_runners(num_env_runners=2).debugging(seed=seed)
            return names(worker_of(config, folder, index=index, columns=["rewards"]).input_reader, 3)

        first, second = drawn(1, 0), drawn(2, 0)
        assert sorted(first + second) == list(range(120))
        assert first == drawn(1, 0) != drawn(1, 1)
        assert first != sorted(first)

    def test_a_batch_is_never_short(self, folder):
        reader = worker_of(old_stack(BCConfig, batch=100), folder).input_reader
        assert min(reader.next().count for _ in range(5)) >= 100
        assert first_batch(old_stack(BCConfig, batch=500), folder).count >= 500

    @pytest.mark.parametrize(
        ("config_class", "expected"),
        [(BCConfig, set()), (CQLConfig, {"new_obs", "rewards", "terminateds", "truncateds"})],
    )
    def test_only_the_needed_columns_are_decoded(self, tmp_path, monkeypatch, config_class, expected):
        columns = scripted([20], act=lambda obs: obs[:, :1] + 1, infos=np.array([{"a": 1}] * 20), extra=np.ones(20))
        store(tmp_path, columns, spaces=(OBSERVATIONS, TORQUES), transforms={"normalized_actions": False})
        read, original = set(), Chunk._read
        monkeypatch.setattr(Chunk, "_read", lambda chunk, wanted: read.update(out := original(chunk, wanted)) or out)
        first_batch(old_stack(config_class), tmp_path, policy_spaces=(OBSERVATIONS, TORQUES))
        assert read == {"obs", "actions", *expected}

    def test_a_class_path_with_input_config(self, folder):
        options = {"path": folder, "unit": "trajectory", "columns": ["rewards"]}
        config = old_stack(BCConfig, batch=120).offline_data(input_="rlrecord.ParquetReader", input_config=options)
        assert sorted(worker_of(config, None).sample()["rewards"]) == list(range(120))

    def test_mixed_with_json_and_a_registered_input(self, tmp_path):
        steps = {reward: scripted([4], rewards=np.full(4, reward, np.float32)) for reward in (1, 2, 3)}
        JsonWriter(str(tmp_path / "json")).write(SampleBatch(steps[1]))
        register_input("recorded", rlrecord.input_from(store(tmp_path / "b", steps[2])))
        mix = {
            str(tmp_path / "json"): 0.25,
            "recorded": 0.25,
            rlrecord.input_from(store(tmp_path / "c", steps[3])): 0.5,
        }
        worker = worker_of(old_stack(BCConfig, batch=4).offline_data(input_=mix), None)
        rewards = np.concatenate([worker.sample()["rewards"] for _ in range(400)]).astype(int)
        np.testing.assert_allclose(np.bincount(rewards)[1:] / len(rewards), [0.25, 0.25, 0.5], atol=0.08)

    def test_a_relative_path_outlives_a_change_of_folder(self, folder, tmp_path, monkeypatch):
        monkeypatch.chdir(tmp_path)
        config = old_stack(BCConfig).offline_data(input_=rlrecord.input_from("run"))
        monkeypatch.chdir(folder)
        assert worker_of(config, None).sample().count == 64

    def test_a_url_with_storage_options(self, s3):  # noqa: F811
        url = store(f"{s3.url}/run", scripted([64]), options={"storage_options": s3.storage_options})
        worker = worker_of(old_stack(BCConfig), url, storage_options=s3.storage_options, columns="rewards")
        assert sorted(worker.sample()["rewards"]) == list(range(64))
        assert SECRET not in repr(worker.input_reader) + repr(worker.config.to_dict())

    def test_streams_within_a_memory_budget(self, tmp_path):
        store(tmp_path, scripted([100] * 40), fragment=100, options={"max_file_bytes": 10_000})
        config = old_stack(BCConfig, batch=100)
        reader = worker_of(config, tmp_path, memory_budget=30_000, columns=["rewards"]).input_reader
        assert sorted(names(reader, 40)) == list(range(4000))

    def test_only_trained_policies_are_fed_each_in_its_own_shape(self, tmp_path):
        wide = spaces.Box(-1, 1, (5,), np.float32)
        store(tmp_path, scripted([30], act=lambda obs: obs[:, :1]), spaces=None, policy_id="a")
        store(tmp_path, scripted([7], size=5, act=lambda obs: obs[:, :1]), spaces=None, policy_id="b")
        policies = {"a": PolicySpec(), "b": PolicySpec(observation_space=wide), "fixed": PolicySpec()}
        config = old_stack(CQLConfig, batch=28).multi_agent(policies=policies, policies_to_train=["a", "b"])
        config.offline_data(actions_in_input_normalized=True)
        batch = first_batch(config, tmp_path, policy_spaces=(OBSERVATIONS, TORQUES))
        assert {name: rows["obs"].shape for name, rows in batch.policy_batches.items()} == {"a": (28, 3), "b": (28, 5)}


class TestValues:
    @pytest.mark.parametrize(
        ("recorded_normalized", "says_normalized", "normalize", "clip", "expected"),
        [
            (True, False, True, False, [-0.5, 0.5, 5]),  # JsonReader would normalise these again.
            (True, False, True, True, [-0.5, 0.5, 1]),
            (True, False, False, False, [1, 3, 4]),
            (False, True, True, False, [-1.25, -0.75, 1.5]),
            (False, False, False, True, [0, 0.5, 4]),
            (None, False, True, False, [-1.25, -0.75, 1.5]),
            (None, False, True, True, [-1, -0.75, 1]),
            (None, True, True, False, [-0.5, 0.5, 5]),
        ],
    )
    def test_actions_are_normalised_once(
        self, tmp_path, recorded_normalized, says_normalized, normalize, clip, expected
    ):
        columns = scripted([3], actions=np.array([[-0.5], [0.5], [5]], np.float32))
        transforms = {} if recorded_normalized is None else {"normalized_actions": recorded_normalized}
        store(tmp_path, columns, spaces=(OBSERVATIONS, TORQUES), transforms=transforms)
        config = old_stack(BCConfig, batch=3).environment(normalize_actions=normalize, clip_actions=clip)
        config.offline_data(
            actions_in_input_normalized=says_normalized, input_config={"normalized_actions": says_normalized}
        )
        reader = worker_of(config, tmp_path, policy_spaces=(OBSERVATIONS, TORQUES), unit="trajectory").input_reader
        for _epoch in range(2):
            assert reader.next()["actions"][:, 0].tolist() == expected

    @pytest.mark.parametrize("stored_flat", [False, True])
    @pytest.mark.parametrize("wanted_flat", [False, True])
    def test_nested_values_come_as_rllibs_preprocessor_would_give_them(self, tmp_path, stored_flat, wanted_flat):
        nested_spaces = (
            spaces.Dict({"door": spaces.Discrete(3), "view": OBSERVATIONS}),
            spaces.Tuple([CHOICES, TORQUES]),
        )
        door, view = np.array([2, 0]), np.array([[0.5, 0, 0], [0, 0, -1]], np.float32)
        preprocessor = ModelCatalog.get_preprocessor_for_space(nested_spaces[0])
        flat = {
            "obs": np.stack([preprocessor.transform({"door": d, "view": v}) for d, v in zip(door, view, strict=True)]),
            "actions": np.array([[1, 0.25], [0, -0.5]], np.float32),
        }
        nested = {"obs": {"door": door, "view": view}, "actions": (np.array([1, 0]), flat["actions"][:, 1:])}
        store(tmp_path, flat if stored_flat else nested, spaces=nested_spaces, transforms={"normalized_actions": True})
        config = old_stack(BCConfig, batch=2).experimental(
            _disable_preprocessor_api=not wanted_flat, _disable_action_flattening=not wanted_flat
        )
        batch = first_batch(config, tmp_path, policy_spaces=nested_spaces, unit="trajectory")
        assert_same({key: batch[key] for key in flat}, flat if wanted_flat else nested)

    def test_cql_values_the_action_that_the_env_got(self, tmp_path):
        columns = scripted([2], actions=np.array([[-3], [0.5]], np.float32))
        store(tmp_path, columns, spaces=(OBSERVATIONS, TORQUES), transforms={"normalized_actions": True})
        batch = first_batch(old_stack(CQLConfig, batch=2), tmp_path, policy_spaces=(OBSERVATIONS, TORQUES))
        assert sorted(batch["actions"][:, 0]) == [-1, 0.5]

    def test_text_episode_ids_become_ints(self, tmp_path):
        store(tmp_path, scripted([2, 3], eps_id=np.array(["x", "x", "y", "y", "y"], object)))
        batch = first_batch(old_stack(BCConfig, batch=5), tmp_path, columns=["eps_id"])
        assert batch["eps_id"].dtype == np.int64
        assert sorted(np.unique(batch["eps_id"], return_counts=True)[1]) == [2, 3]

    def test_a_recurrent_model_gets_sequences_and_earlier_steps(self, tmp_path):
        columns = scripted([7], rewards=np.arange(1.0, 8), actions=np.array([[1.0], [1], [0], [1], [0], [0], [1]]))
        store(tmp_path, columns, spaces=None, transforms={"normalized_actions": True}, fragment=2)
        model = {"use_lstm": True, "max_seq_len": 3, "lstm_cell_size": 4}
        model |= {"lstm_use_prev_action": True, "lstm_use_prev_reward": True}
        batch = first_batch(old_stack(BCConfig, batch=12, model=model), tmp_path, policy_spaces=(OBSERVATIONS, TORQUES))
        assert batch["seq_lens"].tolist() == [3, 3, 1] * 2
        assert batch["prev_actions"][:, 0].tolist() == [0, 1, 1, 0, 1, 0, 0] * 2
        assert batch["prev_rewards"].tolist() == [0, 1, 2, 3, 4, 5, 6] * 2
        assert batch["state_in_1"].any(axis=1).tolist() == [False, True, True] * 2

    def test_an_online_algorithm_gets_its_own_state_and_the_recorded_model_outputs(self, tmp_path):
        state = np.arange(1, 11, dtype=np.float32).reshape(5, 2)
        acted = {"action_logp": np.full(5, -0.5), "action_dist_inputs": state, "vf_preds": np.zeros(5, np.float32)}
        store(tmp_path, scripted([5], state_out_0=state, state_out_1=-state, **acted), fragment=3)
        model = {"use_lstm": True, "max_seq_len": 2, "lstm_cell_size": 2}
        config = old_stack(PPOConfig, batch=4, model=model, gamma=1.0).offline_data(postprocess_inputs=True)
        worker = worker_of(config, tmp_path)
        batch, states = worker.input_reader.next(), [worker.get_policy().get_initial_state()]
        for obs in batch["obs"]:
            states.append(worker.get_policy().compute_single_action(obs, states[-1])[1])
        np.testing.assert_allclose(batch["state_in_0"], [state[0] for state in states[::2]], atol=1e-6)
        assert batch["value_targets"].tolist() == [10, 10, 9, 7, 4]
        assert batch["action_logp"].tolist() == [-0.5] * 5


class TestPostprocessing:
    def test_marwils_returns_span_fragments_and_files(self, tmp_path):
        store(tmp_path, scripted([4, 3]), fragment=3, options={"max_file_bytes": 1})
        assert len(list(tmp_path.rglob("*.parquet"))) == 3
        batch = first_batch(old_stack(MARWILConfig, batch=7, gamma=0.5), tmp_path)
        assert batch["advantages"][batch["rewards"].argsort()].tolist() == [1.375, 2.75, 3.5, 3, 8, 8, 6]

    @pytest.mark.parametrize(
        "model", [{}, {"use_lstm": True, "lstm_cell_size": 2, "max_seq_len": 1}], ids=["plain", "lstm"]
    )
    def test_truncation_is_bootstrapped(self, tmp_path, model):
        columns = scripted([2], terminateds=np.zeros(2, bool), truncateds=np.array([False, True]))
        worker = worker_of(old_stack(MARWILConfig, batch=4, gamma=0.5, model=model), store(tmp_path, columns))
        set_value(worker.get_policy(), 8)
        assert worker.sample()["advantages"].tolist() == [0 + 0.5 * 1 + 0.25 * 8, 1 + 0.5 * 8] * 2

    def test_no_return_reaches_across_steps_that_were_filtered_out(self, tmp_path):
        data = rlrecord.open(store(tmp_path, scripted([6]), fragment=2)).filter(iteration=[1, 3])
        worker = worker_of(old_stack(MARWILConfig, batch=4, gamma=1.0), data)
        set_value(worker.get_policy(), 100)
        assert worker.sample()["advantages"].tolist() == [101, 101, 9, 5]

    def test_an_n_step_learner_folds_rewards(self, tmp_path):
        store(tmp_path, scripted([4], act=lambda obs: obs[:, :1]), spaces=None, fragment=1)
        config = old_stack(CQLConfig, batch=4, gamma=0.5, n_step=2).offline_data(actions_in_input_normalized=True)
        assert first_batch(config, tmp_path, policy_spaces=(OBSERVATIONS, TORQUES))["rewards"].tolist() == [
            0.5,
            2,
            3.5,
            3,
        ]


def set_value(policy, value):
    layer = policy.model._value_branch._model[0]
    layer.weight.data.zero_()
    layer.bias.data.fill_(value)


class TestBadInput:
    def test_a_missing_dataset(self, tmp_path):
        with pytest.raises(rlrecord.DatasetNotFoundError, match="nowhere"):
            rlrecord.ParquetReader(tmp_path / "nowhere")

    @pytest.mark.parametrize(
        ("options", "message"),
        [
            ({"unit": "episode"}, "unit is 'episode'; expected 'step', 'trajectory'"),
            ({"columns": 3}, "columns is 3"),
            ({"seed": -1}, "seed is -1"),
        ],
    )
    def test_bad_arguments(self, folder, options, message):
        for make in (rlrecord.input_from, rlrecord.ParquetReader):
            with pytest.raises(rlrecord.ConfigError, match=message):
                make(folder, **options)

    @pytest.mark.parametrize("input_config", [{}, {"path": "x", "sed": 1}])
    def test_a_bad_input_config(self, input_config):
        ioctx = IOContext(config=AlgorithmConfig().offline_data(input_config=input_config))
        with pytest.raises(rlrecord.ConfigError, match="Expected a path, or an input_config with 'path'"):
            rlrecord.ParquetReader(ioctx=ioctx)

    def test_postprocessing_without_a_policy(self, folder):
        with pytest.raises(rlrecord.ConfigError, match="postprocess_inputs needs a policy"):
            rlrecord.ParquetReader(folder, IOContext(config=MARWILConfig()))

    def test_steps_for_a_learner_that_needs_order(self, folder):
        with pytest.raises(rlrecord.ConfigError, match="postprocess_inputs needs steps in order; found unit='step'"):
            worker_of(old_stack(MARWILConfig), folder, unit="step")

    def test_a_mistyped_column(self, folder):
        with pytest.raises(rlrecord.QueryError, match=r"no column 'reward'.* rewards"):
            worker_of(old_stack(BCConfig), folder, columns=["reward"])

    @pytest.mark.parametrize(
        ("config_class", "column"), [(BCConfig, "actions"), (MARWILConfig, "rewards"), (PPOConfig, "action_logp")]
    )
    def test_a_column_that_the_algorithm_needs(self, tmp_path, config_class, column):
        store(tmp_path, without(scripted([4]), column))
        name = config_class.__name__.removesuffix("Config")
        with pytest.raises(
            rlrecord.ConfigError, match=f"Expected the column '{column}', which {name}.* has only 'obs'"
        ):
            worker_of(old_stack(config_class), tmp_path)
