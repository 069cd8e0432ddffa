"""Equal fusion groups are put into standard form once, and each still works on its own data."""

import gc

import numpy as np
import pytest

import treadle as td
from treadle import Tensor, Variable, nn
from treadle.ir.node import Node
from treadle.lazy.evaluation import gather_work
from treadle.planner.standard import standard_kernel
from treadle.runtime.compiling import plan_for
from treadle.support.collector import collector_paused
from treadle.support.settings import settings

GENERATOR = np.random.default_rng(0)


def normal(*shape):
    return GENERATOR.standard_normal(shape, np.float32)


def test_an_optimiser_makes_a_kernel_for_each_shape_and_not_for_each_parameter():
    def kernels_made(count):
        parameters = [Tensor(normal(3, 5)) for _ in range(count)]
        optimiser = nn.optim.Adam(parameters)
        for each in parameters:
            each.grad = Tensor(normal(3, 5))
        standard_kernel.cache_clear()
        td.plan(*optimiser.schedule_step())
        return standard_kernel.cache_info().misses

    assert kernels_made(40) == kernels_made(20) < 10


@pytest.mark.parametrize("starts", [(0, 5, 2), (7, 1, 1), (3, 3, 6)])
def test_each_kernel_gets_the_starts_of_its_own_slices(starts):
    """The same starts meet in different orders, and reach addresses, guards and an index's value."""

    def pieces(x, padded, positions, places):
        first, second, third = (slice(place, place + 4) for place in places)
        return [
            x[first] - 2 * x[second],
            x[second] - 2 * x[first],
            x[third] - 2 * x[third],
            padded[third] * positions[first] + padded[second],
        ]

    x, places = normal(12), [Variable("start", 0, 7).bind(start) for start in starts]
    ours = pieces(Tensor(x), Tensor(x[:6]).pad((3, 3)), Tensor.arange(12), places)
    Tensor.realize(*ours)
    for actual, expected in zip(ours, pieces(x, np.pad(x[:6], 3), np.arange(12), starts), strict=True):
        np.testing.assert_allclose(actual.numpy(), expected, rtol=1e-6, atol=1e-6)


def test_a_planned_graph_is_freed_without_the_cycle_collector():
    def nodes():
        return sum(type(each) is Node for each in gc.get_objects())

    x = Tensor(normal(8, 8))
    _, recording, donations, *_ = gather_work([((x @ x).softmax() @ x).relu()._value])
    with collector_paused():
        before = nodes()
        assert plan_for(recording.graph, donations, settings()).calls
        assert nodes() <= before
