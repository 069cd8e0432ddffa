"""Sequences and optional values inside a graph. While tracing they are lists and None."""

from typing import Any

import numpy as np

from treadle import DType, OutOfRangeError
from treadle.onnx.graph import Closure, apply, result_of
from treadle.onnx.registry import OPERATORS, operator
from treadle.onnx.values import OnnxValue


def _place(position: int, length: int, is_between: bool = False) -> int:
    """A position `is_between` items, where one is to be inserted, may also lie after the last."""
    last = length if is_between else length - 1
    if not -length <= position <= last:
        raise OutOfRangeError(f"position {position} is out of range for a sequence of {length}.")
    return position + length if position < 0 else position


@operator("SequenceEmpty", is_structural=True)
def empty(*, dtype: DType | None = None) -> list[OnnxValue]:
    return []


@operator("SequenceConstruct", is_structural=True)
def construct(*items: OnnxValue) -> list[OnnxValue]:
    return list(items)


@operator("SequenceLength", is_structural=True)
def length(items: list[OnnxValue]) -> OnnxValue:
    return OnnxValue(known=np.array(len(items), np.int64))


@operator("SequenceAt", is_structural=True)
def item_at(items: list[OnnxValue], position: int) -> OnnxValue:
    return items[_place(position, len(items))]


@operator("SequenceInsert", is_structural=True)
def insert(items: list[OnnxValue], item: OnnxValue, position: int | None = None) -> list[OnnxValue]:
    place = len(items) if position is None else _place(position, len(items), is_between=True)
    return [*items[:place], item, *items[place:]]


@operator("SequenceErase", is_structural=True)
def erase(items: list[OnnxValue], position: int = -1) -> list[OnnxValue]:
    place = _place(position, len(items))
    return [*items[:place], *items[place + 1 :]]


@operator("SequenceMap", is_structural=True)
def map_over(items: list[OnnxValue], *others: Any, body: Closure, outputs: int) -> tuple[list[OnnxValue], ...]:
    rows = []
    for number, item in enumerate(items):
        rows.append(body(item, *(each[number] if isinstance(each, list) else each for each in others)))
    return tuple([row[column] for row in rows] for column in range(outputs))


@operator("SplitToSequence", is_structural=True)
def split_up(x: OnnxValue, split: OnnxValue | None = None, *, axis: int = 0, keepdims: int = 1) -> list[OnnxValue]:
    size, step = x.shape[axis], 1 if split is None else split.read().objects.tolist()
    sizes = step if isinstance(step, list) else [min(step, size - start) for start in range(0, size, step)]
    parts = apply(OPERATORS["Split"], [x], {"split": sizes, "axis": axis, "outputs": len(sizes)}) if sizes else []
    if keepdims or split is not None:
        return parts
    return [result_of("Squeeze", part, axes=[axis]) for part in parts]


@operator("ConcatFromSequence", is_structural=True)
def join(items: list[OnnxValue], *, axis: int, new_axis: int = 0) -> OnnxValue:
    parts = [result_of("Unsqueeze", item, axes=[axis]) for item in items] if new_axis else items
    return result_of("Concat", *parts, axis=axis)


@operator("Optional", "OptionalGetElement", is_structural=True)
def optional(item: Any = None, *, type: object = None) -> Any:
    return item


@operator("OptionalHasElement", is_structural=True)
def has_element(item: Any = None) -> OnnxValue:
    return OnnxValue(known=np.array(item is not None))
