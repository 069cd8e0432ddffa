"""The windows and margins of convolutions and pooling, from the sizes that users pass."""

from collections.abc import Sequence
from typing import Any, TypeAlias

from treadle.ir.dimensions import (
    at_least,
    is_dynamic,
    number_of,
)
from treadle.ir.index import Index
from treadle.ir.ops import Op, Window
from treadle.lazy.trace import require
from treadle.lazy.value import Value
from treadle.support.errors import ArgumentError, ShapeError
from treadle.tensor.arguments import as_size, is_sequence, to_integer

PerAxis: TypeAlias = int | Sequence[int]
Margins: TypeAlias = list[tuple[Index, Index]]


def _size(name: str, given: Any) -> Index:
    """An integer, or a size that varies."""
    size: Index = as_size(given)
    return size if is_dynamic(size) else to_integer(name, given)


def _sizes_per_axis(name: str, what: str, sizes: PerAxis, count: int, least: int) -> list[Index]:
    given = [_size(name, each) for each in (sizes if is_sequence(sizes) else [sizes])]
    if len(given) not in (1, count) or not all(at_least(each, least) for each in given):
        raise ArgumentError(f"{name} needs a {what} of {least} or more, once or for each of {count} axes, got {sizes}.")
    return given * count if len(given) == 1 else given


def per_axis(name: str, what: str, sizes: PerAxis, count: int, least: int = 1) -> list[int]:
    return [*map(number_of, _sizes_per_axis(name, what, sizes, count, least))]


def margins_of(name: str, padding: PerAxis, count: int) -> Margins:
    """One width for all axes, one for each, or a before and an after for each from the last axis back."""
    if isinstance(padding, str):
        raise ArgumentError(
            f'{name} needs padding as sizes, got {padding!r:.60}. Only nn.Conv2d and its like take "same".'
        )
    if is_sequence(padding) and len(padding) == 2 * count:
        widths = [_size(name, each) for each in padding]
        befores, afters = widths[0::2], widths[1::2]
        return [*zip(reversed(befores), reversed(afters))]
    return [(each, each) for each in _sizes_per_axis(name, "padding", padding, count, least=0)]


def windows_of(name: str, first_axis: int, sizes: Sequence[Index], stride: PerAxis, dilation: PerAxis) -> list[Window]:
    taps = per_axis(name, "kernel size", [int(size) for size in sizes], len(sizes))
    steps, gaps = per_axis(name, "stride", stride, len(taps)), per_axis(name, "dilation", dilation, len(taps))
    return [Window(axis, *each) for axis, each in enumerate(zip(taps, steps, gaps), first_axis)]


def span_of(window: Window) -> int:
    """The number of elements from the window's first tap to its last."""
    return (window.size - 1) * window.dilation + 1


def windowed(name: str, value: Value, windows: Sequence[Window]) -> Value:
    sizes, spans = tuple(value.shape[window.axis] for window in windows), tuple(map(span_of, windows))
    for size, span in zip(sizes, spans):
        require(
            size - span,
            lambda at: ShapeError(f"{name} needs a padded input of at least {spans}, got {tuple(map(at, sizes))}."),
        )
    return value.apply(Op.WINDOW, arg=tuple(windows))
