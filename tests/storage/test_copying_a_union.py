"""The batches of several datasets, written to one `Writer`."""

import numpy as np

import rlrecord


def test_equal_ids_of_different_datasets_stay_apart(tmp_path):
    for name, t in (("start", np.arange(3)), ("end", np.arange(3, 6))):
        with rlrecord.Writer(tmp_path / name) as writer:
            writer.write({"eps_id": np.zeros(3, int), "t": t, "rewards": np.ones(3)})
    with rlrecord.Writer(tmp_path / "copy") as writer:
        for batch in rlrecord.open([rlrecord.open(tmp_path / name) for name in ("start", "end")]).batches():
            writer.write(batch)
    assert rlrecord.open(tmp_path / "copy").summary()["length"].tolist() == [3, 3]
