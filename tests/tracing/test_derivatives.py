"""jvp, vjp and Jacobians against torch.func, and forward mode against reverse mode."""

import numpy as np
import pytest
import torch
from tensor.composite_methods import COMPOSITE_CASES
from tensor.methods import BASIC_CASES, RANDOM
from tensor.oracle import assert_close, normal
from tracing.test_custom_vjp import in_a_scan, positive, root, total_root

import treadle as td
from treadle import Tensor
from treadle.passes.autodiff import forward, rules
from treadle.support.tree import flatten_tree

pytestmark = pytest.mark.usefixtures("on_ref")


def leaves_of(tree):
    flatten_tree(tree, leaves := [])
    return leaves


def assert_trees_close(ours, theirs, tolerance=1e-4):
    assert flatten_tree(ours, []) == flatten_tree(theirs, [])
    for own, other in zip(leaves_of(ours), leaves_of(theirs)):
        assert_close(own, other.numpy(), tolerance, tolerance)


def test_both_modes_cover_the_same_ops():
    assert set(forward.RULES) == set(rules.RULES)


def test_the_tangents_of_all_methods_are_the_transposes_of_their_gradients():
    """<J v, u> = <v, J^T u>. The gradients are checked against PyTorch with the methods."""
    rng, checked = np.random.default_rng(0), 0

    def like(tensors):
        return [Tensor(rng.standard_normal(each.shape), dtype=each.dtype).to(each.device) for each in tensors]

    def terms(left, right):
        return np.concatenate([(a.numpy().astype(np.float64) * b.numpy()).ravel() for a, b in zip(left, right)])

    cases = [*BASIC_CASES, *COMPOSITE_CASES]
    slow = {case.method: case for case in cases if case.method in ("grid_sample", "qr", "svd")}  # One case of each.
    for case in (case for case in cases if slow.get(case.method, case) is case):
        inputs = [Tensor(make(rng)) for make in case.inputs]
        floats = [each for each in inputs if each.dtype.is_float]
        if case in RANDOM or not any(each.numel() for each in floats):
            continue

        def function(*floats, case=case, inputs=inputs):
            given = iter(floats)
            results = leaves_of(case.ours(*((next(given) if each.dtype.is_float else each).clone() for each in inputs)))
            return [each for each in results if isinstance(each, Tensor) and each.dtype.is_float]

        results, pull_back = td.vjp(function, *floats)
        if results:
            tangents, gradients = like(floats), like(results)
            pushed = terms(td.jvp(function, floats, tangents)[1], gradients)
            pulled = terms(tangents, pull_back(gradients))
            epsilon = 1e-2 if any(each.dtype.itemsize == 2 for each in [*floats, *results]) else 1e-5
            assert abs(pushed.sum() - pulled.sum()) <= epsilon * (1 + np.abs(pushed).sum()), case.method
            checked += 1
    assert checked > 200


def network(weights, x):
    hidden = (x @ weights["w"] + weights["b"]).tanh()
    return {"y": hidden.softmax(-1) * x.prod(), "rest": (hidden.cumsum(0).sum(), (x * x).cumprod(1))}


def arguments(convert, seed=0):
    weights = {"w": convert(normal(3, 4, seed=seed)), "b": convert(normal(4, seed=seed))}
    return weights, convert(normal(2, 3, seed=seed))


WRAPS = {"plain": lambda fn: fn, "jit": td.jit, "dynamic": lambda fn: td.jit(fn, dynamic=True)}


@pytest.mark.parametrize("wrap", WRAPS.values(), ids=WRAPS)
def test_jvp_and_vjp_match_pytorch(wrap):
    ours, theirs = ((arguments(convert), arguments(convert, 1)) for convert in (Tensor, torch.tensor))
    expected = torch.func.jvp(network, *theirs)
    assert_trees_close(wrap(lambda *args: td.jvp(network, *args))(*ours), expected)
    assert_trees_close(td.jvp(wrap(network), *ours), expected)

    def pulled(vjp, primals, others):
        results, pull_back = vjp(network, *primals)
        return results, pull_back(network(*others))

    assert_trees_close(wrap(lambda *args: pulled(td.vjp, *args))(*ours), pulled(torch.func.vjp, *theirs))


@pytest.mark.parametrize("wrap", [WRAPS["plain"], WRAPS["dynamic"]], ids=["plain", "dynamic"])
@pytest.mark.parametrize(("name", "argnums"), [("jacfwd", 0), ("jacrev", (1, 0)), ("hessian", (0, 1))])
def test_jacobians_match_pytorch(name, argnums, wrap):
    expected = getattr(torch.func, name)(network, argnums)(*arguments(torch.tensor))
    assert_trees_close(wrap(getattr(td, name)(network, argnums))(*arguments(Tensor)), expected)


