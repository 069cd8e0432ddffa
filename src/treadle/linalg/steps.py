"""Internal: what the algorithms are written with. They see matrices of one float dtype, whose sides are constants."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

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

CACHED_SIGNATURES = 64
BLOCK_MULTIPLE = 8
"""A block of so many rows fills whole vectors."""


def algorithm(function: Function) -> Function:
    """Marks a function that is never differentiated. In plain code it runs at once, and is traced once for a shape."""

    @functools.lru_cache(CACHED_SIGNATURES)
    def jitted(*signature: object) -> Jit[..., Any]:
        return Jit(function)

    @functools.wraps(function)
    def run(*arguments: Any) -> Any:
        detached = [each.detach() if isinstance(each, Tensor) else each for each in arguments]
        # A result of jit would be checked for the NaNs that only mark a failure.
        if active_trace.get() is not None or settings().CHECK_NANS:
            return function(*detached)
        signature = (each._value.type if isinstance(each, Tensor) else each for each in arguments)
        return jitted(settings(), *signature)(*detached)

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
    count = -(-size // most)
    block = -(-size // (count * BLOCK_MULTIPLE)) * BLOCK_MULTIPLE
    return block, -(-size // block) * block


def sides(x: Tensor) -> tuple[int, int]:
    return int(x.shape[-2]), int(x.shape[-1])


def transposed(x: Tensor) -> Tensor:
    return x.transpose(-1, -2)


def diagonal(x: Tensor, offset: int = 0) -> Tensor:
    return x.diagonal(offset, -2, -1)


def identity(like: Tensor, rows: int, columns: int) -> Tensor:
    """One for each matrix of the batch."""
    return Tensor.eye(rows, columns, like.dtype, like._device).expand(*like.shape[:-2], rows, columns)


def padded(x: Tensor, rows: int, columns: int) -> Tensor:
    """With zeros after its last row and column, so that it has at least so many."""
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
    """`scatter`, likewise."""
    operands = positions._value.cast(dtypes.int64), values._value
    return Tensor._of(x._value.apply(Op.SCATTER, *operands, arg=Scattering(None, x.ndim + axis)))


def binary_scale(x: Tensor, *axes: int) -> Tensor:
    """The power of two just below the greatest magnitude. Dividing by it is exact, and keeps squares in range."""
    peak = x.abs()._peak(tuple(x.ndim + axis for axis in axes))
    if x.dtype is dtypes.float32:
        bits = peak.bitcast(dtypes.int32) & (0xFF << 23)
        return bits.maximum(1 << 23).bitcast(x.dtype).contiguous()
    bits = peak.bitcast(dtypes.int64) & (0x7FF << 52)
    return bits.maximum(1 << 52).bitcast(x.dtype).contiguous()


def epsilon(x: Tensor) -> float:
    """The distance from 1 to the next float."""
    return 2.0**-23 if x.dtype is dtypes.float32 else 2.0**-52


def first_failure(has_failed: Tensor) -> Tensor:
    """LAPACK's `info`: the first place along the last axis that is true, counted from 1; or 0."""
    count = has_failed.shape[-1]
    if not count:
        return has_failed.sum(-1, dtype=dtypes.int32)
    first = has_failed.where(places(has_failed, -1).cast(dtypes.int32), count).min(-1)
    return (first == count).where(0, first + 1)
