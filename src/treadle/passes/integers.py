"""Bringing a sum of products of 8-bit integers to the form that the processor's matrix unit takes.

Quantised factors are `a - p` and `b - q`, where the zero points `p` and `q` do not vary along the sum. A unit for
16 bits takes those differences. One for bytes takes `a` and `b`, by

    sum((a - p) * (b - q)) = sum(a * b) - q * sum(a) - p * sum(b) + n * p * q

and if it wants a factor's other signedness, 128 moves between that factor and its zero point. All of this is exact.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from treadle.analysis.contractions import are_crossed, arranged, as_factor
from treadle.analysis.policy import Policy
from treadle.ir.dtype import DType, dtypes
from treadle.ir.index import product
from treadle.ir.node import Node, mapped, topological_order
from treadle.ir.ops import Kind, Op
from treadle.ir.shape import capacity
from treadle.passes.rewriting import has_opts
from treadle.passes.simplify import REARRANGING
from treadle.targets.target import Target

BYTES = (dtypes.int8, dtypes.uint8)
FEWEST_PRODUCTS = 1 << 12
FEWEST_USES = 32
"""A factor whose elements are each used this often is worth storing in 16 bits, so that it is read in place."""


class _Factor(NamedTuple):
    """The `views` of `codes - zero`, outermost first. `zero` has the type of the sum."""

    views: list[Node]
    codes: Node
    zero: Node | None

    def viewed(self, values: Node) -> Node:
        for view in reversed(self.views):
            arg = view.arg._replace(fill=values.filled(0).arg) if view.op is Op.PAD else view.arg
            values = values.apply(view.op, arg=arg)
        return values


def _codes_in(node: Node) -> Node | None:
    return node.sources[0] if node.op is Op.CAST and node.sources[0].dtype in BYTES else None


def _is_byte(zero: Node) -> bool:
    base = as_factor(zero).base
    return abs(base.arg.value) <= 255 if base.op is Op.CONSTANT else _codes_in(base) is not None


def _as_factor(node: Node) -> _Factor | None:
    views = []
    while node.op in REARRANGING or node.op.kind is Kind.IDENTITY or (node.op is Op.PAD and not node.arg.fill.value):
        views.append(node)
        node = node.sources[0]
    if codes := _codes_in(node):
        return _Factor(views, codes, None)
    if node.op is Op.SUB and (codes := _codes_in(node.sources[0])) and _is_byte(node.sources[1]):
        return _Factor(views, codes, node.sources[1])
    return None


def _in_halves(node: Node, factors: Sequence[_Factor]) -> Node:
    term, halves = node.sources[0], []
    for factor, whole in zip(factors, term.sources):
        values = factor.codes.cast(dtypes.int16)
        if factor.zero is not None:
            values -= factor.zero.cast(dtypes.int16)
        base, along = as_factor(whole)
        is_along_sum = bool(along) and along[max(along)] in node.arg.axes and base.op is not Op.WINDOW
        if is_along_sum and capacity(term.shape) >= FEWEST_USES * capacity(values.shape):
            values = values.apply(Op.CONTIGUOUS)
        halves.append(factor.viewed(values).cast(node.dtype))
    return node.with_sources((halves[0] * halves[1],))


def _zero_point(node: Node, factor: _Factor, zero: Node | None) -> Node | None:
    """`zero` in the shape of the sum, if it is the same for all of a sum's terms."""
    if zero is None or any(view.op is Op.PAD for view in factor.views):
        return None
    base, along = as_factor(zero)
    if base.op is Op.CONSTANT:
        return node.filled(base.arg.value)
    if along:
        base, along = point = as_factor(factor.viewed(zero))
        return None if point.axes & {*node.arg.axes} else arranged(point, len(node.shape)).expand(node.shape)
    return base.reshape(()).expand(node.shape)


