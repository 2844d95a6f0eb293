"""`prefill`, against what the same algorithm's own sampling put into its buffer."""

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.algorithms.dqn import DQNConfig
from ray.rllib.algorithms.sac import SACConfig
from ray.rllib.connectors.connector_v2 import ConnectorV2
from ray.rllib.connectors.env_to_module import FlattenObservations, MeanStdFilter, PrevActionsPrevRewards
from ray.rllib.connectors.env_to_module.frame_stacking import FrameStackingEnvToModule
from ray.rllib.connectors.learner.frame_stacking import FrameStackingLearner
from ray.rllib.utils.replay_buffers import MultiAgentPrioritizedReplayBuffer
from ray.tune import register_env

import rlrecord
from rlrecord.spaces.documents import space_to_json
from tests.support.algorithms import built
from tests.support.logging_envs import ComeAndGo, Turns, Walk, key_of, read_log
from tests.support.recordings import tiny

pytestmark = pytest.mark.usefixtures("ray_cluster")
both_stacks = pytest.mark.parametrize("stack", ["old", "new"])
slow = pytest.mark.slow


class _Searchable(type(MultiAgentPrioritizedReplayBuffer)):
    def __contains__(cls, text):
        return False


class OldBuffer(MultiAgentPrioritizedReplayBuffer, metaclass=_Searchable):
    """Some versions of Ray search the old stack's buffer class for a word, and so build no DQN with their own."""


def off_policy(stack, env=Walk, log=None, *, buffer=None, capacity=500, starts=10_000, n_step=1, steps=20, **options):
    """DQN, or SAC for continuous actions. With several agents, the first has a policy and the others share one."""
    config = SACConfig() if options.get("continuous") else DQNConfig()
    if stack == "old" and options.get("continuous"):
        config.training(q_model_config={"fcnet_hiddens": [4]}, policy_model_config={"fcnet_hiddens": [4]})
    default = OldBuffer if stack == "old" else f"{'' if env is Walk else 'MultiAgent'}PrioritizedEpisodeReplayBuffer"
    config.training(replay_buffer_config={"type": buffer or default, "capacity": capacity, "alpha": 0.6, "beta": 0.4})
    config.training(num_steps_sampled_before_learning_starts=starts, n_step=n_step, gamma=0.5)
    config.training(**{"train_batch_size" if stack == "old" else "train_batch_size_per_learner": 8})
    if env is not Walk:
        first = env().possible_agents[0]
        config.multi_agent(
            policies={"one", "rest"}, policy_mapping_fn=lambda a, *_, **__: "one" if a == first else "rest"
        )
    return tiny(stack, env, log, config=config, steps=steps, **options).env_runners(batch_mode="complete_episodes")


def transitions(algorithm):
    """What a buffer holds, oldest first: a dict for each step."""
    buffer, steps = algorithm.local_replay_buffer, []
    if not algorithm.config.enable_env_runner_and_connector_v2:
        for policy, of_policy in buffer.replay_buffers.items():
            for row in of_policy._storage:
                row = row.copy().decompress_if_needed()
                keys = row.keys() & {
                    "obs",
                    "new_obs",
                    "actions",
                    "rewards",
                    "terminateds",
                    "truncateds",
                    "t",
                    "weights",
                }
                steps.append({"policy": policy} | {key: np.asarray(row[key][0]) for key in sorted(keys)})
        return steps
    for joint in buffer.episodes:
        for episode in getattr(joint, "agent_episodes", {None: joint}).values():
            for t in range(len(episode)):
                obs, new_obs = episode.get_observations(t), episode.get_observations(t + 1)
                step = {"obs": obs, "new_obs": new_obs, "actions": episode.get_actions(t)}
                step |= {"rewards": episode.get_rewards(t), "policy": episode.module_id, "agent": episode.agent_id}
                is_last = t == len(episode) - 1
                ends = {"terminateds": episode.is_terminated, "truncateds": episode.is_truncated}
                steps.append(step | {key: bool(flag and is_last) for key, flag in ends.items()})
    return steps


def assert_same_steps(found, expected):
    assert len(found) == len(expected) > 0
    in_order = (sorted(steps, key=lambda step: np.round(step["obs"], 6).tolist()) for steps in (found, expected))
    for mine, theirs in zip(*in_order, strict=True):
        assert mine.keys() == theirs.keys()
        for key in mine:
            if key in ("policy", "agent"):
                assert mine[key] == theirs[key]
            else:
                np.testing.assert_allclose(mine[key], theirs[key], atol=1e-6, err_msg=key)
        assert mine["obs"].dtype == theirs["obs"].dtype


