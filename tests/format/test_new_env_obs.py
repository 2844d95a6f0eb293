"""A wide `new_env_obs` is stored only where it differs from the next `env_obs`."""

import numpy as np
import pyarrow.parquet as pq

import rlrecord


def test_repeats_are_left_out_of_the_file_and_come_back(tmp_path):
    frames = np.random.default_rng(0).integers(256, size=(11, 32, 32), dtype=np.uint8)
    following = frames[1:].copy()
    following[4] = 7  # An episode ends here.
    with rlrecord.Writer(tmp_path) as writer:
        writer.write({"obs": np.zeros(10), "env_obs": frames[:-1], "new_env_obs": following})
        assert np.array_equal(rlrecord.open(tmp_path).env_observations(new=True), following)
    assert pq.read_table(next(tmp_path.rglob("*.parquet")))["new_env_obs"].null_count == 8
    assert np.array_equal(rlrecord.open(tmp_path).env_observations(new=True), following)
