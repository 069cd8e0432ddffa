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
    """The `arg` of a call whose further sources are the operands of `rule`, which gives their gradients."""

    rule: Any
    types: tuple[Type, ...]
    sizes: Shape
    """The run-time integers among the rule's arguments."""
    batchings: tuple[tuple[bool, ...], ...] = ()
    """For each `vmap` around the call, from the innermost, the operands that it has given an axis."""

    def __repr__(self) -> str:
        return repr(self.rule)


class Checkpoint(NamedTuple):
    """The `arg` of a call whose further sources are what a gradient computes its results from again."""

    types: tuple[Type, ...]


def _is_annotated(graph: Graph) -> bool:
    for op, _, arg, _, _, _ in graph.steps:
        if op in ANNOTATIONS or (op is Op.LOOP and _is_annotated(arg.body.graph)):
            return True
    return False


def without_annotations(graph: Graph) -> Graph:
    """Every step keeps its place. What is left holds no function of the user's, so it serves as a key."""
    if not _is_annotated(graph):
        return graph
    steps: list[Step] = []
    for op, sources, arg, shape, dtype, device in graph.steps:
        if op in ANNOTATIONS:
            op, sources, arg = Op.CONSTANT, (), Constant.of(0, dtype)
        elif op is Op.OUTPUT and (call := graph.steps[sources[0]])[0] in ANNOTATIONS:
            op, sources, arg = Op.ALIAS, (call[1][arg],), None
        elif op is Op.LOOP:
            arg = arg._replace(body=replace(arg.body, graph=without_annotations(arg.body.graph)))
        steps.append((op, sources, arg, shape, dtype, device))
    return graph._replace(steps=tuple(steps))