def sampled(config, path):
    """Record an iteration, and return what it left in the buffer."""
    with built(rlrecord.record(config, path)) as algorithm:
        algorithm.train()
        return transitions(algorithm)


def has_learnt(result):
    return bool(result.get("learners") or result.get("info", {}).get("learner"))


def walks(path, *lengths, without=(), policy_id="default_policy", **changes):
    """Episodes that end by termination. An observation is its episode's number, its `t`, and 0."""
    with rlrecord.Writer(path) as writer:
        for episode, length in enumerate(lengths):
            t = np.arange(length)
            obs = np.float32([[episode, step, 0] for step in range(length + 1)])
            columns = {"eps_id": np.full(length, episode), "t": t, "obs": obs[:-1], "new_obs": obs[1:]}
            columns |= {"actions": t % 3, "rewards": t + 1.0, "terminateds": t == length - 1} | changes
            writer.write({key: rows for key, rows in columns.items() if key not in without}, policy_id=policy_id)
    return rlrecord.open(path)


def moves(algorithm):
    """For each step of `walks` in a buffer: its episode, its `t`, the `t` that it leads to, and whether it ends."""
    return [(*map(int, (*s["obs"][:2], s["new_obs"][1])), bool(s["terminateds"])) for s in transitions(algorithm)]


def connectors(*factories):
    return lambda config: config.env_runners(env_to_module_connector=lambda *_: [make() for make in factories])


def unchanged(config):
    return config


@pytest.mark.parametrize(
    ("stack", "options", "change"),
    [
        ("new", {}, unchanged),
        pytest.param("new", {"continuous": True, "n_step": 3, "buffer": "EpisodeReplayBuffer"}, unchanged, marks=slow),
        pytest.param("new", {"nested": "dict"}, connectors(FlattenObservations), marks=slow),
        pytest.param(
            "new", {}, connectors(lambda: PrevActionsPrevRewards(n_prev_rewards=2), FlattenObservations), marks=slow
        ),
        ("new", {"env": Turns}, unchanged),
        pytest.param("new", {"env": ComeAndGo, "buffer": "MultiAgentEpisodeReplayBuffer"}, unchanged, marks=slow),
        ("old", {"nested": "dict", "n_step": 3}, unchanged),
        pytest.param(
            "old", {"continuous": True}, lambda config: config.env_runners(compress_observations=True), marks=slow
        ),
        pytest.param(
            "old",
            {"continuous": True},
            lambda config: config.environment(normalize_actions=False, clip_rewards=2.0),
            marks=slow,
        ),
        pytest.param("old", {"env": ComeAndGo}, unchanged, marks=slow),
    ],
)
def test_the_buffer_gets_what_sampling_gave_it_and_learning_starts_at_once(stack, options, change, tmp_path):
    if stack == "old" and "n_step" in options:  # Its own recording would have sums already.
        expected = n_step_of(sampled(off_policy(stack, **options | {"n_step": 1}), tmp_path), 3, 0.5)
    else:
        expected = sampled(change(off_policy(stack, **options)), tmp_path)
    with built(change(off_policy(stack, starts=20, steps=1, **options))) as algorithm:
        loaded = rlrecord.prefill(algorithm, tmp_path)
        assert_same_steps(transitions(algorithm), expected)
        assert (loaded.steps, loaded.left_out, loaded.learning_starts) == (len(expected), 0, 0)
        assert loaded.steps == sum(loaded.by_policy.values())
        result = algorithm.train()
        assert has_learnt(result) and result["num_env_steps_sampled_lifetime"] < 20


def n_step_of(steps, n, gamma):
    """The transitions over up to `n` steps of single steps that are in order."""
    folded = []
    for start, step in enumerate(steps):
        ahead = [later for k, later in enumerate(steps[start : start + n]) if later["t"] == step["t"] + k]
        reward = sum(gamma**k * later["rewards"] for k, later in enumerate(ahead))
        folded.append(step | {key: ahead[-1][key] for key in ("new_obs", "terminateds", "truncateds")})
        folded[-1]["rewards"] = reward
    return folded


