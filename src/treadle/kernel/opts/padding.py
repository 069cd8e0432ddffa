"""How far opts may pad an axis."""

from treadle.kernel.ir.counts import pieces
from treadle.kernel.ir.stages import Axis

ONE_REDUCTION_AXIS, ANY_REDUCTION, PADDING = range(3)
"""The levels of the opt TC. Each allows more than the one before, and only the last pads."""
MOST_PADDING = 4
"""Padding must leave an axis shorter than this many times its size."""


def may_be_padded(axis: Axis, multiple: int) -> bool:
    return pieces(axis.size, multiple) * multiple < MOST_PADDING * axis.size
