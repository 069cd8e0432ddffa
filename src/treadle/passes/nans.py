"""Following NaNs from the operations that make them to a graph's results.

Each value gets a companion of codes: 0 where no NaN has had a part in an element, and otherwise the code of the NaN's
maker. Codes go wherever the elements go, so a NaN that is masked or sliced away leaves no trace. A float has a code
only where it is NaN. An integer or a bool has one where a NaN decided it, as in the `argmax` of NaNs.

Most NaNs come from an infinity, whose maker is found in the same way.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import TypeAlias

from treadle.ir.dtype import Constant, dtypes
from treadle.ir.loop import loop_index, stand_ins
from treadle.ir.node import Node, parameter, topological_order
from treadle.ir.ops import COMPARISONS, Kind, Op, Reduction
from treadle.passes.loops import closed_with_companions
from treadle.passes.rewriting import rebuilt

CODE = dtypes.uint32
GIVEN = 1
"""The code of a NaN that was in an input, or that the user wrote. An operation's is the greater the earlier it is."""
_FIRST_OF_VALUES, _FIRST_OF_GRADIENTS = 1 << 31, 1 << 30
"""Codes count down from these. The greatest wins, so a forward operation is blamed before any gradient."""

_OPPOSITE_INFINITIES, _ZERO_BY_ZERO = "from infinity less infinity", "from 0 / 0 or infinity / infinity"
CAUSES = {
    Op.ADD: _OPPOSITE_INFINITIES, Op.SUB: _OPPOSITE_INFINITIES, Op.MUL: "from 0 times infinity",
    Op.DIV: _ZERO_BY_ZERO, Op.SCALE: _ZERO_BY_ZERO, Op.REM: "from a remainder of infinity, or by 0",
    Op.POW: "from a negative number to a fractional power", Op.SQRT: "from the root of a negative number",
    **dict.fromkeys((Op.LOG, Op.LOG1P), "from the logarithm of a negative number"),
    **dict.fromkeys((Op.SIN, Op.COS), "from an infinite angle"),
    **dict.fromkeys((Op.REDUCE, Op.PREFIX, Op.SCATTER), f"{_OPPOSITE_INFINITIES}, or 0 times infinity"),
    **dict.fromkeys((Op.CONSTANT, Op.PAD), "for an argument outside its domain"),
    Op.BITCAST: "from the bits of another dtype", Op.OUTPUT: "in a custom kernel",
}  # fmt: skip
"""The operations that can make a NaN from operands that have none, and how."""

_PLACING = ("", "fill", "full", "full_like", "masked_fill", "pad", "where")
"""These methods, and operators, have a constant NaN only if the user gave it."""

Codes: TypeAlias = Node | None
"""None if they are all 0."""


def is_nan(node: Node) -> Node:
    return node.apply(Op.NE, node)


def _whole(codes: Codes, node: Node) -> Node:
    return codes or node.filled(0, CODE)


def _greatest(each: Iterable[Codes]) -> Codes:
    found = [*dict.fromkeys(filter(None, each))]
    return functools.reduce(lambda first, second: first.apply(Op.MAX, second), found) if found else None


def _reduced(codes: Codes, axes: Iterable[int]) -> Codes:
    """A broadcast is reduced before it is expanded, which for a product's factor saves a whole product's work."""
    if codes is None or codes.op is not Op.EXPAND:
        return codes and codes.reduce(Op.MAX, axes)
    axes = tuple(axes)
    return codes.sources[0].reduce(Op.MAX, axes).expand(codes.reduce(Op.MAX, axes).shape)


def greatest_code(codes: Node) -> Node:
    return codes.reduce(Op.MAX, range(len(codes.shape))).reshape(())


def _fill_of(node: Node) -> Constant:
    """The number that a CONSTANT or a PAD brings in."""
    fill: Constant = node.arg if node.op is Op.CONSTANT else node.arg.fill
    return fill


def _constant_in(node: Node) -> Constant | None:
    while node.op in (Op.EXPAND, Op.RESHAPE):
        node = node.sources[0]
    return node.arg if node.op is Op.CONSTANT else None