@pytest.mark.parametrize(("recorded", "stack"), [("old", "new"), ("new", "old")])
@pytest.mark.parametrize("normalize", [True, pytest.param(False, marks=slow)])
def test_another_algorithms_actions_become_those_that_the_env_got(recorded, stack, normalize, tmp_path):
    teacher = tiny(recorded, Walk, tmp_path / "log", continuous=True)
    with built(rlrecord.record(teacher, tmp_path / "run")) as algorithm:
        algorithm.train()
    logged = read_log(tmp_path / "log")
    assert np.abs(rlrecord.open(tmp_path / "run").to_numpy("actions")["actions"]).max() > 1
    with built(off_policy(stack, continuous=True).environment(normalize_actions=normalize)) as algorithm:
        assert rlrecord.prefill(algorithm, tmp_path / "run").steps == 20
        for step in transitions(algorithm):
            truth = logged[key_of(step["obs"])]
            actions = np.array(truth["actions"])
            np.testing.assert_allclose(step["actions"], actions / 5 - 1 if normalize else actions, atol=1e-5)
            for key in ("new_obs", "rewards", "terminateds", "truncateds"):
                np.testing.assert_array_equal(step[key], truth[key])


@both_stacks
@slow
def test_files_with_actions_in_different_units(stack, tmp_path):
    steps = walks(tmp_path / "steps", 1).to_numpy(["obs", "new_obs", "rewards", "terminateds"])
    space = space_to_json(Walk({"continuous": True}).action_space)
    for is_normalized, action in [(True, [0.5, -1]), (False, [7.5, 0])]:
        with rlrecord.Writer(tmp_path / "run") as writer:
            policy = {"action_space": space, "transforms": {"normalized_actions": is_normalized}}
            writer.describe(policies={"default_policy": policy})
            writer.write(steps | {"actions": np.float32([action])})
    with built(off_policy(stack, continuous=True)) as algorithm:
        rlrecord.prefill(algorithm, tmp_path / "run")
        assert [step["actions"].tolist() for step in transitions(algorithm)] == [[0.5, -1]] * 2


@slow
def test_frames_stay_single_for_the_learner_to_stack(tmp_path):
    def images(config):
        space = spaces.Box(-np.inf, np.inf, (3, 1, 1))
        return gymnasium.wrappers.TransformObservation(Walk(), lambda obs: obs.reshape(3, 1, 1), space)

    def stacking(**options):
        register_env("images", images)
        options["model"] = {"conv_filters": [[2, [1, 1], 1]]}
        config = connectors(lambda: FrameStackingEnvToModule(num_frames=2))(off_policy("new", **options))
        return config.environment("images").training(learner_connector=lambda *_: FrameStackingLearner(num_frames=2))

    expected = sampled(stacking(), tmp_path)
    with built(stacking(starts=20, steps=1)) as algorithm:
        rlrecord.prefill(algorithm, tmp_path)
        assert_same_steps(transitions(algorithm), expected)
        assert algorithm.local_replay_buffer.episodes[0].observation_space.shape == (3, 1, 1)


@both_stacks
def test_nothing_reaches_across_a_gap(stack, tmp_path):
    data = walks(tmp_path, 6).filter(where={"t": [0, 1, 2, 4, 5]})
    with built(off_policy(stack, n_step=2)) as algorithm:
        rlrecord.prefill(algorithm, data)
        drawn = algorithm.local_replay_buffer.sample(200, **({"n_step": 2, "gamma": 0.5} if stack == "new" else {}))
    if stack == "new":
        rows = [(*one.get_observations(), one.get_rewards(0), one.is_terminated) for one in drawn]
    else:
        rows = zip(*(drawn["default_policy"][key] for key in ("obs", "new_obs", "rewards", "terminateds")), strict=True)
    found = {(obs[1], new_obs[1], reward, bool(ends)) for obs, new_obs, reward, ends in rows}
    at_the_ends = {(2, 3, 3, False), (5, 6, 6, True)} if stack == "old" else set()
    assert found == {(0, 2, 2, False), (1, 3, 3.5, False), (4, 6, 8, True)} | at_the_ends


@both_stacks
@slow
def test_transitions_in_no_order_keep_their_own_next_observations(stack, tmp_path):
    obs = np.float32([[0, 5, 0], [0, 1, 0], [0, 2, 0]])
    data = walks(tmp_path, 3, without=("eps_id", "t"), obs=obs, new_obs=obs + np.float32([0, 1, 0]))
    with built(off_policy(stack)) as algorithm:
        with pytest.warns(rlrecord.RLRecordWarning, match="do not follow each other"):
            rlrecord.prefill(algorithm, data)
        assert moves(algorithm) == [(0, 5, 6, False), (0, 1, 2, False), (0, 2, 3, True)]


