"""The adjoint of each op. A rule gets the gradient of a node, the node and a source's number, and gives that source's.

Every rule is made of ops that have rules, so a gradient can be differentiated again.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TypeAlias

from treadle.ir.dimensions import fits_below, resolved
from treadle.ir.dtype import Constant, dtypes, index_dtype
from treadle.ir.index import combination, product
from treadle.ir.node import AnyOperation, Node, inverse_order, iota
from treadle.ir.ops import Kind, Op, Padding, Reduction, Scattering, Span, Window
from treadle.passes.associative import scan_by_pairs
from treadle.passes.rule_table import RuleTable
from treadle.passes.windows import overlap_add

Rule: TypeAlias = Callable[[Node, Node, int], Node | None]
RULES = RuleTable[Rule]()
rule = RULES.rule

MOST_FLOAT32_FACTORS = 1 << 14
"""In the gradient of a running product. Every factor adds a rounding, and near 1 those lean one way."""


def _wide(node: Node) -> Node:
    return node.cast(node.dtype.arithmetic)


def _unless_beaten(gradient: Node, is_beaten: Node, is_tied: Node) -> Node:
    """For an operand of MAX or MIN: the winner takes the gradient, and two that tie share it."""
    return is_beaten.where(0, is_tied.where(gradient * 0.5, gradient))


def _times(a: Node, b: Node) -> Node:
    """`a * b`, where 0 wins over infinity: that stands for a partial product that has overflowed."""
    is_zero = (a.equals(0) & b.apply(Op.ABS).equals(math.inf)) | (b.equals(0) & a.apply(Op.ABS).equals(math.inf))
    return is_zero.where(0, a * b)


# For each source, a function of the gradient g, the result y and the sources.
_DERIVATIVES: dict[Op, tuple[Callable[..., Node], ...]] = {
    Op.NEG: (lambda g, y, x: -g,),
    Op.ABS: (lambda g, y, x: g * ((x > 0).cast(x.dtype) - (x < 0).cast(x.dtype)),),
    Op.SQRT: (lambda g, y, x: g / (y * 2),),
    Op.EXP: (lambda g, y, x: g * y,),
    Op.EXPM1: (lambda g, y, x: g * x.apply(Op.EXP),),
    Op.LOG: (lambda g, y, x: g / x,),
    Op.LOG1P: (lambda g, y, x: g / (x + 1),),
    Op.SIN: (lambda g, y, x: g * x.apply(Op.COS),),
    Op.COS: (lambda g, y, x: -g * x.apply(Op.SIN),),
    Op.ATAN: (lambda g, y, x: g / (x * x + 1),),
    Op.TANH: (lambda g, y, x: g * (1 - y * y),),
    Op.SIGMOID: (lambda g, y, x: g * (y * (1 - y)),),
    Op.ERF: (lambda g, y, x: g * ((-x * x).apply(Op.EXP) * (2 / math.sqrt(math.pi))),),
    Op.ERFC: (lambda g, y, x: g * ((-x * x).apply(Op.EXP) * (-2 / math.sqrt(math.pi))),),
    Op.ADD: (lambda g, y, a, b: g, lambda g, y, a, b: g),
    Op.SUB: (lambda g, y, a, b: g, lambda g, y, a, b: -g),
    Op.MUL: (lambda g, y, a, b: g * b, lambda g, y, a, b: a * g),
    Op.DIV: (lambda g, y, a, b: g / b, lambda g, y, a, b: -(g * y) / b),
    Op.SCALE: (lambda g, y, a, b: g.apply(Op.SCALE, b), lambda g, y, a, b: -(g * y).apply(Op.SCALE, b)),
    Op.REM: (lambda g, y, a, b: g, lambda g, y, a, b: -g * ((a - y) / b).apply(Op.ROUND)),
    Op.POW: (
        lambda g, y, a, b: b.equals(0).where(0, g * (b * a.apply(Op.POW, b - 1))),
        lambda g, y, a, b: g * (y * (a.equals(0) & (b.equals(0) | (b > 0))).where(1, a).apply(Op.LOG)),
    ),
    Op.MAX: (
        lambda g, y, a, b: _unless_beaten(g, a < b, a.equals(b)),
        lambda g, y, a, b: _unless_beaten(g, b < a, a.equals(b)),
    ),
    Op.MIN: (
        lambda g, y, a, b: _unless_beaten(g, a > b, a.equals(b)),
        lambda g, y, a, b: _unless_beaten(g, b > a, a.equals(b)),
    ),
}


@rule(*_DERIVATIVES)
def _elementwise(gradient: Node, node: Node, number: int) -> Node:
    # A complex gradient holds those of the two parts, as in PyTorch. So it meets the conjugate of each derivative.
    operands = [gradient, *(each.conjugate() for each in (node, *node.sources))]
    if node.op.cost > 1:  # Such a derivative may take several steps, and 16-bit floats would be rounded after each.
        operands = [*map(_wide, operands)]
    return _DERIVATIVES[node.op][number](*operands).cast(node.dtype)


@rule(Op.FLOOR, Op.TRUNC, Op.ROUND, Op.BITCAST)
def _step_function(gradient: Node, node: Node, number: int) -> None:
    return None


@rule(Op.ALIAS, Op.CONTIGUOUS, Op.CAST, Op.SHARD)
def _same_values(gradient: Node, node: Node, number: int) -> Node:
    return gradient.cast(node.sources[0].dtype)


@rule(Op.REAL, Op.IMAG)
def _part(gradient: Node, node: Node, number: int) -> Node:
    zeros = gradient.filled(0)
    return gradient.with_imag(zeros) if node.op is Op.REAL else zeros.with_imag(gradient)


@rule(Op.COMPLEX)
def _complex(gradient: Node, node: Node, number: int) -> Node:
    return gradient.parts()[number]


@rule(Op.REINTERPRET)
def _reinterpret(gradient: Node, node: Node, number: int) -> Node:
    return gradient.apply(Op.REINTERPRET, arg=node.sources[0].dtype)


@rule(Op.CONTIGUOUS_BACKWARD)
def _stored_gradient(gradient: Node, node: Node, number: int) -> Node:
    return gradient.apply(Op.CONTIGUOUS)


@rule(Op.ROUND_TO)
def _rounded_factor(gradient: Node, node: Node, number: int) -> Node:
    """The gradient is the sums of a backward product, which in turn may be differentiated."""
    return gradient.apply(Op.ROUND_GRADIENT_TO, arg=node.arg)


@rule(Op.ROUND_GRADIENT_TO)
def _rounded_gradient(gradient: Node, node: Node, number: int) -> Node:
    return gradient.apply(Op.ROUND_TO, arg=node.arg)


@rule(Op.COPY)
def _copy(gradient: Node, node: Node, number: int) -> Node:
    return gradient.apply(Op.COPY, arg=node.sources[0].device)


@rule(Op.SHARD_LIKE, Op.AFTER)
def _first_source(gradient: Node, node: Node, number: int) -> Node | None:
    return gradient if number == 0 else None


@rule(Op.WHERE)
def _where(gradient: Node, node: Node, number: int) -> Node:
    return node.sources[0].where(gradient, 0) if number == 1 else node.sources[0].where(0, gradient)


@rule(Op.RESHAPE)
def _reshape(gradient: Node, node: Node, number: int) -> Node:
    return gradient.reshape(node.sources[0].shape)


@rule(Op.PERMUTE)
def _permute(gradient: Node, node: Node, number: int) -> Node:
    return gradient.permute(inverse_order(node.arg))


@rule(Op.EXPAND)
def _expand(gradient: Node, node: Node, number: int) -> Node:
    pairs = zip(node.sources[0].shape, node.shape)
    axes = [axis for axis, (narrow, wide) in enumerate(pairs) if resolved(narrow) == 1 and resolved(wide) != 1]
    return _wide(gradient).reduce(Op.ADD, axes).cast(node.dtype)


@rule(Op.SLICE)
def _slice(gradient: Node, node: Node, number: int) -> Node:
    (source,) = node.sources
    if any(span.step != 1 for span in node.arg):
        return source.filled(0).apply(Op.UPDATE, gradient, arg=node.arg)
    widths = tuple(
        (resolved(start), resolved(whole - start - size)) for (start, size, _), whole in zip(node.arg, source.shape)
    )
    return gradient.apply(Op.PAD, arg=Padding(widths, Constant.of(0, node.dtype)))


@rule(Op.PAD)
def _pad(gradient: Node, node: Node, number: int) -> Node:
    spans = tuple(Span(before, size) for (before, _), size in zip(node.arg.widths, node.sources[0].shape))
    return gradient.apply(Op.SLICE, arg=spans)


@rule(Op.WINDOW)
def _window(gradient: Node, node: Node, number: int) -> Node:
    return overlap_add(_wide(gradient), node.arg, node.sources[0].shape).cast(node.dtype)


@rule(Op.CONCATENATE)
def _concatenate(gradient: Node, node: Node, number: int) -> Node:
    start = combination((source.shape[node.arg], 1) for source in node.sources[:number])
    return gradient.slice(node.arg, Span(start, node.sources[number].shape[node.arg]))


@rule(Op.UPDATE)
def _update(gradient: Node, node: Node, number: int) -> Node:
    if number == 1:
        return gradient.apply(Op.SLICE, arg=node.arg)
    return gradient.apply(Op.UPDATE, node.sources[1].filled(0), arg=node.arg)


def _scattered(base: Node, positions: Node, values: Node, axis: int, combine: Op = Op.ADD) -> Node:
    return _wide(base).apply(Op.SCATTER, positions, _wide(values), arg=Scattering(combine, axis)).cast(base.dtype)


@rule(Op.GATHER)
def _gather(gradient: Node, node: Node, number: int) -> Node:
    source, positions = node.sources
    if node.shape[node.arg] == 1 and positions.shape == node.shape and source.op.kind is Kind.ELEMENTWISE:
        # Each row gives one element, so nothing is added up. The source's own rule reads all of this gradient, and
        # can fuse with a mask. A scatter would be stored.
        numbers = source.positions(node.arg)
        is_chosen = numbers.equals(positions.cast(numbers.dtype).expand(source.shape))
        return is_chosen.where(gradient.expand(source.shape), 0)
    return _scattered(source.filled(0, source.dtype.arithmetic), positions, gradient, node.arg).cast(node.dtype)


def _again(node: Node) -> Node:
    """A copy of an extreme, to compare with its source. Computed apart, the two might be rounded differently."""
    return Node(node.op, node.sources, node.arg, *node.type)


@rule(Op.SCATTER)
def _scatter(gradient: Node, node: Node, number: int) -> Node:
    (base, positions, values), (combine, axis) = node.sources, node.arg
    is_base = number == 0

    def at_values(each: Node) -> Node:
        return each.apply(Op.GATHER, positions, arg=axis)

    def at_source(each: Node) -> Node:
        """From the shape of the result to that of the source whose gradient is wanted."""
        return each if is_base else at_values(each)

    if combine is None and is_base:
        return gradient.apply(Op.SCATTER, positions, values.filled(0), arg=node.arg)
    if combine in (None, Op.ADD):
        return at_source(gradient)
    if combine is Op.MUL:
        # A product with one zero is still linear in that zero, which keeps second derivatives right.
        own, base_is_zero, value_is_zero = node.sources[number], base.equals(0), values.equals(0)
        rest = _scattered(base_is_zero.where(1, base), positions, value_is_zero.where(1, values), axis, Op.MUL)
        zero_count = _scattered(base_is_zero.cast(dtypes.int32), positions, value_is_zero.cast(dtypes.int32), axis)
        zero_sum = _scattered(base_is_zero.where(base, 0), positions, value_is_zero.where(values, 0), axis)
        is_zero = own.equals(0)
        other_zeros = at_source(zero_count) - is_zero.cast(dtypes.int32)
        lone_zero = at_source(zero_sum) - is_zero.where(own, 0)
        factor = other_zeros.equals(0).where(1, other_zeros.equals(1).where(lone_zero, 0))
        return _times(at_source(gradient * rest) / is_zero.where(1, own), factor)
    best = _again(node)
    base_wins, value_wins = base.equals(best).cast(node.dtype), values.equals(at_values(best)).cast(node.dtype)
    share = at_source(gradient / _scattered(base_wins, positions, value_wins, axis))
    return share * (base_wins if is_base else value_wins)


def _shifted(node: Node, axis: int, distance: int, fill: float) -> Node:
    """Each element is replaced by the one `distance` further along."""
    padded = node.pad(axis, max(-distance, 0), max(distance, 0), fill)
    return padded.slice(axis, Span(max(distance, 0), node.shape[axis]))


def _product_before(node: Node, axis: int) -> Node:
    return _shifted(node, axis, -1, 1).apply(Op.PREFIX, arg=Reduction(Op.MUL, (axis,)))


def _product_of_others(node: Node, axis: int) -> Node:
    others = _product_before(node, axis) * _product_before(node.flip(axis), axis).flip(axis)
    # Finite factors give NaN where an overflow meets a zero. Only that is replaced, to keep second derivatives.
    is_zero = node.equals(0).cast(dtypes.int32)
    has_zero = is_zero.reduce(Op.ADD, [axis]).expand(node.shape) > is_zero
    are_finite = (node.apply(Op.ABS) < math.inf).reduce(Op.MIN, [axis]).expand(node.shape)
    return (has_zero & are_finite & others.apply(Op.NE, others)).where(0, others)


def _along_one_axis(source: Node, axes: tuple[int, ...], function: Callable[[Node, int], Node]) -> Node:
    """`function` of `source` with `axes` merged into one."""
    if len(axes) == 1:
        return function(source, axes[0])
    order = [*(axis for axis in range(len(source.shape)) if axis not in axes), *axes]
    moved, kept = source.permute(order), len(order) - len(axes)
    flat = moved.reshape((*moved.shape[:kept], product(moved.shape[kept:])))
    return function(flat, kept).reshape(moved.shape).permute(inverse_order(order))


def attains(source: AnyOperation, extreme: AnyOperation) -> AnyOperation:
    """Where `source` is its own maximum or minimum `extreme`. A NaN always is."""
    return source.equals(extreme.expand(source.shape)) | source.apply(Op.NE, source)


def _ranks(source: Node, axes: tuple[int, ...]) -> Node:
    """Each element's number among those that a reduction over `axes` combines."""
    shape = tuple(size if axis in axes else 1 for axis, size in enumerate(source.shape))
    return iota(product(shape), index_dtype(product(shape)), source.device).reshape(shape).expand(source.shape)


