"""New tensors put together from the elements of others: joined, padded, repeated or rolled."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from treadle.ir.dimensions import (
    are_equal,
    at_least,
    hints_in,
    is_empty,
    larger,
    most_of,
    smaller,
)
from treadle.ir.dtype import Constant, dtypes
from treadle.ir.index import Index, Shape, high, low, product
from treadle.ir.node import with_size
from treadle.ir.ops import Op, Padding, Scattering, Span
from treadle.lazy.trace import require
from treadle.lazy.value import Value
from treadle.support.errors import ArgumentError, DTypeError, ShapeError
from treadle.tensor.arguments import (
    Sizes,
    as_size,
    is_sequence,
    require_among,
    require_rank,
    spread,
    to_axis,
    to_index,
    to_indices,
    to_shape,
    to_size,
)
from treadle.tensor.base import TensorBase, TensorLike
from treadle.tensor.operands import (
    along,
    common_device,
    common_size,
    require_fit,
    resized,
    result_type,
    scalar_value,
    with_rank,
)

if TYPE_CHECKING:
    from treadle.tensor.tensor import Tensor

Widths = list[tuple[Index, Index]]
PAD_MODES = ("constant", "reflect", "replicate", "circular")


def _concatenated(values: Sequence[Value], axis: int) -> Value:
    first, *others = values  # Empty operands stay, so that they too get a gradient.
    return first.apply(Op.CONCATENATE, *others, arg=axis) if others else first


def _joinable(name: str, values: list[Value], free_axis: int | None) -> list[Value]:
    """The values with one dtype, and with equal sizes on all axes but `free_axis`."""
    common_device(name, values)
    exception = "" if free_axis is None else f" except along axis {free_axis}"
    problem = f"{name} needs equal shapes{exception}, got {{}} and {{}}."
    shape = first = values[0].shape
    for value in values[1:]:
        if len(value.shape) != len(shape):
            raise ShapeError(problem.format(hints_in(first), hints_in(value.shape)))
        shape = tuple(
            size if axis == free_axis else common_size(size, own, problem, first, value.shape)
            for axis, (size, own) in enumerate(zip(shape, value.shape))
        )
    dtype = result_type(values)
    return [
        resized(value.cast(dtype), shape if free_axis is None else with_size(shape, free_axis, value.shape[free_axis]))
        for value in values
    ]


def _tensors(name: str, arguments: tuple[Any, ...]) -> tuple[Tensor, ...]:
    """Accepts PyTorch's `Tensor.cat([a, b])` too."""
    tensors = spread(arguments)
    if not tensors or not all(isinstance(each, TensorBase) for each in tensors):
        raise DTypeError(f"{name} needs one or more tensors, with the axis as dim=, got {tensors!r:.80}.")
    return tensors


def _pad_widths(padding: Sequence[Any], shape: Shape) -> Widths:
    """(before, after) for each axis, from a list of such pairs or from a flat list that starts at the last axis."""
    if any(each is None or is_sequence(each) for each in padding):
        pairs = [(0, 0) if each is None else to_indices("pad", (each,)) for each in padding]
    else:
        flat = to_indices("pad", (padding,))
        pairs = [flat[start : start + 2] for start in range(0, len(flat), 2)][::-1]
        pairs = [(0, 0)] * (len(shape) - len(pairs)) + pairs
    if len(pairs) != len(shape) or any(len(pair) != 2 for pair in pairs):
        raise ShapeError(
            f"pad needs a (before, after) for each axis of shape {hints_in(shape)}, got {hints_in(tuple(padding))}."
        )
    return [(pair[0], pair[1]) for pair in pairs]


def _split_width(width: Index) -> tuple[Index, Index]:
    """(added, removed). A `Variable` that may have either sign must add."""
    if low(width) < 0 and (high(width) <= 0 or not at_least(most_of(width), 0)):
        return 0, -width
    require(width, lambda at: ArgumentError(f"pad needs a Variable width to be 0 or more, got {at(width)}."))
    return width, 0


def _added_and_removed(widths: Widths) -> tuple[Widths, Widths]:
    added, removed = [], []
    for pair in widths:
        (added_before, removed_before), (added_after, removed_after) = map(_split_width, pair)
        added.append((added_before, added_after))
        removed.append((removed_before, removed_after))
    return added, removed


