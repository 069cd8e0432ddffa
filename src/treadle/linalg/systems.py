"""Square systems, inverses and determinants, from LU factors."""

from __future__ import annotations

import functools
from typing import NamedTuple

from treadle.ir.dimensions import are_same_shape, hints_in
from treadle.linalg.elimination import Factors, factor, order_of, solve_factored
from treadle.linalg.operands import (
    checked,
    in_one_batch,
    is_vector_for,
    on_floats,
    require_system,
    square_matrices,
    with_constant_sides,
    with_gradient,
    without_gradient,
)
from treadle.linalg.steps import Tensors, binary_scale, diagonal, epsilon, identity, places, sides
from treadle.support.errors import DTypeError, ShapeError
from treadle.tensor.tensor import Tensor

SINGULAR = "is singular: pivot {code} of its LU factors is zero"


class Slogdet(NamedTuple):
    sign: Tensor
    logabsdet: Tensor


class PackedLU(NamedTuple):
    LU: Tensor
    pivots: Tensor
    info: Tensor


class LU(NamedTuple):
    P: Tensor
    L: Tensor
    U: Tensor


def _solve_gradients(is_transposed: bool, gradient: Tensor, x: Tensor, a: Tensor, _: Tensor, *lu: Tensor) -> Tensors:
    of_b = _solved(not is_transposed, a, gradient, *lu)
    return -(x @ of_b.mT if is_transposed else of_b @ x.mT), of_b


def _solved(is_transposed: bool, a: Tensor, b: Tensor, packed: Tensor, order: Tensor) -> Tensor:
    x = solve_factored(packed, order, b, is_transposed)
    return with_gradient(functools.partial(_solve_gradients, is_transposed), x, a, b, packed, order)


@on_floats("A", "B")
def solve(A: Tensor, B: Tensor, *, left: bool = True) -> Tensor:
    """The `X` with `A @ X = B`, or with `X @ A = B` if not `left`. Raises `LinAlgError` if `A` is singular.

    `B` holds vectors if it has one axis, or the shape `A.shape[:-1]`.
    """
    A = square_matrices("solve", A)
    is_vector = is_vector_for(A, B)
    if is_vector and not left:
        raise ShapeError(f"solve with left=False needs B to hold matrices, got shape {B.shape}.")
    B = B.unsqueeze(-1) if is_vector else B
    require_system("solve", A, B, left)
    packed, order, _, info = factor(A)
    order = checked(order, info, "solve", SINGULAR)
    x = _solved(not left, *in_one_batch(A, B if left else B.mT, packed, order))
    if is_vector:
        return x.squeeze(-1)
    return x if left else x.mT


def _inverse_gradient(gradient: Tensor, inverse: Tensor, _: Tensor) -> Tensor:
    return -(inverse.mT @ gradient @ inverse.mT)


def _inverse(a: Tensor, packed: Tensor, order: Tensor) -> Tensor:
    inverse = solve_factored(packed, order, identity(a, *sides(a)), is_transposed=False)
    return with_gradient(_inverse_gradient, inverse, a)


@on_floats("A")
def inv(A: Tensor) -> Tensor:
    """The inverse. Raises `LinAlgError` if `A` is singular."""
    A = square_matrices("inv", A)
    packed, order, _, info = factor(A)
    return _inverse(A, packed, checked(order, info, "inv", SINGULAR))


def _parity(factors: Factors) -> Tensor:
    """The determinant of the permutation."""
    exchanges = (factors.pivots != places(factors.pivots, -1)).sum(-1)
    return (1 - 2 * (exchanges % 2)).cast(factors.packed.dtype)


