"""A size that varies, as the Python code of a traced function sees it."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from treadle.ir.dimensions import are_equal, at_least, is_dynamic, number_of, resolved
from treadle.ir.division import exact_quotient
from treadle.ir.index import Affine, Index, product

MOST_SYMBOLIC_POWER = 8
"""A higher power of a size is computed from its number, so that no expression grows without limit."""


def shown(index: Index) -> Any:
    """`index` as the user gets it."""
    if isinstance(index, Affine):
        index = resolved(index)
        if isinstance(index, Affine) and is_dynamic(index):
            return Size(index)
    return index


def _exact(given: Any) -> Index | None:
    """`given` as an index, or None if it is no kind of integer."""
    if isinstance(given, Size):
        return given._size
    if isinstance(given, int | np.integer):
        return int(given)
    return given if isinstance(given, Affine) else None


def _dividing(divide: Callable[[Any, Any], Any]) -> Callable[[Index, Index], Index]:
    """`//` or `%` on indices. The index algebra has only positive divisors, so any other is read as a number."""

    def divided(dividend: Index, divisor: Index) -> Any:
        if at_least(divisor, 1):
            if isinstance(divisor, Affine) and (quotient := exact_quotient(dividend, divisor)) is not None:
                return divide(quotient, 1)
            return divide(dividend, divisor)
        if (number := number_of(divisor)) == 0:
            raise ZeroDivisionError("integer division or modulo by zero")
        return divide(dividend, number)

    return divided


def _power(base: Index, exponent: Index) -> Any:
    count = number_of(exponent)
    return product([base] * count) if 0 <= count <= MOST_SYMBOLIC_POWER else number_of(base) ** count


_ON_INDICES: dict[Callable[[Any, Any], Any], Callable[[Any, Any], Any]] = {
    operator.add: operator.add,
    operator.sub: operator.sub,
    operator.mul: operator.mul,
    operator.floordiv: _dividing(operator.floordiv),
    operator.mod: _dividing(operator.mod),
    operator.pow: _power,
    operator.lshift: lambda value, count: value * (1 << number_of(count)),
    operator.rshift: lambda value, count: value // (1 << number_of(count)),
    operator.eq: are_equal,
    operator.ne: lambda a, b: not are_equal(a, b),
    operator.ge: at_least,
    operator.le: lambda a, b: at_least(b, a),
    operator.gt: lambda a, b: at_least(a, b + 1),
    operator.lt: lambda a, b: at_least(b, a + 1),
}
_COMPARISONS = (operator.eq, operator.ne, operator.ge, operator.le, operator.gt, operator.lt)
_UFUNCS: dict[np.ufunc, Callable[[Any, Any], Any]] = {
    np.add: operator.add, np.subtract: operator.sub, np.multiply: operator.mul, np.floor_divide: operator.floordiv,
    np.remainder: operator.mod, np.equal: operator.eq, np.not_equal: operator.ne, np.greater_equal: operator.ge,
    np.less_equal: operator.le, np.greater: operator.gt, np.less: operator.lt,
}  # fmt: skip


def _applied(operation: Callable[[Any, Any], Any], left: Any, right: Any) -> Any:
    """An operator with a `Size` on either side. The result stays symbolic where the index algebra can express it."""
    first, second = _exact(left), _exact(right)
    if first is not None and second is not None and operation in _ON_INDICES:
        if operation in _COMPARISONS and not is_dynamic(first - second):
            return operation(number_of(first - second), 0)
        return shown(_ON_INDICES[operation](first, second))
    if operation in _COMPARISONS and isinstance(left, Size) and isinstance(right, float) and math.isfinite(right):
        # Doubled, a number between two integers is the odd one between them.
        return _applied(operation, 2 * left, math.floor(right) + math.ceil(right))
    if not all(isinstance(each, Size | int | float | complex | np.generic | np.ndarray) for each in (left, right)):
        return NotImplemented  # A tensor takes the size as it is, and a sequence asks for the number itself.
    return operation(*(int(each) if isinstance(each, Size) else each for each in (left, right)))


def _binary(operation: Callable[[Any, Any], Any]) -> Any:
    return lambda self, other: _applied(operation, self, other)


def _both_ways(operation: Callable[[Any, Any], Any]) -> tuple[Any, Any]:
    return _binary(operation), lambda self, other: _applied(operation, other, self)


class Size:
    """A size inside `jit(dynamic=True)`, or one that depends on data. It behaves as the integer that it stands for.

    Integer arithmetic gives another `Size`. A comparison gives its answer, and whatever needs the number itself gets
    that. The trace then serves only the calls for which the answer, or the number, is the same.
    """

    __slots__ = ("_index",)

    def __init__(self, index: Affine) -> None:
        self._index = index

    @property
    def _size(self) -> Index:
        return resolved(self._index)

    def __index__(self) -> int:
        return number_of(self._index)

    def __bool__(self) -> bool:
        return not are_equal(self._index, 0)

    def __hash__(self) -> int:
        return hash(int(self))

    def __repr__(self) -> str:
        return repr(int(self))

    def __format__(self, spec: str) -> str:
        return format(int(self), spec)

    def __reduce__(self) -> tuple[Any, ...]:
        return int, (int(self),)

    def __getattr__(self, name: str) -> Any:
        """An integer's own methods, such as `bit_length`."""
        if name.startswith("_") or not hasattr(int, name):
            raise AttributeError(f"a size has no attribute {name!r}")
        return getattr(int(self), name)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        if ufunc in _UFUNCS and method == "__call__" and all(_exact(each) is not None for each in inputs):
            return _applied(_UFUNCS[ufunc], *inputs)
        return getattr(ufunc, method)(*(int(each) if isinstance(each, Size) else each for each in inputs), **options)

    def __neg__(self) -> Any:
        return shown(-self._index)

    def __invert__(self) -> Any:
        return shown(-1 - self._index)

    def __abs__(self) -> Any:
        return self if self >= 0 else -self

    def __pos__(self) -> Size:
        return self

    def __round__(self, digits: int | None = None) -> Any:
        return self if digits is None else round(int(self), digits)

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> tuple[Any, Any]:
        return other // self, other % self

    __floor__ = __ceil__ = __trunc__ = __pos__
    __eq__, __ne__, __ge__, __le__, __gt__, __lt__ = map(_binary, _COMPARISONS)
    __add__, __radd__ = _both_ways(operator.add)
    __sub__, __rsub__ = _both_ways(operator.sub)
    __mul__, __rmul__ = _both_ways(operator.mul)
    __floordiv__, __rfloordiv__ = _both_ways(operator.floordiv)
    __mod__, __rmod__ = _both_ways(operator.mod)
    __pow__, __rpow__ = _both_ways(operator.pow)
    __truediv__, __rtruediv__ = _both_ways(operator.truediv)
    __lshift__, __rlshift__ = _both_ways(operator.lshift)
    __rshift__, __rrshift__ = _both_ways(operator.rshift)
    __and__, __rand__ = _both_ways(operator.and_)
    __or__, __ror__ = _both_ways(operator.or_)
    __xor__, __rxor__ = _both_ways(operator.xor)