def _extended(value: Value, axis: int, before: Index, after: Index, mode: str) -> Value:
    """`value`, padded along one axis with its own elements."""
    size = value.shape[axis]
    if is_empty((size,)) and are_equal(before + after, 0):
        return value
    for width in (before, after):
        margin = {"reflect": size - width - 1, "circular": size - width, "replicate": size - 1}[mode]
        require(
            margin,
            lambda at: ShapeError(f"pad in {mode} mode cannot add {at(before), at(after)} to a size of {at(size)}."),
        )

    def edge(width: Index, reflected: Index, wrapped: Index, nearest: Index) -> list[Value]:
        """What is added on one side, which starts at one of the three positions, according to the mode."""
        if width == 0:
            return []
        if mode == "replicate":
            return [value.slice(axis, Span(nearest, 1)).expand(with_size(value.shape, axis, width))]
        return [value.slice(axis, Span(reflected, width, -1) if mode == "reflect" else Span(wrapped, width))]

    front = edge(before, reflected=before, wrapped=size - before, nearest=0)
    back = edge(after, reflected=size - 2, wrapped=0, nearest=size - 1)
    return _concatenated([*front, value, *back], axis)


def _rolled(value: Value, axis: int, first: Index) -> Value:
    """The elements from `first` on, and then those before it."""
    size = value.shape[axis]
    if not isinstance(first, int):  # Pieces whose sizes vary would each need a mask too.
        return _concatenated([value, value], axis).slice(axis, Span(first, size))
    return _concatenated([value.slice(axis, Span(first, size - first)), value.slice(axis, Span(0, first))], axis)


