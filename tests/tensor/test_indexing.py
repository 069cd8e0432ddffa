import numpy as np
import pytest
from tensor.oracle import assert_same, normal

from treadle import Tensor

BASE = normal(4, 5, 6)
ROWS, GRID = np.array([3, -4, 1]), np.array([[0], [-1]])
KEYS = [
    np.s_[1], np.s_[-1, 2, -3], np.s_[1:3, ::2, ::-1], np.s_[..., 4:0:-3], np.s_[None, :, None, -100:100], np.s_[3:1],
    np.s_[()], np.s_[ROWS], np.s_[:, ROWS], np.s_[ROWS, GRID], np.s_[ROWS, :, GRID], np.s_[1, :, ROWS],
    np.s_[::-2, 1, ROWS], np.s_[ROWS, None, ROWS], np.s_[np.array(2)], np.s_[ROWS[:0]], np.s_[BASE > 0],
    np.s_[:, BASE[0, :, 0] > 0], np.s_[BASE[..., 0] > 0, 1:3], np.s_[True],
]  # fmt: skip


def with_tensors(key):
    items = key if isinstance(key, tuple) else (key,)
    return tuple(Tensor(item) if isinstance(item, np.ndarray) else item for item in items)


@pytest.mark.parametrize("key", KEYS)
def test_reading_matches_numpy(key):
    assert_same(Tensor(BASE)[with_tensors(key)], BASE[key])


@pytest.mark.parametrize("key", KEYS)
def test_writing_matches_numpy(key):
    tensor, expected, values = Tensor(BASE), BASE.copy(), np.asarray(normal(*np.shape(BASE[key]), seed=1))
    tensor[with_tensors(key)], expected[key] = Tensor(values), values
    assert_same(tensor, expected)


def test_lists_arrays_and_numbers_serve_as_indices_and_values():
    tensor, expected = Tensor(BASE), BASE.copy()
    for each in (tensor, expected):
        each[[0, 2], 1] = [1, 2, 3, 4, 5, 6]
        each[each < -1] = 0
        each[:, ROWS] += 2
    assert_same(tensor[[[3], [0]], GRID], expected[[[3], [0]], GRID])
    assert_same(tensor, expected)


def test_the_last_of_equal_positions_wins():
    positions = np.random.default_rng(0).integers(0, 50, 200_000)
    tensor, expected = Tensor.zeros(50, dtype="int32"), np.zeros(50)
    tensor[Tensor(positions)] = Tensor.arange(200_000)
    np.maximum.at(expected, positions, np.arange(200_000))
    assert_same(tensor, expected)


def test_narrow_index_dtypes_do_not_wrap():
    values = normal(300, 2)
    assert_same(Tensor(values)[Tensor([255, 0], dtype="uint8")], values[[255, 0]])
    assert_same(Tensor(values)[Tensor([-128, 127], dtype="int8")], values[[-128, 127]])


@pytest.mark.parametrize("key", [4, -5, (0, 5), [0, 4], np.array([-5]), (0, 0, 0, 0)], ids=str)
def test_constant_index_out_of_range_raises_when_written(key):
    with pytest.raises(IndexError):
        Tensor(BASE)[key]


@pytest.mark.parametrize("index", [4, -5, 2**40, -(2**63)])
def test_tensor_index_out_of_range_raises_on_every_read(index):
    result = Tensor(BASE)[Tensor([0, index], dtype="int64")].sum()
    for _ in range(2):
        with pytest.raises(IndexError, match=f"index {index} is out of range for an axis of size 4"):
            result.item()


def test_write_out_of_range_raises_and_keeps_earlier_values():
    tensor = Tensor(BASE)
    earlier = tensor.clone()
    tensor[Tensor([0, 10**6])] = 1.0
    with pytest.raises(IndexError, match="1000000"):
        tensor.numpy()
    assert_same(earlier, BASE)


def test_one_hot_refuses_negative_classes():
    with pytest.raises(IndexError, match="out of range for an axis of size 3"):
        Tensor([0, -1]).one_hot(3).numpy()
