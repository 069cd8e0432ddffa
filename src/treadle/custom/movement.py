"""The index arithmetic behind a view's movements and subscripts, and the checks of their arguments.

The `check_` functions are for `Checks.add`, so they get constant sizes.
"""

from __future__ import annotations

import itertools
import math
from typing import Any, TypeAlias

import numpy as np

from treadle.custom.sizes import has_axes, to_constant
from treadle.ir.dimensions import are_equal, at_least, hints_in, is_number
from treadle.ir.division import exact_quotient
from treadle.ir.index import Affine, Index, Shape, bounds, ceil_divide, combination, product
from treadle.ir.ops import Span
from treadle.ir.shape import flatten, unflatten
from treadle.support.errors import KernelError, OutOfRangeError, ShapeError
from treadle.tensor.arguments import as_size
from treadle.tensor.operands import broadcast_shape, is_stretched
from treadle.tensor.subscripts import SubscriptError, select

Position: TypeAlias = tuple[Index, ...]


def to_plain(value: Any) -> Any:
    """A NumPy scalar as a Python number, and a run-time size as an index. Anything else stays as it is."""
    return value.item() if isinstance(value, np.generic) else as_size(value)


def broadcast_position(position: Position, shape: Shape, narrow: Shape) -> Position:
    """Where `position` in `shape` lies in `narrow`, which broadcasts to it."""
    added = len(shape) - len(narrow)
    places = zip(position[added:], shape[added:], narrow)
    return tuple(0 if is_stretched(own, size) else index for index, size, own in places)


def broadcasts_to(name: str, narrow: Shape, shape: Shape) -> bool:
    common = broadcast_shape(name, [shape, narrow])
    if len(common) > len(shape):
        return False
    return not any(is_stretched(own, size) and not are_equal(size, 1) for own, size in zip(shape, common))


def missing_size(count: Index, asked: Shape) -> Index:
    """What a -1 among `asked` stands for, in a shape of `count` elements."""
    varying = product(size for size in asked if isinstance(size, Affine))
    fixed = max(-math.prod(size for size in asked if isinstance(size, int)), 1)  # The -1 makes the product negative.
    share = exact_quotient(count, varying)
    return count // (varying * fixed) if share is None else share // fixed


def reshaped_position(position: Position, new: Shape, old: Shape) -> Position:
    """Where `position` in `new` lies in `old`. Dimensions that hold the same elements in both need no division."""
    for new_cut, old_cut in itertools.product(range(1, len(new)), range(1, len(old))):
        if product(new[:new_cut]) == product(old[:old_cut]) or product(new[new_cut:]) == product(old[old_cut:]):
            outer = reshaped_position(position[:new_cut], new[:new_cut], old[:old_cut])
            return outer + reshaped_position(position[new_cut:], new[new_cut:], old[old_cut:])
    return unflatten(flatten(position, new), old)


def with_every_dimension(key: Any, shape: Shape) -> list[Any]:
    """The items of a subscript, with a whole slice for each dimension that it leaves out or that `...` stands for."""
    items = [to_plain(item) for item in (key if isinstance(key, tuple) else [key])]
    given = len([item for item in items if item is not None and item is not ...])
    if given > len(shape):
        raise OutOfRangeError(f"too many indices for shape {hints_in(shape)}: got {given}.")
    ellipses = [place for place, item in enumerate(items) if item is ...]
    if len(ellipses) > 1:
        raise SubscriptError(f"an index may hold one ellipsis, got {len(ellipses)}.")
    place = ellipses[0] if ellipses else len(items)
    items[place : place + 1] = [slice(None)] * (len(shape) - given)
    return items


def span_of(item: Any, size: Index) -> Span:
    """The elements that one item of a subscript chooses, in a dimension of `size`."""
    if isinstance(item, slice):
        return _slice_span(item, size)
    if not isinstance(item, int | Affine) or isinstance(item, bool):
        raise KernelError(f"an index must be an integer, a slice or an expression of axes, got {item!r:.60}.")
    is_from_end = is_number(item) and not at_least(item, 0)
    return Span(item + size if is_from_end else item, 1)


def _slice_span(item: slice, size: Index) -> Span:
    start, stop = to_plain(item.start), to_plain(item.stop)
    if not has_axes(start) and not has_axes(stop):
        return select(item, (size,)).spans[0]
    step = to_constant("a slice's step", 1 if item.step is None else item.step)
    start = 0 if start is None else start
    length = (size if stop is None else stop) - start
    if has_axes(length) or step < 1:
        raise KernelError(f"a slice needs a length that no axis changes and a positive step, got {length} and {step}.")
    return Span(start, ceil_divide(length, step), step)


def check_positive(name: str, sizes: tuple[int, ...]) -> None:
    if min(sizes, default=1) < 1:
        raise ShapeError(f"{name} needs sizes of 1 or more, got {sizes}.")


def check_reshape(old: tuple[int, ...], asked: tuple[int, ...], sizes: tuple[int, ...]) -> None:
    if math.prod(sizes) != math.prod(old) or min(sizes, default=1) < 1:
        raise ShapeError(f"reshape needs the same number of elements, got {old} to {asked}.")


def check_strided(shape: tuple[int, ...], strides: tuple[int, ...], offset: int, count: int) -> None:
    if len(shape) != len(strides) or min(shape, default=1) < 1:
        raise ShapeError(f"strided needs a stride for each positive size, got {shape} and {strides}.")
    for corner in itertools.product(*((0, size - 1) for size in shape)):
        if not 0 <= (place := int(combination(zip(corner, strides), offset))) < count:
            raise OutOfRangeError(f"strided reaches element {place} of {count}.")


def bad_widths(shape: Shape, widths: object) -> ShapeError:
    return ShapeError(f"pad needs a (before, after) of 0 or more for each dimension of {shape}, got {widths}.")


def check_widths(shape: Shape, widths: tuple[tuple[int, int], ...]) -> None:
    if any(min(pair) < 0 for pair in widths):
        raise bad_widths(shape, widths)


def check_inside(name: str, span: Span, size: int) -> None:
    start, count, step = span
    if int(count) < 1:
        raise KernelError(f"a slice of {name} is empty, in a dimension of size {size}.")
    ends = [*bounds(start), *bounds(start + (count - 1) * step)]
    if min(ends) < 0 or max(ends) >= size:
        raise OutOfRangeError(
            f"index {start} of {name} runs from {min(ends)} to {max(ends)}, in a dimension of size {size}. To leave "
            "out the rest, pad() the view."
        )
