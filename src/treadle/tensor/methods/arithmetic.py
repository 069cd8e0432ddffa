"""Casts, arithmetic, comparisons and bitwise ops, element by element and with broadcasting."""

from __future__ import annotations

from typing import Self

from treadle.ir.dtype import DType, DTypeLike, dtypes, kind_rank, to_dtype
from treadle.ir.ops import Op
from treadle.lazy.cell import same_steps
from treadle.lazy.value import Value
from treadle.support.errors import ArgumentError, DTypeError
from treadle.tensor import formulas
from treadle.tensor.base import TensorBase, TensorLike
from treadle.tensor.operands import (
    Operand,
    Scalar,
    aligned,
    broadcast_to,
    comparable,
    conformed,
    float_type,
    own_type,
    require_fit,
    result_type,
)

_ON_BOOLS = {Op.ADD: Op.OR, Op.MUL: Op.AND}


def _refuse_bool(name: str, dtype: DType) -> None:
    if dtype is dtypes.bool:
        raise DTypeError(f"{name} needs numbers, got bool. Cast first, or use the operators ~, &, | and ^.")


class Casts(TensorBase):
    __slots__ = ()

    def _as(self, dtype: DType) -> Self:
        """A cast inside a composite op, which may be this very tensor."""
        return self if dtype is self.dtype else self._of(self._value.cast(dtype))

    def cast(self, dtype: DTypeLike) -> Self:
        """The values converted to `dtype`. Floats truncate and saturate to integers, and NaN becomes 0."""
        return self._new(self._value.cast(to_dtype(dtype)))

    def bitcast(self, dtype: DTypeLike) -> Self:
        """The same bits, read as another `dtype` of the same width."""
        own, target = self.dtype, to_dtype(dtype)
        if own is target:
            return self.clone()
        if own.itemsize != target.itemsize or dtypes.bool in (own, target):
            raise DTypeError(f"bitcast needs two number types of one width, got {own} to {target}.")
        return self._of(self._value.apply(Op.BITCAST, arg=target))

    def float(self) -> Self:
        """The values as float32."""
        return self.cast(dtypes.float32)

    def half(self) -> Self:
        """The values as float16."""
        return self.cast(dtypes.float16)

    def bfloat16(self) -> Self:
        """The values as bfloat16."""
        return self.cast(dtypes.bfloat16)

    def double(self) -> Self:
        """The values as float64."""
        return self.cast(dtypes.float64)

    def short(self) -> Self:
        """The values as int16."""
        return self.cast(dtypes.int16)

    def int(self) -> Self:
        """The values as int32."""
        return self.cast(dtypes.int32)

    def long(self) -> Self:
        """The values as int64."""
        return self.cast(dtypes.int64)

    def bool(self) -> Self:
        """Whether each value is not zero."""
        return self.cast(dtypes.bool)


