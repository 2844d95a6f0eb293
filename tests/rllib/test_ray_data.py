import numpy as np
import pytest

import rlrecord
from rlrecord.dataset.scan import Scan
from rlrecord.ray_data.datasource import RowGroupDatasource
from tests.support.teacher import DictLesson, ImageLesson, play, write

pytestmark = pytest.mark.usefixtures("ray_cluster")


def rows_of(dataset):
    (batch,) = dataset.iter_batches(batch_size=10_000)
    order = np.lexsort((batch["t"], batch["eps_id"]))
    return {name: values[order] for name, values in batch.items()}


def test_tensors_keep_their_dtypes_and_shapes_across_files_and_the_journal(tmp_path):
    steps = play(ImageLesson, 4)
    write(tmp_path, {key: value[:25] for key, value in steps.items()}, fragment=10)
    with rlrecord.Writer(tmp_path) as writer:
        writer.write({key: value[25:] for key, value in steps.items()} | {"late": np.ones((15, 2))}, agent_id="a")
        dataset = rlrecord.open(tmp_path).to_ray()
        assert dataset.count() == 40
        found = rows_of(dataset)
    for key in ("obs", "new_obs"):
        assert found[key].dtype == np.uint8
    for key, values in steps.items():
        np.testing.assert_array_equal(found[key], values)
    assert found["agent_id"].tolist() == [None] * 25 + ["a"] * 15
    assert [None if row is None else list(row) for row in found["late"]] == [None] * 25 + [[1, 1]] * 15


def test_filters_and_columns(tmp_path):
    steps = play(DictLesson, 3)
    with rlrecord.Writer(tmp_path) as writer:
        writer.write(steps, agent_id=np.repeat(["a", "b", "a"], 10))
    data = rlrecord.open(tmp_path)
    dataset = data.filter(agent_id="b").to_ray(["obs", "eps_id", "t"])
    found = rows_of(dataset)
    assert sorted(found) == ["eps_id", "obs.numbers", "obs.which", "t"]
    np.testing.assert_array_equal(found["obs.numbers"], steps["obs"]["numbers"][10:20])
    assert dataset.count() == 10
    assert data.filter(phase="eval").to_ray().count() == 0


@pytest.mark.parametrize(("parallelism", "expected"), [(100, [20, 20, 20, 10]), (2, [40, 30])])
def test_one_file_is_split_by_row_group(tmp_path, monkeypatch, parallelism, expected):
    monkeypatch.setattr("rlrecord.storage.file_plan.ROW_GROUP_BYTES", 20 * 1000)
    scan = Scan.open(write(tmp_path, {"obs": np.ones((70, 200), np.float32), "t": np.arange(70)}, fragment=10))
    assert len(scan.sources) == 1
    source = RowGroupDatasource(scan.chunks, lambda chunk: [chunk.numpy(["t"])["t"]], keeps_rows=True)
    tasks = source.get_read_tasks(parallelism)
    assert [task.metadata.num_rows for task in tasks] == expected
    assert np.concatenate([block for task in tasks for block in task.read_fn()]).tolist() == list(range(70))
