"""Sending elements to positions that are data."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from treadle.ir.dimensions import (
    hints_in,
    is_empty,
)
from treadle.ir.dtype import Number, index_dtype, kind_rank, promote
from treadle.ir.index import Shape, product
from treadle.ir.node import with_size
from treadle.ir.ops import Op, Scattering, Span, identity_of
from treadle.lazy.trace import require
from treadle.lazy.value import Value
from treadle.support.errors import ArgumentError, DTypeError, ShapeError
from treadle.tensor.arguments import require_among, to_axis
from treadle.tensor.base import TensorBase, TensorLike
from treadle.tensor.operands import (
    Operand,
    accumulator_type,
    along,
    common_device,
    conformed,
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


def _is_empty_index(shape: Shape, base: Shape, axis: int, source: Operand) -> bool:
    """Whether an index of `shape` counts as empty, in which case any shape will do.

    One that varies and fits anyway does not count, so that its trace is not tied to being empty.
    """
    if 0 in shape:
        return True
    fits_base = len(shape) == len(base) and with_size(shape, axis, base[axis]) == base
    fits_source = not isinstance(source, Value) or source.shape == shape
    return 0 in hints_in(shape) and not (fits_base and fits_source) and is_empty(shape)


class Scatters(TensorBase):
    __slots__ = ()

    def _scatter_operands(
        self: Tensor, name: str, dim: int, index: TensorLike, src: TensorLike
    ) -> tuple[Value, int, Value, Value]:
        """The base, the axis, the positions and a value for each, all with at least one axis."""
        value, indices, source = self._value, self._require_integers(name, index), self._operand(name, src)
        common_device(name, (value, indices))
        axis, own, wanted = to_axis(name, dim, len(value.shape)), value.shape or (1,), indices.shape or (1,)
        if _is_empty_index(wanted, own, axis, source):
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
            own = base.filled(1 if include_self else 0, dtype)
            counts = _scattered(own, axis, positions, values.filled(1, dtype), Op.ADD)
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
        return self._scatter_reduce("scatter", dim, index, src, "sum" if reduce == "add" else "prod", include_self=True)

    def scatter_add(self: Tensor, dim: int, index: TensorLike, src: TensorLike) -> Tensor:
        """`scatter`, where each element of `src` is added to what is at its position."""
        return self._scatter_reduce("scatter_add", dim, index, src, "sum", include_self=True)

    def scatter_reduce(
        self: Tensor, dim: int, index: TensorLike, src: TensorLike, reduce: str, include_self: bool = True
    ) -> Tensor:
        """`scatter`, where all that meets at a position is combined by "sum", "prod", "mean", "amax" or "amin".

        Without `include_self`, this tensor's own value counts only where nothing arrives.
        """
        require_among("scatter_reduce", "reduce", reduce, _COMBINES)
        return self._scatter_reduce("scatter_reduce", dim, index, src, reduce, include_self)

    def index_add(self: Tensor, dim: int, index: TensorLike, source: TensorLike, alpha: Number = 1) -> Tensor:
        """A copy with `alpha` times each slice of `source` along `dim` added at its place in the vector `index`."""
        name, own = "index_add", self._shape or (1,)
        indices, given = self._index_vector(name, index), self._as_value(source)
        axis = to_axis(name, dim, self.ndim)
        common_device(name, (self._value, given))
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
