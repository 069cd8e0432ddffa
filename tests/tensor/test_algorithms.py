"""What the table of methods cannot show about sorting, sampling, einsum and the factorisations."""

import math

import numpy as np
import pytest
from tensor.oracle import EVERY_DTYPE, assert_close, assert_same, normal

import treadle as td
from treadle import Tensor, Variable


def test_sort_is_stable_at_every_length(on_ref):
    for size in [*range(35), 255, 256, 257, 4100]:
        values = normal(2, size).round(1)
        assert_same(Tensor(values).argsort(), values.argsort(kind="stable"))


@pytest.mark.parametrize("dtype", EVERY_DTYPE, ids=str)
def test_sort_orders_the_extremes_of_each_dtype(dtype, on_ref):
    values = np.array([dtype.max, 1, dtype.min, 0, dtype.max, dtype.min], dtype.numpy)
    assert_same(Tensor(values).sort()[0], sorted(values))
    assert_same(Tensor(values).sort(descending=True)[0], sorted(values, reverse=True))


def test_searchsorted_compares_numbers_as_they_are(on_ref):
    row = Tensor([1, 3, 3, 255], dtype="uint8")
    assert [row.searchsorted(value).item() for value in (-1, 2.5, 3, 255, 256)] == [0, 1, 1, 3, 4]


def test_bincount_finds_its_size_on_each_call(on_ref):
    count = td.jit(lambda x, weights: (x.bincount(), x.bincount(weights, minlength=4)), dynamic=True)
    for bins in ([1, 1, 0], [6, 2, 6, 6, 0], [2], []):
        bins, weights = np.array(bins, np.int32), normal(len(bins))
        counts, totals = count(Tensor(bins), Tensor(weights))
        assert_same(counts, np.bincount(bins))
        assert_close(totals, np.bincount(bins, weights, minlength=4))
    with pytest.raises(td.ArgumentError, match="integers from 0 to"):
        count(Tensor([1, -1, 0]), Tensor.ones(3))


def test_sizes_given_in_advance_work_under_jit(on_ref):
    @td.jit
    def step(x, size):
        return x[:size].sort()[0][:2], x.masked_select(x > 0, 2), (x > 0).nonzero(2), x[:size].logcumsumexp()[:2]

    for seed, size in enumerate([9, 2, 5]):
        values = np.abs(normal(9, seed=seed)) * [-1, 1, -1, 1, 1, 1, -1, 1, 1]
        least, chosen, places, totals = step(Tensor(values), Variable("size", 2, 9).bind(size))
        assert_same(least, np.sort(values[:size])[:2])
        assert_same(chosen, values[[1, 3]])
        assert_same(places, [[1], [3]])
        assert_close(totals, np.logaddexp.accumulate(values)[:2])


def test_einsum_contracts_the_cheapest_pair_first():
    left, right, vector = (Tensor.empty(*shape) for shape in [(512, 512), (512, 512), (512,)])
    plan = td.plan(Tensor.einsum("ij,jk,k->i", left, right, vector))
    assert len(plan.calls) == 2 and plan.scratch_bytes <= 4 * 512


def test_einsum_of_two_matrices_is_the_matmul_kernel():
    left, right = Tensor.empty(64, 96), Tensor.empty(96, 128)
    (ours,), (matmul,) = td.plan(Tensor.einsum("ij,jk", left, right)).calls, td.plan(left @ right).calls
    assert ours.source == matmul.source


def test_rearrange_is_a_view(on_ref):
    base = Tensor.zeros(2, 3)
    base.rearrange("a b -> (b a)")[1] = 5
    assert base.tolist() == [[0, 0, 0], [5, 0, 0]]


def test_randperm_is_uniform(on_ref):
    Tensor.manual_seed(0)
    _, counts = np.unique([Tensor.randperm(3).tolist() for _ in range(120)], axis=0, return_counts=True)
    assert len(counts) == 6 and counts.min() >= 8


