"""Reading an image or a volume at positions that are data."""

from __future__ import annotations

import functools
import itertools
import operator
from typing import TYPE_CHECKING

from treadle.ir.dimensions import is_empty
from treadle.ir.dtype import promote, require_real
from treadle.ir.index import Index, product
from treadle.support.errors import DTypeError, ShapeError
from treadle.tensor.arguments import require_among
from treadle.tensor.base import TensorBase, TensorLike
from treadle.tensor.operands import common_device, common_size, float_type, resized

if TYPE_CHECKING:
    from treadle.tensor.tensor import Tensor

MODES = ("bilinear", "nearest", "bicubic")
PADDING_MODES = ("zeros", "border", "reflection")
CUBIC = -0.75
"""The free coefficient of Keys's kernel, as PyTorch and OpenCV choose it."""


def _cubic_weight(distance: Tensor, is_near: bool) -> Tensor:
    if is_near:
        return ((CUBIC + 2) * distance - (CUBIC + 3)) * distance * distance + 1
    return CUBIC * (((distance - 5) * distance + 8) * distance - 4)


def _taps(
    coordinates: Tensor, size: Index, mode: str, padding_mode: str, align_corners: bool
) -> list[tuple[Tensor, Tensor]]:
    """Along one axis: whole positions, as floats, and their weights."""
    length = coordinates.full((), size, coordinates.dtype, coordinates._device)
    start, span = (0.0, length - 1) if align_corners else (-0.5, length)

    def bounded(at: Tensor) -> Tensor:
        if padding_mode == "zeros":
            return at
        if padding_mode == "reflection":
            travelled = (at - start).abs().fmod(2 * span)
            at = (travelled > span).where(2 * span - travelled, travelled) + start
        # The border itself has no gradient, and NaN goes to the first element.
        return (at > 0).where((at < length - 1).where(at, length - 1), 0)

    position = (coordinates + 1) * (span / 2) + start
    if mode == "bicubic":
        base = position.floor()
        distances = {-1: position - base + 1, 0: position - base, 1: base + 1 - position, 2: base + 2 - position}
        return [(bounded(base + step), _cubic_weight(each, step in (0, 1))) for step, each in distances.items()]
    position = bounded(position)
    if mode == "nearest":
        return [(position.round(), position.ones_like()._flat_in(position))]
    base = position.floor()
    return [(base, 1 - (position - base)), (base + 1, position - base)]


class Grids(TensorBase):
    __slots__ = ()

    def grid_sample(
        self: Tensor, grid: TensorLike, mode: str = "bilinear", padding_mode: str = "zeros",
        align_corners: bool | None = False,
    ) -> Tensor:  # fmt: skip
        """This `(batch, channels, *sizes)` tensor, read at the points of a `(batch, *any sizes, len(sizes))` grid.

        A point is `(x, y, ...)`, from the last axis back, and each runs from -1 to 1. With `align_corners` those are
        the centres of the end elements, and otherwise their outer edges. `mode` is "bilinear", "nearest" or "bicubic",
        for any number of axes. What lies outside is "zeros", the "border" or a "reflection".
        """
        name, points = "grid_sample", self._tensor_operand("grid_sample", grid)
        require_among(name, "a mode", mode, MODES)
        require_among(name, "a padding_mode", padding_mode, PADDING_MODES)
        if not points.dtype.is_float:
            raise DTypeError(f"{name} needs a grid of floats, got {points.dtype}.")
        require_real(self.dtype, name)
        common_device(name, (self._value, points))
        problem = name + " needs shapes (batch, channels, *sizes) and (batch, *new sizes, len(sizes)), got {} and {}."
        shape, sizes = self._shape, self._shape[2:]
        if not sizes or len(points.shape) != self.ndim or is_empty(sizes):
            raise ShapeError(problem.format(self.shape, self._of(points).shape))
        batch = common_size(shape[0], points.shape[0], problem, shape, points.shape)
        common_size(points.shape[-1], len(sizes), problem, shape, points.shape)

        dtype, new_sizes = float_type(self.dtype), points.shape[1:-1]
        points = resized(points, (batch, *new_sizes, len(sizes))).reshape((batch, 1, product(new_sizes), len(sizes)))
        coordinates = self._of(points)._as(promote(dtype, points.dtype).arithmetic)
        planes = self._of(resized(self._value, (batch, *shape[1:]))).flatten(2)._as(dtype.arithmetic)
        taps = [
            _taps(coordinates[..., -1 - axis], size, mode, padding_mode, bool(align_corners))
            for axis, size in enumerate(sizes)
        ]
        terms = []
        for corner in itertools.product(*taps):
            is_inside, place = self.full((), True, device=self._device), self.full((), 0, device=self._device)
            for (at, _), size in zip(corner, sizes):
                is_inside = is_inside & (at >= 0) & (at < size)
                place = place.long() * size + at.long().clamp(0, size - 1)
            weight = functools.reduce(operator.mul, (weight for _, weight in corner))
            terms.append(is_inside.where(planes._at(2, place), 0) * weight)
        total = functools.reduce(operator.add, terms)
        return self._of(total._value.reshape((batch, shape[1], *new_sizes)).cast(dtype))
