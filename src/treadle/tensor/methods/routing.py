"""Products in which the data decide which matrix each row meets."""

from __future__ import annotations

from typing import TYPE_CHECKING

from treadle.ir.dimensions import at_least, is_empty, largest_of, smaller
from treadle.ir.dtype import dtypes
from treadle.ir.index import Index
from treadle.lazy.value import Value
from treadle.support.errors import ArgumentError, DTypeError, ShapeError
from treadle.tensor.base import TensorBase, TensorLike
from treadle.tensor.operands import common_device, common_size, resized
from treadle.tensor.subscripts import checked_unsigned

if TYPE_CHECKING:
    from treadle.tensor.tensor import Tensor

TILE_ROWS = ((2048, 128), (256, 64), (128, 32), (32, 16), (8, 8), (2, 4))
"""Pairs of the least mean size of a group, and the rows of a tile for it.

Each tile reads a whole matrix, which favours tall tiles, and each group wastes up to one tile, which favours short.
"""


def _tile_rows(rows: Index, groups: Index) -> int:
    for mean, height in TILE_ROWS:
        if at_least(largest_of(rows), mean * largest_of(groups)):
            return height
    return 1


class Routing(TensorBase):
    __slots__ = ()

    def _counting(self: Tensor, count: Index) -> Tensor:
        return self._of(Value.iota(count, dtypes.int64, self._device))

    def _runs_of(self: Tensor, places: Tensor) -> Tensor:
        """Given these ends of runs, the run that each of `places` is in. The last run takes all the rest."""
        return (places.unsqueeze(1) >= self[:-1]).sum(1, dtype=dtypes.int64)

    def _group_sizes(self: Tensor, group_sizes: TensorLike) -> Value:
        sizes = self._as_value(group_sizes)
        if not sizes.dtype.is_integer:
            raise DTypeError(f"ragged_dot needs integer group sizes, got {sizes.dtype}.")
        if not isinstance(group_sizes, TensorBase) and len(sizes.shape) == 1:
            for size in group_sizes:  # type: ignore[union-attr]
                if size < 0:
                    raise ArgumentError(f"ragged_dot needs group sizes of 0 or more, got {size}.")
        return sizes

    def _capped_at(self: Tensor, rows: Index) -> Tensor:
        """These group sizes as int64, none above `rows`. A negative one raises when it is computed."""
        if self.dtype.kind == "signed":
            return self._of(checked_unsigned(self._as(dtypes.int64).minimum(rows)._value, rows + 1))
        return self._as(dtypes.uint64).minimum(rows)._as(dtypes.int64)

    def ragged_dot(self: Tensor, weights: Tensor, group_sizes: TensorLike) -> Tensor:
        """Runs of the rows of this `(m, k)` matrix, each times its own matrix of the `(groups, k, n)` weights.

        `group_sizes` has the length of each run, and is data, so new lengths compile nothing. Rows after the last run
        give zeros, and runs are cut at row `m`. A negative length in a tensor raises `IndexError` when it is computed.
        """
        if not isinstance(weights, TensorBase):
            raise DTypeError(f"ragged_dot needs a tensor of weights, got {type(weights).__name__}.")
        given = self._group_sizes(group_sizes)
        common_device("ragged_dot", (self._value, weights._value, given))
        problem = "ragged_dot needs rows (m, k), weights (groups, k, n) and sizes (groups,), got {}, {} and {}."
        shapes = (self._shape, weights._shape, given.shape)
        if (self.ndim, weights.ndim, len(given.shape)) != (2, 3, 1):
            raise ShapeError(problem.format(self.shape, weights.shape, self._of(given).shape))
        rows, columns = self._shape[0], weights._shape[2]
        terms = common_size(self._shape[1], weights._shape[1], problem, *shapes)
        groups = common_size(weights._shape[0], given.shape[0], problem, *shapes)
        if is_empty((rows, groups)):
            return self[:, :0] @ weights.sum(0)[:0]

        sizes = self._of(resized(given, (groups,)))._capped_at(rows)
        totals = sizes.cumsum()
        starts, ends = (totals - sizes).minimum(rows), totals.minimum(rows)

        # Each group is padded to whole tiles, so that a tile meets one matrix. No sizes can need more tiles than these.
        height = _tile_rows(rows, groups)
        count = (rows + smaller(groups, rows) * (height - 1)) // height
        padded_sizes = (ends - starts + (height - 1)) // height * height
        padded_ends = padded_sizes.cumsum()
        shifts = (padded_ends - padded_sizes - starts).contiguous()

        # Each tile gathers its rows, and zeros for the padding, and meets the matrix of the group that owns it.
        owners = padded_ends._runs_of(self._counting(count) * height).contiguous()
        sources = self._counting(count * height)._reshaped([count, height]) - shifts._at(0, owners).unsqueeze(1)
        is_real = (sources < ends._at(0, owners).unsqueeze(1))._reshaped([count * height, 1]).contiguous()
        sources = sources.minimum(rows - 1)._reshaped([count * height, 1]).contiguous()
        tiles = is_real.where(self._of(resized(self._value, (rows, terms)))._at(0, sources), False)

        matrices = self._of(resized(weights._value, (groups, terms, columns)))._at(0, owners._reshaped([count, 1, 1]))
        products = (tiles._reshaped([count, height, terms]) @ matrices)._reshaped([count * height, columns])

        # Each row of the result is read from its place among the padded ones.
        row = self._counting(rows)
        is_grouped = row < ends[-1]
        places = is_grouped.where(row + shifts._at(0, ends._runs_of(row)), 0).contiguous()
        return is_grouped.unsqueeze(1).where(products._at(0, places.unsqueeze(1)), False)
