"""Values and derivatives of each function, beside `torch.linalg`'s."""

import math

import numpy as np
import pytest
import torch

import treadle as td
from treadle import Tensor, linalg


def mirrored(x):
    return x.transpose(-1, -2)


def positive(x):
    return x @ mirrored(x)


def unsigned_eigh(la, x, **options):
    values, vectors = la.eigh(x + mirrored(x), **options)
    return values, vectors * vectors


def unsigned_svd(la, x, full=False):
    left, values, right = la.svd(x, full)
    left, right = left[..., : values.shape[-1]], right[..., : values.shape[-1], :]
    return left * left, values, right * right, left @ right


CASES = {
    "cholesky": (lambda la, a: la.cholesky(positive(a)), (2, 4, 6)),
    "cholesky upper": (lambda la, a: la.cholesky(positive(a), upper=True), (3, 5)),
    "solve": (lambda la, a, b: la.solve(a, b), (2, 1, 4, 4), (3, 4, 2)),
    "solve vectors": (lambda la, a, b: la.solve(a, b), (2, 3, 3), (2, 3)),
    "solve right": (lambda la, a, b: la.solve(a, b, left=False), (3, 3), (2, 3)),
    "lower": (lambda la, a, b: la.solve_triangular(a, b, upper=False), (4, 4), (2, 4, 3)),
    "unit upper right": (
        lambda la, a, b: la.solve_triangular(a, b, upper=True, left=False, unitriangular=True), (4, 4), (2, 4),
    ),
    "inv": (lambda la, a: la.inv(a), (2, 3, 3)),
    "det": (lambda la, a: la.det(a), (3, 4, 4)),
    "slogdet": (lambda la, a: la.slogdet(a), (3, 4, 4)),
    "eigh": (unsigned_eigh, (2, 5, 5)),
    "qr": (lambda la, a: la.qr(a), (2, 5, 3)),
    "qr wide": (lambda la, a: la.qr(a), (3, 5)),
    "svd": (unsigned_svd, (2, 3, 3)),
    "svd tall": (lambda la, a: unsigned_svd(la, a, full=True), (5, 3)),
    "svd wide": (unsigned_svd, (2, 4)),
    "pinv": (lambda la, a, b: la.pinv(a @ b, rtol=1e-9), (3, 2), (2, 4)),
    "pinv hermitian": (lambda la, a: la.pinv(a + mirrored(a), hermitian=True), (3, 3)),
    "lstsq": (lambda la, a, b: la.lstsq(a, b, driver="gelsd")[:2], (2, 4, 2), (2, 4, 3)),
    "lstsq wide": (lambda la, a, b: la.lstsq(a, b).solution, (2, 4), (2,)),
    "matrix_exp": (lambda la, a: la.matrix_exp(a), (2, 3, 3)),
    "norms": (lambda la, a: [la.norm(a, each, (2, 0), True) for each in (None, 1, -1, math.inf, -math.inf)], (2, 3, 4)),
    "spectral norms": (lambda la, a: [la.norm(a, each) for each in ("nuc", -2)], (2, 2)),
    "vector norms": (lambda la, a: [la.norm(a), la.norm(a, 3, 1), la.norm(a[0], -1)], (2, 3)),
}  # fmt: skip


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape)


def listed(results):
    return list(results) if isinstance(results, tuple | list) else [results]


def assert_alike(ours, theirs, tolerance=1e-8):
    for actual, expected in zip(listed(ours), listed(theirs), strict=True):
        expected = expected.numpy(force=True)
        assert (actual.shape, actual.dtype.numpy) == (expected.shape, expected.dtype)
        np.testing.assert_allclose(actual.numpy(), expected, 0, tolerance * np.abs(expected).max(initial=1))


def weighted(results, convert):
    return sum((each * convert(normal(*each.shape, seed=9))).sum() for each in listed(results))


@pytest.mark.parametrize("name", CASES)
def test_values_and_two_derivatives(name, on_ref):
    function, *shapes = CASES[name]
    arrays = [normal(*shape, seed=seed) for seed, shape in enumerate(shapes)]
    tensors = [Tensor(each, requires_grad=True) for each in arrays]
    leaves = [torch.tensor(each, requires_grad=True) for each in arrays]
    ours, theirs = function(linalg, *tensors), function(torch.linalg, *leaves)
    for _ in range(2):
        assert_alike(ours, theirs)
        ours = weighted(ours, Tensor).gradient(*tensors)
        theirs = torch.autograd.grad(weighted(theirs, torch.tensor), leaves, create_graph=True)
    assert_alike(ours, theirs)


@pytest.mark.parametrize("name", ["cholesky", "solve vectors", "slogdet", "eigh", "qr", "svd"])
def test_forward_mode_under_vmap_and_jit(name, on_ref):
    function, *shapes = CASES[name]
    points, tangents = ([normal(*shape, seed=seed + each) for each, shape in enumerate(shapes)] for seed in (0, 5))

    def pushed(*given):
        return td.jvp(lambda *x: listed(function(linalg, *x)), given[: len(shapes)], given[len(shapes) :])[1]

    ours = td.jit(td.vmap(pushed))(*map(Tensor, points + tangents))
    operands = (tuple(map(torch.tensor, each)) for each in (points, tangents))
    assert_alike(ours, torch.func.jvp(lambda *x: listed(function(torch.linalg, *x)), *operands)[1])


