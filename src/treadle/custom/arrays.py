"""The values of a custom kernel: array expressions, and views of its buffers."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol, TypeAlias

import numpy as np

from treadle.ir.dtype import DType, DTypeLike, Number, dtype_of_number, dtypes, kind_rank, promote, to_dtype
from treadle.ir.index import Affine, Index, bounds, combination, flatten, unflatten
from treadle.ir.node import inverse_order, type_text
from treadle.ir.ops import COMPARISONS, Op
from treadle.kernel.ir.expression import Expr, Guards, IndexValue, Storage, const, holds, load, open_guards
from treadle.support.errors import DTypeError, KernelError, OutOfRangeError, ShapeError
from treadle.tensor.arguments import spread, to_axes, to_integer
from treadle.tensor.operands import broadcast_shape, float_type, own_type

Position: TypeAlias = tuple[Index, ...]
Element: TypeAlias = "Expression | Number | Affine"


class BufferOwner(Protocol):
    """What a view needs of the kernel that declared its buffer."""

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
        self, shape: Sequence[int], dtype: DType, element: Callable[[Position], Expr], reads: Iterable[Read] = ()
    ) -> None:
        self.shape, self.dtype, self._element, self._noted = tuple(shape), dtype, element, frozenset(reads)

    @property
    def _reads(self) -> frozenset[Read]:
        return self._noted

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {type_text(self.dtype, self.shape)}>"

    def __bool__(self) -> bool:
        raise KernelError("a kernel's values are not known while it is written. Choose between values with where().")

    def _at(self, position: Position) -> Expr:
        own = position[len(position) - len(self.shape) :]
        return self._element(tuple(0 if size == 1 else index for index, size in zip(own, self.shape)))

    def cast(self, dtype: DTypeLike) -> Expression:
        """The values converted to `dtype`."""
        wanted = to_dtype(dtype)
        return Expression(self.shape, wanted, lambda position: self._element(position).cast(wanted), self._reads)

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
    return value.item() if isinstance(value, np.generic) else value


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
    shape = [*map(int, broadcast_shape(name, [operand.shape for operand in operands]))]
    reads = (read for operand in operands for read in operand._reads)
    return Expression(shape, dtype, lambda at: function(*(operand._at(at) for operand in operands)), reads)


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
        self, owner: BufferOwner, storage: Storage, shape: Sequence[int], locate: Locator | None = None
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

    def _moved(self, shape: Sequence[int], source: Callable[[Position], Sequence[Index]]) -> View:
        return View(self._owner, self._storage, shape, lambda position: self._locate(tuple(source(position))))

    def reshape(self, *shape: int | Sequence[int]) -> View:
        """The elements in row-major order, with another shape. One size may be -1."""
        asked = [to_integer("reshape", size) for size in spread(shape)]
        missing = math.prod(self.shape) // max(-math.prod(asked), 1)  # The -1 makes the product negative.
        sizes = [missing if size == -1 else size for size in asked]
        if math.prod(sizes) != math.prod(self.shape) or min(sizes, default=1) < 1:
            raise ShapeError(f"reshape needs the same number of elements, got {self.shape} to {tuple(asked)}.")
        return self._moved(sizes, lambda position: unflatten(flatten(position, sizes), self.shape))

    def permute(self, *order: int | Sequence[int]) -> View:
        """A view whose dimension `i` is this one's dimension `order[i]`."""
        if len(axes := to_axes("permute", spread(order), len(self.shape))) != len(self.shape):
            raise ShapeError(f"permute needs one entry for each dimension of {self.shape}, got {spread(order)}.")
        back = inverse_order(axes)
        return self._moved([self.shape[axis] for axis in axes], lambda position: [position[axis] for axis in back])

    def expand(self, *shape: int | Sequence[int]) -> View:
        """Broadcasts to `shape`."""
        sizes = tuple(to_integer("expand", size) for size in spread(shape))
        if broadcast_shape("expand", [self.shape, sizes]) != sizes:
            raise ShapeError(f"expand cannot broadcast shape {self.shape} to {sizes}.")
        added = len(sizes) - len(self.shape)
        return self._moved(sizes, lambda at: [0 if size == 1 else index for index, size in zip(at[added:], self.shape)])

    def strided(self, shape: Sequence[int], strides: Sequence[int], offset: int = 0) -> View:
        """A view with explicit steps, which may be zero or negative, through the elements in row-major order."""
        shape, strides = ([to_integer("strided", each) for each in spread((some,))] for some in (shape, strides))
        if len(shape) != len(strides) or min(shape, default=1) < 1:
            raise ShapeError(f"strided needs a stride for each positive size, got {tuple(shape)} and {tuple(strides)}.")
        for corner in itertools.product(*((0, size - 1) for size in shape)):
            if not 0 <= (place := int(combination(zip(corner, strides), offset))) < math.prod(self.shape):
                raise OutOfRangeError(f"strided reaches element {place} of {math.prod(self.shape)}.")
        return self._moved(shape, lambda position: unflatten(combination(zip(position, strides), offset), self.shape))

    def pad(self, *widths: tuple[int, int] | None, value: Number = 0) -> View:
        """With `(before, after)` more elements on each dimension, which read as `value` and ignore stores."""
        pairs = [pair or (0, 0) for pair in widths]
        are_widths = all(isinstance(each, Sequence) and len(each) == 2 and min(each) >= 0 for each in pairs)
        if len(pairs) != len(self.shape) or not are_widths:
            raise ShapeError(
                f"pad needs a (before, after) of 0 or more for each dimension of {self.shape}, got {widths}."
            )
        pairs = [(to_integer("pad", before), to_integer("pad", after)) for before, after in pairs]

        def locate(position: Position) -> tuple[Index, list[tuple[Guards, Number]]]:
            inner = tuple(index - before for index, (before, _) in zip(position, pairs))
            address, paddings = self._locate(inner)
            margins = (margin for index, size in zip(inner, self.shape) for margin in (index, size - 1 - index))
            return address, [*paddings, (open_guards(margins), value)]

        return View(self._owner, self._storage, [size + sum(pair) for size, pair in zip(self.shape, pairs)], locate)

    def __getitem__(self, key: Any) -> View:
        items = [*map(_plain, key if isinstance(key, tuple) else [key])]
        place = next((number for number, item in enumerate(items) if item is ...), len(items))
        given = len([item for item in items if item is not None and item is not ...])
        if given > len(self.shape):
            raise OutOfRangeError(f"too many indices for shape {self.shape}: got {given}.")
        items[place : place + 1] = [slice(None)] * (len(self.shape) - given)
        sizes, shape = iter(self.shape), []
        parts: list[tuple[Index, int, int | None]] = []
        for item in items:
            if item is None:
                shape.append(1)
                continue
            size = next(sizes)
            if isinstance(item, slice):
                start, count, step = _span(item, size)
                parts.append((start, step, len(shape)))
                shape.append(count)
            elif isinstance(item, int | Affine) and not isinstance(item, bool):
                start = item + size if isinstance(item, int) and item < 0 else item
                count, step = 1, 1
                parts.append((start, 0, None))
            else:
                raise KernelError(f"an index must be an integer, a slice or an expression of axes, got {item!r:.60}.")
            ends = [*bounds(start), *bounds(start + (count - 1) * step)]
            if min(ends) < 0 or max(ends) >= size:
                raise OutOfRangeError(
                    f"index {start} of {self._storage.name} runs from {min(ends)} to {max(ends)}, in a dimension of "
                    f"size {size}. To leave out the rest, pad() the view."
                )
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


def _span(item: slice, size: int) -> tuple[Index, int, int]:
    """The start, the count and the step."""
    if isinstance(item.start, Affine) or isinstance(item.stop, Affine):
        start, step = item.start if item.start is not None else 0, item.step or 1
        length = (size if item.stop is None else item.stop) - start
        if not isinstance(length, int) or length < 1 or step < 1:
            raise KernelError(f"a slice needs a constant, positive length and step, got {length} and {step}.")
        return start, len(range(0, length, step)), step
    if not (chosen := range(size)[item]):
        raise KernelError(f"the slice {item} of a dimension of size {size} is empty.")
    return chosen.start, len(chosen), chosen.step