class Assembly(TensorBase):
    __slots__ = ()

    def cat(self: Tensor, *args: Tensor, dim: int = 0) -> Tensor:
        """This tensor and `args`, joined along the existing axis `dim`."""
        tensors = _tensors("cat", (self, *args))
        first = tensors[0]
        require_rank("cat", first._shape, 1)
        axis = to_axis("cat", dim, first.ndim)
        values = [tensor._value for tensor in tensors]
        joined = _concatenated(_joinable("cat", values, axis), axis)
        return first._of(joined.alias() if joined in values else joined)

    def stack(self: Tensor, *args: Tensor, dim: int = 0) -> Tensor:
        """This tensor and `args`, which have one shape, joined along a new axis `dim`."""
        tensors = _tensors("stack", (self, *args))
        first = tensors[0]
        axis = to_axis("stack", dim, first.ndim + 1)
        values = _joinable("stack", [tensor._value for tensor in tensors], None)
        shape = (*values[0].shape[:axis], 1, *values[0].shape[axis:])
        return first._of(_concatenated([value.reshape(shape) for value in values], axis))

    def pad(
        self: Tensor,
        padding: Sequence[Index | tuple[Index, Index] | None],
        mode: str = "constant",
        value: complex = 0.0,
    ) -> Tensor:
        """Pads by a `(before, after)` for each axis, or by a flat list from the last axis back. Negatives crop."""
        require_among("pad", "a mode", mode, PAD_MODES)
        if isinstance(value, complex) and self.dtype.is_complex:
            return self.real.pad(padding, mode, value.real).complex(self.imag.pad(padding, mode, value.imag))
        source = self._value
        shape = source.shape
        widths = _pad_widths(padding, shape)
        added, removed = _added_and_removed(widths)

        def error(at: Any) -> Exception:
            given = [tuple(map(at, pair)) for pair in widths]
            return ShapeError(f"pad by {given} crops more than all of shape {tuple(map(at, shape))}.")

        def cropped(source: Value) -> Value:
            for axis, (before, after) in enumerate(removed):
                if (before, after) != (0, 0):
                    size = source.shape[axis] - before - after
                    require(size, error)
                    source = source.slice(axis, Span(before, size))
            return source

        # As in PyTorch, a circle is made of what cropping leaves, while a reflection may show what is cropped.
        if mode == "circular":
            source = cropped(source)
        if mode != "constant":
            for axis, pair in enumerate(added):
                if pair != (0, 0):
                    source = _extended(source, axis, *pair, mode)
        elif any(pair != (0, 0) for pair in added):
            require_fit("pad", value, source.dtype)
            source = source.apply(Op.PAD, arg=Padding(tuple(added), Constant.of(value.real, source.dtype)))
        return self._new(source if mode == "circular" else cropped(source))

    def repeat(self: Tensor, repeats: Sizes, *args: Index) -> Tensor:
        """The whole tensor, tiled `repeats[i]` times along axis `i`. Extra entries add axes in front."""
        value, counts = self._value, to_shape("repeat", (repeats, *args))
        if len(counts) < len(value.shape):
            raise ShapeError(f"repeat needs a count for each axis of shape {self.shape}, got {hints_in(counts)}.")
        pairs = list(zip(counts, with_rank(value.shape, len(counts))))
        # Each axis gets one for its copies in front of it, and the two are merged.
        single = value.reshape(itertools.chain.from_iterable((1, size) for _, size in pairs))
        return self._new(single.expand(itertools.chain.from_iterable(pairs)).reshape(map(product, pairs)))

    def repeat_interleave(self: Tensor, repeats: Index | TensorLike, dim: int | None = None) -> Tensor:
        """Each element `repeats` times in a row along `dim`, or along the flattened tensor.

        `repeats` is one count, or a vector with a count for each element.
        """
        value = (self.flatten() if dim is None or not self._shape else self)._value
        axis, shape = to_axis("repeat_interleave", dim or 0, len(value.shape)), value.shape
        if isinstance(given := as_size(repeats), TensorBase) or is_sequence(given):
            counts = self._as_value(given)
            if counts.shape not in ((), (1,)) or not counts.dtype.is_integer:
                return self._of(value)._repeated_unevenly(axis, counts)
            repeats = self._of(counts)._measured()
        count = to_size("repeat_interleave", repeats)
        before, after = shape[: axis + 1], shape[axis + 1 :]
        value = value.reshape((*before, 1, *after)).expand((*before, count, *after))
        return self._of(value.reshape(with_size(shape, axis, shape[axis] * count)))

    def roll(self: Tensor, shifts: Sizes, dims: int | Sequence[int] | None = None) -> Tensor:
        """The elements moved `shifts` places along `dims`, or along the flattened tensor, wrapping around."""
        value = (self.flatten() if dims is None or not self._shape else self)._value
        amounts, axes = to_indices("roll", (shifts,)), spread((0 if dims is None else dims,))
        if len(amounts) != len(axes):
            raise ArgumentError(f"roll needs one shift for each axis, got shifts {shifts} and dims {dims}.")
        for amount, dim in zip(amounts, axes):
            axis = to_axis("roll", dim, len(value.shape))
            if (size := value.shape[axis]) != 0:
                value = _rolled(value, axis, -amount % size)
        return self._new(value.reshape(self._shape))

    def diag(self: Tensor) -> Tensor:
        """A square matrix with this vector on its diagonal, or the diagonal of this matrix."""
        if self.ndim not in (1, 2):
            raise ShapeError(f"diag needs a vector or a matrix, got shape {self.shape}.")
        if self.ndim == 2:
            return self.diagonal()
        (size,) = self._shape
        zeros = Value.constant(0, (size, size), self.dtype, self._device)
        columns = Value.iota(size, dtypes.int64, self._device).reshape((size, 1))
        return self._of(zeros.apply(Op.SCATTER, columns, self._value.reshape((size, 1)), arg=Scattering(None, 1)))

    def diagonal(self: Tensor, offset: Index = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
        """The elements `offset` above the diagonal of axes `dim1` and `dim2`, along a new last axis."""
        rank, shift = self.ndim, to_index("diagonal", offset)
        require_rank("diagonal", self._shape, 2)
        pair = to_axis("diagonal", dim1, rank), to_axis("diagonal", dim2, rank)
        if pair[0] == pair[1]:
            raise ArgumentError(f"diagonal needs two different axes, got {dim1} and {dim2}.")
        planes = self.permute([*(axis for axis in range(rank) if axis not in pair), *pair])
        *others, rows, columns = planes._shape
        row, column = larger(0, -shift), larger(0, shift)
        count = larger(0, smaller(rows - row, columns - column))
        if isinstance(rows, int) and isinstance(columns, int) and isinstance(count, int):
            span = Span(row * columns + column if count else 0, count, columns + 1)
            return self._of(planes.flatten(-2)._value.slice(rank - 2, span))
        # A slice has a constant step, so here each row is read at a column of its own.
        strip = planes._value.slice(rank - 2, Span(row if count != 0 else 0, count))
        places = Value.iota(count, dtypes.int64, self._device)
        places += scalar_value(column, places.shape, dtypes.int64, self._device)
        return self._of(strip.apply(Op.GATHER, along(places, rank - 2, rank), arg=rank - 1).reshape((*others, count)))
