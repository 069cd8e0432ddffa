"""A graph of constant shapes, taken apart into its skeleton and its numbers. The two together say all of it."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any, NamedTuple

from treadle.ir.dtype import Constant
from treadle.ir.graph import Graph
from treadle.ir.index import Affine, Index
from treadle.ir.ops import Failure, Op

_WITH_NUMBERS = frozenset([Op.RESHAPE, Op.EXPAND, Op.SLICE, Op.UPDATE, Op.PAD, Op.CHECK])


class Numbers(NamedTuple):
    """Each kind is in the order of the graph's steps."""

    sizes: tuple[int, ...]
    """The sizes in every step's shape."""
    offsets: tuple[int, ...]
    """Where slices start, how much padding goes before each axis, and what indices are checked against.

    One that is a run-time integer already is part of the skeleton, and is 0 here.
    """
    constants: tuple[Constant, ...]


def offsets_of(op: Op, arg: Any) -> list[Index]:
    if op is Op.SLICE or op is Op.UPDATE:
        return [span.start for span in arg]
    if op is Op.PAD:
        return [before for before, _ in arg.widths]
    return [arg] if op is Op.CHECK and not isinstance(arg, Failure) else []


def _structure_of(op: Op, arg: Any) -> Hashable:
    """What neither the offsets nor the shapes say of `arg`."""
    if op is Op.SLICE or op is Op.UPDATE:
        return tuple([span.step for span in arg])
    return arg.fill if op is Op.PAD else None


def taken_apart(graph: Graph) -> tuple[Hashable, Numbers]:
    """The skeleton says which sizes are 0 or 1, since those decide what is empty and what is broadcast."""
    steps = []
    sizes: list[Any] = []
    offsets: list[Any] = []
    constants: list[Constant] = []
    for op, sources, arg, shape, dtype, device in graph.steps:
        sizes += shape
        if op is Op.CONSTANT:
            constants.append(arg)
            arg = None
        elif op in _WITH_NUMBERS and not isinstance(arg, Failure):
            offsets += offsets_of(op, arg)
            arg = _structure_of(op, arg)
        steps.append((op, sources, arg, len(shape), dtype, device))
    short_sizes = bytes([size if size < 2 else 2 for size in sizes])
    variable_offsets = tuple([(place, each) for place, each in enumerate(offsets) if type(each) is Affine])
    for place, _ in variable_offsets:
        offsets[place] = 0
    skeleton = tuple(steps), graph.outputs, short_sizes, graph.variables, variable_offsets
    return skeleton, Numbers(tuple(sizes), tuple(offsets), tuple(constants))
