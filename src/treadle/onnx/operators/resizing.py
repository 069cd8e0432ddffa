"""Resize. Its taps and their weights depend only on sizes, so they are worked out on the host, an axis at a time."""

import math
from typing import Any, Literal, TypeAlias

import numpy as np

from treadle import ArgumentError, DType, Tensor, dtypes
from treadle.onnx.operators.axes import along, positive, take
from treadle.onnx.registry import operator
from treadle.onnx.values import Array, Ints, sizes_of

Transformation: TypeAlias = Literal[
    "half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric", "tf_half_pixel_for_nn",
    "tf_crop_and_resize",
]  # fmt: skip
Rounding: TypeAlias = Literal["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]
Policy: TypeAlias = Literal["stretch", "not_larger", "not_smaller"]


def _sources(mode: Transformation, size: int, at: Array, scale: float, start: float, end: float) -> Array:
    """Where in an axis of `size` the results numbered `at` lie, in the precision of `at`."""
    count, width = len(at), size * scale
    match mode:
        case "asymmetric":
            return at / scale
        case "tf_half_pixel_for_nn":
            return (at + 0.5) / scale
        case "align_corners":
            return at * (size - 1) / (count - 1) if count > 1 else at
        case "tf_crop_and_resize":
            return (start + (end - start) * (at / (count - 1) if count > 1 else at + 0.5)) * (size - 1)
        case "pytorch_half_pixel" if count == 1:
            return at
        case "half_pixel_symmetric":
            return size / 2 * (1 - count / width) + (at + 0.5) / scale - 0.5
    return (at + 0.5) / scale - 0.5


def _is_outside_crop(size: int, count: int, start: float, end: float) -> Array:
    """A region's ends are rounded to float32, so a source that is past the edge by no more than that is on it."""
    sources = _sources("tf_crop_and_resize", size, np.arange(count, dtype=np.float64), 1, start, end)
    slack = float(np.finfo(np.float32).eps) * max(abs(start), abs(end)) * (size - 1)
    return (sources < -slack) | (sources > size - 1 + slack)


def _interpolation_type(dtype: DType) -> DType:
    if dtype.is_float:
        return dtype.arithmetic
    return dtypes.float32 if dtype.itemsize <= 2 else dtypes.float64


def _nearest(x: Tensor, axis: int, sources: Array, rounding: Rounding) -> Tensor:
    # A position within 1e-6 of a half is a tie that rounding has moved.
    sources, half = sources.astype(np.float64), 0.5 + 1e-6
    if rounding in ("floor", "round_prefer_ceil"):
        positions = np.floor(sources + (0 if rounding == "floor" else half))
    else:
        positions = np.ceil(sources - (0 if rounding == "ceil" else half))
    size = sizes_of(x)[axis]
    positions, repeats = positions.clip(0, size - 1).astype(np.int64), len(sources) // size
    is_repetition = np.array_equal(positions, np.arange(size).repeat(repeats))
    return x.repeat_interleave(repeats, axis) if is_repetition else take(x, axis, positions)


def cubic_pieces(distance: Any, a: float) -> tuple[Any, Any]:
    """Keys's kernel: for distances up to 1, and from 1 to 2."""
    return ((a + 2) * distance - (a + 3)) * distance**2 + 1, a * (((distance - 5) * distance + 8) * distance - 4)


def _interpolated(x: Tensor, axis: int, sources: Array, cubic: float | None, stretch: float, is_cut: bool) -> Tensor:
    """`cubic` is the kernel's coefficient, or None for a linear one. With `is_cut`, taps outside count for nothing."""
    size, reach = sizes_of(x)[axis], math.ceil((1 if cubic is None else 2) * stretch)
    taps = np.floor(sources)[:, None] + np.arange(1 - reach, reach + 1)
    distance = np.abs(taps - sources[:, None]) / stretch
    if cubic is None:
        weights = (1 - distance).clip(0)
    else:
        weights = np.select([distance <= 1, distance < 2], cubic_pieces(distance, cubic))
    weights = weights * ((taps >= 0) & (taps < size)) if is_cut else weights
    weights = weights / weights.sum(1, keepdims=True)
    factors = Tensor(weights.reshape(*weights.shape, *[1] * (x.ndim - 1 - axis)), dtype=x.dtype)
    return (take(x, axis, taps.clip(0, size - 1).astype(np.int64)) * factors).sum(axis + 1)


def _targets(old: Ints, scales: Array | None, sizes: Ints | None, policy: Policy) -> list[tuple[int, float]]:
    """The new size and the scale of each axis."""
    given = sizes or ([] if scales is None else scales.tolist())
    if len(given) != len(old):
        raise ArgumentError(f"it needs a scale or a size for each of {len(old)} axes, got {given}.")
    if not sizes:
        return [(int(np.float32(size) * np.float32(scale)), scale) for size, scale in zip(old, given)]
    ratios = [new / size for new, size in zip(sizes, old)]
    if policy == "stretch":
        return list(zip(sizes, ratios))
    ratio = min(ratios) if policy == "not_larger" else max(ratios)
    return [(math.floor(size * ratio + 0.5), ratio) for size in old]


@operator("Resize", since=11)
def resize(
    x: Tensor, roi: Array | None = None, scales: Array | None = None, sizes: Ints | None = None, *, antialias: int = 0,
    axes: Ints | None = None, coordinate_transformation_mode: Transformation = "half_pixel",
    cubic_coeff_a: float = -0.75, exclude_outside: int = 0, extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: Policy = "stretch", mode: Literal["nearest", "linear", "cubic"] = "nearest",
    nearest_mode: Rounding = "round_prefer_floor",
) -> Tensor:  # fmt: skip
    chosen, old = [positive(axis, x.ndim) for axis in axes or range(x.ndim)], sizes_of(x)
    targets = _targets([old[axis] for axis in chosen], scales, sizes, keep_aspect_ratio_policy)
    is_cropped = coordinate_transformation_mode == "tf_crop_and_resize"
    regions = roi.reshape(2, -1).T.tolist() if is_cropped and roi is not None else [(0, 1)] * len(chosen)
    y = x if mode == "nearest" else x.cast(_interpolation_type(x.dtype))
    outside = []
    for axis, (count, scale), (start, end) in zip(chosen, targets, regions, strict=True):
        if (count, scale, start, end) == (old[axis], 1, 0, 1):
            continue
        # A scale is a float32. In float64, 3 / float32(0.6) falls just short of 5, and would pick element 4.
        at = np.arange(count, dtype=np.float32 if mode == "nearest" else np.float64)
        sources = _sources(coordinate_transformation_mode, old[axis], at, scale, start, end)
        if mode == "nearest":
            y = _nearest(y, axis, sources, nearest_mode)
        else:
            stretch = max(1, 1 / scale) if antialias else 1
            cubic = cubic_coeff_a if mode == "cubic" else None
            y = _interpolated(y, axis, sources, cubic, stretch, bool(exclude_outside))
        if is_cropped:
            outside.append(along(Tensor(_is_outside_crop(old[axis], count, start, end)), axis, x.ndim))
    for mask in outside:
        y = y.masked_fill(mask, extrapolation_value)
    return (y if x.dtype.is_float or mode == "nearest" else y.round()).cast(x.dtype)


@operator("Upsample")
def upsample(x: Tensor, scales: Array, *, mode: Literal["nearest", "linear"] = "nearest") -> Tensor:
    return resize(
        x, None, np.asarray(scales), coordinate_transformation_mode="asymmetric", mode=mode, nearest_mode="floor"
    )
