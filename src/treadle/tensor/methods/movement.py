"""Views: the same elements under another shape. They see later writes to their base, and writing to one writes it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Self, overload

from treadle.ir.dimensions import (
    are_equal,
    at_least,
    hint_of,
    hints_in,
    is_empty,
    number_of,
    resolved,
)
from treadle.ir.division import exact_quotient
from treadle.ir.index import Affine, Index, Shape, ceil_divide, high, low, product
from treadle.ir.node import spans_along
from treadle.ir.ops import Op, Span, Window
from treadle.lazy.trace import require
from treadle.support.errors import ArgumentError, OutOfRangeError, ShapeError
from treadle.tensor.arguments import (
    Sizes,
    as_number,
    is_sequence,
    require_not_negative,
    require_rank,
    spread,
    to_axes,
    to_axis,
    to_index,
    to_indices,
    to_integer,
    to_shape,
)
from treadle.tensor.base import TensorBase
from treadle.tensor.operands import common_size, is_stretched, with_rank


def _cancelled(old: Shape, new: Sequence[Index]) -> tuple[Index, Index]:
    """The two numbers of elements, each divided by those run-time sizes of `new` that divide the old number."""
    if Affine not in map(type, new):
        return resolved(product(old)), product(new)
    total, others = product(map(resolved, old)), []
    for size in map(resolved, new):
        if isinstance(size, Affine) and (quotient := exact_quotient(total, size)) is not None:
            total = quotient
        else:
            others.append(size)
    return total, product(others)


def _asked_sizes(name: str, sizes: Sequence[Any]) -> Shape:
    """The sizes that the user gave. One that varies, and is -1 in this call, means what -1 means."""
    asked = to_indices(name, (sizes,))
    return tuple([-1 if are_equal(size, -1) else size for size in asked]) if Affine in map(type, asked) else asked


def _with_inferred_size(name: str, old: Shape, new: Shape) -> Shape:
    known = tuple([size for size in new if size != -1])
    if len(known) < len(new):
        if len(known) + 1 < len(new) or is_empty(known):
            raise ShapeError(
                f"{name} cannot infer the -1 in {hints_in(new)} from {hints_in(old)}: it may be any of several sizes."
            )
        total, divisor = _cancelled(old, known)
        new = tuple(total // divisor if size == -1 else size for size in new)
    return to_shape(name, (new,))


def _have_same_count(old: Shape, new: Shape) -> bool:
    """Whether the numbers of elements are one expression, given what a trace may assume."""
    total, wanted = _cancelled(old, new)
    if hints_in(total) == hints_in(wanted):  # Otherwise what has cancelled may be 0.
        are_equal(total, wanted)  # Asking makes the trace assume it, which `resolved` then uses.
    return resolved(product(old)) == resolved(product(new))


def _equal_pieces(total: Index, each: Index) -> Shape:
    """Sizes that add up to `total`, of which all but the last are `each`."""
    if not at_least(each, 0 if is_empty((total,)) else 1):
        raise ArgumentError(f"split needs a positive size, got {hint_of(each)}.")
    whole = 0 if is_empty((total,)) else number_of((total - 1) // each)
    return (each,) * whole + (total - whole * each,)


class Movement(TensorBase):
    __slots__ = ()

    def _reshaped(self, shape: Sequence[Index]) -> Self:
        return self._viewed(Op.RESHAPE, tuple(shape))

    def _sliced(self, spans: Sequence[Span]) -> Self:
        """Whole axes need no SLICE, so that a write through them replaces the value outright."""
        shape = self._shape
        if all(span == (0, size, 1) for span, size in zip(spans, shape)):
            return self._reshaped(shape)
        return self._viewed(Op.SLICE, tuple(spans))

    @overload
    def size(self, dim: None = None) -> Shape: ...
    @overload
    def size(self, dim: int) -> Index: ...
    def size(self, dim: int | None = None) -> Shape | Index:
        """The shape, or the size of axis `dim`."""
        shape = self.shape
        if dim is not None and not shape:
            raise OutOfRangeError(f"size got axis {dim}, but a 0-d tensor has no axes.")
        return shape if dim is None else shape[to_axis("size", dim, len(shape))]

    def reshape(self, shape: Sizes, *args: Index) -> Self:
        """A view of the elements, in row-major order, with another shape. One size may be -1, to be inferred."""
        old, given = self._shape, spread((shape, *args))
        if None in given:
            given = tuple(old[axis] if size is None and axis < len(old) else size for axis, size in enumerate(given))
        asked = _asked_sizes("reshape", given)
        new = _with_inferred_size("reshape", old, asked)
        before, after = product(old), product(new)
        if before == after or _have_same_count(old, new):
            return self._viewed(Op.RESHAPE, new)
        common_size(before, after, "reshape needs the same number of elements, got {} to {}.", old, asked)
        return self._reshaped([before])._sliced([Span(0, after)])._reshaped(new)

    def view(self, shape: Sizes, *args: Index) -> Self:
        """The same as `reshape`."""
        return self.reshape(shape, *args)

    def expand(self, shape: Sizes, *args: Index) -> Self:
        """A view that repeats axes of size 1, and may add axes in front. A size of -1 keeps an axis as it is."""
        old = self._shape
        asked = _asked_sizes("expand", [-1 if size is None else size for size in spread((shape, *args))])
        problem, added = "expand cannot broadcast shape {} to {}.", len(asked) - len(old)
        if added < 0 or -1 in asked[:added]:
            raise ShapeError(problem.format(hints_in(old), hints_in(asked)))
        padded = with_rank(old, len(asked))
        new = to_shape("expand", ([own if size == -1 else size for own, size in zip(padded, asked)],))
        narrow = tuple(1 if is_stretched(own, size) else size for own, size in zip(padded, new))
        for own, size in zip(padded, narrow):
            common_size(own, size, problem, old, asked)
        view = self._reshaped(padded) if added else self
        if narrow != padded:
            view = view._sliced([Span(0, size) for size in narrow])
        return view._reshaped(new) if narrow == new else view._viewed(Op.EXPAND, new)

    def permute(self, order: int | Sequence[int], *args: int) -> Self:
        """A view whose axis `i` is this tensor's axis `order[i]`."""
        given = spread((order, *args))
        if len(given) != self.ndim:
            raise ShapeError(f"permute needs one entry for each axis of shape {self.shape}, got {given}.")
        return self._viewed(Op.PERMUTE, to_axes("permute", given, len(given)))

    def transpose(self, dim0: int = 1, dim1: int = 0) -> Self:
        """A view with two axes exchanged."""
        rank = self.ndim
        first, second = to_axis("transpose", dim0, rank), to_axis("transpose", dim1, rank)
        exchanged = {first: second, second: first}
        return self._viewed(Op.PERMUTE, tuple([exchanged.get(axis, axis) for axis in range(rank)]))

    @property
    def T(self) -> Self:
        """A view with the first two axes exchanged. A tensor with fewer stays as it is."""
        return self.transpose() if self.ndim > 1 else self._reshaped(self._shape)

    @property
    def mT(self) -> Self:
        """A view with the last two axes exchanged: the transpose of each matrix in a batch."""
        require_rank("mT", self._shape, 2)
        return self.transpose(-2, -1)

    def flip(self, axis: int | Sequence[int], *args: int) -> Self:
        """A view with the given axes reversed."""
        axes = to_axes("flip", spread((axis, *args)), self.ndim)
        spans = [Span(0, size) for size in self._shape]
        for each in axes:
            if high(size := spans[each].size) > 1:
                spans[each] = Span(size - 1, size, -1)
        return self._sliced(spans)

    def shrink(self, arg: Sequence[tuple[Index, Index] | None]) -> Self:
        """A view of `start:stop` along each axis, given as `(start, stop)`, or None for the whole axis."""
        shape = self._shape
        if len(arg) != len(shape) or any(each is not None and len(each) != 2 for each in arg):
            raise ShapeError(f"shrink needs a (start, stop) or None for each axis of shape {self.shape}, got {arg}.")
        ranges = [(0, size) if each is None else to_indices("shrink", (each,)) for each, size in zip(arg, shape)]

        def error(at: Any) -> Exception:
            given = tuple(tuple(map(at, each)) for each in ranges)
            return OutOfRangeError(f"shrink needs ranges inside shape {tuple(map(at, shape))}, got {given}.")

        for (start, stop), size in zip(ranges, shape):
            for margin in (start, stop - start, size - stop):
                require(margin, error)
        return self._sliced([Span(start, stop - start) for start, stop in ranges])

    def squeeze(self, dim: int | Sequence[int] | None = None) -> Self:
        """A view without the axes of size 1, or without those among `dim`."""
        shape = self._shape
        axes = to_axes("squeeze", dim, len(shape))
        narrow = tuple(1 if axis in axes and are_equal(size, 1) else size for axis, size in enumerate(shape))
        view = self if narrow == shape else self._sliced([Span(0, size) for size in narrow])
        return view._reshaped([size for axis, size in enumerate(narrow) if size != 1 or axis not in axes])

    def unsqueeze(self, dim: int) -> Self:
        """A view with a new axis of size 1 at `dim`."""
        shape = self._shape
        axis = to_axis("unsqueeze", dim, len(shape) + 1)
        return self._reshaped((*shape[:axis], 1, *shape[axis:]))

    def flatten(self, start_dim: int = 0, end_dim: int = -1) -> Self:
        """A view with the axes from `start_dim` to `end_dim`, inclusive, merged into one."""
        shape = self._shape
        first, last = to_axis("flatten", start_dim, len(shape)), to_axis("flatten", end_dim, len(shape))
        if first > last:
            raise ArgumentError(f"flatten needs start_dim to come before end_dim, got {start_dim} and {end_dim}.")
        return self._reshaped((*shape[:first], product(shape[first : last + 1]), *shape[last + 1 :]))

    def unflatten(self, dim: int, sizes: Sequence[Index]) -> Self:
        """A view with axis `dim` split into `sizes`, of which one may be -1."""
        shape = self._shape
        require_rank("unflatten", shape, 1)
        axis, asked = to_axis("unflatten", dim, len(shape)), _asked_sizes("unflatten", sizes)
        old = shape[axis : axis + 1]
        new = _with_inferred_size("unflatten", old, asked)
        common_size(old[0], product(new), "unflatten cannot split an axis of size {0[0]} into {1}.", old, asked)
        view = self
        if resolved(old[0]) != resolved(product(new)):
            view = self._sliced(spans_along(shape, axis, Span(0, product(new))))
        return view._reshaped((*shape[:axis], *new, *shape[axis + 1 :]))

    def split(self, sizes: Sizes, dim: int = 0) -> tuple[Self, ...]:
        """Views of consecutive pieces along `dim`: of the listed sizes, or all of one size but the last."""
        shape = self._shape
        require_rank("split", shape, 1)
        axis = to_axis("split", dim, len(shape))
        if is_sequence(sizes):
            pieces = to_indices("split", (sizes,))
            require_not_negative("split", pieces)
            problem = f"split needs sizes that add up to axis {axis} of shape {{}}, got {{}}."
            common_size(shape[axis], sum(pieces), problem, shape, pieces)
        else:
            pieces = _equal_pieces(as_number(shape[axis]), as_number(to_index("split", sizes)))
        start: Index = 0
        views = []
        for size in pieces:
            views.append(self._sliced(spans_along(shape, axis, Span(start, size))))
            start += size
        return tuple(views)

    def chunk(self, chunks: int, dim: int = 0) -> tuple[Self, ...]:
        """Views of at most `chunks` pieces along `dim`, all of one size but the last."""
        require_rank("chunk", self._shape, 1)
        chunks = to_integer("chunk", chunks)
        if chunks < 1:
            raise ArgumentError(f"chunk needs a positive number of chunks, got {chunks}.")
        total = self._shape[to_axis("chunk", dim, self.ndim)]
        # Equal pieces are worth a trace of their own, in which they can be combined without a check.
        if hints_in(total % chunks) == 0 and are_equal(total % chunks, 0):
            return self.split([resolved(total) // chunks] * chunks, dim)
        if is_empty((total,)):
            return self.split([0] * chunks, dim)
        return self.split(ceil_divide(total, chunks), dim)

    def unbind(self, dim: int = 0) -> tuple[Self, ...]:
        """A view of each slice along `dim`, without that axis."""
        require_rank("unbind", self._shape, 1)
        axis = to_axis("unbind", dim, self.ndim)
        return tuple(piece.squeeze(axis) for piece in self.split([1] * number_of(self._shape[axis]), axis))

    def unfold(self, dim: int, size: int, step: int) -> Self:
        """A view of windows of `size` elements, every `step` along `dim`. Each window lies along a new last axis."""
        shape = self._shape
        axis, size, step = to_axis("unfold", dim, len(shape)), to_integer("unfold", size), to_integer("unfold", step)
        if size < 0 or step < 1:
            raise ArgumentError(f"unfold needs a size of 0 or more and a positive step, got {size} and {step}.")
        length = shape[axis] if shape else 1
        if low(length) < size:
            require(length - size, lambda at: ShapeError(f"unfold needs a size of at most {at(length)}, got {size}."))
        if not shape:
            return self._reshaped([1])._sliced([Span(0, size)])
        return self._viewed(Op.WINDOW, (Window(axis, size, step),))

    def meshgrid(self, *args: Self, indexing: str = "ij") -> tuple[Self, ...]:
        """Views of these vectors, each along its own axis of one grid. `"xy"` exchanges the first two axes."""
        if indexing not in ("ij", "xy"):
            raise ArgumentError(f"meshgrid needs indexing 'ij' or 'xy', got {indexing!r}.")
        vectors = (self, *args)
        if any(vector.ndim > 1 for vector in vectors):
            raise ShapeError(f"meshgrid needs vectors, got shapes {[vector.shape for vector in vectors]}.")
        shape = [product(vector._shape) for vector in vectors]
        grids = [
            vector._reshaped([size if each == axis else 1 for each, size in enumerate(shape)]).expand(shape)
            for axis, vector in enumerate(vectors)
        ]
        return tuple(grid.T if indexing == "xy" else grid for grid in grids)
