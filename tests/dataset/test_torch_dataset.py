import itertools
import traceback

import ml_dtypes
import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset

import rlrecord

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    path = tmp_path_factory.mktemp("steps")
    with rlrecord.Writer(path) as writer:
        writer.write({"id": np.arange(97), "eps_id": np.arange(97) // 10})
    return rlrecord.open(path)


def ids_of(batches):
    return [i for batch in batches for i in (batch["id"][batch["mask"]] if "mask" in batch else batch["id"]).tolist()]


def load(dataset, workers=2, context="fork", **options):
    return DataLoader(dataset, batch_size=None, num_workers=workers, multiprocessing_context=context, **options)


def test_numbers_become_tensors_and_the_rest_lists(tmp_path):
    obs = {"half": np.array([1.5], ml_dtypes.bfloat16), "pair": (np.array([[1, 2]], np.uint8), np.array([3], ">i4"))}
    with rlrecord.Writer(tmp_path) as writer:
        writer.write({"obs": obs, "text": ["a"], "infos": [{"x": 1}]})
    dataset = rlrecord.open(tmp_path).sampler(1, columns=["obs", "text", "infos", "iteration"]).to_torch()
    assert isinstance(dataset, IterableDataset)
    (batch,) = dataset
    pair = (torch.tensor([[1, 2]], dtype=torch.uint8), torch.tensor([3], dtype=torch.int32))
    torch.testing.assert_close(batch["obs"], {"half": torch.tensor([1.5], dtype=torch.bfloat16), "pair": pair})
    assert (batch["text"], batch["infos"], batch["iteration"]) == (["a"], [{"x": 1}], [None])
    (loaded,) = DataLoader(dataset, batch_size=None)
    assert loaded["iteration"] == [None]


def test_without_workers_it_gives_the_samplers_own_batches(data):
    loader, sampler = DataLoader(data.sampler(8, seed=3).to_torch(), batch_size=None), data.sampler(8, seed=3)
    assert [ids_of(loader), ids_of(loader)] == [ids_of(sampler), ids_of(sampler)]


@pytest.mark.parametrize(
    ("context", "persistent"), [("fork", False), ("fork", True), pytest.param("spawn", True, marks=pytest.mark.slow)]
)
def test_workers_give_each_step_once_in_a_new_order_each_epoch(data, context, persistent):
    dataset = data.sampler(8).to_torch()
    loader = load(dataset, 2, context, persistent_workers=persistent)
    first, second = ids_of(loader), ids_of(loader)
    assert sorted(first) == sorted(second) == list(range(97))
    assert first != second
    dataset.set_epoch(1)
    assert ids_of(loader) == second
    assert ids_of(load(data.sampler(8).to_torch())) == first


@pytest.mark.parametrize("options", [{}, {"window": 3}], ids=str)
def test_ranks_with_workers_are_disjoint_and_take_equally_many_batches(data, options):
    shards = [list(load(data.sampler(3, rank=rank, world_size=2, **options).to_torch(), 2)) for rank in range(2)]
    assert len(shards[0]) == len(shards[1])
    assert sorted(ids_of(itertools.chain(*shards))) == list(range(97))
    assert sorted(ids_of(shards[1])) == sorted(ids_of(data.sampler(3, rank=1, world_size=2, **options)))


def test_an_error_in_a_worker_reaches_the_caller(data):
    with pytest.raises(rlrecord.ConfigError, match="no batch of 60") as caught:
        next(iter(load(data.sampler(60, epochs=None, drop_last=True).to_torch())))
    # Left to the garbage collector, the loader would wait five seconds for each worker.
    traceback.clear_frames(caught.tb)


def test_a_loader_takes_bfloat16_inside_objects(tmp_path):
    rows = [torch.ones(size, dtype=torch.bfloat16) for size in (1, 2)]
    with rlrecord.Writer(tmp_path) as writer:
        writer.write({"ragged": rows, "infos": [{"value": row} for row in rows]})
    (batch,) = load(rlrecord.open(tmp_path).sampler(2, columns=["ragged", "infos"]).to_torch(), 0, None)
    for found in (batch["ragged"], [info["value"] for info in batch["infos"]]):
        torch.testing.assert_close(sorted(found, key=len), rows)
