"""Keeping 16-bit floats narrow for longer, on targets whose matrix units take them so."""

from __future__ import annotations

from collections.abc import Sequence

from treadle.analysis.policy import Policy
from treadle.ir.dtype import Constant, dtypes
from treadle.ir.node import Node
from treadle.ir.ops import REARRANGING, Op
from treadle.ir.pattern import Pattern, Rules

rule = Rules()


def _before_widening(node: Node) -> Node | None:
    """If `node` is a view of 16-bit floats that were widened to float32, the same view of them as they were."""
    views = []
    while node.op in REARRANGING:
        views.append(node)
        node = node.sources[0]
    if node.op is not Op.CAST or (narrow := node.sources[0]).dtype.arithmetic is not node.dtype:
        return None
    for view in reversed(views):
        narrow = Node(view.op, (narrow,), view.arg, view.shape, narrow.dtype, view.device)
    return narrow


@rule(Pattern(Op.PAD, "x"))
def pad_before_widening(node: Node, x: Node) -> Node | None:
    """pad(widen(x)) = widen(pad(x)), for zeros. The padded copy then has the type that a tensor core takes."""
    if node.arg.fill.value != 0 or (narrow := _before_widening(x)) is None:
        return None
    fill = Constant.of(node.arg.fill.value, narrow.dtype)
    return narrow.apply(Op.PAD, arg=node.arg._replace(fill=fill)).cast(node.dtype)


def delay_widening(outputs: Sequence[Node], policy: Policy) -> list[Node]:
    has_unit = policy.target.matrix_units or policy.target.multiplies(dtypes.bfloat16)
    return rule.rewrite(outputs) if has_unit and rule.fires(outputs) else list(outputs)
