"""Whoever adds up rewards says so if a trajectory goes on after a termination."""

import numpy as np
import pytest

import rlrecord
from rlrecord.errors import RLRecordWarning
from rlrecord.replaying.steps import ValueTargets

READERS = {
    "summary": lambda data: data.summary(),
    "returns": lambda data: data.discounted_returns(0.9),
    "filter": lambda data: data.filter(min_return=1),
    "marwil": lambda data: ValueTargets(data._scan, 0.9),
}


def write(path, flagged, *, time_major=False, **transforms):
    """Two episodes of six steps, in batches of three rows. The first has flags at these steps."""
    eps_id, t = np.divmod(np.arange(12), 2)[::-1] if time_major else np.divmod(np.arange(12), 6)
    steps = {"eps_id": eps_id, "t": t, "obs": t, "rewards": np.ones(12)}
    steps["terminateds"] = np.where(eps_id == 0, np.isin(t, flagged), t == 5)
    with rlrecord.Writer(path) as writer:
        writer.describe(policies={"default_policy": {"transforms": transforms}})
        for start in range(0, 12, 3):
            writer.write({name: rows[start : start + 3] for name, rows in steps.items()})
            writer.flush()
    return rlrecord.open(path)


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize(
    ("flagged", "time_major", "early"), [([1], False, 1), ([2, 5], False, 1), ([3, 4, 5], True, 2)]
)
def test_a_termination_inside_a_trajectory_gets_a_warning(tmp_path, reader, flagged, time_major, early):
    data = write(tmp_path, flagged, time_major=time_major)
    with pytest.warns(RLRecordWarning, match=f"'terminateds' is true in {early} steps whose trajectory goes on"):
        READERS[reader](data)


def test_the_remedies_end_it(tmp_path):
    data = write(tmp_path / "a", [1, 5])
    assert data.filter(where={"t": [0, 1]}).save(tmp_path / "cut").summary()["terminated"].tolist() == [True, False]
    assert data.filter(eps_id=1).summary()["return"].tolist() == [6]
    with pytest.warns(RLRecordWarning, match="n_step=3") as caught:
        write(tmp_path / "b", [3, 4, 5], n_step=3).summary()
    assert len(caught) == 1
