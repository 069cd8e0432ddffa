"""The values of a custom kernel: array expressions, and views of its buffers."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol, TypeAlias

import numpy as np

from treadle.custom.sizes import Checks, has_axes, to_constant, to_size
from treadle.ir.dimensions import are_equal, at_least, hints_in, is_number, resolved
from treadle.ir.division import exact_quotient
from treadle.ir.dtype import DType, DTypeLike, Number, dtype_of_number, dtypes, kind_rank, promote, to_dtype
from treadle.ir.index import Affine, Index, Shape, bounds, ceil_divide, combination, product
from treadle.ir.node import inverse_order, type_text
from treadle.ir.ops import COMPARISONS, Op, Span
from treadle.ir.shape import flatten, unflatten
from treadle.kernel.ir.expression import Expr, Guards, IndexValue, Storage, const, holds, load, open_guards
from treadle.support.errors import DTypeError, KernelError, OutOfRangeError, ShapeError
from treadle.tensor.arguments import Sizes, as_size, spread, to_axes
from treadle.tensor.operands import broadcast_shape, float_type, is_stretched, own_type
from treadle.tensor.size import shown
from treadle.tensor.subscripts import select

Position: TypeAlias = tuple[Index, ...]
Element: TypeAlias = "Expression | Number | Affine"


class BufferOwner(Protocol):
    """What a view needs of the kernel that declared its buffer."""

    _checks: Checks

    @property
    def _time(self) -> int: ...
    def _store(self, view: View, value: Element, combine: Op | None = None, over: Sequence[Affine] = ()) -> None: ...


Read: TypeAlias = tuple[BufferOwner, Storage, int]
"""A buffer that an expression reads, and its owner's time when the expression was written."""


def _operator(op: Op, is_reversed: bool = False) -> Callable[[Expression, Element], Expression]:
    def method(self: Expression, other: Element) -> Expression:
        return _applied(op, other, self) if is_reversed else _applied(op, self, other)

    method.__doc__ = f"The elementwise {op.name.lower()} of the two."
    return method


def _update(op: Op) -> Callable[[View, Element], View]:
    def method(self: View, other: Element) -> View:
        self[...] = _applied(op, self, other)
        return self

    return method


def _function(op: Op) -> Callable[[Expression], Expression]:
    def method(self: Expression) -> Expression:
        return _applied(op, self.cast(float_type(self.dtype)))

    method.__doc__ = f"The {op.name.lower()} of each value."
    return method


