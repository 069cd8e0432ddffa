"""Products of 8-bit codes. Each is an exact sum of integers, which the scales then multiply."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from treadle import Tensor, dtypes
from treadle.onnx.operators.axes import along
from treadle.onnx.operators.convolution import AutoPad, convolve
from treadle.onnx.operators.linear import transposed
from treadle.onnx.operators.quantisation import centred, quantise_to_fit, rounded, spread
from treadle.onnx.registry import OPERATORS, extension, operator
from treadle.onnx.sizes import is_always, sizes_of
from treadle.onnx.values import Ints, OnnxValue, ZeroPoint

LONGEST_SUM = dtypes.int32.max // 255**2
"""The most products of two centred codes whose sum is sure to fit in int32."""


@operator("MatMulInteger")
def integer_matmul(a: Tensor, b: Tensor, a_zero: ZeroPoint = None, b_zero: ZeroPoint = None) -> Tensor:
    return centred(a, a_zero, -2) @ centred(b, b_zero, -1)


@extension("MatMulIntegerToFloat")
def scaled_matmul(
    a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor, a_zero: ZeroPoint = None, b_zero: ZeroPoint = None,
    bias: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """This stands for `MatMulInteger` and a `Mul` by the product of the scales, which broadcast as they do there."""
    y = integer_matmul(a, b, a_zero, b_zero) * (a_scale.float() * b_scale.float())
    return (y if bias is None else y + bias).cast(a_scale.dtype)


@extension("DynamicQuantizeMatMul")
def dynamic_matmul(
    a: Tensor, b: Tensor, b_scale: Tensor, b_zero: ZeroPoint = None, bias: Tensor | None = None
) -> Tensor:
    codes, scale, zero = quantise_to_fit(a)
    return scaled_matmul(codes, b, scale, b_scale, zero, b_zero, bias)


@operator("QLinearMatMul")
def quantised_matmul(
    a: Tensor, a_scale: Tensor, a_zero: ZeroPoint, b: Tensor, b_scale: Tensor, b_zero: ZeroPoint, scale: Tensor,
    zero: Tensor,
) -> Tensor:  # fmt: skip
    sums = integer_matmul(a, b, a_zero, b_zero)
    factor = spread(a_scale, a, -2).float() * spread(b_scale, b, -1).float() / spread(scale, sums, -2).float()
    return rounded(sums * factor, spread(zero, sums, -2), zero.dtype)


@extension("QGemm")
def quantised_gemm(
    a: Tensor, a_scale: Tensor, a_zero: ZeroPoint, b: Tensor, b_scale: Tensor, b_zero: ZeroPoint,
    c: Tensor | None = None, scale: Tensor | None = None, zero: Tensor | None = None, *, alpha: float = 1.0,
    trans_a: int = 0, trans_b: int = 0,
) -> Tensor:  # fmt: skip
    sums = integer_matmul(transposed(a, trans_a), transposed(b, trans_b), a_zero, b_zero)
    if c is not None:
        sums = sums + c
    factor = alpha * a_scale * b_scale
    if scale is None:
        return sums * factor
    return rounded(sums * (factor / scale), zero, a.dtype if zero is None else zero.dtype)


@operator("ConvInteger")
def integer_convolve(
    x: Tensor, weight: Tensor, x_zero: ZeroPoint = None, weight_zero: ZeroPoint = None, *,
    auto_pad: AutoPad = "NOTSET", dilations: Ints | None = None, group: int = 1, kernel_shape: Ints | None = None,
    pads: Ints | None = None, strides: Ints | None = None,
) -> Tensor:  # fmt: skip
    x, weight = centred(x, x_zero, 1), centred(weight, weight_zero, 0)
    return convolve(x, weight, auto_pad=auto_pad, dilations=dilations, group=group, pads=pads, strides=strides)


@operator("QLinearConv")
def quantised_convolve(
    x: Tensor, x_scale: Tensor, x_zero: ZeroPoint, weight: Tensor, weight_scale: Tensor, weight_zero: ZeroPoint,
    scale: Tensor, zero: Tensor, bias: Tensor | None = None, *, auto_pad: AutoPad = "NOTSET",
    dilations: Ints | None = None, group: int = 1, kernel_shape: Ints | None = None, pads: Ints | None = None,
    strides: Ints | None = None,
) -> Tensor:  # fmt: skip
    x, weight = centred(x, x_zero, 1), centred(weight, weight_zero, 0)
    sums = convolve(x, weight, bias, auto_pad=auto_pad, dilations=dilations, group=group, pads=pads, strides=strides)
    return rounded(sums * spread(x_scale * weight_scale / scale, sums, 1), zero, zero.dtype)


# Float products whose operands both come from `DequantizeLinear`, as in a file of the QDQ format.


class Operand(NamedTuple):
    """A dequantised tensor, `steps * scale`. The steps are codes less their zero point. Both have the same rank."""

    steps: Tensor
    scale: Tensor

    def transposed(self, is_transposed: int) -> "Operand":
        return Operand(transposed(self.steps, is_transposed), transposed(self.scale, is_transposed))

    def can_sum(self, *axes: int) -> bool:
        """Whether the scale can be taken out of a sum along `axes`, and the sum still fits."""
        is_invariant = all(is_always(sizes_of(self.scale)[axis], 1) for axis in axes)
        return is_invariant and math.prod(sizes_of(self.steps)[axis] for axis in axes) <= LONGEST_SUM


def _operand(value: OnnxValue) -> Operand | None:
    """None unless `value` was dequantised from a matrix of 8-bit codes, or from a batch of them."""
    if value.dequantisation is None:
        return None
    codes, scale, zero, axis = value.dequantisation
    if codes.dtype.itemsize != 1 or len(codes.shape) < 2:
        return None
    steps = centred(codes.tensor, None if zero is None else zero.as_zero_point, axis)
    factors = spread(scale.tensor, steps, axis).float()
    return Operand(steps, factors.reshape([1] * (steps.ndim - factors.ndim) + sizes_of(factors)))


def _on_codes(*names: str) -> Callable[[Callable[..., Tensor | None]], None]:
    def register(function: Callable[..., Tensor | None]) -> None:
        def product(a: OnnxValue, b: OnnxValue, *others: OnnxValue, **attributes: Any) -> Tensor | None:
            left, right = _operand(a), _operand(b)
            if left is None or right is None:
                return None
            result = function(left, right, *(each.tensor for each in others), **attributes)
            return None if result is None else result.cast(a.dtype)

        for name in names:
            OPERATORS[name].on_codes = product

    return register


@_on_codes("MatMul", "Gemm")
def gemm_on_codes(
    a: Operand, b: Operand, c: Tensor | None = None, *, alpha: float = 1.0, beta: float = 1.0, trans_a: int = 0,
    trans_b: int = 0,
) -> Tensor | None:  # fmt: skip
    a, b = a.transposed(trans_a), b.transposed(trans_b)
    if not (a.can_sum(-1) and b.can_sum(-2)):
        return None
    y = (a.steps @ b.steps) * (a.scale * b.scale * alpha)
    return y if c is None or beta == 0 else y + c.float() * beta


@_on_codes("Conv")
def convolve_on_codes(x: Operand, weight: Operand, bias: Tensor | None = None, **attributes: Any) -> Tensor | None:
    rank = x.steps.ndim
    if not (x.scale.numel() == 1 and weight.can_sum(*range(1, weight.steps.ndim))):
        return None
    y = convolve(x.steps, weight.steps, **attributes) * (x.scale * along(weight.scale, 1, rank))
    return y if bias is None else y + along(bias, 1, rank)