@both_stacks
def test_without_new_obs_an_unfinished_episode_loses_its_last_step(stack, tmp_path):
    data = walks(tmp_path, 2, 4, without=["new_obs"]).filter(where={"t": [0, 1, 2]})
    with built(off_policy(stack)) as algorithm:
        with pytest.warns(rlrecord.RLRecordWarning, match="1 steps are not loaded"):
            assert rlrecord.prefill(algorithm, data).left_out == 1
        assert moves(algorithm) == [(0, 0, 1, False), (0, 1, 1, True), (1, 0, 1, False), (1, 1, 2, False)]


@both_stacks
def test_beyond_the_capacity_the_newest_steps_stay(stack, tmp_path):
    data = walks(tmp_path, 9, 5, 2, 4)
    with built(off_policy(stack, capacity=8, starts=10)) as algorithm:
        with pytest.warns(rlrecord.RLRecordWarning, match="only the 8 steps that were written last .* the 12 others"):
            assert rlrecord.prefill(algorithm, data) == rlrecord.Prefill(8, {"default_policy": 8}, 12, 2)
        assert [move[:2] for move in moves(algorithm)] == [(1, 3), (1, 4), (2, 0), (2, 1), *((3, t) for t in range(4))]
        with pytest.warns(rlrecord.RLRecordWarning, match="the oldest that it had already make room"):
            rlrecord.prefill(algorithm, data.filter(eps_id=2))
        assert has_learnt(algorithm.train())


@slow
def test_only_what_fits_is_read(tmp_path, monkeypatch):
    data = walks(tmp_path, *[10] * 50)
    monkeypatch.setattr("rlrecord.replaying.scenes._GROUP_ROWS", 30)
    read, rows = rlrecord.replaying.scenes.StretchReader.read, []
    monkeypatch.setattr(
        "rlrecord.replaying.scenes.StretchReader.read",
        lambda self, n, *a: rows.append(len(n) * 10) or read(self, n, *a),
    )
    with built(off_policy("new", capacity=40)) as algorithm, pytest.warns(rlrecord.RLRecordWarning):
        rlrecord.prefill(algorithm, data)
    assert 40 < sum(rows) < 100


@pytest.mark.parametrize("without", [(), ("new_obs",)])
def test_a_terminal_step_in_the_middle_of_an_episode_stays_terminal(tmp_path, without):
    data = walks(tmp_path, 4, without=without, terminateds=np.array([False, True, False, True]))
    with built(off_policy("new")) as algorithm:
        rlrecord.prefill(algorithm, data)
        assert [(t, ends) for _, t, _, ends in sorted(moves(algorithm))] == [
            (0, False),
            (1, True),
            (2, False),
            (3, True),
        ]


def test_the_same_episodes_twice_are_not_joined(tmp_path):
    data = walks(tmp_path, 3, 4).filter(where={"t": [0, 1]})
    with built(off_policy("new", starts=10)) as algorithm:
        assert [rlrecord.prefill(algorithm, data).learning_starts for _ in range(3)] == [6, 2, 0]
        assert list(map(len, algorithm.local_replay_buffer.episodes)) == [2] * 6


@slow
def test_several_agents_take_the_room_and_count_as_env_steps(tmp_path):
    sampled(off_policy("new", ComeAndGo, steps=18), tmp_path)
    with built(off_policy("new", ComeAndGo, capacity=18, starts=100)) as algorithm:
        assert rlrecord.prefill(algorithm, tmp_path) == rlrecord.Prefill(34, {"one": 18, "rest": 16}, 0, 82)
        assert list(map(len, algorithm.local_replay_buffer.episodes)) == [9, 9]
    config = off_policy("new", ComeAndGo, starts=100).multi_agent(count_steps_by="agent_steps")
    with built(config) as algorithm:
        with pytest.warns(rlrecord.RLRecordWarning, match="no steps for the policy 'rest', so .* stays 100"):
            rlrecord.prefill(algorithm, rlrecord.open(tmp_path).filter(policy_id="one"))
        assert rlrecord.prefill(algorithm, tmp_path).learning_starts == 66