class Expression:
    """An array whose elements are computed where they are used. It broadcasts and promotes as a tensor does."""

    __array_ufunc__ = None  # NumPy's scalars then leave their operators to this class.

    def __init__(
        self, shape: Sequence[Index], dtype: DType, element: Callable[[Position], Expr], reads: Iterable[Read] = ()
    ) -> None:
        self._shape, self.dtype, self._element, self._noted = tuple(shape), dtype, element, frozenset(reads)

    @property
    def shape(self) -> tuple[Any, ...]:
        """The size of each dimension. One that varies is a run-time integer, as in a tensor's shape."""
        return tuple(map(shown, self._shape))

    @property
    def _reads(self) -> frozenset[Read]:
        return self._noted

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {type_text(self.dtype, self._shape)}>"

    def __bool__(self) -> bool:
        raise KernelError("a kernel's values are not known while it is written. Choose between values with where().")

    def _at(self, position: Position, shape: Shape) -> Expr:
        """The element at `position`, with the values broadcast to `shape`."""
        return self._element(_broadcast(position, shape, self._shape))

    def cast(self, dtype: DTypeLike) -> Expression:
        """The values converted to `dtype`."""
        wanted = to_dtype(dtype)
        return Expression(self._shape, wanted, lambda position: self._element(position).cast(wanted), self._reads)

    def where(self, chosen: Element, otherwise: Element) -> Expression:
        """`chosen` where this is true, and `otherwise` elsewhere."""
        operands = [self.cast(dtypes.bool), *_promoted([chosen, otherwise])]
        return _elementwise("where", operands, operands[1].dtype, Expr.where)

    def reduce_into(self, accumulator: View, over: Affine | Sequence[Affine] = (), op: str = "sum") -> None:
        """Sets `accumulator` to the "sum", "max", "min" or "product" of these values over the axes `over`.

        Any dimension along which the accumulator is expanded is reduced too.
        """
        combine = {"sum": Op.ADD, "max": Op.MAX, "min": Op.MIN, "product": Op.MUL}.get(op)
        if combine is None or not isinstance(accumulator, View):
            raise KernelError(
                f"reduce_into needs a buffer and sum, max, min or product, got {accumulator!r} and {op!r}."
            )
        if accumulator.dtype is dtypes.bool and combine in (Op.ADD, Op.MUL):
            raise DTypeError(f"a {op} needs an accumulator of numbers. For any and all of bools, use max and min.")
        accumulator._owner._store(accumulator, self, combine, spread((over,)))

    __add__, __radd__ = _operator(Op.ADD), _operator(Op.ADD, True)
    __sub__, __rsub__ = _operator(Op.SUB), _operator(Op.SUB, True)
    __mul__, __rmul__ = _operator(Op.MUL), _operator(Op.MUL, True)
    __truediv__, __rtruediv__ = _operator(Op.DIV), _operator(Op.DIV, True)
    __and__, __or__, __xor__ = _operator(Op.AND), _operator(Op.OR), _operator(Op.XOR)
    __rand__, __ror__, __rxor__ = __and__, __or__, __xor__
    __lt__, __gt__ = _operator(Op.LT), _operator(Op.LT, True)
    __le__, __ge__ = _operator(Op.LE), _operator(Op.LE, True)
    __eq__, __ne__ = _operator(Op.EQ), _operator(Op.NE)  # type: ignore[assignment]
    maximum, minimum = _operator(Op.MAX), _operator(Op.MIN)
    exp, log, sqrt, sin, cos = map(_function, (Op.EXP, Op.LOG, Op.SQRT, Op.SIN, Op.COS))
    tanh, sigmoid, erf = map(_function, (Op.TANH, Op.SIGMOID, Op.ERF))

    def __neg__(self) -> Expression:
        return _applied(Op.NEG, self)

    def abs(self) -> Expression:
        """The absolute values."""
        return _applied(Op.ABS, self)

    __abs__ = abs

    def __invert__(self) -> Expression:
        return self ^ (True if self.dtype is dtypes.bool else -1)


def _plain(value: Any) -> Any:
    return value.item() if isinstance(value, np.generic) else as_size(value)


def _broadcast(position: Position, shape: Shape, narrow: Shape) -> Position:
    """Where `position` in `shape` lies in `narrow`, which broadcasts to it."""
    added = len(shape) - len(narrow)
    places = zip(position[added:], shape[added:], narrow)
    return tuple(0 if is_stretched(own, size) else index for index, size, own in places)


def broadcasts_to(name: str, narrow: Shape, shape: Shape) -> bool:
    common = broadcast_shape(name, [shape, narrow])
    if len(common) > len(shape):
        return False
    return not any(is_stretched(own, size) and not are_equal(size, 1) for own, size in zip(shape, common))


def as_expression(value: Any) -> Expression:
    value = _plain(value)
    if isinstance(value, Affine):
        dtype = own_type(value)
        return Expression((), dtype, lambda _: IndexValue(value).cast(dtype))
    if isinstance(value, int | float):
        return Expression((), dtype_of_number(value), lambda _: const(value, dtype_of_number(value)))
    if not isinstance(value, Expression):
        raise DTypeError(f"a kernel computes with its own buffers, axes and numbers, got {value!r:.60}.")
    return value


