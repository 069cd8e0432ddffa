"""Triangular systems, by substitution."""

from __future__ import annotations

import functools

from treadle.ir.index import Index
from treadle.linalg import interleaved
from treadle.linalg.operands import in_one_batch, on_floats, require_system, square_matrices, with_gradient
from treadle.linalg.steps import ALL, Tensors, algorithm, blocking, iterate, sides, span, updated
from treadle.tensor.tensor import Tensor

BLOCK = 64
"""Rows that one product brings up to date. Fewer would not pay for packing its factors."""


def substitute_by_blocks(matrix: Tensor, x: Tensor, is_upper: bool, is_unit: bool, block: int = 1) -> Tensor:
    """Solves for `block` rows at a time: a product takes out the rows that are known, and the rest go one by one."""
    size = sides(matrix)[0]

    def step(number: Index, x: Tensor) -> Tensors:
        done = number * block
        if is_upper:
            known, rows = span(size - done, done), span(size - done - block, block)
        else:
            known, rows = span(0, done), span(done, block)
        rest = x[..., rows, :] - matrix[..., rows, known] @ x[..., known, :]
        if block > 1:
            rest = substitute_by_blocks(matrix[..., rows, rows], rest, is_upper, is_unit)
        elif not is_unit:
            rest = rest / matrix[..., rows, rows]
        return (updated(x, rows, ALL, rest),)

    return iterate(size // block, step, x)[0]


@algorithm
def substitute(matrix: Tensor, b: Tensor, is_upper: bool, is_unit: bool) -> Tensor:
    """Only one triangle of `matrix` is read. The two have one batch."""
    if interleaved.is_better_interleaved(matrix, b):
        return interleaved.substitute(matrix, b, is_upper, is_unit)
    size = sides(matrix)[0]
    block, whole = blocking(size, BLOCK)
    if whole == block:
        return substitute_by_blocks(matrix, b, is_upper, is_unit)
    # The padding is solved for last, so nothing depends on it.
    ends = (whole - size, 0) if is_upper else (0, whole - size)
    x = substitute_by_blocks(matrix.pad((*ends, *ends)), b.pad((0, 0, *ends)), is_upper, is_unit, block)
    return x[..., span(ends[0], size), :]


def _gradients(is_upper: bool, is_unit: bool, gradient: Tensor, x: Tensor, matrix: Tensor, _: Tensor) -> Tensors:
    of_b = solved(matrix.mT, gradient, not is_upper, is_unit)
    of_matrix = -(of_b @ x.mT)
    offset = 1 if is_unit else 0  # A unit diagonal is not read, so it has no gradient.
    of_triangle = of_matrix.triu(offset) if is_upper else of_matrix.tril(-offset)
    return of_triangle, of_b


def solved(matrix: Tensor, b: Tensor, is_upper: bool, is_unit: bool = False) -> Tensor:
    """`substitute`, with its gradient."""
    x = substitute(matrix, b, is_upper, is_unit)
    return with_gradient(functools.partial(_gradients, is_upper, is_unit), x, matrix, b)


@on_floats("A", "B")
def solve_triangular(A: Tensor, B: Tensor, *, upper: bool, left: bool = True, unitriangular: bool = False) -> Tensor:
    """The `X` with `A @ X = B`, or with `X @ A = B` if not `left`. Only one triangle of `A` is read.

    With `unitriangular`, its diagonal counts as ones. A zero on the diagonal gives infinities, and does not raise.
    """
    A = square_matrices("solve_triangular", A)
    require_system("solve_triangular", A, B, left)
    A, B = in_one_batch(A, B)
    if left:
        return solved(A, B, bool(upper), bool(unitriangular))
    return solved(A.mT, B.mT, not upper, bool(unitriangular)).mT
