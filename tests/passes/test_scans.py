"""Scans over lanes and blocks, and scans by a user's function."""

import numpy as np
import pytest
from tensor.oracle import assert_close, assert_same, normal

import treadle as td
from treadle import Context, Tensor, Variable
from treadle.kernel.ir.stages import GRID, of_type, volume


def tasks(call):
    return volume(of_type(call._kernel.axes, *GRID))


@pytest.mark.parametrize(("shape", "axis"), [((20_011,), 0), ((9000, 3), 0), ((7, 301), 1)])
def test_a_running_sum_is_as_accurate_as_one_chain_in_float64(shape, axis):
    values = normal(*shape) + np.float32(0.3)
    assert_close(Tensor(values).cumsum(axis), values.cumsum(axis, np.float64), 2e-7, 1e-9)


def test_the_gradient_of_a_long_running_product_stays_accurate(on_ref):
    values = np.random.default_rng(0).uniform(0.9999, 1.0001, 100_000).astype(np.float32)
    x, products = Tensor(values), values.cumprod(dtype=np.float64)
    assert_close(x.cumprod(0).sum().gradient(x)[0], products[::-1].cumsum()[::-1] / values, 2e-6, 0)


def test_blocks_of_a_run_time_length_stay_inside_their_buffers():
    values = (normal(20_000) * 100).astype(np.int32)
    running = td.jit(lambda x, n: x[:n].cumsum())
    for size in (0, 1039, 1040, 19_999):
        assert_same(running(Tensor(values), Variable("n", 0, 20_000).bind(size)), values[:size].cumsum())


def test_a_running_product_stays_zero_where_its_later_factors_overflow():
    values = np.full(10_000, 10, np.float32)
    values[3] = 0
    assert_same(Tensor(values).cumprod(0), np.r_[10, 100, 1000, np.zeros(9997)])


@pytest.mark.parametrize(("shape", "axis", "calls"), [((1024, 4096), 1, 1), ((1024, 4096), 0, 1), ((1 << 22,), 0, 4)])
def test_a_scan_fills_the_lanes_and_the_cores(shape, axis, calls):
    with Context(TARGET="avx2", THREADS=64):
        plan = td.plan(Tensor.empty(*shape).cumsum(axis))
        assert len(plan.calls) == calls and tasks(plan.calls[-1]) >= 64
        assert "vector" in str(plan.calls[-1])


def test_a_gpu_scans_in_short_blocks_without_float64():
    values = normal(2, 300)
    with Context(DEV="SIM", TARGET="sm_80"):
        result = Tensor(values).cumsum(1)
        text = "".join(map(str, td.plan(result).calls))
        assert "ordered" not in text and "float64" not in text
        assert_close(result, values.cumsum(1, np.float64))


def recurrence(earlier, later):
    return {"a": earlier["a"] * later["a"], "b": earlier["b"] * later["a"] + later["b"]}


def states(a, b):
    found = [b[0]]
    for factor, term in zip(a[1:], b[1:]):
        found.append(found[-1] * factor + term)
    return np.stack(found)


def test_associative_scan_solves_a_recurrence_at_every_length():
    @td.jit(dynamic=True)
    def solve(a, b):
        return td.associative_scan(recurrence, {"a": a, "b": b})["b"]

    with Context(DEV="REF"):
        for size in (13, 9, 8, 1, 2, 3, 16):
            a, b = normal(size, 3), normal(size, 3, seed=1)
            assert_close(solve(Tensor(a), Tensor(b)), states(a, b))
            backwards = td.associative_scan(recurrence, {"a": Tensor(a.T), "b": Tensor(b.T)}, reverse=True, axis=-1)
            assert_close(backwards["b"].T, states(a[::-1], b[::-1])[::-1])
        assert td.associative_scan(Tensor.add, Tensor.zeros(0, 2), reverse=True).shape == (0, 2)


def test_associative_scan_has_a_gradient_and_can_be_mapped():
    a, b, weights = (normal(2, 6, seed=seed) for seed in range(3))

    def loss(b, a, weights):
        return (td.associative_scan(recurrence, {"a": a, "b": b})["b"] * weights).sum()

    found = td.vmap(td.grad(loss))(Tensor(b), Tensor(a), Tensor(weights))
    assert_close(found, states(np.roll(a, -1, 1).T[::-1], weights.T[::-1])[::-1].T)


@pytest.mark.parametrize("size", [0, 1])
def test_a_scan_too_short_to_combine_gives_a_zero_gradient_to_what_it_would_read(size):
    def solve(a, b):
        found = td.associative_scan(recurrence, {"a": a, "b": b})["b"]
        return found, *found.sum().gradient(a, b)

    a, b = np.full((size, 3), np.inf, np.float32), normal(size, 3)
    for function in (solve, td.jit(solve, dynamic=True)):
        found = [each.numpy() for each in function(Tensor(a), Tensor(b))]
        np.testing.assert_array_equal(found, [b, np.zeros_like(a), np.ones_like(b)])


def test_associative_scan_names_what_is_wrong():
    x = Tensor(normal(4, 3))
    with pytest.raises(td.ShapeError, match=r"one length along axis 0, got 4 and shape \(3, 4\)"):
        td.associative_scan(lambda a, b: a, (x, x.T))
    with pytest.raises(td.ShapeError, match="'elems' to have an axis"):
        td.associative_scan(Tensor.add, x.sum())
    with pytest.raises(td.TraceError, match=r"operand 'elems' enters as float32\[2, 3\] and leaves as float32\[3\]"):
        td.associative_scan(lambda a, b: (a + b).sum(0), x)