def converted(value: Element, dtype: DType) -> Expression:
    if isinstance(number := _plain(value), int | float):
        return Expression((), dtype, lambda _: const(number, dtype))
    return as_expression(value).cast(dtype)


def _promoted(operands: Sequence[Element], least: DType = dtypes.bool) -> list[Expression]:
    strong = [operand.dtype for operand in operands if isinstance(operand, Expression)]
    weak = [as_expression(operand).dtype for operand in operands]
    # A number changes the type only by being of a higher kind: `max` keeps the first of equals.
    dtype = max([functools.reduce(promote, strong, dtypes.bool), *weak, least], key=kind_rank)
    return [converted(operand, dtype) for operand in operands]


def _elementwise(name: str, operands: Sequence[Expression], dtype: DType, function: Callable[..., Expr]) -> Expression:
    shape = broadcast_shape(name, [operand._shape for operand in operands])
    reads = (read for operand in operands for read in operand._reads)
    return Expression(shape, dtype, lambda at: function(*(operand._at(at, shape) for operand in operands)), reads)


def _applied(op: Op, *elements: Element) -> Expression:
    if op in (Op.AND, Op.OR, Op.XOR):
        operands = _promoted(elements)
        if operands[0].dtype.is_float:
            raise DTypeError(f"{op.name.lower()} needs integers or bools, got {operands[0].dtype}.")
    else:
        operands = _promoted(elements, dtypes.float32 if op is Op.DIV else dtypes.int32)
    dtype = dtypes.bool if op in COMPARISONS else operands[0].dtype
    return _elementwise(op.name.lower(), operands, dtype, lambda first, *others: first.apply(op, *others))


Locator: TypeAlias = Callable[[Position], tuple[Index, list[tuple[Guards, Number]]]]
"""Gives an element's address, and for each padding, the guards that hold outside it and its value."""


