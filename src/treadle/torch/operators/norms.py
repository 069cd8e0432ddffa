"""Norms and distances. Layer norm is whole, since it is so common that its decomposition shows in compile time."""

import math

from treadle import Tensor
from treadle.torch.operators.adjoints import pulled_back
from treadle.torch.operators.operands import widened
from treadle.torch.operators.reductions import Dims, axes
from treadle.torch.registry import Result, Sizes, operator


@operator("native_layer_norm")
def layer_norm(
    x: Tensor, shape: Sizes, weight: Tensor | None, bias: Tensor | None, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    x, dims = widened(x), tuple(range(x.ndim - len(shape), x.ndim))
    mean = x.mean(dims, keepdim=True)
    centred = x - mean
    scale = (centred.square().mean(dims, keepdim=True) + eps).rsqrt()
    result = centred * scale
    result = result if weight is None else result * widened(weight)
    return result if bias is None else result + widened(bias), mean, scale


@operator("linalg_vector_norm")
def vector_norm(x: Tensor, p: float = 2, dims: Dims = None, keepdim: bool = False, *, result: Result) -> Tensor:
    return x.norm(p, axes(dims), keepdim, result.dtype)


@operator("_weight_norm_interface_backward")
def weight_norm_backward(
    gradient: Tensor, direction: Tensor, length: Tensor, norms: Tensor, dim: int
) -> tuple[Tensor, Tensor]:
    gradient, unit = widened(gradient), widened(direction) / norms
    along = (gradient * unit).sum(tuple(axis for axis in range(unit.ndim) if axis != dim), keepdim=True)
    return (gradient - unit * along) * (length / norms), along.reshape(length.shape)


@operator("_cdist_forward")
def distances(a: Tensor, b: Tensor, p: float, compute_mode: int | None = None) -> Tensor:
    return a.cdist(b, p)


@operator("_cdist_backward")
def distances_backward(gradient: Tensor, a: Tensor, b: Tensor, p: float, found: Tensor) -> Tensor:
    if gradient.numel() == 0 or a.shape[-1] == 0:
        return a.zeros_like()
    if p == math.inf:  # Differences that tie each get the whole gradient.
        differences = a.unsqueeze(-2) - b.unsqueeze(-3)
        is_greatest = differences.abs() == found.unsqueeze(-1)
        return is_greatest.where(differences.sign() * gradient.unsqueeze(-1), 0).sum(-2)
    return pulled_back(lambda a: a.cdist(b, p), a.expand((*gradient.shape[:-1], a.shape[-1])), gradient)


def _above_the_diagonal(square: Tensor) -> Tensor:
    count = square.shape[0]
    return square.masked_select(square.ones_like("bool").triu(1), count * (count - 1) // 2)


@operator("_pdist_forward")
def pair_distances(x: Tensor, p: float = 2) -> Tensor:
    return _above_the_diagonal(x.cdist(x, p))


@operator("_pdist_backward")
def pair_distances_backward(gradient: Tensor, x: Tensor, p: float, _: Tensor) -> Tensor:
    found = x.cdist(x, p)
    upper = pulled_back(_above_the_diagonal, found, gradient)
    return distances_backward(upper + upper.T, x, x, p, found)
