"""The frequencies of a spectrum's elements, and their order."""

from typing import Any

from treadle import ArgumentError, DTypeError, Tensor, dtypes
from treadle.fft.arguments import Integers, axes_of


def _require_length(name: str, n: int) -> None:
    if not n >= 0:
        raise ArgumentError(f"{name} needs a length of 0 or more, got {n}.")


def _frequencies(name: str, cycles: Tensor, n: int, d: float, dtype: Any, requires_grad: bool | None) -> Tensor:
    result = cycles.cast(dtypes.default_float if dtype is None else dtype)
    if not result.dtype.is_inexact:
        raise DTypeError(f"{name} needs a float or complex dtype, got {result.dtype}.")
    result = (cycles.cast(result.dtype.real.arithmetic) / (n * d)).cast(result.dtype)
    result.requires_grad = requires_grad
    return result


def fftfreq(
    n: int, d: float = 1.0, *, dtype: Any = None, device: Any = None, requires_grad: bool | None = None
) -> Tensor:
    """The frequency of each element of the `fft` of `n` samples that lie `d` apart: 0, the positive, the negative."""
    _require_length("fftfreq", n)
    cycles = Tensor.arange(n, device=device)
    return _frequencies("fftfreq", (cycles < (n + 1) // 2).where(cycles, cycles - n), n, d, dtype, requires_grad)


def rfftfreq(
    n: int, d: float = 1.0, *, dtype: Any = None, device: Any = None, requires_grad: bool | None = None
) -> Tensor:
    """The frequency of each element of the `rfft` of `n` samples that lie `d` apart."""
    _require_length("rfftfreq", n)
    return _frequencies("rfftfreq", Tensor.arange(n // 2 + 1, device=device), n, d, dtype, requires_grad)


def fftshift(input: Tensor, dim: Integers = None) -> Tensor:
    """A spectrum in the order of its frequencies, with 0 in the middle, along `dim` or all axes."""
    axes = axes_of("fftshift", input, dim)
    return input.roll([input.shape[axis] // 2 for axis in axes], axes)


def ifftshift(input: Tensor, dim: Integers = None) -> Tensor:
    """The inverse of `fftshift`."""
    axes = axes_of("ifftshift", input, dim)
    return input.roll([-(input.shape[axis] // 2) for axis in axes], axes)
