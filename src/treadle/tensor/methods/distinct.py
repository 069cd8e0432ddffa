"""The distinct elements of a tensor, or its distinct slices along an axis, and how often each occurs."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from treadle.ir.dimensions import doublings, hint_of, is_empty
from treadle.ir.dtype import dtypes, index_dtype
from treadle.ir.index import Index, ceil_divide, likely, product
from treadle.ir.node import with_size
from treadle.ir.ops import Op, Scattering, Span
from treadle.lazy.trace import require
from treadle.lazy.value import Value
from treadle.support.errors import ArgumentError, DTypeError, ShapeError
from treadle.tensor.arguments import require_rank, to_axis, to_index
from treadle.tensor.base import TensorBase, TensorLike
from treadle.tensor.operands import along, common_device, require_shape, resized

if TYPE_CHECKING:
    from treadle.tensor.tensor import Tensor

HASH_FACTOR = 0x9E3779B97F4A7C15
"""2^64 over the golden ratio. The top bits of its multiples spread evenly, even for evenly spaced keys."""
SLOT_BITS = 16
"""A hash table of 2^16 positions stays in a core's own cache."""
MANY_KEYS = 2 << SLOT_BITS
"""From here on, dropping repeats with the table costs a small share of the sort that it may shorten."""


class Distinct(TensorBase):
    __slots__ = ()

    def _runs(self: Tensor) -> tuple[Tensor, Tensor]:
        """The order that sorts the last axis, and the places in that order at which a new value starts."""
        axis = self.ndim - 1
        values, order = self.contiguous().sort()
        places = values._places(axis)
        return order, (places._equals(0) | (values != values._at(axis, (places - 1).maximum(0)))).contiguous()

    def _ranks(self: Tensor, starts: Tensor) -> Tensor:
        """For this order and its `starts`, how many distinct values are less than each element."""
        axis = self.ndim - 1
        ranks = (starts._as(self.dtype).cumsum(axis) - 1)._value
        positions = self._value.cast(dtypes.int64)
        return self._of(ranks.filled(0).apply(Op.SCATTER, positions, ranks, arg=Scattering(None, axis)))

    def _column_keys(self: Tensor) -> Tensor:
        """A key for each column of this matrix, in the columns' lexicographic order. Each step merges pairs of rows."""
        keys, (rows, columns) = self, self._shape
        for _ in range(doublings(rows)):
            order, starts = keys._runs()
            ranks, rows = order._ranks(starts)._value.cast(dtypes.int64).pad(0, 0, 1), ceil_divide(rows, 2)
            even, odd = (self._of(ranks.slice(0, Span(first, rows, 2))) for first in (0, 1))
            keys = even * columns + odd
        return keys[0]

    def _distinct_by_sorting(self: Tensor) -> tuple[Tensor, Tensor]:
        """For a vector: the first position of each distinct value, from the least up, and each element's rank."""
        order, starts = self._runs()
        order.realize(starts)
        return order._at(0, starts._true_places("unique", None).maximum(0)), order._ranks(starts)

    def _originals(self: Tensor) -> Tensor:
        """For a vector: the position of the first element in each one's hash slot if that is equal, or else its own."""
        bits = self.bitcast(f"uint{self.dtype.bits}") if self.dtype.is_float else self
        slots = (bits._as(dtypes.uint64) * HASH_FACTOR >> (64 - SLOT_BITS)).long()
        places = self._places(0)
        table = Value.constant(places.dtype.max, (1 << SLOT_BITS,), places.dtype, self._device)
        table = table.apply(Op.SCATTER, slots._value, places._value, arg=Scattering(Op.MIN, 0))
        firsts = self._of(table)._at(0, slots)
        return (self._at(0, firsts) == self).where(firsts, places)

    def _distinct_by_hashing(self: Tensor) -> tuple[Tensor, Tensor]:
        """As `_distinct_by_sorting`, which gets only the elements that a hash table does not show to be repeats."""
        keys = self.contiguous()
        originals = keys._originals().contiguous().realize(keys)
        kept = (originals == keys._places(0))._true_places("unique", None).maximum(0).contiguous().realize()
        firsts, ranks = keys._at(0, kept)._distinct_by_sorting()
        spread = Value.constant(0, self._shape, ranks.dtype, self._device)
        spread = spread.apply(Op.SCATTER, kept.long()._value, ranks._value, arg=Scattering(None, 0))
        return kept._at(0, firsts), self._of(spread)._at(0, originals)

    def unique(
        self: Tensor, sorted: bool = True, return_inverse: bool = False, return_counts: bool = False,
        dim: int | None = None,
    ) -> Any:  # fmt: skip
        """The distinct elements, or the distinct slices along `dim`. They always come in order, and NaNs all differ.

        `return_inverse` adds the position of each element in the result, and `return_counts` how often each occurs.
        A gradient flows to the first of equal elements.
        """
        if dim is None:
            source, axis = self.flatten(), 0
            keys = source.detach()
        else:
            require_rank("unique with dim", self._shape, 1)
            source, axis = self, to_axis("unique", dim, self.ndim)
            others = with_size(self._shape, axis, 1)
            if is_empty(others):
                raise ShapeError(f"unique along axis {axis} needs elements along the others, got shape {self.shape}.")
            axis_last = self.detach().permute([*(each for each in range(self.ndim) if each != axis), axis])
            keys = axis_last._reshaped([product(others), self._shape[axis]])._column_keys()
        (size,) = keys._shape
        has_many = likely(hint_of(size)) >= MANY_KEYS
        firsts, ranks = keys._distinct_by_hashing() if has_many else keys._distinct_by_sorting()
        ranks = ranks._as(index_dtype(size))
        results = [source._at(axis, self._of(along(firsts._value, axis, source.ndim)))]
        if return_inverse:
            results.append(self._of(ranks._value.reshape(self._shape)) if dim is None else ranks)
        if return_counts:
            zeros, ones = firsts._value.filled(0, ranks.dtype), ranks._value.filled(1)
            results.append(self._of(zeros.apply(Op.SCATTER, ranks.long()._value, ones, arg=Scattering(Op.ADD, 0))))
        return tuple(results) if len(results) > 1 else results[0]

    def bincount(self: Tensor, weights: TensorLike | None = None, minlength: Index = 0) -> Tensor:
        """How often each of 0, 1, 2, ... occurs in this vector of integers, or the sum of its `weights`.

        The result reaches the greatest element, or has `minlength` elements if that is more. Integer weights are summed
        as float64.
        """
        name, least = "bincount", to_index("bincount", minlength)
        if self.ndim != 1:
            raise ShapeError(f"{name} needs a vector, got shape {self.shape}.")
        if not self.dtype.is_integer:
            raise DTypeError(f"{name} needs integers, got {self.dtype}.")
        require(least, lambda at: ArgumentError(f"{name} needs a minlength of 0 or more, got {at(least)}."))
        if weights is None:
            terms = self.ones_like(index_dtype(self._shape[0]))
        else:
            terms = self._of(self._as_value(weights))
            problem = f"{name} needs a weight for each element, got the shapes {{}} and {{}}."
            require_shape(terms._shape, self._shape, problem, self._shape, terms._shape)
            terms = terms if terms.dtype.is_float else terms.double()
        # A negative element counts as the greatest int64, so that one pass finds both it and the length.
        bins = self.long()
        greatest = self._of((bins < 0).where(dtypes.int64.max, bins)._value.reduce(Op.MAX, [0])).maximum(least - 1)
        length = greatest._equals(dtypes.int64.max).where(-1, greatest + 1)._measured()
        require(length, lambda _: ArgumentError(f"{name} needs integers from 0 to 2**63 - 2, got one outside."))
        values = resized(terms._value, self._shape).cast(terms.dtype.arithmetic)
        zeros = Value.constant(0, (length,), values.dtype, common_device(name, (self._value, values)))
        return self._of(zeros.apply(Op.SCATTER, bins._value, values, arg=Scattering(Op.ADD, 0)).cast(terms.dtype))
