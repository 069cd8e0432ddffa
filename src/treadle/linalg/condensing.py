"""Internal: reflections from both sides, which leave only two or three diagonals of a square matrix.

Each function gives the main diagonal, the one above it, and the reflections, packed, with their taus. Those that act on
the columns begin one place after the diagonal, so they get a first one that does nothing.
"""

from __future__ import annotations

from treadle.ir.index import Index
from treadle.linalg.householder import reflection
from treadle.linalg.steps import ALL, BLOCK_MULTIPLE, Tensors, diagonal, iterate, sides, span, updated
from treadle.tensor.tensor import Tensor


def _dots(rows: Tensor, vector: Tensor) -> Tensor:
    return (rows * vector).sum(-1, keepdim=True)


def _less_outer_products(matrix: Tensor, corner: Index, *pairs: Tensors) -> Tensor:
    """Subtracts each column times its row from the part of `matrix` that begins at `corner`.

    The rows are padded in front, so that the matrix is written in whole, aligned vectors.
    """
    start = corner // BLOCK_MULTIPLE * BLOCK_MULTIPLE
    rows, columns = slice(corner, None), slice(start, None)
    rest = matrix[..., rows, columns]
    for column, row in pairs:
        rest = rest - column * row.pad((corner, 0)).contiguous()[..., columns]
    return updated(matrix, rows, columns, rest)


def _moved_down(x: Tensor) -> Tensor:
    return x[..., :-1, :].pad((0, 0, 1, 0))


def tridiagonalise(matrix: Tensor) -> Tensors:
    """The matrix is symmetric, so the same reflections serve both sides."""

    def step(number: Index, matrix: Tensor, taus: Tensor) -> Tensors:
        own, later = span(number), slice(number + 1, None)
        normal, tau, packed = reflection(matrix[..., own, later])
        matrix = updated(matrix, own, later, packed)
        rest = matrix[..., later, later]
        image = (_dots(rest, normal) * tau).mT.contiguous()
        partner = (image - (_dots(image, normal) * tau / 2).contiguous() * normal).contiguous()
        matrix = _less_outer_products(matrix, number + 1, (normal.mT, partner), (partner.mT, normal))
        return matrix, updated(taus, own, ALL, tau)

    packed, taus = iterate(sides(matrix)[0] - 1, step, matrix, matrix[..., :1].zeros_like())
    return diagonal(packed), diagonal(packed, 1), _moved_down(packed), _moved_down(taus)


def bidiagonalise(matrix: Tensor) -> Tensors:
    """The reflections have a new third axis from the end: first those of the right side, then those of the left."""

    def step(number: Index, matrix: Tensor, taus: Tensor) -> Tensors:
        own, below, later = span(number), slice(number, None), slice(number + 1, None)
        left = reflection(matrix[..., below, own].mT.contiguous())
        matrix = updated(matrix, below, own, left.packed.mT)
        # The rows below are changed only once, by both reflections together.
        left_weights = ((left.normal @ matrix[..., below, later]) * left.tau).contiguous()
        right = reflection((matrix[..., own, later] - left_weights).contiguous())
        matrix = updated(matrix, own, later, right.packed)
        rest, left_normal = matrix[..., later, later], left.normal[..., 1:].mT
        overlap = _dots(left_weights, right.normal).contiguous()
        right_weights = ((_dots(rest, right.normal) - left_normal * overlap) * right.tau).contiguous()
        matrix = _less_outer_products(matrix, number + 1, (left_normal, left_weights), (right_weights, right.normal))
        return matrix, updated(taus, own, ALL, right.tau.cat(left.tau, dim=-1))

    packed, taus = iterate(sides(matrix)[0] - 1, step, matrix, matrix[..., :1].zeros_like().pad((0, 1)))
    reflections = _moved_down(packed).stack(packed.mT, dim=-3)
    return diagonal(packed), diagonal(packed, 1), reflections, _moved_down(taus[..., :1]).stack(taus[..., 1:], dim=-3)
