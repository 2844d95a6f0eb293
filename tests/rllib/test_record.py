"""`record` on local runners of both API stacks, judged by the envs' own logs."""

import os

import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow.parquet as pq
import pytest
import ray
import torch
import tree
from packaging.version import Version
from pettingzoo.classic import rps_v2
from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.algorithms.bc import BCConfig
from ray.rllib.algorithms.dqn import DQNConfig
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.algorithms.ppo.torch.default_ppo_torch_rl_module import DefaultPPOTorchRLModule
from ray.rllib.algorithms.sac import SACConfig
from ray.rllib.algorithms.sac.sac_torch_policy import SACTorchPolicy
from ray.rllib.callbacks.callbacks import RLlibCallback
from ray.rllib.connectors.env_to_module import FlattenObservations, MeanStdFilter, PrevActionsPrevRewards
from ray.rllib.core.rl_module.multi_rl_module import MultiRLModuleSpec
from ray.rllib.core.rl_module.rl_module import RLModuleSpec
from ray.rllib.env.wrappers.pettingzoo_env import PettingZooEnv
from ray.rllib.evaluation.rollout_worker import RolloutWorker
from ray.rllib.policy.sample_batch import MultiAgentBatch, SampleBatch
from ray.tune.registry import register_env

import rlrecord
from rlrecord.spaces.documents import space_from_json
from tests.support.algorithms import built
from tests.support.footers import footer_of, validate_footers
from tests.support.logging_envs import ComeAndGo, Crowd, Turns, Walk, key_of, read_log
from tests.support.recordings import assert_true_to_log, sampled, steps_of, tiny

pytestmark = pytest.mark.usefixtures("ray_cluster")
both_stacks = pytest.mark.parametrize("stack", ["old", "new"])


@pytest.fixture
def run(tmp_path):
    return tmp_path / "run"


@pytest.fixture
def log(tmp_path):
    return tmp_path / "log"


def train(config, path, iterations=2, **options):
    with built(rlrecord.record(config, path, **options)) as algorithm:
        return [algorithm.train() for _ in range(iterations)][-1]


def evaluating(config, episodes=2):
    return config.evaluation(evaluation_interval=1, evaluation_duration=episodes, evaluation_config={"explore": False})


def shared(config):
    return config.multi_agent(policies={"shared"}, policy_mapping_fn=lambda *_, **__: "shared")


def footer(run):
    return footer_of(next(run.rglob("*.parquet")))


def assert_one_schema(run):
    for folder in run.iterdir():
        schemas = [pq.read_schema(file).remove_metadata() for file in folder.iterdir()]
        assert len(schemas) > 1
        assert all(schema == schemas[0] for schema in schemas)


def ahead(stack, steps):
    """The old stack steps its envs once more before it hands over a batch."""
    return steps if stack == "old" else 0


@both_stacks
def test_vector_envs_with_evaluation(stack, run, log):
    with built(rlrecord.record(evaluating(tiny(stack, Walk, log, envs=2)), run, metadata={"by": "me"})) as algorithm:
        for _ in range(3):
            before = len(rlrecord.open(run).filter(phase="train")) if algorithm.iteration else 0
            result = algorithm.train()
            fresh = rlrecord.open(run).filter(iteration=result["training_iteration"])
            assert len(fresh.filter(phase="train")) == sampled(result) - before
            assert len(fresh.filter(phase="eval")) >= 10
    steps = assert_true_to_log(run, log, missing=ahead(stack, 2 + 2 * 7))
    assert {step["iteration"] for step in steps} == {1, 2, 3}
    assert {type(step["new_infos"]["mixed"]) for step in steps} == {int, float}
    assert {path.suffix for path in run.rglob("*") if path.is_file()} == {".parquet"}
    assert_one_schema(run)
    assert len(pd.read_parquet(run)) == len(pl.read_parquet(run)) == len(steps)
    assert {type(batch) for batch in rlrecord.open(run).batches()} == {SampleBatch}
    validate_footers(run)
    described = footer(run)["run"]
    expected = {"source": "env_runner", "env": "Walk", "algorithm": "PPO", "api_stack": stack, "multi_agent": False}
    assert described.items() >= (expected | {"user": {"by": "me"}}).items()
    assert {"ray", "torch", "rlrecord"} <= described["libraries"].keys()
    assert footer(run)["policy"]["action_distribution"] == "TorchCategorical"

    columns = rlrecord.open(run).filter(phase="train").to_numpy()
    logp = torch.log_softmax(torch.tensor(columns["action_dist_inputs"]), 1).numpy()
    np.testing.assert_allclose(columns["action_logp"], logp[np.arange(len(logp)), columns["actions"]], atol=1e-5)
    if stack == "new":
        versions = [set(columns["weights_seq_no"][columns["iteration"] == number]) for number in (1, 2, 3)]
        assert [len(own) for own in versions] == [1, 1, 1]
        assert min(versions[0]) < min(versions[1]) < min(versions[2])


