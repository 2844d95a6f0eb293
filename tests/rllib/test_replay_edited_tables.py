"""A recording that was edited as a table still trains, with its actions in the right units."""

import numpy as np
import polars as pl
import pytest
from ray.rllib.algorithms.bc import BCConfig

import rlrecord
from tests.support.algorithms import built
from tests.support.recordings import tiny
from tests.support.students import small, steering_error, trained_module
from tests.support.teacher import SteeringLesson


@pytest.mark.slow
def test_bc_learns_from_the_best_steps_of_a_recording(tmp_path):
    """An untrained policy steers at random. The steps that paid best are the teacher's, in normalised units."""
    config = tiny("new", SteeringLesson, steps=2000, envs=10).debugging(seed=0)
    with built(rlrecord.record(config, tmp_path / "recorded")) as algorithm:
        algorithm.train()
    data = rlrecord.open(tmp_path / "recorded")
    frame = data.to_pandas()
    is_good = (frame["rewards"] > 0.4).to_numpy()
    tables = {
        "pandas": frame[is_good].assign(rewards=1.0).sort_values(["eps_id", "t"]).reset_index(drop=True),
        "polars": data.to_polars().filter(pl.col("rewards") > 0.4).with_columns(rewards=pl.lit(1.0)),
    }
    for name, table in tables.items():
        with rlrecord.Writer(tmp_path / name) as writer:
            writer.write(table)
        best = rlrecord.open(tmp_path / name)
        assert np.array_equal(np.sort(best.env_actions(), 0), np.sort(data.env_actions()[is_good], 0))
        assert np.abs(best.env_actions() - (15 + 3 * best.env_observations()[:, :1])).max() < 0.6

        with built(rlrecord.replay(small(BCConfig(), iterations=150), best)) as student:
            student.train()
            assert steering_error(trained_module(student)) < 0.4