class View(Expression):
    """Some of a buffer's elements, to read or to assign. Index it with integers, slices and expressions of axes."""

    def __init__(
        self, owner: BufferOwner, storage: Storage, shape: Sequence[Index], locate: Locator | None = None
    ) -> None:
        super().__init__(shape, storage.dtype, self._load)
        self._owner, self._storage = owner, storage
        self._is_whole = locate is None
        self._selection: tuple[View, Any] | None = None
        """The view and the key that indexing made this from."""
        self._locate: Locator = locate or (lambda position: (flatten(position, shape), []))

    @property
    def _reads(self) -> frozenset[Read]:
        """A view shows its buffer as it is now."""
        return frozenset([(self._owner, self._storage, self._owner._time)])

    def _is_whole_of(self, owner: BufferOwner) -> bool:
        return self._is_whole and self._owner is owner

    def _load(self, position: Position) -> Expr:
        address, paddings = self._locate(position)
        value = load(self._storage, address, [guard for guards, _ in paddings for guard in guards])
        if any(fill != 0 for _, fill in paddings):
            for guards, fill in paddings:
                value = holds(guards).where(value, fill)
        return value

    def _moved(self, shape: Sequence[Index], source: Callable[[Position], Sequence[Index]]) -> View:
        return View(self._owner, self._storage, shape, lambda position: self._locate(tuple(source(position))))

    def reshape(self, *shape: Sizes) -> View:
        """The elements in row-major order, with another shape. One size may be -1."""
        asked, old = tuple(to_size("reshape", size) for size in spread(shape)), tuple(map(resolved, self._shape))
        sizes = tuple(_missing_size(product(old), asked) if size == -1 else size for size in asked)
        are_equal(product(old), product(sizes))  # A trace that knows a size to be a multiple has simpler addresses.
        self._owner._checks.add(_check_reshape, old, asked, sizes)
        old, sizes = tuple(map(resolved, old)), tuple(map(resolved, sizes))
        return self._moved(sizes, lambda position: _regrouped(position, sizes, old))

    def permute(self, *order: int | Sequence[int]) -> View:
        """A view whose dimension `i` is this one's dimension `order[i]`."""
        if len(axes := to_axes("permute", spread(order), len(self._shape))) != len(self._shape):
            shape = hints_in(self._shape)
            raise ShapeError(f"permute needs one entry for each dimension of {shape}, got {spread(order)}.")
        back = inverse_order(axes)
        return self._moved([self._shape[axis] for axis in axes], lambda position: [position[axis] for axis in back])

    def expand(self, *shape: Sizes) -> View:
        """Broadcasts to `shape`."""
        sizes = tuple(to_size("expand", size) for size in spread(shape))
        if not broadcasts_to("expand", self._shape, sizes):
            raise ShapeError(f"expand cannot broadcast shape {hints_in(self._shape)} to {hints_in(sizes)}.")
        self._owner._checks.add(check_positive, "expand", sizes)
        return self._moved(sizes, lambda position: _broadcast(position, sizes, self._shape))

    def strided(self, shape: Sequence[Index], strides: Sequence[Index], offset: Index = 0) -> View:
        """A view with explicit steps, which may be zero or negative, through the elements in row-major order."""
        sizes, steps = (tuple(to_size("strided", each) for each in spread((some,))) for some in (shape, strides))
        start = to_size("strided", offset)
        self._owner._checks.add(_check_strided, sizes, steps, start, product(self._shape))
        return self._moved(sizes, lambda at: unflatten(sum(map(operator.mul, at, steps), start), self._shape))

    def pad(self, *widths: tuple[Index, Index] | None, value: Number = 0) -> View:
        """With `(before, after)` more elements on each dimension, which read as `value` and ignore stores."""
        given = [pair or (0, 0) for pair in widths]
        if len(given) != len(self._shape) or not all(isinstance(each, Sequence) and len(each) == 2 for each in given):
            raise _bad_widths(hints_in(self._shape), widths)
        pairs = tuple((to_size("pad", before), to_size("pad", after)) for before, after in given)
        self._owner._checks.add(_check_widths, self._shape, pairs)

        def locate(position: Position) -> tuple[Index, list[tuple[Guards, Number]]]:
            inner = tuple(index - before for index, (before, _) in zip(position, pairs))
            address, paddings = self._locate(inner)
            margins = (margin for index, size in zip(inner, self._shape) for margin in (index, size - 1 - index))
            return address, [*paddings, (open_guards(margins), value)]

        return View(self._owner, self._storage, [size + sum(pair) for size, pair in zip(self._shape, pairs)], locate)

    def __getitem__(self, key: Any) -> View:
        items = [*map(_plain, key if isinstance(key, tuple) else [key])]
        place = next((number for number, item in enumerate(items) if item is ...), len(items))
        given = len([item for item in items if item is not None and item is not ...])
        if given > len(self._shape):
            raise OutOfRangeError(f"too many indices for shape {hints_in(self._shape)}: got {given}.")
        items[place : place + 1] = [slice(None)] * (len(self._shape) - given)
        sizes, shape = iter(self._shape), list[Index]()
        parts: list[tuple[Index, int, int | None]] = []
        for item in items:
            if item is None:
                shape.append(1)
                continue
            size = next(sizes)
            if isinstance(item, slice):
                span = _span(item, size)
                parts.append((span.start, span.step, len(shape)))
                shape.append(span.size)
            elif isinstance(item, int | Affine) and not isinstance(item, bool):
                span = Span(item + size if is_number(item) and not at_least(item, 0) else item, 1)
                parts.append((span.start, 0, None))
            else:
                raise KernelError(f"an index must be an integer, a slice or an expression of axes, got {item!r:.60}.")
            self._owner._checks.add(_check_inside, self._storage.name, span, size)
        view = self._moved(
            shape, lambda at: [start + (0 if own is None else at[own] * step) for start, step, own in parts]
        )
        view._selection = (self, key)
        return view

    def __setitem__(self, key: Any, value: Element) -> None:
        # `view[key] += value` ends by assigning the selection, which has been updated, to itself.
        selection = value._selection if isinstance(value, View) else None
        if selection is None or selection[0] is not self or selection[1] is not key:
            self._owner._store(self[key], value)

    __iadd__, __isub__, __imul__, __itruediv__ = map(_update, (Op.ADD, Op.SUB, Op.MUL, Op.DIV))
    __iand__, __ior__, __ixor__ = map(_update, (Op.AND, Op.OR, Op.XOR))


