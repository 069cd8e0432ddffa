import gc
import weakref

import numpy as np
import pytest
import torch
from tensor.oracle import EVERY_DTYPE, assert_same, normal

import treadle as td
from treadle import Tensor


@pytest.mark.parametrize("dtype", EVERY_DTYPE, ids=str)
def test_a_round_trip_through_pytorch_copies_nothing(dtype):
    values = np.arange(6).reshape(2, 3).astype(dtype.numpy)
    theirs = torch.from_dlpack(Tensor(values))
    assert str(theirs.dtype) == f"torch.{dtype}" and theirs.tolist() == values.tolist()
    back = td.from_dlpack(theirs)
    assert back.dtype is dtype and torch.from_dlpack(back).data_ptr() == theirs.data_ptr()
    assert_same(back, values)


def test_views_of_stored_values_are_exported_in_place():
    values = normal(4, 6)
    tensor = Tensor(values)
    whole = np.from_dlpack(tensor)
    for view in [
        lambda x: x.T,
        lambda x: x[1:, ::2],
        lambda x: x[2],
        lambda x: x.reshape(3, 8),
        lambda x: x[1, 1, ...],
    ]:
        exported = np.from_dlpack(view(tensor))
        assert np.shares_memory(exported, whole) and np.array_equal(exported, view(values))
    for view in [lambda x: x[::-1], lambda x: x.T.reshape(-1), lambda x: x[:0], lambda x: x * 2]:
        assert np.array_equal(torch.from_dlpack(view(tensor)), view(values))


@pytest.mark.parametrize("is_jitted", [False, True])
def test_shared_memory_is_never_overwritten(is_jitted):
    def step(x):
        x += 1
        x[0] = 7

    step = td.jit(step) if is_jitted else step
    source, own = np.zeros(33, np.float32), Tensor(np.zeros(33, np.float32))
    exported = np.from_dlpack(own)
    for tensor in (td.from_dlpack(source), own):
        for _ in range(3):
            step(tensor)
            tensor.realize()
        assert tensor.tolist() == [7] + [3] * 32
    assert not source.any() and not exported.any()


def test_exported_memory_outlives_its_tensor():
    exported = np.from_dlpack(Tensor(np.ones(77, np.float32)))
    others = [Tensor(np.zeros(77, np.float32)) for _ in range(20)]
    assert exported.all() and not any(np.shares_memory(exported, np.from_dlpack(each)) for each in others)


def test_imported_memory_is_held_exactly_as_long_as_it_is_needed():
    source = np.ones(5, np.float32)
    watcher, live = weakref.ref(source), td.counters.live_bytes
    gc.disable()
    try:
        result = td.from_dlpack(source) + 1
        del source
        assert watcher() is not None and td.counters.live_bytes == live
        assert result.tolist() == [2] * 5
        assert watcher() is None
    finally:
        gc.enable()


def test_every_layout_is_imported_with_its_values():
    cube = normal(3, 4, 5)
    odd = np.zeros(41, np.uint8)[1:].view(np.float32)
    dense = [cube, cube.transpose(2, 0, 1), cube.reshape(-1)[1:38], cube[1, 1, 1, ...]]
    for values in [*dense, cube[:, ::2], cube[::-1], np.broadcast_to(cube[0], (2, 4, 5)), cube[:0], odd]:
        assert_same(td.from_dlpack(values) * 2, values * 2)
    assert all(np.shares_memory(np.from_dlpack(td.from_dlpack(values)), cube) for values in dense)


def test_a_bare_capsule_serves_once():
    capsule = torch.utils.dlpack.to_dlpack(torch.ones(2, dtype=torch.bfloat16))
    assert td.from_dlpack(capsule).tolist() == [1, 1]
    for unusable in (capsule, [1, 2], torch.ones(2, dtype=torch.float8_e5m2)):
        with pytest.raises(td.DTypeError):
            td.from_dlpack(unusable)


