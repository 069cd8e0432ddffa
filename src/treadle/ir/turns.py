"""Turns keep prints alive and in order. Each print takes one and gives the next, and a loop carries them.

A turn is an empty value, so it costs nothing. A print whose turn nothing takes is not made: that is so for the copies
of a loop that gradients make.
"""

from __future__ import annotations

from dataclasses import replace

from treadle.ir.dtype import dtypes
from treadle.ir.graph import Graph, Step
from treadle.ir.node import Operation, Type
from treadle.ir.ops import Op

TURN: Type = ((0,), dtypes.bool, "CPU")


def is_turn(value: Operation) -> bool:
    return value.type == TURN


def prints(graph: Graph) -> bool:
    return any(op is Op.PRINT or (op is Op.LOOP and prints(arg.body.graph)) for op, _, arg, _, _, _ in graph.steps)


def silenced(graph: Graph) -> Graph:
    """The graph with each print as an alias of the turn that it takes. Every step keeps its place."""
    steps: list[Step] = []
    for op, sources, arg, shape, dtype, device in graph.steps:
        if op is Op.PRINT:
            op, sources, arg = Op.ALIAS, sources[:1], None
        elif op is Op.LOOP:
            arg = arg._replace(body=replace(arg.body, graph=silenced(arg.body.graph)))
        steps.append((op, sources, arg, shape, dtype, device))
    return graph._replace(steps=tuple(steps))
