"""Where a factor is rounded to 16 bits: each product does so as it packs the factor, unless one of these holds."""

from __future__ import annotations

from collections.abc import Sequence

from treadle.analysis.estimate import Estimates
from treadle.analysis.roundings import is_ready_to_multiply, is_rounding, unrounded
from treadle.ir.node import Node
from treadle.ir.ops import Kind, Op
from treadle.planner.fusion.groups import Use
from treadle.targets.target import Target

FEWEST_REUSES = 512
"""An element that is in this many terms is rounded for several tiles of rows, which costs more than storing it."""


def is_stored_converted(node: Node, estimates: Estimates, target: Target) -> bool:
    """Whether `node` rounds a value that is computed for nothing else, and so can be stored in its place."""
    if not is_ready_to_multiply(node, target):
        return False
    exact = unrounded(node) if is_rounding(node) else node.sources[0]
    is_computed = exact.op.kind in (Kind.ELEMENTWISE, Kind.REDUCTION) and exact.op not in (Op.CAST, Op.BITCAST)
    return is_computed and estimates.has_one_reader(exact)


def is_converted_for_every_tile(node: Node, uses: Sequence[Use], estimates: Estimates, target: Target) -> bool:
    """Whether `node` rounds a factor that a fused chain of products reads again for each of many tiles of rows."""
    chained = (use for use in uses if use.group.rows or use.group.rematerialised)
    reuses = sum(use.evaluations(hoisted=False) for use in chained) / estimates[node].size
    return is_ready_to_multiply(node, target) and reuses >= FEWEST_REUSES
