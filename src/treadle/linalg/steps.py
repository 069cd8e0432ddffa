"""Internal: what the algorithms are written with. They see matrices of one float dtype, whose sides are constants."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

import numpy as np

from treadle.ir.dtype import dtypes
from treadle.ir.index import Index
from treadle.ir.ops import Op, Scattering
from treadle.lazy.cell import active_trace
from treadle.support.settings import settings
from treadle.tensor.tensor import Tensor
from treadle.tracing.jit import Jit
from treadle.tracing.loop_body import Counter, LoopBody, with_same_type

Function = TypeVar("Function", bound=Callable[..., Any])
Tensors: TypeAlias = tuple[Tensor, ...]

ALL = slice(None)
CACHED_SIGNATURES = 64
"""How many shapes each algorithm keeps a trace for."""
BLOCK_MULTIPLE = 8
"""A block of so many rows fills whole vectors."""


def algorithm(function: Function) -> Function:
    """Marks a function that is never differentiated. In plain code it runs at once, and is traced once for a shape.

    Its tensors are passed by position, and only constants by keyword.
    """

    @functools.lru_cache(CACHED_SIGNATURES)
    def jitted(*signature: object) -> Jit[..., Any]:
        return Jit(function)

    @functools.wraps(function)
    def run(*arguments: Any, **options: object) -> Any:
        detached = [each.detach() if isinstance(each, Tensor) else each for each in arguments]
        # A result of jit would be checked for the NaNs that only mark a failure.
        if active_trace.get() is not None or settings().CHECK_NANS:
            return function(*detached, **options)
        signature = (each._value.type if isinstance(each, Tensor) else each for each in arguments)
        return jitted(settings(), *signature, *options.items())(*detached, **options)

    return run  # type: ignore[return-value]


def iterate(count: int, step: Callable[..., Tensors], *start: Tensor) -> Tensors:
    """Replaces the carries by `step(index, *carries)` for each index below `count`, in one loop of the graph."""
    if count <= 1:
        return step(0, *start) if count else start
    body, values = LoopBody(count), [each._value for each in start]

    def iteration(index: Counter) -> list[Any]:
        results = step(index._size, *(Tensor._of(body.carry(each)) for each in values))
        return [with_same_type("a carry", first, last._value) for first, last in zip(values, results)]

    return tuple(map(Tensor._of, body.finish(body.trace(iteration), [])))


def blocking(size: int, most: int) -> tuple[int, int]:
    """The length of the fewest equal blocks, none above `most`, that cover `size`; and the size that they make."""
    if size <= most:
        return max(size, 1), size
    count = math.ceil(size / most)
    block = math.ceil(size / (count * BLOCK_MULTIPLE)) * BLOCK_MULTIPLE
    return block, math.ceil(size / block) * block


def sides(x: Tensor) -> tuple[int, int]:
    return int(x.shape[-2]), int(x.shape[-1])


def diagonal(x: Tensor, offset: int = 0) -> Tensor:
    return x.diagonal(offset, -2, -1)


def identity(like: Tensor, rows: int, columns: int) -> Tensor:
    """An identity matrix for each matrix of the batch `like`."""
    return Tensor.eye(rows, columns, like.dtype, like._device).expand(*like.shape[:-2], rows, columns)


def padded(x: Tensor, rows: int, columns: int) -> Tensor:
    """`x` with zeros after its last row and column, up to at least `rows` and `columns`."""
    own_rows, own_columns = sides(x)
    return x.pad((0, max(columns - own_columns, 0), 0, max(rows - own_rows, 0)))


def places(x: Tensor, axis: int) -> Tensor:
    """0, 1, 2, ... along an axis, which counts from the end."""
    return x._places(x.ndim + axis)


def span(start: Index, length: Index = 1) -> slice:
    return slice(start, start + length)


def updated(x: Tensor, rows: slice, columns: slice, values: Tensor) -> Tensor:
    """`x` with that part replaced. In a loop, a carry that is updated so stays in its memory."""
    result = x.clone()
    result[..., rows, columns] = values
    return result


def taken(x: Tensor, axis: int, positions: Tensor) -> Tensor:
    """`gather`, for positions that are in range. They broadcast along the other axes."""
    return x._at(x.ndim + axis, positions)


def put(x: Tensor, axis: int, positions: Tensor, values: Tensor) -> Tensor:
    """`scatter`, for positions that are as in `taken`."""
    operands = positions._value.cast(dtypes.int64), values._value
    return Tensor._of(x._value.apply(Op.SCATTER, *operands, arg=Scattering(None, x.ndim + axis)))


def binary_scale(x: Tensor, *axes: int) -> Tensor:
    """The power of two just below the greatest magnitude. Dividing by it is exact, and keeps squares in range."""
    peak = x.abs()._peak(tuple(x.ndim + axis for axis in axes))
    layout = np.finfo(x.dtype.numpy)
    least_normal = 1 << layout.nmant
    exponent_field = ((1 << layout.nexp) - 1) * least_normal
    bits = peak.bitcast(f"int{x.dtype.bits}") & exponent_field
    return bits.maximum(least_normal).bitcast(x.dtype).contiguous()


def epsilon(x: Tensor) -> float:
    """The distance from 1 to the next float."""
    return float(np.finfo(x.dtype.numpy).eps)


def first_failure(has_failed: Tensor) -> Tensor:
    """LAPACK's `info`: the first place along the last axis that is true, counted from 1; or 0."""
    count = has_failed.shape[-1]
    if not count:
        return has_failed.sum(-1, dtype=dtypes.int32)
    first = has_failed.where(places(has_failed, -1).cast(dtypes.int32), count).min(-1)
    return (first == count).where(0, first + 1)
