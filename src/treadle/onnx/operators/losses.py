"""Losses. The specification's own bodies take a mean's sums in the input's type, where 16-bit floats overflow."""

from typing import Literal, TypeAlias

from treadle import Tensor
from treadle.onnx.operators.activations import log_softmax
from treadle.onnx.operators.widening import widened
from treadle.onnx.registry import operator

Reduction: TypeAlias = Literal["none", "sum", "mean"]


@operator("NegativeLogLikelihoodLoss")
def negative_log_likelihood(
    x: Tensor, labels: Tensor, weight: Tensor | None = None, *, ignore_index: int | None = None,
    reduction: Reduction = "mean",
) -> Tensor:  # fmt: skip
    is_counted = labels.ones_like("bool") if ignore_index is None else labels.long() != ignore_index
    classes, wide = is_counted.where(labels, 0), x.dtype.arithmetic
    weights = is_counted.cast(wide) if weight is None else is_counted.where(weight[classes].cast(wide), 0)
    losses = is_counted.where(-x.gather(1, classes.unsqueeze(1)).squeeze(1).cast(wide) * weights, 0)
    if reduction == "none":
        return losses.cast(x.dtype)
    return (losses.sum() if reduction == "sum" else losses.sum() / weights.sum()).cast(x.dtype)


@operator("SoftmaxCrossEntropyLoss")
def cross_entropy(
    scores: Tensor, labels: Tensor, weight: Tensor | None = None, *, ignore_index: int | None = None,
    reduction: Reduction = "mean",
) -> tuple[Tensor, Tensor]:  # fmt: skip
    logarithms = log_softmax(widened(scores), axis=1, opset=13)
    loss = negative_log_likelihood(logarithms, labels, weight, ignore_index=ignore_index, reduction=reduction)
    return loss.cast(scores.dtype), logarithms.cast(scores.dtype)
