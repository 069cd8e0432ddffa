"""The gamma functions and the inverse error function, in the arithmetic of their own dtype.

They are built from series, whose derivatives are series too, so gradients of any order need no rules. As in `maths`,
each branch of a formula gets an input that is safe for it.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from treadle.ir.dtype import dtypes
from treadle.tensor.base import TensorBase
from treadle.tensor.precision import in_float32

if TYPE_CHECKING:
    from treadle.tensor.tensor import Tensor

BERNOULLI = {2: 1 / 6, 4: -1 / 30, 6: 1 / 42, 8: -1 / 30, 10: 5 / 66, 12: -691 / 2730, 14: 7 / 6, 16: -3617 / 510}
"""The Bernoulli numbers, by their index."""
WINITZKI = 0.147
"""With this constant, Winitzki's formula for the inverse error function is within 0.2%."""


class _Effort(NamedTuple):
    """How many terms and steps reach the precision of a dtype, and from which argument Stirling's series does."""

    taylor_terms: int
    sine_terms: int
    stirling_terms: int
    stirling_start: int
    halley_steps: int


_EFFORTS = {dtypes.float32: _Effort(15, 7, 4, 6, 2), dtypes.float64: _Effort(30, 12, 8, 11, 3)}


def _zeta_less_one(power: int, cut: int = 16) -> float:
    """The sum of 1 / n^power from n = 2, with the Euler-Maclaurin formula for the terms from `cut` on."""
    corrections = (b / k * math.comb(power + k - 2, k - 1) * cut ** (1 - power - k) for k, b in BERNOULLI.items())
    tail = [cut ** (1 - power) / (power - 1), cut**-power / 2, *corrections]
    return math.fsum([*(n**-power for n in range(2, cut)), *tail])


_DIGAMMA_AT_TWO = [1 - np.euler_gamma, *((-1) ** k * _zeta_less_one(k) for k in range(2, 31))]
"""The Taylor series of digamma(2 + z)."""


def _polynomial(x: Tensor, coefficients: Sequence[float]) -> Tensor:
    total = x.full_like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total * x + coefficient
    return total


def _sinc(x: Tensor) -> Tensor:
    """sin(pi x) / (pi x), for |x| <= 1/2."""
    count = _EFFORTS[x.dtype].sine_terms
    return _polynomial(x * x, [(-(math.pi**2)) ** k / math.factorial(2 * k + 1) for k in range(count)])


class _Reduced(NamedTuple):
    """An argument of the gamma function, as each of the formulas wants it. A negative x is reflected to 1 - x."""

    is_negative: Tensor
    from_pole: Tensor
    """The signed distance of a negative argument from the nearest integer."""
    is_large: Tensor
    large: Tensor
    small: Tensor
    whole: Tensor
    rest: Tensor
    """`small` is `whole + rest`, with |rest| <= 1/2."""

    @classmethod
    def of(cls, x: Tensor) -> _Reduced:
        is_negative, start = x < 0, _EFFORTS[x.dtype].stirling_start
        size = is_negative.where(1 - x, x)
        is_large = size >= start
        small = is_large.where(2, size)
        whole, from_pole = small.round(), is_negative.where(x - x.round(), 0.25)
        return cls(is_negative, from_pole, is_large, is_large.where(size, start), small, whole, small - whole)


class Special(TensorBase):
    __slots__ = ()

    @in_float32
    def lgamma(self: Tensor) -> Tensor:
        """The logarithm of the absolute value of the gamma function."""
        effort, is_infinite = _EFFORTS[self.dtype], self.isinf()
        x = _Reduced.of(is_infinite.where(1, self))
        # Gamma(x + 1) = x Gamma(x) leads from 2 + rest to the argument, upwards or downwards.
        factors = (x.whole < 1).where(x.small + 1, 1)
        for step in range(2, effort.stirling_start):
            factors = factors * (x.whole > step).where(x.rest + step, 1)
        series = [coefficient / k for k, coefficient in enumerate(_DIGAMMA_AT_TWO[: effort.taylor_terms], 1)]
        near = x.rest * _polynomial(x.rest, series) + (x.whole < 2).where(-1, 1) * factors.log()
        near = near - (x.whole < 2).where(x.small, 1).log()  # As a factor, 0 would make the others' gradients NaN.

        stirling = [b / (k * (k - 1)) for k, b in BERNOULLI.items()][: effort.stirling_terms]
        inverse = 1 / x.large
        correction = inverse * _polynomial(inverse * inverse, stirling) + (math.log(2 * math.pi) - 1) / 2
        result = x.is_large.where((x.large - 0.5) * (x.large.log() - 1) + correction, near)
        result = x.is_negative.where(-(x.from_pole.abs() * _sinc(x.from_pole)).log() - result, result)
        # At either infinity a square has an infinite value and an infinite slope, as lgamma has.
        return is_infinite.where(is_infinite.where(self, 0).square(), result)

    @in_float32
    def digamma(self: Tensor) -> Tensor:
        """The derivative of `lgamma`."""
        effort, x = _EFFORTS[self.dtype], _Reduced.of(self)
        near = _polynomial(x.rest, _DIGAMMA_AT_TWO[: effort.taylor_terms])
        near = near - (x.whole < 1).where(1 / (x.small + 1), 0) - (x.whole < 2).where(1 / x.small, 0)
        for step in range(2, effort.stirling_start):
            near = near + (x.whole > step).where(1 / (x.rest + step), 0)

        stirling = [b / k for k, b in BERNOULLI.items()][: effort.stirling_terms]
        inverse = 1 / x.large
        far = x.large.log() - inverse * (0.5 + inverse * _polynomial(inverse * inverse, stirling))
        result = x.is_large.where(far, near)
        complement = 0.5 - x.from_pole.abs()
        pi_cotangent = math.pi * complement * _sinc(complement) / _sinc(x.from_pole) / x.from_pole
        return x.is_negative.where(x.from_pole._equals(0).where(math.nan, result - pi_cotangent), result)

    @in_float32
    def erfinv(self: Tensor) -> Tensor:
        """The inverse of `erf`."""
        is_negative = self._has_sign_bit()
        size = is_negative.where(-self, self)
        is_inside = size < 1
        target = is_inside.where(size, 0)
        depth = -(-target.detach().square()).log1p()
        shift = 2 / (math.pi * WINITZKI) - depth / 2
        x = (depth / (WINITZKI * ((shift * shift + depth / WINITZKI).sqrt() + shift))).sqrt()
        # Each of Halley's steps triples the number of right digits, and that of right derivatives.
        for _ in range(_EFFORTS[self.dtype].halley_steps):
            excess = (target < 0.5).where(x.erf() - target, (1 - target) - x.erfc())
            step = excess * (x * x).exp() * (math.sqrt(math.pi) / 2)
            x = x - step / (1 + x * step)
        # This logarithm too is infinite at 1, with an infinite slope, and NaN beyond.
        result = is_inside.where(x, -(1 - is_inside.where(0, size)).log())
        return is_negative.where(-result, result)
