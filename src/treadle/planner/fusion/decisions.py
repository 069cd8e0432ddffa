"""Fusion. Walking back from the outputs, each node learns all its uses, and is then inlined, staged or stored.

A method that gives `Reason | None` gives the reason why something cannot be done, or None if it can.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Sequence

from treadle.analysis.estimate import CHEAP, MEMORY_COST, MOST_OPS, Estimates
from treadle.analysis.reasons import Reason
from treadle.analysis.rematerialisation import Policy, Rematerialisation
from treadle.ir.index import Index, Shape, Symbol, atoms, product, symbols, terms
from treadle.ir.node import Node, with_size
from treadle.ir.ops import SCANS, Kind, Op
from treadle.ir.opt import AxisType
from treadle.ir.shape import capacity, flatten
from treadle.kernel.ir.expression import Guards, never_hold, open_guards
from treadle.kernel.ir.stages import Axis
from treadle.planner.fusion.groups import FusionGroup, GroupStage, Use, Write
from treadle.planner.fusion.lookups import adds_up_products, looks_up_matrices
from treadle.planner.fusion.padding import is_better_skipped
from treadle.planner.fusion.sharing import pieces_share_work
from treadle.planner.fusion.views import broadcast, keeps_layout, pieces, sliced, source_positions

MOST_USES = 8
MOST_ATOMS = 32
"""In one position. Nested reshapes can double the divisions at every step."""
MOST_PIECES = 4
"""An inlined concatenation evaluates every piece for every element."""
SPARE_BUFFERS = 2 * MOST_PIECES
"""Covers what fusing one more node can add to a kernel, and a tensor that is both factors of a product."""
KERNEL_COST = 2000
"""What one more kernel costs, in the units of `MEMORY_COST`."""
SERIAL_WORK = 1 << 15
"""A kernel with no more elements than this loses little by running on one thread."""

SharedLoops = dict[Axis, dict[int, Index]]
"""For each loop, the axes of a node that it walks, and the position along each."""

_NEVER = (math.inf, 0)
_UNSTAGED = (Op.SCATTER, *SCANS, Op.CHECK, Op.COPY)


class Fusion:
    def __init__(self, order: Sequence[Node], outputs: Sequence[Node], policy: Policy) -> None:
        self.estimates, self.target, self.policy = Estimates(order), policy.target, policy
        self.rematerialisation = Rematerialisation(order, outputs, self.estimates, policy)
        self.groups: list[FusionGroup] = []
        self.calls: list[tuple[tuple[int, int], Node]] = []
        """The calls that are needed, each with its rank."""
        self.computed: dict[Node, dict[Use, list[Use]]] = defaultdict(dict)
        """For each use at which a node is computed rather than loaded, the uses of its sources."""
        self.guards: dict[tuple[Node, Use], list[Guards]] = {}
        """For padding and concatenation, where each source applies."""
        self.unknowns: dict[tuple[Node, Use], Symbol] = {}
        self.aliases: set[Node] = set()
        """Nodes that lie in the memory of their source."""
        self.refusals: list[tuple[Node, Reason]] = [(node, Reason.RESULT) for node in outputs]
        """Each time that a way to keep a node out of memory was turned down."""
        self._uses: dict[Node, dict[Use, None]] = defaultdict(dict)
        self._due: dict[Node, tuple[float, int]] = dict.fromkeys(outputs, _NEVER)
        """Nodes that must be stored, and the rank of the first kernel that needs them so."""
        self._siblings: dict[tuple[Shape, Node], Use] = {}
        for node in reversed(order):
            self._decide(node, list(self._uses.pop(node, ())))

    def _decide(self, node: Node, uses: list[Use]) -> None:
        is_due, kind = node in self._due, node.op.kind
        if node.op is Op.PARAMETER or not (uses or is_due) or not capacity(node.shape):
            return
        may_rematerialise = kind is not Kind.VIEW and not is_due and node in self.rematerialisation.origins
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
        elif may_rematerialise and self._allows(node, self._compute_in_readers(node, uses)):
            return
        elif kind is Kind.LEAF or (not is_due and self._allows(node, self._why_not_inline(node, uses))):
            for use in uses:
                self._compute(node, use)
            if is_due:
                self._store(node, is_read=bool(uses))
        elif node.op is Op.CONCATENATE:
            self._store_pieces(node)
        elif not (uses and self._allows(node, self._join_first_reader(node, uses))):
            self._store(node, is_read=bool(uses))

    def is_required(self, node: Node) -> bool:
        """Whether something other than a kernel's loads needs the node in memory, and so in the usual order."""
        return node in self._due

    def _allows(self, node: Node, refusal: Reason | None) -> bool:
        """Whether there is no `refusal`. If there is one, it is noted for the viewer."""
        if refusal:
            self.refusals.append((node, refusal))
        return refusal is None

    def _is_crowded(self, group: FusionGroup) -> bool:
        return group.buffers + SPARE_BUFFERS > self.target.most_buffers

    # Inlining.

    def _why_not_inline(self, node: Node, uses: list[Use]) -> Reason | None:
        own = self.estimates[node]
        if any(map(_is_full, uses)):
            return None if node.op is Op.EXPAND else Reason.FULL
        if len(node.sources) > 1 and any(self._is_crowded(use.group) for use in uses):
            return Reason.MANY_BUFFERS
        if node.op is Op.REDUCE:
            return self._why_not_reduce(node, uses[0]) if len(uses) == 1 else Reason.REDUCTION_SHARED
        if node.op.kind is Kind.VIEW and node.op not in (Op.PAD, Op.CONCATENATE, Op.GATHER):
            return None
        if node.op is Op.CONCATENATE and (len(node.sources) > MOST_PIECES or not own.is_cheap):
            return Reason.MANY_PIECES
        if node.op is Op.PAD and is_better_skipped(node, uses, self.estimates, self.target):
            return None
        if looks_up_matrices(node) and all(use.is_factor for use in uses):
            return None
        if any(use.is_factor and use.evaluations(hoisted=False) > own.size for use in uses):
            return None if node.op in (Op.CAST, Op.BITCAST) and not own.owns_reduction else Reason.FACTOR
        is_large = own.size * node.dtype.itemsize > self.target.staging_bytes or not own.inputs
        if node in self.estimates.synthetic and is_large and all(use.group.rematerialised for use in uses):
            if len(uses) > MOST_USES:
                return Reason.MANY_USES
            return None if own.work <= CHEAP or own.size > SERIAL_WORK else Reason.COSTLY
        if len(uses) == 1 and self.estimates.follows_contraction(node) and own.owns_reduction:
            return self._why_no_room_to_reduce(node, uses[0])
        times = sum(use.evaluations() for use in uses) / own.size
        if own.owns_reduction and len(uses) > 1:
            return Reason.REDUCTION_SHARED
        if times <= 1:
            return None
        if own.owns_reduction:
            return Reason.REDUCTION_BROADCAST
        if len(uses) > MOST_USES:
            return Reason.MANY_USES
        if len(uses) == 1 and not uses[0].in_term and own.work <= MEMORY_COST:
            return None  # What is broadcast is small, so reading its inputs again costs next to nothing.
        storing = (times + 1) * MEMORY_COST + KERNEL_COST / own.size
        return None if (times - 1) * own.cost <= storing else Reason.COSTLY

    def _why_no_room_to_reduce(self, node: Node, use: Use) -> Reason | None:
        """Why the stage of `use` cannot take the reduction that `node` is, or follows."""
        if use.in_term:
            return Reason.REDUCTION_IN_REDUCTION
        if use.guards or use.is_gathered:
            return Reason.REDUCTION_GUARDED
        if not use.stage.takes_reduction:
            return Reason.READER_REDUCES
        return Reason.REDUCTION_BROADCAST if use.evaluations(hoisted=False) > self.estimates[node].size else None

    def _why_not_reduce(self, node: Node, use: Use) -> Reason | None:
        if refusal := self._why_no_room_to_reduce(node, use):
            return refusal
        if use.group.shared is None:
            # A rematerialised value is staged in the loops that walk its own axes, which a reshape may have merged.
            is_merged = any(atom.operands or len(terms(index)) > 1 for index in use.position for atom in atoms(index))
            return Reason.MERGED_AXES if is_merged and self.rematerialisation.is_read_by(node) else None
        if use.group.node in self.policy.isolated and self.rematerialisation.is_read_by(node):
            return Reason.ISOLATED
        if self.estimates.is_contraction(node):
            return Reason.CONTRACTION_IN_STAGES
        return Reason.NO_THREADS if self._starves_threads(use.group.shared, node) else None

    def _need(self, node: Node, use: Use) -> Use:
        self._uses[node][use] = None
        use.group.loads.add(node)
        return use

    def _compute(self, node: Node, use: Use) -> None:
        """Puts `node` into the stage of `use`, which then needs the node's sources."""
        if node.op.kind is not Kind.LEAF:
            use.stage.ops += 1
        use.group.members[node] = None
        use.group.loads.discard(node)
        needs = self._source_uses(node, use) if node.sources else []
        self.computed[node][use] = needs
        for source, need in zip(node.sources, needs):
            if not never_hold(need.guards):
                self._need(source, need)

    def _source_uses(self, node: Node, use: Use) -> list[Use]:
        stage, position, source = use.stage, use.position, node.sources[0]
        if node.op.kind is Kind.ELEMENTWISE:
            return [use] * len(node.sources)
        if node.op is Op.REDUCE:
            stage.takes_reduction, stage.has_contraction = False, self.estimates.is_contraction(node)
            if self.estimates.is_tiled(node) and not use.group.rematerialised:
                use.group.takes_stages = False
            reduced = tuple(size if axis in node.arg.axes else 1 for axis, size in enumerate(source.shape))
            inner = stage.loops(reduced, AxisType.REDUCE)
            merged = tuple(index if axis in node.arg.axes else position[axis] for axis, index in enumerate(inner))
            return [use._replace(position=merged, in_term=True)]
        partial = use._replace(is_whole=False)
        if node.op is Op.GATHER:
            unknown = self.unknowns[node, use] = stage.group.unknown(source.shape[node.arg])
            places = with_size(position, node.arg, unknown.index), broadcast(position, node.sources[1].shape)
            return [partial._replace(position=place) for place in places]
        found = source_positions(node, position)
        self.guards[node, use] = [guards for _, guards in found]
        kept = use if node.op in (Op.RESHAPE, Op.PERMUTE) else partial
        return [kept._replace(position=place, guards=open_guards(use.guards + guards)) for place, guards in found]

    # Staging, and storing from a kernel that computes the node anyway.

    def _join_first_reader(self, node: Node, uses: list[Use]) -> Reason | None:
        """Computes `node` in the first kernel that reads it, which also stores it if others need it."""
        group = min((use.group for use in uses), key=lambda each: each.rank)
        own = [use for use in uses if use.group is group]
        is_stored = node in self._due or len(own) < len(uses)
        if any(map(_is_full, own)):
            return Reason.FULL
        if self._is_crowded(group):
            return Reason.MANY_BUFFERS
        if is_stored and not group.takes_outputs:
            return Reason.NO_OUTPUTS
        if is_stored and group.rank >= self._due.get(node, _NEVER):
            return Reason.NEEDED_EARLIER
        if is_stored and len(own) == 1 and self._can_store_at(node, own[0]):
            self._compute_and_store(node, own[0])
            return None
        if self.estimates.follows_contraction(node):
            return Reason.EPILOGUE
        return self._stage(node, own, is_stored) if group.takes_stages else Reason.NO_STAGES

    def _can_store_at(self, node: Node, use: Use) -> bool:
        if not use.is_whole or use.in_term:
            return False
        if node.op is Op.REDUCE:
            return self._allows(node, self._why_not_reduce(node, use))
        if self.estimates.follows_contraction(node):
            return self._allows(node, self._why_no_room_to_reduce(node, use)) and use.group.shared is None
        return True

    def _compute_in_readers(self, node: Node, uses: list[Use]) -> Reason | None:
        """Computes a rematerialised value in each kernel that reads it: inlined for one plain use, or else staged."""
        if any(_is_full(use) or use.guards or use.is_gathered for use in uses):
            return Reason.GUARDED
        by_group: dict[FusionGroup, list[Use]] = defaultdict(list)
        for use in uses:
            by_group[use.group].append(use)
        if any(map(self._is_crowded, by_group)):
            return Reason.MANY_BUFFERS
        if len(by_group) > 1 and not self.rematerialisation.may_repeat(node):
            return Reason.NOT_WORTH_REPEATING
        staged: dict[FusionGroup, SharedLoops] = {}
        for group, own in by_group.items():
            if len(own) == 1 and self._inlines_rematerialised(node, own[0]):
                continue
            if not (shared := self._shared_loops(node, own)) or group.node.op in _UNSTAGED:
                return Reason.NO_SHARED_LOOP
            is_reduced = group.rematerialised or any(use.in_term for use in own) or group.shared is not None
            if not (is_reduced or self.policy.level == 2):
                return Reason.NOT_REDUCED
            staged[group] = shared
        for group, own in by_group.items():
            if group in staged or group.shared is not None:
                group.rematerialised |= self.rematerialisation.origins[node]
                group.takes_stages = True
            if group in staged:
                self._open_stage(node, group, staged[group], is_stored=False)
            else:
                self._compute(node, own[0])
        return None

    def _inlines_rematerialised(self, node: Node, use: Use) -> bool:
        """`use` is the node's only one in that kernel."""
        own = self.estimates[node]
        if use.is_factor:
            is_widening = node.op is Op.CAST and node.sources[0].dtype.arithmetic is node.dtype
            return is_widening and self.target.has_work_groups  # A tensor core takes the narrow values.
        if use.evaluations(hoisted=False) > own.size:
            return False
        is_epilogue = own.owns_reduction and self.estimates.follows_contraction(node)
        return not is_epilogue or self._allows(node, self._why_no_room_to_reduce(node, use))

    def _is_too_much(self, work: int, shared: Collection[Axis]) -> bool:
        """Whether the loops `shared` would cut `work` into long tasks, and leave half of the threads without one."""
        tasks = math.prod(axis.size for axis in shared)
        return work > SERIAL_WORK * tasks and tasks <= max(self.target.threads // 2, 1)

    def _starves_threads(self, shared: Collection[Axis], node: Node) -> bool:
        own = self.estimates[node]
        work = self.estimates[own.reduction.sources[0]].size if own.owns_reduction and own.reduction else own.size
        return self._is_too_much(work, shared)

    def _shared_loops(self, node: Node, uses: list[Use]) -> SharedLoops | None:
        """The loops that walk axes of the node in every use. Inside them nothing is repeated."""
        group = uses[0].group
        may_merge = node in self.rematerialisation.origins or bool(group.rematerialised)
        agreed = {
            number: index
            for number, index in enumerate(uses[0].position)
            if all(use.position[number] == index for use in uses)
        }
        if group.shared is None:
            return _walked(group.stages[0].output_axes, node.shape, agreed, may_merge)
        shared = _walked(group.shared, node.shape, agreed, may_merge)
        return shared if list(shared) == group.shared else None

    def _stage(self, node: Node, uses: list[Use], is_stored: bool) -> Reason | None:
        group, estimate = uses[0].group, self.estimates[node]
        if (shared := self._shared_loops(node, uses)) is None:
            return Reason.OTHER_LOOPS
        if self._starves_threads(shared, node):
            return Reason.NO_THREADS
        is_isolated = group.node in self.policy.isolated
        if is_isolated and estimate.reduction and self.rematerialisation.is_read_by(estimate.reduction):
            return Reason.ISOLATED
        if group.shared is None:
            outputs = group.stages[0].output_axes
            turns_loops_inside_out = list(shared) != outputs and outputs[-1:] == list(shared)[-1:]
            if turns_loops_inside_out and not estimate.owns_reduction:
                return Reason.LOOP_ORDER
            if self._is_too_much(math.prod(axis.size for axis in group.stages[0].axes), shared):
                return Reason.NO_THREADS
        nbytes = estimate.size // math.prod(axis.size for axis in shared) * node.dtype.itemsize
        if group.staged_bytes + nbytes > self.target.staging_bytes:
            return Reason.TOO_LARGE
        group.staged_bytes += nbytes
        self._open_stage(node, group, shared, is_stored)
        return None

    def _open_stage(self, node: Node, group: FusionGroup, shared: SharedLoops, is_stored: bool) -> None:
        outer = {number: index for walked in shared.values() for number, index in walked.items()}
        shape = tuple(1 if number in outer else size for number, size in enumerate(node.shape))
        group.shared = list(shared)
        group.stages.append(stage := GroupStage(group, list(shared)))
        inner = stage.loops(shape)
        use = Use(stage, tuple(outer.get(number, index) for number, index in enumerate(inner)))
        stage.staged = Write(node, shape, node, use)
        if is_stored:
            stage.writes.append(Write(node, use.position, node, use))
        self._compute(node, use)

    # Storing.

    def _require_stored(self, node: Node, rank: tuple[float, int], reason: Reason | None) -> None:
        """With no `reason`, the node is stored for an alias, whose reasons it has."""
        if reason:
            self.refusals.append((node, reason))
        self._due[node] = min(rank, self._due.get(node, _NEVER))

    def _open_group(self, node: Node, source: Node, ordered: Sequence[int] = ()) -> Use:
        rank = (self.estimates.place[node], len(self.groups))
        group = FusionGroup(node, rank, takes_stages=not self.estimates.is_tiled(self.estimates[source].reduction))
        self.groups.append(group)
        return Use(group.stages[0], group.stages[0].loops(source.shape, ordered=ordered))

    def _write(self, node: Node, place: Shape, source: Node, use: Use) -> None:
        use.group.members[node] = None
        use.stage.writes.append(Write(node, place, source, self._need(source, use)))

    def _compute_and_store(self, node: Node, use: Use) -> None:
        use.stage.writes.append(Write(node, use.position, node, use))
        self._compute(node, use)

    def _store(self, node: Node, is_read: bool) -> None:
        """Stores `node` from a kernel of its own; or, for an unread output, from one with the same input."""
        own = self.estimates[node]
        keys = [(node.shape, each) for each in sorted(own.inputs, key=self.estimates.place.__getitem__)]
        is_unread = self._due.get(node) == _NEVER and not is_read
        may_share = is_unread and node.op.kind is Kind.ELEMENTWISE and not own.owns_reduction
        hosts = [self._siblings[key] for key in keys if may_share and key in self._siblings]
        hosts = [use for use in hosts if use.group.takes_stages and not (_is_full(use) or self._is_crowded(use.group))]
        use = hosts[0] if hosts else self._open_group(node, node)
        if may_share:
            self._siblings.update(dict.fromkeys(keys, use))
        self._compute_and_store(node, use)

    def _store_pieces(self, node: Node) -> None:
        """Each piece of a concatenation has a kernel of its own, unless that would repeat work that they share."""
        together = self._open_group(node, node.sources[0]) if pieces_share_work(node) else None
        for piece, start in pieces(node):
            use = together or self._open_group(node, piece)
            self._write(node, with_size(use.position, node.arg, use.position[node.arg] + start), piece, use)

    def _open_barrier(self, node: Node) -> None:
        source = node.sources[0 if node.op in SCANS else -1]
        self.refusals.append((node, Reason.CONTIGUOUS if node.op is Op.CONTIGUOUS else Reason.BARRIER))
        ordered = node.arg.axes if node.op in SCANS else ()
        if node.op is Op.SCATTER:
            ordered = (node.arg.axis,)
        use = self._open_group(node, source, ordered)
        group, place = use.group, use.position
        if node.op is not Op.UPDATE:
            group.takes_outputs = False
        if node.op in _UNSTAGED:
            group.takes_stages = False
            use.stage.takes_reduction = node.op is Op.SCATTER and adds_up_products(node)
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


def _walked(loops: Sequence[Axis], shape: Shape, position: dict[int, Index], may_merge: bool) -> SharedLoops:
    """Loops that visit each element of some axes once. Through a reshape, one loop may walk several, or several one."""
    found: SharedLoops = {}
    for loop in loops:
        numbers = [number for number, index in position.items() if loop.symbol in symbols(index)]
        used = frozenset().union(*(symbols(position[number]) for number in numbers))
        candidates = [([loop], [number]) for number in reversed(numbers)]
        if may_merge and numbers:
            candidates.append(([each for each in loops if each.symbol in used], numbers))
        for own, axes in candidates:
            extents, sizes = [each.extent for each in own], [shape[number] for number in axes]
            place = flatten([position[each] for each in axes], sizes)
            if product(extents) == product(sizes) and flatten([each.index for each in own], extents) == place:
                found[loop] = {number: position[number] for number in axes}
                break

    def is_complete(axes: dict[int, Index]) -> bool:
        walkers = {loop.symbol for loop, other in found.items() if other == axes}
        return all(symbols(index) <= walkers for index in axes.values())

    return {loop: axes for loop, axes in found.items() if is_complete(axes)}


def _is_full(use: Use) -> bool:
    return use.stage.ops >= MOST_OPS or sum(len(atoms(index)) for index in use.position) > MOST_ATOMS
