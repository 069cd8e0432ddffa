"""Complex values become pairs of reals, so that no other pass, no kernel and no back end meets one.

In memory the two parts lie side by side, as in NumPy: a complex value of shape (n,) is a real one of shape (n, 2).
Arithmetic keeps them apart, each a value of shape (n,), and they are interleaved only where they must be stored so.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from treadle.ir.dtype import Constant
from treadle.ir.graph import Graph
from treadle.ir.node import Node, constant, topological_order
from treadle.ir.ops import Kind, Op, Span
from treadle.support.recorder import recorder


class Pair(NamedTuple):
    """A complex value in both forms. Only those that something reads stay in the graph."""

    real: Node
    imag: Node
    interleaved: Node
    is_interleaved: bool
    """Whether the parts are read from that form. Otherwise it is made from them."""

    @staticmethod
    def of_parts(real: Node, imag: Node) -> Pair:
        column = (*real.shape, 1)
        interleaved = real.reshape(column).apply(Op.CONCATENATE, imag.reshape(column), arg=len(real.shape))
        return Pair(real, imag, interleaved, False)

    @staticmethod
    def of_interleaved(both: Node) -> Pair:
        real, imag = (both.slice(len(both.shape) - 1, Span(part, 1)).reshape(both.shape[:-1]) for part in (0, 1))
        return Pair(real, imag, both, True)


def _product(x: Pair, y: Pair, summed: Sequence[int] = ()) -> Pair:
    """`x * y`. Its sum over some axes is four sums of real products, each of which can be tiled as any other."""

    def times(left: Node, right: Node) -> Node:
        return (left * right).reduce(Op.ADD, summed)

    return Pair.of_parts(times(x.real, y.real) - times(x.imag, y.imag), times(x.real, y.imag) + times(x.imag, y.real))


def _quotient(x: Pair, y: Pair) -> Pair:
    """Smith's method: both are multiplied by the conjugate of `y` over its larger part, so that no square overflows."""
    is_steep = y.real.apply(Op.ABS) < y.imag.apply(Op.ABS)
    smaller, larger = is_steep.where(y.real, y.imag), is_steep.where(y.imag, y.real)
    is_zero = larger.equals(0)
    ratio = smaller / is_zero.where(1, larger)
    across, up, divisor = is_steep.where(ratio, 1), is_steep.where(1, ratio), larger + smaller * ratio
    return Pair.of_parts((x.real * across + x.imag * up) / divisor, (x.imag * across - x.real * up) / divisor)


def _by_parts(node: Node, sources: Sequence[Any]) -> Pair:
    """An op that treats the two parts alike. Its conditions and positions are real, and serve both."""
    real, imag = ([_part(each, is_imag) for each in sources] for is_imag in (False, True))
    real_arg = imag_arg = node.arg
    if node.op is Op.PAD:
        real_arg = node.arg._replace(fill=Constant.of(node.arg.fill.value, node.dtype.real))
        imag_arg = node.arg._replace(fill=Constant.of(0, node.dtype.real))
    return Pair.of_parts(
        real[0].apply(node.op, *real[1:], arg=real_arg), imag[0].apply(node.op, *imag[1:], arg=imag_arg)
    )


def _part(value: Node | Pair, is_imag: bool) -> Node:
    if isinstance(value, Node):
        return value
    return value.imag if is_imag else value.real


def _interleaved(value: Node | Pair) -> Node:
    return value.interleaved if isinstance(value, Pair) else value


def _on_interleaved(node: Node, sources: Sequence[Any]) -> Pair:
    """The same op, with a last axis for the parts. A write to a stored value can then still be made in place."""
    operands, arg = [*map(_interleaved, sources)], node.arg
    match node.op:
        case Op.RESHAPE:
            arg = (*arg, 2)
        case Op.PERMUTE:
            arg = (*arg, len(arg))
        case Op.SLICE | Op.UPDATE:
            arg = (*arg, Span(0, 2))
        case Op.SCATTER:
            operands[1] = operands[1].reshape((*operands[1].shape, 1))
    return Pair.of_interleaved(operands[0].apply(node.op, *operands[1:], arg=arg))


def _complex_result(node: Node, sources: Sequence[Any], done: dict[Node, Any]) -> Pair:
    op, part = node.op, node.dtype.real
    match op:
        case Op.PARAMETER | Op.OUTPUT:
            return Pair.of_interleaved(Node(op, tuple(sources), node.arg, (*node.shape, 2), part, node.device))
        case Op.CONSTANT:
            return Pair.of_parts(*(constant(each, node.shape, part, node.device) for each in (node.arg.value, 0)))
        case Op.COMPLEX:
            return Pair.of_parts(*sources)
        case Op.REINTERPRET:
            return Pair.of_interleaved(*sources)
        case Op.MUL:
            return _product(*sources)
        case Op.DIV:
            return _quotient(*sources)
        case Op.REDUCE if node.sources[0].op is Op.MUL:
            left, right = node.sources[0].sources
            return _product(done[left], done[right], node.arg.axes)
    only_moves = op in (Op.RESHAPE, Op.PERMUTE, Op.SLICE) or op.kind is Kind.IDENTITY
    if op.kind is Kind.BARRIER or (only_moves and sources[0].is_interleaved):
        return _on_interleaved(node, sources)
    return _by_parts(node, sources)


def _real_result(node: Node, sources: Sequence[Any]) -> Node:
    if node.op is Op.LOOP:
        body = replace(node.arg.body, graph=without_complex(node.arg.body.graph))
        return Node(Op.LOOP, tuple(map(_interleaved, sources)), node.arg._replace(body=body), *node.type)
    match node.op, *sources:
        case Op.REAL, Pair(real=part):
            return part
        case Op.IMAG, Pair(imag=part):
            return part
        case Op.REINTERPRET, Pair(interleaved=both):
            return both
        case Op.EQ, Pair() as x, Pair() as y:
            return x.real.equals(y.real) & x.imag.equals(y.imag)
        case Op.NE, Pair() as x, Pair() as y:
            return x.real.apply(Op.NE, y.real) | x.imag.apply(Op.NE, y.imag)
    return node.with_sources(tuple(map(_interleaved, sources)))


def _has_complex(graph: Graph) -> bool:
    return any(
        dtype.is_complex or (op is Op.LOOP and _has_complex(arg.body.graph)) for op, _, arg, _, dtype, _ in graph.steps
    )


def without_complex(graph: Graph) -> Graph:
    """A graph of reals, whose inputs and outputs are the same memory."""
    if not _has_complex(graph):
        return graph
    inputs, outputs = graph.opened()
    done: dict[Node, Node | Pair] = {}
    for node in recorder.attributed(topological_order([*inputs, *outputs])):
        sources = [done[source] for source in node.sources]
        done[node] = _complex_result(node, sources, done) if node.dtype.is_complex else _real_result(node, sources)
    return graph.changed([_interleaved(done[node]) for node in inputs], [_interleaved(done[node]) for node in outputs])