def _in_bytes(node: Node, factors: Sequence[_Factor], kinds: Sequence[DType]) -> Node | None:
    codes, zeros, axes = [], [], node.arg.axes
    for factor, dtype in zip(factors, kinds):
        values, zero = factor.codes, factor.zero
        if values.dtype is not dtype:
            # Turning the top bit over adds 128 to a signed byte, and takes 128 from an unsigned one.
            values = values.apply(Op.BITCAST, arg=dtypes.uint8).combined(Op.XOR, 128).apply(Op.BITCAST, arg=dtype)
            zero = zero or values.filled(0, node.dtype)
        point = _zero_point(node, factor, zero)
        if zero is not None and point is None:
            return None
        if point is not None and values is not factor.codes:
            point += 128 if dtype is dtypes.uint8 else -128
        codes.append(factor.viewed(values))
        zeros.append(point)

    def total(values: Node) -> Node:
        """Once for each row or column, and not for each element of the result."""
        narrow = values.sources[0] if values.op is Op.EXPAND else values
        shape = (whole if axis in axes else size for axis, (size, whole) in enumerate(zip(narrow.shape, values.shape)))
        return narrow.expand(shape).cast(node.dtype).reduce(Op.ADD, axes).expand(node.shape)

    (a, b), (p, q) = codes, zeros
    result = node.with_sources((a.cast(node.dtype) * b.cast(node.dtype),))
    if p is not None:
        result -= p * total(b)
    if q is not None:
        result -= q * total(a)
    if p is not None and q is not None:
        count = product(a.shape[axis] for axis in axes)
        result += p * q * Node(Op.SIZE, (), count, node.shape, node.dtype, node.device)
    return result


def _byte_kinds(factors: Sequence[_Factor], target: Target) -> tuple[DType, ...] | None:
    """The two dtypes, as near to those of the codes as may be, of a unit that is exact for all bytes."""
    units = (unit for unit in target.dot_units if unit.left in BYTES and unit.greatest_pair is None)
    kinds = [pair for unit in units for pair in itertools.permutations((unit.left, unit.right))]

    def changed(pair: tuple[DType, ...]) -> int:
        return sum(capacity(each.codes.shape) for each, dtype in zip(factors, pair) if each.codes.dtype is not dtype)

    return min(kinds, key=changed, default=None)


def is_integer_product(node: Node) -> bool:
    if node.op is not Op.REDUCE or node.arg.combine is not Op.ADD or node.dtype not in (dtypes.int32, dtypes.uint32):
        return False
    return node.sources[0].op is Op.MUL and capacity(node.sources[0].shape) >= FEWEST_PRODUCTS


def for_dot_unit(node: Node, target: Target) -> Node:
    if not is_integer_product(node):
        return node
    term = node.sources[0]
    factors = [factor for factor in map(_as_factor, term.sources) if factor]
    if len(factors) < 2:
        return node
    kinds = _byte_kinds(factors, target)
    is_plain = kinds and all(f.zero is None and f.codes.dtype is dtype for f, dtype in zip(factors, kinds))
    if is_plain:
        return node
    # With one row, the sums of the other factor would be a second pass over it.
    if kinds and are_crossed(node, list(term.sources)) and (in_bytes := _in_bytes(node, factors, kinds)):
        return in_bytes
    # In an unsigned sum, a negative difference has wrapped around, and so is not narrow.
    is_signed = node.dtype is dtypes.int32 or all(factor.zero is None for factor in factors)
    has_unit = any(unit.left is dtypes.int16 for unit in target.dot_units)
    return _in_halves(node, factors) if is_signed and has_unit else node


def narrow_factors(outputs: Sequence[Node], policy: Policy) -> list[Node]:
    order = topological_order(outputs)
    if not policy.target.dot_units or not any(map(is_integer_product, order)) or any(map(has_opts, order)):
        return list(outputs)
    return mapped(outputs, lambda node: for_dot_unit(node, policy.target))
