"""Internal: the complex transform of any length, by the method that suits its factors."""

import functools

import numpy as np

from treadle import Tensor, custom_vjp
from treadle.fft.passes import by_passes
from treadle.fft.tables import Array, planar_table, roots

LARGEST_RADIX = 128
"""A product with a larger matrix takes longer than the two longer transforms of Bluestein's method."""
DIRECT_LENGTH = 32
"""Up to here one product is as quick as several passes."""


def radices_of(length: int) -> list[int] | None:
    """The radix of each pass, or None if a prime factor is too large for one.

    Two passes of radix 4 take less time than one of 8, which spills registers. The greatest goes first, so that the
    spectra soon fill a vector.
    """
    if length <= DIRECT_LENGTH:
        return [length]
    radices = []
    for radix in (4, *range(2, LARGEST_RADIX + 1)):
        while length % radix == 0:
            radices.append(radix)
            length //= radix
    partners = [each for each in (4, 3) if each in radices]
    if 2 in radices and partners:  # A leftover 2 joins another pass, which is cheaper than one of its own.
        radices.remove(2)
        radices[radices.index(partners[0])] *= 2
    return sorted(radices, reverse=True) if length == 1 else None


def _convenient_length(least: int) -> int:
    """The shortest length from `least` on that is a power of two times a small odd number."""
    lengths = []
    for length in (1, 3, 5, 7):
        while length < least:
            length *= 2
        lengths.append(length)
    return min(lengths)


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


@functools.partial(custom_vjp, nondiff_argnums=(1, 2))
def _transform(z: Tensor, sign: int, scale: float) -> Tensor:
    if radices := radices_of(int(z.shape[1])):
        return by_passes(z, radices, sign, scale)
    return _by_convolution(z, sign, scale)


# The adjoint is the transform of the other sign. Differentiating the passes would give several kernels for each.
_transform.defvjp(
    lambda z, sign, scale: (_transform(z, sign, scale), None),
    lambda sign, scale, _, gradient: (_transform(gradient, -sign, scale),),
)


def complex_transform(z: Tensor, sign: int, scale: float) -> Tensor:
    """`scale` times the sum of `z[:, j] * exp(sign * 2j * pi * j * k / length)`, for each k. `z` has three axes."""
    result: Tensor = _transform(z, sign, scale)
    return result
