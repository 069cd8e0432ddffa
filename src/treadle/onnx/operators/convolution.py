"""Convolution and pooling, over any number of spatial axes."""

import math
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from treadle import ShapeError, Tensor
from treadle.onnx.errors import UnsupportedError
from treadle.onnx.operators.axes import along
from treadle.onnx.operators.shapes import transpose
from treadle.onnx.operators.widening import widened
from treadle.onnx.registry import operator
from treadle.onnx.sizes import Size, Sizes, are_fixed, sizes_of
from treadle.onnx.values import Ints

AutoPad: TypeAlias = Literal["NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"]


class Windows(NamedTuple):
    """Each field has an entry for each spatial axis."""

    taps: Ints
    strides: Ints
    dilations: Ints
    margins: list[tuple[int, int]]

    @property
    def spans(self) -> Ints:
        return [(taps - 1) * dilation + 1 for taps, dilation in zip(self.taps, self.dilations)]

    @property
    def padding(self) -> Ints:
        """The margins as the methods of `Tensor` take them: in one list, from the last axis back."""
        return [width for pair in reversed(self.margins) for width in pair]

    def origins(self, sizes: Sizes) -> list[Any]:
        """For each axis, where each tap of each window lies: (taps, windows), as an array unless a size varies."""
        arange: Any = np.arange if are_fixed(*sizes, *self.taps) else Tensor.arange
        return [
            arange(taps)[:, None] * dilation + arange(-before, size + after - span + 1, stride)
            for size, span, taps, stride, dilation, (before, after) in zip(
                sizes, self.spans, self.taps, self.strides, self.dilations, self.margins
            )
        ]


