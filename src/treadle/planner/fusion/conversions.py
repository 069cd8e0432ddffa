"""Where a factor is rounded to 16 bits: by the kernel that computes it, or by each product as it packs the factor."""

from __future__ import annotations

from treadle.analysis.estimate import Estimates
from treadle.analysis.roundings import is_ready_to_multiply, is_rounding, unrounded
from treadle.ir.node import Node
from treadle.ir.ops import Kind, Op
from treadle.targets.target import Target


def is_stored_converted(node: Node, estimates: Estimates, target: Target) -> bool:
    """Whether `node` rounds a value that is computed for nothing else, and so can be stored in its place."""
    if not is_ready_to_multiply(node, target):
        return False
    exact = unrounded(node) if is_rounding(node) else node.sources[0]
    is_computed = exact.op.kind in (Kind.ELEMENTWISE, Kind.REDUCTION) and exact.op not in (Op.CAST, Op.BITCAST)
    return is_computed and estimates.has_one_reader(exact)
