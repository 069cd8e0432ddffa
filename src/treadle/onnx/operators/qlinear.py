"""ONNX Runtime's operators from codes to codes. Each dequantises, computes in floats and quantises."""

from collections.abc import Callable
from typing import Literal

from treadle import Tensor
from treadle.onnx.operators.activations import softmax
from treadle.onnx.operators.convolution import AutoPad, average_pool, global_average
from treadle.onnx.operators.quantisation import dequantise, rounded
from treadle.onnx.registry import extension
from treadle.onnx.values import Ints, ZeroPoint


def _binary(method: Callable[[Tensor, Tensor], Tensor]) -> Callable[..., Tensor]:
    def function(
        a: Tensor, a_scale: Tensor, a_zero: ZeroPoint, b: Tensor, b_scale: Tensor, b_zero: ZeroPoint, scale: Tensor,
        zero: ZeroPoint = None,
    ) -> Tensor:  # fmt: skip
        return rounded(method(dequantise(a, a_scale, a_zero), dequantise(b, b_scale, b_zero)) / scale, zero, a.dtype)

    return function


extension("QLinearAdd")(_binary(Tensor.add))
extension("QLinearMul")(_binary(Tensor.mul))


@extension("QLinearSigmoid")
def sigmoid(x: Tensor, x_scale: Tensor, x_zero: ZeroPoint, scale: Tensor, zero: ZeroPoint = None) -> Tensor:
    return rounded(dequantise(x, x_scale, x_zero).sigmoid() / scale, zero, x.dtype)


@extension("QLinearLeakyRelu")
def leaky_relu(
    x: Tensor, x_scale: Tensor, x_zero: ZeroPoint, scale: Tensor, zero: ZeroPoint = None, *, alpha: float = 0.01
) -> Tensor:
    return rounded(dequantise(x, x_scale, x_zero).leaky_relu(alpha) / scale, zero, x.dtype)


@extension("QLinearSoftmax")
def quantised_softmax(
    x: Tensor, x_scale: Tensor, x_zero: ZeroPoint, scale: Tensor, zero: ZeroPoint, *, axis: int = -1, opset: int
) -> Tensor:
    return rounded(softmax(dequantise(x, x_scale, x_zero), axis=axis, opset=opset) / scale, zero, x.dtype)


@extension("QLinearGlobalAveragePool")
def quantised_global_average(
    x: Tensor, x_scale: Tensor, x_zero: ZeroPoint, scale: Tensor, zero: ZeroPoint, *, channels_last: Literal[0] = 0
) -> Tensor:
    return rounded(global_average(dequantise(x, x_scale, x_zero)) / scale, zero, x.dtype)


@extension("QLinearAveragePool")
def quantised_average_pool(
    x: Tensor, x_scale: Tensor, x_zero: ZeroPoint, scale: Tensor, zero: ZeroPoint = None, *, kernel_shape: Ints,
    auto_pad: AutoPad = "NOTSET", ceil_mode: Literal[0] = 0, channels_last: Literal[0] = 0, count_include_pad: int = 0,
    pads: Ints | None = None, strides: Ints | None = None,
) -> Tensor:  # fmt: skip
    y = average_pool(
        dequantise(x, x_scale, x_zero), kernel_shape=kernel_shape, auto_pad=auto_pad,
        count_include_pad=count_include_pad, pads=pads, strides=strides,
    )  # fmt: skip
    return rounded(y / scale, zero, x.dtype)


@extension("QLinearConcat")
def concatenate(scale: Tensor, zero: Tensor, *triples: Tensor, axis: int) -> Tensor:
    parts = [dequantise(*triple) for triple in zip(triples[::3], triples[1::3], triples[2::3], strict=True)]
    return rounded(Tensor.cat(*parts, dim=axis) / scale, zero, zero.dtype)
