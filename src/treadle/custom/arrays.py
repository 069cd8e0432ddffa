"""The values of a custom kernel: array expressions, and views of its buffers."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias

from treadle.custom.movement import (
    Position,
    bad_widths,
    broadcast_position,
    broadcasts_to,
    check_inside,
    check_positive,
    check_reshape,
    check_strided,
    check_widths,
    missing_size,
    reshaped_position,
    span_of,
    to_plain,
    with_every_dimension,
)
from treadle.custom.sizes import Checks, to_size, to_sizes
from treadle.ir.dimensions import are_equal, hints_in, resolved
from treadle.ir.dtype import Constant, DType, DTypeLike, Number, dtype_of_number, dtypes, kind_rank, promote, to_dtype
from treadle.ir.index import Affine, Index, Shape, product
from treadle.ir.node import inverse_order, type_text
from treadle.ir.ops import COMPARISONS, Op, Span
from treadle.ir.shape import flatten, unflatten
from treadle.kernel.ir.expression import Expr, Guards, IndexValue, Storage, const, holds, load, open_guards
from treadle.support.errors import DTypeError, KernelError, ShapeError
from treadle.tensor.arguments import Sizes, spread, to_axes
from treadle.tensor.operands import broadcast_shape, fits, float_type, own_type, require_fit
from treadle.tensor.size import shown

Element: TypeAlias = "Expression | Number | Affine"

_REDUCTIONS = {"sum": Op.ADD, "max": Op.MAX, "min": Op.MIN, "product": Op.MUL}


class BufferOwner(Protocol):
    """What a view needs of the kernel that declared its buffer."""

    _checks: Checks

    @property
    def _time(self) -> int: ...
    def _store(self, view: View, value: Element, combine: Op | None = None, over: Sequence[Affine] = ()) -> None: ...


class Read(NamedTuple):
    """A buffer that an expression reads."""

    owner: BufferOwner
    storage: Storage
    time: int
    """The owner's time when the expression was written."""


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
    """An array whose elements are computed where they are used. It broadcasts and promotes as a tensor does.

    In arithmetic, though, bools count as int32.
    """

    __array_ufunc__ = None  # NumPy's scalars then leave their operators to this class.

    def __init__(
        self, shape: Sequence[Index], dtype: DType, element: Callable[[Position], Expr], reads: Iterable[Read] = ()
    ) -> None:
        self._shape, self.dtype, self._element = tuple(shape), dtype, element
        self._reads_when_written = frozenset(reads)

    @property
    def shape(self) -> tuple[Any, ...]:
        """The size of each dimension. One that varies is a run-time integer, as in a tensor's shape."""
        return tuple(map(shown, self._shape))

    @property
    def _reads(self) -> frozenset[Read]:
        return self._reads_when_written

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {type_text(self.dtype, self._shape)}>"

    def __bool__(self) -> bool:
        raise KernelError("a kernel's values are not known while it is written. Choose between values with where().")

    def _at(self, position: Position, shape: Shape) -> Expr:
        """The element at `position`, with the values broadcast to `shape`."""
        return self._element(broadcast_position(position, shape, self._shape))

    def cast(self, dtype: DTypeLike) -> Expression:
        """The values converted to `dtype`."""
        wanted = to_dtype(dtype)
        return Expression(self._shape, wanted, lambda position: self._element(position).cast(wanted), self._reads)

    def where(self, chosen: Element, otherwise: Element) -> Expression:
        """`chosen` where this is true, and `otherwise` elsewhere."""
        operands = [self.cast(dtypes.bool), *_promoted(_choices("where", [chosen, otherwise]))]
        return _elementwise("where", operands, operands[1].dtype, Expr.where)

    def reduce_into(self, accumulator: View, over: Affine | Sequence[Affine] = (), op: str = "sum") -> None:
        """Sets `accumulator` to the "sum", "max", "min" or "product" of these values over the axes `over`.

        Any dimension along which the accumulator is expanded is reduced too.
        """
        combine = _REDUCTIONS.get(op)
        if combine is None or not isinstance(accumulator, View):
            raise KernelError(
                f"reduce_into needs a buffer and sum, max, min or product, got {accumulator!r} and {op!r}."
            )
        if accumulator.dtype is dtypes.bool and combine in (Op.ADD, Op.MUL):
            raise DTypeError(f"a {op} needs an accumulator of numbers. For any and all of bools, use max and min.")
        accumulator._owner._store(accumulator, self, combine, spread((over,)))

    __add__, __radd__ = _operator(Op.ADD), _operator(Op.ADD, is_reversed=True)
    __sub__, __rsub__ = _operator(Op.SUB), _operator(Op.SUB, is_reversed=True)
    __mul__, __rmul__ = _operator(Op.MUL), _operator(Op.MUL, is_reversed=True)
    __truediv__, __rtruediv__ = _operator(Op.DIV), _operator(Op.DIV, is_reversed=True)
    __and__, __or__, __xor__ = _operator(Op.AND), _operator(Op.OR), _operator(Op.XOR)
    __rand__, __ror__, __rxor__ = __and__, __or__, __xor__
    __lt__, __gt__ = _operator(Op.LT), _operator(Op.LT, is_reversed=True)
    __le__, __ge__ = _operator(Op.LE), _operator(Op.LE, is_reversed=True)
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


