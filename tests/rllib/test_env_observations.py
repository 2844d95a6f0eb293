"""`env_obs` and `new_env_obs` on both API stacks, judged by the envs' own logs."""

import numpy as np
import pytest
import tree
from ray.rllib.connectors.env_to_module import FlattenObservations, MeanStdFilter

import rlrecord
from tests.support.algorithms import built
from tests.support.footers import footer_of, validate_footers
from tests.support.logging_envs import ComeAndGo, Crowd, Turns, Walk, key_of, read_log
from tests.support.recordings import tiny

pytestmark = pytest.mark.usefixtures("ray_cluster")
both_stacks = pytest.mark.parametrize("stack", ["old", "new"])


def with_connectors(config, make):
    return config.env_runners(env_to_module_connector=lambda *_, **__: make())


def filtered(config):
    if not config.enable_env_runner_and_connector_v2:
        return config.env_runners(observation_filter="MeanStdFilter")
    is_multi_agent = config.is_multi_agent
    return with_connectors(config, lambda: MeanStdFilter(multi_agent=is_multi_agent))


def shared(config):
    return config.multi_agent(policies={"shared"}, policy_mapping_fn=lambda *_, **__: "shared")


def recorded(config, path, samples=3, **options):
    """The dataset of a few samples of the local runner. Nothing is trained."""
    with built(rlrecord.record(config, path, **options)) as algorithm:
        for _ in range(samples):
            algorithm.env_runner.sample()
    validate_footers(path)
    return rlrecord.open(path)


def policies(path):
    return [footer_of(file)["policy"] for file in sorted(path.rglob("*.parquet"))]


def assert_own_observations(data, log):
    """Each row's own observations are those of a step that an env logged, and that step is the row's."""
    logged, rows = read_log(log), data.to_numpy(["t", "rewards"])
    obs, new_obs = (tree.flatten(data.env_observations(new=new))[0] for new in (False, True))
    steps = [logged[key_of(row)] for row in obs]
    assert len(steps) > 20
    assert obs.dtype == np.float32
    assert obs.tolist() == [step["obs"] for step in steps]
    assert new_obs.tolist() == [step["new_obs"] for step in steps]
    assert rows["t"].tolist() == [step["t"] for step in steps]
    assert rows["rewards"].tolist() == [step["rewards"] for step in steps]


@both_stacks
@pytest.mark.parametrize("env", [Walk, ComeAndGo, Turns, Crowd])
def test_a_filter_leaves_the_envs_own_observations_beside_its_own(tmp_path, stack, env):
    config = tiny(stack, env, tmp_path / "log", envs=2)
    data = recorded(filtered(config if env is Walk else shared(config)), tmp_path / "run")
    assert_own_observations(data, tmp_path / "log")
    assert not np.array_equal(data.to_numpy("obs")["obs"], data.env_observations())
    (policy,) = policies(tmp_path / "run")
    assert policy["transforms"]["observation_filter"] == "MeanStdFilter"
    assert policy["env_observation_space"]["shape"] == [3]


@both_stacks
@pytest.mark.parametrize("nested", [None, "dict"])
def test_nothing_more_is_stored_of_observations_that_can_be_restored(tmp_path, stack, nested):
    config = tiny(stack, Walk, tmp_path / "log", nested=nested, continuous=True)
    if nested and stack == "new":
        with_connectors(config, FlattenObservations)
    data = recorded(config, tmp_path / "run")
    assert not {"env_obs", "new_env_obs", "actions_for_env"} & {name.split(".")[0] for name in data.columns}
    assert policies(tmp_path / "run")[0]["transforms"]["observation_filter"] is None
    assert_own_observations(data, tmp_path / "log")
    if nested:
        assert data.env_observations()["b"].tolist() == (data.to_numpy("t")["t"] % 2).tolist()
