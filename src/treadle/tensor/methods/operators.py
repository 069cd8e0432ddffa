"""Python's operators. The in-place ones write, as `assign` does."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from treadle.ir.index import Affine
from treadle.ir.ops import Op
from treadle.tensor import formulas
from treadle.tensor.base import TensorBase, TensorLike

if TYPE_CHECKING:
    from treadle.tensor.tensor import Tensor

_COMPARABLE = (TensorBase, int, float, Affine, np.ndarray, np.generic, list, tuple)


class Operators(TensorBase):
    __slots__ = ()
    __hash__ = object.__hash__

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

    def __add__(self: Tensor, x: TensorLike) -> Tensor:
        return self._arithmetic("add", Op.ADD, x)

    def __radd__(self: Tensor, x: TensorLike) -> Tensor:
        return self._arithmetic("add", Op.ADD, x, reverse=True)

    def __iadd__(self: Tensor, x: TensorLike) -> Tensor:
        return self._assign("+=", self + x)

    def __sub__(self: Tensor, x: TensorLike) -> Tensor:
        return self._arithmetic("sub", Op.SUB, x)

    def __rsub__(self: Tensor, x: TensorLike) -> Tensor:
        return self._arithmetic("sub", Op.SUB, x, reverse=True)

    def __isub__(self: Tensor, x: TensorLike) -> Tensor:
        return self._assign("-=", self - x)

    def __mul__(self: Tensor, x: TensorLike) -> Tensor:
        return self._arithmetic("mul", Op.MUL, x)

    def __rmul__(self: Tensor, x: TensorLike) -> Tensor:
        return self._arithmetic("mul", Op.MUL, x, reverse=True)

    def __imul__(self: Tensor, x: TensorLike) -> Tensor:
        return self._assign("*=", self * x)

    def __truediv__(self: Tensor, x: TensorLike) -> Tensor:
        return self._arithmetic("div", Op.DIV, x)

    def __rtruediv__(self: Tensor, x: TensorLike) -> Tensor:
        return self._arithmetic("div", Op.DIV, x, reverse=True)

    def __itruediv__(self: Tensor, x: TensorLike) -> Tensor:
        return self._assign("/=", self / x)

    def __floordiv__(self: Tensor, x: TensorLike) -> Tensor:
        return self._division("div", formulas.floor_quotient, x)

    def __rfloordiv__(self: Tensor, x: TensorLike) -> Tensor:
        return self._division("div", formulas.floor_quotient, x, reverse=True)

    def __ifloordiv__(self: Tensor, x: TensorLike) -> Tensor:
        return self._assign("//=", self // x)

    def __mod__(self: Tensor, x: TensorLike) -> Tensor:
        return self._division("mod", formulas.floor_remainder, x)

    def __rmod__(self: Tensor, x: TensorLike) -> Tensor:
        return self._division("mod", formulas.floor_remainder, x, reverse=True)

    def __imod__(self: Tensor, x: TensorLike) -> Tensor:
        return self._assign("%=", self % x)

    def __pow__(self: Tensor, x: TensorLike) -> Tensor:
        return self._power(x)

    def __rpow__(self: Tensor, x: TensorLike) -> Tensor:
        return self._power(x, reverse=True)

    def __ipow__(self: Tensor, x: TensorLike) -> Tensor:
        return self._assign("**=", self**x)

    def __and__(self: Tensor, x: TensorLike) -> Tensor:
        return self._bitwise("bitwise_and", Op.AND, x)

    def __rand__(self: Tensor, x: TensorLike) -> Tensor:
        return self._bitwise("bitwise_and", Op.AND, x, reverse=True)

    def __iand__(self: Tensor, x: TensorLike) -> Tensor:
        return self._assign("&=", self & x)

    def __or__(self: Tensor, x: TensorLike) -> Tensor:
        return self._bitwise("bitwise_or", Op.OR, x)

    def __ror__(self: Tensor, x: TensorLike) -> Tensor:
        return self._bitwise("bitwise_or", Op.OR, x, reverse=True)

    def __ior__(self: Tensor, x: TensorLike) -> Tensor:
        return self._assign("|=", self | x)

    def __xor__(self: Tensor, x: TensorLike) -> Tensor:
        return self._bitwise("bitwise_xor", Op.XOR, x)

    def __rxor__(self: Tensor, x: TensorLike) -> Tensor:
        return self._bitwise("bitwise_xor", Op.XOR, x, reverse=True)

    def __ixor__(self: Tensor, x: TensorLike) -> Tensor:
        return self._assign("^=", self ^ x)

    def __lshift__(self: Tensor, x: TensorLike) -> Tensor:
        return self._bitwise("lshift", Op.SHL, x)

    def __rlshift__(self: Tensor, x: TensorLike) -> Tensor:
        return self._bitwise("lshift", Op.SHL, x, reverse=True)

    def __ilshift__(self: Tensor, x: TensorLike) -> Tensor:
        return self._assign("<<=", self << x)

    def __rshift__(self: Tensor, x: TensorLike) -> Tensor:
        return self._bitwise("rshift", Op.SHR, x)

    def __rrshift__(self: Tensor, x: TensorLike) -> Tensor:
        return self._bitwise("rshift", Op.SHR, x, reverse=True)

    def __irshift__(self: Tensor, x: TensorLike) -> Tensor:
        return self._assign(">>=", self >> x)
