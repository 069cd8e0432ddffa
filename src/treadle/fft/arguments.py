"""Internal: checking the axes and lengths that users pass. `name` is always the function that they called."""

import operator
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

from treadle import ArgumentError, DTypeError, OutOfRangeError, Tensor

Integers: TypeAlias = int | Sequence[int] | None


def require_tensor(name: str, x: object) -> None:
    if not isinstance(x, Tensor):
        raise DTypeError(f"{name} needs a tensor, got {type(x).__name__}.")


def integers(name: str, given: Any) -> list[int]:
    """One integer or several, as a list. A size that varies is read, so a trace then serves that size alone."""
    try:
        is_several = isinstance(given, Iterable) and getattr(given, "ndim", None) != 0
        return [operator.index(each) for each in (given if is_several else [given])]
    except TypeError:
        raise DTypeError(f"{name} needs integers for its axes and lengths, got {given!r:.60}.") from None


def axes_of(name: str, x: Tensor, dim: Integers) -> list[int]:
    """Distinct axes, counted from the front. None means all."""
    require_tensor(name, x)
    given = [*range(x.ndim)] if dim is None else integers(name, dim)
    if not all(-x.ndim <= axis < x.ndim for axis in given):
        raise OutOfRangeError(f"{name} got the axes {given} for a tensor of shape {x.shape}.")
    axes = [axis % x.ndim for axis in given]
    if len(set(axes)) < len(axes):
        raise ArgumentError(f"{name} needs distinct axes, got {given}.")
    return axes


def lengths_of(name: str, x: Tensor, s: Integers, dim: Integers, is_half: bool = False) -> dict[int, int]:
    """The signal's length along each axis to transform. If `is_half`, the last of them holds half of a spectrum."""
    asked = None if s is None else integers(name, s)
    if dim is None and asked is not None:
        dim = range(-len(asked), 0)
    axes = axes_of(name, x, dim)
    if asked is not None and len(asked) != len(axes):
        raise ArgumentError(f"{name} needs a length for each of the axes {axes}, got {asked}.")
    lengths = {}
    for axis, length in zip(axes, asked or [-1] * len(axes)):
        if length == -1:
            length = int(2 * (x.shape[axis] - 1) if is_half and axis == axes[-1] else x.shape[axis])
        if length < 1:
            raise ArgumentError(f"{name} needs a length of 1 or more, got {length} along axis {axis} of {x.shape}.")
        lengths[axis] = length
    return lengths
