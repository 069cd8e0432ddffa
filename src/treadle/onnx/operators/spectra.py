"""Fourier transforms, as matrix products. A complex tensor has a last axis of two."""

import math

import numpy as np

from treadle import Tensor
from treadle.onnx.errors import UnsupportedError
from treadle.onnx.operators.axes import moved, positive
from treadle.onnx.registry import operator
from treadle.onnx.sizes import sizes_of

DIRECT_LENGTH = 64
"""Longer transforms are split into factors."""
LARGEST_PRIME = 2048
"""A prime length cannot be split, and its matrix takes 32 bytes times its square."""


def _rotations(rows: int, columns: int, period: int) -> Tensor:
    """At [j, k], the real 2x2 matrix that multiplies by exp(-2 pi i j k / period)."""
    angles = 2 * np.pi / period * (np.outer(np.arange(rows), np.arange(columns)) % period)
    cos, sin = np.cos(angles), np.sin(angles)
    return Tensor(np.moveaxis(np.array([[cos, -sin], [sin, cos]]), (0, 1), (2, 3)))


def _transform(x: Tensor) -> Tensor:
    """The transform along the last axis of complex numbers, by Cooley and Tukey's splitting, in float64."""
    length = int(x.shape[-2])  # Its factors decide the products.
    inner = max(factor for factor in range(1, math.isqrt(length) + 1) if length % factor == 0)
    if length <= DIRECT_LENGTH or inner == 1:
        if length > LARGEST_PRIME:
            raise UnsupportedError(
                f"the length has the prime factor {length}, and at most {LARGEST_PRIME} is supported."
            )
        return Tensor.einsum("...jp,jkpq->...kq", x, _rotations(length, length, length))
    outer = length // inner
    columns = _transform(x.unflatten(-2, (outer, inner)).transpose(-2, -3))
    turned = Tensor.einsum("...jkp,jkpq->...kjq", columns, _rotations(inner, outer, length))
    return _transform(turned).transpose(-2, -3).flatten(-3, -2)


def _conjugate(x: Tensor) -> Tensor:
    return x * Tensor([1, -1], dtype=x.dtype)


def _complex(x: Tensor, length: int) -> Tensor:
    """`x` as complex numbers, cut or padded to `length`."""
    *_, size, parts = sizes_of(x)
    return x.double().pad((0, 2 - parts, 0, length - size))


@operator("DFT")
def fourier(
    x: Tensor, length: int | None = None, axis: int | None = None, *, inverse: int = 0, onesided: int = 0, opset: int
) -> Tensor:
    axis = positive((1 if opset < 20 else -2) if axis is None else axis, x.ndim)
    signal, size = moved(x, axis, -2), sizes_of(x)[axis]
    length = length or (2 * (size - 1) if inverse and onesided else size)
    if inverse and onesided:
        half = _complex(signal, length // 2 + 1)
        signal = half.cat(_conjugate(half[..., 1 : (length + 1) // 2, :].flip(-2)), dim=-2)
    signal = _complex(signal, length)
    y = _conjugate(_transform(_conjugate(signal))) / length if inverse else _transform(signal)
    if onesided:
        y = y[..., :1] if inverse else y[..., : length // 2 + 1, :]
    return moved(y, -2, axis).cast(x.dtype)


@operator("STFT")
def short_time_fourier(
    signal: Tensor, step: int, window: Tensor | None = None, length: int | None = None, *, onesided: int = 1
) -> Tensor:
    signal = signal.unsqueeze(-1) if signal.ndim == 2 else signal  # As PyTorch exports it.
    length = length or (sizes_of(signal)[1] if window is None else sizes_of(window)[0])
    frames = signal.unfold(1, length, step).transpose(2, 3)
    y = _transform(_complex(frames if window is None else frames * window.unsqueeze(1), length))
    return (y[..., : length // 2 + 1, :] if onesided else y).cast(signal.dtype)
