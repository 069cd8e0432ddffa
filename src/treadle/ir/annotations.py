"""Annotations: calls that compute nothing, and say how their results are to be differentiated.

The first sources of such a call are its results. It is removed before a graph is compiled.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any, NamedTuple

from treadle.ir.dtype import Constant
from treadle.ir.graph import Graph, Step
from treadle.ir.index import Shape
from treadle.ir.node import Type
from treadle.ir.ops import ANNOTATIONS, Op


class CustomGradient(NamedTuple):
    """The `arg` of a `custom_vjp`. After the results come the operands of `rule`, which gives their gradients."""

    rule: Any
    types: tuple[Type, ...]
    sizes: Shape
    """The run-time integers among the rule's arguments."""
    batchings: tuple[tuple[bool, ...], ...] = ()
    """For each `vmap` around the call, from the innermost, the operands that it has given an axis."""

    def __repr__(self) -> str:
        return repr(self.rule)


class Checkpoint(NamedTuple):
    """The `arg` of a `checkpoint`. After the results come the values that a gradient computes them from again."""

    types: tuple[Type, ...]


def _is_annotated(graph: Graph) -> bool:
    for op, _, arg, _, _, _ in graph.steps:
        if op in ANNOTATIONS or (op is Op.LOOP and _is_annotated(arg.body.graph)):
            return True
    return False


def without_annotations(graph: Graph) -> Graph:
    """The graph with each annotated result as an alias of its source. Every step keeps its place.

    What is left holds no function of the user's, so it serves as a key.
    """
    if not _is_annotated(graph):
        return graph
    steps: list[Step] = []
    for op, sources, arg, shape, dtype, device in graph.steps:
        if op in ANNOTATIONS:
            op, sources, arg = Op.CONSTANT, (), Constant.of(0, dtype)
        elif op is Op.OUTPUT:
            call_op, call_sources, *_ = graph.steps[sources[0]]
            if call_op in ANNOTATIONS:
                op, sources, arg = Op.ALIAS, (call_sources[arg],), None
        elif op is Op.LOOP:
            arg = arg._replace(body=replace(arg.body, graph=without_annotations(arg.body.graph)))
        steps.append((op, sources, arg, shape, dtype, device))
    return graph._replace(steps=tuple(steps))