class Arithmetic(TensorBase):
    __slots__ = ()

    def _pair(self, name: str, other: TensorLike, reverse: bool = False) -> tuple[Operand, Operand]:
        operand = self._operand(name, other)
        return (operand, self._value) if reverse else (self._value, operand)

    def _arithmetic(self, name: str, op: Op, other: TensorLike, reverse: bool = False) -> Self:
        """+, -, * or /. A scalar meets a 16-bit float in float32, so that it is not rounded first."""
        pair = self._pair(name, other, reverse)
        dtype = float_type(result_type(pair)) if op is Op.DIV else result_type(pair)
        if dtype is dtypes.bool:
            if op not in _ON_BOOLS:
                _refuse_bool(name, dtype)
            op = _ON_BOOLS[op]
        left, right = aligned(name, pair, dtype if isinstance(pair[not reverse], Value) else dtype.arithmetic)
        return self._of(left.apply(op, right).cast(dtype))

    def _division(self, name: str, formula: formulas.Binary, other: TensorLike, reverse: bool = False) -> Self:
        pair = self._pair(name, other, reverse)
        _refuse_bool(name, dtype := result_type(pair))
        require_fit(name, pair[not reverse], dtype)
        return self._of(formula(*aligned(name, pair, dtype.arithmetic)).cast(dtype))

    def _bitwise(self, name: str, op: Op, other: TensorLike, reverse: bool = False) -> Self:
        pair = self._pair(name, other, reverse)
        if (dtype := result_type(pair)).is_float:
            raise DTypeError(f"{name} needs integers or bools, got {own_type(pair[0])} and {own_type(pair[1])}.")
        if op in (Op.SHL, Op.SHR):
            _refuse_bool(name, dtype)
            require_fit(name, pair[not reverse], dtype)
        left, right = aligned(name, pair, dtype)
        return self._of(left.apply(op, right))

    def _compare(self, name: str, op: Op, other: TensorLike, reverse: bool = False) -> Self:
        pair = self._pair(name, other, reverse)
        dtype = result_type(pair)
        operands = [comparable(operand, dtype, self._device) for operand in pair]
        left, right = aligned(name, operands, result_type(operands))
        return self._of(left.apply(op, right))

    def _equals(self, number: Scalar) -> Self:
        """`self == number`, which a type checker takes for a comparison that never holds."""
        return self._compare("==", Op.EQ, number)

    def _extreme(self, name: str, op: Op, other: TensorLike) -> Self:
        pair = self._pair(name, other)
        require_fit(name, pair[1], dtype := result_type(pair))
        left, right = aligned(name, pair, dtype)
        return self._of(left.apply(op, right))

    def _power(self, other: TensorLike, reverse: bool = False) -> Self:
        base, exponent = pair = self._pair("pow", other, reverse)
        _refuse_bool("pow", dtype := result_type(pair))
        if isinstance(base, Value) and isinstance(exponent, int | float):
            if dtype.is_integer and exponent < 0:
                raise ArgumentError(f"pow of {dtype} needs an exponent of 0 or more, got {exponent}. Cast to a float.")
            return self._new(formulas.constant_power(base.cast(dtype.arithmetic), exponent).cast(dtype))
        return self._of(formulas.power(*aligned("pow", pair, dtype.arithmetic)).cast(dtype))

    def neg(self) -> Self:
        """`-self`."""
        _refuse_bool("neg", self.dtype)
        return self._of(self._value.apply(Op.NEG))

    def abs(self) -> Self:
        """The absolute values."""
        return self.clone() if self.dtype.kind in ("bool", "unsigned") else self._of(self._value.apply(Op.ABS))

    def logical_not(self) -> Self:
        """Whether each value is zero."""
        return self._compare("logical_not", Op.EQ, False)

    def bitwise_not(self) -> Self:
        """`~self`."""
        return self._bitwise("bitwise_not", Op.XOR, True if self.dtype is dtypes.bool else -1)

    def add(self, x: TensorLike) -> Self:
        """`self + x`."""
        return self._arithmetic("add", Op.ADD, x)

    def sub(self, x: TensorLike) -> Self:
        """`self - x`."""
        return self._arithmetic("sub", Op.SUB, x)

    def mul(self, x: TensorLike) -> Self:
        """`self * x`."""
        return self._arithmetic("mul", Op.MUL, x)

    def div(self, x: TensorLike, rounding_mode: str | None = None) -> Self:
        """`self / x`, as a float. A `rounding_mode` of "floor" or "trunc" rounds it, and keeps integers integers."""
        if rounding_mode is None:
            return self._arithmetic("div", Op.DIV, x)
        if rounding_mode not in ("floor", "trunc"):
            raise ArgumentError(f"div needs a rounding_mode of None, 'floor' or 'trunc', got {rounding_mode!r}.")
        return self._division("div", formulas.floor_quotient if rounding_mode == "floor" else formulas.quotient, x)

    def mod(self, x: TensorLike) -> Self:
        """`self % x`, with the sign of `x`. Integers give 0 where `x` is 0."""
        return self._division("mod", formulas.floor_remainder, x)

    def fmod(self, x: TensorLike) -> Self:
        """The remainder of truncating division, with the sign of `self`."""
        return self._division("fmod", formulas.remainder, x)

    def pow(self, x: TensorLike) -> Self:
        """`self ** x`."""
        return self._power(x)

    def bitwise_and(self, x: TensorLike) -> Self:
        """`self & x`."""
        return self._bitwise("bitwise_and", Op.AND, x)

    def bitwise_or(self, x: TensorLike) -> Self:
        """`self | x`."""
        return self._bitwise("bitwise_or", Op.OR, x)

    def bitwise_xor(self, x: TensorLike) -> Self:
        """`self ^ x`."""
        return self._bitwise("bitwise_xor", Op.XOR, x)

    def lshift(self, x: TensorLike) -> Self:
        """`self << x`."""
        return self._bitwise("lshift", Op.SHL, x)

    def rshift(self, x: TensorLike) -> Self:
        """`self >> x`, which keeps the sign."""
        return self._bitwise("rshift", Op.SHR, x)

    def maximum(self, x: TensorLike) -> Self:
        """The greater of each pair; NaN if either is."""
        return self._extreme("maximum", Op.MAX, x)

    def minimum(self, x: TensorLike) -> Self:
        """The lesser of each pair; NaN if either is."""
        return self._extreme("minimum", Op.MIN, x)

    def where(self, x: TensorLike, y: TensorLike) -> Self:
        """`x` where this tensor is true, and `y` elsewhere."""
        choices = self._operand("where", x), self._operand("where", y)
        dtype = result_type(choices)
        for choice in choices:
            require_fit("where", choice, dtype)
        condition = self._value.cast(dtypes.bool)
        first, second = aligned("where", choices, dtype, beside=[condition])
        return self._of(broadcast_to("where", condition, first.shape).apply(Op.WHERE, first, second))

    def _is_same_view(self, other: object) -> bool:
        return isinstance(other, TensorBase) and other._cell is self._cell and same_steps(other._view, self._view)

    def _assign(self, name: str, x: TensorLike) -> Self:
        operand = self._operand(name, x)
        if kind_rank(own_type(operand)) > kind_rank(self.dtype):
            raise DTypeError(f"{name} cannot write {own_type(operand)} values to a {self.dtype} tensor. Cast first.")
        self._write(conformed(name, operand, self._value))
        return self

    def assign(self, x: TensorLike) -> Self:
        """Writes `x`, broadcast, into this tensor and so into its base and views. Returns this tensor."""
        return self if self._is_same_view(x) else self._assign("assign", x)
