"""What fusion decided for each node, read back from its groups."""

from __future__ import annotations

from collections import defaultdict
from typing import TypeAlias

from treadle.analysis.reasons import Reason
from treadle.ir.index import capacity
from treadle.ir.node import Node
from treadle.ir.ops import Kind, Op
from treadle.planner.fusion.decisions import Fusion
from treadle.planner.fusion.groups import FusionGroup

DEMANDS = (
    Reason.RESULT, Reason.CONTIGUOUS, Reason.CALL_OPERAND, Reason.WRITTEN_BASE, Reason.COPIED, Reason.BARRIER,
    Reason.CALL_RESULT,
)  # fmt: skip
"""With one of these a value is stored whatever it costs, so the others are beside the point."""


Unit: TypeAlias = FusionGroup | Node
"""What becomes one call: a fusion group, or the node of a loop, a collective or a custom kernel."""


class Decisions:
    def __init__(self, fusion: Fusion, order: list[Node]) -> None:
        self._fusion = fusion
        self.writers: dict[Node, list[Unit]] = defaultdict(list)
        """Of each stored node. A concatenation has one for each piece."""
        self.members: dict[Unit, dict[Node, None]] = defaultdict(dict)
        """The nodes that each computes, sources first."""
        self._staged: set[Node] = set()
        for kernel in fusion.kernels:
            for stage in kernel.stages:
                self._staged.update([stage.staged.node] if stage.staged else ())
                for write in stage.writes:
                    self.writers[write.node].append(kernel)
        for node in order:
            if node.op is Op.OUTPUT:
                self.writers[node].append(node.sources[0])
            for unit in (*(use.stage.kernel for use in fusion.computed.get(node, ())), *self.writers.get(node, ())):
                self.members[unit][node] = None
            if node.op.kind is Kind.CALL:
                self.members[node][node] = None
        self._refusals: dict[Node, dict[Reason, None]] = defaultdict(dict)
        for node, reason in fusion.refusals:
            while node in fusion.aliases:
                node = node.sources[0]
            self._refusals[node][reason] = None

    def fate(self, node: Node) -> str:
        if node.op is Op.PARAMETER or node.op.kind is Kind.CALL:
            return "input" if node.op is Op.PARAMETER else "call"
        if node in self.writers:
            return "stored"
        if node in self._fusion.aliases:
            return "alias"
        return "staged" if node in self._staged else "inlined" if node in self._fusion.computed else "unused"

    def reasons(self, node: Node) -> list[Reason]:
        """Why a stored node was not fused, or why a staged one was not inlined."""
        fusion, found = self._fusion, [Reason.CALL_RESULT] if node.op is Op.OUTPUT else list(self._refusals[node])
        if node not in self.writers:
            return found if node in self._staged else []
        if demands := [reason for reason in found if reason in DEMANDS]:
            return demands
        reduction = fusion.estimates[node].reduction
        is_epilogue = fusion.estimates.follows_contraction(node) and reduction in self.members[self.writers[node][0]]
        if reduction and is_epilogue and (refusal := fusion.rematerialisation.refusal(reduction)):
            found.append(refusal)
        return found

    def heaviest(self, unit: Unit) -> Node:
        """The node that a kernel's time is put down to: its largest reduction, or else what it was opened for."""
        reductions = [node for node in self.members[unit] if node.op is Op.REDUCE]
        return max(
            reductions,
            key=lambda node: capacity(node.sources[0].shape),
            default=unit if isinstance(unit, Node) else unit.node,
        )