def _span(item: slice, size: Index) -> Span:
    start, stop = _plain(item.start), _plain(item.stop)
    if not has_axes(start) and not has_axes(stop):
        return select(item, (size,)).spans[0]
    start, step = 0 if start is None else start, to_constant("a slice's step", item.step or 1)
    length = (size if stop is None else stop) - start
    if has_axes(length) or step < 1:
        raise KernelError(f"a slice needs a length that no axis changes and a positive step, got {length} and {step}.")
    return Span(start, ceil_divide(length, step), step)


def _missing_size(count: Index, asked: Shape) -> Index:
    """What a -1 among `asked` stands for, in a shape of `count` elements."""
    varying = product(size for size in asked if isinstance(size, Affine))
    fixed = max(-math.prod(size for size in asked if isinstance(size, int)), 1)  # The -1 makes the product negative.
    share = exact_quotient(count, varying)
    return count // (varying * fixed) if share is None else share // fixed


def _regrouped(position: Position, new: Shape, old: Shape) -> Position:
    """Where `position` in `new` lies in `old`. Dimensions that hold the same elements in both need no division."""
    for ours, theirs in itertools.product(range(1, len(new)), range(1, len(old))):
        if product(new[:ours]) == product(old[:theirs]) or product(new[ours:]) == product(old[theirs:]):
            outer = _regrouped(position[:ours], new[:ours], old[:theirs])
            return outer + _regrouped(position[ours:], new[ours:], old[theirs:])
    return unflatten(flatten(position, new), old)


def check_positive(name: str, sizes: tuple[int, ...]) -> None:
    if min(sizes, default=1) < 1:
        raise ShapeError(f"{name} needs sizes of 1 or more, got {sizes}.")


def _check_reshape(old: tuple[int, ...], asked: tuple[int, ...], sizes: tuple[int, ...]) -> None:
    if math.prod(sizes) != math.prod(old) or min(sizes, default=1) < 1:
        raise ShapeError(f"reshape needs the same number of elements, got {old} to {asked}.")


def _check_strided(shape: tuple[int, ...], strides: tuple[int, ...], offset: int, count: int) -> None:
    if len(shape) != len(strides) or min(shape, default=1) < 1:
        raise ShapeError(f"strided needs a stride for each positive size, got {shape} and {strides}.")
    for corner in itertools.product(*((0, size - 1) for size in shape)):
        if not 0 <= (place := int(combination(zip(corner, strides), offset))) < count:
            raise OutOfRangeError(f"strided reaches element {place} of {count}.")


def _bad_widths(shape: Shape, widths: object) -> ShapeError:
    return ShapeError(f"pad needs a (before, after) of 0 or more for each dimension of {shape}, got {widths}.")


def _check_widths(shape: Shape, widths: tuple[tuple[int, int], ...]) -> None:
    if any(min(pair) < 0 for pair in widths):
        raise _bad_widths(shape, widths)


def _check_inside(name: str, span: Span, size: int) -> None:
    start, count, step = span
    if int(count) < 1:
        raise KernelError(f"a slice of {name} is empty, in a dimension of size {size}.")
    ends = [*bounds(start), *bounds(start + (count - 1) * step)]
    if min(ends) < 0 or max(ends) >= size:
        raise OutOfRangeError(
            f"index {start} of {name} runs from {min(ends)} to {max(ends)}, in a dimension of size {size}. To leave "
            "out the rest, pad() the view."
        )
