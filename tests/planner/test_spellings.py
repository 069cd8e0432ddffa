"""Equal ways to write a product or attention get the same kind of kernel."""

import math

import numpy as np
import pytest
import torch

import treadle as td
from treadle import AxisType, Context, Tensor

rng = np.random.default_rng(0)


def is_register_tile(call):
    return [axis.type for axis in call.axes].count(AxisType.UPCAST) >= 2


TERMS = {
    "scaled": lambda a, b: (a * b * 0.5).sum(1),
    "negated and divided": lambda a, b: (-(a * b) / 3).sum(1),
    "three factors": lambda a, b: (a * b * a[:1]).sum(1),
    "squared distances": lambda a, b: ((a - b) ** 2).sum(1),
    "manhattan": lambda a, b: abs(a - b).sum(1),
    "min-plus": lambda a, b: (a + b).min(1),
    "max-times": lambda a, b: (a * b).max(1),
}


@pytest.mark.parametrize("name", TERMS)
def test_any_term_gets_a_register_tile(name):
    a, b = rng.standard_normal((50, 67, 1)).astype(np.float32), rng.standard_normal((67, 45)).astype(np.float32)
    a[3, 5], b[7, 2] = np.nan, np.inf
    result = TERMS[name](Tensor(a), Tensor(b))
    with Context(TARGET="avx2"):
        product = td.plan(result).calls[-1]
    assert is_register_tile(product)
    np.testing.assert_allclose(result.numpy(), TERMS[name](a, b), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", ["scaled", "negated and divided", "three factors"])
def test_a_longer_product_takes_one_instruction_for_each_term(name):
    a, b = Tensor.empty(48, 64, 1), Tensor.empty(64, 48)
    with Context(NOOPT=1):
        nest = td.plan(TERMS[name](a, b)).calls[-1].nest
    assert "sums0[0] = fma(in0[" in nest


def test_a_sum_of_zeros_is_positive_and_a_tiny_constant_stays_in_its_terms():
    zeros, huge = Tensor(np.zeros((8, 8, 1), np.float32)), Tensor(np.full((8, 8, 1), 1e19, np.float32))
    assert not np.signbit((zeros * zeros[0].T * zeros[..., 0] * -2).sum(1).numpy()).any()
    np.testing.assert_allclose((huge * huge[..., 0] * 1e-30).sum(1).numpy(), 8e8, rtol=1e-5)


WEIGHTS = {
    "scale after the maximum": lambda s, m: ((s - m) / 8).exp(),
    "each scaled": lambda s, m: (s * 0.125 - m * 0.125).exp(),
    "negated": lambda s, m: (-(m - s) / 8 + 1).exp(),
    "exp2": lambda s, m: ((s - m) * (math.log2(math.e) / 8)).exp2(),
    "another base": lambda s, m: 0.5 ** ((m - s) * (math.log2(math.e) / 8)),
}


@pytest.mark.parametrize("name", WEIGHTS)
def test_any_exponential_is_rescaled(name):
    q, k, v = (4 * rng.standard_normal((300, 16)).astype(np.float32) for _ in range(3))
    is_seen = np.tril(np.ones((300, 300), bool))
    scores = (Tensor(q) @ Tensor(k).T).masked_fill(Tensor.ones(300, 300).triu(1).bool(), -math.inf)
    weights = WEIGHTS[name](scores, scores.max(1, keepdim=True))
    result = weights / weights.sum(1, keepdim=True) @ Tensor(v)
    with Context(PCONTIG=2):
        (call,) = td.plan(result).calls
        assert any(axis.ordered for axis in call.axes)
        actual = result.numpy()
    exact = np.where(is_seen, np.exp(q.astype(np.float64) @ k.T / 8), 0)
    np.testing.assert_allclose(actual, exact / exact.sum(1, keepdims=True) @ v, rtol=1e-3, atol=1e-4)


def test_a_sum_in_two_steps_is_one_product_unless_the_inner_sums_are_needed():
    a, b = (rng.standard_normal(shape).astype(np.float32) for shape in ((48, 4, 16, 1), (4, 16, 64)))
    inner = (Tensor(a) * Tensor(b)).sum(2)
    total = inner.permute(2, 1, 0).sum(1)
    (call,) = td.plan(total).calls
    assert is_register_tile(call)
    np.testing.assert_allclose(total.numpy(), (a * b).sum((1, 2)).T, atol=1e-4)
    scaled = inner / inner.abs().max() + inner.sum(1, keepdim=True)
    expected = (a * b).sum(2) / abs((a * b).sum(2)).max() + (a * b).sum((1, 2))[:, None]
    np.testing.assert_allclose(scaled.numpy(), expected, atol=1e-4)


DIVIDED_LATE = {
    "sum last": lambda e, v: e @ v / e.sum(-1, True),
    "sum first": lambda e, v: e.sum(-1, True).reciprocal() * (e @ v),
    "by a norm": lambda e, v: e @ v / (e.square().sum(-1) + 1e-6).sqrt()[..., None],
    "heads merged": lambda e, v: (e @ v / e.sum(-1, True)).transpose(0, 1).reshape(200, 16) + 1,
}


@pytest.mark.parametrize("name", DIVIDED_LATE)
def test_reductions_along_the_same_rows_compute_each_tile_once(name):
    arrays = [rng.standard_normal((2, 200, 8)).astype(np.float32) for _ in range(3)]
    q, k, v = map(Tensor, arrays)
    scores = q @ k.transpose(1, 2)
    result = DIVIDED_LATE[name]((scores - scores.max(-1, True)).exp(), v)
    with Context(PCONTIG=2):
        plan = td.plan(result)
        assert sum("matmul" in call.name for call in plan.calls) == 1
        assert plan.scratch_bytes < 200 * 200 * 4
        actual = result.numpy()
    q, k, v = (torch.tensor(each).double() for each in arrays)
    scores = q @ k.transpose(1, 2)
    np.testing.assert_allclose(actual, DIVIDED_LATE[name]((scores - scores.amax(-1, True)).exp(), v), atol=1e-5)
