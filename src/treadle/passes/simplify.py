"""The algebra of graphs. Every rule keeps IEEE results, so `x * 0` and `x - x` stay as they are."""

from __future__ import annotations

from collections.abc import Sequence

from treadle.analysis.shapes import long_sizes
from treadle.ir.dtype import Constant
from treadle.ir.index import low
from treadle.ir.node import Node, constant, inverse_order
from treadle.ir.ops import REARRANGING, Kind, Op, Span, checked_size, identity_of
from treadle.ir.pattern import Pattern, Rules
from treadle.ir.shape import capacity
from treadle.passes.rejoining import rejoined

rule = Rules()
ELEMENTWISE = [op for op in Op if op.kind is Kind.ELEMENTWISE]


def _is_empty(node: Node) -> bool:
    return capacity(node.shape) == 0


def _is_whole(spans: Sequence[Span], node: Node) -> bool:
    return all(span == (0, size, 1) for span, size in zip(spans, node.shape))


def _composed(outer: Sequence[Span], inner: Sequence[Span]) -> tuple[Span, ...]:
    """The spans of `x[outer][inner]` in `x`."""
    return tuple(
        Span(start + then.start * step, then.size, step * then.step) for (start, _, step), then in zip(outer, inner)
    )


@rule(Pattern([op for op in Op if op.kind is Kind.IDENTITY], "x"))
def drop_identity(node: Node, x: Node) -> Node:
    return x


@rule(Pattern([op for op in Op if op.kind is not Kind.LEAF]))
def empty_is_constant(node: Node) -> Node | None:
    return node.filled(0) if _is_empty(node) else None


@rule(Pattern(Op.REDUCE, "x"))
def reduce_nothing_or_one(node: Node, x: Node) -> Node | None:
    if _is_empty(x):
        return node.filled(identity_of(node.arg.combine, node.dtype).value)
    if x.shape != node.shape:
        return None
    # A float sum starts from 0.0, which turns a lone -0.0 positive.
    return x + 0 if node.arg.combine is Op.ADD and node.dtype.is_float else x


@rule(Pattern(Op.PAD, "x"))
def pad_nothing(node: Node, x: Node) -> Node | None:
    if _is_empty(x):
        return node.filled(node.arg.fill.value)
    return x if x.shape == node.shape else None


@rule(Pattern(Op.CONCATENATE))
def concatenate_without_empties(node: Node) -> Node | None:
    pieces = tuple(piece for piece in node.sources if not _is_empty(piece))
    return pieces[0] if len(pieces) == 1 else node.with_sources(pieces)


@rule(Pattern(Op.CONCATENATE))
def rejoin_pieces(node: Node) -> Node | None:
    """cat(f(x[:n]), f(x[n:])) = f(x), for an elementwise f."""
    return rejoined(node)


@rule(Pattern([Op.UPDATE, Op.SCATTER]))
def write_nothing(node: Node) -> Node | None:
    return node.sources[0] if _is_empty(node.sources[-1]) else None


@rule(Pattern(REARRANGING, Pattern(Op.CONSTANT, name="x")))
def view_of_constant(node: Node, x: Node) -> Node:
    return constant(x.arg.value, node.shape, node.dtype, node.device)


@rule(Pattern([Op.RESHAPE, Op.EXPAND], "x"))
def same_shape(node: Node, x: Node) -> Node | None:
    """A second reshape, or a second expansion, replaces the first."""
    if x.shape == node.shape:
        return x
    return node.with_sources(x.sources) if x.op is node.op else None


@rule(Pattern(Op.PERMUTE, Pattern(Op.PERMUTE, "x", name="inner")))
def permute_once(node: Node, inner: Node, x: Node) -> Node:
    return x.permute(inner.arg[axis] for axis in node.arg)


@rule(Pattern(Op.SLICE, "x"))
def slice_once(node: Node, x: Node) -> Node | None:
    if x.op is Op.SLICE:
        return x.sources[0].apply(Op.SLICE, arg=_composed(x.arg, node.arg))
    return x if _is_whole(node.arg, x) else None


@rule(Pattern(ELEMENTWISE))
def compute_before_expanding(node: Node) -> Node | None:
    """f(expand(a), expand(b)) = expand(f(a, b)), along the axes that all operands are expanded on."""
    narrow = []
    for source in node.sources:
        if source.op is Op.EXPAND:
            narrow.append(source.sources[0].shape)
        elif source.op is not Op.CONSTANT:
            return None
    shape = tuple(1 if all(each[axis] == 1 for each in narrow) else size for axis, size in enumerate(node.shape))
    if shape == node.shape:
        return None
    first, *others = (
        constant(source.arg.value, shape, source.dtype, source.device)
        if source.op is Op.CONSTANT
        else source.sources[0].expand(shape)
        for source in node.sources
    )
    return first.apply(node.op, *others, arg=node.arg).expand(node.shape)


