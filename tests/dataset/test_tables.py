"""`to_arrow` and `to_numpy` over files whose columns differ."""

import pickle

import numpy as np
import pytest

import rlrecord
from rlrecord.dataset.dataset import scan_of
from tests.support.same import assert_same


def write_apart(folder, *batches, **options):
    """Each batch by its own writer, so that no two share a file."""
    for batch in batches:
        with rlrecord.Writer(folder) as writer:
            writer.write(batch, **options)
    return rlrecord.open(folder)


@pytest.mark.parametrize("sealed", [False, True])
def test_real_shapes_and_nesting(tmp_path, sealed):
    frames = np.random.default_rng(0).integers(0, 255, (4, 32, 32, 2), np.uint8)
    columns = {
        "obs": (frames[:-1], {"speed": np.ones((3, 2), np.float16)}),
        "new_obs": (frames[1:], {"speed": np.zeros((3, 2), np.float16)}),
        "actions": np.array([0, 1, 2], np.int32),
    }
    with rlrecord.Writer(tmp_path) as writer:
        writer.write(columns)
        if sealed:
            writer.flush()
        data = pickle.loads(pickle.dumps(rlrecord.open(tmp_path)))
    assert_same(data.to_numpy(["obs", "new_obs", "actions"]), columns)
    assert data.to_arrow(["new_obs.0"])["new_obs.0"].to_pylist() == [frame.tobytes() for frame in frames[1:]]


def test_a_column_that_some_files_lack_is_masked(tmp_path):
    data = write_apart(tmp_path, {"t": [0]}, {"t": [1], "goal": np.ones((1, 2), np.float32), "name": ["x"]})
    arrays = data.to_numpy()
    assert arrays["goal"].tolist() == [[None, None], [1, 1]]
    assert arrays["name"].tolist() == [None, "x"]
    assert data.to_arrow()["goal"].to_pylist() == [None, [1, 1]]


def test_types_are_promoted_without_loss(tmp_path):
    data = write_apart(
        tmp_path,
        {"x": [1], "eps_id": [2**62 + 1], "v": np.ones((1, 2))},
        {"x": [0.5], "eps_id": ["ab"], "v": np.ones((1, 3))},
    )
    arrays = data.to_numpy()
    assert arrays["x"].tolist() == [1.0, 0.5]
    assert arrays["eps_id"].tolist() == data.to_arrow()["eps_id"].to_pylist() == [str(2**62 + 1), "ab"]
    assert [row.tolist() for row in arrays["v"]] == data.to_arrow()["v"].to_pylist() == [[1, 1], [1, 1, 1]]


@pytest.mark.parametrize("method", ["to_numpy", "to_arrow"])
def test_an_int_that_a_float_would_round_is_an_error(tmp_path, method):
    data = write_apart(tmp_path, {"x": [2**62 + 1]}, {"x": [0.5]})
    with pytest.raises(rlrecord.QueryError, match=r"'x'.*cannot hold"):
        getattr(data, method)()


def test_policies_that_fit_no_one_table(tmp_path):
    write_apart(tmp_path, {"obs": np.zeros((1, 64, 64), np.uint8), "t": [0]}, policy_id="eyes")
    data = write_apart(tmp_path, {"obs": np.zeros((1, 3)), "t": [1]}, policy_id="radar")
    with pytest.raises(rlrecord.QueryError, match=r"uint8\[64, 64\] for policy 'eyes'.*filter\(policy_id="):
        data.to_arrow()
    assert data.to_numpy(["t"])["t"].tolist() == [0, 1]


def test_one_agents_rows_of_a_shared_batch(tmp_path):
    frames = np.arange(4, dtype=np.uint8)[:, None] * np.ones(1024, np.uint8)
    columns = {"obs": frames[:-1], "new_obs": frames[1:], "seq_lens": [2, 1], "infos": [{"n": 0}, {"n": 1}, {"n": 2}]}
    scan = scan_of(write_apart(tmp_path, columns, agent_id=["a", "b", "a"])).narrow(agents=["a"])
    ((part,),) = [batch.parts for batch in scan.batches()]
    assert scan.rows == 2
    assert_same(part.columns, {"obs": frames[[0, 2]], "new_obs": frames[[1, 3]], "infos": [{"n": 0}, {"n": 2}]})


@pytest.mark.parametrize("apart", [False, True])
def test_rows_of_unlike_shapes_keep_their_own(tmp_path, apart):
    shapes = [(2, 3), (3, 2), (5,)]
    batches = [{"x": np.arange(np.prod(shape)).reshape(1, *shape)} for shape in shapes]
    for together in [[batch] for batch in batches] if apart else [batches]:
        with rlrecord.Writer(tmp_path) as writer:
            for batch in together:
                writer.write(batch)
    assert_same(list(rlrecord.open(tmp_path).to_numpy()["x"]), [batch["x"][0] for batch in batches])


def test_a_dotted_key_is_not_taken_for_a_nested_one(tmp_path):
    data = write_apart(tmp_path, {"a.b": [1]}, {"a": {"b": [3]}})
    with pytest.raises(rlrecord.QueryError, match=r"'a\.b'.*batches\(\)"):
        data.to_numpy()
