"""Layers, with PyTorch's parameter names, layouts and initial values."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar

from treadle.ir.dtype import dtypes
from treadle.support.errors import DTypeError, ShapeError
from treadle.tensor.tensor import Tensor

_is_skipping = ContextVar("skip_init", default=False)


@contextlib.contextmanager
def skip_init() -> Iterator[None]:
    """Layers made in this context draw no random numbers and take no memory: they are zeros, to be loaded later."""
    token = _is_skipping.set(True)
    try:
        yield
    finally:
        _is_skipping.reset(token)


def _parameter(initial: Callable[..., Tensor], *shape: int) -> Tensor:
    return Tensor.zeros(*shape) if _is_skipping.get() else initial(*shape)


class Linear:
    """`x @ weight.T + bias`, where `weight` is (out_features, in_features)."""

    def __init__(self, in_features: int, out_features: int, bias: bool = True) -> None:
        bound = in_features**-0.5 if in_features > 0 else 0.0
        uniform = functools.partial(Tensor.uniform, low=-bound, high=bound)
        self.weight = _parameter(uniform, out_features, in_features)
        self.bias = _parameter(uniform, out_features) if bias else None

    def __call__(self, x: Tensor) -> Tensor:
        return x.linear(self.weight.T, self.bias)


class Embedding:
    """Looks up a row of `weight` for each integer."""

    def __init__(self, vocab_size: int, embed_size: int) -> None:
        self.weight = _parameter(Tensor.randn, vocab_size, embed_size)

    def __call__(self, indices: Tensor) -> Tensor:
        if not indices.dtype.is_integer:
            raise DTypeError(f"Embedding needs integer indices, got {indices.dtype}.")
        # As unsigned integers, negative indices are out of range, and do not count from the end.
        return self.weight[indices.cast(dtypes.uint64)]


class _Norm:
    """Normalises over the last axes, whose sizes are `normalized_shape`."""

    def __init__(self, normalized_shape: int | Sequence[int], eps: float, elementwise_affine: bool) -> None:
        self.normalized_shape = (*normalized_shape,) if isinstance(normalized_shape, Sequence) else (normalized_shape,)
        self.eps = eps
        self.weight = _parameter(Tensor.ones, *self.normalized_shape) if elementwise_affine else None

    def _axes(self, x: Tensor) -> tuple[int, ...]:
        count = len(self.normalized_shape)
        if x.shape[-count:] != self.normalized_shape:
            raise ShapeError(
                f"{type(self).__name__} needs a shape that ends in {self.normalized_shape}, got {x.shape}."
            )
        return tuple(range(-count, 0))


class LayerNorm(_Norm):
    """Brings the last axes to mean 0 and variance 1, then scales and shifts them."""

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
    ) -> None:
        super().__init__(normalized_shape, eps, elementwise_affine)
        self.bias = _parameter(Tensor.zeros, *self.normalized_shape) if elementwise_affine and bias else None

    def __call__(self, x: Tensor) -> Tensor:
        x = x.layernorm(self._axes(x), self.eps)
        x = x if self.weight is None else x * self.weight
        return x if self.bias is None else x + self.bias


class RMSNorm(_Norm):
    """Divides the last axes by their root mean square, then scales them."""

    def __init__(self, dim: int | Sequence[int], eps: float = 1e-6, elementwise_affine: bool = True) -> None:
        super().__init__(dim, eps, elementwise_affine)

    def __call__(self, x: Tensor) -> Tensor:
        wide = x if x.dtype is dtypes.float64 else x.float()  # Squares overflow float16.
        normed = wide * (wide.square().mean(self._axes(x), keepdim=True) + self.eps).rsqrt()
        normed = normed.cast(x.dtype) if x.is_floating_point() else normed
        return normed if self.weight is None else normed * self.weight
