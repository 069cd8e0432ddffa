"""Taking apart what stands between square brackets, by PyTorch's rules."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from treadle.ir.dimensions import (
    are_equal,
    at_least,
    hints_in,
    is_dynamic,
    is_number,
    least_of,
    most_of,
    number_of,
    smaller,
)
from treadle.ir.dtype import dtypes, index_dtype
from treadle.ir.index import UNBOUNDED, Affine, Index, Shape, Variable, ceil_divide, high, low
from treadle.ir.ops import Op, Span
from treadle.lazy.trace import require
from treadle.lazy.value import Value
from treadle.support.errors import ArgumentError, OutOfRangeError, TreadleError, index_out_of_range
from treadle.support.memory import Array
from treadle.tensor.arguments import as_size
from treadle.tensor.base import TensorBase
from treadle.tensor.data import holds_sizes, value_from_data
from treadle.tensor.operands import common_size


class SubscriptError(TreadleError, IndexError, TypeError):
    """A subscript is of a kind, or has a shape, that cannot index the tensor."""


class Selection(NamedTuple):
    """The tensor is sliced by `spans` and reshaped to `shape`. Then `arrays` choose among what is left."""

    spans: list[Span]
    shape: list[Index]
    arrays: dict[int, TensorBase | Array]
    """Positions, or a mask, under the first axis of `shape` that they apply to."""
    place: int
    """How many of the other axes come before those that the arrays make."""


def is_mask(array: TensorBase | Array) -> bool:
    return array.dtype is dtypes.bool if isinstance(array, TensorBase) else array.dtype.kind == "b"


def _integer(item: Any) -> Index:
    if type(item) is int or isinstance(item := as_size(item), Affine):
        return item
    if isinstance(item, Variable):
        raise SubscriptError(f"variable '{item.name}' needs a value before it can index. Call its bind().")
    try:
        return int(item.__index__())
    except (AttributeError, TypeError):
        raise SubscriptError(
            f"an index must be an integer, a slice of integers, None, ..., or integers or bools in a tensor, list or "
            f"array, got {item!r:.60}."
        ) from None


def _normalised(item: Any) -> Any:
    """None, ..., a slice, an Index, a tensor or an array."""
    if type(item) is int or item is None or item is ...:
        return item
    if isinstance(item, slice):
        return slice(as_size(item.start), as_size(item.stop), as_size(item.step))
    if isinstance(item := as_size(item), TensorBase):
        if item.dtype.is_inexact:
            raise SubscriptError(f"an index tensor must hold integers or bools, got {item.dtype}.")
        return item
    if not isinstance(item, list | tuple | range | np.ndarray | bool | np.bool_):
        return _integer(item)
    try:
        array = np.asarray(item)
    except ValueError:
        raise SubscriptError(f"an index list needs rows of equal lengths, got {item!r:.60}.") from None
    if holds_sizes(array) and all(isinstance(as_size(each), int | np.integer | Affine) for each in array.flat):
        return array
    if array.dtype.kind not in "biu" and array.size:
        raise SubscriptError(f"an index list or array must hold integers or bools, got {array.dtype}.")
    return array if array.dtype.kind in "biu" else array.astype(np.int64)


def _axes_taken(item: Any) -> int:
    if isinstance(item, TensorBase | np.ndarray) and is_mask(item):
        return item.ndim
    return 0 if item is None or item is ... else 1


def _position(index: Index, size: Index) -> Index:
    """`index`, checked and counted from the front."""
    for margin in (index + size, size - 1 - index):
        require(margin, lambda at: index_out_of_range(at(index), at(size)))
    if at_least(least_of(index), 0):
        return index
    if at_least(-1, most_of(index)):
        return index + size
    reach = max(-low(index), high(index))
    if reach >= UNBOUNDED // 2:
        return index % size
    # The quotient is -1 for a negative index and 0 otherwise.
    return index - index // (reach + 1) * size


def _bound(given: Any, default: Index, size: Index, least: int) -> Index:
    """One end of a slice, counted from the front, and clamped to `least ... size + least` unless it is a `Variable`.

    `least` is 0 for a slice that runs forwards, and -1 for one that runs backwards.
    """
    if given is None:
        return default
    index = _integer(given)
    if type(index) is int and type(size) is int:
        return max(least, min(index if index >= 0 else index + size, size + least))
    bound = index if at_least(most_of(index), 0) else index + size
    if not is_number(index):
        return bound
    if is_number(size):
        return smaller(bound, size + least) if at_least(bound, least) else least
    if at_least(least, most_of(bound)):
        return least
    return size + least if at_least(least_of(bound - size), least) else bound


def _span(item: slice, size: Index) -> Span:
    step = 1 if item.step is None else _integer(item.step)
    if is_dynamic(step):
        step = number_of(step)
    if isinstance(step, Affine) or step == 0:
        raise ArgumentError(f"a slice needs a constant step that is not 0, got {step}.")
    if step > 0:
        start = lower = _bound(item.start, 0, size, 0)
        upper = _bound(item.stop, size, size, 0)
    else:
        start = _bound(item.start, size - 1, size, -1)
        lower, upper = _bound(item.stop, -1, size, -1) + 1, start + 1
    if is_number(item.start) and is_number(item.stop):
        longest = most_of(upper - lower)
        if high(longest) <= 0 or not at_least(longest, 0):
            return Span(0, 0)

    def error(at: Any) -> Exception:
        ends = ":".join("" if end is None else str(at(end)) for end in (item.start, item.stop))
        return OutOfRangeError(f"slice {ends} is out of range for an axis of size {at(size)}.")

    for margin in (lower, upper - lower, size - upper):
        require(margin, error)
    if abs(step) >= UNBOUNDED and is_dynamic(upper - lower):  # Rounding up to such a step would overflow.
        return Span(start, smaller(1, upper - lower))
    count = ceil_divide(upper - lower, abs(step))
    return Span(start, count, step if high(count) > 1 else 1)


def select(key: Any, shape: Shape) -> Selection:
    items = [_normalised(item) for item in key] if isinstance(key, tuple) else [_normalised(key)]
    spare = len(shape) - sum(map(_axes_taken, items))
    if spare < 0:
        raise OutOfRangeError(f"too many indices for shape {hints_in(shape)}: got {len(shape) - spare}.")
    ellipses = len([item for item in items if item is ...])
    if ellipses > 1:
        raise SubscriptError(f"an index may hold one ellipsis, got {ellipses}.")
    if not ellipses:
        items.append(...)
    spans: list[Span] = []
    kept: list[Index] = []
    arrays: dict[int, TensorBase | Array] = {}
    for item in items:
        axis = len(spans)
        if item is None:
            kept.append(1)
        elif isinstance(item, slice):
            spans.append(_span(item, shape[axis]))
            kept.append(spans[-1].size)
        elif isinstance(item, int | Affine):
            spans.append(Span(_position(item, shape[axis]), 1))
        elif item is ...:
            spans += [Span(0, size) for size in shape[axis : axis + spare]]
            kept += shape[axis : axis + spare]
        else:
            sizes = shape[axis : axis + _axes_taken(item)]
            if is_mask(item):
                _require_mask_shape(item._shape if isinstance(item, TensorBase) else item.shape, sizes)
            arrays[len(kept)] = item
            spans += [Span(0, size) for size in sizes]
            kept += sizes or [1]  # A 0-d mask takes no axis, and chooses along a new one.
    return Selection(spans, kept, arrays, _place_of(arrays))


def _place_of(arrays: dict[int, TensorBase | Array]) -> int:
    """The arrays' axes go where the arrays stood, or first if another axis is kept between two of them.

    Unlike in NumPy, an integer has no say in this, even in a 0-d array.
    """
    places, indexed = set(), 0
    for axis, array in arrays.items():
        if array.ndim or is_mask(array):
            places.add(axis - indexed)
        indexed += max(_axes_taken(array), 1)
    return places.pop() if len(places) == 1 else 0


def _require_mask_shape(own: Shape, sizes: Shape) -> None:
    problem = "a mask of shape {} cannot index axes of sizes {}."
    for first, second in zip(own, sizes):
        if is_number(first) and is_number(second) and not are_equal(first, second):
            raise SubscriptError(problem.format(hints_in(own), hints_in(sizes)))
        common_size(first, second, problem, own, sizes)


def checked_positions(indices: Value | Array, size: Index, device: str) -> Value:
    """Positions from 0 to `size - 1`. Those on the host are checked now, and those of a tensor when it is computed."""
    if isinstance(indices, Value):
        if hints_in(size) == 0 and are_equal(size, 0) and all(at_least(least_of(each), 1) for each in indices.shape):
            raise OutOfRangeError("no index is in range for an axis of size 0.")
        return indices.apply(Op.CHECK, arg=size).located()
    if holds_sizes(indices):
        return value_from_data(indices.tolist(), dtypes.int64, device).apply(Op.CHECK, arg=size).located()
    if isinstance(size, Affine):
        return value_from_data(indices, None, device).apply(Op.CHECK, arg=size).located()
    if (outside := indices[(indices < -size) | (indices >= size)]).size:
        raise index_out_of_range(outside[0], size)
    return value_from_data(indices.astype(np.int64) % max(size, 1), index_dtype(size), device).cast(dtypes.int64)


def checked_unsigned(indices: Value, size: Index) -> Value:
    """As `checked_positions`, but a negative index is out of range, and does not count from the end."""
    return checked_positions(indices.cast(dtypes.uint64), size, indices.device)
