"""Resize, an axis at a time. Where its sizes are fixed, the taps and their weights are tables made on the host."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, TypeAlias

import numpy as np

from treadle import ArgumentError, Context, DType, Tensor, dtypes
from treadle.onnx.operators.axes import along, positive, take
from treadle.onnx.registry import operator
from treadle.onnx.sizes import EXACT_IN_FLOATS, Size, Sizes, are_fixed, is_always, scalar_of, sizes_of
from treadle.onnx.values import HOST, Array, Ints, OnnxValue, size_in

Transformation: TypeAlias = Literal[
    "half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric", "tf_half_pixel_for_nn",
    "tf_crop_and_resize",
]  # fmt: skip
Rounding: TypeAlias = Literal["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]
Policy: TypeAlias = Literal["stretch", "not_larger", "not_smaller"]
LONGEST_RATIO = 4096
"""The greatest numerator of a scale that is applied to a size exactly. That of float32(0.6) is in the millions."""
TIE_SLACK = 1e-6
"""A position within this of a half is a tie that rounding has moved."""
Real: TypeAlias = float | Tensor
"""A float64, which is a tensor if it varies."""


def _real(size: Size) -> Real:
    return float(size) if are_fixed(size) else scalar_of(size, dtypes.float64)


@dataclass(frozen=True)
class _Axis:
    """`size` elements become `count`. A crop takes them from `start` to `end`, as parts of the whole."""

    size: Size
    count: Size
    scale: Real
    mode: Transformation
    start: float = 0
    end: float = 1

    @property
    def is_fixed(self) -> bool:
        return are_fixed(self.size, self.count, self.scale)

    def tables(self, make: Callable[[], tuple[Tensor, ...]]) -> tuple[Array | Tensor, ...]:
        """The results of `make`: as arrays, computed now, unless they vary."""
        if not self.is_fixed:
            return make()
        with Context(DEV=HOST):
            return tuple(each.numpy() for each in make())

    def sources(self, dtype: DType) -> Tensor:
        """Where in the old axis each result lies, computed in `dtype`."""

        def rounded(number: Real) -> Real:
            return number.cast(dtype) if isinstance(number, Tensor) else number

        at, scale = Tensor.arange(self.count).cast(dtype), rounded(self.scale)
        match self.mode:
            case "asymmetric":
                return at / scale
            case "tf_half_pixel_for_nn":
                return (at + 0.5) / scale
            case "align_corners":
                return at * (self.size - 1) / (self.count - 1) if self.count > 1 else at
            case "tf_crop_and_resize":
                parts = at / (self.count - 1) if self.count > 1 else at + 0.5
                return (self.start + (self.end - self.start) * parts) * (self.size - 1)
            case "pytorch_half_pixel" if self.count == 1:
                return at
            case "half_pixel_symmetric":
                size = _real(self.size)
                return rounded(size / 2 * (1 - _real(self.count) / (size * self.scale))) + (at + 0.5) / scale - 0.5
        return (at + 0.5) / scale - 0.5


def _is_outside_crop(axis: _Axis) -> tuple[Tensor]:
    """A region's ends are rounded to float32, so a source that is past the edge by no more than that is on it."""
    sources, last = axis.sources(dtypes.float64), _real(axis.size - 1)
    slack = float(np.finfo(np.float32).eps) * max(abs(axis.start), abs(axis.end)) * last
    return ((sources < -slack) | (sources > last + slack),)


def _interpolation_type(dtype: DType) -> DType:
    if dtype.is_float:
        return dtype.arithmetic
    return dtypes.float32 if dtype.itemsize <= 2 else dtypes.float64


def _repeats(axis: _Axis, rounding: Rounding) -> int | None:
    """How often each element is taken, if a whole scale just repeats them whatever the size."""
    is_centred = axis.mode in ("half_pixel", "pytorch_half_pixel") and rounding.startswith("round")
    is_regular = is_centred or (axis.mode, rounding) == ("asymmetric", "floor")
    if not (is_regular and isinstance(axis.scale, float) and axis.scale.is_integer()):
        return None
    # In a longer axis, float32 could round a source across the edge between two elements.
    longest = EXACT_IN_FLOATS // 8 if is_centred else EXACT_IN_FLOATS
    repeats = int(axis.scale)
    return repeats if is_always(axis.count, axis.size * repeats) and axis.count <= longest else None