def recurrence(scan):
    def function(w, xs):
        def step(carry, x):
            hidden, late = carry
            return ((hidden @ w + x).tanh(), late * 0.5 + hidden), late.sin()

        (hidden, late), ys = scan(step, (xs[0] * 0 + 1, xs[0].detach()), xs)
        return (hidden * late).sum() + (ys * ys).sum()

    return function


def unrolled(step, carry, xs):
    ys = []
    for x in xs:
        carry, y = step(carry, x)
        ys.append(y)
    return carry, torch.stack(ys)


@pytest.mark.parametrize("outer", ["jacfwd", "jacrev"])
@pytest.mark.parametrize("inner", ["jacfwd", "jacrev"])
@pytest.mark.parametrize("is_checkpointed", [False, True])
def test_second_derivatives_of_a_scan(outer, inner, is_checkpointed):
    w, xs = normal(2, 2), normal(5, 2)
    ours = recurrence(lambda *args: td.scan(*args, checkpoint=is_checkpointed))
    found = getattr(td, outer)(getattr(td, inner)(ours), (0, 1))(Tensor(w), Tensor(xs))
    expected = torch.func.jacrev(torch.func.grad(recurrence(unrolled)), (0, 1))(torch.tensor(w), torch.tensor(xs))
    assert_trees_close(found, expected)


def test_forward_mode_goes_through_a_while_loop():
    x = positive(4)
    assert_close(td.jacfwd(lambda x: root.__wrapped__(x)[0])(Tensor(x)), np.diag(0.5 / np.sqrt(x)), 1e-3, 1e-3)


@pytest.mark.parametrize("function", [total_root, in_a_scan, lambda x: td.vmap(total_root)(x).sum()])
def test_forward_mode_transposes_a_custom_rule(function):
    x = positive(3, 2)
    assert_close(td.jacfwd(function)(Tensor(x)), 0.5 / np.sqrt(x))
    expected = np.diag(-0.25 * x.ravel() ** -1.5).reshape(3, 2, 3, 2)
    for second in (td.hessian(function), td.jacfwd(td.jacfwd(function)), td.jacrev(td.jacfwd(function))):
        assert_close(second(Tensor(x)), expected)


def test_complex_values_in_rules_loops_and_checkpoints():
    """A rule gets and gives gradients in PyTorch's convention."""
    square = td.custom_vjp(lambda z: z * z)
    square.defvjp(lambda z: (square(z), z), lambda z, g: (2 * g * z.conj(),))

    def ours(x):
        step = td.checkpoint(lambda z, _: (square(z) / (z + 3j), None))
        return td.fft.fft(td.scan(step, x * (1 + 2j), length=2)[0]).abs()

    def theirs(x):
        z = x * (1 + 2j)
        for _ in range(2):
            z = z * z / (z + 3j)
        return torch.fft.fft(z).abs()

    x = positive(3)
    for name in ("jacfwd", "jacrev", "hessian"):
        assert_trees_close(getattr(td, name)(ours)(Tensor(x)), getattr(torch.func, name)(theirs)(torch.tensor(x)))


def test_a_rule_that_cannot_be_transposed_is_named():
    double = td.custom_vjp(lambda x: x * 2)
    double.defvjp(lambda x: (x * 2, None), lambda _, g: (g.detach() * 2,))
    with pytest.raises(td.GradientError, match=r"backward rule of <lambda>, but it detaches"):
        td.jvp(double, (1.0,), (1.0,))


def test_compiled_with_a_custom_kernel_and_on_a_group():
    @td.custom_kernel
    def sine(k, x):
        y = k.output(x.shape)
        y[...] = x.sin()
        return y

    sine.gradient(lambda gradient, _, x: gradient * x.cos())
    x, t, w = normal(4, 3), normal(4, 3, seed=1), normal(3, 2)
    with td.Context(DEV="CPU"), td.no_grad():
        primals = [Tensor(x).shard(("CPU:0", "CPU:1"), 0), Tensor(w).to(("CPU:0", "CPU:1"))]
        found = td.jvp(lambda x, w: sine(x) @ w, primals, [Tensor(t).shard(("CPU:0", "CPU:1"), 0), None])[1]
        assert_close(found, np.cos(x) * t @ w)


