"""Internal: LU factors by Gaussian elimination, with LAPACK's partial pivoting.

The order is Crout's: a column of L or a row of U takes all that it owes to the earlier ones in one product, just before
it is finished. So each element is written once, and the products are long.
"""

from __future__ import annotations

from typing import NamedTuple

from treadle.ir.dtype import dtypes
from treadle.ir.index import Index
from treadle.linalg import interleaved
from treadle.linalg.steps import (
    ALL,
    Tensors,
    algorithm,
    blocking,
    diagonal,
    first_failure,
    iterate,
    padded,
    put,
    sides,
    span,
    taken,
    updated,
)
from treadle.linalg.triangular import BLOCK, substitute, substitute_by_blocks
from treadle.tensor.tensor import Tensor


class Factors(NamedTuple):
    packed: Tensor
    """U, and below the diagonal L, whose own diagonal is ones."""
    order: Tensor
    """A column. Row i of L U is row `order[i]` of the matrix."""
    pivots: Tensor
    """Step i exchanged rows i and `pivots[i]`, counted from 0."""
    info: Tensor


def _numbers(like: Tensor, count: Index) -> Tensor:
    """A row of 0, 1, 2, ... for each matrix."""
    return Tensor.arange(count, dtype=dtypes.int32, device=like._device).expand(*like.shape[:-2], 1, count)


def _factored_panel(panel: Tensor) -> Tensors:
    """The factors of a few columns, which are given as rows so that they lie along memory; their order and pivots."""
    count = int(panel.shape[-2])

    def step(number: Index, panel: Tensor, order: Tensor, pivots: Tensor) -> Tensors:
        own, known, rest, later = span(number), span(0, number), slice(number, None), slice(number + 1, None)
        column = (panel[..., own, rest] - panel[..., own, known] @ panel[..., known, rest]).contiguous()
        best = column.abs().argmax(-1, keepdim=True).cast(dtypes.int32)
        panel = updated(panel, own, rest, column)
        is_first = Tensor.arange(2, device=panel._device) == 0
        sources, targets = is_first.where(best, 0) + number, is_first.where(0, best) + number
        panel, order = (put(each, -1, targets, taken(each, -1, sources)) for each in (panel, order))
        pivot = panel[..., own, own]
        panel = updated(panel, own, later, panel[..., own, later] / (pivot == 0).where(1, pivot).contiguous())
        row = panel[..., later, own] - panel[..., later, known] @ panel[..., known, own]
        return updated(panel, later, own, row), order, updated(pivots, ALL, own, best + number)

    return iterate(count, step, panel, _numbers(panel, panel.shape[-1]), _numbers(panel, count))


def _factored(matrix: Tensor, block: int, steps: int) -> Tensors:
    def step(number: Index, matrix: Tensor, order: Tensor, pivots: Tensor) -> Tensors:
        done = number * block
        own, known, rest, later = span(done, block), span(0, done), slice(done, None), slice(done + block, None)
        columns = matrix[..., rest, own] - matrix[..., rest, known] @ matrix[..., known, own]
        panel, moves, chosen = _factored_panel(columns.contiguous().mT)
        # Only the block's own rows and its pivots have moved.
        moved = _numbers(panel, block).cat(chosen, dim=-1)
        sources, targets = taken(moves, -1, moved).mT + done, moved.mT + done
        matrix, order = (put(each, -2, targets, taken(each, -2, sources)) for each in (matrix, order))
        matrix = updated(matrix, rest, own, panel.mT)
        rows = matrix[..., own, later] - matrix[..., own, known] @ matrix[..., known, later]
        rows = substitute_by_blocks(panel[..., :block].mT, rows, is_upper=False, is_unit=True)
        return updated(matrix, own, later, rows), order, updated(pivots, ALL, own, chosen + done)

    order = _numbers(matrix, matrix.shape[-2]).mT
    return iterate(steps // block, step, matrix, order, _numbers(matrix, steps))


@algorithm
def factor(matrix: Tensor) -> Factors:
    """A zero pivot is left in U, and its column is not divided."""
    rows, columns = sides(matrix)
    count = min(rows, columns)
    block, steps = blocking(count, BLOCK)
    if interleaved.is_better_interleaved(matrix):
        packed, order, pivots = interleaved.eliminate(matrix)
    elif block == steps == columns:
        panel, order, pivots = _factored_panel(matrix.mT)
        packed, order = panel.mT, order.mT
    else:
        packed, order, pivots = _factored(padded(matrix, steps, steps), block, steps)
    packed = packed[..., :rows, :columns]
    # Only NaN can make a row of padding a pivot, and even then the positions must be in range.
    order, pivots = order[..., :rows, :].minimum(rows - 1), pivots[..., 0, :count].minimum(rows - 1)
    return Factors(packed, order, pivots, first_failure(diagonal(packed) == 0))


@algorithm
def solve_factored(packed: Tensor, order: Tensor, b: Tensor, is_transposed: bool) -> Tensor:
    """The solution for the matrix that has these factors, or for its transpose."""
    if not is_transposed:
        halfway = substitute(packed, taken(b, -2, order), is_upper=False, is_unit=True)
        return substitute(packed, halfway, is_upper=True, is_unit=False)
    halfway = substitute(packed.mT, b, is_upper=False, is_unit=False)
    x = substitute(packed.mT, halfway, is_upper=True, is_unit=True)
    return put(x.zeros_like(), -2, order, x)


@algorithm
def order_of(pivots: Tensor, rows: int) -> Tensor:
    """The `order` of `rows` rows after the exchanges of LAPACK's pivots, which count from 1 and are checked."""
    pivots = (pivots.unsqueeze(-2).cast(dtypes.int64) - 1).cast(dtypes.uint64)

    def exchange(number: Index, order: Tensor) -> Tensors:
        other = pivots[..., span(number)]
        found = order.gather(-1, other)
        order = order.scatter(-1, other, order[..., span(number)])
        return (updated(order, ALL, span(number), found),)

    return iterate(int(pivots.shape[-1]), exchange, _numbers(pivots, rows))[0].mT
