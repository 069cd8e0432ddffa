"""Internal: sizes that vary, as the elements of small arrays.

A `td.Size` behaves as an integer, and is annotated as one. Comparing one ties the trace to the answer, so the tests
here ask only what holds for every call.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Annotated, Any, TypeAlias

from treadle import DType, Tensor

Size: TypeAlias = Annotated[int, "may vary"]
Sizes: TypeAlias = list[Size]

EXACT_IN_FLOATS = 2**23
"""Up to here a float32 holds every integer, and no quotient of two is rounded to an integer that it is not."""


@dataclass(frozen=True)
class Ratio:
    """The float nearest to a quotient of sizes, both of which floats hold exactly."""

    dividend: Size
    divisor: Size


def sizes_of(tensor: Tensor) -> Sizes:
    return list(tensor.shape)  # type: ignore[arg-type]


def are_fixed(*elements: Any) -> bool:
    """Whether all are plain numbers."""
    return all(isinstance(each, int | float) for each in elements)


def is_always(size: Size, other: Size) -> bool:
    """Whether the two are equal in every call."""
    difference = size - other
    return are_fixed(difference) and difference == 0


def is_whole(element: Any) -> bool:
    return element.is_integer() if isinstance(element, float) else not isinstance(element, Ratio)


def whole(element: Any) -> Size:
    return int(element) if isinstance(element, float) else element


def number_of(element: Any) -> Any:
    """The number itself, to which the trace is then tied."""
    if isinstance(element, Ratio):
        return int(element.dividend) / int(element.divisor)
    return element if are_fixed(element) else int(element)


def scalar_of(element: Any, dtype: DType) -> Tensor:
    if isinstance(element, Ratio):
        return scalar_of(element.dividend, dtype) / scalar_of(element.divisor, dtype)
    return Tensor.full((), element, dtype)