def as_expression(value: Any) -> Expression:
    value = to_plain(value)
    if isinstance(value, Affine):
        dtype = own_type(value)
        return Expression((), dtype, lambda _: IndexValue(value).cast(dtype))
    if isinstance(value, int | float):
        return Expression((), dtype_of_number(value), lambda _: const(value, dtype_of_number(value)))
    if not isinstance(value, Expression):
        raise DTypeError(f"a kernel computes with its own buffers, axes and numbers, got {value!r:.60}.")
    return value


def converted(value: Element, dtype: DType) -> Expression:
    if isinstance(number := to_plain(value), int | float):
        return Expression((), dtype, lambda _: const(number, dtype))
    return as_expression(value).cast(dtype)


def _common_type(operands: Sequence[Element], least: DType = dtypes.bool) -> DType:
    """The promoted type of the expressions. A number, an index or `least` changes it only by being of a higher kind."""
    strong = [operand.dtype for operand in operands if isinstance(operand, Expression)]
    weak = [as_expression(operand).dtype for operand in operands]
    return max([functools.reduce(promote, strong, dtypes.bool), *weak, least], key=kind_rank)  # The first of equals.


def _promoted(operands: Sequence[Element], least: DType = dtypes.bool) -> list[Expression]:
    dtype = _common_type(operands, least)
    return [converted(operand, dtype) for operand in operands]


def _elementwise(name: str, operands: Sequence[Expression], dtype: DType, function: Callable[..., Expr]) -> Expression:
    shape = broadcast_shape(name, [operand._shape for operand in operands])
    reads = (read for operand in operands for read in operand._reads)

    def element(position: Position) -> Expr:
        return function(*(operand._at(position, shape) for operand in operands))

    return Expression(shape, dtype, element, reads)


def _unwrapped(element: Element, dtype: DType) -> Element:
    """An index that may lie beyond the range of `dtype` becomes a value, which widens the type and is not wrapped."""
    index = to_plain(element)
    if isinstance(index, Affine) and not (fits(index.low, dtype) and fits(index.high, dtype)):
        return as_expression(index)
    return element


def _comparable(element: Element, dtype: DType) -> Element:
    """An integer beyond the range of `dtype` must compare as itself, not as what it would wrap to."""
    number = to_plain(element)
    if isinstance(number, int) and not fits(number, dtype):
        return math.inf if number > 0 else -math.inf
    return _unwrapped(element, dtype)


def require_number_fits(name: str, element: Element, dtype: DType) -> None:
    if isinstance(number := to_plain(element), int | float):
        require_fit(name, number, dtype)


