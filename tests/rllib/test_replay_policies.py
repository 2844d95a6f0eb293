"""`replay(policies=...)` renames and pools the recorded policies, on both API stacks."""

import numpy as np
import pytest
from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.algorithms.marwil import MARWILConfig
from ray.rllib.connectors.env_to_module import MeanStdFilter

import rlrecord
from tests.release.test_checkpoints import CHECKPOINTED, names_in
from tests.rllib.test_replay_seats import MAIN_FIRST, Duel, write_games
from tests.support.algorithms import built
from tests.support.scripted import quick_connectors  # noqa: F401
from tests.support.stacks import Roomy, both_stacks, offline, train_batch
from tests.support.teacher import Lesson, WideLesson, play, teach, write

pytestmark = pytest.mark.usefixtures("ray_cluster")

VERSIONS = ["main", "main_v1", "main_v2"]


def by_name(agent, *_, **__):
    return agent


@pytest.fixture(scope="module")
def league(tmp_path_factory):
    """Each policy has two episodes with the same two ids, and won the first. `obs[0]` tells which episode it is."""
    path = tmp_path_factory.mktemp("league")
    for number, policy in enumerate([*VERSIONS, "random"]):
        steps = play(Lesson, 2)
        steps["obs"][:, 0] = steps["new_obs"][:, 0] = 10 * number + steps["eps_id"]
        steps["rewards"] = np.where(steps["eps_id"] == 0, 1 + number, 0).astype(np.float32)
        write(path, steps, Roomy, policy_id=policy, agent_id="x")
    return path


def winners(path):
    return rlrecord.open(path).filter(eps_id=0)


def episodes_in(batch):
    return dict(zip(*(values.tolist() for values in np.unique(batch["obs"][:, 0], return_counts=True)), strict=True))


@pytest.mark.parametrize(
    ("stack", "names_it", "env"),
    [("new", True, None), ("new", False, Lesson), ("old", True, None), ("old", False, None)],
)
def test_default_policy_data_trains_a_named_policy(stack, names_it, env, tmp_path):
    config = offline(stack, batch=20).environment(env)
    if names_it:
        config.multi_agent(policies={"main"}, policy_mapping_fn=lambda *_, **__: "main")
    steps = play(Lesson, 2)
    rlrecord.replay(config, write(tmp_path, steps, Lesson), policies={"main": "default_policy"})
    with built(config) as algorithm:
        assert sorted(train_batch(algorithm, "main")["obs"].tolist()) == sorted(steps["obs"].tolist())
        result = algorithm.train()
    assert "main" in (result["learners"] if stack == "new" else result["info"]["learner"])


@both_stacks
@pytest.mark.parametrize("student", ["student", "default_policy"])
def test_the_winners_of_three_policies_train_one_also_after_a_restore(stack, student, league, tmp_path):
    source = rlrecord.input_from(winners(league), policies={student: VERSIONS})
    with built(offline(stack, batch=30).offline_data(input_=source)) as algorithm:
        assert list(algorithm.config.policies) == [student]
        algorithm.train()
        algorithm.save(str(tmp_path))
    assert {module for module, _ in names_in(tmp_path)} == {CHECKPOINTED}
    restored = Algorithm.from_checkpoint(str(tmp_path))
    assert episodes_in(train_batch(restored, student)) == {0: 10, 10: 10, 20: 10}
    restored.stop()


@both_stacks
def test_pooled_trajectories_with_one_id_keep_their_own_returns(stack, league):
    config = offline(stack, MARWILConfig, batch=30, gamma=1.0)
    with built(rlrecord.replay(config, winners(league), policies={"default_policy": VERSIONS})) as algorithm:
        batch = train_batch(algorithm)
    returns = batch["value_targets" if stack == "new" else "advantages"]
    for number in range(3):
        assert sorted(returns[batch["obs"][:, 0] == 10 * number]) == [(1 + number) * n for n in range(1, 11)]


@both_stacks
def test_a_policy_that_is_not_a_key_keeps_its_own_steps(stack, league):
    config = offline(stack).multi_agent(policies={"main", "random"}, policy_mapping_fn=by_name)
    with built(rlrecord.replay(config, league, policies={"main": VERSIONS[1:]})) as algorithm:
        assert episodes_in(train_batch(algorithm, "main")).keys() == {10, 11, 20, 21}
        assert episodes_in(train_batch(algorithm, "random")).keys() == {30, 31}


