"""Names for a plan's calls, such as `matmul_gelu`. They are only shown: no cache key and no decision depends on one.

A node is called after the Tensor method that made it, if origins were recorded, and otherwise after what it computes.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from treadle.analysis.contractions import as_factor
from treadle.ir.index import high
from treadle.ir.node import Node
from treadle.ir.ops import REARRANGING, SCANS, Kind, Op
from treadle.planner.plan import Call
from treadle.planner.tasks import Task
from treadle.support.origins import Origin

MOST_WORDS = 3
REDUCTIONS = {Op.ADD: "sum", Op.MUL: "prod", Op.MAX: "max", Op.MIN: "min"}
_WORDS = {Op.MAX: "maximum", Op.MIN: "minimum", Op.FMA: "mul add", Op.CHECK: "check_indices", Op.IOTA: "arange"}
_MINOR = {"arange", "div", *(op.name.lower() for op in Op if op.kind is Kind.ELEMENTWISE and op.cost <= 1)}
"""Arithmetic that says little about a kernel which does anything else."""
_GELU_SCALES = {Op.SIGMOID: math.sqrt(8 / math.pi), Op.ERF: math.sqrt(0.5)}
"""What each form of GELU multiplies by, just before its function."""
_SILENT = REARRANGING | {Op.CONSTANT, Op.SIZE, Op.CONTIGUOUS}


def _shows_windows(node: Node) -> bool:
    while node.op in (Op.RESHAPE, Op.PERMUTE, Op.EXPAND, Op.SLICE, Op.CAST):
        node = node.sources[0]
    return node.op is Op.WINDOW


def _is_product(node: Node) -> bool:
    """Whether `node` sums a product whose factors both run along the sum, and differ in their other axes."""
    if node.op is not Op.REDUCE or node.arg.combine is not Op.ADD or node.sources[0].op is not Op.MUL:
        return False
    left, right = ({*as_factor(factor).along.values()} for factor in node.sources[0].sources)
    return left != right and not (left & right).isdisjoint(node.arg.axes)


def _is_gelu(node: Node) -> bool:
    if node.op not in _GELU_SCALES or node.sources[0].op is not Op.MUL:
        return False
    scale = node.sources[0].sources[1]
    return scale.op is Op.CONSTANT and math.isclose(scale.arg.value, _GELU_SCALES[node.op], rel_tol=1e-6)


def _is_relu(node: Node) -> bool:
    if node.op is not Op.WHERE or node.sources[0].op is not Op.LE:
        return False
    condition, zero, value = node.sources
    return condition.sources == (value, zero) and zero.op is Op.CONSTANT and zero.arg.value == 0


def computed_words(node: Node) -> str:
    """What a node computes, whichever method made it."""
    if _is_product(node):
        return "conv" if any(map(_shows_windows, node.sources[0].sources)) else "matmul"
    if node.op is Op.REDUCE:
        word = REDUCTIONS[node.arg.combine]
        return f"{word}_pool" if _shows_windows(node.sources[0]) else word
    if node.op in SCANS:
        return f"cum{REDUCTIONS[node.arg.combine]}"
    if _is_gelu(node):
        return "gelu"
    return "relu" if _is_relu(node) else _WORDS.get(node.op, node.op.name.lower())


def _words(node: Node) -> str:
    return node.origin.method if node.origin and node.origin.method else computed_words(node)


def _kernel_name(members: Sequence[Node]) -> str:
    """The words for the weightiest of a kernel's nodes, in the order that it computes them."""
    parts = {node.sources[0] for node in members if _is_product(node) or _is_relu(node)}
    weights: dict[str, float] = {}
    for node in members:
        if node.op not in _SILENT and node not in parts:
            weight = math.inf if node.op.kind in (Kind.REDUCTION, Kind.BARRIER) else node.op.cost
            weights |= {word: max(weight, weights.get(word, 0)) for word in _words(node).split()}
    if {"max", "exp", "sum"} <= weights.keys():
        rest = [word for word in weights if word not in ("exp", "sum", "sub", "div", "mul")]
        weights = {"softmax" if word == "max" else word: weights[word] for word in rest}
    kept = sorted((word for word in weights if word not in _MINOR), key=lambda word: -weights[word])[:MOST_WORDS]
    # Minor words only bring a name up to two, the last computed first.
    kept += [word for word in reversed(weights) if word in _MINOR][: max(2 - len(kept), 0)]
    return "_".join(word for word in weights if word in kept)


def name_of(task: Task) -> str:
    node = task.node
    match node.op:
        case Op.LOOP:
            return f"loop_{high(node.arg.trips)}"
        case Op.ALLREDUCE:
            return f"{node.arg.name}_{node.arg.size}"
        case Op.CUSTOM:
            return task.kernel.title
        case Op.COPY:
            return "copy"
    plain = "copy" if task.reads else "fill"
    if task.group is None:
        return plain
    name = _kernel_name(task.members) or plain
    origin = task.heaviest.origin
    return f"{name}_backward" if origin and origin.is_gradient else name


def origin_of(task: Task) -> Origin | None:
    """Where the user wrote the task's heaviest node, if origins were recorded."""
    origins = (node.origin for node in (task.heaviest, *task.members))
    return next((origin for origin in origins if origin and origin.lines), None)


def distinctly_named(calls: Sequence[Call], taken: Counter[str]) -> tuple[Call, ...]:
    """The second `matmul` becomes `matmul_2`, and so on, through the bodies of loops too."""
    named = []
    for call in calls:
        name = call.name
        while name in taken:
            taken[call.name] += 1
            name = f"{call.name}_{taken[call.name]}"
        taken[name] = 1
        loop = call.loop and call.loop._replace(calls=distinctly_named(call.loop.calls, taken))
        named.append(replace(call, name=name, loop=loop))
    return tuple(named)
