"""A jitted function packs the weights that it captures once, and never uses a stale copy."""

import numpy as np
import pytest

import treadle as td
from treadle import Tensor
from treadle.runtime.packing import Packing


@pytest.fixture
def packings(monkeypatch):
    """The distinct lists of copies that calls have used."""
    found, copies = [], Packing.copies

    def noted(self, inputs):
        own = copies(self, inputs)
        found.extend([own] * all(own is not each for each in found))
        return own

    monkeypatch.setattr(Packing, "copies", noted)
    return found


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def check(result, expected):
    np.testing.assert_allclose(result.numpy(), expected, atol=1e-4)


def test_weights_are_packed_again_only_when_they_change(packings):
    x, w = normal(33, 70), normal(64, 70)
    weight = Tensor(w)
    function = td.jit(lambda x: x @ weight.T)
    for _ in range(3):
        check(function(Tensor(x)), x @ w.T)
    assert len(packings) == 1
    weight[5] = w[5] = 2
    weight.realize()
    check(function(Tensor(x)), x @ w.T)
    td.jit(lambda: weight.assign(weight * 0.5))()
    check(function(Tensor(x)), x @ w.T * 0.5)
    assert len(packings) == 3


def test_a_weight_that_another_library_shares_is_read_on_every_call():
    x, w = normal(33, 70), normal(70, 64)
    weight = Tensor(w)
    function = td.jit(lambda x: x @ weight)
    check(function(Tensor(x)), x @ w)
    shared = np.from_dlpack(weight)
    shared *= 2
    check(function(Tensor(x)), x @ weight.numpy())


def test_arguments_and_written_weights_are_not_packed_ahead(packings):
    x, w = normal(33, 70), normal(70, 64)
    weight = Tensor(w)
    check(td.jit(lambda x, w: x @ w)(Tensor(x), weight), x @ w)
    check(td.jit(lambda x: (x @ weight, weight.assign(weight + 1))[0])(Tensor(x)), x @ w)
    with td.Context(PACK=0):
        check(td.jit(lambda x: x @ weight)(Tensor(x)), x @ (w + 1))
    assert not packings


def test_gradients_flow_through_a_function_with_packed_weights(packings):
    x, w = normal(33, 70), normal(70, 64)
    weight, inputs = Tensor(w, requires_grad=True), Tensor(x, requires_grad=True)
    td.jit(lambda x: x @ weight)(inputs).sum().backward()
    check(weight.grad, x.T @ np.ones((33, 64)))
    check(inputs.grad, np.ones((33, 64)) @ w.T)
    assert len(packings) == 1


@pytest.mark.parametrize("dynamic", [False, True])
def test_constant_arguments_are_packed_once_each_and_others_on_every_call(packings, dynamic):
    x, weights = normal(33, 70), [normal(70, 64), -normal(70, 64)]
    constants = [td.from_dlpack(each, constant=True) for each in weights]
    function = td.jit(lambda x, w: x @ w, dynamic=dynamic)
    for w, constant in [*zip(weights, constants)] * 2:
        check(function(Tensor(x), constant), x @ w)
    assert len(packings) == 2
    shared = td.from_dlpack(changing := normal(70, 64))
    for _ in range(2):
        changing += 1
        check(function(Tensor(x), shared), x @ changing)