def test_multinomial_without_replacement_follows_the_remaining_weights(on_ref):
    Tensor.manual_seed(0)
    weights = np.array([0.5, 0, 0.3, 0.2])
    first, second = Tensor(np.tile(weights, (20_000, 1))).multinomial(2).numpy().T
    expected = np.outer(weights / (1 - weights), weights) * (1 - np.eye(4))
    found = np.bincount(first * 4 + second, minlength=16).reshape(4, 4) / 20_000
    assert np.abs(found - expected).max() < 0.015 and not found[expected == 0].any()


@pytest.mark.parametrize("weights", [[1, -1, 2], [0, 0, 0], [1, math.nan, 1], [1, math.inf, 1]])
@pytest.mark.parametrize("count", [1, 2])
def test_multinomial_refuses_weights_that_are_no_distribution(weights, count, on_ref):
    with pytest.raises(IndexError):
        Tensor(weights, dtype="float32").multinomial(count).numpy()


def _hard_matrices():
    square = normal(12, 12).astype(np.float64)
    left, right = np.linalg.qr(square)[0], np.linalg.qr(square.T)[0]
    return {
        "zero": np.zeros((4, 3)), "identity": np.eye(5), "ones": np.ones((5, 7)), "huge": square * 1e200,
        "tiny": square * 1e-200, "rank 2": square[:, :2] @ square[:2, :9], "orthogonal": left, "tall": square[:, :5],
        "graded": left * np.logspace(0, -20, 12) @ right, "empty": np.zeros((3, 0)),
    }  # fmt: skip


@pytest.mark.parametrize("name", _hard_matrices())
def test_factors_of_hard_matrices_are_orthogonal_and_multiply_back(name, on_ref):
    matrix = _hard_matrices()[name]
    error = 1e-13 * np.abs(matrix).max(initial=0)
    basis, upper = (each.numpy() for each in Tensor(matrix).qr("complete"))
    left, values, right = (each.numpy() for each in Tensor(matrix).svd())
    for square in (basis, left, right):
        np.testing.assert_allclose(square @ square.T, np.eye(len(square)), 0, 1e-13)
    np.testing.assert_allclose(basis @ upper, matrix, 0, error)
    np.testing.assert_allclose(values, np.linalg.svd(matrix, compute_uv=False), 0, error)
    np.testing.assert_allclose(left[:, : len(values)] * values @ right[: len(values)], matrix, 0, error)
    assert not np.tril(upper, -1).any()


def test_svd_is_the_same_under_jit(on_ref):
    matrix = Tensor(normal(4, 3))
    for traced, direct in zip(td.jit(Tensor.svd)(matrix), matrix.svd()):
        assert_same(traced, direct.numpy())


@pytest.mark.parametrize("special", [math.nan, math.inf])
def test_a_matrix_that_is_not_finite_has_nan_in_its_factors(special, on_ref):
    matrix = Tensor([[1, 2], [special, 3], [4, 5]])
    assert matrix.qr()[1].isnan().any() and matrix.svd()[1].isnan().all()


def test_logcumsumexp_stays_accurate_over_a_long_wide_range(on_ref):
    values = np.linspace(-3000, 3000, 5001, dtype=np.float32) + 20 * normal(5001)
    assert_close(Tensor(values).logcumsumexp(), np.logaddexp.accumulate(values.astype(np.float64)), 1e-6, 1e-6)


@pytest.mark.parametrize("is_jitted", [False, True])
def test_svd_has_a_third_derivative(is_jitted, on_ref):
    matrix = Tensor(normal(3, 2), requires_grad=True)
    _, values, _ = (td.jit(Tensor.svd) if is_jitted else Tensor.svd)(matrix)
    (first,) = values.square().sum().gradient(matrix)
    (second,) = first.sum().gradient(matrix)
    assert_close(second, np.full((3, 2), 2, np.float32), 1e-5, 1e-5)
    assert_close(second.sum().gradient(matrix)[0], np.zeros((3, 2)), 0, 1e-4)
