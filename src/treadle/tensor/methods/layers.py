"""The layers of neural networks as functions: normalisation and dropout."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from treadle.ir.dimensions import (
    are_equal,
    are_same_shape,
)
from treadle.ir.index import Shape
from treadle.support.errors import ArgumentError, ShapeError
from treadle.support.settings import settings
from treadle.tensor.arguments import Axes, to_axes
from treadle.tensor.base import TensorBase, TensorLike
from treadle.tensor.precision import in_float32

if TYPE_CHECKING:
    from treadle.tensor.tensor import Tensor


def _without_ones(shape: Shape) -> Shape:
    return tuple(size for size in shape if not are_equal(size, 1))


class Layers(TensorBase):
    __slots__ = ()

    def sequential(self: Tensor, ll: Iterable[Callable[[Any], Any]]) -> Any:
        """The result of applying each function in `ll` to the result of the one before."""
        result = self
        for function in ll:
            result = function(result)
        return result

    @in_float32
    def layernorm(self: Tensor, axis: Axes = -1, eps: float = 1e-05) -> Tensor:
        """The values shifted and scaled to mean 0 and variance 1 along `axis`."""
        axes = to_axes("layernorm", axis, self.ndim)
        centred = self - self.mean(axes, keepdim=True)
        return centred * (centred.square().mean(axes, keepdim=True) + eps).rsqrt()

    @in_float32
    def batchnorm(
        self: Tensor,
        weight: TensorLike | None,
        bias: TensorLike | None,
        mean: TensorLike,
        invstd: TensorLike,
        axis: Axes = 1,
    ) -> Tensor:
        """`(self - mean) * invstd * weight + bias`, where each of those has an entry for every place along `axis`."""
        axes = to_axes("batchnorm", axis, self.ndim)
        shape = tuple(size if each in axes else 1 for each, size in enumerate(self._shape))

        def per_channel(name: str, given: TensorLike) -> Tensor:
            value = self._tensor_operand("batchnorm", given)
            vector = self._of(value.cast(self.dtype))
            if not are_same_shape(_without_ones(value.shape), _without_ones(shape)):
                raise ShapeError(f"batchnorm needs {name} to match axes {axes} of {self.shape}, got {vector.shape}.")
            return vector.reshape(shape)

        scale = per_channel("invstd", invstd)
        if weight is not None:
            scale = scale * per_channel("weight", weight)
        result = (self - per_channel("mean", mean)) * scale
        return result if bias is None else result + per_channel("bias", bias)

    @in_float32
    def normalize(self: Tensor, p: float = 2.0, dim: Axes = 1, eps: float = 1e-12) -> Tensor:
        """The values divided by their `p`-norm along `dim`, or by `eps` if that is greater."""
        return self / self._norm("normalize", p, to_axes("normalize", dim, self.ndim), keepdim=True).clamp(eps)

    def dropout(self: Tensor, p: float = 0.5) -> Tensor:
        """In training mode, each value zeroed with probability `p`, and the rest scaled to keep the mean."""
        if not 0 <= p <= 1:
            raise ArgumentError(f"dropout needs a probability from 0 to 1, got {p}.")
        if p == 0 or not settings().TRAINING:
            return self.clone()
        is_kept = self.rand(self._shape, device=self._device) >= p
        return is_kept.where(self * (1 / (1 - p) if p < 1 else 0.0), 0)