def _halves(total: int, auto_pad: AutoPad) -> tuple[int, int]:
    return (total // 2, total - total // 2) if auto_pad == "SAME_UPPER" else (total - total // 2, total // 2)


def _same_padding(size: Size, stride: int, span: int) -> Size:
    total = span - 1 - (size - 1) % stride
    return total if span >= stride else max(0, total)


def windows_over(
    sizes: Ints,
    taps: Ints,
    strides: Ints | None,
    dilations: Ints | None,
    pads: Ints | None,
    auto_pad: AutoPad = "NOTSET",
) -> Windows:
    rank = len(sizes)
    pads = pads if pads and auto_pad == "NOTSET" else [0] * 2 * rank
    windows = Windows(taps, strides or [1] * rank, dilations or [1] * rank, list(zip(pads, pads[rank:])))
    if len(pads) != 2 * rank or any(len(field) != rank for field in windows):
        raise ShapeError(f"the kernel {taps}, and its strides, dilations and pads, must fit {rank} spatial axes.")
    if auto_pad.startswith("SAME"):
        totals = [_same_padding(*each) for each in zip(sizes, windows.strides, windows.spans)]
        return windows._replace(margins=[_halves(total, auto_pad) for total in totals])
    return windows


@operator("Conv")
def convolve(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, *, auto_pad: AutoPad = "NOTSET", group: int = 1,
    dilations: Ints | None = None, kernel_shape: Ints | None = None, pads: Ints | None = None,
    strides: Ints | None = None,
) -> Tensor:  # fmt: skip
    windows = windows_over(sizes_of(x)[2:], sizes_of(weight)[2:], strides, dilations, pads, auto_pad)
    if not are_fixed(*windows.padding):
        return x.pad(windows.padding).conv2d(weight, bias, group, windows.strides, windows.dilations)
    return x.conv2d(weight, bias, group, windows.strides, windows.dilations, windows.padding)


@operator("ConvTranspose")
def convolve_transposed(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, *, auto_pad: AutoPad = "NOTSET", group: int = 1,
    dilations: Ints | None = None, kernel_shape: Ints | None = None, output_padding: Ints | None = None,
    output_shape: Ints | None = None, pads: Ints | None = None, strides: Ints | None = None,
) -> Tensor:  # fmt: skip
    sizes = sizes_of(x)[2:]
    windows = windows_over(sizes, sizes_of(weight)[2:], strides, dilations, pads, auto_pad)
    whole = x.conv_transpose2d(weight, None, group, windows.strides, windows.dilations, 0, output_padding or 0)
    if output_shape or auto_pad.startswith("SAME"):
        strided = [size * step for size, step in zip(sizes, windows.strides)]
        wanted = output_shape[-len(sizes) :] if output_shape else strided
        totals = [size - own for size, own in zip(sizes_of(whole)[2:], wanted)]
        windows = windows._replace(margins=[_halves(total, auto_pad) if total > 0 else (0, total) for total in totals])
    y = whole.pad([-width for width in windows.padding])
    return y if bias is None else y + along(bias, 1, y.ndim)


@operator("Col2Im")
def fold(
    columns: Tensor, image_shape: Ints, block_shape: Ints, *, dilations: Ints | None = None, pads: Ints | None = None,
    strides: Ints | None = None,
) -> Tensor:  # fmt: skip
    windows, rank = windows_over(image_shape, block_shape, strides, dilations, pads), len(image_shape)
    padded = [size + sum(pair) for size, pair in zip(image_shape, windows.margins)]
    # Where each tap of each window lies in the flattened, padded image, as (*taps, *windows).
    positions = np.zeros([1] * 2 * rank, np.int64)
    for axis, origins in enumerate(windows.origins(image_shape)):
        others = [each for each in range(2 * rank) if each % rank != axis]
        positions = positions * padded[axis] + np.expand_dims(origins + windows.margins[axis][0], others)
    terms = columns.reshape(columns.shape[0], -1, positions.size)
    image = Tensor.zeros(*terms.shape[:2], math.prod(padded), dtype=columns.dtype)
    image = image.scatter(2, Tensor(positions.ravel()).expand(terms.shape), terms, "add")
    return image.unflatten(2, padded).pad([-width for width in windows.padding])


def _rounds_up(ceil_mode: int, auto_pad: AutoPad) -> bool:
    """Automatic padding settles the number of windows, so it overrides `ceil_mode`."""
    return bool(ceil_mode) and auto_pad == "NOTSET"


def _averages(x: Tensor, windows: Windows, rounds_up: bool, counts_padding: bool) -> Tensor:
    return x.avg_pool2d(windows.taps, windows.strides, windows.dilations, windows.padding, rounds_up, counts_padding)


@operator("AveragePool")
def average_pool(
    x: Tensor, *, kernel_shape: Ints, auto_pad: AutoPad = "NOTSET", ceil_mode: int = 0, count_include_pad: int = 0,
    dilations: Ints | None = None, pads: Ints | None = None, strides: Ints | None = None,
) -> Tensor:  # fmt: skip
    windows = windows_over(sizes_of(x)[2:], kernel_shape, strides, dilations, pads, auto_pad)
    y = _averages(x, windows, _rounds_up(ceil_mode, auto_pad), bool(count_include_pad))
    # Taps past the padding do not count in PyTorch and ONNX Runtime, but do in ONNX's own tests. PyTorch has no
    # dilation here, so it does not settle what a dilated model means.
    if count_include_pad and max(windows.dilations) > 1 and y.shape != _averages(x, windows, False, True).shape:
        raise UnsupportedError("runtimes disagree on count_include_pad for a dilated window that ceil_mode cuts short.")
    return y


@operator("LpPool")
def norm_pool(
    x: Tensor, *, kernel_shape: Ints, auto_pad: AutoPad = "NOTSET", ceil_mode: int = 0, dilations: Ints | None = None,
    p: int = 2, pads: Ints | None = None, strides: Ints | None = None,
) -> Tensor:  # fmt: skip
    windows = windows_over(sizes_of(x)[2:], kernel_shape, strides, dilations, pads, auto_pad)
    powers = widened(x).abs() ** p
    counts = sizes_of(_averages(powers[:1, :1].ones_like(), windows, _rounds_up(ceil_mode, auto_pad), True))[2:]
    # Zeros to the end of the last window, so that each average is over a whole kernel.
    margins = [
        (before, (count - 1) * stride + span - size - before)
        for count, stride, span, size, (before, _) in zip(
            counts, windows.strides, windows.spans, sizes_of(x)[2:], windows.margins
        )
    ]
    sums = _averages(powers, windows._replace(margins=margins), False, True) * math.prod(kernel_shape)
    return (sums ** (1 / p)).cast(x.dtype)


@operator("MaxPool")
def max_pool(
    x: Tensor, *, kernel_shape: Ints, auto_pad: AutoPad = "NOTSET", ceil_mode: int = 0, dilations: Ints | None = None,
    pads: Ints | None = None, storage_order: int = 0, strides: Ints | None = None, outputs: int,
) -> tuple[Tensor, ...]:  # fmt: skip
    batch, channels, *sizes = sizes_of(x)
    windows = windows_over(sizes, kernel_shape, strides, dilations, pads, auto_pad)
    if outputs == 1 and not are_fixed(*windows.padding):
        return (x.pad(windows.padding, value=x.dtype.min).max_pool2d(windows.taps, windows.strides, windows.dilations),)
    rounds_up = _rounds_up(ceil_mode, auto_pad)
    y, positions = x.max_pool2d(
        windows.taps, windows.strides, windows.dilations, windows.padding, rounds_up, return_indices=True
    )
    if storage_order:
        column_major = transpose(Tensor.arange(math.prod(sizes)).reshape(sizes[::-1]))
        positions = column_major.flatten()[positions]
    planes = Tensor.arange(batch * channels, dtype="int64").reshape(batch, channels, *[1] * len(sizes))
    return y, planes * math.prod(sizes) + positions


@operator("MaxUnpool")
def max_unpool(
    x: Tensor, indices: Tensor, output_shape: Sizes | None = None, *, kernel_shape: Ints, pads: Ints | None = None,
    strides: Ints | None = None,
) -> Tensor:  # fmt: skip
    batch, channels, *sizes = sizes_of(x)
    windows = windows_over(sizes, kernel_shape, strides, None, pads)
    plane = [
        (size - 1) * step + taps - sum(pair)
        for size, step, taps, pair in zip(sizes, windows.strides, kernel_shape, windows.margins)
    ]
    shape = output_shape or [batch, channels, *plane]
    return Tensor.zeros(math.prod(shape), dtype=x.dtype).scatter(0, indices.flatten(), x.flatten()).reshape(shape)


@operator("GlobalAveragePool")
def global_average(x: Tensor) -> Tensor:
    return x.mean(list(range(2, x.ndim)), keepdim=True)


@operator("GlobalMaxPool")
def global_maximum(x: Tensor) -> Tensor:
    return x.max(list(range(2, x.ndim)), keepdim=True)


@operator("GlobalLpPool")
def global_norm(x: Tensor, *, p: int = 2) -> Tensor:
    return ((widened(x).abs() ** p).sum(list(range(2, x.ndim)), keepdim=True) ** (1 / p)).cast(x.dtype)
