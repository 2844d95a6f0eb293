"""`render_one_in` on both API stacks, judged by the frames that the envs logged."""

import duckdb
import gymnasium as gym
import numpy as np
import pandas as pd
import polars as pl
import pyarrow.parquet as pq
import pytest
from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.algorithms.bc import BCConfig
from ray.rllib.algorithms.dqn import DQNConfig
from ray.rllib.algorithms.dqn.dqn_torch_policy import DQNTorchPolicy
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.env.multi_agent_env import make_multi_agent
from ray.rllib.evaluation.rollout_worker import RolloutWorker

import rlrecord
from rlrecord.errors import ConfigError
from rlrecord.rllib.recording import rendering
from tests.support.algorithms import built
from tests.support.footers import validate_footers
from tests.support.logging_envs import key_of
from tests.support.painting import (
    PaintedComeAndGo,
    PaintedCrowd,
    PaintedTurns,
    PaintedWalk,
    assert_frames_are_logged,
    assert_true_to_frames,
)
from tests.support.reads import columns_read
from tests.support.recordings import assert_true_to_log, tiny
from tests.support.stacks import both_stacks, offline

pytestmark = pytest.mark.usefixtures("ray_cluster")


@pytest.fixture
def run(tmp_path):
    return tmp_path / "run"


@pytest.fixture
def log(tmp_path):
    return tmp_path / "log"


def trained(config, run, iterations=2, **options):
    with built(rlrecord.record(config, run, **options) if options else config) as algorithm:
        for _ in range(iterations):
            algorithm.train()
    return rlrecord.open(run)


def evaluating(config, **overrides):
    return config.evaluation(evaluation_interval=1, evaluation_duration=1, evaluation_config=overrides)


def two_policies(config):
    return config.multi_agent(
        policies={"first", "rest"}, policy_mapping_fn=lambda agent, *_, **__: "first" if agent in "ax" else "rest"
    )


def episodes_in(log):
    return {path.name.partition("-")[0] for path in log.glob("*.npy")}


@both_stacks
def test_one_in_so_many_of_the_stored_episodes_is_rendered_in_each_phase(stack, run, log):
    data = trained(evaluating(tiny(stack, PaintedWalk, log, envs=3)), run, 4, one_in=2, render_one_in=2)
    summary = assert_true_to_frames(data, log)
    assert_true_to_log(run, log, missing=10**6)
    for phase in ("train", "eval"):
        is_rendered = summary.rendered[summary.phase == phase]
        assert 0 < is_rendered.sum() < len(is_rendered) and abs(is_rendered.sum() - len(is_rendered) / 2) <= 1
    assert len(episodes_in(log)) <= summary.rendered.sum() + 2  # The old stack steps its envs ahead.
    schemas = [pq.read_schema(file).remove_metadata() for file in run.rglob("*.parquet")]
    assert len(schemas) > 1 and all(schema == schemas[0] for schema in schemas)
    frames = duckdb.sql(f"select count(_render) from '{run}/*/*.parquet'").fetchall()[0][0]
    assert frames == pd.read_parquet(run)["_render"].count() == pl.read_parquet(run)["_render"].count()
    assert frames == summary.length[summary.rendered].sum()
    validate_footers(run)


@both_stacks
@pytest.mark.parametrize(
    "env", [PaintedCrowd, *(pytest.param(env, marks=pytest.mark.slow) for env in (PaintedTurns, PaintedComeAndGo))]
)
def test_agents_share_each_frame(stack, env, run, log, tmp_path):
    config = two_policies(tiny(stack, env, log, envs=2, agents=["a", "b", "c"], truncate=env is PaintedComeAndGo))
    data = trained(config, run, 3, render_one_in=2, columns=["obs", "rewards", "new_infos"])
    summary = assert_true_to_frames(data, log)
    for policy in data.policies:
        assert_true_to_frames(data.filter(policy_id=policy), log)
        assert_true_to_frames(data.filter(policy_id=policy).save(tmp_path / policy), log)
    table = pd.concat(map(pd.read_parquet, run.iterdir()))
    stored = pd.concat([table["_render"], table["_last_render"]]).dropna()
    assert stored.is_unique
    ended = summary.groupby("eps_id")[["rendered", "complete"]].all().query("rendered and complete")
    episode = data.joint(ended.index[0])
    token = key_of(episode["obs"][episode.mask][0])[0]
    shown = np.maximum.accumulate(episode.steps * episode.mask.any(axis=1))
    end = summary.loc[summary.eps_id == episode.eps_id, "final_info.__common__.clock"].max()
    assert_frames_are_logged(episode.rendered_frames(), log, token, [*shown, end])


@pytest.mark.slow
@pytest.mark.parametrize(("stack", "env"), [("old", PaintedTurns), ("new", PaintedWalk)])
def test_a_sample_with_many_frames_is_several_batches_of_whole_sequences(stack, env, run, log, monkeypatch):
    monkeypatch.setattr(rendering, "ROW_GROUP_BYTES", 1500)
    config = tiny(stack, env, log, steps=40, model={"use_lstm": True, "lstm_cell_size": 2, "max_seq_len": 2})
    data = trained(two_policies(config) if env is PaintedTurns else config, run, 1, render_one_in=1)
    assert_true_to_frames(data, log)
    assert_true_to_log(run, log, missing=3)
    batches = list(data.batches())
    assert len(batches) > 3 and sum(batch.env_steps() for batch in batches) == 40
    assert max(pd.read_parquet(run).groupby(["policy_id", "batch_id"])["_render"].sum().map(len)) < 2500


