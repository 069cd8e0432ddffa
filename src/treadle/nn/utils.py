"""Gradient clipping. Call it between `backward` and the optimiser's `step`; it reads no value, so it can be jitted."""

import functools
import math
from collections.abc import Iterable

from treadle import ArgumentError, Tensor
from treadle.nn.optim.base import beside, distinct_tensors, widened

__all__ = ["clip_grad_norm_", "clip_grad_value_"]

_NORM_MARGIN = 1e-6
"""What PyTorch adds to the norm before it divides by that."""


def _gradients(
    caller: str, parameters: Tensor | Iterable[Tensor], limit: float | Tensor
) -> list[tuple[Tensor, Tensor]]:
    if not isinstance(limit, Tensor) and not limit >= 0:
        raise ArgumentError(f"{caller} needs a limit of 0 or more, got {limit}.")
    tensors = distinct_tensors(caller, [parameters] if isinstance(parameters, Tensor) else parameters)
    return [(tensor, tensor.grad) for tensor in tensors if tensor.grad is not None and tensor.numel() != 0]


def clip_grad_norm_(parameters: Tensor | Iterable[Tensor], max_norm: float | Tensor, norm_type: float = 2.0) -> Tensor:
    """Scales all gradients alike, so that their joint norm is at most `max_norm`. Returns that norm as it was."""
    order = float(norm_type)
    if not order > 0:
        raise ArgumentError(f"clip_grad_norm_ needs a positive norm_type, got {norm_type}.")
    if not (pairs := _gradients("clip_grad_norm_", parameters, max_norm)):
        return Tensor(0.0)
    first, sizes = pairs[0][0], [widened(gradient).abs() for _, gradient in pairs]
    if order == math.inf:
        total = functools.reduce(Tensor.maximum, [beside(first, size.max()) for size in sizes])
    else:
        total = functools.reduce(Tensor.add, [beside(first, (size**order).sum()) for size in sizes]) ** (1 / order)
    scale = (max_norm / (total + _NORM_MARGIN)).minimum(1).reshape(()).contiguous()
    for tensor, gradient in pairs:
        tensor.grad = (gradient * beside(gradient, scale)).cast(gradient.dtype)
    return total


def clip_grad_value_(parameters: Tensor | Iterable[Tensor], clip_value: float) -> None:
    """Limits each element of each gradient to `clip_value`, either side of 0."""
    for tensor, gradient in _gradients("clip_grad_value_", parameters, clip_value):
        tensor.grad = gradient.clamp(-clip_value, clip_value)
