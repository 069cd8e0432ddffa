"""Keeping a write in place when the values that it writes are made from its own base."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

from treadle.analysis.estimate import MOST_OPS
from treadle.analysis.policy import Policy
from treadle.ir.node import Node
from treadle.ir.ops import STORED, Kind, Op
from treadle.ir.pattern import Pattern, Rules

rule = Rules()
_WRITES = (Op.UPDATE, Op.SCATTER)


def _fusible(values: Node, aligned: Node | None) -> Iterator[Node]:
    """What the kernel of `values` may read, leaving out what it reaches through `aligned` element for element."""
    pending, seen = [(values, True)], {(values, True)}
    for node, is_aligned in pending:
        if is_aligned and node is aligned:
            continue
        yield node
        if node.op.kind not in STORED:
            keeps_places = node.op.kind is Kind.ELEMENTWISE or node.op is Op.RESHAPE
            reached = ((source, is_aligned and keeps_places) for source in node.sources)
            found = [each for each in reached if each not in seen]
            seen.update(found)
            pending += found


@rule(Pattern(_WRITES))
def store_values_that_read_the_base(node: Node) -> Node | None:
    """A kernel that read the base while writing it could not work in place, so the whole base would be copied."""
    base, *middle, values = node.sources
    nearby = list(itertools.islice(_fusible(values, None), MOST_OPS))
    if values is base or base not in nearby:
        return None
    # Reading the very element that is being written does no harm.
    same = (each for each in nearby if each.op is Op.SLICE and each.sources[0] is base and each.arg == node.arg)
    if base not in itertools.islice(_fusible(values, next(same, None)), MOST_OPS):
        return None
    return node.with_sources((base, *middle, values.apply(Op.CONTIGUOUS)))


def isolate_writes(outputs: Sequence[Node], policy: Policy) -> list[Node]:
    return rule.rewrite(outputs) if rule.fires(outputs) else list(outputs)
