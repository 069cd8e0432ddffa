"""When a convolution reads its input in place and skips the terms in the padding, in place of a padded copy."""

from __future__ import annotations

from collections.abc import Sequence

from treadle.analysis.estimate import Estimates
from treadle.ir.index import is_affine, low, product, symbols
from treadle.ir.node import Node
from treadle.ir.ops import Op
from treadle.ir.opt import AxisType
from treadle.kernel.ir.stages import volume
from treadle.planner.fusion.conversions import is_stored_converted
from treadle.planner.fusion.groups import Use
from treadle.targets.target import Target

FEWEST_CHANNELS = 8
"""Skipping cuts the loops over a window short, which pays only around a loop over this many other terms."""
SHORTEST_VARYING_ROW = 128
"""The tile at the end of a row of run-time length is masked, which costs more than a copy unless the row is long."""


def is_better_skipped(node: Node, uses: Sequence[Use], estimates: Estimates, target: Target) -> bool:
    """Whether only windows read the padding `node`, in products whose lanes will lie along their output channels."""
    (source,), itemsize = node.sources, node.dtype.itemsize
    padded = [number for number, widths in enumerate(node.arg.widths) if widths != (0, 0)]
    if target.has_work_groups or node.arg.fill.value != 0 or not node.dtype.is_float or not padded:
        return False
    is_cast = source.op is Op.CAST and not is_stored_converted(source, estimates, target)
    is_converted = node.dtype != node.dtype.arithmetic or is_cast
    is_repeated = estimates[source].distinct < estimates[source].size
    # A padded copy moves channels out of step that would compete for the same cache sets.
    is_crowded = product(source.shape[padded[0] :]) * itemsize % target.crowding_bytes == 0
    if is_converted or is_repeated or is_crowded:
        return False  # The copy does more than pad.

    length = source.shape[padded[-1]]
    if not isinstance(length, int) and low(length) < SHORTEST_VARYING_ROW:
        return False

    def suits(use: Use) -> bool:
        positions = [use.position[number] for number in padded]
        counters = {axis.symbol for axis in use.stage.axes}
        cut = {symbol for position in positions for symbol in symbols(position)}
        is_windowed = all(is_affine(each, counters) and len(symbols(each) & counters) > 1 for each in positions)
        channels = (axis for axis in use.stage.axes if axis.type is AxisType.REDUCE and axis.symbol not in cut)
        outputs = (axis for axis in use.stage.output_axes if axis.symbol not in use.symbols)
        fills_vectors = volume(outputs) * itemsize % target.vector_bytes == 0
        return use.is_factor and is_windowed and volume(channels) >= FEWEST_CHANNELS and fills_vectors

    return all(map(suits, uses))
