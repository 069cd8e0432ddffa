"""Internal: Householder's reflections, with LAPACK's signs. Vectors are rows here, so that they lie along memory.

A reflection is I - tau vᵀ v, where v begins with 1. It is kept packed: the place of that 1 holds what the reflection
left of its own vector, and any places before it hold what earlier reflections left.
"""

from __future__ import annotations

from typing import NamedTuple

from treadle.ir.index import Index
from treadle.linalg.steps import (
    ALL,
    Tensors,
    algorithm,
    binary_scale,
    blocking,
    epsilon,
    identity,
    iterate,
    padded,
    places,
    sides,
    span,
    updated,
)
from treadle.linalg.triangular import substitute_by_blocks
from treadle.tensor.tensor import Tensor

BLOCK = 32
"""Reflections that are applied together, by two products."""


class Reflection(NamedTuple):
    normal: Tensor
    tau: Tensor
    packed: Tensor


def reflection(x: Tensor) -> Reflection:
    """The reflection that zeroes all of the row `x` but its first element. The matrix was scaled to about 1."""
    head, is_head = x[..., :1], places(x, -1) == 0
    tail = x[..., 1:].square().sum(-1, keepdim=True).contiguous()
    # A smaller square may have underflowed, and what it stands for is far below a rounding.
    is_done = tail < epsilon(x) ** 4
    length = -(head.square() + tail).sqrt().copysign(head)
    tau, factor = is_done.where(0, (length - head) / length), is_done.where(0, 1 / (head - length))
    normal = is_head.where(1, x * factor.contiguous()).contiguous()
    return Reflection(normal, tau.contiguous(), is_head.where(is_done.where(head, length).contiguous(), normal))


def _reflected_together(x: Tensor, packed: Tensor, taus: Tensor, is_reversed: bool) -> Tensor:
    """`x` times the product of a few reflections, which is I - Vᵀ T V for a triangular T; or times its transpose."""
    row, column = places(packed, -2), places(packed, -1)
    normals = (column > row).where(packed, (column == row).cast(packed.dtype)).contiguous()
    count = int(packed.shape[-2])
    overlaps = taus * (normals @ normals.mT)
    triangle = substitute_by_blocks(overlaps, taus * identity(packed, count, count), is_upper=True, is_unit=True)
    weights = (x @ normals.mT).contiguous() @ (triangle.mT if is_reversed else triangle)
    return x - weights.contiguous() @ normals


def _triangularised(matrix: Tensor, count: int, block: int) -> Tensors:
    """Packs a reflection into each of the first `count` rows, and applies it to those below. Also a column of taus."""

    def step(number: Index, matrix: Tensor, taus: Tensor) -> Tensors:
        done = number * block
        own, rest, later = span(done, block), slice(done, None), slice(done + block, None)
        if block > 1:
            packed, found = _triangularised(matrix[..., own, rest], block, 1)
            matrix = updated(matrix, own, rest, packed)
            below = _reflected_together(matrix[..., later, rest], packed, found, is_reversed=False)
        else:
            normal, found, packed = reflection(matrix[..., own, rest])
            matrix = updated(matrix, own, rest, packed)
            below = matrix[..., later, rest]
            below = below - ((below * normal).sum(-1, keepdim=True) * found).contiguous() * normal
        return updated(matrix, later, rest, below), updated(taus, own, ALL, found)

    return iterate(count // block, step, matrix, matrix[..., :count, :].sum(-1, keepdim=True).zeros_like())


@algorithm
def triangularise(matrix: Tensor) -> Tensors:
    """The transpose of what LAPACK's `geqrf` gives: R's columns as rows, with the reflections; and a column of taus."""
    rows, columns = sides(matrix)
    count = min(rows, columns)
    block, steps = blocking(count, BLOCK)
    scale = binary_scale(matrix, -2)
    scaled = padded((matrix / scale).mT, steps, steps)
    packed, taus = _triangularised(scaled, steps, block if columns > block else 1)
    packed = packed[..., :columns, :rows]
    is_in_r = places(packed, -1) <= places(packed, -2)  # The reflections do not depend on the scale.
    return is_in_r.where(packed * scale.mT, packed), taus[..., :count, :]


@algorithm
def reflect(x: Tensor, packed: Tensor, taus: Tensor, is_reversed: bool, is_identity: bool = False) -> Tensor:
    """`x` times the product of the reflections, in their order or reversed.

    Reversed reflections leave the rows of an identity alone until they reach their own, which halves the work.
    """
    count, length = sides(taus)[0], sides(x)[1]
    block, steps = blocking(count, BLOCK)
    packed, taus = padded(packed[..., :count, :], steps, steps), padded(taus, steps, 1)

    def step(number: Index, x: Tensor) -> Tensors:
        start = steps - (number + 1) * block if is_reversed else number * block
        own, rest = span(start, block), slice(start, None)
        rows = rest if is_identity else ALL
        turned = _reflected_together(x[..., rows, rest], packed[..., own, rest], taus[..., own, :], is_reversed)
        return (updated(x, rows, rest, turned),)

    (result,) = iterate(steps // block, step, padded(x, steps if is_identity else 0, steps))
    return result[..., : sides(x)[0], :length]


@algorithm
def first_columns(packed: Tensor, taus: Tensor, count: int) -> Tensor:
    """The first `count` columns of Q, the product of the reflections."""
    return reflect(identity(packed, count, sides(packed)[1]), packed, taus, is_reversed=True, is_identity=True).mT
