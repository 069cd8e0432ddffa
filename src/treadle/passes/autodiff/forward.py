"""Forward-mode differentiation, as a pass from a graph to a larger one.

A tangent is how a value moves as the inputs move in some direction. No derivative is written here: an op is linear, or
its Jacobian is diagonal and so its own transpose, or else its adjoint is transposed.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

from treadle.ir.dtype import Constant
from treadle.ir.loop import Loop, loop_index, stand_ins
from treadle.ir.node import Node, Type, constant, parameter, substituted, topological_order
from treadle.ir.ops import Kind, Op
from treadle.passes.autodiff import rules as reverse
from treadle.passes.autodiff.loops import seeds_of
from treadle.passes.autodiff.reverse import CallAdjoint, differentiable_order, gradients
from treadle.passes.loops import closed_with_companions
from treadle.passes.rule_table import RuleTable
from treadle.support.errors import GradientError
from treadle.support.recorder import recorder

Tangents: TypeAlias = Sequence[Node | None]
"""None stands for a tangent that is known to be zero."""
Rule: TypeAlias = Callable[[Node, Tangents], Node | None]
"""Gets a node and the tangents of its sources, of which at least one is not None, and gives the node's."""
RULES = RuleTable[Rule]()
rule = RULES.rule


def _no_custom_adjoint(call: Node, given: Tangents, needed: Sequence[bool]) -> Tangents:
    raise AssertionError("the adjoint of an op holds no call")


def _transposed(
    adjoint: Callable[[Node, Tangents], Tangents], node: Node, types: Sequence[Type], tangents: Tangents,
    custom_adjoint: CallAdjoint = _no_custom_adjoint,
) -> list[Node | None]:  # fmt: skip
    """The tangents of the results of `node`, which have `types`.

    `adjoint` is linear in their gradients, so differentiating it for those gives its transpose, at any value of them.
    """
    sources = [each if each.op is Op.CONSTANT else parameter(*each.type) for each in node.sources]
    seeds = [parameter(shape, dtype, device) if dtype.is_inexact else None for shape, dtype, device in types]
    parts = adjoint(node.with_sources(tuple(sources)), seeds)
    pairs = [(part, tangent) for part, tangent in zip(parts, tangents) if part and tangent]
    outputs, inputs = [part for part, _ in pairs], [parameter(*tangent.type) for _, tangent in pairs]
    targets = {seed for seed in seeds if seed}
    found = gradients(seeds_of(outputs, inputs), targets, custom_adjoint)
    if not found and not targets.isdisjoint(topological_order(outputs)):
        raise GradientError("it detaches the gradients that it gets.")
    # At 0 an op's own rule would mask an overflow, and at 1 a user's rule might clip.
    point = 0 if node.op.kind is Kind.CALL else 1
    actual = {seed: seed.filled(point) for seed in targets} | dict(zip(sources, node.sources))
    actual |= {stand_in: tangent for stand_in, (_, tangent) in zip(inputs, pairs)}
    found = dict(zip(found, substituted([*found.values()], actual)))
    return [seed and found.get(seed) for seed in seeds]


def _by_transposing(node: Node, tangents: Tangents) -> Node | None:
    def adjoint(copy: Node, seeds: Tangents) -> Tangents:
        (seed,) = filter(None, seeds)
        return [tangent and reverse.RULES[node.op](seed, copy, number) for number, tangent in enumerate(tangents)]

    return _transposed(adjoint, node, [node.type], tangents)[0]


@rule(*(op for op in reverse.RULES if op.kind is Kind.ELEMENTWISE))
def _diagonal(node: Node, tangents: Tangents) -> Node | None:
    """The adjoint of a complex op has the conjugate of its derivative, which two more conjugates undo."""
    parts = [
        tangent and reverse.RULES[node.op](tangent.conjugate(), node, number) for number, tangent in enumerate(tangents)
    ]
    return functools.reduce(operator.add, filter(None, parts)).conjugate() if any(parts) else None


@rule(*(op for op in reverse.RULES if op.kind in (Kind.IDENTITY, Kind.VIEW)))
@rule(Op.CAST, Op.ROUND_TO, Op.UPDATE, Op.COPY, Op.SHARD, Op.REAL, Op.IMAG, Op.COMPLEX)
def _linear(node: Node, tangents: Tangents) -> Node:
    """The same op of the tangents. Positions stay as they are."""
    first, *others = (
        (tangent or source.filled(0)) if source.dtype.is_inexact else source
        for tangent, source in zip(tangents, node.sources)
    )
    arg = node.arg._replace(fill=Constant.of(0, node.dtype)) if node.op is Op.PAD else node.arg
    return first.apply(node.op, *others, arg=None if node.op is Op.ALIAS else arg)