def _first_inside(like: Node, pooled: Sequence[tuple[Window, int]]) -> Node:
    """For each window, the rank of its first tap that lies beyond the padding at the start."""
    first = like.filled(0)
    for axis, (window, before) in enumerate(pooled, len(like.shape) - 2 * len(pooled)):
        outside = (before - like.positions(axis) * window.step).combined(Op.MAX, 0)
        if window.dilation > 1:
            outside = (outside + (window.dilation - 1)) / window.dilation
        first = first * window.size + outside.cast(like.dtype)
    return first


@rule(Op.REDUCE)
def _reduce(gradient: Node, node: Node, number: int) -> Node:
    (source,), (combine, axes, pooled) = node.sources, node.arg
    if combine is Op.ADD:
        return gradient.expand(source.shape)
    if combine is Op.MUL:
        return gradient.expand(source.shape) * _along_one_axis(source, axes, _product_of_others)
    if pooled:
        numbers = _ranks(source, axes)
        first = attains(source, _again(node)).where(numbers, numbers.dtype.max).reduce(Op.MIN, axes)
        if any(before > 0 for _, before in pooled):  # The padding ties with a window of -inf.
            first = first.apply(Op.MAX, _first_inside(first, pooled))
        return numbers.equals(first.expand(source.shape)).where(gradient.expand(source.shape), 0)
    wins = source.equals(_again(node).expand(source.shape)).cast(node.dtype.arithmetic)
    return ((_wide(gradient) / wins.reduce(Op.ADD, axes)).expand(source.shape) * wins).cast(node.dtype)


