"""The QR factorisation, and products with its reflections."""

from __future__ import annotations

from typing import NamedTuple

from treadle.ir.dimensions import are_same_shape, hints_in
from treadle.linalg.householder import first_columns, reflect, triangularise
from treadle.linalg.operands import on_floats, require_choice, with_constant_sides, with_gradient, without_gradient
from treadle.linalg.steps import Tensors, identity, padded, sides
from treadle.linalg.systems import inv
from treadle.linalg.triangular import solved
from treadle.support.errors import ShapeError
from treadle.tensor.tensor import Tensor


class QR(NamedTuple):
    Q: Tensor
    R: Tensor


class PackedQR(NamedTuple):
    a: Tensor
    tau: Tensor


def _gradient(gradients: Tensors, factors: Tensors, matrix: Tensor) -> Tensor:
    """A wide matrix is a square one, and further columns that Qᵀ multiplies."""
    (of_q, of_r), (q, r), count = gradients, factors, min(sides(matrix))
    of_further = of_r[..., count:]
    of_q = of_q + matrix[..., count:] @ of_further.mT
    inner = r[..., :count] @ of_r[..., :count].mT - of_q.mT @ q
    total = of_q + q @ (inner.tril() + inner.tril(-1).mT)
    return solved(r[..., :count], total.mT, is_upper=True).mT.cat(q @ of_further, dim=-1)


def _complement_gradient(gradient: Tensor, _: Tensor, first: Tensor) -> Tensor:
    """A product of n reflections differs from I by a matrix of rank n, so its first n columns settle the others.

    If those differ from I's by M, whose first n rows are N and whose others are K N, the others differ by M Kᵀ.
    """
    count = sides(first)[1]
    change = first - identity(first, *sides(first))
    inverse = inv(change[..., :count, :])
    ratio = change[..., count:, :] @ inverse
    of_bottom = gradient.mT @ change @ inverse.mT
    return gradient @ ratio + (-(ratio.mT @ of_bottom)).cat(of_bottom, dim=-2)


@on_floats("A")
def qr(A: Tensor, mode: str = "reduced") -> QR:
    """`(Q, R)`, where `Q` has orthonormal columns, `R` is upper triangular, and `Q @ R = A`. The signs are LAPACK's.

    `Q` has as many columns as the shorter side. It is square if `mode` is "complete", and empty if that is "r".
    """
    A = with_constant_sides("qr", A)
    require_choice("qr", "mode", mode, "reduced", "complete", "r")
    rows, count = sides(A)[0], min(sides(A))
    packed, taus = triangularise(A)
    upper = packed[..., :count].mT.triu()
    if mode == "r":
        return QR(A.reshape(-1)[:0].detach(), without_gradient('qr with mode="r"', 'mode="reduced"', upper, A))
    basis = first_columns(packed, taus, rows if mode == "complete" else count)
    factors: Tensors = basis[..., :count], upper
    q, r = with_gradient(_gradient, factors, A)
    if mode == "reduced" or rows == count:
        return QR(q, r)
    # A column that needed no reflection counts as one that was reflected, and then negated.
    complement = with_gradient(_complement_gradient, basis[..., count:], (taus.mT == 0).where(-q, q))
    return QR(q.cat(complement, dim=-1), padded(r, rows, 0))


@on_floats("A")
def geqrf(A: Tensor) -> PackedQR:
    """`(a, tau)`, as LAPACK gives them: `R` with the reflections below it, and their scales. It has no gradient."""
    packed, taus = triangularise(with_constant_sides("geqrf", A))
    results: Tensors = packed.mT, taus.squeeze(-1)
    return PackedQR(*without_gradient("geqrf", "qr", results, A))


def _reflections(name: str, packed: Tensor, tau: Tensor) -> Tensors:
    packed = with_constant_sides(name, packed)
    has_same_batch = tau.ndim > 0 and are_same_shape(tau._shape[:-1], packed._shape[:-2])
    if not has_same_batch or int(tau.shape[-1]) > min(sides(packed)):
        shapes = f"{hints_in(packed._shape)} and {hints_in(tau._shape)}"
        raise ShapeError(f"{name} needs a tau for each of the first columns of each matrix, got shapes {shapes}.")
    return packed.mT, with_constant_sides(name, tau.unsqueeze(-1))


@on_floats("A", "tau")
def householder_product(A: Tensor, tau: Tensor) -> Tensor:
    """The first columns of the `Q` that `geqrf` has packed, in the shape of `A`. It has no gradient."""
    packed, taus = _reflections("householder_product", A, tau)
    columns, rows = sides(packed)
    if columns > rows:
        raise ShapeError(f"householder_product needs no more columns than rows, got shape {hints_in(A._shape)}.")
    return without_gradient("householder_product", "qr", first_columns(packed, taus, columns), A, tau)


@on_floats("A", "tau", "other")
def ormqr(A: Tensor, tau: Tensor, other: Tensor, left: bool = True, transpose: bool = False) -> Tensor:
    """`Q @ other`, or `other @ Q` if not `left`, for the square `Q` that `geqrf` has packed. It has no gradient."""
    packed, taus = _reflections("ormqr", A, tau)
    given = with_constant_sides("ormqr", other)
    rows = given.mT if left else given
    if not are_same_shape((*rows._shape[:-2], rows._shape[-1]), (*packed._shape[:-2], packed._shape[-1])):
        raise ShapeError(f"ormqr cannot multiply the Q of shape {hints_in(A._shape)} and {hints_in(other._shape)}.")
    product = reflect(rows, packed, taus, is_reversed=bool(left) != bool(transpose))
    return without_gradient("ormqr", "qr", product.mT if left else product, A, tau, other)
