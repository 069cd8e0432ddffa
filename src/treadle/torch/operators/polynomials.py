"""Orthogonal polynomials, whose degrees are data. Each family is its first degree and a recurrence of three terms."""

from collections.abc import Callable, Sequence

from treadle import Tensor, while_loop
from treadle.torch.operators.operands import broadcast
from treadle.torch.operators.series import special

HIGHEST_DEGREE = 2**31 - 1
"""A higher degree gives NaN."""

Recurrence = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]
"""From x, k, and the polynomials of degrees k and k - 1, to that of degree k + 1."""


def _family(first: Callable[[Tensor], Tensor], following: Recurrence) -> Callable[[Tensor, Tensor], Tensor]:
    def evaluated(x: Tensor, degree: Tensor) -> Tensor:
        x, degree = broadcast(x, degree.trunc())

        def is_unfinished(state: Sequence[Tensor]) -> Tensor:
            k, last, _ = state
            return (k < degree) & (degree <= HIGHEST_DEGREE) & ~last.isnan()

        def step(state: Sequence[Tensor]) -> list[Tensor]:
            k, last, before = state
            return [k + 1, is_unfinished(state).where(following(x, k, last, before), last), last]

        start = [Tensor.ones((), dtype=x.dtype, device=x.device), first(x), x.ones_like()]
        _, result, _ = while_loop(lambda state: is_unfinished(state).any(), step, start, HIGHEST_DEGREE)
        return (degree >= 1).where((degree <= HIGHEST_DEGREE).where(result, float("nan")), degree == 0)

    return evaluated


def _register_chebyshev(kind: str, first: Callable[[Tensor], Tensor]) -> None:
    plain = _family(first, lambda x, k, last, before: 2 * x * last - before)
    special(f"special_chebyshev_polynomial_{kind}")(plain)
    special(f"special_shifted_chebyshev_polynomial_{kind}")(lambda x, degree: plain(2 * x - 1, degree))


_register_chebyshev("t", lambda x: x)
_register_chebyshev("u", lambda x: 2 * x)
_register_chebyshev("v", lambda x: 2 * x - 1)
_register_chebyshev("w", lambda x: 2 * x + 1)
special("special_hermite_polynomial_h")(
    _family(lambda x: 2 * x, lambda x, k, last, before: 2 * (x * last - k * before))
)
special("special_hermite_polynomial_he")(_family(lambda x: x, lambda x, k, last, before: x * last - k * before))
special("special_laguerre_polynomial_l")(
    _family(lambda x: 1 - x, lambda x, k, last, before: ((2 * k + 1 - x) * last - k * before) / (k + 1))
)
special("special_legendre_polynomial_p")(
    _family(lambda x: x, lambda x, k, last, before: ((2 * k + 1) * x * last - k * before) / (k + 1))
)
