"""Normalisation. Statistics are taken in 32 bits or more."""

from collections.abc import Sequence
from typing import Literal

from treadle import DType, Tensor, dtypes
from treadle.onnx.errors import UnsupportedError
from treadle.onnx.operators.axes import along, positive
from treadle.onnx.operators.widening import widened
from treadle.onnx.registry import extension, operator


def _scaled_by_channel(x: Tensor, scale: Tensor, bias: Tensor) -> Tensor:
    return x * along(scale, 1, x.ndim) + along(bias, 1, x.ndim)


@operator("BatchNormalization")
def batch_norm(
    x: Tensor, scale: Tensor, bias: Tensor, mean: Tensor, variance: Tensor, *, epsilon: float = 1e-5,
    momentum: float = 0.9, training_mode: int = 0, spatial: Literal[1] = 1, outputs: int, opset: int,
) -> tuple[Tensor, ...]:  # fmt: skip
    if opset < 14 and outputs > 1:
        raise UnsupportedError("its training form is not supported before opset 14.")
    wide = widened(x) if x.ndim > 1 else widened(x).unsqueeze(1)

    def normalised(centre: Tensor, spread: Tensor) -> Tensor:
        return wide.batchnorm(scale, bias, centre, (spread + epsilon).rsqrt()).reshape(x.shape).cast(x.dtype)

    def running(old: Tensor, new: Tensor) -> Tensor:
        return (old * momentum + new * (1 - momentum)).cast(old.dtype)

    if not training_mode:
        return (normalised(mean, widened(variance)),)
    spread, centre = wide.var_mean([0, *range(2, wide.ndim)], correction=0)
    return normalised(centre, spread), running(mean, centre), running(variance, spread)


@operator("InstanceNormalization")
def instance_norm(x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float = 1e-5) -> Tensor:
    return _scaled_by_channel(widened(x).layernorm(list(range(2, x.ndim)), epsilon), scale, bias).cast(x.dtype)


@operator("GroupNormalization")
def group_norm(
    x: Tensor, scale: Tensor, bias: Tensor, *, num_groups: int, epsilon: float = 1e-5,
    stash_type: DType = dtypes.float32, opset: int,
) -> Tensor:  # fmt: skip
    """Before opset 21, the scale and the bias have an element for each group, and not for each channel."""
    groups = widened(x).unflatten(1, (num_groups, -1)).layernorm(list(range(2, x.ndim + 1)), epsilon)
    if opset >= 21:
        groups = groups.reshape(x.shape)
    return _scaled_by_channel(groups, scale, bias).reshape(x.shape).cast(x.dtype)


@operator("LayerNormalization")
@extension("LayerNormalization", domain="")
def layer_norm(
    x: Tensor, scale: Tensor, bias: Tensor | None = None, *, axis: int = -1, epsilon: float = 1e-5,
    stash_type: DType = dtypes.float32,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    axes, wide = list(range(positive(axis, x.ndim), x.ndim)), widened(x)
    mean = wide.mean(axes, keepdim=True)
    centred = wide - mean
    inverse = (centred.square().mean(axes, keepdim=True) + epsilon).rsqrt()
    y = (centred * inverse).cast(x.dtype) * scale
    return y if bias is None else y + bias, mean.cast(stash_type), inverse.cast(stash_type)


@extension("SimplifiedLayerNormalization", domain="")
def root_mean_square_norm(
    x: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = 1e-5, stash_type: DType = dtypes.float32
) -> tuple[Tensor, Tensor]:
    axes, wide = list(range(positive(axis, x.ndim), x.ndim)), widened(x)
    inverse = (wide.square().mean(axes, keepdim=True) + epsilon).rsqrt()
    return (wide * inverse * scale).cast(scale.dtype), inverse.cast(stash_type)


@operator("MeanVarianceNormalization")
def standardise(x: Tensor, *, axes: Sequence[int] = (0, 2, 3), epsilon: float = 1e-9) -> Tensor:
    """Before opset 29, the specification's own body fits only float32, and its variance cancels."""
    axes, wide = list(axes or range(x.ndim)), widened(x)
    centred = wide - wide.mean(axes, keepdim=True)
    return (centred / (wide.std(axes, keepdim=True, correction=0) + epsilon)).cast(x.dtype)


@operator("LpNormalization")
def unit_norm(x: Tensor, *, axis: int = -1, p: Literal[1, 2] = 2) -> Tensor:
    total = (widened(x).abs() ** p).sum(axis, keepdim=True)
    return (x / (total == 0).where(1, total) ** (1 / p)).cast(x.dtype)


@operator("LRN")
def local_response(x: Tensor, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0) -> Tensor:
    squares = widened(x).square().pad([None, ((size - 1) // 2, size // 2), *[None] * (x.ndim - 2)])
    return (x / (bias + alpha / size * squares.unfold(1, size, 1).sum(-1)) ** beta).cast(x.dtype)
