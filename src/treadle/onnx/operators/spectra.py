"""Fourier transforms. ONNX's signals have a last axis of one real part, or of a real and an imaginary one."""

from treadle import Tensor, fft
from treadle.onnx.operators.axes import positive, take
from treadle.onnx.registry import operator
from treadle.onnx.sizes import sizes_of


def _signal(x: Tensor) -> Tensor:
    """In float64, so that even a small element of the spectrum is right to its last place."""
    return x.double()[..., 0] if sizes_of(x)[-1] == 1 else x.double().view_as_complex()


def _spectrum(signal: Tensor, length: int, axis: int, is_inverse: bool, is_onesided: bool) -> Tensor:
    if is_onesided and not signal.is_complex():
        return fft.rfft(signal, length, axis).view_as_real()
    whole = (fft.ifft if is_inverse else fft.fft)(signal, length, axis).view_as_real()
    return take(whole, axis, slice(length // 2 + 1)) if is_onesided else whole


@operator("DFT")
def fourier(
    x: Tensor, length: int | None = None, axis: int | None = None, *, inverse: int = 0, onesided: int = 0, opset: int
) -> Tensor:
    if axis is None:
        axis = 1 if opset < 20 else -2
    axis = positive(axis, x.ndim)
    if inverse and onesided:
        return fft.irfft(_signal(x), length or None, axis).unsqueeze(-1).cast(x.dtype)
    return _spectrum(_signal(x), length or sizes_of(x)[axis], axis, bool(inverse), bool(onesided)).cast(x.dtype)


@operator("STFT")
def short_time_fourier(
    signal: Tensor, step: int, window: Tensor | None = None, length: int | None = None, *, onesided: int = 1
) -> Tensor:
    samples = signal.double() if signal.ndim == 2 else _signal(signal)  # PyTorch exports it without the last axis.
    length = length or (sizes_of(signal)[1] if window is None else sizes_of(window)[0])
    frames = samples.unfold(1, length, step)
    return _spectrum(frames if window is None else frames * window, length, 2, False, bool(onesided)).cast(signal.dtype)