def _composed_steps(first: list[Node], second: list[Node]) -> list[Node]:
    """Each step, `[factor, term]`, takes `total` to `factor * total + term`."""
    (factor, term), (next_factor, next_term) = first, second
    return [_times(factor, next_factor), _times(term, next_factor.cast(term.dtype)) + next_term]


@rule(Op.PREFIX)
def _prefix(gradient: Node, node: Node, number: int) -> Node:
    (source,), (combine, (axis,), _) = node.sources, node.arg
    if combine is Op.ADD:
        return gradient.flip(axis).apply(Op.PREFIX, arg=node.arg).flip(axis)
    if combine is Op.MUL:
        # total[i] = gradient[i] + source[i + 1] * total[i + 1]. Dividing the result by a factor would fail at zeros.
        factors = source if fits_below(source.shape[axis], MOST_FLOAT32_FACTORS) else source.cast(dtypes.float64)
        steps = [_shifted(factors, axis, 1, 0).flip(axis), gradient.flip(axis)]
        total = scan_by_pairs(_composed_steps, steps, [axis, axis])[1].flip(axis)
        return _times(_shifted(node, axis, -1, 1), total)
    latest = attains(source, _again(node)).where(source.positions(axis), 0)
    positions = latest.apply(Op.PREFIX, arg=Reduction(Op.MAX, (axis,))).cast(dtypes.int64)
    return _scattered(source.filled(0), positions, gradient, axis)
