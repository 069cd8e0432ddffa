"""Discrete Fourier transforms, as in `torch.fft`. They take time n log n for any length n.

`n` and `s` cut the signal, or pad it with zeros, to these lengths. `norm` says which direction is divided by the
length: "backward", the default, or "forward"; with "ortho" both are divided by its root. Integers and 16-bit floats
are transformed as float32.
"""

from treadle.fft.frequencies import fftfreq, fftshift, ifftshift, rfftfreq
from treadle.fft.transforms import (
    fft,
    fft2,
    fftn,
    hfft,
    ifft,
    ifft2,
    ifftn,
    ihfft,
    irfft,
    irfft2,
    irfftn,
    rfft,
    rfft2,
    rfftn,
)

__all__ = [
    "fft", "fft2", "fftfreq", "fftn", "fftshift", "hfft", "ifft", "ifft2", "ifftn", "ifftshift", "ihfft", "irfft",
    "irfft2", "irfftn", "rfft", "rfft2", "rfftfreq", "rfftn",
]  # fmt: skip
