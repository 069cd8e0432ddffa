"""What is known of each node before any fusion is decided. Fusion walks backwards, and these facts flow forwards."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from treadle.analysis.contractions import are_crossed, as_factor, term_operands
from treadle.analysis.cost import CostModel
from treadle.analysis.decoding import decoding_steps
from treadle.ir.node import Node
from treadle.ir.ops import STORED, Kind, Op
from treadle.ir.shape import capacity
from treadle.targets.target import Target

MOST_OPS = 200
"""In one stage. Code generation takes more than linear time, and registers run out."""
MOST_INPUTS, MOST_WORK = 8, 1000
"""An estimate stops growing at these, since the node is then far from cheap. A long chain thus takes linear time."""
LEAST_SYNTHETIC_EXPANSION = 8
"""A broadcast with this many copies of each element reads next to no memory."""


class Estimate(NamedTuple):
    size: int
    distinct: int
    """At most how many different elements there are. That is below `size` for broadcasts and overlapping windows."""
    work: int = 0
    """The instructions that compute one element from `inputs`."""
    inputs: frozenset[Node] = frozenset()
    """The tensors of like size, probably stored, that computing the node reads."""
    reduction: Node | None = None
    """The latest reduction that the node follows without being stored in between."""
    owns_reduction: bool = False
    """Whether computing the node twice would compute a reduction twice."""
    is_broadcast: bool = False
    """The node is a view of an expansion."""


def _is_stored(node: Node) -> bool:
    return node.op is Op.PARAMETER or node.op.kind in STORED


class Estimates(dict[Node, Estimate]):
    def __init__(self, order: Sequence[Node], target: Target) -> None:
        self.costs = CostModel(target)
        self.place = {node: place for place, node in enumerate(order)}
        """Each node's position in the graph's order."""
        self._readers = Counter([source for node in order for source in {*node.sources}])
        self._operands: dict[Node, list[Node]] = {}
        self.synthetic: set[Node] = set()
        """The nodes that are made of indices and of far smaller tensors alone, such as masks and random numbers."""
        self.decoding: set[Node] = set()
        """The nodes that decode a factor of some product from its codes."""
        has_codes = any(_is_stored(node) and node.dtype.is_integer and len(node.shape) > 1 for node in order)
        for node in order:
            self[node] = self._estimate(node)
            if has_codes:
                self._note_decoding(node)
            is_broadcast = node.op is Op.EXPAND and LEAST_SYNTHETIC_EXPANSION * self[node].distinct <= self[node].size
            is_derived = node.op.kind in (Kind.ELEMENTWISE, Kind.VIEW) and self.synthetic.issuperset(node.sources)
            if node.op in (Op.CONSTANT, Op.IOTA, Op.SIZE) or is_broadcast or is_derived:
                self.synthetic.add(node)

    def _note_decoding(self, node: Node) -> None:
        if node.op is Op.REDUCE and node.sources[0].op is Op.MUL:
            for factor in node.sources[0].sources:
                self.decoding |= decoding_steps(as_factor(factor).base, _is_stored)
        elif node.op is Op.GATHER and node.dtype.is_float:
            self.decoding |= decoding_steps(node.sources[0], _is_stored)

    def is_cheap(self, node: Node) -> bool:
        own = self[node]
        return not own.owns_reduction and self.costs.computing(own.work, len(own.inputs)) <= self.costs.cheap

    def has_one_reader(self, node: Node) -> bool:
        return self._readers[node] == 1

    def _as_source(self, node: Node) -> Estimate:
        """What `node` adds to a reader's estimate. One that is costly and shared will probably be stored."""
        own = self[node]
        if self._readers[node] == 1 or self.is_cheap(node):
            return own
        return Estimate(own.size, own.distinct, 0, frozenset([node]), own.reduction)

    def _estimate(self, node: Node) -> Estimate:
        size, kind = capacity(node.shape), node.op.kind
        if _is_stored(node):
            return Estimate(size, size, 0, frozenset([node]))
        if kind is Kind.LEAF:
            return Estimate(size, size)
        if kind is Kind.REDUCTION:
            return Estimate(size, size, reduction=node, owns_reduction=True)
        sources = [*map(self._as_source, dict.fromkeys(node.sources))]
        is_rearranged = kind is Kind.VIEW and len(sources) == 1 and node.op is not Op.PAD
        distinct = min(size, sources[0].distinct) if is_rearranged else size
        is_contracted = sources[0].reduction is not None and self.is_contraction(sources[0].reduction)
        if is_contracted and node.op in (Op.EXPAND, Op.WINDOW, Op.PAD, Op.GATHER):
            sources[0] = sources[0]._replace(reduction=None)  # These cannot be part of a contraction's epilogue.
        if node.op in (Op.EXPAND, Op.WINDOW):
            is_broadcast = node.op is Op.EXPAND or sources[0].is_broadcast
            return Estimate(size, distinct, reduction=sources[0].reduction, is_broadcast=is_broadcast)
        if node.op in (Op.PAD, Op.GATHER) and sources[0].owns_reduction:
            return Estimate(size, size, 0, frozenset(node.sources))  # No reduction runs under a guard or a lookup.
        _, _, work, inputs, reduction, owns_reduction, is_broadcast = sources[0]
        for each in sources[1:]:
            work, inputs, owns_reduction = work + each.work, inputs | each.inputs, owns_reduction or each.owns_reduction
            if each.reduction and (reduction is None or self.place[each.reduction] > self.place[reduction]):
                reduction = each.reduction
        if len(inputs) > MOST_INPUTS:
            inputs = frozenset(sorted(inputs, key=self.place.__getitem__)[-MOST_INPUTS:])
        work = min(node.op.cost + work, MOST_WORK)
        return Estimate(size, distinct, work, inputs, reduction, owns_reduction, is_rearranged and is_broadcast)

    def operands(self, reduction: Node) -> list[Node]:
        """The operands of a contraction's term, whose elements all take part many times. Empty for other reductions."""
        if reduction not in self._operands:
            operands, (term,) = term_operands(reduction), reduction.sources
            is_reused = all(2 * self[each].distinct <= self[term].size for each in operands)
            # Overlapping windows reuse a factor too, though it lacks no axis.
            is_product = term.op is Op.MUL and operands == list(term.sources)
            is_contraction = is_reused and (is_product or are_crossed(reduction, operands))
            self._operands[reduction] = operands if is_contraction else []
        return self._operands[reduction]

    def is_contraction(self, node: Node) -> bool:
        return bool(self.operands(node))

    def is_tiled(self, node: Node | None) -> bool:
        """Whether a contraction gets a register tile and packing, as it does unless only overlap reuses a factor."""
        if node is None or not self.is_contraction(node):
            return False
        return all(self[each].is_broadcast for each in self.operands(node))

    def streams_matrix(self, node: Node | None) -> bool:
        """Whether `node` sums a vector times a large stored matrix, or a quantised one, that nothing else reads."""
        if node is None:
            return False
        term = node.sources[0]
        if term.op is not Op.MUL or not self.costs.is_worth_threads(self[term].size):
            return False
        vector, matrix = sorted(term.sources, key=lambda each: self[each].distinct)
        base = as_factor(matrix).base
        stored = as_factor(base.sources[0]).base if base.op is Op.CAST else base
        is_weight = base in self.decoding or (stored.op is Op.PARAMETER and self.has_one_reader(stored))
        return is_weight and self[vector].is_broadcast and self.has_one_reader(base)

    def follows_contraction(self, node: Node) -> bool:
        """Such a node is best computed in the contraction's own kernel, while the sums are in registers."""
        reduction = self[node].reduction
        return reduction is not None and self.is_contraction(reduction)
