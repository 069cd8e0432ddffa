"""Shapes, and the operators that only move elements."""

import math
from typing import Literal

import numpy as np

from treadle import ArgumentError, ShapeError, Tensor
from treadle.onnx.operators.axes import along, places, positive, take
from treadle.onnx.registry import operator
from treadle.onnx.sizes import Size, Sizes, is_always, sizes_of
from treadle.onnx.values import Ints, OnnxValue

LONGEST_STEP = 2**40
"""A longer step also takes one element of any axis, and could overflow an index."""


@operator("Identity", is_structural=True)
def identity(x: OnnxValue) -> OnnxValue:
    return x


@operator("Shape", is_structural=True)
def shape_of(x: OnnxValue, *, start: int = 0, end: int | None = None) -> OnnxValue:
    return OnnxValue.of_sizes(x.shape[start:end])


@operator("Size", is_structural=True)
def size_of(x: OnnxValue) -> OnnxValue:
    return OnnxValue.of_sizes(math.prod(x.shape))


def with_copied_sizes(shape: Sizes, old: Sizes) -> Sizes:
    """A 0 stands for the old size of its axis. A size is not compared with 0 where that would change nothing."""
    return [
        old[axis] if axis < len(old) and (is_always(size, old[axis]) or size == 0) else size
        for axis, size in enumerate(shape)
    ]


@operator("Reshape")
def reshape(x: Tensor, shape: Sizes, *, allowzero: int = 0) -> Tensor:
    if not allowzero and any(is_always(size, 0) for size in shape[x.ndim :]):
        raise ShapeError(f"a 0 in {shape} copies a size that the shape {x.shape} lacks.")
    return x.reshape(shape if allowzero else with_copied_sizes(shape, sizes_of(x)))


@operator("Flatten")
def flatten(x: Tensor, *, axis: int = 1) -> Tensor:
    sizes = sizes_of(x)
    axis = axis if axis == x.ndim else positive(axis, x.ndim)
    return x.reshape(math.prod(sizes[:axis]), math.prod(sizes[axis:]))


@operator("Squeeze")
def squeeze(x: Tensor, axes: Ints | None = None) -> Tensor:
    sizes = sizes_of(x)
    dropped = [positive(axis, x.ndim) for axis in axes] if axes else [at for at, size in enumerate(sizes) if size == 1]
    if any(sizes[axis] != 1 for axis in dropped):
        raise ShapeError(f"axes {axes} of shape {x.shape} are not all of size 1.")
    return x.reshape([size for axis, size in enumerate(sizes) if axis not in dropped])


@operator("Unsqueeze")
def unsqueeze(x: Tensor, axes: Ints) -> Tensor:
    sizes = sizes_of(x)
    for axis in sorted(positive(axis, x.ndim + len(axes)) for axis in axes):
        sizes.insert(axis, 1)
    return x.reshape(sizes)


@operator("Transpose")
def transpose(x: Tensor, *, perm: Ints | None = None) -> Tensor:
    return x.permute(perm or list(range(x.ndim))[::-1])


def _expanded(size: Size, wanted: Size) -> Size:
    """A `wanted` size of 1 keeps the old one. A size is not compared with 1 where that would change nothing."""
    if is_always(size, wanted) or (not is_always(size, 1) and wanted == 1):
        return size
    return wanted


@operator("Expand")
def expand(x: Tensor, shape: Sizes) -> Tensor:
    own, asked = [1] * (len(shape) - x.ndim) + sizes_of(x), [1] * (x.ndim - len(shape)) + shape
    sizes = list(map(_expanded, own, asked))
    return x if len(sizes) == x.ndim and all(map(is_always, sizes, own)) else x.expand(sizes)


@operator("Tile")
def tile(x: Tensor, repeats: Sizes) -> Tensor:
    return x.repeat(repeats)


@operator("Concat")
def concatenate(*parts: Tensor, axis: int) -> Tensor:
    return Tensor.cat(*parts, dim=axis)