def _is_test(comparison: Node) -> bool:
    """Whether `comparison` asks if a value is NaN or infinite, which is how a program sets about masking one."""
    left, right = comparison.sources
    return left is right or any(each and not math.isfinite(each.value) for each in map(_constant_in, (left, right)))


def _line_of(node: Node) -> object:
    return node.origin and node.origin.lines[:1]


def _factors(reduction: Node) -> Sequence[Node]:
    """A product and its sum count as one operation, if one line wrote both."""
    term = reduction.sources[0]
    while term.op is Op.CAST and term.sources[0].dtype.is_float:
        term = term.sources[0]
    is_one = reduction.dtype.is_float and term.op is Op.MUL and _line_of(term) == _line_of(reduction)
    return term.sources if is_one else reduction.sources


def _elementwise(node: Node, codes: Sequence[Codes]) -> Codes:
    if node.op is Op.WHERE:
        chosen = node.sources[0].where(*(_whole(each, node) for each in codes[1:])) if any(codes[1:]) else None
        return chosen if node.dtype.is_float else _greatest([codes[0], chosen])
    if node.op is Op.AND and node.dtype is dtypes.bool:  # An operand that is False with no code decides the result.
        are_false = (each.equals(False) & _whole(own, node).equals(0) for each, own in zip(node.sources, codes))
        return functools.reduce(Node.__or__, are_false).where(0, _whole(_greatest(codes), node))
    if node.op in COMPARISONS and _is_test(node):
        return None
    if node.op is Op.CAST and node.dtype.is_float and not node.sources[0].dtype.is_float:
        return None
    return _greatest(codes)


def _inherited(node: Node, known: Mapping[Node, Codes]) -> Codes:
    """What `node` has from its sources."""
    codes = [known[source] for source in node.sources]
    if not any(codes):
        return None
    if node.op.kind is Kind.ELEMENTWISE:
        return _elementwise(node, codes)
    first, *others = map(_whole, codes, node.sources)
    match node.op:
        case Op.REDUCE:
            return _greatest(_reduced(known[each], node.arg.axes) for each in _factors(node))
        case Op.PREFIX:
            return first.apply(Op.PREFIX, arg=Reduction(Op.MAX, node.arg.axes))
        case Op.PAD:
            return first.apply(Op.PAD, arg=node.arg._replace(fill=Constant.of(0, CODE)))
        case Op.GATHER:
            gathered = codes[0] and first.apply(Op.GATHER, node.sources[1], arg=node.arg)
            return gathered if node.dtype.is_float else _greatest([gathered, codes[1] and others[0].expand(node.shape)])
        case Op.SCATTER:
            combine = node.arg.combine and Op.MAX
            return first.apply(Op.SCATTER, node.sources[1], others[1], arg=node.arg._replace(combine=combine))
        case Op.SORT:
            return first.reduce(Op.MAX, [node.arg.axis]).expand(node.shape)
        case Op.SEARCH:
            return _greatest([first.reduce(Op.MAX, [len(node.shape) - 1]).expand(node.shape), codes[1]])
        case Op.SHARD_LIKE:
            return first.apply(Op.SHARD_LIKE, node.sources[1])
    if node.op.kind is Kind.VIEW or node.op in (Op.UPDATE, Op.COPY, Op.SHARD):
        return first.apply(node.op, *others, arg=node.arg)
    return codes[0]