class SeesOthers(ConnectorV2):
    """Puts the number of the agents that observe in place of each one's index."""

    def __call__(self, *, batch, episodes, **kwargs):
        for joint in episodes:
            present = list(self.single_agent_episode_iterator([joint]))
            for episode in present:
                obs = episode.get_observations(-1)
                episode.set_observations(at_indices=-1, new_data=np.float32([*obs[:2], obs[2] % 1 + len(present)]))
        return batch


@slow
def test_a_connector_that_looks_at_other_agents(tmp_path):
    expected = sampled(connectors(SeesOthers)(off_policy("new", ComeAndGo)), tmp_path)
    assert {int(step["obs"][2]) for step in expected} == {2}
    with built(connectors(SeesOthers)(off_policy("new", ComeAndGo))) as algorithm:
        rlrecord.prefill(algorithm, tmp_path)
        assert_same_steps(transitions(algorithm), expected)


@slow
def test_steps_whose_past_a_connector_lacks_are_left_out(tmp_path):
    data = walks(tmp_path, 6).filter(where={"t": [2, 3, 4, 5]})
    config = connectors(lambda: PrevActionsPrevRewards(n_prev_rewards=2), FlattenObservations)(off_policy("new"))
    with built(config) as algorithm:
        with pytest.warns(rlrecord.RLRecordWarning, match="2 (of the 4 )?steps"):
            assert rlrecord.prefill(algorithm, data).left_out == 2
        assert [step["obs"][[1, -2, -1]].tolist() for step in transitions(algorithm)] == [[4, 3, 4], [5, 4, 5]]


@slow
def test_more_steps_of_one_policy_than_rllib_has_priorities_for(tmp_path):
    def shared(**options):
        return off_policy("new", Turns, **options).multi_agent(policy_mapping_fn=lambda *_, **__: "rest")

    steps = walks(tmp_path / "steps", 8).to_numpy(
        ["eps_id", "t", "obs", "new_obs", "actions", "rewards", "terminateds"]
    )
    with rlrecord.Writer(tmp_path / "run") as writer:
        for agent in "xyz":
            writer.write(steps, policy_id="rest", agent_id=agent)
    with built(shared(capacity=8)) as algorithm:
        with pytest.raises(rlrecord.ConfigError, match=r"at most 16 steps of the policy 'rest'.* found 24"):
            rlrecord.prefill(algorithm, tmp_path / "run")
        assert not transitions(algorithm)


@slow
def test_a_callback_prefills_at_each_build_and_restore(tmp_path):
    data = walks(tmp_path / "run", 5, 5)
    config = off_policy("new", starts=10, steps=1)
    with built(config.callbacks(on_algorithm_init=lambda algorithm, **_: rlrecord.prefill(algorithm, data))) as dqn:
        assert has_learnt(dqn.train())
        checkpoint = dqn.save_to_path(tmp_path / "checkpoint")
    restored = Algorithm.from_checkpoint(checkpoint)
    try:
        assert len(transitions(restored)) == 10 and has_learnt(restored.train())
    finally:
        restored.stop()


@slow
def test_a_restore_does_not_count_the_same_steps_twice(tmp_path):
    data = walks(tmp_path / "run", 5, 5)
    config = off_policy("new", starts=100)
    with built(config.callbacks(on_algorithm_init=lambda algorithm, **_: rlrecord.prefill(algorithm, data))) as dqn:
        checkpoint = dqn.save_to_path(tmp_path / "checkpoint")
    restored = Algorithm.from_checkpoint(checkpoint)
    restored.stop()
    assert restored.config.num_steps_sampled_before_learning_starts == 90


def test_policies_are_renamed_and_pooled(tmp_path):
    walks(tmp_path, 2, policy_id="main")
    data = walks(tmp_path, 3, policy_id="main_v1")
    with built(off_policy("new")) as algorithm:
        with pytest.raises(rlrecord.ConfigError, match="has only 'main', 'main_v1'"):
            rlrecord.prefill(algorithm, data)
        assert rlrecord.prefill(algorithm, data.filter(policy_id="main")).by_policy == {"default_policy": 2}
        assert rlrecord.prefill(algorithm, data, policies={"default_policy": ["main", "main_v1"]}).steps == 5


def filtering(stack, **options):
    config = off_policy(stack, **options)
    return (
        config.env_runners(observation_filter="MeanStdFilter") if stack == "old" else connectors(MeanStdFilter)(config)
    )


