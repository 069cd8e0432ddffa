"""What fusion decided for each node, read back from its drafts."""

from __future__ import annotations

from collections import defaultdict

from treadle.ir.graph import Node
from treadle.ir.index import capacity
from treadle.ir.ops import Kind, Op
from treadle.schedule.fusion import Fusion
from treadle.schedule.reasons import Reason

_DEMANDS = (
    Reason.RESULT, Reason.CONTIGUOUS, Reason.CALL_OPERAND, Reason.WRITTEN_BASE, Reason.COPIED, Reason.BARRIER,
    Reason.CALL_RESULT,
)  # fmt: skip
"""With one of these a value is stored whatever it costs, so the others are beside the point."""


class Decisions:
    """A kernel goes by its root: the node that it was opened for."""

    def __init__(self, fusion: Fusion, order: list[Node]) -> None:
        self._fusion = fusion
        self.writer: dict[Node, Node] = {}
        """For each stored node, the root of the call that stores it."""
        self.members: dict[Node, dict[Node, None]] = defaultdict(dict)
        """For each root, the nodes that its kernel computes, sources first."""
        self._staged: set[Node] = set()
        for kernel in fusion.kernels:
            for stage in kernel.stages:
                self.writer.update((write.node, kernel.node) for write in stage.writes)
                self._staged.update([stage.staged.node] if stage.staged else ())
        for node in order:
            if node.op is Op.OUTPUT:
                self.writer[node] = node.sources[0]
            for use in fusion.computed.get(node, ()):
                self.members[use.stage.kernel.node][node] = None
            if node in self.writer or node.op.kind is Kind.CALL:
                self.members[self.writer.get(node, node)][node] = None
        self._refusals: dict[Node, dict[Reason, None]] = defaultdict(dict)
        for node, reason in fusion.refusals:
            while node in fusion.aliases:
                node = node.sources[0]
            self._refusals[node][reason] = None

    def fate(self, node: Node) -> str:
        if node.op is Op.PARAMETER or node.op.kind is Kind.CALL:
            return "input" if node.op is Op.PARAMETER else "call"
        if node in self.writer:
            return "stored"
        if node in self._fusion.aliases:
            return "alias"
        return "staged" if node in self._staged else "inlined" if node in self._fusion.computed else "unused"

    def reasons(self, node: Node) -> list[Reason]:
        """Why a stored node was not fused, or why a staged one was not inlined."""
        fusion, found = self._fusion, [Reason.CALL_RESULT] if node.op is Op.OUTPUT else list(self._refusals[node])
        if node not in self.writer:
            return found if node in self._staged else []
        if demands := [reason for reason in found if reason in _DEMANDS]:
            return demands
        reduction = fusion.estimates[node].reduction
        is_epilogue = fusion.estimates.follows_contraction(node) and reduction in self.members[self.writer[node]]
        if reduction and is_epilogue and (refusal := fusion.transients.refusal(reduction)):
            found.append(refusal)
        return found

    def heaviest(self, root: Node) -> Node:
        """The node that a kernel's time is put down to: its largest reduction, or else its root."""
        reductions = [node for node in self.members[root] if node.op is Op.REDUCE]
        return max(reductions, key=lambda node: capacity(node.sources[0].shape), default=root)
