"""Bessel functions of orders 0 and 1, and Airy's: by their power series near 0, and by asymptotic ones far out."""

import functools
import math
from collections.abc import Callable

import numpy as np

from treadle import Tensor
from treadle.torch.operators.series import polynomial, special

SERIES_TERMS, ASYMPTOTIC_TERMS = 37, 26
OSCILLATING_FROM = 12.5
"""Here an alternating series has lost to cancellation as much as the asymptotic one falls short: about 1e-12."""
GROWING_FROM, DECAYING_FROM = 20, 2
"""Where I changes from its power series to its asymptotic one, and K to its integral."""
NODE_SPACING, NODES = 0.33, 19
"""The trapezoid rule reaches float64's precision with these, for an integrand like exp(-s^2) / sqrt(4 + s^2)."""


def _series(order: int, x: Tensor, sign: int, weight: Callable[[int], float] = lambda k: 1) -> Tensor:
    """The power series of J if the sign is -1, and of I if it is 1."""
    terms = [weight(k) * sign**k / (math.factorial(k) * math.factorial(k + order)) for k in range(SERIES_TERMS)]
    return polynomial(x * x / 4, terms) * (x / 2) ** order


def _logarithmic_series(order: int, x: Tensor, sign: int) -> Tensor:
    """What Y and K, the solutions that are infinite at 0, have in common."""

    def digamma(k: int) -> float:
        return math.fsum(1 / n for n in range(1, k + 1)) - np.euler_gamma

    def weight(k: int) -> float:
        return digamma(k) + digamma(k + order)

    total = (x / 2).log() * _series(order, x, sign) - _series(order, x, sign, weight) / 2
    return x.bool().where(total + sign / x, sign * math.inf) if order else total


def _hankel_terms(order: float) -> list[float]:
    terms = [1.0]
    for k in range(1, ASYMPTOTIC_TERMS):
        terms.append(terms[-1] * (4 * order**2 - (2 * k - 1) ** 2) / (8 * k))
    return terms


def _oscillating(order: float, x: Tensor) -> tuple[Tensor, Tensor]:
    """J and Y, far out."""
    terms, phase, height = _hankel_terms(order), math.pi * (order / 2 + 1 / 4), (2 / math.pi / x).sqrt()
    p, q = polynomial(-1 / (x * x), terms[::2]), polynomial(-1 / (x * x), terms[1::2]) / x
    # Subtracting the phase from a large x would round it away.
    cosine = x.cos() * math.cos(phase) + x.sin() * math.sin(phase)
    sine = x.sin() * math.cos(phase) - x.cos() * math.sin(phase)
    return height * (p * cosine - q * sine), height * (p * sine + q * cosine)


def _decaying(order: float, x: Tensor) -> Tensor:
    """exp(x) K: the integral of exp(-s^2) cosh(order t) / sqrt(2 x + s^2) over all s, where cosh t = 1 + s^2 / x."""
    nodes = Tensor.arange(NODES, device=x.device).double().reshape((NODES, *[1] * x.ndim))
    squares = ((nodes + 0.5) * NODE_SPACING).square()
    cosh = 1 + squares / x
    factor = cosh ** int(order) if order in (0, 1) else (order * cosh.acosh()).cosh()
    return ((-squares).exp() * factor / (2 * x + squares).sqrt()).sum(0) * (2 * NODE_SPACING)


def _with_parity(order: int, x: Tensor, of_size: Tensor) -> Tensor:
    """A function of `x` from its value at `abs(x)`. Those of order 1 are odd."""
    return (x < 0).where(-of_size, of_size) if order else of_size


def bessel_j(order: int, x: Tensor) -> Tensor:
    far = _with_parity(order, x, _oscillating(order, x.abs())[0])
    return (x.abs() < OSCILLATING_FROM).where(_series(order, x, -1), far)


def bessel_y(order: int, x: Tensor) -> Tensor:
    return (x < OSCILLATING_FROM).where(_logarithmic_series(order, x, -1) * (2 / math.pi), _oscillating(order, x)[1])


def bessel_i(order: int, x: Tensor, is_scaled: bool = False) -> Tensor:
    size = x.abs()
    near = _series(order, x, 1)
    far = _with_parity(order, x, polynomial(-1 / size, _hankel_terms(order)) / (2 * math.pi * size).sqrt())
    if is_scaled:
        return (size < GROWING_FROM).where(near * (-size).exp(), far)
    return (size < GROWING_FROM).where(near, far * size.exp())


def bessel_k(order: int, x: Tensor, is_scaled: bool = False) -> Tensor:
    near, far = _logarithmic_series(order, x, 1) * (1 if order else -1), _decaying(order, x)
    if is_scaled:
        return (x < DECAYING_FROM).where(near * x.exp(), far)
    return (x < DECAYING_FROM).where(near, far * (-x).exp())


special("i0")(functools.partial(bessel_i, 0))
special("special_i1")(functools.partial(bessel_i, 1))
for _order in (0, 1):
    special(f"special_bessel_j{_order}")(functools.partial(bessel_j, _order))
    special(f"special_bessel_y{_order}")(functools.partial(bessel_y, _order))
    special(f"special_modified_bessel_i{_order}")(functools.partial(bessel_i, _order))
    special(f"special_modified_bessel_k{_order}")(functools.partial(bessel_k, _order))
    special(f"special_i{_order}e")(functools.partial(bessel_i, _order, is_scaled=True))
    special(f"special_scaled_modified_bessel_k{_order}")(functools.partial(bessel_k, _order, is_scaled=True))


@special("special_spherical_bessel_j0")
def spherical_bessel_j0(x: Tensor) -> Tensor:
    return x.isinf().where(0, x.bool().where(x.sin() / x, 1))


@special("special_airy_ai")
def airy(x: Tensor) -> Tensor:
    """Far out, it is a Bessel function of order 1/3."""
    terms = [3 ** (-2 / 3) / math.gamma(2 / 3), -(3 ** (-1 / 3)) / math.gamma(1 / 3), 0.0]
    for k in range(3, 3 * ASYMPTOTIC_TERMS):  # From its equation, y'' = x y.
        terms.append(terms[k - 3] / (k * (k - 1)))
    near = polynomial(x**3, terms[::3]) + x * polynomial(x**3, terms[1::3])
    root = x.abs().sqrt()
    argument = x.abs() * root * (2 / 3)
    j, y = _oscillating(1 / 3, argument)
    left = (argument < OSCILLATING_FROM).where(near, root / 2 * (j - y / math.sqrt(3)))
    right = root / (math.pi * math.sqrt(3)) * _decaying(1 / 3, argument) * (-argument).exp()
    return (x < 0).where(left, (argument < DECAYING_FROM).where(near, right))
