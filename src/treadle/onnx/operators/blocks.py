"""ONNX Runtime's weights in blocks of codes, each block with a scale. They are decoded where they are read."""

from typing import Literal, TypeAlias

from treadle import ShapeError, Tensor, dtypes
from treadle.onnx.operators.axes import positive, take
from treadle.onnx.operators.quantisation import dequantise
from treadle.onnx.registry import extension
from treadle.onnx.sizes import Size, sizes_of
from treadle.onnx.values import OnnxValue

Bits: TypeAlias = Literal[2, 4, 8]


def unpacked(packed: Tensor, bits: int, count: Size | None = None) -> Tensor:
    """The first `count` codes along the last axis of bytes, as int32. The first code of a byte is in its low bits."""
    codes = packed.int()
    if bits < 8:
        codes = ((codes.unsqueeze(-1) >> Tensor.arange(0, 8, bits)) & (2**bits - 1)).flatten(-2)
    return codes[..., :count]


@extension("MatMulNBits")
def block_matmul(
    a: Tensor, b: Tensor, scales: Tensor, zero_points: Tensor | None = None, g_idx: None = None,
    bias: Tensor | None = None, *, k: int, n: int, block_size: int, bits: Bits = 4, accuracy_level: int = 0,
    weight_prepacked: Literal[0] = 0,
) -> Tensor:  # fmt: skip
    """`accuracy_level` is the least precision that `a` may be rounded to, and it is not rounded at all."""
    blocks, wide = -(-k // block_size), a.dtype.arithmetic
    if b.numel() * 8 != n * blocks * block_size * bits or scales.numel() != n * blocks:
        raise ShapeError(
            f"{n} rows of {blocks} blocks, each of {block_size} codes of {bits} bits and a scale, do not fit codes of "
            f"shape {b.shape} and scales of shape {scales.shape}."
        )
    codes = unpacked(b.reshape(n, blocks, -1), bits)
    if zero_points is None:
        steps = codes - 2 ** (bits - 1)
    elif zero_points.dtype.is_float:
        steps = codes.cast(wide) - zero_points.reshape(n, blocks, 1).cast(wide)
    else:
        steps = codes - unpacked(zero_points.reshape(n, -1), bits, blocks).reshape(n, blocks, 1)
    weight = (scales.reshape(n, blocks, 1).cast(wide) * steps.cast(wide)).flatten(1)[:, :k]
    return a.linear(weight.T, bias, a.dtype)


@extension("GatherBlockQuantized")
def block_gather(
    data: OnnxValue, indices: Tensor, scales: Tensor, zero_points: Tensor | None = None, *, bits: Bits = 4,
    block_size: int = 128, gather_axis: int = 0, quantize_axis: int = 1,
) -> Tensor:  # fmt: skip
    """An index that is out of range gives zeros."""
    codes = data.tensor
    if data.element_type is dtypes.uint8:
        codes = unpacked(codes, bits)
        if zero_points is None:
            codes = codes - 2 ** (bits - 1)
        else:
            zero_points = unpacked(zero_points, bits, sizes_of(scales)[-1])
    table = dequantise(codes, scales, zero_points, axis=quantize_axis, block_size=block_size)
    axis = positive(gather_axis, table.ndim)
    is_inside = (indices >= -table.shape[axis]) & (indices < table.shape[axis])
    rows = take(table, axis, is_inside.where(indices, 0))
    return is_inside.reshape([*indices.shape, *[1] * (table.ndim - 1 - axis)]).where(rows, 0)
