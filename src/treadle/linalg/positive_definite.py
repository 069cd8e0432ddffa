"""Cholesky's factorisation."""

from __future__ import annotations

from typing import NamedTuple

from treadle.ir.index import Index
from treadle.linalg.operands import checked, on_floats, square_matrices, with_gradient
from treadle.linalg.steps import (
    Tensors,
    algorithm,
    blocking,
    diagonal,
    first_failure,
    iterate,
    padded,
    sides,
    span,
    updated,
)
from treadle.linalg.triangular import BLOCK, solved
from treadle.tensor.tensor import Tensor

INDEFINITE = "is not positive definite: its leading minor of order {code} is not positive"


class Cholesky(NamedTuple):
    L: Tensor
    info: Tensor


def _factored_panel(panel: Tensor) -> Tensor:
    """A few columns of L, which are given as rows so that they lie along memory."""

    def step(number: Index, panel: Tensor) -> Tensors:
        known, own, rest = span(0, number), span(number), slice(number, None)
        column = panel[..., own, rest] - panel[..., known, own].mT @ panel[..., known, rest]
        return (updated(panel, own, rest, column / column[..., :1].sqrt()),)

    return iterate(int(panel.shape[-2]), step, panel)[0].triu()


@algorithm
def _factor(matrix: Tensor) -> Tensors:
    """L and `info`, from the lower triangle. A pivot that is not positive leaves NaN on the diagonal.

    Each block of columns takes what it owes to the earlier ones in one product, from the diagonal down.
    """
    size = sides(matrix)[0]
    block, whole = blocking(size, BLOCK)

    def step(number: Index, lower: Tensor) -> Tensors:
        done = number * block
        known, own, rest = span(0, done), span(done, block), slice(done, None)
        columns = lower[..., rest, own] - lower[..., rest, known] @ lower[..., own, known].mT
        return (updated(lower, rest, own, _factored_panel(columns.contiguous().mT).mT),)

    lower = iterate(whole // block, step, padded(matrix.tril(), whole, whole))[0][..., :size, :size]
    return lower, first_failure(diagonal(lower).nan_to_num() <= 0)


def _gradient(gradient: Tensor, lower: Tensor, _: Tensor) -> Tensor:
    """L⁻ᵀ S L⁻¹, where S is half of the symmetric matrix that has the lower triangle of Lᵀ G."""
    upper = lower.mT.contiguous()
    inner = upper @ gradient
    symmetric = (inner.tril() + inner.tril(-1).mT) / 2
    return solved(upper, solved(upper, symmetric, is_upper=True).mT, is_upper=True)


def _cholesky(name: str, matrix: Tensor, is_upper: bool, is_checked: bool) -> Cholesky:
    matrix = square_matrices(name, matrix)
    if is_upper:
        matrix = matrix.mT
    lower, info = _factor(matrix)
    if is_checked:
        lower = checked(lower, info, name, INDEFINITE)
    lower = with_gradient(_gradient, lower, matrix)
    return Cholesky(lower.mT if is_upper else lower, info)


@on_floats("A")
def cholesky(A: Tensor, *, upper: bool = False) -> Tensor:
    """The lower triangular `L` with `L @ L.T = A`, or with `upper` its transpose. Only that triangle of `A` is read.

    Raises `LinAlgError` if `A` is not positive definite.
    """
    return _cholesky("cholesky", A, upper, is_checked=True).L


@on_floats("A")
def cholesky_ex(A: Tensor, *, upper: bool = False, check_errors: bool = False) -> Cholesky:
    """`(L, info)`. It does not raise: `info` is the order of the first leading minor that is not positive, or 0."""
    return _cholesky("cholesky_ex", A, upper, check_errors)