def test_the_tangent_of_a_product_is_two_products():
    with td.Context(DEV="CPU"):
        a, b, c, d = (Tensor(normal(64, 64, seed=seed)) for seed in range(4))
        assert str(td.plan(td.jvp(Tensor.matmul, (a, b), (c, d))[1])).count("kernel matmul") == 2


def test_a_pull_back_serves_later_traces_and_keeps_its_history():
    """Each step multiplies by the Jacobian's diagonal, so the result is sum(cos(x) ** 3)."""

    def function(x):
        y, pull_back = td.vjp(Tensor.sin, x * 1)
        last = td.scan(lambda v, _: (pull_back(v)[0], None), y * 0 + 1, length=2)[0]
        return td.jit(pull_back)(last)[0].sum()

    x = normal(3)
    for gradient in (td.grad(function), td.jit(td.grad(function))):
        assert_close(gradient(Tensor(x)), -3 * np.cos(x) ** 2 * np.sin(x))
    y, pull_back = td.vjp(lambda x: x.exp().realize().sin(), Tensor(x))
    assert_close(y, np.sin(np.exp(x)))
    assert_close(found := pull_back(Tensor.ones(3))[0], np.cos(np.exp(x)) * np.exp(x))
    assert not y.requires_grad and not found.requires_grad


def test_a_pull_back_keeps_the_values_that_were_used():
    with td.Context(DEV="CPU"):
        x, mask = Tensor.ones(50), (Tensor(normal(50)) > 0).realize()
        y, pull_back = td.vjp(lambda x: mask.where(x, 0), x)
        expected = y.numpy()
        mask.assign(~mask).realize()
        assert_close(pull_back(x)[0], expected)


def test_backward_reaches_what_a_derivative_captured():
    w, x = Tensor(normal(3), requires_grad=True), normal(3, seed=1)
    td.hessian(lambda x: (w * x**3).sum())(Tensor(x)).sum().backward()
    assert_close(w.grad, 6 * x)


def test_a_jacobian_runs_its_function_once():
    x = Tensor.ones(5)
    jacobian, y = td.jacfwd(lambda x: (y := x * Tensor.rand(5) * x.sum().item(), y), has_aux=True)(x)
    assert_close(jacobian, np.diag(y.numpy()))


def test_numbers_arrays_integers_and_aux():
    (value, aux), found = td.value_and_grad(lambda p: (p[0] * p[2].sum(), "aux"), has_aux=True)((2.0, None, np.ones(2)))
    assert (value.item(), aux, found[0].item(), found[1], found[2].tolist()) == (4, "aux", 2, None, [2, 2])
    y, tangent, aux = td.jvp(lambda x, n: ((x * n, n), "aux"), (3.0, Tensor(2)), (1.0, None), has_aux=True)
    assert [each.item() for each in (*y, *tangent)] == [6, 2, 2, 0] and aux == "aux"


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: td.jvp(Tensor.sin, x, x), td.ArgumentError, "as tuples"),
        (lambda x: td.jvp(Tensor.sin, (x,), (x, x)), td.ArgumentError, r"a nest of \['tangents\[0\]'\]"),
        (lambda x: td.jvp(Tensor.sin, (x,), (x[1:],)), td.ShapeError, r"'tangents\[0\]' to be float32\[3\]"),
        (lambda x: td.vjp(Tensor.sin, x)[1](x.half()), td.DTypeError, r"'gradients' to be float32\[3\]"),
        (lambda x: td.jacrev(Tensor.argmax)(x), td.DTypeError, "for 'result'"),
        (lambda x: td.jacfwd(Tensor.sin, 1)(x), td.ArgumentError, "jacfwd got argnums=1"),
        (lambda x: td.grad(Tensor.sin, has_aux=True)(x), td.ArgumentError, "returns a pair"),
    ],
)
def test_mistakes_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call(Tensor.ones(3))


@pytest.mark.parametrize("read", [lambda x: x.item(), lambda x: np.sin(x.numpy()), lambda x: (x, [x.item()])])
@pytest.mark.parametrize("name", ["grad", "jacfwd", "jacrev", "hessian", "jvp", "vjp"])
def test_a_result_that_was_read_is_refused_and_gets_no_zeros(name, read, on_ref):
    x = Tensor(2.0)
    calls = {"jvp": lambda: td.jvp(read, (x,), (x,)), "vjp": lambda: td.vjp(read, x)}
    with pytest.raises(td.DTypeError, match=f"{name} needs a function that returns tensors"):
        calls.get(name, lambda: getattr(td, name)(read)(x))()
