"""Linear quantisation. A code stands for `(code - zero) * scale`."""

from treadle import DType, Tensor, dtypes
from treadle.onnx.element_types import ElementType, FourBitType
from treadle.onnx.operators.axes import along, take
from treadle.onnx.registry import extension, operator
from treadle.onnx.values import OnnxValue, ZeroPoint


def spread(parameter: Tensor, x: Tensor, axis: int, block_size: int = 0) -> Tensor:
    """A scale or a zero point, for the whole of `x`, for each place along `axis` or for each block."""
    if block_size:
        return take(parameter.repeat_interleave(block_size, axis), axis, slice(x.shape[axis]))
    if parameter.numel() == 1:
        return parameter.reshape(())
    return along(parameter, axis, x.ndim) if parameter.ndim == 1 else parameter


def centred(x: Tensor, zero: Tensor | None, axis: int, block_size: int = 0) -> Tensor:
    return x.int() if zero is None else x.int() - spread(zero, x, axis, block_size).int()


def rounded(steps: Tensor, zero: Tensor | None, kind: ElementType) -> Tensor:
    """The nearest codes. A cast from floats saturates."""
    codes = steps.round().float() if zero is None else steps.round().float() + zero
    return codes.clamp(kind.min, kind.max).int() if isinstance(kind, FourBitType) else codes.cast(kind)


@operator("QuantizeLinear")
@extension("QuantizeLinear")
def quantise(
    x: Tensor, scale: Tensor, zero: OnnxValue | None = None, *, axis: int = 1, block_size: int = 0,
    output_dtype: ElementType | None = None, precision: DType | None = None, saturate: int = 1,
) -> Tensor:  # fmt: skip
    dtype = precision or scale.dtype
    steps = (x.cast(dtype) / spread(scale, x, axis, block_size).cast(dtype)).cast(dtype)
    if zero is None:
        return rounded(steps, None, output_dtype or dtypes.uint8)
    offset = zero.as_zero_point
    return rounded(steps, None if offset is None else spread(offset, x, axis, block_size), zero.element_type)


@operator("DequantizeLinear")
@extension("DequantizeLinear")
def dequantise(
    x: Tensor, scale: Tensor, zero: ZeroPoint = None, *, axis: int = 1, block_size: int = 0,
    output_dtype: DType | None = None,
) -> Tensor:  # fmt: skip
    steps = centred(x, zero, axis, block_size).float()
    return (steps * spread(scale, x, axis, block_size)).cast(output_dtype or scale.dtype)


@operator("DynamicQuantizeLinear")
def quantise_to_fit(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The specification's own body divides by zero for a tensor of zeros."""
    low, high = x.min().minimum(0), x.max().maximum(0)
    scale = (high == low).where(1, (high - low) / 255)
    zero = rounded(-low / scale, None, dtypes.uint8)
    return rounded(x / scale, zero, dtypes.uint8), scale, zero