@rule(Pattern(Op.CHECK, Pattern(Op.EXPAND, "x")))
def check_before_expanding(node: Node, x: Node) -> Node | None:
    """check(expand(x)) = expand(check(x)), unless the expansion may leave nothing to check."""
    if any(narrow != wide and low(wide) < 1 for narrow, wide in zip(x.shape, node.shape)):
        return None
    return node.applied_to(x).expand(node.shape)


@rule(Pattern(Op.CHECK, Pattern(Op.REM, "x", "divisor")))
def remainder_needs_no_check(node: Node, x: Node, divisor: Node) -> Node | None:
    """check(x % size) = x % size, for an unsigned x. A check after a write costs a copy of its target."""
    while divisor.op in (Op.EXPAND, Op.RESHAPE, Op.CAST) and divisor.dtype.kind == "unsigned":
        (divisor,) = divisor.sources
    if x.dtype.kind != "unsigned" or low(checked_size(node.arg)) < 1 or divisor.op not in (Op.SIZE, Op.CONSTANT):
        return None
    size = divisor.arg if divisor.op is Op.SIZE else divisor.arg.value
    return node.sources[0].cast(node.dtype) if size == node.arg else None


@rule(Pattern(Op.MUL, "x", Pattern(Op.CONSTANT, name="factor")))
def times_one(node: Node, x: Node, factor: Node) -> Node | None:
    return x if factor.arg.value == 1 else None


@rule(Pattern(Op.SCALE, "x", "divisor"))
def scale_by_reciprocal(node: Node, x: Node, divisor: Node) -> Node:
    return x * (divisor.filled(1) / divisor)


@rule(Pattern(Op.ROUND_TO, Pattern(REARRANGING, "x", name="view")))
def round_before_rearranging(node: Node, view: Node, x: Node) -> Node:
    """All the views of a value then share one rounding, which the kernel that computes the value can do."""
    return view.with_sources((x.apply(Op.ROUND_TO, arg=node.arg),))


@rule(Pattern(Op.ROUND_TO, "x"))
def round_by_casting(node: Node, x: Node) -> Node:
    """From here on, a product under autocast is one of 16-bit tensors."""
    if x.op is Op.CONSTANT:
        return node.filled(Constant.of(x.arg.value, node.arg).value)
    is_rounded = x.op is Op.CAST and x.sources[0].dtype is node.arg
    return x if is_rounded else x.cast(node.arg).cast(node.dtype)


@rule(Pattern(Op.UPDATE, "base", "values"))
def update_everything(node: Node, base: Node, values: Node) -> Node | None:
    return values if _is_whole(node.arg, base) else None


@rule(Pattern(Op.UPDATE, Pattern(Op.PERMUTE, "base", name="view"), "values"))
def update_before_permuting(node: Node, view: Node, base: Node, values: Node) -> Node:
    """A write through a transposed view is a write to the base, which can then be made in place."""
    back = inverse_order(view.arg)
    spans = tuple(node.arg[axis] for axis in back)
    return base.apply(Op.UPDATE, values.permute(back), arg=spans).permute(view.arg)


@rule(Pattern(Op.UPDATE, "base", Pattern(Op.UPDATE, Pattern(Op.SLICE, "base", name="view"), "values", name="inner")))
def update_once(node: Node, base: Node, view: Node, inner: Node, values: Node) -> Node | None:
    """A write to a slice of a slice is one write."""
    return base.apply(Op.UPDATE, values, arg=_composed(node.arg, inner.arg)) if view.arg == node.arg else None


@rule(Pattern(Op.RESHAPE, Pattern(Op.UPDATE, Pattern(Op.RESHAPE, "base"), "values", name="inner")))
def update_before_squeezing(node: Node, inner: Node, base: Node, values: Node) -> Node | None:
    """Axes of size 1, which integer indices drop, do not stand between a write and its base."""
    if base.shape != node.shape or long_sizes(base.shape) != long_sizes(inner.shape):
        return None
    if any(size == 1 and span.size != 1 for span, size in zip(inner.arg, inner.shape)):
        return None
    wide = (span for span, size in zip(inner.arg, inner.shape) if size != 1)
    spans = tuple(Span(0, 1) if size == 1 else next(wide) for size in base.shape)
    return base.apply(Op.UPDATE, values.reshape(span.size for span in spans), arg=spans)


def simplify(outputs: Sequence[Node]) -> list[Node]:
    return rule.rewrite(outputs)