@rule(Op.AFTER, Op.SHARD_LIKE)
def _linear_in_first(node: Node, tangents: Tangents) -> Node | None:
    return tangents[0] and tangents[0].apply(node.op, *node.sources[1:])


@rule(Op.CONTIGUOUS)
def _contiguous(node: Node, tangents: Tangents) -> Node | None:
    return tangents[0] and tangents[0].apply(Op.CONTIGUOUS)  # Opts name the axes of the value's own kernel.


@rule(Op.WHERE)
def _where(node: Node, tangents: Tangents) -> Node:
    return node.sources[0].where(tangents[1] or 0, tangents[2] or 0)


@rule(Op.REDUCE, Op.PREFIX, Op.SCATTER)
def _combining(node: Node, tangents: Tangents) -> Node | None:
    if node.arg.combine not in (Op.ADD, None):
        return _by_transposing(node, tangents)
    if node.op is Op.REDUCE and node.sources[0].op is Op.MUL and tangents[0] and tangents[0].op is Op.ADD:
        # Apart, each of the product rule's two terms is a matrix product.
        left, right = (term.apply(Op.REDUCE, arg=node.arg) for term in tangents[0].sources)
        return left + right
    return _linear(node, tangents)


def _loop(call: Node, tangents: Tangents, custom_adjoint: CallAdjoint) -> tuple[list[Node], Tangents]:
    """One loop that carries the values and their tangents. Gives the results of both kinds."""
    loop: Loop = call.arg
    body, count = loop.body, loop.body.carries
    index, inputs = loop_index(loop.trips), stand_ins(call.sources)
    moving = {place for place, tangent in enumerate(tangents) if tangent}
    carried = [
        place for place in range(count) if inputs[place].dtype.is_inexact and body.reached_from([place]) & moving
    ]
    seeds = {inputs[place]: parameter(*inputs[place].type) for place in sorted({*carried, *moving})}
    results, found = pushed_forward(loop.iteration(index.index, inputs), seeds, custom_adjoint)

    carries, captured = dict(zip(inputs[:count], call.sources)), dict(zip(inputs[count:], call.sources[count:]))
    for place, (stand_in, tangent) in enumerate(zip(inputs, tangents)):
        if stand_in in seeds:
            starts = carries if place < count else captured
            starts[seeds[stand_in]] = tangent or constant(0, *stand_in.type)
    stacked = [place for place in range(count, len(results)) if found[place]]
    companions = {place: found[place] or results[place].filled(0) for place in (*carried, *stacked)}
    return closed_with_companions(loop, index, carries, captured, results, companions)


def _custom(call: Node, tangents: Tangents, custom_adjoint: CallAdjoint) -> Tangents:
    needed = [tangent is not None for tangent in tangents]
    try:
        return _transposed(
            lambda copy, seeds: custom_adjoint(copy, seeds, needed), call, call.arg.types, tangents, custom_adjoint
        )
    except GradientError as error:
        raise GradientError(f"forward mode differentiates the backward rule of {call.arg}, but {error}") from None


def pushed_forward(
    outputs: Sequence[Node], seeds: Mapping[Node, Node], custom_adjoint: CallAdjoint
) -> tuple[list[Node], list[Node | None]]:
    """Nodes equal to `outputs`, and their tangents. `seeds` gives the tangent of each input.

    A loop is replaced by one that also carries tangents, so what follows it is made anew.
    """
    values: dict[Node, Node] = {}
    found: dict[Node, Node | None] = dict(seeds)
    loops: dict[Node, list[Node]] = {}
    calls: dict[Node, Tangents] = {}
    for old in recorder.attributed(differentiable_order(outputs), is_gradient=True):
        node = values[old] = old.with_sources(tuple(values.get(source, source) for source in old.sources))
        tangents = [found.get(source) for source in old.differentiable_sources]
        if old.op is Op.OUTPUT and old.sources[0] in calls:
            (call,) = old.sources
            found[old] = calls[call][old.arg]
            if call in loops:
                values[old] = loops[call][old.arg]
        elif old in seeds or not any(tangents):
            continue
        elif node.op is Op.LOOP:
            loops[old], calls[old] = _loop(node, tangents, custom_adjoint)
        elif node.op is Op.CHECKPOINT:
            calls[old] = tangents
        elif node.op.kind is Kind.CALL:
            calls[old] = _custom(node, tangents, custom_adjoint)
        else:
            found[old] = RULES[node.op](node, tangents)
    return [values[node] for node in outputs], [found.get(node) for node in outputs]
