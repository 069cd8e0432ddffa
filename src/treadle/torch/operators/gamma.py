"""Relatives of the gamma function: zeta, the incomplete gamma functions, and the tails of the normal distribution."""

import math
from collections.abc import Sequence

from treadle import Tensor, while_loop
from treadle.torch.operators.operands import broadcast
from treadle.torch.operators.series import polynomial, special
from treadle.torch.registry import operator

SUMMED_TERMS = 12
"""Zeta adds so many terms of its sum, and estimates the rest by the Euler-Maclaurin formula."""
EULER_MACLAURIN = (1 / 12, -1 / 720, 1 / 30240, -1 / 1209600, 1 / 47900160, -691 / 1307674368000, 1 / 74724249600)
"""The Bernoulli numbers of even index, each over the factorial of that index."""
UNIFORM_FROM, MOST_STEPS = 1e5, 4000
"""From this `a` on, two terms of Temme's expansion are within 1e-10. Below it, iterating takes some 9 sqrt(a) steps."""
CONVERGED = 2.0**-51


def _zeta_of_positive(s: Tensor, q: Tensor) -> Tensor:
    steps = Tensor.arange(SUMMED_TERMS, device=q.device).double().reshape((SUMMED_TERMS, *[1] * q.ndim))
    rest = q + SUMMED_TERMS
    power = rest**-s
    total, derivative = ((q + steps) ** -s).sum(0) + rest ** (1 - s) / (s - 1) + power / 2, power * s / rest
    for k, coefficient in enumerate(EULER_MACLAURIN, 1):
        total = total + power.bool().where(coefficient * derivative, 0)
        derivative = derivative * ((s + (2 * k - 1)) / rest) * ((s + 2 * k) / rest)
    return total


@special("special_zeta")
def zeta(s: Tensor, q: Tensor) -> Tensor:
    """The sum of (q + k)^-s. For a negative q, the terms below 0 are the difference of two such sums."""
    s, q = broadcast(s, q)
    fraction = q - q.floor()
    above, mirrored, beyond = _zeta_of_positive(s, (q > 0).where(q, fraction).stack(1 - fraction, 1 - q))
    of_negative = (q == q.floor()).where(math.inf, above + (-1.0) ** s * (mirrored - beyond))
    return (s == 1).where(math.inf, (s < 1).where(math.nan, (q > 0).where(above, of_negative)))


@operator("polygamma")
def polygamma(order: int, x: Tensor) -> Tensor:
    if order == 0:
        return x.digamma()
    wide = x.double()
    factorial = wide.full_like(order + 1).lgamma().exp()
    return (factorial if order % 2 else -factorial) * zeta(wide.full_like(order + 1), wide)


def _iterated(a: Tensor, x: Tensor, is_below: Tensor) -> Tensor:
    """The lower function by its series where `is_below`, and elsewhere the upper one by Lentz's continued fraction.

    Both lack the factor x^a exp(-x) / Gamma(a).
    """

    def step(state: Sequence[Tensor]) -> list[Tensor]:
        k, _, total, term, c, d = state
        term = term * x / (a + k)
        numerator, denominator = k * (a - k), x - a + (2 * k + 1)
        c, d = denominator + numerator / c, 1 / (denominator + numerator * d)
        change = is_below.where(term / total, c * d - 1)
        return [k + 1, change, total + total * change, term, c, d]

    def goes_on(state: Sequence[Tensor]) -> Tensor:
        _, change, *_ = state
        return (change.abs() > CONVERGED).any()

    first = is_below.where(1 / a, 1 / (x - a + 1))
    start = [Tensor.ones((), dtype=a.dtype, device=a.device), a.ones_like(), first, first, a.full_like(math.inf), first]
    last: list[Tensor] = while_loop(goes_on, step, start, MOST_STEPS)
    _, _, total, *_ = last
    return total


def _uniform_expansion(a: Tensor, x: Tensor, is_upper: bool) -> Tensor:
    """The first two terms of Temme's expansion of an incomplete gamma function, for a large `a`."""
    excess, sign = (x - a) / a, 1 if is_upper else -1
    eta = (2 * (excess - excess.log1p())).sqrt().copysign(excess)
    first_term = (eta.abs() < 1e-3).where(eta / 12 - 1 / 3, 1 / excess - 1 / eta)
    correction = first_term * (-a * eta * eta / 2).exp() / (2 * math.pi * a).sqrt()
    return (sign * eta * (a / 2).sqrt()).erfc() / 2 + sign * correction


def _incomplete_gamma(a: Tensor, x: Tensor, is_upper: bool) -> Tensor:
    a, x = broadcast(a, x)
    is_below, is_iterated = x < a + 1, (a > 0) & (a < UNIFORM_FROM) & (x > 0) & (x < math.inf)
    tail = _iterated(is_iterated.where(a, 1), is_iterated.where(x, 0), is_below | ~is_iterated)
    tail = tail * (a * x.log() - x - a.lgamma()).exp()
    iterated = (is_below == is_upper).where(1 - tail, tail)
    uniform = _uniform_expansion(a, x, is_upper)

    is_empty, is_full = ~x.bool() | a.isinf(), ~a.bool() | x.isinf()
    is_undefined = ~((a >= 0) & (x >= 0)) | ((a == x) & is_empty)
    at_an_end = ((a < x) != is_upper).double()
    return is_undefined.where(math.nan, (is_empty | is_full).where(at_an_end, is_iterated.where(iterated, uniform)))


special("igamma")(lambda a, x: _incomplete_gamma(a, x, is_upper=False))
special("igammac")(lambda a, x: _incomplete_gamma(a, x, is_upper=True))


@special("special_erfcx")
def scaled_erfc(x: Tensor) -> Tensor:
    """Beyond 12, ten terms of the asymptotic series reach float64's precision."""
    double_factorials = [math.prod(range(1, 2 * k, 2)) for k in range(10)]
    far = polynomial(-0.5 / (x * x), double_factorials) / math.sqrt(math.pi) / x
    return (x < 12).where((x * x).exp() * x.erfc(), far)


@special("special_ndtri")
def normal_quantile(p: Tensor) -> Tensor:
    """`erfinv(2 p - 1)` would round a small p away. There Newton's method solves log erfc(x) = log(2 p) instead."""
    tail = 2 * p.minimum(1 - p)
    depth = -tail.log()
    x = (depth - (math.pi * depth).log() / 2).sqrt()
    for _ in range(3):
        scaled = scaled_erfc(x)
        x = x + (scaled.log() - x * x + depth) * scaled * (math.sqrt(math.pi) / 2)
    return math.sqrt(2) * ((tail > 0) & (tail < 0.01)).where(x.copysign(p - 0.5), (2 * p - 1).erfinv())
