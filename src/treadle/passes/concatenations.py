"""Moving elementwise work into the pieces of a concatenation, so that the concatenation is not stored and read back.

f(cat(a, b), x) = cat(f(a, x[:n]), f(b, x[n:]))
sum(stack(a, b)) = a + b
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence

from treadle.analysis.estimate import MOST_OPS, Estimates
from treadle.analysis.policy import Policy
from treadle.ir.index import Index
from treadle.ir.node import Node, topological_order
from treadle.ir.ops import Kind, Op, Span
from treadle.passes.rewriting import has_opts, reader_counts, rebuilt
from treadle.support.recorder import recorder
from treadle.support.traversal import postorder
from treadle.targets.target import Target


def _spans(concatenation: Node) -> list[Span]:
    """Where each piece lies along the axis."""
    spans = []
    start: Index = 0
    for piece in concatenation.sources:
        spans.append(Span(start, piece.shape[concatenation.arg]))
        start += spans[-1].size
    return spans


def _piecewise(order: Sequence[Node]) -> dict[Node, Node]:
    """Concatenations, and elementwise functions of those that are cut alike, each with one of its concatenations."""
    found: dict[Node, Node] = {}
    for node in order:
        if node.op is Op.CONCATENATE:
            found[node] = node
        elif found and node.op.kind is Kind.ELEMENTWISE:
            own = [found[source] for source in node.sources if source in found]
            if own and all(each.arg == own[0].arg and _spans(each) == _spans(own[0]) for each in own[1:]):
                found[node] = own[0]
    return found


def _region(end: Node, piecewise: Mapping[Node, Node], readers: Counter[Node]) -> list[Node] | None:
    """The nodes from the concatenations to `end`, if nothing else reads them and each piece can have a copy."""

    def sources(node: Node) -> list[Node]:
        return [] if node.op is Op.CONCATENATE else [source for source in node.sources if source in piecewise]

    region = postorder([end], sources)
    inside = Counter(source for node in region for source in sources(node))
    is_private = all(inside[node] == readers[node] for node in region[:-1])
    return region if is_private and len(region) * len(piecewise[end].sources) <= MOST_OPS else None


def _pieces(region: Sequence[Node], concatenation: Node, done: Mapping[Node, Node]) -> list[Node]:
    """The pieces of the region's last node, each computed by its own copy of the region."""
    axis, pieces = concatenation.arg, []
    for number, span in enumerate(_spans(concatenation)):
        own: dict[Node, Node] = {}
        for node in region:
            if node.op is Op.CONCATENATE:
                own[node] = done[node.sources[number]]
            else:
                first, *others = (own.get(each) or done[each].slice(axis, span) for each in node.sources)
                own[node] = first.apply(node.op, *others, arg=node.arg)
        pieces.append(own[region[-1]])
    return pieces


def _in_pairs(combine: Op, terms: Sequence[Node]) -> Node:
    if len(terms) == 1:
        return terms[0]
    half = len(terms) // 2
    return _in_pairs(combine, terms[:half]).apply(combine, _in_pairs(combine, terms[half:]))


def _reduces_a_stack(node: Node, piecewise: Mapping[Node, Node]) -> bool:
    if node.op is not Op.REDUCE or (stack := piecewise.get(node.sources[0])) is None:
        return False
    return stack.arg in node.arg.axes and all(span.size == 1 for span in _spans(stack))


def _stored_anyway(order: Sequence[Node], outputs: Sequence[Node]) -> list[Node]:
    readers = (node for node in order if node.op is Op.CONTIGUOUS or node.op.kind is Kind.CALL)
    stored = [*outputs, *(source for node in readers for source in node.sources)]
    return [node.sources[0] if node.op is Op.RESHAPE else node for node in stored]


def _regions(
    order: Sequence[Node], outputs: Sequence[Node], piecewise: Mapping[Node, Node], target: Target
) -> dict[Node, list[Node]]:
    """The reductions of stacks and the stored values that are worth computing piece by piece, each with its region."""
    reductions = [node for node in order if _reduces_a_stack(node, piecewise)]
    # Work on the way to a value that is not stored is inlined into its reader, at no cost.
    results = [node for node in _stored_anyway(order, outputs) if node in piecewise and node.op is not Op.CONCATENATE]
    if not (reductions or results) or any(map(has_opts, order)):
        return {}
    readers = reader_counts(order, outputs)
    estimates = Estimates(order, target)

    def can_be_cut(region: Sequence[Node]) -> bool:
        """A slice of a reduction would take it out of the kernel that it shares with the region."""
        operands = (source for node in region if node.op is not Op.CONCATENATE for source in node.sources)
        return not any(estimates[each].owns_reduction for each in operands if each not in piecewise)

    regions: dict[Node, list[Node]] = {}
    for node in reductions:
        (term,) = node.sources
        if readers[term] == 1 and (region := _region(term, piecewise, readers)) and can_be_cut(region):
            regions[node] = region
    for node in results:
        region = _region(node, piecewise, readers)
        # A cheap concatenation is inlined, which takes one kernel and not one for each piece.
        if region and not estimates.is_cheap(piecewise[node]) and can_be_cut(region):
            regions[node] = region
    return regions


def distribute_over_concatenations(outputs: Sequence[Node], policy: Policy) -> list[Node]:
    order = topological_order(outputs)
    piecewise = _piecewise(order)
    if not piecewise or not (regions := _regions(order, outputs, piecewise, policy.target)):
        return list(outputs)
    done: dict[Node, Node] = {}
    for node in recorder.attributed(order):
        if node not in regions:
            done[node] = rebuilt(node, done)
            continue
        concatenation = piecewise[regions[node][-1]]
        pieces = _pieces(regions[node], concatenation, done)
        if node.op is Op.REDUCE:
            done[node] = _in_pairs(node.arg.combine, pieces).reduce(node.arg.combine, node.arg.axes)
        else:
            done[node] = pieces[0].apply(Op.CONCATENATE, *pieces[1:], arg=concatenation.arg)
    return [done[node] for node in outputs]