@both_stacks
def test_an_info_on_the_last_step_only(stack, run, log):
    train(tiny(stack, Walk, log, quiet=True), run)
    steps = assert_true_to_log(run, log, missing=ahead(stack, 1))
    assert sum(bool(step["new_infos"]) for step in steps) >= 5
    for step in steps:
        is_last = step["terminateds"] or step["truncateds"]
        assert (step["infos"], step["new_infos"]) == ({}, {"outcome": {"score": step["t"] + 1}} if is_last else {})


@both_stacks
@pytest.mark.parametrize(
    ("agents", "modules", "truncate"),
    [(["stayer", "leaver", "joiner"], "shared", False), ([7, 0, 3], "separate", True)],
)
def test_agents_that_leave_early_and_join_late(stack, agents, modules, truncate, run, log):
    config = tiny(stack, ComeAndGo, log, steps=8, envs=2, agents=agents, truncate=truncate)
    if modules == "shared":
        shared(config)
    else:
        policies = {agent: f"p{agent}" for agent in agents}
        config.multi_agent(policies=set(policies.values()), policy_mapping_fn=lambda agent, *_, **__: policies[agent])
    train(config, run, iterations=5)
    data = rlrecord.open(run)
    steps = assert_true_to_log(data, log, missing=ahead(stack, 4))
    assert {(step["t"], step["env_t"]) for step in steps if step["agent_id"] == str(agents[2])} == {
        (t, t + 3) for t in range(6)
    }
    assert all(step["policy_id"] == ("shared" if modules == "shared" else f"p{step['agent_id']}") for step in steps)
    batches = list(data.batches())
    assert {type(batch) for batch in batches} == {MultiAgentBatch}
    assert sum(batch.env_steps() for batch in batches) == 40
    validate_footers(run)
    query = f"select count(*) from '{run}/*/*.parquet' where (new_infos->>'$.__common__.clock')::int = env_t + 1"
    assert duckdb.sql(query).fetchall() == [(len(steps),)]


