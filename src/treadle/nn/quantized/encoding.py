"""From floats to the fields of blocks. An encoder takes (weights in a block, blocks), and gives fields by name.

The blocks lie along the last axis, so that NumPy's loops are long. It is NumPy and not tensor code because the
compiler may fuse a multiplication with an addition, which would round some weights to the other code than llama.cpp.
"""

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

OVERHANGS = (-0.1, 0.35)
"""By how many steps a group's extreme weight may lie beyond q4_k's last code. Clipping it serves the rest better."""


def _ratio(numerator: Array | float, denominator: Array) -> Array:
    """Zero where the quotient is not finite, as for a block of zeros."""
    quotient = numerator / denominator
    return np.where(np.isfinite(quotient), quotient, 0)


def _dot(first: Array, second: Array) -> Array:
    sums: Array = np.einsum("i...,i...", first, second)
    return sums


def _nibbles(low: Array, high: Array) -> Array:
    return low.astype(np.uint8) | high.astype(np.uint8) << 4


def q8_0(weights: Array) -> dict[str, Array]:
    scale = np.abs(weights).max(0) / 127
    steps = weights * _ratio(1, scale)
    whole = np.trunc(steps)
    return {"scale": scale, "codes": whole + np.trunc(2 * (steps - whole))}  # Halves round away from zero.


def q4_0(weights: Array) -> dict[str, Array]:
    """The weight that is furthest from zero gets the code for -8, which has no positive counterpart."""
    scale = np.take_along_axis(weights, np.abs(weights).argmax(0, keepdims=True), 0)[0] / -8
    codes = np.minimum(weights * _ratio(1, scale) + 8.5, 15)
    return {"scale": scale, "codes": _nibbles(codes[:16], codes[16:])}


def _nearest_codes(groups: Array, scales: Array, minimums: Array) -> Array:
    codes: Array = np.rint((groups + minimums) * _ratio(1, scales))
    return np.clip(codes, 0, 15, out=codes)


def _fitted_lines(groups: Array) -> tuple[Array, Array]:
    """For each group, `scale` and `minimum` such that `scale * code - minimum` is near its weights.

    Each overhang at either end gives a choice of codes, to which a line is fitted by least squares. The best line wins.
    """
    count, mean = len(groups), groups.mean(0)
    centred, depth = groups - mean, np.maximum(-groups.min(0), 0)  # A minimum is stored without a sign.
    extent = groups.max(0) + depth
    best_scales, best_minimums, best_explained = extent / 15, depth, np.zeros_like(mean)
    for below, above in itertools.product(OVERHANGS, repeat=2):
        step = extent / (below + 15 + above)
        codes = _nearest_codes(groups, step, depth - below * step)
        mean_code = codes.mean(0)
        covariance = _dot(codes, centred)
        scales = _ratio(covariance, _dot(codes, codes) - count * mean_code**2)
        minimums, explained = scales * mean_code - mean, scales * covariance
        is_better = (explained > best_explained) & (minimums >= 0)
        best_scales = np.where(is_better, scales, best_scales)
        best_minimums = np.where(is_better, minimums, best_minimums)
        best_explained = np.where(is_better, explained, best_explained)
    return best_scales, best_minimums


def _six_bits(values: Array) -> tuple[Array, Array]:
    """A float16 factor for each block, and the two multiples of it, up to 63, that lie around each group's value."""
    factor = (values.max(0) / 63).astype(np.float16)
    # A tiny factor has few bits, and rounding it down would put the largest value out of reach.
    factor = np.where(63.5 * factor.astype(np.float32) < values.max(0), np.nextafter(factor, np.inf), factor)
    below = np.floor(_ratio(values, factor)).clip(0, 62).astype(np.uint8)
    return factor.astype(np.float32), np.stack([below, below + 1])


def _squared_errors(groups: Array, scales: Array, minimums: Array) -> Array:
    errors = _nearest_codes(groups, scales, minimums) * scales - minimums - groups
    return _dot(errors, errors)


def q4_k(weights: Array) -> dict[str, Array]:
    groups = weights.reshape(8, 32, -1).swapaxes(0, 1)
    (scale, near_scales), (minimum, near_minimums) = map(_six_bits, _fitted_lines(groups))
    pairs = list(itertools.product(near_scales, near_minimums))
    errors = [_squared_errors(groups, scale * scales, minimum * minimums) for scales, minimums in pairs]
    scales, minimums = np.choose(np.argmin(errors, 0), pairs)
    codes = _nearest_codes(groups, scale * scales, minimum * minimums).swapaxes(0, 1)
    group_scales = [
        scales[:4] | scales[4:] >> 4 << 6,
        minimums[:4] | minimums[4:] >> 4 << 6,
        _nibbles(scales[4:] & 15, minimums[4:] & 15),
    ]
    return {
        "scale": scale,
        "minimum": minimum,
        "group_scales": np.concatenate(group_scales),
        "codes": _nibbles(codes[0::2], codes[1::2]),
    }


ENCODERS: dict[str, Callable[[Array], dict[str, Array]]] = {"q8_0": q8_0, "q4_0": q4_0, "q4_k": q4_k}
