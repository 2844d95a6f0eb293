"""`Dataset.stats`, against NumPy and exact fractions."""

import statistics
import tracemalloc

import numpy as np
import pytest

import rlrecord


def written(path, *batches, **context):
    """A dataset with a file for each batch."""
    for batch in batches:
        with rlrecord.Writer(path) as writer:
            writer.write(batch, **context)
    return rlrecord.open(path)


def assert_like_numpy(stats, rows):
    rows = np.asarray(rows, np.float64)
    assert np.array_equal(stats.count, np.full(rows.shape[1:], len(rows)))
    for name in ("mean", "std", "min", "max"):
        assert np.shape(getattr(stats, name)) == rows.shape[1:]
        np.testing.assert_allclose(getattr(stats, name), getattr(rows, name)(axis=0), rtol=1e-12, atol=1e-14)


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64", "uint8", "int64", "bool"])
@pytest.mark.parametrize("shape", [(), (3,), (40, 40, 3)])
def test_each_component_over_several_files(tmp_path, dtype, shape):
    rows = np.random.default_rng(0).integers(0, 2 if dtype == "bool" else 256, (300, *shape)).astype(dtype)
    data = written(tmp_path, *({"x": part} for part in np.split(rows, [1, 250])))
    assert_like_numpy(data.stats("x")["x"], rows)


@pytest.mark.parametrize(("dtype", "mean"), [("float64", 1e9), ("float32", 1e6), ("int64", 1e12)])
def test_a_large_mean_does_not_swamp_a_small_spread(tmp_path, dtype, mean):
    rows = (mean + np.random.default_rng(0).normal(size=20_000)).astype(dtype)
    stats = written(tmp_path, *({"x": part} for part in np.split(rows, 5))).stats("x")["x"]
    assert stats.std == pytest.approx(statistics.pstdev(rows.tolist()), rel=1e-6)
    assert stats.mean == pytest.approx(statistics.mean(rows.tolist()), rel=1e-15)


def test_a_constant_has_no_deviation_at_all(tmp_path):
    stats = written(tmp_path, {"x": np.full(7, 0.1)}, {"x": np.full(1000, 0.1)}).stats("x")["x"]
    assert (stats.mean, stats.std) == (0.1, 0)


def test_nested_columns(tmp_path):
    rng = np.random.default_rng(0)
    obs = {"camera": rng.integers(0, 255, (9, 2, 2), np.uint8), "arm": (rng.normal(size=(9, 3)), np.arange(9))}
    data = written(tmp_path, {"obs": obs, "rewards": np.ones(9), "name": ["a"] * 9, "infos": [{}] * 9})
    stats = data.stats(["obs", "obs.arm", "obs.camera"])
    assert list(stats) == ["obs", "obs.arm", "obs.camera"]
    for camera in (stats["obs"]["camera"], stats["obs.camera"], data.stats()["obs"]["camera"]):
        assert_like_numpy(camera, obs["camera"])
    assert_like_numpy(stats["obs.arm"][0], obs["arm"][0])
    assert isinstance(stats["obs"].mean["arm"], tuple) and stats["obs"].mean["arm"][1] == 4
    assert list(data.stats()) == ["obs", "rewards"]


def test_values_that_are_not_finite_are_counted_out(tmp_path):
    rows = np.array([[1, np.nan, np.inf], [3, np.nan, 2], [5, np.nan, -np.inf]], np.float32)
    with pytest.warns(rlrecord.RLRecordWarning, match="NaN or infinite: x has 5"):
        stats = written(tmp_path, {"x": rows[:1]}, {"x": rows[1:]}).stats("x")["x"]
    assert stats.count.tolist() == [3, 0, 1]
    np.testing.assert_array_equal([stats.mean, stats.min, stats.max], [[3, np.nan, 2], [1, np.nan, 2], [5, np.nan, 2]])
    np.testing.assert_allclose(stats.std, [(8 / 3) ** 0.5, np.nan, 0])


def test_steps_that_lack_a_column_do_not_count_as_zeros(tmp_path):
    with rlrecord.Writer(tmp_path) as writer:
        writer.write({"t": [0, 1], "x": [[2.0, 1.0], [4.0, 1.0]]}, iteration=3)
        writer.write({"t": [2, 3, 4]})
    stats = written(tmp_path, {"t": [5]}).stats(["t", "x", "iteration"])
    assert_like_numpy(stats["x"], [[2, 1], [4, 1]])
    assert_like_numpy(stats["t"], range(6))
    assert_like_numpy(stats["iteration"], [3, 3])


def test_filters_apply_and_an_empty_selection_has_nans(tmp_path):
    data = written(tmp_path, {"t": np.arange(6), "x": np.arange(12.0).reshape(6, 2)})
    assert_like_numpy(data.filter(where={"t": [1, 4]}).stats("x")["x"], [[2, 3], [8, 9]])
    empty = data.filter(where={"t": 99}).stats("x")["x"]
    assert empty.count.tolist() == [0, 0] and np.isnan([empty.mean, empty.std, empty.min, empty.max]).all()


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("name", "'name' holds text"),
        ("phase", "'phase' holds text"),
        ("infos", r"to_pandas\('infos'\).describe"),
        ("wave", "holds <c16"),
        ("points", "shape differs between steps"),
        ("typo", "no column 'typo'"),
    ],
)
def test_columns_without_statistics(tmp_path, name, message):
    columns = {"name": ["a", "b"], "infos": [{"a": 1}] * 2, "wave": np.ones(2, complex)}
    data = written(tmp_path, columns | {"points": [np.ones(2), np.ones(3)]})
    with pytest.raises(rlrecord.QueryError, match=message):
        data.stats(name)


def test_policies_with_different_shapes_are_not_pooled(tmp_path):
    written(tmp_path, {"obs": np.ones((2, 3)), "t": [0, 1]}, policy_id="a")
    data = written(tmp_path, {"obs": np.ones((2, 4)), "t": [0, 1]}, policy_id="b")
    with pytest.raises(rlrecord.QueryError, match=r"filter\(policy_id"):
        data.stats("obs")
    with pytest.warns(rlrecord.RLRecordWarning, match="leave out obs"):
        assert list(data.stats()) == ["t"]
    assert data.filter(policy_id="b").stats("obs")["obs"].mean.shape == (4,)


def test_frames_are_not_copied_as_floats(tmp_path):
    frames = np.zeros((600, 84, 84, 4), np.uint8)
    data = written(tmp_path, {"obs": frames})
    tracemalloc.start()
    try:
        data.stats("obs")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 2 * frames.nbytes