@operator("Split")
def split_apart(
    x: Tensor, split: Sizes | None = None, *, axis: int = 0, num_outputs: int | None = None, outputs: int
) -> tuple[Tensor, ...]:
    size, count = sizes_of(x)[positive(axis, x.ndim)], num_outputs or outputs
    most = -(-size // count)
    return x.split(split or [max(min(most, size - most * number), 0) for number in range(count)], axis)


def slice_of(start: Size, end: Size, step: int, size: Size) -> slice:
    if step < 0:
        start = max(start, -size)  # From before the first element, Python takes nothing and ONNX takes that element.
    return slice(start, end, max(-LONGEST_STEP, min(step, LONGEST_STEP)))


@operator("Slice")
def cut(x: Tensor, starts: Sizes, ends: Sizes, axes: Ints | None = None, steps: Ints | None = None) -> Tensor:
    axes, steps = axes or list(range(len(starts))), steps or [1] * len(starts)
    for start, end, axis, step in zip(starts, ends, axes, steps, strict=True):
        x = take(x, axis, slice_of(start, end, step, sizes_of(x)[positive(axis, x.ndim)]))
    return x


def _filled(x: Tensor, widths: list[tuple[int, int]], fill: OnnxValue | None) -> Tensor:
    if fill is None or 0 in fill.shape:
        return x.pad(widths, value=0)
    if fill.number is not None:
        return x.pad(widths, value=fill.number)
    return x.ones_like("bool").pad(widths, value=False).where(x.pad(widths, value=0), fill.tensor.reshape(()))


def _sources(positions: Tensor, size: Size, mode: str) -> Tensor:
    """Where in an axis of `size` the padded `positions` come from."""
    if size == 0:
        raise ShapeError(f"an empty axis cannot be padded in the mode {mode!r}.")
    if mode == "wrap":
        return positions % size
    if mode == "edge" or size == 1:
        return positions.clamp(0, size - 1)
    return size - 1 - (positions % (2 * size - 2) - (size - 1)).abs()


@operator("Pad")
def pad(
    x: Tensor, pads: Sizes, constant_value: OnnxValue | None = None, axes: Ints | None = None, *,
    mode: Literal["constant", "reflect", "edge", "wrap"] = "constant", value: float | None = None,
) -> Tensor:  # fmt: skip
    chosen = [positive(axis, x.ndim) for axis in (range(x.ndim) if axes is None else axes)]
    if len(pads) != 2 * len(chosen):
        raise ArgumentError(f"{len(chosen)} axes need {2 * len(chosen)} pads, got {pads}.")
    by_axis = dict(zip(chosen, zip(pads, pads[len(chosen) :])))
    widths = [by_axis.get(axis, (0, 0)) for axis in range(x.ndim)]
    if mode == "constant":
        return _filled(x, widths, constant_value if value is None else OnnxValue(known=np.array(value)))
    return _extended(x, widths, mode)


def _extended(x: Tensor, widths: list[tuple[int, int]], mode: str) -> Tensor:
    """`x`, cropped by the negative widths, and then padded with its own elements."""
    x = x.pad([(min(before, 0), min(after, 0)) for before, after in widths])
    widths = [(max(before, 0), max(after, 0)) for before, after in widths]
    # `Tensor.pad` cannot reflect a margin that is as long as its axis, so such margins are gathered.
    if all(not width or width < size for pair, size in zip(widths, sizes_of(x)) for width in pair):
        return x.pad(widths, mode={"reflect": "reflect", "edge": "replicate", "wrap": "circular"}[mode])
    for axis, (size, (before, after)) in enumerate(zip(sizes_of(x), widths)):
        if before or after:
            x = take(x, axis, _sources(Tensor.arange(-before, size + after, dtype="int64"), size, mode))
    return x


@operator("Trilu")
def triangle(x: Tensor, k: Size = 0, *, upper: int = 1) -> Tensor:
    return x.triu(k) if upper else x.tril(k)


_CHANNELS = {"DCR": "(y x c)", "CRD": "(c y x)"}


@operator("DepthToSpace")
def depth_to_space(x: Tensor, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR") -> Tensor:
    return x.rearrange(f"n {_CHANNELS[mode]} h w -> n c (h y) (w x)", y=blocksize, x=blocksize)


@operator("SpaceToDepth")
def space_to_depth(x: Tensor, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR") -> Tensor:
    return x.rearrange(f"n c (h y) (w x) -> n {_CHANNELS[mode]} h w", y=blocksize, x=blocksize)


@operator("ReverseSequence")
def reverse_sequence(x: Tensor, lengths: Tensor, *, batch_axis: int = 1, time_axis: int = 0) -> Tensor:
    times, ends = places(x, time_axis), along(lengths, batch_axis, x.ndim)
    return x.gather(time_axis, (times < ends).where(ends - 1 - times, times).expand(x.shape))
