"""What the mathematical methods do to a complex tensor, as formulas on its parts.

A gradient goes through these formulas, so each branch gets an input that is safe for it, and nothing takes `abs` of a
part, whose slope at 0 would be lost. Branch cuts are those of C99 and NumPy, on the side that a zero's sign names.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

from treadle.ir.index import product
from treadle.ir.ops import Op
from treadle.passes.associative import scan_by_pairs
from treadle.tensor.arguments import Axes, to_axes
from treadle.tensor.formulas import by_squaring

if TYPE_CHECKING:
    from treadle.tensor.tensor import Tensor

Method = TypeVar("Method", bound=Callable[..., Any])

MOST_MULTIPLIED_POWER = 100
"""Up to here products are at least as accurate as the exponential of a logarithm, and exact for small integers."""


def if_complex(formula: Callable[..., Tensor]) -> Callable[[Method], Method]:
    """Gives a method of `Tensor` another formula for complex values, with the same arguments."""

    def decorate(method: Method) -> Method:
        @functools.wraps(method)
        def chosen(self: Tensor, /, *args: Any, **kwargs: Any) -> Any:
            return (formula if self.dtype.is_complex else method)(self, *args, **kwargs)

        return chosen  # type: ignore[return-value]

    return decorate


def _times_i(z: Tensor) -> Tensor:
    return (-z.imag).complex(z.real)


def _over_i(z: Tensor) -> Tensor:
    return z.imag.complex(-z.real)


def _plus(number: int, z: Tensor) -> Tensor:
    """`number + z`, but a zero imaginary part keeps its sign."""
    return (number + z.real).complex(z.imag)


def _scaled(z: Tensor, factor: float) -> Tensor:
    """`z * factor`, but an infinite part does not make the other one NaN."""
    return (z.real * factor).complex(z.imag * factor)


def magnitude(z: Tensor) -> Tensor:
    return z.real.hypot(z.imag)


def _stretched(sine: Tensor, length: Tensor) -> Tensor:
    """`sine * length`, which stays 0 on the real axis when the length overflows."""
    return sine * (sine._equals(0) & length.isinf()).where(1, length)


def exp(z: Tensor) -> Tensor:
    length = z.real.exp()
    return (length * z.imag.cos()).complex(_stretched(z.imag.sin(), length))


def exp2(z: Tensor) -> Tensor:
    return exp(_scaled(z, math.log(2)))


def expm1(z: Tensor) -> Tensor:
    return (z.real.expm1() * z.imag.cos() - 2 * (z.imag * 0.5).sin().square()).complex(exp(z).imag)


def _logarithm(x: Tensor, y: Tensor, excess: Tensor) -> Tensor:
    """log(x + iy). Near 1 the magnitude has lost its digits, so they come from `excess`, which is x - 1."""
    is_near = (excess.abs() < 0.5) & (y.abs() < 0.5)
    dx, dy = is_near.where(excess, 0), is_near.where(y, 0)
    near = 0.5 * (dx * (2 + dx) + dy * dy).log1p()
    return is_near.where(near, x.hypot(y).log()).complex(y.atan2(x))


def log(z: Tensor) -> Tensor:
    return _logarithm(z.real, z.imag, z.real - 1)


def log1p(z: Tensor) -> Tensor:
    return _logarithm(z.real + 1, z.imag, z.real)


def log2(z: Tensor) -> Tensor:
    return _scaled(log(z), math.log2(math.e))


def log10(z: Tensor) -> Tensor:
    return _scaled(log(z), math.log10(math.e))


def sqrt(z: Tensor) -> Tensor:
    """The larger part is found without cancellation, and the smaller one from their product, which is y / 2."""
    x, y = z.real, z.imag
    is_left, sign = x < 0, y._has_sign_bit().where(-1, y.ones_like())
    larger = (0.5 * magnitude(z) + 0.5 * is_left.where(-x, x)).sqrt()
    smaller = y / (larger._equals(0) | y.isinf()).where(1, 2 * larger)
    return is_left.where(smaller * sign, larger).complex(is_left.where(larger * sign, smaller))


def rsqrt(z: Tensor) -> Tensor:
    return 1 / sqrt(z)


def power(base: Tensor, exponent: Tensor, given: object) -> Tensor:
    """Both are complex, and have one shape. `given` is the exponent as it was written, which may be a number."""
    if isinstance(given, int | float) and abs(given) <= MOST_MULTIPLIED_POWER and given == int(given):
        if given == 0:
            return base.ones_like(base.dtype.real)._flat_in(base.real)._as(base.dtype)
        return base._new(by_squaring((base if given > 0 else 1 / base)._value, abs(int(given))))
    if isinstance(given, float) and given == 0.5:
        return sqrt(base)
    is_zero = base._equals(0)
    at_zero = exponent._equals(0).where(1, (exponent.real > 0).where(0, base.real.full_like(math.nan)))
    return is_zero.where(at_zero, exp(exponent * log(is_zero.where(1, base))))


def sinh(z: Tensor) -> Tensor:
    return (z.real.sinh() * z.imag.cos()).complex(_stretched(z.imag.sin(), z.real.cosh()))


def cosh(z: Tensor) -> Tensor:
    return (z.real.cosh() * z.imag.cos()).complex(_stretched(z.imag.sin(), z.real.sinh()))


def tanh(z: Tensor) -> Tensor:
    """By the addition theorem, in which nothing overflows."""
    tanh_x, tan_y = z.real.tanh(), z.imag.tan()
    divisor = 1 + (tanh_x * tan_y).square()
    return (tanh_x * (1 + tan_y.square()) / divisor).complex(tan_y * (1 - tanh_x.square()) / divisor)


def sin(z: Tensor) -> Tensor:
    return _over_i(sinh(_times_i(z)))


def cos(z: Tensor) -> Tensor:
    return cosh(_times_i(z))


def tan(z: Tensor) -> Tensor:
    return _over_i(tanh(_times_i(z)))


def sigmoid(z: Tensor) -> Tensor:
    is_left = z.real < 0
    small = exp(is_left.where(z, -z))
    return is_left.where(small, 1) / (1 + small)


# The inverse sine and cosines are Kahan's formulas (Branch cuts for complex elementary functions, 1987).


def asin(z: Tensor) -> Tensor:
    below, above = sqrt(_plus(1, -z)), sqrt(_plus(1, z))
    return z.real.atan2((below * above).real).complex((below.conj() * above).imag.asinh())


def acos(z: Tensor) -> Tensor:
    below, above = sqrt(_plus(1, -z)), sqrt(_plus(1, z))
    return (2 * below.real.atan2(above.real)).complex((above.conj() * below).imag.asinh())


def acosh(z: Tensor) -> Tensor:
    below, above = sqrt(_plus(-1, z)), sqrt(_plus(1, z))
    return (below.conj() * above).real.asinh().complex(2 * below.imag.atan2(above.real))


def asinh(z: Tensor) -> Tensor:
    return _over_i(asin(_times_i(z)))


def atanh(z: Tensor) -> Tensor:
    return _scaled(log1p(z) - log1p(-z), 0.5)


def atan(z: Tensor) -> Tensor:
    return _over_i(atanh(_times_i(z)))


def isinf(z: Tensor, detect_positive: bool = True, detect_negative: bool = True) -> Tensor:
    return z.real.isinf(detect_positive, detect_negative) | z.imag.isinf(detect_positive, detect_negative)


def isfinite(z: Tensor) -> Tensor:
    return z.real.isfinite() & z.imag.isfinite()


def mean(z: Tensor, axis: Axes = None, keepdim: bool = False) -> Tensor:
    return z.real.mean(axis, keepdim).complex(z.imag.mean(axis, keepdim))


def var(z: Tensor, axis: Axes = None, keepdim: bool = False, correction: float = 1) -> Tensor:
    return z.real.var(axis, keepdim, correction) + z.imag.var(axis, keepdim, correction)


def std(z: Tensor, axis: Axes = None, keepdim: bool = False, correction: float = 1) -> Tensor:
    return z.real.std(axis, keepdim, correction).hypot(z.imag.std(axis, keepdim, correction))


def cumprod(z: Tensor, axis: int) -> Tensor:
    if not (axes := to_axes("cumprod", [axis], z.ndim)):
        return z.clone()
    (products,) = scan_by_pairs(lambda earlier, later: [earlier[0].apply(Op.MUL, later[0])], [z._value], [*axes])
    return z._new(products)


def prod(z: Tensor, axes: tuple[int, ...], keepdim: bool) -> Tensor:
    """The last running product over the merged `axes`. A 1 in front gives an empty product its value."""
    shape, kept = z._shape, [axis for axis in range(z.ndim) if axis not in axes]
    rows = z.permute([*kept, *axes]).reshape([*(shape[axis] for axis in kept), product(shape[axis] for axis in axes)])
    products = cumprod(rows.pad((1, 0), value=1), -1)[..., -1].clone()
    return products.reshape([1 if axis in axes else size for axis, size in enumerate(shape)]) if keepdim else products