def filter_means(algorithm):
    def mean(runner):
        if hasattr(runner, "policy_map"):
            return runner.filters["default_policy"].running_stats.mean
        return runner._env_to_module.connectors[0]._filters[None].running_stats.mean

    return algorithm.env_runner_group.foreach_env_runner(mean)


@both_stacks
@pytest.mark.parametrize("runners", [0, pytest.param(1, marks=slow)])
def test_a_new_filter_takes_the_datasets_statistics_and_keeps_learning(stack, runners, tmp_path):
    t = np.arange(200)
    obs = np.float32(np.stack([t, 1000 + 2 * t, -t], axis=1))
    data = walks(tmp_path, 199, obs=obs[:-1], new_obs=obs[1:])
    with built(filtering(stack, runners=runners)) as algorithm:
        rlrecord.prefill(algorithm, data)
        loaded = np.stack([step["obs"] for step in transitions(algorithm)])
        np.testing.assert_allclose(loaded, ((obs - obs.mean(0)) / obs.std(0))[:-1], atol=0.02)
        np.testing.assert_allclose(filter_means(algorithm), [obs.mean(0)] * (runners + 1), atol=1.1)
        algorithm.train()
        assert all(900 < mean[1] < 1190 for mean in filter_means(algorithm))
        before = filter_means(algorithm)[-1].copy()
        rlrecord.prefill(algorithm, data)
        np.testing.assert_array_equal(filter_means(algorithm)[-1], before)


@both_stacks
@slow
def test_an_algorithm_that_records_stores_only_its_own_steps(stack, tmp_path):
    data = walks(tmp_path / "old", 5, 5)
    config = rlrecord.record(off_policy(stack, starts=10, steps=1), tmp_path / "new")
    with built(config) as algorithm:
        rlrecord.prefill(algorithm, data)
        result = algorithm.train()
        assert has_learnt(result)
    assert len(rlrecord.open(tmp_path / "new")) == result["num_env_steps_sampled_lifetime"]
    assert config.num_steps_sampled_before_learning_starts == 10


def described(path, **transforms):
    with rlrecord.Writer(path) as writer:
        writer.describe(policies={"default_policy": {"transforms": transforms}})
        writer.write(
            walks(path.with_suffix(".source"), 3).to_numpy(["obs", "new_obs", "actions", "rewards", "terminateds"])
        )
    return path


@both_stacks
def test_data_that_does_not_fit_changes_nothing(stack, tmp_path):
    good = walks(tmp_path / "good", 3)
    misfits = {
        "the column 'rewards'": walks(tmp_path / "a", 3, without=["rewards"]),
        "to fit the config's space": walks(tmp_path / "b", 3, obs=np.ones((3, 2)), new_obs=np.ones((3, 2))),
        "has the action 7": walks(tmp_path / "c", 3, actions=[0, 1, 7]),
        "n_step=3": described(tmp_path / "d", n_step=3),
        "what 'MeanStdFilter' made": described(tmp_path / "e", observation_filter="MeanStdFilter"),
        "clip_rewards=True": described(tmp_path / "f", clipped_rewards=True),
        "found none": good.filter(where={"t": 9}),
        "Record with the column 'new_obs'": walks(tmp_path / "g", 3, without=["new_obs"]).filter(where={"t": 0}),
        "found a Mix": rlrecord.mix([good, good], weights=[1, 1]),
    }
    with built(off_policy(stack)) as algorithm:
        for message, data in misfits.items():
            with pytest.raises(rlrecord.ConfigError, match=message):
                rlrecord.prefill(algorithm, data)
        assert not transitions(algorithm)
        assert algorithm.config.num_steps_sampled_before_learning_starts == 10_000


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (lambda: tiny("new", Walk), "this PPO does not"),
        (lambda: off_policy("new", model={"use_lstm": True}, buffer="EpisodeReplayBuffer"), "recurrent state"),
        (lambda: off_policy("new", Turns, buffer="EpisodeReplayBuffer"), "a replay buffer for several agents"),
        (lambda: off_policy("old").training(replay_buffer_config={"storage_unit": "episodes"}), "single steps"),
    ],
)
@slow
def test_algorithms_that_cannot_be_prefilled(config, message, tmp_path):
    data = walks(tmp_path, 3, policy_id="one")
    with built(config()) as algorithm, pytest.raises(rlrecord.ConfigError, match=message):
        rlrecord.prefill(algorithm, data)
    with pytest.raises(rlrecord.ConfigError, match="Expected a built algorithm"):
        rlrecord.prefill(config(), data)
