"""What fusion decided for each node, read back from its groups."""

from __future__ import annotations

from collections import defaultdict

from treadle.analysis.reasons import Reason
from treadle.ir.node import Node
from treadle.ir.ops import Kind, Op
from treadle.planner.fusion.walk import Fusion

DEMANDS = (
    Reason.RESULT, Reason.CONTIGUOUS, Reason.CALL_OPERAND, Reason.WRITTEN_BASE, Reason.COPIED, Reason.BARRIER,
    Reason.CALL_RESULT,
)  # fmt: skip
"""The reasons for which a value is stored whatever it costs. If one applies, the page shows no other."""


class Decisions:
    """The fate of each node of a fused graph, and the reasons for it."""

    def __init__(self, fusion: Fusion) -> None:
        self._fusion = fusion
        self._writers = {write.node: group for group in reversed(fusion.groups) for write in group.writes}
        self._staged = {write.node for group in fusion.groups for write in group.staged}
        self._refusals: dict[Node, dict[Reason, None]] = defaultdict(dict)
        for node, reason in fusion.refusals:
            while node in fusion.aliases:
                node = node.sources[0]
            self._refusals[node][reason] = None

    def fate(self, node: Node) -> str:
        if node.op is Op.PARAMETER:
            return "input"
        if node.op.kind is Kind.CALL:
            return "call"
        if node in self._writers or node.op is Op.OUTPUT:
            return "stored"
        if node in self._fusion.aliases:
            return "alias"
        if node in self._staged:
            return "staged"
        return "inlined" if node in self._fusion.computed else "unused"

    def reasons(self, node: Node) -> list[Reason]:
        """Why a stored node was not fused, or why a staged one was not inlined."""
        if node.op is Op.OUTPUT:
            return [Reason.CALL_RESULT]
        fusion, found = self._fusion, list(self._refusals[node])
        if node not in self._writers:
            return found if node in self._staged else []
        if demands := [reason for reason in found if reason in DEMANDS]:
            return demands
        reduction = fusion.estimates[node].reduction
        is_epilogue = fusion.estimates.follows_contraction(node) and reduction in self._writers[node].members
        # An epilogue is stored in its reduction's place, so the reason for storing the reduction is its own too.
        if reduction and is_epilogue and (refusal := fusion.rematerialisation.refusal(reduction)):
            found.append(refusal)
        return found
