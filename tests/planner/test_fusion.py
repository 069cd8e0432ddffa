"""What shares a kernel, what is stored, and that the values are right either way."""

import numpy as np
import pytest
from tensor.oracle import assert_close, assert_same, normal

import treadle as td
from treadle import Tensor
from treadle.targets.target import runs_here, target_for

X, Y, W, BIAS = normal(37, 53), normal(37, 53, seed=1), normal(53, 53), normal(53)


def softmax(values, axis):
    powers = np.exp(values.astype(float))
    return powers / powers.sum(axis, keepdims=True)


ONE_KERNEL = {
    "elementwise chain": (lambda x, y, w, b: ((x + y) * b).tanh() - 1, np.tanh((X + Y) * BIAS) - 1),
    "elementwise into a sum": (lambda x, y, w, b: ((x - y).square() * b).sum(1), ((X - Y) ** 2 * BIAS).sum(1)),
    "views into a maximum": (lambda x, y, w, b: x.T[3::2].flip(1).reshape(5, -1).max(0),
                             X.T[3::2, ::-1].reshape(5, -1).max(0)),
    "padding into a sum": (lambda x, y, w, b: x.pad((2, 1), value=3.0).sum(1), X.sum(1) + 9),
    "concatenation into a sum": (lambda x, y, w, b: x.cat(y).sum(0), X.sum(0) + Y.sum(0)),
    "pieces that share work": (lambda x, y, w, b: ((z := x.exp()) + y).cat(z - y),
                               np.concatenate([np.exp(X) + Y, np.exp(X) - Y])),
    "windows into a maximum": (lambda x, y, w, b: x.unfold(1, 2, 1).max(2), np.maximum(X[:, 1:], X[:, :-1])),
    "elementwise after a sum": (lambda x, y, w, b: (x.sum(0) + b).relu(), np.maximum(X.sum(0) + BIAS, 0)),
    "matmul with an epilogue": (lambda x, y, w, b: (x @ w + b).relu() + y, np.maximum(X @ W + BIAS, 0) + Y),
    "matmul between transposes": (lambda x, y, w, b: (x @ w.T).T * 2, (X @ W.T).T * 2),
    "softmax of rows": (lambda x, y, w, b: (x + b).softmax(1), softmax(X + BIAS, 1)),
    "softmax of columns": (lambda x, y, w, b: x.softmax(0), softmax(X, 0)),
    "log softmax": (lambda x, y, w, b: x.log_softmax(1), np.log(softmax(X, 1))),
    "layer norm": (lambda x, y, w, b: x.layernorm() * b + y,
                   (X - X.mean(1, keepdims=True)) / np.sqrt(X.var(1, keepdims=True) + 1e-5) * BIAS + Y),
    "RMS norm": (lambda x, y, w, b: x * (x.square().mean(1, keepdim=True) + 1e-6).rsqrt() * b,
                 X / np.sqrt((X * X).mean(1, keepdims=True) + 1e-6) * BIAS),
    "variance": (lambda x, y, w, b: x.var(1), X.var(1, ddof=1)),
}  # fmt: skip


@pytest.mark.parametrize("name", ONE_KERNEL)
def test_one_kernel(name):
    expression, expected = ONE_KERNEL[name]
    result = expression(*map(Tensor, (X, Y, W, BIAS)))
    assert len(td.plan(result).calls) == 1
    assert_close(result, expected, atol=3e-5)


def test_a_large_softmax_is_one_threaded_kernel_with_no_stored_temporary():
    values = normal(301, 1031)
    with td.Context(THREADS=2):
        result = Tensor(values).softmax(1)
        plan = td.plan(result)
        assert [call.axes[0].type for call in plan.calls] == [td.AxisType.THREAD]
        assert plan.scratch_bytes < values.nbytes // 10
        assert_close(result, softmax(values, 1), atol=0)


def test_one_kernel_writes_three_outputs():
    arrays = [normal(41, 29, seed=seed) for seed in range(4)]
    results = []
    for weight, mean, square, gradient in (map(Tensor, arrays), arrays):
        mean, square = 0.9 * mean + 0.1 * gradient, 0.5 * square * square + gradient * gradient
        results.append([weight - mean / (square + 1), mean, square])
    (call,) = td.plan(*results[0]).calls
    assert (len(call.outputs), len(call.operands)) == (3, 4)
    Tensor.realize(*results[0])
    for actual, expected in zip(*results):
        assert_close(actual, expected)


def test_a_residual_is_stored_by_the_kernel_that_normalises_it():
    residual = Tensor(X) + Tensor(Y)
    result = residual.softmax(1)
    assert [len(call.outputs) for call in td.plan(residual, result).calls] == [2]
    residual.realize(result)
    assert_same(residual, X + Y)
    assert_close(result, softmax(X + Y, 1))


def test_a_matmul_with_two_readers_is_computed_once():
    product = Tensor(X) @ Tensor(W)
    rows, columns = product.max(1), product.max(0)
    assert sum("input" in repr(call) for call in td.plan(rows, columns).calls) == 1
    rows.realize(columns)
    assert_close(rows, (X @ W).max(1))
    assert_close(columns, (X @ W).max(0))


def test_a_costly_factor_is_stored_and_not_computed_for_every_column():
    result = Tensor(X).tanh() @ Tensor(W)
    assert ["tanh" in str(call) for call in td.plan(result).calls] == [True, False]
    assert_close(result, np.tanh(X) @ W)


def test_contiguous_stops_fusion():
    result = (Tensor(X) + 1).contiguous() * 2
    plan = td.plan(result)
    assert len(plan.calls) == 2 and plan.scratch_bytes >= X.nbytes
    assert_same(result, (X + 1) * 2)


def test_a_long_sum_is_shared_out_and_does_not_depend_on_the_threads():
    values, totals = normal(1_000_003), []
    named = "neon" if runs_here(target_for("neon", 1)) else "sse2"  # The host's code is the same for any THREADS.
    for threads in (1, 3):
        with td.Context(TARGET=named, THREADS=threads):
            total = Tensor(values).sum()
            roles = {axis.type for call in td.plan(total).calls for axis in call.axes}
            assert (td.AxisType.THREAD in roles) == (threads > 1)
            totals.append(total.item())
    assert totals[0] == totals[1] == pytest.approx(values.sum(dtype=float), abs=2e-3)


def test_opts_keep_their_kernel_when_its_expression_has_other_readers():
    x, w = Tensor(X), Tensor(W)
    opts = [td.Opt(td.OptOps.PADTO, "r0", 4), td.Opt(td.OptOps.SPLIT, "r0", (4, td.AxisType.UNROLL))]
    total = (x.exp() @ w).contiguous(opts=opts) + (x.exp() @ w).contiguous(opts=[]) + x.exp() @ w
    assert sum(call.opts == opts for call in td.plan(total).calls) == 1
    assert_close(total / 30, np.exp(X) @ W / 10)


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_each_large_matrix_that_one_row_streams_has_a_kernel_of_its_own(dtype):
    gate, up = (Tensor.empty(1536, 576, dtype=dtype) for _ in range(2))
    x = Tensor.empty(1, 576)
    assert len(td.plan(x.linear(gate.T).silu() * x.linear(up.T)).calls) == 2


def test_arithmetic_on_positions_keeps_a_negative_zero():
    expected = -0.0 - np.arange(3, dtype=np.float32)
    assert (-0.0 - Tensor.arange(3).float()).numpy().tobytes() == expected.tobytes()
