"""Fusion. Walking back from the outputs, each node learns all its uses, and is then inlined, staged or stored."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence

from treadle.analysis.estimate import Estimates
from treadle.analysis.policy import Policy
from treadle.analysis.reasons import Reason
from treadle.analysis.rematerialisation import Rematerialisation
from treadle.ir.index import Shape, Symbol
from treadle.ir.node import Node, with_size
from treadle.ir.ops import REARRANGING, SCANS, Kind, Op
from treadle.ir.opt import AxisType
from treadle.ir.shape import capacity
from treadle.kernel.ir.expression import Guards, never_hold, open_guards
from treadle.planner.fusion.concatenations import pieces_share_work
from treadle.planner.fusion.decisions import Decider, Inline, Rematerialise, Stage, Store
from treadle.planner.fusion.groups import FusionGroup, GroupStage, Rank, Use, Write
from treadle.planner.fusion.lookups import adds_up_products
from treadle.planner.fusion.loops import staged_bytes
from treadle.planner.fusion.views import broadcast, keeps_layout, pieces, sliced, source_positions

_NEVER = (math.inf, 0)
"""The rank by which an output is due: after every kernel."""


class Fusion:
    """The groups of a graph, and where in them each node is computed. Making one does the walk."""

    def __init__(self, order: Sequence[Node], outputs: Sequence[Node], policy: Policy) -> None:
        self.estimates, self.target, self.policy = Estimates(order, policy.target), policy.target, policy
        self.rematerialisation = Rematerialisation(order, outputs, self.estimates, policy)
        self.groups: list[FusionGroup] = []
        self.calls: list[tuple[tuple[int, int], Node]] = []
        """The calls that are needed, each with its rank."""
        self.computed: dict[Node, dict[Use, list[Use]]] = defaultdict(dict)
        """For each use at which a node is computed rather than loaded, the uses of its sources."""
        self.guards: dict[tuple[Node, Use], list[Guards]] = {}
        """For padding and concatenation, where each source applies."""
        self.unknowns: dict[tuple[Node, Use], Symbol] = {}
        """For a gather, the symbol that stands for the position that it reads."""
        self.aliases: set[Node] = set()
        """Nodes that lie in the memory of their source."""
        self.refusals: list[tuple[Node, Reason]] = [(node, Reason.RESULT) for node in outputs]
        """Each time that a way to keep a node out of memory was turned down."""
        self._uses: dict[Node, dict[Use, None]] = defaultdict(dict)
        self._due: dict[Node, Rank] = dict.fromkeys(outputs, _NEVER)
        """Nodes that must be stored, and the rank of the first kernel that needs them so."""
        self._output_kernels: dict[tuple[Shape, Node], Use] = {}
        """By its shape and one of its inputs, where an elementwise output is computed. Others may join it there."""
        self._decider = Decider(self.estimates, self.rematerialisation, policy)
        for node in reversed(order):
            self._visit(node, list(self._uses.pop(node, ())))

    def is_required(self, node: Node) -> bool:
        """Whether something other than a kernel's loads needs the node in memory, and so in the usual order."""
        return node in self._due

    def _visit(self, node: Node, uses: list[Use]) -> None:
        is_due, kind = node in self._due, node.op.kind
        if node.op is Op.PARAMETER or not (uses or is_due) or not capacity(node.shape):
            return
        if keeps_layout(node) and (is_due or node.op is Op.CONTIGUOUS):
            self.aliases.add(node)
            rank = min([self._due.get(node, _NEVER), *(use.group.rank for use in uses)])
            self._require_stored(node.sources[0], rank, Reason.CONTIGUOUS if node.op is Op.CONTIGUOUS else None)
        elif kind in (Kind.CALL, Kind.OUTPUT):
            rank = (self.estimates.place[node], 0)
            if kind is Kind.CALL:
                self.calls.append((rank, node))
            for source in node.sources:
                self._require_stored(source, rank, Reason.CALL_OPERAND)
        elif kind is Kind.BARRIER:
            self._open_barrier(node)
        elif kind is Kind.LEAF:
            # A driver may make a copy in place of its kernel, and can only read memory.
            self._inline(node, Inline([use for use in uses if use.group.node.op is not Op.COPY]))
            if is_due:
                self._store(node, is_read=bool(uses))
        else:
            self._carry_out_first_decision(node, uses)

    def _carry_out_first_decision(self, node: Node, uses: list[Use]) -> None:
        for decision in self._decider.decisions(node, uses, self._due.get(node)):
            match decision:
                case Inline():
                    return self._inline(node, decision)
                case Stage():
                    decision.group.staged_bytes += staged_bytes(node, decision.loops)
                    return self._stage(node, decision)
                case Rematerialise():
                    return self._rematerialise(node, decision)
                case Store():
                    self.refusals.append((node, decision.reason))
        if node.op is Op.CONCATENATE:
            return self._store_pieces(node)
        return self._store(node, is_read=bool(uses))

    # Inlining.

    def _inline(self, node: Node, decision: Inline) -> None:
        for use in decision.uses:
            if decision.is_stored:
                use.stage.writes.append(Write(node, use.position, node, use))
            self._compute(node, use)

    def _need(self, node: Node, use: Use) -> Use:
        self._uses[node][use] = None
        use.stage.group.loads.add(node)
        return use

    def _compute(self, node: Node, use: Use) -> None:
        """Puts `node` into the stage of `use`, which then needs the node's sources."""
        group = use.stage.group
        group.members[node] = None
        group.loads.discard(node)
        if node.op.kind is Kind.LEAF:
            self.computed[node][use] = []
            return
        if node.op not in REARRANGING:  # These are only addresses, whose complexity has its own limit.
            use.stage.ops += 1
        needs = self.computed[node][use] = self._source_uses(node, use)
        for source, need in zip(node.sources, needs):
            if not never_hold(need.guards):
                self._need(source, need)

    def _source_uses(self, node: Node, use: Use) -> list[Use]:
        stage, position, source = use.stage, use.position, node.sources[0]
        if node.op.kind is Kind.ELEMENTWISE:
            return [use] * len(node.sources)
        if node.op is Op.REDUCE:
            return [self._open_reduction(node, use)]
        if node.op is Op.GATHER:
            unknown = self.unknowns[node, use] = stage.group.unknown(source.shape[node.arg])
            places = with_size(position, node.arg, unknown.index), broadcast(position, node.sources[1].shape)
            return [use._replace(position=place, is_whole=False) for place in places]
        found = source_positions(node, position)
        is_whole = use.is_whole and node.op in (Op.RESHAPE, Op.PERMUTE)
        if node.op not in (Op.PAD, Op.CONCATENATE):
            place, _ = found[0]
            return [Use(stage, place, use.guards, use.in_term, is_whole)]
        self.guards[node, use] = [guards for _, guards in found]
        return [Use(stage, place, open_guards(use.guards + guards), use.in_term, is_whole) for place, guards in found]

    def _open_reduction(self, node: Node, use: Use) -> Use:
        """Gives the stage of `use` the loops of the reduction `node`. Gives the use of its term."""
        stage, group = use.stage, use.group
        stage.takes_reduction, stage.has_contraction = False, self.estimates.is_contraction(node)
        group.rows |= self.rematerialisation.rows_of(node)
        if self.estimates.is_tiled(node) and not group.rematerialised:
            group.takes_stages = False
        reduced = tuple(size if axis in node.arg.axes else 1 for axis, size in enumerate(node.sources[0].shape))
        inner = stage.loops(reduced, AxisType.REDUCE)
        position = tuple(index if axis in node.arg.axes else use.position[axis] for axis, index in enumerate(inner))
        return use._replace(position=position, in_term=True)

    # Staging.

    def _rematerialise(self, node: Node, decision: Rematerialise) -> None:
        for group, own in decision.readers.items():
            if isinstance(own, Stage) or group.shared is not None:
                group.rematerialised |= self.rematerialisation.origins[node]
                group.takes_stages = True
            if isinstance(own, Stage):
                self._stage(node, own)
            else:
                self._inline(node, own)

    def _stage(self, node: Node, decision: Stage) -> None:
        group, shared, is_stored, not_inlined = decision
        if not_inlined:
            self.refusals.append((node, not_inlined))
        outer = {number: index for walked in shared.values() for number, index in walked.items()}
        shape = tuple(1 if number in outer else size for number, size in enumerate(node.shape))
        group.shared = list(shared)
        group.stages.append(stage := GroupStage(group, list(shared)))
        inner = stage.loops(shape)
        use = Use(stage, tuple(outer.get(number, index) for number, index in enumerate(inner)))
        stage.staged = Write(node, shape, node, use)
        self._inline(node, Inline([use], is_stored))

    # Storing.

    def _require_stored(self, node: Node, rank: Rank, reason: Reason | None) -> None:
        """Notes that the kernel of `rank` needs `node` in memory. An alias passes no `reason`: it has its own."""
        if reason:
            self.refusals.append((node, reason))
        self._due[node] = min(rank, self._due.get(node, _NEVER))

    def _open_group(self, node: Node, source: Node, ordered: Sequence[int] = ()) -> Use:
        """Opens a kernel that stores `node`, with loops over `source`. Gives the use at which it needs `source`."""
        rank = (self.estimates.place[node], len(self.groups))
        group = FusionGroup(node, rank, takes_stages=not self.estimates.is_tiled(self.estimates[source].reduction))
        self.groups.append(group)
        return Use(group.stages[0], group.stages[0].loops(source.shape, ordered=ordered))

    def _write(self, node: Node, place: Shape, source: Node, use: Use) -> None:
        use.group.members[node] = None
        use.stage.writes.append(Write(node, place, source, self._need(source, use)))

    def _store(self, node: Node, is_read: bool) -> None:
        """Stores `node` from a kernel of its own, or for an unread output from one that reads the same input."""
        own = self.estimates[node]
        is_unread = self._due.get(node) == _NEVER and not is_read
        may_share = is_unread and node.op.kind is Kind.ELEMENTWISE and not own.owns_reduction
        inputs = sorted(own.inputs, key=self.estimates.place.__getitem__) if may_share else []
        keys = [(node.shape, each) for each in inputs]
        hosts = [self._output_kernels[key] for key in keys if key in self._output_kernels]
        hosts = [use for use in hosts if use.group.takes_stages and not self._decider.legality.against_joining([use])]
        use = hosts[0] if hosts else self._open_group(node, node)
        self._output_kernels.update(dict.fromkeys(keys, use))
        self._inline(node, Inline([use], is_stored=True))

    def _store_pieces(self, node: Node) -> None:
        """Each piece of a concatenation has a kernel of its own, unless that would repeat work that they share."""
        together = self._open_group(node, node.sources[0]) if pieces_share_work(node, self.estimates) else None
        for piece, start in pieces(node):
            use = together or self._open_group(node, piece)
            self._write(node, with_size(use.position, node.arg, use.position[node.arg] + start), piece, use)

    def _open_barrier(self, node: Node) -> None:
        """Opens the kernel of a barrier, whose loops go over the values that it writes."""
        self.refusals.append((node, Reason.CONTIGUOUS if node.op is Op.CONTIGUOUS else Reason.BARRIER))
        if node.op in SCANS:
            source, ordered = node.sources[0], node.arg.axes
        elif node.op is Op.SCATTER:
            source, ordered = node.sources[-1], (node.arg.axis,)
        else:
            source, ordered = node.sources[-1], ()
        use = self._open_group(node, source, ordered)
        group, place = use.group, use.position
        if node.op is not Op.UPDATE:
            group.takes_outputs = False
        if node.op in (Op.SCATTER, *SCANS, Op.CHECK, Op.COPY):
            group.takes_stages = group.takes_tiles = False
            use.stage.takes_reduction = node.op is Op.SCATTER and adds_up_products(node, self.estimates)
        if node.op in (Op.UPDATE, Op.SCATTER, Op.COPY):
            reason = Reason.COPIED if node.op is Op.COPY else Reason.WRITTEN_BASE
            self._require_stored(node.sources[0], group.rank, reason)
        if node.op is Op.BLOCK_PREFIX:
            self._require_stored(node.sources[1], group.rank, Reason.BARRIER)
        if node.op is Op.UPDATE:
            place = sliced(place, node.arg)
        elif node.op is Op.SCATTER:
            positions = use._replace(position=broadcast(place, node.sources[1].shape), is_whole=False)
            self.computed[node][use] = [self._need(node.sources[1], positions)]
        self._write(node, place, source, use)
