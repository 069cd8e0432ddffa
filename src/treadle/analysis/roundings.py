"""Values that are rounded to 16 bits and widened again, as the factors of a product under autocast are."""

from __future__ import annotations

from treadle.ir.dtype import dtypes
from treadle.ir.node import Node
from treadle.ir.ops import Op
from treadle.targets.target import Target


def is_narrowing(node: Node) -> bool:
    """Whether `node` casts float32 to a 16-bit float."""
    return node.op is Op.CAST and node.sources[0].dtype is node.dtype.arithmetic is dtypes.float32


def is_rounding(node: Node) -> bool:
    """Whether `node` casts the result of a narrowing back to float32."""
    return node.op is Op.CAST and node.dtype is dtypes.float32 and is_narrowing(node.sources[0])


def unrounded(node: Node) -> Node:
    """What `node` is the rounding of, or else `node` itself."""
    return node.sources[0].sources[0] if is_rounding(node) else node


def is_ready_to_multiply(node: Node, target: Target) -> bool:
    """Whether `node` is the step of a rounding that a product reads at least cost.

    A matrix unit takes the 16 bits. Without one a product takes float32, and would have to widen 16 bits each time.
    """
    if is_narrowing(node):
        return target.multiplies(node.dtype)
    return is_rounding(node) and not target.multiplies(node.sources[0].dtype)