class NanTrails:
    """Gives the nodes of a graph their codes. A bad element is one of the kind that is followed: here a NaN."""

    def __init__(self) -> None:
        self.makers: dict[int, Node] = {}
        """The operation of each code."""

    def _is_bad(self, node: Node) -> Node:
        return is_nan(node)

    def _may_change(self, node: Node) -> bool:
        """Whether a float `node` may be bad where its sources are not, or the reverse."""
        if node.op in (Op.CONSTANT, Op.PAD):
            return math.isnan(_fill_of(node).value)
        if node.op in (Op.REDUCE, Op.PREFIX, Op.SCATTER):
            return node.arg.combine in (Op.ADD, Op.MUL)
        return node.op in CAUSES

    def _is_meant(self, node: Node) -> bool:
        """Whether a bad element of `node` is one that the user wrote."""
        return node.op in (Op.CONSTANT, Op.PAD) and (node.origin is None or node.origin.method in _PLACING)

    def given_codes(self, node: Node) -> Codes:
        return self._is_bad(node).cast(CODE) if node.dtype.is_float else None

    def _with_own(self, node: Node, inherited: Codes) -> Node:
        """The codes of a node that may be a maker. Each bad element that has inherited no code gets the node's own."""
        first = _FIRST_OF_GRADIENTS if node.origin and node.origin.is_gradient else _FIRST_OF_VALUES
        code = first - len(self.makers)
        self.makers[code] = node
        if self._is_meant(node):
            code = GIVEN
        own = inherited.equals(0).where(code, inherited) if inherited else node.filled(code, CODE)
        return self._is_bad(node).where(own, 0)

    def _through_loop(self, call: Node, known: Mapping[Node, Codes]) -> list[tuple[Node, Codes]]:
        """The results of a loop that also carries codes, and their codes."""
        loop, count = call.arg, call.arg.body.carries
        index, inner = loop_index(loop.trips), stand_ins(call.sources)
        outer = dict(zip(inner, call.sources))
        coded = {node: parameter(node.shape, CODE, node.device) for node in inner if known[outer[node]]}
        while True:  # A carry may take an iteration to reach each next one.
            found = self.of(loop.iteration(index.index, inner), {node: coded.get(node) for node in inner})
            results, codes = [node for node, _ in found], [own for _, own in found]
            grown = [node for node, own in zip(inner[:count], codes) if own and node not in coded]
            if not grown:
                break
            coded |= {node: parameter(node.shape, CODE, node.device) for node in grown}
        starts = {coded[node]: _whole(known[outer[node]], outer[node]) for node in coded}
        carried = [place for place in range(count) if inner[place] in coded]
        stacked = [place for place in range(count, len(results)) if codes[place]]
        carries = {node: outer[node] for node in inner[:count]}
        carries |= {coded[node]: starts[coded[node]] for node in inner[:count] if node in coded}
        companions = {place: _whole(codes[place], results[place]) for place in (*carried, *stacked)}
        return list(zip(*closed_with_companions(loop, index, carries, outer | starts, results, companions)))

    def _through_kernel(self, result: Node, known: Mapping[Node, Codes]) -> Codes:
        """Any element of a custom kernel's operands may have gone anywhere."""
        given = _greatest(greatest_code(codes) for each in result.sources[0].sources if (codes := known[each]))
        return self._with_own(result, given and given.expand(result.shape)) if result.dtype.is_float else None

    def of(self, outputs: Sequence[Node], given: Mapping[Node, Codes]) -> list[tuple[Node, Codes]]:
        """A node that equals each output, and its codes. `given` has those of the parameters."""
        known, same = dict(given), {node: node for node in given}
        loops: dict[Node, list[tuple[Node, Codes]]] = {}
        for written in topological_order(outputs):
            if written in same:
                continue
            node, codes = rebuilt(written, same), None
            if node.op is Op.LOOP:
                loops[node] = self._through_loop(node, known)
            elif node.op is Op.OUTPUT and node.sources[0] in loops:
                node, codes = loops[node.sources[0]][node.arg]
            elif node.op is Op.OUTPUT:
                codes = self._through_kernel(node, known)
            elif node.op is Op.CONTIGUOUS:  # Its opts are for a kernel that does not compute codes too.
                node, codes = node.sources[0].apply(Op.CONTIGUOUS), known[node.sources[0]]
            elif node.op.kind is not Kind.CALL:
                codes = _inherited(node, known)
                if node.dtype.is_float and self._may_change(node):
                    codes = self._with_own(node, codes)
            same[written], known[node] = node, codes
        return [(same[node], known[same[node]]) for node in outputs]


class InfinityTrails(NanTrails):
    """Here a bad element is any that is not finite."""

    def _is_bad(self, node: Node) -> Node:
        return (node.apply(Op.ABS) < math.inf).equals(False)

    def _is_meant(self, node: Node) -> bool:
        return False

    def _may_change(self, node: Node) -> bool:
        if node.op in (Op.CONSTANT, Op.PAD):
            return not math.isfinite(_fill_of(node).value)
        return node.op.kind is Kind.ELEMENTWISE or node.op in CAUSES
