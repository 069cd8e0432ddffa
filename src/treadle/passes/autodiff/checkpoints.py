"""The adjoint of a checkpoint: its results are computed again from its operands, and that copy is differentiated.

The sources of a checkpoint are its results and then its operands. All that lies between them is its region.
"""

from __future__ import annotations

import itertools
from collections.abc import Collection, Sequence

from treadle.ir.node import AnyOperation, Node, parameter, substituted
from treadle.ir.ops import Kind, Op
from treadle.passes.autodiff.loops import Differentiate, seeds_of
from treadle.support.traversal import postorder


def region_of(call: AnyOperation) -> list[AnyOperation]:
    count = len(call.arg.types)
    operands = set(call.sources[count:])
    order = postorder(call.sources[:count], lambda each: () if each in operands else each.sources)
    return [each for each in order if each not in operands]


def _stored(gradient: Node) -> tuple[Node, Node]:
    """`gradient`, read from memory; and what is stored for that, which has none of its padding or broadcasts."""
    if gradient.op not in (Op.RESHAPE, Op.PERMUTE, Op.EXPAND, Op.PAD):
        core = gradient.apply(Op.CONTIGUOUS)
        return core, core
    inner, core = _stored(gradient.sources[0])
    return gradient.with_sources((inner,)), core


class CheckpointAdjoints:
    """The adjoints of one backward pass's checkpoints. They take turns, so that one region at a time is in memory."""

    def __init__(self, targets: Collection[Node], differentiate: Differentiate) -> None:
        self._targets, self._differentiate = set(targets), differentiate
        self._finished: list[Node] = []
        """The gradients from the last adjoint. Each is stored, or its kernel would read that region much later."""

    def __call__(self, call: Node, gradients: Sequence[Node | None], needed: Sequence[bool]) -> list[Node | None]:
        count = len(gradients)
        results, operands = call.sources[:count], call.sources[count:]
        if not self._targets.isdisjoint(region_of(call)):
            return [*gradients, *[None] * len(operands)]  # A copy of the region would not have that target.

        first, *others = [*filter(None, gradients), *self._finished]
        turn = first.apply(Op.AFTER, *others).apply(Op.DETACH)
        inputs = {operand: parameter(*operand.type) for operand in operands}
        seeds = [gradient and parameter(*gradient.type) for gradient in gradients]
        actual = {seed: gradient for seed, gradient in zip(seeds, gradients) if seed and gradient}
        for operand, stand_in in inputs.items():
            is_constant = operand.op.kind is Kind.LEAF and operand.op is not Op.PARAMETER
            actual[stand_in] = operand if is_constant else operand.apply(Op.AFTER, turn)

        wanted = [inputs[operand] for operand in itertools.compress(operands, needed[count:])]
        found = self._differentiate(seeds_of(substituted(results, inputs), seeds), wanted)
        stored = dict(zip(found, map(_stored, substituted([*found.values()], actual))))
        self._finished = [core for _, core in stored.values()]
        # One node may stand for several operands, and gets its gradient once.
        parts = {operand: stored[stand_in][0] for operand, stand_in in inputs.items() if stand_in in stored}
        return [*[None] * count, *(parts.pop(operand, None) for operand in operands)]
