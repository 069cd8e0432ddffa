"""A kernel of one stage with no guards, taken apart into its form and its numbers, and rebuilt with other numbers."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import replace

from treadle.ir.dtype import Constant
from treadle.ir.index import Atom, Index, Symbol, offset, terms
from treadle.kernel.ir.expression import Apply, Const, Expr, IndexValue, Load, Lookup, Reduce, Storage, load, walk
from treadle.kernel.ir.stages import Kernel, Store, expressions_of
from treadle.passes.generalising.scalars import carrier_of, encoded


def taken_apart(kernel: Kernel) -> tuple[Hashable, list[int]]:
    """The form and the numbers. Kernels of one form differ only in sizes, extents, strides, offsets and constants."""
    (stage,) = kernel.stages
    numbers: list[int] = []
    order = walk(expressions_of(stage.stores))
    places = {expr: place for place, expr in enumerate(order)}

    def atom_form(atom: Atom) -> Hashable:
        if isinstance(atom, Symbol):
            return atom.name
        if isinstance(atom, Lookup):
            return places[atom.value], atom.limit
        return type(atom), *map(index_form, atom.operands)

    def index_form(index: Index) -> Hashable:
        numbers.extend([offset(index), *(factor for _, factor in terms(index))])
        return tuple(atom_form(atom) for atom, _ in terms(index))

    def expr_form(expr: Expr) -> object:
        detail: object = None
        if isinstance(expr, Const):
            numbers.append(encoded(expr.constant))
        elif isinstance(expr, Load):
            detail = expr.storage.name
        elif isinstance(expr, Apply):
            detail = expr.op
        elif isinstance(expr, Reduce):
            detail = expr.combine
        operands = [places[operand] for operand in expr.operands]
        return type(expr), expr.dtype, detail, operands, [*map(index_form, expr.indices)]

    form = (
        [(axis.name, axis.type, axis.ordered, index_form(axis.extent)) for axis in stage.axes],
        [expr_form(expr) for expr in order],
        [(storage.name, index_form(address), places[value]) for storage, address, value in stage.stores],
        [(buffer.name, buffer.dtype) for buffer in kernel.buffers],
    )
    return (repr(form), kernel.variables, stage.reduced), numbers


def put_together(kernel: Kernel, numbers: Sequence[Index], buffers: Sequence[Storage]) -> Kernel:
    """`kernel`, with `numbers` in the order of `taken_apart`, and with `buffers` of other sizes."""
    (stage,) = kernel.stages
    given = iter(numbers)
    storages = {buffer.name: buffer for buffer in buffers}
    counters: dict[Atom, Index] = {}
    done: dict[Expr, Expr] = {}

    def atom_like(atom: Atom) -> Index:
        if isinstance(atom, Lookup):
            return Lookup(done[atom.value], atom.limit).index
        return counters[atom] if atom in counters else atom.rebuild(*map(index_like, atom.operands))

    def index_like(index: Index) -> Index:
        total = next(given)
        factors = [next(given) for _ in terms(index)]
        for (atom, _), factor in zip(terms(index), factors):
            total += atom_like(atom) * factor
        return total

    axes = tuple(replace(axis, extent=index_like(axis.extent)) for axis in stage.axes)
    counters.update((old.symbol, new.index) for old, new in zip(stage.axes, axes))
    for expr in walk(expressions_of(stage.stores)):
        if isinstance(expr, Const):
            done[expr] = _constant_like(expr.constant, next(given))
            continue
        indices = tuple(map(index_like, expr.indices))
        if isinstance(expr, Load):
            done[expr] = load(storages[expr.storage.name], indices[0], indices[1:])
        else:
            done[expr] = expr.rebuild(tuple(map(done.__getitem__, expr.operands)), indices)
    stores = tuple(Store(storages[to.name], index_like(address), done[value]) for to, address, value in stage.stores)
    return replace(kernel, stages=(replace(stage, axes=axes, stores=stores),), buffers=tuple(buffers))


def _constant_like(constant: Constant, bits: Index) -> Expr:
    """`constant` if its `bits` are the same for all calls, and otherwise the argument that brings them."""
    if isinstance(bits, int):
        return Const(constant)
    return IndexValue(bits).cast(carrier_of(constant.dtype)).bitcast(constant.dtype)
