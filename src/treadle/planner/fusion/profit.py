"""Does it pay? Fusing saves memory traffic and a kernel. It can cost repeated work, threads, lanes or a register tile.

Each answer is the reason against, or None if there is none. The costs are those of `analysis/cost.py`.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence

from treadle.analysis.estimate import Estimates
from treadle.analysis.policy import Policy
from treadle.analysis.reasons import Reason
from treadle.analysis.rematerialisation import Rematerialisation
from treadle.ir.index import atoms, terms
from treadle.ir.node import Node
from treadle.ir.ops import Kind, Op
from treadle.kernel.ir.stages import Axis, volume
from treadle.planner.fusion.conversions import is_converted_for_every_tile, is_stored_converted
from treadle.planner.fusion.groups import FusionGroup, Use
from treadle.planner.fusion.legality import against_a_reduction_at
from treadle.planner.fusion.lookups import looks_up_matrices
from treadle.planner.fusion.loops import SharedLoops
from treadle.planner.fusion.padding import is_better_skipped

MOST_USES = 8
"""Each use is a copy of the node's code."""


class Profit:
    def __init__(self, estimates: Estimates, rematerialisation: Rematerialisation, policy: Policy) -> None:
        self._estimates, self._rematerialisation, self._policy = estimates, rematerialisation, policy
        self._costs = estimates.costs

    def _is_repeated(self, node: Node, use: Use) -> bool:
        return use.evaluations(hoisted=False) > self._estimates[node].size

    def _is_epilogue(self, node: Node) -> bool:
        """Whether computing `node` means computing a contraction too."""
        return self._estimates[node].owns_reduction and self._estimates.follows_contraction(node)

    def _starves_threads(self, node: Node, loops: Collection[Axis]) -> bool:
        """Whether too few threads would compute `node`, if only `loops` were shared out among them."""
        own = self._estimates[node]
        if own.owns_reduction and own.reduction:
            own = self._estimates[own.reduction.sources[0]]
        return self._costs.leaves_threads_idle(own.size, volume(loops))

    def _loses_loops_for_tiles(self, node: Node, use: Use) -> bool:
        """Whether `node` reduces a rematerialised value, and a reshape has merged the loops that would stage it."""
        own = self._estimates[node]
        if not (own.owns_reduction and own.reduction and self._rematerialisation.is_read_by(own.reduction)):
            return False
        return any(atom.operands or len(terms(index)) > 1 for index in use.position for atom in atoms(index))

    def shares_tiles(self, node: Node, group: FusionGroup) -> bool:
        """Whether `node` takes a reduction along rows that `group` computes anyway."""
        own = self._estimates[node]
        if not (group.rows and own.owns_reduction and own.reduction):
            return False
        return not group.rows.isdisjoint(self._rematerialisation.rows_of(own.reduction))

    # Inlining.

    def against_inlining(self, node: Node, uses: Sequence[Use]) -> Reason | None:
        if node.op is Op.REDUCE:
            return self._against_reducing(node, uses[0]) if len(uses) == 1 else Reason.REDUCTION_SHARED
        if self._is_decoded_as_read(node, uses):
            return None
        if node.op is Op.CONCATENATE and not self._estimates.is_cheap(node):
            return Reason.MANY_PIECES
        if self._is_only_addressing(node, uses):
            return None
        if any(use.is_factor and self._is_repeated(node, use) for use in uses):
            return None if self._is_converted_as_packed(node, uses) else Reason.FACTOR
        if self._is_synthetic_in_tiles(node, uses):
            return self._against_synthesising(node, uses)
        if len(uses) == 1 and uses[0].group.shared is None and self._loses_loops_for_tiles(node, uses[0]):
            return Reason.MERGED_AXES
        if len(uses) == 1 and self._is_epilogue(node):
            return self._against_epilogue(node, uses[0])
        return self._against_recomputing(node, uses)

    def _is_decoded_as_read(self, node: Node, uses: Sequence[Use]) -> bool:
        """Whether `node` is a step from codes to a weight that only products and lookups read, or one of its shifts."""
        if node not in self._estimates.decoding:
            return False
        return node in self._estimates.synthetic or all(use.in_term or use.is_gathered for use in uses)

    def _is_only_addressing(self, node: Node, uses: Sequence[Use]) -> bool:
        """Whether `node` costs its readers nothing but index arithmetic."""
        if node.op is Op.PAD:
            return is_better_skipped(node, uses, self._estimates, self._policy.target)
        if node.op is Op.GATHER:
            return looks_up_matrices(node) and all(use.is_factor for use in uses)
        return node.op.kind is Kind.VIEW and node.op is not Op.CONCATENATE

    def _is_converted_as_packed(self, node: Node, uses: Sequence[Use]) -> bool:
        """Whether `node` is a cast of a factor that the product does best itself. Other work on a factor is stored."""
        estimates, target = self._estimates, self._policy.target
        if node.op not in (Op.CAST, Op.BITCAST) or estimates[node].owns_reduction:
            return False
        if is_stored_converted(node, estimates, target):
            return False
        return not is_converted_for_every_tile(node, uses, estimates, target)

    def _is_synthetic_in_tiles(self, node: Node, uses: Sequence[Use]) -> bool:
        """Whether `node` is a mask or the like, and storing it would bring back the memory that its readers save."""
        if node not in self._estimates.synthetic or not all(use.group.rematerialised for use in uses):
            return False
        own = self._estimates[node]
        return not own.inputs or not self._costs.fits_staging(own.size * node.dtype.itemsize)

    def _against_synthesising(self, node: Node, uses: Sequence[Use]) -> Reason | None:
        if len(uses) > MOST_USES:
            return Reason.MANY_USES
        own = self._estimates[node]
        return None if own.work <= self._costs.cheap or self._costs.is_worth_threads(own.size) else Reason.COSTLY

    def _against_recomputing(self, node: Node, uses: Sequence[Use]) -> Reason | None:
        own = self._estimates[node]
        if own.owns_reduction and len(uses) > 1:
            return Reason.REDUCTION_SHARED
        times = sum(use.evaluations() for use in uses) / own.size
        if times <= 1:
            return None
        if own.owns_reduction:
            return Reason.REDUCTION_BROADCAST
        if len(uses) > MOST_USES:
            return Reason.MANY_USES
        if len(uses) == 1 and not uses[0].in_term and own.work <= self._costs.access:
            return None  # What is broadcast is small, so reading its inputs again costs next to nothing.
        recomputing = (times - 1) * self._costs.computing(own.work, len(own.inputs))
        return None if recomputing <= self._costs.storing(own.size, reads=times) else Reason.COSTLY

    def _against_epilogue(self, node: Node, use: Use) -> Reason | None:
        """`node` follows a contraction. Where that cannot come along, the node is better left in its kernel."""
        if reason := against_a_reduction_at(use):
            return reason
        return Reason.REDUCTION_BROADCAST if self._is_repeated(node, use) else None

    def _against_reducing(self, node: Node, use: Use) -> Reason | None:
        if self._is_repeated(node, use):
            return Reason.REDUCTION_BROADCAST
        if use.group.shared is None:
            return Reason.MERGED_AXES if self._loses_loops_for_tiles(node, use) else None
        if self._estimates.is_contraction(node) and not self.shares_tiles(node, use.group):
            return Reason.CONTRACTION_IN_STAGES
        return Reason.NO_THREADS if self._starves_threads(node, use.group.shared) else None

    def against_storing_at(self, node: Node, use: Use) -> Reason | None:
        """Against computing `node` at `use`, and storing it from there."""
        if node.op is Op.REDUCE:
            return self._against_reducing(node, use)
        if not self._estimates.follows_contraction(node):
            return None
        if reason := self._against_epilogue(node, use):
            return reason
        return None if use.group.shared is None else Reason.EPILOGUE

    # Staging.

    def against_staging(self, node: Node, group: FusionGroup, loops: SharedLoops) -> Reason | None:
        if self._starves_threads(node, loops):
            return Reason.NO_THREADS
        if self._estimates[node].owns_reduction and self._estimates.streams_matrix(self._estimates[node].reduction):
            return Reason.STREAMS
        if group.shared is not None:
            return None
        # The first stage settles which of the root's loops go outside, and only those can be given to threads.
        root, outer = group.stages[0], list(loops)
        turns_loops_inside_out = outer != root.output_axes and root.output_axes[-1:] == outer[-1:]
        if turns_loops_inside_out and not self._estimates[node].owns_reduction:
            return Reason.LOOP_ORDER
        return Reason.NO_THREADS if self._costs.leaves_threads_idle(volume(root.axes), volume(loops)) else None

    # Rematerialising, a tile at a time.

    def against_repeating(self, node: Node, kernels: int) -> Reason | None:
        return None if kernels == 1 or self._rematerialisation.may_repeat(node) else Reason.NOT_WORTH_REPEATING

    def against_inlining_tiles(self, node: Node, uses: Sequence[Use]) -> Reason | None:
        """Against inlining a rematerialised node at `uses`, which are all that one kernel has."""
        if len(uses) > 1:
            return Reason.REDUCTION_SHARED
        (use,) = uses
        if use.is_factor:
            is_widening = node.op is Op.CAST and node.sources[0].dtype.arithmetic is node.dtype
            target = self._policy.target
            takes_narrow = is_widening and (target.has_work_groups or target.multiplies(node.sources[0].dtype))
            return None if takes_narrow else Reason.FACTOR
        if self._is_repeated(node, use):
            return Reason.REDUCTION_BROADCAST
        return against_a_reduction_at(use) if self._is_epilogue(node) else None

    def against_staging_tiles(self, uses: Sequence[Use]) -> Reason | None:
        """Tiles pay only in a kernel that reduces them. PCONTIG=2 stages them wherever they fit."""
        group = uses[0].group
        is_reduced = group.rematerialised or group.shared is not None or any(use.in_term for use in uses)
        return None if is_reduced or self._policy.pcontig == 2 else Reason.NOT_REDUCED
