"""Arithmetic, comparisons and bitwise ops, as methods and as operators: element by element, with broadcasting."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

import numpy as np

from treadle.ir.dimensions import (
    at_least,
    is_dynamic,
    number_of,
)
from treadle.ir.dtype import DType, dtypes, kind_rank
from treadle.ir.index import Affine
from treadle.ir.ops import Op
from treadle.lazy.cell import same_steps
from treadle.lazy.value import Value
from treadle.support.errors import ArgumentError, DTypeError, ShapeError
from treadle.tensor import complex_maths
from treadle.tensor.base import TensorBase, TensorLike
from treadle.tensor.complex_maths import if_complex
from treadle.tensor.formulas import Binary, constant_power, floor_quotient, floor_remainder, power, quotient, remainder
from treadle.tensor.operands import (
    Operand,
    Scalar,
    aligned,
    broadcast_to,
    comparable,
    conformed,
    inexact_type,
    own_type,
    require_fit,
    result_type,
)
from treadle.tensor.size import Size

if TYPE_CHECKING:
    from treadle.tensor.tensor import Tensor

Operator: TypeAlias = Callable[["Tensor", TensorLike], "Tensor"]
How = TypeVar("How", Op, Binary)
"""What an operator computes: one op, or a formula of several."""

_COMPARABLE: tuple[type[Any], ...] = (
    TensorBase, int, float, complex, Affine, Size, np.ndarray, np.generic, list, tuple,
)  # fmt: skip
"""What `==` compares element by element. Anything else, such as None, is simply unequal to a tensor."""
_ON_BOOLS = {Op.ADD: Op.OR, Op.MUL: Op.AND}


def _refuse_bool(name: str, dtype: DType) -> None:
    if dtype is dtypes.bool:
        raise DTypeError(f"{name} needs numbers, got bool. Cast first, or use the operators ~, &, | and ^.")


def _operators(
    symbol: str,
    function: Operator,
    compute: Callable[[Tensor, str, How, TensorLike, bool], Tensor],
    name: str,
    how: How,
) -> tuple[Operator, Operator, Operator]:
    """The methods for `self + x`, `x + self` and `self += x`, or their like. The last writes, as `assign` does."""

    def forward(self: Tensor, x: TensorLike) -> Tensor:
        return compute(self, name, how, x, False)

    def reflected(self: Tensor, x: TensorLike) -> Tensor:
        return compute(self, name, how, x, True)

    def in_place(self: Tensor, x: TensorLike) -> Tensor:
        return self._assign(symbol, function(self, x))

    return forward, reflected, in_place


class Arithmetic(TensorBase):
    __slots__ = ()
    __hash__ = object.__hash__

    def _pair(self: Tensor, operand: Operand, reverse: bool) -> tuple[Operand, Operand]:
        return (operand, self._value) if reverse else (self._value, operand)

    def _arithmetic(self: Tensor, name: str, op: Op, other: TensorLike, reverse: bool = False) -> Tensor:
        """+, -, * or /. A scalar meets a 16-bit float in float32, so that it is not rounded first."""
        operand = self._operand(name, other)
        pair = self._pair(operand, reverse)
        dtype = inexact_type(result_type(pair)) if op is Op.DIV else result_type(pair)
        if dtype is dtypes.bool:
            if op not in _ON_BOOLS:
                _refuse_bool(name, dtype)
            op = _ON_BOOLS[op]
        left, right = aligned(name, pair, dtype if isinstance(operand, Value) else dtype.arithmetic)
        return self._of(left.apply(op, right).cast(dtype))

    def _division(self: Tensor, name: str, formula: Binary, other: TensorLike, reverse: bool = False) -> Tensor:
        operand = self._operand(name, other)
        pair = self._pair(operand, reverse)
        dtype = result_type(pair)
        _refuse_bool(name, dtype)
        require_fit(name, operand, dtype)
        return self._of(formula(*aligned(name, pair, dtype.arithmetic)).cast(dtype))

    def _bitwise(self: Tensor, name: str, op: Op, other: TensorLike, reverse: bool = False) -> Tensor:
        operand = self._operand(name, other)
        pair = self._pair(operand, reverse)
        if (dtype := result_type(pair)).is_inexact:
            raise DTypeError(f"{name} needs integers or bools, got {own_type(pair[0])} and {own_type(pair[1])}.")
        if op in (Op.SHL, Op.SHR):
            _refuse_bool(name, dtype)
            require_fit(name, operand, dtype)
        left, right = aligned(name, pair, dtype)
        return self._of(left.apply(op, right))

    def _compare(self: Tensor, name: str, op: Op, other: TensorLike, reverse: bool = False) -> Tensor:
        pair = self._pair(self._operand(name, other), reverse)
        dtype = result_type(pair)
        operands = [comparable(operand, dtype, self._device) for operand in pair]
        left, right = aligned(name, operands, result_type(operands))
        return self._of(left.apply(op, right))

    def _equals(self: Tensor, number: Scalar) -> Tensor:
        """`self == number`, which a type checker takes for a comparison that never holds."""
        return self._compare("==", Op.EQ, number)

    def _extreme(self: Tensor, name: str, op: Op, other: TensorLike) -> Tensor:
        pair = self._value, self._operand(name, other)
        dtype = result_type(pair)
        require_fit(name, pair[1], dtype)
        left, right = aligned(name, pair, dtype)
        return self._of(left.apply(op, right))

    def _power(self: Tensor, other: TensorLike, reverse: bool = False) -> Tensor:
        base, exponent = pair = self._pair(self._operand("pow", other), reverse)
        dtype = result_type(pair)
        _refuse_bool("pow", dtype)
        if dtype.is_complex:
            bases, exponents = map(self._of, aligned("pow", pair, dtype))
            return complex_maths.power(bases, exponents, exponent)
        if isinstance(base, Value) and isinstance(exponent, int | float):
            if dtype.is_integer and exponent < 0:
                raise ArgumentError(f"pow of {dtype} needs an exponent of 0 or more, got {exponent}. Cast to a float.")
            return self._new(constant_power(base.cast(dtype.arithmetic), exponent).cast(dtype))
        if isinstance(exponent, Affine) and is_dynamic(exponent) and dtype.is_integer and not at_least(exponent, 0):
            return self._power(number_of(exponent))
        return self._of(power(*aligned("pow", pair, dtype.arithmetic)).cast(dtype))

    def neg(self: Tensor) -> Tensor:
        """`-self`."""
        _refuse_bool("neg", self.dtype)
        return self._of(self._value.apply(Op.NEG))

    @if_complex(complex_maths.magnitude)
    def abs(self: Tensor) -> Tensor:
        """The absolute values."""
        return self.clone() if self.dtype.kind in ("bool", "unsigned") else self._of(self._value.apply(Op.ABS))

    def logical_not(self: Tensor) -> Tensor:
        """Whether each value is zero."""
        return self._compare("logical_not", Op.EQ, False)

    def bitwise_not(self: Tensor) -> Tensor:
        """`~self`."""
        return self._bitwise("bitwise_not", Op.XOR, True if self.dtype is dtypes.bool else -1)

    def add(self: Tensor, x: TensorLike) -> Tensor:
        """`self + x`."""
        return self._arithmetic("add", Op.ADD, x)

    def sub(self: Tensor, x: TensorLike) -> Tensor:
        """`self - x`."""
        return self._arithmetic("sub", Op.SUB, x)

    def mul(self: Tensor, x: TensorLike) -> Tensor:
        """`self * x`."""
        return self._arithmetic("mul", Op.MUL, x)

    def outer(self: Tensor, vec2: TensorLike) -> Tensor:
        """The matrix of the products of each element of this vector with each of `vec2`."""
        other = self._of(self._tensor_operand("outer", vec2))
        if (self.ndim, other.ndim) != (1, 1):
            raise ShapeError(f"outer needs two vectors, got shapes {self.shape} and {other.shape}.")
        return self.unsqueeze(1)._arithmetic("outer", Op.MUL, other)

    def div(self: Tensor, x: TensorLike, rounding_mode: str | None = None) -> Tensor:
        """`self / x`, as a float. A `rounding_mode` of "floor" or "trunc" rounds it, and keeps integers integers."""
        if rounding_mode is None:
            return self._arithmetic("div", Op.DIV, x)
        if rounding_mode not in ("floor", "trunc"):
            raise ArgumentError(f"div needs a rounding_mode of None, 'floor' or 'trunc', got {rounding_mode!r}.")
        return self._division("div", floor_quotient if rounding_mode == "floor" else quotient, x)

    def mod(self: Tensor, x: TensorLike) -> Tensor:
        """`self % x`, with the sign of `x`. Integers give 0 where `x` is 0."""
        return self._division("mod", floor_remainder, x)

    def fmod(self: Tensor, x: TensorLike) -> Tensor:
        """The remainder of truncating division, with the sign of `self`."""
        return self._division("fmod", remainder, x)

    def pow(self: Tensor, x: TensorLike) -> Tensor:
        """`self ** x`."""
        return self._power(x)

    def bitwise_and(self: Tensor, x: TensorLike) -> Tensor:
        """`self & x`."""
        return self._bitwise("bitwise_and", Op.AND, x)

    def bitwise_or(self: Tensor, x: TensorLike) -> Tensor:
        """`self | x`."""
        return self._bitwise("bitwise_or", Op.OR, x)

    def bitwise_xor(self: Tensor, x: TensorLike) -> Tensor:
        """`self ^ x`."""
        return self._bitwise("bitwise_xor", Op.XOR, x)

    def lshift(self: Tensor, x: TensorLike) -> Tensor:
        """`self << x`."""
        return self._bitwise("lshift", Op.SHL, x)

    def rshift(self: Tensor, x: TensorLike) -> Tensor:
        """`self >> x`, which keeps the sign."""
        return self._bitwise("rshift", Op.SHR, x)

    def maximum(self: Tensor, x: TensorLike) -> Tensor:
        """The greater of each pair; NaN if either is."""
        return self._extreme("maximum", Op.MAX, x)

    def minimum(self: Tensor, x: TensorLike) -> Tensor:
        """The lesser of each pair; NaN if either is."""
        return self._extreme("minimum", Op.MIN, x)

    def where(self: Tensor, x: TensorLike, y: TensorLike) -> Tensor:
        """`x` where this tensor is true, and `y` elsewhere."""
        choices = self._operand("where", x), self._operand("where", y)
        dtype = result_type(choices)
        for choice in choices:
            require_fit("where", choice, dtype)
        condition = self._value.cast(dtypes.bool)
        first, second = aligned("where", choices, dtype, beside=[condition])
        return self._of(broadcast_to("where", condition, first.shape).apply(Op.WHERE, first, second))

    def _is_same_view(self: Tensor, other: object) -> bool:
        return isinstance(other, TensorBase) and other._cell is self._cell and same_steps(other._view, self._view)

    def _assign(self: Tensor, name: str, x: TensorLike) -> Tensor:
        operand = self._operand(name, x)
        if kind_rank(own_type(operand)) > kind_rank(self.dtype):
            raise DTypeError(f"{name} cannot write {own_type(operand)} values to a {self.dtype} tensor. Cast first.")
        self._write(conformed(name, operand, self._value))
        return self

    def assign(self: Tensor, x: TensorLike) -> Tensor:
        """Writes `x`, broadcast, into this tensor and so into its base and views. Returns this tensor."""
        return self if self._is_same_view(x) else self._assign("assign", x)

    def __eq__(self: Tensor, x: Any) -> Tensor:  # type: ignore[override]
        return self._compare("==", Op.EQ, x) if isinstance(x, _COMPARABLE) else NotImplemented

    def __ne__(self: Tensor, x: Any) -> Tensor:  # type: ignore[override]
        return self._compare("!=", Op.NE, x) if isinstance(x, _COMPARABLE) else NotImplemented

    def __lt__(self: Tensor, x: TensorLike) -> Tensor:
        return self._compare("<", Op.LT, x)

    def __le__(self: Tensor, x: TensorLike) -> Tensor:
        return self._compare("<=", Op.LE, x)

    def __gt__(self: Tensor, x: TensorLike) -> Tensor:
        return self._compare(">", Op.LT, x, reverse=True)

    def __ge__(self: Tensor, x: TensorLike) -> Tensor:
        return self._compare(">=", Op.LE, x, reverse=True)

    def __neg__(self: Tensor) -> Tensor:
        return self.neg()

    def __pos__(self: Tensor) -> Tensor:
        return self.clone()

    def __abs__(self: Tensor) -> Tensor:
        return self.abs()

    def __invert__(self: Tensor) -> Tensor:
        return self.bitwise_not()

    def __pow__(self: Tensor, x: TensorLike) -> Tensor:
        return self._power(x)

    def __rpow__(self: Tensor, x: TensorLike) -> Tensor:
        return self._power(x, reverse=True)

    def __ipow__(self: Tensor, x: TensorLike) -> Tensor:
        return self._assign("**=", self**x)

    __add__, __radd__, __iadd__ = _operators("+=", operator.add, _arithmetic, "add", Op.ADD)
    __sub__, __rsub__, __isub__ = _operators("-=", operator.sub, _arithmetic, "sub", Op.SUB)
    __mul__, __rmul__, __imul__ = _operators("*=", operator.mul, _arithmetic, "mul", Op.MUL)
    __truediv__, __rtruediv__, __itruediv__ = _operators("/=", operator.truediv, _arithmetic, "div", Op.DIV)
    __floordiv__, __rfloordiv__, __ifloordiv__ = _operators("//=", operator.floordiv, _division, "div", floor_quotient)
    __mod__, __rmod__, __imod__ = _operators("%=", operator.mod, _division, "mod", floor_remainder)
    __and__, __rand__, __iand__ = _operators("&=", operator.and_, _bitwise, "bitwise_and", Op.AND)
    __or__, __ror__, __ior__ = _operators("|=", operator.or_, _bitwise, "bitwise_or", Op.OR)
    __xor__, __rxor__, __ixor__ = _operators("^=", operator.xor, _bitwise, "bitwise_xor", Op.XOR)
    __lshift__, __rlshift__, __ilshift__ = _operators("<<=", operator.lshift, _bitwise, "lshift", Op.SHL)
    __rshift__, __rrshift__, __irshift__ = _operators(">>=", operator.rshift, _bitwise, "rshift", Op.SHR)
