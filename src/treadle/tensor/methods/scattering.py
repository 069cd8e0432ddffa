"""Sending elements to positions that are data: scatters, and packing the elements that a mask chooses."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from treadle.ir.dimensions import (
    hints_in,
    is_empty,
)
from treadle.ir.dtype import Number, dtypes, index_dtype, kind_rank, promote
from treadle.ir.index import Index, product
from treadle.ir.node import with_size
from treadle.ir.ops import Op, Scattering, Span, identity_of
from treadle.lazy.trace import require
from treadle.lazy.value import Value
from treadle.support.errors import ArgumentError, DTypeError, ShapeError
from treadle.tensor.arguments import to_axis, to_shape
from treadle.tensor.base import TensorBase, TensorLike
from treadle.tensor.operands import (
    accumulator_type,
    along,
    broadcast_to,
    common_device,
    conformed,
    require_fit,
    require_shape,
    resized,
)
from treadle.tensor.subscripts import checked_positions

if TYPE_CHECKING:
    from treadle.tensor.tensor import Tensor

_COMBINES = {"sum": Op.ADD, "prod": Op.MUL, "mean": Op.ADD, "amax": Op.MAX, "amin": Op.MIN}


def _scattered(base: Value, axis: int, positions: Value, values: Value, combine: Op | None) -> Value:
    """Along the other axes, the positions may cover only the start of the base."""
    part = resized(base, with_size(positions.shape, axis, base.shape[axis]))
    result = part.apply(Op.SCATTER, positions, values, arg=Scattering(combine, axis))
    return result if part is base else base.apply(Op.UPDATE, result, arg=tuple(Span(0, size) for size in part.shape))


class Scatters(TensorBase):
    __slots__ = ()

    def _scatter_operands(
        self: Tensor, name: str, dim: int, index: TensorLike, src: TensorLike
    ) -> tuple[Value, int, Value, Value]:
        """The base, the axis, the positions and a value for each, all with at least one axis."""
        value, indices, source = self._value, self._require_integers(name, index), self._operand(name, src)
        common_device(name, (value, indices))
        axis, own, wanted = to_axis(name, dim, len(value.shape)), value.shape or (1,), indices.shape or (1,)
        # An empty index may have any shape. One that fits anyway need not tie a trace to being empty.
        fits_anyway = len(wanted) == len(own) and with_size(wanted, axis, own[axis]) == own
        fits_anyway = fits_anyway and (not isinstance(source, Value) or source.shape == wanted)
        if 0 in wanted or (0 in hints_in(wanted) and not fits_anyway and is_empty(wanted)):
            wanted = with_size(own, axis, 0)
            indices = Value.constant(0, wanted, indices.dtype, value.device)
            if isinstance(source, Value):
                source = self._of(source).flatten()[:0].reshape(wanted)._value
        given = (source.shape or (1,)) if isinstance(source, Value) else wanted

        def error(at: Any) -> Exception:
            shapes = (tuple(map(at, shape)) for shape in (indices.shape, value.shape, given))
            return ShapeError(
                f"{name} needs an index of the same rank as the tensor and src, no larger than src, and no larger than "
                "the tensor except along axis {}, got index {}, tensor {} and src {}.".format(axis, *shapes)
            )

        if not len(own) == len(wanted) == len(given):
            raise error(hints_in)
        for size, used in [*zip(with_size(own, axis, wanted[axis]), wanted), *zip(given, wanted)]:
            require(size - used, error)
        if isinstance(source, Value):
            if kind_rank(source.dtype) > kind_rank(value.dtype):
                raise DTypeError(f"{name} cannot write {source.dtype} values to a {value.dtype} tensor. Cast first.")
            source = resized(source.reshape(given), wanted)
        positions = checked_positions(indices.reshape(wanted), own[axis], value.device)
        return value.reshape(own), axis, positions, conformed(name, source, positions.filled(0, value.dtype))

    def _scatter_reduce(
        self: Tensor, name: str, dim: int, index: TensorLike, src: TensorLike, reduce: str, include_self: bool
    ) -> Tensor:
        base, axis, positions, values = self._scatter_operands(name, dim, index, src)
        combine, wide = _COMBINES[reduce], accumulator_type(self.dtype)
        base, values = base.cast(wide), values.cast(wide)
        if not include_self:
            base = _scattered(base, axis, positions, values.filled(identity_of(combine, wide).value), None)
        result = self._of(_scattered(base, axis, positions, values, combine))
        if reduce == "mean":
            dtype = index_dtype(positions.shape[axis] + 1)
            counts = _scattered(
                base.filled(1 if include_self else 0, dtype), axis, positions, values.filled(1, dtype), Op.ADD
            )
            result = result.div(self._of(counts).maximum(1)._as(wide), None if wide.is_inexact else "floor")
        return self._of(result._value.cast(self.dtype).reshape(self._shape))

    def scatter(self: Tensor, dim: int, index: TensorLike, src: TensorLike, reduce: str | None = None) -> Tensor:
        """A copy with each element of `src` put where `gather(dim, index)` would read it from.

        The last of equal positions wins, unless `reduce` is "add" or "multiply". `src` may be a number.
        """
        if reduce is None:
            return self._of(_scattered(*self._scatter_operands("scatter", dim, index, src), None).reshape(self._shape))
        if reduce not in ("add", "multiply"):
            raise ArgumentError(f"scatter needs reduce to be None, 'add' or 'multiply', got {reduce!r}.")
        return self._scatter_reduce("scatter", dim, index, src, "sum" if reduce == "add" else "prod", True)

    def scatter_add(self: Tensor, dim: int, index: TensorLike, src: TensorLike) -> Tensor:
        """`scatter`, where each element of `src` is added to what is at its position."""
        return self._scatter_reduce("scatter_add", dim, index, src, "sum", True)

    def scatter_reduce(
        self: Tensor, dim: int, index: TensorLike, src: TensorLike, reduce: str, include_self: bool = True
    ) -> Tensor:
        """`scatter`, where all that meets at a position is combined by "sum", "prod", "mean", "amax" or "amin".

        Without `include_self`, this tensor's own value counts only where nothing arrives.
        """
        if reduce not in _COMBINES:
            raise ArgumentError(f"scatter_reduce needs reduce among {', '.join(_COMBINES)}, got {reduce!r}.")
        return self._scatter_reduce("scatter_reduce", dim, index, src, reduce, include_self)

    def index_add(self: Tensor, dim: int, index: TensorLike, source: TensorLike, alpha: Number = 1) -> Tensor:
        """A copy with `alpha` times each slice of `source` along `dim` added at its place in the vector `index`."""
        name, own = "index_add", self._shape or (1,)
        indices, given = self._require_integers(name, index), self._as_value(source)
        axis = to_axis(name, dim, self.ndim)
        common_device(name, (self._value, indices, given))
        if len(indices.shape) > 1:
            raise ShapeError(f"{name} needs a vector as its index, got shape {hints_in(indices.shape)}.")
        wanted = with_size(own, axis, product(indices.shape))
        problem = f"{name} needs a source of shape {{}}, with a slice along axis {axis} for each index, got {{}}."
        require_shape(given.shape or (1,), wanted, problem, wanted, given.shape)
        values = self._of(resized(given.reshape(given.shape or (1,)), wanted))
        if alpha != 1:
            values = values._as(accumulator_type(promote(self.dtype, values.dtype))) * alpha
        if kind_rank(values.dtype) > kind_rank(self.dtype):
            raise DTypeError(f"{name} cannot add {values.dtype} values to a {self.dtype} tensor. Cast first.")
        positions = checked_positions(along(indices, axis, len(own)), own[axis], self._device)
        wide = accumulator_type(self.dtype)
        base = self._value.reshape(own).cast(wide)
        total = base.apply(Op.SCATTER, positions, values._value.cast(wide), arg=Scattering(Op.ADD, axis))
        return self._of(total.cast(self.dtype).reshape(self._shape))

    def _true_places(self: Tensor, name: str, size: Index | None) -> Tensor:
        """The flat positions of the first `size` true elements, and -1 for each that is lacking."""
        mask = self._reshaped([product(self._shape)])
        dtype = index_dtype(mask._shape[0])
        (count,) = to_shape(name, ([mask.sum(dtype=dtype)._measured() if size is None else size],))
        # One extra slot takes all the elements that are not wanted.
        slots = mask.where((mask._as(dtype).cumsum() - 1).long().minimum(count), count)
        lacking = Value.constant(-1, (count + 1,), dtype, self._device)
        places = Value.iota(mask._shape[0], dtype, self._device)
        return self._of(_scattered(lacking, 0, slots._value, places, None).slice(0, Span(0, count)))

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
        ended = _scattered(Value.constant(0, (total + 1,), dtypes.int64, self._device), 0, ends, ends.filled(1), Op.ADD)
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
