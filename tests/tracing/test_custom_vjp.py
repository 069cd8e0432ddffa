"""custom_vjp against closed forms, under every other transform."""

import functools

import numpy as np
import pytest
from tensor.oracle import assert_close, normal

import treadle as td
from treadle import Tensor

pytestmark = pytest.mark.usefixtures("on_ref")


@td.custom_vjp
def root(x):
    """The square root by Newton's method, in a loop that has no gradient; and the number of steps."""
    return td.while_loop(
        lambda state: ((state[0] * state[0] - x).abs() > 1e-6 * x).any(),
        lambda state: ((state[0] + x / state[0]) / 2, state[1] + 1),
        (x + 1, 0),
        50,
    )


def root_forward(x):
    y, steps = root.__wrapped__(x)
    return (y, steps), {"twice": y * 2}


root.defvjp(root_forward, lambda residuals, gradients: (gradients[0] / residuals["twice"],))


@td.custom_vjp
def scaled(x, w):
    return x * w


scaled.defvjp(lambda x, w: (scaled(x, w), (x, w)), lambda kept, g: (g * kept[1] * 2, g * kept[0] * 3))


def positive(*shape, seed=0):
    return np.abs(normal(*shape, seed=seed)) + 0.5


def total_root(x):
    return root(x)[0].sum()


def in_a_scan(x):
    return td.scan(lambda total, row: (total + total_root(row), None), 0.0, x)[0]


def by_backward(fn):
    def gradient(x):
        x = x.detach().requires_grad_()
        loss = fn(x)
        loss.item()
        loss.backward()
        return x.grad

    return gradient


GRADIENTS = {
    "grad": td.grad(total_root),
    "backward": by_backward(total_root),
    "jit of grad": td.jit(td.grad(total_root)),
    "grad of jit": td.grad(td.jit(total_root)),
    "dynamic": td.jit(td.grad(total_root), dynamic=True),
    "grad of dynamic": by_backward(td.jit(total_root, dynamic=True)),
    "vmap of grad": td.vmap(td.grad(total_root)),
    "grad of vmap": td.grad(lambda x: td.vmap(total_root)(x).sum()),
    "grad of two vmaps": td.grad(lambda x: td.vmap(td.vmap(total_root), 1)(x).sum()),
    "grad of scan": td.grad(in_a_scan),
    "dynamic scan": td.jit(td.grad(in_a_scan), dynamic=True),
    "scan of grad": lambda x: td.scan(lambda _, row: (None, td.grad(total_root)(row)), None, x)[1],
    "grad of vmap of scan": td.grad(lambda x: td.vmap(in_a_scan)(x).sum()),
    "sharded": lambda x: td.grad(total_root)(x.shard(("REF:0", "REF:1"), 0)),
}


@pytest.mark.parametrize("name", GRADIENTS)
def test_the_rule_serves_under_each_transform(name):
    for x in (positive(4, 3), positive(6, 5, seed=1)):
        assert_close(GRADIENTS[name](Tensor(x)), 0.5 / np.sqrt(x), 1e-5, 1e-5)


@pytest.mark.parametrize("name", ["jit of grad", "grad of vmap of scan", "dynamic scan"])
def test_compiled(name):
    x = positive(4, 3)
    with td.Context(DEV="CPU"):
        assert_close(GRADIENTS[name](Tensor(x)), 0.5 / np.sqrt(x), 1e-5, 1e-5)


@pytest.mark.parametrize("name", ["grad", "grad of jit", "grad of vmap", "grad of scan", "vmap of grad"])
def test_higher_derivatives_go_through_the_rule(name):
    x = positive(4, 3)
    second = td.grad(lambda x: GRADIENTS[name](x).sum())
    assert_close(second(Tensor(x)), -0.25 * x**-1.5, 1e-4, 1e-5)
    assert_close(td.grad(lambda x: second(x).sum())(Tensor(x)), 0.375 * x**-2.5, 1e-4, 1e-5)


def test_an_argument_that_examples_share_gets_the_sum_of_their_gradients():
    x, w = normal(4, 3), normal(3, seed=1)
    found = td.grad(lambda x, w: td.vmap(scaled, (0, None))(x, w).sum(), (0, 1))(Tensor(x), Tensor(w))
    assert_close(found[0], np.broadcast_to(2 * w, x.shape))
    assert_close(found[1], 3 * x.sum(0), 1e-5, 1e-5)


