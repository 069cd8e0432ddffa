"""Shapes, and the operators that only move elements."""

import math
from typing import Literal

import numpy as np

from treadle import ArgumentError, ShapeError, Tensor
from treadle.onnx.operators.axes import along, places, positive, take
from treadle.onnx.registry import operator
from treadle.onnx.values import Ints, OnnxValue, sizes_of


@operator("Identity", is_structural=True)
def identity(x: OnnxValue) -> OnnxValue:
    return x


@operator("Shape", is_structural=True)
def shape_of(x: OnnxValue, *, start: int = 0, end: int | None = None) -> OnnxValue:
    return OnnxValue(known=np.array(x.shape[start:end], np.int64))


@operator("Size", is_structural=True)
def size_of(x: OnnxValue) -> OnnxValue:
    return OnnxValue(known=np.array(math.prod(x.shape), np.int64))


@operator("Reshape")
def reshape(x: Tensor, shape: Ints, *, allowzero: int = 0) -> Tensor:
    return x.reshape([x.shape[axis] if size == 0 and not allowzero else size for axis, size in enumerate(shape)])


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


@operator("Expand")
def expand(x: Tensor, shape: Ints) -> Tensor:
    own = [1] * (len(shape) - x.ndim) + sizes_of(x)
    return x.expand([size if wanted == 1 else wanted for size, wanted in zip(own, [1] * (x.ndim - len(shape)) + shape)])


@operator("Tile")
def tile(x: Tensor, repeats: Ints) -> Tensor:
    return x.repeat(repeats)


@operator("Concat")
def concatenate(*parts: Tensor, axis: int) -> Tensor:
    return Tensor.cat(*parts, dim=axis)


@operator("Split")
def split_apart(
    x: Tensor, split: Ints | None = None, *, axis: int = 0, num_outputs: int | None = None, outputs: int
) -> tuple[Tensor, ...]:
    size, count = sizes_of(x)[positive(axis, x.ndim)], num_outputs or outputs
    most = -(-size // count)
    return x.split(split or [max(min(most, size - most * number), 0) for number in range(count)], axis)


@operator("Slice")
def cut(x: Tensor, starts: Ints, ends: Ints, axes: Ints | None = None, steps: Ints | None = None) -> Tensor:
    axes, steps = axes or list(range(len(starts))), steps or [1] * len(starts)
    for start, end, axis, step in zip(starts, ends, axes, steps, strict=True):
        # Going backwards from before the first element, Python takes nothing and ONNX takes that element.
        size = sizes_of(x)[positive(axis, x.ndim)]
        x = take(x, axis, slice(max(start, -size), end, max(-size - 1, min(step, size + 1))))
    return x


def _filled(x: Tensor, widths: list[tuple[int, int]], fill: OnnxValue | None) -> Tensor:
    if fill is None or fill.number is not None or 0 in fill.shape:
        return x.pad(widths, value=0 if fill is None or fill.number is None else fill.number)
    return x.ones_like("bool").pad(widths, value=False).where(x.pad(widths, value=0), fill.tensor.reshape(()))


@operator("Pad")
def pad(
    x: Tensor, pads: Ints, constant_value: OnnxValue | None = None, axes: Ints | None = None, *,
    mode: Literal["constant", "reflect", "edge", "wrap"] = "constant", value: float | None = None,
) -> Tensor:  # fmt: skip
    chosen = [positive(axis, x.ndim) for axis in (range(x.ndim) if axes is None else axes)]
    if len(pads) != 2 * len(chosen):
        raise ArgumentError(f"{len(chosen)} axes need {2 * len(chosen)} pads, got {pads}.")
    by_axis = dict(zip(chosen, zip(pads, pads[len(chosen) :])))
    widths = [by_axis.get(axis, (0, 0)) for axis in range(x.ndim)]
    if mode == "constant":
        return _filled(x, widths, constant_value if value is None else OnnxValue(known=np.array(value)))
    x = x.pad([(min(before, 0), min(after, 0)) for before, after in widths])
    widths = [(max(before, 0), max(after, 0)) for before, after in widths]
    if all(max(pair) < size for pair, size in zip(widths, sizes_of(x))):
        return x.pad(widths, mode={"reflect": "reflect", "edge": "replicate", "wrap": "circular"}[mode])
    for axis, size in enumerate(sizes_of(x)):
        x = take(x, axis, np.pad(np.arange(size), widths[axis], mode))
    return x


@operator("Trilu")
def triangle(x: Tensor, k: int = 0, *, upper: int = 1) -> Tensor:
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
