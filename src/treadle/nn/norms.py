"""Normalisation layers. Statistics are taken in 32 bits or more, and a float input keeps its dtype."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence

from treadle import ArgumentError, ShapeError, Statistic, Tensor, atomic, dtypes
from treadle.nn.initial import also_spelled, as_sizes, parameter, require_tensor


def _widened(x: Tensor) -> Tensor:
    """`x` in 32 bits or more, because squares overflow float16."""
    return x if x.dtype in (dtypes.float32, dtypes.float64) else x.float()


def _narrowed(result: Tensor, x: Tensor) -> Tensor:
    return result.cast(x.dtype) if x.is_floating_point() else result


class _Norm:
    """Normalises over the last axes, whose sizes are `normalized_shape`."""

    def __init__(self, normalized_shape: int | Sequence[int], eps: float, elementwise_affine: bool) -> None:
        self.normalized_shape = as_sizes(normalized_shape, 1)
        self.eps = eps
        self.weight = parameter(Tensor.ones, *self.normalized_shape) if elementwise_affine else None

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
        self.bias = parameter(Tensor.zeros, *self.normalized_shape) if elementwise_affine and bias else None

    def __call__(self, x: Tensor) -> Tensor:
        require_tensor(self, x)
        result = x.layernorm(self._axes(x), self.eps)
        if self.weight is not None:
            result = result * self.weight
        if self.bias is not None:
            result = result + self.bias
        return _narrowed(result, x)


class LayerNorm2d(LayerNorm):
    """`LayerNorm` over the channels of (batch, channels, height, width)."""

    def __call__(self, x: Tensor) -> Tensor:
        require_tensor(self, x)
        if x.ndim != 4 or x.shape[1] != self.normalized_shape[-1]:
            raise ShapeError(f"LayerNorm2d needs (batch, {self.normalized_shape[-1]}, height, width), got {x.shape}.")
        return super().__call__(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


class RMSNorm(_Norm):
    """Divides the last axes by their root mean square, then scales them. `dim` may be given as `normalized_shape`."""

    @also_spelled(normalized_shape="dim")
    def __init__(self, dim: int | Sequence[int], eps: float = 1e-6, elementwise_affine: bool = True) -> None:
        super().__init__(dim, eps, elementwise_affine)

    def __call__(self, x: Tensor) -> Tensor:
        require_tensor(self, x)
        wide = _widened(x)
        normed = _narrowed(wide * (wide.square().mean(self._axes(x), keepdim=True) + self.eps).rsqrt(), x)
        return normed if self.weight is None else _narrowed(normed * self.weight, x)


def _along_channels(vector: Tensor, x: Tensor) -> Tensor:
    return vector.reshape(-1, *[1] * (x.ndim - 2))


class _ChannelNorm(ABC):
    """Normalises (batch, channels, ...), then scales and shifts each channel."""

    def __init__(self, channels: int, eps: float, affine: bool) -> None:
        self._channels, self.eps = channels, eps
        self.weight = parameter(Tensor.ones, channels) if affine else None
        self.bias = parameter(Tensor.zeros, channels) if affine else None

    @abstractmethod
    def _normalised(self, x: Tensor) -> Tensor: ...

    def __call__(self, x: Tensor) -> Tensor:
        require_tensor(self, x)
        if x.ndim < 2 or x.shape[1] != self._channels:
            raise ShapeError(f"{type(self).__name__} needs (batch, {self._channels}, ...), got {x.shape}.")
        result = self._normalised(_widened(x))
        if self.weight is not None:
            result = result * _along_channels(self.weight, x)
        if self.bias is not None:
            result = result + _along_channels(self.bias, x)
        return _narrowed(result, x)


class GroupNorm(_ChannelNorm):
    """Brings each group of channels in each sample to mean 0 and variance 1, then scales and shifts each channel."""

    def __init__(self, num_groups: int, num_channels: int, eps: float = 1e-5, affine: bool = True) -> None:
        if num_groups < 1 or num_channels % num_groups:
            raise ArgumentError(f"GroupNorm needs num_groups to divide {num_channels} channels, got {num_groups}.")
        super().__init__(num_channels, eps, affine)
        self.num_groups = num_groups

    def _normalised(self, x: Tensor) -> Tensor:
        groups = x.unflatten(1, (self.num_groups, self._channels // self.num_groups))
        return groups.layernorm(tuple(range(2, groups.ndim)), self.eps).flatten(1, 2)


class InstanceNorm(_ChannelNorm):
    """Brings each channel of each sample to mean 0 and variance 1, then scales and shifts it."""

    def __init__(self, num_features: int, eps: float = 1e-5, affine: bool = True) -> None:
        super().__init__(num_features, eps, affine)

    def _normalised(self, x: Tensor) -> Tensor:
        if math.prod(x.shape[2:]) == 1:
            raise ShapeError(f"InstanceNorm needs more than one value in each channel of a sample, got {x.shape}.")
        return x.layernorm(tuple(range(2, x.ndim)), self.eps)


class BatchNorm(_ChannelNorm):
    """Brings each channel of (batch, channels, ...) to mean 0 and variance 1, then scales and shifts it.

    In training mode it uses the batch's statistics, and moves `running_mean` and `running_var` towards them by
    `momentum` (None makes a plain average). Otherwise it uses the running ones. `num_features` may be given as `sz`.
    """

    # PyTorch and tinygrad order the last arguments differently, so those must be named.
    @also_spelled(sz="num_features")
    def __init__(
        self, num_features: int, eps: float = 1e-5, *, momentum: float | None = 0.1, affine: bool = True,
        track_running_stats: bool = True,
    ) -> None:  # fmt: skip
        super().__init__(num_features, eps, affine)
        self.momentum, self.track_running_stats = momentum, track_running_stats
        if track_running_stats:
            self.running_mean: Tensor = Statistic(Tensor.zeros(num_features))
            self.running_var: Tensor = Statistic(Tensor.ones(num_features))
            self.num_batches_tracked: Tensor = Statistic(Tensor.full((), 0, dtypes.int64))

    def _normalised(self, x: Tensor) -> Tensor:
        if self.track_running_stats and not Tensor.training:
            centred, variance = x - _along_channels(self.running_mean.detach(), x), _widened(self.running_var.detach())
        else:
            centred, variance = self._centred_with_variance(x)
        return centred * _along_channels((variance + self.eps).rsqrt(), x)

    def _centred_with_variance(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """By the batch's own statistics, which also move the running ones."""
        axes = (0, *range(2, x.ndim))
        count = math.prod(x.shape[axis] for axis in axes)
        if count == 1:
            raise ShapeError(f"BatchNorm needs more than one value in each channel of a batch, got {x.shape}.")
        mean = x.mean(axes)
        centred = x - _along_channels(mean, x)
        variance = centred.square().mean(axes)
        if self.track_running_stats and count != 0:
            if isinstance(count, int):
                unbiased = variance.detach() * (count / (count - 1))
            else:  # Dividing one size by another would read both, and tie the trace to them.
                unbiased = variance.detach() * count / (count - 1)
            self._track(mean.detach(), unbiased)
        return centred, variance

    def _track(self, mean: Tensor, variance: Tensor) -> None:
        # Nothing reads the statistics while training. Left lazy, they would keep every batch so far alive.
        Tensor.realize(self.running_mean, self.running_var, self.num_batches_tracked)
        self._update(mean, variance)

    @atomic()
    def _update(self, mean: Tensor, variance: Tensor) -> None:
        self.num_batches_tracked += 1
        share = 1 / self.num_batches_tracked if self.momentum is None else self.momentum
        for running, seen in ((self.running_mean, mean), (self.running_var, variance)):
            running.assign(running.detach() * (1 - share) + seen * share)


BatchNorm1d = BatchNorm2d = BatchNorm3d = BatchNorm
