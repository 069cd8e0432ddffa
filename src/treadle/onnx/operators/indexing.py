"""Gathers and scatters. Their indices are data, and are checked when the model runs."""

import math
from typing import Literal, TypeAlias

from treadle import Tensor
from treadle.onnx.operators.axes import along, places, positive, take
from treadle.onnx.operators.integers import scattered_mean
from treadle.onnx.registry import operator
from treadle.onnx.sizes import Size, sizes_of
from treadle.onnx.values import OnnxValue

Combining: TypeAlias = Literal["none", "add", "mul", "max", "min", "mean"]
_REDUCTIONS = {"add": "sum", "mul": "prod", "max": "amax", "min": "amin", "mean": "mean"}


@operator("Gather")
def gather(x: Tensor, indices: OnnxValue, *, axis: int = 0) -> Tensor:
    """One constant index gives a view."""
    if indices.number is None:
        return take(x, axis, indices.tensor)
    sizes, axis = sizes_of(x), positive(axis, x.ndim)
    return take(x, axis, indices.number).reshape([*sizes[:axis], *indices.shape, *sizes[axis + 1 :]])


@operator("GatherElements")
def gather_elements(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    return x.gather(axis, indices)


def _coordinates(indices: Tensor) -> list[Tensor]:
    return [indices[..., axis] for axis in range(sizes_of(indices)[-1])]


@operator("GatherND")
def gather_slices(x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    coordinates = _coordinates(indices)
    return x[(*(places(coordinates[0], axis) for axis in range(batch_dims)), *coordinates)]


@operator("ScatterElements", "Scatter")
def scatter_elements(
    x: Tensor, indices: Tensor, updates: Tensor, *, axis: int = 0, reduction: Combining = "none"
) -> Tensor:
    if reduction == "none":
        return x.scatter(axis, indices, updates)
    if reduction == "mean" and x.dtype.is_integer:
        return scattered_mean(x, indices, updates, axis)
    return x.scatter_reduce(axis, indices, updates, _REDUCTIONS[reduction])


@operator("ScatterND")
def scatter_slices(x: Tensor, indices: Tensor, updates: Tensor, *, reduction: Combining = "none") -> Tensor:
    sizes, depth = sizes_of(x), sizes_of(indices)[-1]
    count, width = math.prod(sizes[:depth]), math.prod(sizes[depth:])
    # Looking the rows up checks each coordinate against its own axis.
    rows = Tensor.arange(count).reshape(sizes[:depth])[tuple(_coordinates(indices))]
    shape = math.prod(sizes_of(indices)[:-1]), width
    rows = rows.reshape(shape[0], 1).expand(shape)
    return scatter_elements(x.reshape(count, width), rows, updates.reshape(shape), reduction=reduction).reshape(sizes)


@operator("TensorScatter")
def write_cache(
    cache: Tensor, update: Tensor, starts: Tensor | None = None, *, axis: int = -2,
    mode: Literal["linear", "circular"] = "linear",
) -> Tensor:  # fmt: skip
    positions = places(update, axis) + (0 if starts is None else along(starts, 0, update.ndim))
    positions = positions % cache.shape[axis] if mode == "circular" else positions
    return cache.scatter(axis, positions.expand(update.shape), update)


@operator("TopK")
def top(x: Tensor, k: Size, *, axis: int = -1, largest: int = 1, sorted: int = 1) -> tuple[Tensor, Tensor]:
    values, positions = x.topk(k, axis, bool(largest))
    return values, positions.long()
