"""Each kind of import trains through `replay`, and converts on a real cluster from an object store."""

import gymnasium as gym
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from ray.rllib.algorithms.bc import BCConfig
from ray.rllib.algorithms.cql import CQLConfig

import rlrecord
from tests.interchange.test_minari_import import assert_holds
from tests.support.algorithms import built
from tests.support.foreign import convert_noting, d4rl_arrays, play, write_hdf5, write_minari
from tests.support.s3 import s3, s3_server  # noqa: F401
from tests.support.students import module_of, small, steering_error
from tests.support.teacher import SteeringLesson

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("ray_cluster")]
SPACES = {"observation_space": SteeringLesson.observation_space, "action_space": SteeringLesson.action_space}


def lessons():
    env = SteeringLesson()
    return play(env, 100, lambda obs: env.teach())


@pytest.mark.parametrize("kind", ["minari", "hdf5", "table"])
def test_bc_learns_in_the_envs_units(tmp_path, kind):
    config, logs = small(BCConfig(), iterations=150), lessons()
    if kind == "minari":
        source = write_minari(tmp_path, logs, "arrow", replace=lambda log: {"options": {"level": 1}}, **SPACES)
    else:
        config.environment(**SPACES)
        source, arrays = tmp_path / ("steps.hdf5" if kind == "hdf5" else "steps.parquet"), d4rl_arrays(logs)
        if kind == "hdf5":
            write_hdf5(source, arrays)
        else:
            pq.write_table(pa.table({name: list(rows) for name, rows in arrays.items()}), source)
    rlrecord.convert(source, tmp_path / "out")
    with built(rlrecord.replay(config, tmp_path / "out")) as algorithm:
        algorithm.train()
        assert steering_error(module_of(algorithm)) < 0.3


def test_cql_needs_new_obs_to_be_derived(tmp_path):
    source = write_hdf5(tmp_path / "steps.hdf5", d4rl_arrays(lessons(), ["next_observations"]))
    config = small(CQLConfig(), iterations=3).environment(**SPACES)
    data, _ = convert_noting(source, tmp_path / "all")
    with pytest.raises(rlrecord.ConfigError, match="Expected the column 'new_obs'"):
        rlrecord.replay(config.copy(), data).build_algo()
    data, _ = convert_noting(source, tmp_path / "derived", derive_new_obs=True)
    with built(rlrecord.replay(config, data)) as algorithm:
        assert np.isfinite(algorithm.train()["learners"]["default_policy"]["qf_loss"])


def test_on_a_cluster_from_an_object_store(tmp_path, s3):  # noqa: F811
    env = gym.make("CartPole-v1")
    logs = play(env, 6)
    sources = [write_minari(tmp_path, logs, storage, f"{storage}-v0", env=env) for storage in ("hdf5", "arrow")]
    for source in [*sources, write_hdf5(tmp_path / "steps.hdf5", d4rl_arrays(logs))]:
        s3.fs.put(str(source), f"{s3.name}/{source.name}", recursive=True)
        paths = f"{s3.url}/{source.name}", tmp_path / f"{source.name}.out"
        rlrecord.convert(*paths, storage_options=s3.storage_options, ray=True)
        assert_holds(rlrecord.open(paths[1]), logs)
        assert rlrecord.convert(*paths, storage_options=s3.storage_options).already_done
