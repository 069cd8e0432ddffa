"""Internal: large batches of small matrices, whose rows are too short to fill a vector.

They are stored in groups, with shape (groups, rows, columns, LANES), so that each lane of a vector has a matrix of its
own. Rows are exchanged by selection, since a gather would take the lanes one by one.
"""

from __future__ import annotations

from treadle.ir.dimensions import hint_of
from treadle.ir.dtype import dtypes
from treadle.ir.index import Index, high, product
from treadle.linalg.steps import Tensors, iterate, places, sides, span
from treadle.tensor.tensor import Tensor

LANES = 16
"""The float32 lanes of the widest vectors."""
LARGEST_SIDE = 16
"""A longer row fills such a vector by itself."""


def _is_small(matrix: Tensor) -> bool:
    return all(0 < high(hint_of(side)) <= LARGEST_SIDE for side in matrix._shape[-2:])


def is_better_interleaved(*matrices: Tensor) -> bool:
    count = high(hint_of(product(matrices[0]._shape[:-2])))
    return count >= LANES and all(map(_is_small, matrices))


def _grouped(x: Tensor) -> Tensor:
    flat = x.reshape(-1, *x.shape[-2:])
    groups = (flat.shape[0] + LANES - 1) // LANES
    whole = flat.pad((0, 0, 0, 0, 0, groups * LANES - flat.shape[0]))
    return whole.reshape(groups, LANES, *x.shape[-2:]).permute(0, 2, 3, 1)


def _ungrouped(x: Tensor, like: Tensor) -> Tensor:
    flat = x.permute(0, 3, 1, 2).reshape(x.shape[0] * LANES, *x.shape[1:3])
    return flat[: product(like._shape[:-2])].reshape(*like.shape[:-2], *x.shape[1:3])


def _with_rows(x: Tensor, rows: slice, values: Tensor) -> Tensor:
    result = x.clone()
    result[:, rows] = values
    return result


def eliminate(matrix: Tensor) -> Tensors:
    """The packed LU factors, a column with the order of their rows, and a row of pivots."""

    def step(number: Index, matrix: Tensor, order: Tensor, pivots: Tensor) -> Tensors:
        own, rest = span(number), slice(number, None)
        best = matrix[:, rest, own].abs().argmax(1, keepdim=True).cast(dtypes.int32).contiguous()
        is_first, is_best = places(matrix[:, rest], -3) == 0, places(matrix[:, rest], -3) == best

        def exchanged(x: Tensor) -> Tensors:
            chosen = is_best.where(x[:, rest], 0).sum(1, keepdim=True).cast(x.dtype).contiguous()
            return chosen, is_best.where(x[:, own].contiguous(), x[:, rest])

        (row, others), column = exchanged(matrix), places(matrix, -2)
        pivot = row[:, :, own]
        factors = (others[:, :, own] / (pivot == 0).where(1, pivot)).contiguous()
        others = (column > number).where(others - factors * row, (column == number).where(factors, others))
        matrix = _with_rows(matrix, rest, is_first.where(row, others))
        order = _with_rows(order, rest, is_first.where(*exchanged(order)))
        return matrix, order, _with_rows(pivots, own, best + number)

    grouped, count = _grouped(matrix), min(sides(matrix))
    numbers = places(grouped, -3).cast(dtypes.int32).expand(grouped[:, :, :1].shape)
    packed, order, pivots = (_ungrouped(each, matrix) for each in iterate(count, step, grouped, numbers, numbers))
    return packed, order, pivots.mT


def substitute(matrix: Tensor, b: Tensor, is_upper: bool, is_unit: bool) -> Tensor:
    size, grouped = sides(matrix)[0], _grouped(matrix)

    def step(done: Index, x: Tensor) -> Tensors:
        if is_upper:
            own, known = span(size - done - 1), span(size - done, done)
        else:
            own, known = span(done), span(0, done)
        rest = x[:, own] - (grouped[:, own, known].transpose(1, 2) * x[:, known]).sum(1, keepdim=True)
        return (_with_rows(x, own, rest if is_unit else rest / grouped[:, own, own]),)

    return _ungrouped(iterate(size, step, _grouped(b))[0], b)