def test_connectors_take_their_statistics_from_the_pool(league):
    config = offline("new", batch=30).env_runners(env_to_module_connector=lambda *_: MeanStdFilter(multi_agent=True))
    with built(rlrecord.replay(config, winners(league), policies={"student": VERSIONS})) as algorithm:
        raw = np.repeat([0, 10, 20], 10)
        found = np.sort(train_batch(algorithm, "student")["obs"][:, 0])
    np.testing.assert_allclose(found, (raw - 10) / raw.std(ddof=1), atol=1e-4)


@pytest.mark.parametrize(
    ("policies", "seated"),
    [({"student": ["main", "rival"]}, ["student"] * 2), ({"b": "rival", "a": "main"}, ["a", "b"])],
)
def test_evaluation_seats_the_new_names(tmp_path, policies, seated):
    write_games(tmp_path, [MAIN_FIRST] * 2)
    config = offline("new", batch=2).environment(Duel).evaluation(evaluation_interval=1)
    with built(rlrecord.replay(config, tmp_path, policies=policies)) as algorithm:
        (game,) = algorithm.eval_env_runner.sample(num_episodes=1)
    assert [game.agent_episodes[agent].module_id for agent in "xo"] == seated


@both_stacks
@pytest.mark.parametrize(
    ("policies", "words"),
    [
        (VERSIONS, "expected a dict such as"),
        ({}, "expected a dict such as"),
        ({"student": []}, "expected names of policies"),
        ({"student": None}, "expected names of policies"),
        ({"student": [["main"]]}, "expected names of policies"),
        ({"student": ["main", "main_v7"]}, "found 'main_v7' in policies, but .* has only 'main', 'main_v1'"),
        ({"main": "student"}, "Each key of policies is a policy of the config"),
    ],
)
def test_bad_names(stack, league, policies, words):
    with pytest.raises(rlrecord.ConfigError, match=words):
        rlrecord.replay(offline(stack), league, policies=policies)


@both_stacks
def test_pools_that_cannot_train(stack, league, tmp_path):
    def build(data, policies, config=None):
        rlrecord.replay(config or offline(stack), data, policies=policies).build_algo()

    with pytest.raises(rlrecord.ConfigError, match=r"which has 'main'; found 'student'"):
        build(league, {"student": VERSIONS}, offline(stack).multi_agent(policies={"main"}, policy_mapping_fn=by_name))
    with pytest.raises(rlrecord.ConfigError, match="steps of 'main' for the policy 'default_policy', found none"):
        build(rlrecord.open(league).filter(policy_id="random"), {"default_policy": "main"})
    teach(teach(tmp_path, Lesson, 1, policy_id="narrow"), WideLesson, 1, policy_id="wide")
    with pytest.raises(rlrecord.ConfigError, match=r"one observation space.*'narrow' has .*\(2,\).*'wide' has"):
        build(tmp_path, {"student": ["narrow", "wide"]})
    for policy in "ab":
        teach(tmp_path, Lesson, 1, policy_id=policy, transforms={"observation_filter": "MeanStdFilter"})
    with pytest.raises(rlrecord.ConfigError, match=r"the pool 'a', 'b' of .* other statistics for each policy"):
        build(tmp_path, {"student": ["a", "b"]})


@both_stacks
def test_errors_about_mismatched_policies_name_the_remedy(stack, league, tmp_path):
    with pytest.raises(rlrecord.ConfigError, match=r"policies=\{'default_policy': \['main', 'main_v1'"):
        rlrecord.replay(offline(stack).environment(Lesson), league).build_algo()
    config = offline(stack).multi_agent(policies={"main"}, policy_mapping_fn=by_name)
    with pytest.raises(rlrecord.ConfigError, match=r"policies=\{'main': 'default_policy'\}"):
        rlrecord.replay(config, teach(tmp_path, Lesson, 1)).build_algo()


@pytest.mark.parametrize(
    ("stack", "env", "key", "wanted"),
    [
        ("new", Lesson, "main", "default_policy"),
        ("old", Lesson, "main", "default_policy"),
        ("new", Duel, "default_policy", "student"),
    ],
)
def test_a_key_that_rllib_cannot_run_in_the_env(league, stack, env, key, wanted):
    config = offline(stack).environment(env).evaluation(evaluation_interval=1)
    with pytest.raises(rlrecord.ConfigError, match=rf"Expected a key such as policies=\{{'{wanted}'"):
        rlrecord.replay(config, league, policies={key: VERSIONS})


def test_a_reader_without_a_worker_pools_too(league):
    batch = rlrecord.ParquetReader(winners(league), policies={"default_policy": VERSIONS}, unit="trajectory")
    assert {batch.next()["obs"][0, 0] for _ in range(3)} == {0, 10, 20}
