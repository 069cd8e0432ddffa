"""Internal: the eigenvalues and eigenvectors of diag(poles) + zᵀ z, for many such blocks along one diagonal.

The eigenvalues are the roots of the secular equation 1 + sum(z² / (poles - x)) = 0, and one lies after each pole. Gu
and Eisenstat showed that the vectors are orthogonal to working precision if each root is found as a distance from its
nearer pole, and z is then computed again from the roots.

That needs distinct poles and no zero in z. LAPACK deflates the others, which makes shapes depend on data. Here they are
moved apart instead, by far less than a rounding: each pole is kept as a value and a tiny offset, which are never added
before poles are subtracted.

All is in float64. In a matrix, each row belongs to a root and each column to a pole.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

from treadle.linalg.steps import Tensors, places
from treadle.tensor.tensor import Tensor
from treadle.tracing.loops import while_loop

NUDGE = 2.0**-80
"""The least size of an element of z, and the step between offsets, for a matrix that is scaled to about 1."""
BEYOND = 1024.0
"""The last root of a block lies within sum(z²) of its pole, which is less than half of this."""
MOST_ITERATIONS = 200
"""Roots take about six. Bisection alone would take a third of these."""


class Poles(NamedTuple):
    values: Tensor
    offsets: Tensor
    are_squared: bool
    """The poles are the squares of these numbers, as for singular values."""

    def changed(self, change: Callable[[Tensor], Tensor]) -> Poles:
        return Poles(change(self.values), change(self.offsets), self.are_squared)

    def minus(self, other: Poles) -> Tensor:
        """The difference, with a small relative error however close the poles are."""
        gap = (self.values - other.values) + (self.offsets - other.offsets)
        return gap * ((self.values + self.offsets) + (other.values + other.offsets)) if self.are_squared else gap


class Roots(NamedTuple):
    origins: Poles
    """The nearer pole of each root."""
    shifts: Tensor
    """Each root minus that pole."""
    vectors: Tensor
    """z * shift / (pole - root), which is not normalised."""


def _sums(scaled: Tensor, weights: Tensor, t: Tensor) -> Tensors:
    """The sums of the terms, of their magnitudes, and of their slopes on each side. One kernel stores all four."""
    reciprocals = 1 / (scaled - t)
    terms, is_near = weights * reciprocals, reciprocals < 0
    slopes = terms * reciprocals
    value, size, near, far = (
        each.sum(-1, keepdim=True) for each in (terms, terms.abs(), is_near.where(slopes, 0), is_near.where(0, slopes))
    )
    place = Tensor.arange(4, device=t._device)
    together = (place < 2).where((place == 0).where(value, size), (place == 2).where(near, far))
    return tuple(together.contiguous().split(1, -1))


def _fractions(scaled: Tensor, weights: Tensor, constant: Tensor, tolerance: float) -> Tensor:
    """In each row, the t up to 1/2 at which constant + sum(weights / (scaled - t)) = 0. Poles lie at 0 and from 1 on.

    A step matches the value and the slopes of both sides with c - near / t + far / (1 - t), and solves that: Li's
    "middle way". One that leaves the bracket is replaced by bisecting the bracket's logarithm.
    """

    def step(carry: Tensors) -> Tensors:
        t, low, high, was_open = carry
        value, size, near, far = _sums(scaled, weights, t)
        # Relative to the size of the terms, the value is a backward error, and no square below can overflow.
        unit = 1 / (size + constant.abs())
        value, near, far = (value + constant) * unit, near * t * unit, far * (1 - t) * unit
        level, near, far = value + near - far, near * t, far * (1 - t)
        total, root = level + near + far, ((level - near + far).square() + 4 * near * far).sqrt()
        guess = (total > 0).where(2 * near / (total + root), (total - root) / (2 * level))
        low, high = (value < 0).where(t, low), (value < 0).where(high, t)
        # No pole is nearer than t, so a step leaves a value of a few times the square of its relative length.
        is_final = was_open & ((guess - t).abs() <= math.sqrt(tolerance / 32) * t)
        is_open = was_open & ~is_final & (value.abs() > tolerance)
        guess = (is_final | ((guess >= low) & (guess <= high))).where(guess, (low * high).sqrt())
        return (is_open | is_final).where(guess, t), low, high, is_open

    half = constant.full_like(0.5)
    start = half, half * (NUDGE / BEYOND) ** 2, half, half > 0

    def is_any_open(carry: Tensors) -> Tensor:
        *_, is_open = carry
        return is_open.any()

    found: Tensor = while_loop(is_any_open, step, start, MOST_ITERATIONS)[0]
    return found


def roots(poles: Poles, z: Tensor, is_in_block: Tensor, is_last: Tensor, tolerance: float) -> Roots:
    """`poles` and `z` are rows, and the poles of each block ascend. The column `is_last` marks each block's end."""
    weights = z.abs().maximum(NUDGE).square().contiguous()
    lower = poles.changed(lambda each: each.mT)
    upper = lower.changed(lambda each: each[..., 1:, :].pad((0, 0, 0, 1)).contiguous())
    widths = is_last.where(BEYOND, upper.minus(lower)).contiguous()
    halfway = 1 + is_in_block.where(weights / (poles.minus(lower) - widths / 2), 0).sum(-1, keepdim=True)
    is_low = (is_last | (halfway >= 0)).contiguous()
    values, offsets = is_low.where(lower.values, upper.values), is_low.where(lower.offsets, upper.offsets)
    origins = Poles(values.contiguous(), offsets.contiguous(), poles.are_squared)
    # In these units the nearer pole is at 0, and the other one at 1.
    units = is_low.where(widths, -widths).contiguous()
    scaled = is_in_block.where(poles.minus(origins) * (1 / units).contiguous(), math.inf).contiguous()
    fractions = _fractions(scaled, weights, units, tolerance)

    # Löwner's formula gives the z for which these roots are exact. Each factor but the last is at most 1.
    gaps = (places(scaled, -1) > places(scaled, -2)).where(poles.minus(lower), poles.minus(upper))
    factors = is_in_block.where((scaled - fractions) * units / is_last.where(1, gaps), 1)
    exact = factors.prod(-2, keepdim=True).abs().sqrt().copysign(z).contiguous()
    return Roots(origins, fractions * units, exact * fractions / (scaled - fractions))
