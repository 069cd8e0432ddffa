"""Gradients of values: the part of their history that a gradient can reach is frozen, and then differentiated."""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterable, Sequence

from treadle.ir.node import Node
from treadle.ir.ops import Op
from treadle.lazy.evaluation import settled
from treadle.lazy.history import history
from treadle.lazy.snapshot import Snapshot
from treadle.lazy.transaction import bookkeeping
from treadle.lazy.value import Value, placed_like
from treadle.passes.autodiff.reverse import gradient_sources, gradients
from treadle.support.errors import GradientError
from treadle.support.memory import note_reader
from treadle.support.traversal import postorder

GRADIENT = "gradient"
"""The `arg` of an alias that holds a gradient. It is a function of any target, even one that its formula lacks."""


def _gradient_sources(value: Value) -> Sequence[Value]:
    """A result of `jit` gets its sources when a gradient first needs them."""
    if (redo := value.redo) is not None and value.buffer is not None:
        redone = redo()
        note_reader(redone.readers, value)
        with bookkeeping:
            if value.redo is not None:
                value.op, value.sources, value.redo = Op.ALIAS, (redone,), None
    return gradient_sources(value)


def differentiable_order(values: Iterable[Value]) -> list[Value]:
    """The values and all that a gradient can reach from them, sources first."""
    return postorder(values, _gradient_sources)


def _custom_adjoint(
    snapshot: Snapshot, call: Node, given: Sequence[Node | None], needed: Sequence[bool]
) -> list[Node | None]:
    """The user's rule is a function of tensors, so it works on values."""
    (thawed,), seeds = snapshot.thaw([call]), [node and snapshot.thaw([node])[0] for node in given]
    found = call.arg.adjoint(thawed, seeds) if call.op is Op.CUSTOM else call.arg.rule.adjoint(thawed, seeds, needed)
    return [value and snapshot.freeze([value])[0] for value in found]


class Differentiation:
    """The history of `output`, as it is now."""

    def __init__(self, output: Value) -> None:
        self._output, self._snapshot = output, Snapshot()
        self.order = settled(lambda: differentiable_order([output]))
        self._snapshot.freeze([output], gradient_sources)

    def require_whole(self, targets: Collection[Value]) -> None:
        """Raises if a path to a target went through a value that has since let go of its sources."""
        lost = history.ancestors(value for value in self.order if not value.sources)
        # What a lost ancestor was itself made from is lost too.
        if lost and not set(targets).isdisjoint(differentiable_order(lost)):
            raise GradientError(
                "the history between this tensor and a target was dropped when a value between them was computed. "
                "Take the gradient before computing, or give the target requires_grad=True."
            )

    def gradients(self, seed: Value, targets: Iterable[Value]) -> dict[Value, Value]:
        """For each target that has one. On a group, each member gets the gradient of just the part that it holds."""
        snapshot, node = self._snapshot, self._snapshot.node
        seeds, adjoint = {node(self._output): node(seed)}, functools.partial(_custom_adjoint, snapshot)
        found = gradients(seeds, [*map(node, targets)], adjoint)
        pairs = zip(snapshot.thaw(found), snapshot.thaw(found.values()))
        return {target: placed_like(gradient, target) for target, gradient in pairs}


def gradients_for(output: Value, seed: Value, targets: Sequence[Value]) -> dict[Value, Value]:
    differentiation = Differentiation(output)
    differentiation.require_whole(targets)
    return differentiation.gradients(seed, targets)


def given_out(found: dict[Value, Value], target: Value) -> Value:
    return (found[target] if target in found else target.filled(0)).alias(GRADIENT)
