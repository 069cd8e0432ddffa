"""The differences from PyTorch that the docs list."""

import math

import pytest

import treadle as td
from treadle import Tensor, nn


@pytest.fixture(autouse=True)
def on_the_reference_device():
    with td.Context(DEV="REF"):
        yield


def test_defaults_are_tinygrads():
    assert Tensor.ones(1, 4, 6).max_pool2d(2).shape == (1, 4, 3)
    assert Tensor.ones(1, 4, 6).max_pool2d((2, 2)).shape == (1, 2, 3)
    assert nn.InstanceNorm(2).weight.shape == (2,)


def test_values_that_pytorch_refuses():
    assert Tensor.zeros(3).scatter(0, Tensor([-1]), Tensor([5.0])).tolist() == [0, 0, 5]
    for outside in (-0.5, 1.5):
        assert math.isnan(Tensor([outside]).binary_crossentropy(Tensor([1.0])).item())
    for weights in ([0.0, 0.0], [-1.0, 2.0], [math.nan, 1.0]):
        drawn = Tensor(weights).multinomial()
        with pytest.raises(IndexError):
            drawn.tolist()


def test_jit_replays_assign_but_not_rebinding():
    total = Tensor(0.0)
    state = {"rebound": total}

    @td.jit
    def step(x):
        total.assign(total + x)
        state["rebound"] = total + x

    step(Tensor(1.0))
    traced = state["rebound"]
    step(Tensor(1.0))
    assert total.item() == 2 and state["rebound"] is traced
