"""Long products of float32, which a CPU carries in float64.

Adding in blocks bounds the error of a sum, but every multiplication rounds the whole product, whatever their order.
Near 1 those roundings lean one way, so the many short chains of a vector's lanes lose even more than a single one.
"""

from __future__ import annotations

from collections.abc import Sequence

from treadle.analysis.policy import Policy
from treadle.ir.dtype import dtypes
from treadle.ir.node import Node
from treadle.ir.ops import Op
from treadle.ir.shape import capacity
from treadle.passes.rewriting import mapped_where

SHORT_PRODUCT = 128
"""Factors. The roundings of this many come to under 1e-5."""


def _is_long_product(node: Node) -> bool:
    if node.op is not Op.REDUCE or node.arg.combine is not Op.MUL or node.dtype is not dtypes.float32:
        return False
    return capacity(tuple(node.sources[0].shape[axis] for axis in node.arg.axes)) > SHORT_PRODUCT


def _in_float64(node: Node) -> Node:
    return node.sources[0].cast(dtypes.float64).reduce(Op.MUL, node.arg.axes).cast(node.dtype)


def widen_products(outputs: Sequence[Node], policy: Policy) -> list[Node]:
    if policy.target.has_work_groups:
        return list(outputs)  # A GPU may have slow float64, or none.
    return mapped_where(outputs, _is_long_product, _in_float64)
