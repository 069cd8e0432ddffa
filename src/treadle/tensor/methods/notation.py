"""Formulas that name axes: Einstein's summation, and rearrangement in the notation of einops."""

from __future__ import annotations

import itertools
import math
import re
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from treadle.ir.dimensions import (
    are_equal,
    hint_of,
    hints_in,
    largest_of,
    resolved,
)
from treadle.ir.division import exact_quotient
from treadle.ir.dtype import DTypeLike
from treadle.ir.index import Index, Shape, product
from treadle.ir.ops import Op, Span
from treadle.lazy.value import Value
from treadle.support.errors import ArgumentError, DTypeError, ShapeError
from treadle.tensor.arguments import dtype_or, spread, to_size
from treadle.tensor.autocast import Rounding
from treadle.tensor.base import TensorBase
from treadle.tensor.operands import accumulator_type, aligned, broadcast_shape, common_device, result_type

if TYPE_CHECKING:
    from treadle.tensor.tensor import Tensor

ELLIPSIS = "..."


class _Term(NamedTuple):
    """An operand, with a distinct label for each axis."""

    value: Value
    labels: list[str]

    def arranged(self, labels: Sequence[str]) -> Value:
        """The operand with its axes in the order of `labels`, and one of size 1 for each that it lacks."""
        sizes = dict(zip(self.labels, self.value.shape))
        value = self.value.permute(self.labels.index(label) for label in labels if label in sizes)
        return value.reshape(sizes.get(label, 1) for label in labels)

    def summed_to(self, needed: Collection[str]) -> _Term:
        value = self.value.reduce(Op.ADD, [axis for axis, label in enumerate(self.labels) if label not in needed])
        kept = {label: size for label, size in zip(self.labels, value.shape) if label in needed}
        return _Term(value.reshape(kept.values()), list(kept))


def _product(left: _Term, right: _Term, kept: list[str], rounding: Rounding) -> _Term:
    labels = list(dict.fromkeys([*kept, *left.labels, *right.labels]))
    if len(labels) == len(kept):
        rounding = Rounding(None)  # Nothing is summed, so this is elementwise work.
    factors = [rounding.factor(each.arranged(labels)) for each in (left, right)]
    first, second = aligned("einsum", factors, left.value.dtype)
    total = _Term(first * second, labels).summed_to(kept)
    return total._replace(value=rounding.sums(total.value))


def _contracted(terms: list[_Term], output: list[str], sizes: dict[str, Index], rounding: Rounding) -> _Term:
    """Multiplies the terms two at a time, each time those with the smallest result."""

    def needed(*used: int) -> list[str]:
        """The labels of the terms with these numbers that the output or another term has too."""
        own, others = [], [*output]
        for number, term in enumerate(terms):
            if number in used:
                own += term.labels
            else:
                others += term.labels
        return [label for label in dict.fromkeys(others) if label in own]

    typical = {label: int(hint_of(largest_of(size))) for label, size in sizes.items()}
    terms = [term.summed_to(needed(number)) for number, term in enumerate(terms)]
    while len(terms) > 1:
        pairs = itertools.combinations(range(len(terms)), 2)
        pair = min(pairs, key=lambda each: math.prod(typical[label] for label in needed(*each)))
        kept, (left, right) = needed(*pair), (terms[number] for number in pair)
        terms = [term for number, term in enumerate(terms) if number not in pair]
        terms.append(_product(left, right, kept, rounding))
    return terms[0]