def _determinant_gradient(
    gradient: Tensor, _: Tensor, a: Tensor, packed: Tensor, order: Tensor, parity: Tensor
) -> Tensor:
    """det(A) A⁻ᵀ. A zero pivot becomes one as small as a rounding, so a singular matrix gets its cofactors too."""
    is_zero = (packed == 0) & (places(packed, -2) == places(packed, -1))
    columns = a.detach().abs().sum(-2, keepdim=True)
    packed = is_zero.where(epsilon(a) * binary_scale((columns == 0).where(epsilon(a), columns), -2), packed)
    scale = gradient * _determinant(a, packed, order, parity)
    return scale.unsqueeze(-1).unsqueeze(-1) * _inverse(a, packed, order).mT


def _determinant(a: Tensor, packed: Tensor, order: Tensor, parity: Tensor) -> Tensor:
    return with_gradient(_determinant_gradient, parity * diagonal(packed).prod(-1), a, packed, order, parity)


@on_floats("A")
def det(A: Tensor) -> Tensor:
    """The determinant."""
    A = square_matrices("det", A)
    factors = factor(A)
    return _determinant(A, factors.packed, factors.order, _parity(factors))


def _logarithm_gradient(gradients: Tensors, _: Tensors, a: Tensor, packed: Tensor, order: Tensor) -> Tensor:
    return gradients[1].unsqueeze(-1).unsqueeze(-1) * _inverse(a, packed, order).mT


@on_floats("A")
def slogdet(A: Tensor) -> Slogdet:
    """`(sign, logabsdet)` of the determinant, which may itself overflow. A singular matrix gives 0 and -inf."""
    A = square_matrices("slogdet", A)
    factors = factor(A)
    pivots = diagonal(factors.packed)
    results: Tensors = _parity(factors) * pivots.sign().prod(-1), pivots.abs().log().sum(-1)
    return Slogdet(*with_gradient(_logarithm_gradient, results, A, factors.packed, factors.order))


@on_floats("A")
def lu_factor_ex(A: Tensor, *, check_errors: bool = False) -> PackedLU:
    """`(LU, pivots, info)`, as LAPACK's `getrf` gives them, so both count from 1. It has no gradient."""
    A = with_constant_sides("lu_factor_ex", A)
    packed, _, pivots, info = factor(A)
    if check_errors:
        packed = checked(packed, info, "lu_factor_ex", SINGULAR)
    return PackedLU(without_gradient("lu_factor_ex", "solve", packed, A), pivots + 1, info)


def _order(name: str, packed: Tensor, pivots: Tensor) -> Tensor:
    if not isinstance(pivots, Tensor) or not pivots.dtype.is_integer:
        raise DTypeError(f"{name} needs a tensor of integers for pivots, got {pivots!r:.60}.")
    wanted = (*packed._shape[:-2], min(sides(packed)))
    if not are_same_shape(pivots._shape, wanted):
        raise ShapeError(f"{name} needs pivots of shape {hints_in(wanted)}, got {hints_in(pivots._shape)}.")
    return order_of(pivots, sides(packed)[0])


@on_floats("LU", "B")
def lu_solve(LU: Tensor, pivots: Tensor, B: Tensor, *, left: bool = True, adjoint: bool = False) -> Tensor:
    """As `solve`, for the matrix with these factors; or with `adjoint`, for its transpose. It has no gradient."""
    LU = square_matrices("lu_solve", LU)
    require_system("lu_solve", LU, B, left)
    packed, order, b = in_one_batch(LU, _order("lu_solve", LU, pivots), B if left else B.mT)
    x = solve_factored(packed, order, b, is_transposed=bool(adjoint) == bool(left))
    x = without_gradient("lu_solve", "solve", x, LU, B)
    return x if left else x.mT


@on_floats("LU_data")
def lu_unpack(LU_data: Tensor, LU_pivots: Tensor) -> LU:
    """`(P, L, U)`, whose product is the matrix that has these packed factors."""
    packed = with_constant_sides("lu_unpack", LU_data)
    rows, count = sides(packed)[0], min(sides(packed))
    permutation = places(packed, -2) == _order("lu_unpack", packed, LU_pivots).mT
    lower = packed[..., :count].tril(-1) + identity(packed, rows, count)
    return LU(permutation.cast(packed.dtype), lower, packed[..., :count, :].triu())
