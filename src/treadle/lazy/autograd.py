"""Gradients of values: the part of their history that a gradient can reach is frozen, and then differentiated."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

from treadle.ir.node import Node, substituted
from treadle.ir.ops import Kind, Op
from treadle.lazy.evaluation import settled
from treadle.lazy.history import history
from treadle.lazy.ownership import hold
from treadle.lazy.snapshot import Snapshot
from treadle.lazy.transaction import bookkeeping
from treadle.lazy.value import Value, placed_like
from treadle.passes.autodiff.checkpoints import region_of
from treadle.passes.autodiff.forward import pushed_forward
from treadle.passes.autodiff.reverse import gradient_sources, gradients
from treadle.support.buffers import note_reader
from treadle.support.errors import GradientError
from treadle.support.traversal import postorder

GRADIENT = "gradient"
"""The `arg` of an alias that holds a gradient. A gradient counts as a function of any target, even one that its formula
lacks."""


def restore_sources(value: Value) -> None:
    """A result of `jit` gets its sources when a gradient first needs them."""
    if (redo := value.redo) is not None and value.buffer is not None:
        redone = redo()
        note_reader(redone.readers, value)
        with bookkeeping:
            if value.redo is not None:
                value.op, value.sources, value.redo = Op.ALIAS, (redone,), None


def _gradient_sources(value: Value) -> Sequence[Value]:
    restore_sources(value)
    return gradient_sources(value)


def differentiable_order(values: Iterable[Value]) -> list[Value]:
    """The values and all that a gradient can reach from them, sources first."""
    return postorder(values, _gradient_sources)


def _custom_adjoint(
    snapshot: Snapshot, call: Node, given: Sequence[Node | None], needed: Sequence[bool]
) -> list[Node | None]:
    """The user's rule is a function of tensors, so it works on values."""
    (thawed,) = snapshot.thaw([call])
    seeds = [node and snapshot.thaw([node])[0] for node in given]
    found = call.arg.adjoint(thawed, seeds) if call.op is Op.CUSTOM else call.arg.rule.adjoint(thawed, seeds, needed)
    return [value and snapshot.freeze([value])[0] for value in found]


class Differentiation:
    """The history of `outputs`, as it is now."""

    def __init__(self, outputs: Sequence[Value]) -> None:
        self._snapshot = Snapshot()
        self._capture: Callable[[Node], Node | None] | None = None
        self.order = settled(lambda: differentiable_order(outputs))
        # What a checkpoint computes again includes masks and indices, which no gradient reaches.
        repeated = {each for value in self.order if value.op is Op.CHECKPOINT for each in region_of(value)}
        self._outputs = self._snapshot.freeze(
            outputs, lambda value: value.sources if value in repeated else gradient_sources(value)
        )
        self._held = hold(self._snapshot.nodes)
        """So that no write takes over their memory before a derivative has been asked for."""

    def forked(self, stand_in: Callable[[Value], Value] | None = None) -> Differentiation:
        """A copy, so that this one holds nothing that is made from it. Derivatives read values by their `stand_in`."""
        fork, recorded = copy.copy(self), self._snapshot
        fork._snapshot = snapshot = recorded.copy()

        def capture(node: Node) -> Node | None:
            if stand_in is None or node not in recorded or node.op.kind is Kind.CALL:
                return None
            (value,) = recorded.thaw([node])
            # A view is taken again, since a stand-in for a broadcast would be stored at its whole size.
            return None if node.op.kind is Kind.VIEW and not value.slot else snapshot.node(stand_in(value))

        fork._capture = capture if stand_in else None
        return fork

    def _thawed(self, nodes: Sequence[Node]) -> list[Value]:
        if self._capture:
            capture = functools.cache(self._capture)
            order = postorder(nodes, lambda node: () if capture(node) else node.sources)
            nodes = substituted(nodes, {node: stand_in for node in order if (stand_in := capture(node))})
        return self._snapshot.thaw(nodes)

    def require_whole(self, targets: Collection[Value]) -> None:
        """Raises if a path to a target went through a value that has since let go of its sources."""
        lost = history.ancestors(value for value in self.order if not value.sources)
        # What a lost ancestor was itself made from is lost too.
        if lost and not set(targets).isdisjoint(differentiable_order(lost)):
            raise GradientError(
                "the history between this tensor and a target was dropped when a value between them was computed. "
                "Take the gradient before computing, or give the target requires_grad=True."
            )

    def gradients(self, seeds: Sequence[Value | None], targets: Iterable[Value]) -> dict[Value, Value]:
        """For each target that has one. On a group, each member gets the gradient of just the part that it holds."""
        snapshot, node = self._snapshot, self._snapshot.node
        given = {output: node(seed) for output, seed in zip(self._outputs, seeds) if seed}
        found = gradients(given, [*map(node, targets)], functools.partial(_custom_adjoint, snapshot))
        values = self._thawed([*found, *found.values()])
        likes, results = values[: len(found)], values[len(found) :]
        return {target: placed_like(result, like) for target, like, result in zip(snapshot.thaw(found), likes, results)}

    def tangents(self, seeds: Mapping[Value, Value]) -> tuple[list[Value], list[Value | None]]:
        """Values equal to the outputs, and their tangents. `seeds` gives those of the inputs."""
        adjoint = functools.partial(_custom_adjoint, self._snapshot)
        outputs, found = pushed_forward(self._outputs, self._snapshot.pairs(seeds), adjoint)
        values = self._thawed([*outputs, *filter(None, found)])
        tangents = iter(values[len(outputs) :])
        return values[: len(outputs)], [next(tangents) if tangent else None for tangent in found]


def gradients_for(output: Value, seed: Value, targets: Sequence[Value]) -> dict[Value, Value]:
    differentiation = Differentiation([output])
    differentiation.require_whole(targets)
    return differentiation.gradients([seed], targets)


def given_out(found: dict[Value, Value], target: Value) -> Value:
    """The gradient of `target` as the user gets it: zeros if none was `found`."""
    return (found[target] if target in found else target.filled(0)).alias(GRADIENT)
