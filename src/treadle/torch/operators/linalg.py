"""Factorisations and solvers. Those that give an `info` do not raise: PyTorch checks it afterwards."""

from treadle import Tensor, linalg
from treadle.torch.registry import has_arguments, operator


def _nothing(like: Tensor) -> Tensor:
    """What stands for a result that was not asked for."""
    return like.reshape(-1)[:0]


def _identity(like: Tensor) -> Tensor:
    return Tensor.eye(like.shape[-1], dtype=like.dtype, device=like.device).expand(like.shape)


operator("linalg_cholesky_ex")(linalg.cholesky_ex)
operator("linalg_solve_triangular")(linalg.solve_triangular)
operator("linalg_lu_solve")(linalg.lu_solve)
operator("linalg_qr")(linalg.qr)
operator("geqrf")(linalg.geqrf)
operator("linalg_householder_product")(linalg.householder_product)
operator("ormqr")(linalg.ormqr)
operator("linalg_matrix_exp")(linalg.matrix_exp)
operator("linalg_pinv.atol_rtol_tensor")(linalg.pinv)


@operator("cholesky")
def cholesky(a: Tensor, upper: bool = False) -> Tensor:
    return linalg.cholesky(a, upper=upper)


@operator("cholesky_solve")
def cholesky_solve(b: Tensor, factor: Tensor, upper: bool = False) -> Tensor:
    lower = factor.transpose(-1, -2) if upper else factor
    halfway = linalg.solve_triangular(lower, b, upper=False)
    return linalg.solve_triangular(lower.transpose(-1, -2), halfway, upper=True)


@operator("cholesky_inverse")
def cholesky_inverse(factor: Tensor, upper: bool = False) -> Tensor:
    return cholesky_solve(_identity(factor), factor, upper)


@operator("triangular_solve")
def triangular_solve(
    b: Tensor, a: Tensor, upper: bool = True, transpose: bool = False, unitriangular: bool = False
) -> tuple[Tensor, Tensor]:
    matrix = a.transpose(-1, -2) if transpose else a
    x = linalg.solve_triangular(matrix, b, upper=upper != transpose, unitriangular=unitriangular)
    return x, a.expand(*x.shape[:-2], *a.shape[-2:])


@operator("linalg_lu_factor_ex", when=has_arguments("linalg_lu_factor_ex", pivot=True))
def lu_factor(a: Tensor, *, pivot: bool = True, check_errors: bool = False) -> tuple[Tensor, ...]:
    return linalg.lu_factor_ex(a, check_errors=check_errors)


@operator("linalg_lu", when=has_arguments("linalg_lu", pivot=True))
def lu(a: Tensor, *, pivot: bool = True) -> tuple[Tensor, ...]:
    return linalg.lu_unpack(*linalg.lu_factor_ex(a)[:2])


@operator("lu_unpack")
def lu_unpack(
    packed: Tensor, pivots: Tensor, unpack_data: bool = True, unpack_pivots: bool = True
) -> tuple[Tensor, ...]:
    if not unpack_pivots:  # They may then be anything, even empty.
        pivots = packed.diagonal(0, -2, -1).ones_like().int()
    parts = zip(linalg.lu_unpack(packed, pivots), (unpack_pivots, unpack_data, unpack_data))
    return tuple(part if is_wanted else _nothing(packed) for part, is_wanted in parts)


@operator("_linalg_solve_ex")
def solve(a: Tensor, b: Tensor, *, left: bool = True, check_errors: bool = False) -> tuple[Tensor, ...]:
    packed, pivots, info = linalg.lu_factor_ex(a, check_errors=check_errors)
    if b.ndim == 1 or b.shape == a.shape[:-1]:
        return linalg.lu_solve(packed, pivots, b.unsqueeze(-1)).squeeze(-1), packed, pivots, info
    return linalg.lu_solve(packed, pivots, b, left=left), packed, pivots, info


@operator("linalg_inv_ex")
def inverse(a: Tensor, *, check_errors: bool = False) -> tuple[Tensor, Tensor]:
    packed, pivots, info = linalg.lu_factor_ex(a, check_errors=check_errors)
    return linalg.lu_solve(packed, pivots, _identity(a)), info


# In these two, the compiler merges the equal factorisations.
@operator("_linalg_det")
def determinant(a: Tensor) -> tuple[Tensor, ...]:
    return linalg.det(a), *linalg.lu_factor_ex(a)[:2]


@operator("_linalg_slogdet")
def signed_logarithm_of_determinant(a: Tensor) -> tuple[Tensor, ...]:
    return *linalg.slogdet(a), *linalg.lu_factor_ex(a)[:2]


@operator("_linalg_eigh")
def eigh(a: Tensor, triangle: str = "L", compute_v: bool = True) -> tuple[Tensor, Tensor]:
    values, vectors = linalg.eigh(a, triangle)
    return values, vectors if compute_v else _nothing(a)


@operator("_linalg_svd")
def svd(
    a: Tensor, full_matrices: bool = False, compute_uv: bool = True, *, driver: str | None = None
) -> tuple[Tensor, ...]:
    factors = linalg.svd(a, full_matrices)
    return factors if compute_uv else (_nothing(a), factors.S, _nothing(a))