def test_hessian_of_a_log_determinant(on_ref):
    a = normal(3, 3)
    theirs = torch.autograd.functional.hessian(lambda x: torch.linalg.slogdet(x)[1], torch.tensor(a))
    assert_alike(td.hessian(lambda x: linalg.slogdet(x)[1])(Tensor(a)), theirs)


@pytest.mark.parametrize("a", [[[1.0, 2, 3], [2, 4, 6], [1, 0, 5]], [[0.0, 1], [0, 2]], [[0.0]], [[0.0, 0], [0, 0]]])
def test_the_gradient_of_a_singular_determinant_is_the_cofactors(a, on_ref):
    a, size = np.array(a), len(a)
    minors = [np.linalg.det(np.delete(np.delete(a, i, 0), j, 1)) * (-1) ** (i + j) for i, j in np.ndindex(size, size)]
    assert_alike(td.grad(linalg.det)(Tensor(a)), torch.tensor(minors).reshape(size, size), 1e-13)


@pytest.mark.parametrize("finished", [False, True])
def test_the_gradient_of_a_complete_q_matches_differences(finished, on_ref):
    """PyTorch has none. A column that needs no reflection must stay so, since Q jumps there."""
    a, direction, weights = normal(5, 2), normal(5, 2, seed=1), normal(5, 5)
    if finished:
        a[1:, 0] = direction[1:, 0] = 0
    ahead, behind = (np.linalg.qr(a + step * direction, "complete")[0] for step in (1e-6, -1e-6))
    gradient = td.grad(lambda x: (linalg.qr(x, "complete").Q * Tensor(weights)).sum())(Tensor(a))
    assert (gradient.numpy() * direction).sum() == pytest.approx(((ahead - behind) * weights).sum() / 2e-6, 1e-6)


@pytest.mark.parametrize("shape", [(2, 6, 6), (7, 4), (3, 5), (17, 5, 3), (2, 9, 3, 4), (70, 67), (67, 90), (0, 3)])
def test_packed_factors_are_lapack_s(shape, on_ref):
    a = normal(*shape)
    assert_alike(linalg.lu_factor_ex(Tensor(a)), factors := torch.linalg.lu_factor_ex(torch.tensor(a)))
    assert_alike(linalg.lu_unpack(*(Tensor(each.numpy()) for each in factors[:2])), torch.lu_unpack(*factors[:2]))
    assert_alike(packed := linalg.geqrf(Tensor(a)), theirs := torch.geqrf(torch.tensor(a)))
    other = normal(*shape[:-1], 2)
    assert_alike(
        linalg.ormqr(*packed, Tensor(other), transpose=True), torch.ormqr(*theirs, torch.tensor(other), transpose=True)
    )


def test_equal_pivots_go_as_in_lapack(on_ref):
    a = np.random.default_rng(0).integers(-1, 2, (50, 4, 4)).astype(np.float64)
    assert_alike(linalg.lu_factor_ex(Tensor(a)), torch.linalg.lu_factor_ex(torch.tensor(a)))


def test_only_one_triangle_is_read(on_ref):
    a = positive(torch.tensor(normal(4, 6)))
    spoiled = Tensor(np.where(np.tri(4, dtype=bool), a.numpy(), np.nan))
    assert_alike(linalg.cholesky(spoiled), torch.linalg.cholesky(a))
    assert_alike(linalg.eigh(spoiled.T, "U").eigenvalues, torch.linalg.eigvalsh(a))
    ours = linalg.solve_triangular(spoiled, Tensor(a.numpy()), upper=False)
    assert_alike(ours, torch.linalg.solve_triangular(a, a, upper=False))


@pytest.mark.parametrize("driver", [None, "gels", "gelsd"])
def test_what_each_driver_of_lstsq_gives(driver, on_ref):
    a, b = normal(2, 4, 2), normal(2, 4)
    theirs = torch.linalg.lstsq(torch.tensor(a), torch.tensor(b), driver=driver)
    assert_alike(linalg.lstsq(Tensor(a), Tensor(b), driver=driver), theirs)


@pytest.mark.parametrize("shape", [(0, 0), (2, 0, 0), (0, 3, 3)])
def test_empty_matrices_and_batches(shape, on_ref):
    for name in ("cholesky", "inv", "det", "slogdet", "eigh", "qr", "svd", "pinv", "matrix_exp"):
        x = Tensor(np.zeros(shape), requires_grad=True)
        results = listed(getattr(linalg, name)(x))
        assert_alike(results, getattr(torch.linalg, name)(torch.zeros(shape, dtype=torch.float64)))
        assert results[-1].sum().gradient(x)[0].numpy().shape == shape


@pytest.mark.parametrize(("factorise", "place"), [(linalg.eigh, 0), (linalg.svd, 1)])
def test_tied_values_have_a_gradient_and_their_vectors_give_no_wrong_one(on_ref, factorise, place):
    a = np.diag([2.0, 2.0, 5.0])
    np.testing.assert_allclose(
        td.grad(lambda x: factorise(x)[place].square().sum())(Tensor(a)).numpy(), 2 * a, atol=1e-14
    )

    def corner(x):
        values, vectors = factorise(x)[place], factorise(x)[1 - place]
        return ((vectors * values) @ vectors.T)[0, 1]

    slope = td.grad(corner)(Tensor(a)).numpy()[0, 1]
    assert not np.isfinite(slope) or slope == pytest.approx(0.5)  # Rounding may have parted the values.
