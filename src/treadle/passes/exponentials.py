"""Taking each exponential once, where a row is normalised by its log-sum-exp.

    exp(x - b) = exp(x - m) * exp(m - b),    where m = max(x) and b = m + log(sum(exp(x - m)))

The sum has computed the first factor, and the second is one number for the row. Both are at most 1, so neither
overflows. The second is not written as 1 / sum, which would differ where m is so large that b loses the logarithm.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from treadle.analysis.policy import Policy
from treadle.ir.node import Node, topological_order
from treadle.ir.ops import Op
from treadle.ir.pattern import Pattern
from treadle.passes.rewriting import rebuilt
from treadle.support.recorder import recorder

MOST_OFFSETS = 2
"""The maximum and the logarithm may be taken from `x` together, or one after the other."""

_SHIFTED = Pattern(Op.SUB, "x", Pattern(Op.EXPAND, "shift"))
_LOG_SUM_EXP = Pattern(Op.LOG, Pattern(Op.REDUCE, Pattern(Op.EXP, _SHIFTED), name="total"))
_IS_INFINITE = Pattern(Op.EQ, Pattern(Op.ABS, "peak"), Pattern(Op.CONSTANT, name="infinity"))
_ZERO_IF_INFINITE = Pattern(Op.WHERE, _IS_INFINITE, Pattern(Op.CONSTANT, name="zero"), "peak")


class _Normalised(NamedTuple):
    """The exponential of `x` less each of `offsets`, which come to `shift + log(total)`."""

    x: Node
    offsets: list[Node]
    total: Node
    shift: Node
    peak: Node
    """The maximum of `x`. The shift is this too, but may be 0 where this is infinite."""


def _peak_of(shift: Node) -> Node:
    for found in _ZERO_IF_INFINITE.matches(shift, {}):
        if found["infinity"].arg.value == math.inf and found["zero"].arg.value == 0:
            return found["peak"]
    return shift


def _less_log_sum_exp(x: Node, offsets: list[Node]) -> _Normalised | None:
    addends = offsets[0].sources if len(offsets) == 1 and offsets[0].op is Op.ADD else offsets
    if len(addends) != 2:
        return None
    for shift, logarithm in (addends, addends[::-1]):
        for found in _LOG_SUM_EXP.matches(logarithm, {"x": x, "shift": shift}):
            total, peak = found["total"], _peak_of(shift)
            is_maximum = peak.op is Op.REDUCE and peak.arg.combine is Op.MAX and peak.sources[0] is x
            if is_maximum and total.arg.combine is Op.ADD and total.arg.axes == peak.arg.axes:
                return _Normalised(x, offsets, total, shift, peak)
    return None


def _as_normalised(exponential: Node) -> _Normalised | None:
    (x,) = exponential.sources
    offsets: list[Node] = []
    while len(offsets) < MOST_OFFSETS and (matches := _SHIFTED.matches(x, {})):
        (parts,) = matches
        x, offsets = parts["x"], [parts["shift"], *offsets]
        if found := _less_log_sum_exp(x, offsets):
            return found
    return None


def share_exponentials(outputs: Sequence[Node], policy: Policy) -> list[Node]:
    order = topological_order(outputs)
    normalised = {node: found for node in order if node.op is Op.EXP and (found := _as_normalised(node))}
    if not normalised:
        return list(outputs)
    guarded = {each.total: each for each in normalised.values() if each.shift is not each.peak}
    done: dict[Node, Node] = {}

    def weights(row: _Normalised) -> Node:
        return (done[row.x] - done[row.peak].expand(row.x.shape)).apply(Op.EXP)

    for node in recorder.attributed(order):
        if row := guarded.get(node):
            # Only weights relative to the maximum itself never overflow. Where that is infinite, so is the log-sum-exp.
            peak = done[row.peak]
            total = weights(row).reduce(Op.ADD, node.arg.axes)
            done[node] = peak.apply(Op.ABS).equals(math.inf).where(peak.apply(Op.EXP), total)
        elif row := normalised.get(node):
            exponent = done[row.shift]
            for offset in row.offsets:
                exponent -= done[offset]
            done[node] = weights(row) * exponent.apply(Op.EXP).expand(node.shape)
        else:
            done[node] = rebuilt(node, done)
    return [done[node] for node in outputs]