@both_stacks
def test_an_env_in_another_mode_is_refused_while_building(stack, run):
    config = rlrecord.record(tiny(stack, PaintedWalk, render_mode="human"), run, render_one_in=1)
    with pytest.raises(ConfigError, match=r"PaintedWalk is 'human'.*render_mode='rgb_array'"):
        config.build_algo()
    assert not list(run.rglob("*.parquet"))


@both_stacks
def test_a_render_without_an_image_ends_the_first_iteration_and_loses_no_step(stack, run):
    config = rlrecord.record(tiny(stack, PaintedWalk, give=None), run, render_one_in=1)
    with built(config) as algorithm, pytest.raises(ConfigError, match="gave None; expected an image"):
        algorithm.train()
    assert len(rlrecord.open(run)) and not rlrecord.open(run).summary().rendered.any()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"render_one_in": 0}, "render_one_in is 0"),
        ({"render_one_in": True}, "render_one_in is True"),
        ({"render_one_in": 1, "render_size": (64, 64)}, "render_size is"),
        ({"render_size": 64}, "Add render_one_in"),
        ({"render_one_in": 1, "source": "learner"}, "no env to render"),
    ],
)
def test_wrong_options_are_refused(options, message, run):
    with pytest.raises(ConfigError, match=message):
        rlrecord.record(PPOConfig(), run, **options)


@pytest.mark.slow
@both_stacks
def test_only_the_envs_of_recorded_phases_need_to_render(stack, run, log):
    config = tiny(stack, PaintedWalk, log, render_mode=None)
    config = evaluating(config, env_config={"render_mode": "rgb_array"})
    config.offline_data(output=rlrecord.output_to(run, phases="eval", render_one_in=1))
    summary = assert_true_to_frames(trained(config, run), log)
    assert summary.rendered.all() and set(summary.phase) == {"eval"}


@pytest.mark.slow
@pytest.mark.parametrize(("stack", "runners"), [("new", 1), ("old", 0)])
def test_rendering_goes_on_after_a_restore(stack, runners, run, log, tmp_path):
    config = tiny(stack, PaintedWalk, log, envs=2, runners=runners)
    with built(rlrecord.record(config, run, render_one_in=3)) as algorithm:
        algorithm.train()
        algorithm.save(str(tmp_path / "checkpoint"))
    restored = Algorithm.from_checkpoint(str(tmp_path / "checkpoint"))
    restored.train()
    restored.stop()
    summary = assert_true_to_frames(rlrecord.open(run), log)
    assert set(summary.iteration[summary.rendered]) == {1, 2}


@pytest.mark.slow
def test_sub_envs_in_other_processes(run, log):
    config = tiny("new", PaintedWalk, log, envs=2).env_runners(gym_env_vectorize_mode="async")
    with built(rlrecord.record(config, run, render_one_in=1)) as algorithm:
        algorithm.train()
    assert assert_true_to_frames(rlrecord.open(run), log).rendered.all()


@pytest.mark.slow
def test_n_step_rows_have_the_frames_of_their_observations(run, log):
    config = DQNConfig().training(n_step=3, replay_buffer_config={"type": "MultiAgentReplayBuffer"})
    config = tiny("old", PaintedWalk, log, config=config).env_runners(rollout_fragment_length=20)
    config.validate()
    # Only the worker: the newest Ray cannot build a replay buffer of the old stack.
    rlrecord.record(config, run, render_one_in=1)
    worker = RolloutWorker(env_creator=PaintedWalk, config=config, default_policy_class=DQNTorchPolicy, num_workers=0)
    worker.sample()
    worker.stop()
    trajectories = list(rlrecord.open(run).filter(complete=True).episodes())
    assert trajectories
    for trajectory in trajectories:
        token = key_of(trajectory["obs"][0])[0]
        assert_frames_are_logged(trajectory.rendered_frames(), log, token, range(len(trajectory) + 1))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Few episodes carry the weight")
@both_stacks
def test_cartpole_scaled_down_is_replayed_without_its_frames(stack, run, monkeypatch):
    monkeypatch.setenv("SDL_AUDIODRIVER", "dummy")
    config = tiny(stack, "CartPole-v1")
    config.env_config = {"render_mode": "rgb_array"}
    data = trained(config, run, render_one_in=1, render_size=60)
    trajectory = data.filter(complete=True).episode(0)
    assert np.stack(trajectory.rendered_frames()).shape == (len(trajectory) + 1, 40, 60, 3)
    with columns_read(monkeypatch) as read:
        student = offline(stack, BCConfig).environment("CartPole-v1")
        with built(rlrecord.replay(student, run)) as algorithm:
            algorithm.train()
            rlrecord.evaluate(algorithm, data.filter(complete=True))
        if stack == "new":
            with built(tiny(stack, "CartPole-v1", config=DQNConfig())) as algorithm:
                rlrecord.prefill(algorithm, data)
            assert data.to_ray().columns() == data.columns
    assert "obs" in read and not [name for name in read if "render" in name]


@pytest.mark.slow
@both_stacks
def test_the_env_inside_rllibs_wrapper_is_rendered(stack, run, monkeypatch):
    monkeypatch.setenv("SDL_AUDIODRIVER", "dummy")
    env = make_multi_agent(lambda _: gym.make("CartPole-v1", render_mode="rgb_array"))
    config = tiny(stack, env, num_agents=2).multi_agent(policies={"p"}, policy_mapping_fn=lambda *_, **__: "p")
    data = trained(config, run, 1, render_one_in=1, render_size=30)
    assert data.episode(0).rendered_frames()[0].shape == (20, 30, 3)
