"""Internal: the complex transform of any length, by the method that suits its factors."""

import functools
import itertools
import math
import operator

import numpy as np

from treadle import Tensor
from treadle.fft.passes import LARGEST_BUTTERFLY, by_passes
from treadle.fft.tables import Array, planar_table, roots

LARGEST_RADIX = 128
"""A product with a larger matrix takes longer than the two longer transforms of Bluestein's method."""
DIRECT_LENGTH = 32
"""Up to here one product is as quick as several passes."""
LANES = 8
"""Of float32 in the narrowest vectors that passes are chosen for."""


def _later_radices(length: int) -> list[int]:
    """The largest butterflies, then the primes that need products, and then whatever remains."""
    radices = []
    for radix in (*range(LARGEST_BUTTERFLY, 1, -1), *range(LARGEST_BUTTERFLY + 1, LARGEST_RADIX + 1)):
        while length % radix == 0:
            radices.append(radix)
            length //= radix
    return [*radices, length] if length > 1 else radices


def _cost(radices: list[int]) -> float:
    """In butterfly passes. A product grows with its radix, and a pass slows with the lanes that it leaves empty."""
    cost = sum(radix / LANES for radix in radices[1:] if radix > LARGEST_BUTTERFLY) + radices[0] / LANES
    for length in itertools.accumulate(radices[:-1], operator.mul):
        cost += math.ceil(length / LANES) * LANES / length
    return cost


@functools.lru_cache(256)
def radices_of(length: int) -> list[int] | None:
    """Those of the passes, or None if a prime factor is too large for one."""
    if length <= DIRECT_LENGTH:
        return [length]
    firsts = [first for first in range(2, LARGEST_RADIX + 1) if length % first == 0]
    choices = [[first, *_later_radices(length // first)] for first in firsts]
    return min((each for each in choices if max(each) <= LARGEST_RADIX), key=_cost, default=None)


def _convenient_length(least: int) -> int:
    """The shortest one from `least` on that is a power of two times a small odd number."""
    return min(odd << (-(-least // odd) - 1).bit_length() for odd in (1, 3, 5, 7))


@functools.lru_cache(16)
def _chirp(length: int, sign: int) -> tuple[Array, Array]:
    """`exp(sign * 1j * pi * j**2 / length)`, and the spectrum of the filter that its conjugates make."""
    chirp, padded = roots(sign * np.arange(length) ** 2, 2 * length), _convenient_length(2 * length - 1)
    taps = np.concatenate([chirp, np.zeros(padded - 2 * length + 1), chirp[:0:-1]]).conj()
    return chirp, complex_transform(Tensor(taps.reshape(1, -1, 1), "CPU"), -1, 1 / padded).numpy()


def _by_convolution(z: Tensor, sign: int, scale: float) -> Tensor:
    """Bluestein's method. As 2jk = j**2 + k**2 - (k - j)**2, a transform is a convolution, which may be padded."""
    length = int(z.shape[1])
    chirp, response = _chirp(length, sign)
    turns = planar_table(chirp[:, None], z)
    spectrum = complex_transform((z * turns).pad((0, 0, 0, response.size - length)), -1, scale)
    return complex_transform(spectrum * planar_table(response, z), 1, 1)[:, :length] * turns


def complex_transform(z: Tensor, sign: int, scale: float) -> Tensor:
    """`scale` times the sum of `z[:, j] * exp(sign * 2j * pi * j * k / length)`, for each k. `z` has three axes."""
    if radices := radices_of(int(z.shape[1])):
        return by_passes(z, radices, sign, scale)
    return _by_convolution(z, sign, scale)
