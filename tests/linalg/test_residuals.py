"""Hard matrices. Each result must be the exact one for a matrix within a few roundings of the given one."""

import numpy as np
import pytest

import treadle as td
from treadle import Tensor, linalg

DTYPES = [np.float32, np.float64]


def mirrored(x):
    return np.swapaxes(x, -1, -2)


def hard_matrices(size, dtype, is_symmetric=False):
    generator, limits = np.random.default_rng(size), np.finfo(dtype)
    random, steps = generator.standard_normal((size, size)), np.arange(size)
    left = np.linalg.qr(random)[0]
    right = left.T if is_symmetric else np.linalg.qr(random.T)[0]
    spectra = [
        np.logspace(0, -25, size), np.ones(size), steps % 3 - 1.0, 1 + steps * limits.eps, steps < 2,
        1 + np.logspace(0, -20, size),
    ]  # fmt: skip
    grades, ladder = np.logspace(0, -15, size), np.eye(size, k=1) + np.eye(size, k=-1)
    wilkinson = np.diag(np.abs(steps % 11 - 5.0)) + ladder * np.where(steps % 11 == 0, 1e-9, 1)
    found = np.stack([
        random, *(left * each @ right for each in spectra), np.zeros((size, size)), np.ones((size, size)),
        np.eye(size), np.eye(size, k=1), ladder, wilkinson, np.diag(steps % 2.0), random * grades * grades[:, None],
        random * grades[::-1], 1 / (1 + steps + steps[:, None]), random * (limits.max / size / 8),
        random * limits.tiny * 1e6,
    ])  # fmt: skip
    return (found / 2 + mirrored(found) / 2 if is_symmetric else found).astype(dtype)


def results(function, *arrays):
    found = function(*map(Tensor, arrays))
    assert all(each.dtype.numpy == arrays[0].dtype for each in (found if isinstance(found, tuple) else [found]))
    return [each.numpy().astype(np.float64) for each in (found if isinstance(found, tuple) else [found])]


def peak(x):
    return np.abs(x.astype(np.float64)).max((-2, -1), keepdims=True)


def assert_small(error, scale, dtype):
    """Within a rounding for each row, and a few more."""
    errors, allowed = peak(error).ravel(), (8 + error.shape[-2]) * float(np.finfo(dtype).eps) * np.ravel(scale)
    assert (errors <= allowed).all(), errors / allowed


def assert_orthonormal(columns, dtype):
    assert_small(mirrored(columns) @ columns - np.eye(columns.shape[-1]), 1, dtype)


def check_eigh(size, dtype):
    a = hard_matrices(size, dtype, is_symmetric=True)
    values, vectors = results(linalg.eigh, a)
    assert (np.diff(values) >= 0).all()
    assert_orthonormal(vectors, dtype)
    assert_small(vectors * values[:, None] @ mirrored(vectors) - a, np.abs(values).max(-1), dtype)


def check_svd(size, columns, dtype):
    a = hard_matrices(size, dtype)[..., :columns]
    left, values, right = results(linalg.svd, a)
    assert (np.diff(values) <= 0).all() and (values >= 0).all()
    assert_orthonormal(left, dtype)
    assert_orthonormal(right, dtype)
    assert_small(left[..., :columns] * values[:, None] @ right - a, values[:, 0], dtype)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("size", [2, 13])
def test_eigenvalues_and_singular_values(size, dtype, on_ref):
    check_eigh(size, dtype)
    check_svd(size, size, dtype)
    check_svd(size + 3, size, dtype)


def test_compiled_tiles_of_eigenvalues():
    check_eigh(70, np.float32)


def test_tiles_of_singular_values(on_ref):
    check_svd(67, 67, np.float64)


@pytest.mark.parametrize("dtype", DTYPES)
def test_qr(dtype, on_ref):
    for columns in (45, 9):
        a = hard_matrices(45, dtype)[..., :columns]
        q, r = results(lambda x: linalg.qr(x, "complete"), a)
        assert_orthonormal(q, dtype)
        assert not np.tril(r, -1).any()
        scale = np.maximum(np.abs(r).max(-2, keepdims=True), np.finfo(dtype).tiny)
        assert_small((q @ r - a) / scale, 1, dtype)  # Each column has its own scale.


def ill_conditioned(size, dtype):
    """Symmetric and positive definite, with condition numbers up to a thousandth of what the dtype can tell."""
    basis = np.linalg.qr(np.random.default_rng(0).standard_normal((size, size)))[0]
    a = basis * np.geomspace(1, np.finfo(dtype).eps * 1e3, size) @ basis.T
    grades = np.logspace(-6, 6, size)
    return np.stack([a, a * 1e25, a * 1e-25, a * grades * grades[:, None]]).astype(dtype)


@pytest.mark.parametrize(("dtype", "device"), [(np.float32, "CPU"), (np.float64, "REF")])
def test_blocked_cholesky_and_solve(dtype, device):
    a = ill_conditioned(150, dtype)
    shuffled, b = a[:, ::-1].copy(), np.random.default_rng(1).standard_normal((4, 150, 3)).astype(dtype)
    with td.Context(DEV=device):
        (lower,), (x,) = results(linalg.cholesky, a), results(linalg.solve, shuffled, b)
    roots = np.sqrt(np.diagonal(a, 0, -2, -1).astype(np.float64))
    assert_small((lower @ mirrored(lower) - a) / roots[:, None] / roots[..., None], 0.1, dtype)
    assert_small(shuffled @ x - b, 0.1 * peak(a) * peak(x), dtype)


@pytest.mark.parametrize("dtype", DTYPES)
def test_least_squares_of_a_deficient_rank(dtype, on_ref):
    generator = np.random.default_rng(0)
    a, b = generator.standard_normal((9, 3)) @ generator.standard_normal((3, 6)), generator.standard_normal((9, 2))
    found = linalg.lstsq(Tensor(a.astype(dtype)), Tensor(b.astype(dtype)))
    assert found.rank.item() == 3
    assert_small(found.solution.numpy() - np.linalg.lstsq(a, b)[0], 1, dtype)
    assert_small(results(linalg.pinv, a.astype(dtype))[0] - np.linalg.pinv(a), 1, dtype)


def test_a_diagonal_matrix_keeps_its_values_and_its_zeros(on_ref):
    a = Tensor(np.diag([3.0, 0.0, -7.0, 3.0]))
    assert linalg.eigh(a).eigenvalues.tolist() == [-7, 0, 3, 3]
    assert linalg.svd(a).S.tolist() == pytest.approx([7, 3, 3, 0], rel=5e-16, abs=0)


@pytest.mark.parametrize("special", [np.nan, np.inf])
def test_a_matrix_that_is_not_finite_spoils_only_its_own_results(special, on_ref):
    a = np.stack([np.eye(3), np.eye(3)])
    a[0, 1, 0] = special
    for function in (linalg.eigh, linalg.svd, linalg.pinv, linalg.matrix_exp):
        for each in results(function, a):
            assert np.isnan(each[0]).all() and np.isfinite(each[1]).all()
