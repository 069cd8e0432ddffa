"""Checking the axes and sizes that users pass. `name` is always the method that they called."""

from __future__ import annotations

import operator
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from treadle.ir.dimensions import (
    hints_in,
    is_dynamic,
    is_number,
    number_of,
)
from treadle.ir.dtype import DType, DTypeLike, to_dtype
from treadle.ir.index import Affine, Index, Shape, low
from treadle.lazy.trace import require
from treadle.support.errors import ArgumentError, DTypeError, OutOfRangeError, ShapeError

if TYPE_CHECKING:
    from typing_extensions import TypeIs

MAX_RANK = 64
"""NumPy's limit. A tensor of more axes could not be read as an array."""

Axes: TypeAlias = int | Sequence[int] | None
Sizes: TypeAlias = Index | Sequence[Index]


def to_integer(name: str, given: Any) -> int:
    try:
        return number_of(given) if isinstance(given, Affine) and is_dynamic(given) else operator.index(given)
    except TypeError:
        raise DTypeError(f"{name} needs an integer, got {given!r:.60}.") from None


def as_size(given: Any) -> Any:
    """The run-time integer that a `Size` or a loop's index stands for. Anything else stays as it is."""
    return getattr(given, "_size", given)


def to_index(name: str, given: Any) -> Index:
    if type(given) is int or isinstance(given := as_size(given), Affine):
        return given
    return to_integer(name, given)


def as_number(index: Index) -> Index:
    """A size that follows an integer's rules: a `Variable` is read, and a size that varies stays as it is."""
    return index if is_number(index) else int(index)


def is_sequence(given: Any) -> TypeIs[Sequence[Any]]:
    """Whether `given` holds several sizes, as a tuple or an array does, and is not one."""
    return isinstance(given, Sequence) or (isinstance(given, np.ndarray) and given.ndim > 0)


def spread(arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    """Lets `f(1, 2)`, `f((1, 2))` and `f(np.array([1, 2]))` mean the same."""
    only = arguments[0] if len(arguments) == 1 else None
    is_listed = isinstance(only, tuple | list) or (type(only) is np.ndarray and only.ndim == 1)
    return tuple(arguments[0]) if is_listed else arguments


def to_indices(name: str, arguments: tuple[Any, ...]) -> Shape:
    return tuple([to_index(name, each) for each in spread(arguments)])


def require_not_negative(name: str, sizes: Shape) -> None:
    for size in sizes:
        if low(size) < 0:
            require(size, lambda at: ShapeError(f"{name} needs sizes of 0 or more, got {tuple(map(at, sizes))}."))


def to_shape(name: str, arguments: tuple[Any, ...]) -> Shape:
    shape = to_indices(name, arguments)
    if len(shape) > MAX_RANK:
        raise ShapeError(f"{name} would make a tensor of {len(shape):,} axes; the limit is {MAX_RANK}.")
    require_not_negative(name, shape)
    return shape


def to_size(name: str, given: Any) -> Index:
    size = to_index(name, given)
    require_not_negative(name, (size,))
    return size


def to_axis(name: str, axis: Any, rank: int) -> int:
    """`axis`, counted from the front. As in PyTorch, a 0-d tensor accepts 0 and -1."""
    if axis is None:
        raise DTypeError(f"{name} needs one axis, got None. For all the elements, flatten the tensor first.")
    number, count = to_integer(name, axis), rank or 1
    if not -count <= number < count:
        raise OutOfRangeError(f"{name} needs an axis from {-count} to {count - 1}, got {number}.")
    return number % count


def to_axes(name: str, axes: Any, rank: int) -> tuple[int, ...]:
    """Distinct axes, in the order given. None means all, and a 0-d tensor has none."""
    if axes is None:
        return tuple(range(rank))
    chosen = tuple([to_axis(name, axis, rank) for axis in spread((axes,))])
    if len(set(chosen)) < len(chosen):
        raise ArgumentError(f"{name} needs distinct axes, got {axes}.")
    return chosen if rank else ()


def require_rank(name: str, shape: Shape, least: int) -> None:
    if len(shape) < least:
        raise ShapeError(f"{name} needs a tensor of {least} or more axes, got shape {hints_in(shape)}.")


def require_among(name: str, what: str, given: str, choices: Collection[str]) -> None:
    if given not in choices:
        raise ArgumentError(f"{name} needs {what} among {', '.join(choices)}, got {given!r}.")


def dtype_or(default: DType, dtype: DTypeLike | None) -> DType:
    return default if dtype is None else to_dtype(dtype)
