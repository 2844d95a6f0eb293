import tracemalloc

import numpy as np
import pytest
import torch

import rlrecord
from rlrecord.format.arrays import to_numpy
from tests.support.same import assert_same
from tests.support.tensors import DTYPES, awkward_columns, random_bits, stored


@pytest.fixture
def round_trip(tmp_path):
    def write_and_read(columns):
        with rlrecord.Writer(tmp_path) as writer:
            writer.write(columns)
        return stored(tmp_path)[0]

    return write_and_read


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_dtype_keeps_its_bits(round_trip, dtype):
    tensor, array = random_bits(dtype, (256, 1024))
    views = {"scalar": np.s_[:, 0], "narrow": np.s_[:, :8:2], "wide": np.s_[:]}
    read_back = round_trip({name: tensor[view] for name, view in views.items()})
    assert_same(read_back, {name: array[view] for name, view in views.items()})


def test_views_gradients_and_nesting(round_trip):
    tensors, arrays = awkward_columns()
    assert_same(round_trip(tensors), arrays)
    assert tensors["result"].grad_fn is not None


@pytest.mark.filterwarnings("ignore:.*(prototype|experimental|deprecated|beta).*:UserWarning")
def test_tensors_that_numpy_has_no_form_for_keep_their_values(round_trip):
    array = np.array([[0, 1.5], [-2, 0]], np.float32)
    tensor, rows = torch.tensor(array), [np.ones(3, np.float32), np.zeros(1, np.float32)]
    read_back = round_trip(
        {
            "sparse": tensor.to_sparse(),
            "compressed": tensor.to_sparse_csr(),
            "quantized": torch.quantize_per_tensor(tensor, 0.5, 0, torch.qint8),
            "complex32": (tensor * 1j).to(torch.complex32),
            "jagged": torch.nested.nested_tensor(list(map(torch.tensor, rows)), requires_grad=True),
        }
    )
    assert_same(list(read_back.pop("jagged")), rows)
    assert_same(read_back, {"sparse": array, "compressed": array, "quantized": array, "complex32": array * 1j})


def test_tensors_in_infos_come_back_as_arrays(round_trip):
    half, half_array = random_bits("bfloat16", (3,))
    loss = torch.tensor(1.5, requires_grad=True) * 2
    read_back = round_trip({"infos": [{"loss": loss, "deep": [{"half": half}], "map": torch.ones(20, 30).T}]})
    expected = {"loss": np.array(3, np.float32), "deep": [{"half": half_array}], "map": np.ones((30, 20), np.float32)}
    assert_same(read_back, {"infos": [expected]})


class HasArray:
    def __init__(self, array):
        self.array = array

    def __array__(self, dtype=None, copy=None):
        return self.array


class HasDLPack:
    def __init__(self, array):
        self.array = array

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()


class RefusesArray(HasDLPack):
    def __array__(self, dtype=None, copy=None):
        raise TypeError("Implicit conversion to a NumPy array is not allowed.")


@pytest.mark.parametrize("wrap", [HasArray, HasDLPack, RefusesArray])
def test_other_frameworks_arrays(round_trip, wrap):
    array = np.arange(6, dtype=np.int16).reshape(2, 3)
    read_back = round_trip({"x": wrap(array), "rows": list(map(wrap, array)), "infos": [{"x": wrap(array)}, {}]})
    assert_same(read_back, {"x": array, "rows": array, "infos": [{"x": array}, {}]})


@pytest.mark.parametrize(
    "tensor",
    [torch.zeros(2, device="meta"), torch.zeros(2, dtype=torch.uint8).view(torch.bits8), torch.tensor(1.0)],
    ids=["meta", "bits", "scalar"],
)
def test_a_tensor_without_rows_of_values_is_refused_by_name(tmp_path, tensor):
    with rlrecord.Writer(tmp_path) as writer:
        with pytest.raises(rlrecord.BatchError, match=r"obs\.x"):
            writer.write({"obs": {"x": tensor}})
        writer.write({"y": torch.ones(2)})
    assert len(rlrecord.open(tmp_path)) == 2


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float8_e5m2"])
def test_a_cpu_tensor_is_copied_no_more_than_an_array(tmp_path, dtype):
    tensor, array = random_bits(dtype, (4096, 200))
    tensor.requires_grad_()
    assert to_numpy(tensor).ctypes.data == tensor.data_ptr()
    assert to_numpy(tensor.T).ctypes.data == tensor.data_ptr()
    peaks = []
    with rlrecord.Writer(tmp_path) as writer:
        for value in (array, array, tensor):
            tracemalloc.start()
            writer.write({"x": value})
            peaks.append(tracemalloc.get_traced_memory()[1])
            tracemalloc.stop()
    assert peaks[2] < peaks[1] + array.nbytes / 10