@pytest.mark.parametrize(("stack", "fragment"), [("old", 5), ("new", 1), ("new", 5)])
def test_turns_cut_at_every_point(stack, fragment, run, log):
    config = shared(tiny(stack, Turns, log, steps=fragment, tell_all=stack == "new"))
    with built(rlrecord.record(config, run)) as algorithm:
        for _ in range(25 // fragment):
            algorithm.env_runner.sample()
    steps = assert_true_to_log(run, log, missing=ahead(stack, 3))
    assert sum(step["terminateds"] for step in steps) == 2 * 3
    assert all(step["env_t"] // 3 == step["t"] for step in steps)


@both_stacks
@pytest.mark.parametrize("fragment", [5, 150])
def test_random_schedules(stack, fragment, run, log):
    if stack == "new" and fragment == 5 and Version(ray.__version__) < Version("2.45"):
        pytest.skip("This Ray's own runner fails when it cuts such an episode.")
    config = shared(tiny(stack, Crowd, log, steps=fragment, seed=fragment, tell_all=stack == "new"))
    with built(rlrecord.record(config, run)) as algorithm:
        for _ in range(150 // fragment):
            algorithm.env_runner.sample()
    assert_true_to_log(run, log, missing=ahead(stack, 4 + 3))


def test_steps_missing_from_the_episodes_are_reported_and_leave_the_others_true(run, log):
    def remove_once(*, samples, **_):
        if not samples[0].env_t_started:
            del samples[0].agent_episodes["stayer"]

    config = shared(tiny("new", ComeAndGo, log, steps=4)).callbacks(on_sample_end=remove_once)
    with built(rlrecord.record(config, run)) as algorithm:
        algorithm.env_runner.sample()
        with pytest.warns(rlrecord.RLRecordWarning, match="gap in t"):
            algorithm.env_runner.sample()
    steps, logged = steps_of(run), read_log(log)
    assert 0 < len(steps) < len(logged)
    for step in steps:
        assert all(step[name] == logged[key_of(step["obs"])][name] for name in ("t", "env_t", "infos", "new_infos"))


def test_steps_that_the_old_stack_withholds_from_training_leave_the_others_true(run, log):
    class Shy(ComeAndGo):
        def step(self, actions):
            *rest, infos = super().step(actions)
            return *rest, infos | ({"stayer": {"training_enabled": False}} if self.env_t == 4 else {})

    with built(rlrecord.record(shared(tiny("old", Shy, log, steps=4)), run)) as algorithm:
        algorithm.env_runner.sample()
        algorithm.env_runner.sample()
    steps = steps_of(rlrecord.open(run).filter(agent_id="stayer"))
    assert [(step["t"], key_of(step["obs"])[1], step["new_infos"]["at"]) for step in steps] == [
        (t, t, t + 1) for t in range(4, 8)
    ]


def test_the_old_stack_keeps_truncation_for_agents_without_a_last_observation(run, log):
    train(shared(tiny("old", Turns, log, steps=12, truncate=True)), run)
    steps = assert_true_to_log(run, log, missing=1)
    assert (sum(step["truncateds"] for step in steps), sum(step["terminateds"] for step in steps)) == (6, 0)


def test_a_real_pettingzoo_game(run):
    register_env("rps", lambda _: PettingZooEnv(rps_v2.env(max_cycles=4)))
    config = tiny("new", "rps", steps=21)
    config.env_runners(env_to_module_connector=lambda *_: FlattenObservations(multi_agent=True))
    config.multi_agent(policies={"player_0", "player_1"}, policy_mapping_fn=lambda agent, *_, **__: agent)
    train(config, run)
    frame = pd.read_parquet(run)
    first, second = (frame[frame.agent_id == agent].set_index(["eps_id", "t"]) for agent in ("player_0", "player_1"))
    finished = set(first[first.truncateds].index.get_level_values(0))
    assert len(finished) >= 4
    for eps_id in finished:
        mine, theirs = first.loc[eps_id], second.loc[eps_id]
        assert (mine.env_t.tolist(), theirs.env_t.tolist()) == ([0, 2, 4, 6], [1, 3, 5, 7])
        # Paper (1) beats rock (0), scissors (2) beat paper, and rock beats scissors.
        by_the_rules = [[0, 1, -1][(a - b) % 3] for a, b in zip(mine.actions, theirs.actions, strict=True)]
        assert mine.rewards.tolist() == by_the_rules == (-theirs.rewards).tolist()


@pytest.mark.parametrize("flat", [True, False])
def test_lstm_with_tuple_observations_on_the_old_stack(flat, run, log):
    config = tiny("old", Walk, log, nested="tuple", model={"use_lstm": True, "lstm_cell_size": 4, "max_seq_len": 3})
    train(config.experimental(_disable_preprocessor_api=not flat), run)
    assert_true_to_log(run, log, missing=1)
    policy = footer(run)["policy"]
    assert policy["transforms"]["flattened_observations"] is flat
    assert space_from_json(policy["observation_space"]) == Walk({"nested": "tuple"}).observation_space
    for batch in rlrecord.open(run).batches():
        assert (batch["obs"].shape == (20, 5)) if flat else (batch["obs"][1].tolist() == (batch["t"] % 2).tolist())
        assert batch.max_seq_len == 3
        for sequence, row in enumerate(np.cumsum(batch["seq_lens"]) - batch["seq_lens"]):
            if row:
                expected = batch["state_out_0"][row - 1] if batch["t"][row] else np.zeros(4)
                np.testing.assert_array_equal(batch["state_in_0"][sequence], expected)


class Doubling(DefaultPPOTorchRLModule):
    def _forward(self, batch, **kwargs):
        return super()._forward(batch, **kwargs) | {"doubled": 2 * batch["obs"], "t": batch["obs"][..., 1]}


def test_recurrent_state_and_the_users_outputs_on_the_new_stack(run, log):
    states = []

    def note_state(*, episode, **_):
        states.append(tree.flatten(episode.get_extra_model_outputs("state_out", -1)))

    config = tiny("new", Walk, log, model={"use_lstm": True, "lstm_cell_size": 4, "max_seq_len": 3})
    train(config.rl_module(rl_module_spec=RLModuleSpec(Doubling)).callbacks(on_episode_step=note_state), run)
    assert_true_to_log(run, log)
    columns = rlrecord.open(run).to_numpy()
    np.testing.assert_array_equal(columns["doubled"], 2 * columns["obs"])
    np.testing.assert_array_equal(columns["model_t"], columns["t"] / 64)
    np.testing.assert_array_equal(np.stack(tree.flatten(columns["state_out"]), 1), states)


class Moody(DefaultPPOTorchRLModule):
    def _forward_exploration(self, batch, **kwargs):
        return self._forward(batch) | {"noise": torch.randn_like(batch["obs"])}

    def _forward_inference(self, batch, **kwargs):
        return self._forward(batch) | {"calm": {"level": batch["obs"][..., 1]}}


@pytest.mark.parametrize("kind", ["recurrent", "multi-agent"])
def test_outputs_of_only_one_phase_do_not_split_the_schema(kind, run):
    if kind == "recurrent":
        config = tiny("new", Walk, model={"use_lstm": True, "lstm_cell_size": 4, "max_seq_len": 3})
        config.rl_module(rl_module_spec=RLModuleSpec(Moody))
    else:
        config = shared(tiny("new", Turns))
        config.rl_module(rl_module_spec=MultiRLModuleSpec(rl_module_specs={"shared": RLModuleSpec(Moody)}))
    train(evaluating(config, episodes=1), run, 1)
    assert_one_schema(run)
    frame = pl.read_parquet(run)
    assert frame["noise"].is_null().to_list() == (frame["phase"] == "eval").to_list()
    assert frame["calm.level"].is_null().to_list() == (frame["phase"] == "train").to_list()


def test_trying_a_module_both_ways_leaves_the_random_state_alone(run):
    def noise(recording):
        config = tiny("new", "CartPole-v1").rl_module(rl_module_spec=RLModuleSpec(Moody)).debugging(seed=1)
        with built(rlrecord.record(config, run) if recording else config) as algorithm:
            algorithm.env_runner.sample()
            return algorithm.env_runner.sample()[-1].get_extra_model_outputs("noise", -1).tolist()

    assert noise(True) == noise(False)


@pytest.mark.parametrize("algorithm", ["dqn", "sac"])
@pytest.mark.slow
def test_off_policy_algorithms(algorithm, run, log):
    config = {"dqn": DQNConfig, "sac": SACConfig}[algorithm]()
    config.training(num_steps_sampled_before_learning_starts=8, train_batch_size_per_learner=4, n_step=2)
    result = train(evaluating(tiny("new", Walk, log, config=config, steps=8, continuous=algorithm == "sac")), run)
    steps = assert_true_to_log(run, log, ignore={"actions"} if algorithm == "sac" else ())
    assert sum(step["phase"] == "train" for step in steps) == sampled(result)
    assert footer(run)["policy"]["transforms"]["n_step"] == 1
    assert_one_schema(run)


def test_n_step_on_the_old_stack_is_declared_and_keeps_infos_with_their_observations(run, log):
    config = SACConfig().training(n_step=3, replay_buffer_config={"type": "MultiAgentPrioritizedReplayBuffer"})
    config.training(q_model_config={"fcnet_hiddens": [4]}, policy_model_config={"fcnet_hiddens": [4]})
    config = tiny("old", Walk, log, config=config, continuous=True).env_runners(rollout_fragment_length=20)
    config.validate()
    # Only the worker: the newest Ray cannot build a replay buffer of the old stack.
    worker = RolloutWorker(
        env_creator=Walk, config=rlrecord.record(config, run), default_policy_class=SACTorchPolicy, num_workers=0
    )
    worker.sample()
    worker.stop()
    assert footer(run)["policy"]["transforms"]["n_step"] == 3
    steps = steps_of(run)
    assert {key_of(step["new_obs"])[1] - step["t"] for step in steps} == {1, 2, 3}
    assert all(step["new_infos"]["_private"] == key_of(step["new_obs"])[1] for step in steps)


@both_stacks
@pytest.mark.parametrize("normalize", [True, False])
def test_transforms_say_what_the_actions_are(stack, normalize, run, log):
    config = evaluating(tiny(stack, Walk, log, continuous=True), episodes=1)
    train(config.environment(normalize_actions=normalize, clip_actions=not normalize), run, iterations=1)
    policy, logged = footer(run)["policy"], read_log(log)
    assert (policy["transforms"]["normalized_actions"], policy["transforms"]["clipped_actions"]) == (
        normalize,
        not normalize,
    )
    assert policy["action_distribution"] == "TorchDiagGaussian"
    assert space_from_json(policy["action_space"]) == Walk({"continuous": True}).action_space
    for step in steps_of(run):
        in_env_units = np.clip((step["actions"] + 1) * 5 if normalize else step["actions"], 0, 10)
        np.testing.assert_allclose(in_env_units, logged[key_of(step["obs"])]["actions"], atol=1e-5)
    assert_one_schema(run)


def test_transforms_say_what_the_old_stack_did_to_observations_and_rewards(run):
    train(tiny("old", Walk).env_runners(observation_filter="MeanStdFilter").environment(clip_rewards=2.0), run, 1)
    transforms = footer(run)["policy"]["transforms"]
    assert (transforms["observation_filter"], transforms["clipped_rewards"]) == ("MeanStdFilter", 2.0)
    assert set(rlrecord.open(run).to_numpy()["rewards"]) == {1.5, 2.0}


@pytest.mark.parametrize(
    ("nested", "connectors", "flat", "filters", "shape"),
    [
        ("dict", lambda: [FlattenObservations(), MeanStdFilter()], True, "MeanStdFilter", (5,)),
        (None, lambda: [FlattenObservations()], False, None, (3,)),
        (
            None,
            lambda: [PrevActionsPrevRewards(n_prev_rewards=1, n_prev_actions=1), FlattenObservations()],
            False,
            "PrevActionsPrevRewards",
            (7,),
        ),
    ],
)
@pytest.mark.slow
def test_transforms_say_what_connectors_did_to_observations(nested, connectors, flat, filters, shape, run):
    train(tiny("new", Walk, nested=nested).env_runners(env_to_module_connector=lambda *_: connectors()), run, 1)
    policy = footer(run)["policy"]
    assert (policy["transforms"]["flattened_observations"], policy["transforms"]["observation_filter"]) == (
        flat,
        filters,
    )
    assert rlrecord.open(run).to_numpy()["obs"].shape[1:] == shape
    space = space_from_json(policy["observation_space"])
    assert (space == Walk({"nested": nested}).observation_space) if flat else (space.shape == shape)
    validate_footers(run)


@both_stacks
def test_training_is_unchanged_and_the_users_callbacks_run(stack, run):
    def trained(recording):
        calls = []

        class Noting(RLlibCallback):
            def on_algorithm_init(self, **_):
                calls.append("init")

            def on_postprocess_trajectory(self, **_):
                calls.append("trajectory")

            def on_sample_end(self, **_):
                calls.append("sample")

        config = tiny(stack, "CartPole-v1", steps=40).debugging(seed=3).callbacks(Noting)
        if stack == "new":
            config.callbacks(on_sample_end=lambda **_: calls.append("function"))
        with built(rlrecord.record(config, run) if recording else config) as algorithm:
            algorithm.train()
            algorithm.train()
            return calls, tree.flatten(algorithm.get_weights())

    (calls, weights), (plain_calls, plain_weights) = trained(True), trained(False)
    assert calls == plain_calls
    assert {"init", "sample", "function" if stack == "new" else "trajectory"} <= set(calls)
    for own, plain in zip(weights, plain_weights, strict=True):
        np.testing.assert_array_equal(own, plain)
    assert len(rlrecord.open(run)) == 80


def test_what_the_users_callbacks_add_is_stored(run, tmp_path):
    class Adding(RLlibCallback):
        def on_postprocess_trajectory(self, *, postprocessed_batch, **_):
            postprocessed_batch["early"] = postprocessed_batch["rewards"] + 1

        def on_sample_end(self, *, samples, **_):
            samples["default_policy"]["late"] = samples["default_policy"]["rewards"] + 2

    train(tiny("old", Walk).callbacks(Adding), run, 1)
    assert all(step["rewards"] == step["early"] - 1 == step["late"] - 2 for step in steps_of(run))

    config = tiny("new", Walk).callbacks(on_episode_step=lambda episode, **_: episode.get_infos(-1).update(n=episode.t))
    train(config, tmp_path / "new", 1)
    assert all(step["new_infos"]["n"] == step["t"] + 1 for step in steps_of(tmp_path / "new"))


@both_stacks
def test_a_restored_algorithm_goes_on_counting(stack, run, log, tmp_path):
    with built(rlrecord.record(tiny(stack, Walk, log).debugging(seed=1), run)) as algorithm:
        algorithm.train()
        algorithm.train()
        algorithm.save(str(tmp_path / "checkpoint"))
    restored = Algorithm.from_checkpoint(str(tmp_path / "checkpoint"))
    assert restored.train()["training_iteration"] == 3
    restored.stop()
    steps = assert_true_to_log(run, log, missing=ahead(stack, 2))
    assert sorted(step["iteration"] for step in steps) == [1] * 20 + [2] * 20 + [3] * 20


def test_a_policy_added_later_is_recorded_and_described(run, log):
    with built(rlrecord.record(shared(tiny("old", ComeAndGo, log, steps=9)), run)) as algorithm:
        algorithm.train()
        policy = algorithm.get_policy("shared")
        algorithm.add_policy("late", type(policy), policy_mapping_fn=lambda *_, **__: "late")
        algorithm.train()
        algorithm.train()
    assert {step["policy_id"] for step in assert_true_to_log(run, log, missing=2)} == {"shared", "late"}
    assert footer(run / "policy=late")["policy"]["action_space"]["n"] == 3


@both_stacks
def test_evaluating_by_hand_on_the_training_runner(stack, run, log):
    config = tiny(stack, Walk, log).evaluation(evaluation_duration=1)
    with built(rlrecord.record(config, run)) as algorithm:
        algorithm.train()
        algorithm.evaluate()
        algorithm.train()
    steps = assert_true_to_log(run, log, missing=ahead(stack, 1))
    assert list(dict.fromkeys((step["phase"], step["iteration"]) for step in steps)) == [
        ("train", 1),
        ("eval", 1),
        ("train", 2),
    ]


def test_steps_before_an_env_fails_are_stored(run, log):
    # Were the second sub-env to fail first, the first one's part of that vector step would never reach the runner.
    config = tiny("new", Walk, log, steps=8, envs=2, fail_at=7, in_step=True)
    train(config.fault_tolerance(restart_failed_sub_environments=True), run)
    assert len(assert_true_to_log(run, log)) > 16


@both_stacks
def test_phases_columns_and_one_in(stack, run, log):
    config = evaluating(tiny(stack, Walk, log, steps=4), episodes=1)
    train(config, run, iterations=7, phases="eval", columns=["obs", "new_obs", "new_infos"], one_in=3)
    assert list(next(rlrecord.open(run).batches())) == [
        *("obs", "new_obs", "terminateds", "truncateds", "new_infos", "eps_id", "t", "env_t")
    ]
    steps = steps_of(run)
    assert {step["phase"] for step in steps} == {"eval"}
    assert [step["iteration"] for step in steps if "outcome" in step["new_infos"]] == [1, 4, 7]


@both_stacks
def test_one_in_keeps_episodes_whole_across_fragments_and_agents(stack, run, log):
    train(shared(tiny(stack, ComeAndGo, log, steps=4)), run, iterations=9, one_in=2)
    steps = assert_true_to_log(run, log, missing=2 * 17 + 2)
    assert pd.Series([step["eps_id"] for step in steps]).value_counts().tolist() == [9 + 2 + 6] * 2


def test_a_mistyped_column_is_reported(run):
    with pytest.warns(rlrecord.RLRecordWarning, match="names reward, .* They have: obs, new_obs, actions, rewards"):
        train(tiny("new", Walk), run, 1, columns=["obs", "reward"])


@both_stacks
@pytest.mark.parametrize("output", ["path", "output_to"])
def test_without_a_path_the_output_is_taken_over(stack, output, run, log):
    given = str(run) if output == "path" else rlrecord.output_to(run, metadata={"kept": True})
    config = tiny(stack, Walk, log).offline_data(output=given, output_max_file_size=1)
    assert rlrecord.record(config) is config
    with built(config) as algorithm:
        algorithm.train()
        algorithm.train()
    assert len(assert_true_to_log(run, log, missing=1)) == 40
    assert [path.suffix for path in run.rglob("*") if path.is_file()] == [".parquet"] * 2
    assert footer(run)["run"]["user"] == ({} if output == "path" else {"kept": True})


@both_stacks
def test_logdir_is_the_algorithms_own_folder(stack):
    with built(rlrecord.record(tiny(stack, Walk).offline_data(output="logdir"))) as algorithm:
        algorithm.train()
    assert len(rlrecord.open(algorithm.logdir)) == 20
    assert not os.path.exists("logdir")


@both_stacks
def test_a_second_record_replaces_the_first(stack, run, tmp_path):
    train(rlrecord.record(tiny(stack, Walk), tmp_path / "first"), run, 1)
    assert (len(rlrecord.open(run)), list((tmp_path / "first").iterdir())) == (20, [])


@pytest.mark.slow
def test_offline_training_records_its_evaluation(run, log, tmp_path):
    train(tiny("new", Walk), tmp_path / "teacher", 1)
    config = evaluating(tiny("new", Walk, log, config=BCConfig().training(train_batch_size_per_learner=8)), episodes=1)
    config.reporting(min_sample_timesteps_per_iteration=0)
    train(rlrecord.replay(config, tmp_path / "teacher"), run)
    steps = assert_true_to_log(run, log)
    assert {(step["phase"], step["iteration"]) for step in steps} == {("eval", 1), ("eval", 2)}


@pytest.mark.parametrize(
    ("stack", "source", "callbacks"),
    [
        ("new", "env_runner", {"on_sample_end": lambda **_: None}),
        ("new", "env_runner", {"on_algorithm_init": lambda **_: None}),
        ("new", "learner", {"on_algorithm_init": lambda **_: None}),
        ("old", "env_runner", {"callbacks_class": RLlibCallback}),
    ],
)
def test_callbacks_replaced_after_record_are_reported(stack, source, callbacks, run):
    config = rlrecord.record(tiny(stack, Walk), run, source=source).callbacks(**callbacks)
    with pytest.raises(rlrecord.ConfigError, match="Call that last"):
        config.build_algo()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"path": None}, "no path, and config.output is not set"),
        ({"path": 3}, "Expected a path or a URL"),
        ({"source": "runner"}, "expected 'env_runner' or 'learner'"),
        ({"phases": ["test"]}, "expected 'train', 'eval' or both"),
        ({"phases": []}, "at least one"),
        ({"columns": [1]}, "expected a name"),
        ({"one_in": 0}, "from 1 up"),
        ({"one_in": 0.5}, "from 1 up"),
        ({"max_age": 1}, "no option 'max_age'.*max_age_s"),
        ({"max_file_bytes": -1}, "above 0"),
    ],
)
def test_bad_arguments_leave_the_config_alone(arguments, message, run):
    config = PPOConfig()
    with pytest.raises(rlrecord.ConfigError, match=message):
        rlrecord.record(config, **{"path": run, **arguments})
    assert config.callbacks_on_sample_end is None


def test_bad_configs_and_paths(run):
    with pytest.raises(rlrecord.ConfigError, match="found dict"):
        rlrecord.record({}, run)
    with pytest.raises(rlrecord.ConfigError, match="frozen"):
        rlrecord.record(PPOConfig().copy(copy_frozen=True), run)
    with pytest.raises(rlrecord.ConfigError, match="is a function, which names no path"):
        rlrecord.record(PPOConfig().offline_data(output=lambda ioctx: None))
    with pytest.warns(rlrecord.RLRecordWarning, match="elsewhere.* is replaced"):
        rlrecord.record(PPOConfig().offline_data(output="elsewhere"), run)
    (run / "file").touch()
    with pytest.raises(rlrecord.WriteError, match="Choose a folder"):
        rlrecord.record(PPOConfig(), run / "file")
