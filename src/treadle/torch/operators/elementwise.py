"""Arithmetic, comparisons and the elementary functions."""

import operator as python
from collections.abc import Sequence

import torch._inductor.inductor_prims  # noqa: F401 (it defines `fma`, which Dynamo writes in optimisers' steps)

from treadle import Tensor, dtypes, while_loop
from treadle.torch.operators.operands import broadcast, operand, pointwise, predicate, widened
from treadle.torch.registry import Result, Scalar, operator

_SAME_NAME = (
    "acos", "acosh", "asin", "asinh", "atan", "atan2", "atanh", "bitwise_and", "bitwise_not", "bitwise_or",
    "bitwise_xor", "ceil", "copysign", "cos", "cosh", "digamma", "erf", "erfc", "erfinv", "exp", "exp2", "expm1",
    "floor", "fmod", "hypot", "lerp", "lgamma", "log", "log10", "log1p", "log2", "logaddexp", "maximum", "minimum",
    "mul", "neg", "reciprocal", "rsqrt", "sigmoid", "sign", "sin", "sinh", "sqrt", "tan", "tanh", "trunc",
)  # fmt: skip
MOST_EUCLID_STEPS = 94
"""Consecutive Fibonacci numbers take the most, and the 94th is beyond 64 bits."""

for _name in _SAME_NAME:
    pointwise(_name)(getattr(Tensor, _name))
pointwise("remainder")(Tensor.mod)
pointwise("round.default")(Tensor.round)
pointwise("bitwise_left_shift", "__lshift__")(Tensor.lshift)
pointwise("bitwise_right_shift", "__rshift__")(Tensor.rshift)
pointwise("clamp_min")(Tensor.maximum)
pointwise("clamp_max")(Tensor.minimum)
pointwise("fmax")(lambda a, b: (b.isnan() | (a > b)).where(a, b))
pointwise("fmin")(lambda a, b: (b.isnan() | (a < b)).where(a, b))
pointwise("prims::fma")(lambda a, b, c: a * b + c)
operator("nan_to_num")(Tensor.nan_to_num)

for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    predicate(_name)(getattr(python, _name))
predicate("isnan")(Tensor.isnan)
predicate("isinf")(Tensor.isinf)
predicate("logical_not")(Tensor.logical_not)
operator("logical_and")(lambda a, b: a.bool() & b.bool())
operator("logical_or")(lambda a, b: a.bool() | b.bool())
operator("logical_xor")(lambda a, b: a.bool() ^ b.bool())


def scaled(x: Tensor, factor: Scalar) -> Tensor:
    if isinstance(factor, int | float) and factor == 1:
        return x
    return x * operand(factor, Result(x.dtype, str(x.device)))


@pointwise("add")
def add(a: Tensor, b: Tensor, alpha: Scalar = 1) -> Tensor:
    return a + scaled(b, alpha)


@pointwise("sub")
def sub(a: Tensor, b: Tensor, alpha: Scalar = 1) -> Tensor:
    return a - scaled(b, alpha)


@pointwise("div", "true_divide")
def div(a: Tensor, b: Tensor, *, rounding_mode: str | None = None) -> Tensor:
    return a.div(b, rounding_mode)


@pointwise("floor_divide")
def floor_divide(a: Tensor, b: Tensor) -> Tensor:
    return a.div(b, "floor")


@operator("pow.*", takes_changing_floats=True)
def power(base: Scalar, exponent: Scalar, *, result: Result) -> Tensor:
    computing = result._replace(dtype=result.dtype.arithmetic)
    # A constant exponent stays a number, so that small powers become products.
    return operand(base, computing) ** (exponent if type(exponent) in (int, float) else operand(exponent, computing))


@pointwise("gcd")
def gcd(a: Tensor, b: Tensor) -> Tensor:
    def step(pair: Sequence[Tensor]) -> list[Tensor]:
        a, b = pair
        return [b.bool().where(b, a), a.fmod(b)]

    last: list[Tensor] = while_loop(lambda pair: pair[1].any(), step, broadcast(a.abs(), b.abs()), MOST_EUCLID_STEPS)
    return last[0]


@pointwise("lcm")
def lcm(a: Tensor, b: Tensor) -> Tensor:
    return (a.div(gcd(a, b), "trunc") * b).abs()


@pointwise("clamp")
def clamp(x: Tensor, low: Tensor | None = None, high: Tensor | None = None) -> Tensor:
    x = x if low is None else x.maximum(low)
    return x if high is None else x.minimum(high)


@operator("round.decimals")
def round_to_decimals(x: Tensor, *, decimals: int) -> Tensor:
    x, scale = widened(x), 10.0 ** abs(decimals)
    return (x * scale).round() / scale if decimals >= 0 else (x / scale).round() * scale


@predicate("signbit")
def signbit(x: Tensor) -> Tensor:
    return x.bitcast(f"int{x.dtype.bits}") < 0 if x.dtype.is_float else x < 0


@operator("where.self")
def where(condition: Tensor, a: Tensor, b: Tensor, *, result: Result) -> Tensor:
    return operand(condition, result._replace(dtype=dtypes.bool)).where(operand(a, result), operand(b, result))


@operator("masked_fill.Scalar", "masked_fill.Tensor", takes_changing_floats=True)
def masked_fill(x: Tensor, mask: Tensor, value: Scalar, *, result: Result) -> Tensor:
    return mask.where(operand(value, result), x)