def _subscripts(formula: str, text: str) -> list[str]:
    if not re.fullmatch(r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*", text):
        raise ArgumentError(f"einsum needs letters and at most one '...' for each tensor, got {text!r} in {formula!r}.")
    return re.findall(r"\.\.\.|.", text)


def _spelled_out(labels: list[str], count: int) -> list[str]:
    """`labels`, with the ellipsis as `count` labels. These are numbered from the back, as axes broadcast."""
    dots = [f"{ELLIPSIS}{number}" for number in reversed(range(count))]
    spelled = []
    for label in labels:
        spelled += dots if label == ELLIPSIS else [label]
    return spelled


def _implied_output(inputs: list[list[str]]) -> list[str]:
    """The output of a formula without an arrow."""
    uses = Counter(label for label in _joined(inputs) if label != ELLIPSIS)
    return [ELLIPSIS, *sorted(label for label, count in uses.items() if count == 1)]


def _joined(groups: Iterable[Iterable[str]]) -> list[str]:
    return list(itertools.chain.from_iterable(groups))


def _groups(formula: str, side: str) -> list[list[str] | str]:
    """A list of names for each axis. An ellipsis outside brackets stays a string."""
    groups: list[list[str] | str] = []
    for token in re.findall(r"\([^()]*\)|[^\s()]+|\S", side):
        names = token[1:-1].split() if token.endswith(")") and len(token) > 1 else [token]
        if not all(name.isidentifier() or name in ("1", ELLIPSIS) for name in names):
            raise ArgumentError(f"rearrange needs names, 1, '...' and plain brackets, got {token!r} in {formula!r}.")
        groups.append(token if token == ELLIPSIS else [name for name in names if name != "1"])
    return groups


def _spelled_groups(groups: list[list[str] | str], count: int) -> list[list[str]]:
    spelled = []
    for group in groups:
        if isinstance(group, str):
            spelled += [[label] for label in _spelled_out([ELLIPSIS], count)]
        else:
            spelled.append(_spelled_out(group, count))
    return spelled


def _sides(formula: str, sizes: dict[str, Index], rank: int) -> tuple[list[list[str]], list[list[str]]]:
    """The names that make up each axis, before and after a rearrangement of a tensor of `rank` axes."""
    sides = formula.split("->")
    if len(sides) != 2:
        raise ArgumentError(f"rearrange needs a formula with one '->', got {formula!r}.")
    left, right = (_groups(formula, side) for side in sides)
    names, reordered = _joined(_spelled_groups(left, 1)), _joined(_spelled_groups(right, 1))
    if len(set(names)) < len(names) or sorted(names) != sorted(reordered) or not set(sizes) <= set(names):
        raise ArgumentError(f"rearrange needs each name once on each side, got {formula!r} with sizes {sizes}.")
    if any(isinstance(group, list) and ELLIPSIS in group for group in left):
        raise ArgumentError(f"rearrange cannot split an axis into '...', got {formula!r}.")
    dots = rank - len(left) + 1
    return _spelled_groups(left, dots), _spelled_groups(right, dots)


def _named_sizes(formula: str, sizes: dict[str, Index], groups: list[list[str]], shape: Shape) -> dict[str, Index]:
    """The given `sizes`, and those that follow because each group of names multiplies to its size in `shape`."""
    known = {name: to_size("rearrange", size) for name, size in sizes.items()}
    for group, size in zip(groups, shape):
        unknown, given = [name for name in group if name not in known], product(known.get(name, 1) for name in group)
        if len(unknown) > 1:
            raise ArgumentError(f"rearrange needs the sizes of all but one of {unknown} in {formula!r}.")
        is_ambiguous = bool(unknown) and are_equal(given, 0)
        if unknown and not is_ambiguous:
            known[unknown[0]] = exact_quotient(resolved(size), resolved(given)) or size // given
        if is_ambiguous or not are_equal(product(known[name] for name in group), size):
            raise ShapeError(
                f"rearrange cannot split a size of {hints_in(size)} into ({' '.join(group)}) with {sizes}."
            )
    return known


class Notation(TensorBase):
    __slots__ = ()

    def _term(self: Tensor, labels: list[str]) -> _Term:
        """This tensor as a term. Axes that share a label become their diagonal."""
        tensor = self
        while repeated := [label for label in labels if labels.count(label) > 1]:
            pair = [axis for axis, label in enumerate(labels) if label == repeated[0]][:2]
            if not are_equal(tensor._shape[pair[0]], tensor._shape[pair[1]]):
                raise ShapeError(f"einsum needs equal sizes for the repeated {repeated[0]!r}, got shape {self.shape}.")
            tensor = tensor.diagonal(0, *pair)
            labels = [*(label for axis, label in enumerate(labels) if axis not in pair), repeated[0]]
        return _Term(tensor._value, labels)

    @classmethod
    def einsum(cls: type[Tensor], formula: str, *operands: Any, dtype: DTypeLike | None = None) -> Tensor:
        """The sum of products that `formula`, such as "ij,jk->ik", describes. `dtype` is as in `matmul`.

        "..." stands for any other axes. Without "->", the result has those, then the labels used once, in order.
        """
        tensors = spread(operands)
        if not isinstance(formula, str) or not all(isinstance(tensor, TensorBase) for tensor in tensors):
            raise DTypeError(f"einsum needs a formula and then tensors, got {(formula, *tensors)!r:.80}.")
        left, arrow, right = formula.replace(" ", "").partition("->")
        inputs = [_subscripts(formula, text) for text in left.split(",")]
        if len(inputs) != len(tensors):
            raise ArgumentError(f"einsum needs {len(inputs)} tensors for {formula!r}, got {len(tensors)}.")
        values = [tensor._value for tensor in tensors]
        common_device("einsum", values)
        result = dtype_or(result_type(values), dtype)
        terms, most_dots = [], 0
        for labels, tensor in zip(inputs, tensors):
            dots = tensor.ndim - len(labels) + 1 if ELLIPSIS in labels else 0
            spelled = _spelled_out(labels, dots)
            if len(spelled) != tensor.ndim:
                raise ShapeError(f"einsum needs a label for each axis, got {''.join(labels)!r} for {tensor.shape}.")
            terms.append(tensor._as(accumulator_type(result))._term(spelled))
            most_dots = max(most_dots, dots)
        output = _spelled_out(_subscripts(formula, right) if arrow else _implied_output(inputs), most_dots)
        every = list(dict.fromkeys(_joined(term.labels for term in terms)))
        if len(set(output)) < len(output) or not set(output) <= set(every):
            raise ArgumentError(f"einsum needs distinct output labels that the inputs have, got {formula!r}.")
        shape = broadcast_shape(f"einsum, over {' '.join(every)},", [term.arranged(every).shape for term in terms])
        rounding = Rounding.of(values, accumulator_type(result))
        total = _contracted(terms, output, dict(zip(every, shape)), rounding).arranged(output).cast(result)
        return cls._of(total.alias())

    def rearrange(self: Tensor, formula: str, **sizes: Index) -> Tensor:
        """A view with axes split, reordered and merged, as in "b (h d) t -> b h t d". `sizes` settle the splits."""
        before, after = _sides(formula, sizes, self.ndim)
        if len(before) != self.ndim:
            raise ShapeError(f"rearrange needs an entry for each axis of shape {self.shape}, got {formula!r}.")
        known, order = _named_sizes(formula, sizes, before, self._shape), _joined(before)
        whole = self._sliced([Span(0, product(known[name] for name in group)) for group in before])
        split = whole._reshaped([known[name] for name in order])
        moved = split.permute([order.index(name) for name in _joined(after)])
        return moved._reshaped([product(known[name] for name in group) for group in after])
