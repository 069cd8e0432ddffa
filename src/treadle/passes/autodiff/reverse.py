"""Reverse-mode differentiation, as a pass from a graph to a larger one."""

from __future__ import annotations

import functools
import operator
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import TypeAlias

from treadle.ir.dimensions import resolved
from treadle.ir.node import AnyOperation, Node, constant, with_size
from treadle.ir.ops import Op
from treadle.passes.autodiff.checkpoints import CheckpointAdjoints
from treadle.passes.autodiff.loops import loop_adjoint
from treadle.passes.autodiff.rules import RULES
from treadle.support.recorder import recorder
from treadle.support.traversal import postorder

CallAdjoint: TypeAlias = Callable[[Node, Sequence[Node | None], Sequence[bool]], Sequence[Node | None]]
"""From a call, its results' gradients and which sources need one, to those of its sources."""


def gradient_sources(operation: AnyOperation) -> list[AnyOperation]:
    return [source for source in operation.differentiable_sources if source.dtype.is_inexact]


def differentiable_order(outputs: Iterable[Node]) -> list[Node]:
    """The outputs and all that a gradient can reach from them, sources first."""
    return postorder(outputs, gradient_sources)


def _padded_axis(node: Node) -> int | None:
    """The axis along which `node` pads its source with a constant number of zeros, if that is all that it does."""
    if node.op is not Op.PAD or node.arg.fill.value != 0:
        return None
    axes = [axis for axis, pair in enumerate(node.arg.widths) if pair != (0, 0)]
    if len(axes) != 1:
        return None
    (axis,) = axes
    return axis if all(type(each) is int for each in (*node.arg.widths[axis], resolved(node.shape[axis]))) else None


def _joined(parts: Sequence[Node], axis: int) -> list[Node]:
    """Padded parts that do not overlap are concatenated, so that the gradients of n slices take linear time."""
    whole, pieces, rest, end = parts[0], [], [], 0
    length = resolved(whole.shape[axis])
    for part in sorted(parts, key=lambda each: each.arg.widths[axis]):
        if (gap := part.arg.widths[axis][0] - end) < 0:
            rest.append(part)
            continue
        if gap > 0:
            pieces.append(constant(0, with_size(whole.shape, axis, gap), whole.dtype, whole.device))
        pieces.append(part.sources[0])
        end = length - part.arg.widths[axis][1]
    return [pieces[0].apply(Op.CONCATENATE, *pieces[1:], arg=axis).pad(axis, 0, length - end), *rest]


def _total(parts: Sequence[Node]) -> Node:
    by_axis: dict[int | None, list[Node]] = defaultdict(list)
    for part in parts:
        by_axis[_padded_axis(part)].append(part)
    groups = (group if axis is None or len(group) == 1 else _joined(group, axis) for axis, group in by_axis.items())
    return functools.reduce(operator.add, (part for group in groups for part in group))


def gradients(seeds: Mapping[Node, Node], targets: Collection[Node], custom_adjoint: CallAdjoint) -> dict[Node, Node]:
    """The gradient of each target that has one, from `seeds`, those of the outputs.

    `custom_adjoint` runs the user's own rule for a call.
    """
    order = differentiable_order(seeds)
    wanted = set(targets)
    needed = set(wanted)
    for node in order:
        if not needed.isdisjoint(node.differentiable_sources):
            needed.add(node)
    differentiate = functools.partial(gradients, custom_adjoint=custom_adjoint)
    call_adjoints: dict[Op, CallAdjoint] = {
        Op.LOOP: functools.partial(loop_adjoint, differentiate=differentiate),
        Op.CHECKPOINT: CheckpointAdjoints(wanted, differentiate),
    }
    # A node's gradient is the sum of the parts that its readers give it. A call has such parts for each result.
    parts: dict[Node, list[Node]] = defaultdict(list, {node: [seed] for node, seed in seeds.items()})
    result_parts: dict[Node, list[list[Node]]] = {}
    found, behind_steps = {}, []
    for node in recorder.attributed(reversed(order), is_gradient=True):
        if node in result_parts:
            given = [_total(each) if each else None for each in result_parts.pop(node)]
            are_needed = [source in needed for source in node.sources]
            adjoints = call_adjoints.get(node.op, custom_adjoint)(node, given, are_needed)
            for source, part, is_needed in zip(node.sources, adjoints, are_needed):
                if is_needed and part is not None:
                    parts[source].append(part)
        if node not in parts:
            continue
        gradient = _total(parts.pop(node))
        if node in wanted:
            found[node] = gradient
        for number, source in enumerate(node.differentiable_sources):
            if source not in needed:
                continue
            if node.op is Op.OUTPUT:
                result_parts.setdefault(source, [[] for _ in source.arg.types])[node.arg].append(gradient)
            elif (part := RULES[node.op](gradient, node, number)) is not None:
                parts[source].append(part)
            else:
                behind_steps.append(source)
    # A step function's zero is given to the targets directly: on the way it would cost work, and might meet infinity.
    return {node: node.filled(0) for node in differentiable_order(behind_steps) if node in wanted} | found