VALUES = [
    Tensor.clone,
    Tensor.detach,
    Tensor.contiguous,
    Tensor,
    lambda x: x.zeros_like().assign(x),
    lambda x: x.zeros_like("int8").replace(x),
    lambda x: x.reshape(-1).clone(),
    lambda x: x.T.T * 1,
    td.jit(lambda x: x),
]


@pytest.mark.parametrize("value_of", VALUES)
def test_a_value_of_shared_memory_is_a_copy(value_of):
    source, own = torch.ones(2, 2), Tensor(np.ones((2, 2), np.float32))
    for theirs, ours in [(source, td.from_dlpack(source)), (torch.from_dlpack(own), own)]:
        value = value_of(ours).realize()
        theirs.mul_(10)
        assert (value.numpy() == 1).all() and (ours.numpy() == 10).all()


@pytest.mark.parametrize("value_of", VALUES)
@pytest.mark.parametrize("is_computed", [False, True])
@pytest.mark.parametrize("exported", [0, 1])
def test_writes_to_an_export_reach_no_other_tensor(value_of, is_computed, exported):
    first = Tensor(np.zeros((2, 2), np.float32)) + 1
    pair = [first, value_of(first.realize() if is_computed else first)]
    torch.from_dlpack(pair[exported]).mul_(10)
    assert (pair[1 - exported].numpy() == 1).all()


def test_a_tensor_that_alone_holds_its_memory_is_exported_without_a_copy():
    for tensor in [Tensor([1.0]).clone(), Tensor([0.0]) + 1, (Tensor([[0.0]]) + 1).reshape(1)]:
        torch.from_dlpack(tensor).mul_(10)
        assert tensor.tolist() == [10]
    tensor = Tensor([1.0])
    with pytest.raises(BufferError, match="copy=False"):
        tensor.clone().__dlpack__(copy=False)


@pytest.fixture
def mapped(tmp_path):
    """A write to it is a segmentation fault."""
    np.save(tmp_path / "values.npy", normal(4, 6))
    return np.load(tmp_path / "values.npy", mmap_mode="r")


@pytest.mark.parametrize("view", [lambda x: x, lambda x: x.T, lambda x: x[1:, ::2], lambda x: x.reshape(-1)])
def test_read_only_memory_is_exported_as_read_only(mapped, view):
    tensor = view(td.from_dlpack(td.from_dlpack(mapped)))
    exported = np.from_dlpack(tensor)
    assert np.shares_memory(exported, mapped) and not exported.flags.writeable
    for own in (np.from_dlpack(tensor, copy=True), np.from_dlpack(tensor * 1), tensor.numpy()):
        own += 1
        assert np.array_equal(own, view(mapped) + 1)


def test_a_capsule_that_has_no_read_only_flag_holds_a_copy(mapped):
    tensor = td.from_dlpack(mapped)
    for version in (None, (0, 8)):
        theirs = torch.from_dlpack(tensor.__dlpack__(max_version=version))
        assert theirs.data_ptr() != mapped.ctypes.data and np.array_equal(theirs.mul_(2), mapped * 2)
    with pytest.raises(BufferError, match="read-only"):
        tensor.__dlpack__(copy=False)


def test_memory_from_a_capsule_without_flags_stays_writeable():
    source = torch.ones(3)
    np.from_dlpack(td.from_dlpack(torch.utils.dlpack.to_dlpack(source)))[:] = 2
    assert source.tolist() == [2] * 3


@pytest.mark.parametrize(
    "double",
    [
        lambda x: x.assign(x * 2),
        lambda x: [half.assign(half * 2).realize() for half in (x[:2], x[2:])],
        lambda x: td.jit(lambda: x.assign(x * 2))(),
        lambda x: td.loop(4, lambda row: x[row].assign(x[row] * 2)),
        lambda x: x.shard_(("CPU", "CPU:1")).assign(x * 2),
        lambda x: x.to_("SIM").assign(x * 2),
    ],
)
def test_a_write_to_a_tensor_over_read_only_memory_goes_elsewhere(mapped, double):
    double(tensor := td.from_dlpack(mapped))
    assert_same(tensor, mapped * 2)
