"""Whose history is kept, where gradients go, and the structure of a convolution's."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from tensor.oracle import assert_close, normal

import treadle as td
from treadle import Tensor
from treadle.ir.ops import COMPARISONS, Kind, Op
from treadle.kernel.ir.work import operations
from treadle.passes.autodiff.rules import RULES

X, W = normal(5, 7), normal(7, 3)


def test_every_op_that_gives_floats_has_a_rule():
    exempt = {
        Op.DETACH,
        Op.FMA,
        Op.LDEXP,
        Op.BLOCK_PREFIX,
        Op.CHECK,
        Op.PRINT,
        Op.SORT,
        Op.SEARCH,
        Op.AND,
        Op.OR,
        Op.XOR,
        Op.SHL,
        Op.SHR,
        *COMPARISONS,
    }
    assert {op for op in Op if op.kind not in (Kind.LEAF, Kind.CALL, Kind.OUTPUT)} - exempt == set(RULES)


def test_equal_expressions_are_different_targets():
    x = Tensor(X)
    a, b = x * 2, x * 2
    for found, expected in zip((a + 3 * b.clone()).sum().gradient(a, b, x), (1, 3, 8)):
        assert_close(found, np.full_like(X, expected))


def test_history_survives_computing_if_it_leads_to_a_leaf():
    w = Tensor(W, requires_grad=True)
    loss = (Tensor(X) @ w).realize().square().sum()
    loss.item()
    assert loss.backward().backward() is loss
    assert_close(w.grad, 4 * X.T @ X @ W, atol=1e-4)
    assert not w.grad.requires_grad


def test_dropped_history_is_an_error_only_where_it_matters():
    x, other = Tensor(X), Tensor(X)
    far = x
    for _ in range(1500):
        far = (far * 1).realize()
    for lost in (far, td.jit(lambda t: t * 2)(x)):
        with pytest.raises(td.GradientError, match="dropped"):
            (lost + x).sum().gradient(x)
        assert_close((lost * other).sum().gradient(other)[0], lost.numpy())
    with pytest.raises(td.GradientError, match="not computed from"):
        x.sum().gradient(other)


def test_no_grad_stops_values_and_views():
    w = Tensor(W, requires_grad=True)
    with td.no_grad():
        stopped = [w * 2, w.T.T]
    assert not any(each.requires_grad for each in stopped)
    (w + stopped[0] + stopped[1]).sum().backward()
    assert_close(w.grad, np.ones_like(W))


@pytest.mark.parametrize("wrap", [lambda f: f, td.jit], ids=["plain", "jit"])
@pytest.mark.parametrize("is_view", [False, True])
def test_assigning_to_a_leaf_starts_a_new_history(wrap, is_view):
    w = (Tensor(W.ravel()).reshape(7, 3) if is_view else Tensor(W)).requires_grad_()

    @wrap
    def step():
        w.grad = None
        w.square().sum().backward()
        w.assign(w - 0.25 * w.grad)

    for _ in range(3):
        step()
    assert_close(w, W / 8)
    assert_close(w.grad, W / 2)


def test_jitted_calls_accumulate_into_captured_tensors_and_arguments():
    w, traces = Tensor(W, requires_grad=True), []

    @td.jit
    def accumulate(x):
        traces.append(x)
        (x @ w).sum().backward()

    for _ in range(4):
        accumulate(x := Tensor(X, requires_grad=True))
        assert_close(x.grad, np.ones((5, 3)) @ W.T)
    assert_close(w.grad, 4 * X.T @ np.ones((5, 3)))
    assert len(traces) == 2
    w.requires_grad, w.grad = False, None
    accumulate(x)
    assert w.grad is None
    with pytest.raises(td.TraceError, match="computed outside"):
        w.requires_grad = True
        accumulate(x * 2)


def test_a_tensor_that_is_both_argument_and_captured_gets_both_gradients():
    w = Tensor(W, requires_grad=True)
    td.jit(lambda same: (same * 2 + w * 3).sum().backward())(w)
    assert_close(w.grad, np.full_like(W, 5))


def test_results_of_jitted_functions_can_be_differentiated():
    w = Tensor(W, requires_grad=True)
    layer = td.jit(lambda x: (x @ w).tanh())
    layer(Tensor(X)).sum().backward()
    slope = 1 - np.tanh(X @ W) ** 2
    assert_close(w.grad, X.T @ slope)
    for function in (td.grad(lambda x: layer(x).sum()), td.jit(td.grad(lambda x: layer(x).sum()))):
        assert_close(function(Tensor(X)), slope @ W.T)


def test_grad_nests_takes_trees_and_leaves_no_history():
    third = td.grad(td.grad(td.grad(lambda x: x.sin().realize())))(Tensor(0.3))
    assert_close(third, -np.cos(0.3))
    assert not third.requires_grad
    tree, scale = td.grad(lambda p, s: (p["a"] * s).sum(), (0, 1))({"a": Tensor(X), "b": Tensor(W)}, Tensor(2.0))
    assert_close(tree["a"], np.full_like(X, 2))
    assert_close(tree["b"], 0 * W)
    assert_close(scale, X.sum())


def test_gradients_flow_through_writes():
    def program(x, zeros):
        y = zeros + x
        y[1:3] = y[3:5].clone() * x[0]
        y.T[::2] *= 3
        y[[0, 4]] = x[1:3].exp()
        return (y * y).sum() + sum(x[row].sum() * row for row in (0, 2, 3, 3))

    ours, theirs = Tensor(X), torch.tensor(X, requires_grad=True)
    program(theirs, 0).backward()
    assert_close(program(ours, 0).gradient(ours)[0], theirs.grad, rtol=1e-4)


@pytest.mark.long
def test_random_convolutions_and_their_first_two_gradients_match_pytorch():
    rng = np.random.default_rng(0)
    for trial in range(90):
        rank, groups, is_transposed = int(rng.integers(1, 4)), int(rng.integers(1, 3)), trial % 3 == 0
        most = 5 if rank < 3 else 4  # The reference evaluator forms every window, which in three dimensions is a lot.
        ranges = [(1, most), (1, most - 1), (1, 3), (0, 2)]
        taps, stride, dilation, padding = (rng.integers(*ends, rank).tolist() for ends in ranges)
        inputs, outputs = rng.integers(1, 3, 2).tolist()
        sizes = [(tap - 1) * gap + int(rng.integers(1, 4)) + 2 * is_transposed for tap, gap in zip(taps, dilation)]
        first = (groups * inputs, outputs) if is_transposed else (groups * outputs, inputs)
        arrays = [rng.standard_normal(shape) for shape in [(2, groups * inputs, *sizes), (*first, *taps)]]
        options = {"groups": groups, "stride": stride, "dilation": dilation, "padding": padding}
        name = "conv_transpose" if is_transposed else "conv"
        theirs = [torch.tensor(each, requires_grad=True) for each in arrays]
        value = getattr(F, f"{name}{rank}d")(*theirs, **options)
        slopes = torch.autograd.grad(value.square().sum(), theirs, create_graph=True)
        expected = [value, *slopes, *torch.autograd.grad(slopes[0].sin().sum(), theirs)]
        ours = [Tensor(each, "CPU" if trial < 4 else "REF") for each in arrays]
        value = getattr(Tensor, f"{name}2d")(*ours, **options)
        slopes = value.square().sum().gradient(*ours)
        Tensor.realize(*(found := [value, *slopes, *slopes[0].sin().sum().gradient(*ours)]))
        for result, wanted in zip(found, expected):
            assert_close(result, wanted.detach(), name=f"{trial}: {options}")


@pytest.mark.parametrize(("taps", "stride"), [(3, 1), (3, 2), (1, 2), (4, 4)])
def test_the_input_gradient_takes_the_work_of_the_convolution_and_copies_no_windows(taps, stride):
    x, w = Tensor.empty(2, 32, 64, 64), Tensor.empty(32, 32, taps, taps)
    y = x.conv2d(w, stride=stride)
    with td.Context(NOOPT=1):
        plan = td.plan(*y.gradient(x, gradient=Tensor.empty(y.shape)))
    assert sum(operations(call._call.kernel, {}) for call in plan.calls) < 1.2 * 2 * y.numel() * 32 * taps**2
    assert plan.scratch_bytes < 1.5 * x.nbytes()


def test_the_gradient_of_one_element_from_each_row_is_fused_into_what_computed_the_rows():
    values, labels = normal(300, 100), np.random.default_rng(0).integers(100, size=300)
    x, theirs = Tensor(values), torch.tensor(values, requires_grad=True)
    (gradient,) = x.log_softmax(1).nll_loss(Tensor(labels)).gradient(x)
    assert not any("scatter" in call.name for call in td.plan(gradient).calls)
    F.nll_loss(theirs.log_softmax(1), torch.tensor(labels)).backward()
    assert_close(gradient, theirs.grad)
