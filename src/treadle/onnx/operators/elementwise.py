"""Arithmetic, comparisons, logic and casts."""

import functools
from collections.abc import Callable
from typing import Literal

import ml_dtypes

from treadle import DType, Tensor, dtypes
from treadle.onnx.element_types import ElementType, FourBitType
from treadle.onnx.graph import result_of
from treadle.onnx.operators.widening import wide_sum
from treadle.onnx.registry import operator
from treadle.onnx.values import OnnxValue

UNARY: dict[str, Callable[[Tensor], Tensor]] = {
    "Abs": Tensor.abs, "Neg": Tensor.neg, "Reciprocal": Tensor.reciprocal, "Sqrt": Tensor.sqrt, "Exp": Tensor.exp,
    "Log": Tensor.log, "Sin": Tensor.sin, "Cos": Tensor.cos, "Tan": Tensor.tan, "Asin": Tensor.asin,
    "Acos": Tensor.acos, "Atan": Tensor.atan, "Sinh": Tensor.sinh, "Cosh": Tensor.cosh, "Tanh": Tensor.tanh,
    "Asinh": Tensor.asinh, "Acosh": Tensor.acosh, "Atanh": Tensor.atanh, "Erf": Tensor.erf, "Floor": Tensor.floor,
    "Ceil": Tensor.ceil, "Round": Tensor.round, "IsNaN": Tensor.isnan, "Not": Tensor.logical_not,
    "BitwiseNot": Tensor.bitwise_not, "Relu": Tensor.relu, "Sigmoid": Tensor.sigmoid, "Softplus": Tensor.softplus,
    "Softsign": Tensor.softsign, "Mish": Tensor.mish, "HardSwish": Tensor.hardswish, "Expm1": Tensor.expm1,
    "Log1p": Tensor.log1p,
}  # fmt: skip
BINARY: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "Add": Tensor.add, "Sub": Tensor.sub, "Mul": Tensor.mul, "Equal": Tensor.__eq__, "Less": Tensor.__lt__,
    "LessOrEqual": Tensor.__le__, "Greater": Tensor.__gt__, "GreaterOrEqual": Tensor.__ge__,
    "And": Tensor.bitwise_and, "Or": Tensor.bitwise_or, "Xor": Tensor.bitwise_xor, "BitwiseAnd": Tensor.bitwise_and,
    "BitwiseOr": Tensor.bitwise_or, "BitwiseXor": Tensor.bitwise_xor, "Max": Tensor.maximum, "Min": Tensor.minimum,
}  # fmt: skip


def _unary(method: Callable[[Tensor], Tensor]) -> Callable[..., Tensor]:
    def function(x: Tensor) -> Tensor:
        return method(x)

    return function


def _chained(method: Callable[[Tensor, Tensor], Tensor]) -> Callable[..., Tensor]:
    def function(*operands: Tensor) -> Tensor:
        return functools.reduce(method, operands)

    return function


for _name, _method in UNARY.items():
    operator(_name)(_unary(_method))
for _name, _pairwise in BINARY.items():
    operator(_name)(_chained(_pairwise))


@operator("Sum")
def total(*operands: Tensor) -> Tensor:
    return wide_sum(*operands).cast(operands[0].dtype)


@operator("Mean")
def mean(*operands: Tensor) -> Tensor:
    return (wide_sum(*operands) / len(operands)).cast(operands[0].dtype)


@operator("Div")
def divide(a: Tensor, b: Tensor) -> Tensor:
    return a.div(b, None if a.dtype.is_float else "trunc")


@operator("Mod")
def remainder(a: Tensor, b: Tensor, *, fmod: int = 0) -> Tensor:
    if fmod:
        return a.fmod(b)
    rest = a.mod(b)
    # A zero too has the divisor's sign. Both 0 + rest and 0 - rest turn either zero into +0.
    return (b < 0).where(-(0 - rest), 0 + rest) if rest.dtype.is_float else rest


@operator("Pow")
def power(base: Tensor, exponent: OnnxValue) -> Tensor:
    """A constant exponent is given as a number, so that a square is a product."""
    if base.dtype.is_float and exponent.number is not None and len(exponent.shape) <= base.ndim:
        return base**exponent.number
    is_mixed = exponent.dtype.is_float and not base.dtype.is_float
    return ((base.double() if is_mixed else base) ** exponent.tensor).cast(base.dtype)


@operator("Sign")
def sign(x: Tensor) -> Tensor:
    return x.isnan().where(x, x.sign())


@operator("IsInf")
def is_infinite(x: Tensor, *, detect_negative: int = 1, detect_positive: int = 1) -> Tensor:
    return x.isinf(bool(detect_positive), bool(detect_negative))


@operator("BitShift")
def shift(x: Tensor, y: Tensor, *, direction: Literal["LEFT", "RIGHT"]) -> Tensor:
    return x << y if direction == "LEFT" else x >> y


@operator("Clip")
def clip(x: Tensor, min: Tensor | None = None, max: Tensor | None = None, *, opset: int) -> Tensor:
    """A bound that is left out is the type's finite limit. Before opset 11 it is float32's, whatever the type."""
    lowest, highest = x.dtype.min, x.dtype.max
    if x.dtype.is_float:
        limits = ml_dtypes.finfo(x.dtype.numpy if opset >= 11 else "float32")  # type: ignore[no-untyped-call]
        lowest, highest = float(limits.min), float(limits.max)
    return x.maximum(lowest if min is None else min).minimum(highest if max is None else max)


@operator("Where")
def where(condition: Tensor, x: Tensor, y: Tensor) -> Tensor:
    return condition.where(x, y)


@operator("Cast")
def cast(x: Tensor, *, to: ElementType, saturate: int = 1, round_mode: str = "up") -> Tensor:
    """The other attributes concern only 8-bit floats."""
    if not isinstance(to, FourBitType):
        return x.cast(to)
    if x.dtype.is_float:  # ONNX Runtime rounds to these types, with halves away from zero.
        x = x.trunc() + (2 * (x - x.trunc())).trunc()
    return ((x.int() - to.min) & 15) + to.min  # Values that are out of range wrap.


@operator("CastLike", is_structural=True)
def cast_like(x: OnnxValue, like: OnnxValue, *, saturate: int = 1, round_mode: str = "up") -> OnnxValue:
    """Structural, so that a constant stays one whatever `like` is."""
    return result_of("Cast", x, to=like.element_type)


@operator("BitCast")
def bitcast(x: Tensor, *, to: DType) -> Tensor:
    if dtypes.bool in (x.dtype, to) and x.dtype.itemsize == to.itemsize:
        return x.cast(to)
    return x.bitcast(to)
