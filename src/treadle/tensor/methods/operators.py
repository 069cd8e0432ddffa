"""Python's operators. The in-place ones write, as `assign` does."""

from __future__ import annotations

from typing import Any, Self

import numpy as np

from treadle.ir.index import Affine
from treadle.ir.ops import Op
from treadle.tensor import formulas
from treadle.tensor.base import TensorBase
from treadle.tensor.methods.arithmetic import Arithmetic, TensorLike

_COMPARABLE = (TensorBase, int, float, Affine, np.ndarray, np.generic, list, tuple)


class Operators(Arithmetic):
    __slots__ = ()
    __hash__ = object.__hash__

    def __eq__(self, x: Any) -> Self:  # type: ignore[override]
        return self._compare("==", Op.EQ, x) if isinstance(x, _COMPARABLE) else NotImplemented

    def __ne__(self, x: Any) -> Self:  # type: ignore[override]
        return self._compare("!=", Op.NE, x) if isinstance(x, _COMPARABLE) else NotImplemented

    def __lt__(self, x: TensorLike) -> Self:
        return self._compare("<", Op.LT, x)

    def __le__(self, x: TensorLike) -> Self:
        return self._compare("<=", Op.LE, x)

    def __gt__(self, x: TensorLike) -> Self:
        return self._compare(">", Op.LT, x, reverse=True)

    def __ge__(self, x: TensorLike) -> Self:
        return self._compare(">=", Op.LE, x, reverse=True)

    def __neg__(self) -> Self:
        return self.neg()

    def __pos__(self) -> Self:
        return self.clone()

    def __abs__(self) -> Self:
        return self.abs()

    def __invert__(self) -> Self:
        return self.bitwise_not()

    def __add__(self, x: TensorLike) -> Self:
        return self._arithmetic("add", Op.ADD, x)

    def __radd__(self, x: TensorLike) -> Self:
        return self._arithmetic("add", Op.ADD, x, reverse=True)

    def __iadd__(self, x: TensorLike) -> Self:
        return self._assign("+=", self + x)

    def __sub__(self, x: TensorLike) -> Self:
        return self._arithmetic("sub", Op.SUB, x)

    def __rsub__(self, x: TensorLike) -> Self:
        return self._arithmetic("sub", Op.SUB, x, reverse=True)

    def __isub__(self, x: TensorLike) -> Self:
        return self._assign("-=", self - x)

    def __mul__(self, x: TensorLike) -> Self:
        return self._arithmetic("mul", Op.MUL, x)

    def __rmul__(self, x: TensorLike) -> Self:
        return self._arithmetic("mul", Op.MUL, x, reverse=True)

    def __imul__(self, x: TensorLike) -> Self:
        return self._assign("*=", self * x)

    def __truediv__(self, x: TensorLike) -> Self:
        return self._arithmetic("div", Op.DIV, x)

    def __rtruediv__(self, x: TensorLike) -> Self:
        return self._arithmetic("div", Op.DIV, x, reverse=True)

    def __itruediv__(self, x: TensorLike) -> Self:
        return self._assign("/=", self / x)

    def __floordiv__(self, x: TensorLike) -> Self:
        return self._division("div", formulas.floor_quotient, x)

    def __rfloordiv__(self, x: TensorLike) -> Self:
        return self._division("div", formulas.floor_quotient, x, reverse=True)

    def __ifloordiv__(self, x: TensorLike) -> Self:
        return self._assign("//=", self // x)

    def __mod__(self, x: TensorLike) -> Self:
        return self._division("mod", formulas.floor_remainder, x)

    def __rmod__(self, x: TensorLike) -> Self:
        return self._division("mod", formulas.floor_remainder, x, reverse=True)

    def __imod__(self, x: TensorLike) -> Self:
        return self._assign("%=", self % x)

    def __pow__(self, x: TensorLike) -> Self:
        return self._power(x)

    def __rpow__(self, x: TensorLike) -> Self:
        return self._power(x, reverse=True)

    def __ipow__(self, x: TensorLike) -> Self:
        return self._assign("**=", self**x)

    def __and__(self, x: TensorLike) -> Self:
        return self._bitwise("bitwise_and", Op.AND, x)

    def __rand__(self, x: TensorLike) -> Self:
        return self._bitwise("bitwise_and", Op.AND, x, reverse=True)

    def __iand__(self, x: TensorLike) -> Self:
        return self._assign("&=", self & x)

    def __or__(self, x: TensorLike) -> Self:
        return self._bitwise("bitwise_or", Op.OR, x)

    def __ror__(self, x: TensorLike) -> Self:
        return self._bitwise("bitwise_or", Op.OR, x, reverse=True)

    def __ior__(self, x: TensorLike) -> Self:
        return self._assign("|=", self | x)

    def __xor__(self, x: TensorLike) -> Self:
        return self._bitwise("bitwise_xor", Op.XOR, x)

    def __rxor__(self, x: TensorLike) -> Self:
        return self._bitwise("bitwise_xor", Op.XOR, x, reverse=True)

    def __ixor__(self, x: TensorLike) -> Self:
        return self._assign("^=", self ^ x)

    def __lshift__(self, x: TensorLike) -> Self:
        return self._bitwise("lshift", Op.SHL, x)

    def __rlshift__(self, x: TensorLike) -> Self:
        return self._bitwise("lshift", Op.SHL, x, reverse=True)

    def __ilshift__(self, x: TensorLike) -> Self:
        return self._assign("<<=", self << x)

    def __rshift__(self, x: TensorLike) -> Self:
        return self._bitwise("rshift", Op.SHR, x)

    def __rrshift__(self, x: TensorLike) -> Self:
        return self._bitwise("rshift", Op.SHR, x, reverse=True)

    def __irshift__(self, x: TensorLike) -> Self:
        return self._assign(">>=", self >> x)
