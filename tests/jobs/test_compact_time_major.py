"""`compact` gives time-major frames back exactly, though it puts only one copy of each on its shelf."""

import numpy as np
import pyarrow.parquet as pq
import pytest

import rlrecord
from rlrecord.dataset.trajectories.shelf import Shelf
from rlrecord.jobs.compaction import file, repeated_obs

ENVS, STEPS, WIDTH = 6, 20, 4096


def frames(eps_id, t):
    return np.tile(np.stack([eps_id, t], 1).astype(np.uint8), WIDTH // 2)


def steps(eps_id, t, odd):
    """With `odd`, some `new_obs` differ from the next `obs` in their last byte."""
    new_obs = frames(eps_id, t + 1)
    new_obs[odd & ((eps_id + 3 * t) % 13 == 0), -1] = 255
    return {"eps_id": eps_id, "t": t, "obs": frames(eps_id, t), "new_obs": new_obs, "terminateds": t == STEPS - 1}


def record(path, odd, rows_in_file):
    t, eps_id = np.divmod(np.arange(ENVS * STEPS), ENVS)
    # With `odd`, the envs run at different speeds, so that their order changes.
    order = np.argsort(t * (1 + odd * eps_id / 10), kind="stable")
    with rlrecord.Writer(path, max_file_bytes=1) as writer:
        for rows in np.split(order, range(rows_in_file, len(order), rows_in_file)):
            writer.write(steps(eps_id[rows], t[rows], odd))


@pytest.mark.parametrize("budget", [1, 2**20])
@pytest.mark.parametrize("rows_in_file", [4, 17])
@pytest.mark.parametrize("odd", [False, True])
def test_every_frame_comes_back(tmp_path, monkeypatch, odd, rows_in_file, budget):
    monkeypatch.setattr(file, "_GATHERED_BYTES", budget)
    monkeypatch.setattr(repeated_obs, "_RECENT_BYTES", budget)
    monkeypatch.setattr("rlrecord.jobs.compaction.plan.ROW_GROUP_BYTES", 10 * WIDTH)
    record(tmp_path / "run", odd, rows_in_file)
    assert rlrecord.compact(tmp_path / "run", tmp_path / "merged", file_bytes=44 * WIDTH).files > 4
    found = rlrecord.open(tmp_path / "merged").to_numpy()
    for name, expected in steps(*np.divmod(np.arange(ENVS * STEPS), STEPS), odd).items():
        assert np.array_equal(found[name], expected), name
    assert pq.read_table(tmp_path / "merged")["new_obs"].null_count > ENVS * STEPS // 2


def test_a_frame_goes_on_the_shelf_once(tmp_path, monkeypatch):
    record(tmp_path / "run", False, 17)
    shelved, put = [], Shelf.put
    monkeypatch.setattr(Shelf, "put", lambda self, number, value: shelved.append(value) or put(self, number, value))
    rlrecord.compact(tmp_path / "run", tmp_path / "merged", file_bytes=44 * WIDTH)
    rows = sum(len(places) for value in shelved if isinstance(value, dict) for places, _ in value.values())
    assert ENVS * STEPS // 2 < rows <= ENVS * (STEPS + 1)
