"""What becomes of a node, once all its uses are known.

Each way to keep a node out of memory faces two questions: may it be done (`legality.py`), and does it pay
(`profit.py`). Deciding changes nothing. The walk (`walk.py`) carries a decision out.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeAlias

from treadle.analysis.estimate import Estimates
from treadle.analysis.policy import Policy
from treadle.analysis.reasons import Reason
from treadle.analysis.rematerialisation import Rematerialisation
from treadle.ir.node import Node
from treadle.ir.ops import Kind, Op
from treadle.planner.fusion.groups import FusionGroup, Rank, Use
from treadle.planner.fusion.legality import Legality
from treadle.planner.fusion.loops import SharedLoops, shared_loops
from treadle.planner.fusion.profit import Profit


class Inline(NamedTuple):
    """Compute the node at each of these uses."""

    uses: Sequence[Use]
    is_stored: bool = False
    """Whether the one use also stores the node, for later kernels."""


class Stage(NamedTuple):
    """Compute the node into a small buffer, inside these loops of its reader's kernel."""

    group: FusionGroup
    loops: SharedLoops
    is_stored: bool = False
    """Whether the stage also stores the node, for later kernels."""
    not_inlined: Reason | None = None
    """Why a rematerialised node was not inlined instead."""


class Rematerialise(NamedTuple):
    """Compute the node again in every kernel that reads it."""

    readers: dict[FusionGroup, Inline | Stage]


class Store(NamedTuple):
    """One way to fuse the node is turned down. It is stored, unless a later way is open."""

    reason: Reason


Decision: TypeAlias = Inline | Stage | Rematerialise | Store


class Decider:
    def __init__(self, estimates: Estimates, rematerialisation: Rematerialisation, policy: Policy) -> None:
        self._estimates, self._rematerialisation = estimates, rematerialisation
        self.legality = Legality(estimates, rematerialisation, policy)
        self._profit = Profit(estimates, rematerialisation, policy)

    def decisions(self, node: Node, uses: list[Use], due: Rank | None) -> Iterator[Decision]:
        """The answer for each way to fuse `node`, best first. A node that must be stored is `due` before a kernel."""
        if due is None:
            if node.op.kind is not Kind.VIEW and node in self._rematerialisation.origins:
                yield self._rematerialise(node, uses)
            yield self._inline(node, uses)
        if uses and node.op is not Op.CONCATENATE:
            yield from self._join_first_reader(node, uses, due)

    def _inline(self, node: Node, uses: list[Use]) -> Inline | Store:
        reason = self.legality.against_inlining(node, uses) or self._profit.against_inlining(node, uses)
        return Store(reason) if reason else Inline(uses)

    def _join_first_reader(self, node: Node, uses: list[Use], due: Rank | None) -> Iterator[Decision]:
        """The first kernel that reads `node` computes it, and also stores it if others need it."""
        group = min((use.group for use in uses), key=lambda each: each.rank)
        own = [use for use in uses if use.group is group]
        is_stored = due is not None or len(own) < len(uses)
        if reason := self.legality.against_joining(own, is_stored, due):
            yield Store(reason)
            return
        if is_stored and len(own) == 1 and own[0].is_whole and not own[0].in_term:
            yield self._inline_and_store(node, own[0])
        yield self._stage(node, own, is_stored)

    def _inline_and_store(self, node: Node, use: Use) -> Inline | Store:
        reason = self.legality.against_reducing(node, use) or self._profit.against_storing_at(node, use)
        return Store(reason) if reason else Inline([use], is_stored=True)

    def _stage(self, node: Node, uses: list[Use], is_stored: bool) -> Stage | Store:
        group = uses[0].group
        if self._estimates.follows_contraction(node):
            return Store(Reason.EPILOGUE)
        if not (group.takes_stages or (group.takes_tiles and self._profit.shares_tiles(node, group))):
            return Store(Reason.NO_STAGES)
        if (loops := self._shared_loops(node, uses)) is None:
            return Store(Reason.OTHER_LOOPS)
        reason = self.legality.against_staging(node, group, loops) or self._profit.against_staging(node, group, loops)
        return Store(reason) if reason else Stage(group, loops, is_stored)

    def _rematerialise(self, node: Node, uses: list[Use]) -> Rematerialise | Store:
        by_group: dict[FusionGroup, list[Use]] = defaultdict(list)
        for use in uses:
            by_group[use.group].append(use)
        reason = self.legality.against_rematerialising(uses) or self._profit.against_repeating(node, len(by_group))
        if reason:
            return Store(reason)
        readers: dict[FusionGroup, Inline | Stage] = {}
        for group, own in by_group.items():
            decision = self._rematerialise_in(node, own)
            if isinstance(decision, Store):
                return decision
            readers[group] = decision
        return Rematerialise(readers)

    def _rematerialise_in(self, node: Node, uses: list[Use]) -> Inline | Stage | Store:
        """In one kernel, the node is inlined for one plain use, and otherwise staged a tile at a time."""
        group, not_inlined = uses[0].group, self._profit.against_inlining_tiles(node, uses)
        if not_inlined is None:
            return Inline(uses)
        if not group.takes_tiles or not (loops := self._shared_loops(node, uses)):
            return Store(Reason.NO_SHARED_LOOP)
        if reason := self._profit.against_staging_tiles(uses):
            return Store(reason)
        return Stage(group, loops, not_inlined=not_inlined)

    def _shared_loops(self, node: Node, uses: list[Use]) -> SharedLoops | None:
        may_merge = node in self._rematerialisation.origins or bool(uses[0].group.rematerialised)
        return shared_loops(node.shape, uses, may_merge)
