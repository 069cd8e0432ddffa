"""A call that looks like the last one takes a shortcut, which must notice everything that has changed."""

import gc

import numpy as np
import pytest
from tensor.oracle import assert_close, assert_same, normal

import treadle as td
from treadle import Tensor
from treadle.lazy.history import LEAST_COMPACTED, Provenance

X, Y, W = (normal(4, 4, seed=seed) for seed in range(3))


@pytest.fixture
def weight():
    return Tensor(W)


@pytest.fixture
def affine(weight):
    jitted = td.jit(lambda x, y: x * weight + y)
    for _ in range(2):
        assert_close(jitted(Tensor(X), Tensor(Y)), X * W + Y)
    assert jitted._shortcut is not None
    return jitted


@pytest.mark.parametrize(
    ("given", "value"),
    [
        (lambda: Tensor(W), W),
        (lambda: Tensor(Y).T, Y.T),
        (lambda: Tensor(Y) * 2, Y * 2),
        (lambda: Tensor(Y[:1]), Y[:1]),
        (lambda: Tensor(Y.astype(np.float16)), Y.astype(np.float16)),
        (lambda: 3.0, 3.0),
    ],
)
def test_another_argument(affine, given, value):
    assert_close(affine(Tensor(X), given()), X * W + value)
    assert_close(affine(y=Tensor(Y), x=Tensor(X)), X * W + Y)


def test_wrong_arguments_are_refused(affine):
    with pytest.raises(TypeError, match="positional"):
        affine(Tensor(X))
    affine(Tensor(X), Tensor(Y))
    with pytest.raises(td.DeviceError):
        affine(Tensor(X), Tensor(Y, "CPU:1"))


def test_a_captured_tensor_is_read_anew_and_results_are_the_callers(affine, weight):
    first = affine(Tensor(X), Tensor(Y))
    weight += 1
    second = affine(Tensor(X), Tensor(Y))
    third = affine(Tensor(X), Tensor(Y))
    second += 1
    assert_close(first, X * W + Y)
    assert_close(second, X * (W + 1) + Y + 1)
    assert_close(third, X * (W + 1) + Y)


def test_gradients_flow_once_they_are_wanted(affine, weight):
    x = Tensor(X, requires_grad=True)
    affine(x, Tensor(Y)).sum().backward()
    assert_close(x.grad, W)
    affine(Tensor(X), Tensor(Y))
    weight.requires_grad = True
    affine(Tensor(X), Tensor(Y)).sum().backward()
    assert_close(weight.grad, X)


def test_settings_are_part_of_the_signature():
    jitted, x = td.jit(lambda x: x + int(Tensor.training)), Tensor(X)
    for mode in (0, 0, 1, 1, 0):
        with Tensor.train(bool(mode)):
            assert_close(jitted(x), X + mode)


def test_a_result_that_is_an_argument_or_comes_twice():
    jitted = td.jit(lambda x: (x, doubled := x * 2, doubled))
    for _ in range(3):
        same, first, second = jitted(Tensor(X))
        first += 1
        assert_same(same, X)
        assert_close(first, X * 2 + 1)
        assert_same(second, X * 2)


def test_indices_are_checked_on_every_call():
    jitted = td.jit(lambda x, rows: x[rows])
    for _ in range(2):
        assert_same(jitted(Tensor(X), Tensor([3, -4])), X[[3, 0]])
        with pytest.raises(IndexError, match="7"):
            jitted(Tensor(X), Tensor([1, 7]))


def test_a_long_chain_of_calls_remembers_its_start_in_bounded_memory():
    def trails():
        gc.collect()
        return sum(type(each) is Provenance for each in gc.get_objects())

    jitted, start, unrelated = td.jit(lambda x: x + 1), Tensor(X), Tensor(Y)
    before, x = trails(), start
    for _ in range(8 * LEAST_COMPACTED):
        x = jitted(x)
    assert trails() < 3 * before + 2 * LEAST_COMPACTED
    with pytest.raises(td.GradientError, match="history"):
        x.sum().gradient(start)
    with pytest.raises(td.GradientError, match="not computed from"):
        x.sum().gradient(unrelated)


def test_each_layers_state_remembers_exactly_the_weights_before_it():
    weights, side = [Tensor(W / 8) for _ in range(12)], [Tensor(Y) for _ in range(12)]
    states = [Tensor(X) for _ in range(24)]

    @td.jit
    def step(x):
        for layer, weight in enumerate(weights):
            x = states[2 * layer].assign(states[2 * layer] / 2 + x * weight).clone()
            states[2 * layer + 1].assign(x * side[layer])

    for steps in (1, LEAST_COMPACTED // 8):
        for _ in range(steps):
            step(Tensor(X))
        for layer in (2, 5, 11):
            for number, target in enumerate(weights + side):
                is_ancestor = number <= layer or number == 12 + layer
                with pytest.raises(td.GradientError, match="history" if is_ancestor else "not computed from"):
                    states[2 * layer + 1].sum().gradient(target)


def test_a_repeated_call_with_keywords_and_constants_notices_each_change():
    function = td.jit(lambda pair, *, scale, mode="add": pair[0] * scale + (pair[1] if mode == "add" else -pair[1]))
    generator = np.random.default_rng(0)
    calls = [(2, "add"), (2, "add"), (4, "add"), (4, "sub"), (4, "sub"), (0.0, "add"), (-0.0, "add"), (True, "add")]
    for scale, mode in calls * 2:
        a, b = generator.standard_normal(5, np.float32), np.full(5, -0.0, np.float32) if not scale else np.ones(5, "f")
        result = function([Tensor(a), Tensor(b)], scale=scale, mode=mode).numpy()
        assert result.tobytes() == (a * np.float32(scale) + (b if mode == "add" else -b)).tobytes()