def _choices(name: str, elements: Sequence[Element], least: DType = dtypes.bool) -> list[Element]:
    """The operands of an op that gives one of them unchanged, so that none may be wrapped."""
    narrow = _common_type(elements, least)
    choices = [_unwrapped(element, narrow) for element in elements]
    for choice in choices:
        require_number_fits(name, choice, _common_type(choices, least))
    return choices


def _applied(op: Op, *elements: Element) -> Expression:
    name = op.name.lower()
    if op in (Op.AND, Op.OR, Op.XOR):
        if (dtype := _common_type(elements)).is_float:
            raise DTypeError(f"{name} needs integers or bools, got {dtype}.")
        return _computed(op, _promoted(elements))
    least = dtypes.float32 if op is Op.DIV else dtypes.int32
    dtype = _common_type(elements, least)
    if op in COMPARISONS:
        return _computed(op, _promoted([_comparable(element, dtype) for element in elements], least))
    if op in (Op.MAX, Op.MIN):
        return _computed(op, _promoted(_choices(name, elements, least), least))
    if all(isinstance(element, Expression) for element in elements):
        return _computed(op, _promoted(elements, least))
    # A number or an index meets a 16-bit float in float32, so that it is not rounded first.
    return _computed(op, [converted(element, dtype.arithmetic) for element in elements]).cast(dtype)


def _computed(op: Op, operands: Sequence[Expression]) -> Expression:
    """`op` of `operands`, which have one type."""
    dtype = dtypes.bool if op in COMPARISONS else operands[0].dtype
    return _elementwise(op.name.lower(), operands, dtype, lambda first, *others: first.apply(op, *others))


class Margin(NamedTuple):
    """What one `pad` makes of an element: it is `fill` unless all the guards hold."""

    guards: Guards
    fill: Number


class Location(NamedTuple):
    """Where an element of a view lies in its buffer."""

    address: Index
    margins: tuple[Margin, ...] = ()
    """One for each `pad` between the buffer and the view, in the order that they were applied."""

    @property
    def guards(self) -> Guards:
        """All hold if the element is in the buffer, and not in any padding."""
        return tuple(guard for margin in self.margins for guard in margin.guards)


