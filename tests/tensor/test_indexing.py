import numpy as np
import pytest
import torch
from tensor.oracle import assert_same, normal

from treadle import Context, Tensor

BASE = normal(4, 5, 6)
ROWS, GRID = np.array([3, -4, 1]), np.array([[0], [-1]])
KEYS = [
    np.s_[1], np.s_[-1, 2, -3], np.s_[1:3, ::2, ::-1], np.s_[..., 4:0:-3], np.s_[None, :, None, -100:100], np.s_[3:1],
    np.s_[()], np.s_[ROWS], np.s_[:, ROWS], np.s_[ROWS, GRID], np.s_[ROWS, :, GRID],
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


def test_an_integer_does_not_move_the_axes_of_a_tensor_index():
    values, index = normal(2, 5, 12, 6, 3), [5, 0, 2]
    found = Tensor(values)[1, :, 3:11:2, Tensor(index), 0:2]
    assert found.shape == (5, 4, 3, 2)
    assert_same(found, values[1][:, 3:11:2, index, 0:2])


def random_key(rng, shape):
    """Its arrays broadcast with each other, and choose no position twice."""
    items = []
    for size in shape:
        pair = rng.permutation(size)[:2]
        choices = [
            slice(None), slice(1, None, 2), int(pair[0]), int(pair[0]) - size, np.array(pair[0]), pair, pair[:, None],
            pair[:1], np.isin(np.arange(size), pair),
        ]  # fmt: skip
        items.append(choices[rng.integers(len(choices))])
    if rng.random() < 0.5:
        start = rng.integers(len(items) + 1)
        items[start : start + rng.integers(3)] = [...]
    for extra in (None, True):
        if rng.random() < 0.25:
            items.insert(rng.integers(len(items) + 1), extra)
    return tuple(items)


@Context(DEV="REF")
def test_random_keys_read_and_write_as_in_pytorch():
    rng, base = np.random.default_rng(0), normal(2, 3, 4, 5, 3)
    for trial in range(300):
        key = random_key(rng, base.shape)
        theirs = tuple(torch.from_numpy(item) if isinstance(item, np.ndarray) else item for item in key)
        ours, tensor, expected = with_tensors(key) if trial % 2 else key, Tensor(base), torch.tensor(base)
        assert_same(tensor[ours], expected[theirs], str(key))
        values = np.asarray(normal(*expected[theirs].shape, seed=1))
        tensor[ours], expected[theirs] = Tensor(values), torch.from_numpy(values)
        assert_same(tensor, expected, str(key))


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
