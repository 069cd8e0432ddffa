"""Fusion. Walking back from the outputs, each node learns all its uses, and is then inlined, staged or stored."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence

from treadle.analysis.estimate import CHEAP, MEMORY_COST, MOST_OPS, Estimates
from treadle.analysis.reasons import Reason
from treadle.analysis.rematerialisation import Policy, Rematerialisation
from treadle.ir.index import Index, Shape, Symbol, atoms, capacity, flatten, symbols, terms
from treadle.ir.node import Node, with_size
from treadle.ir.ops import Kind, Op
from treadle.ir.opt import AxisType
from treadle.kernel.ir.expression import Guards, never_hold, open_guards
from treadle.kernel.ir.stages import Axis
from treadle.planner.fusion.groups import FusionGroup, GroupStage, Use, Write
from treadle.planner.fusion.padding import is_better_skipped
from treadle.planner.fusion.views import broadcast, keeps_layout, pieces, sliced, source_position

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
_UNSTAGED = (Op.SCATTER, Op.PREFIX, Op.CHECK, Op.COPY)


class Fusion:
    def __init__(self, order: Sequence[Node], outputs: Sequence[Node], policy: Policy) -> None:
        self.estimates, self.target, self.policy = Estimates(order), policy.target, policy
        self.rematerialisation = Rematerialisation(order, outputs, self.estimates, policy)
        self.kernels: list[FusionGroup] = []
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
        is_due = node in self._due
        if node.op is Op.PARAMETER or not (uses or is_due) or not capacity(node.shape):
            return
        if keeps_layout(node) and (is_due or node.op is Op.CONTIGUOUS):
            self.aliases.add(node)
            rank = min([self._due.get(node, _NEVER), *(_rank(use) for use in uses)])
            self._require_stored(node.sources[0], rank, Reason.CONTIGUOUS if node.op is Op.CONTIGUOUS else None)
        elif node.op.kind in (Kind.CALL, Kind.OUTPUT):
            rank = (self.estimates.place[node], 0)
            self.calls += [(rank, node)] if node.op.kind is Kind.CALL else []
            for source in node.sources:
                self._require_stored(source, rank, Reason.CALL_OPERAND)
        elif node.op.kind is Kind.BARRIER:
            self._open_barrier(node)
        elif node.op.kind is not Kind.VIEW and not is_due and self._compute_in_readers(node, uses):
            return
        elif node.op.kind is Kind.LEAF or (not is_due and self._pays_to_inline(node, uses)):
            for use in uses:
                self._compute(node, use)
            if is_due:
                self._store(node, is_read=bool(uses))
        elif node.op is Op.CONCATENATE:
            for piece, start in pieces(node):
                use = self._open_kernel(node, piece)
                self._write(node, with_size(use.position, node.arg, use.position[node.arg] + start), piece, use)
        elif not (uses and self._join_first_reader(node, uses)):
            self._store(node, is_read=bool(uses))

    def is_required(self, node: Node) -> bool:
        """Whether something other than a kernel's loads needs it in memory, and so in the usual order."""
        return node in self._due

    def _refuse(self, node: Node, reason: Reason) -> bool:
        self.refusals.append((node, reason))
        return False

    def _is_crowded(self, kernel: FusionGroup) -> bool:
        return kernel.buffers + SPARE_BUFFERS > self.target.most_buffers

    # Inlining.

    def _pays_to_inline(self, node: Node, uses: list[Use]) -> bool:
        own = self.estimates[node]
        if any(_is_full(use) for use in uses):
            return node.op is Op.EXPAND or self._refuse(node, Reason.FULL)
        if len(node.sources) > 1 and any(self._is_crowded(use.stage.kernel) for use in uses):
            return self._refuse(node, Reason.MANY_BUFFERS)
        if node.op is Op.REDUCE:
            return self._takes_total(node, uses[0]) if len(uses) == 1 else self._refuse(node, Reason.REDUCTION_SHARED)
        if node.op.kind is Kind.VIEW and node.op not in (Op.PAD, Op.CONCATENATE, Op.GATHER):
            return True
        if node.op is Op.CONCATENATE and (len(node.sources) > MOST_PIECES or not own.is_cheap):
            return self._refuse(node, Reason.MANY_PIECES)
        if node.op is Op.PAD and is_better_skipped(node, uses, self.estimates, self.target):
            return True
        if any(use.stage.has_contraction and use.in_term and use.evaluations(hoisted=False) > own.size for use in uses):
            return (node.op in (Op.CAST, Op.BITCAST) and not own.owns_reduction) or self._refuse(node, Reason.FACTOR)
        is_large = own.size * node.dtype.itemsize > self.target.staging_bytes or not own.inputs
        if node in self.estimates.synthetic and is_large and all(use.stage.kernel.rematerialised for use in uses):
            if len(uses) > MOST_USES:
                return self._refuse(node, Reason.MANY_USES)
            return own.work <= CHEAP or own.size > SERIAL_WORK or self._refuse(node, Reason.COSTLY)
        if len(uses) == 1 and self.estimates.follows_contraction(node) and own.owns_reduction:
            return self._could_take_total(node, uses[0])
        times = sum(use.evaluations() for use in uses) / own.size
        if times <= 1:
            return len(uses) == 1 or not own.owns_reduction or self._refuse(node, Reason.REDUCTION_SHARED)
        if own.owns_reduction:
            return self._refuse(node, Reason.REDUCTION_SHARED if len(uses) > 1 else Reason.REDUCTION_BROADCAST)
        if len(uses) > MOST_USES:
            return self._refuse(node, Reason.MANY_USES)
        if len(uses) == 1 and not uses[0].in_term and own.work <= MEMORY_COST:
            return True  # What is broadcast is small, so reading its inputs again costs next to nothing.
        storing = (times + 1) * MEMORY_COST + KERNEL_COST / own.size
        return (times - 1) * own.cost <= storing or self._refuse(node, Reason.COSTLY)

    def _could_take_total(self, node: Node, use: Use) -> bool:
        if use.in_term:
            return self._refuse(node, Reason.REDUCTION_IN_REDUCTION)
        if use.guards or use.is_gathered:
            return self._refuse(node, Reason.REDUCTION_GUARDED)
        if not use.stage.takes_total:
            return self._refuse(node, Reason.READER_REDUCES)
        is_once = use.evaluations(hoisted=False) <= self.estimates[node].size
        return is_once or self._refuse(node, Reason.REDUCTION_BROADCAST)

    def _takes_total(self, node: Node, use: Use) -> bool:
        kernel = use.stage.kernel
        if not self._could_take_total(node, use):
            return False
        if kernel.shared is None:
            # A rematerialised value is staged in the loops that walk its own axes, which a reshape may have merged.
            is_merged = any(atom.operands or len(terms(index)) > 1 for index in use.position for atom in atoms(index))
            return not (is_merged and self.rematerialisation.is_read_by(node)) or self._refuse(node, Reason.MERGED_AXES)
        if kernel.node in self.policy.isolated and self.rematerialisation.is_read_by(node):
            return self._refuse(node, Reason.ISOLATED)
        if self.estimates.is_contraction(node):
            return self._refuse(node, Reason.CONTRACTION_IN_STAGES)
        return self._has_work_for_all(kernel.shared, node)

    def _need(self, node: Node, use: Use) -> Use:
        self._uses[node][use] = None
        use.stage.kernel.loads.add(node)
        return use

    def _compute(self, node: Node, use: Use) -> None:
        """Puts `node` into the stage of `use`, which then needs the node's sources."""
        use.stage.ops += node.op.kind is not Kind.LEAF
        use.stage.kernel.loads.discard(node)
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
            stage.takes_total, stage.has_contraction = False, self.estimates.is_contraction(node)
            stage.kernel.takes_stages &= not self.estimates.is_tiled(node) or bool(stage.kernel.rematerialised)
            reduced = tuple(size if axis in node.arg.axes else 1 for axis, size in enumerate(source.shape))
            inner = stage.loops(reduced, AxisType.REDUCE)
            merged = tuple((inner if axis in node.arg.axes else position)[axis] for axis in range(len(inner)))
            return [use._replace(position=merged, in_term=True)]
        partial = use._replace(is_whole=False)
        if node.op is Op.GATHER:
            unknown = self.unknowns[node, use] = stage.kernel.unknown(source.shape[node.arg])
            places = with_size(position, node.arg, unknown.index), broadcast(position, node.sources[1].shape)
            return [partial._replace(position=place) for place in places]
        if node.op is Op.CONCATENATE:
            found = []
            for number, (piece, start) in enumerate(pieces(node)):
                index = position[node.arg] - start
                limits = [index] * (number > 0) + [piece.shape[node.arg] - 1 - index] * (number + 1 < len(node.sources))
                found.append((broadcast(with_size(position, node.arg, index), piece.shape), open_guards(limits)))
        else:
            found = [source_position(node, position)]
        self.guards[node, use] = [guards for _, guards in found]
        kept = use if node.op in (Op.RESHAPE, Op.PERMUTE) else partial
        return [kept._replace(position=place, guards=open_guards(use.guards + guards)) for place, guards in found]

    # Staging, and storing from a kernel that computes the node anyway.

    def _join_first_reader(self, node: Node, uses: list[Use]) -> bool:
        """Computes `node` in the first kernel that reads it, which also stores it if others need it."""
        kernel = min((use.stage.kernel for use in uses), key=lambda each: each.rank)
        own = [use for use in uses if use.stage.kernel is kernel]
        is_stored = node in self._due or len(own) < len(uses)
        if any(map(_is_full, own)):
            return self._refuse(node, Reason.FULL)
        if self._is_crowded(kernel):
            return self._refuse(node, Reason.MANY_BUFFERS)
        if is_stored and not (kernel.takes_outputs and kernel.rank < self._due.get(node, _NEVER)):
            return self._refuse(node, Reason.NEEDED_EARLIER if kernel.takes_outputs else Reason.NO_OUTPUTS)
        use = own[0]
        if is_stored and len(own) == 1 and use.is_whole and not use.in_term:
            wants_total = node.op is Op.REDUCE or self.estimates.follows_contraction(node)
            if not wants_total or (
                self._takes_total(node, use)
                if node.op is Op.REDUCE
                else self._could_take_total(node, use) and kernel.shared is None
            ):
                use.stage.writes.append(Write(node, use.position, node, use))
                self._compute(node, use)
                return True
        if self.estimates.follows_contraction(node):
            return self._refuse(node, Reason.EPILOGUE)
        return self._stage(node, own, is_stored) if kernel.takes_stages else self._refuse(node, Reason.NO_STAGES)

    def _compute_in_readers(self, node: Node, uses: list[Use]) -> bool:
        """Computes a rematerialised value in each kernel that reads it: inlined for one plain use, or else staged."""
        if node not in self.rematerialisation.origins:
            return False
        if any(_is_full(use) or use.guards or use.is_gathered for use in uses):
            return self._refuse(node, Reason.GUARDED)
        by_kernel: dict[FusionGroup, list[Use]] = defaultdict(list)
        for use in uses:
            by_kernel[use.stage.kernel].append(use)
        if any(map(self._is_crowded, by_kernel)):
            return self._refuse(node, Reason.MANY_BUFFERS)
        if len(by_kernel) > 1 and not self.rematerialisation.may_repeat(node):
            return self._refuse(node, Reason.NOT_WORTH_REPEATING)
        places: dict[FusionGroup, SharedLoops | None] = {}
        for kernel, own in by_kernel.items():
            if len(own) == 1 and self._inlines_rematerialised(node, own[0]):
                places[kernel] = None
                continue
            places[kernel] = shared = self._shared_loops(node, own)
            is_reduced = kernel.rematerialised or any(use.in_term for use in own) or kernel.shared is not None
            if not shared or kernel.node.op in _UNSTAGED:
                return self._refuse(node, Reason.NO_SHARED_LOOP)
            if not (is_reduced or self.policy.level == 2):
                return self._refuse(node, Reason.NOT_REDUCED)
        for kernel, shared in places.items():
            if shared is not None or kernel.shared is not None:
                kernel.rematerialised |= self.rematerialisation.origins[node]
                kernel.takes_stages = True
            if shared is None:
                self._compute(node, by_kernel[kernel][0])
            else:
                self._open_stage(node, kernel, shared, is_stored=False)
        return True

    def _inlines_rematerialised(self, node: Node, use: Use) -> bool:
        """`use` is its only one in that kernel."""
        if use.in_term and use.stage.has_contraction:
            is_widening = node.op is Op.CAST and node.sources[0].dtype.arithmetic is node.dtype
            return is_widening and self.target.has_work_groups  # A tensor core takes the narrow values.
        has_total = self.estimates[node].owns_reduction and self.estimates.follows_contraction(node)
        is_once = use.evaluations(hoisted=False) <= self.estimates[node].size
        return is_once and (not has_total or self._could_take_total(node, use))

    def _has_work_for_all(self, shared: Sequence[Axis], node: Node) -> bool:
        reduction = self.estimates[node].reduction if self.estimates[node].owns_reduction else None
        work = self.estimates[reduction.sources[0] if reduction else node].size
        return (
            work <= SERIAL_WORK or math.prod(axis.size for axis in shared) > 1 or self._refuse(node, Reason.NO_THREADS)
        )

    def _shared_loops(self, node: Node, uses: list[Use]) -> SharedLoops | None:
        """The loops that walk axes of the node in every use. Inside them nothing is repeated."""
        kernel = uses[0].stage.kernel
        may_merge = node in self.rematerialisation.origins or bool(kernel.rematerialised)
        loops = [axis for axis in kernel.stages[0].axes if axis.type is AxisType.LOOP]
        agreed = {
            number: index
            for number, index in enumerate(uses[0].position)
            if all(use.position[number] == index for use in uses)
        }
        shared = _walked(loops if kernel.shared is None else kernel.shared, node.shape, agreed, may_merge)
        return shared if kernel.shared is None or list(shared) == kernel.shared else None

    def _stage(self, node: Node, uses: list[Use], is_stored: bool) -> bool:
        kernel, estimate = uses[0].stage.kernel, self.estimates[node]
        if (shared := self._shared_loops(node, uses)) is None:
            return self._refuse(node, Reason.OTHER_LOOPS)
        if not self._has_work_for_all(list(shared), node):
            return False
        is_isolated = kernel.node in self.policy.isolated
        if is_isolated and estimate.reduction and self.rematerialisation.is_read_by(estimate.reduction):
            return self._refuse(node, Reason.ISOLATED)
        if kernel.shared is None:
            outputs = [axis for axis in kernel.stages[0].axes if axis.type is AxisType.LOOP]
            turns_loops_inside_out = list(shared) != outputs and outputs[-1:] == list(shared)[-1:]
            is_large = math.prod(axis.size for axis in kernel.stages[0].axes) > SERIAL_WORK
            if turns_loops_inside_out and not estimate.owns_reduction:
                return self._refuse(node, Reason.LOOP_ORDER)
            if is_large and not shared:
                return self._refuse(node, Reason.NO_THREADS)
        nbytes = estimate.size // math.prod(axis.size for axis in shared) * node.dtype.itemsize
        if kernel.staged_bytes + nbytes > self.target.staging_bytes:
            return self._refuse(node, Reason.TOO_LARGE)
        kernel.staged_bytes += nbytes
        self._open_stage(node, kernel, shared, is_stored)
        return True

    def _open_stage(self, node: Node, kernel: FusionGroup, shared: SharedLoops, is_stored: bool) -> None:
        outer = {number: index for walked in shared.values() for number, index in walked.items()}
        shape = tuple(1 if number in outer else size for number, size in enumerate(node.shape))
        kernel.shared = list(shared)
        kernel.stages.append(stage := GroupStage(kernel, list(shared)))
        inner = stage.loops(shape)
        use = Use(stage, tuple(outer.get(number, index) for number, index in enumerate(inner)))
        stage.staged = Write(node, shape, node, use)
        stage.writes += [Write(node, use.position, node, use)] if is_stored else []
        self._compute(node, use)

    # Storing.

    def _require_stored(self, node: Node, rank: tuple[float, int], reason: Reason | None) -> None:
        """With no `reason`, it has those of an alias."""
        self.refusals += [(node, reason)] if reason else []
        self._due[node] = min(rank, self._due.get(node, _NEVER))

    def _open_kernel(self, node: Node, source: Node, ordered: Sequence[int] = ()) -> Use:
        rank = (self.estimates.place[node], len(self.kernels))
        kernel = FusionGroup(node, rank, takes_stages=not self.estimates.is_tiled(self.estimates[source].reduction))
        self.kernels.append(kernel)
        return Use(kernel.stages[0], kernel.stages[0].loops(source.shape, ordered=ordered))

    def _write(self, node: Node, place: Shape, source: Node, use: Use) -> None:
        use.stage.writes.append(Write(node, place, source, self._need(source, use)))

    def _store(self, node: Node, is_read: bool) -> None:
        """In a kernel of its own; or, for an output that nothing reads, in one that reads the same input."""
        own = self.estimates[node]
        keys = [(node.shape, each) for each in sorted(own.inputs, key=self.estimates.place.__getitem__)]
        is_free = node.op.kind is Kind.ELEMENTWISE and not own.owns_reduction
        hosts = [self._siblings[key] for key in keys if key in self._siblings and is_free]
        hosts = [use for use in hosts if not _is_full(use) and use.stage.kernel.takes_stages]
        hosts = [use for use in hosts if not self._is_crowded(use.stage.kernel)]
        is_unread = self._due.get(node) == _NEVER and not is_read
        use = hosts[0] if hosts and is_unread else self._open_kernel(node, node)
        if is_free and is_unread:
            self._siblings.update(dict.fromkeys(keys, use))
        use.stage.writes.append(Write(node, use.position, node, use))
        self._compute(node, use)

    def _open_barrier(self, node: Node) -> None:
        source = node.sources[-1]
        self._refuse(node, Reason.CONTIGUOUS if node.op is Op.CONTIGUOUS else Reason.BARRIER)
        ordered = [node.arg.axis] if node.op is Op.SCATTER else node.arg.axes if node.op is Op.PREFIX else []
        use = self._open_kernel(node, source, ordered)
        kernel, place = use.stage.kernel, use.position
        if node.op is not Op.UPDATE:
            kernel.takes_outputs = False
        if node.op in _UNSTAGED:
            kernel.takes_stages = use.stage.takes_total = False
        if node.op in (Op.UPDATE, Op.SCATTER, Op.COPY):
            self._require_stored(
                node.sources[0], kernel.rank, Reason.COPIED if node.op is Op.COPY else Reason.WRITTEN_BASE
            )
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
        groups = [([loop], [number]) for number in reversed(numbers)]
        groups += [([each for each in loops if each.symbol in used], numbers)] if may_merge and numbers else []
        for own, axes in groups:
            extents, sizes = [each.extent for each in own], [shape[number] for number in axes]
            if all(isinstance(each, int) for each in (*extents[1:], *sizes[1:])) and (
                math.prod(extents) == math.prod(sizes)
                and flatten([each.index for each in own], extents) == flatten([position[each] for each in axes], sizes)
            ):
                found[loop] = {number: position[number] for number in axes}
                break

    def is_complete(axes: dict[int, Index]) -> bool:
        walkers = {loop.symbol for loop, other in found.items() if other == axes}
        return all(symbols(index) <= walkers for index in axes.values())

    return {loop: axes for loop, axes in found.items() if is_complete(axes)}


def _rank(use: Use) -> tuple[int, int]:
    return use.stage.kernel.rank


def _is_full(use: Use) -> bool:
    return use.stage.ops >= MOST_OPS or sum(len(atoms(index)) for index in use.position) > MOST_ATOMS
