"""What ONNX Runtime's optimiser makes of several operators. Each is taken apart again, for the compiler to fuse."""

from typing import Literal, TypeAlias

from treadle import ArgumentError, Tensor
from treadle.onnx.operators.axes import moved, places
from treadle.onnx.operators.convolution import AutoPad, convolve
from treadle.onnx.operators.linear import gemm, transposed
from treadle.onnx.operators.norms import layer_norm, root_mean_square_norm
from treadle.onnx.operators.quantisation import dequantise
from treadle.onnx.operators.widening import wide_sum
from treadle.onnx.registry import OPERATORS, extension
from treadle.onnx.values import Ints, ZeroPoint

Activation: TypeAlias = Literal[
    "Identity", "Relu", "LeakyRelu", "ThresholdedRelu", "Elu", "Selu", "Tanh", "Sigmoid", "HardSigmoid", "HardSwish",
    "Softplus", "Softsign", "Clip",
]  # fmt: skip


@extension("Gelu")
def gelu(x: Tensor) -> Tensor:
    return x.gelu("none")


@extension("BiasGelu")
def bias_gelu(x: Tensor, bias: Tensor) -> Tensor:
    return wide_sum(x, bias).gelu("none").cast(x.dtype)


@extension("FastGelu")
def fast_gelu(x: Tensor, bias: Tensor | None = None) -> Tensor:
    return wide_sum(x, bias).gelu("tanh").cast(x.dtype)


@extension("QuickGelu")
def quick_gelu(x: Tensor, *, alpha: float = 1.702) -> Tensor:
    return x * (x * alpha).sigmoid()


@extension("SkipLayerNormalization")
def skip_layer_norm(
    x: Tensor, skip: Tensor, gamma: Tensor, beta: Tensor | None = None, bias: Tensor | None = None, *,
    epsilon: float = 1e-12,
) -> tuple[Tensor, ...]:  # fmt: skip
    total = wide_sum(x, bias, skip)
    y, mean, inverse = layer_norm(total, gamma, beta, epsilon=epsilon)
    return y.cast(x.dtype), mean, inverse, total.cast(x.dtype)


@extension("SkipSimplifiedLayerNormalization")
def skip_root_mean_square_norm(
    x: Tensor, skip: Tensor, gamma: Tensor, bias: Tensor | None = None, *, epsilon: float = 1e-12
) -> tuple[Tensor, ...]:
    """No mean is subtracted, so the second result, which would be the mean, is zeros."""
    total = wide_sum(x, bias, skip)
    y, inverse = root_mean_square_norm(total, gamma, epsilon=epsilon)
    return y, inverse.zeros_like(), inverse, total.cast(x.dtype)


@extension("EmbedLayerNormalization")
def embed_layer_norm(
    ids: Tensor, segment_ids: Tensor | None, words: Tensor, positions: Tensor, segments: Tensor | None, gamma: Tensor,
    beta: Tensor, mask: Tensor | None = None, position_ids: Tensor | None = None, *, epsilon: float = 1e-12,
    mask_index_type: Literal[0, 1] = 1,
) -> tuple[Tensor, ...]:  # fmt: skip
    """The second result has the number of tokens in each text. `mask_index_type` only says whether it is used."""
    terms = [words[ids], positions[places(ids, 1) if position_ids is None else position_ids]]
    if segments is not None and segment_ids is not None:
        terms.append(segments[segment_ids])
    elif segments is not None or segment_ids is not None:
        raise ArgumentError("it needs both segment_ids and segment_embedding, or neither.")
    total = wide_sum(*terms)
    lengths = Tensor.zeros(ids.shape[0]) if mask is None else (mask == 1).sum(1)
    return layer_norm(total, gamma, beta, epsilon=epsilon)[0].cast(words.dtype), lengths.int(), total.cast(words.dtype)


@extension("QEmbedLayerNormalization")
def quantised_embed_layer_norm(
    ids: Tensor, segment_ids: Tensor | None, words: Tensor, positions: Tensor, segments: Tensor | None, gamma: Tensor,
    beta: Tensor, mask: Tensor | None, word_scale: Tensor, position_scale: Tensor, segment_scale: Tensor | None,
    gamma_scale: Tensor, beta_scale: Tensor, word_zero: ZeroPoint, position_zero: ZeroPoint, segment_zero: ZeroPoint,
    gamma_zero: ZeroPoint, beta_zero: ZeroPoint, *, epsilon: float = 1e-12, mask_index_type: Literal[0, 1] = 1,
) -> tuple[Tensor, ...]:  # fmt: skip
    words, positions = dequantise(words, word_scale, word_zero), dequantise(positions, position_scale, position_zero)
    gamma, beta = dequantise(gamma, gamma_scale, gamma_zero), dequantise(beta, beta_scale, beta_zero)
    if segments is not None:
        if segment_scale is None:
            raise ArgumentError("its segment_embedding needs a scale.")
        segments = dequantise(segments, segment_scale, segment_zero)
    return embed_layer_norm(ids, segment_ids, words, positions, segments, gamma, beta, mask, epsilon=epsilon)[:2]


@extension("FusedMatMul")
def fused_matmul(
    a: Tensor, b: Tensor, *, alpha: float = 1.0, trans_a: int = 0, trans_b: int = 0, trans_batch_a: int = 0,
    trans_batch_b: int = 0,
) -> Tensor:  # fmt: skip
    left = transposed(moved(a, 0, -2) if trans_batch_a else a, trans_a)
    right = transposed(moved(b, 0, -2) if trans_batch_b else b, trans_b)
    return gemm(left, right, alpha=alpha)


def _activated(x: Tensor, activation: Activation, parameters: dict[str, float]) -> Tensor:
    if activation == "Identity":
        return x
    if activation == "Clip":
        lowest, highest = parameters.values()
        return x.clamp(lowest, highest)
    y: Tensor = OPERATORS[activation].function(x, **parameters)
    return y


@extension("FusedGemm")
def fused_gemm(
    a: Tensor, b: Tensor, c: Tensor | None = None, *, alpha: float = 1.0, beta: float = 1.0, trans_a: int = 0,
    trans_b: int = 0, activation: Activation = "Identity", activation_alpha: float | None = None,
    activation_beta: float | None = None, activation_gamma: float | None = None,
) -> Tensor:  # fmt: skip
    given = {"alpha": activation_alpha, "beta": activation_beta, "gamma": activation_gamma}
    y = gemm(a, b, c, alpha=alpha, beta=beta, trans_a=trans_a, trans_b=trans_b)
    return _activated(y, activation, {name: each for name, each in given.items() if each is not None})


@extension("FusedConv")
def fused_convolve(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, addend: Tensor | None = None, *,
    auto_pad: AutoPad = "NOTSET", group: int = 1, dilations: Ints | None = None, kernel_shape: Ints | None = None,
    pads: Ints | None = None, strides: Ints | None = None, activation: Activation = "Identity",
    activation_params: list[float] | None = None,
) -> Tensor:  # fmt: skip
    y = convolve(x, weight, bias, auto_pad=auto_pad, group=group, dilations=dilations, pads=pads, strides=strides)
    parameters = dict(zip(("alpha", "beta"), activation_params or ()))
    return _activated(y if addend is None else y + addend, activation, parameters)
