"""Writes are made in place where that is proven safe, and nowhere else."""

import numpy as np
import pytest
from tensor.oracle import assert_close, assert_same, normal

import treadle as td
from treadle import Tensor, Variable


def bytes_allocated_by(action):
    td.counters.reset()
    before = td.counters.live_bytes
    action()
    return td.counters.peak_bytes - before


def targets(*tensors):
    return [repr(call).partition(" = ")[0] for call in td.plan(*tensors).calls]


@pytest.mark.parametrize("wrap", [lambda function: function, td.jit], ids=["plain", "jit"])
def test_a_cache_update_copies_nothing(wrap):
    expected = normal(4, 256, 16)
    cache = Tensor(expected)

    @wrap
    def step(key, position):
        cache[:, position] = key * 2
        return (cache[:, : position + 1] * key[:, None]).sum(2).max(1).realize()

    for position in (0, 255, 17):
        key = normal(4, 16, seed=position)
        expected[:, position] = key * 2
        td.counters.reset()
        before = td.counters.live_bytes
        best = step(Tensor(key), Variable("position", 0, 255).bind(position))
        assert td.counters.peak_bytes - before < expected.nbytes // 4
        assert_close(best, (expected[:, : position + 1] * key[:, None]).sum(2).max(1))
    assert_same(cache, expected)


def test_an_elementwise_update_takes_no_memory():
    values = normal(50, 70)
    x = Tensor(values)
    x -= x * 0.5
    assert targets(x) == ["input0"]
    assert bytes_allocated_by(x.realize) == 0
    assert_same(x, values / 2)


@pytest.mark.parametrize(
    "rearrange",
    [lambda x: x.T, lambda x: x[::-1] + 1, lambda x: x - x[0], lambda x: x @ x, lambda x: x + x.sum(1)],
    ids=["transpose", "flip", "first row", "square", "row sums"],
)
def test_assigning_what_reads_other_elements(rearrange):
    values = normal(257, 257)
    x = Tensor(values)
    assert_close(x.assign(rearrange(x)), rearrange(values.astype(float)), atol=2e-4)


def test_overlapping_slices():
    expected = normal(1000)
    x = Tensor(expected)
    for each in (x, expected):
        each[1:] = each[:-1]
        each[:-3] += each[3:]
    assert_same(x, expected)


def test_two_tensors_can_swap_values():
    first, second = normal(100), normal(100, seed=1)
    x, y = Tensor(first), Tensor(second)

    @td.jit
    def swap():
        kept = x.clone()
        x.assign(y + 1)
        y.assign(kept * 2)

    for _ in range(3):
        swap()
        first, second = second + 1, first * 2
        assert_same(x, first)
        assert_same(y, second)


def test_readers_of_the_old_value_run_before_the_write():
    values = normal(60, 60)
    x = Tensor(values)
    total = x.sum(0)
    x += 1
    assert targets(x, total) == ["result0", "input0"]
    assert bytes_allocated_by(lambda: x.realize(total)) < values.nbytes
    assert_close(total, values.sum(0))
    assert_same(x, values + 1)


def test_a_clone_and_a_pending_reader_survive_a_jitted_update():
    values = normal(40, 40)
    w = Tensor(values)
    step = td.jit(lambda: w.assign(w * 2).sum())
    for count in range(3):
        old, pending = w.clone(), w + 1
        step()
        assert_same(old, values * 2**count)
        assert_same(pending, values * 2**count + 1)
        assert_same(w, values * 2 ** (count + 1))
    del old
    assert bytes_allocated_by(step) < values.nbytes


def test_an_update_by_a_product_whose_sum_is_blocked():
    inputs, gradient, weights = normal(3001, 67), normal(3001, 131), normal(67, 131)
    w = Tensor(weights)
    w -= Tensor(inputs).T @ Tensor(gradient)
    (call,) = td.plan(w).calls
    roles = [axis.type for axis in call.axes]
    assert td.AxisType.LOOP in roles[roles.index(td.AxisType.REDUCE) :]
    assert targets(w) == ["input0"]
    assert_close(w, weights - inputs.T.astype(float) @ gradient, atol=5e-4)


def test_a_bad_index_leaves_every_input_as_it_was():
    values = normal(30)
    x = Tensor(values)

    @td.jit
    def step(indices):
        x.assign(x + 1)
        return x[indices]

    assert_same(step(Tensor([3, 29])), (values + 1)[[3, 29]])
    with pytest.raises(IndexError, match="index 30"):
        step(Tensor([3, 30]))
    np.testing.assert_array_equal(x.numpy(), values + 1)
