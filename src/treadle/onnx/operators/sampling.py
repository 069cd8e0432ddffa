"""Reading an image at positions that are data: grids, deformed kernels and regions."""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Literal, TypeAlias

from treadle import Tensor
from treadle.onnx.operators.axes import along, take
from treadle.onnx.operators.convolution import windows_over
from treadle.onnx.operators.widening import widened
from treadle.onnx.registry import operator
from treadle.onnx.sizes import sizes_of
from treadle.onnx.values import Ints, size_in

Taps: TypeAlias = list[tuple[Tensor, Tensor]]
"""Along one axis: whole positions, as floats, and their weights."""
GRID_MODES = {"linear": "bilinear", "cubic": "bicubic"}
"""Opset 20's names for the modes, and the older ones that `grid_sample` takes."""


def _taps(position: Tensor) -> Taps:
    base = position.floor()
    part = position - base
    return [(base, 1 - part), (base + 1, part)]


def _terms(x: Tensor, images: Tensor, taps: Sequence[Taps]) -> Iterator[Tensor]:
    """What each combination of taps adds, as (..., channels). `x` reads as zero outside."""
    pixels, sizes = x.permute(0, *range(2, x.ndim), 1), sizes_of(x)[2:]
    for corner in itertools.product(*taps):
        inside = functools.reduce(Tensor.bitwise_and, [(at >= 0) & (at < size) for (at, _), size in zip(corner, sizes)])
        values = pixels[(images, *(at.long().clamp(0, size - 1) for (at, _), size in zip(corner, sizes)))]
        weight = functools.reduce(Tensor.mul, [weight for _, weight in corner])
        yield inside.unsqueeze(-1).where(values, 0) * weight.unsqueeze(-1)


@operator("GridSample")
def grid_sample(
    x: Tensor, grid: Tensor, *, align_corners: int = 0,
    mode: Literal["nearest", "linear", "bilinear", "cubic", "bicubic"] = "linear",
    padding_mode: Literal["zeros", "border", "reflection"] = "zeros",
) -> Tensor:  # fmt: skip
    return x.grid_sample(grid, GRID_MODES.get(mode, mode), padding_mode, bool(align_corners)).cast(x.dtype)


@operator("DeformConv")
def deformed_convolve(
    x: Tensor, weight: Tensor, offset: Tensor, bias: Tensor | None = None, mask: Tensor | None = None, *,
    dilations: Ints | None = None, group: int = 1, kernel_shape: Ints | None = None, offset_group: int = 1,
    pads: Ints | None = None, strides: Ints | None = None,
) -> Tensor:  # fmt: skip
    (batch, _, *sizes), taps, plane = sizes_of(x), sizes_of(weight)[2:], sizes_of(offset)[2:]
    rank, images = len(sizes), batch * offset_group
    shifts = widened(offset).reshape(images, *taps, rank, *plane)
    positions = []  # For each spatial axis, where each tap of each window reads, as (images, *taps, *plane).
    for axis, origins in enumerate(windows_over(sizes, taps, strides, dilations, pads).origins(sizes)):
        spread = tuple(slice(None) if at % rank == axis else None for at in range(2 * rank))
        positions.append(take(shifts, 1 + rank, axis) + Tensor(origins)[spread])
    image_numbers = along(Tensor.arange(images), 0, 1 + 2 * rank)
    terms = _terms(x.reshape(images, -1, *sizes), image_numbers, [_taps(position) for position in positions])
    columns = functools.reduce(Tensor.add, terms).reshape(images, math.prod(taps) * math.prod(plane), -1)
    if mask is not None:
        columns = columns * mask.reshape(images, -1, 1)
    columns = columns.transpose(1, 2).reshape(batch, group, -1, math.prod(plane))
    y = (weight.reshape(group, -1, columns.shape[2]) @ columns).reshape(batch, -1, *plane)
    return (y if bias is None else y + along(bias, 1, y.ndim)).cast(x.dtype)


@operator("RoiAlign")
def align_regions(
    x: Tensor, rois: Tensor, batch_indices: Tensor, *,
    coordinate_transformation_mode: Literal["half_pixel", "output_half_pixel", ""] = "",
    mode: Literal["avg", "max"] = "avg", output_height: int = 1, output_width: int = 1, sampling_ratio: int = 0,
    spatial_scale: float = 1.0, opset: int,
) -> Tensor:  # fmt: skip
    """Samples lie along (region, bin row, bin column, row, column). Regions with fewer give the rest no weight."""
    is_shifted = coordinate_transformation_mode == "half_pixel" or (not coordinate_transformation_mode and opset >= 16)
    shift = 0.5 if is_shifted else 0.0
    corners = widened(rois).reshape(rois.shape[0], 1, 1, 1, 1, 4) * spatial_scale - shift
    taps, used, counts = [], [], []
    for axis, (bins, size) in enumerate(zip((output_height, output_width), sizes_of(x)[2:])):
        # A region is (left, top, right, bottom), so its columns come before its rows.
        start, extent = corners[..., 1 - axis], corners[..., 3 - axis] - corners[..., 1 - axis]
        step = (extent if is_shifted else extent.maximum(1)) / bins
        if sampling_ratio > 0:
            count, most = step.full_like(sampling_ratio), sampling_ratio
        else:
            count = step.ceil()
            most = size_in(count.flatten().pad((0, 1), value=1).max().long())
        sample = along(Tensor.arange(most), 3 + axis, 5)
        at = start + step * (along(Tensor.arange(bins), 1 + axis, 5) + (sample + 0.5) / count.maximum(1))
        is_near = (at >= -1) & (at <= size)
        taps.append([(place, is_near.where(weight, 0)) for place, weight in _taps(at.clamp(0, size - 1))])
        used.append(sample < count)
        counts.append(count.maximum(1))
    terms, is_used = _terms(x, along(batch_indices, 0, 5), taps), (used[0] & used[1]).unsqueeze(-1)
    if mode == "avg":
        y = is_used.where(functools.reduce(Tensor.add, terms), 0).sum((3, 4)) / (counts[0] * counts[1])[..., 0]
    else:
        peaks = is_used.where(functools.reduce(Tensor.maximum, terms), -math.inf).max((3, 4))
        y = is_used.any((3, 4)).where(peaks, 0)
    return y.permute(0, 3, 1, 2).cast(x.dtype)