def test_nested_and_fixed_arguments():
    @functools.partial(td.custom_vjp, nondiff_argnums=(0, 2))
    def function(activation, pair, count, gain=2.0):
        return {"y": activation(pair["a"]) * pair["b"][0], "none": None, "unused": pair["a"] * gain}

    def backward(activation, count, size, gradients):
        assert gradients["none"] is None
        return {"b": None, "a": activation(gradients["y"]) * count * size + gradients["unused"]}, None

    function.defvjp(lambda *args: (function(*args), args[1]["a"].shape[0]), backward)

    def loss(pair):
        return function(Tensor.exp, pair, count=pair["a"].shape[0] + 1)["y"].sum()

    for gradient in (td.grad(loss), td.jit(td.grad(loss), dynamic=True), td.grad(td.jit(loss, dynamic=True))):
        for size in (3, 5):
            found = gradient({"a": Tensor(normal(size)), "b": [Tensor(normal(size))]})
            assert_close(found["a"], np.full(size, np.e * (size + 1) * size, np.float32), 1e-5)
            assert_close(found["b"][0], np.zeros(size, np.float32))


def test_without_a_gradient_it_costs_nothing():
    def fail(*_):
        raise AssertionError("a rule ran")

    def program(wrap):
        function = wrap(lambda x: (x.exp(), x.sin()))
        first, _second = function(x)
        return td.plan((first + 1).sum())

    def with_rules(fn):
        function = td.custom_vjp(fn)
        function.defvjp(fail, fail)
        return function

    with td.Context(DEV="CPU"):
        x = Tensor(normal(8), requires_grad=True)
        assert str(program(with_rules)) == str(program(lambda fn: fn))


@pytest.mark.parametrize("wrap", [lambda fn: fn, td.jit, td.vmap, lambda fn: lambda x: td.loop(8, lambda i: fn(x[i]))])
def test_the_forward_rule_repeats_the_random_numbers(wrap):
    def forward(x):
        noise = Tensor.rand(*x.shape)
        return x * noise, noise

    noisy = td.custom_vjp(lambda x: forward(x)[0])
    noisy.defvjp(forward, lambda noise, g: (g * noise,))
    x = Tensor.ones(8, 4).requires_grad_()
    y = wrap(noisy)(x)
    Tensor.rand(3)
    y.sum().backward()
    assert_close(x.grad, y.numpy())


def test_a_residual_that_is_an_argument_is_not_taken_for_the_result():
    reverse = td.custom_vjp(lambda x: x)
    reverse.defvjp(lambda x: (x, x), lambda x, g: (-g * x,))
    assert td.grad(td.grad(reverse))(Tensor(2.0)).item() == -1


def test_a_captured_tensor_cannot_lose_its_gradient():
    w = Tensor(normal(3), requires_grad=True)
    function = td.custom_vjp(lambda x: x * w)
    function.defvjp(lambda x: (x * w, None), lambda _, g: (g * w,))
    assert_close(td.grad(lambda x: function(x).sum())(Tensor.ones(3)), w.numpy())
    with pytest.raises(td.GradientError, match="captures a tensor"):
        function(Tensor.ones(3)).sum().backward()


@pytest.mark.parametrize(
    ("forward", "backward", "message"),
    [
        (lambda x: x, None, r"must return \(results, residuals\)"),
        (lambda x: (x[:2], None), None, r"results, float32\[3\], got float32\[2\]"),
        (None, lambda _, g: g, "must return a tuple"),
        (None, lambda _, g: (g.sum(),), r"None or float32\[3\] on REF for 'x'"),
        (None, lambda _, g: (g * Tensor.rand(3),), "nor draw random numbers"),
    ],
)
def test_wrong_rules_are_named(forward, backward, message):
    function = td.custom_vjp(lambda x: x * 2)
    with pytest.raises(td.GradientError, match="defvjp"):
        function(Tensor.ones(3))
    function.defvjp(forward or (lambda x: (x * 2, None)), backward or (lambda _, g: (g,)))
    with pytest.raises(td.TreadleError, match=message):
        td.grad(lambda x: function(x).sum())(Tensor.ones(3))
