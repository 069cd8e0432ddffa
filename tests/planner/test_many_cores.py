"""Reductions with few outputs have work for every core of a large machine."""

import math

import numpy as np
import pytest

import treadle as td
from treadle import AxisType, Context, Tensor

rng = np.random.default_rng(0)


def decoding(q, k, v):
    if isinstance(q, Tensor):
        return (q @ k.transpose(-1, -2)).softmax(-1) @ v
    powers = np.exp(q @ k.swapaxes(-1, -2))
    return powers / powers.sum(-1, keepdims=True) @ v


WORK = {
    "column sums": (lambda x: x.sum(0), [(16_411, 256)]),
    "row maxima": (lambda x: x.max(1), [(8, 300_007)]),
    "decoding": (decoding, [(4, 1, 64), (4, 8_009, 64), (4, 8_009, 64)]),
    "a weight's gradient": (lambda x, y: x.T @ y, [(20_011, 24), (20_011, 40)]),
}


@pytest.mark.parametrize("name", WORK)
def test_each_pass_over_the_inputs_fills_64_cores(name):
    function, shapes = WORK[name]
    arrays = [rng.standard_normal(shape).astype(np.float32) for shape in shapes]
    tensors = [Tensor(array).realize() for array in arrays]
    with Context(THREADS=64):
        calls = td.plan(function(*tensors)).calls
        first, second = function(*tensors).numpy(), function(*tensors).numpy()
    tasks = [math.prod(axis.size for axis in call.axes if axis.type is AxisType.THREAD) for call in calls]
    busy_shares = [count / (64 * math.ceil(count / 64)) for count in tasks]
    assert sum(share >= 0.85 for share in busy_shares) == (2 if name == "decoding" else 1), tasks
    expected = function(*(array.astype(np.float64) for array in arrays))
    np.testing.assert_allclose(first, expected, atol=1e-5 * abs(expected).max())
    np.testing.assert_array_equal(first, second)


def task_count(function, *shapes):
    tensors = [Tensor(np.ones(shape, np.float32)).realize() for shape in shapes]
    with Context(THREADS=64):
        (call,) = td.plan(function(*tensors)).calls
        return math.prod(axis.size for axis in call.axes if axis.type is AxisType.THREAD)


def test_a_small_kernel_takes_few_of_64_cores():
    assert 2 <= task_count(Tensor.matmul, (64, 64), (64, 64)) <= 16
    assert 2 <= task_count(Tensor.relu, (50_000,)) <= 16
    assert task_count(Tensor.matmul, (512, 512), (512, 512)) % 64 == 0
