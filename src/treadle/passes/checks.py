"""Checking many indices by their greatest. That is a reduction, which many cores can share."""

from __future__ import annotations

from collections.abc import Sequence

from treadle.analysis.policy import Policy
from treadle.ir.dtype import dtypes
from treadle.ir.index import likely, low, product
from treadle.ir.node import Node
from treadle.ir.ops import Op, checked_size
from treadle.passes.rewriting import mapped_where

LONG_CHECK = 1 << 15
"""Indices. Checking this many one by one takes longer than starting two more kernels."""


def _is_long_check(node: Node) -> bool:
    return node.op is Op.CHECK and low(product(node.shape)) > 0 and likely(product(node.shape)) >= LONG_CHECK


def _check_greatest(node: Node) -> Node:
    """All positions are in range if the greatest is, with negative ones taken as unsigned."""
    (source,) = node.sources
    indices = source.apply(Op.CONTIGUOUS).cast(dtypes.int64)  # Stored, so that what is used is what was checked.
    size = Node.from_index(checked_size(node.arg), (), dtypes.int64, node.device)
    is_signed = source.dtype.kind == "signed"
    positions = (indices < 0).where(indices + size.expand(node.shape), indices) if is_signed else indices
    greatest = positions.cast(dtypes.uint64).reduce(Op.MAX, range(len(node.shape))).reshape(())
    if is_signed:
        greatest = greatest.cast(dtypes.int64)
        greatest = (greatest < 0).where(greatest - size, greatest)  # The error names the index as it was given.
    # The minimum makes whatever reads the positions wait for the check. It changes none, unless that fails and gives 0.
    limit = greatest.apply(Op.CHECK, arg=node.arg).cast(dtypes.uint64).expand(node.shape)
    return positions.cast(dtypes.uint64).apply(Op.MIN, limit).cast(dtypes.int64)


def shorten_checks(outputs: Sequence[Node], policy: Policy) -> list[Node]:
    return mapped_where(outputs, _is_long_check, _check_greatest)
