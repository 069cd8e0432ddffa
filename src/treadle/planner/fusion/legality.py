"""May I? What a kernel cannot express or cannot hold, whatever it would save.

Each answer is the reason against, or None if there is none.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

from treadle.analysis.estimate import MOST_OPS, Estimates
from treadle.analysis.policy import Policy
from treadle.analysis.reasons import Reason
from treadle.analysis.rematerialisation import Rematerialisation
from treadle.ir.index import REMEMBERED_RESULTS, atoms
from treadle.ir.node import Node
from treadle.ir.ops import Op
from treadle.planner.fusion.groups import FusionGroup, Rank, Use
from treadle.planner.fusion.loops import SharedLoops, staged_bytes
from treadle.planner.fusion.views import Position

MOST_ATOMS = 32
"""In one position. Nested reshapes can double the divisions at every step."""
MOST_PIECES = 4
"""An inlined concatenation evaluates every piece for every element."""
SPARE_BUFFERS = 2 * MOST_PIECES
"""Covers what fusing one more node can add to a kernel, and a tensor that is both factors of a product."""


@functools.lru_cache(REMEMBERED_RESULTS)
def _is_tangled(position: Position) -> bool:
    return sum(len(atoms(index)) for index in position) > MOST_ATOMS


def _is_full(use: Use) -> bool:
    """Whether the stage has as many ops, or the position as many divisions, as compile quickly."""
    return use.stage.ops >= MOST_OPS or _is_tangled(use.position)


def against_a_reduction_at(use: Use) -> Reason | None:
    """A stage has one reduction, which runs under no guard and no lookup."""
    if use.in_term:
        return Reason.REDUCTION_IN_REDUCTION
    if use.guards or use.is_gathered:
        return Reason.REDUCTION_GUARDED
    return None if use.stage.takes_reduction else Reason.READER_REDUCES


class Legality:
    def __init__(self, estimates: Estimates, rematerialisation: Rematerialisation, policy: Policy) -> None:
        self._estimates, self._rematerialisation, self._policy = estimates, rematerialisation, policy

    def _is_crowded(self, group: FusionGroup) -> bool:
        return group.buffers + SPARE_BUFFERS > self._policy.target.most_buffers

    def _is_isolated_from(self, group: FusionGroup, reduction: Node) -> bool:
        return group.node in self._policy.isolated and self._rematerialisation.is_read_by(reduction)

    def against_inlining(self, node: Node, uses: Sequence[Use]) -> Reason | None:
        if node.op is not Op.EXPAND and any(map(_is_full, uses)):
            return Reason.FULL
        if len(node.sources) > 1 and any(self._is_crowded(use.group) for use in uses):
            return Reason.MANY_BUFFERS
        if node.op is Op.CONCATENATE and len(node.sources) > MOST_PIECES:
            return Reason.MANY_PIECES
        return self.against_reducing(node, uses[0]) if len(uses) == 1 else None

    def against_reducing(self, node: Node, use: Use) -> Reason | None:
        """Against computing `node` at `use`, if it is a reduction."""
        if node.op is not Op.REDUCE:
            return None
        if reason := against_a_reduction_at(use):
            return reason
        return Reason.ISOLATED if use.group.shared is not None and self._is_isolated_from(use.group, node) else None

    def against_joining(self, uses: Sequence[Use], is_stored: bool = False, due: Rank | None = None) -> Reason | None:
        """Against adding a node to the kernel of `uses`, which may have to store it before the kernel `due` runs."""
        group = uses[0].group
        if any(map(_is_full, uses)):
            return Reason.FULL
        if self._is_crowded(group):
            return Reason.MANY_BUFFERS
        if is_stored and not group.takes_outputs:
            return Reason.NO_OUTPUTS
        return Reason.NEEDED_EARLIER if due is not None and group.rank >= due else None

    def against_staging(self, node: Node, group: FusionGroup, loops: SharedLoops) -> Reason | None:
        reduction = self._estimates[node].reduction
        if reduction and self._is_isolated_from(group, reduction):
            return Reason.ISOLATED
        fits = self._estimates.costs.fits_staging(group.staged_bytes + staged_bytes(node, loops))
        return None if fits else Reason.TOO_LARGE

    def against_rematerialising(self, uses: Sequence[Use]) -> Reason | None:
        if any(_is_full(use) or use.guards or use.is_gathered for use in uses):
            return Reason.GUARDED
        return Reason.MANY_BUFFERS if any(self._is_crowded(use.group) for use in uses) else None
