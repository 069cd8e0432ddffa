"""Convolution layers. Inputs are (batch, channels, *space), or the same without the batch."""

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar

from treadle import ArgumentError, ShapeError, Tensor
from treadle.nn.initial import as_sizes, require_tensor, uniform_parameter

PerAxis = int | Sequence[int]
"""One size for all spatial axes, or one for each."""

PADDING_MODES = ("zeros", "reflect", "replicate", "circular")


def _flat_sides(pairs: list[tuple[int, int]]) -> tuple[int, ...]:
    """A (before, after) for each axis, as `pad` takes them: in one list, from the last axis back."""
    return tuple(itertools.chain.from_iterable(reversed(pairs)))


class _Convolution(ABC):
    _rank: ClassVar[int]
    """How many spatial axes an integer `kernel_size` stands for."""

    def __init__(
        self, channels: tuple[int, int], kernel_size: PerAxis, stride: PerAxis, dilation: PerAxis, groups: int
    ) -> None:
        self.kernel_size = as_sizes(kernel_size, self._rank)
        self._per_axis("kernel_size", self.kernel_size, least=1)
        self.stride = self._per_axis("stride", stride, least=1)
        self.dilation = self._per_axis("dilation", dilation, least=1)
        if groups < 1 or any(count % groups for count in channels):
            raise ArgumentError(
                f"{type(self).__name__} needs groups to divide in_channels and out_channels, "
                f"got {groups} groups for {channels[0]} and {channels[1]}."
            )
        self.groups = groups

    def _per_axis(self, name: str, value: PerAxis, least: int, per_side: bool = False) -> tuple[int, ...]:
        """`value` as a checked size for each spatial axis. With `per_side` it may also have two for each."""
        rank = len(self.kernel_size)
        sizes = as_sizes(value, rank)
        if len(sizes) not in (rank, 2 * rank if per_side else rank) or any(size < least for size in sizes):
            raise ArgumentError(
                f"{type(self).__name__} needs {name} to be 1 or {rank} integers of {least} or more, got {value}."
            )
        return sizes

    def _make_parameters(self, leading: int, grouped: int, out_channels: int, bias: bool) -> None:
        shape = (leading, grouped // self.groups, *self.kernel_size)
        self.weight = uniform_parameter(math.prod(shape[1:]), *shape)
        self.bias = uniform_parameter(math.prod(shape[1:]), out_channels) if bias else None

    @abstractmethod
    def _convolve(self, batch: Tensor) -> Tensor: ...

    def __call__(self, x: Tensor) -> Tensor:
        require_tensor(self, x)
        rank = len(self.kernel_size)
        if x.ndim not in (rank + 1, rank + 2):
            raise ShapeError(
                f"{type(self).__name__} needs {rank + 2} axes, or {rank + 1} with no batch, got {x.shape}."
            )
        return self._convolve(x) if x.ndim == rank + 2 else self._convolve(x.unsqueeze(0)).squeeze(0)


class _Direct(_Convolution):
    def __init__(
        self, in_channels: int, out_channels: int, kernel_size: PerAxis, stride: PerAxis = 1,
        padding: PerAxis | str = 0, dilation: PerAxis = 1, groups: int = 1, bias: bool = True,
        padding_mode: str = "zeros",
    ) -> None:  # fmt: skip
        super().__init__((in_channels, out_channels), kernel_size, stride, dilation, groups)
        if padding_mode not in PADDING_MODES:
            raise ArgumentError(f"padding_mode must be one of {', '.join(PADDING_MODES)}, got {padding_mode!r}.")
        self.padding_mode = padding_mode
        if isinstance(padding, str):
            self.padding = self._named_padding(padding)
        else:
            self.padding = self._per_axis("padding", padding, least=0, per_side=True)
        self._make_parameters(out_channels, in_channels, out_channels, bias)

    def _named_padding(self, name: str) -> tuple[int, ...]:
        if name.lower() == "valid":
            return (0,) * len(self.kernel_size)
        if name.lower() != "same":
            raise ArgumentError(f"{type(self).__name__} needs padding to be sizes, 'same' or 'valid', got {name!r}.")
        if set(self.stride) != {1}:
            raise ArgumentError(f"{type(self).__name__} with padding='same' needs a stride of 1, got {self.stride}.")
        lost = [spacing * (size - 1) for size, spacing in zip(self.kernel_size, self.dilation)]
        return _flat_sides([(total // 2, total - total // 2) for total in lost])

    def _convolve(self, batch: Tensor) -> Tensor:
        padding: PerAxis = self.padding
        if self.padding_mode != "zeros":
            is_per_side = len(self.padding) > len(self.kernel_size)
            sides = self.padding if is_per_side else _flat_sides([(size, size) for size in self.padding])
            batch, padding = batch.pad(sides, mode=self.padding_mode), 0
        return batch.conv2d(self.weight, self.bias, self.groups, self.stride, self.dilation, padding)


class Conv1d(_Direct):
    """A convolution over (batch, channels, length). The arguments are those of `Conv2d`."""

    _rank = 1


class Conv2d(_Direct):
    """A convolution over (batch, channels, height, width). `weight` is (out_channels, in_channels / groups, *kernel).

    `padding` is one size, one for each axis, (left, right, top, bottom), "same" or "valid". `padding_mode` is "zeros",
    "reflect", "replicate" or "circular". A `kernel_size` of another length convolves over that many axes.
    """

    _rank = 2


class Conv3d(_Direct):
    """A convolution over (batch, channels, depth, height, width). The arguments are those of `Conv2d`."""

    _rank = 3


class _Transposed(_Convolution):
    # PyTorch and tinygrad order the last arguments differently, so those must be named.
    def __init__(
        self, in_channels: int, out_channels: int, kernel_size: PerAxis, stride: PerAxis = 1, padding: PerAxis = 0,
        output_padding: PerAxis = 0, *, dilation: PerAxis = 1, groups: int = 1, bias: bool = True,
    ) -> None:  # fmt: skip
        super().__init__((in_channels, out_channels), kernel_size, stride, dilation, groups)
        if isinstance(padding, str):
            raise ArgumentError(f"{type(self).__name__} needs padding to be sizes, got {padding!r}.")
        self.padding = self._per_axis("padding", padding, least=0, per_side=True)
        self.output_padding = self._per_axis("output_padding", output_padding, least=0)
        self._make_parameters(in_channels, out_channels, out_channels, bias)

    def _convolve(self, batch: Tensor) -> Tensor:
        return batch.conv_transpose2d(
            self.weight, self.bias, self.groups, self.stride, self.dilation, self.padding, self.output_padding
        )


class ConvTranspose1d(_Transposed):
    """The transpose of `Conv1d`. The arguments are those of `ConvTranspose2d`."""

    _rank = 1


class ConvTranspose2d(_Transposed):
    """The transpose of `Conv2d`, which `stride` enlarges. `weight` is (in_channels, out_channels / groups, *kernel).

    `output_padding` lengthens the end of each axis, to choose among the sizes that `Conv2d` would shrink alike.
    """

    _rank = 2


class ConvTranspose3d(_Transposed):
    """The transpose of `Conv3d`. The arguments are those of `ConvTranspose2d`."""

    _rank = 3