Locator: TypeAlias = Callable[[Position], Location]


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
        self._locate: Locator = locate or (lambda position: Location(flatten(position, shape)))

    @property
    def _reads(self) -> frozenset[Read]:
        """A view shows its buffer as it is now."""
        return frozenset([Read(self._owner, self._storage, self._owner._time)])

    def _is_whole_of(self, owner: BufferOwner) -> bool:
        return self._is_whole and self._owner is owner

    def _load(self, position: Position) -> Expr:
        location = self._locate(position)
        value = load(self._storage, location.address, location.guards)
        zero = Constant.of(0, self.dtype)  # What a guarded load gives by itself. It is not -0.0.
        if any(Constant.of(margin.fill, self.dtype) is not zero for margin in location.margins):
            for guards, fill in location.margins:
                value = holds(guards).where(value, fill)
        return value

    def _moved(self, shape: Sequence[Index], source: Callable[[Position], Sequence[Index]]) -> View:
        """A view of `shape`, whose element at a position is this view's at `source(position)`."""
        return View(self._owner, self._storage, shape, lambda position: self._locate(tuple(source(position))))

    def reshape(self, *shape: Sizes) -> View:
        """The elements in row-major order, with another shape. One size may be -1."""
        asked, old = to_sizes("reshape", shape), tuple(map(resolved, self._shape))
        sizes = tuple(missing_size(product(old), asked) if size == -1 else size for size in asked)
        # Asking teaches a trace that a run-time size is a multiple of the others, which simplifies the addresses.
        are_equal(product(old), product(sizes))
        self._owner._checks.add(check_reshape, old, asked, sizes)
        old, sizes = tuple(map(resolved, old)), tuple(map(resolved, sizes))
        return self._moved(sizes, lambda position: reshaped_position(position, sizes, old))

    def permute(self, *order: int | Sequence[int]) -> View:
        """A view whose dimension `i` is this one's dimension `order[i]`."""
        axes = to_axes("permute", spread(order), len(self._shape))
        if len(axes) != len(self._shape):
            shape = hints_in(self._shape)
            raise ShapeError(f"permute needs one entry for each dimension of {shape}, got {spread(order)}.")
        back = inverse_order(axes)
        return self._moved([self._shape[axis] for axis in axes], lambda position: [position[axis] for axis in back])

    def expand(self, *shape: Sizes) -> View:
        """Broadcasts to `shape`."""
        sizes = to_sizes("expand", shape)
        if not broadcasts_to("expand", self._shape, sizes):
            raise ShapeError(f"expand cannot broadcast shape {hints_in(self._shape)} to {hints_in(sizes)}.")
        self._owner._checks.add(check_positive, "expand", sizes)
        return self._moved(sizes, lambda position: broadcast_position(position, sizes, self._shape))

    def strided(self, shape: Sequence[Index], strides: Sequence[Index], offset: Index = 0) -> View:
        """A view with explicit steps, which may be zero or negative, through the elements in row-major order."""
        sizes, steps, start = to_sizes("strided", (shape,)), to_sizes("strided", (strides,)), to_size("strided", offset)
        self._owner._checks.add(check_strided, sizes, steps, start, product(self._shape))
        return self._moved(sizes, lambda at: unflatten(sum(map(operator.mul, at, steps), start), self._shape))

    def pad(self, *widths: tuple[Index, Index] | None, value: Number = 0) -> View:
        """With `(before, after)` more elements on each dimension, which read as `value` and ignore stores."""
        given = [pair or (0, 0) for pair in widths]
        if len(given) != len(self._shape) or not all(isinstance(each, Sequence) and len(each) == 2 for each in given):
            raise bad_widths(hints_in(self._shape), widths)
        pairs = tuple((to_size("pad", before), to_size("pad", after)) for before, after in given)
        self._owner._checks.add(check_widths, self._shape, pairs)
        require_fit("pad", value, self.dtype)

        def locate(position: Position) -> Location:
            inner = tuple(index - before for index, (before, _) in zip(position, pairs))
            address, margins = self._locate(inner)
            guards: list[Index] = []
            for index, size in zip(inner, self._shape):
                guards += [index, size - 1 - index]
            return Location(address, (*margins, Margin(open_guards(guards), value)))

        return View(self._owner, self._storage, [size + sum(pair) for size, pair in zip(self._shape, pairs)], locate)

    def __getitem__(self, key: Any) -> View:
        sizes, shape = iter(self._shape), list[Index]()
        # For each dimension, the elements that are chosen, and the new dimension that runs along them, if one does.
        spans: list[tuple[Span, int | None]] = []
        for item in with_every_dimension(key, self._shape):
            if item is None:
                shape.append(1)
                continue
            size = next(sizes)
            span = span_of(item, size)
            self._owner._checks.add(check_inside, self._storage.name, span, size)
            if isinstance(item, slice):
                spans.append((span, len(shape)))
                shape.append(span.size)
            else:
                spans.append((span, None))

        def source(position: Position) -> list[Index]:
            return [span.start if axis is None else span.start + position[axis] * span.step for span, axis in spans]

        view = self._moved(shape, source)
        view._selection = (self, key)
        return view

    def __setitem__(self, key: Any, value: Element) -> None:
        # `view[key] += value` ends by assigning the selection, which has been updated, to itself.
        if isinstance(value, View) and value._selection:
            parent, own_key = value._selection
            if parent is self and own_key is key:
                return
        self._owner._store(self[key], value)

    __iadd__, __isub__, __imul__, __itruediv__ = map(_update, (Op.ADD, Op.SUB, Op.MUL, Op.DIV))
    __iand__, __ior__, __ixor__ = map(_update, (Op.AND, Op.OR, Op.XOR))
