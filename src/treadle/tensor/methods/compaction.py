"""Results whose length is data: the elements that a mask chooses, or each element as often as its count says."""

from __future__ import annotations

from typing import TYPE_CHECKING

from treadle.ir.dtype import Number, dtypes, index_dtype
from treadle.ir.index import Index, product
from treadle.ir.ops import Op, Scattering, Span
from treadle.lazy.trace import require
from treadle.lazy.value import Value
from treadle.support.errors import ArgumentError, DTypeError
from treadle.tensor.arguments import to_size
from treadle.tensor.base import TensorBase, TensorLike
from treadle.tensor.operands import (
    along,
    broadcast_to,
    common_device,
    require_fit,
)

if TYPE_CHECKING:
    from treadle.tensor.tensor import Tensor


class Compaction(TensorBase):
    __slots__ = ()

    def _true_places(self: Tensor, name: str, size: Index | None) -> Tensor:
        """The flat positions of the first `size` true elements, and -1 for each that is lacking."""
        mask = self._reshaped([product(self._shape)])
        dtype = index_dtype(mask._shape[0])
        count = to_size(name, mask.sum(dtype=dtype)._measured() if size is None else size)
        # One extra slot takes all the elements that are not wanted.
        slots = mask.where((mask._as(dtype).cumsum() - 1).long().minimum(count), count)
        lacking = Value.constant(-1, (count + 1,), dtype, self._device)
        places = Value.iota(mask._shape[0], dtype, self._device)
        packed = lacking.apply(Op.SCATTER, slots._value, places, arg=Scattering(None, 0))
        return self._of(packed.slice(0, Span(0, count)))

    def _repeated_unevenly(self: Tensor, axis: int, repeats: Value) -> Tensor:
        """`repeat_interleave` by a count for each element along `axis`."""
        name, size = "repeat_interleave", self._shape[axis]
        common_device(name, (self._value, repeats))
        if not repeats.dtype.is_integer:
            raise DTypeError(f"{name} needs integer counts, got {repeats.dtype}.")
        counts = self._of(broadcast_to(name, repeats.cast(dtypes.int64), (size,))).contiguous().realize()
        total = (counts < 0).any().where(-1, counts.sum())._measured()
        require(total, lambda _: ArgumentError(f"{name} needs counts of 0 or more, got a negative one."))
        # Each place reads the element whose number is that of the runs that have ended by then.
        ends = counts.cumsum().clamp(0, total)._value
        zeros = Value.constant(0, (total + 1,), dtypes.int64, self._device)
        ended = zeros.apply(Op.SCATTER, ends, ends.filled(1), arg=Scattering(Op.ADD, 0))
        places = self._of(ended.slice(0, Span(0, total))).cumsum().minimum(size - 1)
        return self._at(axis, self._of(along(places._value, axis, self.ndim)))

    def masked_select(self: Tensor, mask: TensorLike, size: Index | None = None, fill_value: Number = 0) -> Tensor:
        """A vector of the elements where `mask` is true.

        Its length is read from the mask. With `size` it is cut, or padded with `fill_value`, as a loop or vmap needs.
        """
        name = "masked_select"
        value, condition = self._with_mask(name, mask)
        places = self._of(condition)._true_places(name, size)
        require_fit(name, fill_value, self.dtype)
        padded = self._of(value.reshape([product(value.shape)])).pad((1, 0), value=fill_value)
        return self._of(padded._value.apply(Op.GATHER, (places + 1).long()._value, arg=0))

    def nonzero(self: Tensor, size: Index | None = None, fill_value: int = 0) -> Tensor:
        """A row of coordinates for each element that is not zero. `size` and `fill_value` are as in `masked_select`."""
        places = self.bool()._true_places("nonzero", size)
        require_fit("nonzero", fill_value, places.dtype)
        if not self._shape:
            return self.zeros(places._shape[0], 0, dtype=places.dtype, device=self._device)
        columns = [places // product(self._shape[axis + 1 :]) % each for axis, each in enumerate(self._shape)]
        return (places < 0).unsqueeze(1).where(fill_value, columns[0].stack(*columns[1:], dim=1))
