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

from treadle.analysis.contractions import are_crossed, as_factor
from treadle.analysis.policy import Policy
from treadle.ir.dtype import DType, dtypes
from treadle.ir.index import product
from treadle.ir.node import Node, mapped, topological_order
from treadle.ir.ops import REARRANGING, Kind, Op
from treadle.ir.shape import capacity
from treadle.passes.rewriting import has_opts
from treadle.targets.target import Target

BYTES = (dtypes.int8, dtypes.uint8)
FEWEST_PRODUCTS = 1 << 12
"""A sum with fewer terms in all is too short for a matrix unit to matter."""
FEWEST_USES = 32
"""A factor whose elements are each used this often is worth storing in 16 bits, so that it is read in place."""


class _Quantised(NamedTuple):
    """A factor that is `views`, outermost first, of `codes - zero`. The zero point has the dtype of the sum."""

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


def _as_quantised(node: Node) -> _Quantised | None:
    views = []
    while node.op in REARRANGING or node.op.kind is Kind.IDENTITY or (node.op is Op.PAD and not node.arg.fill.value):
        views.append(node)
        node = node.sources[0]
    if codes := _codes_in(node):
        return _Quantised(views, codes, None)
    if node.op is Op.SUB and (codes := _codes_in(node.sources[0])) and _is_byte(node.sources[1]):
        return _Quantised(views, codes, node.sources[1])
    return None


def _in_16_bits(node: Node, factors: Sequence[_Quantised]) -> Node:
    term, narrowed = node.sources[0], []
    for factor, whole in zip(factors, term.sources):
        values = factor.codes.cast(dtypes.int16)
        if factor.zero is not None:
            values -= factor.zero.cast(dtypes.int16)
        seen = as_factor(whole)
        is_along_sum = seen.innermost in node.arg.axes and seen.base.op is not Op.WINDOW
        if is_along_sum and capacity(term.shape) >= FEWEST_USES * capacity(values.shape):
            values = values.apply(Op.CONTIGUOUS)
        narrowed.append(factor.viewed(values).cast(node.dtype))
    return node.with_sources((narrowed[0] * narrowed[1],))


def _zero_point(node: Node, factor: _Quantised, zero: Node | None) -> Node | None:
    """`zero` in the shape of the sum, if it is the same for all of a sum's terms."""
    if zero is None or any(view.op is Op.PAD for view in factor.views):
        return None
    base, along = as_factor(zero)
    if base.op is Op.CONSTANT:
        return node.filled(base.arg.value)
    if along:
        point = as_factor(factor.viewed(zero))
        return None if point.axes & {*node.arg.axes} else point.expanded(node.shape)
    return base.reshape(()).expand(node.shape)


def _in_bytes(node: Node, factors: Sequence[_Quantised], byte_types: Sequence[DType]) -> Node | None:
    """The sum by the identity above, or None if a zero point varies along it."""
    codes, zeros, axes = [], [], node.arg.axes
    for factor, dtype in zip(factors, byte_types):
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
        """The sums of one factor: once for each row or column, and not for each element of the result."""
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
        result += p * q * Node.from_index(count, node.shape, node.dtype, node.device)
    return result


def _byte_types(factors: Sequence[_Quantised], target: Target) -> tuple[DType, ...] | None:
    """The factors' dtypes for a unit that is exact for all bytes. Of several, those that change the fewest codes."""
    units = (unit for unit in target.dot_units if unit.left in BYTES and unit.greatest_pair is None)
    byte_types = [pair for unit in units for pair in itertools.permutations((unit.left, unit.right))]

    def codes_changed(pair: tuple[DType, ...]) -> int:
        return sum(capacity(each.codes.shape) for each, dtype in zip(factors, pair) if each.codes.dtype is not dtype)

    return min(byte_types, key=codes_changed, default=None)


def is_integer_product(node: Node) -> bool:
    if node.op is not Op.REDUCE or node.arg.combine is not Op.ADD or node.dtype not in (dtypes.int32, dtypes.uint32):
        return False
    return node.sources[0].op is Op.MUL and capacity(node.sources[0].shape) >= FEWEST_PRODUCTS


def for_dot_unit(node: Node, target: Target) -> Node:
    """`node` in a form that one of the target's units takes, or as it is if it has none."""
    if not is_integer_product(node):
        return node
    term = node.sources[0]
    factors = [factor for factor in map(_as_quantised, term.sources) if factor]
    if len(factors) < 2:
        return node
    byte_types = _byte_types(factors, target)
    has_zero_points = any(factor.zero is not None for factor in factors)
    if not has_zero_points and byte_types == tuple(factor.codes.dtype for factor in factors):
        return node
    # With one row, the sums of the other factor would be a second pass over it.
    if byte_types and are_crossed(node, list(term.sources)) and (in_bytes := _in_bytes(node, factors, byte_types)):
        return in_bytes
    # In an unsigned sum, a negative difference has wrapped around, and so is not narrow.
    is_signed = node.dtype is dtypes.int32 or not has_zero_points
    has_unit = any(unit.left is dtypes.int16 for unit in target.dot_units)
    return _in_16_bits(node, factors) if is_signed and has_unit else node


def narrow_factors(outputs: Sequence[Node], policy: Policy) -> list[Node]:
    order = topological_order(outputs)
    if not policy.target.dot_units or not any(map(is_integer_product, order)) or any(map(has_opts, order)):
        return list(outputs)
    return mapped(outputs, lambda node: for_dot_unit(node, policy.target))
