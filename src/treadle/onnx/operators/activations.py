"""Activations that have attributes, and the softmax family."""

import math
from collections.abc import Callable
from typing import Literal

from treadle import Tensor
from treadle.onnx.operators.axes import places, positive
from treadle.onnx.operators.reductions import log_of_sum
from treadle.onnx.operators.widening import widened
from treadle.onnx.registry import operator
from treadle.onnx.sizes import sizes_of


@operator("LeakyRelu")
def leaky_relu(x: Tensor, *, alpha: float = 0.01) -> Tensor:
    return x.leaky_relu(alpha)


@operator("PRelu")
def parametric_relu(x: Tensor, slope: Tensor) -> Tensor:
    return (x < 0).where(x * slope, x)


@operator("ThresholdedRelu")
def thresholded_relu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return (x > alpha).where(x, 0)


@operator("Elu")
def elu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return x.elu(alpha)


@operator("Celu")
def celu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return x.celu(alpha)


@operator("Selu")
def selu(x: Tensor, *, alpha: float = 1.6732632423543772, gamma: float = 1.0507009873554805) -> Tensor:
    return x.selu(alpha, gamma)


@operator("HardSigmoid")
def hard_sigmoid(x: Tensor, *, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    return x.hardsigmoid(alpha, beta)


@operator("Gelu")
def gelu(x: Tensor, *, approximate: Literal["none", "tanh"] = "none") -> Tensor:
    return x.gelu(approximate)


def _over_rows(function: Callable[[Tensor, int], Tensor], x: Tensor, axis: int | None, opset: int) -> Tensor:
    """Before opset 13, a row is all the axes from `axis` on."""
    if opset >= 13:
        return function(x, -1 if axis is None else axis)
    sizes, first = sizes_of(x), positive(1 if axis is None else axis, x.ndim)
    return function(x.reshape(*sizes[:first], math.prod(sizes[first:])), -1).reshape(sizes)


@operator("Softmax")
def softmax(x: Tensor, *, axis: int | None = None, opset: int) -> Tensor:
    return _over_rows(Tensor.softmax, x, axis, opset)


@operator("LogSoftmax")
def log_softmax(x: Tensor, *, axis: int | None = None, opset: int) -> Tensor:
    def logarithms(rows: Tensor, at: int) -> Tensor:
        shifted = rows - rows.max(at, keepdim=True).detach() if rows.numel() else rows
        return shifted - log_of_sum(shifted.exp(), [at])

    return _over_rows(logarithms, widened(x), axis, opset).cast(x.dtype)


@operator("Hardmax")
def hardmax(x: Tensor, *, axis: int | None = None, opset: int) -> Tensor:
    return _over_rows(lambda rows, at: rows.argmax(at, keepdim=True) == places(rows, at), x, axis, opset).cast(x.dtype)
