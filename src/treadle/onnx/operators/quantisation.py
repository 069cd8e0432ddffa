"""Linear quantisation, and products of quantised tensors."""

from treadle import DType, Tensor, dtypes
from treadle.onnx.operators.axes import along, take
from treadle.onnx.operators.convolution import AutoPad, convolve
from treadle.onnx.registry import operator
from treadle.onnx.values import Ints


def _spread(parameter: Tensor, x: Tensor, axis: int, block_size: int = 0) -> Tensor:
    """A scale or a zero point, for the whole of `x`, for each place along `axis` or for each block."""
    if block_size:
        return take(parameter.repeat_interleave(block_size, axis), axis, slice(x.shape[axis]))
    if parameter.numel() == 1:
        return parameter.reshape(())
    return along(parameter, axis, x.ndim) if parameter.ndim == 1 else parameter


def _centred(x: Tensor, zero: Tensor | None, axis: int, block_size: int = 0) -> Tensor:
    return x.int() if zero is None else x.int() - _spread(zero, x, axis, block_size).int()


def _rounded(x: Tensor, zero: Tensor | int, dtype: DType) -> Tensor:
    """A cast from floats saturates."""
    return (x.round().float() + zero).cast(dtype)


@operator("QuantizeLinear")
def quantise(
    x: Tensor, scale: Tensor, zero: Tensor | None = None, *, axis: int = 1, block_size: int = 0,
    output_dtype: DType | None = None, precision: DType | None = None, saturate: int = 1,
) -> Tensor:  # fmt: skip
    dtype = precision or scale.dtype
    steps = (x.cast(dtype) / _spread(scale, x, axis, block_size).cast(dtype)).cast(dtype)
    if zero is None:
        return _rounded(steps, 0, output_dtype or dtypes.uint8)
    return _rounded(steps, _spread(zero, x, axis, block_size), zero.dtype)


@operator("DequantizeLinear")
def dequantise(
    x: Tensor, scale: Tensor, zero: Tensor | None = None, *, axis: int = 1, block_size: int = 0,
    output_dtype: DType | None = None,
) -> Tensor:  # fmt: skip
    steps = _centred(x, zero, axis, block_size).float()
    return (steps * _spread(scale, x, axis, block_size)).cast(output_dtype or scale.dtype)


@operator("DynamicQuantizeLinear")
def quantise_to_fit(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The specification's own body divides by zero for a tensor of zeros."""
    low, high = x.min().minimum(0), x.max().maximum(0)
    scale = (high == low).where(1, (high - low) / 255)
    zero = _rounded(-low / scale, 0, dtypes.uint8)
    return _rounded(x / scale, zero, dtypes.uint8), scale, zero


@operator("MatMulInteger")
def integer_matmul(a: Tensor, b: Tensor, a_zero: Tensor | None = None, b_zero: Tensor | None = None) -> Tensor:
    return _centred(a, a_zero, -2) @ _centred(b, b_zero, -1)


@operator("QLinearMatMul")
def quantised_matmul(
    a: Tensor, a_scale: Tensor, a_zero: Tensor, b: Tensor, b_scale: Tensor, b_zero: Tensor, scale: Tensor, zero: Tensor
) -> Tensor:
    sums = integer_matmul(a, b, a_zero, b_zero)
    factor = _spread(a_scale, a, -2).float() * _spread(b_scale, b, -1).float() / _spread(scale, sums, -2).float()
    return _rounded(sums * factor, _spread(zero, sums, -2), zero.dtype)


@operator("ConvInteger")
def integer_convolve(
    x: Tensor, weight: Tensor, x_zero: Tensor | None = None, weight_zero: Tensor | None = None, *,
    auto_pad: AutoPad = "NOTSET", dilations: Ints | None = None, group: int = 1, kernel_shape: Ints | None = None,
    pads: Ints | None = None, strides: Ints | None = None,
) -> Tensor:  # fmt: skip
    x, weight = _centred(x, x_zero, 1), _centred(weight, weight_zero, 0)
    return convolve(x, weight, auto_pad=auto_pad, dilations=dilations, group=group, pads=pads, strides=strides)


@operator("QLinearConv")
def quantised_convolve(
    x: Tensor, x_scale: Tensor, x_zero: Tensor, weight: Tensor, weight_scale: Tensor, weight_zero: Tensor,
    scale: Tensor, zero: Tensor, bias: Tensor | None = None, *, auto_pad: AutoPad = "NOTSET",
    dilations: Ints | None = None, group: int = 1, kernel_shape: Ints | None = None, pads: Ints | None = None,
    strides: Ints | None = None,
) -> Tensor:  # fmt: skip
    x, weight = _centred(x, x_zero, 1), _centred(weight, weight_zero, 0)
    sums = convolve(x, weight, bias, auto_pad=auto_pad, dilations=dilations, group=group, pads=pads, strides=strides)
    return _rounded(sums * _spread(x_scale * weight_scale / scale, sums, 1), zero, zero.dtype)
