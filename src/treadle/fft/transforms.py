"""The public transforms. Each is a transform of one kind along its last axis, and complex ones along the others."""

import math
from collections.abc import Callable

from treadle import ArgumentError, DTypeError, Tensor, dtypes
from treadle.fft.arguments import Integers, lengths_of
from treadle.fft.lengths import complex_transform
from treadle.fft.real import from_real, to_real

_POWERS = {None: (0, 1), "backward": (0, 1), "ortho": (0.5, 0.5), "forward": (1, 0)}
"""For each `norm`, the power of the length that the forward and the inverse transform are divided by."""


def _scale(name: str, lengths: dict[int, int], norm: str | None, is_inverse: bool) -> float:
    if not isinstance(norm, str | None) or norm not in _POWERS:
        raise ArgumentError(f"{name} needs a norm of 'backward', 'ortho' or 'forward', got {norm!r}.")
    forward, inverse = _POWERS[norm]
    return float(math.prod(lengths.values()) ** -(inverse if is_inverse else forward))


def _fitted(x: Tensor, lengths: dict[int, int]) -> Tensor:
    """`x` as floats or complex numbers of 32 bits or more, cut or padded to `lengths`."""
    x = x.cast(x.dtype.arithmetic if x.dtype.is_inexact else dtypes.default_float)
    return x.pad([(0, lengths[axis] - int(size)) if axis in lengths else None for axis, size in enumerate(x.shape)])


def _complex(x: Tensor) -> Tensor:
    return x if x.is_complex() else x.complex(0)


def _along(x: Tensor, axis: int, transform: Callable[..., Tensor], *arguments: float) -> Tensor:
    """A transform takes the axes (before, along, after), so that no element is moved to bring its axis last."""
    before, after = x.shape[:axis], x.shape[axis + 1 :]
    result = transform(x.reshape(math.prod(before), int(x.shape[axis]), math.prod(after)), *arguments)
    return result.reshape(*before, result.shape[1], *after)


def _complex_to_complex(name: str, x: Tensor, s: Integers, dim: Integers, norm: str | None, is_inverse: bool) -> Tensor:
    lengths = lengths_of(name, x, s, dim)
    x, scale = _complex(_fitted(x, lengths)), _scale(name, lengths, norm, is_inverse)
    for axis in lengths:
        x = _along(x, axis, complex_transform, 1 if is_inverse else -1, scale)
        scale = 1  # The first axis has applied it.
    return x.clone()


def _real_to_complex(name: str, x: Tensor, s: Integers, dim: Integers, norm: str | None, is_inverse: bool) -> Tensor:
    if not (lengths := lengths_of(name, x, s, dim)):
        raise ArgumentError(f"{name} needs an axis to transform, got none of shape {x.shape}.")
    if x.is_complex():
        raise DTypeError(f"{name} needs a real tensor, got {x.dtype}. Use fft for complex ones.")
    *others, last = lengths
    x = _along(_fitted(x, lengths), last, from_real, _scale(name, lengths, norm, is_inverse))
    for axis in others:
        x = _along(x, axis, complex_transform, -1, 1)
    return x.conj() if is_inverse else x.clone()


def _complex_to_real(name: str, x: Tensor, s: Integers, dim: Integers, norm: str | None, is_inverse: bool) -> Tensor:
    if not (lengths := lengths_of(name, x, s, dim, is_half=True)):
        raise ArgumentError(f"{name} needs an axis to transform, got none of shape {x.shape}.")
    *others, last = lengths
    x = _complex(_fitted(x if is_inverse else x.conj(), lengths | {last: lengths[last] // 2 + 1}))
    for axis in others:
        x = _along(x, axis, complex_transform, 1, 1)
    return _along(x, last, to_real, lengths[last], _scale(name, lengths, norm, is_inverse)).clone()


def fft(input: Tensor, n: int | None = None, dim: int = -1, norm: str | None = None) -> Tensor:
    """The spectrum of a signal: `sum(x[j] * exp(-2j * pi * j * k / n))` for each `k`."""
    return _complex_to_complex("fft", input, n, [dim], norm, is_inverse=False)


def ifft(input: Tensor, n: int | None = None, dim: int = -1, norm: str | None = None) -> Tensor:
    """The inverse of `fft`."""
    return _complex_to_complex("ifft", input, n, [dim], norm, is_inverse=True)


def rfft(input: Tensor, n: int | None = None, dim: int = -1, norm: str | None = None) -> Tensor:
    """The first `n // 2 + 1` elements of a real signal's `fft`. The others are their conjugates."""
    return _real_to_complex("rfft", input, n, [dim], norm, is_inverse=False)


def irfft(input: Tensor, n: int | None = None, dim: int = -1, norm: str | None = None) -> Tensor:
    """The inverse of `rfft`. An odd length must be given as `n`."""
    return _complex_to_real("irfft", input, n, [dim], norm, is_inverse=True)


def hfft(input: Tensor, n: int | None = None, dim: int = -1, norm: str | None = None) -> Tensor:
    """The real `fft` of a signal whose second half mirrors the conjugates of its first, from that first half."""
    return _complex_to_real("hfft", input, n, [dim], norm, is_inverse=False)


def ihfft(input: Tensor, n: int | None = None, dim: int = -1, norm: str | None = None) -> Tensor:
    """The inverse of `hfft`."""
    return _real_to_complex("ihfft", input, n, [dim], norm, is_inverse=True)


def fft2(input: Tensor, s: Integers = None, dim: Integers = (-2, -1), norm: str | None = None) -> Tensor:
    """`fft` along two axes."""
    return _complex_to_complex("fft2", input, s, dim, norm, is_inverse=False)


def ifft2(input: Tensor, s: Integers = None, dim: Integers = (-2, -1), norm: str | None = None) -> Tensor:
    """The inverse of `fft2`."""
    return _complex_to_complex("ifft2", input, s, dim, norm, is_inverse=True)


def rfft2(input: Tensor, s: Integers = None, dim: Integers = (-2, -1), norm: str | None = None) -> Tensor:
    """The `fft2` of a real signal, with the last of its axes halved as by `rfft`."""
    return _real_to_complex("rfft2", input, s, dim, norm, is_inverse=False)


def irfft2(input: Tensor, s: Integers = None, dim: Integers = (-2, -1), norm: str | None = None) -> Tensor:
    """The inverse of `rfft2`."""
    return _complex_to_real("irfft2", input, s, dim, norm, is_inverse=True)


def fftn(input: Tensor, s: Integers = None, dim: Integers = None, norm: str | None = None) -> Tensor:
    """`fft` along the axes `dim`, or the last `len(s)`, or all."""
    return _complex_to_complex("fftn", input, s, dim, norm, is_inverse=False)


def ifftn(input: Tensor, s: Integers = None, dim: Integers = None, norm: str | None = None) -> Tensor:
    """The inverse of `fftn`."""
    return _complex_to_complex("ifftn", input, s, dim, norm, is_inverse=True)


def rfftn(input: Tensor, s: Integers = None, dim: Integers = None, norm: str | None = None) -> Tensor:
    """The `fftn` of a real signal, with the last of its axes halved as by `rfft`."""
    return _real_to_complex("rfftn", input, s, dim, norm, is_inverse=False)


def irfftn(input: Tensor, s: Integers = None, dim: Integers = None, norm: str | None = None) -> Tensor:
    """The inverse of `rfftn`."""
    return _complex_to_real("irfftn", input, s, dim, norm, is_inverse=True)
