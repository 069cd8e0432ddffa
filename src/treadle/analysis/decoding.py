"""Values that are decoded from far fewer bytes, as a quantised weight is from its blocks.

Storing one would undo the saving. So a product decodes its factor as it reads it, and `jit` captures the bytes.
"""

from __future__ import annotations

from collections.abc import Callable

from treadle.ir.node import AnyOperation
from treadle.ir.ops import STORED, Kind, Op
from treadle.ir.shape import capacity

MOST_STEPS = 120
"""Ops and views in one decoding. The most intricate of GGUF's formats has about half as many."""
FEWEST_BITS = 1
"""Of codes, for each value. With fewer, the values come from a formula and not from codes, as random numbers do."""
_NEVER_DECODING = (Op.PARAMETER, Op.WINDOW, Op.GATHER)


def _nbytes(node: AnyOperation) -> int:
    return capacity(node.shape) * node.dtype.itemsize


def decoding_steps(root: AnyOperation, is_at_hand: Callable[[AnyOperation], bool]) -> set[AnyOperation]:
    """The ops that compute `root` from integer codes and their scales, if those take half its bytes at most."""
    steps: set[AnyOperation] = set()
    inputs: set[AnyOperation] = set()
    room, pending = _nbytes(root) // 2, [root]
    for node in pending:
        if node in steps or node in inputs:
            continue
        if is_at_hand(node):
            inputs.add(node)
            room -= _nbytes(node)
        else:
            steps.add(node)
            pending += node.sources
            if node.op.kind is Kind.REDUCTION or node.op.kind in STORED or node.op in _NEVER_DECODING:
                return set()
        if room < 0 or len(steps) > MOST_STEPS:
            return set()
    code_bits = 8 * sum(_nbytes(node) for node in inputs if node.dtype.is_integer)
    return steps if code_bits >= FEWEST_BITS * capacity(root.shape) else set()
