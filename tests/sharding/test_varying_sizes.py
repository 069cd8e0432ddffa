"""Sizes that vary on a group, along the axis that is split or along another."""

import itertools

import numpy as np
import pytest
from fuzz.shardings import group
from sharding.varying import check_steps
from tensor.oracle import assert_close, assert_same, normal

import treadle as td
from treadle import Tensor, Variable

THREE = group("REF", 3)


@pytest.mark.parametrize(("kind", "style"), [("CPU", "data"), ("CPU", "tensor"), ("REF", "parameters")])
def test_steps_on_new_batches_and_lengths_compile_nothing(kind, style):
    with td.Context(DEV=kind):
        check_steps(group(kind, 3), style)


def test_sharded_arguments_of_new_sizes_compile_and_move_nothing():
    devices, jitted = group("CPU", 2), td.jit(lambda x: (x[:, 1:] * 2).cumsum(1), dynamic=True)
    for number, shape in enumerate([(5, 3), (8, 4)]):
        x = Tensor(data := normal(*shape)).shard(devices, 0).realize()
        td.counters.reset()
        result = jitted(x)
        assert td.counters.transfers == 0 and (number == 0 or td.counters.compiled == 0)
        assert result.placement == x.placement
        assert_close(result, (data[:, 1:] * 2).cumsum(1))


FUNCTIONS = {
    "sum": lambda x: x.sum(0),
    "flatten": lambda x: x.reshape(-1),
    "swapped sizes": lambda x: x.reshape(x.shape[1], x.shape[0]),
    "slice": lambda x: x[1:, :-1],
    "transpose": lambda x: x @ x.T,
    "gather": lambda x: x[[1, 0]],
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_every_split_of_every_size_is_right(name):
    jitted = td.jit(lambda x, axis: FUNCTIONS[name](x).shard(THREE, axis), dynamic=True)
    for shape, axis, new_axis in itertools.product([(2, 5), (7, 3), (20, 2)], (0, 1), (0, -1)):
        for sizes in (None, (1, 0, shape[axis] - 1)):
            x = Tensor(data := normal(*shape), "REF").shard(THREE, axis, sizes)
            assert_close(jitted(x, new_axis), FUNCTIONS[name](data), atol=1e-5)


def test_given_sizes_may_vary_and_must_add_up():
    jitted = td.jit(lambda x, y: x.shard(THREE, 0, (1, y.shape[0], 2)), dynamic=True)
    for size in (2, 4):
        result = jitted(Tensor(data := normal(size + 3), "REF"), Tensor.zeros(size))
        assert result.placement == (0, (1, size, 2))
        assert_same(result, data)
    with pytest.raises(td.ShapeError, match=r"add up to 9, got \(1, 2, 2\)"):
        jitted(Tensor.zeros(9, device="REF"), Tensor.zeros(2))


@pytest.mark.parametrize("kind", ["REF", "CPU"])
def test_an_axis_of_a_variable_size_is_split(kind):
    data = normal(9, 2)
    for size in (7, 1, 0):
        x = Tensor(data, kind)[: Variable("n", 0, 9).bind(size)].shard(group(kind, 3), 0).realize()
        assert x.placement == (0, tuple(map(len, np.array_split(data[:size], 3))))
        assert_same(x.assign(x * 2), data[:size] * 2)
        assert_close(x.sum(0), 2 * data[:size].sum(0))
