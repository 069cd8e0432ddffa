"""Internal: transforms between a real signal and half of its spectrum, along the middle of three axes.

A signal of even length is taken as half as many complex numbers, `x[2j] + 1j * x[2j + 1]`. Element k of either spectrum
then follows from the elements k and -k of the other.
"""

import numpy as np

from treadle import Tensor
from treadle.fft.lengths import DIRECT_LENGTH, complex_transform
from treadle.fft.tables import planar_table, roots, table


def _untangled(own: Tensor, mirrored: Tensor, length: int, sign: int) -> Tensor:
    """Twice either spectrum from the other. Their sum and difference part the even samples from the odd ones."""
    turns = planar_table(sign * 1j * roots(sign * np.arange(int(own.shape[1]))[:, None], length), own)
    return (own + mirrored.conj()) + (own - mirrored.conj()) * turns


def from_real(x: Tensor, scale: float) -> Tensor:
    before, length, after = x.shape[0], int(x.shape[1]), x.shape[2]
    half = length // 2
    if length <= 2 * DIRECT_LENGTH:
        matrix = scale * roots(-np.outer(np.arange(length), np.arange(half + 1)), length)
        columns = table(np.stack([matrix.real, matrix.imag], -1).reshape(length, -1, 1), x)
        return (x.unsqueeze(2) * columns).sum(1).reshape(before, half + 1, 2, after).transpose(2, 3).view_as_complex()
    if length % 2:
        return complex_transform(x.complex(0), -1, scale)[:, : half + 1]
    z = complex_transform(x.reshape(before, half, 2, after).transpose(2, 3).view_as_complex(), -1, scale / 2)
    # Element `half` of z would be element 0 again. Padding is quicker to read than that, and leaves the two ends with
    # half of their real part and an imaginary one that should have cancelled.
    padded, is_end = z.pad((0, 0, 0, 1)), np.arange(half + 1)[:, None] % half == 0
    spectrum = _untangled(padded, padded.flip(1), length, -1)
    real_factors, imag_factors = table(np.where(is_end, 2.0, 1.0), x), table(np.where(is_end, 0.0, 1.0), x)
    return (spectrum.real * real_factors).complex(spectrum.imag * imag_factors)


def to_real(z: Tensor, length: int, scale: float) -> Tensor:
    """The spectrum of a real signal is real at its first element, and at the middle one of an even length."""
    before, after, half = z.shape[0], z.shape[2], length // 2
    is_paired = 2 * np.arange(half + 1)[:, None] % length != 0
    if length <= 2 * DIRECT_LENGTH:
        uses = np.where(is_paired, 2, 1)  # An element stands for its mirror image too, if it has one.
        matrix = scale * uses * roots(np.outer(np.arange(half + 1), np.arange(length)), length)
        rows = table(np.stack([matrix.real, -matrix.imag], 1)[..., None], z)
        return (z.view_as_real().transpose(2, 3).unsqueeze(3) * rows).sum((1, 2))
    z = z.real.complex(Tensor(is_paired, z.device).where(z.imag, 0))
    if length % 2:
        return complex_transform(z.cat(z[:, 1:].flip(1).conj(), dim=1), 1, scale).real
    pairs = complex_transform(_untangled(z[:, :half], z[:, 1:].flip(1), length, 1), 1, scale)
    return pairs.view_as_real().transpose(2, 3).reshape(before, length, after)
