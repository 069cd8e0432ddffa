"""The pseudo-inverse and least squares, from singular values."""

from __future__ import annotations

from typing import NamedTuple, TypeAlias

from treadle.ir.dtype import dtypes
from treadle.linalg.operands import (
    in_one_batch,
    is_vector_for,
    on_floats,
    require_choice,
    require_system,
    square_matrices,
    with_constant_sides,
    with_gradient,
)
from treadle.linalg.spectral import eigh, svd
from treadle.linalg.steps import Tensors, epsilon, sides
from treadle.tensor.tensor import Tensor

Tolerance: TypeAlias = float | Tensor | None


class Lstsq(NamedTuple):
    solution: Tensor
    residuals: Tensor
    rank: Tensor
    singular_values: Tensor


def _reciprocals(matrix: Tensor, values: Tensor, atol: Tolerance, rtol: Tolerance) -> Tensor:
    """A column of `1 / values`, with 0 for the values that the tolerances count as 0."""

    def for_each_matrix(tolerance: float | Tensor) -> Tensor:
        given = tolerance.detach() if isinstance(tolerance, Tensor) else Tensor(tolerance, matrix._device, matrix.dtype)
        return given.cast(matrix.dtype).unsqueeze(-1)

    absolute = for_each_matrix(0.0 if atol is None else atol)
    default = (absolute > 0).where(0, for_each_matrix(epsilon(matrix) * max(sides(matrix))))
    relative = default if rtol is None else for_each_matrix(rtol)
    largest = values.abs().pad((0, 1)).max(-1, keepdim=True)
    return (values.abs() <= absolute.maximum(relative * largest)).where(0, 1 / values).unsqueeze(-1)


def _pinv_gradient(gradient: Tensor, inverse: Tensor, matrix: Tensor) -> Tensor:
    """Golub and Pereyra's formula, for a constant rank. Its products are grouped so that none outgrows the matrix."""
    if sides(matrix)[0] < sides(matrix)[1]:
        return _pinv_gradient(gradient.mT, inverse.mT, matrix.mT).mT
    mirrored = inverse.mT
    overlap = gradient @ mirrored
    left, right = gradient.mT @ (inverse @ mirrored), mirrored @ overlap.mT
    return (left - matrix @ (inverse @ left)) + (right - right @ (inverse @ matrix)) - mirrored @ overlap


def _pseudo_inverse(matrix: Tensor, left: Tensor, reciprocals: Tensor, right: Tensor) -> Tensor:
    return with_gradient(_pinv_gradient, right.mT @ (reciprocals * left.mT), matrix)


@on_floats("A")
def pinv(
    A: Tensor, rcond: Tolerance = None, hermitian: bool = False, *, atol: Tolerance = None, rtol: Tolerance = None
) -> Tensor:
    """The pseudo-inverse. Singular values up to `atol`, or up to `rtol` times the largest, count as 0.

    `rtol`, or `rcond`, is by default the dtype's epsilon times the longer side, or 0 if `atol` is positive. With
    `hermitian`, `A` is symmetric and only its lower triangle is read.
    """
    if hermitian:
        A = square_matrices("pinv", A)
        values, left = eigh(A.detach())
        right = left.mT
    else:
        A = with_constant_sides("pinv", A)
        left, values, right = svd(A.detach(), full_matrices=False)
    return _pseudo_inverse(A, left, _reciprocals(A, values, atol, rcond if rtol is None else rtol), right)


def _lstsq_gradients(gradient: Tensor, x: Tensor, a: Tensor, b: Tensor, *factors: Tensor) -> Tensors:
    inverse = _pseudo_inverse(a, *factors)
    of_b = inverse.mT @ gradient
    from_residual = (b - a @ x) @ (inverse @ of_b).mT
    from_null_space = (inverse.mT @ x) @ (gradient - inverse @ (a @ gradient)).mT
    return from_residual + from_null_space - of_b @ x.mT, of_b


@on_floats("A", "B")
def lstsq(A: Tensor, B: Tensor, rcond: float | None = None, *, driver: str | None = None) -> Lstsq:
    """`(solution, residuals, rank, singular_values)`. The solution is the shortest that minimises `A @ X - B`.

    `rcond` is `pinv`'s. Every `driver` uses singular values, and only chooses which results are empty, as in PyTorch.
    """
    A = with_constant_sides("lstsq", A)
    require_choice("lstsq", "driver", driver, None, "gels", "gelsy", "gelsd", "gelss")
    is_vector = is_vector_for(A, B)
    B = B.unsqueeze(-1) if is_vector else B
    require_system("lstsq", A, B)
    left, values, right = svd(A, full_matrices=False)
    if rcond is not None and rcond < 0:
        rcond = epsilon(A)  # As in LAPACK.
    reciprocals = _reciprocals(A, values.detach(), None, 0.0 if driver == "gels" else rcond)
    A, B, left, reciprocals, right = in_one_batch(A, B, left.detach(), reciprocals, right.detach())
    # Applying the factors one by one leaves a small residual, which multiplying by the pseudo-inverse would not.
    x = right.mT @ (reciprocals * (left.mT @ B))
    x = with_gradient(_lstsq_gradients, x, A, B, left, reciprocals, right)
    empty = Tensor.zeros(0, dtype=A.dtype, device=A._device)
    has_residuals = sides(A)[0] > sides(A)[1] and driver not in (None, "gelsy")
    return Lstsq(
        x.squeeze(-1) if is_vector else x,
        (A @ x - B).square().sum(-2) if has_residuals else empty,
        empty.cast(dtypes.int64) if driver == "gels" else (reciprocals != 0).sum((-2, -1), dtype=dtypes.int64),
        values.expand(reciprocals.shape[:-1]) if driver in ("gelsd", "gelss") else empty,
    )
