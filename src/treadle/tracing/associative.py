"""`associative_scan`: a user's function of trees of tensors, applied to many elements at once."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from treadle.ir.dimensions import hints_in
from treadle.ir.node import with_size
from treadle.ir.ops import Op, Span
from treadle.ir.shape import capacity
from treadle.lazy.value import Value
from treadle.passes.associative import scan_by_pairs
from treadle.support.errors import ArgumentError, ShapeError
from treadle.tensor.arguments import to_axis
from treadle.tensor.operands import common_device, common_size, resized
from treadle.tracing.loops import TensorTree


def associative_scan(fn: Callable[[Any, Any], Any], elems: Any, reverse: bool = False, axis: int = 0) -> Any:
    """`a, fn(a, b), fn(fn(a, b), c), ...` for the elements of `elems` along `axis`, or from the end with `reverse`.

    `elems` may nest in tuples, lists and dicts. `fn` must be associative. It gets two such trees, each with many
    elements along `axis`, and combines them element by element. Unlike `scan`, the steps run in parallel.
    """
    name, tree = "associative_scan", TensorTree("elems", elems)
    if not tree.values:
        raise ArgumentError(f"{name} needs at least one tensor in elems.")
    common_device(name, tree.values)
    for path, value in zip(tree.paths, tree.values):
        if not value.shape:
            raise ShapeError(f"{name} needs '{path}' to have an axis to scan along, got shape ().")
    axes = [to_axis(name, axis, len(value.shape)) for value in tree.values]
    length = tree.values[0].shape[axes[0]]
    for value, own in zip(tree.values, axes):
        problem = f"{name} needs one length along axis {axis}, got {hints_in(length)} and shape {{}}."
        length = common_size(length, value.shape[own], problem, value.shape)

    def in_order(values: list[Value]) -> list[Value]:
        return [each.flip(own) if reverse and capacity(each.shape) else each for each, own in zip(values, axes)]

    def combine(earlier: list[Value], later: list[Value]) -> list[Value]:
        operand = TensorTree("elems", tree.of(earlier))
        return operand.following(name, fn(tree.of(earlier), tree.of(later)), "operand")

    values = [resized(value, with_size(value.shape, own, length)) for value, own in zip(tree.values, axes)]
    if isinstance(length, int) and length < 2:
        # Nothing is combined, but what `fn` reads needs a gradient, as at other lengths. So an empty slice of its
        # result is joined on. It gets a padded element, since it may not take an empty operand.
        blanks = [value.slice(own, Span(0, 0)).pad(own, 0, 1) for value, own in zip(values, axes)]
        results = zip(values, combine(blanks, blanks), axes)
        values = [value.apply(Op.CONCATENATE, end.slice(own, Span(0, 0)), arg=own) for value, end, own in results]
    return tree.of([value.alias() for value in in_order(scan_by_pairs(combine, in_order(values), axes))])