def _rounded_to_whole(sources: Tensor, rounding: Rounding) -> Tensor:
    match rounding:
        case "floor":
            return sources.floor()
        case "ceil":
            return sources.ceil()
        case "round_prefer_ceil":
            return (sources + (0.5 + TIE_SLACK)).floor()
        case "round_prefer_floor":
            return (sources - (0.5 + TIE_SLACK)).ceil()


def _nearest(x: Tensor, number: int, axis: _Axis, rounding: Rounding) -> Tensor:
    def positions() -> tuple[Tensor]:
        # A scale is a float32. In float64, 3 / float32(0.6) falls just short of 5, and would pick element 4.
        nearest = _rounded_to_whole(axis.sources(dtypes.float32).double(), rounding)
        return (nearest.long().clamp(0, axis.size - 1),)

    if not axis.is_fixed and (repeats := _repeats(axis, rounding)):
        return x.repeat_interleave(repeats, number)
    (taken,) = axis.tables(positions)
    if axis.is_fixed and np.array_equal(taken, np.arange(axis.size).repeat(axis.count // axis.size)):
        return x.repeat_interleave(axis.count // axis.size, number)
    return take(x, number, taken)


def _cubic(distance: Tensor, a: float) -> Tensor:
    """Keys's kernel, with the coefficient `a`."""
    near = ((a + 2) * distance - (a + 3)) * distance**2 + 1
    far = a * (((distance - 5) * distance + 8) * distance - 4)
    return (distance <= 1).where(near, (distance < 2).where(far, 0))


def _interpolated(
    x: Tensor, number: int, axis: _Axis, cubic: float | None, antialias: bool, exclude_outside: bool
) -> Tensor:
    """`cubic` is the coefficient of a cubic kernel, or None for a linear one. Antialiasing stretches the kernel."""
    stretch: Real = 1
    reach = 1 if cubic is None else 2
    if antialias and isinstance(axis.scale, Tensor):
        stretch = (1 / axis.scale).maximum(1)
        reach = size_in((stretch * reach).ceil().long())
    elif antialias:
        stretch = max(1, 1 / axis.scale)
        reach = math.ceil(reach * stretch)

    def taps_and_weights() -> tuple[Tensor, Tensor]:
        sources = axis.sources(dtypes.float64).unsqueeze(1)
        taps = sources.floor() + Tensor.arange(1 - reach, reach + 1)
        distance = (taps - sources).abs() / stretch
        weights = (1 - distance).maximum(0) if cubic is None else _cubic(distance, cubic)
        if exclude_outside:
            weights = weights * ((taps >= 0) & (taps < axis.size))
        return taps.long().clamp(0, axis.size - 1), weights / weights.sum(1, keepdim=True)

    taps, weights = axis.tables(taps_and_weights)
    factors = Tensor(weights.reshape(*weights.shape, *[1] * (x.ndim - 1 - number)), dtype=x.dtype)
    return (take(x, number, taps) * factors).sum(number + 1)


def _scales(scales: OnnxValue) -> list[Real]:
    """A scale of 1 is told from the others, since its axis is left as it is."""
    if scales.known is not None:
        return [float(each) for each in scales.array().flat]
    tensors = list(scales.tensor.detach().double().flatten())
    if scales.is_data:
        return [1.0 if size_in((each == 1).long()) else each for each in tensors]
    return [float(own) if are_fixed(own) else each for own, each in zip(scales.read().objects.flat, tensors)]


def _scaled(size: Size, scale: Real) -> Size:
    """The product in float32, rounded down."""
    if isinstance(scale, Tensor):
        return size_in((scale.float() * size).long())
    if scale == 1:
        return size
    if are_fixed(size):
        return int(np.float32(size) * np.float32(scale))
    dividend, divisor = scale.as_integer_ratio()
    if 0 < dividend < LONGEST_RATIO and size * dividend <= EXACT_IN_FLOATS:
        return size * dividend // divisor
    return size_in((scalar_of(size, dtypes.float32) * scale).long())


def _ratio(new: Size, old: Size) -> Real:
    """`new / old`, as a plain number wherever the trace can tell that it is one."""
    if not are_fixed(old) and old > 0:
        times = new // old
        if are_fixed(times) and is_always(times * old, new):
            return float(times)
    return 1.0 if old and new == old else _real(new) / _real(old)


def _targets(old: Sizes, scales: OnnxValue | None, sizes: Sizes | None, policy: Policy) -> list[tuple[Size, Real]]:
    """The new size and the scale of each axis."""
    factors = [] if sizes or scales is None else _scales(scales)
    if len(sizes or factors) != len(old):
        raise ArgumentError(f"it needs a scale or a size for each of {len(old)} axes, got {sizes or factors}.")
    if not sizes:
        return [(_scaled(size, scale), scale) for size, scale in zip(old, factors)]
    if policy == "stretch":
        return [(new, _ratio(new, size)) for new, size in zip(sizes, old)]
    return _keeping_aspect_ratio(old, sizes, policy)


def _keeping_aspect_ratio(old: Sizes, sizes: Sizes, policy: Policy) -> list[tuple[Size, Real]]:
    """Every axis takes the least of the ratios `sizes / old`, or the greatest for the policy "not_smaller"."""
    wanted, own = sizes[0], old[0]
    for new, size in zip(sizes[1:], old[1:]):
        if (new * own < wanted * size) == (policy == "not_larger"):
            wanted, own = new, size
    ratio = _ratio(wanted, own)
    unrounded = [_real(size) * ratio + 0.5 for size in old]
    return [(size_in(each.long()) if isinstance(each, Tensor) else math.floor(each), ratio) for each in unrounded]


@operator("Resize", since=11)
def resize(
    x: Tensor, roi: OnnxValue | None = None, scales: OnnxValue | None = None, sizes: Sizes | None = None, *,
    antialias: int = 0, axes: Ints | None = None, coordinate_transformation_mode: Transformation = "half_pixel",
    cubic_coeff_a: float = -0.75, exclude_outside: int = 0, extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: Policy = "stretch", mode: Literal["nearest", "linear", "cubic"] = "nearest",
    nearest_mode: Rounding = "round_prefer_floor",
) -> Tensor:  # fmt: skip
    chosen, old = [positive(axis, x.ndim) for axis in axes or range(x.ndim)], sizes_of(x)
    targets = _targets([old[axis] for axis in chosen], scales, sizes, keep_aspect_ratio_policy)
    is_cropped = coordinate_transformation_mode == "tf_crop_and_resize"
    regions = roi.array().reshape(2, -1).T.tolist() if is_cropped and roi is not None else [(0, 1)] * len(chosen)
    y = x if mode == "nearest" else x.cast(_interpolation_type(x.dtype))
    outside = []
    for number, (count, scale), region in zip(chosen, targets, regions, strict=True):
        axis = _Axis(old[number], count, scale, coordinate_transformation_mode, *region)
        if are_fixed(scale) and (scale, *region) == (1, 0, 1) and count == axis.size:
            continue
        if mode == "nearest":
            y = _nearest(y, number, axis, nearest_mode)
        else:
            cubic = cubic_coeff_a if mode == "cubic" else None
            y = _interpolated(y, number, axis, cubic, bool(antialias), bool(exclude_outside))
        if is_cropped:
            (mask,) = axis.tables(functools.partial(_is_outside_crop, axis))
            outside.append(along(Tensor(mask), number, x.ndim))
    for mask in outside:
        y = y.masked_fill(mask, extrapolation_value)
    if mode != "nearest" and not x.dtype.is_float:
        y = y.round()
    return y.cast(x.dtype)


@operator("Upsample")
def upsample(x: Tensor, scales: OnnxValue, *, mode: Literal["nearest", "linear"] = "nearest") -> Tensor:
    given = scales if isinstance(scales, OnnxValue) else OnnxValue(known=np.asarray(scales))  # Before opset 9, a list.
    return resize(x, None, given, coordinate_transformation_mode="asymmetric", mode=mode, nearest_mode="floor")
