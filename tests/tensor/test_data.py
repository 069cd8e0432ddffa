"""Getting values into and out of tensors."""

import copy
import pickle

import numpy as np
import pytest
from tensor.oracle import EVERY_DTYPE, assert_same, normal

from treadle import Context, Device, Tensor, counters, dtypes


@pytest.mark.parametrize(
    ("data", "dtype"),
    [
        (3, "int32"),
        (2.5, "float32"),
        (True, "bool"),
        ([[1, 2], [3, 4]], "int32"),
        ([1, 2.5], "float32"),
        ([], "float32"),
    ],
)
def test_python_data_gets_the_default_dtype(data, dtype):
    tensor = Tensor(data)
    assert (tensor.dtype.name, tensor.tolist()) == (dtype, data)


@pytest.mark.parametrize("dtype", EVERY_DTYPE, ids=str)
def test_array_round_trips(dtype):
    values = np.abs(normal(3, 4) * 9).astype(dtype.numpy).T[::-1]
    for tensor in (Tensor(values), pickle.loads(pickle.dumps(Tensor(values)))):
        assert np.asarray(tensor).dtype == values.dtype
        assert_same(tensor, values)


def test_bytes_and_64_bit_integers_are_exact():
    assert Tensor(b"\x01\x00\xff\xff", dtype="int16").tolist() == [1, -1]
    assert Tensor([2**64 - 1, 1], dtype="uint64").tolist() == [2**64 - 1, 1]
    assert bytes(Tensor(b"abc").data()) == b"abc"


def test_data_is_copied_in_and_out():
    values = normal(5)
    tensor, original = Tensor(values), values.copy()
    values[:] = 0
    tensor.numpy()[:] = 0
    assert_same(tensor, original)


def test_copies_are_independent():
    tensor = Tensor([1, 2])
    copies = [copy.copy(tensor), copy.deepcopy(tensor), Tensor(tensor)]
    tensor += 1
    assert [each.tolist() for each in copies] == [[1, 2]] * 3


@pytest.mark.parametrize("copied", [copy.deepcopy, lambda tensors: pickle.loads(pickle.dumps(tensors))])
def test_copies_keep_their_ties(copied):
    values = np.arange(6, dtype=np.float32).reshape(2, 3)
    original = Tensor(values, requires_grad=True)
    head, weight, flat = copied([original.T, original, original.flatten()])
    (head * 2).sum().backward()
    weight.assign(weight + 1)
    assert_same(weight.grad, np.full((2, 3), 2))
    assert_same(head, values.T + 1)
    assert_same(flat, values.flatten() + 1)
    assert_same(original, values)
    assert original.grad is None


def test_a_slice_is_copied_with_its_base_and_pickled_without():
    base = Tensor(np.zeros(10_000, np.int32))
    twin, part = copy.deepcopy([base, base[2:4]])
    part += 1
    assert (twin[:5].tolist(), base[:5].tolist()) == ([0, 0, 1, 1, 0], [0] * 5)
    assert len(sent := pickle.dumps(part)) < 1000 and pickle.loads(sent).tolist() == [1, 1]


def test_python_protocols():
    tensor = Tensor([[1.5, 2], [3, 4]])
    assert (len(tensor), [row.tolist() for row in tensor], 3 in tensor) == (2, [[1.5, 2], [3, 4]], True)
    assert (float(tensor[0, 0]), int(tensor[0, 0]), f"{tensor[0, 0]:.2f}", "ab"[Tensor(1)]) == (1.5, 1, "1.50", "b")
    assert (tensor.numel(), tensor.nbytes(), tensor.element_size(), tensor.size(-1)) == (4, 16, 4, 2)
    assert_same(np.ones(2, np.float32) + tensor, [[2.5, 3], [4, 5]])


def test_empty_allocates_at_once():
    before = counters.live_bytes
    tensor = Tensor.empty(1000, 250, dtype=dtypes.int16)
    assert counters.live_bytes - before == tensor.nbytes() == 500_000


def test_device_binds_when_the_tensor_is_made():
    with Context(DEV="REF"):
        tensor = Tensor([1.0, 2.0])
    assert (tensor + 1).device == "REF"
    moved = (tensor + 1).to(None)
    assert (moved.device, moved.tolist()) == (Device.DEFAULT, [2, 3])


@pytest.mark.skipif(Device.DEFAULT == "REF", reason="the reference evaluator would store all 2^33 elements")
def test_offsets_past_2_to_the_31():
    positions = Tensor.arange(2**33).reshape(2**17, 2**16)
    with_stride = Tensor([3, 5]).reshape(2, 1).expand(2, 2**31 + 1).flatten()
    assert positions[-1, -2:].tolist() == [2**33 - 2, 2**33 - 1]
    assert with_stride[2**31 : 2**31 + 2].tolist() == [3, 5]
